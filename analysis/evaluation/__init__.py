"""Ranking held-out items with any scorer, and comparing systems on the result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis import metrics
from bpfis.analysis.evaluation.comparison import as_table, ranking_metrics, summarize
from bpfis.analysis.evaluation.inputs import features_of, positives
from bpfis.data.datasets import Dataset
from bpfis.data.encoding.interactions import Columns
from bpfis.data.errors import DataError
from bpfis.data.splits import IN_TIME, PROTOCOLS, Split

__all__ = [
    "Scorer",
    "System",
    "as_table",
    "evaluate",
    "rank_held_out",
    "ranking_metrics",
    "summarize",
]

Scorer = Callable[[Sequence[Any], Sequence[Any]], np.ndarray]
"""User ids, item ids -> scores: (users, items). Higher is better."""

System = Callable[[pd.DataFrame, pd.DataFrame | None, pd.DataFrame | None, int], Scorer]
"""Training rows, item features, user features, seed -> a fitted scorer."""

NEGATIVES = 99
CHUNK_CELLS = 4_000_000  # scores asked for in one call


def rank_held_out(
    scorer: Scorer,
    split: Split,
    catalogue: Iterable[Any],
    *,
    part: str = "test",
    seed: int = 0,
    max_users: int | None = None,
) -> pd.DataFrame:
    """Rank each held-out (user, item) pair of `part`, "test" or "validation".

    Returns user, item, train_rows (the user's), and two ranks, in which ties and NaN lose:
    `rank`, among the item and 99 negatives that depend on the seed and the split, not the scorer;
    `full_rank`, its place in the user's list of the whole catalogue. That list leaves out what the
    user is known to have (training items, and validation items when testing), and holds the
    user's other held-out items. `max_users` ranks a random sample of the users.
    """
    if part not in ("test", "validation"):
        raise ValueError(f"part must be 'test' or 'validation', not {part!r}")
    if max_users is not None and max_users < 1:
        raise ValueError(f"max_users must be 1 or more, not {max_users}")
    held = getattr(split, part)[["user", "item"]].drop_duplicates().reset_index(drop=True)
    if held.empty:
        raise DataError(f"the {part} part has no rows to rank")
    items = pd.Index(list(catalogue)).unique()
    targets = items.get_indexer(held["item"])
    if (targets < 0).any():
        stray = held["item"][targets < 0].tolist()[0]
        raise DataError(f"the held-out item {stray!r} is not in the catalogue")
    owners, distinct = pd.factorize(held["user"], sort=True)
    users = pd.Index(distinct.tolist())

    known = pd.concat([split.train, split.validation]) if part == "test" else split.train
    known_items = items.get_indexer(known["item"])
    known_owners = np.where(known_items < 0, -1, users.get_indexer(known["user"]))
    known_by_user = _grouped(known_items, known_owners, len(users))
    rows_by_user = _grouped(np.arange(len(held)), owners, len(users))

    chosen = np.sort(np.random.default_rng(seed).permutation(len(users))[:max_users])
    sampled, full = np.zeros((2, len(held)), dtype=np.int64)
    item_ids, step = items.tolist(), max(1, CHUNK_CELLS // len(items))
    for start in range(0, len(chosen), step):
        chunk = chosen[start : start + step]
        scores = np.asarray(scorer(users[chunk].tolist(), item_ids))
        if scores.shape != (len(chunk), len(items)):
            raise ValueError(
                f"the scorer returned shape {scores.shape} "
                f"for {len(chunk)} users and {len(items)} items"
            )
        for user, row in zip(chunk, scores, strict=True):
            rows = rows_by_user[user]
            # A stream per user keeps the negatives the same whichever other users are ranked.
            random = np.random.default_rng([seed, user])
            sampled[rows], full[rows] = _ranks(row, targets[rows], known_by_user[user], random)

    trained = users.get_indexer(split.train["user"])
    train_rows = np.bincount(trained[trained >= 0], minlength=len(users))[owners]
    ranks = held.assign(train_rows=train_rows, rank=sampled, full_rank=full)
    return ranks[full > 0].reset_index(drop=True)


def _grouped(values: np.ndarray, owners: np.ndarray, count: int) -> list[np.ndarray]:
    """The values of each owner from 0 to count - 1; those of owner -1 are left out."""
    order = np.argsort(owners, kind="stable")
    return np.split(values[order], np.searchsorted(owners[order], np.arange(count)))[1:]


def _ranks(
    scores: np.ndarray, targets: np.ndarray, known: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    negative = np.ones(len(scores), dtype=bool)
    negative[known] = negative[targets] = False
    own, rivals = scores[targets].astype(float), scores[negative]
    drawn = random.choice(len(rivals), min(NEGATIVES, len(rivals)), replace=False)
    # Held-out items share one list, so those that tie with each other take successive places.
    ahead = np.argsort(np.argsort(-own, kind="stable"))
    return (
        metrics.pessimistic_ranks(own, rivals[drawn]),
        metrics.pessimistic_ranks(own, rivals) + ahead,
    )


def evaluate(
    systems: Mapping[str, System],
    data: Dataset | pd.DataFrame,
    *,
    item_features: pd.DataFrame | None = None,
    user_features: pd.DataFrame | None = None,
    protocol: str = "leave-one-out",
    seeds: Sequence[int] = (0, 1, 2),
    **columns: Any,
) -> pd.DataFrame:
    """Fit every system on the same splits, rank the test part, and `summarize` the results.

    A DataFrame's rows count as positives, but for non-clicks and returns; `columns` are the
    keywords of `Recommender.fit` that say how to read it. A `Dataset` is made implicit, and its
    features are rebuilt for each split without the held-out tags. Tables that the caller passes
    are used as they are. Systems see the id and time columns as user, item and timestamp.
    """
    if protocol not in PROTOCOLS:
        raise DataError(f"no protocol is named {protocol!r}; choose from {', '.join(PROTOCOLS)}")
    if not systems or not len(seeds):
        raise ValueError("evaluate needs at least one system and one seed")
    asked = Columns.of(**columns)
    if isinstance(data, Dataset):
        rows, names = data.implicit().interactions, {"user": "user", "item": "item"}
    else:
        rows, names = positives(data, asked, timed=protocol in IN_TIME)
    item_features = features_of(rows, item_features, "item", names["item"])
    user_features = features_of(rows, user_features, "user", names["user"])

    results: dict[str, list[pd.DataFrame]] = {name: [] for name in systems}
    for seed in seeds:
        split = PROTOCOLS[protocol](rows, seed)
        items, users = data.features(split.held_out) if isinstance(data, Dataset) else (None, None)
        items = items if item_features is None else item_features
        users = users if user_features is None else user_features
        listed = [] if items is None else items["item"].tolist()
        catalogue = [*listed, *rows["item"].unique()]
        if protocol == "cold-items":
            catalogue = list(split.test["item"].unique())
        for name, fit in systems.items():
            # Copies, so that a system which edits its input cannot change the next one's.
            tables = [None if table is None else table.copy() for table in (items, users)]
            scorer = fit(split.train.copy(), tables[0], tables[1], seed)
            results[name].append(rank_held_out(scorer, split, catalogue, seed=seed))
    return summarize(results)

"""Ranking held-out items with any scorer, and describing its lists."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis import metrics
from bpfis.analysis.metrics import Scorer
from bpfis.data.errors import DataError
from bpfis.data.splits import Split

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
    lists: "Lists | None" = None,
) -> pd.DataFrame:
    """Rank each held-out (user, item) pair of `part`, "test" or "validation".

    Returns user, item, train_rows (the user's), and two ranks, in which ties and NaN lose:
    `rank`, among the item and 99 negatives that depend on the seed and the split, not the scorer;
    `full_rank`, its place in the user's list of the whole catalogue. That list leaves out what the
    user is known to have (training items, and validation items when testing), and holds the
    user's other held-out items. `max_users` ranks a random sample of the users. `lists` collects
    their top items on the way.
    """
    if part not in ("test", "validation"):
        raise ValueError(f"part must be 'test' or 'validation', not {part!r}")
    held = getattr(split, part)[["user", "item"]].drop_duplicates().reset_index(drop=True)
    if held.empty:
        raise DataError(f"the {part} part has no rows to rank")
    known = pd.concat([split.train, split.validation]) if part == "test" else split.train
    sampled, full = np.zeros((2, len(held)), dtype=np.int64)
    for user, rows, targets, had, scores in scored_users(
        scorer, held, known, catalogue, seed, max_users
    ):
        # A stream per user keeps the negatives the same whichever other users are ranked.
        random = np.random.default_rng([seed, user])
        sampled[rows], full[rows] = _ranks(scores, targets, had, random)
        if lists is not None:
            lists.add(scores, had)
    train_rows = held["user"].map(split.train["user"].value_counts()).fillna(0).astype(np.int64)
    ranks = held.assign(train_rows=train_rows, rank=sampled, full_rank=full)
    return ranks[full > 0].reset_index(drop=True)


def scored_users(
    scorer: Scorer,
    held: pd.DataFrame,
    known: pd.DataFrame,
    catalogue: Iterable[Any],
    seed: int,
    max_users: int | None,
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Each user's number, rows of `held`, items there and in `known`, and scores of every item."""
    if max_users is not None and max_users < 1:
        raise ValueError(f"max_users must be 1 or more, not {max_users}")
    items = pd.Index(list(catalogue)).unique()
    targets = items.get_indexer(held["item"])
    if (targets < 0).any():
        stray = held["item"][targets < 0].tolist()[0]
        raise DataError(f"the held-out item {stray!r} is not in the catalogue")
    owners, distinct = pd.factorize(held["user"], sort=True)
    users = pd.Index(distinct.tolist())
    known_by_user = _items_of(users, known, items)
    rows_by_user = _grouped(np.arange(len(held)), owners, len(users))

    chosen = np.sort(np.random.default_rng(seed).permutation(len(users))[:max_users])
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
            yield user, rows, targets[rows], known_by_user[user], row


def _items_of(users: pd.Index, rows: pd.DataFrame, items: pd.Index) -> list[np.ndarray]:
    """For each user, the places in `items` of those that they have in `rows`."""
    item = items.get_indexer(rows["item"])
    return _grouped(item, np.where(item < 0, -1, users.get_indexer(rows["user"])), len(users))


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
    return metrics.pessimistic_ranks(own, rivals[drawn]), places(scores, targets, negative)


def places(scores: np.ndarray, targets: np.ndarray, among: np.ndarray) -> np.ndarray:
    """In one list of the `targets` and those marked `among`. Targets that tie take turns."""
    rivals, own = among.copy(), scores[targets].astype(float)
    rivals[targets] = False
    ahead = np.argsort(np.argsort(-own, kind="stable"))
    return metrics.pessimistic_ranks(own, scores[rivals]) + ahead


class Lists:
    """Test users' top N among the items that they do not have. Ties go to the first."""

    def __init__(self, cutoff: int) -> None:
        self.cutoff, self.tops = cutoff, list[np.ndarray]()

    def add(self, scores: np.ndarray, had: np.ndarray) -> None:
        unseen = np.delete(np.arange(len(scores)), had)
        lower = np.nan_to_num(-scores[unseen].astype(float), nan=np.inf)
        if len(unseen) > self.cutoff:
            near = lower <= np.partition(lower, self.cutoff)[self.cutoff]
            unseen, lower = unseen[near], lower[near]
        self.tops.append(unseen[np.argsort(lower, kind="stable")[: self.cutoff]])

    def metrics(self, split: Split, catalogue: Iterable[Any]) -> dict[str, float]:
        """catalogue_coverage@N is the share of the catalogue that is in someone's list.

        popularity_bias@N is the lists' mean popularity over that of the users' test items, where an
        item's is 1 + its training users, and users count alike. Above 1, lists are more mainstream.
        """
        items = pd.Index(list(catalogue)).unique()
        counts = split.train[["user", "item"]].drop_duplicates()["item"].value_counts()
        popularity = 1 + counts.reindex(items, fill_value=0).to_numpy()
        test = split.test[["user", "item"]].drop_duplicates()
        chosen = pd.Series(popularity[items.get_indexer(test["item"])])
        usual = chosen.groupby(test["user"].to_numpy(), sort=False).mean().mean()
        listed = np.mean([popularity[one].mean() for one in self.tops if len(one)])
        coverage = len(np.unique(np.concatenate(self.tops))) / len(items)
        return {
            f"catalogue_coverage@{self.cutoff}": coverage,
            f"popularity_bias@{self.cutoff}": float(listed / usual),
        }

"""Which users and features to show when the reader has not said."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.tables.labels import TWIN_SEPARATOR
from bpfis.data.errors import DataError

# The rows at which a cell counts for half of a well-observed one.
HALF_WEIGHT_ROWS = 10.0
# Users are compared pair by pair, so only the best-observed ones compete.
MAX_CANDIDATES = 200
UNSETTLED = 0.3
# With fewer rows than this, a cell is drawn as having little evidence.
FEW_ROWS = 10
PAIR = ["feature_a", "feature_b"]


def evidence(table: pd.DataFrame) -> np.ndarray:
    """How many rows bear on each cell. With implicit feedback, choices not made count too."""
    rows = table["rows"].to_numpy(float)
    if "expected" not in table:
        return rows
    return np.fmax(rows, np.round(table["expected"].to_numpy(float)))


def resolve(wanted: Iterable[Any], known: pd.Series, what: str) -> list[Any]:
    """`wanted` without repeats, as `known` spells them: the text "7" finds the user 7.

    Features that count as one are found by any of their names.
    """
    spellings = known.drop_duplicates().tolist()
    exact = {name: name for name in spellings}
    twins = spellings if what == "feature" else []
    by_text = {part: name for name in twins for part in str(name).split(TWIN_SEPARATOR)}
    by_text |= {part.removeprefix("not "): name for part, name in by_text.items()}
    by_text |= {str(name): name for name in spellings}
    found = []
    for name in [wanted] if isinstance(wanted, str) else wanted:
        if name not in exact and str(name) not in by_text:
            raise DataError(f"unknown {what} {str(name)!r}")
        found.append(exact[name] if name in exact else by_text[str(name)])
    return list(dict.fromkeys(found))


def as_matrix(table: pd.DataFrame, values: Any, **axes: Sequence[Any]) -> np.ndarray:
    """Spread `values` over two key columns of `table`, given as `column=labels`; NaN if absent."""
    down, across = (
        pd.Index(labels, dtype=object).get_indexer(table[key]) for key, labels in axes.items()
    )
    matrix = np.full([len(labels) for labels in axes.values()], np.nan)
    kept = (down >= 0) & (across >= 0)
    matrix[down[kept], across[kept]] = np.asarray(values, float)[kept]
    return matrix


@dataclass(frozen=True)
class Tastes:
    """An inclusion table as (users, features) matrices."""

    users: list[Any]
    features: list[Any]
    probability: np.ndarray
    leaning: np.ndarray  # P(matters), with the sign of the effect
    support: np.ndarray  # 0 with no evidence, towards 1 with plenty

    @classmethod
    def of(
        cls,
        inclusion: pd.DataFrame,
        users: Iterable[Any] | None = None,
        features: Iterable[Any] | None = None,
    ) -> "Tastes":
        def labels(wanted: Iterable[Any] | None, key: str) -> list[Any]:
            column = inclusion[key]
            return column.unique().tolist() if wanted is None else resolve(wanted, column, key)

        down, across = labels(users, "user"), labels(features, "feature")
        leaning = inclusion["matters"] * np.sign(inclusion["effect"])
        # A cell on which chains disagree makes a poor example.
        settled = np.where(inclusion.get("converged", True), 1, UNSETTLED)
        rows = evidence(inclusion)
        probability, leaning, support = (
            np.nan_to_num(as_matrix(inclusion, values, user=down, feature=across))
            for values in (
                inclusion["probability"],
                leaning,
                settled * rows / (rows + HALF_WEIGHT_ROWS),
            )
        )
        return cls(down, across, probability, leaning, support)


def choose_features(
    inclusion: pd.DataFrame,
    n: int = 7,
    users: Iterable[Any] | None = None,
    *,
    pairs: pd.DataFrame | None = None,
) -> list[Any]:
    """Up to `n` features, best first, that have evidence and whose selection differs by user.

    With `pairs`, the two features of those users' surest pair come first, if they have one. Then
    features that occur together in their rows are preferred, so that a heatmap has few empty cells.
    No pair is completed that a column `contradicted` marks.
    """
    tastes = Tastes.of(inclusion, users)
    if not tastes.users:
        return []
    support = tastes.support
    weight = support / np.maximum(support.sum(0), 1e-12)

    def spread(values: np.ndarray) -> np.ndarray:
        return np.sqrt((weight * (values - (weight * values).sum(0)) ** 2).sum(0))

    # The last terms decide when nobody differs: one user, or a selection common to all.
    interest = spread(tastes.probability) + spread(tastes.leaning) / 2
    interest += 0.05 * (weight * np.abs(tastes.leaning)).sum(0) + 1e-3
    score = interest * support.mean(0)
    together = None if pairs is None else _cooccurrence(pairs, tastes)

    chosen: list[int] = []
    if n > 1 and pairs is not None and (pair := _surest(pairs, tastes)) is not None:
        chosen = [tastes.features.index(pair[name]) for name in PAIR]
    against = (
        []
        if pairs is None or "contradicted" not in pairs
        else pairs[pairs["contradicted"]][PAIR].values.tolist()
    )
    while len(chosen) < n:
        gain, names = score.copy(), {tastes.features[i] for i in chosen}
        if together is not None and chosen:
            gain *= 0.05 + together[chosen].mean(0)
        names |= {name for pair in against if names & {*pair} for name in pair}
        gain[[name in names for name in tastes.features]] = -1
        if not len(gain) or gain.max() < 0:
            break
        chosen.append(int(gain.argmax()))
    return [tastes.features[i] for i in chosen]


def choose_users(
    inclusion: pd.DataFrame,
    n: int = 3,
    features: Iterable[Any] | None = None,
    *,
    pairs: pd.DataFrame | None = None,
) -> list[Any]:
    """Up to `n` users with plenty of evidence whose tastes differ most on `features`.

    With `pairs`, the first is the user of the surest pair, if there is one.
    """
    tastes = Tastes.of(inclusion, features=features)
    plenty = tastes.support.sum(1)
    size = max(n, min(MAX_CANDIDATES, max(4 * n, len(plenty) // 4)))
    pool = np.argsort(-plenty, kind="stable")[:size]
    if (pair := None if pairs is None else _surest(pairs, tastes)) is not None:
        pool = pd.unique(np.array([tastes.users.index(pair["user"]), *pool]))
    if n <= 1 or len(pool) <= 1:
        return [tastes.users[i] for i in pool[: max(n, 0)]]

    on, leaning, support = tastes.probability[pool], tastes.leaning[pool], tastes.support[pool]
    # A difference counts only as far as both users have evidence for it.
    distance = np.stack(
        [
            ((np.abs(on - on[i]) + np.abs(leaning - leaning[i]) / 2) * support * support[i]).sum(1)
            for i in range(len(pool))
        ]
    )
    np.fill_diagonal(distance, -1)
    chosen = list(divmod(int(distance.argmax()), len(pool))) if pair is None else [0]
    while len(chosen) < min(n, len(pool)):
        chosen.append(int(distance[chosen].min(0).argmax()))
    return [tastes.users[i] for i in pool[chosen]]


def _surest(pairs: pd.DataFrame, tastes: Tastes) -> pd.Series | None:
    """Of these users' and features' pairs that probably matter, the surest and best observed.

    One on which the chains disagree is not sure.
    """
    if "matters" not in pairs:
        return None
    pairs = pairs[
        (pairs["matters"] > 0.5) & (evidence(pairs) >= FEW_ROWS) & pairs.get("converged", True)
    ]
    pairs = pairs[pairs["user"].isin(tastes.users) & pairs[PAIR].isin(tastes.features).all(axis=1)]
    rows = evidence(pairs)
    worth = pairs["matters"].to_numpy(float) ** 2 * rows / (rows + HALF_WEIGHT_ROWS / 2)
    return pairs.iloc[int(worth.argmax())] if len(pairs) else None


def _cooccurrence(pairs: pd.DataFrame, tastes: Tastes) -> np.ndarray:
    """(features, features): the users' mean support in each pair."""
    pairs = pairs[pairs["user"].isin(tastes.users)]
    names = pd.Index(tastes.features, dtype=object)
    a, b = names.get_indexer(pairs["feature_a"]), names.get_indexer(pairs["feature_b"])
    kept = (a >= 0) & (b >= 0)
    rows = pairs["rows"].to_numpy(float)[kept]
    total = np.zeros((len(names), len(names)))
    np.add.at(total, (a[kept], b[kept]), rows / (rows + HALF_WEIGHT_ROWS / 2))
    return (total + total.T) / len(tastes.users)

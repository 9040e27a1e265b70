"""Measures of accuracy, and the statistics that compare two systems.

Ranks start at 1. A rank of NaN is a miss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

Scorer = Callable[[Sequence[Any], Sequence[Any]], np.ndarray]
"""User ids, item ids -> scores: (users, items). Higher is better."""

LIKED = 0.7  # how far up the scale a liked rating is: 4 stars of 5, or 8 of 10
# Up to ten in halves is a scale of levels. A few strays, up to the most, do not change that.
FEW_LEVELS, MOST_LEVELS, STRAYS = 21, 101, 0.01


def on_levels(counts: np.ndarray) -> bool:
    """Whether ratings are on a scale of levels, from the rows with each distinct value."""
    return (
        len(counts) <= MOST_LEVELS and np.sort(counts)[:-FEW_LEVELS].sum() <= STRAYS * counts.sum()
    )


def least_liked(ratings: ArrayLike) -> float:
    """The lowest rating that counts as a like. Where they are not a few levels, their mean."""
    levels, counts = np.unique(ratings, return_counts=True)
    if not on_levels(counts):
        return float(np.mean(np.asarray(ratings)))
    return lowest_liked_level(levels.tolist())


def lowest_liked_level(levels: Sequence[float]) -> float:
    return next(x for x in levels if x - levels[0] >= LIKED * (levels[-1] - levels[0]))


def rmse(prediction: ArrayLike, truth: ArrayLike) -> float:
    """sqrt(mean((prediction - truth)²)). One NaN prediction makes it NaN: no row is skipped."""
    predicted, actual = _aligned(prediction, truth)
    return float(np.sqrt(np.mean((predicted - actual) ** 2)))


def pessimistic_ranks(scores: ArrayLike, rivals: ArrayLike) -> np.ndarray:
    """For each score, 1 + the number of rivals that it does not beat.

    Ties count against the model, and so does NaN on either side: a constant scorer comes last.
    """
    own = np.asarray(scores, dtype=float)
    ordered = np.sort(np.asarray(rivals, dtype=float))  # NaN sorts last, so it is never beaten
    beaten = np.where(np.isnan(own), 0, np.searchsorted(ordered, own, side="left"))
    return 1 + len(ordered) - beaten


def reciprocal_ranks(ranks: ArrayLike, n: int) -> np.ndarray:
    """1 / rank where rank <= n, else 0."""
    (values,) = _aligned(ranks)
    return np.where(values <= n, 1 / values, 0.0)


def ndcg(ranks: ArrayLike, n: int, users: ArrayLike | None = None) -> float:
    """NDCG@N with binary relevance: the mean of `ndcg_by_user`.

    Without `users`, each rank is the only relevant item of its own list.
    """
    owners = np.arange(np.size(ranks)) if users is None else users
    return float(np.mean(ndcg_by_user(ranks, n, owners)))


def ndcg_by_user(ranks: ArrayLike, n: int, users: ArrayLike) -> np.ndarray:
    """Each user's DCG / ideal DCG, in order of first appearance.

    DCG sums 1 / log2(1 + rank) over the user's ranks up to n; the ideal puts the user's m items at
    ranks 1 to min(m, n). One user's ranks are places in one list, so they must differ.
    """
    values, owners = _aligned(ranks, _codes(users))
    owners = owners.astype(np.int64)
    gains = np.where(values <= n, 1 / np.log2(1 + values), 0.0)
    ideal = np.cumsum(1 / np.log2(np.arange(n) + 2))
    return np.bincount(owners, gains) / ideal[np.minimum(np.bincount(owners), n) - 1]


def expected_calibration_error(probability: ArrayLike, truth: ArrayLike, bins: int = 10) -> float:
    """The sum over equal-width bins of (share of cases) * |mean probability - mean truth|.

    Bins are closed on the left, and the last also holds 1. Arrays of any one shape are flattened.
    """
    stated, actual = _aligned(probability, truth)
    if not ((stated >= 0) & (stated <= 1)).all():
        raise ValueError("probabilities must lie between 0 and 1")
    if bins < 1:
        raise ValueError(f"bins must be 1 or more, not {bins}")
    which = np.minimum((stated * bins).astype(np.int64), bins - 1)
    return float(np.abs(np.bincount(which, stated - actual)).sum() / len(stated))


def auc(score: ArrayLike, truth: ArrayLike) -> float:
    """P(a positive outscores a negative) + P(they tie) / 2, the area under the ROC curve.

    A pair with a NaN score is lost. NaN when there is only one class.
    """
    from scipy.stats import rankdata  # these two are slow to import
    from sklearn.metrics import roc_auc_score

    scores, actual = _aligned(score, truth)
    known = ~np.isnan(actual)
    scores, positive = scores[known], actual[known] > 0
    if positive.all() or not positive.any():
        return float("nan")
    # scikit-learn takes finite scores only. Ranks keep the order, and leave room at both ends.
    ranks = rankdata(scores, nan_policy="omit")
    losing = np.where(positive, 0, len(ranks) + 1)
    return float(roc_auc_score(positive, np.where(np.isnan(ranks), losing, ranks)))


def adjusted_rand_index(labels: ArrayLike, truth: ArrayLike) -> float:
    """(pairs together in both - expected) / (mean pairs together in one - expected).

    1 for the same partition under any names (two trivial ones too), and 0 on average by chance.
    """
    from sklearn.metrics import adjusted_rand_score  # slow to import

    first, second = _aligned(_codes(labels), _codes(truth))
    return float(adjusted_rand_score(second.astype(np.int64), first.astype(np.int64)))


def paired_difference(a: ArrayLike, b: ArrayLike, clusters: ArrayLike) -> tuple[float, float]:
    """The mean of a - b, and its standard error when rows of one cluster (a user) are dependent.

    With G clusters, n rows and r_g the sum of a cluster's centred differences, the variance is
    G / (G - 1) * sum(r_g²) / n². One row a cluster gives the usual s / sqrt(n); one cluster, NaN.
    """
    first, second, groups = _aligned(a, b, _codes(clusters))
    differences = first - second
    mean = float(differences.mean())
    sums = np.bincount(groups.astype(np.int64), differences - mean)
    if len(sums) < 2:
        return mean, float("nan")
    return mean, float(np.sqrt(len(sums) / (len(sums) - 1) * (sums**2).sum()) / len(differences))


def paired_p_value(a: ArrayLike, b: ArrayLike, clusters: ArrayLike) -> float:
    """The two-sided t-test of `paired_difference`, on clusters - 1 degrees of freedom."""
    mean, error = paired_difference(a, b, clusters)
    if error == 0:
        return 1.0 if mean == 0 else 0.0
    return float(2 * special.stdtr(_codes(clusters).max(), -abs(mean) / error))


def significance_mark(p_value: float) -> str:
    """`**` below 0.01, `*` below 0.05, else nothing."""
    return "**" if p_value < 0.01 else "*" if p_value < 0.05 else ""


def t_interval(values: ArrayLike, level: float = 0.95) -> tuple[float, float]:
    """The mean, and the half-width t * s / sqrt(n) of its interval; NaN for a single value."""
    (sample,) = _aligned(values)
    if len(sample) < 2:
        return float(sample[0]), float("nan")
    quantile = special.stdtrit(len(sample) - 1, (1 + level) / 2)
    return float(sample.mean()), float(quantile * sample.std(ddof=1) / np.sqrt(len(sample)))


def _codes(labels: ArrayLike) -> np.ndarray:
    return pd.factorize(np.ravel(labels), use_na_sentinel=False)[0]


def _aligned(*arrays: ArrayLike) -> list[np.ndarray]:
    converted = [np.asarray(array, dtype=float) for array in arrays]
    # Broadcasting a column against a row would give a plausible and wrong number.
    if len({array.shape for array in converted}) > 1:
        raise ValueError(f"the shapes differ: {' and '.join(str(a.shape) for a in converted)}")
    if not converted[0].size:
        raise ValueError("there are no values to measure")
    return [array.ravel() for array in converted]


def of_choices(
    user: ArrayLike, choice: ArrayLike, chosen: ArrayLike, chance: ArrayLike
) -> pd.DataFrame:
    """From rows to sets: `user`, the `log_probability` of the choice, and `hit`.

    A hit is a likeliest row that was chosen, and rows that tie for that share it.
    """
    rows = pd.DataFrame({"user": user, "chosen": chosen, "chance": chance}).reset_index(drop=True)
    choice = np.asarray(choice)
    best = rows["chance"] == rows["chance"].groupby(choice).transform("max")
    rows["log_probability"] = rows["chosen"] * np.log(rows["chance"].clip(lower=1e-300))
    rows["hit"] = rows["chosen"] * best / best.groupby(choice).transform("sum")
    how = {"user": "first", "log_probability": "sum", "hit": "sum"}
    return rows.groupby(choice, sort=False).agg(how).reset_index(drop=True)

"""The models that any recommender must beat: biases, popularity, and one logit for everyone."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import minimize

from bpfis.analysis.metrics import Scorer, rmse
from bpfis.data.encoding import Encoding, Rows
from bpfis.data.errors import DataError

PENALTIES = (0.5, 1.0, 2.0, 3.0, 5.0, 8.0, 15.0, 30.0, 100.0)
_UNTUNED_PENALTY = 5.0


@dataclass(frozen=True)
class Biases:
    """rating = mean + the user's bias + the item's, kept within the range of the training data."""

    mean: float
    user_bias: pd.Series
    item_bias: pd.Series
    user_penalty: float
    item_penalty: float
    bounds: tuple[float, float]

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        """A rating for each (user, item) row. An unseen user or item has no bias."""
        total = _lookup(self.user_bias, frame["user"]) + _lookup(self.item_bias, frame["item"])
        return np.clip(self.mean + total, *self.bounds)


def tuned_biases(train: pd.DataFrame, validation: pd.DataFrame) -> Biases:
    """Fit ridge-penalised biases on `train`, with the two penalties that do best on `validation`.

    Both frames have user, item and rating. With no validation rows, both penalties are 5.
    """
    fit = _ridge(train)
    if validation.empty:
        return fit(_UNTUNED_PENALTY, _UNTUNED_PENALTY)
    fits = itertools.starmap(fit, itertools.product(PENALTIES, PENALTIES))
    return min(fits, key=lambda model: rmse(model.predict(validation), validation["rating"]))


def _ridge(train: pd.DataFrame) -> Callable[[float, float], Biases]:
    """A fit for any penalties on users' and items' biases."""
    if train.empty:
        raise DataError("there are no ratings to fit biases on")
    users, user_ids = pd.factorize(np.asarray(train["user"]))
    items, item_ids = pd.factorize(np.asarray(train["item"]))
    ratings = train["rating"].to_numpy(float)
    mean, bounds = float(ratings.mean()), (float(ratings.min()), float(ratings.max()))
    user_rows, item_rows = np.bincount(users), np.bincount(items)
    user_sums, item_sums = np.bincount(users, ratings - mean), np.bincount(items, ratings - mean)
    tolerance = 1e-4 * ratings.std()
    item_bias: np.ndarray = np.zeros(len(item_ids))  # each fit starts from the one before

    def fit(user_penalty: float, item_penalty: float) -> Biases:
        nonlocal item_bias
        for _ in range(200):
            before = item_bias
            user_bias = (user_sums - np.bincount(users, before[items])) / (user_rows + user_penalty)
            unexplained = item_sums - np.bincount(items, user_bias[users])
            item_bias = unexplained / (item_rows + item_penalty)
            # Moving a constant from all items to all users changes only the penalty. Alternation
            # crawls along that direction, so it is solved for directly.
            shift = (item_penalty * item_bias.sum() - user_penalty * user_bias.sum()) / (
                user_penalty * len(user_ids) + item_penalty * len(item_ids)
            )
            user_bias, item_bias = user_bias + shift, item_bias - shift
            if np.abs(item_bias - before).max() <= tolerance:
                break
        biases = pd.Series(user_bias, user_ids), pd.Series(item_bias, item_ids)
        return Biases(mean, *biases, user_penalty, item_penalty, bounds)

    return fit


def biases(
    train: pd.DataFrame,
    item_features: pd.DataFrame | None = None,
    user_features: pd.DataFrame | None = None,
    seed: int = 0,
) -> Biases:
    """A system for `evaluate`: `tuned_biases`, with penalties chosen on a tenth of `train`."""
    held = np.random.default_rng(seed).permutation(len(train)) % 10 == 9
    tuned = tuned_biases(train[~held], train[held])
    return _ridge(train)(tuned.user_penalty, tuned.item_penalty)


def popularity(
    train: pd.DataFrame,
    item_features: pd.DataFrame | None = None,
    user_features: pd.DataFrame | None = None,
    seed: int = 0,
) -> Scorer:
    """Score an item by its number of distinct users, the same for everyone.

    The unused arguments make it a system that `evaluate` accepts as it is.
    """
    counts = train[["user", "item"]].drop_duplicates()["item"].value_counts()

    def score(users: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
        return np.tile(_lookup(counts, items), (len(users), 1))

    return score


def _lookup(values: pd.Series, ids: Any) -> np.ndarray:
    """The value of each id; an unknown id's position, -1, picks the appended zero."""
    return np.append(values.to_numpy(float), 0.0)[values.index.get_indexer(pd.Index(ids))]


def own_frequency(
    train: pd.DataFrame,
    item_features: pd.DataFrame | None = None,
    user_features: pd.DataFrame | None = None,
    seed: int = 0,
) -> Scorer:
    """Score an item by how many of the user's rows have it. Popularity breaks ties."""
    (user, users), (item, items) = (pd.factorize(train[role]) for role in ("user", "item"))
    # The last row and column are for strangers.
    counts = sparse.csr_array((np.ones(len(train)), (user, item)), (len(users) + 1, len(items) + 1))
    share = (counts > 0).sum(0) / (len(users) + 1)

    def score(asked: Sequence[Any], among: Sequence[Any]) -> np.ndarray:
        return (counts[users.get_indexer(asked)].toarray() + share)[:, items.get_indexer(among)]

    return score


@dataclass(frozen=True)
class PooledLogit:
    """One multinomial logit for everyone, on the features and any items' ids."""

    encoding: Encoding
    weights: np.ndarray

    @classmethod
    def fit(cls, encoding: Encoding, rows: Rows) -> "PooledLogit":
        """Its weights have a standard Normal prior."""
        x, chosen = _offers(encoding, rows), np.asarray(rows.response)
        picks = pd.Series(chosen).groupby(rows.choice).transform("sum").to_numpy()

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            chance = _softmax(x @ weights, rows)
            value = weights @ weights / 2 - chosen @ np.log(chance.clip(1e-300))
            return value, weights - x.T @ (chosen - picks * chance)

        return cls(encoding, minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x)

    def chances(self, rows: Rows) -> np.ndarray:
        return _softmax(_offers(self.encoding, rows) @ self.weights, rows)

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        rows = self.encoding.pairs(frame)
        return (
            pd.Series(self.chances(rows), rows.line)
            .groupby(level=0)
            .sum()
            .reindex(range(len(frame)), fill_value=0)
            .to_numpy()
        )


def _offers(encoding: Encoding, rows: Rows) -> sparse.csr_array:
    count = len(encoding.items)
    items = sparse.eye_array(count + 1, count, format="csr")[rows.item]  # an unknown one has none
    return sparse.hstack([rows.context + items @ encoding.item_features, items], "csr")


def _softmax(score: np.ndarray, rows: Rows) -> np.ndarray:
    raised = np.exp(score - pd.Series(score).groupby(rows.choice).transform("max"))
    return (raised / raised.groupby(rows.choice).transform("sum")).to_numpy()

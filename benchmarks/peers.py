"""Other recommenders, behind one signature: `fit(problem, seed, **setting)`.

A ranker returns a scorer; a rating model returns a function from (user, item) rows to ratings.
Each library is imported by the function that needs it. None is a dependency of bpfis:

    pip install implicit lightfm-next myfm "setuptools<81"    # myFM imports pkg_resources
"""

import contextlib
import io
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from bpfis.analysis import baselines
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.analysis.metrics import Scorer
from bpfis.data.splits import Split

Predictor = Callable[[pd.DataFrame], np.ndarray]
FACTORS = 64
MYFM_RANK = 16
MYFM_BURN_IN = 5


@dataclass(frozen=True)
class Problem:
    """All that a system may see: no test rows, and features built without held-out tags.

    `items` lists the whole catalogue. `users` is None where the set has no user features.
    """

    train: pd.DataFrame
    validation: pd.DataFrame
    items: pd.DataFrame
    users: pd.DataFrame | None

    @cached_property
    def user_ids(self) -> pd.Index:
        return pd.Index(self.train["user"].unique())

    @cached_property
    def item_ids(self) -> pd.Index:
        return pd.Index(self.items["item"])

    def user_positions(self, users: Any) -> np.ndarray:
        """A user without training rows gets the spare position after all the others."""
        return self.user_ids.get_indexer(users) % (len(self.user_ids) + 1)

    def matrix(self) -> sparse.csr_matrix:
        """Who has what in the training part: (users + the spare, items)."""
        pairs = self.train[["user", "item"]].drop_duplicates()
        at = self.user_positions(pairs["user"]), self.item_ids.get_indexer(pairs["item"])
        shape = len(self.user_ids) + 1, len(self.item_ids)
        return sparse.csr_matrix((np.ones(len(pairs), np.float32), at), shape)

    def fields(self, role: str) -> list[sparse.csr_matrix]:
        """An indicator matrix for the ids of `role`, then one for each of its feature columns."""
        table, ids = (self.items, self.item_ids) if role == "item" else (self.users, self.user_ids)
        count = len(ids) + (role == "user")
        fields = [sparse.identity(count, np.float32, "csr")]
        if table is None:
            return fields
        for column in table.columns.difference([role, "title"]):
            cells = table.set_index(role)[column].reindex(ids).reset_index(drop=True)
            values = cells.explode().dropna()
            codes, distinct = pd.factorize(values)
            if len(distinct):
                entries = np.ones(len(codes), np.float32), (values.index.to_numpy(), codes)
                fields.append(sparse.csr_matrix(entries, (count, len(distinct))))
        return fields

    def validation_ndcg(self, scorer: Scorer, cold: bool) -> float:
        """For stopping early. Cold items are ranked among themselves, as in their test."""
        split = Split(self.train, self.validation, self.validation[:0])
        items = self.validation["item"] if cold else self.item_ids
        ranks = rank_held_out(scorer, split, items, part="validation", max_users=2000)
        return ranking_metrics(ranks)["full_ndcg@10"]

    def scorer(self, user_vectors: np.ndarray, item_vectors: np.ndarray) -> Scorer:
        def score(users: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
            scores = user_vectors[self.user_positions(users)] @ item_vectors.T
            return scores[:, self.item_ids.get_indexer(items)]

        return score


def grid(**choices: Sequence[Any]) -> list[dict[str, Any]]:
    """Every combination of the choices."""
    combinations = itertools.product(*choices.values())
    return [dict(zip(choices, values, strict=True)) for values in combinations]


def popularity(problem: Problem, seed: int) -> Scorer:
    return baselines.popularity(problem.train)


RECENT_GRID = grid(share=(0.01, 0.02, 0.05, 0.1, 0.2, 0.4))


def recent_popularity(problem: Problem, seed: int, share: float) -> Scorer:
    """Popularity among the latest `share` of the training rows."""
    times = problem.train["timestamp"]
    return baselines.popularity(problem.train[times >= times.quantile(1 - share)])


def biases(problem: Problem, seed: int) -> Predictor:
    return baselines.tuned_biases(problem.train, problem.validation).predict


EASE_GRID = grid(penalty=(20, 50, 100, 200, 400, 800))


def ease(
    problem: Problem, seed: int, penalty: float, histories: sparse.csr_matrix | None = None
) -> Scorer:
    """Steck's item × item regression, solved in the space of users, who are far fewer.

    Histories H, by default the training matrix X, score H - HP / diag(P), where P is
    inv(X'X + penalty I). By Woodbury's identity, penalty P = I - X' inv(XX' + penalty I) X, so no
    item × item matrix is formed.
    """
    x = problem.matrix()
    histories = x if histories is None else histories
    inverse = linalg.inv((x @ x.T).toarray().astype(float) + penalty * np.eye(x.shape[0]))
    xp = (x.T @ inverse.astype(np.float32)).T
    diagonal = (1 - np.asarray(x.multiply(xp).sum(axis=0)).ravel()) / penalty

    def score(users: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
        own = histories[problem.user_positions(users)]
        hp = (own.toarray() - (own @ x.T).toarray() @ xp) / penalty
        return (own.toarray() - hp / diagonal)[:, problem.item_ids.get_indexer(items)]

    return score


RECENT_EASE_GRID = grid(penalty=(100, 400), half_life=(1, 2, 5, 20, 80), share=(0.02, 0.05, 0.2))


def recent_ease(
    problem: Problem, seed: int, penalty: float, half_life: float, share: float
) -> Scorer:
    """EASE on histories in which a row's weight halves with every `half_life` later rows.

    A user with no history gets recent popularity.
    """
    train, shape = problem.train, problem.matrix().shape
    later = train.groupby("user")["timestamp"].rank(ascending=False) - 1
    at = problem.user_positions(train["user"]), problem.item_ids.get_indexer(train["item"])
    weights = sparse.csr_matrix((0.5 ** (later / half_life), at), shape, np.float32)
    known, new = ease(problem, seed, penalty, weights), recent_popularity(problem, seed, share)

    def score(users: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
        has_rows = pd.Index(users).isin(problem.user_ids)[:, None]
        return np.where(has_rows, known(users, items), new(users, items))

    return score


IALS_GRID = grid(confidence=(4, 16), penalty=(10, 30, 90))


def ials(
    problem: Problem,
    seed: int,
    confidence: float,
    penalty: float,
    epochs: int = 15,
    threads: int = 1,
) -> Scorer:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # as its docs advise
        model = AlternatingLeastSquares(
            factors=FACTORS,
            regularization=penalty,
            alpha=confidence,
            iterations=epochs,
            num_threads=threads,
            random_state=seed,
        )
        model.fit(problem.matrix(), show_progress=False)
    return problem.scorer(model.user_factors, model.item_factors)


LIGHTFM_GRID = [
    *grid(features=(None, "shared"), penalty=(1e-5, 1e-4, 1e-3), max_sampled=(100,)),
    *grid(features=("raw",), penalty=(1e-6, 1e-4), max_sampled=(100,)),
    *grid(features=("shared",), penalty=(1e-3,), max_sampled=(10,)),
    *grid(features=("shared",), penalty=(1e-3,), max_sampled=(10, 100), user_features=(True,)),
]
LIGHTFM_COLD_GRID = [
    *grid(features=("raw", "shared"), penalty=(1e-6, 1e-5, 1e-4), item_ids=(False, True)),
    *grid(features=("raw",), penalty=(1e-5,), user_features=(True,)),
]
LIGHTFM_CHECKS, LIGHTFM_PATIENCE = (1, 2, 3, 5, 8, 12, 18, 27, 40), 2
LIGHTFM_COLD_CHECKS = (*LIGHTFM_CHECKS, 60, 90)


def lightfm(
    problem: Problem,
    seed: int,
    features: Literal["raw", "shared"] | None,
    penalty: float,
    max_sampled: int = 10,
    item_ids: bool = True,
    user_features: bool = False,
    cold: bool = False,
    epochs: int | None = None,
    threads: int = 1,
) -> Scorer:
    """LightFM with the WARP loss. Without `epochs` it keeps its best epoch on the validation rows.

    An id weighs 1. So does each raw feature, while shared ones divide 2 among a row's. `cold` keeps
    items without training rows from being drawn as negatives, which would teach the model to
    dislike the very items of a cold-start test.
    """
    from lightfm import LightFM

    def design(role: str, with_ids: bool) -> sparse.csr_matrix:
        ids, *fields = problem.fields(role)
        if not fields or not features or (role == "user" and not user_features):
            return ids
        own = sparse.hstack(fields)
        own = own if features == "raw" else 2 * _sharing_one(own)
        return sparse.hstack([ids, own] if with_ids else [own], "csr", np.float32)

    users, items, x = design("user", True), design("item", item_ids), problem.matrix()
    shown = np.flatnonzero(x.getnnz(axis=0) >= cold)
    rows = x[:, shown].tocoo(), users, items[shown]
    penalties = {"item_alpha": penalty, "user_alpha": penalty}
    model = LightFM(FACTORS, loss="warp", max_sampled=max_sampled, random_state=seed, **penalties)

    def after(more: int) -> Scorer:
        model.fit_partial(*rows, epochs=more, num_threads=threads)
        _, user_vectors = model.get_user_representations(users)
        item_bias, item_vectors = model.get_item_representations(items)
        return problem.scorer(
            np.column_stack([user_vectors, np.ones(len(user_vectors), np.float32)]),
            np.column_stack([item_vectors, item_bias]),
        )

    if epochs:
        return after(epochs)
    scorers, figures, checks = [], [], LIGHTFM_COLD_CHECKS if cold else LIGHTFM_CHECKS
    for more in np.diff(checks, prepend=0).tolist():
        scorers.append(after(more))
        figures.append(problem.validation_ndcg(scorers[-1], cold))
        if len(figures) - np.argmax(figures) > LIGHTFM_PATIENCE:
            break
    best = int(np.argmax(figures))
    print(f"LightFM: {figures[best]:.4f} at epoch {checks[best]}", file=sys.stderr)
    return scorers[best]


MYFM_GRID = grid(initial_scale=(0.03, 0.1, 0.3), normalise=(False, True))


def myfm(
    problem: Problem,
    seed: int,
    initial_scale: float = 0.1,
    normalise: bool = False,
    epochs: int = 200,
    threads: int = 1,
) -> Predictor:
    """myFM's Gibbs sampler, with a prior for each field, on its quick relational blocks.

    `normalise` makes a row's values in each field add up to 1. The sampler has one thread:
    `threads` serves prediction only.
    """
    from myfm import MyFMRegressor, RelationBlock

    fields = [problem.fields("user"), problem.fields("item")]
    users, items = (
        sparse.hstack([_sharing_one(f) if normalise else f for f in side], "csr", np.float64)
        for side in fields
    )
    bounds = problem.train["rating"].min(), problem.train["rating"].max()

    def blocks(frame: pd.DataFrame) -> list[Any]:
        return [
            RelationBlock(problem.user_positions(frame["user"]), users),
            RelationBlock(problem.item_ids.get_indexer(frame["item"]), items),
        ]

    model = MyFMRegressor(rank=MYFM_RANK, init_stdev=initial_scale, random_seed=seed)
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar has no switch
        model.fit(
            None,
            problem.train["rating"].to_numpy(float),
            X_rel=blocks(problem.train),
            n_iter=epochs,
            n_kept_samples=epochs - MYFM_BURN_IN,
            group_shapes=[field.shape[1] for side in fields for field in side],
            callback=lambda *_: (False, None),
        )
    workers = threads if threads > 1 else None
    return lambda frame: np.clip(model.predict(None, blocks(frame), n_workers=workers), *bounds)


# `features` adds the tables' columns. `windows` are the lengths, in seconds, of users' sittings.
PROBIT_GRID = grid(features=(False, True))
PROBIT_TIMED_GRID = grid(features=(True,), windows=((), (86_400, 600), (86_400, 600, 60)))


def myfm_probit(
    problem: Problem, seed: int, features: bool, windows: Sequence[int] = (), epochs: int = 200
) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """myFM at its documentation's best: ordered probit, and who rated what on both sides.

    Where rows have times it gets the date too, as there. It returns each level's probability.
    """
    from myfm import MyFMOrderedProbit, RelationBlock

    train, rated = problem.train, problem.matrix()
    fields = []
    for role, implicit in (("user", rated), ("item", rated.T.tocsr())):
        own = problem.fields(role)[: None if features else 1]
        fields.append([*own, sparse.diags(np.maximum(implicit.getnnz(1), 1) ** -0.5) @ implicit])
    users, items = (sparse.hstack(side, "csr", np.float64) for side in fields)

    def occasions(frame: pd.DataFrame) -> list[np.ndarray]:
        if "timestamp" not in train:
            return []
        time, user = frame["timestamp"].to_numpy(), problem.user_positions(frame["user"])
        return [time // 86_400, *((user << 32) + time // window for window in windows)]

    known = [pd.Index(np.unique(keys)) for keys in occasions(train)]

    def design(frame: pd.DataFrame) -> tuple[Any, list[Any]]:
        columns = [sparse.csr_matrix((len(frame), 0))]
        for index, keys in zip(known, occasions(frame), strict=True):
            # An occasion with no training rows picks the last row, which is empty.
            columns.append(sparse.eye(len(index) + 1, len(index)).tocsr()[index.get_indexer(keys)])
        return sparse.hstack(columns, "csr", np.float64), [
            RelationBlock(problem.user_positions(frame["user"]), users),
            RelationBlock(problem.item_ids.get_indexer(frame["item"]), items),
        ]

    levels, level = np.unique(train["rating"], return_inverse=True)
    shapes = [*map(len, known), *(field.shape[1] for side in fields for field in side)]
    model, (main, blocks) = MyFMOrderedProbit(MYFM_RANK, random_seed=seed), design(train)
    with contextlib.redirect_stderr(io.StringIO()):
        model.fit(
            main,
            level,
            blocks,
            n_iter=epochs,
            n_kept_samples=epochs - MYFM_BURN_IN,
            group_shapes=shapes,
            callback=lambda *_: (False, None),
        )
    return lambda frame: pd.DataFrame(model.predict_proba(*design(frame)), frame.index, levels)


def _sharing_one(indicators: sparse.spmatrix) -> sparse.csr_matrix:
    return sparse.csr_matrix(
        sparse.diags(1 / np.maximum(indicators.getnnz(axis=1), 1)) @ indicators
    )

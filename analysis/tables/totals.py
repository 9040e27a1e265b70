"""What each feature does to the scores: for the average user, and for each one.

No single term says so, because items' biases and vectors, ungated features and pairs all take up
part of a feature's effect. So the scores themselves are regressed on the gated features, over the
rows of all users. Scores are sums of terms, so each term is regressed alone and none is written out
for every user and row.
"""

from dataclasses import replace
from functools import reduce
from operator import mul

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from bpfis.inference.columns import INTERVAL_Z, Columns
from bpfis.inference.posterior import Posterior
from bpfis.model.sparse.batch import CELLS, SETS, Batch, make_batch
from bpfis.model.sparse.design import Observations, kinds_of
from bpfis.model.sparse.matrix import Sparse, spaced, sums_by
from bpfis.model.terms import ids
from bpfis.model.terms.scoring import Values

GUIDE_DRAWS = 32
CONDITIONS = 16  # items, at most
ROWS_WITH_CONTEXT, PANEL, AT_ONCE = 50_000, 1000, 4096
NUMBERS = 2_000_000  # of sets' columns, at once


class Totals:
    """It holds what all users share. Arrays have the features last, and `x` a 1 after them."""

    @torch.no_grad()
    def __init__(self, posterior: Posterior) -> None:
        self.posterior, system = posterior, posterior.system
        self.draws = posterior.spread(GUIDE_DRAWS)
        # After the draws, which give the spread, come the means of every sweep, if there are any.
        count = len(self.draws)
        extra = posterior.averaged.members * (posterior.averaged is not posterior)
        self.drawn, self.means, self.count = slice(count), slice(-extra, None), count + extra
        additive = system.network is None or system.network.includes_sum
        ungated = (t for t in system.terms if not any(x.gated for x in t.left))
        terms = tuple(term for term in ungated if additive or not term.has_embeddings)
        self.system = replace(system, terms=terms, network=None)
        self.k = system.k if ids.user_item(system.k) in terms else 0

        rows, weight = _reference(posterior)
        x = sparse.hstack([to_scipy(posterior.design.gated(rows)), np.ones((len(rows), 1))], "csr")
        weighted = sparse.csr_array(x.multiply(weight[:, None]))
        self.gram = (x.T @ weighted).toarray()
        self.contrast = _contrast(self.gram, posterior.design.gated_field.cpu().numpy())
        regression, self.varies = _regression(self.gram)
        self.solve = self.contrast @ regression
        usual = self._vectors(spaced(posterior.rows.user.unique_consecutive(), PANEL)).mean(0)
        shared, self.scores, self.sets = self._products(rows, weighted, usual)
        self.shared = shared @ self.solve.T  # (draws, 1 + k, features)
        self.population = np.einsum("dk,dkf->df", usual, self.shared)
        self.rows, self.weight, self.x, self.weighted = rows, weight, x, weighted
        self.regression = regression

        # Items differ for other reasons too, and a feature gets its own items' luck.
        by_item = _by_item(rows) @ weighted
        residual = self._beyond_features(self.scores[:, self.means].mean(1, keepdims=True))
        self.spread = 0.0 if _has_conditions(posterior) else weight @ residual[:, 0] ** 2
        self.luck = self.spread * (self.solve @ (by_item.T @ by_item) * self.solve).sum(1)

    @property
    def by_guide(self) -> bool:
        """A guide's draws are given the gates, so they lack the doubt about who is on."""
        return not self.posterior.sampled and self.posterior.system.selects

    def _between_users(self) -> np.ndarray | float:
        """(features,): the variance of the mean of users' tastes, where the draws lack it."""
        posterior, hyper = self.posterior, self.posterior.hypers[0]
        if not self.by_guide or "personal_weight/scale" not in hyper:
            return 0.0
        size = posterior.design.features
        users = (posterior.keys["cells"] % size).bincount(minlength=size).clamp_min(1)
        tastes = hyper["gate/rate"].mean(1) * hyper["personal_weight/scale"][:, 0] ** 2
        return (tastes / users).cpu().numpy()

    def _beyond_features(self, columns: np.ndarray) -> np.ndarray:
        """(rows, columns): what the regression on the features leaves of each."""
        left = columns - self.x[:, :-1] @ (self.regression @ (self.weighted.T @ columns))
        return left - self.weight @ left

    def of_sets(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What each of some sets adds beyond its features and its pairs, and the error of that.

        It is the set's slope when only those join the regression; NaN where they say it all.
        members: (sets, order)
        """
        x, by_item, found = self.x.tocsc(), _by_item(self.rows), []
        order, weight = members.shape[1], self.weight[:, None]
        for part in np.array_split(members, -(-members.size * len(weight) // NUMBERS)):
            sets = (part, *(np.delete(part, n, 1) for n in range(order * (order > 2))))
            whole, *pairs = (reduce(mul, (x[:, f] for f in one.T)).toarray() for one in sets)
            left, *pairs = map(self._beyond_features, (whole, *pairs))
            least = 1e-6 * self.weight @ whole**2
            while pairs:  # Gram-Schmidt
                pair, *pairs = pairs
                size = self.weight @ pair**2
                along = weight * pair / np.where(size > least, size, np.inf)
                left, *pairs = (y - pair * (along * y).sum(0) for y in (left, *pairs))
            size = self.weight @ left**2
            contrast = weight * left / np.where(size > least, size, np.nan)
            slopes = contrast.T @ self.scores
            mean = slopes[:, self.means].mean(1)
            luck = (self.spread - mean**2 * size).clip(0) * ((by_item @ contrast) ** 2).sum(0)
            found.append((mean, np.sqrt(luck + slopes[:, self.drawn].var(1, ddof=1))))
        mean, error = map(np.concatenate, zip(*found, strict=True))
        return mean, error

    def _values(self, batch: Batch) -> Values:
        keys = {space: keys for space, keys in batch.keys.items() if space not in CELLS.values()}
        values = self.posterior.draws(keys, self.draws)
        if self.count == len(self.draws):
            return values
        means = self.posterior.stacked_means(keys)
        return {name: torch.cat([x, means[name]], 1) for name, x in values.items()}

    def _products(
        self, rows: Observations, weighted: sparse.csr_array, usual: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, dict[int, tuple[np.ndarray, sparse.csr_array]]]:
        """The weighted features' products with the scores of a blank user, and with items' vectors.

        Then (rows, draws), the `usual` user's scores; and by order, the sets' keys and products.
        """
        posterior, scores = self.posterior, []
        shared = np.zeros((weighted.shape[1], self.count, 1 + self.k))
        found: dict[int, list] = {order: [] for order in posterior.system.orders}
        for start in range(0, len(rows), AT_ONCE):
            batch = make_batch(
                posterior.design, rows.between(start, start + AT_ONCE), posterior.system.orders
            )
            values, part = self._values(batch), weighted[start : start + AT_ONCE].T
            values["user"] = torch.zeros_like(values["user"])
            columns = [self.system.score(batch, values)[..., None]]
            columns += [self.system.scope(batch, values).vector(ids.item(self.k))] if self.k else []
            table = torch.cat(columns, -1).cpu().numpy()
            shared += (part @ table.reshape(len(table), -1)).reshape(shared.shape)
            scores.append(np.einsum("rdk,dk->rd", table, usual).astype(np.float32))
            for order, parts in found.items():
                product = (part @ to_scipy(batch.entries(SETS[order]))).tocoo()
                keys = batch.keys[SETS[order]].cpu().numpy()
                parts.append((keys[product.col], product.row, product.data))
        sets = {}
        for order, parts in found.items():
            key, feature, amount = map(np.concatenate, zip(*parts, strict=True))
            keys, place = np.unique(key, return_inverse=True)
            sets[order] = (
                keys,
                sparse.csr_array((amount, (place, feature)), (len(keys), len(shared))),
            )
        return np.moveaxis(shared, 0, -1), np.concatenate(scores), sets

    def _vectors(self, users: Tensor) -> np.ndarray:
        """(users, draws, 1 + k): a 1, and each one's vector."""
        design, ones = self.posterior.design, np.ones((len(users), self.count, 1))
        if not self.k:
            return ones
        rows = Observations.of(design, users, torch.full_like(users, -1))
        batch = make_batch(replace(design, sittings=None), rows, range(0))
        vectors = self.system.scope(batch, self._values(batch)).vector(ids.user(self.k))
        return np.concatenate([ones, vectors.cpu().numpy()], -1)

    @torch.no_grad()
    def columns(self, users: Tensor, tables: dict[int, Columns]) -> Columns:
        """`population` and `total`, with 90% intervals, from sorted users' tables of each order.

        The parts' variances are added as if they were independent, which errs on the wide side.
        """
        size, term = len(self.luck), tables[1]["population"]
        own, own_variance = (x.reshape(len(users), size) for x in _moments(tables[1]))
        total, variance = own @ self.contrast.T, own_variance @ self.contrast.T**2 + self.luck
        for start in range(0, len(users), AT_ONCE // 16):
            part = slice(start, start + AT_ONCE // 16)
            drawn = self._vectors(users[part]).swapaxes(0, 1) @ self.shared
            total[part] += drawn[self.means].mean(0)
            variance[part] += drawn[self.drawn].var(0, ddof=1)
        for order, (keys, products) in self.sets.items():
            owner, key = np.divmod(tables[order]["key"].cpu().numpy(), size**order)
            known = np.isin(key, keys)
            places = (
                np.searchsorted(users.cpu().numpy(), owner[known]),
                keys.searchsorted(key[known]),
            )
            mean, spread = (
                sparse.csr_array((x[known], places), (len(users), len(keys)))
                for x in _moments(tables[order])
            )
            total += (mean @ products) @ self.solve.T
            shares = products[:, :-1].multiply(1 / self.gram.diagonal()[:-1].clip(1e-12))
            variance += (spread @ shares.power(2)).toarray()
        # A feature that the sample of rows lacks has only its own term to go by.
        missed = term.cpu().numpy().reshape(total.shape) * ~self.varies
        population = (
            self.population[self.means].mean(0) + missed,
            self.population[self.drawn].var(0, ddof=1) + self.luck + self._between_users(),
        )
        found: dict[str, np.ndarray] = {}
        for name, (mean, spread) in {
            "population": population,
            "total": (total + missed, variance),
        }.items():
            half = INTERVAL_Z * np.sqrt(spread)
            found |= {name: mean, f"{name}_lower": mean - half, f"{name}_upper": mean + half}
        return {name: term.new_tensor(x.ravel()) for name, x in found.items()}


def _has_conditions(posterior: Posterior) -> bool:
    """Whether its rows are of a design's conditions, and not of a sample of items."""
    system = posterior.system
    return bool(system.tastes) and not system.k and posterior.design.items <= CONDITIONS


def _reference(posterior: Posterior) -> tuple[Observations, np.ndarray]:
    """Rows that stand for all, of a user whom the model does not know; and their shares."""
    rows, counts = posterior.rows, posterior.item_counts
    if rows.gated.entries:
        rows = rows.take(spaced(torch.arange(len(rows), device=counts.device), ROWS_WITH_CONTEXT))
        rows, counts = replace(rows, time=None), torch.ones_like(rows.user)
    else:
        items = counts.nonzero()[:, 0]
        rows, counts = Observations.of(posterior.design, items, items), counts[items]
    if _has_conditions(posterior):  # each counts alike, as in a balanced design
        kind = kinds_of(posterior.design.gated(rows))[1]
        counts = counts / sums_by(kind, counts.double(), len(kind))[kind]
    weight = counts.cpu().numpy()
    return replace(rows, user=torch.full_like(rows.user, -1)), weight / weight.sum()


def _by_item(rows: Observations) -> sparse.csr_array:
    """(items, rows): it adds up the rows of each item."""
    item = np.unique(rows.item.cpu().numpy(), return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(item)), (item, np.arange(len(item)))))


def _regression(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What turns the weighted products of `x` with a score into slopes; and which features vary."""
    mean = gram[-1, :-1]
    covariance = gram[:-1, :-1] - np.outer(mean, mean)
    varies = covariance.diagonal() > 1e-12
    unit = np.outer(*[varies / np.sqrt(covariance.diagonal().clip(1e-12))] * 2)
    inverse = np.linalg.pinv(covariance * unit, 1e-7, hermitian=True) * unit
    return np.column_stack([inverse, -inverse @ mean]), varies


def _contrast(gram: np.ndarray, column: np.ndarray) -> np.ndarray:
    """(features, features). Where no row has two of a column's values, each is against the rest.

    Their slopes alone would be against the rows with none of them, of which there may be none.
    """
    contrast, share = np.eye(len(column)), gram[-1, :-1]
    for members in (np.flatnonzero(column == one) for one in np.unique(column)):
        block = np.ix_(members, members)
        if np.allclose(gram[block], np.diag(share[members]), rtol=1e-6, atol=0):
            others = share[members] / (1 - share[members, None]).clip(1e-12)
            contrast[block] = np.where(np.eye(len(members), dtype=bool), 1, -others)
    return contrast


def _moments(table: Columns) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of what each cell's own weight adds."""
    on, effect, upper = (
        table[x].double().cpu().numpy() for x in ("probability", "effect", "upper")
    )
    return on * effect, on * ((upper - effect) / INTERVAL_Z) ** 2 + on * (1 - on).clip(
        0
    ) * effect**2


def to_scipy(matrix: Sparse) -> sparse.csr_array:
    parts = (matrix.weights.double(), matrix.columns, matrix.starts)
    arrays = tuple(part.contiguous().cpu().numpy() for part in parts)
    return sparse.csr_array(arrays, (len(matrix), matrix.width))

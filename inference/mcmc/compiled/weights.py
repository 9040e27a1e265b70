"""The twin of `weights.Regression`, for one site."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.compiled import (
    Runs,
    by_chain,
    by_key,
    compiled,
    copy_by_chain,
    indices,
    runs_of,
)
from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.slopes import uses
from bpfis.model.rng import normal
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.term import Lookup, Site


class Table(NamedTuple):
    """Each is (chains, keys, width)."""

    value: np.ndarray
    centre: np.ndarray  # the conditional mean
    loc: np.ndarray
    precision: np.ndarray
    standard: np.ndarray  # Normal draws


class Slopes(NamedTuple):
    """An entry's slope is its strength, times 1 for a scalar and its row's partner for a vector."""

    runs: Runs  # (keys, rows)
    strength: np.ndarray  # (chains or 1, entries)
    partner: np.ndarray  # (chains, rows, k)
    alike: np.ndarray  # (rows,) equal for rows that are known to have the same partner


@dataclass(frozen=True, eq=False)
class CompiledRegression:
    """An entry's slope must be a strength times one vector of its row, as `covers` checks."""

    target: Target
    site: Site
    entries: str

    def covers(self) -> bool:
        system, lookups = self.target.system, self._lookups
        gated = {lookup.gated and system.selects for lookup in lookups}
        products = [x for x in lookups if x.multiplies]
        return len(gated) == 1 and not (products and (True in gated or products[-1].order > 2))

    @property
    def _lookups(self) -> list[Lookup]:
        return [lookup for lookup, _ in uses(self.target.system, self.site, self.entries)]

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, site, scope = self.target, self.site, self.target.scope(state)
        matrix, old = target.batch.entries(self.entries), state.values[site.name]
        runs = target.once(("runs", self.entries), lambda: runs_of(matrix.T))
        strength, first = runs.x[None], self._lookups[0]
        if scope.selects(first):
            cell = target.once(("cell of", self.entries), lambda: self._cells(first.order))
            strength = by_chain(take(scope.selection(first.order), cell)) * strength

        vectors, pairs = [old.new_zeros(len(matrix), old.shape[1], site.k)], False
        sources = set[str]()
        for lookup, partners in uses(target.system, site, self.entries):
            if lookup.multiplies:  # a feature's partner is the row's sum, less its own part
                pairs, partners = True, (Lookup("features", site, embedding=True),)
            vectors += scope.vectors(partners)
            sources |= {one.source for one in partners}
        alike = np.arange(len(matrix), dtype=np.uint32)
        if sources <= {"users"}:
            alike = indices(target.batch.entries("users").columns * len(sources))
        partner = reduce(add, vectors[1:] or vectors)
        loc, scale = target.priors.of_weights(site, target.batch.keys[site.space], state.values)
        drawn = (by_chain(part) for part in (loc, scale**-2, normal(old, step.rng)))
        table = Table(copy_by_chain(old), copy_by_chain(old), *drawn)
        response, precision = target.working(state, step)
        residual = copy_by_chain(response - state.score)
        partners_of_rows = (copy_by_chain if pairs else by_chain)(partner)
        # Most other keys have too few rows, or slopes too nearly orthogonal, to repay a solve.
        flags = (pairs, site.space == "users", site.space != "sides")
        design = Slopes(runs, strength, partners_of_rows, alike)
        _regress(design, table, by_chain(precision), residual, *flags)
        notes = {f"{site.name}/centre": by_key(table.centre)}
        score = response - by_key(residual)
        return state.moved({site.name: by_key(table.value)}, score, **notes), None

    def _cells(self, order: int) -> Tensor:
        """The cell of each entry, with the entries sorted by key."""
        by_set = torch.argsort(self.target.batch.entries(self.entries).columns, stable=True)
        return take(self.target.batch.cells[order].entries.columns, by_set)


@compiled
def _regress(
    design: Slopes,
    table: Table,
    precision: np.ndarray,
    residual: np.ndarray,
    pairs: bool,
    jointly: bool,
    every_key: bool,
) -> None:
    """precision, residual: (chains, rows). Neighbouring rows that are alike count as one."""
    (runs, strength, partner, alike), (chains, keys, width) = design, table.value.shape
    k, most = partner.shape[2], 0
    for key in range(keys):
        most = max(most, int(np.int64(runs.starts[key + 1]) - np.int64(runs.starts[key])))
    # For each such stretch of rows: where it ends, the root of its precision, and its slopes and
    # residual times that root.
    ends, roots = np.empty(most, np.uint32), np.empty(most, np.float32)
    slopes, before = np.empty((width, most), np.float32), np.empty(most, np.float32)
    errors, gram = np.empty(most, np.float32), np.empty((width + 2, width))
    change, scalar = np.empty(width, np.float32), width - k
    for c in range(chains):
        x = strength[c % len(strength)]
        for key in range(keys):
            first, last = runs.starts[key], runs.starts[key + 1]
            if first == last and not every_key:
                continue
            count, curvature, gradient = 0, 0.0, 0.0
            for e in range(first, last):
                row = runs.place[e]
                curvature += precision[c, row] * x[e] * x[e]
                gradient += precision[c, row] * x[e] * residual[c, row]
                if e + 1 < last and alike[runs.place[np.uint32(e + 1)]] == alike[row]:
                    continue
                root, own = np.float32(np.sqrt(curvature) + 1e-15), x[e] * np.float32(pairs)
                ends[count], roots[count], slopes[0, count] = e + 1, root, root
                errors[count] = before[count] = gradient / root
                for d in range(k):
                    place = np.uint32(scalar + d)
                    rest = partner[c, row, d] - own * table.value[c, key, place]
                    slopes[place, np.uint32(count)] = root * rest
                count, curvature, gradient = count + 1, 0.0, 0.0
            if jointly:
                _draw_vector(slopes, errors, count, table, c, key, change, gram)
            else:
                _draw_coordinates(slopes, errors, count, table, c, key, change)
            for n in range(count):
                shift = (before[n] - errors[n]) / roots[n]
                for e in range(ends[n - 1] if n else first, ends[n]):
                    residual[c, runs.place[e]] -= x[e] * shift
                    for d in range(k if pairs else 0):
                        partner[c, runs.place[e], d] += runs.x[e] * change[np.uint32(scalar + d)]
            for d in range(width):
                table.value[c, key, d] += change[d]


@compiled
def _draw_coordinates(
    slopes: np.ndarray,
    errors: np.ndarray,
    count: int,
    table: Table,
    c: int,
    key: int,
    change: np.ndarray,
) -> None:
    for d in range(len(change)):
        curvature = table.precision[c, key, d]
        gradient = curvature * (table.loc[c, key, d] - table.value[c, key, d])
        for e in range(count):
            curvature += slopes[d, e] * slopes[d, e]
            gradient += slopes[d, e] * errors[e]
        table.centre[c, key, d] += gradient / curvature
        change[d] = step = gradient / curvature + table.standard[c, key, d] / np.sqrt(curvature)
        for e in range(count):
            errors[e] -= step * slopes[d, e]


@compiled
def _draw_vector(
    slopes: np.ndarray,
    errors: np.ndarray,
    count: int,
    table: Table,
    c: int,
    key: int,
    change: np.ndarray,
    lower: np.ndarray,
) -> None:
    """`lower` becomes the Cholesky factor, above a row for the mean and one for the noise."""
    width = len(change)
    for i in range(width):
        prior = table.precision[c, key, i]
        for j in range(i + 1):
            product = np.float32(0)
            for e in range(count):
                product += slopes[i, e] * slopes[j, e]
            # The factor keeps single precision from losing a weak prior beside strong data.
            rest = product * (1 + 1e-5) + prior if i == j else np.float64(product)
            for d in range(j):
                rest -= lower[i, d] * lower[j, d]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
        gradient = prior * (table.loc[c, key, i] - table.value[c, key, i])
        for e in range(count):
            gradient += slopes[i, e] * errors[e]
        rest = np.float64(gradient)
        for d in range(i):
            rest -= lower[i, d] * lower[width, d]
        lower[width, i], lower[width + 1, i] = rest / lower[i, i], table.standard[c, key, i]
    for i in range(width - 1, -1, -1):
        for side in range(width, width + 2):
            for d in range(i + 1, width):
                lower[side, i] -= lower[d, i] * lower[side, d]
            lower[side, i] /= lower[i, i]
        table.centre[c, key, i] += lower[width, i]
        change[i] = step = np.float32(lower[width, i] + lower[width + 1, i])
        for e in range(count):
            errors[e] -= step * slopes[i, e]

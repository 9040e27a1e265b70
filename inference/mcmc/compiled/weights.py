"""The twin of `weights.Regression`, for one site."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.compiled.algebra import add_row, dot, factor, gram_of, unwhiten, whiten
from bpfis.inference.mcmc.compiled.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    indices,
    one_or_each,
    runs_of,
)
from bpfis.inference.mcmc.compiled.lanes import AHEAD, padded, prefetch
from bpfis.inference.mcmc.compiled.partners import Partners, expect, partners_of, put_partner
from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.slopes import uses
from bpfis.model.compiled import compiled
from bpfis.model.rng import normal
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.term import Lookup, Site

# A vector with fewer entries than this does not repay a solve, and is drawn a number at a time.
SOLVED = 32


class Table(NamedTuple):
    """Each is (chains, keys, width), but the prior may have one key for all."""

    value: np.ndarray
    loc: np.ndarray
    scale: np.ndarray
    drawn: np.ndarray  # Normal draws, which are replaced by the conditional means


class RowArrays(NamedTuple):
    """An entry's strength is its value times its cell's selection."""

    runs: Runs  # (keys, rows)
    cell: np.ndarray  # (entries,), or none where nothing is selected
    on: np.ndarray  # (chains, cells)
    precision: np.ndarray  # (chains, rows)
    residual: np.ndarray  # (chains, rows)


class Scratch(NamedTuple):
    """For one key. A stretch is some neighbouring rows that have the same partner."""

    slopes: np.ndarray  # (stretches, ·): slopes and then the residual, times a root of precision
    inverse: np.ndarray  # (stretches,) of that root
    ends: np.ndarray  # (stretches,)
    gram: np.ndarray
    gradient: np.ndarray
    change: np.ndarray
    precision: np.ndarray


def table_of(target: Target, state: State, site: Site, rng: torch.Generator) -> Table:
    old, (loc, scale) = state.values[site.name], target.prior(state, site)
    return Table(copy_by_chain(old), one_or_each(loc), one_or_each(scale), draws_like(old, rng))


def draws_like(table: Tensor, rng: torch.Generator) -> np.ndarray:
    return normal(table.transpose(0, 1), rng).numpy()


def scratch_for(site: Site, runs: Runs) -> Scratch:
    most, size = int(np.diff(runs.starts).max(initial=0)), padded(site.width + 1)
    wide = padded(site.scalar + padded(site.k) + 1)
    shapes = (most, wide), most, most, (site.width + 3, size), size, size, size
    slopes, inverse, ends, *rest = (np.zeros(shape, np.float32) for shape in shapes)
    return Scratch(slopes, inverse, ends.view(np.uint32), *rest)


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
        runs, first = runs_of(target.batch.entries(self.entries).T), self._lookups[0]
        cell, on = runs.place[:0], np.zeros((0, 0), np.float32)
        if scope.selects(first):
            cell = target.once(("cell of", self.entries), lambda: self._cells(first.order))
            on = by_chain(scope.selection(first.order))
        table = table_of(target, state, site, step.rng)
        response, precision = target.working(state, step)
        rows = RowArrays(runs, cell, on, by_chain(precision), by_chain(response - state.score))
        # Users' and items' side features are one table, drawn a side at a time.
        every_key = site.space != "sides"
        if site.k:
            partners = partners_of(target, state, site, self.entries)
            pairs = any(lookup.multiplies for lookup in self._lookups)
            flags = (pairs, 0 if site.space == "users" else SOLVED, every_key)
            _vectors(rows, partners, table, scratch_for(site, runs), int(site.scalar), *flags)
        else:
            _scalars(rows, table, every_key)
        notes = {f"{site.name}/centre": by_key(table.drawn)} if site.personal else {}
        score = by_key(rows.residual).neg_().add_(response)
        return state.moved({site.name: by_key(table.value)}, score, **notes), None

    def _cells(self, order: int) -> np.ndarray:
        """The cell of each entry, with the entries sorted by key."""
        by_set = torch.argsort(self.target.batch.entries(self.entries).columns, stable=True)
        return indices(take(self.target.batch.cells[order].entries.columns, by_set))


@compiled
def _strength(rows: RowArrays, c: int, e: int) -> np.float32:
    x = rows.runs.x[e & rows.runs.mask]
    return x * rows.on[c, rows.cell[e]] if len(rows.cell) else x


@compiled
def _scalars(rows: RowArrays, table: Table, every_key: bool) -> None:
    runs = rows.runs
    for c in range(len(table.value)):
        precision, residual = rows.precision[c], rows.residual[c]
        for key in range(table.value.shape[1]):
            first, last = runs.starts[key], runs.starts[key + 1]
            if first == last and not every_key:
                continue
            old, loc = table.value[c, key, 0], table.loc[c, min(key, table.loc.shape[1] - 1), 0]
            curvature = 1 / np.float64(table.scale[c, min(key, table.scale.shape[1] - 1), 0]) ** 2
            gradient = curvature * (loc - old)
            for e in range(first, last):
                row, x = runs.place[e], _strength(rows, c, e)
                curvature += precision[row] * x * x
                gradient += precision[row] * x * residual[row]
            mean = gradient / curvature
            change = np.float32(mean + table.drawn[c, key, 0] / np.sqrt(curvature))
            table.value[c, key, 0], table.drawn[c, key, 0] = old + change, old + mean
            for e in range(first, last):
                residual[runs.place[e]] -= _strength(rows, c, e) * change


@compiled
def _vectors(
    rows: RowArrays,
    partners: Partners,
    table: Table,
    scratch: Scratch,
    scalar: int,
    pairs: bool,
    solved: int,
    every_key: bool,
) -> None:
    """With `pairs`, the keys are features, and each other's partners."""
    runs, (chains, keys, width), query = rows.runs, table.value.shape, partners.query
    slopes, change = scratch.slopes, scratch.change
    merges = not partners.of_items.shape[1] and not partners.of_features.shape[1]
    for c in range(chains):
        precision, residual = rows.precision[c], rows.residual[c]
        for key in range(keys):
            first, last = runs.starts[key], runs.starts[key + 1]
            if first == last and not every_key:
                continue
            count, curvature, gradient = 0, np.float32(0), np.float32(0)
            for e in range(first, last):
                if e + 2 * AHEAD < len(runs.place):
                    later = runs.place[e + 2 * AHEAD]
                    prefetch(precision, later)
                    prefetch(residual, later)
                    expect(partners, c, later, runs.place[e + AHEAD])
                row, x, after = runs.place[e], _strength(rows, c, e), np.uint32(e + 1)
                curvature += precision[row] * x * x
                gradient += precision[row] * x * residual[row]
                if merges and after < last and query[runs.place[after]] == query[row]:
                    continue
                root, n = np.sqrt(curvature), np.uint32(count)
                inverse = np.float32(1) / root if root else root
                scratch.ends[n], scratch.inverse[n], slopes[n, 0] = after, inverse, root
                at = count * slopes.shape[1] + scalar
                put_partner(partners, c, row, key if pairs else -1, root, slopes, at)
                slopes[n, np.uint32(width)] = gradient * inverse
                count, curvature, gradient = count + 1, np.float32(0), np.float32(0)
            gram_of(slopes, count, width, scratch.gram)
            _draw(table, c, key, scratch, last - first >= solved)
            for stretch in range(count):
                shift = dot(slopes, stretch, change) * scratch.inverse[stretch]
                for e in range(first, scratch.ends[stretch]):
                    residual[runs.place[e]] -= _strength(rows, c, e) * shift
                first = scratch.ends[stretch]
            for d in range(width - scalar if pairs else 0):
                partners.of_features[c, key, d] += change[scalar + d]


@compiled
def _draw(table: Table, c: int, key: int, scratch: Scratch, jointly: bool) -> None:
    """Move a key's vector by `change`, from a Gram matrix whose last column is the gradient."""
    gram, gradient, change, prior = scratch[3:]
    value, drawn, width = table.value[c, key], table.drawn[c, key], table.value.shape[2]
    loc = table.loc[c, min(key, table.loc.shape[1] - 1)]
    scale = table.scale[c, min(key, table.scale.shape[1] - 1)]
    for d in range(width):
        prior[d] = np.float32(1) / (scale[d] * scale[d])
        gradient[d], gram[d, width] = gram[d, width] + prior[d] * (loc[d] - value[d]), 0
    if jointly:
        factor(gram, width, prior)
        whiten(gram, width, gradient)
        for d in range(width):
            change[d] = gradient[d] + drawn[d]
        unwhiten(gram, width, gradient)
        unwhiten(gram, width, change)
        for d in range(width):
            value[d], drawn[d] = value[d] + change[d], value[d] + gradient[d]
        return
    for d in range(width):
        variance = np.float32(1) / (gram[d, d] + prior[d])
        mean = gradient[d] * variance
        change[d] = step = mean + drawn[d] * np.sqrt(variance)
        value[d], drawn[d] = value[d] + step, value[d] + mean
        add_row(gradient, -step, gram, d)

"""Kernels for tables of weights, given a Normal working response."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.loops.algebra import add_row, dot, factor, gram_of, unwhiten, whiten
from bpfis.inference.mcmc.loops.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    indices,
    normal_by_chain,
    of_key,
    one_or_each,
    row_of,
    runs_of,
)
from bpfis.inference.mcmc.loops.lanes import AHEAD, padded, prefetch
from bpfis.inference.mcmc.loops.partners import Partners, expect, partners_of, put_partner, uses
from bpfis.inference.mcmc.state import State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.model.compiled import compiled
from bpfis.model.rng import normal
from bpfis.model.sparse.matrix import dots, take
from bpfis.model.terms.term import Lookup, Site

# A vector with fewer entries than this does not repay a solve, and is drawn a number at a time.
SOLVED = 32
# Embeddings that multiply each other can only creep along together. Overrelaxed draws, which land
# on the far side of their conditional's mean, keep them moving one way (Adler, 1981).
MEMORY = -0.75


class Table(NamedTuple):
    """Each is (chains, keys, width), but the prior may have one key for all."""

    value: np.ndarray
    loc: np.ndarray
    scale: np.ndarray
    drawn: np.ndarray  # Normal draws, which are replaced by the conditional means
    memory: np.float32 = np.float32(0)  # a draw's correlation with the value that it replaces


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


class Products(NamedTuple):
    """The pairs or the triples whose weights are products of features' embeddings."""

    cells: Runs  # (rows, cells)
    members: np.ndarray  # (cells, order) features
    on: np.ndarray  # (chains, cells or 1)


def table_of(target: Target, state: State, sites: list[Site], step: Step) -> Table:
    """Of some sites of one space, side by side."""
    parts = zip(*((state.values[x.name], *target.prior(state, x)) for x in sites), strict=True)
    old, loc, scale = (torch.cat(part, -1) if len(part) > 1 else part[0] for part in parts)
    drawn, memory = normal_by_chain(old, step.rng), np.float32(MEMORY * step.long)
    return Table(copy_by_chain(old), one_or_each(loc), one_or_each(scale), drawn, memory)


def scratch_for(width: int, runs: Runs) -> Scratch:
    most, size = int(np.diff(runs.starts).max(initial=0)), padded(width + 1)
    shapes = (most, padded(padded(width - 1) + 2)), most, most, (width + 3, size), size, size, size
    slopes, inverse, ends, *rest = (np.zeros(shape, np.float32) for shape in shapes)
    return Scratch(slopes, inverse, ends.view(np.uint32), *rest)


@dataclass(frozen=True, eq=False)
class Regression(Kernel):
    """An exact draw of each row of a table in turn.

    With slopes H, residuals e and precisions W in a key's rows, and a prior N(m, 1 / P), its vector
    w moves by N(A⁻¹ (Hᵀ W e + P (m − w)), A⁻¹), where A = Hᵀ W H + P.
    """

    site: Site
    entries: str  # users' and items' side features are one table, drawn a side at a time

    @property
    def updates(self) -> list[str]:
        return [self.site.name]

    @cached_property
    def _lookups(self) -> list[Lookup]:
        lookups = [lookup for lookup, _ in uses(self.target.system, self.site, self.entries)]
        if self.target.system.selects and len({lookup.gated for lookup in lookups}) > 1:
            raise ValueError(f"chains need all the terms of {self.site.name} gated, or none")
        return lookups

    def __call__(self, state: State, step: Step) -> Move:
        target, site, scope = self.target, self.site, self.target.scope(state)
        runs, first = runs_of(target.batch.entries(self.entries).T), self._lookups[0]
        cell, on = runs.place[:0], np.zeros((0, 0), np.float32)
        if scope.selects(first) and not first.multiplies:
            cell = target.once(("cell of", self.entries), lambda: self._cells(first.order))
            on = by_chain(scope.selection(first.order))
        table = table_of(target, state, [site], step)
        response, precision = target.working(state, step)
        rows = RowArrays(runs, cell, on, by_chain(precision), by_chain(response - state.score))
        if site.k:
            self._draw_vectors(state, rows, table)
        else:
            _scalars(rows, table, site.space != "sides")
        means = {site: by_key(table.drawn)} if site.personal else {}
        score = by_key(rows.residual).neg_().add_(response)
        return state.moved({site.name: by_key(table.value)}, score, means=means), None

    def _draw_vectors(self, state: State, rows: RowArrays, table: Table) -> None:
        target, site, scope = self.target, self.site, self.target.scope(state)
        product = next((lookup for lookup in self._lookups if lookup.multiplies), None)
        # Pairs that are always on need not be listed.
        pools = product is not None and product.order == 2 and not scope.selects(product)
        partners = partners_of(target, state, site, self.entries, pools)
        given = rows, partners, table, scratch_for(site.width, rows.runs), int(site.scalar)
        if product is None or pools:
            _vectors(*given, pools, 0 if site.personal else SOLVED, site.space != "sides")
            return
        cells, sets = target.batch.cells[product.order], target.batch.members[product.order]
        members = target.once(("members", product), lambda: indices(take(sets.T, cells.set_of)))
        on: Tensor = torch.ones_like(state.values["offset"])
        on = scope.selection(product.order) if scope.selects(product) else on
        _factors(*given, Products(runs_of(cells.entries), members, by_chain(on)))

    def _cells(self, order: int) -> np.ndarray:
        """The cell of each entry, with the entries sorted by key."""
        by_set = torch.argsort(self.target.batch.entries(self.entries).columns, stable=True)
        return indices(take(self.target.batch.cells[order].entries.columns, by_set))


@dataclass(frozen=True, eq=False)
class Offset(Kernel):
    """An exact draw of the offset."""

    @property
    def updates(self) -> list[str]:
        return ["offset"]

    def __call__(self, state: State, step: Step) -> Move:
        (response, weight), old = self.target.working(state, step), state.values["offset"]
        prior = self.target.system.points["offset"] ** -2
        precision = weight.sum(0) + prior
        change = (dots(weight, response - state.score) - prior * old) / precision
        change = change + normal(old, step.rng) * precision.rsqrt()
        return state.moved({"offset": old + change}, state.score + change), None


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
            old, loc = table.value[c, key, 0], table.loc[c, row_of(table.loc, key), 0]
            curvature = 1 / np.float64(table.scale[c, row_of(table.scale, key), 0]) ** 2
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
            draw_vector(table, c, key, scratch, last - first >= solved)
            for stretch in range(count):
                shift = dot(slopes, stretch, change) * scratch.inverse[stretch]
                for e in range(first, scratch.ends[stretch]):
                    residual[runs.place[e]] -= _strength(rows, c, e) * shift
                first = scratch.ends[stretch]
            for d in range(width - scalar if pairs else 0):
                partners.of_features[c, key, d] += change[scalar + d]


@compiled
def _factors(
    rows: RowArrays, partners: Partners, table: Table, scratch: Scratch, scalar: int, sets: Products
) -> None:
    """`_vectors`, for features whose slopes also have a part from each listed set in the row."""
    runs, (chains, keys, width), slopes = rows.runs, table.value.shape, scratch.slopes
    for c in range(chains):
        for key in range(keys):
            first, count = runs.starts[key], runs.starts[key + 1] - runs.starts[key]
            for n in range(count):
                row, at = runs.place[first + n], n * slopes.shape[1] + scalar
                root = np.sqrt(rows.precision[c, row])
                slopes[n, 0] = x = root * _strength(rows, c, first + n)
                put_partner(partners, c, row, -1, x, slopes, at)
                slopes[n, width] = root * rows.residual[c, row]
                for e in range(sets.cells.starts[row], sets.cells.starts[row + 1]):
                    cell, holds = sets.cells.place[e], False
                    x = root * sets.cells.x[e & sets.cells.mask] * of_key(sets.on, c, cell)
                    for member in sets.members[cell]:
                        holds |= member == key
                    for d in range(scalar, width if holds and x else 0):
                        product = x
                        for member in sets.members[cell]:
                            product *= np.float32(1) if member == key else table.value[c, member, d]
                        slopes[n, d] += product
            gram_of(slopes, count, width, scratch.gram)
            draw_vector(table, c, key, scratch, True)
            for n in range(count):
                row = runs.place[first + n]
                rows.residual[c, row] -= dot(slopes, n, scratch.change) / np.sqrt(
                    rows.precision[c, row]
                )


@compiled
def draw_vector(table: Table, c: int, key: int, scratch: Scratch, jointly: bool) -> None:
    """Move a key's vector by `change`, from a Gram matrix whose last column is the gradient."""
    gram, gradient, change, prior = scratch[3:]
    value, drawn, width = table.value[c, key], table.drawn[c, key], table.value.shape[2]
    loc, scale = table.loc[c, row_of(table.loc, key)], table.scale[c, row_of(table.scale, key)]
    for d in range(width):
        prior[d] = np.float32(1) / (scale[d] * scale[d])
        gradient[d], gram[d, width] = gram[d, width] + prior[d] * (loc[d] - value[d]), 0
    reach, spread = np.float32(1) - table.memory, np.sqrt(np.float32(1) - table.memory**2)
    if jointly:
        factor(gram, width, prior)
        whiten(gram, width, gradient)
        for d in range(width):
            change[d] = reach * gradient[d] + spread * drawn[d]
        unwhiten(gram, width, gradient)
        unwhiten(gram, width, change)
        for d in range(width):
            value[d], drawn[d] = value[d] + change[d], value[d] + gradient[d]
        return
    for d in range(width):
        variance = np.float32(1) / (gram[d, d] + prior[d])
        mean = gradient[d] * variance
        change[d] = step = reach * mean + spread * drawn[d] * np.sqrt(variance)
        value[d], drawn[d] = value[d] + step, value[d] + mean
        add_row(gradient, -step, gram, d)

"""The twin of `personal.SpikeAndSlab`, for a likelihood with a Normal working response."""

import math
from dataclasses import dataclass
from functools import reduce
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
from bpfis.inference.mcmc.personal import SpikeAndSlab
from bpfis.inference.mcmc.personal_priors import STRIDES, WALK
from bpfis.inference.mcmc.sampler import State, Step
from bpfis.inference.mcmc.slopes import jumps
from bpfis.model.priors import POOL_STRENGTH, logit
from bpfis.model.rng import logistic, normal, uniform
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import SELECTIONS, Values


class Cells(NamedTuple):
    """Each is (chains, cells). The loop writes the first six."""

    weight: np.ndarray
    scale: np.ndarray
    active: np.ndarray
    odds: np.ndarray
    on: np.ndarray
    evidence: np.ndarray
    loc: np.ndarray
    heeds: np.ndarray
    direct: np.ndarray  # what else a unit of the cell adds when it is on
    standard: np.ndarray
    needed: np.ndarray


class Sets(NamedTuple):
    """The cells of pairs and triples, which a gate also switches."""

    of_gate: Runs  # (gates, sets)
    rows: Runs  # (sets, rows)
    parents: np.ndarray  # (sets, 3); a pair repeats one


class Features(NamedTuple):
    """Each is (chains, features, ...)."""

    population: np.ndarray  # the effect, its prior's mean and scale, and a Normal draw
    point: np.ndarray  # the log of the scale, and the log-odds of the rate
    prior: np.ndarray  # the pools of both, times their strength; and the strength
    walk: np.ndarray  # for each step: a stride in both, and the log of a uniform draw


@dataclass(frozen=True, eq=False)
class CompiledSpikeAndSlab(SpikeAndSlab):
    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, site, rng = self.target, self.site, step.rng
        order, system = ORDER[site.space], target.system
        name, matrix = SELECTIONS[order], target.batch.entries(site.space)
        tossed = name in system.selections
        weight, loc, scale, active, heeds, odds = self._cells(state, tossed)
        zeros, scope = torch.zeros_like(weight), target.scope(state)
        direct, of_sets = zeros, [(zeros[:0], zeros[:0])]
        if tossed and order == 1:
            without = target.scope(state.moved({site.name: zeros[..., None]}))
            direct = effects(system.terms, without, 1)[0]
            of_sets += [jumps(system, scope, higher) for higher in system.orders]
        alone, together = (by_chain(torch.cat(part)) for part in zip(*of_sets, strict=True))
        cells = Cells(
            *map(copy_by_chain, (weight, scale, active, odds, zeros, zeros)),
            *map(by_chain, (loc, heeds, direct, normal(zeros, rng), logistic(zeros, rng))),
        )
        rows = target.once(("runs", site.space), lambda: runs_of(matrix.T))
        groups = target.once(("groups", site.space, self.learns), self._groups)
        sets = target.once(("sets", site.space), lambda: self._sets(tossed and order == 1))
        features = self._features(state.values, step)
        response, precision = target.working(state, step)
        residual = copy_by_chain(response - state.score)
        shifts = self.learns and "population" in state.values
        flags = (shifts, self.learns, self._learns_rate, system.selects)
        given = (groups, rows, sets, alone, together, cells, features, by_chain(precision))
        _sweep(*given, residual, *flags)

        weight, scale, active = map(by_key, cells[:3])
        kept = torch.where(active > 0, weight, loc + scale * normal(loc, rng))
        drawn = self._learned(state.values, features) | {site.name: kept[..., None]}
        notes = {f"{site.name}/on": weight[..., None]}
        if tossed:
            drawn[name], notes[f"{name}/evidence"] = by_key(cells.on), by_key(cells.evidence)
        return state.moved(drawn, response - by_key(residual), **notes), None

    @property
    def _learns_rate(self) -> bool:
        return self.learns and self.target.priors.pools_rates and self.target.system.selects

    def _groups(self) -> Runs:
        """Cells that share no row: a feature's, where it learns, and otherwise each one alone."""
        cells, features = self.target.batch.cells[ORDER[self.site.space]], self.target.batch.keys
        if self.learns:
            return runs_of(Sparse.pick(cells.set_of, len(features["features"])).T)
        return runs_of(Sparse.pick(torch.arange(len(cells.set_of)), len(cells.set_of)))

    def _sets(self, linked: bool) -> Sets:
        batch, nothing = self.target.batch, torch.zeros(0, dtype=torch.long)
        higher = [batch.cells[order] for order in self.target.system.orders if linked]
        parents = torch.cat([nothing.view(3, 0), *(c.parents[[0, 1, -1]] for c in higher)], 1)
        each = torch.arange(parents.shape[1])
        third = parents[2] != parents[1]
        gate = torch.cat([parents[0], parents[1], parents[2][third]])
        shape = len(batch.keys[self.site.space]), len(each)
        of_gate = Sparse.from_entries(gate, torch.cat([each, each, each[third]]), None, shape)
        parts = [Sparse.empty(0, len(batch), nothing.device), *(c.entries.T for c in higher)]
        return Sets(runs_of(of_gate), runs_of(reduce(Sparse.above, parts)), indices(parents.T))

    def _features(self, values: Values, step: Step) -> Features:
        target, name = self.target, self.site.name
        features = target.batch.keys["features"][: None if self.learns else 0]
        zero = values["offset"].new_zeros(len(features), values["offset"].shape[1], 1)
        population, point, prior = [zero] * 3, [zero] * 2, [zero, zero, zero + 1]
        if self.learns:
            column = target.priors.design.gated_field[features]
            point[0] = values[f"{name}/scale"][features].log()
            prior[0] = values[f"{name}/pool"][column]
        if self._learns_rate:
            point[1], prior[1] = logit(values["gate/rate"][features]), values["gate/pool"][column]
        if self.learns and (site := target.system.weights.get("population")):
            population = [values["population"], *target.priors.of_weights(site, features, values)]
        each = zero[..., None].expand(-1, -1, WALK, 1)
        strides = normal(each, step.rng).exp() * zero.new_tensor(STRIDES)
        walk = [strides * normal(strides, step.rng), uniform(each, step.rng).log()]
        prior = [POOL_STRENGTH * part for part in prior]
        parts = ([*population, normal(zero, step.rng)], point, prior, walk)
        return Features(*(by_chain(torch.cat(part, -1)) for part in parts))

    def _learned(self, values: Values, features: Features) -> Values:
        if not self.learns:
            return {}
        point, keys = by_key(features.point), self.target.batch.keys["features"]
        drawn = {f"{self.site.name}/scale": point[..., :1].exp()}
        if self._learns_rate:
            drawn["gate/rate"] = point[..., 1:].sigmoid()
        drawn = {name: values[name].index_copy(0, keys, new) for name, new in drawn.items()}
        if "population" in values:
            drawn["population"] = by_key(features.population[..., :1])
        return drawn


@compiled
def _sweep(
    groups: Runs,
    rows: Runs,
    sets: Sets,
    alone: np.ndarray,
    together: np.ndarray,
    cells: Cells,
    features: Features,
    precision: np.ndarray,
    residual: np.ndarray,
    shifts: bool,
    learns: bool,
    learns_rate: bool,
    selects: bool,
) -> None:
    # What else its cell's being on adds to each row.
    others = np.zeros(residual.shape[1], np.float32)
    # For each cell of a group, with the cell off: the gain c + b a − h a² / 2 of being on with
    # weight a, and the weighted sum of `others`.
    fit = np.empty((len(groups.place) if learns else 1, 4))
    for c in range(len(residual)):
        for group in range(len(groups.starts) - 1):
            first, last = np.int64(groups.starts[group]), np.int64(groups.starts[group + 1])
            for n in range(last - first):
                cell = groups.place[first + n]
                for e in range(rows.starts[cell], rows.starts[cell + 1]):
                    others[rows.place[e]] = cells.direct[c, cell] * rows.x[e]
                for link in range(sets.of_gate.starts[cell], sets.of_gate.starts[cell + 1]):
                    linked = sets.of_gate.place[link]
                    none, every = alone[c, linked], together[c, linked]
                    for member in range(3):
                        parent = sets.parents[linked, member]
                        if parent != cell:
                            none *= np.float32(1) - cells.active[c, parent]
                            every *= cells.active[c, parent]
                    for e in range(sets.rows.starts[linked], sets.rows.starts[linked + 1]):
                        others[sets.rows.place[e]] += (none + every) * sets.rows.x[e]
                gain = b = h = q = 0.0
                for e in range(rows.starts[cell], rows.starts[cell + 1]):
                    row, x = rows.place[e], rows.x[e]
                    residual[c, row] += cells.active[c, cell] * (
                        others[row] + x * cells.weight[c, cell]
                    )
                    weighted = precision[c, row] * x
                    gain += precision[c, row] * others[row] * (residual[c, row] - others[row] / 2)
                    b += weighted * (residual[c, row] - others[row])
                    h += weighted * x
                    q += weighted * others[row]
                fit[n, 0], fit[n, 1], fit[n, 2], fit[n, 3] = gain, b, h, q
            shift = 0.0
            if shifts:
                shift = _shift(
                    fit, groups.place[first:last], cells, c, features.population[c, group]
                )
            if learns:
                flags = (learns_rate, selects)
                _walk(fit, groups.place[first:last], cells, c, features, group, flags)
            for n in range(last - first):
                cell = groups.place[first + n]
                loc, prior = cells.loc[c, cell], 1 / np.float64(cells.scale[c, cell]) ** 2
                sharp = fit[n, 2] + prior
                mean = (fit[n, 1] + prior * loc) / sharp
                new = np.float32(mean + cells.standard[c, cell] / math.sqrt(sharp))
                if cells.heeds[c, cell]:
                    gain = sharp * mean**2 - prior * loc**2 - math.log(sharp / prior)
                    cells.evidence[c, cell] = fit[n, 0] + gain / 2
                on = cells.evidence[c, cell] + cells.odds[c, cell] > cells.needed[c, cell]
                cells.weight[c, cell], cells.on[c, cell] = new, on
                if cells.heeds[c, cell]:
                    cells.active[c, cell] = on
                for e in range(rows.starts[cell], rows.starts[cell + 1]):
                    row, x = rows.place[e], rows.x[e]
                    residual[c, row] -= x * shift + cells.active[c, cell] * (others[row] + x * new)


@compiled
def _shift(fit: np.ndarray, members: np.ndarray, cells: Cells, c: int, shared: np.ndarray) -> float:
    """`personal_priors.population_shift`, for one feature. It brings `fit` up to date."""
    curvature = 1 / np.float64(shared[2]) ** 2
    gradient = curvature * (shared[1] - shared[0])
    for n in range(len(members)):
        active = cells.active[c, members[n]]
        absorbed = 1 + active * fit[n, 2] * cells.scale[c, members[n]] ** 2
        gradient += (fit[n, 1] + (1 - active) * fit[n, 3]) / absorbed
        curvature += fit[n, 2] / absorbed
    shift = gradient / curvature + shared[3] / math.sqrt(curvature)
    shared[0] += shift
    for n in range(len(members)):
        fit[n, 0] -= shift * fit[n, 3]
        fit[n, 1] -= shift * fit[n, 2]
    return shift


@compiled
def _walk(
    fit: np.ndarray,
    members: np.ndarray,
    cells: Cells,
    c: int,
    features: Features,
    f: int,
    flags: tuple[bool, bool],
) -> None:
    """`personal_priors.feature_priors`, for one feature."""
    (learns_rate, selects), point, prior = flags, features.point[c, f], features.prior[c, f]
    height = -np.inf
    for step in range(-1, features.walk.shape[2]):
        log_scale, odds = np.float64(point[0]), np.float64(point[1])
        if step >= 0:
            log_scale += features.walk[c, f, step, 0]
            odds += features.walk[c, f, step, 1]
        variance, log_off = math.exp(2 * log_scale), -_softplus(odds)
        density = -prior[2] * log_scale - prior[0] / variance / 2
        if learns_rate:
            density += prior[1] * odds + (prior[2] + len(members)) * log_off
        for n in range(len(members)):
            spread = 1 + fit[n, 2] * variance
            gain = fit[n, 0] + (fit[n, 1] ** 2 * variance / spread - math.log(spread)) / 2
            own = odds if learns_rate else cells.odds[c, members[n]]
            density += _softplus(gain + own) if selects else gain
        if step < 0 or features.walk[c, f, step, 2] < density - height:
            point[0], point[1], height = log_scale, odds, density
    for cell in members:
        cells.scale[c, cell] = math.exp(point[0])
        if learns_rate:
            cells.odds[c, cell] = point[1]


@compiled
def _softplus(x: float) -> float:
    return x if x > 30 else math.log(1 + math.exp(x))

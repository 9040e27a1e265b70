"""The twin of `personal.SpikeAndSlab`, for a likelihood with a Normal working response."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.compiled import Runs, by_chain, by_key, runs_of
from bpfis.inference.mcmc.compiled.cells import (
    Cells,
    Links,
    drawn,
    laid_out,
    of_cell,
    put_others,
    settle,
)
from bpfis.inference.mcmc.personal import SpikeAndSlab
from bpfis.inference.mcmc.personal_priors import STRIDES, WALK
from bpfis.inference.mcmc.sampler import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.priors import POOL_STRENGTH, logit
from bpfis.model.rng import normal, uniform
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.scoring import Values


class Features(NamedTuple):
    """Those that are learned. All but the first are (chains, features, ...)."""

    cells: Runs  # (features, cells); a feature's cells share no row
    population: np.ndarray  # the effect, its prior's mean and scale, and a Normal draw
    point: np.ndarray  # the log of the scale, and the log-odds of the rate
    prior: np.ndarray  # the pools of both, times their strength; and the strength
    walk: np.ndarray  # for each step: a stride in both, and the log of a uniform draw


_NONE = np.zeros((0, 0, 0), np.float32)
_NO_FEATURES = Features(
    runs_of(Sparse.empty(0, 0, torch.device("cpu"))), _NONE, _NONE, _NONE, _NONE[None]
)


@dataclass(frozen=True, eq=False)
class CompiledSpikeAndSlab(SpikeAndSlab):
    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, (cells, links) = self.target, laid_out(self, state, step.rng)
        rows = runs_of(target.batch.entries(self.site.space).T)
        features = self._features(state, step) if self.learns else _NO_FEATURES
        response, precision = target.working(state, step)
        residual = by_chain(response - state.score)
        others = np.zeros(len(response) if links.direct.size else 0, np.float32)
        fit = np.empty((np.diff(features.cells.starts).max(initial=1), 4))
        shifts = self.learns and "population" in state.values
        flags = (self.learns, shifts, self._learns_rate, target.system.selects)
        _sweep(rows, cells, links, features, by_chain(precision), residual, others, fit, flags)
        values, notes = drawn(self, cells)
        values |= self._learned(state.values, features) if self.learns else {}
        return state.moved(values, by_key(residual).neg_().add_(response), **notes), None

    @property
    def _learns_rate(self) -> bool:
        return self.learns and self.target.priors.pools_rates and self.target.system.selects

    def _features(self, state: State, step: Step) -> Features:
        target, name, values = self.target, self.site.name, state.values
        features, set_of = target.batch.keys["features"], target.batch.cells[1].set_of
        zero = values["offset"].new_zeros(len(features), values["offset"].shape[1], 1)
        column, population = target.priors.design.gated_field[features], [zero] * 3
        point = [values[f"{name}/scale"][features].log(), zero]
        prior = [values[f"{name}/pool"][column], zero, zero + 1]
        if self._learns_rate:
            point[1], prior[1] = logit(values["gate/rate"][features]), values["gate/pool"][column]
        if site := target.system.weights.get("population"):
            population = [values["population"], *target.prior(state, site)]
        each = zero[..., None].expand(-1, -1, WALK, 1)
        strides = normal(each, step.rng).exp() * zero.new_tensor(STRIDES)
        walk = [strides * normal(strides, step.rng), uniform(each, step.rng).log()]
        prior = [POOL_STRENGTH * part for part in prior]
        parts = ([*population, normal(zero, step.rng)], point, prior, walk)
        cells = target.once("features' cells", lambda: runs_of(Sparse.pick(set_of, len(zero)).T))
        return Features(cells, *(by_chain(torch.cat(part, -1)) for part in parts))

    def _learned(self, values: Values, features: Features) -> Values:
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
    rows: Runs,
    cells: Cells,
    links: Links,
    features: Features,
    precisions: np.ndarray,
    residuals: np.ndarray,
    others: np.ndarray,
    fit: np.ndarray,
    flags: tuple[bool, bool, bool, bool],
) -> None:
    """Cells are drawn in groups: a feature's, where it learns, and otherwise each one alone.

    `fit` holds, for each cell of a group, the gain c + b a − h a² / 2 of being on with weight a,
    and then the weighted sum of `others`.
    """
    (learns, shifts, learns_rate, selects), zero, groups = flags, np.float32(0), features.cells
    linked = len(others) > 0
    for c in range(len(residuals)):
        precision, residual, active = precisions[c], residuals[c], cells.active[c]
        for group in range(len(groups.starts) - 1 if learns else len(active)):
            first = np.int64(groups.starts[group]) if learns else group
            count = np.int64(groups.starts[group + 1]) - first if learns else 1
            for n in range(count):
                cell = groups.place[first + n] if learns else np.uint32(group)
                was, weight = active[cell], cells.weight[c, cell]
                if linked:
                    put_others(links, rows, active, c, cell, others)
                gain = b = h = q = zero
                for e in range(rows.starts[cell], rows.starts[cell + 1]):
                    row, x = rows.place[e], rows.x[e & rows.mask]
                    other, weighted = others[row] if linked else zero, precision[row] * x
                    off = residual[row] + was * (other + x * weight)
                    gain += precision[row] * other * (off - np.float32(0.5) * other)
                    b, h, q = b + weighted * (off - other), h + weighted * x, q + weighted * other
                fit[n, 0], fit[n, 1], fit[n, 2], fit[n, 3] = gain, b, h, q
            shift = scale = odds = zero
            if learns:
                members, point = groups.place[first : first + count], features.point[c, group]
                if shifts:
                    shared = features.population[c, group]
                    shift = np.float32(_shift(fit, members, active, math.exp(point[0]), shared))
                _walk(fit, members, cells.odds, c, features, group, learns_rate, selects)
                scale, odds = np.exp(point[0]), point[1]
            for n in range(count):
                cell = groups.place[first + n] if learns else np.uint32(group)
                was, weight, loc = active[cell], cells.weight[c, cell], of_cell(cells.loc, c, cell)
                scale = scale if learns else of_cell(cells.scale, c, cell)
                odds = odds if learns_rate else of_cell(cells.odds, c, cell)
                b, h, standard = (
                    np.float32(fit[n, 1]),
                    np.float32(fit[n, 2]),
                    cells.when_on[c, cell],
                )
                spread, rest = np.float32(1) + h * scale * scale, b - h * loc
                variance = scale * scale / spread
                cells.centre[c, cell] = mean = loc + rest * variance
                gain = loc * (b + rest) + rest * rest * variance - np.log(spread)
                gain = np.float32(fit[n, 0]) + np.float32(0.5) * gain
                new = mean + standard * np.sqrt(variance)
                now = settle(cells, c, cell, new, gain, odds, loc + scale * standard)
                change = now * new - was * weight + shift
                for e in range(rows.starts[cell], rows.starts[cell + 1]):
                    row = rows.place[e]
                    other = others[row] if linked else zero
                    residual[row] -= rows.x[e & rows.mask] * change + (now - was) * other


@compiled
def _shift(
    fit: np.ndarray, members: np.ndarray, active: np.ndarray, scale: float, shared: np.ndarray
) -> float:
    """`personal_priors.population_shift`, for one feature. It brings `fit` up to date."""
    curvature = 1 / np.float64(shared[2]) ** 2
    gradient = curvature * (shared[1] - shared[0])
    for n in range(len(members)):
        on = active[members[n]]
        absorbed = 1 + on * fit[n, 2] * scale**2
        gradient += (fit[n, 1] + (1 - on) * fit[n, 3]) / absorbed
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
    given_odds: np.ndarray,
    c: int,
    features: Features,
    f: int,
    learns_rate: bool,
    selects: bool,
) -> None:
    """`personal_priors.feature_priors`, for one feature. Cells multiply, which saves their logs."""
    point, prior, height = features.point[c, f], features.prior[c, f], -np.inf
    for step in range(-1, features.walk.shape[2]):
        log_scale, odds = np.float64(point[0]), np.float64(point[1])
        if step >= 0:
            log_scale += features.walk[c, f, step, 0]
            odds += features.walk[c, f, step, 1]
        variance, log_off = (
            math.exp(2 * log_scale),
            -odds if odds > 30 else -math.log1p(math.exp(odds)),
        )
        density, product = -prior[2] * log_scale - prior[0] / variance / 2, 1.0
        if learns_rate:
            density += prior[1] * odds + (prior[2] + len(members)) * log_off
        for n in range(len(members)):
            kept = 1 / (1 + fit[n, 2] * variance)
            gain = fit[n, 0] + fit[n, 1] ** 2 * variance * kept / 2
            gain += odds if learns_rate else of_cell(given_odds, c, members[n])
            if selects and gain < 50:
                product *= 1 + math.sqrt(kept) * np.exp(np.float32(gain))
            else:
                density, product = density + gain, product * math.sqrt(kept)
            if not 1e-200 < product < 1e200:
                density, product = density + math.log(product), 1.0
        density += math.log(product)
        if step < 0 or features.walk[c, f, step, 2] < density - height:
            point[0], point[1], height = log_scale, odds, density

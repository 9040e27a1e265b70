"""The twin of `personal.SpikeAndSlab`, for a likelihood with a Normal working response."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.compiled.arrays import Runs, by_chain, by_key, copy_by_chain, runs_of
from bpfis.inference.mcmc.compiled.cells import (
    CellArrays,
    CellLinks,
    drawn,
    laid_out,
    of_cell,
    put_others,
    settle,
)
from bpfis.inference.mcmc.personal import SpikeAndSlab
from bpfis.inference.mcmc.sampler import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.priors import used_prior
from bpfis.model.rng import gamma, normal, uniform
from bpfis.model.sparse.batch import ORDER, SETS
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.features import PREFIX
from bpfis.model.terms.scoring import USED, Values

# Rounds of Metropolis steps on each rate in one sweep, and the usual stride in its log-odds.
ROUNDS, STRIDE = 4, 0.6


class Sets(NamedTuple):
    """The features, pairs or triples that learn. The arrays are (chains, sets, ...)."""

    cells: Runs  # (sets, cells); a set's cells share no row
    population: np.ndarray  # the effect, its prior's mean and scale, and a Normal draw
    rate: np.ndarray  # its log-odds, and its prior's two counts, which are 0 if it is held
    moves: np.ndarray  # for each round: a draw of the prior, a stride, and logs of two uniforms
    allowed: np.ndarray  # (chains, cells or 1): what multiplies the rate in each cell's prior


_NONE = np.zeros((0, 0, 0), np.float32)
_NO_SETS = Sets(
    runs_of(Sparse.empty(0, 0, torch.device("cpu"))), _NONE, _NONE, _NONE[None], _NONE.sum(0)
)


@dataclass(frozen=True, eq=False)
class CompiledSpikeAndSlab(SpikeAndSlab):
    """With `learns`, each set's population effect and rate are drawn just before its cells.

    Given the cells both would barely move, since most cells only echo them, so the cells are
    summed out.
    """

    learns: bool = False

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, (cells, links) = self.target, laid_out(self, state, step.rng)
        rows = runs_of(target.batch.entries(self.site.space).T)
        sets = self._sets(state, step.rng) if self.learns else _NO_SETS
        response, precision = target.working(state, step)
        residual = by_chain(response - state.score)
        others = np.zeros(len(response) if links.direct.size else 0, np.float32)
        fit = np.empty((np.diff(sets.cells.starts).max(initial=1), 5))
        flags = (self.learns, self.learns and self.population in state.values)
        _sweep(rows, cells, links, sets, by_chain(precision), residual, others, fit, flags)
        state = state.moved(self._learned(state.values, sets)) if self.learns else state
        values, notes = drawn(self, state, cells, step.rng)
        return state.moved(values, by_key(residual).neg_().add_(response), **notes), None

    @property
    def population(self) -> str:
        return f"{PREFIX[ORDER[self.site.space]]}population"

    @property
    def rate(self) -> str | None:
        """The selection whose rate it learns, if each set has its own."""
        priors, name = self.target.priors, USED.get(ORDER[self.site.space], "gate")
        own = priors.learn_rates != "overall" and priors.groups == 1 if name == "gate" else True
        learned = self.learns and name in self.target.system.selections and priors.learns(name)
        return name if learned and own else None

    def _slots(self) -> tuple[Tensor, Tensor]:
        """The sets that have a rate of their own, and its place. A later one may have none."""
        assert self.rate
        priors, order = self.target.priors, ORDER[self.site.space]
        slot = priors.slot(self.rate, self.target.batch.keys[SETS[order]])
        own = (slot < priors.slots(self.rate) - (order > 1)).nonzero()[:, 0]
        return own, slot[own]

    def _sets(self, state: State, rng: torch.Generator) -> Sets:
        target, values, order = self.target, state.values, ORDER[self.site.space]
        count, chains = len(target.batch.keys[SETS[order]]), values["offset"].shape[1]
        zero, rate = torch.zeros(count, chains, 1), torch.zeros(count, chains, 3)
        population = [zero] * 3
        if site := target.system.weights.get(self.population):
            population = [values[site.name], *target.prior(state, site)]
        if self.rate:
            own, slot = target.once(("slots of", self.rate), self._slots)
            now = values[f"{self.rate}/rate"].view(-1, chains)[slot].double()
            rate[own, :, 0] = now.clamp(1e-35, 1 - 1e-7).logit().float()
            if order > 1:
                counts = used_prior(values[f"{self.rate}/density"])
            else:
                counts = target.priors.rate_posterior(self.rate, *torch.zeros(2, 1, 1))
            for n, part in enumerate(counts, 1):
                rate[own, :, n] = part[slot % len(part)]
        each = zero.expand(-1, -1, ROUNDS)
        on, off = (gamma(rate[..., n, None].clamp_min(0.01) + each, rng).log() for n in (1, 2))
        # Sets differ a hundredfold in their rows, so the strides are of many sizes.
        stride = STRIDE * normal(each, rng) * normal(each, rng).exp()
        moves = [on - off, stride, uniform(each, rng).log(), uniform(each, rng).log()]
        set_of = target.batch.cells[order].set_of
        return Sets(
            target.once(("cells of", order), lambda: runs_of(Sparse.pick(set_of, count).T)),
            by_chain(torch.cat([*population, normal(zero, rng)], -1)),
            copy_by_chain(rate),
            by_chain(torch.stack(moves, -1)),
            by_chain(self.allowed(state) if self.sparse else torch.ones(1, chains)),
        )

    def _learned(self, values: Values, sets: Sets) -> Values:
        drawn = {}
        if self.population in values:
            drawn[self.population] = by_key(sets.population[..., :1])
        if self.rate:
            own, slot = self.target.once(("slots of", self.rate), self._slots)
            old, new = values[f"{self.rate}/rate"], by_key(sets.rate[..., 0])[own].sigmoid()
            drawn[f"{self.rate}/rate"] = old.index_copy(0, slot, new.view(len(own), *old.shape[1:]))
        return drawn


@compiled
def _sweep(
    rows: Runs,
    cells: CellArrays,
    links: CellLinks,
    sets: Sets,
    precisions: np.ndarray,
    residuals: np.ndarray,
    others: np.ndarray,
    fit: np.ndarray,
    flags: tuple[bool, bool],
) -> None:
    """Cells are drawn in groups: a set's, where it learns, and otherwise each one alone.

    `fit` holds, for each cell of a group, the gain c + b a − h a² / 2 of being on with weight a;
    the weighted sum of `others`; and room for `_draw_rate`.
    """
    (learns, shifts), zero, one, groups = flags, np.float32(0), np.float32(1), sets.cells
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
            shift = rate = zero
            if learns and count:
                members = groups.place[first : first + count]
                scale = np.float64(of_cell(cells.scale, c, members[0]))
                if shifts:
                    shared = sets.population[c, group]
                    shift = np.float32(_shift(fit, members, active, scale, shared))
                if sets.rate[c, group, 1]:
                    rate = np.float32(_draw_rate(fit, members, scale, sets, c, group))
            for n in range(count):
                cell = groups.place[first + n] if learns else np.uint32(group)
                was, weight, loc = active[cell], cells.weight[c, cell], of_cell(cells.loc, c, cell)
                width, odds = of_cell(cells.scale, c, cell), of_cell(cells.odds, c, cell)
                if rate:
                    prior = min(rate * of_cell(sets.allowed, c, cell), np.float32(1 - 1e-7))
                    odds = np.log(prior / (one - prior))
                b, h, standard = (
                    np.float32(fit[n, 1]),
                    np.float32(fit[n, 2]),
                    cells.when_on[c, cell],
                )
                spread, rest = one + h * width * width, b - h * loc
                variance = width * width / spread
                cells.centre[c, cell] = mean = loc + rest * variance
                gain = loc * (b + rest) + rest * rest * variance - np.log(spread)
                gain = np.float32(fit[n, 0]) + np.float32(0.5) * gain
                new = mean + standard * np.sqrt(variance)
                now = settle(cells, c, cell, new, gain, odds, loc + width * standard)
                change = now * new - was * weight + shift
                for e in range(rows.starts[cell], rows.starts[cell + 1]):
                    row = rows.place[e]
                    other = others[row] if linked else zero
                    residual[row] -= rows.x[e & rows.mask] * change + (now - was) * other


@compiled
def _shift(
    fit: np.ndarray, members: np.ndarray, active: np.ndarray, scale: float, shared: np.ndarray
) -> float:
    """An exact draw of one set's population effect, with its cells' weights summed out.

    Returns the change, and brings `fit` up to date.
    """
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
def _draw_rate(
    fit: np.ndarray, members: np.ndarray, scale: float, sets: Sets, c: int, group: int
) -> float:
    """Metropolis steps on one set's rate r, whose likelihood is Π (1 + r allowed (factor − 1)).

    A cell's factor is the Bayes factor of its being on. Draws from the prior take turns with a
    random walk, which alone would be lost in the long tail of a rate near 0.
    """
    for n in range(len(members)):
        kept = 1 / (1 + fit[n, 2] * scale**2)
        gain = min(fit[n, 0] + (fit[n, 1] * scale) ** 2 * kept / 2, 60)
        factor = math.sqrt(kept) * np.exp(np.float32(gain))
        fit[n, 4] = of_cell(sets.allowed, c, members[n]) * (factor - 1)
    point, excess = sets.rate[c, group], fit[: len(members), 4]
    odds = np.float64(point[0])
    height = _log_likelihood(excess, odds)
    for turn in range(2 * sets.moves.shape[2]):
        move, walks = sets.moves[c, group, turn // 2], turn % 2
        new = odds + move[1] if walks else np.float64(move[0])
        if not -80 < new < 16:  # what single precision holds
            continue
        after, prior = _log_likelihood(excess, new), 0.0
        if walks:
            prior = math.log((1 + math.exp(odds)) / (1 + math.exp(new))) * (point[1] + point[2])
            prior += point[1] * (new - odds)
        if move[2 + walks] < after - height + prior:
            odds, height = new, after
    point[0] = odds
    return 1 / (1 + math.exp(-odds))


@compiled
def _log_likelihood(excess: np.ndarray, odds: float) -> float:
    """Cells multiply, which saves their logs."""
    rate, total, product = 1 / (1 + math.exp(-odds)), 0.0, 1.0
    for n in range(len(excess)):
        product *= 1 + rate * excess[n]
        if not 1e-200 < product < 1e200:
            total, product = total + math.log(product), 1.0
    return total + math.log(product)

"""The kernel of users' own weights, one feature or set at a time, given a Normal response."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Move
from bpfis.inference.mcmc.kernels.cells import (
    OFF,
    CellArrays,
    CellKernel,
    CellLinks,
    allowed_by,
    bayes_factor,
    by_set,
    expect_cell,
    put_jumps,
    settle,
    standing,
)
from bpfis.inference.mcmc.kernels.regression import (
    Scratch,
    Table,
    draw_vector,
    scratch_for,
    table_of,
)
from bpfis.inference.mcmc.loops.algebra import dot, gram_of
from bpfis.inference.mcmc.loops.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    indices,
    lanes_by_chain,
    of_key,
    runs_of,
)
from bpfis.inference.mcmc.loops.lanes import AHEAD, prefetch
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.rng import gamma, normal, uniform
from bpfis.model.sparse.batch import SETS
from bpfis.model.terms.features import PREFIX
from bpfis.model.terms.scoring import USED
from bpfis.model.terms.term import Site

# Rounds of Metropolis steps on each rate in one sweep, and the usual stride in its log-odds.
ROUNDS, STRIDE = 3, 0.6
# Sets' population effects are drawn once in so many sweeps. In the others, only the rows of cells
# that are allowed need reading.
SHIFT_PERIOD = 16
# The columns of `fit`. Being on, with a whole effect t, gains GAIN + SLOPE t − CURVATURE t² / 2.
# CROSS is the fall in GAIN for a unit of population effect, and EXCESS allowed × (FACTOR − 1).
GAIN, SLOPE, CURVATURE, CROSS, CASE, WAS, OLD, MEAN, LINKED, FACTOR, EXCESS = range(11)


class Shared(NamedTuple):
    """What the cells of each set share."""

    table: Table  # its population effect, and a feature's embedding; or neither
    scalar: int  # 1 if it has the first
    vectors: np.ndarray  # (chains, users, padded k)
    user: np.ndarray  # (cells,)
    rate: (
        np.ndarray
    )  # (chains, sets, 3): log-odds, and its prior's counts, which are 0 if it is held
    moves: np.ndarray  # for each round: a draw of the prior, a stride, and logs of two uniforms


@dataclass(frozen=True, eq=False)
class NormalTastes(CellKernel):
    """An exact draw of each cell's selection with its weight summed out, and then of the weight.

    If it `learns`, what a set's cells share is drawn just before them. Most cells only echo that,
    so their weights are summed out for its effect and embedding, and their selections too for its
    rate.
    """

    learns: bool = False

    @cached_property
    def shared(self) -> list[Site]:
        names = [f"{PREFIX[self.order]}population"] + ["feature"] * (self.order == 1)
        weights = self.target.system.weights
        return [weights[name] for name in names if name in weights and self.learns]

    @cached_property
    def rate(self) -> str | None:
        """The selection whose rate it learns, if each set has its own."""
        priors, name = self.target.priors, USED.get(self.order, "gate")
        own = priors.learn_rates != "overall" and priors.groups == 1 if name == "gate" else True
        learned = self.learns and name in self.target.system.selections and priors.learns(name)
        return name if learned and own else None

    @property
    def updates(self) -> list[str]:
        rates = [f"{self.rate}/rate"] if self.rate else []
        return [*super().updates, *(site.name for site in self.shared), *rates]

    def __call__(self, state: State, step: Step) -> Move:
        target, (cells, links) = self.target, self.laid_out(state, step.rng)
        layout, shared = by_set(target, self.order), self._shared(state, step)
        response, precision = target.working(state, step)
        residual, sets = by_chain(response - state.score), runs_of(layout.sets)
        scratch = scratch_for(max(shared.table.value.shape[2], 1), sets)
        room = np.empty((EXCESS + 1, len(scratch.slopes))), np.zeros(len(response), np.float32)
        given = sets, runs_of(layout.rows), cells, links, shared, scratch
        _sweep(*given, by_chain(precision), residual, *room)
        sites = self.shared if shared.table.value.shape[2] else []
        tables = by_key(shared.table.value).split([site.width for site in sites] or [0], -1)
        drawn = {site.name: x.contiguous() for site, x in zip(sites, tables, strict=False)}
        if self.rate:
            (own, slot), old = self._slots, state.values[f"{self.rate}/rate"]
            new = by_key(shared.rate[..., 0])[own].sigmoid().view(len(own), *old.shape[1:])
            drawn[f"{self.rate}/rate"] = old.index_copy(0, slot, new)
        return self.drawn(state.moved(drawn), cells, by_key(residual).neg_().add_(response)), None

    @cached_property
    def _slots(self) -> tuple[Tensor, Tensor]:
        """The sets that have a rate of their own, and its place. A later one may have none."""
        assert self.rate
        priors = self.target.priors
        slot = priors.slot(self.rate, self.target.batch.keys[SETS[self.order]])
        own = (slot < priors.slots(self.rate) - (self.order > 1)).nonzero()[:, 0]
        return own, slot[own]

    def _shared(self, state: State, step: Step) -> Shared:
        target, values, batch, rng = self.target, state.values, self.target.batch, step.rng
        rate = torch.zeros(len(batch.keys[SETS[self.order]]), state.score.shape[1], 3)
        moves, none = rate[:0, :, :, None], by_chain(rate[..., :0])
        if self.rate:
            own, slot = self._slots
            now = values[f"{self.rate}/rate"].flatten(1)[slot].double()
            rate[own, :, 0] = now.clamp(1e-35, 1 - 1e-7).logit().float()
            if self.order > 1:
                counts = target.priors.used_prior(values[f"{self.rate}/density"])
            else:
                counts = target.priors.rate_posterior(self.rate, *torch.zeros(2, 1, 1))
            for n, part in enumerate(counts, 1):
                rate[own, :, n] = part[slot % len(part)]
            each = torch.zeros(*rate.shape[:2], ROUNDS)
            on, off = (gamma(rate[..., n, None].clamp_min(0.01) + each, rng).log() for n in (1, 2))
            # Sets differ a hundredfold in their rows, so the strides are of many sizes.
            stride = STRIDE * normal(each, rng) * normal(each, rng).exp()
            moves = torch.stack(
                [on - off, stride, *(uniform(each, rng).log() for _ in range(2))], -1
            )
        draws = self.shared and (self.order == 1 or step.warm_up or not step.number % SHIFT_PERIOD)
        table = (
            table_of(target, state, self.shared, step) if draws else Table(none, none, none, none)
        )
        vectors, user = none, torch.zeros(0)
        if any(site.k for site in self.shared):
            vectors, user = lanes_by_chain(values["user"][..., 1:]), batch.cell_user.columns
        scalar = sum(site.scalar for site in self.shared)
        return Shared(table, scalar, vectors, indices(user), copy_by_chain(rate), by_chain(moves))


@compiled
def _sweep(
    sets: Runs,
    rows: Runs,
    cells: CellArrays,
    links: CellLinks,
    shared: Shared,
    scratch: Scratch,
    precisions: np.ndarray,
    residuals: np.ndarray,
    fit: np.ndarray,
    jumps: np.ndarray,
) -> None:
    zero, shifts = np.float32(0), shared.table.value.shape[2] > 0
    for c in range(len(residuals)):
        precision, residual, gates = precisions[c], residuals[c], cells.used[c]
        for key in range(len(sets.starts) - 1):
            first = sets.starts[key]
            members, starts = sets.place[first : sets.starts[key + 1]], rows.starts[first:]
            for n in range(len(members)):
                cell = members[n]
                if n + AHEAD < len(members):
                    expect_cell(cells, c, members[n + AHEAD])
                    later = (
                        rows.place[starts[n + AHEAD]] if starts[n + AHEAD] < len(rows.place) else 0
                    )
                    prefetch(precision, later)
                    prefetch(residual, later)
                case, was = standing(cells, c, cell)
                borrowed = of_key(cells.borrowed, c, cell)
                linked = put_jumps(links, gates, c, cell, jumps, False)
                old = was * (borrowed + cells.weight[c, cell])
                gain = zero
                b = zero
                h = zero
                q = zero
                for e in range(starts[n], starts[n + (shifts or case != OFF)]):
                    row, x = rows.place[e], rows.x[e & rows.mask]
                    b, h = b + precision[row] * x * residual[row], h + precision[row] * x * x
                for e in range(starts[n], starts[n + linked]):
                    row, x = rows.place[e], rows.x[e & rows.mask]
                    rest = residual[row] + x * old + (was - np.float32(0.5)) * jumps[row]
                    gain += precision[row] * jumps[row] * rest
                    q += precision[row] * x * jumps[row]
                fit[GAIN, n] = gain
                fit[SLOPE, n] = b + h * old + (was - 1) * q
                fit[CURVATURE, n] = h
                fit[CROSS, n], fit[CASE, n], fit[WAS, n], fit[OLD, n] = q, case, was, old
                fit[MEAN, n], fit[LINKED, n] = borrowed, linked
            shift = _draw_shared(fit, members, cells, shared, scratch, c, key) if shifts else zero
            for n in range(len(members)):
                cell, h = members[n], fit[CURVATURE, n]
                loc, scale = fit[MEAN, n] + of_key(cells.loc, c, cell), of_key(cells.scale, c, cell)
                kept, rest = 1 / (1 + h * scale * scale), fit[SLOPE, n] - h * loc
                step, root = rest * kept * scale * scale, math.sqrt(kept)
                cells.means[0, c, cell] = of_key(cells.loc, c, cell) + step
                allowed, factor = allowed_by(fit[CASE, n], of_key(cells.coin_rate, c, cell)), 1.0
                if allowed:
                    factor = root * bayes_factor(
                        fit[GAIN, n] + (loc * (fit[SLOPE, n] + rest) + rest * step) / 2
                    )
                fit[FACTOR, n] = factor
                fit[EXCESS, n] = allowed * (factor - 1)
                fit[CURVATURE, n] = root * scale
            learned = shared.rate[c, key, 1] > 0
            rate = _draw_rate(fit[EXCESS, : len(members)], shared, c, key) if learned else 0.0
            for n in range(len(members)):
                cell = members[n]
                rate = rate if learned else of_key(cells.rate, c, cell)
                new = cells.means[0, c, cell] + fit[CURVATURE, n] * cells.when_on[c, cell]
                now = settle(cells, c, cell, fit[CASE, n], rate, fit[FACTOR, n], new)
                change = np.float32(now * (fit[MEAN, n] + new) - fit[OLD, n] + shift)
                for e in range(starts[n], starts[n + (change != 0)]):
                    residual[rows.place[e]] -= rows.x[e & rows.mask] * change
                if fit[LINKED, n]:
                    for row in rows.place[starts[n] : starts[n + 1]]:
                        residual[row] -= (now - fit[WAS, n]) * jumps[row]
                        jumps[row] = 0


@compiled
def _draw_shared(
    fit: np.ndarray,
    members: np.ndarray,
    cells: CellArrays,
    shared: Shared,
    scratch: Scratch,
    c: int,
    key: int,
) -> np.float32:
    """A regression on the cells that are on, each with its rows' variance and its weight's.

    Returns the change in the population effect, and brings `fit` up to date.
    """
    slopes, scalar, width = scratch.slopes, shared.scalar, shared.table.value.shape[2]
    count, gradient, curvature = 0, 0.0, 0.0  # of the cells that are off
    for n in range(len(members)):
        cell, b, h = members[n], fit[SLOPE, n], fit[CURVATURE, n]
        if not fit[WAS, n] or not h:
            gradient, curvature = gradient + b + fit[CROSS, n], curvature + h
            continue
        slopes[count, 0] = root = math.sqrt(h / (1 + h * of_key(cells.scale, c, cell) ** 2))
        for d in range(scalar, width):
            slopes[count, d] = root * shared.vectors[c, shared.user[cell], d - scalar]
        slopes[count, width] = root * (b / h - fit[MEAN, n] - of_key(cells.loc, c, cell))
        count += 1
    gram_of(slopes, count, width, scratch.gram)
    scratch.gram[0, 0] += scalar * curvature
    scratch.gram[0, width] += scalar * gradient
    draw_vector(shared.table, c, key, scratch, True)
    shift, change = np.float32(scalar) * scratch.change[0], scratch.gradient[: width - scalar]
    for d in range(len(change)):
        change[d] = scratch.change[scalar + d]
    for n in range(len(members)):
        fit[GAIN, n] -= shift * fit[CROSS, n]
        fit[SLOPE, n] -= shift * fit[CURVATURE, n]
        if width > scalar:
            fit[MEAN, n] += dot(shared.vectors[c], shared.user[members[n]], change)
    return shift


@compiled
def _draw_rate(excess: np.ndarray, shared: Shared, c: int, key: int) -> float:
    """Metropolis steps on one set's rate r, whose likelihood is Π (1 + r excess).

    Draws from the prior take turns with a random walk, which alone would be lost in the long tail
    of a rate near 0.
    """
    point, odds = shared.rate[c, key], np.float64(shared.rate[c, key, 0])
    height = _log_likelihood(excess, odds)
    for turn in range(2 * shared.moves.shape[2]):
        move, walks = shared.moves[c, key, turn // 2], turn % 2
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

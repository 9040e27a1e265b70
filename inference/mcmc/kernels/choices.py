"""Kernels for users' vectors and own weights under the softmax."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.cells import (
    CellArrays,
    CellKernel,
    CellLinks,
    bayes_factor,
    by_set,
    put_jumps,
    settle,
    standing,
)
from bpfis.inference.mcmc.kernels.regression import Table, scratch_for, table_of
from bpfis.inference.mcmc.loops.algebra import add_row, dot, factor, gram_of, unwhiten, whiten
from bpfis.inference.mcmc.loops.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    of_key,
    row_of,
    runs_of,
)
from bpfis.inference.mcmc.loops.partners import Partners, partners_of, put_partner
from bpfis.inference.mcmc.state import State, Step, Tuning
from bpfis.inference.mcmc.target import Target
from bpfis.model.compiled import compiled
from bpfis.model.rng import uniform
from bpfis.model.terms.term import Site

# The share of Langevin steps that warm-up aims to accept, and the Newton steps of a new user.
ACCEPTANCE, CLIMBS = 0.6, 5
# Damped Newton steps towards the mode of an own weight: the most, the longest, and the shortest.
NEWTON_STEPS, NEWTON_LIMIT, NEWTON_TOLERANCE = 12, 1.0, 0.2


class ChoiceArrays(NamedTuple):
    starts: np.ndarray  # (users + 1,) of their rows
    query: np.ndarray  # (rows,) the choice set
    chosen: np.ndarray  # (rows,) how many times
    exposure: np.ndarray  # (rows,)
    score: np.ndarray  # (chains, rows)


class Proposals(NamedTuple):
    """Each is (chains, users, ...)."""

    upper: np.ndarray  # the Cholesky factor of the curvature
    stride: np.ndarray
    needed: np.ndarray  # logs of uniform draws, which are replaced by whether a step was taken


def _counts(target: Target) -> np.ndarray:
    assert target.batch.response is not None
    return target.batch.response.contiguous().numpy()


@dataclass(frozen=True, eq=False)
class ChosenVectors(Kernel):
    """A Metropolis step on each user's vector.

    With gradient g and curvature A, the proposal is N(w + h A⁻¹ g, h (2 − h) A⁻¹): exact for a
    Normal conditional at any stride h. The curvature and the stride adapt only during warm-up.
    """

    site: Site

    @property
    def updates(self) -> list[str]:
        return [self.site.name]

    def __call__(self, state: State, step: Step) -> Move:
        return self._run(state, step, 0)

    def approach(self, state: State, step: Step) -> State:
        return self._run(state, step, CLIMBS)[0]

    def _run(self, state: State, step: Step, climbs: int) -> Move:
        target, site, batch = self.target, self.site, self.target.batch
        assert batch.exposure is not None
        runs, table = runs_of(batch.entries("users").T), table_of(target, state, [site], step)
        partners, scratch = partners_of(target, state, site, "users"), scratch_for(site.width, runs)
        given = (_counts(target), batch.exposure.numpy(), copy_by_chain(state.score))
        choices, each = ChoiceArrays(runs.starts, partners.query, *given), table.value.shape[:2]
        renews = step.warm_up or bool(climbs) or state.tuning is None
        upper, stride = state.tuning or (torch.empty(0), torch.full(each, 0.5))
        tuning = Tuning(
            torch.empty(*each, *scratch.gram.shape) if renews else upper, stride.clone()
        )
        needed = uniform(stride, step.rng).log_()
        proposals = Proposals(*(part.numpy() for part in (*tuning, needed)))
        slopes, vectors = scratch.slopes, np.zeros((5, len(scratch.change)), np.float32)
        room = (slopes, np.zeros_like(slopes), np.zeros((3, len(slopes)), np.float32), vectors)
        _langevin(
            choices,
            partners,
            table,
            proposals,
            room,
            int(site.scalar),
            climbs,
            renews,
            step.warm_up,
        )
        drawn, means = {site.name: by_key(table.value)}, {site: by_key(table.drawn)}
        return state.moved(drawn, by_key(choices.score), tuning=tuning, means=means), needed.mean(1)


@compiled
def _langevin(
    choices: ChoiceArrays,
    partners: Partners,
    table: Table,
    tuning: Proposals,
    room: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    scalar: int,
    climbs: int,
    renews: bool,
    adapts: bool,
) -> None:
    """One step for each user; or with `climbs`, so many Newton steps and a draw."""
    (slopes, whitened, of_rows, vectors), (chains, users, width) = room, table.value.shape
    expected, scores, after, spare = of_rows[0], of_rows[1], of_rows[2], vectors[4]
    gradient, change, back, prior = vectors[0], vectors[1], vectors[2], vectors[3]
    for c in range(chains):
        for user in range(users):
            first, last = np.int64(choices.starts[user]), np.int64(choices.starts[user + 1])
            value, noise, upper = table.value[c, user], table.drawn[c, user], tuning.upper[c, user]
            loc = table.loc[c, row_of(table.loc, user)]
            score, count = choices.score[c, first:last], last - first
            for d in range(width):
                prior[d] = table.scale[c, row_of(table.scale, user), d] ** -2
            for n in range(count):
                put_partner(
                    partners, c, first + n, -1, np.float32(1), slopes, n * slopes.shape[1] + scalar
                )
            stride = 1.0 if climbs else np.float64(tuning.stride[c, user])
            for turn in range(climbs + 1):
                height = _gradient(choices, first, score, slopes, expected, gradient)
                if turn < climbs or (renews and not climbs):
                    _curvature(choices.query[first:last], slopes, expected, whitened, spare)
                    gram_of(whitened, count, width, upper)
                    factor(upper, width, prior)
                for d in range(width):
                    gradient[d] += prior[d] * (loc[d] - value[d])
                whiten(upper, width, gradient)
                lands = 0 < climbs == turn
                spread = 1.0 if lands else 0.0 if climbs else math.sqrt(stride * (2 - stride))
                for d in range(width):
                    change[d] = spare[d] = stride * gradient[d] * (not lands) + spread * noise[d]
                unwhiten(upper, width, change)
                for n in range(count):
                    scores[n] = score[n] + dot(slopes, n, change)
                ratio = _gradient(choices, first, scores[:count], slopes, after, back) - height
                for d in range(width):
                    gap = loc[d] - value[d]
                    ratio += prior[d] * change[d] * (gap - change[d] / 2)
                    back[d] += prior[d] * (gap - change[d])
                if climbs:
                    moves = lands or ratio > 0
                    stride = min(2 * stride, 1) if moves else stride / 3
                else:
                    whiten(upper, width, back)
                    unwhiten(upper, width, gradient)
                    for d in range(width):
                        ratio += (noise[d] ** 2 - ((spare[d] + stride * back[d]) / spread) ** 2) / 2
                        noise[d] = value[d] + gradient[d]
                    tuning.needed[c, user] = moves = tuning.needed[c, user] < ratio
                    if adapts:
                        chance = math.exp(min(ratio, 0)) if ratio == ratio else 0.0
                        tuning.stride[c, user] = min(
                            max(stride * math.exp(chance - ACCEPTANCE), 0.01), 1
                        )
                if moves:
                    for d in range(width):
                        value[d] += change[d]
                    for n in range(count):
                        score[n] = scores[n]


@compiled
def _gradient(
    choices: ChoiceArrays,
    first: int,
    score: np.ndarray,
    slopes: np.ndarray,
    expected: np.ndarray,
    gradient: np.ndarray,
) -> float:
    """One user's log-likelihood. It writes its gradient, and each row's expected choices."""
    query, count, exposure = choices.query[first:], choices.chosen[first:], choices.exposure[first:]
    height, start = 0.0, 0
    for d in range(len(gradient)):
        gradient[d] = 0
    while start < len(score):
        stop, top, made, total = start, np.float32(-np.inf), 0.0, 0.0
        while stop < len(score) and query[stop] == query[start]:
            top, stop = max(top, score[stop] + exposure[stop]), stop + 1
        for n in range(start, stop):
            expected[n] = np.exp(score[n] + exposure[n] - top)
            total, made = total + expected[n], made + count[n]
            height += count[n] * (score[n] - top)
        for n in range(start, stop):
            expected[n] *= made / total
            add_row(gradient, count[n] - expected[n], slopes, n)
        height, start = height - made * math.log(total), stop
    return height


@compiled
def _curvature(
    query: np.ndarray, slopes: np.ndarray, expected: np.ndarray, out: np.ndarray, mean: np.ndarray
) -> None:
    """Write one user's slopes, centred and scaled so that their Gram matrix is the curvature."""
    start = 0
    while start < len(query):
        stop, made = start, np.float32(0)
        for d in range(len(mean)):
            mean[d] = 0
        while stop < len(query) and query[stop] == query[start]:
            add_row(mean, expected[stop], slopes, stop)
            made, stop = made + expected[stop], stop + 1
        for n in range(start, stop):
            root, row = np.sqrt(expected[n]), out[n, : len(mean)]
            for d in range(len(mean)):
                row[d] = -root / made * mean[d]
            add_row(row, root, slopes, n)
        start = stop


@dataclass(frozen=True, eq=False)
class ChosenTastes(CellKernel):
    """Each cell's selection and weight, given a Gamma rate that makes the choices Poisson counts.

    A quadratic fitted at the weight's mode proposes it, and is its pseudo-prior while it is off
    (Carlin and Chib), so the chain is exact. It could not leave a start far out in a tail, so
    warm-up also takes every proposal that goes uphill.
    """

    def __call__(self, state: State, step: Step) -> Move:
        target, (cells, links) = self.target, self.laid_out(state, step.rng)
        layout, score = by_set(target, self.order), copy_by_chain(state.score)
        means = by_chain((state.score + target.given(state, step)["shift"]).exp())
        needed = uniform(torch.empty(cells.weight.shape), step.rng).log_()
        given = runs_of(layout.sets).place, runs_of(layout.rows), cells, links, _counts(target)
        room = np.zeros((3, len(target.batch)), np.float32)
        _poisson(*given, means, score, needed.numpy(), room, step.warm_up)
        return self.drawn(state, cells, by_key(score)), needed.mean(1) if needed.numel() else None


@compiled
def _mean(
    xs: np.ndarray, means: np.ndarray, count: int, weight: float
) -> tuple[float, float, float]:
    """A cell's expected choices at a weight, and its first two derivatives."""
    level = slope = curvature = 0.0
    for n in range(count):
        mean = means[n] * np.exp(np.float32(min(xs[n] * weight, 60)))
        level, slope, curvature = level + mean, slope + xs[n] * mean, curvature + xs[n] ** 2 * mean
    return level, slope, curvature


@compiled
def _poisson(
    order: np.ndarray,
    rows: Runs,
    cells: CellArrays,
    links: CellLinks,
    counts: np.ndarray,
    of_chains: np.ndarray,
    scores: np.ndarray,
    needed: np.ndarray,
    room: np.ndarray,
    climbs: bool,
) -> None:
    """of_chains: each row's Poisson mean. `needed` is replaced by whether each proposal passed.

    Neighbouring rows with one value count as one Poisson, so most cells cost a few exponentials.
    """
    jumps, xs, sums, one = room[0], room[1], room[2], np.float32(1)
    for c in range(len(scores)):
        means, score = of_chains[c], scores[c]
        for place, cell in enumerate(order):
            (case, was), borrowed = standing(cells, c, cell), of_key(cells.borrowed, c, cell)
            old, loc = borrowed + cells.weight[c, cell], borrowed + of_key(cells.loc, c, cell)
            linked = put_jumps(links, cells.used[c], c, cell, jumps, False)
            # Being on with a whole effect t gains  base + chosen t − Σ sums exp(xs t).
            count, base, chosen, x, undo = 0, 0.0, 0.0, np.float32(np.nan), one
            for e in range(rows.starts[place], rows.starts[place + 1]):
                row = rows.place[e]
                if rows.x[e & rows.mask] != x:
                    x, count = rows.x[e & rows.mask], count + 1
                    xs[count - 1], sums[count - 1], undo = x, 0, np.exp(-was * x * old)
                on = off = means[row] * undo
                if linked and jumps[row]:
                    on, off = on * np.exp((one - was) * jumps[row]), on * np.exp(-was * jumps[row])
                    base += counts[row] * jumps[row]
                base, chosen = base + off, chosen + counts[row] * x
                sums[count - 1] += on

            prior, at = 1 / np.float64(of_key(cells.scale, c, cell)) ** 2, np.float64(loc)
            for left in range(NEWTON_STEPS, -1, -1):
                level, slope, h = _mean(xs, sums, count, at)
                step = (chosen - slope + (loc - at) * prior) / (h + prior)
                if not left or abs(step) < NEWTON_TOLERANCE:
                    break
                at += min(max(step, -NEWTON_LIMIT), NEWTON_LIMIT)
            b = chosen - slope + h * at
            fitted = base + chosen * at - level - at * (b - h * at / 2)
            mean = (b + prior * loc) / (h + prior)
            gain = (h + prior) * mean**2 - prior * loc**2 - np.log(np.float32(1 + h / prior))
            new, moves = mean + cells.when_on[c, cell] / math.sqrt(h + prior), True
            error = base + chosen * new - _mean(xs, sums, count, new)[0]
            error -= fitted + new * (b - h * new / 2)
            if was:
                before = base + chosen * old - _mean(xs, sums, count, np.float64(old))[0]
                before -= fitted + old * (b - h * old / 2)
                nearer = (h + prior) * ((old - mean) ** 2 - (new - mean) ** 2) / 2
                moves = needed[c, cell] < error - before + climbs * max(nearer, 0.0)
                new, error = (new, error) if moves else (np.float64(old), before)
            needed[c, cell], cells.means[0, c, cell] = moves, mean - borrowed
            odds, rate = bayes_factor(fitted + gain / 2 + error), of_key(cells.rate, c, cell)
            now = settle(cells, c, cell, case, rate, odds, new - borrowed)

            change, x, factor = np.float32(now * new - was * old), np.float32(np.nan), one
            for e in range(rows.starts[place], rows.starts[place + (now + was > 0)]):
                row = rows.place[e]
                if rows.x[e & rows.mask] != x:
                    x = rows.x[e & rows.mask]
                    factor = np.exp(x * change)
                score[row], means[row] = score[row] + x * change, means[row] * factor
                if linked and now != was:
                    score[row] += (now - was) * jumps[row]
                    means[row] *= np.exp((now - was) * jumps[row])
            if linked:
                put_jumps(links, cells.used[c], c, cell, jumps, True)

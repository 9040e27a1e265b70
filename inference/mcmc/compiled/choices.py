"""The twins of `weights.Langevin` and `personal.SpikeAndSlab`, under the softmax."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.compiled.algebra import add_row, dot, factor, gram_of, unwhiten, whiten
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
from bpfis.inference.mcmc.compiled.partners import Partners, partners_of, put_partner
from bpfis.inference.mcmc.compiled.weights import Table, scratch_for, table_of
from bpfis.inference.mcmc.personal import NEWTON_LIMIT, NEWTON_STEPS, SpikeAndSlab
from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.weights import ACCEPTANCE, CLIMBS, Langevin
from bpfis.model.compiled import compiled
from bpfis.model.rng import uniform


class ChoiceArrays(NamedTuple):
    starts: np.ndarray  # (users + 1,) of their rows
    query: np.ndarray  # (rows,) the choice set
    chosen: np.ndarray  # (rows,) how many times
    exposure: np.ndarray  # (rows,)
    score: np.ndarray  # (chains, rows)


class Tuning(NamedTuple):
    """Each is (chains, users, ...)."""

    upper: np.ndarray  # the Cholesky factor of the curvature
    stride: np.ndarray
    needed: np.ndarray  # logs of uniform draws, which are replaced by whether a step was taken


def _counts(target: Target) -> np.ndarray:
    assert target.batch.response is not None
    return target.batch.response.contiguous().numpy()


@dataclass(frozen=True, eq=False)
class CompiledLangevin(Langevin):
    def __call__(self, state: State, step: Step) -> tuple[State, Tensor]:
        return self._run(state, step, 0)

    def climb(self, state: State, step: Step) -> State:
        return self._run(state, step, CLIMBS)[0]

    def _run(self, state: State, step: Step, climbs: int) -> tuple[State, Tensor]:
        target, site, batch = self.target, self.site, self.target.batch
        assert batch.exposure is not None
        runs, table = runs_of(batch.entries("users").T), table_of(target, state, site, step.rng)
        partners, scratch = partners_of(target, state, site, "users"), scratch_for(site, runs)
        given = (_counts(target), batch.exposure.numpy(), copy_by_chain(state.score))
        choices, each = (
            ChoiceArrays(runs.starts, partners.query, *given),
            torch.empty(table.value.shape[:2]),
        )
        renews = step.warm_up or "curvature" not in state.notes
        # These notes are kept by chain, as the loop has them.
        upper = (
            torch.empty(*each.shape, *scratch.gram.shape) if renews else state.notes["curvature"]
        )
        stride = state.notes.get("stride", each.fill_(0.5)).clone()
        needed = uniform(each, step.rng).log_()
        tuning = Tuning(upper.numpy(), stride.numpy(), needed.numpy())
        slopes, vectors = scratch.slopes, np.zeros((5, len(scratch.change)), np.float32)
        room = (slopes, np.zeros_like(slopes), np.zeros((3, len(slopes)), np.float32), vectors)
        _langevin(
            choices, partners, table, tuning, room, int(site.scalar), climbs, renews, step.warm_up
        )
        notes = {"curvature": upper, "stride": stride, f"{site.name}/centre": by_key(table.drawn)}
        state = state.moved({site.name: by_key(table.value)}, by_key(choices.score), **notes)
        return state, needed.mean(1)


@compiled
def _langevin(
    choices: ChoiceArrays,
    partners: Partners,
    table: Table,
    tuning: Tuning,
    room: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    scalar: int,
    climbs: int,
    renews: bool,
    adapts: bool,
) -> None:
    """One step for each user; or with `climbs`, so many Newton steps and a draw."""
    (slopes, whitened, of_rows, vectors), (chains, users, width) = room, table.value.shape
    expected, scores, after = of_rows[0], of_rows[1], of_rows[2]
    gradient, change, back, prior, spare = (
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
    )
    for c in range(chains):
        for user in range(users):
            first, last = np.int64(choices.starts[user]), np.int64(choices.starts[user + 1])
            value, noise, upper = table.value[c, user], table.drawn[c, user], tuning.upper[c, user]
            loc = table.loc[c, min(user, table.loc.shape[1] - 1)]
            score, count = choices.score[c, first:last], last - first
            for d in range(width):
                prior[d] = table.scale[c, min(user, table.scale.shape[1] - 1), d] ** -2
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
    """`Softmax.whitened`, for one user."""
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
class ChosenSpikeAndSlab(SpikeAndSlab):
    """A cell's rows with one value count as one Poisson, so most cells cost a few exponentials."""

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, (cells, links) = self.target, laid_out(self, state, step.rng)
        rows, score = runs_of(target.batch.entries(self.site.space).T), copy_by_chain(state.score)
        means = by_chain((state.score + target.given(state, step)["shift"]).exp())
        needed = uniform(torch.empty(cells.weight.shape), step.rng).log_()
        room = np.zeros((4, len(target.batch)), np.float32)
        flags = (bool(links.direct.size), f"{self.site.name}/on" in state.notes)
        _poisson(rows, cells, links, _counts(target), means, score, needed.numpy(), room, flags)
        values, notes = drawn(self, state, cells, step.rng)
        return state.moved(values, by_key(score), **notes), needed.mean(
            1
        ) if needed.numel() else None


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
    rows: Runs,
    cells: CellArrays,
    links: CellLinks,
    counts: np.ndarray,
    of_chains: np.ndarray,
    scores: np.ndarray,
    needed: np.ndarray,
    room: np.ndarray,
    flags: tuple[bool, bool],
) -> None:
    """of_chains: each row's Poisson mean. `needed` is replaced by whether each proposal passed."""
    (linked, corrects), others, factors, xs, sums = flags, room[0], room[1], room[2], room[3]
    one = np.float32(1)
    for c in range(len(scores)):
        means, score, active = of_chains[c], scores[c], cells.active[c]
        for cell in range(len(active)):
            was, old = active[cell], cells.weight[c, cell]
            loc, scale = of_cell(cells.loc, c, cell), of_cell(cells.scale, c, cell)
            if linked:
                put_others(links, rows, active, c, cell, others)
            # Being on with weight a gains  base + chosen a − Σ sums exp(xs a).
            count, base, chosen, x, undo = 0, 0.0, 0.0, np.float32(np.nan), one
            for e in range(rows.starts[cell], rows.starts[cell + 1]):
                row = rows.place[e]
                if rows.x[e & rows.mask] != x:
                    x, count = rows.x[e & rows.mask], count + 1
                    xs[count - 1], sums[count - 1], undo = x, 0, np.exp(-was * x * old)
                on = off = means[row] * undo
                if linked:
                    factors[row] = np.exp(others[row])
                    on, off = (on, on / factors[row]) if was else (on * factors[row], on)
                    base += counts[row] * others[row]
                base, chosen, sums[count - 1] = (
                    base + off,
                    chosen + counts[row] * x,
                    sums[count - 1] + on,
                )

            prior, at = 1 / np.float64(scale) ** 2, np.float64(loc)
            for left in range(NEWTON_STEPS, -1, -1):
                level, slope, h = _mean(xs, sums, count, at)
                if left:
                    step = (chosen - slope + (loc - at) * prior) / (h + prior)
                    at += min(max(step, -NEWTON_LIMIT), NEWTON_LIMIT)
            b = chosen - slope + h * at
            fitted = base + chosen * at - level - at * (b - h * at / 2)
            mean, standard = (b + prior * loc) / (h + prior), cells.when_on[c, cell]
            gain = (h + prior) * mean**2 - prior * loc**2 - np.log(np.float32(1 + h / prior))
            new, moves = mean + standard / math.sqrt(h + prior), True
            cells.centre[c, cell], error = mean, 0.0
            if corrects:
                error = base + chosen * new - _mean(xs, sums, count, new)[0]
                error -= fitted + new * (b - h * new / 2)
            if corrects and was:
                before = base + chosen * old - _mean(xs, sums, count, np.float64(old))[0]
                before -= fitted + old * (b - h * old / 2)
                moves = needed[c, cell] < error - before
                new, error = (new, error) if moves else (np.float64(old), before)
            needed[c, cell] = moves
            odds, unused = of_cell(cells.odds, c, cell), loc + scale * standard
            now = settle(
                cells, c, cell, np.float32(new), np.float32(fitted + gain / 2 + error), odds, unused
            )

            change, x, factor = np.float32(now * new - was * old), np.float32(np.nan), one
            for e in range(rows.starts[cell], rows.starts[cell + (now + was > 0)]):
                row = rows.place[e]
                if rows.x[e & rows.mask] != x:
                    x = rows.x[e & rows.mask]
                    factor = np.exp(x * change)
                score[row], means[row] = score[row] + x * change, means[row] * factor
                if linked and now != was:
                    score[row] += (now - was) * others[row]
                    means[row] *= factors[row] if now else one / factors[row]

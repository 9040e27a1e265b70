"""The steps of `choices.py` for a likelihood of the user's own, which no compiled loop can call."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.cells import (
    CellArrays,
    CellKernel,
    CellLinks,
    bayes_factor,
    put_jumps,
    settle,
    standing,
)
from bpfis.inference.mcmc.kernels.choices import (
    ACCEPTANCE,
    CLIMBS,
    NEWTON_LIMIT,
    NEWTON_STEPS,
    NEWTON_TOLERANCE,
)
from bpfis.inference.mcmc.kernels.schedule import Colour, schedule_of
from bpfis.inference.mcmc.loops.arrays import by_chain, by_key, indices, of_key
from bpfis.inference.mcmc.loops.partners import uses
from bpfis.inference.mcmc.state import State, Step, Tuning
from bpfis.model.compiled import compiled
from bpfis.model.rng import normal, uniform
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.term import Site


@dataclass(frozen=True, eq=False)
class OwnVectors(Kernel):
    """`ChosenVectors`, with the likelihood's derivatives."""

    site: Site

    @property
    def updates(self) -> list[str]:
        return [self.site.name]

    def __call__(self, state: State, step: Step) -> Move:
        vectors, slopes = state.values[self.site.name], self._slopes(state)
        lower, stride = state.tuning or (None, torch.full_like(vectors[..., :1], 0.5))
        lower = self._cholesky(state, step, slopes) if step.warm_up or lower is None else lower
        spread, noise = (stride * (2 - stride)).sqrt(), normal(vectors, step.rng)
        gradient = _whiten(lower, self._gradient(state, step, slopes))
        forward = stride * gradient + spread * noise
        new = self._moved(state, slopes, _unwhiten(lower, forward))
        back = (forward + stride * _whiten(lower, self._gradient(new, step, slopes))) / spread
        ratio = self._gain(state, step, new) + (noise**2 - back**2).sum(-1) / 2
        ratio = ratio.nan_to_num(-torch.inf)
        if step.warm_up:
            chance = ratio.clamp(max=0).exp()[..., None]
            stride = (stride * (chance - ACCEPTANCE).exp()).clamp(0.01, 1)
        accepted, means = (
            uniform(ratio, step.rng).log() < ratio,
            vectors + _unwhiten(lower, gradient),
        )
        state = self._keep(accepted, state, new)
        state = state.moved({}, tuning=Tuning(lower, stride), means={self.site: means})
        return state, accepted.float().mean(0)

    def approach(self, state: State, step: Step) -> State:
        """Damped Newton steps to the mode, then a draw around it."""
        slopes, length = self._slopes(state), torch.ones_like(state.values[self.site.name][..., :1])
        for _ in range(CLIMBS):
            lower = self._cholesky(state, step, slopes)
            newton = _unwhiten(lower, _whiten(lower, self._gradient(state, step, slopes)))
            new = self._moved(state, slopes, length * newton)
            better = self._gain(state, step, new) > 0
            length = torch.where(better[..., None], (2 * length).clamp(max=1), length / 3)
            state = self._keep(better, state, new)
        return self._moved(state, slopes, _unwhiten(lower, normal(newton, step.rng)))

    def _slopes(self, state: State) -> Tensor:
        """(rows, chains, width)"""
        slopes, scope = torch.zeros(*state.score.shape, self.site.width), self.target.scope(state)
        for lookup, partners in uses(self.target.system, self.site, "users"):
            slopes[..., lookup.columns] += scope.vector(partners) if partners else 1
        return slopes

    def _moved(self, state: State, slopes: Tensor, change: Tensor) -> State:
        score = state.score + (self.target.batch.entries("users") @ change).mul_(slopes).sum(-1)
        return state.moved({self.site.name: state.values[self.site.name] + change}, score)

    def _keep(self, moves: Tensor, state: State, new: State) -> State:
        name, user = self.site.name, self.target.batch.entries("users").columns
        vectors = torch.where(moves[..., None], new.values[name], state.values[name])
        return state.moved({name: vectors}, torch.where(take(moves, user), new.score, state.score))

    def _gain(self, state: State, step: Step, new: State) -> Tensor:
        loc, scale = self.target.prior(state, self.site)
        before, after = (((x.values[self.site.name] - loc) / scale).square() for x in (state, new))
        return self.target.gain_by_user(state, step, new.score) + (before - after).sum(-1) / 2

    def _derivatives(self, state: State, step: Step) -> tuple[Tensor, Tensor]:
        response, given = self.target.response(state), self.target.parameters(state, step)
        return self.target.likelihood.derivatives(response, state.score, **given)

    def _gradient(self, state: State, step: Step, slopes: Tensor) -> Tensor:
        (loc, scale), users = (
            self.target.prior(state, self.site),
            self.target.batch.entries("users"),
        )
        of_rows = users.T @ (slopes * self._derivatives(state, step)[0][..., None])
        return of_rows + (loc - state.values[self.site.name]) / scale**2

    def _cholesky(self, state: State, step: Step, slopes: Tensor) -> Tensor:
        users = self.target.batch.entries("users").T
        weighted = slopes * self._derivatives(state, step)[1][..., None]
        gram = torch.stack([users @ (weighted * one) for one in slopes.split(1, -1)], -1)
        prior = self.target.prior(state, self.site)[1] ** -2
        gram.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-5).add_(prior)
        return torch.linalg.cholesky_ex(gram).L


def _whiten(lower: Tensor, vector: Tensor) -> Tensor:
    return solve_triangular(lower, vector[..., None], upper=False)[..., 0]


def _unwhiten(lower: Tensor, vector: Tensor) -> Tensor:
    return solve_triangular(lower.mT, vector[..., None], upper=True)[..., 0]


@dataclass(frozen=True, eq=False)
class OwnTastes(CellKernel):
    """`ChosenTastes`, for all the cells of one colour at once. It also draws sittings' biases."""

    def __call__(self, state: State, step: Step) -> Move:
        (cells, links), score = self.laid_out(state, step.rng), state.score.clone()
        colours = schedule_of(self.target, self.site.space).colours
        accepted = [self._draw(state, step, colour, cells, links, score) for colour in colours]
        return self.drawn(state, cells, score), torch.cat(accepted).mean(0) if accepted else None

    def _draw(
        self,
        state: State,
        step: Step,
        colour: Colour,
        cells: CellArrays,
        links: CellLinks,
        score: Tensor,
    ) -> Tensor:
        """Move `score` in place, and return which proposals passed."""
        target, likelihood = self.target, self.target.likelihood
        schedule = schedule_of(target, self.site.space)
        keys, row = indices(schedule.order[colour.keys]), schedule.row[colour.entries]
        x = 1.0 if schedule.value is None else schedule.value[colour.entries]
        found = np.empty((6, score.shape[1], len(keys)), np.float32)
        of_rows = np.zeros(score.T.shape, np.float32)
        _describe(cells, links, keys, found, of_rows)
        (was, old, loc, scale, borrowed, standard), jumps = map(by_key, found), by_key(of_rows)[row]
        response, prior = target.response(state)[row], scale**-2
        given = {name: part[row] for name, part in target.given(state, step).items()}

        def change(effect: Tensor) -> Tensor:
            return x * (colour.key @ effect) + jumps

        def gain(effect: Tensor) -> Tensor:
            return colour.total @ likelihood.gain(response, off, change(effect), **given)

        def error(effect: Tensor) -> Tensor:
            return gain(effect) - fitted - effect * (b - h * effect / 2)

        off, at = score[row] - (colour.key @ was) * change(old), loc
        for left in reversed(range(NEWTON_STEPS + 1)):
            slope, h = likelihood.derivatives(response, off + change(at), **given)
            slope, h = colour.total @ (slope * x), colour.total @ (h * x**2)
            newton = (slope + (loc - at) * prior) / (h + prior)
            far = newton.abs() >= NEWTON_TOLERANCE
            if not left or not far.any():
                break
            at = at + far * newton.clamp(-NEWTON_LIMIT, NEWTON_LIMIT)
        b = slope + h * at
        fitted, mean = gain(at) - at * (b - h * at / 2), (b + prior * loc) / (h + prior)
        evidence = fitted + ((h + prior) * mean**2 - prior * loc**2 - (h / prior).log1p()) / 2
        new = mean + standard * (h + prior).rsqrt()
        before, after = error(old), error(new)
        nearer = ((h + prior) * ((old - mean) ** 2 - (new - mean) ** 2) / 2).relu() * step.warm_up
        moves = (was == 0) | (uniform(new, step.rng).log() < after - before + nearer)
        new, evidence = torch.where(moves, new, old), evidence + torch.where(moves, after, before)
        found = np.stack([by_chain(part) for part in (evidence, new - borrowed, mean - borrowed)])
        _settle(cells, keys, found)
        score[row] = off + (colour.key @ by_key(found[0])) * change(new)
        return moves.float()


@compiled
def _describe(
    cells: CellArrays, links: CellLinks, keys: np.ndarray, found: np.ndarray, jumps: np.ndarray
) -> None:
    for c in range(found.shape[1]):
        for n, cell in enumerate(keys):
            borrowed, mine = of_key(cells.borrowed, c, cell), found[:, c, n]
            mine[0], mine[1] = standing(cells, c, cell)[1], borrowed + cells.weight[c, cell]
            mine[2], mine[3] = borrowed + of_key(cells.loc, c, cell), of_key(cells.scale, c, cell)
            mine[4], mine[5] = borrowed, cells.when_on[c, cell]
            put_jumps(links, cells.used[c], c, cell, jumps[c], False)


@compiled
def _settle(cells: CellArrays, keys: np.ndarray, found: np.ndarray) -> None:
    """found: the evidence, which is replaced by whether it is on; the weight; and its mean."""
    for c in range(found.shape[1]):
        for n, cell in enumerate(keys):
            case, rate = standing(cells, c, cell)[0], of_key(cells.rate, c, cell)
            factor, cells.means[0, c, cell] = bayes_factor(found[0, c, n]), found[2, c, n]
            found[0, c, n] = settle(cells, c, cell, case, rate, factor, found[1, c, n])

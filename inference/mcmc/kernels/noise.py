"""Kernels for the noise: its levels, and the rows' weights, given which it is Normal."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul

import numpy as np
import torch

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.loops.arrays import Runs, by_chain, by_key, copy_by_chain, runs_of
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.likelihoods.normal import LEAST_LOG_NOISE
from bpfis.model.likelihoods.tails import DEGREES
from bpfis.model.rng import logistic, normal, polya_gamma, uniform
from bpfis.model.sparse.matrix import Sparse

LOGISTIC_WIDTH = 0.6  # about a standard Normal's


@dataclass(frozen=True, eq=False)
class RowWeights(Kernel):
    """An exact draw of the Gamma weight on each row's precision that makes Student's t a Normal.

    It follows the latent values, if there are any.
    """

    @property
    def updates(self) -> list[str]:
        return []

    def __call__(self, state: State, step: Step) -> Move:
        log_noise = self.target.parameters(state, step, given_weights=False)["log_noise"]
        standard = (self.target.response(state) - state.score).mul_((-log_noise).exp_())
        # A χ² of DEGREES + 1 is a squared Normal and twice DEGREES / 2 exponentials.
        product = reduce(mul, (1 - uniform(standard, step.rng) for _ in range(DEGREES // 2)))
        chi_square = normal(standard, step.rng).square_().sub_(product.log_(), alpha=2)
        inverse = standard.square_().add_(DEGREES).div_(chi_square.clamp_min_(1e-6))
        return state.moved({}, row_noise=inverse.log_().mul_(0.5)), None


@dataclass(frozen=True, eq=False)
class ClickWeights(Kernel):
    """An exact draw of the Pólya-Gamma precision of each click (Polson, Scott and Windle, 2013).

    It opens every sweep, since the kernels that close one may sum it out.
    """

    @property
    def updates(self) -> list[str]:
        return []

    def __call__(self, state: State, step: Step) -> Move:
        precision = polya_gamma(state.score, step.rng)
        return state.moved(
            {}, working=((self.target.response(state) - 0.5) / precision, precision)
        ), None


@dataclass(frozen=True, eq=False)
class Noise(Kernel):
    """A Metropolis step on each part of the log of the noise: everyone's, a user's or a feature's.

    With squared standard residuals S in its rows, a change d has the log-density
    −Σ (x d + S exp(−2 x d) / 2), plus its Normal prior's. The proposal is a heavy-tailed fit to
    that, wherever the chain now is.
    """

    names: list[str]

    @property
    def updates(self) -> list[str]:
        return self.names

    def __call__(self, state: State, step: Step) -> Move:
        if step.tempering:
            return state, None
        target, drawn, accepted = self.target, {}, []
        response, precision = target.working(state, step)
        squares = by_chain((response - state.score).square_().mul_(precision))
        log_noise = target.parameters(state, step, given_weights=False)["log_noise"]
        room = copy_by_chain(log_noise.expand_as(precision) - LEAST_LOG_NOISE)
        for name in self.names:
            old = state.values[name].view(-1, len(squares), 1)
            if site := target.system.weights.get(name):
                prior = target.prior(state, site)
            else:
                prior = 0 * old, torch.full_like(old, target.system.points[name])
            draws = logistic(old, step.rng), uniform(old, step.rng).log()
            table = by_chain(torch.cat([old, *prior, *draws], -1))
            rows = target.once(("rows of", name), partial(self._rows, name))
            runs = np.empty((np.diff(rows.starts).max(initial=0) if rows.mask else 1, 4))
            _sweep(rows, squares, room, table, runs)
            drawn[name] = by_key(table[..., 0]).view_as(state.values[name])
            accepted.append(by_key(table[..., 4]))
        return state.moved(drawn), torch.cat(accepted).mean(0)

    def _rows(self, name: str) -> Runs:
        batch, site = self.target.batch, self.target.system.weights.get(name)
        return runs_of(
            (batch.entries(site.space) if site else Sparse.pick(torch.zeros(len(batch)), 1)).T
        )


@compiled
def _sweep(
    rows: Runs, squares: np.ndarray, room: np.ndarray, table: np.ndarray, runs: np.ndarray
) -> None:
    """table: the value, its prior's mean and scale, a logistic draw, and a log of a uniform one.

    The last is replaced by whether the step was taken. `room` is how far each row's log-noise may
    fall. Neighbouring rows with one x are added up in `runs`: x, the rows, S, and the least room.
    """
    for c in range(len(table)):
        for key in range(table.shape[1]):
            count, mine, e, last = 0, table[c, key], rows.starts[key], rows.starts[key + 1]
            while e < last:
                x, first, total, least = rows.x[e & rows.mask], e, 0.0, np.float32(np.inf)
                while e < last and rows.x[e & rows.mask] == x:
                    total += squares[c, rows.place[e]]
                    least, e = min(least, room[c, rows.place[e]]), np.uint32(e + 1)
                run, count = runs[count], count + 1
                run[0], run[1], run[2], run[3] = x, e - first, total, least
            centre, prior = np.float64(mine[1] - mine[0]), np.float64(mine[2]) ** -2
            here, slope, curvature = _density(runs[:count], 0.0, centre, prior)
            mode = 0.0
            for _ in range(30):  # Newton's method, to the end, so that the start is forgotten
                if slope**2 < 1e-8 * curvature:
                    break
                mode += min(max(slope / curvature, -0.3), 0.3)
                slope, curvature = _density(runs[:count], mode, centre, prior)[1:]
            width = LOGISTIC_WIDTH / math.sqrt(curvature)
            change = mode + width * mine[3]
            ratio = _density(runs[:count], change, centre, prior)[0] - here
            moves = mine[4] < ratio - _logistic(mine[3]) + _logistic(mode / width)
            for n in range(count):
                moves &= runs[n, 0] * change >= min(-runs[n, 3], 0)
            mine[4], e = moves, rows.starts[key]
            mine[0] += change if moves else 0
            for n in range(count if moves else 0):
                shift = np.float32(runs[n, 0] * change)
                factor, last = np.exp(np.float32(-2) * shift), np.uint32(e + runs[n, 1])
                for row in rows.place[e:last]:
                    squares[c, row] *= factor
                    room[c, row] += shift
                e = last


@compiled
def _density(
    runs: np.ndarray, change: float, centre: float, prior: float
) -> tuple[float, float, float]:
    """The log-density of a change, its slope and its curvature."""
    height, slope, curvature = -prior * (change - centre) ** 2 / 2, prior * (centre - change), prior
    for n in range(len(runs)):
        x, rows, squares = runs[n, 0], runs[n, 1], runs[n, 2] * math.exp(-2 * runs[n, 0] * change)
        height -= rows * x * change + squares / 2
        slope, curvature = slope + x * (squares - rows), curvature + 2 * x * x * squares
    return height, slope, curvature


@compiled
def _logistic(x: float) -> float:
    """The standard logistic's log-density."""
    return -abs(x) - 2 * math.log1p(math.exp(-abs(x)))

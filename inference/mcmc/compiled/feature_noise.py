"""The kernel for the factor by which each feature multiplies its rows' noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.compiled.arrays import Runs, by_chain, by_key, copy_by_chain, runs_of
from bpfis.inference.mcmc.hyper import LEAST_NOISE, LOGISTIC_WIDTH
from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.model.compiled import compiled
from bpfis.model.rng import logistic, uniform
from bpfis.model.terms.term import Site


@dataclass(frozen=True, eq=False)
class FeatureNoise:
    """A Metropolis step on the log of each factor in turn, as `hyper.Noise` takes for users.

    With squared standard residuals S in its rows, a change d has the log-density
    −Σ (x d + S exp(−2 x d) / 2), plus its Normal prior's.
    """

    target: Target
    site: Site

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, old = self.target, state.values[self.site.name]
        response, precision = target.working(state, step)
        squares = by_chain((response - state.score).square_().mul_(precision))
        room = copy_by_chain(target.parameters(state, step, given_weights=False)["log_noise"])
        room -= math.log(LEAST_NOISE)
        draws = logistic(old, step.rng), uniform(old, step.rng).log()
        table = by_chain(torch.cat([old, *target.prior(state, self.site), *draws], -1))
        rows = runs_of(target.batch.entries("features").T)
        _sweep(rows, squares, room, table, np.empty((np.diff(rows.starts).max(initial=0), 4)))
        accepted = by_key(table[..., 4]).mean(0) if len(old) else None
        return state.moved({self.site.name: by_key(table[..., :1])}), accepted


@compiled
def _sweep(
    rows: Runs, squares: np.ndarray, room: np.ndarray, table: np.ndarray, runs: np.ndarray
) -> None:
    """table: the value, its prior's mean and scale, a logistic draw, and a log of a uniform one.

    The last is replaced by whether the step was taken. `room` is how far each row's log-noise may
    fall. Neighbouring rows with one x are added up in `runs`: x, the rows, S, and the least room.
    """
    for c in range(len(table)):
        for f in range(table.shape[1]):
            count, x, mine = 0, np.float32(np.nan), table[c, f]
            for e in range(rows.starts[f], rows.starts[f + 1]):
                if rows.x[e & rows.mask] != x:
                    x, count = rows.x[e & rows.mask], count + 1
                    run = runs[count - 1]
                    run[0], run[1], run[2], run[3] = x, 0, 0, np.inf
                runs[count - 1, 1] += 1
                runs[count - 1, 2] += squares[c, rows.place[e]]
                runs[count - 1, 3] = min(runs[count - 1, 3], room[c, rows.place[e]])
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
            mine[4] = moves
            if not moves:
                continue
            mine[0] += change
            x, factor = np.float32(np.nan), np.float32(1)
            for e in range(rows.starts[f], rows.starts[f + 1]):
                if rows.x[e & rows.mask] != x:
                    x = rows.x[e & rows.mask]
                    factor = np.float32(math.exp(-2 * x * change))
                squares[c, rows.place[e]] *= factor
                room[c, rows.place[e]] += x * change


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

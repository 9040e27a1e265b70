"""The multinomial logit over choice sets: what a change of some scores gains, and a step of HMC."""

from typing import NamedTuple

import numpy as np

from bpfis.inference.mcmc.loops.algebra import add_row, dot, factor, gram_of, unwhiten, whiten
from bpfis.inference.mcmc.loops.lanes import padded
from bpfis.model.compiled import compiled

LEAPS = 3
# The part of an even chance in the reference of the mass matrix, which keeps it from vanishing.
EVEN = 0.25
# A stray number settles its set, where it then adds no curvature. It must not shorten every step.
STEEP = np.float32(10)
FAR = 300.0  # in log-odds: further than any score should move at once


class Sets(NamedTuple):
    """The rows of one chain."""

    starts: np.ndarray  # (sets + 1,)
    of_row: np.ndarray  # (rows,)
    chosen: np.ndarray  # (rows,)
    picks: np.ndarray  # (sets,)
    score: np.ndarray  # (rows,)
    chance: np.ndarray  # (rows,) within its set, in double precision


class Block(NamedTuple):
    """Room for some weights, and for the rows whose scores are linear in them."""

    rows: np.ndarray  # in order
    slopes: np.ndarray  # (rows, lanes)
    change: np.ndarray  # (rows,) of their scores
    after: np.ndarray  # (rows,) their chances after that
    spread: np.ndarray  # (2 rows, lanes)
    gram: np.ndarray
    weights: np.ndarray  # this and the rest: (lanes,)
    mean: np.ndarray  # of their prior
    precision: np.ndarray
    moved: np.ndarray
    momentum: np.ndarray
    vector: np.ndarray

    @classmethod
    def of(cls, rows: int, width: int) -> "Block":
        lanes = padded(width + 1)
        shapes = [(2 * rows, lanes), (lanes, lanes), *[(lanes,)] * 6]
        of_rows = np.zeros(rows, np.int32), np.zeros((rows, lanes), np.float32)
        rest = (np.zeros(shape, np.float32) for shape in shapes)
        return cls(*of_rows, np.zeros(rows, np.float32), np.zeros(rows), *rest)


@compiled
def gain(sets: Sets, block: Block, count: int) -> float:
    """Of the log-likelihood, were the block's change made. It fills `after`."""
    total, product, first = 0.0, 1.0, 0
    while first < count:
        which, stop, inside, grown = sets.of_row[block.rows[first]], first, 0.0, 0.0
        while stop < count and sets.of_row[block.rows[stop]] == which:
            row, change = block.rows[stop], block.change[stop]
            if not abs(change) < FAR:
                return -np.inf
            block.after[stop] = sets.chance[row] * np.exp(np.float64(change))
            inside, grown = inside + sets.chance[row], grown + block.after[stop]
            total, stop = total + sets.chosen[row] * change, stop + 1
        if stop - first < sets.starts[which + 1] - sets.starts[which]:
            grown += _rest(sets, block, which, first, stop, inside)
        for n in range(first, stop):
            block.after[n] /= grown
        # One logarithm serves many sets.
        if sets.picks[which] == 1 and 1e-100 < product < 1e100:
            product *= grown
        else:
            total -= sets.picks[which] * np.log(grown)
        first = stop
    return total - np.log(product)


@compiled
def _rest(sets: Sets, block: Block, which: int, first: int, stop: int, inside: float) -> float:
    """The chance of a set's rows that are not in the block. A small one is added up afresh."""
    if inside < 1 - 1e-6:
        return 1 - inside
    rest = 0.0
    for row in range(sets.starts[which], sets.starts[which + 1]):
        if first < stop and block.rows[first] == row:
            first += 1
        else:
            rest += sets.chance[row]
    return rest


@compiled
def commit(sets: Sets, block: Block, count: int) -> None:
    for n in range(count):
        sets.score[block.rows[n]] += block.change[n]
        which = sets.of_row[block.rows[n]]
        if n + 1 == count or sets.of_row[block.rows[n + 1]] != which:
            refresh(sets, which, which + 1)


@compiled
def refresh(sets: Sets, first: int, stop: int) -> None:
    """The chances of a run of sets, from their scores."""
    for which in range(first, stop):
        start, end, total = sets.starts[which], sets.starts[which + 1], 0.0
        top = sets.score[start]
        for row in range(start, end):
            top = max(top, sets.score[row])
        for row in range(start, end):
            sets.chance[row] = np.exp(max(np.float64(sets.score[row] - top), -FAR))
            total += sets.chance[row]
        for row in range(start, end):
            sets.chance[row] /= total


@compiled
def _towards(sets: Sets, block: Block, count: int, step: np.ndarray) -> float:
    for n in range(count):
        block.change[n] = dot(block.slopes, n, step)
    return gain(sets, block, count)


@compiled
def _mass(sets: Sets, block: Block, count: int, width: int) -> bool:
    """The factor of the curvature at the prior's mean, which does not depend on the weights."""
    vector, lanes, used, first = block.vector, len(block.vector), 0, 0
    for j in range(lanes):
        vector[j] = block.mean[j] - block.weights[j] if j < width else 0
    if _towards(sets, block, count, vector) == -np.inf:
        return False
    while first < count:
        which, stop, rest = sets.of_row[block.rows[first]], first, 1.0
        size = sets.starts[which + 1] - sets.starts[which]
        vector[:] = 0
        while stop < count and sets.of_row[block.rows[stop]] == which:
            block.after[stop] = (1 - EVEN) * block.after[stop] + EVEN / size
            add_row(vector, np.float32(block.after[stop]), block.slopes, stop)
            rest, stop = rest - block.after[stop], stop + 1
        for n in range(first, stop + (stop - first < size)):
            root = np.float32(np.sqrt(sets.picks[which] * (block.after[n] if n < stop else rest)))
            for j in range(lanes):
                apart = (block.slopes[n, j] if n < stop else 0) - vector[j]
                block.spread[used, j] = root * min(max(apart, -STEEP), STEEP)
            used += 1
        first = stop
    gram_of(block.spread, used, width, block.gram)
    factor(block.gram, width, block.precision)
    return True


@compiled
def _kick(sets: Sets, block: Block, count: int, width: int, size: np.float32) -> None:
    vector = block.vector
    for j in range(len(vector)):
        away = block.weights[j] + block.moved[j] - block.mean[j]
        vector[j] = -block.precision[j] * away if j < width else 0
    for n in range(count):
        row = block.rows[n]
        residual = sets.chosen[row] - sets.picks[sets.of_row[row]] * block.after[n]
        add_row(vector, np.float32(residual), block.slopes, n)
    whiten(block.gram, width, vector)
    for j in range(width):
        block.momentum[j] += size * vector[j]


@compiled
def _energy(block: Block, width: int) -> float:
    total = 0.0
    for j in range(width):
        away = block.weights[j] + block.moved[j] - block.mean[j]
        total += block.momentum[j] ** 2 + block.precision[j] * away**2
    return total / 2


@compiled
def hamiltonian(
    sets: Sets, block: Block, count: int, width: int, normals: np.ndarray, uniforms: np.ndarray
) -> bool:
    """Move the block's weights, under independent Normal priors. Whether it was accepted.

    The size of the steps is random, and at times very small, so that no weight can get stuck.
    With no rows, it is a draw from the prior.
    """
    if not count:
        for j in range(width):
            block.weights[j] = block.mean[j] + normals[j] / np.sqrt(block.precision[j])
        return True
    if not _mass(sets, block, count, width):
        return False
    spot = uniforms[0]
    size = np.float32(0.5 + 0.3 * spot if spot > 0.1 else 0.53 * np.exp(30 * (spot - 0.1)))
    block.moved[:], block.momentum[:] = 0, 0
    for j in range(width):
        block.momentum[j] = normals[j]
    for n in range(count):
        block.after[n] = sets.chance[block.rows[n]]
    before, gained = _energy(block, width), 0.0
    _kick(sets, block, count, width, size / np.float32(2))
    for leap in range(LEAPS):
        for j in range(len(block.vector)):
            block.vector[j] = block.momentum[j]
        unwhiten(block.gram, width, block.vector)
        for j in range(width):
            block.moved[j] += size * block.vector[j]
        gained = _towards(sets, block, count, block.moved)
        if gained == -np.inf:
            return False
        _kick(sets, block, count, width, size / np.float32(1 + (leap + 1 == LEAPS)))
    if not np.log(uniforms[1]) < gained + before - _energy(block, width):
        return False
    commit(sets, block, count)
    for j in range(width):
        block.weights[j] += block.moved[j]
    return True

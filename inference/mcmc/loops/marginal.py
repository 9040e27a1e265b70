"""One user's likelihood, with their bias, vector and own weights summed out.

Write ω for the bias and vector less their prior's mean, and t for an extra effect of each feature.
With ω and the own weights summed out under a tilt exp(λ · ω), the log-likelihood is a quadratic
z M z / 2 + h · z in z = (λ, t). Turning feature j on adds v_j · ω + a_j to t_j. That convolves the
likelihood with a Gaussian whose "covariance" along t_j and v_j is [[τ², 1], [1, 0]], which changes
M by rank 2. Turning it off is the same with the sign reversed. At z = 0, M and h then give the
posterior of all that was summed out.
"""

import math

import numpy as np

from bpfis.inference.mcmc.loops.algebra import JITTER, add_row
from bpfis.inference.mcmc.loops.lanes import LANES, load, plus, store
from bpfis.model.compiled import compiled


@compiled
def inner(embedding: np.ndarray, vector: np.ndarray) -> float:
    """`vector` has a bias before its embedding."""
    total = 0.0
    for d in range(len(embedding)):
        total += embedding[d] * vector[1 + d]
    return total


@compiled
def sum_out(
    gram: np.ndarray,
    point: np.ndarray,
    scale: np.ndarray,
    total: int,
    matrix: np.ndarray,
    pivot: np.ndarray,
) -> None:
    """Write M and h for every gate off, from the Gram matrix and the gradient at `point`."""
    for i in range(total):
        matrix[i, i], matrix[i, total] = -gram[i, i] * JITTER, gram[i, total]
        for j in range(np.uint64(i)):
            matrix[i, j] = matrix[j, i] = -gram[j, i]
    pivot[:] = 0
    for i in range(total):
        add_row(pivot[: total + 1], point[i], matrix, i)
    for i in range(total):
        matrix[i, total] -= pivot[i]
    for i in range(len(scale)):
        variance = 1 / (np.float64(scale[i]) ** -2 - matrix[i, i])
        for j in range(np.uint64(total + 1)):
            pivot[j], matrix[i, j] = matrix[i, j], 0
        pivot[i] = 1
        for j in range(total):
            at, factor = j * matrix.shape[1], pivot[j] * variance
            for lane in range(0, total + 1, LANES):
                store(matrix, at + lane, plus(load(matrix, at + lane), factor, load(pivot, lane)))
            matrix[j, i] = factor


@compiled
def flip_of(
    matrix: np.ndarray,
    total: int,
    j: int,
    vector: np.ndarray,
    scale: float,
    mean: float,
    sign: float,
    along: np.ndarray,
) -> tuple[float, float, float, float]:
    """What a flip gains in log-likelihood, and the symmetric 2 × 2 matrix of its change to M.

    It writes the rows of M along t_j and along v_j.
    """
    for n in range(np.uint64(total + 1)):
        along[0, n], along[1, n] = matrix[j, n], 0
    for d in range(len(vector)):
        add_row(along[1, : total + 1], vector[d], matrix, 1 + d)
    tt, tv, vv, shift = along[0, j], along[1, j], inner(vector, along[1]), sign * mean
    gain = shift * (along[0, total] + shift * tt / 2)
    along[0, total] += shift * tt
    along[1, total] += shift * tv
    variance, kept = np.float64(scale) ** 2, 1 - sign * tv
    determinant = kept * kept - tt * (sign * variance + vv)
    first = (sign * variance + vv) / determinant
    cross = sign * kept / determinant
    last = tt / determinant
    a, b = along[0, total], along[1, total]
    gain += (first * a * a + 2 * cross * a * b + last * b * b - math.log(determinant)) / 2
    return gain, first, cross, last


@compiled
def convolve(
    matrix: np.ndarray,
    total: int,
    first: float,
    cross: float,
    last: float,
    shift: float,
    along: np.ndarray,
) -> None:
    for i in range(total):
        a, b = first * along[0, i] + cross * along[1, i], cross * along[0, i] + last * along[1, i]
        for lane in range(0, total + 1, LANES):
            at = i * matrix.shape[1] + lane
            row = plus(load(matrix, at), a, load(along, lane))
            store(matrix, at, plus(row, b, load(along, along.shape[1] + lane)))
        matrix[i, total] += shift * along[0, i]


@compiled
def relax(
    drawn: np.ndarray,
    memory: float,
    point: np.ndarray,
    matrix: np.ndarray,
    total: int,
    room: np.ndarray,
) -> None:
    """Mix into the Normal draws for ω those with which `draw` would give the present one.

    They are independent of the gates, so they can be carried over while those change.
    """
    spread = math.sqrt(1 - memory**2)
    width = len(drawn) if memory else 0
    for i in range(width):
        for j in range(i + 1):
            room[i, j] = matrix[i, j]
        room[width, i] = matrix[i, total]
    for i in range(width):
        variance, step = max(room[i, i], 1e-30), point[i] - room[width, i]
        drawn[i] = memory * step / math.sqrt(variance) + spread * drawn[i]
        _condition(room, i, width, step, variance)


@compiled
def _condition(room: np.ndarray, i: int, count: int, step: float, variance: float) -> None:
    """On coordinate i being `step` from its mean. room: a lower triangle, and then the means."""
    for j in range(i + 1, count):
        room[count + 1, j] = room[j, i]
    for j in range(i + 1, count + 1):
        add_row(
            room[j, : j + 1],
            (step if j == count else -room[count + 1, j]) / variance,
            room,
            count + 1,
        )


@compiled
def draw(
    matrix: np.ndarray,
    total: int,
    width: int,
    count: int,
    covariance: np.ndarray,
    parts: np.ndarray,
) -> None:
    """ω and the weights that are on, each given those before it.

    parts: each one's place in M; its τ², or 1 in ω; and Normal draws, which become the result.
    """
    place, unit, drawn = parts[0], parts[1], parts[2]
    for i in range(count):
        row = matrix[int(place[i])]
        for j in range(i + 1):
            covariance[i, j] = unit[i] * unit[j] * row[int(place[j])]
        covariance[i, i] += unit[i] * (i >= width)
        covariance[count, i] = unit[i] * row[total]
    for i in range(count):
        variance = max(covariance[i, i], 1e-30)
        step = drawn[i] * math.sqrt(variance)
        drawn[i] = covariance[count, i] + step
        _condition(covariance, i, count, step, variance)

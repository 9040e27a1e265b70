"""Small dense algebra. Rows are padded to whole lanes."""

import numpy as np

from bpfis.inference.mcmc.loops.lanes import LANES, load, plus, store, total, zeros
from bpfis.model.compiled import compiled

# On a Gram matrix's diagonal, so that single precision keeps a weak prior beside strong data.
JITTER = np.float32(1 + 1e-5)


@compiled
def dot(matrix: np.ndarray, row: int, vector: np.ndarray) -> np.float32:
    sums, first = zeros(), row * matrix.shape[1]
    for lane in range(0, len(vector), LANES):
        sums = plus(sums, load(matrix, first + lane), load(vector, lane))
    return total(sums)


@compiled
def add_row(vector: np.ndarray, factor: np.float32, matrix: np.ndarray, row: int) -> None:
    first = row * matrix.shape[1]
    for lane in range(0, len(vector), LANES):
        store(vector, lane, plus(load(vector, lane), factor, load(matrix, first + lane)))


@compiled
def gram_of(slopes: np.ndarray, count: int, width: int, gram: np.ndarray) -> None:
    """The upper triangle of slopesᵀ slopes over `count` rows: `width` rows, and one more column."""
    stride, size = slopes.shape[1], gram.shape[1]
    for i in range(0, width, 4):
        for lane in range(i - i % LANES, width + 1, LANES):
            a = b = c = d = zeros()
            for n in range(count):
                row, at = load(slopes, n * stride + lane), np.uint64(i)
                a, b = plus(a, slopes[n, at], row), plus(b, slopes[n, at + np.uint64(1)], row)
                c = plus(c, slopes[n, at + np.uint64(2)], row)
                d = plus(d, slopes[n, at + np.uint64(3)], row)
            store(gram, i * size + lane, a)
            store(gram, (i + 1) * size + lane, b)
            store(gram, (i + 2) * size + lane, c)
            store(gram, (i + 3) * size + lane, d)


@compiled
def factor(gram: np.ndarray, width: int, precision: np.ndarray) -> None:
    """Add a prior's precision, and leave U with Uᵀ U equal to the sum. Below it are zeros."""
    size = gram.shape[1]
    for i in range(width):
        gram[i, i] = gram[i, i] * JITTER + precision[i]
        for lane in range(i - i % LANES, size, LANES):
            rest = load(gram, i * size + lane)
            for j in range(i):
                rest = plus(rest, -gram[j, i], load(gram, j * size + lane))
            store(gram, i * size + lane, rest)
        inverse = np.float32(1) / np.sqrt(max(gram[i, i], precision[i]))
        for j in range(size):
            gram[i, j] = gram[i, j] * inverse if i < j < width else 0
        gram[i, i] = np.float32(1) / inverse


@compiled
def whiten(upper: np.ndarray, width: int, vector: np.ndarray) -> None:
    """vector becomes U⁻ᵀ vector."""
    for i in range(width):
        solved = vector[i] / upper[i, i]
        add_row(vector, -solved, upper, i)
        vector[i] = solved


@compiled
def unwhiten(upper: np.ndarray, width: int, vector: np.ndarray) -> None:
    """vector becomes U⁻¹ vector. Its padding is zero."""
    for i in range(width - 1, -1, -1):
        given, vector[i] = vector[i], 0
        vector[i] = (given - dot(upper, i, vector)) / upper[i, i]

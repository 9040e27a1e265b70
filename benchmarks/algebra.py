"""The sampler's own small algebra, beside plain compiled loops and beside BLAS and LAPACK.

    python benchmarks/algebra.py

Each does what a kernel does for one key: a Gram matrix of some rows, or its Cholesky factor.
"""

import timeit

import numba
import numpy as np

from bpfis.inference.mcmc.loops.algebra import factor, gram_of
from bpfis.inference.mcmc.loops.lanes import padded

REPEATS = 2000
jit = numba.njit(fastmath=True, error_model="numpy")


@jit
def plain_gram(slopes, count, width, gram):
    gram[:] = 0
    for n in range(count):
        for i in range(np.uint64(width)):
            for j in range(np.uint64(gram.shape[1])):
                gram[i, j] += slopes[n, i] * slopes[n, j]


@jit
def blas_gram(slopes, count, width, gram):
    np.dot(slopes.T, slopes, gram)


@jit
def plain_factor(gram, width, prior):
    for i in range(np.uint64(width)):
        gram[i, i] += prior[i]
        for k in range(i):
            for j in range(i, np.uint64(width)):
                gram[i, j] -= gram[k, i] * gram[k, j]
        inverse = np.float32(1) / np.sqrt(gram[i, i])
        for j in range(i, np.uint64(width)):
            gram[i, j] *= inverse


@jit
def lapack_factor(gram, width, prior):
    for i in range(width):
        gram[i, i] += prior[i]
    gram[:width, :width] = np.linalg.cholesky(gram[:width, :width])


@jit
def grams(work, slopes, width, gram):
    for _ in range(REPEATS):
        work(slopes, len(slopes), width, gram)


@jit
def factors(work, start, width, gram):
    prior = np.ones(width, np.float32)
    for _ in range(REPEATS):
        flat, first = gram.reshape(-1), start.reshape(-1)
        for n in range(np.uint64(len(flat))):
            flat[n] = first[n]
        work(gram, width, prior)


def compare(label, loop, works, *given):
    ours, plain, library = (
        min(timeit.repeat(lambda w=w: loop(w, *given), number=1)) for w in works
    )
    print(
        f"{label}: {ours / REPEATS * 1e6:.2f} µs; plain loops take {plain / ours:.1f} times that, "
        f"and the library {library / ours:.1f}"
    )


if __name__ == "__main__":
    for width, rows in ((17, 9), (17, 130), (45, 500), (65, 560)):
        size = padded(width + 1)
        slopes = np.random.default_rng(0).normal(size=(rows, size)).astype(np.float32)
        gram, label = np.zeros((size, size), np.float32), f"Width {width}"
        compare(
            f"{label}, {rows} rows", grams, (gram_of, plain_gram, blas_gram), slopes, width, gram
        )
        if rows > width:
            works = factor, plain_factor, lapack_factor
            compare(f"{label}, Cholesky", factors, works, slopes.T @ slopes, width, gram)

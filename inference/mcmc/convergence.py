"""Whether chains have converged, by the rank-normalised R-hat and bulk effective sample size.

These are `arviz.rhat` and `arviz.ess` (Vehtari et al., 2021), and a test holds them to that. ArviZ
takes milliseconds for each quantity, and one table can have half a million.
"""

import numpy as np
from scipy.special import ndtri

from bpfis.model.compiled import compiled

# A quantity has converged when its R-hat is at most the first, and its size at least the second.
R_HAT, SIZE = 1.1, 20
MIN_DRAWS = 4


def diagnose(traces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and the effective sample size of (chains, draws, quantities).

    Chains too short to judge fail, and a quantity that never moves passes.
    """
    chains, draws, count = traces.shape
    if draws < MIN_DRAWS:
        return np.full(count, np.inf), np.zeros(count)
    half, total = draws // 2, draws // 2 * 2 * chains
    r_hat, size = np.ones(count), np.full(count, float(chains * draws))
    halves = np.concatenate([traces[:, :half], traces[:, -half:]]).reshape(total, count)
    halves = np.ascontiguousarray(halves.T, float)
    by_half_rank = ndtri((np.arange(2 * total + 1) / 2 - 3 / 8) / (total + 1 / 4))
    room = (np.empty(total), np.empty(total, np.int64), np.empty(total))
    _diagnose(halves, halves.argsort(), half, by_half_rank, room, r_hat, size)
    return r_hat, size


def converged(traces: np.ndarray) -> np.ndarray:
    r_hat, size = diagnose(traces)
    return (r_hat <= R_HAT) & (size >= SIZE)


@compiled
def _diagnose(
    halves: np.ndarray,
    orders: np.ndarray,
    draws: int,
    by_half_rank: np.ndarray,
    room: tuple[np.ndarray, np.ndarray, np.ndarray],
    r_hat: np.ndarray,
    size: np.ndarray,
) -> None:
    """halves: (quantities, half chains × draws). R-hat is the worse of bulk and tails."""
    (folded, outward, scores), total = room, halves.shape[1]
    for q in range(len(halves)):
        values, order = halves[q], orders[q]
        if values[order[0]] == values[order[-1]]:
            continue
        low, high = total // 2 - 1, total // 2
        median = (values[order[low]] + values[order[high]]) / 2
        for n in range(total):
            folded[n] = abs(values[n] - median)
        for n in range(total):
            below = high == total or (low >= 0 and folded[order[low]] < folded[order[high]])
            outward[n], low, high = order[low if below else high], low - below, high + (not below)
        within, overall = _normal_scores(folded, outward, draws, by_half_rank, scores)
        tails = overall / within
        within, overall = _normal_scores(values, order, draws, by_half_rank, scores)
        r_hat[q] = np.sqrt(tails if tails > overall / within else overall / within)
        size[q] = total / max(_time(scores, draws, within, overall), 1 / np.log10(total))


@compiled
def _normal_scores(
    values: np.ndarray, order: np.ndarray, draws: int, by_half_rank: np.ndarray, out: np.ndarray
) -> tuple[float, float]:
    """Write them, each less its chain's mean. Returns the variance within chains, and overall."""
    total, first, chains = len(values), 0, len(values) // draws
    for last in range(1, total + 1):
        if last == total or values[order[last]] != values[order[first]]:
            for n in range(first, last):
                out[order[n]] = by_half_rank[first + last + 1]
            first = last
    within = means = squares = 0.0
    for start in range(0, total, draws):
        mean = 0.0
        for n in range(start, start + draws):
            mean += out[n] / draws
        for n in range(start, start + draws):
            out[n] -= mean
            within += out[n] ** 2 / (total - chains)
        means, squares = means + mean, squares + mean**2
    return within, within * (draws - 1) / draws + (squares - means**2 / chains) / (chains - 1)


@compiled
def _time(centred: np.ndarray, draws: int, within: float, overall: float) -> float:
    """Autocorrelations are summed in pairs, for as long as those are positive and falling."""
    time, least, even, lags = -1.0, np.inf, 1.0, 2 * max((draws - 1) // 2, 1)
    for lag in range(1, lags - 1):
        covariance = 0.0
        for start in range(0, len(centred), draws):
            for n in range(start + lag, start + draws):
                covariance += centred[np.uint64(n)] * centred[np.uint64(n - lag)]
        correlation = 1 - (within - covariance / len(centred)) / overall
        if lag % 2 == 0:
            even = correlation
            continue
        least = min(least, even + correlation)
        if not least > 0:
            break
        time += 2 * least
    return time + max(even, 0.0)

"""Whether chains have converged, by the rank-normalised R-hat and bulk effective sample size.

These are `arviz.rhat` and `arviz.ess` (Vehtari et al., 2021), and a test holds them to that. ArviZ
takes milliseconds for each quantity, and one table can have half a million.
"""

import numpy as np
from scipy import fft, special, stats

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
    r_hat, size = np.ones(count), np.full(count, float(chains * draws))
    halves = np.concatenate([traces[:, : draws // 2], traces[:, -(draws // 2) :]])
    if (moves := np.ptp(halves, (0, 1)) > 0).any():
        halves = np.ascontiguousarray(np.moveaxis(halves[..., moves], 2, 0))
        bulk = _normal_scores(halves)
        tails = _normal_scores(np.abs(halves - np.median(halves, (1, 2), keepdims=True)))
        with np.errstate(divide="ignore", invalid="ignore"):  # chains that are stuck apart
            r_hat[moves], size[moves] = np.fmax(_r_hat(bulk), _r_hat(tails)), _size(bulk)
    return r_hat, size


def converged(traces: np.ndarray) -> np.ndarray:
    r_hat, size = diagnose(traces)
    return (r_hat <= R_HAT) & (size >= SIZE)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """From here on, values are (quantities, chains, draws)."""
    ranks = stats.rankdata(values.reshape(len(values), -1), axis=1)
    count = ranks.shape[1]
    by_half_rank = special.ndtri((np.arange(2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))
    return by_half_rank[(2 * ranks).astype(int)].reshape(values.shape)


def _variances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within chains, and overall."""
    draws, within = values.shape[2], values.var(2, ddof=1).mean(1)
    return within, within * (draws - 1) / draws + values.mean(2).var(1, ddof=1)


def _r_hat(values: np.ndarray) -> np.ndarray:
    within, overall = _variances(values)
    return np.sqrt(overall / within)


def _size(values: np.ndarray) -> np.ndarray:
    """Autocorrelations are summed in pairs, for as long as those are positive and falling."""
    count, chains, draws = values.shape
    within, overall = (part[:, None] for part in _variances(values))
    spectrum = fft.rfft(values - values.mean(2, keepdims=True), 2 * draws)
    covariance = fft.irfft(np.square(np.abs(spectrum)).mean(1))[:, :draws] / draws
    correlation = 1 - (within - covariance) / overall
    correlation[:, 0] = 1
    pairs = correlation[:, : 2 * max((draws - 1) // 2, 1)].reshape(count, -1, 2)
    falling = np.minimum.accumulate(pairs.sum(2), 1)[:, :-1]
    left_over = pairs[np.arange(count), (falling > 0).sum(1), 0]
    time = 2 * falling.clip(0).sum(1) - 1 + left_over.clip(0)
    return chains * draws / time.clip(1 / np.log10(chains * draws))

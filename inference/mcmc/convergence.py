"""Whether chains have converged, by ArviZ's rank-normalised R-hat and effective sample size."""

import warnings
from typing import Any

import numpy as np
import xarray as xr

# A quantity has converged when its R-hat is at most the first, and its size at least the second.
R_HAT, SIZE = 1.1, 20
MIN_DRAWS = 4
# Each chain is cut into this many stretches, which may account for this share of the variance.
STRETCHES, DOUBTFUL = 4, 0.13


def arviz() -> Any:
    with warnings.catch_warnings():
        # ArviZ 0.23 announces its successor on import.
        warnings.simplefilter("ignore", FutureWarning)
        import arviz
    return arviz


def diagnose(traces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and the bulk effective sample size of (chains, draws, quantities).

    One chain is judged by its two halves. Chains too short to judge fail.
    """
    if len(traces) == 1:
        half = traces.shape[1] // 2
        traces = traces[0, : 2 * half].reshape(2, half, traces.shape[2])
    chains, draws, count = traces.shape
    if draws < MIN_DRAWS:
        return np.full(count, np.inf), np.zeros(count)
    r_hat, size = np.ones(count), np.full(count, float(chains * draws))
    if (moves := np.ptp(traces, (0, 1)) > 0).any():
        data = xr.Dataset({"x": (("chain", "draw", "quantity"), traces[..., moves].astype(float))})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # chains that are stuck apart divide by zero
            r_hat[moves], size[moves] = arviz().rhat(data)["x"], arviz().ess(data)["x"]
    return r_hat, size


def converged(traces: np.ndarray) -> np.ndarray:
    r_hat, size = diagnose(traces)
    return ~(r_hat > R_HAT) & ~(size < SIZE)


def screened(traces: np.ndarray) -> np.ndarray:
    """`converged`, for many quantities of which few are in doubt.

    ArviZ takes a millisecond for each, so it is shown only those whose level or spread differs
    between stretches of the chains. The limit is well inside what would fail.
    """
    _, draws, count = traces.shape
    doubtful = np.full(count, draws < 2 * STRETCHES)
    for values in (traces, np.abs(traces - np.median(traces, (0, 1)))) * (draws >= STRETCHES):
        means = [part.mean(1) for part in np.array_split(values, STRETCHES, 1)]
        doubtful |= np.var(means, (0, 1)) > DOUBTFUL * values.var((0, 1))
    passed = np.ones(count, bool)
    passed[doubtful] = converged(traces[..., doubtful])
    return passed

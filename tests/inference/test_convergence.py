"""The diagnostics, against ArviZ's."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from bpfis.analysis.tables.inference_data import arviz
from bpfis.inference.mcmc.convergence import converged, diagnose


def traces(chains, draws):
    """Quick and sticky, together and apart; as numbers, as gates and as gated effects."""
    random = np.random.default_rng(draws)
    smooth = np.stack(
        [
            lfilter([1], [1, -memory], random.normal(size=(chains, draws)))
            + apart * random.normal(size=(chains, 1))
            for memory in (-0.5, 0, 0.6, 0.9, 0.99)
            for apart in (0, 0, 0.3, 3)
        ],
        -1,
    )
    every = np.concatenate([smooth, smooth > 0.5, smooth * (smooth > 0)], -1)
    return every[..., every.std((0, 1)) > 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("chains", "draws"), [(2, 120), (2, 75), (4, 30), (3, 12)])
def test_they_are_those_of_arviz(chains, draws):
    drawn = traces(chains, draws)
    data = xr.Dataset({"x": (("chain", "draw", "quantity"), drawn)})
    r_hat, size = diagnose(drawn)
    assert_allclose(r_hat.clip(max=100), arviz().rhat(data)["x"].clip(max=100), rtol=5e-3)
    assert_allclose(size, arviz().ess(data)["x"], rtol=0.15)
    assert np.median(np.abs(size / arviz().ess(data)["x"] - 1)) < 1e-6
    assert 0.05 < converged(drawn).mean() < 0.9


def test_chains_stuck_apart_fail_and_a_constant_passes():
    drawn = np.zeros((2, 50, 2))
    drawn[1, :, 0] = 1
    assert converged(drawn).tolist() == [False, True]
    assert not converged(drawn[:, :3]).any()


def test_one_chain_is_judged_by_its_halves():
    noise = np.random.default_rng(0).normal(size=200)
    drawn = np.stack([noise, noise + np.linspace(0, 4, 200)], -1)[None]
    assert converged(drawn).tolist() == [True, False]

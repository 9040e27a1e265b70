"""Monte Carlo errors, against a closed form and against fits with other seeds."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from worlds import QUICK, world

import bpfis
from bpfis.inference.averages import Average, error, mean

pytestmark = pytest.mark.slow


def averaged(trace):
    """trace: (sweeps, quantities)"""
    average = Average()
    for done, x in enumerate(torch.tensor(trace).float(), 1):
        average.add(x[:, None])
        if not done % (len(trace) // 4):
            average.mark()
    return average


@pytest.mark.parametrize("memory", [-0.5, 0.0, 0.6, 0.9])
def test_the_error_is_that_of_an_autoregression(memory):
    traces = lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(2, 800, 2000)), 1)
    chains = [averaged(trace) for trace in traces]
    np.testing.assert_allclose(mean(*chains), traces.mean((0, 1)), atol=1e-4)
    known = 1 / (1 - memory) / 1600**0.5
    assert float(error(*chains).square().mean().sqrt()) == pytest.approx(known, rel=0.05)


def test_chains_stuck_apart_have_a_large_error_and_a_constant_has_none():
    stuck, constant = error(averaged(np.tile([0, 1], (40, 1))), averaged(np.ones((40, 2))))
    assert stuck > 0.15 and constant == 0


@pytest.mark.parametrize("then", ["fit", "update", "fold_in"])
def test_a_table_s_errors_are_about_how_far_another_seed_moves_it(then):
    def table(seed):
        model = bpfis.Recommender(**QUICK | {"sweeps": 120}, seed=seed, history=False)
        model.fit(world().train, world().items)
        return (model if then == "fit" else getattr(model, then)(world().test)).inclusion()

    tables = pd.concat([table(seed) for seed in range(3)]).query("rows > 0")
    spread = tables.groupby(["user", "feature"])["probability"].var().mean() ** 0.5
    # After `fold_in`, errors leave out that of the shared weights. Three seeds give 0.4 to 0.8.
    assert (0.35 if then == "fold_in" else 0.5) < (tables["mcse"] ** 2).mean() ** 0.5 / spread < 1.7
    assert not tables.query("mcse > 0.051")["converged"].any()

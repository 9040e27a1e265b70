"""Rates that are taken from users' chains, against the Beta posterior."""

import numpy as np
import pandas as pd
import pytest
import torch

import bpfis
from bpfis.inference.addons.sampled_rates import log_likelihoods, mean_rates
from bpfis.model.priors import GATE_PRIOR, USED_PRIOR


@pytest.mark.parametrize("prior", [GATE_PRIOR, USED_PRIOR])
@pytest.mark.parametrize(("on", "off"), [(0, 0), (0, 300), (3, 40), (90, 10)])
def test_sure_cells_give_the_beta_posteriors_mean_and_unseen_ones_add_nothing(prior, on, off):
    evidence = log_likelihoods(torch.tensor([1.0] * on + [0.0] * off + [0.2] * 50), 0.2)
    wanted = (prior[0] + on) / (sum(prior) + on + off)
    assert mean_rates(evidence.sum(0)[None], *prior).item() == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The sampler's chains disagree")
@pytest.mark.parametrize("rate", [0, 0.3])
def test_implicit_feedback_gives_about_the_planted_share_of_tastes(rate):
    random = np.random.default_rng(0)
    has = random.random((1000, 8)) < 0.2
    tastes = random.normal(0, 0.8, (150, 8)) * (random.random((150, 8)) < rate)
    scores = tastes @ has.T + random.normal(size=1000) + random.gumbel(size=(150, 1000))
    chosen = np.argsort(-scores)[:, :50]
    rows = pd.DataFrame({"user": np.arange(150).repeat(50), "item": chosen.ravel()})
    genres = [[f"genre {n}" for n in np.flatnonzero(row)] for row in has]
    items = pd.DataFrame({"item": range(1000), "genres": genres})
    model = bpfis.Recommender(progress=False).fit(rows, items)
    assert model.inclusion(range(40))["probability"].mean() == pytest.approx(
        rate, abs=0.02 + rate / 3
    )

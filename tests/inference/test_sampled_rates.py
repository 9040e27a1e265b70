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


def planted_choices(rate, users):
    random = np.random.default_rng(0)
    has = random.random((1000, 8)) < 0.2
    tastes = random.normal(0, 0.8, (users, 8)) * (random.random((users, 8)) < rate)
    scores = tastes @ has.T + random.normal(size=1000) + random.gumbel(size=(users, 1000))
    chosen = np.argsort(-scores)[:, :50]
    rows = pd.DataFrame({"user": np.arange(users).repeat(50), "item": chosen.ravel()})
    genres = [[f"genre {n}" for n in np.flatnonzero(row)] for row in has]
    return rows, pd.DataFrame({"item": range(1000), "genres": genres})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The sampler's chains disagree")
@pytest.mark.parametrize("rate", [0, 0.3])
def test_implicit_feedback_gives_about_the_planted_share_of_tastes(rate):
    rows, items = planted_choices(rate, users=150)
    model = bpfis.Recommender(progress=False).fit(rows, items)
    assert model.inclusion(range(40))["probability"].mean() == pytest.approx(
        rate, abs=0.02 + rate / 3
    )


@pytest.mark.filterwarnings("ignore:The sampler's chains disagree")
def test_sampled_rates_last_and_change_no_score(monkeypatch, tmp_path):
    rows, items = planted_choices(0.3, users=30)
    early, late = rows[rows["user"] < 26], rows[rows["user"] >= 26]

    def served():
        model = bpfis.Recommender(epochs=2, k=4, history=False, progress=False).fit(early, items)
        rates = model.rates()["rate"]
        model.fold_in(late[:100], items[:1].assign(item=1000)).update(late[100:])
        model.forget(0).save(tmp_path / "model")
        return rates, bpfis.load(tmp_path / "model")

    rates, model = served()
    monkeypatch.setattr("bpfis.fitting.training.with_sampled_rates", lambda fit, *_: fit)
    guides, plain = served()
    assert not np.allclose(rates, guides, atol=0.02)
    assert model.rates()["rate"].tolist() == rates.tolist()
    assert np.array_equal(*(x.scores(model.users, model.items) for x in (model, plain)))

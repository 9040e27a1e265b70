"""What lies beyond the paper's model, each against a closed form or planted truth."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import random_array
from worlds import SHORT_CHAINS

import bpfis
from bpfis.analysis import metrics
from bpfis.analysis.plots import case_study
from bpfis.fitting import planning
from bpfis.inference.addons import ridge
from bpfis.model.sparse.matrix import Sparse

QUICK = {"k": 4, "progress": False, "device": "cpu"}
pytestmark = pytest.mark.slow


def sparse(dense):
    row, column = dense.nonzero().unbind(1)
    return Sparse.from_entries(row, column, dense[row, column], dense.shape)


def test_the_cold_items_regression_is_the_ridge_solution():
    x = torch.tensor(random_array((50, 7), density=0.4, random_state=0).toarray()).float()
    target = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    weight = (torch.arange(50) < 40).float()[:, None]
    found = ridge.ridge([sparse(x[:, :3]), sparse(x[:, 3:])], target, weight)
    gram = x[:40].T @ x[:40] + ridge.RIDGE * torch.eye(7)
    torch.testing.assert_close(found, x @ torch.linalg.solve(gram, x[:40].T @ target[:40]))


@pytest.mark.parametrize("how", ["fit", "fold_in", "gibbs"])
def test_intervals_follow_each_user_s_own_noise(how):
    sizes = {"users": 60, "rows": 60, "items": 80, "features": 4, "per_item": 1}
    planted = bpfis.plant(**sizes, noise_spread=0.6, weight_scale=0.3)
    late = planted.ratings["user"] >= (30 if how == "fold_in" else 60)
    settings = {"refine": "gibbs", "sweeps": 30} if how == "gibbs" else {"refine": None}
    model = bpfis.Recommender(**QUICK, **settings).fit(planted.ratings[~late], planted.items)
    if late.any():
        model.fold_in(planted.ratings[late])
    sd = model.predict(pd.DataFrame({"user": range(30, 60), "item": 0}))["sd"]
    assert np.corrcoef(np.log(sd), planted.sites["user_noise"][30:])[0, 1] > 0.9


@pytest.mark.parametrize("slab", ["personal", "embedding"])
@SHORT_CHAINS
def test_planted_groups_and_their_rates_are_recovered(slab):
    sizes = {"users": 120, "rows": 80, "items": 200, "features": 20, "per_item": 3, "noise": 0.5}
    planted = bpfis.plant(**sizes, groups=2, rate_strength=0.3, heredity="strong", slab=slab)
    model = bpfis.Recommender(**QUICK, groups=2, heredity="strong", slab=slab, sweeps=100)
    model.fit(planted.ratings, planted.items)
    found = model.membership()["probability"].to_numpy().reshape(120, 2).argmax(1)
    truth = planted.sites["group"].flatten().numpy()
    assert metrics.adjusted_rand_index(found, truth) > 0.8
    rates = model.rates()["rate"].to_numpy().reshape(2, 20)
    rates = rates if (found == truth).mean() > 0.5 else rates[::-1]
    assert np.corrcoef(rates.ravel(), planted.sites["group_rate"].ravel())[0, 1] > 0.6


@SHORT_CHAINS
def test_planted_triples_are_found_and_explained():
    sizes = {"users": 150, "rows": 100, "items": 300, "features": 6, "per_item": 3, "noise": 0.5}
    planted = bpfis.plant(
        **sizes, order=3, heredity="strong", slab="personal", pi1=0.5, pair_rate=1
    )
    model = bpfis.Recommender(**QUICK, order=3, heredity="strong", sweeps=100)
    model.fit(planted.ratings, planted.items)
    table = model.inclusion(range(30), order=3).merge(planted.truth(3))
    assert metrics.auc(table["probability"], table["selected"]) > 0.9
    fullest = planted.items["features"].str.len().idxmax()
    assert "triple" in set(model.explain(0, fullest)["kind"])


@pytest.mark.parametrize("pi1", [0.2, 0.8])
def test_a_learned_rate_goes_over_half_way_from_its_prior_to_the_planted_one(pi1):
    sizes = {"users": 150, "rows": 100, "items": 300, "features": 10, "per_item": 2}
    planted = bpfis.plant(**sizes, pi1=pi1, heredity="strong", slab="personal")
    model = bpfis.Recommender(**QUICK, learn_rates="overall", heredity="strong", sweeps=100)
    rates = model.fit(planted.ratings, planted.items).rates()
    assert rates["rate"].mean() == pytest.approx(pi1, abs=0.15)


@pytest.mark.parametrize("pi2", [0.1, 0.9])
def test_a_pooled_fit_learns_the_coins_rate(pi2):
    sizes = {"users": 150, "rows": 100, "items": 300, "features": 6, "per_item": 2}
    planted = bpfis.plant(**sizes, pi2=pi2, pair_scale=1.5, noise=0.5)
    model = bpfis.Recommender(**QUICK, learn_rates="overall", pairs="pooled", slab="embedding")
    learned = model.fit(planted.ratings, planted.items).rates().attrs["pi2"]
    assert learned == pytest.approx(pi2, abs=0.2)


def test_the_personal_slab_finds_likes_and_dislikes_of_one_feature_and_drops_a_useless_one():
    """The tastes are not drawn from the slab: they are ±1 or nothing."""
    random = np.random.default_rng(0)
    has, taste = random.random((60, 3)) < 0.5, np.resize([1, -1, 0], 90)
    items = pd.DataFrame(
        {
            "item": range(60),
            "tags": [np.array(["war", "love", "dogs"])[row].tolist() for row in has],
        }
    )
    rows = pd.merge(pd.Series(range(90), name="user"), items[["item"]], how="cross")
    rows["rating"] = (taste[rows["user"]] + 0.5) * has[rows["item"], 0] + random.normal(
        0, 0.6, len(rows)
    )
    model = bpfis.Recommender(**QUICK).fit(rows, items)
    claims = model.discoveries().query("matters > 0.9")
    right = (claims["feature"] == "war") & (np.sign(claims["effect"]) == taste[claims["user"]])
    assert right.sum() >= 57 and right.mean() > 0.9
    assert model.inclusion(features=["love", "dogs"])["matters"].mean() < 0.1
    assert model.inclusion(0, features="war")["population"].item() == pytest.approx(0.5, abs=0.2)
    assert model.rates()["rate"].nunique() == 3


def test_a_given_pi1_is_not_learned_under_the_personal_slab():
    planted = bpfis.plant(20, 20, 30, 4, 2, slab="personal")
    model = bpfis.Recommender(**QUICK, slab="personal", refine="gibbs", sweeps=5, epochs=2, pi1=0.5)
    assert set(model.fit(planted.ratings, planted.items).rates()["rate"]) == {0.5}


@pytest.mark.parametrize("implicit", [False, True])
@SHORT_CHAINS
def test_of_too_many_pairs_the_best_supported_are_gated(monkeypatch, caplog, tmp_path, implicit):
    planted = bpfis.plant(20, 20, 30, 6, 3)
    rows = planted.ratings.drop(columns=["rating"] * implicit)
    monkeypatch.setattr(planning, "FEW_CELLS", 0)
    monkeypatch.setattr(planning, "FEW_SETS", 4)
    settings, names = QUICK | {"epochs": 2, "refine": "auto"}, ["feature_a", "feature_b"]
    settings |= {} if implicit else {"sweeps": 5}
    every = bpfis.Recommender(**settings, pairs="exact").fit(rows, planted.items).pair_inclusion()
    assert not caplog.text
    bpfis.Recommender(**settings).fit(rows, planted.items).save(tmp_path / "model")
    assert "Of 15 pairs, only the 4 best supported" in caplog.text
    model = bpfis.load(tmp_path / "model").update(rows.head(9).assign(user=99))
    support = every.groupby(names)["rows"].sum()
    kept = support[model.pair_inclusion().groupby(names).size().index]
    assert sorted(kept) == sorted(support)[-4:] and model.settings["slab"] == "personal"
    for item in range(5):
        explained = model.explain(0, item)["contribution"].sum()
        assert explained == pytest.approx(model.scores(0, item).item(), abs=1e-3)
    model.report(tmp_path / "report.html")
    assert "Only the 4 best supported pairs" in (tmp_path / "report.html").read_text("utf-8")
    features = model.rates()["feature"].tolist()
    pairs = model.pair_inclusion([0], features=features)
    assert len(pairs) == 4 and case_study(model.inclusion([0]), pairs, [0], features).axes


def test_pooling_the_coins_leaves_the_slab_as_it_is():
    planted = bpfis.plant(20, 20, 30, 4, 2)
    model = bpfis.Recommender(progress=False, pairs="pooled", epochs=2)
    assert model.fit(planted.ratings, planted.items).settings["slab"] == "personal"

"""Ratings on a few levels: their probabilities, sittings, and who rated what."""

from copy import copy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from pyro import poutine
from scipy import stats
from worlds import QUICK as BRIEF
from worlds import SHORT_CHAINS, shared_fit, world

import bpfis
from bpfis.analysis.plots import training_curves
from bpfis.data.errors import DataError

QUICK = {"k": 4, "sweeps": 40, "progress": False, "device": "cpu"}
CUTS, NOISE = np.array([-1.6, -1.2, -0.2, 0.3]), 0.6
SHARES = [f"p_{star}" for star in range(1, 6)]
pytestmark = pytest.mark.slow


@cache
def stars():
    """Users have a mood on each of three days. Even users rate even films, and are kinder."""
    random = np.random.default_rng(0)
    user, day = np.arange(120).repeat(30), np.tile(np.arange(3).repeat(10), 120)
    item = np.concatenate([random.permutation(40)[:30] for _ in range(120)]) * 2 + user % 2
    item = np.where(random.random(len(item)) < 0.15, item ^ 1, item)
    mood = random.normal(0, 0.5, (120, 3))[user, day]
    score = 0.8 - 1.6 * (user % 2) + random.normal(0, 0.5, 80)[item] + mood
    rating = np.searchsorted(CUTS, score + random.normal(0, NOISE, len(user))) + 1
    time = 1_600_041_600 + 86_400 * day + 3000 * np.tile(np.arange(10), 360)
    rows = pd.DataFrame({"user": user, "item": item, "rating": rating, "timestamp": time})
    held = random.random(len(rows)) < 0.2
    return rows[~held], rows[held], score[held]


@cache
def fitted(**settings):
    return bpfis.Recommender(**QUICK | settings).fit(stars()[0], context=[])


def test_a_few_levels_are_ordinal_unless_the_user_says_otherwise():
    assert fitted().settings["likelihood"] == "ordinal"
    assert shared_fit("ratings").settings["likelihood"] == "normal"
    with pytest.raises(ValueError, match="needs a model with `likelihood='ordinal'`"):
        fitted(likelihood="normal").predict(stars()[1], probabilities=True)
    with pytest.raises(DataError, match="needs from 2 to 101 levels"):
        shared_fit("ratings", likelihood="ordinal")


def test_predictions_stay_on_the_scale_and_agree_with_the_levels_probabilities():
    test = stars()[1]
    found = fitted().predict(test, probabilities=True)
    chances = found[SHARES].to_numpy()
    assert chances.sum(1) == pytest.approx(1) and (chances >= 0).all()
    assert chances @ np.arange(1, 6) == pytest.approx(found["mean"], abs=1e-3)
    assert {*found["lower"], *found["upper"]} <= {1, 2, 3, 4, 5}
    assert test["rating"].between(found["lower"], found["upper"]).mean() > 0.9


def test_levels_probabilities_come_near_the_true_ones():
    _, test, score = stars()
    chances = fitted().predict(test, probabilities=True)[SHARES].to_numpy()
    true = np.diff(stats.norm.cdf([-np.inf, *CUTS, np.inf], score[:, None], NOISE))
    assert chances.mean(0) == pytest.approx(true.mean(0), abs=0.025)
    assert (true * np.log(true / chances + 1e-30)).sum(1).mean() < 0.1


def error(model, rows):
    return ((model.predict(rows)["mean"] - stars()[1]["rating"]) ** 2).mean()


def test_a_sitting_s_bias_helps_within_it_and_is_averaged_where_there_is_no_time():
    test, plain = stars()[1], fitted(sittings=False)
    assert error(fitted(), test) < 0.9 * error(plain, test)
    assert error(fitted(), test.drop(columns="timestamp")) < 1.05 * error(plain, test)
    untimed = fitted().predict(test.drop(columns="timestamp"))
    assert (untimed["mean"] - test["rating"]).std() == pytest.approx(untimed["sd"].mean(), rel=0.15)
    later = test.assign(timestamp=test["timestamp"] + 10**7)
    assert fitted().predict(later)["sd"].mean() > 1.05 * fitted().predict(test)["sd"].mean()


def test_which_items_a_newcomer_rated_says_what_they_are_like():
    def gap(model):
        rows = pd.DataFrame({"user": ["even"] * 3 + ["odd"] * 3, "item": [0, 2, 4, 1, 3, 5]})
        before = model._fit.posterior
        after = copy(model).fold_in(rows.assign(rating=3))._fit
        site, keys = before.system.weights["user"], after.known(["even", "odd"])
        priors = after.posterior.model.priors
        means = [priors.of_weights(site, keys, hyper)[0][:, 0] for hyper in before.hypers]
        return float(np.mean([even - odd for even, odd in means]))

    assert gap(fitted()) > 0.1 and gap(fitted(who_rated=False)) == 0


def test_it_is_the_same_after_loading(tmp_path):
    fitted().save(tmp_path / "model")
    loaded, test = bpfis.load(tmp_path / "model", device="cpu"), stars()[1]
    pd.testing.assert_frame_equal(loaded.predict(test), fitted().predict(test), check_exact=True)
    pd.testing.assert_frame_equal(loaded.recommend(), fitted().recommend(), check_exact=True)


def test_a_rating_off_the_scale_is_folded_in_with_a_warning():
    with pytest.warns(UserWarning, match="no level 3.5"):
        copy(fitted()).fold_in(pd.DataFrame({"user": ["new"], "item": [0], "rating": [3.5]}))


@SHORT_CHAINS
def test_arviz_and_pyro_see_stars():
    data = fitted().to_arviz([0, 1], chains=2, draws=20)
    for group in ("observed_data", "posterior_predictive", "prior_predictive"):
        values = getattr(data, group)["rating"].to_numpy()
        assert values.dtype.kind == "i" and {*values.ravel()} <= {1, 2, 3, 4, 5}
    assert (data.log_likelihood["rating"] < 1e-6).all()
    programs = fitted().to_pyro(stars()[0].head(50))
    site = poutine.trace(programs.model).get_trace().nodes["rating"]
    assert {*site["value"].tolist()} <= {1, 2, 3, 4, 5}
    total = sum(site["fn"].log_prob(site["value"] * 0 + star).exp() for star in range(1, 6))
    assert total.numpy() == pytest.approx(1, abs=1e-4)
    assert programs.index["sitting"][0] == (0, 1_600_041_600, 86_400)


def test_the_curves_follow_the_chains_to_the_fit_s_own_error():
    told = world()
    model = bpfis.Recommender(**BRIEF | {"sweeps": 60})
    curve = model.fit(told.train, told.items, validation=told.test).curves.attrs["chains"]
    error = ((model.predict(told.test)["mean"] - told.test["rating"]) ** 2).mean() ** 0.5
    assert curve["validation"][-1] == pytest.approx(error, rel=0.02)
    assert curve["validation"][0] > curve["validation"][-1] and 50 < curve["sweep"][-1] <= 60
    assert len(training_curves(model.curves).axes[-1].lines[0].get_xdata()) == len(curve["sweep"])

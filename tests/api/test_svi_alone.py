"""Fits that stop at the structured guide, on data that is not drawn from our model."""

import warnings

import numpy as np
import pandas as pd
import pytest
from pyro.distributions import Bernoulli, Poisson

import bpfis
from bpfis.analysis.metrics import auc, expected_calibration_error, rmse
from bpfis.data import datasets
from bpfis.data.splits import random_split

pytestmark = pytest.mark.slow


class Counts(bpfis.Likelihood):
    def distribution(self, score):
        return Poisson(score.exp())


class Clicks(bpfis.Likelihood):
    def distribution(self, score):
        return Bernoulli(logits=score)


def table(users, items, each, kind="normal", noise=0.5, signal=0.5, features=12, k=3):
    """Rows, their items, and each row's true score. Users and items both have long tails."""
    random = np.random.default_rng(0)
    counts = np.clip((each * random.lognormal(-0.3, 0.8, users)).astype(int), 1, items * 3 // 4)
    fame = 1 / np.arange(2, items + 2)
    user = np.arange(users).repeat(counts)
    item = np.concatenate([random.choice(items, n, False, fame / fame.sum()) for n in counts])
    has = random.random((items, features)) < 2.5 / features
    taste = random.normal(0, 0.8, (users, features)) * (random.random((users, features)) < 0.3)
    left, right = random.normal(0, 1, (users, k)), random.normal(0, signal / k**0.5, (items, k))
    score = random.normal(0, 0.4, users)[user] + random.normal(0, 0.4, items)[item]
    score += (left[user] * right[item]).sum(1) + (taste[user] * has[item]).sum(1)
    rating = {
        "normal": lambda: random.normal(score, noise),
        "stars": lambda: random.normal(4.2 + score, noise).round().clip(1, 5),
        "clicks": lambda: 1 * (random.logistic(2 * score) > noise),
        "counts": lambda: random.poisson(np.exp(noise + score)),
        "outliers": lambda: score + noise * random.standard_t(1.5, len(score)),
    }[kind]()
    tags = [[f"t{n}" for n in np.flatnonzero(row)] for row in has]
    rows = pd.DataFrame({"user": user, "item": item, "rating": rating})
    return rows, pd.DataFrame({"item": range(items), "tags": tags}), score


def fitted(rows, items, **settings):
    model = bpfis.Recommender(refine=None, history=False, progress=False, **settings)
    return model.fit(rows, items, unrated=[])


# Each with the least correlation of held-out predictions with the true scores.
SHAPES = {
    "sparse reviews": ({"users": 1500, "items": 3000, "each": 8, "kind": "stars"}, 0.4),
    "two ratings each": ({"users": 3000, "items": 500, "each": 2, "kind": "stars"}, 0.3),
    "nearly no noise": ({"users": 150, "items": 200, "each": 60, "noise": 0.02, "signal": 1}, 0.85),
    "one strong factor": ({"users": 200, "items": 150, "each": 50, "signal": 2, "k": 1}, 0.85),
    "six heavy users": ({"users": 6, "items": 3000, "each": 1200}, 0.7),
    "eight items": ({"users": 1500, "items": 8, "each": 5, "features": 4}, 0.55),
    "rare clicks": ({"users": 300, "items": 300, "each": 60, "kind": "clicks", "noise": 4.5}, 0.3),
    "large counts": ({"users": 150, "items": 150, "each": 40, "kind": "counts", "noise": 4}, 0.8),
    "outliers": ({"users": 150, "items": 150, "each": 50, "kind": "outliers", "noise": 0.2}, 0.75),
    "many features": ({"users": 60, "items": 1500, "each": 250, "features": 200}, 0.5),
}


@pytest.mark.parametrize("name", SHAPES)
def test_it_converges_on_many_shapes_of_data(name):
    shape, least = SHAPES[name]
    rows, items, score = table(**shape)
    held = np.arange(len(rows)) % 7 == 3
    own = {"likelihood": Counts()} if shape.get("kind") == "counts" else {}
    model = fitted(rows[~held], items, **own)
    predicted = model.predict(rows[held])["mean"]
    assert np.corrcoef(predicted.rank(), pd.Series(score[held]).rank())[0, 1] > least
    elbo = model.curves["elbo"].to_numpy()
    assert len(elbo) < 160 and np.median(elbo[-8:]) > np.median(elbo[4:12]) - 0.1


@pytest.fixture(scope="module")
def clicks():
    rows, items, _ = table(120, 200, 80, "clicks", noise=0)
    return rows, items, fitted(rows, items).inclusion().query("rows >= 5")


def test_a_hand_written_bernoulli_gives_the_built_in_ones_probabilities(clicks):
    rows, items, built_in = clicks
    own = fitted(rows, items, likelihood=Clicks()).inclusion().query("rows >= 5")
    assert built_in["probability"].std() > 0.15
    assert (own["probability"] - built_in["probability"]).abs().mean() < 0.05


def test_the_size_of_batches_does_not_change_the_answer(clicks):
    rows, items, whole = clicks
    parts = fitted(rows, items, batch_size=1000).inclusion().query("rows >= 5")
    assert (parts["probability"] - whole["probability"]).abs().mean() < 0.03


@pytest.mark.parametrize("call", ["fold_in", "update"])
def test_new_rows_draw_no_warning(call):
    rows, items, _ = table(120, 200, 80, "stars")
    new = (rows["user"] >= 100) | (np.arange(len(rows)) % 20 == 0)
    model = fitted(rows[~new], items)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = getattr(model, call)(rows[new]).inclusion()
    assert found.query("rows >= 5")["converged"].mean() > 0.95


def test_tastes_within_a_one_valued_column_are_told_against_its_commonest_value():
    """Users like or dislike all that is not "new". That could as well be a taste for "new"."""
    random = np.random.default_rng(0)
    era = random.choice(["new", "old", "older"], 200, p=[0.6, 0.2, 0.2])
    user, item = np.arange(60).repeat(80), random.integers(200, size=4800)
    rating = random.normal(random.normal(0, 0.7, 60)[user] * (era[item] != "new"), 0.5)
    rows = pd.DataFrame({"user": user, "item": item, "rating": rating})
    model = fitted(
        rows.drop_duplicates(["user", "item"]), pd.DataFrame({"item": range(200), "era": era})
    )
    found = model.inclusion().groupby("feature")["probability"].mean()
    assert found["old"] > found["new"] < found["older"]


@pytest.mark.parametrize("settings", [{"refine": None}, {"sweeps": 200}], ids=str)
def test_a_user_who_is_fitted_again_predicts_as_well_as_before(settings, real_data):
    """Items' means have learned the user's rows. Held at those, real users lose 2% of RMSE."""
    data = datasets.load("movielens")
    split = random_split(data.interactions[["user", "item", "rating"]], 0)
    model = bpfis.Recommender(history=False, progress=False, **settings)
    model.fit(split.train, data.items[["item", "genres"]])
    before = rmse(model.predict(split.test)["mean"], split.test["rating"])
    model.fold_in(split.validation.groupby("user").head(1))
    assert rmse(model.predict(split.test)["mean"], split.test["rating"]) < 1.003 * before


def test_embeddings_that_multiply_each_other_settle_on_real_ratings(real_data):
    """With whole steps they swing, and end at .845. Mean-field reaches .797."""
    data = datasets.load("movielens")
    split = random_split(data.interactions, 0)
    model = bpfis.Recommender(model="fm", refine=None, history=False, progress=False)
    model.fit(split.train, data.features(split.held_out)[0], context=[])
    assert rmse(model.predict(split.validation)["mean"], split.validation["rating"]) < 0.797


def test_its_probabilities_are_calibrated_on_planted_data():
    planted = bpfis.plant(slab="personal", seed=0)
    found = fitted(planted.ratings, planted.items).inclusion().query("rows > 0")
    found = found.merge(planted.truth(1))
    assert expected_calibration_error(found["probability"], found["selected"]) < 0.03
    assert auc(found["probability"], found["selected"]) > 0.96

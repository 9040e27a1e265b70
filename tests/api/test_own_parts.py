"""A likelihood or a slab from outside the package."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import nbinom
from worlds import Counts, Heavy, world

import bpfis
from bpfis.analysis.baselines import tuned_biases
from bpfis.data.splits import random_split


@pytest.fixture(scope="module")
def counted():
    """Counts with a dispersion of 3, drawn by NumPy around a taste for each user."""
    random, told = np.random.default_rng(0), world()
    rows = pd.merge(pd.Series(range(40), name="user"), told.items, how="cross")
    war = rows["tags"].map(lambda tags: "war" in tags)
    mean = np.exp(1.5 + 1.2 * war * (rows["user"] % 2))
    rows = rows[["user", "item"]].assign(plays=random.negative_binomial(3, 3 / (3 + mean)))
    split = random_split(rows, 0)
    model = bpfis.Recommender(likelihood=Counts(), slab=Heavy(), k=2, progress=False)
    return model.fit(split.train, told.items, response="plays", validation=split.validation), split


def test_predictions_are_of_the_response(counted):
    model, split = counted
    predicted, plays = model.predict(split.test), split.test["plays"]
    train, test = (rows.rename(columns={"plays": "rating"}) for rows in (split.train, split.test))
    biases = tuned_biases(train, test).predict(test)
    assert (predicted["mean"] - plays).std() < 0.95 * (biases - plays).std()
    assert (predicted[["lower", "upper"]] % 1 == 0).all(axis=None)
    # Whole-numbered ends hold more than 90%, so the true distribution's intervals are the judge.
    war = world().items["tags"].map(lambda tags: "war" in tags)[split.test["item"]].to_numpy()
    mean = np.exp(1.5 + 1.2 * war * (split.test["user"] % 2))
    best = plays.between(*nbinom.interval(0.9, 3, 3 / (3 + mean))).mean()
    covered = plays.between(predicted["lower"], predicted["upper"]).mean()
    assert covered == pytest.approx(best, abs=0.03) and covered < 0.99
    # A Poisson would give about 1.7 here, so the dispersion was learned.
    assert ((predicted["mean"] - plays) / predicted["sd"]).std() == pytest.approx(1, abs=0.15)
    assert model.curves.attrs["metric"] == "log loss"


def test_the_sampler_and_the_export_follow(counted):
    model, _ = counted
    table = model.inclusion(range(20), features="war")
    assert table.attrs["source"] == "guide"
    personal = (table["probability"] * table["effect"]).to_numpy()
    assert personal[1::2].mean() - personal[::2].mean() == pytest.approx(1.2, abs=0.3)
    data = model.to_arviz(range(8), chains=2, draws=40)
    drawn, seen = data.posterior_predictive["response"], data.observed_data["response"]
    assert float(drawn.mean()) == pytest.approx(float(seen.mean()), rel=0.15)


def test_a_file_needs_the_same_parts(counted, tmp_path):
    model, split = counted
    model.save(tmp_path / "model")
    loaded = bpfis.load(tmp_path / "model", likelihood=Counts(), slab=Heavy())
    pd.testing.assert_frame_equal(loaded.predict(split.test), model.predict(split.test))
    assert repr(loaded) == "Recommender(likelihood=Counts(), slab=Heavy(df=4.0), k=2)"
    with pytest.raises(bpfis.DataError, match=r"likelihood Counts\(\); pass one .* likelihood="):
        bpfis.load(tmp_path / "model", slab=Heavy())
    with pytest.raises(bpfis.DataError, match=r"slab Heavy\(df=4.0\)"):
        bpfis.load(tmp_path / "model", likelihood=Counts(), slab=Heavy(df=3.0))


def test_an_impossible_response_is_refused_by_its_row(counted):
    rows = pd.DataFrame({"user": 1, "item": [1, 2], "plays": [2, 2.5]})
    with pytest.raises(bpfis.DataError, match=r"row 1: plays is '2\.5'.* Counts cannot give"):
        bpfis.Recommender(likelihood=Counts()).fit(rows, response="plays")
    with pytest.raises(bpfis.DataError, match="Counts cannot give"):
        counted[0].fold_in(rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"likelihood": Counts}, "an instance of a bpfis.Likelihood"),
        ({"slab": Counts()}, "an instance of a bpfis.Slab"),
        ({"likelihood": Counts(), "refine": "gibbs"}, "is for ratings and clicks"),
        ({"slab": Heavy(), "refine": "gibbs"}, "Normal slab"),
        ({"likelihood": Counts(), "preset": "paper"}, "likelihood of your own"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        bpfis.Recommender(**settings)


def test_a_likelihood_of_your_own_samples_sittings():
    rows = world().train.assign(rating=world().train["rating"].clip(0).round())
    rows["timestamp"] = 1.6e9 + rows.groupby("user").cumcount() // 8 * 1e6
    model = bpfis.Recommender(k=2, min_support=5, epochs=20, progress=False, likelihood=Counts())
    assert "sitting" in model.fit(rows, world().items).to_pyro(rows.head()).index
    model.fold_in(rows.head(16).assign(user="new", rating=30))
    assert model.predict(rows.head(16).assign(user="new"))["mean"].mean() == pytest.approx(
        30, rel=0.3
    )
    assert model.inclusion(0, sweeps=4)["probability"].between(0, 1).all()

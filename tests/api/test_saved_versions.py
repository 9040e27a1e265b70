"""Files that earlier releases wrote must open whole. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from worlds import Counts, Heavy, PerPair

import bpfis

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["v1-ratings", "v1-gibbs", "v1-implicit"])
def test_a_stored_model_gives_the_predictions_stored_with_it(name):
    model = bpfis.load(FIXTURES / f"{name}.bpfis")
    stored = pd.read_csv(FIXTURES / f"{name}.csv", dtype={"user": str})
    predicted = model.predict(stored)
    for column in ("mean", "sd"):
        np.testing.assert_allclose(predicted[column], stored[column], rtol=1e-3, atol=1e-4)
    terms = model.explain("u0", 0)
    assert terms["contribution"].sum() == pytest.approx(model.scores("u0", 0).item(), abs=1e-4)
    model.fold_in(stored.assign(user="new", rating=stored["mean"]))
    assert model.recommend("new", k=1)["known_user"].all()


ANSWERS = {
    f"{version}-{name}": answers
    for version in ("v1", "v2", "v3", "v4")
    for name, answers in json.loads((FIXTURES / f"{version}-answers.json").read_text()).items()
}
PARTS = {
    "own-module": {"interaction": PerPair()},
    "own-likelihood": {"likelihood": Counts()},
    "own-slab": {"slab": Heavy()},
}
PAIRS = pd.DataFrame(
    {
        "user": ["u0", "u3", "u8", "stranger"],
        "item": [0, 5, 9, 2],
        "day": ["weekend", "weekday"] * 2,
    }
)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.slow
def test_every_system_gives_the_answers_that_its_release_gave(name, saved_again, tmp_path):
    """User u8 was folded in before each of these was saved."""
    parts, stored = PARTS.get(name[3:], {}), ANSWERS[name]
    model = bpfis.load(FIXTURES / f"{name}.bpfis", **parts)
    if saved_again:
        model.save(tmp_path / "model")
        model = bpfis.load(tmp_path / "model", **parts)
    answers = {
        "mean": lambda: model.predict(PAIRS)["mean"],
        "sd": lambda: model.predict(PAIRS)["sd"],
        "scores": lambda: model.scores(["u0", "u8", "stranger"], range(0, 14, 2)),
        "selected": lambda: model.inclusion("u8", source="guide")["probability"],
        "effect": lambda: model.inclusion("u8", source="guide")["effect"],
        "rates": lambda: model.rates()["rate"],
        "lists": lambda: model.scores(["u0", "stranger"], range(0, 14, 2), rank_by="auto"),
        "tallied": lambda: model.inclusion("u0")["probability"],
        "tallied pairs": lambda: model.pair_inclusion("u0")["probability"],
    }
    for answer in stored.keys() - {"terms", "features"}:
        np.testing.assert_allclose(answers[answer](), stored[answer], 1e-4, 1e-4, err_msg=answer)
    if "features" in stored:  # among them one that every item has, and a copy of another
        assert model.rates()["feature"].unique().tolist() == stored["features"]
    terms = model.explain("u8", 9).set_index("term")["contribution"].to_dict()
    assert unitemised(terms) == pytest.approx(unitemised(stored["terms"]), abs=1e-4)


@pytest.mark.parametrize("name", ["v3-survey", "v3-impressions", "v4-survey", "v4-trials"])
def test_a_model_of_choice_sets_or_of_trials_gives_the_chances_stored_with_it(name):
    model, stored = bpfis.load(FIXTURES / f"{name}.bpfis"), pd.read_csv(FIXTURES / f"{name}.csv")
    found = model.predict(stored.drop(columns=["chosen", "mean", "sd"]))
    np.testing.assert_allclose(found[["mean", "sd"]], stored[["mean", "sd"]], atol=1e-4)


@pytest.mark.slow
def test_an_update_keeps_the_prior_of_a_version_3_survey():
    model, rows = bpfis.load(FIXTURES / "v3-survey.bpfis"), pd.read_csv(FIXTURES / "v3-survey.csv")
    model.update(rows.assign(task=rows["task"] + 100))
    np.testing.assert_allclose(model._fit.posterior.hyper["feature/scale"][..., 1:], 0.33)


def test_an_update_keeps_the_priors_that_a_version_2_file_was_fitted_under():
    def shared(model):
        drawn = model.to_arviz(["u0"], chains=2, draws=8).posterior
        assert "pair_rate" not in drawn and "noise_factor" not in drawn
        return [drawn[name].to_numpy() for name in ("scale", "pair_scale", "rate")]

    model = bpfis.load(FIXTURES / "v2-ratings.bpfis")
    before = shared(model)
    assert (model.settings["heavy_tails"], model.settings["pair_rate"]) == (False, 1)
    for old, new in zip(before, shared(model.update(PAIRS.assign(rating=1))), strict=True):
        np.testing.assert_array_equal(old, new)


def unitemised(terms):
    """How many of a user's choices are named, and for which part, is no property of the file."""
    if not any(name.startswith("chose ") for name in terms):
        return terms
    chosen = [n for n in terms if n.startswith("chose ") or n in ("other choices", "user × item")]
    rest = {name: amount for name, amount in terms.items() if name not in chosen}
    return rest | {"choices": sum(terms[name] for name in chosen)}


@pytest.mark.parametrize("name", [name for name in ANSWERS if name[3:] != "serving"])
@pytest.mark.slow
def test_an_old_file_can_be_updated_and_stays_its_own_kind_of_model(name):
    model = bpfis.load(FIXTURES / f"{name}.bpfis", **PARTS.get(name[3:], {}))
    settings, before = model.settings, model.scores("u0")
    response = model.columns.query("kind == 'response'")["column"]
    model.update(PAIRS.assign(**dict.fromkeys(response, 1)))
    assert model.settings == settings and model.recommend("stranger", 1)["known_user"].all()
    assert 0 < np.abs(model.scores("u0") - before).max() < 3 * np.ptp(before)

"""Choices among what was offered, from a table to a finding."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
from offers import survey
from pyro.infer import Predictive
from worlds import SHORT_CHAINS

import bpfis
from bpfis.analysis import plots
from bpfis.analysis.tables.inference_data import arviz
from bpfis.cli import main

pytestmark = [pytest.mark.slow, SHORT_CHAINS]
ROWS, MARKET = (
    survey(none="row"),
    pd.DataFrame({"brand": ["acme", "core"], "zoom": 1, "price": 200}),
)


def fitted(rows=ROWS, *tables, **settings):
    settings = {"sweeps": 120, "progress": False} | settings
    return bpfis.Recommender(**settings).fit(rows, *tables, choice_set="task")


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.fixture(scope="module")
def log():
    rows = survey(30, 30, none="blank", items=8).drop(columns="brand")
    items = pd.DataFrame({"item": range(8), "colour": ["red", "blue"] * 4, "tag": list("aabbccdd")})
    return rows, fitted(rows, items, min_support=700, sweeps=80)


def test_it_finds_who_ignores_an_attribute(model):
    table = model.inclusion()
    zoom = table[table["feature"] == "zoom"]
    attends = zoom["user"] % 3 > 0
    assert (
        zoom.loc[attends, "probability"].mean() > 0.85 > 0.45 > zoom["probability"][~attends].mean()
    )
    brands = table[table["feature"].isin(["acme", "bolt", "core"])].groupby("user")
    assert (brands["probability"].nunique() == 1).all()
    assert brands["total"].sum().abs().max() < 1e-4
    assert brands["rows"].sum().eq(42).all()
    assert table.query("feature == 'none'")["probability"].eq(1).all()
    assert "none" not in set(model.discoveries()["feature"])


def test_part_worths_are_in_the_attributes_own_units(model):
    found = model.part_worths(price="price").set_index("feature")
    for feature, truth in {"acme": 1, "core": -1, "zoom": 2, "price": -0.02}.items():
        assert found.loc[feature, "part_worth"] == pytest.approx(truth, rel=0.45)
        assert (
            found.loc[feature, "lower"]
            < found.loc[feature, "part_worth"]
            < found.loc[feature, "upper"]
        )
    assert found.loc["zoom", "wtp_lower"] < 100 < found.loc["zoom", "wtp_upper"] < 150
    own, table = model.part_worths([1, 3], price="price"), model.inclusion([1, 3])
    np.testing.assert_allclose(
        own[["part_worth", "lower"]], table[["total", "total_lower"]], atol=1e-5
    )
    np.testing.assert_allclose(found["part_worth"], table["population"][:6], atol=1e-5)
    assert own.query("feature == 'zoom'")["wtp"].diff().iloc[1] < -50
    with pytest.raises(bpfis.DataError, match="'zoom' is not a number"):
        model.part_worths(price="zoom")


def test_importances_are_shares_of_the_ranges(model):
    found = model.importance().set_index("attribute")
    # The ranges are 2, 3 or 0, and 4.
    np.testing.assert_allclose(found["importance"], [0.26, 0.22, 0.52], atol=0.07)
    assert (found["lower"] < found["importance"]).all()
    np.testing.assert_allclose(
        model.importance([0, 1]).groupby("user")["importance"].sum(), 1, 0.02
    )
    figure = plots.part_worth_chart(model.part_worths(), model.importance())
    assert figure.axes[0].get_yticklabels()[0].get_text() == "price"


def test_predictions_are_chances_within_each_set_in_the_order_given(model):
    offers = ROWS.drop(columns="chosen").sample(frac=1, random_state=0)
    found = model.predict(offers)
    assert found.index.equals(offers.index) and found["set"].equals(offers["task"])
    np.testing.assert_allclose(found.groupby(["user", "set"])["mean"].sum(), 1, 1e-5)
    found = found.sort_index()
    np.testing.assert_allclose(
        model.log_density(ROWS), np.log(found["mean"][ROWS["chosen"] == 1]), 1e-4, 1e-5
    )
    stranger = model.predict(ROWS[:4].assign(respondent="new"))
    assert not stranger["known_user"].any() and stranger["sd"].mean() > found["sd"][:4].mean()
    with pytest.raises(bpfis.DataError, match="no column of the attribute 'price'"):
        model.predict(offers.drop(columns="price"))


def test_shares_are_the_mean_of_users_chances(model):
    found = model.shares(MARKET)
    each = MARKET.merge(pd.DataFrame({"respondent": model.users, "task": 0}), how="cross")
    wanted = model.predict(each)["mean"].groupby(each["brand"]).mean()
    np.testing.assert_allclose(found["share"], wanted, atol=0.005)
    np.testing.assert_allclose(model.shares(MARKET, model.users)["share"], wanted, atol=1e-5)
    assert found["lower"][0] < 1 / (1 + np.exp(-2)) < found["upper"][0] + 0.05
    with_none = model.shares(pd.concat([MARKET, pd.DataFrame({"brand": ["none"]})]))
    assert with_none["share"].sum() == pytest.approx(1) and with_none["share"].iloc[2] > 0.1


def test_a_price_too_large_to_count_in_full_is_refused_in_any_table(model):
    dear = ROWS.assign(price=ROWS["price"].mask(ROWS.index == 1, 1e12))
    calls = (fitted, model.predict, model.log_density, copy.copy(model).fold_in)
    for call in calls:
        with pytest.raises(bpfis.DataError, match="vastly beyond"):
            call(dear)
    with pytest.raises(bpfis.DataError, match="vastly beyond"):
        model.shares(MARKET.assign(price=[200, 1e12]))


def test_an_explanation_has_the_part_worths(model):
    terms = model.explain(1, context={"brand": "acme", "zoom": 1}).set_index("term")
    assert set(terms.index) == {"acme", "zoom", "acme × zoom"}
    own = model.inclusion(1).set_index("feature")
    for name in ("acme", "zoom"):
        assert terms.loc[name, "contribution"] == pytest.approx(own.loc[name, "total"], abs=0.1)
        assert terms.loc[name, "probability"] == own.loc[name, "probability"]
    with pytest.raises(bpfis.DataError, match="recommend needs items"):
        model.recommend(1)
    pairs = model.pair_inclusion(1, features=["acme", "zoom", "none"])
    assert pairs[["feature_a", "feature_b"]].to_numpy().tolist() == [["acme", "zoom"]]


def test_a_saved_model_keeps_its_sets_and_takes_new_users(model, tmp_path):
    model.save(tmp_path / "m.bpfis")
    copy = bpfis.load(tmp_path / "m.bpfis")
    pd.testing.assert_frame_equal(copy.predict(ROWS), model.predict(ROWS))
    pd.testing.assert_frame_equal(copy.part_worths(2), model.part_worths(2))
    # A new user with the rows of a known one, in two parts whose sets have the same names.
    twin = ROWS[ROWS["respondent"] == 3].assign(respondent=100)
    copy.fold_in(twin[twin["task"] < 7]).fold_in(
        twin[twin["task"] >= 7].assign(task=twin["task"] - 7)
    )
    new, old = (copy.inclusion(user) for user in (100, 3))
    assert new["rows"].equals(old["rows"])
    np.testing.assert_allclose(new["probability"], old["probability"], atol=0.12)
    np.testing.assert_allclose(
        copy.predict(twin)["mean"], copy.predict(twin.assign(respondent=3))["mean"], atol=0.08
    )
    copy.forget(3).update(twin.assign(respondent=101))
    assert 3 not in copy.users and copy.inclusion(101)["rows"].equals(old["rows"])
    model.save(tmp_path / "s.bpfis", serving=True)
    pd.testing.assert_frame_equal(
        bpfis.load(tmp_path / "s.bpfis").predict(ROWS), model.predict(ROWS)
    )


def test_arviz_and_pyro_have_a_row_for_each_choice(model):
    data = model.to_arviz([1, 3], draws=40)
    chosen = ROWS[ROWS["respondent"].isin([1, 3]) & (ROWS["chosen"] == 1)]
    assert data.observed_data["chosen"].to_numpy().tolist() == chosen["alternative"].tolist()
    selected = data.posterior["selected"].sel(feature="zoom").mean(("chain", "draw"))
    np.testing.assert_allclose(
        selected, model.inclusion([1, 3], features=["zoom"])["probability"], atol=0.2
    )
    assert len(arviz().summary(data, var_names=["effect"])) == 12
    programs = model.to_pyro(ROWS[:8])
    picks = Predictive(programs.model, guide=programs.guide, num_samples=200)()["chosen"]
    shares = np.bincount(picks.flatten(), minlength=8) / 200
    np.testing.assert_allclose(shares, model.predict(ROWS[:8])["mean"], atol=0.12)


@pytest.mark.parametrize(
    "settings", [{"refine": None, "sweeps": None}, {"model": "fm"}, {"model": "linear"}]
)
def test_svi_alone_and_the_plain_models_predict_nearly_as_well(model, settings):
    new, other = survey(none="row", seed=1), fitted(**settings)
    assert other.log_density(new).mean() > model.log_density(new).mean() - 0.06
    assert other.part_worths().set_index("feature")["part_worth"]["zoom"] == pytest.approx(
        2, rel=0.4
    )
    other.fold_in(new[new["respondent"] == 1].assign(respondent=100))
    assert other.inclusion(100).set_index("feature")["total"]["zoom"] > 1.5


def test_in_a_log_items_biases_and_vectors_count(log):
    rows, model = log
    scores = model.scores(model.users, range(8))
    user, item = np.indices(scores.shape)
    truth = np.linspace(-2, 2, 8)[item] + 1.5 * (-1.0) ** (user + item)
    assert np.corrcoef((scores - scores.mean(1, keepdims=True)).ravel(), truth.ravel())[0, 1] > 0.85
    listed = model.recommend(reasons=True)
    had = rows[rows["chosen"] == 1].groupby("respondent")["item"].agg(set)
    for user, items in listed.groupby("user")["item"]:
        assert set(items) == set(range(8)) - had[user]
    assert model.explain(0, 7)["contribution"].sum() == pytest.approx(scores[0, 7], abs=1e-3)
    declined = 1 - model.predict(rows)["mean"].sum() / 900
    assert declined == pytest.approx(1 - rows["chosen"].sum() / 900, abs=0.03)
    assert model.shares(rows[:2]).index.tolist() == [0, 1, "none"]


@pytest.mark.parametrize(
    "settings", [{"groups": 2}, {"order": 3}, {"slab": "personal"}, {"model": "nfm"}]
)
def test_what_does_not_go_with_choice_sets_is_refused(settings):
    with pytest.raises(ValueError, match="choice sets"):
        fitted(**settings)


def test_the_logit_needs_sets():
    with pytest.raises(ValueError, match="`choice_set=` and `likelihood='logit'`"):
        bpfis.Recommender(likelihood="logit").fit(ROWS)


def test_evaluate_judges_whole_sets_and_the_choice_of_nothing():
    class Even:
        def predict(self, offers):
            assert offers.groupby(["respondent", "task"]).size().eq(3).all()
            return np.full(len(offers), 0.25)

    rows = survey(20, 6, none="blank")
    table = bpfis.evaluate({"even": lambda *_: Even()}, rows, choice_set="task", seeds=[0])
    assert table.set_index("metric")["mean"].to_dict() == pytest.approx(
        {"log_probability": np.log(0.25), "hit_rate": 0.25}
    )


def test_the_commands_take_a_survey_file(tmp_path, capsys):
    ROWS.to_csv(file := tmp_path / "survey.csv", index=False)
    common, out = (
        [str(file), "--choice-set", "task", "--sweeps", "120", "--quiet"],
        tmp_path / "run",
    )
    assert (
        main(["run", *common, "--heredity", "weak", "strong", "--control", "--out", str(out)]) == 0
    )
    found = json.loads((out / "metrics.json").read_text())
    assert found["test"]["log_probability"] > found["baseline"]["log_probability"]
    assert found["checks"]["supported"] and found["checks"]["control"]["features"] < 5
    assert 0.4 < found["checks"]["replication"]["chance"] < 0.6
    assert len(pd.read_csv(out / "importance.csv")) == 3 and (out / "part_worths.png").exists()
    capsys.readouterr()
    saved = str(out / "model.bpfis")
    assert main(["predict", saved, str(file)]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(ROWS) + 1
    assert main(["explain", saved, "--user", "1", "--context", "zoom=1"]) == 0
    assert main(["evaluate", *common, "--seeds", "0", "--protocol", "last-item"]) == 0
    assert "pooled logit,log_probability" in capsys.readouterr().out


def test_a_study_of_a_log(log, tmp_path):
    study = bpfis.run(log[0], choice_set="task", sweeps=60, progress=False)
    study.save(tmp_path)
    assert study.metrics["test"]["log_probability"] > study.metrics["baseline"]["log_probability"]
    assert len(pd.read_csv(tmp_path / "recommendations.csv"))

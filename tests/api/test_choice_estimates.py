"""Estimates of choice studies, against a plain conditional logit and the planted truth."""

import numpy as np
import pandas as pd
import pytest
from offers import chosen_by, conditional_logit, survey
from worlds import SHORT_CHAINS

import bpfis
from bpfis.cli import main

pytestmark = pytest.mark.slow
WORTHS, COLUMNS = {"acme": 0.8, "bolt": 0.0, "core": -0.8}, ["brand", "zoom", "price"]
ROWS = survey(60, 10)
MARKET = pd.DataFrame({"brand": ["acme", "core"], "zoom": 1, "price": 200})


def score(rows):
    return rows["brand"].map(WORTHS) + rows["zoom"] - rows["price"] / 80


ROWS["chosen"] = chosen_by(score(ROWS))


def fitted(rows, seed=0, choice_set="task", **columns):
    return bpfis.Recommender(seed=seed, progress=False).fit(rows, choice_set=choice_set, **columns)


def assert_near(model, logit):
    found = model.part_worths().set_index("feature")["part_worth"][logit.index]
    assert ((found - logit["worth"]).abs() < 2 * logit["error"]).all(), logit.assign(found=found)


@pytest.fixture(scope="module")
def model():
    return fitted(ROWS)


def test_where_everyone_agrees_it_is_the_plain_logit(model):
    assert_near(model, conditional_logit(ROWS, COLUMNS))
    claims = model.discoveries()["feature"].value_counts()
    assert claims["acme"] > 30 and claims.get("bolt", 0) <= 2


def test_what_cannot_change_a_choice_does_not_change_the_answers(model):
    random = np.random.default_rng(0)
    level = random.integers(0, 30_000, 600).repeat(3)
    other = ROWS.assign(price=(ROWS["price"] + level) * 1000, brand=ROWS["brand"].str[::-1])
    other = fitted(other.sample(frac=1, random_state=0))
    found = other.part_worths(price="price").set_index("feature")["wtp"][["emca", "zoom"]]
    wanted = model.part_worths(price="price").set_index("feature")["wtp"][["acme", "zoom"]]
    np.testing.assert_allclose(found / 1000, wanted, rtol=0.05)
    np.testing.assert_allclose(*(x.importance()["importance"] for x in (other, model)), atol=0.02)


def test_a_stray_price_and_a_mistyped_level_spoil_nothing_else(model):
    rows, (first, second) = ROWS.copy(), ROWS.index[ROWS["chosen"] == 0][[0, 100]]
    rows.loc[first, "price"], rows.loc[second, "brand"] = 20_000, "acmee"
    other = fitted(rows)
    assert_near(other, conditional_logit(ROWS, COLUMNS))
    acme = other.part_worths().set_index("feature").loc["acme"]
    assert acme["upper"] - acme["lower"] < 0.5
    np.testing.assert_allclose(*(x.importance()["importance"] for x in (other, model)), atol=0.03)


def test_a_number_that_seldom_differs_has_its_own_worth():
    rows = ROWS.assign(gift=20 * (np.random.default_rng(1).random(len(ROWS)) < 0.03))
    rows["chosen"] = chosen_by(rows["gift"] / 20 - rows["price"] / 80)
    logit = conditional_logit(rows, [*COLUMNS, "gift"])
    logit.loc["gift", "worth"] = 1 / 20  # as planted
    assert_near(fitted(rows), logit)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_dear_brand_does_not_hide_its_price(seed):
    rows = survey(40, 8).drop(columns=["zoom", "alternative"]).assign(brand=[*WORTHS] * 320)
    tier = np.tile([0, 1.5, 3], 320)
    rows["price"] = 2 + tier + np.random.default_rng(0).choice([-0.5, 0, 0.5], 960)
    rows["chosen"] = chosen_by(tier - rows["price"])
    model = fitted(rows, seed)
    assert_near(model, conditional_logit(rows, ["brand", "price"]))
    assert model.part_worths().set_index("feature").loc["price", "upper"] < 0


def test_one_choice_each_is_one_logit_for_all(tmp_path):
    rows = ROWS.assign(case=ROWS.index // 3).drop(columns=["respondent", "task"])
    study = bpfis.run(rows, choice_set="case", progress=False)
    study.save(tmp_path)
    assert_near(fitted(rows, choice_set="case"), conditional_logit(rows, COLUMNS, ["case"]))
    assert not study.metrics["checks"]["supported"]


def test_weights_count_in_the_populations_figures():
    few = ROWS["respondent"] % 5 == 0
    rows = ROWS.assign(weight=np.where(few, 4, 1))
    rows["chosen"] = chosen_by(np.where(few, -2, 2) * rows["zoom"] - rows["price"] / 80)
    model = fitted(rows, weight="weight")
    assert_near(model, conditional_logit(rows, COLUMNS, weight="weight").loc[["zoom"]])
    market = MARKET.assign(brand="acme", zoom=[0, 1])
    assert model.shares(market)["share"][1] == pytest.approx(0.5, abs=0.1)  # unweighted, 0.73
    assert model.shares(market, model.users)["share"][1] == pytest.approx(0.5, abs=0.1)


def test_a_second_answer_gives_none_its_share():
    def of_none(rows):
        return 1 / (1 + np.exp(score(rows).to_numpy().reshape(-1, 3) + 0.8).sum(1))

    refused = np.random.default_rng(0).random(600) < of_none(ROWS)
    model = fitted(ROWS.assign(none=refused.repeat(3) * 1))
    market = pd.DataFrame({"brand": [*WORTHS], "zoom": [1, 0, 1], "price": [150, 200, 250]})
    assert model.shares(market)["share"]["none"] == pytest.approx(of_none(market)[0], abs=0.05)
    assert len(model.log_density(ROWS.assign(none=refused.repeat(3) * 1))) == 600
    assert model.inclusion(features=["none"])["matters"].min() > 0.5
    assert "none" not in set(model.discoveries()["feature"])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"brand": ["acme", "zenith"]}, "row 1: brand is 'zenith'.*knows only acme, bolt, core"),
        ({"brand": ["acme", None]}, "row 1: brand is missing"),
        ({"price": ["200", "ask"]}, "row 1: price is 'ask'"),
    ],
)
def test_an_offer_that_the_study_cannot_value_gets_no_share(model, cells, message):
    with pytest.raises(bpfis.DataError, match=message):
        model.shares(MARKET.assign(**cells))


def test_a_wide_table_is_fitted_judged_and_predicted(tmp_path, capsys):
    rows = ROWS.assign(av=1 - (ROWS.index % 12 == 0) * (1 - ROWS["chosen"]))
    wide = rows.pivot(index=["respondent", "task"], columns="alternative", values=[*COLUMNS, "av"])
    wide.columns = [f"{stub}_{number}" for stub, number in wide]
    wide = wide.reset_index().assign(choice=rows["alternative"][rows["chosen"] == 1].array)
    model = fitted(wide)
    assert_near(model, conditional_logit(rows[rows["av"] == 1], COLUMNS))
    found = model.predict(wide.drop(columns="choice"))
    assert found.index.tolist() == wide.index.repeat(3).tolist()
    assert (found["mean"] > 0).tolist() == (rows["av"] == 1).tolist()
    np.testing.assert_allclose(found["mean"], model.predict(rows)["mean"], atol=1e-6)
    assert model.shares(MARKET.assign(av=[0, 1]))["share"].tolist() == [0, pytest.approx(1)]
    wide.to_csv(file := tmp_path / "wide.csv", index=False)
    assert (
        main(["evaluate", str(file), "--choice-set", "task", "--seeds", "0", "--sweeps", "40"]) == 0
    )
    assert "pooled logit,log_probability" in capsys.readouterr().out


def test_a_log_of_bare_items_has_a_worth_for_each(tmp_path):
    rows = survey(20, 30, items=24)[["respondent", "task", "item"]]
    rows["chosen"] = chosen_by(rows["item"] / 6)
    study = bpfis.run(rows, choice_set="task", sweeps=60, progress=False)
    study.save(tmp_path)
    scores = study.model.scores(study.model.users, range(24)).mean(0)
    assert np.corrcoef(scores, range(24))[0, 1] > 0.9
    with pytest.raises(bpfis.DataError, match="importance needs attributes"):
        study.model.importance()
    with pytest.raises(bpfis.DataError, match="row 1: item is '99', an item that is not known"):
        study.model.shares(pd.DataFrame({"item": [1, 99]}))


@SHORT_CHAINS
def test_a_study_answers_in_the_surveys_own_terms(tmp_path):
    rows = survey(none="row").assign(price=lambda x: 2000 * x["price"])
    study = bpfis.run(rows, choice_set="task", show_users=[0, 1], sweeps=120, progress=False)
    study.save(tmp_path)
    worths, population, own = (
        pd.read_csv(tmp_path / f"{name}.csv").set_index("feature")
        for name in ("part_worths", "population", "inclusion")
    )
    slope = worths.loc["price", "part_worth"]
    assert slope == pytest.approx(-1e-5, rel=0.3)
    assert worths.loc["zoom", "wtp"] == pytest.approx(200_000, rel=0.3)
    assert population.loc["price", "population"] == pytest.approx(slope, rel=1e-3)
    assert own.loc["price", "effect"].mean() == pytest.approx(slope, rel=0.2)
    assert population.loc["none", "matters_to"] != "nobody"
    first, second = (line for line in str(study).splitlines() if line.startswith("  user "))
    assert "ignores zoom" in first and "ignores" not in second and "e-0" in first + second

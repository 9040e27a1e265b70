"""Trials: tables with no items, conditions whose coding cannot matter, and priors to swap."""

import numpy as np
import pandas as pd
import pytest

import bpfis
from bpfis.cli import main
from bpfis.data import datasets

BY_SVI = {"refine": None, "progress": False}


def reaction_times(people=20, trials=120):
    """Words are read 60 ms sooner, and rare ones 40 ms later. Every fourth person differs."""
    random = np.random.default_rng(0)
    subject, trial = (x.ravel() for x in np.indices((people, trials)))
    word, rare = random.integers(2, size=(2, len(subject))) - 0.5
    own = np.resize([200, 0, 0, 0, -200, 0, 0, 0], people)[subject]
    time = 600 - 60 * word + (40 + own / 2) * rare + own * word * rare
    table = {"subject": subject, "trial": trial, "kind": np.where(word > 0, "word", "nonword")}
    table |= {"rare": 1 * (rare > 0), "rt": (time + random.normal(0, 50, len(time))).round()}
    return pd.DataFrame(table)


@pytest.fixture(scope="module")
def model():
    return bpfis.Recommender(**BY_SVI).fit(reaction_times(), response="rt")


def test_a_table_with_no_items_keeps_every_trial_and_finds_who_differs(model):
    assert len(model._fit.posterior.rows) == len(reaction_times())
    assert model.features["label"].tolist() == ["kind (word vs nonword)", "rare"]
    assert set(model.discoveries(order=2)["user"]) == {0, 4, 8, 12, 16}
    word = model.inclusion().query("feature != 'rare'")
    assert word["population"].mean() == pytest.approx(-60, abs=6)


def test_trials_are_predicted_explained_updated_and_saved_but_have_no_lists(model, tmp_path):
    rows = reaction_times()
    model.save(tmp_path / "model")
    loaded = bpfis.load(tmp_path / "model")
    predicted = loaded.predict(rows.drop(columns="rt"))
    assert "item" not in predicted and (predicted["mean"] - rows["rt"]).std() < 52
    terms = loaded.explain(0, context=rows.loc[0, ["kind", "rare"]])
    assert terms["contribution"].sum() == pytest.approx(predicted["mean"][0], abs=0.01)
    assert "item" not in set(terms["kind"])
    loaded.fold_in(rows[:30].assign(subject=99)).update(rows[:30]).forget(3)
    assert len(loaded._fit.posterior.rows) == len(rows) + 60 - 120
    with pytest.raises(bpfis.DataError, match="recommend needs items, and this model's trials"):
        loaded.recommend(0)


@pytest.mark.parametrize(
    "recoded",
    [
        lambda x: x.assign(rare=1 - x["rare"]),
        lambda x: x.assign(rare=x["rare"].map({0: "high", 1: "low"}), kind=x["kind"] == "nonword"),
        lambda x: x.assign(rare=2 - x["rare"], item="only").rename(columns={"subject": "user"}),
    ],
)
def test_the_coding_of_a_condition_changes_no_finding(model, recoded):
    other = bpfis.Recommender(**BY_SVI).fit(recoded(reaction_times()), response="rt")
    for table in ("inclusion", "pair_inclusion"):
        ours, theirs = (getattr(x, table)() for x in (model, other))
        np.testing.assert_allclose(ours["probability"], theirs["probability"], atol=0.1)
        np.testing.assert_allclose(ours["effect"].abs(), theirs["effect"].abs(), atol=8)


def test_stimuli_are_items_and_every_showing_counts():
    rows = reaction_times().rename(columns={"subject": "user"})
    rows = rows.assign(item=rows["kind"] + (rows["trial"] % 9).astype(str)).drop(columns="trial")
    model = bpfis.Recommender(**BY_SVI).fit(rows, response="rt")
    assert len(model._fit.posterior.rows) == len(rows) and len(model.items) == 18
    assert model.features.query("side == 'item'")["label"].tolist() == ["kind (word vs nonword)"]


@pytest.mark.parametrize("wine", [lambda n: n * 7 % 50, lambda n: "no. " + (n % 50).astype(str)])
def test_items_under_an_unusual_name_are_asked_about(wine):
    rows = reaction_times()
    with pytest.raises(bpfis.DataError, match=r"no item column .* if these are trials and wine"):
        bpfis.Recommender().fit(rows.assign(wine=wine(rows["trial"])), response="rt")


@pytest.mark.slow
def test_a_shared_effect_stays_the_population_s_where_everyone_differs():
    random = np.random.default_rng(0)
    subject, day = (x.ravel() for x in np.indices((16, 10)))
    slope = random.normal(10, 6, 16)
    time = 250 + slope[subject] * day + random.normal(0, 25, len(day))
    for seed in range(3):
        rows = pd.DataFrame({"subject": subject, "day": day, "time taken": time})
        model = bpfis.Recommender(seed=seed, progress=False).fit(rows, response="time taken")
        assert model.inclusion(0)["population"].item() == pytest.approx(slope.mean(), abs=2)


@pytest.mark.slow
def test_the_two_step_study_finds_who_plans(real_data):
    data = datasets.load("two-step")
    assert (data.interactions.values == pd.read_csv(real_data / "two-step/trials.csv").values).all()
    study = bpfis.run(data, progress=False)
    pairs = study.discoveries.query("order == 2")
    assert len(pairs) >= 15 and pairs["agrees"].mean() >= 0.9
    (row,) = study.population.query("order == 2").itertuples()
    assert row.population_lower < 4.58 < row.population_upper  # where lme4 puts it


@pytest.mark.parametrize("refine", [None, pytest.param("auto", marks=pytest.mark.slow)])
def test_the_priors_that_decide_what_on_means_reach_the_result(refine):
    rows = reaction_times(trials=30).assign(rt=np.random.default_rng(1).normal(size=600))

    def on(**priors):
        model = bpfis.Recommender(refine=refine, progress=False, **priors).fit(rows, response="rt")
        return [
            table["probability"].mean() for table in (model.inclusion(), model.pair_inclusion())
        ]

    sure = {"rate_prior": (500, 500), "pair_rate_prior": (900, 100)}
    # Tastes too small to show leave the prior as it is: ½; and .9 of ¼ + ½ × ½ for a pair.
    assert on(**sure, floor=0.001, pair_floor=0.001)[0] > 0.35
    assert on(**sure)[1] > 0.25 > 0.03 > on()[1]
    features, pairs = on(**sure, floor=20, pair_floor=40)
    assert features < 0.05 and pairs < 0.03


@pytest.mark.slow
def test_a_run_compares_lists_of_priors(tmp_path, capsys):
    reaction_times().to_csv(tmp_path / "t.csv", index=False)
    line = f"run {tmp_path}/t.csv --response-column rt --refine none --quiet --out {tmp_path}/out"
    assert not main([*line.split(), "--rate-prior", "0.1,2", "1,1", "--floor", "0.2", "0.4"])
    names = pd.read_csv(tmp_path / "out/comparison.csv")["prior"].tolist()
    assert names[:2] == ["rate_prior=0.1,2, floor=0.2", "rate_prior=0.1,2, floor=0.4"]
    assert len(names) == 4 and "Sensitivity" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "out/discoveries.csv")["under_every_prior"].sum() >= 8
    assert bpfis.load(tmp_path / "out/model.bpfis").settings["rate_prior"] == [0.1, 2]

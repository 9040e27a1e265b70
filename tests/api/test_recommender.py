"""The Python object, with awkward tables and awkward requests."""

import random
from copy import copy

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pandas.testing import assert_frame_equal
from worlds import QUICK, Pooled, fit, shared_fit, world

import bpfis
from bpfis import DataError
from bpfis.analysis.tables import selections
from bpfis.inference import posterior, scoring

FEEDBACK = ("ratings", "clicks", "implicit")
pytestmark = pytest.mark.slow


def new(**settings):
    return bpfis.Recommender(**QUICK | settings)


def pairs(user, item, **context):
    return pd.DataFrame({"user": user, "item": item, **context})


def check_every_answer(model, user, item, context=None):
    """Each verb gives finite answers, and they agree."""
    score = model.scores(user, item, context=context).item()
    assert np.isfinite(score)
    close = pytest.approx(score, rel=1e-4, abs=1e-3)
    assert model.explain(user, item, context=context)["contribution"].sum() == close
    best = model.recommend(user, candidates=[item], include_seen=True, context=context)
    assert best["score"].item() == close
    predicted = model.predict(pairs([user], [item], **context or {})).iloc[0]
    assert predicted["lower"] <= predicted["upper"] and np.isfinite(predicted["sd"])
    if model.settings["likelihood"] != "bernoulli":
        assert predicted["mean"] == close
    for table in (model.inclusion(user), model.pair_inclusion(user), model.discoveries(user)):
        assert table[["probability", "effect", "matters"]].notna().all(axis=None)
    assert model.rates()["rate"].notna().all()


def test_tables_have_their_documented_columns():
    model, test = shared_fit(), world().test
    predicted = model.predict(test)
    assert list(predicted)[:6] == ["user", "item", "mean", "sd", "lower", "upper"]
    assert predicted.index.equals(test.index)
    assert (model.predict(test, level=0.5)["upper"] < predicted["upper"]).all()
    assert list(model.recommend(1))[:4] == ["user", "item", "rank", "score"]
    assert list(model.explain(1, 0)) == [
        "term",
        "kind",
        "probability",
        "contribution",
        "population",
        "choose",
    ]
    assert list(model.inclusion(1))[:5] == ["user", "feature", "probability", "effect", "rows"]
    assert "multi-valued" in set(model.columns["kind"])
    assert model.features["gated"].all() and len(model.curves) == QUICK["epochs"]


def test_the_populations_effect_is_what_a_stranger_gets_from_a_feature():
    model = shared_fit(slab="personal", refine="gibbs", sweeps=200)
    table = model.inclusion(3).set_index("feature")
    terms = model.explain("stranger", 0).set_index("term").loc[table.index]
    np.testing.assert_allclose(table["population"], terms["population"], atol=0.1)
    np.testing.assert_allclose(terms["contribution"], terms["population"], atol=1e-5)
    assert table["population"][["song", "dogs"]].tolist() == pytest.approx([2, -1.5], abs=0.3)
    mine = model.explain(3, 0).set_index("term").loc[table.index]
    np.testing.assert_allclose(table["total"], mine["contribution"], atol=0.15)


def test_columns_can_be_named_and_their_reading_is_told(capsys):
    told = world()
    names = {"user": "who", "item": "what", "rating": "joy"}
    tables = (table.rename(columns=names) for table in (told.train, told.items))
    model = new(progress=True).fit(*tables, user="who", item="what", response="joy")
    printed = capsys.readouterr()
    assert "multi-valued" in printed.err and not printed.out
    expected = shared_fit().predict(told.test)
    assert_frame_equal(model.predict(told.test.rename(columns=names)), expected)


def test_ids_are_the_users_own():
    rows = pairs(["007", "7", "NA"] * 2, [1, 1, 1, 2, 2, 2], rating=[1.0, 5, 3, 1, 5, 3])
    model = new(epochs=20).fit(rows, pd.DataFrame({"item": ["1", "2", "3"], "tag": list("aab")}))
    assert set(model.users) == {"007", "7", "NA"} and len(model.items) == 3
    assert model.scores("007", 1) < model.scores(7, "1")
    assert model.recommend("NA")[["user", "known_user"]].values.tolist() == [["NA", True]]


def test_the_last_of_repeated_ratings_counts():
    told = world()
    early = told.train.head(1).assign(rating=9.0)
    repeated = pd.concat([early, told.train])
    np.testing.assert_allclose(
        new().fit(repeated, told.items).scores(1), shared_fit().scores(1), atol=1e-4
    )
    stale = told.newcomer.assign(rating=-4.0)
    model = copy(shared_fit()).fold_in(stale).fold_in(told.newcomer)
    direct = copy(shared_fit()).fold_in(told.newcomer)
    assert model.inclusion(24)["rows"].equals(direct.inclusion(24)["rows"])
    assert abs(model.scores(24) - direct.scores(24)).mean() < 0.3


@pytest.mark.parametrize(("feedback", "copies"), [("clicks", 2), ("implicit", 1)])
def test_a_repeated_click_is_another_trial_and_a_repeated_choice_is_not(feedback, copies):
    once = copy(shared_fit(feedback)).fold_in(world(feedback).newcomer)
    twice = copy(once).fold_in(world(feedback).newcomer)
    assert twice.inclusion(24)["rows"].equals(copies * once.inclusion(24)["rows"])


@pytest.mark.parametrize("bad", [np.nan, np.inf, "good"])
def test_a_rating_that_is_not_a_number_is_refused(bad):
    with pytest.raises(DataError, match="row 1"):
        new().fit(pairs([1, 2], [1, 2], rating=[3.0, bad]))


@pytest.mark.parametrize("value", [0.0, 1.0, 4.0, 3e9])
def test_equal_ratings_predict_that_rating(value):
    told = world()
    model = new(likelihood="normal").fit(told.train.assign(rating=value), told.items)
    np.testing.assert_allclose(model.predict(told.test)["mean"], value, rtol=1e-3, atol=1e-3)


def test_units_do_not_matter():
    told = world()
    model = new().fit(told.train.assign(rating=told.train["rating"] * 1e6 + 1e9), told.items)
    np.testing.assert_allclose((model.scores(1) - 1e9) / 1e6, shared_fit().scores(1), atol=1e-2)
    check_every_answer(model, 1, 0)


@pytest.mark.parametrize("feedback", FEEDBACK)
@pytest.mark.parametrize("shape", ["no features", "none gated", "no pairs", "a row each", "a row"])
def test_the_least_of_tables(feedback, shape, tmp_path):
    told = world(feedback)
    rows, items = told.train, told.items
    if shape == "no pairs":
        items = items.assign(tags=items["tags"].str[0])
    elif shape.startswith("a row"):
        rows = rows.groupby("user").head(1) if shape == "a row each" else rows.head(1)
    likelihood = "bernoulli" if feedback == "clicks" else "auto"
    model = new(min_support=10**6 if shape == "none gated" else 1, likelihood=likelihood, epochs=2)
    model.fit(rows, None if shape == "no features" else items)
    model.fold_in(told.newcomer.head(1)).save(tmp_path / "model")
    model = bpfis.load(tmp_path / "model")
    check_every_answer(model, rows["user"].iloc[0], rows["item"].iloc[0])
    assert np.isfinite(model.explain("stranger", model.items[0])["contribution"]).all()


def test_an_empty_table_is_refused_and_empty_requests_get_empty_answers():
    model, nothing = shared_fit(), world().test.head(0)
    with pytest.raises(DataError, match="no rows"):
        new().fit(nothing)
    for each in (model, shared_fit("clicks"), shared_fit("implicit")):
        assert each.predict(nothing).empty and each.recommend([]).empty
        assert each.recommend(1, candidates=[]).empty
        assert each.scores([]).shape == (0, 80) and each.scores(1, []).shape == (1, 0)
    assert model.inclusion(1, features=[]).empty and model.pair_inclusion(1, features="war").empty
    np.testing.assert_array_equal(copy(model).fold_in(nothing).scores(1), model.scores(1))


def test_recommendations_run_out_rather_than_repeat_what_was_seen():
    model = copy(shared_fit()).fold_in(pairs("glutton", range(80), rating=3.0))
    best = model.recommend(["glutton", 1], k=1000)
    assert set(best["user"]) == {1} and best["rank"].tolist() == list(range(1, 41))
    assert len(model.recommend("glutton", 1000, include_seen=True)) == 80


@pytest.mark.parametrize("feedback", FEEDBACK)
def test_strangers_get_the_populations_answer(feedback):
    model = shared_fit(feedback)
    predicted = model.predict(pairs(["x", "y", 1, "x"], [0, 0, "new", "new"]))
    assert predicted["known_user"].tolist() == [False, False, True, False]
    assert predicted["known_item"].tolist() == [True, True, False, False]
    assert predicted["mean"][0] == predicted["mean"][1] and predicted["sd"].notna().all()
    assert np.isfinite(model.scores([1, "x"], [0, "new"])).all()
    assert not model.explain("x", 0).attrs["known_user"]
    with pytest.raises(DataError, match="does not know the user 'x'"):
        model.inclusion("x")
    with pytest.raises(DataError, match="does not know the item 'new'"):
        model.explain(1, "new")


@pytest.mark.parametrize(
    ("feedback", "settings"),
    [("ratings", {"epochs": 15}), ("implicit", {"epochs": 15}), ("ratings", {"preset": "paper"})],
    ids=str,
)
def test_new_items_score_from_their_features(feedback, settings):
    before = shared_fit(feedback, **settings)
    items = pd.DataFrame({"item": ["hit", "flop", "odd"], "tags": ["song", "dogs", "song|cats"]})
    with pytest.warns(UserWarning, match="cats"):
        model = copy(before).fold_in(item_features=items)
    hit, flop, odd = model.scores(before.users, items["item"]).mean(0)
    assert hit > flop and odd == pytest.approx(hit)
    np.testing.assert_allclose(model.scores(1, before.items), before.scores(1), atol=1e-5)
    rows = world(feedback).newcomer.head(3).assign(item=["hit", "bare", 0])
    check_every_answer(model.fold_in(rows), 24, "bare")


def test_a_user_known_only_by_features_and_an_item_with_none():
    told = world()
    users = pd.DataFrame({"user": [*range(24), "cold"], "age": range(20, 45)})
    model = new().fit(told.train, told.items.iloc[1:], users)
    check_every_answer(model, "cold", 0)
    assert not model.recommend("cold")["known_user"].any()
    model.fold_in(user_features=pd.DataFrame({"user": ["young", "old"], "age": [20, 44]}))
    assert (model.scores("young") != model.scores("old")).any()
    check_every_answer(model, "old", 5)


def test_merged_columns_describe_a_user_who_is_folded_in():
    told = world()
    model = new(epochs=10).fit(told.train.merge(told.users), told.items)
    terms = model.fold_in(told.newcomer.assign(town="Oslo")).explain(24, 0)
    assert "Oslo" in set(terms["term"])


def test_numbers_of_any_scale_are_features():
    told, draw = world(), np.random.default_rng(0)
    items = told.items.assign(budget=draw.lognormal(15, 3, 80))
    items.loc[::7, "budget"] = np.nan
    rows = told.train.assign(timestamp=1.7e9 + draw.integers(10**8, size=len(told.train)))
    model = new(epochs=15).fit(rows, items, context=["timestamp"])
    check_every_answer(model, 1, 1, {"timestamp": 4e12})
    error = model.predict(told.test)["mean"] - told.test["rating"]
    assert error.std() < 0.8 * told.test["rating"].std()


@pytest.mark.parametrize("feedback", FEEDBACK)
@pytest.mark.parametrize("max_gated", [0, 10], ids=["ungated", "gated"])
def test_context_reaches_every_answer(feedback, max_gated):
    told = world(feedback)
    rows = told.train.assign(day=np.resize(["mon", "sat", "sun"], len(told.train)))
    model = new(max_gated=max_gated).fit(rows, told.items, context=["day"])
    gated = model.features.set_index("feature")["gated"]
    assert gated["sat"] == (max_gated > 0)
    model.fold_in(told.newcomer.assign(day="sat"))
    check_every_answer(model, 24, 0, {"day": "sat"})
    assert (model.explain(24, 0, context={"day": "sat"})["term"] == "sat").sum() == 1
    assert (
        model.scores(1, context={"day": "sat"}) != model.scores(1, context={"day": "mon"})
    ).any()
    with pytest.warns(UserWarning, match="fri"):
        np.testing.assert_allclose(model.scores(1, context={"day": "fri"}), model.scores(1))
    with pytest.raises(DataError, match="no context column 'hour'"):
        model.recommend(1, context={"hour": 3})
    assert len(model.recommend(1, 3, context={"day": "mon"}, thompson=True)) == 3


def test_candidates_and_exclusions_as_lists_and_tables():
    def lists(**options):
        best = shared_fit().recommend([1, "2", "x"], include_seen=True, **options)
        return best.groupby("user", sort=False)["item"].agg(sorted).to_dict()

    assert lists(candidates=[5, "6", 7, 7], exclude=[7, "unknown"])[1] == [5, 6]
    own = pairs(["1", 1, 2, "x", "y"], [5, 6, 7, 8, 9])
    assert lists(candidates=own) == {1: [5, 6], "2": [7], "x": [8]}
    assert lists(candidates=own, exclude=[5, 7]) == {1: [6], "x": [8]}
    assert lists(candidates=[5, 7], exclude=own) == {1: [7], "2": [5], "x": [5, 7]}
    assert lists(candidates=pd.DataFrame({"item": [5, 6]}))["x"] == [5, 6]
    assert lists(candidates=[5], exclude=own.head(0))[1] == [5]
    with pytest.raises(DataError, match="does not know the item 'unknown'"):
        lists(candidates=["unknown"])


def test_ties_go_to_the_item_that_comes_first():
    twins = pd.DataFrame({"item": [f"twin{n}" for n in range(40)], "tags": "song"})
    model = copy(shared_fit()).fold_in(item_features=twins)
    best = model.recommend(1, 2, candidates=twins["item"][::-1])
    assert best["item"].tolist() == model.items[80:82].tolist()


def test_answers_do_not_depend_on_chunks_or_company(monkeypatch):
    model, test = shared_fit("implicit"), world("implicit").test.head(12)
    best, predicted = model.recommend(), model.predict(test)
    monkeypatch.setattr(scoring, "CHUNK", 50)
    assert_frame_equal(model.recommend(), best, atol=1e-4)
    assert_frame_equal(model.predict(test), predicted, atol=1e-4)
    everyone = model.inclusion()
    alone = fit("implicit").inclusion(5)
    assert_frame_equal(everyone[everyone["user"] == 5].reset_index(drop=True), alone)


def test_thompson_sampling_explores_and_repeats_with_a_seed():
    model = shared_fit()
    draws = [model.recommend(1, thompson=True, seed=seed) for seed in (0, 0, 1, 2, 3, *[None] * 9)]
    assert_frame_equal(draws[0], draws[1])
    assert not all(map(draws[0].equals, draws[2:5])) and not all(map(draws[5].equals, draws[6:]))


def test_a_diverging_fit_says_so_and_leaves_no_model():
    model = new(model="nfm", learning_rate=1e6, epochs=10)
    with pytest.raises(bpfis.FitError, match="diverg"):
        model.fit(world().train, world().items)
    with pytest.raises(RuntimeError, match="not fitted"):
        model.recommend(1)


def test_limits(monkeypatch):
    monkeypatch.setattr("bpfis.serving.kinds.kind.MAX_SCORES", 100)
    monkeypatch.setattr(selections, "MAX_CELLS", 100)
    with pytest.raises(DataError, match="use recommend"):
        shared_fit().scores([1, 2])
    with pytest.raises(DataError, match="fewer users"):
        shared_fit().inclusion()
    has = (np.random.default_rng(0).random((80, 40)) < 0.5) | (np.arange(80) == 0)[:, None]
    long = pd.DataFrame(
        {"item": range(80), "tags": [[f"t{n}" for n in x.nonzero()[0]] for x in has]}
    )
    assert new(epochs=1).fit(world().train, long).features["gated"].sum() == 32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: new(epoch=3), TypeError, "no setting 'epoch'"),
        (lambda _: new(heredity="medium"), ValueError, "heredity is 'medium'"),
        (lambda _: new(pi1=1.5), ValueError, "pi1 is 1.5"),
        (lambda _: new(interaction=Pooled), TypeError, "instance"),
        (lambda _: new(interaction=Pooled(), model="afm"), ValueError, "interaction needs"),
        (lambda _: fit(device="tpu"), ValueError, "device is 'tpu'"),
        (lambda _: fit(pi1={"cats": 0.1}), DataError, "not a feature"),
        (lambda _: fit("implicit", refine="gibbs"), ValueError, "is for ratings"),
        (lambda _: fit(segments="age"), DataError, "age"),
        (lambda model: model.recommend(1, k=0), ValueError, "k is 0"),
        (lambda model: model.predict(world().test, level=90), ValueError, "level is 90"),
        (lambda model: model.inclusion(1, order=3), ValueError, "order is 3"),
        (lambda model: model.inclusion(1, source="vi"), ValueError, "source is 'vi'"),
        (lambda model: model.inclusion(1, sweeps=2.5), ValueError, "sweeps"),
        (lambda model: model.inclusion(1, features=["cats"]), DataError, "'cats' is not"),
        (lambda model: model.discoveries(1, fdr=2), ValueError, "fdr is 2"),
        (lambda model: model.explain([1, 2], 0), DataError, "one user and one item"),
        (lambda model: model.recommend(world().test), DataError, "pass a column"),
    ],
)
def test_bad_settings_and_requests_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(shared_fit())


def test_the_callers_state_is_left_alone():
    def state():
        numpy = np.random.get_state()
        return torch.get_rng_state().tolist(), numpy[1].tolist(), numpy[2], random.getstate()

    with pyro.get_param_store().scope():
        pyro.param("mine", torch.ones(1))
        first = fit()
        before, scores = state(), first.scores(1)
        with pyro.poutine.trace() as tracer, pyro.plate("theirs", 3):
            inside = fit()
            for second in (fit("implicit", model="bp-nfm"), fit("clicks", groups=2, seed=1)):
                second.fold_in(world("clicks").newcomer).recommend(24, thompson=True)
                second.inclusion(24)
        assert state() == before and list(pyro.get_param_store()) == ["mine"]
        np.testing.assert_array_equal(inside.scores(1), scores)
        assert list(tracer.trace.nodes) == ["theirs"]
    np.testing.assert_array_equal(first.scores(1), scores)
    assert (fit(seed=1).scores(1) != scores).any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["bp-fm", "bp-nfm"])
def test_the_callers_gradient_mode_does_not_matter(mode, name):
    with mode():
        model = fit(model=name).fold_in(world().newcomer)
    expected = copy(shared_fit(model=name)).fold_in(world().newcomer)
    np.testing.assert_array_equal(model.scores([1, 24]), expected.scores([1, 24]))


def test_the_callers_default_dtype_does_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        model = fit().fold_in(world().newcomer)
        check_every_answer(model, 24, 0)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(model.scores(1), copy(shared_fit()).scores(1))


def test_a_failed_fold_in_loses_nothing(monkeypatch):
    model, rows = copy(shared_fit()), world().newcomer
    with pytest.raises(DataError):
        model.fold_in(rows.assign(rating="good"))
    with pytest.raises(DataError, match="off the scale"):
        model.fold_in(rows.assign(rating=1e60))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(posterior.Draws, "with_users", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fold_in(rows)
    assert len(model.users) == 24
    np.testing.assert_array_equal(model.scores([1, 24]), fit().scores([1, 24]))


@pytest.mark.parametrize(
    "settings", [{}, {"groups": 2}, {"model": "fis"}, {"refine": None}], ids=str
)
def test_folding_in_goes_on_after_folding_in_and_loading(settings, tmp_path):
    told = world()
    model = copy(shared_fit(**settings)).fold_in(told.newcomer.head(5))
    model.save(tmp_path / "model")
    loaded = bpfis.load(tmp_path / "model", device="cpu")
    more = pd.concat([told.newcomer.iloc[5:], told.test.query("user == 2")])
    np.testing.assert_array_equal(
        loaded.fold_in(more).scores([2, 24]), model.fold_in(more).scores([2, 24])
    )
    check_every_answer(model, 24, 0)
    model.fit(told.train, told.items)
    np.testing.assert_array_equal(model.scores([2, 24]), shared_fit(**settings).scores([2, 24]))


@pytest.mark.parametrize("feedback", FEEDBACK)
def test_validation_rows_may_name_strangers(feedback):
    told = world(feedback)
    rows = pd.concat([told.test, told.newcomer, told.test.head(1).assign(item="new")])
    model = new().fit(told.train, told.items, validation=rows)
    assert np.isfinite(model.curves["validation"].dropna()).all()
    assert model.curves["validation"].notna().any()


def test_the_number_of_groups_can_be_chosen():
    assert fit(groups="auto", epochs=1).settings["groups"] in (1, 2, 4, 8)
    assert new(groups="auto", epochs=1).fit(world().train.head(1)).settings["groups"] == 1

"""Updates, neighbours, audiences, reasons and hand-offs, on a world of four musical scenes."""

import zipfile
from copy import copy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from worlds import QUICK, fit, shared_fit, world

import bpfis
from bpfis.data import datasets
from bpfis.recommender import holding

SCENES, EACH, USERS = ["punk", "jazz", "soul", "folk"], 30, 160
pytestmark = pytest.mark.slow


@cache
def listens():
    """User u keeps mostly to the items i of their scene, u % 4 = i % 4. Low items are popular."""
    random, item = np.random.default_rng(0), np.arange(4 * EACH)
    keen = 3.5 * (np.arange(USERS)[:, None] % 4 == item % 4) - item / 60
    chosen = np.argsort(-keen - random.gumbel(size=keen.shape))[:, :12]
    return pd.DataFrame({"user": np.arange(USERS).repeat(12), "item": chosen.ravel()})


def artists(items=range(4 * EACH)):
    return pd.DataFrame(
        {
            "item": items,
            "title": [f"Band {i}" for i in items],
            "genre": [SCENES[i % 4] for i in items],
        }
    )


@cache
def radio():
    """It knows no genres."""
    model = bpfis.Recommender(k=8, epochs=30, progress=False)
    return model.fit(listens(), artists().drop(columns="genre"))


@cache
def tagged_radio():
    """Item 120 is punk, and has no listeners."""
    model = bpfis.Recommender(k=8, epochs=30, progress=False)
    towns = pd.DataFrame({"user": range(USERS), "town": ["Oslo", "Lima", "Lima"] * 53 + ["Oslo"]})
    return model.fit(listens(), artists(range(121)), towns)


def rank_for(model, users, item):
    scores = model.scores(users)
    return np.median((scores > scores[:, [model.items.get_loc(item)]]).sum(1))


def test_a_new_item_learns_who_likes_it_from_an_update_and_not_from_a_fold_in():
    punks, others = np.arange(0, USERS, 4), np.arange(1, USERS, 4)
    rows = pd.DataFrame({"user": punks[:25], "item": 500})
    folded, updated = copy(radio()).fold_in(rows), copy(radio()).update(rows)
    assert rank_for(updated, punks[25:], 500) < EACH - 10 < EACH < rank_for(folded, punks[25:], 500)
    assert rank_for(updated, others, 500) > EACH


@pytest.mark.parametrize("refine", ["auto", None])
def test_an_update_moves_an_item_s_rating_for_those_who_gave_none(refine):
    before = shared_fit("ratings", epochs=20, refine=refine)
    rows = pd.DataFrame({"user": range(12), "item": 500, "rating": 7.0})
    asked = pd.DataFrame({"user": range(12, 24), "item": 500})
    held = copy(before).fold_in(rows).predict(asked)["mean"].mean()
    assert copy(before).update(rows).predict(asked)["mean"].mean() > held + 0.5


def test_new_categories_of_every_table_leave_the_old_ones_meaning_what_they_did():
    told = world()
    train = told.train.assign(day=np.resize(["sunday", "monday"], len(told.train)))
    train["rating"] += 2 * (train["day"] == "sunday")
    items = told.items.assign(maker=["acme", "bolt"] * 40)
    model = bpfis.Recommender(**QUICK | {"min_support": 400}).fit(train, items, told.users)
    names = model.features
    assert names["gated"].any() and not names["gated"].all()
    before, fitted = model.predict(train)["mean"], model._fit
    new = (
        train.head(3).assign(day="friday"),
        pd.DataFrame({"item": [500], "tags": [["ants"]], "maker": "Oslo"}),
        pd.DataFrame({"user": [700], "town": "Bern"}),
    )
    widened = bpfis.fitting.folding.with_data(fitted, None, *new[1:], lambda field: True)[0]
    np.testing.assert_allclose(holding(widened).predict(train)["mean"], before, atol=1e-5)
    model.update(*new)
    assert set(model.features["feature"]) - set(names["feature"]) == {
        "friday",
        "ants",
        "maker=Oslo",
        "Bern",
    }
    assert len(model.features.merge(names)) == len(names)
    assert model.columns.set_index("column").loc["day", "features"] == 3
    assert np.corrcoef(model.predict(train)["mean"], before)[0, 1] > 0.95


def test_a_failed_update_changes_nothing(monkeypatch):
    model = copy(radio())
    scores = model.scores([0, 1])
    with pytest.raises(bpfis.DataError, match="row 1: item is missing"):
        model.update(pd.DataFrame({"user": [0, 1], "item": [3, None]}))
    monkeypatch.setattr("bpfis.inference.update.RATE", 1e9)
    with pytest.raises(bpfis.FitError, match="diverged"):
        model.update(pd.DataFrame({"user": ["new"], "item": [3]}))
    assert len(model.users) == USERS
    np.testing.assert_array_equal(model.scores([0, 1]), scores)


def test_neighbours_are_of_the_same_scene_and_not_merely_popular():
    items, users = radio().similar_items(range(120), 5), radio().similar_users(range(USERS), 5)
    for table, role in ((items, "item"), (users, "user")):
        assert (table[role] % 4 == table["neighbour"] % 4).mean() > 0.9
        assert (table[role] != table["neighbour"]).all() and table["similarity"].between(0, 1).all()
        assert table.groupby(role)["similarity"].is_monotonic_decreasing.all()
    assert (items["title"] == "Band " + items["neighbour"].astype(str)).all()
    assert (items.query("item >= 90")["neighbour"] >= 20).mean() > 0.5


def test_a_cold_item_has_neighbours_and_they_say_what_they_share():
    cold, users = tagged_radio().similar_items(120, 5), tagged_radio().similar_users([3, 1], 5)
    assert (cold["neighbour"] % 4 == 0).all() and (cold["shared"] == "punk").all()
    assert users["user"].tolist() == [3] * 5 + [1] * 5
    assert users["tastes"].str[:4].tolist() == ["folk"] * 5 + ["jazz"] * 5
    same_town = (users["user"] % 3 == 0) == (users["neighbour"] % 3 == 0)
    assert ((users["shared"] != "") == same_town).all()
    with pytest.raises(bpfis.DataError, match="does not know the item 'x'"):
        radio().similar_items([1, "x"])


def test_an_audience_is_ranked_by_each_user_s_softmax():
    everyone, had = radio().audience(40, None), listens().query("item == 40")["user"]
    assert sorted([*everyone["user"], *had]) == list(range(USERS))
    assert (everyone["user"][:10] % 4 == 0).all() and everyone["choose"].is_monotonic_decreasing
    user = everyone["user"][5]
    unseen = radio().recommend(user, 1000).set_index("item")["score"]
    unseen = np.exp(radio()._fit.history.tuned.sharpness * unseen)
    assert everyone["choose"][5] == pytest.approx(unseen[40] / unseen.sum(), rel=1e-4)
    rated = shared_fit("ratings").audience(0, 3)
    lists = shared_fit("ratings").recommend(rated["user"], candidates=[0])
    np.testing.assert_allclose(rated["chance"], lists["chance"], rtol=1e-4)


@pytest.mark.parametrize("history", [True, False])
def test_reasons_name_the_user_s_own_items_of_the_same_scene(history):
    model = (
        radio()
        if history
        else clone(radio())
        .set_params(history=False)
        .fit(listens(), artists().drop(columns="genre"))
    )
    lists = model.recommend(range(20), 3, reasons=True)
    first = lists["reason"].str.extract(r"^because you chose Band (\d+)")[0].astype(int)
    assert len(lists.assign(item=first).merge(listens(), on=["user", "item"])) == len(lists)
    assert (first % 4 == lists["item"] % 4).mean() > 0.9
    for row, named in zip(lists[:6].itertuples(), first, strict=False):
        terms = model.explain(row.user, row.item)
        assert terms.query("kind == 'history'")["term"].iloc[0] == f"chose Band {named}"
        assert terms.query("kind == 'user × item'")["contribution"].item() == 0
        assert terms["contribution"].sum() == pytest.approx(row.score, abs=1e-4)
    assert set(model.recommend("stranger", reasons=True)["reason"]) == {"popular with others"}


def test_a_reason_names_a_feature_only_to_those_who_favour_it():
    lists = tagged_radio().recommend(range(40), candidates=[120], reasons=True)
    favours = lists["reason"].str.endswith("favour punk")
    assert favours[lists["user"] % 4 == 0].all() and favours[lists["user"] % 4 > 0].mean() < 0.2


def test_vectors_rank_as_nearly_like_recommend_as_they_say():
    exact = radio().recommend()
    for dimensions, low, high in ((3, 0.2, 0.8), (200, 0.99, 1)):
        users, items = radio().vectors(dimensions)
        dots = (users @ items.T).stack().rename("dot").reset_index()
        unseen = dots.merge(listens(), how="left", indicator=True).query("_merge == 'left_only'")
        near = unseen.sort_values("dot").groupby("user").tail(10).merge(exact, on=["user", "item"])
        assert users.attrs["top_10_in_10"] == pytest.approx(len(near) / len(exact), abs=0.005)
        assert low <= users.attrs["top_10_in_10"] <= high


def test_a_copy_for_serving_holds_no_responses_and_says_what_it_cannot_do(tmp_path):
    told = world()
    train = told.train.assign(day=np.resize(["sunday", "monday"], len(told.train)))
    full = bpfis.Recommender(**QUICK).fit(train, told.items)
    counted = bpfis.Recommender(**QUICK).fit(listens().assign(plays=7), weight="plays")
    for model in (counted, full):
        model.save(tmp_path / "model", serving=True)
        with zipfile.ZipFile(tmp_path / "model") as file:
            assert not {"rows/response.npy", "rows/weight.npy"} & set(file.namelist())
    bpfis.load(tmp_path / "model").save(tmp_path / "again")
    bare = bpfis.load(tmp_path / "again")
    assert not bare._fit.posterior.rows.gated.entries + bare._fit.posterior.rows.side.entries
    assert bare.recommend().merge(train, on=["user", "item"]).empty
    calls = dict.fromkeys(("inclusion", "discoveries", "membership", "to_arviz"), 1)
    calls |= {"fold_in": train, "update": train, "to_pyro": train, "report": tmp_path / "page"}
    for name, argument in calls.items():
        with pytest.raises(bpfis.DataError, match="was saved for serving"):
            getattr(bare, name)(argument)


def test_parameters_follow_scikit_learn():
    model = fit("ratings", pi1={"war": 0.2}, refine="none")
    twin = clone(model)
    assert twin.get_params() == model.get_params() and twin.get_params()["pi1"] == {"war": 0.2}
    with pytest.raises(RuntimeError, match="not fitted"):
        twin.recommend(1)
    assert model.set_params(k=7, sweeps=None) is model and model.settings["k"] == QUICK["k"]
    assert model.fit(world().train, world().items).settings["k"] == 7
    for bad in ({"kay": 3}, {"k": -1}):
        with pytest.raises(ValueError, match=r"no setting 'kay'|k is -1"):
            model.set_params(**bad)
    assert model.get_params()["k"] == 7


def test_the_log_density_of_stars_is_that_of_their_level():
    told = world()
    train, test = (
        rows.assign(rating=rows["rating"].round().clip(1, 5)) for rows in (told.train, told.test)
    )
    model = bpfis.Recommender(**QUICK).fit(train, told.items)
    levels = model.predict(test, probabilities=True).filter(like="p_").to_numpy()
    own = levels[np.arange(len(test)), test["rating"].astype(int) - 1]
    np.testing.assert_allclose(np.exp(model.log_density(test)), own, atol=1e-5)


def test_an_artist_that_arrives_late_reaches_its_real_listeners(real_data):
    data = datasets.load("lastfm", real_data)
    rows, items = data.interactions[["user", "item"]], data.features()[0]
    artist = items.loc[items["title"] == "Muse", "item"].item()
    theirs = rows[rows["item"] == artist].sample(frac=1, random_state=0)
    model = bpfis.Recommender(progress=False).fit(rows.drop(theirs.index), items)
    before = rank_for(model, theirs["user"][:80], artist)
    assert rank_for(model.update(theirs[80:]), theirs["user"][:80], artist) < before / 3
    assert "Radiohead" in set(model.similar_items(artist, 20)["title"])

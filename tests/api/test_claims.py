"""What the default fit claims of users, on data that NumPy drew."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import bpfis
from bpfis.analysis import plots
from bpfis.analysis.tables.selections import discoveries

pytestmark = pytest.mark.slow
USERS, ITEMS = 40, 120


@cache
def shop():
    """A quarter of the users love horror, and a quarter hate it. User 1 loves war with song.

    Wifi is worth 0.6 to everyone, and a price 0.02 less for each dollar. Users' levels differ.
    """
    random = np.random.default_rng(0)
    items = pd.DataFrame(
        {name: random.random(ITEMS) < 0.4 for name in ("horror", "war", "song", "wifi")}
    )
    items = items.assign(item=range(ITEMS), price=random.uniform(20, 80, ITEMS), language="English")
    items = items.assign(
        scary=items["horror"], cover=np.where(np.arange(ITEMS) % 3, "soft", "hard")
    )
    rows = pd.merge(pd.Series(range(USERS), name="user"), items, how="cross")
    rating = rows["horror"] * np.resize([1, 0, -1, 0], USERS)[rows["user"]]
    rating += 1.5 * (rows["user"] == 1) * rows["war"] * rows["song"]
    rating += 0.6 * rows["wifi"] - 0.02 * rows["price"] + 0.5 * (rows["cover"] == "hard")
    rating += (
        0.5 * random.standard_t(3, USERS)[rows["user"]] + random.normal(0, 0.2, ITEMS)[rows["item"]]
    )
    rows = rows[["user", "item"]].assign(rating=rating + random.normal(0, 0.5, len(rows)))
    return bpfis.Recommender(progress=False).fit(rows, items), items


def test_a_probability_above_a_half_is_a_taste_and_a_copy_hides_none():
    table = shop()[0].inclusion()
    likely = table[table["probability"] > 0.5]
    horror = likely[likely["feature"] == "horror / scary"]
    assert horror["user"].tolist() == list(range(0, USERS, 2))
    assert np.sign(horror["effect"]).tolist() == np.resize([1, -1], USERS // 2).tolist()
    assert set(likely.drop(horror.index)["user"]) <= {1}  # whose pair needs a parent


def test_the_one_real_pair_is_the_one_claimed():
    claims = shop()[0].discoveries(order=2)
    assert claims[["user", "feature_a", "feature_b"]].to_numpy().tolist() == [[1, "war", "song"]]
    assert claims["effect"].item() == pytest.approx(1.5, abs=0.4)
    assert shop()[0].pair_inclusion()["probability"].nlargest(2).iloc[1] < 0.5


def test_features_that_cannot_be_told_apart_are_one_under_each_name():
    model = shop()[0]
    features = model.features.set_index("feature")
    assert features.loc[["horror", "scary"], "label"].tolist() == ["horror / scary"] * 2
    assert features.loc["soft", "label"] == "hard / not soft" and features.loc["soft", "gated"]
    assert pd.isna(features.loc["English", "label"]) and not features.loc["English", "gated"]
    tables = [model.inclusion(0, features=[name]) for name in ("horror", "scary", "horror / scary")]
    assert len(tables[0]) == 1 and tables[0].equals(tables[1]) and tables[0].equals(tables[2])
    assert plots.inclusion_heatmap(model.inclusion(), features=["scary", "soft"]).axes
    said = [
        *model.explain(0, 0)["term"],
        *model.recommend(include_seen=True, reasons=True)["reason"],
    ]
    assert not [text for text in said if "English" in text]


def test_merged_features_survive_saving_and_a_later_item_may_have_one_of_them(tmp_path):
    model, items = shop()
    model.save(tmp_path / "model")
    loaded = bpfis.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.inclusion(0), model.inclusion(0))
    later = items.iloc[[0] * 3].assign(item=[200, 201, 202], horror=[0, 0, 1], scary=[0, 1, 1])
    neither, one, both = loaded.fold_in(item_features=later).scores(0, [200, 201, 202])[0]
    assert both - neither > 0.7 and one == pytest.approx((neither + both) / 2, abs=0.02)
    assert (
        loaded.update(item_features=later.assign(cover="leather"))
        .features["label"]
        .tolist()
        .count("horror / scary")
        == 2
    )


def test_two_rates_for_one_feature_are_refused():
    rows = pd.DataFrame(
        {
            "user": np.arange(240) // ITEMS,
            "item": np.arange(240) % ITEMS,
            "rating": np.arange(240.0),
        }
    )
    model = bpfis.Recommender(pi1={"horror": 0.1, "scary": 0.2}, min_support=5, progress=False)
    with pytest.raises(bpfis.DataError, match="two rates to 'horror / scary'"):
        model.fit(rows, shop()[1])


def test_totals_are_the_slopes_of_each_users_scores_in_the_features_own_units():
    model, items = shop()
    names = {"horror": "horror / scary", "cover": "hard / not soft"}
    x = items[["horror", "war", "song", "wifi", "price", "cover"]].assign(
        cover=items["cover"] == "hard"
    )
    design = np.column_stack([x.astype(float), np.ones(ITEMS)])
    slopes = np.linalg.lstsq(design, model.scores(range(USERS), range(ITEMS)).T, rcond=None)[0]
    table = model.inclusion().set_index(["feature", "user"])
    for name, slope in zip(x, slopes, strict=False):
        mine = table.loc[names.get(name, name)]
        np.testing.assert_allclose(mine["total"] * mine["unit"], slope * mine["unit"], atol=0.06)
        assert (mine["total_lower"] < mine["total"]).all() and (
            mine["total"] < mine["total_upper"]
        ).all()
    for name, truth, widest in (
        ("wifi", 0.6, 0.25),
        ("price", -0.02, 0.008),
        ("hard / not soft", 0.5, 0.25),
    ):
        low, high = table.loc[(name, 3), ["population_lower", "population_upper"]]
        assert low < truth < high < low + widest


def test_a_category_s_total_is_against_the_others_and_context_has_one():
    random = np.random.default_rng(1)
    rows = pd.DataFrame({"user": np.arange(1800) // 60, "item": np.arange(1800) % 60})
    rows["sale"], brand = random.random(1800) < 0.3, np.arange(60) % 3
    rows["rating"] = (
        0.9 * (brand == 0)[rows["item"]] - 0.4 * rows["sale"] + random.normal(0, 0.4, 1800)
    )
    items = pd.DataFrame({"item": range(60), "brand": np.array(["Acme", "Bolt", "Core"])[brand]})
    model = bpfis.Recommender(progress=False, sweeps=40).fit(rows, items)
    found = model.inclusion(0).set_index("feature")["population"].to_dict()
    assert found == pytest.approx(
        {"Acme": 0.9, "Bolt": -0.45, "Core": -0.45, "sale": -0.4}, abs=0.06
    )


def test_one_angry_review_of_a_polarising_category_is_no_taste():
    random, users, items = np.random.default_rng(0), 1000, 300
    rows = pd.DataFrame({"user": np.arange(users).repeat(11)})
    rows["item"] = random.random((users, items)).argsort()[:, :11].ravel()
    kind = np.arange(items) % 20
    rating = (
        4.1 + random.normal(0, 0.4, users)[rows["user"]] + random.normal(0, 0.7, len(rows))
    ).round()
    polarised = np.where(random.random(len(rows)) < 0.3, 1, 5)
    rows["rating"] = np.where(kind[rows["item"]] < 2, polarised, rating.clip(1, 5))
    kinds = pd.DataFrame({"item": range(items), "kind": [f"kind {n}" for n in kind]})
    model = bpfis.Recommender(progress=False).fit(rows, kinds)
    assert model.discoveries().empty and model.discoveries(order=2).empty
    asked = pd.DataFrame({"user": 0, "item": [0, 2]})
    found = model.predict(asked, probabilities=True)
    assert found["sd"][0] > 1.5 * found["sd"][1] and found["p_1"][0] > 0.15 > 0.02 > found["p_1"][1]
    np.testing.assert_allclose(model.scores(0, [0, 2])[0], found["mean"], atol=1e-4)
    ranked = model.recommend(0, items, rank_by="score")["score"]
    assert (ranked.diff().dropna() < 1e-5).all()


def test_sure_rows_buy_no_room_for_doubtful_ones():
    table = pd.DataFrame({"rows": 30, "matters": [1.0] * 20 + [0.88, 0.76, 0.4]})
    assert discoveries(table, 0.1)["matters"].min() == 0.88
    assert discoveries(table, 0.2)["fdr"].tolist()[-2:] == pytest.approx([0.08, 0.16])


def test_a_given_rate_of_pairs_is_honoured():
    planted = bpfis.plant(10, 30, 60, 5, 2, slab="personal", pi1=0.5)
    settings = {"min_support": 1, "sweeps": 10, "progress": False, "pi2": 0.3}
    model = bpfis.Recommender(heredity="none", pair_rate=0.5, **settings).fit(
        planted.ratings, planted.items
    )
    model.fold_in(pd.DataFrame({"user": [99], "item": [999], "rating": [0.0]}))
    unseen = model.pair_inclusion(99, features=["f0", "f1", "f2"])
    np.testing.assert_allclose(unseen["probability"], 0.15, atol=1e-5)


def test_a_feature_that_nearly_every_row_has_gets_no_gate():
    rows = pd.merge(
        pd.Series(range(60), name="user"), pd.Series(range(100), name="item"), how="cross"
    )
    rows["rating"] = np.random.default_rng(0).normal(size=len(rows))
    items = (
        pd.DataFrame({"item": range(100)}).eval("english = item >= 5").eval("long = item % 5 > 0")
    )
    model = bpfis.Recommender(epochs=1, refine=None, progress=False).fit(rows, items)
    assert model.features.set_index("feature")["gated"].to_dict() == {
        "english": False,
        "long": True,
    }

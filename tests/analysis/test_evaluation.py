import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from bpfis.analysis import evaluation
from bpfis.analysis.baselines import biases, popularity
from bpfis.analysis.evaluation import as_table, evaluate, rank_held_out, ranking_metrics, summarize
from bpfis.data.datasets import Dataset
from bpfis.data.errors import DataError
from bpfis.data.splits import PROTOCOLS, Split, leave_one_out, random_split
from bpfis.data.tables import read_table

TASTE = np.random.default_rng(0).random((30, 300))
LIKED = pd.DataFrame(np.argwhere(TASTE > 0.9), columns=["user", "item"])


def lookup(table):
    return lambda users, items: table[np.ix_(users, items)]


@given(st.integers(0, 1000), st.sampled_from(["test", "validation"]))
def test_ranks_are_places_in_a_list_where_ties_and_nan_lose(seed, part):
    random = np.random.default_rng(seed)
    scores = random.choice([0.0, 1.0, 2.0, np.inf, np.nan], (3, 20))
    frame = pd.DataFrame(random.integers([3, 20], size=(40, 2)), columns=["user", "item"])
    split = random_split(frame, seed, 0.3, 0.3)
    known = pd.concat([split.train, split.validation]) if part == "test" else split.train
    ranks = rank_held_out(lookup(scores), split, range(20), part=part)
    assert len(ranks) == len(getattr(split, part).drop_duplicates())
    for user, own in ranks.groupby("user"):
        held, seen = set(own["item"]), set(known["item"][known["user"] == user])
        # A NaN goes to the top when it is a rival's, and to the bottom when it is ours.
        listed = sorted(
            (-1 if item not in held else 1, 0, item in held)
            if np.isnan(scores[user, item])
            else (0, -scores[user, item], item in held)
            for item in set(range(20)) - seen
        )
        places = [place for place, entry in enumerate(listed, 1) if entry[2]]
        assert sorted(own["full_rank"]) == places
        assert sorted(own["rank"]) == [place - ahead for ahead, place in enumerate(places)]
        assert set(own["train_rows"]) == {(split.train["user"] == user).sum()}


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_scorer_that_says_nothing_comes_last(value):
    ranks = rank_held_out(lookup(np.full((30, 300), value)), leave_one_out(LIKED, 0), range(300))
    assert set(ranks["rank"]) == {100}
    assert set(ranking_metrics(ranks).values()) == {0}


def test_negatives_depend_on_the_seed_alone(monkeypatch):
    split, scorer = random_split(LIKED, 0), lookup(np.random.default_rng(1).random((30, 300)))
    whole = rank_held_out(scorer, split, range(300))
    assert whole["rank"].mean() == approx(whole["full_rank"].mean() * 100 / 272, rel=0.08)
    assert not whole.equals(rank_held_out(scorer, split, range(300), seed=1))

    monkeypatch.setattr(evaluation.ranking, "CHUNK_CELLS", 1000)
    asked = []

    def watched(users, items):
        asked.append(len(users))
        return scorer(users, items)

    some = rank_held_out(watched, split, range(300), max_users=7)
    assert asked == [3, 3, 1]
    pd.testing.assert_frame_equal(some, whole.merge(some[["user"]].drop_duplicates()))


def test_ranking_refuses_what_it_cannot_rank():
    split = leave_one_out(LIKED, 0)
    with pytest.raises(DataError, match=r"held-out item \d+ is not in the catalogue"):
        rank_held_out(lookup(TASTE), split, range(5))
    with pytest.raises(ValueError, match=r"shape \(300, 30\) for 30 users and 300 items"):
        rank_held_out(lambda users, items: TASTE.T, split, range(300))
    with pytest.raises(DataError, match="the test part has no rows"):
        rank_held_out(lookup(TASTE), Split(LIKED, LIKED[:0], LIKED[:0]), range(300))


def test_metrics_weigh_users_equally():
    ranks = pd.DataFrame({"user": list("aab"), "rank": [1, 4, 11], "full_rank": [1, 30, 3]})
    assert ranking_metrics(ranks) == approx(
        {
            "hr@1": 0.25,
            "hr@10": 0.5,
            "arhr@10": (1 + 1 / 4) / 4,
            "full_hr@10": 0.75,
            "full_ndcg@10": (1 / (1 + 1 / np.log2(3)) + 1 / 2) / 2,
        }
    )


def test_summary_of_rating_errors():
    random = np.random.default_rng(0)
    errors = {"poor": 3.0, "best": 0.5, "second": 1.0}
    errors = {name: random.normal(0, scale, (3, 80)) for name, scale in errors.items()}
    results = {
        name: [pd.DataFrame({"user": range(80), "item": 0, "error": seed}) for seed in seeds]
        for name, seeds in errors.items()
    }
    summary = summarize(results).set_index("system")
    figures = np.sqrt((errors["best"] ** 2).mean(axis=1))
    interval = stats.t.interval(0.95, 2, figures.mean(), stats.sem(figures))
    test = stats.ttest_rel(*[(errors[name] ** 2).mean(axis=0) for name in ("best", "second")])
    assert summary.loc["best", ["low", "high"]].tolist() == approx(interval)
    assert summary.loc["best", "p_value"] == approx(test.pvalue, rel=1e-6, abs=0)
    assert summary["mark"].tolist() == ["", "**", ""]

    results["best"] = results["best"][:1]
    summary = summarize(results, reference="second")
    assert np.sign(summary["difference"].fillna(0)).tolist() == [1, -1, 0]
    assert as_table(summary).loc["best"].tolist() == [1, f"{figures[0]:.4f}**"]

    with pytest.raises(ValueError, match="the reference 'other' is not one of"):
        summarize(results, reference="other")
    with pytest.raises(ValueError, match="scored on different rows in run 0"):
        summarize(results | {"best": [results["best"][0].assign(item=1)]})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_oracle_wins_on_a_users_own_file(tmp_path, protocol):
    times = np.random.default_rng(0).permutation(len(LIKED))
    LIKED.assign(Time=times).to_csv(
        tmp_path / "log.csv", header=["Customer ID", "product_id", "Time"], index=False
    )

    def oracle(train, items, users, seed):
        assert set(train["item"]) <= set(items["item"])
        if protocol == "time":
            assert train["timestamp"].max() == len(train) - 1
        return lambda users, items: TASTE[np.ix_(np.array(users, int), np.array(items, int))]

    summary = evaluate(
        {"popularity": popularity, "oracle": oracle},
        read_table(tmp_path / "log.csv"),
        item_features=pd.DataFrame({"sku": range(300), "colour": "red"}),
        protocol=protocol,
        seeds=[0],
    )
    means = summary.set_index(["system", "metric"])["mean"]
    # At the next occasion, the items that the user has had compete too.
    perfect = ["new_ndcg@10"] if protocol == "next-occasion" else ["hr@1", "full_ndcg@10"]
    assert means["oracle"][perfect].tolist() == approx([1] * len(perfect))
    assert means["popularity", "full_ndcg@10"] < 0.4


def test_systems_never_see_held_out_tags():
    items = pd.DataFrame({"item": range(300), "title": ""})
    data = Dataset("toy", "toy", LIKED.assign(rating=4.0), items, tags=LIKED.assign(tag="seen"))

    def spy(train, items, users, seed):
        assert set(items["item"][items["tags"].map(len) > 0]) == set(train["item"])
        return popularity(train)

    assert len(evaluate({"spy": spy}, data, protocol="cold-items", seeds=[0, 1])) == 7


def seen_by_a_system(data, **options):
    seen = []

    def spy(train, items, users, seed):
        seen.append(train)
        return popularity(train)

    return evaluate({"spy": spy}, data, protocol="random", seeds=[0], **options), seen[0]


@pytest.mark.parametrize("order", [1, -1])
def test_an_id_is_one_id_as_a_number_and_as_text(order):
    mixed = pd.concat([LIKED, LIKED.astype(str)][::order], ignore_index=True)
    plain = pd.concat([LIKED, LIKED], ignore_index=True)
    pd.testing.assert_frame_equal(seen_by_a_system(mixed)[0], seen_by_a_system(plain)[0])
    split = random_split(mixed, 0)
    assert split.train.astype(str).merge(split.test.astype(str)).empty


def test_non_clicks_are_not_positives():
    clicked = np.arange(len(LIKED)) % 3 > 0
    with pytest.warns(UserWarning, match=f"left out {(~clicked).sum():,} rows whose click is 0"):
        summary, train = seen_by_a_system(LIKED.assign(click=clicked.astype(int)))
    assert train["click"].all()
    pd.testing.assert_frame_equal(summary, seen_by_a_system(LIKED[clicked])[0])


def test_columns_can_be_named_as_for_a_fit():
    named = LIKED.set_axis(["who", "what"], axis=1).assign(user="clerk")
    summary = seen_by_a_system(named, user="who", item="what")[0]
    pd.testing.assert_frame_equal(summary, seen_by_a_system(LIKED)[0])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (LIKED, {"protocol": "best"}, "no protocol is named 'best'"),
        (LIKED, {"protocol": "time"}, "needs a column of times"),
        (LIKED.assign(date="soon"), {"protocol": "time", "time": "date"}, "date is 'soon'"),
        (LIKED.rename(columns={"user": "who"}), {}, "no user column"),
        (LIKED.assign(item=None), {}, "row 0: item is missing"),
        (LIKED, {"item_features": pd.DataFrame({"item": ["x"]})}, "no id in item matches"),
    ],
)
def test_evaluate_explains_bad_input(data, options, message):
    with pytest.raises(DataError, match=message):
        evaluate({"popularity": popularity}, data, **options)


def means_of(summary):
    return summary.set_index(["system", "metric"])["mean"]


def test_any_cutoff_names_and_moves_the_metrics():
    found = [means_of(evaluate({"p": popularity}, LIKED, seeds=[0], cutoff=n)) for n in (3, 300)]
    assert found[0]["p", "full_hr@3"] < 0.5 and found[1]["p", "full_hr@300"] == 1
    with pytest.raises(ValueError, match="cutoff is 0"):
        evaluate({"p": popularity}, LIKED, cutoff=0)


def test_coverage_and_popularity_bias_of_lists_worked_by_hand():
    def rows(*pairs):
        return pd.DataFrame([tuple(pair) for pair in pairs], columns=["user", "item"])

    split = Split(rows("ax", "bx", "cx", "cy"), rows("by"), rows("az", "bw", "bz"))
    order = {"x": 4, "y": 3, "z": 2, "w": 1, "v": 0}

    def scorer(users, items):
        return [[order[item] for item in items]] * len(users)

    # a gets y, which has one training user, and b gets z. No test item has any.
    evaluation.rank_held_out(scorer, split, "vwxyz", lists=(lists := evaluation.ranking.Lists(1)))
    found = lists.metrics(split, "vwxyz")
    assert found == {"catalogue_coverage@1": 2 / 5, "popularity_bias@1": 1.5}


def test_ratings_are_judged_as_ratings_and_lists_by_what_was_liked():
    places = np.argwhere(np.random.default_rng(1).random(TASTE.shape) < 0.3)
    stars = np.ceil(5 * TASTE)
    table = pd.DataFrame(places, columns=["user", "item"]).assign(Stars=stars[tuple(places.T)])

    class HalfOff:
        def predict(self, rows):
            assert "rating" not in rows
            mean = stars[rows["user"], rows["item"]] + 0.5
            return pd.DataFrame({"mean": mean, "lower": mean - 1, "upper": np.minimum(mean, 4)})

        def log_density(self, rows):
            return -rows["rating"].to_numpy()

    systems = {"half": lambda *_: HalfOff(), "biases": biases, "sour": lambda *_: lookup(-TASTE)}
    options = {"protocol": "random", "seeds": [0]}
    found = means_of(evaluate(systems, table, implicit=False, **options))
    test = random_split(table, 0).test["Stars"]
    assert found["half", "rmse"] == approx(0.5) and found["biases", "rmse"] == approx(1.41, abs=0.1)
    assert found["half", "interval_coverage"] == approx((test <= 4).mean())
    assert found["half", "log_density"] == approx(-test.mean())
    assert found["sour", "hr@10"] == 0 and ("sour", "rmse") not in found
    assert means_of(evaluate({"sour": systems["sour"]}, table, **options))["sour", "hr@10"] > 0
    with pytest.raises(ValueError, match="'biases' returned no scorer"):
        evaluate({"biases": lambda *_: HalfOff()}, table, **options)

"""Lists from ratings; and what times and weights do to lists."""

import io
from copy import copy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from worlds import shared_fit

import bpfis
from bpfis.cli import main
from bpfis.data.errors import DataError

QUICK = {"k": 4, "epochs": 8, "progress": False, "device": "cpu"}
DAY, START = 86_400, 1_600_000_000


@cache
def cinema():
    """Even users rate the even films and odd users the odd. Film 0 is a flop that all but user 0
    saw, and film 100 is obscure, with two perfect ratings."""
    random, rows = np.random.default_rng(0), []
    for user in range(160):
        own = random.choice(np.arange(2 + user % 2, 60, 2), 16, replace=False)
        rows += [(user, item, np.clip(round(random.normal(3.6, 0.8)), 1, 5)) for item in own]
        rows += [(user, 0, 1)] * (user > 0) + [(user, 100, 5)] * (user in (1, 3))
    return pd.DataFrame(rows, columns=["user", "item", "rating"])


@cache
def critic():
    return bpfis.Recommender(progress=False, device="cpu").fit(cinema())


@pytest.mark.slow
def test_lists_hold_what_a_user_would_choose_and_like():
    lists = critic().recommend([0, 2, 5], 5)
    assert (lists["item"] % 2 == lists["user"] % 2).all()
    assert not lists["item"].isin([0, 100]).any()
    assert lists["chance"].to_numpy() == pytest.approx(lists["choose"] * lists["like"], rel=1e-4)
    assert lists.groupby("user")["chance"].is_monotonic_decreasing.all()
    flop = critic().recommend(0, 1, rank_by="choose").iloc[0]
    assert flop["item"] == 0 and flop["like"] < 0.02


@pytest.mark.slow
def test_the_score_stays_the_predicted_rating_and_can_order_the_list():
    lists = critic().recommend(0, 100, rank_by="score")
    assert lists["score"].is_monotonic_decreasing
    assert lists["choose"].sum() == pytest.approx(1, abs=1e-4)
    predicted = critic().predict(lists, probabilities=True)
    assert lists["score"].to_numpy() == pytest.approx(predicted["mean"], abs=1e-4)
    assert lists["like"].to_numpy() == pytest.approx(predicted["p_4"] + predicted["p_5"], abs=0.05)


def test_candidates_do_not_change_an_item_s_chance():
    whole = critic().recommend(0, 100).set_index("item")["chance"]
    some = critic().recommend(0, candidates=[0, 100]).set_index("item")["chance"]
    assert some.to_numpy() == pytest.approx(whole[some.index], rel=1e-4)


@pytest.mark.parametrize("user", [2, "stranger"])
def test_reasons_add_up_to_the_score_and_to_the_chance_of_choosing(user):
    best = critic().recommend(user, 1).iloc[0]
    terms = critic().explain(user, best["item"])
    assert terms["contribution"].sum() == pytest.approx(best["score"], abs=1e-4)
    assert terms["choose"].sum() == pytest.approx(best["choose"], rel=1e-4)
    named = {term for term in terms["term"] if term.startswith("rated ")}
    assert named <= {f"rated {item}" for item in cinema().query("user == @user")["item"]}
    assert len(named) >= 5 if user == 2 else not named
    assert terms.loc[terms["choose"].idxmax(), "term"] != "other ratings"


def test_a_reason_cites_only_films_that_the_user_liked():
    lists = critic().recommend(range(160), 5, reasons=True)
    cited = lists["reason"].str.extractall(r"(\d+)")[0].astype(int).droplevel(1).rename("cited")
    rated = lists.join(cited, how="inner").merge(
        cinema(), left_on=["user", "cited"], right_on=["user", "item"]
    )
    assert len(rated) == len(cited) > 400 and rated["rating"].min() == 4
    grump = pd.DataFrame({"user": "grump", "item": [3, 5, 7, 9, 11], "rating": 2})
    reasons = copy(critic()).fold_in(grump).recommend("grump", 3, reasons=True)["reason"]
    assert set(reasons) == {"often rated by people who rated what you did"}


def test_a_newcomer_s_list_follows_the_rows_that_are_folded_in():
    rows = pd.DataFrame({"user": "new", "item": [3, 5, 7, 9, 11], "rating": 4})
    assert (copy(critic()).fold_in(rows).recommend("new", 5)["item"] % 2 == 1).all()


def test_an_order_that_the_model_lacks_is_refused():
    with pytest.raises(ValueError, match="rank_by is 'best'"):
        critic().recommend(0, rank_by="best")
    for model in (shared_fit("implicit"), shared_fit("ratings", history=False)):
        assert "chance" not in model.recommend(1)
        with pytest.raises(ValueError, match="needs a model of ratings"):
            model.recommend(1, rank_by="chance")


def phases():
    """Each user chooses in one of six genres and then, for their last four rows, in another."""
    random, rows = np.random.default_rng(0), []
    for user in range(240):
        old, new = random.choice(6, 2, replace=False) * 15
        items = [*old + random.permutation(15)[:6], *new + random.permutation(15)[:4]]
        rows += [(user, item, START + DAY * step, new // 15) for step, item in enumerate(items)]
    return pd.DataFrame(rows, columns=["user", "item", "timestamp", "phase"])


def in_phase(model, rows):
    lists = model.recommend(k=5).astype({"user": int, "item": int})
    phase = lists["user"].map(rows.groupby("user")["phase"].first())
    return (lists["item"] // 15 == phase).mean()


def test_recent_choices_count_for_more():
    rows = phases()
    timed, untimed = (
        bpfis.Recommender(**QUICK).fit(rows[["user", "item", *extra]])
        for extra in (["timestamp"], [])
    )
    assert in_phase(timed, rows) > 0.9 and in_phase(untimed, rows) < 0.5
    best = timed.recommend(0, 1).iloc[0]
    assert timed.explain(0, best["item"])["contribution"].sum() == pytest.approx(
        best["score"], 1e-3
    )


def test_validation_rows_from_long_ago_turn_recency_down():
    rows = phases()
    held = rows["timestamp"] == START + DAY
    train, validation = (part.drop(columns="phase") for part in (rows[~held], rows[held]))
    assert in_phase(bpfis.Recommender(**QUICK).fit(train, validation=validation), rows) < 0.5


def test_a_newcomer_gets_what_is_popular_now(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        (user, item + 30 * (user >= 500), START + DAY * user + step)
        for user in range(600)
        for step, item in enumerate(random.permutation(30)[:6] + 10 * (user >= 500))
    ]
    rows = pd.DataFrame(rows, columns=["user", "item", "timestamp"])
    late = rows["user"] >= 580
    model = bpfis.Recommender(**QUICK).fit(rows[~late], validation=rows[late])
    model.save(tmp_path / "model")
    lists = bpfis.load(tmp_path / "model").recommend("stranger")
    assert (lists["item"] >= 40).all()
    terms = model.explain("stranger", lists["item"][0]).set_index("term")["contribution"]
    assert terms["recent popularity"] > 0
    assert terms.sum() == pytest.approx(lists["score"][0], abs=1e-4)


def test_a_newcomer_s_list_is_in_the_order_of_popularity_until_they_choose(tmp_path):
    rows = cinema()[["user", "item"]]
    items = pd.DataFrame({"item": range(110)}).assign(even=lambda x: x["item"] % 2 == 0)
    bpfis.Recommender(**QUICK).fit(rows, items).save(tmp_path / "model")
    model = bpfis.load(tmp_path / "model").update(pd.DataFrame({"user": range(50), "item": 70}))
    counts = pd.concat([rows["item"].value_counts(), pd.Series({70: 50})])
    scores = model.scores(["stranger"], counts.index)[0]
    assert np.ptp(scores - np.log(counts + 0.5)) < 1e-3
    unchosen = model.scores(["stranger"], range(80, 90))[0]
    assert np.ptp(unchosen) > 0 and unchosen.max() < np.median(scores)
    terms = model.explain("stranger", 0).set_index("term")["contribution"]
    assert terms.sum() == pytest.approx(scores[0], abs=1e-4) and "popularity" in terms
    assert "popularity" not in model.explain(0, 0)["term"].tolist()


def test_lists_follow_the_order_in_which_items_are_taken():
    """Each item has a sequel. Who has what cannot tell it from the prequel."""
    random = np.random.default_rng(0)
    firsts = np.array([3 * random.permutation(20)[:4] + random.integers(3) for _ in range(500)])
    user, time = np.divmod(np.arange(4000), 8)
    item = (firsts[user, time // 2] + time % 2) % 60
    rows = pd.DataFrame({"user": user, "item": item, "timestamp": time})
    model = bpfis.Recommender(**QUICK).fit(rows)
    model.fold_in(pd.DataFrame({"user": 1000 + np.arange(60), "item": range(60), "timestamp": 7}))
    first = model.recommend(1000 + np.arange(60), 1)["item"]
    assert (first == np.arange(1, 61) % 60).mean() > 0.9


def events():
    """The same users, with no times. They view in one genre, and buy in the other."""
    rows = phases()
    bought = rows["item"] // 15 == rows["phase"]
    return rows.assign(event=np.where(bought, "purchase", "view")).drop(columns="timestamp")


def test_stronger_events_count_for_more_and_equal_a_column_of_their_weights():
    rows, weights = events(), {"view": 1, "purchase": 10}
    table = rows[["user", "item", "event"]]
    mapped = bpfis.Recommender(**QUICK).fit(table, weight={"event": weights})
    assert in_phase(mapped, rows) > 0.7
    table = table.assign(event=table["event"].map(weights))
    counted = bpfis.Recommender(**QUICK).fit(table, weight="event")
    np.testing.assert_array_equal(mapped.scores([0, 1]), counted.scores([0, 1]))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ({"event": {"view": 1}}, "event is 'purchase', which was given no weight"),
        ({"event": {"view": -1}}, "must be a number, 0 or more"),
        ({"view": 1, "purchase": 5}, "one column with a weight for each"),
        ("event", "not a number"),
        ("plays", "plays"),
        ("user", "is an id, not a weight"),
    ],
)
def test_bad_weights_are_refused(weight, message):
    with pytest.raises(DataError, match=message):
        bpfis.Recommender(**QUICK).fit(events()[["user", "item", "event"]], weight=weight)


def test_weights_that_cannot_count_are_not_passed_over():
    with pytest.raises(DataError, match="weights are for implicit feedback"):
        bpfis.Recommender(**QUICK).fit(cinema().assign(plays=2), weight="plays")
    with pytest.warns(UserWarning, match="`weight=` has no effect"):
        table = events()[["user", "item"]].assign(plays=2)
        bpfis.Recommender(**QUICK | {"epochs": 1}, history=False).fit(table, weight="plays")


def test_counts_taken_for_ratings_point_to_weight():
    plays = np.random.default_rng(0).lognormal(3, 2, len(events())).round() + 1
    with pytest.raises(bpfis.DataError, match="pass `weight='plays'`"):
        bpfis.Recommender().fit(events()[["user", "item"]].assign(plays=plays), response="plays")


def test_the_command_line_weighs_events_and_orders_lists(tmp_path, capsys):
    def run(*arguments):
        assert main([str(part) for part in arguments]) == 0
        return capsys.readouterr().out

    table, path = tmp_path / "events.csv", tmp_path / "model"
    events()[["user", "item", "event"]].to_csv(table, index=False)
    flags = ["--weight-column", "event", "--event-weights", "view=1", "purchase=10"]
    run("fit", table, "--out", path, "--k", 4, "--epochs", 8, "--quiet", *flags)
    assert in_phase(bpfis.load(path), events()) > 0.7

    critic().save(path)
    lists = pd.read_csv(io.StringIO(run("recommend", path, "--user", 0, "--rank-by", "score")))
    assert lists["item"].tolist() == critic().recommend(0, rank_by="score")["item"].tolist()
    assert "p_5" in run("predict", path, table, "--probabilities")


def test_a_newcomer_hears_of_what_has_risen_with_no_validation_rows():
    """Items 0 to 9 were the hits for most of the time, and 10 to 19 are now."""
    random, user = np.random.default_rng(0), np.arange(300).repeat(8)
    hit = 10 * (user >= 220) + random.integers(10, size=len(user))
    item = np.where(random.random(len(user)) < 0.7, hit, random.integers(20, 80, len(user)))
    rows = pd.DataFrame({"user": user, "item": item, "timestamp": 1e9 + np.arange(len(user)) * 600})
    best = bpfis.Recommender(k=4, progress=False).fit(rows).recommend("new", 5, reasons=True)
    assert best["item"].between(10, 19).all() and set(best["reason"]) == {"on the rise"}

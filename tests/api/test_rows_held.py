"""After any sequence of updates, a model holds the rows that one fit to them all would hold."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from offers import survey

import bpfis
from bpfis.serving.kinds.table import kind_of

SHORT = {"k": 2, "epochs": 1, "refine": None, "progress": False, "device": "cpu"}
START = 1.7e9


def table(kind, seed):
    """Some rows, in which the earlier seldom repeat; and how to read them."""
    random, size = np.random.default_rng(seed), 150
    if kind == "choice sets":
        return survey(6, 5), {"choice_set": "task"}
    item = np.where(
        np.arange(size) < 60, random.integers(200, size=size), random.integers(8, size=size)
    )
    rows = pd.DataFrame({"user": random.integers(6, size=size), "item": item})
    rows["timestamp"] = START + 86_400 * random.integers(40, size=size)
    if kind == "ratings":  # the lowest levels come late
        rows["rating"] = random.integers(np.where(np.arange(size) < 100, 3, 1), 6)
        rows["mood"] = random.choice(["calm", "tense"], size)
    elif kind == "clicks":
        rows["click"] = random.integers(2, size=size)
    elif "weights" in kind:
        rows["plays"] = random.integers(1, 9, size)
    rows = rows.drop(columns=["timestamp"] * ("untimed" in kind))
    return rows, {"weight": "plays"} if "weights" in kind else {}


def held(model):
    fit = model._fit
    rows = fit.tensorizer.rows(fit.encoding, fit.posterior.rows)
    found = {"user": model.users[rows.user], "item": model.items[rows.item]}
    found |= {n: x for n in ("time", "weight", "label") if (x := getattr(rows, n)) is not None}
    if rows.response is not None:
        found["response"] = fit.tensorizer.in_units(rows.response)
    if "mood" in set(model.features["column"]):
        found["calm"] = rows.context.toarray()[:, fit.encoding.features["name"] == "calm"][:, 0]
    return pd.DataFrame(found).sort_values(list(found), ignore_index=True)


@pytest.mark.parametrize(
    "kind", ["ratings", "clicks", "log", "untimed", "weights", "untimed weights", "choice sets"]
)
@settings(max_examples=4)
@given(
    seed=st.integers(0, 999),
    steps=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=3),
)
def test_updates_hold_the_rows_of_one_fit(kind, seed, steps, tmp_path_factory):
    rows, reading = table(kind, seed)
    unit = rows.groupby(["respondent", "task"]).ngroup() if "task" in rows else rows.index
    first = int(0.4 * unit.max())
    part = np.digitize(unit, np.linspace(first, unit.max() + 1, len(steps) + 1))
    model, sent = bpfis.Recommender(**SHORT).fit(rows[part == 0], **reading), [rows[part == 0]]
    for number, (folds, replayed) in enumerate(steps, 1):
        for _ in range(1 + replayed):
            sent.append(rows[part == number])
            model.fold_in(sent[-1]) if folds and kind != "ratings" else model.update(sent[-1])
        model.save(path := tmp_path_factory.mktemp("held") / "model")
        model = bpfis.load(path, device="cpu")
    once = bpfis.Recommender(**SHORT).fit(pd.concat(sent, ignore_index=True), **reading)
    pd.testing.assert_frame_equal(held(model.update()), held(once))
    assert model._fit.tensorizer.levels == once._fit.tensorizer.levels
    assert kind_of(model._fit).scored is kind_of(once._fit).scored


def stars(low):
    random = np.random.default_rng(0)
    user, item = (x.ravel() for x in np.indices((20, 25)))
    rating = np.clip(
        np.round(4 + random.normal(size=25)[item] / 2 + random.normal(size=500) / 2), low, 5
    )
    return pd.DataFrame({"user": user, "item": item, "rating": rating, "timestamp": START + item})


@pytest.mark.parametrize("call", ["fold_in", "update"])
def test_an_older_rating_does_not_replace_a_newer(call):
    rows = stars(3)
    model, older = bpfis.Recommender(**SHORT).fit(rows), rows[rows["rating"] == 5]
    before = held(model)
    getattr(model, call)(older.assign(rating=3, timestamp=START - 3e7))
    pd.testing.assert_frame_equal(held(model), before)
    getattr(model, call)(older.assign(rating=3, timestamp=START + 3e7))
    assert held(model)["response"].max() == 4


@pytest.mark.slow
def test_a_new_level_is_learned_by_an_update_and_refused_by_fold_in():
    model = bpfis.Recommender(progress=False).fit(stars(3))
    harsh = stars(3).query("user == 0").assign(user=99, rating=1)
    with pytest.raises(bpfis.DataError, match="row 0: rating is '1', beyond the model's levels"):
        model.fold_in(harsh)
    assert model.update(harsh).predict(harsh)["mean"].mean() < 1.6


def test_times_under_another_name_are_matched_and_none_at_all_are_refused():
    rows = table("log", 0)[0]
    once = held(bpfis.Recommender(**SHORT).fit(rows))
    for name in ("date", "bought"):
        model = bpfis.Recommender(**SHORT).fit(rows[:110])
        model.update(rows[110:].rename(columns={"timestamp": name}))
        pd.testing.assert_frame_equal(held(model), once)
    with pytest.raises(bpfis.DataError, match=r"again for this user .* 'timestamp'"):
        model.update(rows[110:].drop(columns="timestamp"))


def test_a_choice_that_is_made_again_in_another_set_counts_again():
    rows = survey(6, 5)
    model = bpfis.Recommender(**SHORT).fit(rows, choice_set="task")
    assert len(held(model.update(rows))) == len(rows)
    assert len(held(model.update(rows.assign(task=rows["task"] + 1000)))) == 2 * len(rows)

"""What every system promises, whatever its prior, its network or its likelihood."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pytest
from worlds import QUICK, SHORT_CHAINS, Heavy, PerPair, Pooled, fit, world

import bpfis
from bpfis.analysis.baselines import tuned_biases
from bpfis.model.names import SYSTEMS as MODELS
from bpfis.settings import Settings

DEFAULTS = {"k": None, "epochs": None, "sweeps": None, "min_support": Settings.min_support}
FEEDBACK = ("ratings", "clicks", "implicit")
COIN_PAIRS = bpfis.Heredity(none="off", some="off", all="coin")
# Each system meets one kind of feedback, and the real defaults meet every kind.
CASES = [
    *((feedback, DEFAULTS) for feedback in ("stars", "implicit")),
    ("clicks", {}),
    *((FEEDBACK[n % 3], {"model": name}) for n, name in enumerate(MODELS) if name != "bp-fm"),
    ("ratings", {"preset": "paper"}),
    ("ratings", {"heredity": "strong"}),
    ("ratings", {"refine": "gibbs", "sweeps": 10}),
    ("implicit", {"slab": "personal"}),
]
RARER_CASES = [
    *((feedback, DEFAULTS) for feedback in ("ratings", "clicks")),
    ("implicit", {"preset": "paper", "model": "bp-nfm", "epochs": 50}),
    ("implicit", {"model": "bp-nfm", "heredity": "strong", "history": False}),
    ("clicks", {"heredity": "none"}),
    ("ratings", {"heredity": COIN_PAIRS}),
    ("implicit", {"pairs": "pooled"}),
    ("ratings", {"order": 3}),
    *((feedback, {"population": False}) for feedback in FEEDBACK),
    ("ratings", {"slab": "independent"}),
    ("clicks", {"groups": 2}),
    ("ratings", {"segments": "town"}),
    ("ratings", {"groups": 2, "share_selections": True}),
    ("implicit", {"segments": "town", "share_selections": True}),
    ("ratings", {"learn_rates": "feature"}),
    ("ratings", {"model": "pfm", "refine": "gibbs", "sweeps": 10}),
    ("clicks", {"slab": Heavy()}),
    *((feedback, {"slab": "personal"}) for feedback in ("ratings", "clicks")),
    ("ratings", {"slab": "personal", "refine": "gibbs", "sweeps": 10, "order": 3}),
    ("ratings", {"interaction": Pooled}),
    ("clicks", {"interaction": PerPair}),
]
EPOCHS = 15


@dataclass
class System:
    feedback: str
    settings: dict

    def interaction(self):
        return self.settings["interaction"]() if "interaction" in self.settings else None

    def fit(self, epochs):
        own = {"interaction": self.interaction(), "epochs": epochs}
        own |= {"sweeps": QUICK["sweeps"]} if epochs == 1 and self.settings is DEFAULTS else {}
        return fit(self.feedback, **self.settings | own)

    @cached_property
    def model(self):
        return self.fit(self.settings.get("epochs", EPOCHS))

    @property
    def world(self):
        return world(self.feedback)

    def loss(self, model, rows):
        """Squared error; or, for choices, the share of items that outrank the chosen one."""
        if self.feedback != "implicit":
            return ((model.predict(rows)["mean"] - rows.iloc[:, 2]) ** 2).mean()
        scores = model.scores(rows["user"])
        chosen = scores[np.arange(len(rows)), model.items.get_indexer(rows["item"])]
        return (scores >= chosen[:, None]).mean()


def _name(case):
    if case[1] is DEFAULTS:
        return f"{case[0]}-defaults"
    parts = (f"{key}={getattr(v, '__name__', getattr(v, 'name', v))}" for key, v in case[1].items())
    return "-".join([case[0], *parts])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, marks=[*marks, *[SHORT_CHAINS] * (case[1] is not DEFAULTS)])
        for cases, marks in ((CASES, []), (RARER_CASES, [pytest.mark.slow]))
        for case in cases
    ],
    ids=_name,
)
def system(request):
    return System(*request.param)


def test_it_learns(system, request):
    """It beats users' and items' biases, or for choices popularity."""
    train, test = system.world.train, system.world.test
    if system.feedback == "implicit":
        counts = train["item"].value_counts().reindex(system.model.items, fill_value=0)
        baseline = (counts.to_numpy() >= counts[test["item"]].to_numpy()[:, None]).mean()
    else:
        train, test = (rows.set_axis(["user", "item", "rating"], axis=1) for rows in (train, test))
        baseline = ((tuned_biases(train, test).predict(test) - test["rating"]) ** 2).mean()
    if "preset" in system.settings and system.feedback == "ratings":
        assert system.loss(system.model, test) < 0.95 * test["rating"].var()
        request.applymarker(pytest.mark.xfail(reason="the preset is below these", strict=True))
    assert system.loss(system.model, test) < baseline


@pytest.mark.parametrize("user", [3, "stranger"])
def test_its_answers_agree(system, user):
    model = system.model
    scores = pd.Series(model.scores(user)[0], model.items)
    seen = system.world.train.query("user == @user")["item"]
    by_score, best = model.recommend(user, 5, rank_by="score"), model.recommend(user, 5)
    np.testing.assert_allclose(by_score["score"], scores.drop(seen).nlargest(5), atol=1e-4)
    order = pd.Series(model.scores(user, rank_by="auto")[0], model.items).drop(seen)
    np.testing.assert_allclose(best.get("chance", best["score"]), order.nlargest(5), atol=1e-4)
    np.testing.assert_allclose(best["score"], scores[best["item"]], atol=1e-4)
    assert (best["known_user"] == (user == 3)).all()
    assert len(model.recommend(user, 5, thompson=True, seed=0)) == 5

    predicted = model.predict(pd.DataFrame({"user": user, "item": model.items}))
    width = predicted["upper"] - predicted["lower"]  # one level of stars can hold 90%
    assert (width >= 0 if system.feedback == "stars" else width > 0).all() and width.any()
    ends = predicted[["lower", "upper"]]
    middle = (np.log(ends / (1 - ends)) if system.feedback == "clicks" else ends).mean(axis=1)
    middle = predicted["mean"] if system.feedback == "stars" else middle
    np.testing.assert_allclose(middle, scores, atol=1e-3)

    terms = model.explain(user, 0)
    assert terms["contribution"].sum() == pytest.approx(scores[0], abs=1e-3)
    assert terms["probability"].dropna().between(0, 1).all()


def test_its_selections_are_probabilities_that_explain_repeats(system):
    model = system.model
    features, terms = model.inclusion(3), model.explain(3, 0).set_index("term")
    assert features["probability"].between(0, 1).all() and features["effect"].notna().all()
    assert (features["matters"] <= features["probability"] + 1e-6).all()
    told = terms["probability"].dropna()
    shared = features.set_index("feature")["probability"].reindex(told.index).dropna()
    np.testing.assert_allclose(told[shared.index], shared, atol=1e-5)
    if system.settings.get("model") != "linear":
        assert len(model.pair_inclusion(3))
        among = model.pair_inclusion(3, features=["war", "love", "space"])
        assert len(among) == 3 and among["probability"].between(0, 1).all()
    assert model.membership(3)["probability"].sum() == pytest.approx(1, abs=1e-4)
    assert model.rates()["rate"].between(0, 1).all()


def test_it_is_the_same_after_loading(system, tmp_path):
    model, test = system.model, system.world.test.head(20)
    model.save(tmp_path / "model")
    loaded = bpfis.load(
        tmp_path / "model", device="cpu", interaction=system.interaction(), slab=Heavy()
    )
    assert loaded.settings == model.settings
    pd.testing.assert_frame_equal(loaded.predict(test), model.predict(test), check_exact=True)
    pd.testing.assert_frame_equal(loaded.inclusion(3), model.inclusion(3), check_exact=True)


def test_folding_in_helps_the_newcomer_and_nobody_else(system):
    before, rows = system.model, system.world.newcomer
    after = copy(before).fold_in(rows)
    assert system.loss(after, rows) < system.loss(before, rows)
    np.testing.assert_allclose(after.scores(before.users), before.scores(before.users), atol=1e-5)
    user = rows["user"].iloc[0]
    total = after.explain(user, 0)["contribution"].sum()
    assert total == pytest.approx(after.scores(user, 0).item(), abs=1e-3)


def test_a_seed_repeats_exactly(system):
    first, second = system.fit(1), system.fit(1)
    np.testing.assert_array_equal(first.scores([1, 2]), second.scores([1, 2]))


@pytest.mark.slow
def test_an_update_takes_new_users_items_and_categories_and_spares_the_old_model(system, tmp_path):
    before, test = system.model, system.world.test
    rows = system.world.newcomer
    rows = pd.concat([rows, test.head(6).assign(item=500)])
    items = pd.DataFrame({"item": [500], "tags": [["war", "ants"]]})
    scores = before.scores([1, 2])
    if "preset" in system.settings:
        with pytest.warns(UserWarning, match="no feature for: tags='ants'"):
            after = copy(before).update(rows, items)
    else:
        after = copy(before).update(rows, items)
        assert "ants" in set(after.explain(1, 500)["term"])
    assert system.loss(after, rows[:-6]) < system.loss(before, rows[:-6])
    assert system.loss(after, test) < 1.25 * system.loss(before, test)
    np.testing.assert_array_equal(before.scores([1, 2]), scores)
    after.save(tmp_path / "model")
    loaded = bpfis.load(tmp_path / "model", interaction=system.interaction(), slab=Heavy())
    np.testing.assert_allclose(loaded.scores([1, 24]), after.scores([1, 24]), atol=1e-5)
    assert loaded.inclusion(24)["probability"].between(0, 1).all()


def test_it_serves_without_its_responses(system, tmp_path):
    system.model.save(tmp_path / "model", serving=True)
    bare = bpfis.load(tmp_path / "model", interaction=system.interaction(), slab=Heavy())
    test = system.world.test.head(9)
    pd.testing.assert_frame_equal(bare.predict(test), system.model.predict(test))
    assert bare.explain(3, 0)["contribution"].sum() == pytest.approx(bare.scores(3, 0), abs=1e-3)
    assert bare.recommend([3, "stranger"], 2, reasons=True)["reason"].str.len().min() > 10
    assert len(bare.audience(0, 3)) == 3
    personal = system.settings.get("model") != "linear" or system.feedback != "clicks"
    assert len(bare.similar_items(0, 3)) == len(bare.similar_users(1, 3)) == 3 * personal
    assert bare.vectors()[0].attrs["top_10_in_10"] > 0.9


@pytest.mark.slow
def test_it_forgets_users_and_the_others_keep_their_own(system, tmp_path):
    before, others = system.model, [0, 4, 22]
    copy(before).forget([3, 23]).save(tmp_path / "model")
    parts = {
        n: system.settings[n] for n in ["slab"] if not isinstance(system.settings.get(n, ""), str)
    }
    after = bpfis.load(tmp_path / "model", interaction=system.interaction(), **parts)
    assert after.users.tolist() == before.users.drop([3, 23]).tolist()
    np.testing.assert_array_equal(after.scores(3), after.scores("stranger"))
    kept = system.world.train.query("user not in (3, 23)")
    assert len(after._fit.posterior.rows) == len(kept)
    for user in others:  # item-to-item weights are solved again, and so they move
        own = (m.explain(user, 0).set_index("term") for m in (before, after))
        old, new = (x.loc[~x["kind"].isin(["history", "trend"]), "contribution"] for x in own)
        np.testing.assert_allclose(new.sum(), old.sum(), atol=1e-3)
    returning = system.world.train.query("user == 3")
    assert after.update(returning).recommend(3, 2)["known_user"].all()

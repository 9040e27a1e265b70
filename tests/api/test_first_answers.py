"""What is sampled to answer for one user, and what a fold-in makes us sample again."""

import numpy as np
import pandas as pd
import pytest
from worlds import SHORT_CHAINS, fit, world

import bpfis
from bpfis.analysis.tables.selections import TOTALS
from bpfis.fitting import folding
from bpfis.inference import summary

pytestmark = pytest.mark.slow


@pytest.fixture
def sampled(monkeypatch):
    """The users of each block that takes steps for its tables."""
    runs, alone = [], summary.Alone

    def watched(posterior, users, *more, **options):
        runs.append(users.tolist())
        return alone(posterior, users, *more, **options)

    monkeypatch.setattr(summary, "Alone", watched)
    return runs


def assert_unmoved(one, other):
    """Effects on the scores are averaged over all rows, which the new ones have joined."""
    pd.testing.assert_frame_equal(one.drop(columns=TOTALS), other.drop(columns=TOTALS))
    pd.testing.assert_frame_equal(one[TOTALS], other[TOTALS], atol=0.01)


@SHORT_CHAINS
def test_after_full_chains_only_a_user_with_new_rows_is_sampled(sampled, tmp_path):
    model = fit()
    before = model.inclusion()
    model.fold_in(world().test.query("user == 3")).save(tmp_path / "model")
    after = bpfis.load(tmp_path / "model").inclusion()
    assert sampled == [[3]]
    assert_unmoved(before.query("user != 3"), after.query("user != 3"))
    assert after.query("user == 3")["rows"].sum() > before.query("user == 3")["rows"].sum()


def test_someone_elses_fold_in_does_not_sample_a_user_again(sampled):
    model = fit(refine=None)
    before, runs = model.inclusion([2, 3], sweeps=4), len(sampled)
    model.fold_in(world().test.query("user == 3"))
    assert_unmoved(model.inclusion(2, sweeps=4), before.query("user == 2"))
    assert len(sampled) == runs
    assert model.inclusion(3, sweeps=4)["rows"].sum() > before.query("user == 3")["rows"].sum()


@SHORT_CHAINS
def test_new_features_of_a_known_item_are_not_answered_from_memory():
    model = fit()
    before = model.inclusion()["rows"].sum()
    model.fold_in(item_features=pd.DataFrame({"item": [0], "tags": [["war"]]}))
    assert model.inclusion()["rows"].sum() == before - 4 * (world().train["item"] == 0).sum()


def heavy_user(rows):
    """User 11 rates very many items, each 1 above the others' level."""
    items = pd.DataFrame({"item": range(rows), "tags": np.resize(["war", "love", "song"], rows)})
    random = np.random.default_rng(0)
    light = pd.DataFrame({"user": np.arange(23).repeat(20), "item": np.tile(range(20), 23)})
    table = pd.concat([light.query("user != 11"), pd.DataFrame({"user": 11, "item": range(rows)})])
    table["rating"] = (table["user"] == 11) + random.normal(0, 0.5, len(table))
    return table.sort_values("user"), items


def test_a_heavy_neighbour_is_not_sampled_for_anothers_answer(sampled):
    model = bpfis.Recommender(k=2, epochs=2, refine=None, progress=False).fit(*heavy_user(3000))
    model.inclusion([10, 12], sweeps=1)
    assert sampled and not any(11 in users for users in sampled)


@pytest.mark.parametrize("settings", [{"refine": None, "epochs": 30}, {"sweeps": 20}], ids=str)
def test_a_heavy_users_rows_are_read_again_only_when_they_have_grown(settings, monkeypatch):
    monkeypatch.setattr(folding, "HEAVY", 500)
    rows, items = heavy_user(1030)
    late, moves = rows["item"] >= 1000, []
    settings = settings | {"heavy_tails": False}  # so that the shift is a plain mean
    for growth in (3, 1.0001):
        monkeypatch.setattr(folding, "GROWTH", growth)
        model = bpfis.Recommender(k=2, progress=False, history=False, who_rated=False, **settings)
        before = model.fit(rows[~late], items).scores(11).mean()
        moves.append(model.fold_in(rows[late].assign(rating=3.0)).scores(11).mean() - before)
        assert model.recommend(11).empty  # the rows are kept either way
    # Thirty rows of 1,030 that are 2 above the rest.
    assert moves == pytest.approx([0, 2 * 30 / 1030], abs=0.02)

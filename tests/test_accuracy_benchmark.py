"""The benchmark's own code. The libraries that it compares are never imported here."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from bpfis.data.datasets import Dataset

TASTE = np.random.default_rng(0).random((20, 150))
LIKED = pd.DataFrame(np.argwhere(TASTE > 0.8), columns=["user", "item"])
ITEMS = pd.DataFrame({"item": range(150), "title": "", "genres": [["a", "b"], []] * 75})


@pytest.fixture
def accuracy(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    module = importlib.import_module("accuracy")
    data = Dataset("toy", "toy", LIKED.assign(rating=4.0), ITEMS, tags=LIKED.assign(tag="seen"))
    monkeypatch.setattr(module.datasets, "load", lambda name: data)
    yield module
    module.prepare.cache_clear()


def test_ease_equals_its_item_by_item_form(accuracy):
    x = (TASTE > 0.8).astype(float)
    inverse = np.linalg.inv(x.T @ x + 5 * np.eye(150))
    expected = x @ (np.eye(150) - inverse / np.diag(inverse))
    scorer = accuracy.peers.ease(accuracy.Problem(LIKED, LIKED[:0], ITEMS, None), 0, penalty=5)
    assert scorer(range(20), range(150)) == approx(expected, abs=1e-5)
    assert not scorer([99], range(150)).any()


def test_recent_ease_halves_old_rows_and_gives_new_users_what_is_recent(accuracy):
    x, rows = (TASTE > 0.8).astype(float), LIKED.assign(timestamp=LIKED["item"])
    inverse = np.linalg.inv(x.T @ x + 5 * np.eye(150))
    later = x[:, ::-1].cumsum(1)[:, ::-1] - 1
    expected = (x * 0.5 ** (later / 3)) @ (np.eye(150) - inverse / np.diag(inverse))
    problem = accuracy.Problem(rows, rows[:0], ITEMS, None)
    scorer = accuracy.peers.recent_ease(problem, 0, penalty=5, half_life=3, share=0.1)
    assert scorer(range(20), range(150)) == approx(expected, abs=1e-4)
    new = scorer([99], range(150))[0]
    assert not new[:120].any() and new[140:] == approx(x.sum(0)[140:])


def test_fields_line_up_with_their_ids(accuracy):
    ids, genres = accuracy.Problem(LIKED, LIKED[:0], ITEMS[::-1], None).fields("item")
    assert ids.shape == (150, 150)
    assert genres[:2].toarray().tolist() == [[0, 0], [1, 1]]


def test_noise_adds_ten_distinct_tags(accuracy):
    tags = accuracy.with_noise(ITEMS.assign(tags=[["real"]] * 150), 0)["tags"]
    assert {(row[0], len(set(row))) for row in tags} == {("real", 11)}


@pytest.mark.parametrize(
    ("values", "peak", "found"),
    [((10, 30), 270, 270), ((10, 30), 1, 1), ((0.2, 0.5), 0.94, 0.941), ((0.9, 1), 2, 1)],
)
def test_tuning_goes_past_the_edge_of_a_grid(accuracy, values, peak, found):
    grid = accuracy.peers.grid(x=values, flag=(False, True))
    best = accuracy.best_of(grid, lambda one: one["flag"] - abs(np.log(one["x"] / peak)))
    assert best == {"x": found, "flag": True}


def test_a_run_tunes_once_and_resumes(accuracy, monkeypatch, tmp_path, capsys):
    fits = []

    def fit(problem, seed, sign):
        fits.append((seed, sign))
        return lambda users, items: sign * TASTE[np.ix_(users, items)]

    tasks = ["ranking", "noise-ranking"]
    system = accuracy.System(fit, [{"sign": -1}, {"sign": 1}], tasks)
    monkeypatch.setitem(accuracy.SYSTEMS, "oracle", system)
    command = ["noise", "--systems", "oracle", "--out", str(tmp_path)]
    accuracy.main(command)
    assert fits == [(0, -1), (0, 1), (1, 1), (2, 1)] * 2
    printed = capsys.readouterr().out
    assert "1.0000 ±0.0000" in printed and "+0.0%" in printed

    fits.clear()
    (tmp_path / "ranking" / "movielens" / "leave-one-out" / "oracle" / "seed-1.parquet").unlink()
    accuracy.main(command)
    assert fits == [(1, 1)]
    assert capsys.readouterr().out == printed


def test_lists_are_judged_on_liked_rows_and_count_disliked_ones(accuracy, monkeypatch):
    rated = LIKED.assign(rating=np.where(LIKED["item"] % 2, 5.0, 1.0))
    data = Dataset("toy", "toy", rated, ITEMS, tags=LIKED.assign(tag="seen"))
    monkeypatch.setattr(accuracy.datasets, "load", lambda name: data)
    task = accuracy.Task("lists", "movielens", "random")
    test = accuracy.prepare(task, 0)[1].test
    result = accuracy.score(task, lambda users, items: TASTE[np.ix_(users, items)], 0, "test")
    assert len(result) == (test["rating"] == 5).sum()
    # Nobody has ten test rows, so this oracle lists them all.
    assert result["disliked_hits"].iloc[0] == (test["rating"] == 1).sum()

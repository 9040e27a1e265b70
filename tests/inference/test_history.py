"""The history's weights and settings, against plain loops and planted habits."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import Sparse
from bpfis.ranking.ease import Cooccurrence
from bpfis.ranking.history import History, HistorySettings, later_rows
from bpfis.ranking.tuning import _likeliest, set_aside

CHOSEN = np.random.default_rng(0).random((40, 9)) < 0.4


def rows_of(chosen):
    user, item = map(torch.tensor, chosen.nonzero())
    nothing, random = Sparse.empty(len(user), 0, user.device), np.random.default_rng(1)
    time, weight = torch.tensor(random.integers(1, 6, (2, len(user))), dtype=torch.float64)
    return Observations(user, item, nothing, nothing, time=time, weight=weight)


ROWS = rows_of(CHOSEN)
EASE = Cooccurrence.of(ROWS, int(ROWS.item.max()) + 1).solved(5.0, 0.2)
TUNED = HistorySettings(
    3.0, 5.0, 0.2, half_life=2.0, power=0.5, trend=0.7, trend_half_life=2.0, now=5.0
)


@pytest.mark.parametrize("chosen", [CHOSEN, CHOSEN.T], ids=["many users", "few users"])
def test_weights_are_each_item_s_ridge_regression_on_the_others(chosen):
    chosen = chosen[:, chosen.sum(0) > 1]
    counts = Cooccurrence.of(rows_of(chosen), chosen.shape[1])
    assert (counts.both is None) == (len(chosen) == 9)
    for target, found in enumerate(counts.solved(5.0, 0.2).weights.dense):
        others = np.delete(chosen, target, 1).astype(float)
        gram = others.T @ others + np.diag(5 + 0.2 * others.sum(0))
        ridge = np.linalg.solve(gram, others.T @ chosen[:, target])
        np.testing.assert_allclose(found, np.insert(ridge, target, 0), rtol=1e-3, atol=1e-5)


def test_transitions_add_what_came_soon_after():
    follows, weights = np.zeros((9, 9)), 0.5 ** (np.arange(8) / 2)
    for user in range(40):
        mine = ROWS.user == user
        own = list(zip(ROWS.time[mine].tolist(), ROWS.item[mine].tolist(), strict=True))
        for (a, (then, first)), (b, (time, second)) in combinations(enumerate(sorted(own)), 2):
            follows[second, first] += (time > then) * weights[b - a - 1] / weights.sum()
    scale = np.sqrt(CHOSEN.sum(0) + 10)
    found = Cooccurrence.of(ROWS, 9, ordered=True).solved(5.0, 0.2, 3.0).weights.dense
    expected = EASE.weights.dense.numpy() + 3 * follows / np.outer(scale, scale)
    np.testing.assert_allclose(found, expected, atol=5e-4)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), max_size=20))
def test_later_rows_counts_a_user_s_strictly_later_ones(rows):
    rows.sort(key=lambda row: row[0])
    user, time = torch.tensor(rows, dtype=torch.long).reshape(-1, 2).T.contiguous()
    expected = [sum(u == other and t < then for other, then in rows) for u, t in rows]
    assert later_rows(user, time).tolist() == expected


def test_scores_equal_the_formula():
    user, item, time, weight = (x.numpy() for x in (ROWS.user, ROWS.item, ROWS.time, ROWS.weight))
    kept = 0.5 ** ((5 - time) / 2)
    rise = np.log((np.bincount(item, kept) / kept.mean() + 3) / (np.bincount(item) + 3))
    history, users = History.of(EASE, TUNED, ROWS, 9), torch.tensor([0, 7, -1])
    found = history.grid_scores(ROWS, users, torch.arange(9))
    for column, who in enumerate([0, 7]):
        mine = user == who
        later = (time[mine] > time[mine][:, None]).sum(1)
        strength = (weight[mine] / np.exp(np.log(weight[mine]).mean())) ** 0.5
        counts = (0.05 + 0.95 * 0.5 ** (later / 2)) * strength
        pull = EASE.weights.dense.numpy()[:, item[mine]] @ counts
        expected = 3 * pull + 0.7 * kept[mine].max() * rise
        np.testing.assert_allclose(found[:, column], expected, atol=1e-5)
    np.testing.assert_allclose(found[:, 2], 0.7 * rise, atol=1e-5)
    asked = replace(ROWS.between(0, 3), user=users, item=torch.tensor([4, 2, 8]))
    np.testing.assert_allclose(history.row_scores(asked, ROWS), found[[4, 2, 8], [0, 1, 2]], 1e-4)


def test_the_chances_of_a_user_s_unseen_items_add_up_to_one():
    history = History.of(EASE, replace(TUNED, sharpness=1.3), ROWS, 9)
    # Two items have come since the fit.
    chances = history.log_choose(ROWS, torch.arange(40), torch.arange(11), 11).exp().T.numpy()
    unseen = np.pad(~CHOSEN, ((0, 0), (0, 2)), constant_values=True)
    assert (chances * unseen).sum(1) == pytest.approx(1, abs=1e-5)
    assert ((chances > 0) & (chances < 1)).all()


@pytest.mark.parametrize("spread", [0.7, 3.0, 12.0, 80.0])
def test_the_sharpness_undoes_any_spread_of_the_scores(spread):
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(50, 4000, generator=rng)
    chosen = torch.multinomial(logits.softmax(0).T, 1, generator=rng).T
    found = _likeliest(spread * logits, chosen, torch.ones(4000))
    assert found * spread == pytest.approx(1, rel=0.2)


def test_users_give_up_one_of_their_latest_rows():
    rows = rows_of(np.random.default_rng(0).random((200, 100)) < 0.3)
    kept, held = set_aside(rows, 0)
    assert len(kept) + len(held) == len(rows) and len(held.user.unique()) == len(held) > 100
    assert not torch.isin(held.user * 100 + held.item, kept.user * 100 + kept.item).any()
    for user, time in zip(held.user, held.time, strict=True):
        assert time == rows.time[rows.user == user].max()
    assert not len(set_aside(ROWS, 0)[1])

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfis.data.errors import DataError
from bpfis.data.splits import (
    PROTOCOLS,
    by_time,
    cold_items,
    cold_users,
    leave_one_out,
    random_split,
)

GRID = [(user, item) for user in range(10) for item in range(10)]


def log(pairs):
    frame = pd.DataFrame(pairs, columns=["user", "item"])
    return frame.assign(timestamp=np.arange(len(frame)))


def parts(split):
    return split.train, split.validation, split.test


def pairs_of(frame):
    return set(zip(frame["user"], frame["item"], strict=True))


@pytest.mark.parametrize("protocol", [name for name in PROTOCOLS if name != "next-occasion"])
@given(extra=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12))), seed=st.integers(0, 99))
def test_every_pair_lands_in_exactly_one_part(protocol, extra, seed):
    frame = log(GRID + extra)
    split = PROTOCOLS[protocol](frame, seed)
    landed = [pair for part in parts(split) for pair in pairs_of(part)]
    assert sorted(landed) == sorted(pairs_of(frame))
    if protocol != "time":
        pd.testing.assert_frame_equal(pd.concat([split.train, split.held_out]).sort_index(), frame)


@pytest.mark.parametrize("protocol", ["random", "leave-one-out", "cold-items", "cold-users"])
def test_the_seed_decides_and_row_order_does_not(protocol):
    frame = log([(f"u{user}", f"i{item}") for user, item in GRID])
    shuffled = frame.sample(frac=1, random_state=0)
    held = [pairs_of(PROTOCOLS[protocol](frame, seed).held_out) for seed in (0, 1)]
    assert pairs_of(PROTOCOLS[protocol](shuffled, 0).held_out) == held[0] != held[1]


def test_random_split_has_the_requested_sizes():
    assert list(map(len, parts(random_split(log(GRID), 0)))) == [80, 10, 10]
    assert list(map(len, parts(random_split(log(GRID), 0, validation=0, test=0.3)))) == [70, 0, 30]


def test_leave_one_out_spares_users_with_too_few_items():
    split = leave_one_out(log([*GRID, (10, 0), (10, 1), (10, 1), (11, 0), (11, 1), (11, 2)]), 0)
    assert list(split.test["user"]) == list(split.validation["user"]) == [*range(10), 11]


def test_time_split_keeps_the_future_out_of_training():
    split = by_time(log([*GRID, (0, 0)]).sample(frac=1, random_state=0))
    periods = [sorted(part["timestamp"]) for part in parts(split)]
    assert periods == [list(range(80)), list(range(80, 90)), list(range(90, 100))]


@pytest.mark.parametrize(("divide", "column"), [(cold_items, "item"), (cold_users, "user")])
def test_cold_splits_hold_out_whole_ids(divide, column):
    assert [part[column].nunique() for part in parts(divide(log(GRID), 3))] == [8, 1, 1]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: random_split(log([]), 0), "no rows"),
        (lambda: random_split(log(GRID[:2]), 0), "too few distinct pairs to split: 2"),
        (lambda: random_split(log(GRID), 0, 0.5, 0.5), "add up to less than 1"),
        (lambda: random_split(log([*GRID, (None, 1)]), 0), "row 100 has no user"),
        (lambda: random_split(log(GRID).drop(columns="item"), 0), "column named 'item'"),
        (lambda: leave_one_out(log(GRID[:2]), 0), "at least 3 distinct items"),
        (lambda: by_time(log(GRID).drop(columns="timestamp")), "needs a 'timestamp' column"),
        (lambda: by_time(log(GRID).assign(timestamp=7)), "share a timestamp"),
    ],
)
def test_impossible_splits_say_why(attempt, message):
    with pytest.raises(DataError, match=message):
        attempt()


def test_last_item_holds_out_each_user_s_latest_two():
    rows = pd.DataFrame(
        {
            "user": [1, 1, 1, 1, 1, 2, 2],
            "item": [*"abcda", *"ab"],
            "timestamp": [1, 4, 3, 2, 9, 1, 2],
        }
    )
    split = PROTOCOLS["last-item"](rows, 0)
    assert (split.test["item"].tolist(), split.validation["item"].tolist()) == (["b"], ["c"])
    assert split.train.index.tolist() == [0, 3, 4, 5, 6]
    with pytest.raises(DataError, match="timestamp"):
        PROTOCOLS["last-item"](rows.drop(columns="timestamp"), 0)

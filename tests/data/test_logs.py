"""Columns that order a log's baskets, or only keep its books; and a basket's scattered times."""

import numpy as np
import pandas as pd
import pytest

from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError


def orders():
    random, rows = np.random.default_rng(0), []
    for user in range(20):
        for visit in range(1, 9):
            basket = random.choice(12, random.integers(2, 7), replace=False)
            rows += [(user, item, visit, slot) for slot, item in enumerate(basket, 1)]
    rows = pd.DataFrame(rows, columns=["user", "item", "visit", "slot"])
    rows["receipt"] = random.permutation(9000)[rows["user"] * 9 + rows["visit"]]
    return rows.assign(again=1 * rows.duplicated(["user", "item"]))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_counter_of_baskets_is_the_time_and_bookkeeping_is_no_response(mixed):
    table = orders().sample(frac=1, random_state=0) if mixed else orders()
    encoding, rows = Encoding.fit(table)
    assert encoding.feedback.repeats and rows.time.tolist() == table["visit"].tolist()


def test_one_blank_does_not_hide_the_counter():
    table = orders()[["user", "item", "visit"]].astype({"visit": float})
    table.loc[5, "visit"] = np.nan
    assert Encoding.fit(table)[0].time == "visit"


def test_baskets_in_no_known_order_are_refused_until_that_is_settled():
    table = orders().drop(columns="visit")
    with pytest.raises(DataError, match="if receipt rises with time, pass `time='receipt'`"):
        Encoding.fit(table)
    encoding, rows = Encoding.fit(table, kinds={"receipt": "ignored"})
    assert encoding.feedback.repeats and rows.time is None


def test_real_opinions_in_a_log_are_still_asked_about_in_one_error():
    table, random = orders(), np.random.default_rng(1)
    table["fun"], table["kept"] = (random.integers(*x, len(table)) for x in ((1, 6), (0, 2)))
    with pytest.raises(DataError, match="fun or kept looks like a response"):
        Encoding.fit(table)


def test_rows_that_are_seconds_apart_are_one_basket_unless_items_recur_in_them():
    table = orders().eval("timestamp = 1.7e9 + 1e5 * visit + 4 * slot")
    rows = Encoding.fit(table[["user", "item", "timestamp"]])[1]
    assert (table.assign(time=rows.time).groupby(["user", "visit"])["time"].nunique() == 1).all()
    launches = table.assign(item=table["item"] % 2)[["user", "item", "timestamp"]]
    assert Encoding.fit(launches)[1].time.tolist() == table["timestamp"].tolist()

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")


def grid(**columns):
    """Ten users with ten items each. A list of cells is dealt out in turn."""
    frame = pd.DataFrame({"user": np.repeat(range(10), 10), "item": np.arange(100) % 13})
    return frame.assign(**{name: np.resize(cells, 100) for name, cells in columns.items()})


def reopened(encoding):
    meta, arrays = encoding.state()
    return Encoding.from_state(json.loads(json.dumps(meta, allow_nan=False)), arrays)


def test_a_response_that_is_always_1_is_implicit_feedback():
    encoding, rows = Encoding.fit(grid(rating=[1]))
    assert (encoding.feedback.name, rows.response, len(rows)) == ("choices", None, 100)
    assert Encoding.fit(grid(rating=[1]), feedback="ratings")[0].feedback.name == "ratings"


def test_any_other_constant_is_in_doubt():
    with pytest.raises(DataError, match=r"every rating is 5; .*likelihood='softmax'"):
        Encoding.fit(grid(rating=[5]))
    for feedback in ("ratings", "choices"):
        assert Encoding.fit(grid(rating=[5]), feedback=feedback)[0].feedback.name == feedback


@pytest.mark.parametrize("name", ["overall", "Feedback", "star_rating", "rating:float"])
def test_other_names_for_stars(name):
    encoding, rows = Encoding.fit(grid(**{name: [1, 5, 4]}))
    assert rows.response[:3].tolist() == [1, 5, 4]
    assert encoding.columns["note"][2] == "ratings from 1 to 5"


def test_feedback_in_words_is_no_response():
    assert Encoding.fit(grid(feedback=["fine", "late", "torn"]))[0].feedback.name == "choices"


@pytest.mark.parametrize(
    ("name", "cells"), [("Note", [1, 4.5, 3]), ("watched", [0, 1, 1]), ("rating_x", [20, 85, 60])]
)
def test_a_response_under_an_unknown_name_is_pointed_out(name, cells):
    frame = grid(**{name: cells})
    with pytest.raises(DataError, match=f"looks like a response; .*`response='{name}'`.*`kinds="):
        Encoding.fit(frame)
    assert Encoding.fit(frame, response=name)[1].response[:3].tolist() == cells
    for settled in ({"kinds": {name: "ignored"}}, {"context": name}, {"feedback": "choices"}):
        assert Encoding.fit(frame, **settled)[0].feedback.name == "choices"


def test_counts_and_calendars_are_not_taken_for_stars():
    frame = grid(Quantity=[1, 2, 3], weekday=[0, 3, 6], weight=[5, 80, 900])
    assert len(Encoding.fit(frame.assign(floor=frame["item"] % 3))[1]) == 100


@pytest.mark.parametrize(
    "cells",
    [
        [0, 0, 0, 0, 0, 2, 4, 5, 5, 4],
        [-1, 6, 7, 8, 9, 10, 3, 8, 8, 7],
        [9, 1, 2, 3, 4, 5, 3, 4, 4, 5],
        [99, 99, 99, 99, 99, 99, 1, 4, 7, 10],
        [-9, -2, -1, 0, 1, 2, 0, 1, 1, 2],
        [-99, 1, 2, 3, 4, 5, 3, 4, 4, 5],
        [999, 0, 12, 35, 50, 64, 71, 80, 93, 100],
    ],
)
def test_a_marker_for_unrated_is_pointed_out_and_can_be_left_out(cells):
    frame, marker = grid(rating=cells), cells[0]
    with pytest.raises(DataError, match=rf"row 0: rating is '{marker}', .*=\[{marker}\].*=\[\]"):
        Encoding.fit(frame)
    assert len(Encoding.fit(frame, unrated=[])[1]) == 100
    encoding, rows = Encoding.fit(frame, unrated=marker)
    assert rows.response.tolist() == [cell for cell in cells if cell != marker] * 10
    assert len(reopened(encoding).add(frame)[1]) == len(rows)


@pytest.mark.parametrize(
    "cells", [range(6), [-1, 0, 1], [-1, 1, 1], [0] * 9 + [1, 1, 1, 2, 2, 3, 5], range(-1, 4)]
)
def test_scales_and_counts_that_start_low_are_ordinary(cells):
    assert Encoding.fit(grid(rating=list(cells)))[0].feedback.name == "ratings"


@pytest.mark.parametrize(
    ("name", "cells", "feedback"),
    [("OrderQty", ["2", "-2", "1", "3"], "auto"), ("click", [1, 0, 1, 1], "choices")],
)
def test_returns_and_misses_are_not_choices(name, cells, feedback):
    frame = grid(**{name: cells})
    with pytest.warns(UserWarning, match=f"left out 25 rows whose {name} is 0 or negative"):
        encoding, rows = Encoding.fit(frame, feedback=feedback)
        assert len(reopened(encoding).add(frame)[1]) == 75
    assert encoding.items[rows.item].tolist() == frame["item"][frame.index % 4 != 1].tolist()
    assert len(encoding.held_out(frame)) == 100
    assert len(Encoding.fit(frame, feedback=feedback, kinds={name: "ignored"})[1]) == 100


def test_incomplete_rows_can_be_skipped():
    frame = pd.DataFrame(
        {
            "user": [1, None, 2, 3, 4],
            "item": ["NA", "a", " ", "b", "c"],
            "rating": [1, 2, 3, "n/a", 5],
        }
    )
    with pytest.raises(DataError, match="row 1: user is missing; `skip_missing=True`"):
        Encoding.fit(frame)
    encoding, rows = Encoding.fit(frame, skip_missing=True)
    assert (encoding.users.tolist(), rows.response.tolist()) == ([1, 4], [1, 5])
    assert encoding.columns["note"][0] == "rows left out: 3"
    with pytest.raises(DataError, match="no rows that count"):
        Encoding.fit(frame[1:3], skip_missing=True)


def test_an_item_s_average_is_not_taken_for_the_user_s_rating_in_silence():
    frame = grid(mine=[1, 5, 4])
    with pytest.raises(DataError, match="rating has one value for each item"):
        Encoding.fit(frame.assign(rating=1 + frame["item"] / 4))


@given(st.permutations(range(4)), st.sampled_from(["date", "when"]))
def test_the_later_rating_wins_whatever_the_order_of_the_rows(order, name):
    days = ["9/30/2020", "10/1/2020", "1/5/2021", "2/2/2019"]
    frame = pd.DataFrame({"user": 1, "item": list("aabb"), "rating": [1, 2, 3, 4], name: days})
    encoding, rows = Encoding.fit(frame.iloc[list(order)])
    assert dict(zip(encoding.items[rows.item], rows.response, strict=True)) == {"a": 2, "b": 3}


def test_ratings_that_only_their_order_decides_draw_a_warning():
    frame = pd.DataFrame({"user": 1, "item": list("aabb"), "rating": [1, 2, 3, 3], "time": 7})
    with pytest.warns(UserWarning, match="rows of 1 repeated .* they have the same time"):
        assert Encoding.fit(frame)[1].response.tolist() == [2, 3]


def test_validation_rows_that_are_training_rows_are_left_out():
    frame = grid(rating=[1, 5, 4])
    encoding, rows = Encoding.fit(frame[:80])
    assert len(encoding.validation(frame[80:], rows)) == 20
    with pytest.warns(UserWarning, match="validation: 5 of its 25 rows are also training rows"):
        kept = encoding.validation(frame[75:].astype(str), rows)
    assert kept.response.tolist() == frame["rating"][80:].tolist()


@pytest.mark.parametrize(
    ("fitted", "later", "plain"),
    [
        (["0,5", "2,25", "9"], "1,250", 1.25),
        (["1.000,5", "2.000", "9.000"], "1.250", 1250),
        (["1,000.5", "2,000", "9,000"], "1,250", 1250),
        (["0,5", "2,25", "9"], "1.5", 1.5),
        (["Free", "$1.50", "$4"], "Free", 0),
        (["13/01/2024", "01/06/2024", "30/12/2024"], "03/04/2024", pd.Timestamp("2024-04-03")),
        (["01/13/2024", "06/01/2024", "12/30/2024"], "03/04/2024", pd.Timestamp("2024-03-04")),
        (["09:15", "14:30", "20:00"], "2:45 pm", "14:45:00"),
        (["12:10", "59:10", "1:02:03"], "20:30", "0:20:30"),
    ],
)
def test_the_notation_of_the_fit_settles_later_cells(fitted, later, plain):
    encoding = reopened(Encoding.fit(grid(rating=[1, 5], x=fitted), context="x")[0])
    assert encoding.features["numeric"].tolist() == [True]
    value = encoding.context_row({"x": later}).toarray().item()
    assert value == encoding.context_row({"x": plain}).toarray().item()
    assert 0 < abs(value) < 3


def test_the_notation_of_the_response_is_kept_too():
    encoding = reopened(Encoding.fit(grid(rating=["1,5", "4"]))[0])
    assert encoding.add(grid(rating=["2,125"]))[1].response[0] == 2.125


def test_ids_come_back_from_our_csv_through_any_reader():
    encoding, _ = Encoding.fit(pd.DataFrame({"user": ["-abC12", "@ann", "'=x"], "item": 1}))
    assert encoding.users[encoding.user_codes(["'@ann", "'-abC12", "=x"])].tolist() == [
        *("@ann", "-abC12", "'=x")
    ]

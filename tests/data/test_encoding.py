import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from bpfis.data.columns import find_column
from bpfis.data.encoding import Encoding, Rows
from bpfis.data.encoding.feedback import RATINGS
from bpfis.data.errors import DataError
from bpfis.data.tables import read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def table(**columns):
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def encoding():
    """Features: Noir, War, year, fun, old, FR, US, phone, tv."""
    ratings = table(
        userId=[10, 2, 2], movieId=["b", "a", "b"], stars=[1, 5, 3], device=["tv", "phone", None]
    )
    films = table(movieId=["a", "b"], title=["A", "B"], genre=["War", "Noir"], year=[1990, 2000])
    tags = table(movieId=["a", "a"], tag=["old", "fun"])
    return Encoding.fit(ratings, [films, tags], table(user=["2", "10"], country=["US", "FR"]))[0]


def names(encoding, matrix, row):
    return set(encoding.features["name"][matrix[[row]].indices])


def test_columns_are_found_by_their_usual_names():
    frame = pd.DataFrame(columns=["Customer ID", "artistID", "Stars", "timestamp"])
    roles = ("user", "item", "response", "time")
    assert [find_column(frame, role) for role in roles] == frame.columns.tolist()
    assert find_column(frame, "item", "STARS") == "Stars"
    assert find_column(frame.iloc[:, :2], "response") is None
    with pytest.raises(DataError, match=r"no user column among 'artistID'.*user="):
        find_column(frame.iloc[:, 1:], "user")


def test_each_column_is_reported(encoding):
    assert encoding.columns[["column", "kind", "features"]].to_numpy().tolist() == [
        ["userId", "user id", 0],
        ["movieId", "item id", 0],
        ["stars", "response", 0],
        ["device", "categorical", 2],
        ["movieId", "item id", 0],
        ["title", "title", 0],
        ["genre", "categorical", 2],
        ["year", "numeric", 1],
        ["movieId", "item id", 0],
        ["tag", "multi-valued", 2],
        ["user", "user id", 0],
        ["country", "categorical", 2],
    ]


def test_ids_match_by_value_and_keep_their_type():
    encoding, rows = Encoding.fit(table(user=["007", "7", "NA", " 7"], item=[10.0, 9.0, 9.0, 10.0]))
    assert encoding.users.tolist() == ["7", "007", "NA"]
    assert encoding.items.tolist() == [9, 10]
    assert encoding.items.dtype == np.int64
    assert rows.user.tolist() == [1, 0, 2, 0]
    assert encoding.user_codes([7, 7.0, "007", "07", "NA"]).tolist() == [0, 0, 1, -1, 2]
    assert encoding.item_codes(["10", "9.0", 8]).tolist() == [1, 0, -1]
    assert encoding.user_codes("NA").tolist() == [2]
    assert encoding.user_codes([]).tolist() == []


def test_long_integer_ids_stay_exact():
    ids = np.array([2**63 + 1, 2**63 + 2], np.uint64)
    encoding, _ = Encoding.fit(table(user=ids, item=1))
    assert encoding.add(table(user=[-1], item=1))[0].users.tolist() == [*ids.tolist(), -1]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"user": ["a", None]}, {}, "ratings, row 1: user is missing"),
        ({"user": ["a", " "]}, {}, "ratings, row 1: user is missing"),
        ({"item": [1, 2.0**60]}, {}, "row 1: item is .* a float too long to be exact"),
        ({"item": ["1", "9.78E+12"]}, {}, "row 1: item is .* a spreadsheet has rounded"),
        ({"rating": [1, None]}, {}, "row 1: rating is missing"),
        ({"rating": [1, np.inf]}, {}, "row 1: rating is 'inf', which is not finite"),
        ({"rating": [1, "good"]}, {}, "row 1: rating is 'good', which is not a number"),
        ({"rating": [1, 1e200]}, {}, "row 1: rating is .* too large"),
        (
            {"click": [1, 2]},
            {"feedback": "clicks"},
            "row 1: click is '2', but a click is 0 or",
        ),
        ({}, {"feedback": "ratings"}, "no response column among 'user', 'item'; ratings need"),
        ({}, {"feedback": "poisson"}, "feedback is 'poisson'; choose"),
        ({}, {"response": "plays"}, "no column named 'plays'"),
        ({}, {"item": "user"}, "one column cannot play two parts"),
        ({}, {"context": ["hour"]}, "no context column named 'hour'"),
        ({}, {"context": ["user"]}, "'user' is an id, response or weight"),
        ({"user": [], "item": []}, {}, "ratings: the table has no rows"),
    ],
)
def test_bad_ratings(columns, options, message):
    with pytest.raises(DataError, match=message):
        Encoding.fit(table(**{"user": ["a", "b"], "item": [1, 2], **columns}), **options)


def test_a_row_of_totals_is_not_a_user(tmp_path):
    (tmp_path / "r.csv").write_text("user,item,rating\na,1,2\nb,2,3\nTotal,3,5\n")
    with pytest.raises(DataError, match=r"r\.csv, line 4: user is 'Total' in the last row"):
        Encoding.fit(read_table(tmp_path / "r.csv"))


@pytest.mark.parametrize(
    ("values", "feedback", "expected"),
    [
        ([0, 1], "clicks", [0, 1]),
        ([True, False], "clicks", [1, 0]),
        (["True", "False"], "clicks", [1, 0]),
        ([5e6, 123456789.5], "ratings", [5e6, 123456789.5]),
    ],
)
def test_the_feedback_follows_the_response(values, feedback, expected):
    encoding, rows = Encoding.fit(table(user=1, item=[1, 2], label=values))
    assert (encoding.feedback.name, rows.response.tolist()) == (feedback, expected)


def test_implicit_feedback_has_context_only_when_asked():
    plays = table(user=1, item=[1, 2], device=["tv", "web"])
    encoding, rows = Encoding.fit(plays)
    assert (encoding.feedback.name, rows.response, rows.context.shape) == ("choices", None, (2, 0))
    assert "name it as the weight if it counts, or as context" in encoding.columns["note"].iloc[2]
    assert Encoding.fit(plays, context=["Device"])[1].context.toarray().tolist() == [[1, 0], [0, 1]]
    assert Encoding.fit(plays.assign(rating=[3, 4]), context=[])[0].features.empty

    encoding, rows = Encoding.fit(plays.assign(rating=["bad", None]), feedback="choices")
    assert rows.response is None
    assert encoding.columns.set_index("column").loc["rating", "kind"] == "ignored"


def test_repeated_rows():
    frame = table(user=1, item=[1, 1, 1], device=["tv", "web", "tv"])
    with pytest.warns(UserWarning, match="rating differs between the rows of 1 repeated"):
        encoding, rows = Encoding.fit(frame.assign(rating=[2, 3, 4]))
    assert rows.response.tolist() == [3, 4]
    assert rows.context.toarray().tolist() == [[0, 1], [1, 0]]
    assert encoding.columns["note"].iloc[1] == "repeated rows dropped, keeping the last: 1"
    assert len(Encoding.fit(frame)[1]) == 1
    assert len(Encoding.fit(frame.assign(click=[0, 1, 0]))[1]) == 3


@given(st.lists(st.tuples(*[st.integers(-1, 1)] * 4), min_size=1, max_size=30))
def test_repeats_keeps_the_last_of_equal_rows(cells):
    array = np.array(cells)
    rows = Rows(array[:, 0], array[:, 1], None, csr_array(array[:, 2:].astype(np.float32)))
    expected = [cell not in cells[at + 1 :] for at, cell in enumerate(cells)]
    assert RATINGS.kept(rows).tolist() == expected


@given(st.lists(st.integers(-50, 200), min_size=1, unique=True))
def test_codes_depend_on_neither_row_order_nor_type(ids):
    as_numbers, rows = Encoding.fit(table(user=ids, item=1))
    as_text, _ = Encoding.fit(table(user=[str(user) for user in reversed(ids)], item=1))
    assert as_numbers.users.tolist() == sorted(ids)
    assert as_numbers.users[rows.user].tolist() == ids
    assert as_text.user_codes(ids).tolist() == rows.user.tolist()


def test_pairs_keep_every_row_and_mark_the_unknown(encoding):
    rows = encoding.pairs(table(user=["10", "10", "x"], item=["a", "a", "z"]))
    assert (rows.user.tolist(), rows.item.tolist()) == ([1, 1, -1], [0, 0, -1])
    assert (rows.response, rows.context.shape, rows.context.nnz) == (None, (3, 9), 0)
    assert len(encoding.pairs(table(user=[], item=[], device=[]))) == 0


def test_new_categories_are_ignored_with_one_warning(encoding):
    with pytest.warns(UserWarning, match="device='car', device='web'") as caught:
        rows = encoding.pairs(table(user=2, item="a", device=["web", "tv", "car"]))
    assert len(caught) == 1
    assert [names(encoding, rows.context, row) for row in range(3)] == [set(), {"tv"}, set()]


def test_context_row(encoding):
    assert names(encoding, encoding.context_row({"device": "tv"}), 0) == {"tv"}
    assert encoding.context_row({}).shape == (1, 9)
    assert encoding.context_row({"device": None}).nnz == 0
    with pytest.raises(DataError, match="no context column 'hour'; its context columns are device"):
        encoding.context_row({"hour": 3})


def test_add_appends_codes_and_leaves_the_old_encoding(encoding):
    new = table(user=["1", "2", "1"], item=["0", "a", "0"], rating=[3, 2, 3])
    grown, rows = encoding.add(new, table(item=["0"], title="Z", genre="War", year=1997))
    assert (grown.users.tolist(), grown.items.tolist()) == ([2, 10, 1], ["a", "b", "0"])
    assert (rows.user.tolist(), rows.item.tolist()) == ([2, 0, 2], [2, 0, 2])
    assert rows.response.tolist() == [3, 2, 3]
    assert grown.titles.tolist() == ["A", "B", "Z"]
    assert grown.user_features.shape == (3, 9)
    assert grown.item_features.toarray()[2, :3] == pytest.approx([0, 1, 2 / 5 * 1.349])
    assert encoding.user_codes([1]).tolist() == [-1]
    assert encoding.item_features.shape == (2, 9)


def test_a_new_feature_row_replaces_that_tables_old_one(encoding):
    grown, rows = encoding.add(None, table(item=["a"], genre=["Noir"]))
    assert len(rows) == 0
    assert grown.item_features.dtype == np.float32
    assert names(grown, grown.item_features, 0) == {"Noir", "old", "fun"}
    assert names(grown, grown.item_features, 1) == {"Noir", "year"}
    assert names(encoding, encoding.item_features, 0) == {"War", "year", "old", "fun"}


def test_add_reports_what_it_cannot_use(encoding):
    with pytest.raises(DataError, match=r"rows: no response column among .* call it 'stars'"):
        encoding.add(table(user=[1], item=["a"]))
    with pytest.warns(UserWarning, match="column 'colour'"):
        encoding.add(None, table(item=["c"], colour=["red"]))


def test_state_round_trips_without_pickle(encoding):
    grown, _ = encoding.add(table(user=["ann"], item=["c"], rating=[1]))
    meta, arrays = grown.state()
    file = io.BytesIO()
    np.savez(file, **arrays)
    file.seek(0)
    loaded = Encoding.from_state(json.loads(json.dumps(meta, allow_nan=False)), np.load(file))
    assert loaded.state()[0] == meta
    assert loaded.users.tolist() == [2, 10, "ann"]
    assert loaded.titles.tolist() == ["A", "B", None]
    assert loaded.fields == grown.fields
    pd.testing.assert_frame_equal(loaded.features, grown.features)
    pd.testing.assert_frame_equal(loaded.columns, grown.columns)
    assert (loaded.item_features != grown.item_features).nnz == 0
    assert (loaded.user_features != grown.user_features).nnz == 0


def test_movielens(real_data):
    folder = real_data / "ml-latest-small"
    encoding, rows = Encoding.fit(*(read_table(folder / n) for n in ("ratings.csv", "movies.csv")))
    assert (len(rows), len(encoding.users), len(encoding.items)) == (100_836, 610, 9_742)
    assert encoding.titles[1] == "Jumanji (1995)"
    assert names(encoding, encoding.item_features, 1) == {"Adventure", "Children", "Fantasy"}

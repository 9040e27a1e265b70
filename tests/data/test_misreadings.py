"""Tables that could be misread without a word: each gives the right value, or names the cause."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from bpfis.data.datasets import Dataset
from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.data.splits import by_time

pytestmark = pytest.mark.filterwarnings("error")
STARS = [1, 5, 4, 3, 4, 2, 5]


def grid(**columns):
    frame = pd.DataFrame({"user": np.repeat(range(10), 10), "item": np.arange(100) % 13})
    return frame.assign(**{name: np.resize(cells, 100) for name, cells in columns.items()})


def triples(encoding, rows):
    ids = encoding.users[rows.user], encoding.items[rows.item]
    return sorted(zip(*ids, rows.response, strict=True))


def described(items):
    encoding = Encoding.fit(grid(), items)[0]
    names = encoding.features["name"].to_numpy()
    return [set(names[row != 0]) for row in encoding.item_features.toarray()]


def test_a_slip_of_the_decimal_point_is_named_by_its_row():
    frame = grid(rating=[0.5, 3, 3.5, 4, 4.5, 5, 2, 1])
    frame.loc[41, "rating"] = 45
    with pytest.raises(DataError, match=r"row 41: rating is '45.0', .* 0.5 to 5; .*=\[45\]"):
        Encoding.fit(frame)
    frame.loc[:20, "rating"] = -9
    with pytest.raises(DataError, match=r"`unrated=\[-9, 45\]`"):
        Encoding.fit(frame, unrated=[-9])


@given(
    st.sampled_from([(1, 5, 1), (0.5, 5, 0.5), (1, 10, 1), (-3, 3, 1), (5, 100, 5)]),
    st.integers(0, 99),
)
def test_ordinary_ratings_are_never_in_doubt(scale, seed):
    random, levels = np.random.default_rng(seed), np.arange(scale[0], scale[1] + 0.1, scale[2])
    shares = random.dirichlet(np.linspace(1, 4, len(levels)))
    for ratings in (random.choice(levels, 100, p=shares), random.normal(seed % 4, 1, 100)):
        assert len(Encoding.fit(grid(rating=ratings))[1]) == 100


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        (["like", "Dislike", "like"], [1, -1, 1]),
        (["thumbs_up", "thumbs_down", "neutral"], [1, -1, 0]),
        (["Strongly disagree", "Neither agree nor disagree", "Agree"], [1, 3, 4]),
        (["Poor", "Very good", "Excellent"], [1, 4, 5]),
    ],
)
def test_opinions_in_words_are_ratings(words, numbers):
    with pytest.raises(DataError, match=r"answer looks like a response; .*`response='answer'`"):
        Encoding.fit(grid(answer=words))
    encoding, rows = Encoding.fit(grid(answer=words), response="answer")
    assert rows.response[:3].tolist() == numbers
    meta, arrays = encoding.state()
    again = Encoding.from_state(json.loads(json.dumps(meta)), arrays)
    assert again.add(grid(answer=words[1:2]))[1].response[0] == numbers[1]
    assert Encoding.fit(grid(feedback=words))[1].response[:3].tolist() == numbers


def test_a_dislike_is_no_choice():
    with pytest.warns(UserWarning, match="left out 50 rows"):
        assert len(Encoding.fit(grid(rating=["like", "dislike"]), feedback="choices")[1]) == 50
    with pytest.raises(DataError, match="`weight='event'` with a weight for each"):
        Encoding.fit(grid(event=["view", "like", "dislike"]))


@pytest.mark.parametrize("decimals", [0, 1, 3])
def test_hours_are_not_ratings(decimals):
    frame = grid(hours=np.random.default_rng(0).lognormal(2, 2, 100).round(decimals) + 1)
    with pytest.raises(DataError, match=r"like an amount; .*`weight='hours'`"):
        Encoding.fit(frame, response="hours")
    assert len(Encoding.fit(frame, response="hours", feedback="ratings", unrated=[])[1]) == 100


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("timestamp", 1_700_000_000 + 60 * np.arange(101)),
        ("logged", 1_700_000_000_000 + 60_000 * np.arange(101)),
        ("Zeitpunkt", pd.date_range("2023-11-14 22:13:20", periods=101, freq="min").astype(str)),
    ],
)
def test_a_changed_rating_replaces_the_old_whatever_its_time_is_called(name, times):
    frame = pd.concat([grid(rating=STARS), grid(rating=[2])[:1]]).assign(**{name: times})
    encoding, rows = Encoding.fit(frame[::-1])
    assert encoding.features.empty and len(rows) == 100 and (0, 0, 2) in triples(encoding, rows)
    assert rows.time.max() == 1_700_006_000


def test_two_unnamed_columns_of_times_are_in_doubt_but_a_release_date_is_not():
    days = pd.date_range("2024-01-01", periods=100)
    frame = grid(rating=STARS, opened=days, closed=days[::-1])
    with pytest.raises(DataError, match="opened and closed each hold times"):
        Encoding.fit(frame)
    assert Encoding.fit(frame, time="closed")[0].time == "closed"
    encoding = Encoding.fit(frame.assign(closed=days[frame["item"]]))[0]
    assert (encoding.time, encoding.merged["item"]) == ("opened", ["closed"])


def test_one_missing_time_leaves_the_others():
    times = [str(1_700_000_000 + n) for n in range(99)]
    rows = Encoding.fit(grid(rating=STARS, time=[*times, None]))[1]
    assert rows.time[:99].tolist() == list(map(int, times)) and rows.time[99] < rows.time[0]
    with pytest.raises(DataError, match="row 99: time is 'soon', which is not a time"):
        Encoding.fit(grid(rating=STARS, time=[*times, "soon"]))
    assert Encoding.fit(grid(rating=STARS, time=["morning", "night"]))[0].features["name"].size == 2


def test_a_split_by_time_has_no_later_tags():
    rows = grid(timestamp=range(100))
    tags = pd.DataFrame({"user": 99, "item": range(13)})
    tags = pd.concat(
        [tags.assign(tag="early", timestamp=79), tags.assign(tag="late", timestamp=80)]
    )
    data = Dataset("", "", rows, pd.DataFrame({"item": range(13)}), tags=tags)
    assert data.features(by_time(rows).held_out)[0]["tags"][0] == ["early"]
    assert data.features()[0]["tags"][0] == ["early", "late"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Code,Kind of film,in euros"],
        ["Which?,What kind?,Paid?", ",".join(['"{""ImportId"":""Q""}"'] * 3)],
    ],
)
def test_a_second_header_is_no_item(tmp_path, lines):
    body = [f"{n},{'ab'[n % 2] * 2},{n}.5" for n in range(13)]
    (tmp_path / "i.csv").write_text("\n".join(["item,genre,price", *lines, *body]))
    for table in (tmp_path / "i.csv", pd.read_csv(tmp_path / "i.csv")):
        with pytest.warns(UserWarning, match="a second header"):
            encoding = Encoding.fit(grid(), table)[0]
        assert len(encoding.items) == 13
        assert encoding.features["name"].tolist() == ["aa", "bb", "price"]


@pytest.mark.parametrize("word", ["(not set)", r"\N", "NULL", "undefined", "unknown"])
@pytest.mark.parametrize("prefix", ["", "sku-"])
def test_a_placeholder_is_no_id(word, prefix):
    frame = grid().assign(item=lambda x: prefix + (x.index % 40).astype(str))
    frame.loc[::5, "item"] = word
    with pytest.raises(DataError, match=r"row 0: item is .*no id \(20 such rows\); `skip_missing"):
        Encoding.fit(frame)
    encoding, rows = Encoding.fit(frame, skip_missing=True)
    assert len(rows) == len(encoding.add(frame)[1]) == 80 and word not in encoding.items
    assert word in Encoding.fit(frame, kinds={"item": "categorical"})[0].items


def test_an_id_that_a_spreadsheet_formula_wraps():
    frame = pd.DataFrame({"user": 1, "isbn": ['="0701"', '="0702"', '=""']})
    assert Encoding.fit(frame, skip_missing=True)[0].items.tolist() == ["0701", "0702"]


def test_ids_keep_their_digits_or_are_refused(tmp_path):
    with pytest.raises(DataError, match="a float too long to be exact"):
        Encoding.fit(pd.DataFrame({"user": [1043808554.1693434754], "item": 1}))
    assert Encoding.fit(pd.DataFrame({"user": [1.25], "item": 1}))[0].users.tolist() == ["1.25"]
    big = [2**60 + 1, 2**60 + 2]
    decimals = pa.array([Decimal(10**25 + n) for n in range(3)], pa.decimal128(38, 9))
    table = pa.table({"user": [*big, None], "item": decimals})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet", tmp_path, pl.from_arrow(table)):
        encoding = Encoding.fit(source, skip_missing=True)[0]
        assert (encoding.users.tolist(), encoding.items.tolist()) == (big, [10**25, 10**25 + 1])


@pytest.mark.parametrize("form", ["objects", "json", "printed", "struct"])
def test_nested_objects_become_columns(form):
    cells = [{"hue": "red", "has": {"wifi": n == 1}, "tags": ["aa", "bb"][:n]} for n in range(13)]
    write = {"json": json.dumps, "printed": repr}.get(form, dict)
    items = pd.DataFrame({"item": range(13), "d": list(map(write, cells))})
    found = described(pa.table(items) if form == "struct" else items)
    assert found[:3] == [{"red"}, {"red", "d.has.wifi", "aa"}, {"red", "aa", "bb"}]


@pytest.mark.parametrize("name", ["brand", "City", "CATEGORY_L1", "store_no", "category_level_2"])
def test_numbered_kinds_are_not_amounts(name):
    items = pd.DataFrame({"item": range(13), name: np.resize([3, 17, 96, 250], 13)})
    assert described(items)[:2] == [{f"{name}=3"}, {f"{name}=17"}]


def test_one_category_in_several_spellings_is_one():
    cells = ["Sci-Fi", "Sci-Fi|sci fi", "SciFi", "A+", "A-", "C#", "C"]
    items = pd.DataFrame({"item": range(7), "genre": cells})
    assert described(items)[:7] == [*[{"Sci-Fi"}] * 3, {"A+"}, {"A-"}, {"C#"}, {"genre=C"}]
    encoding = Encoding.fit(grid(), items)[0]
    grown = encoding.add(None, pd.DataFrame({"item": [50], "genre": "SCI_FI"}))[0]
    assert (grown.item_features[[-1]] != encoding.item_features[[0]]).nnz == 0


@pytest.mark.parametrize("option", [{}, {"Option1 Name": "Size"}])
def test_a_row_for_each_size_keeps_the_product_s_tags_and_title(option):
    own = {"Title": [f"Thing {n}" for n in range(13)], "Tags": np.resize(["aa|bb", "cc"], 13)}
    first = pd.DataFrame({"item": range(13), **own, **option, "Option1 Value": "small"})
    items = pd.concat([first, pd.DataFrame({"item": range(13), "Option1 Value": "large"})])
    assert described(items)[:2] == [{"aa", "bb", "small", "large"}, {"cc", "small", "large"}]
    assert Encoding.fit(grid(), items)[0].titles.tolist() == own["Title"]


FORMS = {
    "polars": pl.from_pandas,
    "lazy": lambda x: pl.from_pandas(x).lazy(),
    "arrow": pa.table,
    "wide": lambda x: x.pivot(index="user", columns="item", values="rating"),
    "tall": lambda x: x.pivot(index="item", columns="user", values="rating").reset_index(),
    "sparse": lambda x: sparse.csr_matrix((x["rating"], (x["user"], x["item"]))),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_other_kinds_of_table_give_the_same_rows(form):
    frame = grid(rating=STARS)
    encoding, rows = Encoding.fit(form(frame))
    assert triples(encoding, rows) == sorted(frame.itertuples(index=False, name=None))
    assert triples(*encoding.add(form(frame))) == triples(encoding, rows)


def test_the_summary_names_an_encoding_that_is_not_utf_8(tmp_path):
    grid(rating=STARS, mood=["é", "e"]).to_csv(tmp_path / "r.csv", encoding="cp1252", index=False)
    items = pd.DataFrame({"item": range(13), "title": "é"})
    items.to_csv(tmp_path / "a.csv", encoding="utf-16", index=False)
    notes = Encoding.fit(tmp_path / "r.csv", tmp_path / "a.csv")[0].columns["note"]
    assert notes[notes.str.contains("read as")].str[13:].tolist() == ["windows-1252", "utf-16"]

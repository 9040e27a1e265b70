import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.data.tables import read_table

RATINGS = pd.DataFrame({"user": ["a", "b"], "item": [0, 1], "rating": [2.0, 4.0]})


def wide(**columns):
    return pd.DataFrame(columns).rename_axis("item")


def encode(items, users=None, **options):
    return Encoding.fit(RATINGS, items, users, **options)[0]


def features_of(encoding):
    """For each item, its features by name."""
    names = encoding.features["name"]
    rows = encoding.item_features.toarray().tolist()
    return [{name: x for name, x in zip(names, row, strict=True) if x} for row in rows]


def reading(encoding, column):
    return encoding.columns[encoding.columns["column"] == column].iloc[-1]


@pytest.mark.parametrize(
    "cells",
    [
        ["Action|Comedy", "Comedy", None],
        ["Action | Comedy|Action", "Comedy|", ""],
        ["Action, Comedy", "Comedy", None],
        ["Action;Comedy", "Comedy", None],
        [["Action", "Comedy"], ["Comedy", None], []],
        [np.array(["Action", "Comedy"]), np.array(["Comedy"]), None],
        [{"Action", "Comedy"}, ("Comedy",), np.nan],
        ["['Action', 'Comedy']", '["Comedy"]', "[]"],
        ["{Action,Comedy}", '{"Comedy",NULL}', "{}"],
        ["{'Action', 'Comedy'}", "('Comedy',)", "()"],
        ["[Action, Comedy]", "[Comedy]", "[]"],
        ['c("Action", "Comedy")', "Comedy", "c()"],
        [
            '[{"id": 1, "name": "Action"}, {"id": 2, "name": "Comedy"}]',
            "[{'name': 'Comedy'}]",
            "[]",
        ],
    ],
)
def test_multi_valued_forms(cells):
    encoding = encode(wide(genres=cells))
    assert features_of(encoding) == [{"Action": 1, "Comedy": 1}, {"Comedy": 1}, {}]
    assert reading(encoding, "genres")["kind"] == "multi-valued"


@pytest.mark.parametrize(
    "cells",
    [
        ["Lee, Ang", "Scott, Ridley"],
        ["1,000 - 5,000", "5,000 - 10,000", "1,000+", "5,000+", "10,000+", "10,000 - 50,000"],
        [f"{shade} {hue}" for shade in ("Light", "Dark", "Pale") for hue in ("Red", "Tan", "Blue")],
        ["New York", "York", "New Jersey", "Jersey"],
        ["(no genres listed)", "[deleted]", "War"],
    ],
)
def test_commas_spaces_and_brackets_within_a_value_do_not_split_it(cells):
    assert set(encode(wide(x=cells)).fields[0].values) == set(cells)


@pytest.mark.parametrize(
    ("name", "cells", "first"),
    [
        ("by", ["Al Ng, Bo Li, Cy Wu", "Di Ho", "Ed Ma"], {"Al Ng", "Bo Li", "Cy Wu"}),
        ("kit", ["1,000 pieces,Wood", "Wood", "1,000 pieces"], {"1,000 pieces", "Wood"}),
        ("tags", ["101,7", "7", "101", "7,101"], {"tags=101", "tags=7"}),
        ("x", ["War Noir", "Noir Epic", "Epic War Noir", "War", "Noir"], {"War", "Noir"}),
        ("class:token_seq", ["War Noir", "Epic"], {"War", "Noir"}),
        ("class:token_seq", ["Film Noir, War", "Epic"], {"Film Noir", "War"}),
        ("age:token", [25, 35], {"age=25"}),
        ("x", [[3, 8], [8, 5]], {"x=3", "x=8"}),
    ],
)
def test_lists_are_split_between_their_members(name, cells, first):
    assert set(features_of(encode(wide(**{name: cells})))[0]) == first


def test_a_placeholder_does_not_hide_an_identifier():
    urls = [f"img/{n}.png" if n % 3 else "none.png" for n in range(200)]
    assert encode(wide(image=urls)).features.empty


@pytest.mark.parametrize(
    "form", [np.array, list, str, lambda v: str(np.array(v)), lambda v: " ".join(map(str, v))]
)
def test_an_embedding_is_a_number_for_each_position(form):
    vectors = np.random.default_rng(0).normal(size=(9, 3)).round(4)
    encoding = encode(wide(e=[form(vector) for vector in vectors.tolist()]))
    apart = encode(wide(**{f"e[{at}]": vectors[:, at] for at in range(3)}))
    assert features_of(encoding) == features_of(apart)
    assert encoding.features["numeric"].all()
    later = wide(e=[form(vectors[4].tolist()), [1.5]])
    with pytest.warns(UserWarning, match=r"e='\[1.5\]'"):
        grown = Encoding.from_state(*encoding.state()).add(None, later)[0]
    assert features_of(grown)[:2] == [features_of(apart)[4], {}]


def test_an_embedding_beyond_the_limit_is_refused_by_name():
    with pytest.raises(DataError, match=r"e holds vectors of 1,536 numbers.*'e': 'ignored'"):
        encode(wide(e=list(np.random.default_rng(0).random((2, 1536)))))


def test_a_field_of_the_first_release_splits_as_it_did():
    meta, arrays = encode(wide(x=["{a|b}|1|000", "1"])).state()
    (field,) = meta["fields"]
    del field["notation"]
    field["separator"] = ","
    grown = Encoding.from_state(meta, arrays).add(None, wide(x=["{a,b}", "1,000"]))[0]
    assert features_of(grown) == [{"{a": 1, "b}": 1}, {"x=1": 1, "x=000": 1}]


def test_a_wide_table_beside_a_long_one_with_weights():
    tags = pd.DataFrame(
        {
            "item": [0, 0, 0, 1, 1],
            "tag": ["old", "fun", "fun", "old", "sad"],
            "count": [9, 1, 2, 0, 3],
        }
    )
    encoding = encode([wide(genre=["War", "Noir"]), tags])
    assert features_of(encoding) == [{"War": 1, "old": 1, "fun": 1}, {"Noir": 1, "sad": 1}]
    assert reading(encoding, "count")["kind"] == "ignored"


def test_numbers_in_a_long_table():
    table = pd.DataFrame({"item": [0, 0, 1], "tagID": [5, 12, 5], "price": [1.0, 3.0, 2.0]})
    assert features_of(encode(table)) == [{"tagID=5": 1, "tagID=12": 1}, {"tagID=5": 1}]


@pytest.mark.parametrize(
    "cells", [[True, False, None], [1, 0, 0], [1.0, 0.0, np.nan], ["Yes", "no", None]]
)
def test_an_indicator_is_one_sparse_feature(cells):
    encoding = encode(wide(new=cells))
    assert features_of(encoding) == [{"new": 1}, {}, {}]
    assert encoding.item_features.nnz == 1
    assert not encoding.features["numeric"].any()


DAYS = pd.date_range("2024-01-10", periods=5)


@pytest.mark.parametrize(
    "cells",
    [
        [1, 2, 3, 4, 5],
        [1.7e9 + step for step in range(5)],
        ["1,5", "2,5", "3,5", "4,5", "5,5"],
        DAYS,
        DAYS.tz_localize("UTC"),
        DAYS - DAYS[0],
        DAYS.date,
        ["9:30", "10:30", "11:30", "12:30", "13:30"],
        ["10:00 AM", "11:00 AM", "12:00 PM", "1:00 PM", "2:00 PM"],
        ["Free", "$1", "$2", "$3", "$4"],
        *(DAYS.strftime(form) for form in ("%Y-%m-%dT%H:%MZ", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y")),
    ],
)
def test_numbers_are_centred_on_the_median_and_scaled_by_the_quartiles(cells):
    values = encode(wide(x=cells)).item_features.toarray()[:, 0]
    np.testing.assert_allclose(values, np.arange(-2, 3) * 1.349 / 2, rtol=1e-6)


def test_outliers_are_clipped_and_missing_numbers_give_no_entry():
    found = features_of(encode(wide(x=[1e308, None, -np.inf, 1, 2, 3, 4, 5])))
    assert found[:3] == [{"x": 3}, {}, {"x": -3}]


def test_a_word_among_measurements_is_missing_with_a_warning():
    with pytest.warns(UserWarning, match="price='unknown'"):
        encoding = encode(wide(price=["unknown", "1.5", "2.5", "9"]))
    assert features_of(encoding)[0] == {}
    assert reading(encoding, "price")["kind"] == "numeric"


def test_unclear_dates_are_refused():
    with pytest.raises(DataError, match="row 0: day is '01/02/2024', where the day could be first"):
        encode(wide(day=["01/02/2024", "03/04/2024"]))


def test_identifiers_codes_titles_and_constants():
    count = range(200)
    encoding = encode(
        wide(
            title=[f"Film {n}" for n in count],
            url=[f"page/{n}" for n in count],
            imdbId=[1000 + n for n in count],
            zip=[10001 + n % 2 for n in count],
            shelf=[f"00{n % 2}" for n in count],
            version=[7] * 200,
            blank=[None] * 200,
        )
    )
    assert encoding.features["name"].tolist() == [
        "zip=10001",
        "zip=10002",
        "shelf=000",
        "shelf=001",
    ]
    assert encoding.titles[199] == "Film 199"
    assert "identifier" in reading(encoding, "imdbId")["note"]
    assert reading(encoding, "version")["note"] == "constant"


def test_kinds_override_the_reading():
    table = wide(year=[1990, 2000], pair=["a|b", "c"], cast=["Al,Bo", "Cy"], genre=["x", "y"])
    kinds = {
        "Year": "categorical",
        "pair": "categorical",
        "cast": "multi-valued",
        "genre": "ignored",
    }
    first = features_of(encode(table, kinds=kinds))[0]
    assert first == {"year=1990": 1, "a|b": 1, "Al": 1, "Bo": 1}


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"genre": "text"}, "'text' for 'genre' is not one of categorical"),
        ({"colour": "numeric"}, "no table has a column named 'colour'"),
        ({"genre": "numeric"}, "item_features, row 0: genre is 'War', which is not a number"),
    ],
)
def test_bad_kinds(kinds, message):
    with pytest.raises(DataError, match=message):
        encode(wide(genre=["War", "Noir"]), kinds=kinds)


def test_names_are_bare_only_when_that_is_clear():
    items = wide(decade=["1990s", "=1+1"], size=["M", "no"], country=["US", "FR"])
    users = pd.DataFrame({"user": ["a", "b"], "country": ["US", "DE"], "name": ["Ann", "Bob"]})
    assert encode(items, users).features["name"].tolist() == [
        *("1990s", "=1+1", "size=M", "size=no"),
        *("FR", "item.country=US", "DE", "user.country=US"),
    ]


def test_a_csv_reads_as_the_typed_table_does(tmp_path):
    table = wide(
        tags=[["x y", "it's"], [], ["x y"]],
        year=[1990, None, 2005],
        genre_id=[3, None, 12],
        new=[True, False, None],
        added=pd.to_datetime(["2024-01-02 10:00", None, "2020-05-06 11:30"]),
        region=pd.Categorical(["NA", "EU", None], ["unused", "NA", "EU"]),
    )
    table.to_csv(tmp_path / "items.csv")
    table.to_parquet(tmp_path / "items.parquet")
    typed = encode(table)
    assert len(typed.features) == 9
    for name in ("items.csv", "items.parquet"):
        read = encode(read_table(tmp_path / name))
        assert read.fields == typed.fields
        assert features_of(read) == features_of(typed)


def test_missing_and_cold_items():
    encoding = encode(pd.DataFrame({"id": ["1", "2"], "genre": ["War", "Noir"]}))
    assert encoding.items.tolist() == [0, 1, 2]
    assert features_of(encoding) == [{}, {"War": 1}, {"Noir": 1}]
    assert "with no features from it: 1" in reading(encoding, "id")["note"]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (pd.DataFrame({"item": ["00"], "g": ["x"]}), "no id in item matches the ratings' items"),
        (pd.DataFrame({"g": ["x"]}), "item_features: no item column among 'g'"),
        ([wide(g=["x"]), wide(G=["y"])], "another item column is also called 'G'"),
        (np.eye(2), "expected a DataFrame with a column of ids, not a numpy.ndarray"),
        (
            wide(g=[["x"], [f"t{n}" for n in range(1001)]] * 2),
            "item_features, row 1: item '1' has 1,001 features; the limit is 1,000",
        ),
    ],
)
def test_bad_feature_tables(items, message):
    with pytest.raises(DataError, match=message):
        encode(items)


def test_a_row_has_a_limit_too():
    ratings = RATINGS.assign(words=["a", "|".join(f"w{n}" for n in range(1001))])
    with pytest.raises(DataError, match="ratings, row 1: the row has 1,001 features"):
        Encoding.fit(ratings, kinds={"words": "multi-valued"})


@pytest.mark.filterwarnings("error")
@given(st.lists(st.floats(), min_size=2, max_size=12))
def test_any_numbers_give_bounded_features_in_the_same_order(values):
    matrix = encode(wide(x=values)).item_features
    assert matrix.dtype == np.float32
    assert (np.abs(matrix.data) <= 3).all()
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    assert (np.diff(matrix.toarray()[order], axis=0) >= 0).all()


@given(st.lists(st.sets(st.sampled_from(["aa", "bb", "cc"]), min_size=1), min_size=2, max_size=6))
def test_lists_pipes_and_long_tables_agree(tags):
    lists = wide(tag=[sorted(cell) for cell in tags])
    for table in (lists, wide(tag=["|".join(cell) for cell in tags]), lists.explode("tag")):
        encoding = encode(table)
        assert features_of(encoding) == [dict.fromkeys(cell, 1) for cell in tags]
        assert encoding.item_features.has_sorted_indices


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mark", [r"\N", "NULL", "(null)", "<NA>", "#N/A"])
def test_a_mark_for_no_value_is_no_category(mark):
    rows = pd.DataFrame({"user": 1, "item": range(4), "rating": [1, 2, 3, 4]})
    items = pd.DataFrame({"item": range(4), "country": ["NA", "None", mark, "FR"]})
    encoding = Encoding.fit(rows, items.assign(tags=["a|b", f"a|{mark}", mark, "b"]))[0]
    assert [field.values for field in encoding.fields] == [("FR", "NA", "None"), ("a", "b")]
    assert not encoding.add(None, items.assign(country=mark))[0].item_features.nnz

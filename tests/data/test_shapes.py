import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError

pytestmark = pytest.mark.filterwarnings("error")

RATINGS = pd.DataFrame(
    {"user": np.repeat(range(8), 6), "item": np.arange(48) % 6, "rating": 1 + np.arange(48) % 5}
)
ITEMS = pd.DataFrame(
    {
        "item": range(6),
        "title": list("ABCDEF"),
        "genre": ["War", "Noir", None] * 2,
        "year": [3, 1, 4, 1, 5, 9],
    }
)
USERS = pd.DataFrame({"user": range(8), "country": ["FR", "US"] * 4})


def features(encoding, side="item"):
    rows = getattr(encoding, f"{side}_features").toarray().tolist()
    names = encoding.features["name"]
    return [{name: x for name, x in zip(names, row, strict=True) if x} for row in rows]


def reopened(encoding):
    meta, arrays = encoding.state()
    return Encoding.from_state(json.loads(json.dumps(meta)), arrays)


@given(st.integers(0, 99))
def test_a_merged_table_reads_as_its_parts_do(seed):
    merged = RATINGS.merge(ITEMS).merge(USERS).sample(frac=1, random_state=seed)
    (whole, rows), parts = Encoding.fit(merged), Encoding.fit(RATINGS, ITEMS, USERS)[0]
    assert whole.fields == parts.fields and not rows.context.nnz
    assert whole.titles.tolist() == list("ABCDEF")
    assert all(features(whole, side) == features(parts, side) for side in ("item", "user"))


def test_merged_columns_in_other_settings():
    merged = RATINGS.merge(ITEMS[["item", "genre"]])
    for frame, items, options, side in [
        (merged.drop(columns="rating"), None, {}, "item"),
        (merged, ITEMS[["item", "genre"]], {}, "item"),
        (merged, None, {"context": ["genre"]}, "context"),
        (merged.drop_duplicates("item"), None, {}, "context"),  # nothing shows whose it is
    ]:
        assert Encoding.fit(frame, items, **options)[0].features["side"].tolist() == [side] * 2


def test_a_merged_column_with_a_stray_value_is_pointed_out():
    merged = RATINGS.merge(ITEMS[["item", "genre"]])
    merged.loc[0, "genre"] = "Noir"
    with pytest.raises(DataError, match=r"genre has one value for nearly every item.*context=\["):
        Encoding.fit(merged)
    assert Encoding.fit(merged, context="genre")[1].context.nnz == 32


def test_later_merged_rows_describe_new_items():
    encoding = reopened(Encoding.fit(RATINGS.merge(ITEMS))[0])
    later = pd.DataFrame({"user": 0, "item": [0, 6], "rating": 3, "genre": "Noir"})
    grown = encoding.add(later)[0]
    assert features(grown) == [*features(encoding), {"Noir": 1}]
    with pytest.warns(UserWarning, match="genre of a new item"):
        encoding.pairs(later)


@pytest.mark.parametrize("names", [("feature", "value"), ("attrName", "attrValue"), ("what", "is")])
def test_names_and_values_become_columns(names):
    wide = ITEMS.drop(columns="title").assign(new=[1, 0, 0, 1, 0, 1], genre=["War", "Noir"] * 3)
    long = wide.melt("item", var_name=names[0], value_name=names[1]).astype(str)
    encoding = reopened(Encoding.fit(RATINGS, long)[0])
    assert features(encoding) == features(Encoding.fit(RATINGS, wide)[0])
    assert (
        features(encoding.add(None, long[long["item"] == "0"].assign(item=6))[0])[6]
        == features(encoding)[0]
    )


def test_names_and_values_among_other_columns_and_gaps():
    rows = [(0, "new", 1, "a"), (0, "hot", 0, "a"), (1, "new", 0, "b"), (1, "hot", 1, "b")]
    table = pd.DataFrame([*rows, (1, None, 5, "b")], columns=["id", "what", "value", "shop"])
    found = features(Encoding.fit(RATINGS[RATINGS["item"] < 2], table)[0])
    assert found == [{"shop=a": 1, "new": 1}, {"shop=b": 1, "hot": 1}]


def test_a_name_may_have_several_values_and_a_weight_is_then_no_filter():
    rows = [
        (0, "cast", "Al"),
        (0, "cast", "Bo"),
        (0, "weight", 0),
        (1, "weight", 9),
        (2, "cast", "Bo"),
    ]
    table = pd.DataFrame(rows, columns=["item", "property", "value"]).assign(timestamp=range(5))
    found = features(Encoding.fit(RATINGS[RATINGS["item"] < 3], table)[0])
    assert [set(row) for row in found] == [{"Al", "Bo", "weight"}, {"weight"}, {"Bo"}]


def test_a_relevance_for_every_tag_is_its_value():
    table = pd.DataFrame({"item": np.repeat(range(6), 2), "tag": ["fun", "sad"] * 6})
    found = features(Encoding.fit(RATINGS, table.assign(relevance=[0.9, 0.1, 0.1, 0.9] * 3))[0])
    assert found[0]["fun"] > 0 > found[0]["sad"] and found[1]["sad"] > 0 > found[1]["fun"]


@pytest.mark.parametrize("count", [6, 60])
def test_a_repeated_row_leaves_a_wide_table_wide(count):
    wide = pd.DataFrame(
        {
            "item": range(count),
            "colour": ["red", "tan"] * (count // 2),
            "weight": np.arange(count) * 2.5,
        }
    )
    again = wide[1:2] if count == 6 else wide[1:2].assign(colour="red")
    found = features(Encoding.fit(RATINGS, pd.concat([wide, again]))[0])
    assert found[0]["red"] == 1 and found[0]["weight"] < found[5]["weight"]


@pytest.mark.parametrize("name", ["rownames", "level_0", "X", "...1"])
def test_a_saved_row_number_is_no_feature(name):
    numbered = RATINGS.copy()
    numbered.insert(0, name, range(1, 49))
    assert Encoding.fit(numbered)[0].features.empty
    assert len(Encoding.fit(numbered, kinds={name: "numeric"})[0].features) == 1


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        (["71X", "72X", "073X", "074X"], "lacks 2 of the 4 .* 2 match once leading zeros are"),
        (["071x", "072X", "073X", "074X"], "1 match once case is ignored"),
        (["0-71-X", "072X", "073X", "074X"], "punctuation .*'0-71-X' here, '071X' there"),
    ],
)
def test_a_table_that_misses_the_rated_items_says_why(listed, cause):
    rated = pd.DataFrame({"user": 1, "isbn": ["071X", "072X", "073X", "074X"]})
    items = pd.DataFrame({"isbn": listed, "genre": "War"})
    with pytest.raises(DataError, match=f"{cause}.*`skip_missing=True`"):
        Encoding.fit(rated, items)
    assert set(Encoding.fit(rated, items, skip_missing=True)[0].items) == {*listed, *rated["isbn"]}
    with pytest.warns(UserWarning, match="isbn lacks 3 of the 4 rated items, such as '072X'"):
        Encoding.fit(rated, items.assign(isbn=["071X", "a", "b", "c"]))


def test_no_match_at_all_is_refused_with_its_cause():
    with pytest.raises(DataError, match=r"no id in item matches .* once leading zeros are ignored"):
        Encoding.fit(RATINGS, ITEMS.assign(item=[f"00{n}" for n in range(6)]))


def test_tags_on_a_few_items_are_ordinary():
    tags = pd.DataFrame({"item_ids": [0, 0], "tag": ["old", "fun"]})
    assert features(Encoding.fit(RATINGS.rename(columns={"item": "item_id"}), tags)[0])[0] == {
        "old": 1,
        "fun": 1,
    }

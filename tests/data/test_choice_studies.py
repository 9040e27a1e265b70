"""Choice studies as people save them: each reads as its plain long table does, or stops."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from offers import chosen_by, survey

from bpfis import DataError
from bpfis.data.encoding import Encoding
from bpfis.data.encoding.fields import spelling
from bpfis.data.tables import read_table

SETS = ["respondent", "task"]
ROWS, WITH_NONE = survey(30, 10), survey(30, 10, none="row")
RANDOM = np.random.default_rng(0)


def read(frame, choice_set="task", **columns):
    encoding, rows = Encoding.fit(frame, choice_set=choice_set, **columns)
    table = pd.DataFrame(rows.context.toarray(), columns=encoding.features["name"].tolist())
    return table.assign(user=rows.user, set=pd.factorize(rows.choice)[0], chosen=rows.response)


def assert_alike(frame, plain=ROWS, **columns):
    pd.testing.assert_frame_equal(read(frame, **columns), read(plain), check_like=True, atol=1e-5)


def features(frame, **columns):
    return set(read(frame, **columns)) - {"user", "set", "chosen"}


def of_sets(rows, values):
    return np.asarray(values)[rows.groupby(SETS).ngroup()]


def picked(rows):
    return (rows["alternative"] * rows["chosen"]).groupby([rows[c] for c in SETS]).transform("sum")


def wide(rows, name="{}_{}", labels=(1, 2, 3)):
    table = rows.pivot(index=SETS, columns="alternative", values=["brand", "zoom", "price"])
    table.columns = [name.format(stub, labels[number - 1]) for stub, number in table]
    picks = picked(rows)[rows["alternative"] == 1]
    return table.reset_index().assign(choice=np.array([0, *labels], object)[picks])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    unit=st.sampled_from([1e-3, 1, 7.5, 1e4]),
    level=st.sampled_from([0, 1, 1e3, 1e7]),
    names=st.lists(st.text("abcxyz", min_size=2, max_size=5), min_size=3, max_size=3, unique=True),
    none=st.sampled_from([None, "row", "blank"]),
)
def test_what_cannot_change_a_choice_does_not_change_what_is_fitted(seed, unit, level, names, none):
    rows, random = survey(8, 6, seed % 5, none), np.random.default_rng(seed)
    renamed = dict(zip(["acme", "bolt", "core"], names, strict=True))
    # Against an option of none, the level of a set's prices does change the choice.
    added = of_sets(rows, random.random(48) * level) * (none is None)
    other = rows.assign(price=(rows["price"] + added) * unit).replace({"brand": renamed})
    other["alternative"] = other.groupby(SETS)["alternative"].transform(random.permutation)

    def fitted(frame, places):
        encoding, found = Encoding.fit(frame.iloc[places], choice_set="task")
        table = pd.DataFrame(found.context.toarray(), columns=encoding.features["name"].tolist())
        table = table.assign(chosen=found.response).set_axis(places[found.line])[found.line >= 0]
        return table.sort_index(), len(found), encoding.fields[2].scale

    plain, count, step = fitted(rows, np.arange(len(rows)))
    found, other_count, other_step = fitted(other, random.permutation(len(rows)))
    pd.testing.assert_frame_equal(found, plain.rename(columns=renamed), check_like=True, atol=1e-4)
    assert (other_count, other_step) == (count, pytest.approx(step * unit))


def test_a_step_is_how_much_a_number_differs_where_it_does():
    def step(price):
        return Encoding.fit(ROWS.assign(price=price), choice_set="task")[0].fields[2].scale

    assert step(np.where(ROWS.index % 90 == 0, 30, 0)) == pytest.approx(np.std([30, 0, 0], ddof=1))
    assert step(ROWS["price"].mask(ROWS.index == 4, 9e4)) == pytest.approx(
        step(ROWS["price"]), 0.02
    )


@pytest.mark.parametrize(
    "table",
    [
        wide(ROWS),
        wide(ROWS, "{}{}"),
        wide(ROWS, "alt{1}.{0}"),
        wide(ROWS, "{}{}", "ABC"),
        wide(ROWS, "{}{}").assign(choice=lambda x: "choice" + x["choice"].astype(str)),
        ROWS.assign(choice=picked(ROWS)).drop(columns="chosen"),
        ROWS.assign(price=ROWS["price"].map(lambda x: f"${5 * x:,}")),
        ROWS.assign(price=ROWS["price"].map(lambda x: f"{5 * x:,}")),
        ROWS.assign(price=ROWS["price"].map(lambda x: f"${10 * x:,}")),
        ROWS.assign(record=ROWS.index + 501),
        ROWS.assign(record=RANDOM.integers(1, 30, 900).cumsum()),
        ROWS.assign(line=ROWS.groupby("respondent").cumcount()),
        ROWS.assign(card=ROWS.groupby(["zoom", "price", "brand"]).ngroup()),
        ROWS.assign(seconds=of_sets(ROWS, RANDOM.random(300)), asc=1),
        ROWS.assign(task=ROWS["task"] % 5, wave=ROWS["task"] // 5),
        ROWS.assign(task=ROWS["task"] % 8, wave=ROWS["task"] // 8),
        ROWS.assign(alternative=ROWS["alternative"].map({1: "A", 2: "B", 3: "C"})),
    ],
)
def test_layouts_and_bookkeeping_leave_the_plain_table(table, tmp_path):
    table.to_csv(tmp_path / "study.csv", index=False)
    found = read(read_table(tmp_path / "study.csv"))
    pd.testing.assert_frame_equal(found, read(ROWS), check_like=True, atol=1e-5)


def test_a_wide_table_keeps_its_none_and_its_alternatives_names():
    declined = survey(30, 10, none="blank")
    assert_alike(wide(declined), declined)
    found = read(wide(ROWS, "{}.{}", ["bus", "airbus", "car"]))
    assert found[["bus", "airbus", "car"]].to_numpy().argmax(1).tolist() == [0, 1, 2] * 300


def test_with_no_users_each_set_is_a_respondent():
    rows = ROWS.assign(case=ROWS.index // 3).drop(columns=SETS)
    for named in ({}, {"user": "case"}):
        found = read(rows, "case", **named)
        assert found["user"].tolist() == found["set"].tolist() == rows["case"].tolist()
    with pytest.raises(DataError, match=r"no user column.*`user='person'`"):
        read(rows.assign(person=ROWS["respondent"]), "case")


@pytest.mark.parametrize("name", ["available", "open"])
def test_rows_that_were_not_offered_are_left_out(name):
    absent = ROWS[ROWS.index % 6 == 0].assign(alternative=4, chosen=0, price=0, **{name: 0})
    table = pd.concat([ROWS.assign(**{name: 1}), absent], ignore_index=True)
    assert_alike(table)
    columns = Encoding.fit(table, choice_set="task")[0].columns.set_index("column")
    assert columns.loc["respondent", "note"] == "rows left out: 150"


def _none_written(**cells):
    none = WITH_NONE["brand"] == "none"
    return WITH_NONE.astype(object).assign(
        **{c: WITH_NONE[c].astype(object).mask(none, x) for c, x in cells.items()}
    )


@pytest.mark.parametrize(
    "table",
    [
        _none_written(brand="I would not buy any of them"),
        _none_written(brand="Keine", zoom=None, price=None),
        _none_written(brand="rien", zoom="rien", price="rien"),
        _none_written(brand=None, zoom=-99, price=-99),
        _none_written(brand=None).assign(sq=(WITH_NONE["brand"] == "none") * 1),
        _none_written(brand=None, alternative="I would buy none of these"),
        WITH_NONE.assign(record=WITH_NONE.index, asc=(WITH_NONE["brand"] != "none") * 1),
    ],
)
def test_none_is_found_in_any_words(table):
    assert_alike(table, WITH_NONE)


def test_a_pick_that_would_not_be_bought_is_a_forced_choice_and_a_choice_of_none():
    refused = of_sets(ROWS, RANDOM.random(300) < 0.4)
    found = read(ROWS.assign(none=refused * 1))
    first, forced = found[:1200], found[1200:]
    assert first.query("none == 1")["chosen"].tolist() == refused[::3].tolist()
    assert first.query("none == 0")["chosen"].tolist() == (ROWS["chosen"] * ~refused).tolist()
    assert (
        forced["chosen"].tolist() == ROWS["chosen"][refused].tolist() and not forced["none"].any()
    )


def test_skipped_tasks_are_no_option_of_none():
    with pytest.warns(UserWarning, match="1 of the sets in which nothing was chosen"):
        assert_alike(ROWS.assign(chosen=ROWS["chosen"] * (ROWS.index < 897)), ROWS[:897])
    blank = ROWS.index >= 855
    table = ROWS.assign(chosen=ROWS["chosen"] * ~blank)
    with pytest.raises(DataError, match=r"row 855: nothing is chosen.*`skip_missing=True`"):
        read(table)
    with pytest.warns(UserWarning, match="15 of the sets"):
        assert_alike(table, ROWS[~blank], skip_missing=True)
    assert read(table.assign(none=blank * 1)).query("none == 1")["chosen"].sum() == 15


def test_numbers_from_1_to_n_are_amounts_only_along_a_line():
    rows = survey(60, 10).assign(grade=np.random.default_rng(1).integers(1, 5, 1800))
    levels = {f"grade={n}" for n in range(1, 5)}
    for worths, wanted in {
        (0, 2, 2, 0): levels,
        (0, 0, 0, 0): levels,
        (0, 1, 2, 3): {"grade"},
    }.items():
        table = rows.assign(chosen=chosen_by(np.array(worths)[rows["grade"] - 1]))
        assert {name for name in features(table) if "grade" in name} == wanted
    assert "grade" in features(rows, kinds={"grade": "numeric"})


@pytest.mark.parametrize("codes", [(10, 20, 30), (-1, 0, 1), (1, 2, 4)])
def test_other_numbers_are_levels_only_if_their_worth_rises_and_falls(codes):
    place = np.random.default_rng(1).integers(3, size=900)
    for worths, count in {(0, 2, 0): 3, (0, 2, 2): 1, (0, 0, 0): 1}.items():
        table = ROWS.assign(grade=np.take(codes, place), chosen=chosen_by(np.take(worths, place)))
        assert sum("grade" in name for name in features(table)) == count


def test_codes_stay_levels_beside_a_slip_or_a_code_for_none():
    codes = {"acme": 2, "bolt": 1, "core": 3, "none": 4}
    slipped, with_none = (
        x.assign(grade=x["brand"].map(codes)).drop(columns="brand") for x in (ROWS, WITH_NONE)
    )
    slipped.loc[5, "grade"] = 22
    assert features(slipped) > {"grade=1", "grade=2", "grade=3"}
    assert features(with_none) == {"grade=1", "grade=2", "grade=3", "zoom", "price", "none"}


def test_numbered_alternatives_have_worths_where_they_differ():
    numbers = {f"alternative={n}" for n in (1, 2, 3)}
    assert not features(ROWS) & numbers
    assert not features(ROWS.assign(alternative=3 - 2 * ROWS["chosen"] - LAST)) & numbers
    assert features(ROWS.assign(price=ROWS["price"] + 90 * ROWS["alternative"])) > numbers
    assert features(ROWS.assign(chosen=chosen_by(ROWS["alternative"]))) > numbers
    assert not features(ROWS.assign(brand=["acme", "bolt", "core"] * 300)) & numbers


def test_an_attribute_that_is_listed_in_order_stays_one():
    rows = ROWS.assign(years=ROWS["alternative"], chosen=chosen_by(ROWS["alternative"]))
    assert "years" in features(rows.drop(columns="alternative"))


def test_a_word_among_numbers_makes_levels_and_a_blank_may_not_apply():
    rows = ROWS.assign(data=RANDOM.choice(["0.5", "2", "10", "Unlimited"], 900))
    assert features(rows) > {"data=0.5", "data=10", "Unlimited"}
    wait = pd.Series(RANDOM.integers(5, 30, 900)).where(ROWS["brand"] == "bolt")
    found = read(ROWS.assign(wait=wait))
    apart = wait.fillna(wait.median()).diff()[ROWS["alternative"] > 1]
    assert found["wait"].diff()[apart.index].corr(apart) == pytest.approx(1)


def test_a_set_with_a_blank_cell_is_left_out_on_request():
    table = ROWS.assign(brand=ROWS["brand"].mask(ROWS.index == 898))
    assert_alike(table, ROWS[:897], skip_missing=True)


def test_a_short_list_of_items_with_nothing_else_is_an_attribute():
    rows = ROWS[[*SETS, "alternative", "chosen"]].assign(item=ROWS["brand"])
    assert features(rows) == {"acme", "bolt", "core"}
    assert not features(rows, item="item")


LAST = (ROWS["alternative"] == picked(ROWS) % 3 + 1) * 1
WORTH = ROWS.groupby(SETS)["price"].transform("mean")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"worst": LAST}, "worst is '1' only in rows that were not chosen"),
        ({"again": ROWS["chosen"].where(ROWS["task"] == 0)}, "again singles out the chosen row"),
        ({"kept": ROWS["chosen"].map({1: "x"})}, "kept is 'x' in hardly any but the chosen"),
        ({"again": LAST.where(ROWS["task"] == 0)}, "again marks one row of a few sets"),
        ({"again": chosen_by(2.5 * ROWS["chosen"])}, "again marks one row of each set"),
        ({"maker": pd.factorize(ROWS["brand"])[0]}, "maker only renames brand"),
        ({"none": 1 + ROWS["task"] % 2}, "none seems to say whether they would buy nothing"),
        ({"none": ROWS["chosen"] * (ROWS["task"] % 2)}, "make it 1 in every row of the sets"),
        ({"order": 3 - 2 * ROWS["chosen"] - LAST}, "order singles out the chosen row"),
        ({"keep": (WORTH < 200) * 1}, "keep seems to say whether they would buy"),
        (
            {"code": ROWS["brand"] + (ROWS["price"] + ROWS["zoom"]).astype(str)},
            "code settles every",
        ),
        ({"wt": 1 + ROWS["respondent"] % 3}, "`weight='wt'`"),
    ],
)
def test_a_column_that_may_be_no_attribute_stops_until_it_is_settled(cells, message):
    (name,) = cells
    with pytest.raises(DataError, match=rf"{message}.*`kinds={{'{name}': 'ignored'}}`"):
        read(ROWS.assign(**cells))
    assert_alike(ROWS.assign(**cells), kinds={name: "ignored"})


def test_what_is_the_same_for_a_whole_set_must_be_settled_beside_none():
    table = WITH_NONE.assign(seconds=of_sets(WITH_NONE, RANDOM.random(300)))
    with pytest.raises(DataError, match="seconds never differs between the offers"):
        read(table)
    assert "seconds" in features(table, kinds={"seconds": "numeric"})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ROWS.assign(brand=ROWS["brand"].mask(ROWS.index == 5)), "row 5: brand is missing"),
        (ROWS.assign(price=ROWS["price"].mask(ROWS.index == 5)), "row 5: price is missing"),
        (ROWS.assign(price=ROWS["price"].astype(str).mask(ROWS.index == 5, "12O")), "'12O', among"),
        (ROWS.assign(chosen=ROWS["chosen"] - LAST), "best-worst.*set each -1 to 0"),
        (ROWS.assign(task=ROWS["task"] % 8), "row 0: .*as where waves share numbers"),
        (ROWS.assign(chosen=ROWS["chosen"].map({1: 1})), "write 0 in the rows that were not"),
        (wide(ROWS).replace({"choice": {1: 0, 2: 1, 3: 2}}), "alternatives whose columns end in 3"),
        (wide(ROWS).replace({"choice": {1: 0, 2: 1, 3: 1}}), "columns end in 1 and 2 and 3"),
        (wide(ROWS).assign(choice=[1, 2, 3, -99] * 75), "row 3: choice is '-99', which names no"),
        (wide(ROWS).assign(task=1), "a whole task.*add a column that numbers the rows"),
        (wide(ROWS).rename(columns={"zoom_1": "a2_1"}), "'a2_1' could be of either"),
        (pd.DataFrame({"user": 1, "task": [1, 2], "shown": "N3-1 N4-0"}), "give each item a row"),
    ],
)
def test_what_cannot_be_read_is_named(table, message):
    with pytest.raises(DataError, match=message):
        read(table)


def test_answer_sheets_and_packed_impressions_are_not_read_as_something_else():
    sheet = pd.DataFrame(RANDOM.integers(1, 5, (40, 6))).add_prefix("Task").assign(user=range(40))
    with pytest.raises(DataError, match=r"Task0 on look like tasks.*each alternative has a row"):
        Encoding.fit(sheet)
    sheet = sheet.rename(columns=lambda name: name.replace("Task", "Q")).assign(
        version=range(1, 41)
    )
    with pytest.raises(DataError, match=r"version \(1 to 40\) is not on the scale .* \(1 to 4\)"):
        Encoding.fit(sheet)
    with pytest.raises(DataError, match=r"give each item a row.*`choice_set=`"):
        Encoding.fit(pd.DataFrame({"user": [1, 2], "item": ["N3-1 N4-0", "N1-0 N2-1"]}))


def test_a_respondent_has_one_weight():
    table = ROWS.assign(weight=1 + ROWS["respondent"] % 3)
    found = Encoding.fit(table, choice_set="task", weight="weight")[1].weight
    np.testing.assert_allclose(found / found[0], table["weight"])
    with pytest.raises(DataError, match="with one choice each they have none"):
        read(table[table["task"] == 0], weight="weight")
    with pytest.raises(DataError, match=r"row 3: weight is .* another weight"):
        read(table.assign(weight=1 + table["task"]), weight="weight")
    assert "weight" in features(ROWS.assign(weight=RANDOM.random(900)))


@pytest.mark.parametrize("typed", ["16\xa0GB", "16 GB.", "16  GB", "\uff11\uff16 GB"])
def test_a_level_that_is_typed_another_way_is_that_level(typed):
    assert spelling(typed) == spelling("16 GB") != spelling("1.6 GB")

import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfis.data.cells.numbers import numbers
from bpfis.data.errors import DataError
from bpfis.data.tables import read_table, write_csv

CLEAN = "user,item,rating\n007,é,4.5\nNA,null,3\n7,b,1.25\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, **options):
        (tmp_path / "r.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table("r.csv", **options)

    return read


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "two colons": CLEAN.replace(",", "::"),
    "spaces alone": CLEAN.replace(",", " "),
    "columns lined up with spaces": " " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "json lines": '{"user": "007", "item": "é", "rating": 4.5}\n\n'
    '{"user": "NA", "item": "null", "rating": 3}\n{"user": "7", "item": "b", "rating": "1.25"}',
    "semicolons and decimal commas": SEMICOLONS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "latin-1": CLEAN.encode("latin-1"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "no last newline": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "header repeated": CLEAN.replace("NA,", "user,item,rating\nNA,"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "My ratings\n" + CLEAN,
    "padded title": "My ratings,,\n,,\n" + CLEAN,
    "title with a comma": "Ratings, by month\n" + CLEAN,
    "title as wide as the table": "Ratings, by month, final\n\n" + CLEAN,
    "title with a comma over semicolons": "Ratings, by month\n" + SEMICOLONS,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows": CLEAN.replace("\n", ",\n").replace("rating,", "rating"),
    "trailing separator in the header": CLEAN.replace("rating", "rating,"),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_saved_forms_give_the_clean_table(read, content):
    frame = read(content)
    assert frame.columns.tolist() == ["user", "item", "rating"]
    assert frame["user"].tolist() == ["007", "NA", "7"]
    assert frame["item"].tolist() == ["é", "null", "b"]
    assert numbers(frame, "rating").tolist() == [4.5, 3, 1.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "r.csv: the file is empty"),
        ("\n \n", "r.csv: the file is empty"),
        (CLEAN + "\n1,2\n", "r.csv, line 6: expected 3 fields but found 2"),
        (CLEAN + "1,2,3,4\n", "r.csv, line 5: expected 3 fields but found 4"),
        ("user,item\n1,2,3\n4,5,6\n", "r.csv, line 2: expected 2 fields but found 3"),
        ('a,b\n1,"x\n2,y\n3,z\n', "r.csv, line 2: a quotation mark is not closed"),
        ('a,b\n1,"x\n2,"y\n3,z\n', "r.csv, line 2: a quotation mark is not closed"),
        ('a,b\n1,x\n2,"y', "r.csv, line 3: a quotation mark is not closed"),
        ("user,item,User\n1,2,3\n", "r.csv, line 1: the header has two columns named 'user'"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "r.csv: the gzip file is truncated"),
        ("1|Up|1\n2|Heat, The|0\n3|Ran|0\n", "r.csv, line 1: the header is missing"),
        ("5 0:1 9:1\n3 1:1 7:0.5\n", "r.csv: this is libFM's format"),
        ('{"a": 1}\n{"a": \n', "r.csv, line 2: not a whole JSON object"),
        ('[\n {"a": 1}\n]', "r.csv, line 1: .* JSON is read as JSON Lines"),
        (b"PAR1 and no more", "r.csv: the Parquet file is truncated"),
        (b"PK\x03\x04", "r.csv: a zip archive, or a damaged or locked workbook"),
        (CLEAN + "1,\0,2\n", "r.csv, line 5: binary data"),
    ],
)
def test_bad_files_get_one_line_with_the_cause(read, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(content)
    assert "\n" not in str(caught.value)


def test_a_folder_and_a_missing_file(tmp_path):
    with pytest.raises(DataError, match="this folder has no Parquet files"):
        read_table(tmp_path)
    with pytest.raises(DataError, match=r"absent\.csv: no such file"):
        read_table(tmp_path / "absent.csv")


def test_required_columns_are_found_in_any_case(read):
    frame = read("made,today\n USERID ,Tag\n1,x\n", columns=["userId", "tag"])
    assert frame.to_dict("list") == {"userId": ["1"], "tag": ["x"]}
    with pytest.raises(DataError, match="no column named 'time'; the columns are 'user', 'item'"):
        read(CLEAN, columns=["time"])


def test_no_header_and_a_long_separator(read):
    frame = read("1::Up: a, b\n2::Heat\n", columns=["id", "title"], header=False, separator="::")
    assert frame.to_dict("index") == {
        1: {"id": "1", "title": "Up: a, b"},
        2: {"id": "2", "title": "Heat"},
    }


def test_an_encoding_can_be_named(read):
    russian = "user,item\n1,Ёлки\n".encode("cp1251")
    assert read(russian, encoding="cp1251")["item"].tolist() == ["Ёлки"]
    for wrong, cause in (("utf-8", "can't decode byte"), ("klingon", "unknown encoding")):
        with pytest.raises(DataError, match=f"r.csv: .*{cause}"):
            read(russian, encoding=wrong)


@given(
    st.lists(st.text("aZ^~éÉüß€“½ ", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
)
def test_the_encoding_is_found_whatever_the_cells_hold(tmp_path_factory, titles, encoding):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_bytes("".join(f"^é~^,{title}\n" for title in ["title", *titles]).encode(encoding))
    assert read_table(path)["title"].tolist() == titles


@pytest.mark.parametrize("rows", [1, 2, 60])
def test_digits_and_marks_are_not_taken_for_utf_16(read, rows):
    assert read("0^0^5^x\n" * rows, header=False, separator="^").shape == (rows, 4)


def test_a_short_latin_file_is_not_taken_for_utf_16(read):
    assert read("0,2,naïve,5\n".encode("cp1252"), header=False).iloc[0, 2] == "naïve"


def test_a_letter_far_down_a_file_decides_its_encoding(read):
    frame = read(("id,title\n" + "1,Heat\n" * 50_000 + "2,Léon\n").encode("cp1252"))
    assert frame["title"].iloc[-1] == "Léon"


def test_json_keeps_long_ids_beside_gaps(read):
    frame = read('{"user": 9007199254740993, "tags": ["a"]}\n{"tags": []}\n')
    assert frame["user"][1] == "9007199254740993"
    assert frame["tags"].tolist() == [["a"], []]


def test_stray_quotes_are_text_when_unquoted(read):
    assert read('id\tname\n1\t"Al\n2\t12" B\n', quoted=False)["name"].tolist() == ['"Al', '12" B']


def test_one_column_and_no_rows(read):
    assert read("user\na b\nc\n")["user"].tolist() == ["a b", "c"]
    assert read("user,item\n").shape == (0, 2)


def test_lines_count_titles_gaps_and_cells_that_span_lines(read):
    frame = read('Title\nuser,rating\n"a\nb",1\n\n \nc,good\n')
    assert frame.index.tolist() == [3, 7]
    with pytest.raises(DataError, match=r"r\.csv, line 7: rating is 'good', which is not a number"):
        numbers(frame, "rating")


def test_parquet_keeps_types_and_a_named_index(read):
    table = pd.DataFrame({"item": [3, 4], "tags": [["a"], ["b", "c"]], "code": ["007", None]})
    frame = read(table.set_index("item").to_parquet())
    assert frame["item"].tolist() == [3, 4]
    assert list(frame["tags"][1]) == ["b", "c"]
    assert frame["code"][0] == "007"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "2"], [1.234, 2]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1,234", "1,000,000"], [1234, 1e6]),
        (["1.234", "1.234,5"], [1234, 1234.5]),
        (["1\u00a0234,5", "−2"], [1234.5, -2]),
        (["$1,200.50", "($3.00)", "4-", "50%"], [1200.5, -3, -4, 0.5]),
        (["TRUE", "no", "1e3"], [1, 0, 1000]),
    ],
)
def test_the_column_settles_how_numbers_are_written(cells, expected):
    assert numbers(pd.DataFrame({"x": cells}), "x").tolist() == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2", "1,234"], "row 1: x is '1,234', where the mark could be for decimals or thousands"),
        (["1.5", "2.5", "3,5"], "row 2: x is '3,5', but other rows use another decimal mark"),
        (["1", None, "NA"], r"row 1: x is missing \(2 such rows\)"),
        ([1.0, np.inf], "row 1: x is 'inf', which is not finite"),
        ([1, [2]], r"row 1: x is '\[2\]', which is not a number"),
    ],
)
def test_unclear_numbers_are_refused(cells, message):
    with pytest.raises(DataError, match=message):
        numbers(pd.DataFrame({"x": cells}), "x")


def test_a_point_may_group_thousands_in_a_semicolon_file(read):
    with pytest.raises(DataError, match=r"line 2: n is '1\.234', where the mark could be"):
        numbers(read("a;n\nx;1.234\ny;12\n"), "n")
    assert numbers(read("a;n\nx;1.234\ny;0.125\n"), "n").tolist() == [1.234, 0.125]


def test_missing_numbers_can_be_allowed():
    values = numbers(pd.DataFrame({"x": ["1", None, "n/a"]}), "x", allow_missing=True)
    np.testing.assert_array_equal(values, [1, np.nan, np.nan])


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_formulas_stay_text_and_numbers_stay_numbers(dtype):
    text = pd.Series(["=1+1", "+a", "-2+3", "@b", "\tc", "-7", "$x_1$", None], dtype=dtype)
    out = io.StringIO()
    write_csv(pd.DataFrame({"=name": text, "score": -1.5}), out)
    cells = ["'=1+1", "'+a", "'-2+3", "'@b", "'\tc", "-7", "$x_1$", ""]
    assert out.getvalue() == "'=name,score\n" + "".join(f"{cell},-1.5\n" for cell in cells)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    write_csv(pd.DataFrame({"a": ["é"]}), path, header=False)
    with pytest.raises(UnicodeEncodeError):
        write_csv(pd.DataFrame({"a": pd.Series(["\ud800"], dtype=object)}), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == "é\n".encode()


cell = st.text("ab07é,;|\"\n\t .=@-'", min_size=1).filter(lambda text: text == text.strip())


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=6))
def test_text_survives_writing_and_reading(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_csv(pd.DataFrame(rows, columns=["user", "item"]), path)
    assert list(read_table(path, quoted=True).itertuples(index=False, name=None)) == rows


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1))
def test_decimal_commas_read_as_decimal_points_do(cents):
    english = [f"{amount / 100:,.2f}" for amount in cents]
    german = [text.translate(str.maketrans(",.", ".,")) for text in english]
    for cells in (english, german):
        assert numbers(pd.DataFrame({"x": cells}), "x").tolist() == [c / 100 for c in cents]


@pytest.mark.parametrize("separator", ["\t", "|"])
def test_a_stray_quote_among_tabs_swallows_no_rows(read, separator):
    notes = ['"Weird" Al', '"open', "plain", 'a 12"', "last"]
    text = "".join(
        f"{n}{separator}{note}\n" for n, note in zip("i01234", ["n", *notes], strict=True)
    )
    assert read(text)["n"].tolist() == notes


def test_quoted_cells_among_tabs_are_still_read(read):
    assert read('i\tn\n1\t"a\nb"\n2\t"c ""d"""\n')["n"].tolist() == ["a\nb", 'c "d"']


def test_a_quoted_cell_that_holds_whole_rows_is_in_doubt(read):
    text = 'i,j,n\n1,1,"open\n2,2,plain\n3,3,a 12"\n'
    with pytest.raises(DataError, match=r"line 2: a quoted cell runs over 3 lines.*`quoted=False`"):
        read(text)
    assert (len(read(text, quoted=False)), len(read(text, quoted=True))) == (3, 1)


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        (r'"say \"hi, you\" now"', 'say "hi, you" now'),
        (r'"a 12\""', 'a 12"'),
        (r'"\"a\\b\""', r'"a\b"'),
        (r'"C:\films\"', "C:\\films\\"),
    ],
)
def test_quotes_as_databases_escape_them(read, cell, meant):
    assert read(f'"i","n"\n"1",{cell}\n"2","b"\n')["n"].tolist() == [meant, "b"]


@pytest.mark.parametrize("ragged", ["3,a,b,", "3,a,b"])
def test_a_ragged_row_is_blamed_among_rows_that_end_in_a_separator(read, ragged):
    with pytest.raises(DataError, match="line 4: expected 2 fields but found 3"):
        read(f"id,name\n1,a,\n2,b,\n{ragged}\n4,c,\n")


def test_a_workbook_is_read_as_its_text_would_be(tmp_path):
    cells = {
        "user": ["007", "NA", 7],
        "item": ["é", 9780000000012, "a\nb"],
        "rating": [4.5, 3, 1.25],
    }
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as book:
        pd.DataFrame([["My ratings"]]).to_excel(book, sheet_name="A", header=False, index=False)
        pd.DataFrame(cells).to_excel(book, sheet_name="A", startrow=2, index=False)
        pd.DataFrame({"item": [2**60], "x": 1}).to_excel(book, sheet_name="B", index=False)
    frame = read_table(f"{path}#A")
    assert frame["user"].to_dict() == {4: "007", 5: "NA", 6: "7"}
    assert frame["item"].tolist() == ["é", "9780000000012", "a b"]
    assert numbers(frame, "rating").tolist() == cells["rating"]
    assert read_table(f"{path}#B")["item"].item().endswith("E+18")  # which is refused as an id
    for name in (path, f"{path}#C"):
        with pytest.raises(DataError, match=r"are \['A', 'B'\]; name one, as in .*book.xlsx#A"):
            read_table(name)
    pd.DataFrame(cells).to_excel(path, index=False)
    assert len(read_table(path)) == 3


@pytest.mark.parametrize(
    ("text", "width"),
    [
        ("item,genres\n1,a|b|c\n2,d|e|f\n", 2),
        ("item;price;size\n1;2,5;3,5\n2;4,5;1,5\n", 3),
        ("item|title\n1|Heat, The\n2|Up, Up\n", 2),
        ("item\ttags\n1\ta,b,c\n2\td;e,f\n", 2),
        ("item,tags\n1,a;b;c\n2,d;e;f\n", 2),
        ("item,path\n1,a::b\n2,c::d\n", 2),
    ],
)
def test_marks_within_cells_are_no_separator(read, text, width):
    assert read(text).shape == (2, width)


@pytest.mark.parametrize("title", ["Amélie", "Война и мир", "À bout de souffle, voilà"])
def test_one_cut_byte_spoils_no_other_cell(read, title):
    frame = read(f'id,title\n1,"{title}"\n2,Caf'.encode() + b"\xc3\n3,Heat\n")
    assert frame["title"].tolist()[::2] == [title, "Heat"]


def test_plain_text_and_windows_text_are_named_and_left_as_they_are(read):
    assert read("user,item,rating\n1,2,3\n").attrs["encoding"] == "ascii"
    titles = ["SÃO PAULO", "“Été”", "Ørsted ½ €"]
    assert read("\n".join(["title", *titles]).encode("cp1252"))["title"].tolist() == titles


def test_a_very_long_cell_is_read(read):
    text = "word\n" * 40_000 + "end"
    assert read(f'id,review\n1,"{text}"\n2,short\n')["review"].tolist() == [text, "short"]

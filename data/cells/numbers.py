"""Cells as numbers: yes-or-no words, decimal commas, thousands marks, currencies and per cents."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bpfis.data.cells.values import (
    NO_VALUE,
    UNSETTLED,
    Notation,
    Parsed,
    distinct,
    key_of,
    sample_texts,
)
from bpfis.data.errors import refuse

FLAGS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso"), 0.0),
}

_CURRENCY = re.compile(r"[$€£¥]")
_GAPS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_ACCOUNTING = re.compile(r"\(([^a-z()-]*\d[^a-z()-]*)\)|([\d.,]*\d)-")
_UNIT = re.compile(r"^[$€£¥]\s?|(?<=^-)[$€£¥]|\s?[$€£¥%]$")
_WITH_POINT = re.compile(
    r"[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.ASCII
)
_WITH_COMMA = re.compile(r"[-+]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?|,\d+)(e[-+]?\d+)?", re.ASCII)


def numbers(frame: pd.DataFrame, column: Any, *, allow_missing: bool = False) -> np.ndarray:
    """A column as finite float64 numbers, with NaN for missing cells where that is allowed."""
    values, textual, _ = try_numbers(frame, column)
    refuse(frame, column, textual, "is {}, which is not a number")
    refuse(frame, column, np.isinf(values), "is {}, which is not finite")
    refuse(frame, column, np.isnan(values) & (not allow_missing), "is missing")
    return values


def looks_numeric(column: pd.Series) -> bool:
    """Whether most of a sample is numbers. This spares parsing a column of text."""
    if column.dtype.kind in "biufmM":
        return column.dtype.kind != "M"
    texts = sample_texts(column)
    words = _words(any(map(_CURRENCY.search, texts)))
    bare = map(_bare_number, texts)
    found = [
        text in words or _WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text) for text in bare
    ]
    return 2 * sum(map(bool, found)) >= len(texts)


def try_numbers(frame: pd.DataFrame, column: Any, fitted: Notation | None = None) -> Parsed:
    """A column's numbers.

    Whether `1,234` is a little over one or over a thousand is settled by the column's other
    cells, then by the `fitted` notation, then by their size, and is otherwise refused.
    """
    cells, known = frame[column], fitted or UNSETTLED
    no_text = np.zeros(len(cells), bool)
    if cells.dtype.kind in "biuf":
        return Parsed(cells.to_numpy(np.float64, na_value=np.nan, copy=True), no_text)
    codes, values = distinct(cells)
    if values.dtype.kind == "m":
        values = values.total_seconds()
    points_may_group = known.decimal == "," or frame.attrs.get("separator") == ";"
    if (plain := _plain_numbers(values, points_may_group)) is not None:
        decimal = "." if (plain > np.floor(plain)).any() else ""
        return Parsed(np.append(plain, np.nan)[codes], no_text, Notation(decimal))

    def rows(marked: Any) -> np.ndarray:
        return np.append(marked, False).astype(bool)[codes]

    written = list(map(str, values.tolist()))
    texts = list(map(_bare_number, written))
    free = fitted.free if fitted else any(map(_CURRENCY.search, written))
    words = _words(free)
    point = np.array([_WITH_POINT.fullmatch(text) is not None for text in texts], bool)
    comma = np.array([_WITH_COMMA.fullmatch(text) is not None for text in texts], bool)
    textual = (
        ~point & ~comma & np.array([t not in NO_VALUE and t not in words for t in texts], bool)
    )
    decimal = "," if (comma & ~point).any() else "." if (point & ~comma).any() else known.decimal
    if not decimal:
        decimal = _by_size(written, texts)
    # Marks say nothing in a column of other text, where the text is the thing to report.
    if not textual.any() and decimal == ",":
        cause = "is {}, but other rows use another decimal mark; use one throughout"
        if (point & ~comma).any():
            refuse(frame, column, rows(min(point & ~comma, comma & ~point, key=sum)), cause)
    elif not textual.any() and not decimal:
        cause = (
            "is {}, where the mark could be for decimals or thousands; write numbers "
            "without thousands marks, and decimals to other than three places"
        )
        unclear = ["," in text or (points_may_group and "." in text) for text in texts]
        refuse(frame, column, rows(unclear), cause)

    parsed = np.array([words.get(text, np.nan) for text in texts] + [np.nan])
    for code in np.flatnonzero(point | comma):
        text = texts[code]
        if comma[code] and decimal == ",":
            text = text.replace(".", "").replace(",", ".")
        parsed[code] = float(text.replace(",", "")) / (100 if "%" in written[code] else 1)
    return Parsed(parsed[codes], rows(textual), Notation(decimal, free))


def _by_size(written: list[str], texts: list[str]) -> str:
    """The decimal mark of cells such as `1,199`, if they are among hundreds, or are dollars."""
    whole = [int(text) for text in texts if text.isdecimal() and int(text)]
    marks = {mark for text in texts for mark in ",." if mark in text}
    dollars = marks == {","} and all(re.match("[$£¥]", x) for x in written if "," in x)
    if len(marks) == 1 and (dollars or (whole and np.median(whole) >= 100)):
        return "." if marks == {","} else ","
    return ""


def _words(prices: bool) -> dict[str, float]:
    return FLAGS | {"free": 0.0} if prices else FLAGS


def _bare_number(cell: str) -> str:
    """A cell without the dress that a spreadsheet gives numbers: `($1 200)` becomes `-1200`."""
    text = unicodedata.normalize("NFKC", key_of(cell)).lower().replace("−", "-")
    if negative := _ACCOUNTING.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    return _GAPS.sub("", _UNIT.sub("", text, count=1)) or text


def _plain_numbers(values: pd.Index, points_may_group: bool) -> np.ndarray | None:
    """The quick path, for values that are all written as programs write them."""
    if values.dtype.kind in "biuf":
        return values.to_numpy(np.float64)
    try:
        text = pa.array(values, pa.large_string())
        if points_may_group and values.str.fullmatch(r"[-+]?\d{1,3}\.\d{3}").any():
            return None
        return text.cast(pa.float64()).to_numpy()
    except (pa.ArrowException, AttributeError, TypeError):
        return None

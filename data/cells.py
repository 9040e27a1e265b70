"""Reading cells as numbers, yes/no flags or dates, and naming a cell's place in a message.

Work is done on a column's distinct values, so its cost hardly grows with the rows.
"""

import re
import unicodedata
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bpfis.data.errors import DataError

# What spreadsheets, R and databases write for a missing number.
NO_VALUE = frozenset(
    {"", "na", "n/a", "#n/a", "nan", "<na>", "nat", "null", "none", "\\n", "-"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
FLAGS = {
    **dict.fromkeys(("true", "yes", "wahr", "vrai", "verdadero"), 1.0),
    **dict.fromkeys(("false", "no", "falsch", "faux", "falso"), 0.0),
}

_GAPS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_ACCOUNTING = re.compile(r"\(([^a-z()-]*\d[^a-z()-]*)\)|([\d.,]*\d)-")
_UNIT = re.compile(r"^[$€£¥]\s?|(?<=^-)[$€£¥]|\s?[$€£¥%]$")
_WITH_POINT = re.compile(
    r"[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.ASCII
)
_WITH_COMMA = re.compile(r"[-+]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?|,\d+)(e[-+]?\d+)?", re.ASCII)
_YEAR_FIRST = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?([T ].*)?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|(?<=/)\d\d)(,? .*)?")
_MONTH_NAMED = re.compile(
    r"(\d\d?[- ]MONTH[- ]|MONTH \d\d?,? )(\d\d){1,2}(,? .*)?".replace(
        "MONTH", r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
    ),
    re.IGNORECASE,
)


def labelled(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """`frame`, called `name` in messages unless it came from a file."""
    if not isinstance(frame, pd.DataFrame):
        raise DataError(f"{name}: expected a pandas DataFrame, not {type(frame).__name__}")
    if not frame.columns.is_unique:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"{name}: two columns are named {twice!r}")
    frame = frame.copy(deep=False)
    frame.attrs = {"source": name, **frame.attrs}
    return frame


def source_of(frame: pd.DataFrame) -> str:
    return str(frame.attrs.get("source", "table"))


def place(frame: pd.DataFrame, position: int) -> str:
    """`ratings.csv, line 12` for a row of a file; `ratings, row 11`, by its label, otherwise."""
    label = frame.index[position] if frame.index.dtype.kind in "iu" else position
    return f"{source_of(frame)}, {'line' if frame.index.name == 'line' else 'row'} {label}"


def shown(value: object) -> str:
    """A cell as a message quotes it: short, and on one line."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def distinct(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each row's code, -1 where it is missing, and the values that occur."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return pd.factorize(column)
    codes, values = column.array.codes, column.array.categories
    used = np.zeros(len(values) + 1, bool)
    used[codes] = True
    if used[:-1].all():
        return codes, values
    renumbered = np.append(np.cumsum(used[:-1], dtype=np.int32) - 1, np.int32(-1))
    return renumbered[codes], values[used[:-1]]


def refuse(frame: pd.DataFrame, column: Any, bad: np.ndarray, cause: str) -> DataError:
    """The error for the first row marked in `bad`. `cause` has `{}` where the cell goes."""
    position, count = int(bad.argmax()), int(bad.sum())
    others = f" ({count:,} such rows)" if count > 1 else ""
    cause = cause.replace("{}", shown(frame[column].iloc[position]))
    return DataError(f"{place(frame, position)}: {column} {cause}{others}")


def numbers(frame: pd.DataFrame, column: Any, *, allow_missing: bool = False) -> np.ndarray:
    """A column as finite float64 numbers, with NaN for missing cells where that is allowed.

    Whether `1,234` is a little over one or over a thousand is settled by the column's other
    cells, and refused when they do not settle it.
    """
    values, textual = try_numbers(frame, column)
    if textual.any():
        raise refuse(frame, column, textual, "is {}, which is not a number")
    if np.isinf(values).any():
        raise refuse(frame, column, np.isinf(values), "is {}, which is not finite")
    if not allow_missing and np.isnan(values).any():
        raise refuse(frame, column, np.isnan(values), "is missing")
    return values


def try_numbers(frame: pd.DataFrame, column: Any) -> tuple[np.ndarray, np.ndarray]:
    """A column's numbers, NaN where it has none, and a mask of the cells that hold other text."""
    cells = frame[column]
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(np.float64, na_value=np.nan, copy=True), np.zeros(len(cells), bool)
    try:
        codes, values = distinct(cells)
    except (TypeError, NotImplementedError):  # cells that hold lists
        codes, values = distinct(cells.map(str, na_action="ignore"))
    if values.dtype.kind == "m":
        values = values.total_seconds()
    plain = _plain_numbers(values, frame.attrs.get("separator") == ";")
    if plain is not None:
        return np.append(plain, np.nan)[codes], np.zeros(len(cells), bool)

    written = values.tolist()
    texts = list(map(_bare_number, written))
    point = np.array([_WITH_POINT.fullmatch(text) is not None for text in texts], bool)
    comma = np.array([_WITH_COMMA.fullmatch(text) is not None for text in texts], bool)
    textual = ~point & ~comma & np.array([t not in NO_VALUE and t not in FLAGS for t in texts])
    decimal_comma = bool((comma & ~point).any())
    # Marks say nothing in a column of other text, where the text is the thing to report.
    if not textual.any():
        if decimal_comma and (point & ~comma).any():
            rarer = min(np.append(point & ~comma, False), np.append(comma & ~point, False), key=sum)
            cause = "is {}, but other rows use another decimal mark; use one throughout"
            raise refuse(frame, column, rarer[codes], cause)
        marks = ",." if frame.attrs.get("separator") == ";" else ","
        unclear = [any(mark in text for mark in marks) for text in texts]
        if any(unclear) and (point == comma).all():
            cause = (
                "is {}, where the mark could be for decimals or thousands; write numbers "
                "without thousands marks, and decimals to other than three places"
            )
            raise refuse(frame, column, np.append(unclear, False)[codes], cause)

    parsed = np.array([FLAGS.get(text, np.nan) for text in texts] + [np.nan])
    for code in np.flatnonzero(point | comma):
        text = texts[code]
        if comma[code] and (decimal_comma or not point[code]):
            text = text.replace(".", "").replace(",", ".")
        parsed[code] = float(text.replace(",", "")) / (100 if "%" in str(written[code]) else 1)
    return parsed[codes], np.append(textual, False)[codes]


def _bare_number(cell: object) -> str:
    """A cell without the dress that a spreadsheet gives numbers: `($1 200)` becomes `-1200`."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().lower().replace("−", "-")
    if negative := _ACCOUNTING.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    return _GAPS.sub("", _UNIT.sub("", text, count=1)) or text


def apparent_kind(column: pd.Series) -> str | None:
    """ "numeric" or "date" if most of a sample looks so. This spares parsing a column of text."""
    if column.dtype.kind in "biufmM":
        return "date" if column.dtype.kind == "M" else "numeric"
    filled = column.dropna()
    sample = [str(cell).strip() for cell in filled.iloc[:: len(filled) // 200 + 1].tolist()]
    sample = [text for text in sample if text.lower() not in NO_VALUE]
    bare = map(_bare_number, sample)
    numeric = [
        text in FLAGS or _WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text) for text in bare
    ]
    if 2 * sum(map(bool, numeric)) >= len(sample):
        return "numeric"
    spellings = (_YEAR_FIRST, _YEAR_LAST, _MONTH_NAMED)
    dates = sum(any(spelling.fullmatch(text) for spelling in spellings) for text in sample)
    return "date" if 2 * dates >= len(sample) else None


def _plain_numbers(values: pd.Index, points_may_group: bool) -> np.ndarray | None:
    """The quick path, for values that are all written as programs write them."""
    if values.dtype.kind in "biuf":
        return values.to_numpy(np.float64)
    try:
        text = pa.array(values, pa.large_string())
        if points_may_group and values.str.fullmatch(r"[-+]?\d{1,3}\.\d{3}").any():
            return None
        return text.cast(pa.float64()).to_numpy()
    except (pa.ArrowException, TypeError):
        return None


def try_dates(frame: pd.DataFrame, column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Dates and times as seconds since 1970 (UTC), and a mask of other text."""
    cells = frame[column]
    if cells.dtype.kind == "M":
        return _seconds(pd.to_datetime(cells, utc=True)), np.zeros(len(cells), bool)
    codes, values = distinct(cells)
    for zone in (None, "UTC"):  # the quick path, for ISO 8601 throughout
        with suppress(pa.ArrowException, TypeError):
            moments = pa.array(values, pa.large_string()).cast(pa.timestamp("us", zone))
            seconds = moments.cast(pa.int64()).to_numpy() / 1e6
            return np.append(seconds, np.nan)[codes], np.zeros(len(cells), bool)

    texts = [str(value).strip() for value in values.tolist()]
    year_last = [_YEAR_LAST.fullmatch(text) for text in texts]
    day_first = any(found and (int(found[1]) > 12 or found[2] == ".") for found in year_last)
    month_first = any(found and int(found[3]) > 12 for found in year_last)
    unclear = [found is not None and int(found[1]) != int(found[3]) for found in year_last]
    if day_first == month_first and any(unclear):
        cause = "is {}, where the day could be first or second; write dates as 2024-01-31"
        raise refuse(frame, column, np.append(unclear, False)[codes], cause)

    dated = pd.Series([t if _YEAR_FIRST.fullmatch(t) else None for t in texts], dtype=object)
    seconds = _seconds(pd.to_datetime(dated, utc=True, format="ISO8601", errors="coerce"))
    # Other spellings need the parser that takes one value at a time.
    rest = [
        code
        for code in np.flatnonzero(np.isnan(seconds))
        if year_last[code] or _MONTH_NAMED.fullmatch(texts[code])
    ]
    if rest:
        spelt = pd.Series([texts[code] for code in rest], dtype=object)
        seconds[rest] = _seconds(
            pd.to_datetime(spelt, utc=True, format="mixed", dayfirst=day_first, errors="coerce")
        )
    textual = np.isnan(seconds) & np.array([text.lower() not in NO_VALUE for text in texts], bool)
    return np.append(seconds, np.nan)[codes], np.append(textual, False)[codes]


def _seconds(moments: pd.Series) -> np.ndarray:
    naive = moments.dt.tz_localize(None).to_numpy().astype("datetime64[us]")
    return (naive - np.datetime64(0, "us")) / np.timedelta64(1, "s")

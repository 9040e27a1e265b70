"""Cells as dates and as times of day, in seconds."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bpfis.data.cells.numbers import looks_numeric, try_numbers
from bpfis.data.cells.values import (
    NO_VALUE,
    UNSETTLED,
    Notation,
    Parsed,
    distinct,
    sample,
    sample_texts,
)
from bpfis.data.errors import refuse

EARLIEST = 1e8  # seconds since 1970

_YEAR_FIRST = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?([T ].*)?")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|(?<=/)\d\d)(,? .*)?")
_MONTH_NAMED = re.compile(
    r"(\d\d?[- ]MONTH[- ]|MONTH \d\d?,? )(\d\d){1,2}(,? .*)?".replace(
        "MONTH", r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
    ),
    re.IGNORECASE,
)
_CLOCK = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s?(?:([ap])\.?m\.?)?", re.I)


def apparent_kind(column: pd.Series) -> str | None:
    """ "numeric", "date" or "time" if most of a sample looks so."""
    if column.dtype.kind == "M":
        return "date"
    if looks_numeric(column):
        return "numeric"
    texts = sample_texts(column)
    for kind, spellings in (("date", (_YEAR_FIRST, _YEAR_LAST, _MONTH_NAMED)), ("time", (_CLOCK,))):
        if 2 * sum(any(s.fullmatch(text) for s in spellings) for text in texts) >= len(texts):
            return kind
    return None


def moments(frame: pd.DataFrame, column: Any) -> np.ndarray:
    """When each row happened: seconds since 1970, where the numbers' size shows a unit.

    A row with no time is earlier than all others.
    """
    dated = apparent_kind(frame[column]) == "date"
    values, textual, _ = (try_dates if dated else try_numbers)(frame, column)
    advice = f"; empty such cells, or pass `kinds={{{str(column)!r}: 'ignored'}}`"
    refuse(frame, column, textual | np.isinf(values), "is {}, which is not a time", advice)
    known = values[~np.isnan(values)]
    size = np.median(known[:: len(known) // 1000 + 1]) if len(known) else EARLIEST
    unit = next((unit for unit in (1.0, 1e3, 1e6, 1e9) if is_clock(size / unit)), None)
    earliest = known.min(initial=np.inf) / (unit or 1) - 1
    return np.nan_to_num(values / (unit or 1), nan=min(earliest, EARLIEST if unit else np.inf))


def looks_timed(frame: pd.DataFrame, column: Any) -> bool:
    """Whether a column holds dates, or numbers that are times from 1995 to 2040."""
    if (kind := apparent_kind(frame[column])) != "numeric":
        return kind == "date"
    values = pd.to_numeric(sample(frame[column]).astype(object), errors="coerce").astype(float)
    units = (1, 1e3, 1e6, 1e9)
    return len(values) > 0 and any((values / unit).between(7.9e8, 2.2e9).all() for unit in units)


def is_clock(moment: float) -> bool:
    """Whether it can be seconds since 1970, and is no mere number in a sequence."""
    return EARLIEST <= moment < 1e10


def try_dates(frame: pd.DataFrame, column: Any, known: Notation = UNSETTLED) -> Parsed:
    """Seconds since 1970 (UTC). `01/02/2024` is settled by the other cells, then by `known`."""
    cells = frame[column]
    if cells.dtype.kind == "M":
        return Parsed(_seconds(cells), np.zeros(len(cells), bool))
    codes, values = distinct(cells)
    for zone in (None, "UTC"):  # the quick path, for ISO 8601 throughout
        with suppress(pa.ArrowException, TypeError):
            stamps = pa.array(values, pa.large_string()).cast(pa.timestamp("us", zone))
            return _by_row(codes, [], stamps.cast(pa.int64()).to_numpy() / 1e6, known)

    texts = [str(value).strip() for value in values.tolist()]
    year_last = [_YEAR_LAST.fullmatch(text) for text in texts]
    day_first = any(found and (int(found[1]) > 12 or found[2] == ".") for found in year_last)
    month_first = any(found and int(found[3]) > 12 for found in year_last)
    order = day_first if day_first != month_first else None if day_first else known.day_first
    if order is None:
        unclear = [found is not None and int(found[1]) != int(found[3]) for found in year_last]
        cause = "is {}, where the day could be first or second; write dates as 2024-01-31"
        refuse(frame, column, np.array([*unclear, False])[codes], cause)

    seconds = _seconds([t if _YEAR_FIRST.fullmatch(t) else None for t in texts], format="ISO8601")
    # Other spellings need the parser that takes one value at a time.
    rest = [
        c
        for c in np.flatnonzero(np.isnan(seconds))
        if year_last[c] or _MONTH_NAMED.fullmatch(texts[c])
    ]
    seconds[rest] = _seconds([texts[code] for code in rest], format="mixed", dayfirst=bool(order))
    return _by_row(codes, texts, seconds, Notation(day_first=order))


def try_times(frame: pd.DataFrame, column: Any, known: Notation = UNSETTLED) -> Parsed:
    """Seconds since midnight for `14:30` or `2:30 pm`, or the length of a duration so written."""
    codes, values = distinct(frame[column])
    texts = [str(value).strip() for value in values.tolist()]
    clocks = {code: found for code, t in enumerate(texts) if (found := _CLOCK.fullmatch(t))}
    minutes_first = known.minutes_first or any(int(c[1]) > 24 and not c[3] for c in clocks.values())
    seconds = np.full(len(texts), np.nan)
    for code, clock in clocks.items():
        hours = int(clock[1]) % 12 + 12 * (clock[4] in "pP") if clock[4] else int(clock[1])
        total = 3600 * hours + 60 * int(clock[2]) + float(clock[3] or 0)
        seconds[code] = total / 60 if minutes_first and not clock[3] else total
    return _by_row(codes, texts, seconds, Notation(minutes_first=minutes_first))


def _by_row(codes: np.ndarray, texts: list[str], seconds: np.ndarray, notation: Notation) -> Parsed:
    textual = np.append(np.isnan(seconds), False)
    textual[textual] = [texts[code].lower() not in NO_VALUE for code in np.flatnonzero(textual)]
    return Parsed(np.append(seconds, np.nan)[codes], textual[codes], notation)


def _seconds(dates: Any, **how: Any) -> np.ndarray:
    stamps = pd.DatetimeIndex(pd.to_datetime(dates, utc=True, errors="coerce", **how))
    naive = stamps.tz_localize(None).to_numpy().astype("datetime64[us]")
    return (naive - np.datetime64(0, "us")) / np.timedelta64(1, "s")

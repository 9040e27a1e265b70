"""What the readers of cells share. Each works on a column's distinct values, not on its rows."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# What spreadsheets, R and databases write for a missing number.
NO_VALUE = frozenset(
    {"", "na", "n/a", "#n/a", "nan", "<na>", "nat", "null", "none", "\\n", "-"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?"}
)
# Those of them that no category is called. NA can be a country, and None a level.
NULLS = frozenset({"\\n", "null", "(null)", "[null]", "<null>", "<na>", "#n/a", "nan", "nat"})
LISTS = (list, tuple, set, frozenset, np.ndarray)
# Text that a spreadsheet would run, with any apostrophes that already keep it from doing so.
FORMULA = re.compile(r"'*([\t\r]|\s*[-=+@])")

_FLOATS, _NESTED = (float, np.floating), (*LISTS, dict)
_WHOLE_AS_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)\.0")


@dataclass(frozen=True)
class Notation:
    """How a column was written when fitting. It settles what later cells leave open."""

    decimal: str = ""  # "." or ",", if any cell showed which
    free: bool = False  # prices, among which "free" is 0
    day_first: bool | None = None
    minutes_first: bool = False  # 59:10 is minutes and seconds
    brackets: bool = False  # {a,b} and [a, b] are lists, though their members have no quotes
    keep_digits: bool = False  # a comma between digits is part of a number


UNSETTLED = Notation()


class Parsed(NamedTuple):
    values: np.ndarray  # (rows,) float64, with NaN where a cell has no value
    textual: np.ndarray  # (rows,) marks the cells that hold other text
    notation: Notation = UNSETTLED


def distinct(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Each row's code, -1 where it is missing, and the values that occur. Lists become tuples."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        try:
            return pd.factorize(column)
        except (TypeError, NotImplementedError):
            return pd.factorize(pd.Series([_hashable(cell) for cell in column], dtype=object))
    codes, values = column.array.codes, column.array.categories
    used = np.zeros(len(values) + 1, bool)
    used[codes] = True
    if used[:-1].all():
        return codes, values
    renumbered = np.append(np.cumsum(used[:-1], dtype=np.int32) - 1, np.int32(-1))
    return renumbered[codes], values[used[:-1]]


def _hashable(cell: object) -> object:
    if isinstance(cell, LISTS):
        return tuple([str(m) if isinstance(m, _NESTED) else m for m in cell])
    return str(cell) if isinstance(cell, dict) else cell


def sample(column: pd.Series, size: int = 200) -> pd.Series:
    """Some cells that are not missing. Every nth would be fooled by rows that take turns."""
    filled = np.flatnonzero(column.notna())
    return column.iloc[np.random.default_rng(0).choice(filled, min(size, len(filled)), False)]


def sample_texts(column: pd.Series) -> list[str]:
    texts = (str(cell).strip() for cell in sample(column).tolist())
    return [text for text in texts if text.lower() not in NO_VALUE]


def key_of(value: Any) -> str:
    """The text by which an id or a category is matched: `1`, `1.0` and `"1"` all give `"1"`."""
    whole = isinstance(value, Decimal) and value == value.to_integral_value()
    if whole or (isinstance(value, _FLOATS) and value.is_integer()):
        return str(int(value))
    text = (value.decode(errors="backslashreplace") if type(value) is bytes else str(value)).strip()
    if text.startswith('="') and text.endswith('"'):  # so that a spreadsheet keeps leading zeros
        text = text[2:-1]
    # A float column keeps its ".0" when it is saved as CSV.
    if text.endswith(".0") and _WHOLE_AS_FLOAT.fullmatch(text):
        return text[:-2]
    return text if text.isascii() else unicodedata.normalize("NFC", text)

"""Users' and items' ids: reading them, and numbering them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bpfis.data.cells.values import FORMULA, NO_VALUE, distinct, key_of
from bpfis.data.errors import refuse

Id = int | str

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d\d")


# What exports write for a missing id. The words of NO_VALUE can also be real ids.
PLACEHOLDERS = ("(not set)", "(none)", "(null)", "(unknown)", "\\n", "#n/a", "<na>", "undefined")


def placeholders(ids: pd.Series) -> list[str]:
    """The words that stand for a missing id here: those among numbers, or in a heap."""
    codes, values = distinct(ids)
    if values.dtype.kind in "iuf" or not len(values):
        return []
    keys, counts = values.astype(str).str.lower(), np.bincount(codes[codes >= 0])
    doubtful = keys.isin([*NO_VALUE, "unknown"])
    numbered = len(keys) > 10 and keys[~doubtful & ~keys.isin(PLACEHOLDERS)].str.isdigit().all()
    heaped = counts > max(3 * np.median(counts), counts[~doubtful].max(initial=0))
    return [*PLACEHOLDERS, *keys[doubtful & (numbered | heaped)]]


def natural_order(key: str) -> tuple[int, int, str]:
    """Whole numbers by size, then other text."""
    return (0, int(key), "") if _WHOLE.fullmatch(key) else (1, 0, key)


@dataclass(frozen=True)
class IdColumn:
    """One table's ids: row `r` holds `values[codes[r]]`, which is matched by `keys[codes[r]]`."""

    codes: np.ndarray
    keys: list[str]
    values: list[Id]

    def conflicts(self, cells: pd.Series) -> int:
        """The number of rows whose cell differs from that in the last row of their id."""
        codes, last = distinct(cells)[0], np.empty(len(self.keys), np.int32)
        last[self.codes] = codes
        return int((last[self.codes] != codes).sum())


def read_ids(frame: pd.DataFrame, column: Any, advice: str = "") -> IdColumn:
    """`advice` is for a missing id."""
    codes, found = distinct(frame[column])
    refuse(frame, column, codes < 0, "is missing", advice)
    values = found.tolist()
    if found.dtype.kind in "iu":
        return IdColumn(codes, list(map(str, values)), values)

    def check(bad: Any, cause: str, advice: str = "") -> None:
        if np.any(bad):
            refuse(frame, column, np.asarray(bad)[codes], cause, advice)

    if found.dtype.kind == "f":
        limit = 2.0**24 if np.asarray(found).dtype == np.float32 else 2.0**53
        # With a fraction that fills the float's digits, as in 1043808554.1693434754, some are lost.
        full = [x % 1 and float(f"{x:.{int(np.log10(limit)) - 1}g}") != x for x in values]
        lost = (abs(found) >= limit) | np.array(full, bool)
        check(lost, "is {}, a float too long to be exact; read ids as text, as with dtype=str")
    if found.dtype == object and len(codes) and not isinstance(frame[column].iloc[0], tuple):
        check([isinstance(value, tuple) for value in values], "holds a list; give one id a row")
    keys = list(map(key_of, values))
    check([not key for key in keys], "is missing", advice)
    check(
        ["+" in key and bool(_ROUNDED.fullmatch(key)) for key in keys],
        "is {}, which a spreadsheet has rounded; export the ids as text",
    )
    from_file = frame.index.name == "line" and len(codes) > 1
    if from_file and _TOTAL.fullmatch(keys[codes[-1]]) and codes[-1] not in codes[:-1]:
        cause = "is {} in the last row; delete a row of totals, or move a real one up"
        refuse(frame, column, codes == codes[-1], cause)
    own: dict[str, Id] = {}
    for key, value in zip(keys, values, strict=True):
        number = not isinstance(value, str | bytes) and key.lstrip("-").isdigit()
        own.setdefault(key, int(key) if number else key)
    if len(own) < len(keys):
        codes = pd.Index(list(own)).get_indexer(keys)[codes]
    return IdColumn(codes, list(own), list(own.values()))


@dataclass(frozen=True, eq=False)
class Ids:
    """The known users, or the known items. An id's code is its position in `index`."""

    index: pd.Index
    code_of: dict[str, int]

    @classmethod
    def of(cls, values: Sequence[Id]) -> Self:
        keys = (key_of(x) if str(x).startswith('="') else str(x) for x in values)
        return cls(_as_index(values), dict(zip(keys, range(len(values)), strict=True)))

    def extended(self, columns: Sequence[IdColumn]) -> Self:
        """These ids, then the new ones of `columns` in their natural order."""
        new: dict[str, Id] = {}
        for column in columns:
            for key, value in zip(column.keys, column.values, strict=True):
                if not self.code_of or self._code(key) < 0:
                    new.setdefault(key, value)
        if not new:
            return self
        # The first table's type wins, so that ids do not come back half as text.
        first = self.index[0] if len(self.index) else next(iter(new.values()))
        keys = sorted(new, key=natural_order)
        values: list[Id] = [
            key if isinstance(first, str) else int(key) if _WHOLE.fullmatch(key) else new[key]
            for key in keys
        ]
        index = _as_index(values)
        if len(self.index):
            alike = index.dtype == self.index.dtype
            index = self.index.append(index) if alike else _as_index([*self.index, *values])
        codes = dict(zip(keys, range(len(self.index), len(index)), strict=True))
        return type(self)(index, self.code_of | codes)

    def codes(self, column: IdColumn) -> np.ndarray:
        """Each row's code, -1 for an unknown id."""
        return np.array(list(map(self._code, column.keys)), np.int64)[column.codes]

    def _code(self, key: str) -> int:
        if key not in self.code_of and FORMULA.match(key):
            # Our CSV has '@ann for @ann, and other programs pass it on as it stands.
            key = key[1:] if key[0] == "'" else f"'{key}"
        return self.code_of.get(key, -1)


def _as_index(values: Sequence[Id]) -> pd.Index:
    index = pd.Index(list(values))
    # Signed and very large integers together would become floats, and lose digits.
    return pd.Index(list(values), dtype=object) if index.dtype.kind == "f" else index

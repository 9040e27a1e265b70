"""Finding the user, item, response and time columns, and matching ids between tables."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Self, overload

import numpy as np
import pandas as pd

from bpfis.data.cells import distinct, labelled, refuse, shown, source_of
from bpfis.data.errors import DataError

Role = Literal["user", "item", "response", "time"]
Id = int | str


def _id_names(*nouns: str) -> tuple[str, ...]:
    return (f"{nouns[0]}id", nouns[0], *(f"{noun}id" for noun in nouns[1:]), *nouns[1:])


# Folded names, the likeliest first.
NAMES: dict[str, tuple[str, ...]] = {
    "user": (
        *_id_names("user", "customer", "member", "visitor", "client", "reviewer", "account"),
        *("uid", "username", "users"),
    ),
    "item": (
        *_id_names("item", "movie", "film", "product", "article", "book", "bookmark", "track"),
        *_id_names("song", "video", "game", "anime", "recipe", "business", "artist"),
        *("iid", "sku", "asin", "isbn", "items"),
    ),
    "response": (
        *("rating", "ratings", "response", "score", "stars", "click", "clicked", "isclick"),
        *("label", "liked", "target", "userrating", "bookrating", "y"),
    ),
    "time": ("timestamp", "time", "datetime", "date", "ts", "createdat", "eventtime", "ratedat"),
}

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_WHOLE_AS_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)\.0")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d\d")


@lru_cache(maxsize=4096)
def folded(name: Any) -> str:
    """A column's name without case or punctuation: `User_ID` and `userId` are one name."""
    text = unicodedata.normalize("NFC", str(name)).casefold()
    return re.sub(r"[\s_.-]+", "", text) or text


def match_column(frame: pd.DataFrame, names: Iterable[Any]) -> Any | None:
    """The column that has the earliest of `names`, if any does."""
    labels = frame.columns.tolist()
    present = {folded(label): label for label in reversed(labels)}
    for name in names:
        if name in labels:
            return name
        if folded(name) in present:
            return present[folded(name)]
    return None


def no_column(frame: pd.DataFrame, what: str, advice: str = "") -> DataError:
    found = ", ".join(map(shown, frame.columns[:12])) + (", ..." if frame.shape[1] > 12 else "")
    return DataError(f"{source_of(frame)}: no {what} among {found or 'no columns'}{advice}")


@overload
def find_column(frame: pd.DataFrame, role: Literal["user", "item"], name: Any = None) -> str: ...
@overload
def find_column(frame: pd.DataFrame, role: Role, name: Any = None) -> str | None: ...
def find_column(frame: pd.DataFrame, role: Role, name: Any = None) -> str | None:
    """The column called `name`, or else the one with a usual name for `role`.

    A response or a time is optional, so with no `name` their absence gives None.
    """
    found = match_column(frame, NAMES[role] if name is None else [name])
    if found is None and name is not None:
        raise no_column(frame, f"column named {name!r}")
    if found is None and role in ("user", "item"):
        advice = f"; give the table a header that calls it {role!r}, or name it with {role}="
        raise no_column(frame, f"{role} column", advice)
    return found


def prepared(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """`frame` labelled for messages, with a named index turned into columns."""
    frame = labelled(frame, name)
    levels = [level for level in frame.index.names if level not in (None, "line", *frame.columns)]
    return frame.reset_index(levels) if levels else frame


def key_of(value: object) -> str:
    """The text by which an id or a category is matched: `1`, `1.0` and `"1"` all give `"1"`."""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    text = (value.decode(errors="backslashreplace") if type(value) is bytes else str(value)).strip()
    # A float column keeps its ".0" when it is saved as CSV.
    if text.endswith(".0") and _WHOLE_AS_FLOAT.fullmatch(text):
        return text[:-2]
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def natural_order(key: str) -> tuple[int, int, str]:
    """Whole numbers by size, then other text."""
    return (0, int(key), "") if _WHOLE.fullmatch(key) else (1, 0, key)


@dataclass(frozen=True)
class IdColumn:
    """One table's ids: row `r` holds `values[codes[r]]`, which is matched by `keys[codes[r]]`."""

    codes: np.ndarray
    keys: list[str]
    values: list[Id]


def read_ids(frame: pd.DataFrame, column: Any) -> IdColumn:
    try:
        codes, found = distinct(frame[column])
    except (TypeError, NotImplementedError):
        raise DataError(f"{source_of(frame)}: {column} holds lists; give one id a row") from None
    if len(codes) and codes.min() < 0:
        raise refuse(frame, column, codes < 0, "is missing")
    values = found.tolist()
    if found.dtype.kind in "iu":
        return IdColumn(codes, list(map(str, values)), values)

    def check(bad: Sequence[bool] | np.ndarray, cause: str) -> None:
        if np.any(bad):
            raise refuse(frame, column, np.asarray(bad)[codes], cause)

    if found.dtype.kind == "f":
        floats = np.asarray(found)
        limit = 2.0**24 if floats.dtype == np.float32 else 2.0**53
        check(abs(floats) >= limit, "is {}, a float too large to be exact; read ids as text")
    keys = list(map(key_of, values))
    check([not key for key in keys], "is missing")
    check(
        ["+" in key and bool(_ROUNDED.fullmatch(key)) for key in keys],
        "is {}, which a spreadsheet has rounded; export the ids as text",
    )
    from_file = frame.index.name == "line" and len(codes) > 1
    if from_file and _TOTAL.fullmatch(keys[codes[-1]]) and codes[-1] not in codes[:-1]:
        cause = "is {} in the last row; delete a row of totals, or move a real one up"
        raise refuse(frame, column, codes == codes[-1], cause)
    own: list[Id] = [
        int(key) if not isinstance(value, str | bytes) and key.lstrip("-").isdigit() else key
        for key, value in zip(keys, values, strict=True)
    ]
    return IdColumn(codes, keys, own)


@dataclass(frozen=True, eq=False)
class Ids:
    """The known users, or the known items. An id's code is its position in `index`."""

    index: pd.Index
    code_of: dict[str, int]

    @classmethod
    def of(cls, values: Sequence[Id]) -> Self:
        return cls(_as_index(values), {str(value): code for code, value in enumerate(values)})

    def extended(self, columns: Sequence[IdColumn]) -> Self:
        """These ids, then the new ones of `columns` in their natural order."""
        new: dict[str, Id] = {}
        for column in columns:
            for key, value in zip(column.keys, column.values, strict=True):
                if key not in self.code_of:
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
        return np.array([self.code_of.get(key, -1) for key in column.keys], np.int64)[column.codes]


def _as_index(values: Sequence[Id]) -> pd.Index:
    index = pd.Index(list(values))
    # Signed and very large integers together would become floats, and lose digits.
    return pd.Index(list(values), dtype=object) if index.dtype.kind == "f" else index

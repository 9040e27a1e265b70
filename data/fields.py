"""One column as features: judging its kind when fitting, and reading it the same way later."""

import ast
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells import apparent_kind, distinct, refuse, shown, try_dates, try_numbers
from bpfis.data.columns import key_of, natural_order

CLIP = 3.0  # scaled numbers stay within this, so that no outlier rules a product of features
SIZEABLE = 100  # with fewer values, "nearly all distinct" says little
NEARLY_ALL = 0.9

_IDENTIFIER = "nearly all distinct, like an identifier or free text"
_LISTS = (list, tuple, set, frozenset, np.ndarray)
_CODE_WORDS = frozenset(
    {"id", "ids", "zip", "zipcode", "postcode", "postal", "code", "isbn", "sku", "phone"}
    | {"tag", "tags", "genre", "genres", "category", "categories", "cluster", "type", "occupation"}
)
_AMOUNT_WORDS = frozenset({"n", "num", "count", "is", "has"})
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_ZERO_PADDED = re.compile(r"0\d{2,}")


@dataclass(frozen=True)
class Field:
    """How one column becomes features."""

    side: str  # "item", "user" or "context"
    column: str
    kind: str  # "categorical", "multi-valued", "indicator", "numeric" or "date"
    table: int = 0  # which of its side's tables it came from
    weight: str | None = None  # a long table's weight column
    values: tuple[str, ...] = ()  # the categories
    separator: str = ""  # between the categories of one cell
    centre: float = 0.0
    scale: float = 1.0

    @property
    def numeric(self) -> bool:
        return self.kind in ("numeric", "date")

    @property
    def width(self) -> int:
        return len(self.values) or 1

    @cached_property
    def code_of(self) -> dict[str, int]:
        return {value: code for code, value in enumerate(self.values)}


@dataclass(frozen=True)
class Entries:
    """The non-zero cells that a column gives: the table's row, the field's code, the value."""

    row: np.ndarray
    code: np.ndarray
    value: np.ndarray
    unknown: list[str]  # what was left out, because the field has no feature for it


def judge(
    frame: pd.DataFrame, column: Any, side: str, kind: str | None, *, codes: bool = False
) -> tuple[Field | None, str]:
    """The field for a column, or None if it is of no use, and a note on the reading.

    `kind` is the user's own choice. With `codes`, numbers are taken to stand for categories.
    """
    cells = frame[column]
    if cells.dtype == object or isinstance(cells.dtype, pd.ArrowDtype):
        has_lists = any(isinstance(cell, _LISTS) for cell in cells)
    else:
        has_lists = False
    if not cells.notna().any():
        return None, "empty"
    if kind == "numeric" or (kind is None and not has_lists and not _zero_padded(cells)):
        coded = kind is None and (codes or _named_like_code(column))
        if judged := _judge_numbers(frame, column, side, forced=kind is not None, coded=coded):
            return judged

    if kind is None and not has_lists and _one_word_each(cells):
        return None, _IDENTIFIER

    rows, parts = _cells(cells)
    separator = "" if kind == "categorical" else _separator(parts, forced=kind is not None)
    split = [_split(cell, separator) for cell in parts]
    values = sorted({value for cell in split for value in cell}, key=natural_order)
    uses = int(np.bincount(rows[rows >= 0], minlength=len(split)) @ [len(cell) for cell in split])
    if not values:
        return None, "empty"
    if kind is None and uses >= SIZEABLE and len(values) > NEARLY_ALL * uses:
        return None, _IDENTIFIER
    several = has_lists or kind == "multi-valued" or any(len(cell) > 1 for cell in split)
    field = Field(side, str(column), "categorical", values=tuple(values), separator=separator)
    if several:
        return replace(field, kind="multi-valued"), f"split at {separator!r}" * (separator != "|")
    is_coded = kind is None and all(value.isdigit() for value in values)
    return field, "numbers read as codes" if is_coded else ""


def _judge_numbers(
    frame: pd.DataFrame, column: Any, side: str, *, forced: bool, coded: bool
) -> tuple[Field | None, str] | None:
    """As `judge`, for a column of numbers, flags or dates; None for any other."""
    cells = frame[column]
    if coded and cells.dtype.kind not in "biuf" and cells.nunique() > 3:
        return None
    kind = apparent_kind(cells) or ("numeric" if forced else None)
    if kind is None:
        return None
    values, textual = (try_dates if kind == "date" else try_numbers)(frame, column)
    known = values[~np.isnan(values)]
    if textual.any():
        if forced:
            raise refuse(frame, column, textual, "is {}, which is not a number")
        # Words among measurements ("unknown", "?") stand for missing ones. Whole numbers may be
        # labels like the words (sizes 38, 40, XL), so it takes more of them to decide.
        measured = kind == "date" or (known != known.round()).any()
        if coded or len(known) <= (0.5 if measured else NEARLY_ALL) * (len(known) + textual.sum()):
            return None
    if not len(known):
        return (None, "empty") if forced else None
    note = ""
    if textual.any():
        example = shown(cells.iloc[int(textual.argmax())])
        note = f"; text such as {example} read as missing in {textual.sum():,} of the rows"
    if not forced and kind == "numeric" and ((known == 0) | (known == 1)).all():
        return Field(side, str(column), "indicator"), "yes or no" + note
    if coded:
        return None

    # Squares of anything larger would overflow.
    known = known[np.isfinite(known)].clip(-1e150, 1e150)
    if not len(known) or known.min() == known.max():
        return None, "constant"
    low, centre, high = np.quantile(known, [0.25, 0.5, 0.75])
    # Both estimate a Normal's sd; the second serves when most values are equal.
    scale = (high - low) / 1.349 or np.abs(known - centre).mean() * 1.253 or 1.0
    if kind == "date":
        day = np.datetime64(int(centre // 86400), "D")
        note = f"dates; centre {day}, scale {scale / 86400:.4g} days{note}"
    else:
        note = f"centre {centre:.6g}, scale {scale:.4g}{note}"
    return Field(side, str(column), kind, centre=float(centre), scale=float(scale)), note


def entries(field: Field, frame: pd.DataFrame, column: Any) -> Entries:
    if field.values:
        return _category_entries(field, frame[column])
    is_date = field.kind == "date" and frame[column].dtype.kind not in "iuf"
    values, strange = (try_dates if is_date else try_numbers)(frame, column)
    if field.kind == "indicator":
        strange = strange | (~np.isnan(values) & (values != 0) & (values != 1))
        row = np.flatnonzero(values == 1)
    else:
        with np.errstate(over="ignore"):
            values = ((values - field.centre) / field.scale).clip(-CLIP, CLIP)
        row = np.flatnonzero(~np.isnan(values))
    unknown = sorted(set(map(str, frame[column][strange]))) if strange.any() else []
    return Entries(row, np.zeros(len(row), np.int32), values[row].astype(np.float32), unknown)


def _category_entries(field: Field, cells: pd.Series) -> Entries:
    rows, parts = _cells(cells)
    split = [_split(cell, field.separator) for cell in parts]
    unknown = sorted({value for cell in split for value in cell if value not in field.code_of})
    known = [[field.code_of[value] for value in cell if value in field.code_of] for cell in split]
    sizes = np.array([*map(len, known), 0])  # the last is for missing cells
    flat = np.array([code for cell in known for code in cell], np.int32)
    size = sizes[rows]
    row = np.repeat(np.arange(len(rows)), size)
    # Each row copies its cell's stretch of `flat`.
    shift = np.cumsum(sizes)[rows] - np.cumsum(size)
    return Entries(row, flat[np.arange(len(row)) + shift[row]], np.ones(len(row), "f4"), unknown)


def _cells(column: pd.Series) -> tuple[np.ndarray, list[str | tuple[str, ...]]]:
    """Each row's code, and the distinct cells: text, or the members of a list."""
    try:
        rows, cells = distinct(column)
    except (TypeError, NotImplementedError):  # lists cannot be hashed
        rows, cells = distinct(pd.Series([_hashable(cell) for cell in column], dtype=object))
    return rows, [_cell(cell) for cell in cells.tolist()]


def _hashable(cell: object) -> object:
    if isinstance(cell, _LISTS):
        return tuple(key_of(member) for member in cell if pd.isna(member) is not True)
    return str(cell) if isinstance(cell, dict) else cell


def _cell(cell: object) -> str | tuple[str, ...]:
    if isinstance(cell, _LISTS):
        return tuple(key_of(member) for member in cell if pd.isna(member) is not True)
    text = key_of(cell)
    if not (text.startswith("[") and text.endswith("]")):
        return text
    # A list or an array that was saved to CSV.
    if re.fullmatch(r"[-\d.,\s]*", text[1:-1]):
        return tuple(map(key_of, text[1:-1].replace(",", " ").split()))
    if _QUOTED.sub("", text[1:-1]).strip(", \n"):
        return text
    try:
        return tuple(key_of(ast.literal_eval(member)) for member in _QUOTED.findall(text))
    except (SyntaxError, ValueError):
        return text


def _split(cell: str | tuple[str, ...], separator: str) -> list[str]:
    if isinstance(cell, str):
        cell = tuple(map(key_of, cell.split(separator))) if separator else (cell,)
    return [value for value in dict.fromkeys(cell) if value]


def _separator(cells: list[str | tuple[str, ...]], *, forced: bool) -> str:
    texts = [cell for cell in cells if isinstance(cell, str)]
    for mark in "|;,":
        if not any(mark in text for text in texts):
            continue
        if forced or mark == "|":
            return mark
        # Commas also occur in names. A list's members recur, so splitting leaves no more values.
        members = [member for text in texts for member in _split(text, mark)]
        if len(set(members)) <= len(texts) < len(members):
            return mark
    return "|"


def _one_word_each(cells: pd.Series) -> bool:
    """A quick test for event ids and the like, which would be slow to split by the million."""
    if cells.dtype == object:
        cells = cells.dropna().astype(str)
    values, filled = distinct(cells)[1], cells.count()
    if filled < SIZEABLE or len(values) <= NEARLY_ALL * filled:
        return False
    return not values.astype("string[pyarrow]").str.contains(r"[|;,\[]").any()


def _named_like_code(column: Any) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(column))]
    return bool(words) and words[-1] in _CODE_WORDS and words[0] not in _AMOUNT_WORDS


def _zero_padded(cells: pd.Series) -> bool:
    if cells.dtype.kind in "biufmM":
        return False
    return any(_ZERO_PADDED.fullmatch(str(cell)) for cell in cells.iloc[:10_000].tolist())

"""Tables as sparse feature matrices: which columns count, and what the features are called."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bpfis.data.cells import FLAGS, NO_VALUE, place, shown, source_of, try_numbers
from bpfis.data.columns import (
    NAMES,
    IdColumn,
    Ids,
    folded,
    match_column,
    no_column,
    prepared,
    read_ids,
)
from bpfis.data.errors import DataError
from bpfis.data.fields import Field, entries, judge

MAX_FEATURES = 1_000  # on one item, user or row: the pairs of a row grow as its square
KINDS = ("categorical", "multi-valued", "numeric", "ignored")

Tables: TypeAlias = pd.DataFrame | Sequence[pd.DataFrame] | None

_TITLES = ("title", "name", *(noun + end for noun in NAMES["item"] for end in ("title", "name")))
_PERSONAL = ("name", "username", "firstname", "lastname", "fullname", "email")
_WEIGHTS = ("weight", "count", "relevance", "tagweight", "tagcount", "frequency", "n")


class Reading(NamedTuple):
    """How one column was read: a row of `Encoding.columns`."""

    table: str
    column: str
    kind: str
    features: int = 0
    note: str = ""


@dataclass(frozen=True)
class FeatureTable:
    """A table that describes items or users. It is long if an id has several rows."""

    frame: pd.DataFrame
    side: str
    id_column: Any
    ids: IdColumn

    @property
    def long(self) -> bool:
        return len(set(self.ids.keys)) < len(self.frame)

    def title_column(self) -> Any | None:
        column = match_column(self.frame, _TITLES) if self.side == "item" else None
        if column is None or column == self.id_column:
            return None
        if not self.long:
            return column
        # In a long table, "name" may be the name of a tag.
        per_id = self.frame[column].groupby(self.ids.codes).nunique()
        return column if (per_id <= 1).mean() > 0.9 else None


def feature_tables(tables: Tables, side: str, id_name: str) -> list[FeatureTable]:
    """`id_name` is what the ratings call this side's ids."""
    if tables is None:
        return []
    frames = list(tables) if isinstance(tables, list | tuple) else [tables]
    found = []
    for number, given in enumerate(frames):
        frame = prepared(given, f"{side}_features" + f"[{number}]" * (len(frames) > 1))
        column = match_column(frame, (id_name, *NAMES[side][:2], "id", *NAMES[side]))
        if column is None:
            raise no_column(frame, f"{side} column", f"; call it, or the index, {id_name!r}")
        found.append(FeatureTable(frame, side, column, read_ids(frame, column)))
    return found


def checked_kinds(kinds: Mapping[str, str] | None, frames: list[pd.DataFrame]) -> dict[str, str]:
    """`kinds` by folded column name."""
    for column, kind in (kinds or {}).items():
        if kind not in KINDS:
            raise DataError(f"kinds: {kind!r} for {column!r} is not one of {', '.join(KINDS)}")
        if all(match_column(frame, [column]) is None for frame in frames):
            raise DataError(f"kinds: no table has a column named {column!r}")
    return {folded(column): kind for column, kind in (kinds or {}).items()}


def judge_column(
    frame: pd.DataFrame, column: Any, side: str, kind: str | None, *, codes: bool = False
) -> tuple[Field | None, Reading]:
    field = None
    if kind == "ignored":
        note = "as asked"
    elif kind is None and (str(column).startswith("Unnamed: ") or column == "index"):
        note = "a saved row number"
    else:
        field, note = judge(frame, column, side, kind, codes=codes)
    if field is None:
        return None, Reading(source_of(frame), str(column), "ignored", 0, note)
    told = {"indicator": "categorical", "date": "numeric"}.get(field.kind, field.kind)
    return field, Reading(source_of(frame), str(column), told, field.width, note)


def judge_tables(
    tables: list[FeatureTable], rated: IdColumn, kinds: dict[str, str]
) -> tuple[list[Field], list[Reading]]:
    """The fields of one side's tables. `rated` holds that side's ids in the ratings."""
    fields: dict[str, Field] = {}
    readings = []
    for number, table in enumerate(tables):
        readings.append(_judge_ids(table, rated))
        for field, reading in _judge_table(table, kinds):
            readings.append(reading)
            if field is None:
                continue
            if folded(field.column) in fields:
                raise DataError(
                    f"{reading.table}: another {table.side} column is also called "
                    f"{field.column!r}; rename one, or join the tables"
                )
            fields[folded(field.column)] = replace(field, table=number)
    return list(fields.values()), readings


def _judge_ids(table: FeatureTable, rated: IdColumn) -> Reading:
    source, side = source_of(table.frame), table.side
    listed, wanted = set(table.ids.keys), set(rated.keys)
    if not listed:
        raise DataError(f"{source}: the table has no rows")
    if not listed & wanted:
        raise DataError(
            f"{source}: no id in {table.id_column} matches the ratings' {side}s "
            f"({shown(table.ids.keys[0])} here, {shown(rated.keys[0])} there)"
        )
    notes = ["long table"] if table.long else []
    if missing := len(wanted - listed):
        notes.append(f"{side}s missing from this table, with no features from it: {missing:,}")
    if cold := len(listed - wanted):
        notes.append(f"{side}s with no ratings: {cold:,}")
    return Reading(source, str(table.id_column), f"{side} id", 0, "; ".join(notes))


def _judge_table(table: FeatureTable, kinds: dict[str, str]) -> list[tuple[Field | None, Reading]]:
    frame, side, long = table.frame, table.side, table.long
    aside = {table.title_column(): ("title", "")}
    if side == "user":
        aside |= {c: ("ignored", "a name") for c in frame.columns if folded(c) in _PERSONAL}
    weight = match_column(frame, _WEIGHTS) if long else None
    if long:
        aside[weight] = ("ignored", "a weight: rows at 0 or less are left out, others count alike")
        # Who gave a tag, and when, is about the row and not about the item.
        for role in ("time", "user") if side == "item" else ("time",):
            aside.setdefault(match_column(frame, NAMES[role][:2]), ("ignored", "about the row"))
    if weight is not None and folded(weight) in kinds:
        weight = None
    aside = {column: why for column, why in aside.items() if folded(column) not in kinds}
    columns = [column for column in frame.columns if column != table.id_column]
    # The one column of a long table lists members, even if they are numbers.
    codes = long and sum(column not in aside for column in columns) == 1

    judged: list[tuple[Field | None, Reading]] = []
    for column in columns:
        if column in aside:
            kind, note = aside[column]
            judged.append((None, Reading(source_of(frame), str(column), kind, 0, note)))
            continue
        listed = codes and len(frame) > 1.2 * len(table.ids.keys)
        field, reading = judge_column(frame, column, side, kinds.get(folded(column)), codes=listed)
        if field and long:
            field = replace(field, weight=None if weight is None else str(weight))
            if field.values:
                reading = reading._replace(kind="multi-valued")
            elif field.numeric:
                reading = reading._replace(note=f"{reading.note}; the mean of an id's rows")
        judged.append((field, reading))
    return judged


def describe(fields: Sequence[Field]) -> pd.DataFrame:
    """One row per feature, with the shortest name that is clear."""
    features = [(field, value) for field in fields for value in field.values or (None,)]
    taken = Counter(field.column if value is None else value for field, value in features)
    names = [
        field.column
        if value is None
        else value
        if taken[value] == 1 and _speaks_for_itself(value)
        else f"{field.column}={value}"
        for field, value in features
    ]
    taken = Counter(names)
    for code, (field, _) in enumerate(features):
        if taken[names[code]] > 1:
            names[code] = f"{field.side}.{names[code]}"
            while taken[names[code]]:
                names[code] += "'"
            taken[names[code]] = 1
    return pd.DataFrame(
        {
            "name": pd.Series(names, dtype=str),
            "field": pd.Series([field.column for field, _ in features], dtype=str),
            "side": pd.Series([field.side for field, _ in features], dtype=str),
            "numeric": pd.Series([field.numeric for field, _ in features], dtype=bool),
        }
    )


def _speaks_for_itself(value: str) -> bool:
    word = value.lower()
    if len(word) < 2 or word in FLAGS or word in NO_VALUE or word in ("on", "off"):
        return False
    return bool(word.strip("0123456789.,+- "))


class Matrices:
    """Builds matrices over fixed fields, and gathers what it leaves out into one warning."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self.starts = np.cumsum([0, *(field.width for field in fields)]).tolist()
        self.width: int = self.starts[-1]
        self.left_out: list[str] = []

    def context(self, frame: pd.DataFrame) -> csr_array:
        """(rows, features), from whichever context columns `frame` has."""
        matrix = self._matrix(frame, self._present(frame, "context"), None, len(frame))
        if (row := _crowded(matrix)) is not None:
            raise _too_many(place(frame, row), "the row", matrix, row)
        return matrix

    def updated(self, old: csr_array | None, tables: list[FeatureTable], ids: Ids) -> csr_array:
        """(ids, features): `old`, grown to hold every id, with the rows of `tables` put in."""
        count = len(ids.index)
        if old is None:
            old = csr_array((count, self.width), dtype=np.float32)
        elif old.shape[0] < count:
            ends = np.append(old.indptr, np.full(count - old.shape[0], old.nnz, old.indptr.dtype))
            old = csr_array((old.data, old.indices, ends), shape=(count, self.width))
        if not tables:
            return old

        matrix = old.copy()
        owner = np.repeat(np.arange(count), np.diff(old.indptr))
        table_of = np.repeat([field.table for field in self.fields], np.diff(self.starts))
        given = []
        for table in tables:
            present, owners = self._present(table.frame, table.side), ids.codes(table.ids)
            replaced = np.isin(table_of, [self.fields[number].table for number in present])
            matrix.data[replaced[old.indices] & np.isin(owner, owners)] = 0
            given.append((table, owners, present))
        new = csr_array((count, self.width), dtype=np.float32)
        for table, owners, present in given:
            part = self._matrix(table.frame, present, owners, count)
            new = new - new.multiply(part != 0) + part
            if (code := _crowded(total := matrix + new)) is not None:
                where = place(table.frame, int((owners == code).argmax()))
                raise _too_many(where, f"{table.side} {shown(ids.index[code])}", total, code)
        total.sort_indices()
        return total

    def warn(self) -> None:
        if self.left_out:
            examples = ", ".join(self.left_out[:5]) + (", ..." if len(self.left_out) > 5 else "")
            message = f"ignored what the model has no feature for: {examples}"
            warnings.warn(message, UserWarning, stacklevel=3)

    def _present(self, frame: pd.DataFrame, side: str) -> dict[int, Any]:
        """The column of `frame` for each field that it has, by the field's number."""
        exact = {str(column): column for column in frame.columns.tolist()}
        loose = {folded(column): column for column in exact.values()}
        return {
            number: exact.get(field.column, loose[folded(field.column)])
            for number, field in enumerate(self.fields)
            if field.side == side and folded(field.column) in loose
        }

    def _matrix(
        self, frame: pd.DataFrame, present: dict[int, Any], owners: np.ndarray | None, count: int
    ) -> csr_array:
        parts = []
        for number, column in present.items():
            field = self.fields[number]
            found = entries(field, frame, column)
            self.left_out += [f"{column}={shown(value)}" for value in found.unknown]
            row, code, value = found.row, found.code + self.starts[number], found.value
            if field.weight and (weight := match_column(frame, [field.weight])) is not None:
                counts = ~(try_numbers(frame, weight)[0][row] <= 0)
                row, code, value = row[counts], code[counts], value[counts]
            if owners is not None:
                # The mean over an id's rows, which for a category listed twice is still 1.
                cells, cell = np.unique(owners[row] * self.width + code, return_inverse=True)
                row, code = np.divmod(cells, self.width)
                value = np.bincount(cell, value) / np.bincount(cell)
            parts.append((row.astype(np.int32), code.astype(np.int32), value.astype(np.float32)))
        if not parts:
            return csr_array((count, self.width), dtype=np.float32)
        row, code, value = map(np.concatenate, zip(*parts, strict=True))
        matrix = csr_array((value, (row, code)), shape=(count, self.width))
        matrix.eliminate_zeros()
        return matrix


def _crowded(matrix: csr_array) -> int | None:
    """The first row with too many features."""
    if matrix.nnz <= MAX_FEATURES:
        return None
    over = np.diff(matrix.indptr) > MAX_FEATURES
    return int(over.argmax()) if over.any() else None


def _too_many(where: str, what: str, matrix: csr_array, row: int) -> DataError:
    count = matrix.indptr[row + 1] - matrix.indptr[row]
    return DataError(f"{where}: {what} has {count:,} features; the limit is {MAX_FEATURES:,}")

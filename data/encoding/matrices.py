"""Fields' entries as sparse matrices, with a row for each item, user or interaction."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bpfis.data.cells.numbers import try_numbers
from bpfis.data.columns import folded, match_column
from bpfis.data.encoding.fields import MAX_FEATURES, Entries, Field, entries, spelling
from bpfis.data.encoding.ids import Ids, natural_order
from bpfis.data.encoding.shapes import FeatureTable
from bpfis.data.errors import DataError, place, shown


class Matrices:
    """Builds matrices over fixed fields, and gathers what it leaves out into one warning."""

    def __init__(self, fields: Sequence[Field], left_out: Sequence[str] = ()) -> None:
        self.fields = fields
        starts = np.cumsum([0, *(field.width for field in fields)]).tolist()
        self.width: int = starts.pop()
        self.start_of = {(f.side, f.column): at for f, at in zip(fields, starts, strict=True)}
        self.left_out = list(left_out)

    def read(self, frame: pd.DataFrame, side: str) -> dict[Field, Entries]:
        """The entries of whichever fields of `side` a later table has."""
        exact = {str(column): column for column in frame.columns.tolist()}
        loose = {folded(column): column for column in exact.values()}
        return {
            field: entries(field, frame, exact.get(field.column, loose[folded(field.column)]))
            for field in self.fields
            if field.side == side and folded(field.column) in loose
        }

    def new_categories(
        self, frames: Sequence[tuple[pd.DataFrame, str]], wanted: Callable[[Field], bool]
    ) -> dict[Field, tuple[str, ...]]:
        """What later tables, each given with its side, hold that the `wanted` fields lack."""
        new: dict[Field, dict[str, str]] = {}
        for frame, side in frames:
            for field, found in self.read(frame, side).items():
                if found.unknown and field.values and not field.numeric and wanted(field):
                    new.setdefault(field, {}).update({spelling(x): x for x in found.unknown})
        return {field: tuple(sorted(x.values(), key=natural_order)) for field, x in new.items()}

    def context(
        self, frame: pd.DataFrame, found: Mapping[Field, Entries] | None = None
    ) -> csr_array:
        """(rows, features), from `found`, or else from the context columns that `frame` has."""
        found = self.read(frame, "context") if found is None else found
        matrix = self._matrix(frame, found, None, len(frame))
        if (row := _crowded(matrix)) is not None:
            raise _too_many(place(frame, row), "the row", matrix, row)
        return matrix

    def updated(
        self,
        old: csr_array | None,
        tables: list[FeatureTable],
        ids: Ids,
        found: Sequence[Mapping[Field, Entries]] | None = None,
    ) -> csr_array:
        """(ids, features): `old`, grown to hold every id, with the rows of `tables` put in.

        `found` holds their entries, if they have been read already.
        """
        count = len(ids.index)
        if old is None:
            old = csr_array((count, self.width), dtype=np.float32)
        elif old.shape[0] < count:
            ends = np.append(old.indptr, np.full(count - old.shape[0], old.nnz, old.indptr.dtype))
            old = csr_array((old.data, old.indices, ends), shape=(count, self.width))
        if not tables:
            return old

        found = found or [self.read(table.frame, table.side) for table in tables]
        matrix, new = old.copy(), csr_array((count, self.width), dtype=np.float32)
        owner = np.repeat(np.arange(count), np.diff(old.indptr))
        table_of = np.repeat([f.table for f in self.fields], [f.width for f in self.fields])
        for table, given in zip(tables, found, strict=True):
            owners = ids.codes(table.ids)
            replaced = np.isin(table_of, [field.table for field in given])
            matrix.data[replaced[old.indices] & np.isin(owner, owners)] = 0
            part = self._matrix(table.frame, given, owners, count)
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

    def _matrix(
        self,
        frame: pd.DataFrame,
        found: Mapping[Field, Entries],
        owners: np.ndarray | None,
        count: int,
    ) -> csr_array:
        parts = []
        for field, (row, code, value, unknown) in found.items():
            self.left_out += [f"{field.column}={shown(cell)}" for cell in unknown]
            code = code + self.start_of[field.side, field.column]
            if field.weight and (weight := match_column(frame, [field.weight])) is not None:
                counts = ~(try_numbers(frame, weight).values[row] <= 0)
                row, code, value = row[counts], code[counts], value[counts]
            if owners is not None:
                # The mean over an id's rows, which for a category listed twice is still 1.
                cells, cell = np.unique(owners[row] * self.width + code, return_inverse=True)
                row, code = (part.astype(np.int32) for part in np.divmod(cells, self.width))
                value = np.bincount(cell, value) / np.bincount(cell)
            parts.append((row, code, value))
        if not parts:
            return csr_array((count, self.width), dtype=np.float32)
        row, code, value = map(np.concatenate, zip(*parts, strict=True))
        matrix = csr_array((value, (row, code)), shape=(count, self.width), dtype=np.float32)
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

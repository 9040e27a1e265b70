"""Reading tables as people save them, and writing CSV that is safe to open in a spreadsheet."""

import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as parquet

from bpfis.data.atomic import replacing
from bpfis.data.cells import distinct, numbers, place, shown
from bpfis.data.errors import DataError
from bpfis.data.layout import Layout, as_utf8, find_layout

__all__ = ["numbers", "place", "read_table", "write_csv"]

_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
}
_UNIT_SEPARATOR = "\x1f"  # stands in for a separator of several characters
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    header: bool = True,
    separator: str | None = None,
    quoted: bool = True,
) -> pd.DataFrame:
    """Read a CSV, TSV or Parquet file, gzipped or not.

    Every column of a text file comes back as categorical text, without the spaces around each
    cell; only an empty cell is missing. The index holds each row's line in the file, for messages.

    `columns` names required columns, whatever their case in the file; with `header=False` it
    names the fields in order. Without `quoted`, a quotation mark is a character like any other.
    """
    source = os.fspath(path)
    data = _read_bytes(source)
    if data.startswith(b"PAR1"):
        frame = _read_parquet(data, source)
    else:
        data = as_utf8(data, source)
        if separator is not None and len(separator.encode()) > 1:
            data, separator = data.replace(separator.encode(), b"\x1f"), _UNIT_SEPARATOR
        layout = find_layout(
            data, source, columns=columns, header=header, separator=separator, quoted=quoted
        )
        frame = _read_text(data, source, layout, quoted)
        frame.attrs["separator"] = layout.separator
    pa.default_memory_pool().release_unused()

    present = {str(name).strip().casefold(): name for name in frame.columns}
    for name in columns or ():
        if name.strip().casefold() not in present:
            found = ", ".join(map(shown, frame.columns[:12]))
            raise DataError(f"{source}: no column named {name!r}; the columns are {found}")
    spelling = {present[name.strip().casefold()]: name for name in columns or ()}
    frame.columns = pd.Index([spelling.get(name, name) for name in frame.columns])
    frame.attrs["source"] = source
    return frame


def _read_bytes(source: str) -> bytes:
    path = Path(source).expanduser()
    if path.is_dir():
        raise DataError(f"{source}: this is a folder; name a file in it")
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise DataError(f"{source}: no such file") from None
    except OSError as error:
        raise DataError(f"{source}: cannot be read ({error.strerror})") from None
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error):
            raise DataError(f"{source}: the gzip file is truncated or damaged") from None
    for magic, advice in _UNREADABLE.items():
        if data.startswith(magic):
            raise DataError(f"{source}: this is {advice}")
    return data


def _read_parquet(data: bytes, source: str) -> pd.DataFrame:
    try:
        table = parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError):
        raise DataError(f"{source}: the Parquet file is truncated or damaged") from None
    frame = table.to_pandas(strings_to_categorical=True)
    frame.attrs = {}
    stored = [name for name in frame.index.names if name not in (None, "line", *frame.columns)]
    return (frame.reset_index(stored) if stored else frame).reset_index(drop=True)


def _read_text(data: bytes, source: str, layout: Layout, quoted: bool) -> pd.DataFrame:
    if not data.endswith(b"\n"):
        data += b"\n"
    start = 0
    for _ in range(layout.lines_above):
        start = data.find(b"\n", start) + 1
    line_count = data.count(b"\n", start)
    fields = [str(field) for field in range(len(layout.names))]
    blank_rows: list[int] = []

    def on_ragged(row: arrow_csv.InvalidRow) -> str:
        if row.text.replace(layout.separator, "").strip():
            return "error"
        blank_rows.append(row.number - 1)
        return "skip"

    table = pa.table({field: pa.array([], pa.string()).dictionary_encode() for field in fields})
    try:
        if line_count:
            table = arrow_csv.read_csv(
                pa.BufferReader(pa.py_buffer(data).slice(start)),
                # Only a single thread numbers the rows that it skips.
                arrow_csv.ReadOptions(column_names=fields, use_threads=False, block_size=1 << 24),
                arrow_csv.ParseOptions(
                    delimiter=layout.separator,
                    quote_char='"' if quoted else False,
                    newlines_in_values=quoted,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged,
                ),
                arrow_csv.ConvertOptions(column_types=table.schema),
            )
    except pa.ArrowInvalid as error:
        _first_lines(data, start, source, layout, quoted)
        raise DataError(f"{source}: cannot be read ({str(error).splitlines()[0]})") from None

    lines = pd.RangeIndex(layout.lines_above + 1, layout.lines_above + 1 + line_count)
    last_line = data[data.rfind(b"\n", 0, -1) + 1 :]
    if table.num_rows + len(blank_rows) != line_count or (quoted and last_line.count(b'"') % 2):
        lines = pd.Index(_first_lines(data, start, source, layout, quoted))
    if blank_rows:
        lines = lines.delete(blank_rows)

    cells = {}
    for field, name in enumerate(layout.names):
        column = _as_categorical(table.column(field))
        if name or len(column.categories):
            cells[name or f"Unnamed: {field}"] = column
    frame = pd.DataFrame(cells, index=lines.rename("line"), copy=False)
    skipped = np.logical_and.reduce([column.codes < 0 for column in cells.values()])
    # Files that were joined end to end repeat their header.
    if len(cells) > 1 and all((column.categories == name).any() for name, column in cells.items()):
        skipped |= np.logical_and.reduce([column == name for name, column in cells.items()])
    return frame[~skipped].copy() if skipped.any() else frame


def _as_categorical(column: pa.ChunkedArray) -> pd.Categorical:
    whole = column.unify_dictionaries().combine_chunks()
    trimmed = pc.utf8_trim_whitespace(whole.dictionary)
    values = pc.if_else(pc.equal(trimmed, ""), None, trimmed).dictionary_encode()
    codes = values.indices.fill_null(-1).to_numpy()[whole.indices.to_numpy()]
    return pd.Categorical.from_codes(codes, pd.Index(values.dictionary.to_pandas()), validate=False)


def _first_lines(data: bytes, start: int, source: str, layout: Layout, quoted: bool) -> list[int]:
    """The line on which each row starts; raises at the first malformed row.

    Arrow counts rows, not lines, and lets a stray quote swallow the rows after it. So this slower
    pass runs when a cell spans lines or the quick one has failed.
    """
    stream = io.BytesIO(data)
    stream.seek(start)
    reader = csv.reader(
        io.TextIOWrapper(stream, encoding="utf-8", newline=""),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    lines, line, width = [], layout.lines_above + 1, len(layout.names)
    try:
        for cells in reader:
            if len(cells) != width and any(cell.strip() for cell in cells):
                hint = "; put quotes around a value that holds the separator"
                raise DataError(
                    f"{source}, line {line}: expected {width} fields but found {len(cells)}"
                    + (hint if quoted and len(cells) > width else "")
                )
            lines.append(line)
            line = layout.lines_above + reader.line_num + 1
    except csv.Error:
        raise DataError(
            f"{source}, line {line}: a quotation mark is not closed at the end of its cell"
        ) from None
    return lines


def write_csv(
    frame: pd.DataFrame, target: str | os.PathLike[str] | TextIO, *, header: bool = True
) -> None:
    """Write UTF-8 CSV without the index. A path is written atomically.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which keeps it text.
    """
    if isinstance(target, str | os.PathLike):
        with replacing(target) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            write_csv(frame, file, header=header)
        return
    safe = pd.DataFrame({at: _inert_column(frame.iloc[:, at]) for at in range(frame.shape[1])})
    safe.columns = pd.Index([_inert(name) for name in frame.columns], tupleize_cols=False)
    safe.to_csv(target, index=False, header=header, lineterminator="\n")


def _inert_column(column: pd.Series) -> pd.Series:
    column = column.reset_index(drop=True)
    if column.dtype.kind in "biufcmM":
        return column
    if column.dtype == object:
        return pd.Series([_inert(cell) for cell in column], dtype=object)
    codes, values = distinct(column)
    return pd.Series(np.array([*map(_inert, values), None], dtype=object)[codes], dtype=object)


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    mark = "'" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else ""
    # Not every Python quotes a bare carriage return, and what follows one would start a new row.
    return mark + cell.replace("\r\n", "\n").replace("\r", "\n")

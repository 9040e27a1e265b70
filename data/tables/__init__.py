"""Reading tables as people save them, and writing CSV that is safe to open in a spreadsheet."""

import gzip
import json
import os
import re
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
from charset_normalizer import from_bytes

from bpfis.data.atomic import replacing
from bpfis.data.cells import FORMULA, distinct
from bpfis.data.cells.numbers import numbers
from bpfis.data.errors import DataError, place, shown
from bpfis.data.tables.delimited import read_delimited
from bpfis.data.tables.layout import find_layout

__all__ = ["numbers", "place", "read_table", "write_csv"]

_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "latin_1", "utf_16_le", "utf_16_be"]
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
}
_GARBLED = re.compile("Ã[\xa0-\xbf]|â€")
_JSON = re.compile(rb"""\s*(\[\s*)?\{\s*["']""")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    header: bool = True,
    separator: str | None = None,
    quoted: bool = True,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a file of delimited text, JSON Lines or Parquet, gzipped or not.

    Every column of delimited text comes back as categorical text, without the spaces around each
    cell; only an empty cell is missing. The index holds each row's line in the file, for messages.

    `columns` names required columns, whatever their case in the file; with `header=False` it
    names the fields in order. Without `quoted`, a quotation mark is a character like any other.
    The separator and the encoding are detected unless they are given.
    """
    source = os.fspath(path)
    data = _read_bytes(source)
    if data.startswith(b"PAR1"):
        frame = _read_parquet(data, source)
    elif _JSON.match(data := _as_utf8(data, source, encoding)):
        frame = _read_json_lines(data, source)
    else:
        layout = find_layout(
            data, source, columns=columns, header=header, separator=separator, quoted=quoted
        )
        frame = read_delimited(data, source, layout, quoted)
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


def _as_utf8(data: bytes, source: str, encoding: str | None) -> bytes:
    """The same text in UTF-8, with no byte order mark and with `\\n` ending each line."""
    try:
        text = data.decode(found := encoding or _encoding_of(data))
    except (LookupError, ValueError) as error:
        raise DataError(f"{source}: {error}; name its encoding with `encoding=`") from None
    if not encoding and found in ("cp1252", "latin_1") and (garbled := _GARBLED.search(text)):
        warnings.warn(
            f"{source}: it is not wholly UTF-8, so a letter in UTF-8 is read as {garbled[0]!r}; "
            "save it in one encoding, or name one with `encoding=`",
            stacklevel=3,
        )
    data = text.lstrip("\ufeff").encode()
    del text
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (zero := data.find(0)) >= 0:
        line = data.count(b"\n", 0, zero) + 1
        raise DataError(f"{source}, line {line}: binary data; expected CSV, TSV or Parquet")
    return data.removesuffix(b"\x1a")  # the end-of-file mark of old Windows programs


def _encoding_of(data: bytes) -> str:
    """Of the encodings that decode the file, the first that gives lines of text.

    The library's own choice favours prose, and would take `1|2|5|x` for Chinese in UTF-16.
    """
    lenient: dict = {"steps": 1, "chunk_size": 16, "threshold": np.inf}
    matches = from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False, **lenient)

    def rank(encoding: str) -> tuple[bool, bool, int]:
        text = data[: 1 << 16].decode(encoding, "ignore")
        return "\n" not in text and "\r" not in text, "\0" in text, _ENCODINGS.index(encoding)

    return min((name for match in matches for name in match.could_be_from_charset), key=rank)


def _read_json_lines(data: bytes, source: str) -> pd.DataFrame:
    # Long integers stay text: among gaps they would become floats, and lose digits.
    decoder = json.JSONDecoder(parse_int=lambda digits: digits if len(digits) > 15 else int(digits))
    records = {}
    for line, text in enumerate(data.split(b"\n"), 1):
        try:
            if text.strip():
                records[line] = {**decoder.decode(text.decode())}
        except (RecursionError, TypeError, ValueError):
            cause = "not a whole JSON object; JSON is read as JSON Lines, with one object a line"
            raise DataError(f"{source}, line {line}: {cause}") from None
    return pd.DataFrame(records.values(), pd.Index(list(records), name="line"))


def _read_parquet(data: bytes, source: str) -> pd.DataFrame:
    try:
        table = parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError):
        raise DataError(f"{source}: the Parquet file is truncated or damaged") from None
    frame = table.to_pandas(strings_to_categorical=True)
    frame.attrs = {}
    stored = [name for name in frame.index.names if name not in (None, "line", *frame.columns)]
    return (frame.reset_index(stored) if stored else frame).reset_index(drop=True)


def write_csv(
    frame: pd.DataFrame, target: str | os.PathLike[str] | TextIO, *, header: bool = True
) -> None:
    """Write UTF-8 CSV without the index. A path is written atomically.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which keeps it text.
    `read_table` takes it off again.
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
    mark = "'" if FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else ""
    # Not every Python quotes a bare carriage return, and what follows one would start a new row.
    return mark + cell.replace("\r\n", "\n").replace("\r", "\n")

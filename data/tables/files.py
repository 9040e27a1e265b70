"""A file or a folder, as a DataFrame."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import chardet
import ftfy
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet

from bpfis.data.errors import DataError, shown
from bpfis.data.tables.delimited import read_delimited
from bpfis.data.tables.partitions import Partitions, from_arrow

# Among all encodings, a short Western table is often taken for another alphabet's.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PACKED = {b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_JSON = re.compile(rb"""\s*(\[\s*)?\{\s*["']""")


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    header: bool = True,
    separator: str | None = None,
    quoted: bool | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read delimited text, JSON Lines, Parquet, a folder of it, or a workbook: `book.xlsx#Sheet`.

    Every column of text or of a sheet comes back as categorical text, without the spaces around
    each cell; only an empty cell is missing. The index holds each row's line, for messages.

    `columns` names required columns, whatever their case in the file; with `header=False` it
    names the fields in order. Without `quoted`, a quotation mark is a character like any other.
    That, the separator and the encoding are detected unless they are given.
    """
    source = os.fspath(path)
    file, sheet = Path(source).expanduser(), ""
    if "#" in file.name and not file.exists():
        name, _, sheet = file.name.partition("#")
        file = file.with_name(name)
    if file.is_dir():
        frame = Partitions(source).whole()
    elif (data := _read_bytes(file, source)).startswith(b"PAR1"):
        frame = _read_parquet(data, source)
    else:
        if data.startswith(_WORKBOOKS):
            data, separator, quoted = _sheet_as_csv(data, source, sheet), ",", True
            encoding = "utf-8"
        data, encoding = _as_utf8(data, source, encoding)
        if _JSON.match(data):
            frame = _read_json_lines(data, source)
        else:
            frame = read_delimited(data, source, columns, header, separator, quoted)
        frame.attrs["encoding"] = encoding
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


def _read_bytes(file: Path, source: str) -> bytes:
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except FileNotFoundError:
        raise DataError(f"{source}: no such file") from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise DataError(f"{source}: the gzip file is truncated or damaged") from None
    except OSError as error:
        raise DataError(f"{source}: cannot be read ({error.strerror})") from None
    for name in (name for magic, name in _PACKED.items() if data.startswith(magic)):
        raise DataError(f"{source}: this is compressed with {name}; unpack it, or use gzip")
    return data


def _as_utf8(data: bytes, source: str, encoding: str | None) -> tuple[bytes, str]:
    """The text in UTF-8, with no byte order mark and `\\n` ending each line; and its encoding."""
    if encoding is None:
        found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
        encoding = found["encoding"] or "utf-8"
    try:
        text = data.decode(encoding).lstrip("\ufeff")
        # One cut byte makes UTF-8 look like Windows-1252.
        data = (ftfy.fix_encoding(text) if encoding == "Windows-1252" else text).encode()
    except (LookupError, ValueError) as error:
        raise DataError(
            f"{source}: {error}; unless it is damaged, name its encoding with `encoding=`"
        ) from None
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (zero := data.find(0)) >= 0:
        line = data.count(b"\n", 0, zero) + 1
        raise DataError(f"{source}, line {line}: binary data; expected CSV, TSV or Parquet")
    return data.removesuffix(b"\x1a"), encoding  # the end-of-file mark of old Windows programs


def _sheet_as_csv(data: bytes, source: str, name: str) -> bytes:
    """A line for each row, so that titles and headers are found as they are in text."""
    from python_calamine import CalamineError

    try:
        sheets = pd.read_excel(
            io.BytesIO(data), None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except CalamineError:
        raise DataError(f"{source}: a zip archive, or a damaged or locked workbook") from None
    filled = [sheet for sheet, cells in sheets.items() if cells.size]
    if name not in filled and (name or len(filled) != 1):
        example = f"{source.removesuffix('#' + name)}#{[*filled, 'SHEET'][0]}"
        raise DataError(f"{source}: its sheets with cells are {filled}; name one, as in {example}")

    def text(cell: object) -> str:
        rounded = isinstance(cell, int) and abs(cell) >= 10**15  # a workbook keeps 15 digits
        return f"{cell:.14E}" if rounded else " ".join(str(cell).splitlines())

    return sheets[name or filled[0]].map(text).to_csv(header=False, index=False).encode()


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
        frame = from_arrow(parquet.ParquetFile(pa.BufferReader(data)).read())
    except (pa.ArrowException, OSError):
        raise DataError(f"{source}: the Parquet file is truncated or damaged") from None
    stored = [name for name in frame.index.names if name not in (None, "line", *frame.columns)]
    return (frame.reset_index(stored) if stored else frame).reset_index(drop=True)

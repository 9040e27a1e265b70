"""What a text table looks like: its character encoding, its separator and where its header is."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from bpfis.data.errors import DataError

# In order of preference: a tab or a semicolon is less likely than a comma to be part of a value.
SEPARATORS = ("\t", ";", ",", "|")
SAMPLE_BYTES = 1 << 20
SAMPLE_ROWS = 200

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Bytes that are not UTF-8, read as Windows-1252, which extends Latin-1.
_WINDOWS = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)
}
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_ID_NAME = re.compile(r"(user|item)s?|.*id", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # "" where the header has no name for a field
    lines_above: int  # lines before the first row of data


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    first_line: int
    last_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_number(self) -> bool:
        return any(_NUMBER.fullmatch(cell) for cell in self.cells)


def as_utf8(data: bytes, source: str) -> bytes:
    """The same text in UTF-8, with no byte order mark and with `\\n` ending each line."""
    wide = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    head = data[:200]
    if wide is None and head.count(0) > len(head) // 4:
        wide = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if wide:
        try:
            data = data.decode(wide).encode()
        except UnicodeDecodeError:
            raise DataError(f"{source}: not a text table, or cut short in {wide.upper()}") from None
    while data.startswith(codecs.BOM_UTF8):
        data = data[3:]
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            data = data.decode(errors="surrogateescape").translate(_WINDOWS).encode()
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (zero := data.find(0)) >= 0:
        line = data.count(b"\n", 0, zero) + 1
        raise DataError(f"{source}, line {line}: binary data; expected CSV, TSV or Parquet")
    return data.removesuffix(b"\x1a")  # the end-of-file mark of old Windows programs


def find_layout(
    data: bytes,
    source: str,
    *,
    columns: Sequence[str] | None,
    header: bool,
    separator: str | None,
    quoted: bool,
) -> Layout:
    """Judge the layout from the first rows of `data`."""
    text = data[:SAMPLE_BYTES].decode(errors="ignore")
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE):
        separator = separator or declared[1]
        text = "\n" + text[declared.end() :]
    readings = {each: _records(text, each, quoted) for each in separator or SEPARATORS}
    separator = max(readings, key=lambda each: _agreement(readings[each]))
    records = readings[separator]
    if not records:
        raise DataError(f"{source}: the file is empty")
    if not header:
        width = len(records[0].cells)
        names = list(columns or (f"column {place + 1}" for place in range(width)))
        return Layout(separator, names + [""] * (width - len(names)), records[0].first_line - 1)

    place = _header_place(records, columns)
    names, below = records[place].cells, records[place + 1 :]
    # Some programs end the header with a separator and not the rows, or the other way round.
    if below and not any(any(record.cells[len(names) :]) for record in below):
        names = names + [""] * (_usual_width(below) - len(names))
        while not names[-1] and len(names) > _usual_width(below):
            names = names[:-1]
    seen = Counter(name.casefold() for name in names if name)
    if twice := next((name for name in names if seen[name.casefold()] > 1), None):
        line = records[place].first_line
        raise DataError(f"{source}, line {line}: the header has two columns named {twice!r}")
    return Layout(separator, names, records[place].last_line)


def _records(text: str, separator: str, quoted: bool) -> list[_Record]:
    """The first rows that are not empty."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    records, line = [], 0
    try:
        for cells in islice(reader, SAMPLE_ROWS):
            record = _Record([cell.strip() for cell in cells], line + 1, reader.line_num)
            line = reader.line_num
            if record.filled:
                records.append(record)
    except csv.Error:
        pass  # a runaway quote: the full read reports it, with its line
    return records


def _usual_width(records: list[_Record]) -> int:
    # Titles and comments can outnumber the rows of a short table, so they have no vote.
    tabular = [record for record in records if record.filled > 1] or records
    return Counter(len(record.cells) for record in reversed(tabular)).most_common(1)[0][0]


def _agreement(records: list[_Record]) -> tuple[bool, int]:
    """How well a separator fits: whether it splits a header, and how many rows it splits alike."""
    if not records or (width := _usual_width(records)) == 1:
        return False, 0
    split = [record for record in records if len(record.cells) > 1]
    quotes_intact = not any(cell.count('"') == 1 for cell in split[0].cells)
    alike = sum(len(record.cells) == width for record in records)
    return quotes_intact and not split[0].has_number, alike


def _header_place(records: list[_Record], columns: Sequence[str] | None) -> int:
    if columns:
        wanted = {name.strip().casefold() for name in columns}
        for place, record in enumerate(records):
            if wanted <= {cell.casefold() for cell in record.cells}:
                return place
    tabular = [place for place, record in enumerate(records) if record.filled > 1]
    if len(tabular) > 1 and _ID_NAME.fullmatch(records[0].cells[0]) and records[0].filled > 1:
        return 0
    width = _usual_width(records)
    for place in tabular:
        record = records[place]
        if any(_ID_NAME.fullmatch(cell) for cell in record.cells) and not record.has_number:
            if len(record.cells) >= width or place == tabular[0]:
                return place
            continue
        set_apart = place + 1 < len(records) and (
            records[place + 1].first_line > record.last_line + 1
            and not records[place + 1].has_number
        )
        is_title = set_apart or record.cells[0].startswith("#") or record.filled < width - 1
        if len(record.cells) >= width and not is_title:
            # A row with numbers in it is data, so a header was passed over or there is none.
            return tabular[0] if record.has_number else place
    return tabular[0] if tabular else 0

"""What a text table looks like: its separator, and where its header is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from bpfis.data.errors import DataError

# In order of preference: a tab or a semicolon is less likely than a comma to be part of a value.
SEPARATORS = ("\t", "::", ";", ",", "|")
STAND_IN = "\x1f"  # for a separator of several characters, which no parser takes
NAME_THEM = "name the columns with `header=False, columns=`"
NO_HEADER = f"the header is missing, so add one or {NAME_THEM}"
SAMPLE_BYTES = 1 << 20
SAMPLE_ROWS = 200

_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_ID_NAME = re.compile(r"((user|item)s?|.*id)(:token)?", re.IGNORECASE)
_LIBFM = re.compile(r"([-+.\d]+( +\d+:[-+.\de]+){2,} *(\n|$)){1,2}")
_SPARE_SPACES = re.compile(rb'("[^"\n]*")|^ +| +$|( ) +', re.MULTILINE)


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


def is_data(names: Iterable[object]) -> bool:
    """Whether what was taken for a header is the first row."""
    return any(_NUMBER.fullmatch(str(name)) for name in names)


def one_character_apart(data: bytes, separator: str) -> tuple[bytes, str]:
    """The same table with a single character between its cells, and that character."""
    if len(separator.encode()) > 1:
        return data.replace(separator.encode(), STAND_IN.encode()), STAND_IN
    if separator == " " and any(spare in data for spare in (b"  ", b" \n", b"\n ")):
        return _SPARE_SPACES.sub(rb"\1\2", data), separator
    return data, separator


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
    if _LIBFM.match(text):
        advice = "write a table of user, item and rating, and tables of their features"
        raise DataError(
            f"{source}: this is libFM's format, which names no users or items; {advice}"
        )
    candidates = [separator] if separator else SEPARATORS
    readings = {each: _records(text, each, quoted) for each in candidates}
    if not separator and not any(
        each in line for each in SEPARATORS for line in text.split("\n", 3)[:3]
    ):
        # Spaces are in titles and names too, so they count only if they split every row alike.
        spaced = _records(text, " ", quoted)
        if len(spaced) > 1 and len({len(record.cells) for record in spaced}) == 1:
            readings[" "] = spaced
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
        cause = NO_HEADER if is_data(names) else f"the header has two columns named {twice!r}"
        raise DataError(f"{source}, line {line}: {cause}")
    return Layout(separator, names, records[place].last_line)


def _records(text: str, separator: str, quoted: bool) -> list[_Record]:
    """The first rows that are not empty."""
    data, separator = one_character_apart(text.encode(), separator)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(data.decode()), delimiter=separator, quoting=quoting)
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


def _agreement(records: list[_Record]) -> tuple[bool, int, bool]:
    """How well a separator fits: how many rows it splits alike, and whether it splits a header."""
    if not records or (width := _usual_width(records)) == 1:
        return False, 0, False
    first = next(record for record in records if len(record.cells) > 1)
    quotes_intact = not any(cell.count('"') == 1 for cell in first.cells)
    alike = sum(len(record.cells) == width for record in records)
    return quotes_intact, alike, not first.has_number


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

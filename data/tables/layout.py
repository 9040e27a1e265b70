"""What a text table looks like: its separator, and where its header is."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import clevercsv

from bpfis.data.columns import NO_HEADER, is_data
from bpfis.data.errors import DataError

STAND_IN = "\x1f"  # for a separator of several characters, which no parser takes
SAMPLE_BYTES = 1 << 20
SAMPLE_ROWS = 200

_ID_NAME = re.compile(r"((user|item)s?|.*id)(:token)?", re.IGNORECASE)
_LIBFM = re.compile(r"([-+.\d]+( +\d+:[-+.\de]+){2,} *(\n|$)){1,2}")
_SPARE_SPACES = re.compile(rb'("[^"\n]*")|^ +| +$|( ) +', re.MULTILINE)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # "" where the header has no name for a field
    lines_above: int  # lines before the first row of data
    named: int  # fields after these are what a separator at the end of each row leaves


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
        return is_data(self.cells)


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
    separator = separator or _separator(text)
    records = _records(text, separator, quoted)
    if not records:
        raise DataError(f"{source}: the file is empty")
    if not header:
        width = len(records[0].cells)
        names = list(columns or (f"column {place + 1}" for place in range(width)))
        names += [""] * (width - len(names))
        return Layout(separator, names, records[0].first_line - 1, len(names))

    place = _header_place(records, columns)
    names, below = records[place].cells, records[place + 1 :]
    # Some programs end the header with a separator and not the rows, or the other way round.
    named = len(names)
    if 2 * sum(any(record.cells[named:]) for record in below) < len(below):
        names = names + [""] * (_usual_width(below) - len(names))
        while not names[-1] and len(names) > _usual_width(below):
            names = names[:-1]
    seen = Counter(name.casefold() for name in names if name)
    if twice := next((name for name in names if seen[name.casefold()] > 1), None):
        line = records[place].first_line
        cause = NO_HEADER if is_data(names) else f"the header has two columns named {twice!r}"
        raise DataError(f"{source}, line {line}: {cause}")
    return Layout(separator, names, records[place].last_line, min(named, len(names)))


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


def _separator(text: str) -> str:
    lines = [line for line in text.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS] if line.strip()]
    # A header has no lists or decimals, so the separator is a mark that it shares with a row.
    marked = [found for line in lines[:10] if (found := [x for x in "\t;,|" if x in line])]
    headed = marked[1:] == [] or _ID_NAME.fullmatch(re.split("[\t;,|]", text, maxsplit=1)[0])
    shared = (x if headed else [m for m in x if m in y] for x, y in pairwise([*marked, []]))
    marks = next(filter(None, shared), None)
    if lines and all("::" in line for line in (lines[0], lines[-1])):
        return "::"
    if not marks:
        # Spaces are in titles and names too, so they count only if they split every row alike.
        widths = [len(record.cells) for record in _records(text, " ", True)]
        return " " if len(widths) > 1 and len(set(widths)) == 1 else ","
    dialect = clevercsv.Sniffer().sniff("\n".join(lines), delimiters=marks)
    return (dialect and dialect.delimiter) or marks[0]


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

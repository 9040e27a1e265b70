"""The rows of a text table, each with its line, and an error for the first that is malformed."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bpfis.data.cells.values import FORMULA
from bpfis.data.errors import DataError
from bpfis.data.tables.layout import Layout, find_layout, one_character_apart

_TABBED = re.compile(rb'[^",;]*(\t|\||::)[^",;]*')
_STRAY = re.compile(rb'(^|[\t|]|::)"(?!([^"\n]|"")*"([\t|]|::|$))', re.MULTILINE)
_UNQUOTED = "if quotation marks are plain text here, pass `quoted=False`"


def read_delimited(
    data: bytes,
    source: str,
    columns: Sequence[str] | None,
    header: bool,
    separator: str | None,
    quoted: bool | None,
) -> pd.DataFrame:
    """Categorical text, indexed by line. Where `quoted` is None, the file shows how it quotes."""

    csv.field_size_limit(max(csv.field_size_limit(), min(len(data), 2**31 - 1)))

    def read(data: bytes, quoted: bool | None, checked: bool = False) -> pd.DataFrame:
        layout = find_layout(data, source, columns, header, separator, quoted is not False)
        frame = _table(data, source, layout, quoted, checked)
        frame.attrs["separator"] = layout.separator
        return frame

    # Tabs and bars seldom need quoting, so there a cell may simply start with a quotation mark.
    first = data[: data.find(b"\n")]
    if quoted is None and b'"' in data and _TABBED.fullmatch(first) and _STRAY.search(data):
        with suppress(DataError):
            return read(data, False)
    if quoted is not False and b'\\"' in data:
        with suppress(DataError):
            return read(data, quoted, checked=True)
        # Databases write \" for "".
        data = re.sub(rb'\\(["\\])', lambda mark: mark[1].replace(b'"', b'""'), data)
    return read(data, quoted)


def _table(
    data: bytes, source: str, layout: Layout, quoted: bool | None, checked: bool
) -> pd.DataFrame:
    data, separator = one_character_apart(data, layout.separator)
    layout, quotes = replace(layout, separator=separator), quoted is not False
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
                    quote_char='"' if quotes else False,
                    newlines_in_values=quotes,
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
    spans = table.num_rows + len(blank_rows) != line_count
    if checked or spans or (quotes and last_line.count(b'"') % 2):
        lines = pd.Index(_first_lines(data, start, source, layout, quoted))
    if blank_rows:
        lines = lines.delete(blank_rows)

    cells = {}
    for field, name in enumerate(layout.names):
        column = _as_categorical(table.column(field))
        if field >= layout.named and len(column.categories):
            found = f"expected {layout.named} fields but found {field + 1}"
            raise DataError(f"{source}, line {lines[(column.codes >= 0).argmax()]}: {found}")
        if name or len(column.categories):
            own = name[1:] if name.startswith("'") and FORMULA.match(name) else name
            cells[own or f"Unnamed: {field}"] = column
    frame = pd.DataFrame(cells, index=lines.rename("line"), copy=False)
    skipped = np.logical_and.reduce([column.codes < 0 for column in cells.values()])
    # Files that were joined end to end repeat their header.
    if len(cells) > 1 and all((column.categories == name).any() for name, column in cells.items()):
        skipped |= np.logical_and.reduce([column == name for name, column in cells.items()])
    return frame[~skipped].copy() if skipped.any() else frame


def _as_categorical(column: pa.ChunkedArray) -> pd.Categorical:
    whole = column.unify_dictionaries().combine_chunks()
    trimmed = pc.utf8_trim_whitespace(whole.dictionary)
    # `write_csv` puts an apostrophe before what a spreadsheet would run.
    if pc.any(pc.starts_with(trimmed, "'")).as_py():
        trimmed = pc.replace_substring_regex(trimmed, f"^'({FORMULA.pattern})", r"\1")
    codes, values = whole.indices.to_numpy(), pc.if_else(pc.equal(trimmed, ""), None, trimmed)
    if not values.equals(whole.dictionary):  # hashing a million timestamps again is slow
        again = values.dictionary_encode()
        codes, values = again.indices.fill_null(-1).to_numpy()[codes], again.dictionary
    return pd.Categorical.from_codes(codes.copy(), pd.Index(values.to_pandas()), validate=False)


def _first_lines(
    data: bytes, start: int, source: str, layout: Layout, quoted: bool | None
) -> list[int]:
    """The line on which each row starts; raises at the first malformed row.

    Arrow counts rows, not lines, and lets a stray quote swallow the rows after it. So this slower
    pass runs when a cell spans lines or the quick one has failed.
    """
    stream = io.BytesIO(data)
    stream.seek(start)
    reader = csv.reader(
        io.TextIOWrapper(stream, encoding="utf-8", newline=""),
        delimiter=layout.separator,
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
        strict=True,
    )
    lines, line, width = [], layout.lines_above + 1, len(layout.names)
    try:
        for cells in reader:
            if len(cells) != width and any(cell.strip() for cell in cells):
                hint = "; put quotes around a value that holds the separator"
                found = f"expected {layout.named} fields but found "
                found += str(len(cells) - (width - layout.named) * (not cells[-1]))
                raise DataError(f"{source}, line {line}: {found}{hint * (len(cells) > width)}")
            parts = layout.separator.join(cells).split("\n")
            whole = (part.count(layout.separator) >= width - 1 > 0 for part in parts if part)
            if quoted is None and parts[1:] and all(whole):
                raise DataError(
                    f"{source}, line {line}: a quoted cell runs over {len(parts)} lines that each "
                    f"look like a row; {_UNQUOTED}, and if it is one cell, `quoted=True`"
                )
            lines.append(line)
            line = layout.lines_above + reader.line_num + 1
    except csv.Error:
        cause = f"a quotation mark is not closed at the end of its cell; {_UNQUOTED}"
        raise DataError(f"{source}, line {line}: {cause}") from None
    return lines

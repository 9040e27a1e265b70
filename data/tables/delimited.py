"""The rows of a text table, each with its line, and an error for the first that is malformed."""

import csv
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bpfis.data.cells import FORMULA
from bpfis.data.errors import DataError
from bpfis.data.tables.layout import Layout, one_character_apart


def read_delimited(data: bytes, source: str, layout: Layout, quoted: bool) -> pd.DataFrame:
    """Categorical text, indexed by line."""
    data, separator = one_character_apart(data, layout.separator)
    layout = replace(layout, separator=separator)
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

"""Whatever users pass as a table, as one flat pandas DataFrame."""

import ast
import json
import os
import re
from contextlib import suppress
from typing import Any, TypeAlias

import narwhals
import numpy as np
import pandas as pd
from scipy import sparse

from bpfis.data.cells.numbers import looks_numeric, numbers
from bpfis.data.cells.values import LISTS
from bpfis.data.columns import NAMES, NUMBER, match_column
from bpfis.data.errors import DataError, source_of, warn
from bpfis.data.tables.files import read_table
from bpfis.data.tables.partitions import from_arrow

Table: TypeAlias = Any  # a frame that narwhals knows, a path, or a sparse matrix of interactions

_RECORD = re.compile(r"""\[\]|\{\}|(\[\s*)?\{\s*["'][^"']*["']\s*:.*""", re.DOTALL)


def is_frame(given: Any) -> bool:
    native = narwhals.from_native(given, pass_through=True)
    return isinstance(native, narwhals.DataFrame | narwhals.LazyFrame)


def prepared(given: Table, name: str) -> pd.DataFrame:
    """With a named index as columns, and called `name` in messages unless it is from a file."""
    if isinstance(given, str | os.PathLike):
        given = read_table(given)
    elif sparse.issparse(given) and "features" not in name:
        user, item, rating = sparse.find(given)
        given = pd.DataFrame({"user": user, "item": item, "rating": rating})
    elif not isinstance(given, pd.DataFrame):
        if not is_frame(given):
            kind = f"{type(given).__module__.partition('.')[0]}.{type(given).__name__}"
            raise DataError(f"{name}: expected a DataFrame with a column of ids, not a {kind}")
        given = from_arrow(narwhals.from_native(given).lazy().collect().to_arrow())
    frame = given.copy(deep=False)
    frame.attrs = {"source": name, **frame.attrs}
    levels = [level for level in frame.index.names if level not in (None, "line", *frame.columns)]
    frame = frame.reset_index(levels) if levels else frame
    for twice in frame.columns[frame.columns.duplicated()]:
        raise DataError(f"{name}: two columns are named {twice!r}")
    for column in [column for column, kind in frame.dtypes.items() if kind.kind in "OV"]:
        found = [_records(cell) for cell in frame[column].dropna().iloc[:100].tolist()]
        if any(found) and 2 * found.count(None) < len(found):
            return prepared(_flattened(frame, column), name)
    return frame


def _records(cell: Any) -> Any:
    """An object, or a list of them, as such or as JSON or Python prints it. Otherwise None."""
    if isinstance(cell, str) and _RECORD.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(SyntaxError, TypeError, ValueError):
                return _records(parse(cell))
    if isinstance(cell, LISTS):
        return list(cell) if all(isinstance(member, dict) for member in cell) else None
    return cell if isinstance(cell, dict) else None


def _flattened(frame: pd.DataFrame, column: Any) -> pd.DataFrame:
    """A column for each key, `details.colour`. A list of objects that have names is their names."""

    def cells(cell: Any) -> dict[str, Any]:
        if (found := _records(cell)) is None:
            return {} if pd.isna(cell) is True else {column: cell}
        if isinstance(found, dict):
            return {f"{column}.{key}": value for key, value in found.items()}
        if found and all("name" in member for member in found):
            return {column: [member["name"] for member in found]}
        keys = dict.fromkeys(key for member in found for key in member)
        return {f"{column}.{key}": [one[key] for one in found if key in one] for key in keys}

    wide = pd.DataFrame(map(cells, frame[column]), frame.index, dtype=object)
    flat = pd.concat([frame.drop(columns=column), wide], axis=1)
    flat.attrs = frame.attrs
    return flat


def below_headers(frame: pd.DataFrame) -> pd.DataFrame:
    """Without the rows of questions, units or import ids that some tools put under the header."""
    if len(frame) < 10 or any(kind.kind != "O" for kind in frame.dtypes):
        return frame
    head = frame.iloc[:200].astype(str).where(frame.iloc[:200].notna(), "")
    numeric = head.map(lambda cell: bool(NUMBER.fullmatch(cell)))
    of_numbers = (numeric | (head == ""))[2:].all() & numeric[2:].any()
    # Such a row has words in two columns of numbers, and no number anywhere.
    odd = ((head != "") & of_numbers)[:2].sum(axis=1).gt(1) & ~numeric[:2].any(axis=1)
    tagged = head.iloc[:2, 0].str.contains('"ImportId"').tolist()
    count = 2 if tagged[1] or odd.all() else int(tagged[0] or odd.iloc[0])
    if count:
        warn(frame, f"left out the first {'two rows' if count > 1 else 'row'}, a second header")
    return frame.iloc[count:]


def _refuse_answer_sheet(cells: pd.DataFrame, values: np.ndarray) -> None:
    """A survey's answers look like a matrix: a version of the design, and each task's pick."""
    low, high = (pd.DataFrame(values, columns=cells.columns).agg(end) for end in ("min", "max"))
    tasks = [
        c for c in cells if re.search(r"(task|choice|cbc|dce|set)\D{0,8}\d", str(c), re.IGNORECASE)
    ]
    cause = f"the columns from {tasks[0]} on look like tasks" if 2 * len(tasks) > len(high) else ""
    odd, rest = high.idxmax() if high.notna().any() else None, high.drop(high.nlargest(1).index)
    if rest.max() <= 10 and high[odd] >= 3 * rest.max() > 3 and cells.notna().to_numpy().all():
        cause = (
            f"{odd} ({low[odd]:g} to {high[odd]:g}) is not on the scale of the other columns "
            f"({low[rest.index].min():g} to {rest.max():g})"
        )
    if cause:
        raise DataError(
            f"{source_of(cells)}: {cause}, so this is no matrix of ratings; if it is a choice "
            "survey's answer sheet, join it to the design, so that each alternative has a row, and "
            "name the task with `choice_set=`"
        )


def one_row_each(frame: pd.DataFrame, user: Any, item: Any) -> pd.DataFrame:
    """A matrix of users by items, or of items by users, with a row for each filled cell."""
    sides = {"user": user, "item": item}
    found = {s: match_column(frame, [*filter(None, [n]), *NAMES[s]]) for s, n in sides.items()}
    if not any(found.values()) and frame.shape[1] and frame.columns[0] == "Unnamed: 0":
        found["user"] = frame.columns[0]
    named = [side for side in sides if found[side] is not None]
    if len(named) != 1 or match_column(frame, NAMES["response"] + NAMES["time"]) is not None:
        return frame
    ids, other = found[named[0]], "user" if named == ["item"] else "item"
    cells = frame.drop(columns=ids)
    if cells.shape[1] < 4 or not frame[ids].is_unique or not all(cells.apply(looks_numeric)):
        return frame
    values = np.column_stack([numbers(frame, column, allow_missing=True) for column in cells])
    _refuse_answer_sheet(cells, values)
    row, column = np.nonzero(~np.isnan(values))
    long = frame[[ids]].iloc[row].set_axis([sides[named[0]] or named[0]], axis=1)
    across = {sides[other] or other: cells.columns[column].to_numpy()}
    return long.assign(**across, rating=values[row, column])

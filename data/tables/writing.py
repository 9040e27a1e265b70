"""CSV that is safe to open in a spreadsheet."""

import os
import re
from typing import TextIO

import numpy as np
import pandas as pd

from bpfis.data.atomic import replacing
from bpfis.data.cells.values import FORMULA, distinct

_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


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


def significant(table: pd.DataFrame, digits: int) -> pd.DataFrame:
    """Rounded to so many decimals, or for a small number to so many significant digits."""

    floats = table.select_dtypes("floating").astype(float)
    zeros = -np.ceil(np.log10(floats.abs().where(floats != 0, 1).clip(1e-15, 1)))
    scale = 10 ** (digits + zeros)
    return table.assign(**(floats * scale).round() / scale + 0)  # adding 0 turns −0 into 0

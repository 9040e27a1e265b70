"""What is said about input that cannot be used, or that is in doubt.

Advice puts a Python argument in backticks, as in `unrated=[0]`. The command line shows its flag.
"""

from __future__ import annotations

import warnings
from numbers import Integral
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `bpfis --help` does not wait for pandas
    import pandas as pd


class DataError(ValueError):
    """Input that cannot be used. The message is one line: the file, the row and the cause."""


def source_of(frame: pd.DataFrame) -> str:
    return str(frame.attrs.get("source", "table"))


def place(frame: pd.DataFrame, position: int) -> str:
    """`ratings.csv, line 12` for a row of a file; `ratings, row 11`, by its label, otherwise."""
    label = frame.index[position] if frame.index.dtype.kind in "iu" else position
    if files := frame.attrs.get("files"):  # of a folder
        return "{}, row {}".format(*files(label))
    return f"{source_of(frame)}, {'line' if frame.index.name == 'line' else 'row'} {label}"


def shown(value: object) -> str:
    """A cell as a message quotes it: short, and on one line."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:37] + "...")


def refuse(frame: pd.DataFrame, column: Any, bad: Any, cause: str, advice: str = "") -> None:
    """Raise for the first row that `bad` marks, if any. `cause` has `{}` where the cell goes."""
    if count := int(bad.sum()):
        position = int(bad.argmax())
        others = f" ({count:,} such rows)" if count > 1 else ""
        cause = cause.replace("{}", shown(frame[column].iloc[position]))
        raise DataError(f"{place(frame, position)}: {column} {cause}{others}{advice}")


def warn(frame: pd.DataFrame, doubt: str) -> None:
    warnings.warn(f"{source_of(frame)}: {doubt}", UserWarning, stacklevel=2)


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"{name} is {count!r}; it must be a whole number, 1 or more")

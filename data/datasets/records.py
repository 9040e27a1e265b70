"""Typed and checked columns from the files of a published data set."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpfis.data.cells.numbers import numbers
from bpfis.data.errors import DataError
from bpfis.data.tables import read_table


class Tables(NamedTuple):
    """What a data set's reader returns; `Dataset` describes the columns."""

    interactions: pd.DataFrame
    items: pd.DataFrame
    users: pd.DataFrame | None = None
    tags: pd.DataFrame | None = None


class Records:
    """One file, whose columns are checked as they are taken. Errors name the file and the line."""

    def __init__(
        self, path: Path, columns: Sequence[str], separator: str, *, header: bool = True
    ) -> None:
        self.path = path
        # Only the comma-separated sets quote; in the others a quote mark is part of a title.
        self.frame = read_table(
            path, columns=columns, header=header, separator=separator, quoted=separator == ","
        )

    def text(self, column: str) -> list[str]:
        return [cell.strip() if isinstance(cell, str) else "" for cell in self.frame[column]]

    def integers(self, column: str) -> np.ndarray:
        values = numbers(self.frame, column)
        self.refuse((values % 1 != 0) | (abs(values) > 2**53), column, "is not a whole number")
        return values.astype(np.int64)

    def keys(self, column: str) -> np.ndarray:
        """Ids that this file defines, each once."""
        values = self.integers(column)
        self.refuse(pd.Index(values).duplicated(), column, "is listed twice")
        return values

    def references(self, column: str, known: Any, source: str) -> np.ndarray:
        """Ids that the file named `source` defines."""
        values = self.integers(column)
        self.refuse(~pd.Index(values).isin(known), column, f"is not in {source}")
        return values

    def stars(self, column: str) -> np.ndarray:
        values = numbers(self.frame, column)
        self.refuse((values < 0.5) | (values > 5), column, "is not between 0.5 and 5")
        return values

    def refuse(self, bad: np.ndarray, column: str, cause: str) -> None:
        """Raise for the first row where `bad` holds, if any."""
        if bad.any():
            row = int(np.argmax(bad))
            raise DataError(
                f"{self.path}, line {self.frame.index[row]}: "
                f"{column} {str(self.frame[column].iloc[row])!r} {cause}"
            )


def lists_by(keys: Iterable[Any], values: Iterable[Any], wanted: Iterable[Any]) -> list[list[Any]]:
    """For each wanted key, the list of its values in their order; empty where it has none."""
    grouped: dict[Any, list[Any]] = {}
    for key, value in zip(keys, values, strict=True):
        grouped.setdefault(key, []).append(value)
    return [grouped.get(key, []) for key in wanted]

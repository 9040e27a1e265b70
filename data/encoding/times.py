"""Which column says when a row happened, and which only follow from that."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind, looks_timed
from bpfis.data.cells.numbers import try_numbers
from bpfis.data.columns import NAMES, folded, words_of
from bpfis.data.encoding.feedback import LEAST_REPEATS
from bpfis.data.encoding.fields import CODE_WORDS
from bpfis.data.errors import DataError, source_of

SLIPS = 0.02  # the share of rows that may break a pattern


def time_among(
    frame: pd.DataFrame, columns: Sequence[Any], of_rows: Callable[[Any], bool], advice: str = ""
) -> Any | None:
    """One with a usual name, or else the only one that holds times and is `of_rows`."""
    found = [c for name in NAMES["time"] for c in columns if folded(c) == name]
    found = [c for c in found if apparent_kind(frame[c]) in ("date", "numeric")][:1] or [
        column
        for column in columns
        if words_of(column)[-1] not in CODE_WORDS and looks_timed(frame, column) and of_rows(column)
    ]
    if len(found) > 1:
        names = " and ".join(map(str, found))
        advice = advice or f"say which is the row's, as in `time={str(found[0])!r}`"
        raise DataError(f"{source_of(frame)}: {names} each hold times; {advice}")
    return found[0] if found else None


class UsageLog:
    """The users and items of a table of choices, by which its other columns are understood."""

    def __init__(self, frame: pd.DataFrame, user: np.ndarray, item: np.ndarray) -> None:
        self.frame, self.codes = frame, pd.DataFrame({"user": user, "item": item})
        self.returns = int(self.codes.duplicated().sum())

    @property
    def repeats(self) -> bool:
        return self.returns >= LEAST_REPEATS * len(self.frame)

    def _with(self, column: Any) -> pd.DataFrame | None:
        """The codes beside a column's `value`, if that is a whole number in nearly every row."""
        if apparent_kind(self.frame[column]) != "numeric":
            return None
        values = try_numbers(self.frame, column).values
        return None if (values % 1 != 0).mean() > SLIPS else self.codes.assign(value=values)

    def order_among(self, columns: Sequence[Any]) -> Any | None:
        """The column that numbers each user's baskets. An item recurs between those, not in one."""
        counters, names = [], []
        for column in columns if self.repeats else ():
            if (rows := self._with(column)) is None:
                continue
            if rows.duplicated().sum() > SLIPS * self.returns:
                continue
            of_users = rows.groupby("user")["value"]
            span, baskets = of_users.max() - of_users.min() + 1, of_users.nunique()
            if baskets.sum() > span.sum() / 2 and of_users.min().median() <= span.median():
                counters.append(column)
            elif baskets.sum() < len(rows) / 2:  # or else it only names rows
                names.append(column)
        if len(counters) == 1 or not (found := counters or names):
            return next(iter(counters), None)
        first = str(found[0])
        raise DataError(
            f"{source_of(self.frame)}: {' or '.join(map(str, found))} seems to say which rows are "
            f"one basket; if {first} rises with time, pass `time={first!r}`, and if not, "
            f"`kinds={dict.fromkeys(map(str, found), 'ignored')}`"
        )

    def is_bookkeeping(self, column: Any, time: Any) -> bool:
        """Whether it gives a row's place in its basket, or says that the user has had its item."""
        if (rows := self._with(column)) is None:
            return False
        value, most = rows["value"], SLIPS * len(rows)
        if value.dropna().isin((0, 1)).all():
            zeros = (1 - value).groupby([rows["user"], rows["item"]]).sum()
            once = (zeros - 1).clip(lower=0).sum() <= SLIPS * self.returns
            return self.repeats and once and (zeros == 1).mean() > 0.5
        if time is None:
            steps = value.diff().fillna(1)
            return ((steps != 1) & (value != value.min())).sum() <= most < (steps == 1).sum()
        baskets = value.groupby([rows["user"], pd.factorize(self.frame[time])[0]])
        return (baskets.rank(method="first") - 1 + value.min() != value).sum() <= most

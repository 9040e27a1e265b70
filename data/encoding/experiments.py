"""Tables of trials: whether a table is one, and conditions whose coding must not matter."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind
from bpfis.data.cells.numbers import try_numbers
from bpfis.data.columns import SUBJECTS, folded, no_column
from bpfis.data.encoding.feedback import NO_ITEM
from bpfis.data.encoding.fields import is_row_number

MOST_LEVELS = 20  # of a condition. A column with more labels may hold items.
FEWEST_TRIALS = 8  # of a typical person, in a table with no items
RETRIED = 3  # with so many different responses to each item, they are not changes of mind


def with_item(frame: pd.DataFrame, item: Any) -> pd.DataFrame:
    """Where there are no items, all rows have one that stands in."""
    if item != NO_ITEM:
        return frame
    return frame.assign(
        **{NO_ITEM: pd.Categorical.from_codes(np.zeros(len(frame), int), [NO_ITEM])}
    )


def counts_trials(frame: pd.DataFrame, column: Any, user: Any) -> bool:
    """Whether it is a whole number that never recurs for a person, and has few gaps."""
    if apparent_kind(frame[column]) != "numeric" or frame[column].nunique() <= MOST_LEVELS:
        return False
    values = pd.Series(try_numbers(frame, column).values)
    own = values.groupby(pd.factorize(frame[user])[0])
    dense = len(values) >= (own.max() - own.min() + 1).sum() / 2
    named = "trial" in folded(column) or (own.diff().dropna() > 0).all()
    return bool(dense and named and not (values % 1).any() and own.nunique().sum() == len(values))


def check_itemless(frame: pd.DataFrame, roles: dict[str, Any], settled: Collection[str]) -> None:
    """Refuse a table whose items may only have an unusual name."""
    advice, user = "; name it with `item=`", roles["user"]
    if "response" not in roles:
        raise no_column(frame, "item column", f"{advice}; or for trials, name their `response=`")
    if len(frame) < FEWEST_TRIALS * max(frame[user].nunique(), 1):
        raise no_column(frame, "item column", advice)
    for column in frame:
        if column in roles.values() or folded(column) in settled or is_row_number(frame, column):
            continue
        kind = apparent_kind(frame[column])
        labels = kind is None or (
            kind == "numeric" and not np.nansum(try_numbers(frame, column).values % 1)
        )
        if (
            labels
            and frame[column].astype(str).nunique() > MOST_LEVELS
            and not counts_trials(frame, column, user)
        ):
            use = f"`kinds={{{str(column)!r}: '{'numeric' if kind else 'ignored'}'}}`"
            raise no_column(
                frame,
                "item column",
                f"{advice}; or if these are trials and {column} is no item, pass {use}",
            )


def are_trials(frame: pd.DataFrame, roles: dict[str, Any], retried: bool) -> bool:
    """`retried` is whether many different responses to one item can show it."""
    if (
        folded(roles["user"]) in SUBJECTS
        or frame[roles["item"]].nunique() == 1 < len(frame) / FEWEST_TRIALS
    ):
        return True
    if not retried or len(frame) < FEWEST_TRIALS * frame[roles["user"]].nunique():
        return False
    rows = frame[[roles[role] for role in ("user", "item", "response")]].drop_duplicates()
    return len(rows) >= RETRIED * len(rows.drop_duplicates([roles["user"], roles["item"]]))

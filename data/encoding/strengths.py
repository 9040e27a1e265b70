"""How strong each choice is: a column of counts, or one of event types with a weight for each."""

from collections.abc import Mapping
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.numbers import numbers
from bpfis.data.cells.values import distinct, key_of
from bpfis.data.errors import DataError, refuse, warn

Weight = str | Mapping[str, Mapping[Any, float]] | None


def parsed(weight: Weight) -> tuple[Any, dict[str, float] | None]:
    """The column that `weight=` names, and what each of its values weighs, if that is given."""
    if not isinstance(weight, Mapping):
        return weight, None
    if len(weight) != 1 or not isinstance(events := next(iter(weight.values())), Mapping):
        raise DataError(
            "weight takes a column's name, or one column with a weight for each of its values, "
            "as in `weight={'event': {'view': 1, 'purchase': 5}}`"
        )
    for event, value in events.items():
        if not isinstance(value, Real) or not isfinite(value) or value < 0:
            raise DataError(f"the weight of {event!r} is {value!r}; it must be a number, 0 or more")
    return next(iter(weight)), {key_of(event): float(value) for event, value in events.items()}


def strengths(frame: pd.DataFrame, column: Any, events: Mapping[str, float] | None) -> np.ndarray:
    """Each row's weight. One of 0 or less is no choice."""
    if events is None:
        weight = numbers(frame, column)
        if none := int((weight <= 0).sum()):
            warn(frame, f"left out {none:,} rows whose {column} is 0 or negative, as no choice")
        return weight
    refuse(frame, column, frame[column].isna(), "is missing")
    codes, values = distinct(frame[column])
    weight = np.array([events.get(key_of(value), np.nan) for value in values], float)[codes]
    refuse(frame, column, np.isnan(weight), "is {}, which was given no weight; 0 leaves it out")
    return weight

"""A study's tables, read once and divided into training, validation and test rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.evaluation.inputs import before
from bpfis.data.datasets import Dataset
from bpfis.data.encoding import Encoding, Rows, Tables
from bpfis.data.encoding.shapes import feature_tables
from bpfis.data.errors import DataError, source_of
from bpfis.data.splits import PROTOCOLS, Split
from bpfis.data.tables.frames import Table
from bpfis.fitting import reading
from bpfis.fitting.reading import Encoded
from bpfis.settings import Settings


@dataclass(frozen=True, eq=False)
class Material:
    name: str
    edition: str
    data: Encoded  # what a fit is given
    test: Rows
    held_out: Rows  # all the rows that train no weight

    @property
    def split(self) -> Split:
        """As a `Judge` takes it, in codes. A frame's index numbers the rows that it is from."""
        _, train, validation = self.data
        first, last = _frame(train), _frame(self.test)
        return Split(first, first[:0] if validation is None else _frame(validation), last)

    @property
    def unlisted(self) -> pd.DataFrame:
        """The held-out (user, item) pairs. Users have had these, though the fit does not know."""
        rows = self.held_out
        return _in_ids(
            self.data.encoding,
            rows if rows.choice is None else rows.where(np.asarray(rows.response) == 1),
        )


def of_dataset(data: Dataset, settings: Settings, **columns: Any) -> Material:
    if data.choice_set or data.response:
        columns |= {"choice_set": data.choice_set, "response": data.response}
        given = of_tables(data.interactions, None, None, settings, **columns)
        return replace(given, name=data.name, edition=data.edition)
    data = data.implicit() if settings.likelihood == "softmax" else data
    usual: dict[str, Any] = {"context": []}
    usual |= {"weight": "plays"} if "plays" in data.interactions else {}
    columns = columns | {name: x for name, x in usual.items() if columns.get(name) is None}
    first = reading.read(settings, data.interactions, *data.features(), **columns)

    def without_leaks(held: pd.DataFrame) -> Encoded:
        if data.tags is None:
            return first
        return reading.read(settings, data.interactions, *data.features(held), **columns)

    return _divided(data.name, data.edition, first, without_leaks, settings.seed)


def of_tables(
    ratings: Table, items: Tables, users: Tables, settings: Settings, **columns: Any
) -> Material:
    """The whole table is read as a fit would read it, and only then divided."""
    ratings = reading.whole(ratings)
    first = reading.read(settings, ratings, items, users, **columns)

    def without_leaks(held: pd.DataFrame) -> Encoded:
        sides = {"item": items, "user": users}
        given = [feature_tables(x, side, first.encoding.roles[side]) for side, x in sides.items()]
        kept = [[before(x.frame, x.side, held, x.id_column) for x in side] for side in given]
        if all(a.frame is b for a, b in zip(chain(*given), chain(*kept), strict=True)):
            return first
        return reading.read(settings, ratings, kept[0] or None, kept[1] or None, **columns)

    name = Path(source_of(ratings)).name
    return _divided(name, name, first, without_leaks, settings.seed)


def _divided(
    name: str,
    edition: str,
    first: Encoded,
    without_leaks: Callable[[pd.DataFrame], Encoded],
    seed: int,
) -> Material:
    feedback = first.encoding.feedback
    units = pd.DataFrame({"user": first.rows.user, "item": feedback.held_together(first.rows)})
    try:
        split = PROTOCOLS[feedback.protocol](units, seed)
    except DataError as error:
        raise DataError(f"{name}: a study holds rows out, but {error}") from None
    train, validation, test = (
        np.isin(np.arange(len(first.rows)), part.index)
        for part in (split.train, split.validation, split.test)
    )
    encoding, rows, _ = without_leaks(_in_ids(first.encoding, first.rows.where(~train)))
    data = Encoded(encoding, rows.where(train), rows.where(validation))
    return Material(name, edition, data, rows.where(test), rows.where(~train))


def shuffled(data: Encoded, seed: int) -> Encoded:
    """With each item's features dealt to another item, and each row's context to another row."""
    (encoding, rows, validation), random = data, np.random.default_rng(seed)
    places, rated = np.arange(len(encoding.items)), np.unique(rows.item)
    rated = rated[rated != (none := encoding.none_item)]
    places[rated] = random.permutation(rated)

    def dealt(part: Rows) -> Rows:
        order = np.arange(len(part))
        order[part.item != none] = random.permutation(order[part.item != none])
        return replace(part, context=part.context[order])

    encoding = replace(encoding, item_features=encoding.item_features[places])
    return Encoded(encoding, dealt(rows), None if validation is None else dealt(validation))


def _frame(rows: Rows) -> pd.DataFrame:
    item = rows.item if rows.choice is None else rows.choice
    frame = pd.DataFrame({"user": rows.user, "item": item})
    if rows.response is None:  # a stranger's choice, or that of an unknown item, has no rank
        return frame[(rows.user >= 0) & (item >= 0)]
    return frame.assign(rating=rows.response)


def _in_ids(encoding: Encoding, rows: Rows) -> pd.DataFrame:
    return pd.DataFrame({"user": encoding.users[rows.user], "item": encoding.items[rows.item]})

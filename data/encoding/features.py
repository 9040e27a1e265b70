"""Which columns become features, of the item, the user or the context, and what they are called."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind
from bpfis.data.cells.numbers import FLAGS
from bpfis.data.cells.values import NO_VALUE
from bpfis.data.columns import Reading, folded, match_column, no_column
from bpfis.data.encoding.experiments import counts_trials
from bpfis.data.encoding.feedback import NO_ITEM
from bpfis.data.encoding.fields import (
    IN_SET,
    Entries,
    Field,
    as_amount,
    as_contrast,
    entries,
    judge,
)
from bpfis.data.encoding.ids import IdColumn, Ids
from bpfis.data.encoding.interactions import Columns, Interactions
from bpfis.data.encoding.rows import Rows
from bpfis.data.encoding.shapes import WEIGHTS, FeatureTable, check_join, describes, encoding_note
from bpfis.data.errors import DataError, source_of

KINDS = ("categorical", "multi-valued", "numeric", "ignored")
NONE = Field("context", "none", "indicator")

_PERSONAL = ("name", "username", "firstname", "lastname", "fullname", "email", "reviewername")


class Found:
    """What one table gave: each field with its entries, and a line on each column."""

    def __init__(self, trials: bool, declinable: bool = False) -> None:
        self.trials, self.declinable = trials, declinable
        self.entries: dict[Field, Entries] = {}
        self.readings: list[Reading] = []

    def skip(self, frame: pd.DataFrame, column: Any, note: str, kind: str = "ignored") -> None:
        self.readings.append(Reading(source_of(frame), str(column), kind, 0, note))

    def read(
        self,
        frame: pd.DataFrame,
        column: Any,
        side: str,
        asked: Columns,
        codes: bool = False,
        **place: Any,
    ) -> None:
        note, field, found = judge(
            frame, column, side, asked.kinds.get(folded(column)), codes=codes
        )
        if field is None or found is None:
            return self.skip(frame, column, note)
        if field.numeric and asked.choice_set is not None:
            field = as_amount(field, frame, column, self.declinable)
            found = entries(field, frame, column)
            note = f"a typical step is {field.scale:.4g}" if field.kind == "numeric" else note
        if self.trials and side != "user" and (contrast := as_contrast(field, frame, column)):
            field, found = contrast, entries(contrast, frame, column)
            note = "two levels, of which neither is the baseline"
        self.entries[replace(field, **place)] = found
        kind = "numeric" if field.numeric else field.kind.replace("indicator", "categorical")
        self.readings.append(Reading(source_of(frame), str(column), kind, field.width, note))


def check_kinds(kinds: Mapping[str, str], frames: list[pd.DataFrame]) -> None:
    for column, kind in kinds.items():
        if kind not in KINDS:
            raise DataError(f"`kinds=`: {kind!r} for {column!r} is not one of {', '.join(KINDS)}")
        if all(match_column(frame, [column]) is None for frame in frames):
            raise DataError(f"`kinds=`: no table has a column named {column!r}")


def role_readings(read: Interactions, rows: Rows) -> list[Reading]:
    source, dropped = source_of(read.frame), max(len(read.frame) - len(rows), 0)
    left_out = f"rows left out: {read.left_out:,}" * bool(read.left_out)
    notes = {"user": "; ".join(filter(None, [left_out, encoding_note(read.frame)]))}
    how = "dropped, keeping the last" if rows.weight is None else "added up"
    notes["item"] = f"repeated rows {how}: {dropped:,}" * bool(dropped)
    if read.feedback.repeats:
        notes["item"] = (
            "users return to items, and each row counts" + f"; copies: {dropped:,}" * bool(dropped)
        )
    readings = [Reading(source, str(read.roles[r]), f"{r} id", 0, notes[r]) for r in notes]
    readings = readings[: 1 + (read.roles["item"] != NO_ITEM)]
    if read.offers is not None:
        count, none = len(np.unique(read.offers.choice)), read.offers.declinable.sum()
        note = f"{count:,} sets" + f", {none:,} with an option of none" * bool(none)
        readings.append(Reading(source, str(read.roles["set"]), "choice set", 0, note))
    if "response" in read.roles:
        kind, note = "ignored", "implicit feedback has no response: each row is a choice"
        if rows.response is not None:
            kind = "response"
            note = f"{read.feedback.label} from {rows.response.min():g} to {rows.response.max():g}"
            note = f"{rows.response.sum():,.0f} choices" if read.offers else note
        readings.append(Reading(source, str(read.roles["response"]), kind, 0, note))
    if rows.weight is not None:
        low, high = read.rules.usual_weight * np.array([rows.weight.min(), rows.weight.max()])
        note = f"from {low:g} to {high:g}"
        readings.append(Reading(source, str(read.rules.weight), "weight", 0, note))
    return readings


def judge_context(
    read: Interactions, asked: Columns, tables: list[FeatureTable]
) -> tuple[Found, dict[str, list[Any]]]:
    """The context; and by side, the columns merged in from a table of items or of users."""
    frame, found = read.frame, Found(read.feedback.trials, read.rules.declinable)
    others = [column for column in frame if column not in (*read.roles.values(), IN_SET)]
    others = [column for column in others if str(column) != read.rules.weight]
    judged = {folded(column): kind for column, (kind, _) in read.verdicts.items() if kind}
    asked = replace(asked, kinds=judged | {**asked.kinds})
    # As context, a time would keep a user's old rating beside their new one.
    dated = [c for c in others if c == read.time or apparent_kind(frame[c]) == "date"]
    usual = asked.context is None and read.feedback.responds
    wanted = [c for c in others if usual and (c not in dated or folded(c) in asked.kinds)]
    for name in asked.context or ():
        if (column := match_column(frame, [name])) is None:
            raise no_column(frame, f"context column named {name!r}")
        if column not in others:
            raise DataError(f"{source_of(frame)}: {name!r} is an id, response or weight")
        wanted.append(column)

    sides = {"item": read.items, "user": read.users}
    merged: dict[str, list[Any]] = {side: [] for side in sides}
    if len(read.items.keys) == 1:
        del sides["item"]
    for column in others:
        in_doubt = asked.context is None and column != read.time
        side = next((s for s in sides if in_doubt and describes(sides[s], frame[column])), None)
        kind, note = read.verdicts.get(column, (None, ""))
        if kind == "ignored":
            found.skip(frame, column, note)
        elif (
            found.trials
            and in_doubt
            and folded(column) not in asked.kinds
            and counts_trials(frame, column, read.roles["user"])
        ):
            found.skip(frame, column, "it numbers the trials; give its kind to use it")
        elif any(t.side == side and match_column(t.frame, [column]) is not None for t in tables):
            found.skip(frame, column, f"the {side} table has it too")
        elif side is not None:
            merged[side].append(column)
        elif column in wanted:
            found.read(frame, column, "context", asked)
            found.readings[-1] = found.readings[-1]._replace(note=note or found.readings[-1].note)
            in_doubt &= found.readings[-1].features > 0 and "item" in sides
            if in_doubt and describes(read.items, frame[column], 0.05):
                raise DataError(
                    f"{source_of(frame)}: {column} has one value for nearly every item, but not "
                    "for all; if it describes items, move it to `item_features=`, and if it is "
                    f"context, pass `context=[{str(column)!r}]`"
                )
        elif column == read.time:
            found.skip(frame, column, "", "time" if read.feedback.timed else "ignored")
        else:
            named = asked.context is not None
            implicit = "implicit feedback: name it as the weight if it counts, or as context"
            found.skip(frame, column, "not named as context" if usual or named else implicit)
    if read.rules.declinable:  # last, as `Offers.arranged` has it
        empty = np.zeros(0, np.int32)
        found.entries[NONE] = Entries(empty, empty, empty, [])
    named_response = read.response is None or asked.response or read.offers
    column = None if named_response else read.roles["response"]
    if column is not None and others and describes(read.items, frame[column]):
        raise DataError(
            f"{source_of(frame)}: {column} has one value for each item, like an average; name the "
            "response with `response=`, or if there is none, pass `likelihood='softmax'`"
        )
    return found, merged


def judge_tables(
    tables: list[FeatureTable], rated: IdColumn, asked: Columns, trials: bool
) -> list[Found]:
    """One side's tables. `rated` holds that side's ids in the ratings."""
    found, taken = [], set()
    for number, table in enumerate(tables):
        found.append(
            _judge_table(table, number, check_join(table, rated, asked.skip_missing), asked, trials)
        )
        for new in found[-1].entries:
            if folded(new.column) in taken:
                raise DataError(
                    f"{source_of(table.frame)}: another {table.side} column is also called "
                    f"{new.column!r}; rename one, or join the tables"
                )
            taken.add(folded(new.column))
    return found


def _judge_table(
    table: FeatureTable, number: int, note: str, asked: Columns, trials: bool
) -> Found:
    frame, side, found = table.frame, table.side, Found(trials)
    found.skip(frame, table.id_column, note, f"{side} id")
    aside = dict.fromkeys(table.about_the_row(), ("about the row", "ignored"))
    aside[table.title_column()] = ("", "title")
    if side == "user":
        aside |= {c: ("a name", "ignored") for c in frame.columns if folded(c) in _PERSONAL}
    weight = match_column(frame, [name for name in WEIGHTS if name not in asked.kinds])
    if weight is not None and table.long:
        aside[weight] = ("a weight: rows at 0 or less are left out, others count alike", "ignored")
    aside = {column: why for column, why in aside.items() if folded(column) not in asked.kinds}
    columns = [column for column in frame.columns if column != table.id_column]
    # The one column of a long table lists members, even if they are numbers.
    codes = table.long and sum(column not in aside for column in columns) == 1
    codes = codes and len(frame) > 1.2 * len(table.ids.keys)
    filters = str(weight) if weight is not None and table.long else None

    for column in columns:
        if column in aside:
            found.skip(frame, column, *aside[column])
            continue
        found.read(frame, column, side, asked, codes, table=number, weight=filters)
        last = found.readings[-1]
        if last.features and table.conflicts and table.ids.conflicts(frame[column]):
            mean = last._replace(note=f"{last.note}; the mean of an id's rows")
            several = last._replace(kind="multi-valued")
            found.readings[-1] = mean if last.kind == "numeric" else several
    return found


def describe(fields: Sequence[Field]) -> pd.DataFrame:
    """One row per feature, with the shortest name that is clear."""
    features = [(field, value) for field in fields for value in field.values or (None,)]
    taken = Counter(field.column if value is None else value for field, value in features)
    names = [
        f"{field.column} ({field.levels[1]} vs {field.levels[0]})"
        if field.levels
        else field.column
        if value is None
        else f"{field.column}[{value}]"
        if field.numeric
        else value
        if taken[value] == 1 and _speaks_for_itself(value)
        else f"{field.column}={value}"
        for field, value in features
    ]
    taken = Counter(names)
    for code, (field, _) in enumerate(features):
        if taken[names[code]] > 1:
            names[code] = f"{field.side}.{names[code]}"
            while taken[names[code]]:
                names[code] += "'"
            taken[names[code]] = 1
    return pd.DataFrame(
        {
            "name": pd.Series(names, dtype=str),
            "field": pd.Series([field.column for field, _ in features], dtype=str),
            "side": pd.Series([field.side for field, _ in features], dtype=str),
            "numeric": pd.Series([field.numeric for field, _ in features], dtype=bool),
        }
    )


def _speaks_for_itself(value: str) -> bool:
    word = value.lower()
    if len(word) < 2 or word in FLAGS or word in NO_VALUE or word in ("on", "off"):
        return False
    return bool(word.strip("0123456789.,+- "))


def titles_of(
    old: pd.Series | None, tables: list[FeatureTable], ids: Ids, fields: Sequence[Field]
) -> pd.Series | None:
    used = {folded(field.column) for field in fields if field.side == "item"}
    titled = [(t, c) for t in tables if (c := t.title_column()) and folded(c) not in used]
    if not titled and (old is None or len(old) == len(ids.index)):
        return old
    titles = np.full(len(ids.index), None, object)
    if old is not None:
        titles[: len(old)] = old.to_numpy()
    for table, column in reversed(titled):
        cells = table.frame[column]
        given = cells.notna().to_numpy()
        titles[ids.codes(table.ids)[given]] = [str(cell) for cell in cells[given].tolist()]
    return pd.Series(titles, dtype=object)

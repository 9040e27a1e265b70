"""The table of interactions: each column's role, which rows count, and what the response is."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bpfis.data.cells import NO_VALUE, UNSETTLED, Notation, distinct, key_of, sample
from bpfis.data.cells.numbers import looks_numeric, try_numbers
from bpfis.data.columns import find_column, folded, match_column, no_column, words_of
from bpfis.data.encoding.ids import IdColumn, read_ids
from bpfis.data.encoding.strengths import Weight, parsed, strengths
from bpfis.data.errors import DataError, refuse, source_of, warn

FEEDBACK = ("ratings", "clicks", "choices")
MAX_RESPONSE = 1e100  # the variance of anything much larger overflows

_SKIP = "; `skip_missing=True` leaves such rows out"
# These name a response only when they hold numbers.
_LESS_SURE = ("overall", "feedback", "starrating", "reviewscore", "reviewrating", "ratingvalue")
_RATING_WORDS = {"rating", "ratings", "stars", "star", "score", "grade", "vote"}
_QUANTITY_WORDS = {"quantity", "qty", "units", "plays", "playcount", "clicks", "purchases"}
_NO_OPINION = {"id", "day", "weekday", "dow", "month", "hour", "count", "position", "price", "is"}


@dataclass(frozen=True)
class Columns:
    """What the user has said about the table. docs/input.md explains each."""

    user: str | None = None
    item: str | None = None
    response: str | None = None
    time: str | None = None
    weight: Weight = None
    context: Sequence[str] | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)  # by folded name
    unrated: Sequence[float] | None = None
    skip_missing: bool = False

    @classmethod
    def of(
        cls, *, context: Any = None, kinds: Any = None, unrated: Any = None, **rest: Any
    ) -> Self:
        """From arguments, in which one value may stand for a list."""
        try:
            markers = None if unrated is None else np.ravel(unrated).astype(float).tolist()
        except (TypeError, ValueError):
            raise DataError(f"`unrated=` takes numbers, not {unrated!r}") from None
        return cls(
            context=[context]
            if isinstance(context, str)
            else None
            if context is None
            else [*context],
            kinds={folded(column): kind for column, kind in (kinds or {}).items()},
            unrated=markers,
            **rest,
        )


@dataclass(frozen=True)
class RowRules:
    """Which rows count, and how the response is written. Later rows are read by the same."""

    skip_missing: bool = False
    unrated: Sequence[float] = ()
    positive: Sequence[str] = ()  # a row is no choice if one of these columns is 0 or less
    notation: Notation = UNSETTLED
    weight: str | None = None  # the column of each choice's strength
    events: dict[str, float] | None = None  # what its values weigh, unless they are numbers


@dataclass(frozen=True)
class Interactions:
    """The rows that count."""

    frame: pd.DataFrame
    roles: dict[str, Any]  # the column of the user, the item and perhaps the response
    users: IdColumn
    items: IdColumn
    response: np.ndarray | None
    feedback: str
    rules: RowRules
    left_out: int = 0
    weight: np.ndarray | None = None

    def ids(self, side: str) -> IdColumn:
        return self.items if side == "item" else self.users


def judge_interactions(frame: pd.DataFrame, asked: Columns, feedback: str) -> Interactions:
    """Read a table to fit. `feedback` is one of FEEDBACK, or "auto" to go by the response."""
    roles = _find_roles(frame, asked)
    weight, events = parsed(asked.weight)
    if weight is not None:
        weight, feedback = _weight_column(frame, weight, roles, feedback), "choices"
        roles = {role: column for role, column in roles.items() if column != weight}
    column = roles.get("response")
    if column is None and (feedback in ("ratings", "clicks") or asked.unrated):
        needs = "unrated values" if asked.unrated else feedback
        raise no_column(frame, "response column", f"; {needs} need one, named with `response=`")
    rules = RowRules(asked.skip_missing, tuple(asked.unrated or ()))
    if column is not None and feedback != "choices":
        read = read_interactions(frame, roles, "ratings", rules)
        if feedback == "auto":
            feedback = _feedback_of(_not_empty(read))
            _warn_of_counts(read)
        if feedback == "ratings" and asked.unrated is None:
            _warn_of_unrated(read)
        if feedback != "choices":
            return _not_empty(_checked(replace(read, feedback=feedback)))

    counts = [c for c in frame if _QUANTITY_WORDS & {*words_of(c)} and c not in roles.values()]
    if column is not None and {*_levels(frame, column)} in ({0}, {1}, {0, 1}, {-1, 1}):
        counts.append(column)
    counts = [c for c in counts if asked.kinds.get(folded(c)) != "ignored" and c != weight]
    weight = None if weight is None else str(weight)
    rules = replace(rules, positive=tuple(map(str, counts)), weight=weight, events=events)
    read = _not_empty(read_interactions(frame, roles, "choices", rules))
    if feedback == "auto":
        warn_of_response(read, asked)
    return read


def read_interactions(
    frame: pd.DataFrame, roles: dict[str, Any], feedback: str, rules: RowRules
) -> Interactions:
    """Read a table whose roles and rules are settled."""
    column, response, given = roles.get("response"), None, len(frame)
    if rules.skip_missing:
        needed = [role for role in roles if role != "response" or feedback != "choices"]
        frame = frame[~np.any([_missing(frame, roles[role], role) for role in needed], 0)]
    if rules.unrated and column is not None:
        frame = frame[~np.isin(try_numbers(frame, column, rules.notation).values, rules.unrated)]
    for name in rules.positive:
        for role in ("user", "item"):  # an error comes before any warning
            refuse(frame, roles[role], frame[roles[role]].isna(), "is missing", _SKIP)
        if (found := match_column(frame, [name])) is not None:
            frame = _positives(frame, found)
    weight = None
    if rules.weight is not None and (found := match_column(frame, [rules.weight])) is not None:
        weight = strengths(frame, found, rules.events)
        frame, weight = frame[weight > 0], weight[weight > 0]
    users, items = (read_ids(frame, roles[role], _SKIP) for role in ("user", "item"))
    if feedback != "choices":
        response, textual, notation = try_numbers(frame, column, rules.notation)
        refuse(frame, column, textual, "is {}, which is not a number")
        refuse(frame, column, np.isnan(response), "is missing", _SKIP)
        refuse(frame, column, np.isinf(response), "is {}, which is not finite")
        large = (response > MAX_RESPONSE) | (response < -MAX_RESPONSE)
        refuse(frame, column, large, "is {}, which is too large")
        rules = replace(rules, notation=notation)
    read = Interactions(frame, roles, users, items, response, feedback, rules)
    return _checked(replace(read, left_out=given - len(frame), weight=weight))


def _weight_column(frame: pd.DataFrame, name: Any, roles: dict[str, Any], feedback: str) -> Any:
    column = find_column(frame, "weight", name)
    if column in (roles["user"], roles["item"]):
        raise DataError(f"{source_of(frame)}: {column!r} is an id, not a weight")
    rated = roles.get("response", column) != column and feedback == "auto"
    if rated or feedback in ("ratings", "clicks"):
        raise DataError(
            f"{source_of(frame)}: weights are for implicit feedback, which has no response; leave "
            "out `weight=`, or take each row as a choice with `likelihood='softmax'`"
        )
    return column


def _checked(read: Interactions) -> Interactions:
    if read.feedback == "clicks":
        other = (read.response != 0) & (read.response != 1)
        refuse(read.frame, read.roles["response"], other, "is {}, but a click is 0 or 1")
    return read


def _not_empty(read: Interactions) -> Interactions:
    if not len(read.frame):
        left = " that count" if read.left_out else ""
        raise DataError(f"{source_of(read.frame)}: the table has no rows{left}")
    return read


def _find_roles(frame: pd.DataFrame, asked: Columns) -> dict[str, Any]:
    roles = {role: find_column(frame, role, getattr(asked, role)) for role in ("user", "item")}
    found = find_column(frame, "response", asked.response)
    if found is None and (other := match_column(frame, _LESS_SURE)) is not None:
        found = other if len(_levels(frame, other)) else None
    # A column that the user has given another part is not the response, whatever its name.
    taken = {folded(column) for column in (*roles.values(), *(asked.context or ()))}
    if found is not None and (asked.response is not None or folded(found) not in taken):
        roles["response"] = found
    if len(set(roles.values())) < len(roles):
        parts = ", ".join(f"the {role} is {column!r}" for role, column in roles.items())
        raise DataError(f"{source_of(frame)}: one column cannot play two parts ({parts})")
    return roles


def _missing(frame: pd.DataFrame, column: Any, role: str) -> np.ndarray:
    codes, values = distinct(frame[column])
    blank = NO_VALUE if role == "response" else {""}  # NA is an id like any other
    return np.array([*(key_of(value).lower() in blank for value in values), True])[codes]


def _numbers_if_any(frame: pd.DataFrame, column: Any) -> np.ndarray:
    """For a column that may hold anything."""
    if looks_numeric(frame[column]):
        with suppress(DataError):
            return try_numbers(frame, column).values
    return np.full(len(frame), np.nan)


def _levels(frame: pd.DataFrame, column: Any) -> np.ndarray:
    """The numbers in a sample of a column, sorted."""
    values = _numbers_if_any(sample(frame[column], 20_000).to_frame(), column)
    return np.unique(values[~np.isnan(values)])


def _positives(frame: pd.DataFrame, column: Any) -> pd.DataFrame:
    none = _numbers_if_any(frame, column) <= 0
    if not none.any():
        return frame
    warn(
        frame,
        f"left out {none.sum():,} rows whose {column} is 0 or negative, as a return or a miss is "
        f"no choice; `kinds={{{str(column)!r}: 'ignored'}}` counts them",
    )
    return frame[~none]


def _feedback_of(read: Interactions) -> str:
    column, values = read.roles["response"], np.asarray(read.response)
    if values.min() < values.max():
        return "clicks" if ((values == 0) | (values == 1)).all() else "ratings"
    if values[0] == 1:
        return "choices"
    advice = "`likelihood='softmax'` takes each row as a choice"
    warn(read.frame, f"every {column} is {values[0]:g}, so there is no taste to learn; {advice}")
    return "ratings"


def _warn_of_counts(read: Interactions) -> None:
    """Plays and quantities have a long tail, which a Normal would spend itself on."""
    values, column = np.asarray(read.response), read.roles["response"]
    tailed = values.min() >= 0 and values.max() > 30 * max(np.median(values), 1)
    if tailed and not (values % 1).any():
        warn(
            read.frame,
            f"{column} runs up to {values.max():g} with a median of {np.median(values):g}, like a "
            f"count and not a rating; for plays or quantities, pass `weight={str(column)!r}` "
            "instead, and if it is a rating, `likelihood='normal'`",
        )


def _warn_of_unrated(read: Interactions) -> None:
    """Few people give the very lowest rating, so a heap of rows below the rest is a marker."""
    values = np.asarray(read.response)
    if not len(values) or (low := values.min()) not in (0, -1) or values.max() > 100:
        return
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 4:
        return
    heap = counts[0] > max(2 * counts[1], 0.05 * len(values), 4)
    # Counts also heap at 0, but then fall away; ratings gather in the upper part of their scale.
    high = np.average(levels[1:], weights=counts[1:]) > 0.45 * levels[-1] >= 1
    if (heap and high and levels[1] >= 0) or (low == -1 and levels[1] > 0 and levels[-1] >= 3):
        warn(
            read.frame,
            f"{read.roles['response']} is {low:g} in {counts[0]:,} of {len(values):,} rows, and "
            f"otherwise from {levels[1]:g} to {levels[-1]:g}; if {low:g} means unrated, pass "
            f"`unrated=[{low:g}]`, and if it is a rating, `unrated=[]`",
        )


def warn_of_response(read: Interactions, asked: Columns) -> None:
    """Of a column that looks like a response, in a table that has none by name."""
    frame, roles = read.frame, read.roles
    time = find_column(frame, "time", asked.time)
    settled = {*asked.kinds, *map(folded, [*roles.values(), time, *(asked.context or ())])}
    for column in frame.columns:
        words = set(words_of(column))
        named = bool(words & _RATING_WORDS)
        if folded(column) in settled or (not named and words & (_QUANTITY_WORDS | _NO_OPINION)):
            continue
        levels = _levels(frame, column)
        if len(levels) < 2:
            continue
        stars = levels[0] >= -1 and levels[-1] <= 10 and not (levels % 0.5).any()
        if named or (
            stars and all(ids.conflicts(frame[column]) for ids in (read.users, read.items))
        ):
            warn(
                frame,
                f"{column} runs from {levels[0]:g} to {levels[-1]:g}, like a response, but is not "
                f"used, so every row counts as a choice; pass `response={str(column)!r}` to fit "
                f"it, or `kinds={{{str(column)!r}: 'ignored'}}` if that is right",
            )

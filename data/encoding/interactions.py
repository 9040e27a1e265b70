"""The table of interactions: each column's role, which rows count, and what the response is."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from bpfis.data.cells.numbers import looks_numeric, try_numbers
from bpfis.data.cells.values import NO_VALUE, UNSETTLED, Notation, distinct, key_of, sample
from bpfis.data.columns import NAMES, find_column, folded, match_column, no_column, words_of
from bpfis.data.encoding import responses
from bpfis.data.encoding.experiments import are_trials, check_itemless, with_item
from bpfis.data.encoding.feedback import AS_TRIALS, IMPLICIT, NO_ITEM, RATINGS, Feedback, Offers
from bpfis.data.encoding.ids import IdColumn, placeholders, read_ids
from bpfis.data.encoding.strengths import Weight, parsed, strengths
from bpfis.data.encoding.times import UsageLog, time_among
from bpfis.data.errors import DataError, refuse, source_of, warn
from bpfis.data.tables.frames import below_headers, one_row_each

MAX_RESPONSE = 1e100  # the variance of anything much larger overflows

SKIP = "; `skip_missing=True` leaves such rows out"
# These name a response only when they hold numbers.
_LESS_SURE = ("overall", "feedback", "starrating", "reviewscore", "reviewrating", "ratingvalue")
_RATING_WORDS = {"rating", "ratings", "stars", "star", "score", "grade", "vote"}
_QUANTITY_WORDS = {"quantity", "qty", "units", "plays", "playcount", "clicks", "purchases"}
_NO_OPINION = {"id", "day", "weekday", "dow", "month", "hour", "count", "position", "price", "is"}
_NO_OPINION |= {"weekend", "holiday", "rank", "page", "week", "season"}


@dataclass(frozen=True)
class Columns:
    """What the user has said about the table. docs/input.md explains each."""

    user: str | None = None
    item: str | None = None
    response: str | None = None
    choice_set: str | None = None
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
        context = [context] if isinstance(context, str) else context
        return cls(
            context=None if context is None else [*context],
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
    blanks: Sequence[str] = ()  # what stands for a missing id, in lower case
    words: dict[str, float] | None = None  # the numbers that a response's words stand for
    pause: float = 0.0  # where a log repeats: as in `Rows.gathered`
    # Of choice sets:
    none_marker: str | None = None  # the column that says which rows are "none" options
    none_word: str | None = None  # by which it does so, if that is none of the usual ones
    none_if_empty: Sequence[str] = ()  # or those in which such a row has nothing
    open: bool = False  # a set with no such row can end with no choice
    declines: str | None = None  # the flag of sets in which not even the pick would be taken
    available: str | None = None  # the flag that is 0 in rows that were not offered
    wave: str | None = None  # the column that tells apart a user's sets of one name
    filled: Sequence[str] = ()  # the attributes that every offer must have
    panel: bool = False  # most users have several sets, so how far they differ can be learned
    usual_weight: float = 1.0  # of a respondent: the geometric mean, to which weights are scaled
    picks: str | None = None  # the column whose value the response names, if it is not 0 or 1
    # Where a row is a whole task: by column, its attribute and its alternative.
    wide: dict[str, list[str]] = field(default_factory=dict)

    @property
    def declinable(self) -> bool:
        return bool(self.none_marker or self.none_if_empty or self.open or self.declines)


class Ruling(NamedTuple):
    """What a table's choices say of one of its columns."""

    kind: str | None  # as in `kinds=`
    note: str


@dataclass(frozen=True)
class Interactions:
    """The rows that count."""

    frame: pd.DataFrame
    roles: dict[str, Any]  # the column of the user, the item and perhaps the response
    users: IdColumn
    items: IdColumn
    response: np.ndarray | None
    feedback: Feedback
    rules: RowRules
    left_out: int = 0
    weight: np.ndarray | None = None
    time: Any = None  # the column
    offers: Offers | None = None
    verdicts: Mapping[Any, Ruling] = field(default_factory=dict)  # by column

    def ids(self, side: str) -> IdColumn:
        return self.items if side == "item" else self.users

    @cached_property
    def log(self) -> UsageLog:
        return UsageLog(self.frame, self.users.codes, self.items.codes)


def judge_interactions(
    frame: pd.DataFrame, asked: Columns, feedback: Feedback | None
) -> Interactions:
    """Read a table to fit. With no `feedback`, it goes by the response."""
    frame = one_row_each(below_headers(frame), asked.user, asked.item)
    roles = _find_roles(frame, asked)
    if roles["item"] == NO_ITEM:
        chosen = asked.weight is not None or (feedback and not feedback.responds)
        given = {role: name for role, name in roles.items() if role != "response" or not chosen}
        check_itemless(frame, given, {*asked.kinds, *map(folded, asked.context or ())})
        frame = with_item(frame, NO_ITEM)
    weight, events = parsed(asked.weight)
    if weight is not None:
        weight, feedback = _weight_column(frame, weight, roles, feedback), IMPLICIT
        roles = {role: column for role, column in roles.items() if column != weight}
    column = roles.get("response")
    if column is None and ((feedback and feedback.responds) or asked.unrated):
        needs = feedback.label if feedback and not asked.unrated else "unrated values"
        raise no_column(frame, "response column", f"; {needs} need one, named with `response=`")
    doubted = [roles[r] for r in ("user", "item") if folded(roles[r]) not in asked.kinds]
    blanks = tuple(sorted({word for ids in doubted for word in placeholders(frame[ids])}))
    words = None if column is None else responses.scale_of(frame[column])
    rules = RowRules(asked.skip_missing, tuple(asked.unrated or ()), blanks=blanks, words=words)
    if column is not None and (feedback is None or feedback.responds):
        read = _not_empty(read_interactions(frame, roles, RATINGS, rules))
        response = read.frame, column, np.asarray(read.response)
        if feedback is None:
            feedback = responses.feedback_of(*response)
            if not are_trials(read.frame, roles, False):
                responses.check_tail(*response)
        if feedback.graded and asked.unrated != []:
            responses.check_scale(*response, rules.unrated)
        if feedback.responds:
            feedback.check(read)
            read = with_time(replace(read, feedback=feedback), asked)
            # Clicks are often tried again, and ratings with times may be changes of mind.
            retried = feedback.graded and read.time is None
            if feedback in AS_TRIALS and are_trials(read.frame, roles, retried):
                return replace(read, feedback=AS_TRIALS[feedback])
            return read

    counts = [c for c in frame if _QUANTITY_WORDS & {*words_of(c)} and c not in roles.values()]
    likes = words is not None and min(words.values()) < 0
    if column is not None and (likes or {*_levels(frame, column)} in ({0}, {1}, {0, 1}, {-1, 1})):
        counts.append(column)
    counts = [c for c in counts if asked.kinds.get(folded(c)) != "ignored" and c != weight]
    weight = None if weight is None else str(weight)
    rules = replace(rules, positive=tuple(map(str, counts)), weight=weight, events=events)
    read = with_time(_not_empty(read_interactions(frame, roles, IMPLICIT, rules)), asked)
    if feedback is None:
        check_unused(read, asked)
    return read


def read_interactions(
    frame: pd.DataFrame, roles: dict[str, Any], feedback: Feedback, rules: RowRules
) -> Interactions:
    """Read a table whose roles and rules are settled."""
    column, response, given = roles.get("response"), None, len(frame)
    frame = with_item(frame, roles["item"])
    if rules.words and column is not None:
        frame = frame.copy(deep=False)
        frame[column] = responses.in_numbers(frame[column], rules.words)
    if rules.skip_missing:
        blanks = {roles[role]: {"", *rules.blanks} for role in ("user", "item")}
        blanks |= {column: set(NO_VALUE)} if feedback.responds else {}
        frame = frame[~np.any([_among(frame[c], words, True) for c, words in blanks.items()], 0)]
    for ids in (roles["user"], roles["item"]) if rules.blanks else ():
        keep = f"{SKIP}, and if it is an id, `kinds={{{str(ids)!r}: 'categorical'}}` keeps it"
        refuse(frame, ids, _among(frame[ids], rules.blanks), "is {}, which stands for no id", keep)
    if rules.unrated and column is not None:
        frame = frame[~np.isin(try_numbers(frame, column, rules.notation).values, rules.unrated)]
    for name in rules.positive:
        for role in ("user", "item"):  # an error comes before any warning
            refuse(frame, roles[role], frame[roles[role]].isna(), "is missing", SKIP)
        if (found := match_column(frame, [name])) is not None:
            frame = _positives(frame, found)
    weight = None
    if rules.weight is not None and (found := match_column(frame, [rules.weight])) is not None:
        weight = strengths(frame, found, rules.events)
        frame, weight = frame[weight > 0], weight[weight > 0]
    users, items = (read_ids(frame, roles[role], SKIP) for role in ("user", "item"))
    if feedback.responds:
        response, textual, notation = try_numbers(frame, column, rules.notation)
        refuse(frame, column, textual, "is {}, which is not a number")
        refuse(frame, column, np.isnan(response), "is missing", SKIP)
        refuse(frame, column, np.isinf(response), "is {}, which is not finite")
        large = (response > MAX_RESPONSE) | (response < -MAX_RESPONSE)
        refuse(frame, column, large, "is {}, which is too large")
        rules = replace(rules, notation=notation)
    read = Interactions(frame, roles, users, items, response, feedback, rules)
    feedback.check(read)
    return replace(read, left_out=given - len(frame), weight=weight)


def _weight_column(
    frame: pd.DataFrame, name: Any, roles: dict[str, Any], feedback: Feedback | None
) -> Any:
    column = find_column(frame, "weight", name)
    if column in (roles["user"], roles["item"]):
        raise DataError(f"{source_of(frame)}: {column!r} is an id, not a weight")
    rated = roles.get("response", column) != column and feedback is None
    if rated or (feedback and feedback.responds):
        raise DataError(
            f"{source_of(frame)}: weights are for implicit feedback, which has no response; leave "
            "out `weight=`, or take each row as a choice with `likelihood='softmax'`"
        )
    return column


def _not_empty(read: Interactions) -> Interactions:
    if not len(read.frame):
        left = " that count" if read.left_out else ""
        raise DataError(f"{source_of(read.frame)}: the table has no rows{left}")
    return read


def _find_roles(frame: pd.DataFrame, asked: Columns) -> dict[str, Any]:
    roles = {"user": find_column(frame, "user", asked.user), "item": NO_ITEM}
    if asked.item is not None or match_column(frame, NAMES["item"]) is not None:
        roles["item"] = find_column(frame, "item", asked.item)
    found = find_column(frame, "response", asked.response)
    if found is None and (other := match_column(frame, _LESS_SURE)) is not None:
        found = other if len(_levels(frame, other)) or responses.scale_of(frame[other]) else None
    # A column that the user has given another part is not the response, whatever its name.
    taken = {folded(column) for column in (*roles.values(), *(asked.context or ()))}
    if found is not None and (asked.response is not None or folded(found) not in taken):
        roles["response"] = found
    return distinct_roles(frame, roles)


def distinct_roles(frame: pd.DataFrame, roles: dict[str, Any]) -> dict[str, Any]:
    if len(set(roles.values())) < len(roles):
        parts = ", ".join(f"the {role} is {column!r}" for role, column in roles.items())
        raise DataError(f"{source_of(frame)}: one column cannot play two parts ({parts})")
    return roles


def _among(cells: pd.Series, words: Collection[str], missing: bool = False) -> np.ndarray:
    codes, values = distinct(cells)
    return np.array([*(key_of(value).lower() in words for value in values.tolist()), missing])[
        codes
    ]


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


def check_unused(read: Interactions, asked: Columns) -> None:
    """Refuse columns that look like a response, in a table that has none by name."""
    frame, known = read.frame, [*read.roles.values(), read.time, read.rules.weight]
    settled, uses = {*asked.kinds, *map(folded, [*known, *(asked.context or ())])}, {}
    for column in frame.columns:
        words = set(words_of(column))
        named = bool(words & _RATING_WORDS)
        if folded(column) in settled or (not named and words & (_QUANTITY_WORDS | _NO_OPINION)):
            continue
        levels, use = _levels(frame, column), f"`response={str(column)!r}`"
        stars = (
            len(levels) > 1 and levels[0] >= -1 and levels[-1] <= 10 and not (levels % 0.5).any()
        )
        if not len(levels) and responses.scale_of(frame[column], 0):
            stars = True
            if not responses.scale_of(frame[column], 0.99):  # likes among other events
                use = f"`weight={str(column)!r}` with a weight for each of its values"
        own = stars and all(ids.conflicts(frame[column]) for ids in (read.users, read.items))
        if (named and len(levels) > 1) or (own and not read.log.is_bookkeeping(column, read.time)):
            uses[str(column)] = use
    if uses:
        raise DataError(
            f"{source_of(frame)}: {' or '.join(uses)} looks like a response; to use it, pass "
            f"{' or '.join(uses.values())}, and to count every row as a choice, "
            f"`kinds={dict.fromkeys(uses, 'ignored')}`"
        )


def with_time(read: Interactions, asked: Columns) -> Interactions:
    """With its column of times: the one named, one that holds times, or one that counts baskets."""
    frame = read.frame
    if asked.time is not None:
        return replace(read, time=find_column(frame, "time", asked.time))
    taken = [*read.roles.values(), read.rules.weight]
    free = [c for c in frame if c not in taken and folded(c) not in asked.kinds]

    def of_rows(column: Any) -> bool:
        return all(ids.conflicts(frame[column]) for ids in (read.users, read.items))

    time = time_among(frame, free, of_rows)
    free = [c for c in free if folded(c) not in map(folded, asked.context or ())]
    free = [c for c in free if not _QUANTITY_WORDS & {*words_of(c)}]
    if time is None and free and not read.feedback.responds:
        time = read.log.order_among(free)
    return replace(read, time=time)

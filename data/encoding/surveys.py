"""A table of choices to fit: each column's part, and the rules by which its rows are read."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind
from bpfis.data.columns import NAMES, find_column, folded, match_column, no_column, words_of
from bpfis.data.encoding import alternatives, declining, tasks
from bpfis.data.encoding.alternatives import Alternatives
from bpfis.data.encoding.experiments import MOST_LEVELS
from bpfis.data.encoding.feedback import NO_ITEM
from bpfis.data.encoding.interactions import (
    Columns,
    Interactions,
    RowRules,
    Ruling,
    distinct_roles,
    with_time,
)
from bpfis.data.encoding.offers import blank, on_offer, read_offers, table_of
from bpfis.data.errors import DataError, place, source_of
from bpfis.data.tables.frames import below_headers

_USUAL = {
    "user": (*NAMES["user"], "respondentid", "respondent", "respid", "resp", "household", "id"),
    "item": NAMES["item"],
    "response": ("chosen", "choice", "selected", "picked", "taken", "bought", *NAMES["response"]),
}
PANEL = 1.5  # sets for each user, on average
_NUMBERS = Ruling("ignored", "it numbers the alternatives; give its kind to use it")
_PARTS = {  # by field of `RowRules`
    "available": "it says which rows were offered",
    "wave": "it tells apart sets of one name",
    "declines": "it says in which sets nothing would be taken",
}
_WEIGHTS = {"weight", "weights", "wt", "wgt", "wght", "pweight", "sampleweight"}


def judge_offers(given: pd.DataFrame, asked: Columns, described: bool = False) -> Interactions:
    """`described` is whether its items have a table of features."""
    if asked.unrated:
        raise DataError("`choice_set=` does not go with `unrated=`")
    given = below_headers(given)
    if not len(given):
        raise DataError(f"{source_of(given)}: the table has no rows")
    tasks.refuse_packed(given)
    roles = _find_roles(given, asked)
    weight = None if asked.weight is None else str(find_column(given, "weight", str(asked.weight)))
    rules = RowRules(asked.skip_missing, weight=weight, **tasks.layout_of(given, roles))
    given = tasks.as_long(given, roles, rules)
    table = table_of(given, roles, rules)
    if wave := _wave(table, roles):
        table = table_of(given, roles, rules := replace(rules, wave=wave))

    kinds = {column: asked.kinds.get(folded(column)) for column in given}
    free = [c for c in given if c not in roles.values() and str(c) not in (weight, wave)]
    free = [column for column in free if kinds[column] != "ignored"]
    if flag := alternatives.availability(table, [c for c in free if not kinds[c]]):
        rules, free = replace(rules, available=str(flag)), [c for c in free if c != flag]
        table = table.where(on_offer(table.frame, rules))
    varying, item = [column for column in free if table.varies(column)], roles["item"]
    listed = item != NO_ITEM and asked.item is None and given[item].nunique() <= MOST_LEVELS
    verdicts = {}
    if listed and not described and all(alternatives.is_position(table, c) for c in varying):
        verdicts[item] = Ruling("categorical", "a short list of items, with no other attribute")
        free, varying, roles = [*free, item], [*varying, item], roles | {"item": NO_ITEM}
    rules, found = _judge_columns(table, roles, rules, asked, free, varying)
    panel = len(np.unique(table.choice)) >= PANEL * table.frame[roles["user"]].nunique()
    read = read_offers(given, roles, replace(rules, panel=panel), fitting=True)
    if not len(read.frame):
        raise DataError(
            f"{source_of(given)}: no set has two alternatives; `choice_set=` must name a column "
            f"that the alternatives of one choice share, and {roles['set']} does not"
        )
    read = replace(_weighed(read), verdicts=found | verdicts)
    # A time that differs within sets, such as a journey's, is an attribute.
    timeless = dict.fromkeys(map(folded, [*varying, *found]), "")
    return with_time(read, replace(asked, kinds=timeless | {**asked.kinds}))


def _find_roles(frame: pd.DataFrame, asked: Columns) -> dict[str, Any]:
    """With no column of users, each set is a respondent's only one."""
    roles = {"set": find_column(frame, "set", asked.choice_set)}
    taken = {folded(roles["set"]), *map(folded, asked.context or ())}
    for role, usual in _USUAL.items():
        if (name := getattr(asked, role)) is not None:
            roles[role] = find_column(frame, role, name)
        elif (found := match_column(frame, [x for x in usual if x not in taken])) is not None:
            # A column such as video, with a few values, is an attribute.
            ids = folded(found).endswith(("id", "item")) or frame[found].nunique() > MOST_LEVELS
            roles |= {role: found} if role != "item" or ids else {}
        elif role == "response":
            raise no_column(frame, "response column", "; name it with `response=`")
    user = roles.get("user", roles["set"])
    if user == roles["set"]:
        roles.pop("user", None)
    return {"user": user, "item": NO_ITEM} | distinct_roles(frame, roles)


def _wave(table: Alternatives, roles: dict[str, Any]) -> str | None:
    """The column that tells apart sets of one name, where that gives some sets several choices."""
    frame, choice = table.frame, table.choice
    if not table.chosen.any():
        raise DataError(f"{source_of(frame)}: {roles['response']} is 0 in every row")
    sizes, several = np.bincount(choice), np.bincount(choice, table.chosen) > 1
    most = 2 * several.sum() > len(sizes)
    merged = several & (most or sizes >= 2 * np.median(sizes[~several]))
    # Sets differ in size in a log, where two picks from a long one are no surprise.
    if not most and (
        not merged.any() or (sizes[~several] == np.median(sizes[~several])).mean() < 0.5
    ):
        return None
    for column in (column for column in frame if column not in roles.values()):
        parts = pd.Series(table.chosen).groupby([choice, table.codes(column)])
        if (
            parts.sum().max() == 1
            and parts.size().min() > 1
            and parts.ngroups <= 1.05 * table.chosen.sum() + (~several).sum()
        ):
            return str(column)
    more = "as most do" if most else "and the rows of several sets, as where waves share numbers"
    advice = "; or name the respondents with `user=`" * (roles["user"] == roles["set"])
    raise DataError(
        f"{place(frame, int(merged[choice].argmax()))}: this set has several choices, {more}; "
        f"`choice_set=` must name a column that tells each of a user's choices apart, and "
        f"{roles['set']} does not{advice}"
    )


def _judge_columns(
    table: Alternatives,
    roles: dict[str, Any],
    rules: RowRules,
    asked: Columns,
    free: list[Any],
    varying: list[Any],
) -> tuple[RowRules, dict[Any, Ruling]]:
    """`free` are the columns that have no part yet, and `varying` those that differ within sets."""
    frame, study = table.frame, roles["item"] == NO_ITEM
    typed = {column for column in free if folded(column) in asked.kinds}
    named = {column for column in free if folded(column) in map(folded, asked.context or ())}
    used, settled = [c for c in free if asked.context is None or c in named], typed | named
    positions = [c for c in varying if c not in settled and alternatives.is_position(table, c)]
    found = dict.fromkeys(positions, _NUMBERS)
    found |= alternatives.bookkeeping(table, [c for c in varying if c in used], settled, study)
    varying = [column for column in varying if column not in found]
    rules = _with_none(table, roles, rules, varying, [c for c in free if c not in typed])
    parts = {getattr(rules, rule): note for rule, note in _PARTS.items()}
    found |= {c: Ruling("ignored", parts[str(c)]) for c in frame if str(c) in parts}

    offers = table.where(~declining.is_none(frame, rules))
    single = pd.Index(offers.choice).is_unique
    constant = (c for c in used if c not in found and offers.codes(c).nunique() == 1)
    found |= dict.fromkeys(constant, Ruling("ignored", "the same for every offer"))
    attributes = [
        c for c in used if c not in found and c in varying and (single or offers.varies(c))
    ]
    filled = []
    for column in reversed(attributes):
        if column not in settled:
            alternatives.refuse_answer(offers, column)
        if column not in settled and study:
            alternatives.refuse_twin(offers, column, [c for c in attributes if c not in settled])
        if column in typed:
            filled += [str(column)] * (not blank(offers.frame, column).any())
        elif verdict := alternatives.gaps(offers, column, [*attributes, *positions], study):
            found[column] = verdict
        else:
            filled.append(str(column))
    if study:
        # A table that lists the chosen row first says nothing by that.
        numbered = [c for c in positions if c in used and not alternatives.singles_out(offers, c)]
        judged = [*attributes, *numbered]
        levels, pooled = alternatives.levels_or_amounts(offers, judged, {*judged} - typed)
        found, rules = found | levels, replace(rules, filled=tuple(filled))

    user = pd.factorize(offers.frame[roles["user"]])[0]
    for column in (c for c in used if c not in {*attributes, *found, *settled}):
        timed = folded(column) in NAMES["time"] or apparent_kind(frame[column]) == "date"
        if offers.codes(column).groupby(user).nunique().max() == 1:
            _check_of_users(offers, column, roles, asked)
        elif study and not single and not timed:
            alternatives.refuse_of_set(offers, column, pooled, rules.declinable)
            found[column] = Ruling("ignored", "it never differs within a set")
    return rules, found


def _with_none(
    table: Alternatives, roles: dict[str, Any], rules: RowRules, varying: list[Any], free: list[Any]
) -> RowRules:
    frame, choice = table.frame, table.choice
    for column in (c for c in free if folded(c) in declining.NONE_WORDS):
        if alternatives.is_second_answer(table, column, varying):
            return replace(rules, declines=str(column))
    items = [roles["item"]] * (roles["item"] != NO_ITEM)
    rules = replace(rules, **declining.none_rule(frame, [*varying, *items], choice))
    unanswered = np.bincount(choice, table.chosen + declining.is_none(frame, rules)) == 0
    sure = bool(items or rules.wide or rules.picks)
    if rules.skip_missing and not sure and unanswered.mean() < declining.DECLINED:
        return rules
    return replace(rules, open=declining.ends_in_none(frame, choice, unanswered, sure))


def _check_of_users(
    table: Alternatives, column: Any, roles: dict[str, Any], asked: Columns
) -> None:
    """For a column with one value for each respondent."""
    codes, source = table.codes(column), source_of(table.frame)
    ignore = f"`kinds={{{str(column)!r}: 'ignored'}}`"
    named = _WEIGHTS & {folded(column), *words_of(column)}
    if named and asked.weight is None and table.numbers(column).nunique() > 1:
        raise DataError(
            f"{source}: {column} looks like the respondents' sampling weights; to use them, pass "
            f"`weight={str(column)!r}`, and otherwise {ignore}"
        )
    in_runs = 10 <= codes.nunique() <= len(np.unique(table.choice)) / 2
    in_runs &= (codes.diff() != 0).sum() == codes.nunique()
    if roles["user"] == roles["set"] and asked.user is None and in_runs:
        raise no_column(
            table.frame,
            "user column",
            f"; if {column} is that, pass `user={str(column)!r}`, and otherwise {ignore}",
        )


def _weighed(read: Interactions) -> Interactions:
    if read.weight is None:
        return read
    if not read.rules.panel:
        raise DataError(
            f"{source_of(read.frame)}: `weight=` weighs respondents' own part-worths, and with one "
            "choice each they have none; leave it out, or fit a sample drawn by those weights"
        )
    usual = float(np.exp(np.log(read.weight[read.weight > 0]).mean()))
    return replace(read, rules=replace(read.rules, usual_weight=usual), weight=read.weight / usual)

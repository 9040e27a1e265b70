"""Choices among what was offered: a table with a row for each alternative, gathered into sets."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.numbers import FLAGS, try_numbers
from bpfis.data.cells.values import NO_VALUE, distinct, key_of
from bpfis.data.columns import NAMES, find_column, folded, match_column, no_column
from bpfis.data.encoding.experiments import MOST_LEVELS
from bpfis.data.encoding.feedback import CHOICE_SETS, IMPLICIT, NO_ITEM, Offers
from bpfis.data.encoding.ids import read_ids
from bpfis.data.encoding.interactions import (
    SKIP,
    Columns,
    Interactions,
    RowRules,
    distinct_roles,
    read_interactions,
    with_time,
)
from bpfis.data.errors import DataError, place, refuse, source_of, warn
from bpfis.data.tables.frames import below_headers
from bpfis.data.tables.partitions import hashes

_USUAL = {
    "user": (*NAMES["user"], "respondentid", "respondent", "respid", "resp", "household", "id"),
    "item": NAMES["item"],
    "response": ("chosen", "choice", "selected", "picked", "taken", "bought", *NAMES["response"]),
}
_NONE = {"none", "neither", "nothing", "noneofthese", "nochoice", "nopurchase", "nobuy", "optout"}
_EMPTY = {*map(folded, NO_VALUE), *_NONE, "0", *(word for word, on in FLAGS.items() if not on)}
_ZERO = re.compile(r"[-0.,$€£% ]+([eE][-+]?\d+)?")
_POSITIONS = {"alternative", "alt", "altid", "alternativeid", "concept", "option", "profile"}
_POSITIONS |= {"position", "rank", "slot"}


def judge_offers(frame: pd.DataFrame, asked: Columns) -> Interactions:
    """Read a table to fit."""
    if asked.weight is not None or asked.unrated:
        raise DataError("`choice_set=` goes with neither `weight=` nor `unrated=`")
    frame = below_headers(frame)
    if not len(frame):
        raise DataError(f"{source_of(frame)}: the table has no rows")
    roles = _find_roles(frame, asked)
    rules = RowRules(asked.skip_missing)
    frame, choice = _in_sets(frame, roles, rules)
    named = {*asked.kinds, *map(folded, asked.context or ())}
    others = [column for column in frame if column not in roles.values()]
    numbers = [c for c in others if folded(c) not in named and _numbers_rows(frame, c, choice)]
    varying = [
        column
        for column in [*others, *[roles["item"]] * (roles["item"] != NO_ITEM)]
        if column not in numbers
        and asked.kinds.get(folded(column)) != "ignored"
        and _varies(frame[column], choice)
    ]
    rules = replace(rules, positions=tuple(map(str, numbers)), **_none_rule(frame, varying, choice))
    none, chosen = _is_none(frame, rules), _chosen(frame, roles["response"])
    answered = np.bincount(choice, chosen + none) > 0
    if not chosen.any():
        raise DataError(f"{source_of(frame)}: {roles['response']} is 0 in every row")
    if 2 * (np.bincount(choice, chosen) > 1).sum() > len(answered):
        first = int((np.bincount(choice, chosen)[choice] > 1).argmax())
        raise DataError(
            f"{place(frame, first)}: this set has several choices, as most do; `choice_set=` must "
            f"name a column that tells each of a user's choices apart, and {roles['set']} does not"
        )
    rules = replace(rules, open=not answered.all())
    read = read_offers(frame, roles, rules)
    if not len(read.frame):
        raise DataError(
            f"{source_of(frame)}: no set has two alternatives; `choice_set=` must name a column "
            f"that the alternatives of one choice share, and {roles['set']} does not"
        )
    # A time that differs within sets, such as a journey's, is an attribute.
    return with_time(
        read, replace(asked, kinds=dict.fromkeys(map(folded, varying), "") | {**asked.kinds})
    )


def read_offers(frame: pd.DataFrame, roles: dict[str, Any], rules: RowRules) -> Interactions:
    """Read a table whose roles and rules are settled. With no response, every set counts."""
    given = len(frame)
    frame, choice = _in_sets(frame, roles, rules)
    none, sets = _is_none(frame, rules), choice.max(initial=-1) + 1
    nones, offered = (np.bincount(choice, x, sets) for x in (none, ~none))
    refuse(frame, roles["set"], none & (nones > 1)[choice], 'is {}, a set with two "none" options')
    refuse(frame, roles["set"], (offered == 0)[choice], 'is {}, a set with only a "none" option')
    declinable, declined, kept = (nones > 0) | rules.open, np.zeros(sets), np.ones(sets, bool)
    if "response" in roles:
        chosen = _chosen(frame, roles["response"])
        picks = np.bincount(choice, chosen, sets)
        declined = np.bincount(choice, chosen * none, sets)
        declined[(picks == 0) & (nones == 0) & rules.open] = 1
        doubts = {
            "left out {} in which nothing was chosen": (picks == 0) & (declined == 0),
            "left out {} with a single alternative": (picks > 0) & (offered + declinable < 2),
        }
        kept = ~np.any(list(doubts.values()), 0)
        doubts["took each choice in {} with several as a pick of its own"] = picks > 1
        for doubt, marked in doubts.items():
            if (count := int(marked.sum())) and kept.any():
                first = place(frame, int(marked[choice].argmax())).rpartition(", ")[2]
                warn(frame, f"{doubt.format(f'{count:,} of the sets')}; the first is at {first}")

    lines, counts = np.full(sets, -1), ~none & kept[choice]
    lines[choice[none]] = np.flatnonzero(none)
    names, labels = read_ids(frame, roles["set"]), np.zeros(sets, np.int64)
    labels[choice] = hashes(names.keys)[names.codes]
    offers = Offers(
        choice[counts], np.flatnonzero(counts), declinable & kept, declined, lines, labels
    )
    flags = [c for c in frame if folded(c) in _NONE and c not in roles.values()]
    frame = frame[counts].drop(columns=flags)
    feedback = CHOICE_SETS if "response" in roles else IMPLICIT
    read = read_interactions(frame, roles, feedback, replace(rules, skip_missing=False))
    left_out = given - int(kept[choice].sum())
    return replace(read, feedback=CHOICE_SETS, rules=rules, offers=offers, left_out=left_out)


def numbered_sets(
    frame: pd.DataFrame, read: Interactions
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Of the table that `read` came from: the rows of sets that count, their sets and responses."""
    assert read.offers is not None
    frame, choice = _in_sets(below_headers(frame), read.roles, read.rules)
    counts = np.isin(choice, read.offers.choice)
    return frame[counts], choice[counts], _chosen(frame, read.roles["response"])[counts]


def _find_roles(frame: pd.DataFrame, asked: Columns) -> dict[str, Any]:
    roles = {"set": find_column(frame, "set", asked.choice_set)}
    taken = {folded(roles["set"]), *map(folded, asked.context or ())}
    for role, usual in _USUAL.items():
        if (name := getattr(asked, role)) is not None:
            roles[role] = find_column(frame, role, name)
        elif (found := match_column(frame, [x for x in usual if x not in taken])) is not None:
            # A column such as video, with a few values, is an attribute.
            ids = folded(found).endswith(("id", "item")) or frame[found].nunique() > MOST_LEVELS
            roles |= {role: found} if role != "item" or ids else {}
        elif role != "item":
            raise no_column(frame, f"{role} column", f"; name it with `{role}=`")
    return {"user": roles["user"], "item": NO_ITEM} | distinct_roles(frame, roles)


def _in_sets(
    frame: pd.DataFrame, roles: dict[str, Any], rules: RowRules
) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows that count, and each one's set. Two users' sets may have one name."""
    if rules.skip_missing:
        frame = frame.dropna(subset=[roles["user"], roles["set"]])
    users, names = (read_ids(frame, roles[role], SKIP) for role in ("user", "set"))
    # An id may be there in two spellings, as 1 and "1".
    user, name = (pd.factorize(np.array(x.keys, object))[0][x.codes] for x in (users, names))
    choice = pd.factorize(user * (len(names.keys) + 1) + name)[0]
    if rules.skip_missing and "response" in roles:  # the rest of such a set would mislead
        needed = [roles["response"], *[roles["item"]] * (roles["item"] != NO_ITEM)]
        missing = frame[needed].isna().any(axis=1).to_numpy()
        whole = np.bincount(choice, missing)[choice] == 0
        frame, choice = frame[whole], pd.factorize(choice[whole])[0]
    if "response" in roles and (copies := _copies(frame, choice)).any():
        frame, choice = frame[~copies], choice[~copies]
    return frame, choice


def _copies(frame: pd.DataFrame, choice: np.ndarray) -> np.ndarray:
    """A mask of the rows by which a whole set is in the table again."""
    cells = pd.DataFrame({at: distinct(frame[column])[0] for at, column in enumerate(frame)})
    alike = pd.Series(choice).groupby(pd.util.hash_pandas_object(cells, index=False))
    count = alike.transform("size")
    times = count.groupby(choice).transform("min")
    return (alike.cumcount() * times >= count).to_numpy()


def _chosen(frame: pd.DataFrame, column: Any) -> np.ndarray:
    values, textual, _ = try_numbers(frame, column)
    refuse(frame, column, np.isnan(values) & ~textual, "is missing", SKIP)
    other = textual | ((values != 0) & (values != 1))
    refuse(frame, column, other, "is {}, but each row is an alternative, chosen (1) or not (0)")
    return values


def _varies(cells: pd.Series, choice: np.ndarray) -> bool:
    codes, one = distinct(cells)[0], np.zeros(choice.max(initial=-1) + 1, int)
    one[choice] = codes
    return bool((codes != one[choice]).any())


def _numbers_rows(frame: pd.DataFrame, column: Any, choice: np.ndarray) -> bool:
    """Whether it numbers each set's alternatives: by its name, or by following the rows."""
    codes, values = distinct(frame[column])
    keys = [key_of(value) for value in values.tolist()]
    if (codes < 0).any() or not all(key.isdecimal() for key in keys) or len(keys) < 2:
        return False
    counted = np.array(keys, float)[codes] - pd.Series(choice).groupby(choice).cumcount()
    return folded(column) in _POSITIONS or counted.nunique() == 1


def _among(cells: pd.Series, words: set[str], missing: bool) -> np.ndarray:
    codes, values = distinct(cells)
    keys = map(key_of, values.tolist())
    zero = "0" in words
    found = (folded(key) in words or (zero and bool(_ZERO.fullmatch(key))) for key in keys)
    return np.array([*found, missing])[codes]


def _marked(frame: pd.DataFrame, column: Any) -> np.ndarray:
    """The rows that a column calls "none": by that word, or by a flag if that is its name."""
    if folded(column) in _NONE:
        return ~_among(frame[column], _EMPTY, True)
    return _among(frame[column], _NONE, False)


def _empty(frame: pd.DataFrame, columns: list[Any]) -> np.ndarray:
    return np.all(
        [np.ones(len(frame), bool), *(_among(frame[c], _EMPTY, True) for c in columns)], 0
    )


def _none_rule(frame: pd.DataFrame, attributes: list[Any], choice: np.ndarray) -> dict[str, Any]:
    """How "none" options are written. A level such as no warranty comes with other attributes."""
    for column in attributes:
        marked, rest = _marked(frame, column), [c for c in attributes if c != column]
        if marked.any() and (folded(column) in _NONE or _empty(frame[marked], rest).all()):
            return {"none_marker": str(column)}
    empty = _empty(frame, attributes)
    blank = frame.loc[empty, attributes].isna().to_numpy().all()
    if len(attributes) > 1 and empty.any() and (blank or (np.bincount(choice, empty) == 1).all()):
        return {"none_if_empty": tuple(map(str, attributes))}
    return {}


def _is_none(frame: pd.DataFrame, rules: RowRules) -> np.ndarray:
    if rules.none_marker and (column := match_column(frame, [rules.none_marker])) is not None:
        return _marked(frame, column)
    found = [c for name in rules.none_if_empty if (c := match_column(frame, [name])) is not None]
    return _empty(frame, found) & bool(found)

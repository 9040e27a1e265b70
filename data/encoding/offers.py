"""Choices among what was offered: a table with a row for each alternative, gathered into sets."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind
from bpfis.data.cells.numbers import numbers, try_numbers
from bpfis.data.cells.values import distinct
from bpfis.data.columns import match_column
from bpfis.data.encoding import declining, tasks
from bpfis.data.encoding.alternatives import Alternatives
from bpfis.data.encoding.feedback import CHOICE_SETS, IMPLICIT, NO_ITEM, Offers
from bpfis.data.encoding.fields import IN_SET
from bpfis.data.encoding.ids import read_ids
from bpfis.data.encoding.interactions import (
    SKIP,
    Interactions,
    RowRules,
    read_interactions,
)
from bpfis.data.errors import DataError, place, refuse, source_of, warn
from bpfis.data.tables.frames import below_headers
from bpfis.data.tables.partitions import hashes


def read_offers(
    frame: pd.DataFrame, roles: dict[str, Any], rules: RowRules, fitting: bool = False
) -> Interactions:
    """Read a table whose roles and rules are settled. With no response, every set counts.

    In `fitting`, a pick that the respondent would not buy is one more set, with no option of none.
    """
    given = len(frame)
    frame, choice = _in_sets(frame, roles, rules)
    none, sets = declining.is_none(frame, rules), choice.max(initial=-1) + 1
    real = on_offer(frame, rules) & ~none
    nones, offered = (np.bincount(choice, x, sets) for x in (none, real))
    refuse(frame, roles["set"], none & (nones > 1)[choice], 'is {}, a set with two "none" options')
    refuse(frame, roles["set"], (offered == 0)[choice], "is {}, a set with nothing on offer")
    for name in rules.filled:
        if (column := match_column(frame, [name])) is not None:
            advice = "; `skip_missing=True` leaves such sets out of a fit" * ("response" in roles)
            refuse(frame, column, blank(frame, column) & real, "is missing", advice)
    declinable = (nones > 0) | rules.open | bool(rules.declines)
    declined, kept, forced = np.zeros(sets), np.ones(sets, bool), np.zeros(len(frame), bool)
    if "response" in roles:
        chosen = _chosen(frame, roles["response"])
        absent = (chosen > 0) & ~real & ~none
        refuse(frame, roles["response"], absent, "is {}, in a row that was not offered")
        picks = np.bincount(choice, chosen, sets)
        declined = np.bincount(choice, chosen * none, sets)
        declined[(picks == 0) & (nones == 0) & rules.open] = 1
        declined[choice[refusals := _refusals(frame, rules)]] = 1
        forced = refusals & real & ((picks > 0) & (offered > 1))[choice] & fitting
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

    lines, counts = np.full(sets, -1), np.flatnonzero(real & kept[choice])
    lines[choice[none]] = np.flatnonzero(none)
    names, labels = read_ids(frame, roles["set"]), np.zeros(sets, np.int64)
    labels[choice] = hashes(names.keys)[names.codes]
    left_out = given - int((kept[choice] & (real | none)).sum())
    rows = np.append(counts, np.flatnonzero(forced))
    # Each set has a second number, for its forced pick.
    offers = Offers(
        np.append(choice[counts], sets + choice[forced]),
        rows,
        np.append(declinable & kept, np.zeros(sets, bool)),
        *(np.tile(x, 2) for x in (declined, lines, labels)),
    )
    frame = frame.iloc[rows].assign(**{IN_SET: offers.choice})
    if "response" in roles:
        frame[roles["response"]] = np.append((chosen * ~refusals)[counts], chosen[forced])
    feedback = CHOICE_SETS if "response" in roles else IMPLICIT
    read = read_interactions(frame, roles, feedback, RowRules())
    read = replace(read, weight=_weights(read, rules) if fitting else None)
    return replace(read, feedback=CHOICE_SETS, rules=rules, offers=offers, left_out=left_out)


def numbered_sets(
    frame: pd.DataFrame, read: Interactions
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Of the table that `read` came from: the rows of sets that count, their sets and responses."""
    assert read.offers is not None
    table = table_of(
        tasks.as_long(below_headers(frame), read.roles, read.rules), read.roles, read.rules
    )
    table = table.where(np.isin(table.choice, read.offers.choice))
    return table.frame, table.choice, table.chosen * ~_refusals(table.frame, read.rules)


def table_of(frame: pd.DataFrame, roles: dict[str, Any], rules: RowRules) -> Alternatives:
    """The rows that count, with their sets and responses."""
    frame, choice = _in_sets(frame, roles, rules)
    return Alternatives(frame, choice, _chosen(frame, roles["response"]))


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
    if rules.wave and (wave := match_column(frame, [rules.wave])) is not None:
        choice = pd.factorize(choice * (len(frame) + 1) + distinct(frame[wave])[0])[0]
    if rules.skip_missing and "response" in roles:  # the rest of such a set would mislead
        needed = [roles["response"], *[roles["item"]] * (roles["item"] != NO_ITEM)]
        real = on_offer(frame, rules) & ~declining.is_none(frame, rules)
        missing = frame[needed].isna().any(axis=1).to_numpy()
        for column in filter(None, (match_column(frame, [name]) for name in rules.filled)):
            missing = missing | (blank(frame, column) & real)
        whole = np.bincount(choice, missing)[choice] == 0
        frame, choice = frame[whole], pd.factorize(choice[whole])[0]
    if "response" in roles and (copies := _copies(frame, choice)).any():
        frame, choice = frame[~copies], choice[~copies]
    return frame, choice


def blank(frame: pd.DataFrame, column: Any) -> np.ndarray:
    """Among numbers, that is also what programs write for a missing one."""
    if apparent_kind(frame[column]) != "numeric":
        return frame[column].isna().to_numpy()
    values, textual, _ = try_numbers(frame, column)
    return np.isnan(values) & ~textual


def on_offer(frame: pd.DataFrame, rules: RowRules) -> np.ndarray:
    column = rules.available and match_column(frame, [rules.available])
    return try_numbers(frame, column).values != 0 if column else np.ones(len(frame), bool)


def _refusals(frame: pd.DataFrame, rules: RowRules) -> np.ndarray:
    """The rows of the sets in which a second answer says that nothing would be taken."""
    column = rules.declines and match_column(frame, [rules.declines])
    return declining.marked(frame, column) if column else np.zeros(len(frame), bool)


def _weights(read: Interactions, rules: RowRules) -> np.ndarray | None:
    frame = read.frame
    if rules.weight is None or (column := match_column(frame, [rules.weight])) is None:
        return None
    weight = numbers(frame, column)
    refuse(frame, column, weight < 0, "is {}, but a respondent's weight is 0 or more")
    other = weight != pd.Series(weight).groupby(read.users.codes).transform("first").to_numpy()
    refuse(frame, column, other, "is {}, but another row gives this respondent another weight")
    if len(weight) and not weight.any():
        raise DataError(f"{source_of(frame)}: {column} is 0 in every row")
    return weight / rules.usual_weight


def _copies(frame: pd.DataFrame, choice: np.ndarray) -> np.ndarray:
    """A mask of the rows by which a whole set is in the table again."""
    cells = pd.DataFrame({at: distinct(frame[column])[0] for at, column in enumerate(frame)})
    alike = pd.Series(choice).groupby(pd.util.hash_pandas_object(cells, index=False))
    count = alike.transform("size")
    times = count.groupby(choice).transform("min")
    return (alike.cumcount() * times >= count).to_numpy()


def _chosen(frame: pd.DataFrame, column: Any) -> np.ndarray:
    values, textual, _ = try_numbers(frame, column)
    advice = SKIP if (values == 0).any() else "; write 0 in the rows that were not chosen"
    refuse(frame, column, np.isnan(values) & ~textual, "is missing", advice)
    other = textual | ((values != 0) & (values != 1))
    advice = "; if it names the pick, add a column that names each row's alternative that way"
    if not textual.any() and {*np.unique(values)} == {-1, 0, 1}:
        advice = "; best-worst answers are not fitted, so to fit the best alone, set each -1 to 0"
    cause = "is {}, but each row is an alternative, chosen (1) or not (0)"
    refuse(frame, column, other, cause, advice)
    return values

"""Choices among what was offered: a table with a row for each alternative, gathered into sets."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind
from bpfis.data.cells.numbers import numbers, try_numbers
from bpfis.data.cells.values import distinct
from bpfis.data.columns import NAMES, find_column, folded, match_column, no_column, words_of
from bpfis.data.encoding import alternatives, declining, tasks
from bpfis.data.encoding.alternatives import Alternatives
from bpfis.data.encoding.experiments import MOST_LEVELS
from bpfis.data.encoding.feedback import CHOICE_SETS, IMPLICIT, NO_ITEM, Offers
from bpfis.data.encoding.fields import IN_SET
from bpfis.data.encoding.ids import read_ids
from bpfis.data.encoding.interactions import (
    SKIP,
    Columns,
    Interactions,
    RowRules,
    Verdict,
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
PANEL = 1.5  # sets for each user, on average
_WEIGHTS = {"weight", "weights", "wt", "wgt", "wght", "pweight", "sampleweight"}


def judge_offers(given: pd.DataFrame, asked: Columns, described: bool = False) -> Interactions:
    """Read a table to fit. `described` is whether its items have a table of features."""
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
    rules = replace(rules, wave=_wave(_table(given, roles, rules), roles))
    table = _table(given, roles, rules)
    free = [
        c for c in table.frame if c not in roles.values() and str(c) not in (weight, rules.wave)
    ]
    free = [column for column in free if asked.kinds.get(folded(column)) != "ignored"]
    varying = [column for column in free if table.varies(column)]
    available = alternatives.availability(
        table, [c for c in varying if folded(c) not in asked.kinds]
    )
    if available is not None:
        rules = replace(rules, available=str(available))
        table = table.where(_offered(table.frame, rules))
        varying = [c for c in varying if c != available and table.varies(c)]
    if roles["item"] != NO_ITEM and asked.item is None and not described:
        bare = all(alternatives.is_position(table, column) for column in varying)
        if bare and table.frame[roles["item"]].nunique() <= MOST_LEVELS:  # a list, as in MaxDiff
            asked = replace(asked, kinds={folded(roles["item"]): "categorical", **asked.kinds})
            varying, roles = [*varying, roles["item"]], roles | {"item": NO_ITEM}
    rules, verdicts = _judge_columns(table, roles, rules, asked, varying, free)
    users = table.frame[roles["user"]].nunique()
    rules = replace(rules, panel=len(np.unique(table.choice)) >= PANEL * users)
    read = read_offers(given, roles, rules, fitting=True)
    if not len(read.frame):
        raise DataError(
            f"{source_of(given)}: no set has two alternatives; `choice_set=` must name a column "
            f"that the alternatives of one choice share, and {roles['set']} does not"
        )
    if read.weight is not None:
        if not rules.panel:
            raise DataError(
                f"{source_of(given)}: `weight=` weighs respondents' own part-worths, and with one "
                "choice each they have none; leave it out, or fit a sample drawn by those weights"
            )
        usual = float(np.exp(np.log(read.weight[read.weight > 0]).mean()))
        read = replace(read, rules=replace(rules, usual_weight=usual), weight=read.weight / usual)
    # A time that differs within sets, such as a journey's, is an attribute.
    timeless = dict.fromkeys(map(folded, [*varying, *verdicts]), "")
    read = with_time(read, replace(asked, kinds=timeless | {**asked.kinds}))
    kinds = {c: Verdict(kind, "") for c in varying if (kind := asked.kinds.get(folded(c)))}
    return replace(read, verdicts=kinds | verdicts)


def _judge_columns(
    table: Alternatives,
    roles: dict[str, Any],
    rules: RowRules,
    asked: Columns,
    varying: list[Any],
    free: list[Any],
) -> tuple[RowRules, dict[Any, Verdict]]:
    """`free` are the columns that have no part yet, and `varying` those that differ within sets."""
    frame, study = table.frame, roles["item"] == NO_ITEM
    listed = None if asked.context is None else {*map(folded, asked.context)}
    typed = {column for column in frame if folded(column) in asked.kinds}
    unused = {c for c in frame if listed is not None and folded(c) not in listed}
    settled = {*frame} if listed is not None else typed
    found = alternatives.bookkeeping(table, varying, settled, study)
    positions = [
        c
        for c in varying
        if (c in unused or c not in settled) and alternatives.is_position(table, c)
    ]
    found |= dict.fromkeys(
        positions, Verdict("ignored", "it numbers the alternatives; give its kind to use it")
    )
    varying = [column for column in varying if column not in found]
    rules = _with_none(table, roles, rules, varying, [c for c in free if c not in typed])
    parts = {
        rules.available: "it says which rows were offered",
        rules.wave: "it tells apart sets of one name",
        rules.declines: "it says in which sets nothing would be taken",
    }
    found |= {c: Verdict("ignored", parts[str(c)]) for c in frame if str(c) in parts}

    offers = table.where(~declining.is_none(frame, rules))
    single = offers.of_sets(offers.chosen, "size").max() == 1
    rest = [c for c in dict.fromkeys([*varying, *free]) if c not in found and c not in unused]
    for column in (c for c in rest if c in varying and offers.codes(c).nunique() == 1):
        found[column] = Verdict("ignored", "the same for every offer")
    attributes = [
        c for c in rest if c not in found and (offers.varies(c) or (single and c in varying))
    ]
    filled = []
    for column in attributes:
        if column not in settled:
            alternatives.refuse_answer(offers, column)
        if column in typed:
            filled += [str(column)] * bool(frame[column].notna().all())
        elif verdict := alternatives.gaps(offers, column, [*attributes, *positions], study):
            found[column] = verdict
        else:
            filled.append(str(column))
    if study:
        judged = [*attributes, *(c for c in positions if c not in unused)]
        kinds, pooled = alternatives.levels_or_amounts(offers, judged, {*judged} - typed)
        found |= kinds
        rules = replace(rules, filled=tuple(filled))
    own = pd.factorize(offers.frame[roles["user"]])[0]
    for column in (c for c in rest if c not in {*attributes, *found, *settled}):
        if offers.codes(column).groupby(own).nunique().max() == 1:
            _check_of_users(offers, column, roles, asked)
        elif (
            study
            and not single
            and folded(column) not in NAMES["time"]
            and apparent_kind(frame[column]) != "date"
        ):
            alternatives.refuse_of_set(offers, column, pooled, rules.declinable)
            found[column] = Verdict(
                "ignored", "it never differs within a set, so it changes no choice"
            )
    return rules, found


def _with_none(
    table: Alternatives, roles: dict[str, Any], rules: RowRules, varying: list[Any], free: list[Any]
) -> RowRules:
    frame, choice = table.frame, table.choice
    for column in (c for c in free if folded(c) in declining.NONE_WORDS and not table.varies(c)):
        if declining.marked(frame, column).any():
            return replace(rules, declines=str(column))
    items = [roles["item"]] * (roles["item"] != NO_ITEM)
    rules = replace(rules, **declining.none_rule(frame, [*varying, *items], choice))
    blank = np.bincount(choice, table.chosen + declining.is_none(frame, rules)) == 0
    sure = bool(items or rules.wide or rules.picks)
    if rules.skip_missing and not sure and blank.mean() < declining.DECLINED:
        return rules
    return replace(rules, open=declining.ends_in_none(frame, choice, blank, sure))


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


def read_offers(
    frame: pd.DataFrame, roles: dict[str, Any], rules: RowRules, fitting: bool = False
) -> Interactions:
    """Read a table whose roles and rules are settled. With no response, every set counts.

    In `fitting`, a pick that the respondent would not buy is one more set, with no option of none.
    """
    given = len(frame)
    frame, choice = _in_sets(frame, roles, rules)
    none, sets = declining.is_none(frame, rules), choice.max(initial=-1) + 1
    on_offer = _offered(frame, rules) & ~none
    nones, offered = (np.bincount(choice, x, sets) for x in (none, on_offer))
    refuse(frame, roles["set"], none & (nones > 1)[choice], 'is {}, a set with two "none" options')
    refuse(frame, roles["set"], (offered == 0)[choice], "is {}, a set with nothing on offer")
    for name in rules.filled:
        if (column := match_column(frame, [name])) is not None:
            advice = "; `skip_missing=True` leaves such sets out of a fit" * ("response" in roles)
            refuse(frame, column, _blank(frame, column) & on_offer, "is missing", advice)
    declinable = (nones > 0) | rules.open | bool(rules.declines)
    declined, kept, forced = np.zeros(sets), np.ones(sets, bool), np.zeros(len(frame), bool)
    if "response" in roles:
        chosen = _chosen(frame, roles["response"])
        refuse(
            frame,
            roles["response"],
            (chosen > 0) & ~on_offer & ~none,
            "is {}, in a row that was not offered",
        )
        picks = np.bincount(choice, chosen, sets)
        declined = np.bincount(choice, chosen * none, sets)
        declined[(picks == 0) & (nones == 0) & rules.open] = 1
        declined[choice[refusals := _refusals(frame, rules)]] = 1
        forced = refusals & on_offer & ((picks > 0) & (offered > 1))[choice] & fitting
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

    lines, counts = np.full(sets, -1), np.flatnonzero(on_offer & kept[choice])
    lines[choice[none]] = np.flatnonzero(none)
    names, labels = read_ids(frame, roles["set"]), np.zeros(sets, np.int64)
    labels[choice] = hashes(names.keys)[names.codes]
    left_out = given - int((kept[choice] & (on_offer | none)).sum())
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
    table = _table(
        tasks.as_long(below_headers(frame), read.roles, read.rules), read.roles, read.rules
    )
    table = table.where(np.isin(table.choice, read.offers.choice))
    return table.frame, table.choice, table.chosen * ~_refusals(table.frame, read.rules)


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


def _table(frame: pd.DataFrame, roles: dict[str, Any], rules: RowRules) -> Alternatives:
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
        on_offer = _offered(frame, rules) & ~declining.is_none(frame, rules)
        missing = frame[needed].isna().any(axis=1).to_numpy()
        for column in filter(None, (match_column(frame, [name]) for name in rules.filled)):
            missing = missing | (_blank(frame, column) & on_offer)
        whole = np.bincount(choice, missing)[choice] == 0
        frame, choice = frame[whole], pd.factorize(choice[whole])[0]
    if "response" in roles and (copies := _copies(frame, choice)).any():
        frame, choice = frame[~copies], choice[~copies]
    return frame, choice


def _blank(frame: pd.DataFrame, column: Any) -> np.ndarray:
    """Among numbers, that is also what programs write for a missing one."""
    if apparent_kind(frame[column]) != "numeric":
        return frame[column].isna().to_numpy()
    values, textual, _ = try_numbers(frame, column)
    return np.isnan(values) & ~textual


def _offered(frame: pd.DataFrame, rules: RowRules) -> np.ndarray:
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
    refuse(frame, column, np.isnan(values) & ~textual, "is missing", SKIP)
    other = textual | ((values != 0) & (values != 1))
    advice = ""
    if not textual.any() and {*np.unique(values)} == {-1, 0, 1}:
        advice = "; best-worst answers are not fitted, so to fit the best alone, set each -1 to 0"
    cause = "is {}, but each row is an alternative, chosen (1) or not (0)"
    refuse(frame, column, other, cause, advice)
    return values

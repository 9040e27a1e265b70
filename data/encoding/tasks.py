"""Tables whose response names the alternative that was picked, as tables of chosen or not."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.numbers import FLAGS
from bpfis.data.cells.values import key_of, sample_texts
from bpfis.data.columns import folded, match_column
from bpfis.data.encoding.experiments import MOST_LEVELS
from bpfis.data.encoding.interactions import RowRules
from bpfis.data.errors import DataError, refuse, shown, source_of

ALTERNATIVE = "alternative"  # the column that a wide table's labels go to
_NOUN = r"(?:alternative|alt|option|opt|concept|choice)[\s_.-]?"


def layout_of(frame: pd.DataFrame, roles: dict[str, Any]) -> dict[str, Any]:
    """The fields of `RowRules` that say where the alternative that a response names is found."""
    picks, sets = _keys(frame[roles["response"]]), _sets(frame, roles)
    labels = sorted(picks.dropna().unique())
    if not 1 < len(labels) <= 5 * MOST_LEVELS:
        return {}
    others = [column for column in frame if column not in roles.values()]
    if sets.is_unique:
        wide = _wide_columns(frame, others, labels)
        _refuse_unnamed(frame, roles["response"], others, wide)
        return {"wide": wide}
    if picks.groupby(sets).nunique().max() == 1:
        names = [*others, *[roles["item"]] * (roles["item"] in frame)]
        for column in names:
            cells = _keys(frame[column])
            once = not pd.MultiIndex.from_arrays([sets, cells]).has_duplicates
            if once and (cells == picks).sum() > sets.nunique() / 2:
                return {"picks": str(column)}
    elif not {*labels} <= {"0", "1", *FLAGS} and len(_wide_columns(frame, others, labels)) > 3:
        raise DataError(
            f"{source_of(frame)}: each row seems to be a whole task, with columns for each "
            f"alternative, but {roles['set']} repeats; add a column that numbers the rows, and "
            "name it with `choice_set=`"
        )
    return {}


def as_long(frame: pd.DataFrame, roles: dict[str, Any], rules: RowRules) -> pd.DataFrame:
    """With a row for each alternative, which keeps its line. Any other table stays as it is."""
    response, named = roles.get("response"), None
    if wide := {c: tuple(rules.wide[str(c)]) for c in frame if str(c) in rules.wide}:
        cells = frame[list(wide)].astype(object).reset_index(drop=True)
        cells.columns = pd.MultiIndex.from_tuples(wide.values())
        cells = cells.stack(future_stack=True).infer_objects()
        row, label = (cells.index.get_level_values(level) for level in (0, 1))
        long = frame.drop(columns=list(wide)).iloc[row]
        long = long.assign(**{ALTERNATIVE: label}, **{str(c): cells[c].array for c in cells})
        picked = response is not None and (_keys(long[response]) == label).to_numpy()
        # An alternative whose cells are all blank was not offered.
        frame, named = long[cells.notna().any(axis=1).to_numpy() | picked], ALTERNATIVE
    elif rules.picks and response is not None:
        repeated = _keys(frame[response]).groupby(_sets(frame, roles)).nunique().max() == 1
        named = match_column(frame, [rules.picks]) if repeated else None
    if named is None or response is None:
        return frame
    picks, frame = _keys(frame[response]), frame.copy(deep=False)
    labels = _keys(frame[named])
    # Choosing nothing is a word, 0, or the number after the last alternative's.
    number, last = pd.to_numeric(picks, "coerce"), pd.to_numeric(labels, "coerce").max()
    stray = ((number < 0) | (number > last + 1)) & ~picks.isin(labels)
    advice = "; make it 0 if they chose nothing, and leave it blank if they did not answer"
    refuse(frame, response, stray.to_numpy(), "is {}, which names no alternative", advice)
    frame[response] = np.where(picks.isna(), np.nan, picks == labels)
    return frame


def refuse_packed(frame: pd.DataFrame, advice: str = "") -> None:
    """Some logs put a whole impression into one cell, as `N3-1 N4-0 N19-0`."""
    for column in (column for column, kind in frame.dtypes.items() if kind.kind == "O"):
        texts = sample_texts(frame[column].iloc[:200])
        if texts and all(re.fullmatch(r"(\S+[-:][01][\s,;|]+)+\S+[-:][01]", x) for x in texts):
            cause = "is {}, a whole set of items with their clicks; give each item a row"
            how = ", as pandas' str.split and explode do, with its click in a column of its own"
            refuse(frame, column, frame[column].notna(), cause, how + advice)


def _keys(cells: pd.Series) -> pd.Series:
    keys = {cell: key_of(cell).casefold() for cell in cells.dropna().astype(str).unique()}
    return cells.astype(str).map(keys).where(cells.notna()).reset_index(drop=True).astype(object)


def _sets(frame: pd.DataFrame, roles: dict[str, Any]) -> pd.Series:
    ids = [pd.factorize(frame[roles[role]])[0] for role in ("user", "set")]
    return pd.Series(pd.MultiIndex.from_arrays(ids).factorize()[0])


def _wide_columns(
    frame: pd.DataFrame, columns: list[Any], labels: list[str]
) -> dict[str, list[str]]:
    """Each column such as `price_2`, `B.price` or `time.bus`, with its attribute and its label."""
    found: dict[str, list[str]] = {}
    for column in map(str, columns):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column).casefold()
        matches = [
            (match, label)
            for label in labels
            for match in re.finditer(_pattern(re.sub(rf"^{_NOUN}(?=\w\d*$)", "", label)), spaced)
        ]
        matches = [pair for pair in matches if pair[0][1]] or matches
        matches = [x for x in matches if not any(x[1] in y[1] != x[1] for y in matches)]  # airbus
        if len(matches) > 1:
            raise DataError(
                f"{source_of(frame)}: the column {shown(column)} could be of either of two "
                "alternatives; give each name one label, as in price_1 and price_2"
            )
        for match, label in matches:
            stub = re.sub(r"[\s_.-]+", "_", f"{spaced[: match.start()]}_{spaced[match.end() :]}")
            found[column] = [stub.strip("_") or "level", label]
    stubs = Counter(stub for stub, _ in found.values())
    # An attribute of one alternative alone is told from a name such as q2 by its punctuation.
    found = {c: x for c, x in found.items() if stubs[x[0]] > 1 or re.search(r"[\s_.-]", c)}
    if max(stubs.values(), default=0) < 2 or len({label for _, label in found.values()}) < 2:
        return {}
    taken = {folded(column) for column in frame if str(column) not in found}
    needed = [*(stub for stub, _ in found.values()), ALTERNATIVE]
    for stub in (stub for stub in needed if folded(stub) in taken):
        raise DataError(
            f"{source_of(frame)}: each row is a whole task, and its alternatives need the name "
            f"{stub!r}, which another column has; rename that one"
        )
    return found


def _refuse_unnamed(
    frame: pd.DataFrame, response: Any, columns: list[Any], wide: Collection[str]
) -> None:
    """Columns such as brand_3 and price_3 are an alternative's, though no answer names it."""
    ends = (re.fullmatch(r"(.*\D)(\d+|(?<=[\s_.-])[A-Za-z])", str(c)) for c in columns)
    parts = [match for match in ends if match]
    stubs = Counter(match[1] for match in parts)
    left = Counter(match[2] for match in parts if stubs[match[1]] > 1 and match[0] not in wide)
    if labels := [label for label, count in left.items() if count > 1]:
        raise DataError(
            f"{source_of(frame)}: each row is a whole task, but {response} does not name the "
            f"alternatives whose columns end in {' and '.join(labels)}; make each answer the "
            "label in its alternative's columns, and drop those of one that nobody chose"
        )


def _pattern(label: str) -> str:
    """A label as a part of a name, with any noun before it."""
    like = r"\d" if label.isdecimal() else "[a-z]"
    before = "" if label.isalpha() and len(label) > 2 else f"(?<!{like})"  # as in pbeach
    return rf"(?:(?<![a-z])({_NOUN})|{before}){re.escape(label)}(?!{like})"

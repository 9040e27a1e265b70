"""The option of choosing nothing: how a table writes it, and which of its rows are that."""

import re
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.numbers import FLAGS
from bpfis.data.cells.values import NO_VALUE, distinct, key_of
from bpfis.data.columns import NUMBER, folded, match_column
from bpfis.data.encoding.interactions import RowRules
from bpfis.data.errors import DataError, place

NONE_WORDS = {"none", "neither", "nothing", "noneofthese", "nochoice", "nopurchase", "nobuy"}
NONE_WORDS |= {"optout"}
# Of the sets: fewer than the first with no choice were skipped, and from the second on declined.
SKIPPED, DECLINED = 0.02, 0.1

_EMPTY = {*map(folded, NO_VALUE), *NONE_WORDS, "0", *(word for word, on in FLAGS.items() if not on)}
_ZERO = re.compile(r"[-0.,$€£% ]+([eE][-+]?\d+)?")


def none_rule(frame: pd.DataFrame, attributes: list[Any], choice: np.ndarray) -> dict[str, Any]:
    """How "none" options are written. A level such as no warranty comes with other attributes."""
    for column in attributes:
        rows, rest = marked(frame, column), [c for c in attributes if c != column]
        if rows.any() and (folded(column) in NONE_WORDS or empty(frame[rows], rest).all()):
            return {"none_marker": str(column)}
    void, blank = empty(frame, attributes), frame[attributes].isna().to_numpy()
    counts, all_blank = np.bincount(choice, void), blank[void].all()
    if len(attributes) > 1:
        only_there = (blank == void[:, None]).all(0).any() and counts.mean() >= DECLINED
        found = all_blank or only_there or (counts == 1).all()
    else:
        found = all_blank and (counts == 1).all()
    if void.any() and found:
        return {"none_if_empty": tuple(map(str, attributes))}
    return _in_other_words(frame, attributes, choice) if len(attributes) > 1 else {}


def _in_other_words(
    frame: pd.DataFrame, attributes: list[Any], choice: np.ndarray
) -> dict[str, Any]:
    """One and the same row in most sets, which has nothing that an offer has but for zeros."""
    codes = pd.DataFrame({at: distinct(frame[column])[0] for at, column in enumerate(attributes)})
    kind = codes.groupby(list(codes)).ngroup().to_numpy()
    for common in np.flatnonzero(2 * np.bincount(kind) > choice.max() + 1):
        rows = kind == common
        one, own = frame[rows][:1], ~(codes[~rows] == codes[rows].iloc[0]).any().to_numpy()
        filled = [at for at, column in enumerate(attributes) if not empty(one, [column])[0]]
        cells = [key_of(one[attributes[at]].iloc[0]) for at in filled]
        # A word, a negative code, a flag or a last code can say "none". Other numbers are offers'.
        words = all(
            cell[0] == "-"
            or not NUMBER.fullmatch(cell)
            or cell in (str(codes[at].nunique() - 1), str(codes[at].nunique()))
            for at, cell in zip(filled, cells, strict=True)
        )
        once = np.bincount(choice, rows).max() == 1
        if filled and words and once and own[filled].all() and own.sum() > 1:
            return {"none_marker": str(attributes[filled[0]]), "none_word": folded(cells[0])}
    return {}


def is_none(frame: pd.DataFrame, rules: RowRules) -> np.ndarray:
    if rules.none_marker and (column := match_column(frame, [rules.none_marker])) is not None:
        return marked(frame, column, rules.none_word)
    found = [c for name in rules.none_if_empty if (c := match_column(frame, [name])) is not None]
    return empty(frame, found) & bool(found)


def marked(frame: pd.DataFrame, column: Any, word: str | None = None) -> np.ndarray:
    """The rows that a column calls "none": by a word, or by a flag if that is its name."""
    if folded(column) in NONE_WORDS:
        return ~_among(frame[column], _EMPTY, True)
    return _among(frame[column], NONE_WORDS | {*filter(None, [word])}, False)


def ends_in_none(frame: pd.DataFrame, choice: np.ndarray, blank: np.ndarray, sure: bool) -> bool:
    """Whether the `blank` sets, with no choice and no row for none, chose nothing or were skipped.

    `sure` is whether more than a stray few can only have chosen nothing.
    """
    if blank.sum() < max(SKIPPED * len(blank), 2 - sure):
        return False
    if sure or blank.mean() >= DECLINED:
        return True
    raise DataError(
        f"{place(frame, int(blank[choice].argmax()))}: nothing is chosen in this set, nor in "
        f"{blank.mean():.0%} of all; if those were skipped, pass `skip_missing=True`, and if "
        "their respondents chose nothing, add a column none that is 1 in their rows"
    )


def _among(cells: pd.Series, words: set[str], missing: bool) -> np.ndarray:
    codes, values = distinct(cells)
    keys = map(key_of, values.tolist())
    zero = "0" in words
    found = (folded(key) in words or (zero and bool(_ZERO.fullmatch(key))) for key in keys)
    return np.array([*found, missing])[codes]


def empty(frame: pd.DataFrame, columns: list[Any]) -> np.ndarray:
    """The rows in which each of these columns is blank, 0 or a word for nothing."""
    return np.all(
        [np.ones(len(frame), bool), *(_among(frame[c], _EMPTY, True) for c in columns)], 0
    )

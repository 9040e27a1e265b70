"""Which columns of a table of alternatives are attributes, and of what kind.

The evidence is the table's own: how a column varies within sets, and what was chosen. Where that
leaves two readings that would give different answers, it stops and asks.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind
from bpfis.data.cells.numbers import try_numbers
from bpfis.data.cells.values import NO_VALUE, distinct, key_of
from bpfis.data.columns import folded, is_price, words_of
from bpfis.data.encoding.declining import empty, marked
from bpfis.data.encoding.experiments import MOST_LEVELS
from bpfis.data.encoding.interactions import Ruling
from bpfis.data.encoding.pooled import Pooled
from bpfis.data.errors import DataError, refuse, shown, source_of

COMMON = 0.05  # the share of rows from which a blank or a word is no slip
PLAIN = 1e-3  # a p-value
# A level that is never chosen, where chance would have it chosen this often, is no mere dislike.
NEVER = 15.0
NEARLY_ALWAYS = 0.95
RETEST = 0.75  # how often people repeat a choice among several

_POSITIONS = {"alternative", "alt", "altern", "concept", "option", "opt", "profile", "position"}
_POSITIONS |= {"rank", "slot"}
_NUMBERING = {"", "id", "no", "nr", "num", "number", "index", "idx"}
_AVAILABLE = {"available", "availability", "avail", "av", "offered", "shown", "instock", "stock"}
_BUYING = {"buy", "purchase", "dual"}
_LABELLED = Ruling("categorical", "the alternatives differ by it, so each has a worth")
_CODES = Ruling("categorical", "codes: the choices follow no straight line along them")


@dataclass(frozen=True, eq=False)
class Alternatives:
    frame: pd.DataFrame
    choice: np.ndarray  # (rows,) the set of each
    chosen: np.ndarray
    _numbers: dict[Any, np.ndarray] = field(default_factory=dict, init=False)

    def where(self, keep: np.ndarray) -> "Alternatives":
        return Alternatives(self.frame[keep], self.choice[keep], self.chosen[keep])

    def codes(self, column: Any) -> pd.Series:
        return pd.Series(distinct(self.frame[column])[0])

    def numbers(self, column: Any) -> pd.Series:
        """NaN for a cell that is no number, and throughout a column of words."""
        if column not in self._numbers:
            self._numbers[column] = np.full(len(self.frame), np.nan)
            if apparent_kind(self.frame[column]) == "numeric":
                self._numbers[column] = try_numbers(self.frame, column).values
        return pd.Series(self._numbers[column], copy=True)

    def of_sets(self, values: Any, how: str) -> pd.Series:
        return pd.Series(values).groupby(self.choice).transform(how)

    def varies(self, column: Any) -> bool:
        codes = self.codes(column)
        return bool((codes != self.of_sets(codes, "first")).any())

    def stop(self, column: Any, doubt: str, other: str = "") -> NoReturn:
        """For a column that may be no attribute."""
        kind = "numeric" if self.numbers(column).nunique() > 2 else "categorical"
        raise DataError(
            f"{source_of(self.frame)}: {column} {doubt}; {other}to leave it out, pass "
            f"`kinds={{{str(column)!r}: 'ignored'}}`, and if it is an attribute, "
            f"`kinds={{{str(column)!r}: {kind!r}}}`"
        )

    @cached_property
    def chance(self) -> np.ndarray:
        """Of each row's being chosen blindly."""
        return self.of_sets(self.chosen, "mean").to_numpy()

    def always_chosen(self, rows: Any) -> bool:
        """Or nearly, in the sets that offered a real choice."""
        rows = rows & (self.chance > 0) & (self.chance < 1)
        return bool(rows.sum() >= 30 and self.chosen[rows].mean() >= NEARLY_ALWAYS)

    def never_chosen(self, rows: Any) -> bool:
        return not self.chosen[rows].any() and self.chance[rows].sum() >= NEVER


def availability(table: Alternatives, columns: list[Any]) -> Any | None:
    """A flag that is 0 in the rows that were not offered: by its name, or as they hold nothing."""
    for column in columns:
        flag = table.numbers(column)
        if set(flag.unique()) != {0, 1} or not table.varies(column):
            continue
        if _AVAILABLE & {folded(column), *words_of(column)} and not table.chosen[flag == 0].any():
            return column
        off = (flag == 0).to_numpy()
        cleared = ((empty(table.frame, [c]) == off).all() for c in columns if c != column)
        if table.never_chosen(off) and any(cleared):
            return column
    return None


def is_position(table: Alternatives, column: Any) -> bool:
    """Whether its name and its values, such as 1, 2, 3 or A, B, C, only tell a set's rows apart."""
    words = {*words_of(column)} - _NUMBERING
    if len(words) != 1 or not (
        words <= _POSITIONS or folded(column).removesuffix("id") in _POSITIONS
    ):
        return False
    keys = map(key_of, distinct(table.frame[column])[1].tolist())
    plain = [bool(re.fullmatch(r"\D*\d+|(.* )?\w", key)) for key in keys]
    return plain.count(False) <= (len(plain) > 2)  # one may say "none" in words


def bookkeeping(
    table: Alternatives, columns: list[Any], settled: set[Any], study: bool
) -> dict[Any, Ruling]:
    """Of the `columns` that vary within sets: those that count the rows, or name their designs."""
    found, labels = {}, [c for c in columns if not is_position(table, c)]
    settled = settled | set(filter(is_price, labels))
    for column in (column for column in labels if column not in settled):
        values = table.numbers(column)
        size, low, high = (table.of_sets(values, how) for how in ("nunique", "min", "max"))
        in_turn = (size == table.of_sets(values, "size")) & (high - low == size - 1)
        counts = in_turn.all() and not (values % 1).any()
        if (counts or (values.diff()[1:] > 0).all()) and low.nunique() > 3:
            found[column] = Ruling("ignored", "it counts the rows")
    labels = [column for column in labels if study and column not in found]
    for column in sorted(labels, key=lambda column: -table.codes(column).nunique()):
        own, rest = table.codes(column), [c for c in labels if c != column and c not in found]
        if column in settled or len(rest) < 2:
            continue
        values, others = table.numbers(column), pd.DataFrame({c: table.codes(c) for c in rest})
        fixed = others.groupby(own).nunique().max().max() == 1
        if not fixed or own.nunique() <= others.nunique().max():
            continue
        if not (values % 1 != 0).any() and values.max() - values.min() < 2 * own.nunique():
            found[column] = Ruling("ignored", "it numbers the designs of the alternatives")
        elif 2 * own.nunique() < len(own):
            doubt = "settles every other attribute, as an id does, and so hides their worths"
            table.stop(column, doubt, "to learn items, name it with `item=`; ")
    return found


def singles_out(table: Alternatives, column: Any) -> bool:
    """Whether the row with its set's greatest number, or its least, is nearly always the choice."""
    values = table.numbers(column)
    for end in ("max", "min"):
        rows = values == table.of_sets(values, end)
        if table.always_chosen(rows & (table.of_sets(rows, "sum") == 1)):
            return True
    return False


def refuse_answer(table: Alternatives, column: Any) -> None:
    """A second answer would seem to be the most important of attributes."""
    codes, doubt = table.codes(column), "as a second answer would"
    if singles_out(table, column):
        table.stop(column, f"singles out the chosen row of nearly every set, {doubt}")
    for code in np.unique(codes)[::-1] if codes.nunique() <= 3 else ():  # a blank last
        rows = (codes == code).to_numpy()
        cell, counts = shown(table.frame[column][rows].iloc[0]), table.of_sets(rows, "sum")
        if table.always_chosen(rows):
            table.stop(column, f"is {cell} in hardly any but the chosen rows, {doubt}")
        if table.never_chosen(rows):
            other = "if it says which rows were offered, call it available and give those a 1; "
            table.stop(column, f"is {cell} only in rows that were not chosen, {doubt}", other)
        repeats = table.chosen[rows].mean() >= max(RETEST, 2 * table.chance[rows].mean())
        if codes.nunique() == 2 and (counts == 1).all() and rows.sum() >= 30 and repeats:
            table.stop(column, f"marks one row of each set, and mostly the chosen one, {doubt}")
        asked = table.of_sets(codes >= 0, "max")
        if code >= 0 and asked.mean() < 0.5 and (counts[asked] == 1).all():
            table.stop(column, f"marks one row of a few sets, and is blank in the rest, {doubt}")


def is_second_answer(table: Alternatives, column: Any, varying: list[Any]) -> bool:
    """For a flag that is called none: whether it marks whole sets, and not their rows for none."""
    rows = marked(table.frame, column)
    in_some = 0 < table.of_sets(rows, "max").mean() < 1
    kinds = [table.codes(other)[rows].nunique() for other in varying if other != column]
    if table.varies(column) and not (in_some and sum(count > 1 for count in kinds) > 1):
        return False
    if table.varies(column) or table.codes(column)[rows].nunique() > 1:
        other = "to use it, make it 1 in every row of the sets in which they would, and else 0; "
        table.stop(column, "seems to say whether they would buy nothing", other)
    return bool(rows.any())


def refuse_twin(table: Alternatives, column: Any, others: list[Any]) -> None:
    """An attribute that is there twice, as a code and as a label, would split its worth."""
    codes = table.codes(column)
    for other in (c for c in others if c != column and 1 < codes.nunique() <= MOST_LEVELS):
        theirs = table.codes(other)
        if codes.groupby([codes, theirs]).ngroups == codes.nunique() == theirs.nunique():
            table.stop(column, f"only renames {other}, so their worths cannot be told apart")


def gaps(table: Alternatives, column: Any, others: list[Any], study: bool) -> Ruling | None:
    """For a column with words among its numbers, or blanks. None if each cell must be filled."""
    cells, values = table.frame[column], table.numbers(column)
    amounts = values.notna().any() and not values.dropna().isin([0, 1]).all()
    missing = (values.isna() if values.notna().any() else cells.isna()).to_numpy()
    if not missing.any():
        return None
    words = missing & cells.notna().to_numpy()
    words[words] = [key_of(x).lower() not in NO_VALUE - {"none"} for x in cells[words].tolist()]
    if words.any():
        if words.mean() >= COMMON and cells.nunique() <= MOST_LEVELS:
            return Ruling("categorical", "words among numbers, so each value is a level")
        levels = f"`kinds={{{str(column)!r}: 'categorical'}}`"
        advice = f"; correct it, or to make each value a level, pass {levels}"
        refuse(table.frame, column, words, "is {}, among numbers", advice)
    # As with the time between buses, which no car has.
    for codes in (table.codes(other) for other in others if other != column):
        if (
            codes.nunique() <= MOST_LEVELS
            and pd.Series(missing).groupby(codes).nunique().max() == 1
        ):
            return Ruling(None, "blank for the alternatives that it does not apply to")
    if not study or (missing.mean() >= COMMON and not amounts):
        return Ruling(None, f"blank in {missing.sum():,} rows")
    return None


def levels_or_amounts(
    table: Alternatives, columns: list[Any], open_: set[Any]
) -> tuple[dict[Any, Ruling], Pooled]:
    """For those of `open_` that may be codes, or are positions; and the logit that judged."""
    blocks, coded, found = {}, {}, {}
    for column in columns:
        values, codes = table.numbers(column), table.codes(column)
        if column in open_ and not is_price(column) and len(usual := _possible_codes(values)):
            coded[column], codes = usual, values.where(values.isin(usual))
        elif np.isfinite(values).all() and not is_position(table, column):
            apart = (values - table.of_sets(values, "median")).abs()
            far = apart[apart > 0].quantile(0.95) if apart.any() else 1.0
            blocks[column] = ((values - values.median()) / far).to_numpy()[:, None]
            continue
        if codes.nunique() <= 3 * MOST_LEVELS:
            blocks[column] = pd.get_dummies(codes).to_numpy(float)
    pooled = Pooled(blocks, table.choice, table.chosen)
    for column in (column for column in blocks if column in open_):
        if is_position(table, column):
            tied, steps = pooled.explained_by(column), np.eye(blocks[column].shape[1])
            differ = pooled.p_value(column, np.diff(steps, axis=0)) < PLAIN / 10
            if tied < 0.999 and (tied > 0.25 or differ):
                found[column] = _LABELLED
        elif column in coded and not _are_amounts(pooled, column, coded[column]):
            found[column] = _CODES
    return found, pooled


def _possible_codes(values: pd.Series) -> np.ndarray:
    """The values in order, but for slips, if they are a few whole numbers that are all common."""
    counts = values.value_counts().sort_index()
    counts = counts[counts >= counts.max() / 5]
    whole = not (counts.index % 1).any() and counts.sum() >= 0.99 * len(values)
    return counts.index.to_numpy() if whole and 3 <= len(counts) <= MOST_LEVELS else np.zeros(0)


def _are_amounts(pooled: Pooled, column: Any, values: np.ndarray) -> bool:
    """Levels can stand for any amounts, so 1 to n must show a slope along them and nothing else.

    Other numbers are amounts unless their worth plainly both rises and falls.
    """
    steps = np.eye(len(values))
    if values[0] in (0, 1) and (np.diff(values) == 1).all():
        slope, bends = np.linspace(-1, 1, len(steps))[None], np.diff(steps, 2, axis=0)
        return pooled.p_value(column, slope) <= PLAIN <= pooled.p_value(column, bends)
    rises = (later - earlier for earlier, later in combinations(steps, 2))
    plain = (x for x in rises if pooled.p_value(column, x[None]) < PLAIN / len(steps))
    return len({pooled.of(column) @ x > 0 for x in plain}) < 2


def refuse_of_set(table: Alternatives, column: Any, pooled: Pooled, declinable: bool) -> None:
    """For a column that differs between a respondent's sets, and never within one."""
    if declinable:
        table.stop(column, "never differs between the offers of a set, so it can bear only on none")
    if (codes := table.codes(column)).nunique() == 2:
        first = ~pd.Series(table.choice).duplicated().to_numpy()
        follows = abs(codes[first].corr(pd.Series(pooled.appeal())[first])) * first.sum() ** 0.5 > 4
        if follows or _BUYING & {*words_of(column)}:
            other = "to use it, call it none, with a 1 where they would buy nothing; "
            table.stop(column, "seems to say whether they would buy what they picked", other)

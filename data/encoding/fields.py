"""One column as features: judging its kind when fitting, and reading it the same way later."""

import dataclasses
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind, try_dates, try_times
from bpfis.data.cells.lists import as_vector, list_style, members, vector_size
from bpfis.data.cells.numbers import try_numbers
from bpfis.data.cells.values import (
    LISTS,
    NULLS,
    UNSETTLED,
    Notation,
    Parsed,
    distinct,
    key_of,
    sample,
)
from bpfis.data.columns import folded, name_and_type, words_of
from bpfis.data.encoding.ids import natural_order
from bpfis.data.errors import DataError, refuse, shown, source_of

CLIP = 3.0  # scaled numbers stay within this, so that no outlier rules a product of features
FAR = 1e4  # an attribute's are not clipped, and are refused from here on
SIZEABLE = 100  # with fewer values, "nearly all distinct" says little
NEARLY_ALL = 0.9
RAREST_LEVEL = 0.05  # of a condition in words, as a share of the rows
MAX_FEATURES = 1_000  # on one item, user or row: the pairs of a row grow as its square

IN_SET = "(set)"  # the column that is added to a table of alternatives: each one's choice set

_IDENTIFIER = "nearly all distinct, like an identifier or free text"
_CODE_NOUNS = (
    "id ids zip zipcode postcode postal code isbn sku phone tag tags genre genres category "
    "categories subcategory cat cluster type occupation brand manufacturer vendor seller supplier "
    "publisher author store shop department dept aisle city state province region country language "
    "colour color gender segment group class channel device platform"
)
CODE_WORDS = frozenset(_CODE_NOUNS.split())
_AMOUNT_WORDS = frozenset({"n", "num", "count", "is", "has"})
_ROW_NUMBERS = ("index", "level0", "rowname", "rownames", "rownumber", "rowid", "indexlevel0")
_ZERO_PADDED = re.compile(r"0\d{2,}")
_FULL_STOP = re.compile(r"(?<=[^\W\d_])\.$")  # after a word
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])")
_PARSERS = {"date": try_dates, "time": try_times}


@dataclass(frozen=True)
class Field:
    """How one column becomes features."""

    side: str  # "item", "user" or "context"
    column: str
    kind: str  # categorical, multi-valued, indicator, numeric, date, time or vector
    table: int = 0  # which of its side's tables it came from
    weight: str | None = None  # a long table's weight column
    values: tuple[str, ...] = ()  # the categories, or a vector's positions
    separator: str = ""  # between the categories of one cell
    centre: Any = 0.0  # for a vector, a tuple
    scale: Any = 1.0
    limit: float = CLIP  # of a scaled number
    levels: tuple[str, ...] = ()  # the two words that stand for −½ and ½, as in `as_contrast`
    relative: bool = False  # an attribute's numbers are against the mean of their choice set
    notation: Notation = dataclasses.field(default=UNSETTLED, compare=False)

    @property
    def numeric(self) -> bool:
        return self.kind in ("numeric", "date", "time", "vector")

    @property
    def width(self) -> int:
        return len(self.values) or 1

    @cached_property
    def code_of(self) -> dict[str, int]:
        """By each value, and by its plain spelling."""
        codes = {value: code for code, value in enumerate(self.values)}
        return {spelling(value): code for value, code in codes.items()} | codes


def spelling(value: str) -> str:
    """What the spellings of one category share: `Sci-Fi`, `sci fi` and `SciFi`."""
    plain = " ".join(unicodedata.normalize("NFKC", value).split())
    return _FULL_STOP.sub("", _BETWEEN_LETTERS.sub("", plain)).casefold()


class Entries(NamedTuple):
    """The non-zero cells that a column gives: the table's row, the field's code, the value."""

    row: np.ndarray
    code: np.ndarray
    value: np.ndarray
    unknown: list[str]  # what was left out, because the field has no feature for it


class Judged(NamedTuple):
    """A column, read once: a note on the reading, and its field and entries if it is of use."""

    note: str
    field: Field | None = None
    entries: Entries | None = None


def is_row_number(frame: pd.DataFrame, column: Any) -> bool:
    if str(column).startswith("Unnamed: ") or folded(column) in _ROW_NUMBERS:
        return True
    if len(frame) < 10 or column != frame.columns[0]:
        return False
    keys = list(map(key_of, frame[column].iloc[:1000].tolist()))
    return any(keys == [str(start + n) for n in range(len(keys))] for start in (0, 1))


def judge(
    frame: pd.DataFrame, column: Any, side: str, kind: str | None, *, codes: bool = False
) -> Judged:
    """`kind` is the user's own choice. With `codes`, numbers are taken to stand for categories."""
    cells, (name, declared) = frame[column], name_and_type(column)
    if kind == "ignored":
        return Judged("as asked")
    if kind is None and is_row_number(frame, column):
        return Judged("a row number, or a column with no name")
    if not cells.notna().any():
        return Judged("empty")
    boxed = cells.dtype == object or isinstance(cells.dtype, pd.ArrowDtype)
    has_lists = boxed and any(isinstance(cell, LISTS) for cell in cells)
    field, words = Field(side, name, "numeric"), words_of(column)
    noun = words[-2] if words[1:] and words[-1] in ("l", "level", "lvl", "no") else words[-1]
    coded = codes or (noun in CODE_WORDS and words[0] not in _AMOUNT_WORDS)
    coded = kind is None and (declared == "token" or (coded and declared != "float"))
    if kind == "numeric" or (kind is None and declared != "token_seq"):
        single = not has_lists and declared != "float_seq" and (kind or not _zero_padded(cells))
        if single and (judged := _judge_numbers(frame, column, field, bool(kind), coded)):
            return judged
        if (size := vector_size(cells)) > MAX_FEATURES:
            raise DataError(
                f"{source_of(frame)}: {column} holds vectors of {size:,} numbers, and the limit is "
                f"{MAX_FEATURES:,}; shorten them, or pass `kinds={{{name!r}: 'ignored'}}`"
            )
        if size:
            return _judge_vectors(cells, field, size)
        if kind:
            refuse(
                frame, column, try_numbers(frame, column).textual, "is {}, which is not a number"
            )
    listed = declared if declared == "token_seq" else None
    return _judge_categories(cells, field, kind or listed, has_lists, forced=kind is not None)


def _judge_categories(
    cells: pd.Series, field: Field, kind: str | None, has_lists: bool, forced: bool
) -> Judged:
    rows, found = distinct(cells)
    counts = np.bincount(rows[rows >= 0])
    # Event ids and the like would be slow to split by the million.
    if not forced and not has_lists and _nearly_all_distinct(counts):
        unmarked = not found.astype(str).str.contains(r"[|;,\[{]").any()
        if unmarked and list_style(sample(cells, 1000).tolist(), kind)[0] != " ":
            return Judged(_IDENTIFIER)
    separator, notation = list_style(found.tolist(), kind)
    split = [members(cell, separator, notation) for cell in found.tolist()]
    uses = Counter[str]()
    for cell, count in zip(split, counts.tolist(), strict=True):
        for value in cell:
            if value.lower() not in NULLS or kind == "categorical":
                uses[value] += count
    if not uses:
        return Judged("empty")
    if not forced and _nearly_all_distinct(np.array(list(uses.values()))):
        return Judged(_IDENTIFIER)
    if has_lists or kind == "multi-valued" or any(len(cell) > 1 for cell in split):
        kind, note = "multi-valued", f"split at {separator!r}" * (separator != "|")
    else:
        coded = not forced and all(value.isdigit() for value in uses)
        kind, note = "categorical", "numbers read as codes" * coded
    commonest = {spelling(value): value for value in sorted(uses, key=lambda x: (uses[x], x))}
    values = tuple(sorted(commonest.values(), key=natural_order))
    field = dataclasses.replace(
        field, kind=kind, values=values, separator=separator, notation=notation
    )
    return Judged(note, field, _category_entries(field, rows, split))


def _nearly_all_distinct(counts: np.ndarray) -> bool:
    """The commonest value may be a placeholder, such as `none.png`, so it has no say."""
    uses = int(counts.sum() - counts.max()) + 1
    return uses >= SIZEABLE and len(counts) > NEARLY_ALL * uses


def _judge_numbers(
    frame: pd.DataFrame, column: Any, field: Field, forced: bool, coded: bool
) -> Judged | None:
    """For a column of numbers, flags, dates or times; None for any other."""
    cells = frame[column]
    if coded and cells.dtype.kind not in "biuf" and len(distinct(cells)[1]) > 3:
        return None
    if (kind := apparent_kind(cells)) is None:
        return None
    parsed = values, textual, notation = _PARSERS.get(kind, try_numbers)(frame, column)
    known, note = values[~np.isnan(values)], ""
    if textual.any():
        # Words among measurements ("unknown", "?") stand for missing ones. Whole numbers may be
        # labels like the words (sizes 38, 40, XL), so it takes more of them to decide.
        measured = kind != "numeric" or (known != known.round()).any()
        share = len(known) / (len(known) + textual.sum())
        if forced or coded or share <= (0.5 if measured else NEARLY_ALL):
            return None
        example = shown(cells.iloc[int(textual.argmax())])
        note = f"; text such as {example} read as missing in {textual.sum():,} of the rows"
    if not len(known):
        return Judged("empty") if forced else None
    if not forced and kind == "numeric" and ((known == 0) | (known == 1)).all():
        field = dataclasses.replace(field, kind="indicator", notation=notation)
        return Judged("yes or no" + note, field, _number_entries(field, cells, parsed))
    if coded and (kind != "numeric" or not (known % 1).any()):
        return None
    if (scaling := _centre_and_scale(known)) is None:
        return Judged("constant")
    centre, scale = scaling
    told = f"centre {centre:.6g}, scale {scale:.4g}"
    if kind == "date":
        day = np.datetime64(int(centre // 86400), "D")
        told = f"dates; centre {day}, scale {scale / 86400:.4g} days"
    elif kind == "time":
        told = f"times; centre {centre / 3600:.4g}, scale {scale / 3600:.4g} hours"
    field = dataclasses.replace(field, kind=kind, centre=centre, scale=scale, notation=notation)
    return Judged(told + note, field, _number_entries(field, cells, parsed))


def _judge_vectors(cells: pd.Series, field: Field, size: int) -> Judged:
    parsed = _vectors(cells, size)
    centre, scale = zip(
        *(_centre_and_scale(x) or (float(np.nan_to_num(x[0])), 1.0) for x in parsed.values.T),
        strict=True,
    )
    positions = tuple(map(str, range(size)))
    field = dataclasses.replace(field, kind="vector", values=positions, centre=centre, scale=scale)
    return Judged(f"vectors of {size} numbers", field, _number_entries(field, cells, parsed))


def _centre_and_scale(values: np.ndarray) -> tuple[float, float] | None:
    values = values[np.isfinite(values)].clip(-1e150, 1e150)  # larger squares would overflow
    if not len(values) or values.min() == values.max():
        return None
    low, centre, high = np.quantile(values, [0.25, 0.5, 0.75])
    # Both estimate a Normal's sd; the second serves when most values are equal.
    return float(centre), float((high - low) / 1.349 or np.abs(values - centre).mean() * 1.253 or 1)


def as_contrast(field: Field, frame: pd.DataFrame, column: Any) -> Field | None:
    """A condition with two levels as −½ and ½, so that it cannot matter which of them comes first.

    Its effect is then the difference between the levels, midway between other conditions' levels.
    """
    if field.kind == "categorical" and len(field.values) == 2:
        # A rare word may be one person's remark, which `forget` can erase only from a category.
        rarer = np.bincount(entries(field, frame, column).code, minlength=2).min()
        contrast = dataclasses.replace(field, kind="numeric", values=(), levels=field.values)
        return contrast if rarer >= RAREST_LEVEL * len(frame) else None
    if field.kind not in ("indicator", "numeric"):
        return None
    values = try_numbers(frame, column, field.notation).values
    if len(levels := np.unique(values[~np.isnan(values)])) != 2:
        return None
    centre, scale = float(levels.mean()), float(levels[1] - levels[0])
    return dataclasses.replace(field, kind="numeric", centre=centre, scale=scale)


def as_amount(field: Field, frame: pd.DataFrame, column: Any, declinable: bool) -> Field:
    """A number among offers. It counts in full, and its step is how much it differs within a set.

    Sets in which it does not differ say nothing of it, and a few stray ones have no say. Only an
    option of none, which stands at the centre, lets the level of a set's numbers change a choice.
    """
    field = dataclasses.replace(field, limit=FAR)
    if field.kind == "vector":
        return field
    values = pd.Series(_parsed(field, frame, column).values).fillna(field.centre)
    sets = frame[IN_SET].to_numpy() if IN_SET in frame else np.arange(len(frame))
    relative = IN_SET in frame and not declinable
    if not relative:
        values = pd.concat([values, pd.Series(field.centre, np.unique(sets))])
        sets = np.append(sets, np.unique(sets))
    of_sets = values.groupby(sets).agg(["min", "max", "var"])
    variances = of_sets["var"][of_sets["min"] < of_sets["max"]].dropna()
    step = np.sqrt(variances.clip(upper=variances.quantile(0.95, "lower")).mean())
    return dataclasses.replace(field, scale=step, relative=relative) if step > 0 else field


def _parsed(field: Field, frame: pd.DataFrame, column: Any) -> Parsed:
    plain = frame[column].dtype.kind in "iuf"
    return (try_numbers if plain else _PARSERS.get(field.kind, try_numbers))(
        frame, column, field.notation
    )


def entries(field: Field, frame: pd.DataFrame, column: Any) -> Entries:
    """A later table's column, read as the fitted one was."""
    cells = frame[column]
    if field.kind == "vector":
        return _number_entries(field, cells, _vectors(cells, field.width))
    if field.levels:
        row, code, _, unknown = entries(
            dataclasses.replace(field, values=field.levels, levels=()), frame, column
        )
        return Entries(row, 0 * code, code.astype(np.float32) - 0.5, unknown)
    if field.values:
        rows, found = distinct(cells)
        split = [members(cell, field.separator, field.notation) for cell in found.tolist()]
        return _category_entries(field, rows, split)
    parsed = _parsed(field, frame, column)
    if field.limit < FAR:
        return _number_entries(field, cells, parsed)
    values = pd.Series(parsed.values)
    beyond = "is {}, which is vastly beyond the column's usual values"
    refuse(frame, column, np.isinf(parsed.values), beyond)
    usual = centre = field.centre
    if field.relative and IN_SET in frame:
        values = values.fillna(field.centre)
        of_sets = values.groupby(frame[IN_SET].to_numpy())
        usual, centre = of_sets.transform("median"), of_sets.transform("mean")
    refuse(frame, column, (values - usual).abs().to_numpy() >= FAR * field.scale, beyond)
    parsed = parsed._replace(values=(values - centre).to_numpy())
    return _number_entries(dataclasses.replace(field, centre=0.0), cells, parsed)


def _vectors(cells: pd.Series, size: int) -> Parsed:
    """The values are (rows, size)."""
    values, strange = np.full((len(cells), size), np.nan), np.zeros(len(cells), bool)
    for row, cell in zip(np.flatnonzero(cells.notna()), cells.dropna(), strict=True):
        if (vector := as_vector(cell)) is not None and len(vector) == size:
            values[row] = vector
        else:
            strange[row] = vector is None or len(vector) > 0
    return Parsed(values, strange)


def _number_entries(field: Field, cells: pd.Series, parsed: Parsed) -> Entries:
    values, strange, _ = parsed
    if field.kind == "indicator":
        strange = strange | (~np.isnan(values) & (values != 0) & (values != 1))
        values = np.where(values == 1, 1.0, np.nan)
    with np.errstate(over="ignore"):
        values = ((values - field.centre) / field.scale).clip(-field.limit, field.limit)
        values = values.astype(np.float32)
    values = values.reshape(len(cells), field.width)
    row, code = np.nonzero(~np.isnan(values))
    unknown = sorted(set(map(str, cells[strange]))) if strange.any() else []
    return Entries(row.astype(np.int32), code.astype(np.int32), values[row, code], unknown)


def _category_entries(field: Field, rows: np.ndarray, split: list[list[str]]) -> Entries:
    met = {value for cell in split for value in cell}
    codes = {x: field.code_of.get(x, field.code_of.get(spelling(x))) for x in met}
    unknown = [*{spelling(x): x for x in sorted(met) if codes[x] is None}.values()]
    unknown = [value for value in unknown if value.lower() not in NULLS]
    known = [{codes[value] for value in cell} - {None} for cell in split]
    sizes = np.array([*map(len, known), 0])  # the last is for missing cells
    flat = np.array([code for cell in known for code in cell], np.int32)
    size = sizes[rows]
    row = np.repeat(np.arange(len(rows), dtype=np.int32), size)
    # Each row copies its cell's stretch of `flat`.
    shift = np.cumsum(sizes)[rows] - np.cumsum(size)
    return Entries(row, flat[np.arange(len(row)) + shift[row]], np.ones(len(row), "f4"), unknown)


def _zero_padded(cells: pd.Series) -> bool:
    if cells.dtype.kind in "biufmM":
        return False
    return any(_ZERO_PADDED.fullmatch(str(cell)) for cell in cells.iloc[:10_000].tolist())

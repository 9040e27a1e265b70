"""Tables that describe items or users: wide, long, of names and values, or merged into ratings."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from bpfis.data.cells.dates import apparent_kind
from bpfis.data.cells.numbers import try_numbers
from bpfis.data.cells.values import distinct, key_of
from bpfis.data.columns import NAMES, folded, match_column, no_column, words_of
from bpfis.data.encoding.fields import is_row_number
from bpfis.data.encoding.ids import IdColumn, read_ids
from bpfis.data.errors import DataError, shown, source_of, warn
from bpfis.data.tables.frames import Table, below_headers, prepared

Tables: TypeAlias = Table | Sequence[Table] | None

WEIGHTS = ("weight", "count", "relevance", "tagweight", "tagcount", "frequency", "n")
MAX_PIVOTED = 50_000_000  # cells

_TITLES = ("title", "name", *(noun + end for noun in NAMES["item"] for end in ("title", "name")))
_NAME_WORDS = {"feature", "attribute", "attr", "property", "key", "variable", "field", "name"}
_NEAR_MISSES = {
    "leading zeros are": lambda key: key.lstrip("0"),
    "case is": str.casefold,
    "case, punctuation and leading zeros are": lambda key: re.sub(
        r"^[\W_0]+|[\W_]", "", key.casefold()
    ),
}


@dataclass(frozen=True)
class FeatureTable:
    frame: pd.DataFrame
    side: str
    id_column: Any
    ids: IdColumn
    pivoted: tuple[str, ...] = ()  # the columns of names and of values that it was made from
    merged: bool = False  # it was taken out of the ratings

    @cached_property
    def conflicts(self) -> int:
        """How many rows say something else of an id than its last does. Copies do not count."""
        if len(self.ids.keys) == len(self.frame):
            return 0
        told = [c for c in self.frame if not is_row_number(self.frame, c)]
        return max((self.ids.conflicts(self.frame[column]) for column in told), default=0)

    @property
    def long(self) -> bool:
        """Whether an id has a row for each of its tags. A few stray repeats do not make it so."""
        return not self.pivoted and self.conflicts > 0.05 * len(self.ids.keys)

    def about_the_row(self) -> list[Any]:
        """Who gave a tag, and when, is about a long table's row and not about the item."""
        roles = ("time", "user") if self.side == "item" else ("time",)
        found = (match_column(self.frame, NAMES[role][:2]) for role in roles if self.long)
        return [column for column in found if column is not None]

    def title_column(self) -> Any | None:
        column = match_column(self.frame, _TITLES) if self.side == "item" else None
        if column is None or column == self.id_column:
            return None
        # In a long table, "name" may be the name of a tag.
        varies = self.long and self.ids.conflicts(self.frame[column]) >= 0.1 * len(self.ids.keys)
        return None if varies else column


def feature_tables(tables: Tables, side: str, id_name: str) -> list[FeatureTable]:
    """`id_name` is what the ratings call this side's ids."""
    frames = (
        [] if tables is None else list(tables) if isinstance(tables, list | tuple) else [tables]
    )
    found = []
    for number, given in enumerate(frames):
        name = f"{side}_features" + f"[{number}]" * (len(frames) > 1)
        frame = below_headers(prepared(given, name))
        names = (id_name, *NAMES[side][:2], "id", *NAMES[side], f"{folded(id_name)}s")
        if (column := match_column(frame, names)) is None:
            raise no_column(frame, f"{side} column", f"; call it, or the index, {id_name!r}")
        ids = read_ids(frame, column)
        found.append(FeatureTable(_filled_down(frame, ids), side, column, ids))
    return found


def _filled_down(frame: pd.DataFrame, ids: IdColumn) -> pd.DataFrame:
    """A shop lists a row for each size, and fills the product's own cells on its first alone."""
    if len(ids.keys) < len(frame):
        first = np.unique(ids.codes, return_index=True)[1]
        for column in frame.columns[frame.count() == frame.iloc[first].count()]:
            frame[column] = frame[column].array[first[ids.codes]]
    return frame


def encoding_note(frame: pd.DataFrame) -> str:
    name = frame.attrs.get("encoding", "utf-8").lower()
    return "" if name.startswith(("utf-8", "utf8", "ascii")) else f"text read as {name}"


def check_join(table: FeatureTable, rated: IdColumn, skip_missing: bool) -> str:
    """Refuse or warn if the table misses the ratings' ids, and count the gaps for a note."""
    frame, side = table.frame, table.side
    listed, wanted = set(table.ids.keys), set(rated.keys)
    if not listed:
        raise DataError(f"{source_of(frame)}: the table has no rows")
    missing, cold = wanted - listed, listed - wanted
    cause = _near_miss(missing, cold)
    if missing == wanted:
        cause = cause or f" ({shown(table.ids.keys[0])} here, {shown(rated.keys[0])} there)"
        raise DataError(
            f"{source_of(frame)}: no id in {table.id_column} matches the ratings' {side}s{cause}"
        )
    # Most items have no tags, so a long table is in doubt only if its own ids miss as well.
    most = 2 * len(missing) > len(wanted) and (not table.long or 2 * len(cold) > len(listed))
    lacks = f"{table.id_column} lacks {len(missing):,} of the {len(wanted):,} rated {side}s"
    if cause and not skip_missing:
        otherwise = "or if they are different ones, pass `skip_missing=True`"
        raise DataError(f"{source_of(frame)}: {lacks}{cause}, {otherwise}")
    if most:
        warn(frame, f"{lacks}, such as {shown(min(missing))}, which get no features from it")
    notes = {
        "long table": table.long,
        f"the next columns have one value for each {side}, so they describe it": table.merged,
        f"one column for each {table.pivoted and table.pivoted[0]}": table.pivoted,
        f"{side}s missing from this table, with no features from it: {len(missing):,}": missing,
        f"{side}s with no ratings: {len(cold):,}": cold,
        encoding_note(frame): encoding_note(frame) and not table.merged,
    }
    return "; ".join(note for note, holds in notes.items() if holds)


def _near_miss(missing: set[str], cold: set[str]) -> str:
    for ignored, loose in _NEAR_MISSES.items() if missing and cold else ():
        spelt = {loose(key): key for key in sorted(cold)}
        if near := [key for key in missing if loose(key) in spelt]:
            return (
                f"; {len(near):,} match once {ignored} ignored ({shown(spelt[loose(min(near))])} "
                f"here, {shown(min(near))} there), so write the ids alike in both tables"
            )
    return ""


def names_and_values(table: FeatureTable, settled: Collection[str]) -> tuple[str, ...]:
    """The two columns of a table such as (id, feature, value), if this is one.

    Read as a long table, it would give each id every feature that it names, whatever the value.
    """
    frame, aside = table.frame, [table.id_column, *table.about_the_row()]
    columns = [c for c in frame if c not in aside and not is_row_number(frame, c)]
    values = [c for c in columns if words_of(c)[-1] in ("value", "val", "values")]
    names = [c for c in columns if c not in values]
    if len(columns) > 2:
        before = [c for c, next_one in pairwise(columns) if next_one in values]
        names = [c for c in names if words_of(c)[-1] in _NAME_WORDS]
        varied = (c for c in before if table.ids.conflicts(frame[c]))
        names = names or [c for c in varied if apparent_kind(frame[c]) is None]
    elif not values:
        values = [c for c in columns if folded(c) in WEIGHTS] or columns[1:]
        names = [c for c in columns if c not in values]
    if not table.long or len(names) != 1 or len(values) != 1:
        return ()
    name, value = names[0], values[0]
    codes, found = distinct(frame[name])
    if {folded(name), folded(value)} & {*settled}:
        return ()
    # A value that follows from the name is its label, as in (tagID, tagValue).
    varies = IdColumn(codes + 1, ["", *found], []).conflicts(frame[value]) > 0
    if words_of(value)[-1] not in ("value", "val", "values"):
        pairs = table.ids.codes.astype(np.int64) * len(found) + codes
        if folded(value) in WEIGHTS:
            pairs = pairs[~(try_numbers(frame, value).values <= 0)]
        dense = len(pairs) >= 0.9 * len(table.ids.keys) * len(found) and pd.Index(pairs).is_unique
        varies = varies and dense and apparent_kind(frame[name]) is None
        varies = varies and table.ids.conflicts(frame[value]) > 0
    return (str(name), str(value)) if varies else ()


def pivoted(table: FeatureTable, pair: Sequence[str]) -> FeatureTable:
    """A column for each name, if the table has the columns in `pair`. Its others stay."""
    frame, found = table.frame, [match_column(table.frame, [column]) for column in pair]
    if not found or None in found:
        return table
    name, value = found
    cells = pd.DataFrame({"id": table.ids.codes, "row": range(len(frame))})
    cells["name"] = frame[name].astype(object).map(key_of, na_action="ignore").to_numpy()
    cells["value"] = frame[value].to_numpy(object)
    cells["nth"] = cells.groupby(["id", "name"], dropna=False).cumcount()  # of several values
    first = cells.groupby(["id", "nth"])["row"].first()
    if len(first) * cells["name"].nunique() > MAX_PIVOTED:
        raise DataError(f"{source_of(frame)}: {name} has too many values to make each a column")
    wide = cells.pivot(index=["id", "nth"], columns="name", values="value").reindex(first.index)
    kept = frame.drop(columns=[name, value, *table.about_the_row()]).iloc[first]
    wide = wide.loc[:, wide.columns.notna()].infer_objects().set_axis(kept.index)
    joined = pd.concat([kept, wide], axis=1)
    joined.attrs = frame.attrs
    joined = prepared(joined, source_of(frame))
    return FeatureTable(
        joined, table.side, table.id_column, read_ids(joined, table.id_column), tuple(pair)
    )


def describes(ids: IdColumn, cells: pd.Series, slack: float = 0.0) -> bool:
    """Whether a column of the ratings has one value for each id, more often than by chance.

    `slack` is the share of the conflicts that chance would give which is let pass.
    """
    repeated, shares = len(cells) - len(ids.keys), np.bincount(distinct(cells)[0] + 1) / len(cells)
    alike = shares @ shares  # the chance that two rows agree
    return bool(alike**repeated < 1e-3 and ids.conflicts(cells) <= slack * repeated * (1 - alike))


def merged_table(
    frame: pd.DataFrame, side: str, id_column: Any, columns: list[Any]
) -> FeatureTable:
    """The first row of each id, as a wide table of `columns`."""
    rows = frame[[id_column, *columns]].drop_duplicates(id_column)
    return FeatureTable(rows, side, id_column, read_ids(rows, id_column), merged=True)

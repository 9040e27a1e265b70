"""A user's own tables, read for an evaluation by the rules that a fit reads them by."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bpfis.data.cells.dates import moments
from bpfis.data.cells.values import key_of
from bpfis.data.columns import NAMES, folded, match_column, renamed
from bpfis.data.encoding.feedback import IMPLICIT
from bpfis.data.encoding.ids import read_ids
from bpfis.data.encoding.interactions import Columns, check_unused, judge_interactions
from bpfis.data.encoding.rows import Rows
from bpfis.data.encoding.shapes import check_join, feature_tables
from bpfis.data.errors import DataError
from bpfis.data.splits import known_before
from bpfis.data.tables.frames import Table, prepared

_log = logging.getLogger("bpfis")


def interactions(
    data: Table, asked: Columns, timed: bool, implicit: bool
) -> tuple[pd.DataFrame, dict[str, Any], bool]:
    """The rows that count, what their ids were called, and whether they are ratings.

    Their columns are user and item; and rating, unless they are choices.
    """
    frame = prepared(data, "interactions")
    read = None if implicit or asked.weight else judge_interactions(frame, asked, None)
    if rated := read is not None and read.feedback.graded:
        assert read is not None
        rows = renamed(read.frame, {read.roles["response"]: "rating"}).assign(rating=read.response)
    else:
        read = judge_interactions(frame, asked, IMPLICIT)
        rows = read.frame
        if "response" not in read.roles:
            check_unused(read, asked)
        elif str(read.roles["response"]) not in read.rules.positive:
            _log.info("Every row counts as a positive, whatever its %s", read.roles["response"])
    rows = renamed(rows, {read.roles[role]: role for role in ("user", "item")})
    for role in ("user", "item"):
        spelling = _spellings(rows[role])
        if len(spelling) < rows[role].nunique():
            rows[role] = [spelling[key_of(value)] for value in rows[role]]
    if read.time is not None:
        context = folded(read.time) in map(folded, asked.context or ())
        times = moments(rows, read.time)
        log = Rows(read.users.codes, read.items.codes, None, csr_array((len(rows), 0)), times)
        # So that no split cuts a basket.
        times = np.asarray(log.gathered(read.feedback.settled(log).pause(log)).time)
        rows = (rows if context else rows.drop(columns=read.time)).assign(timestamp=times)
    elif timed:
        raise DataError("a split by time needs a column of times; name it with `time=`")
    return rows, read.roles, rated


def features_of(
    rows: pd.DataFrame, table: pd.DataFrame | None, role: str, name: Any, skip_missing: bool
) -> pd.DataFrame | None:
    """`table`, with its ids spelt as `rows` spell them. `name` is what the user called them."""
    if table is None:
        return None
    (found,) = feature_tables(table, role, name)
    check_join(found, read_ids(rows, role), skip_missing)
    table = renamed(found.frame, {found.id_column: role})
    spelling = _spellings(table[role]) | _spellings(rows[role])
    return table.assign(**{role: [spelling[key_of(value)] for value in table[role]]})


def before(table: pd.DataFrame, role: str, held: pd.DataFrame, ids: Any = None) -> pd.DataFrame:
    """A long table, less the tags that give `held` rows away. Each id keeps a bare row.

    `ids` is its column of the `role`'s ids, if that has another name.
    """
    ids, other = role if ids is None else ids, "user" if role == "item" else "item"
    if table[ids].is_unique:
        return table
    tags = pd.DataFrame({role: table[ids].map(key_of)})
    if (column := match_column(table, NAMES[other][:2])) is not None:
        tags[other] = table[column].astype(object).map(key_of)
    if (column := match_column(table, NAMES["time"][:2])) is not None:
        tags["timestamp"] = moments(table, column)
    known = known_before(tags, held.assign(**{r: held[r].map(key_of) for r in ("user", "item")}))
    if known.all():
        return table
    bare = table.loc[~table[ids].isin(table[ids][known]), [ids]].drop_duplicates()
    return pd.concat([table[known], bare])


def _spellings(ids: pd.Series) -> dict[str, Any]:
    """One value for each id, a number if it occurs as one: a model takes 1 and "1" for the same."""
    values = sorted(ids.unique().tolist(), key=lambda value: not isinstance(value, str))
    return {key_of(value): value for value in values}

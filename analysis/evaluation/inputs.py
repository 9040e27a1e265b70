"""A user's own tables, read for an evaluation by the rules that a fit reads them by."""

import logging
from typing import Any

import pandas as pd

from bpfis.data.cells import key_of
from bpfis.data.cells.dates import moments
from bpfis.data.columns import find_column, prepared, renamed
from bpfis.data.encoding.ids import read_ids
from bpfis.data.encoding.interactions import Columns, judge_interactions, warn_of_response
from bpfis.data.encoding.shapes import check_join, feature_tables
from bpfis.data.errors import DataError

_log = logging.getLogger("bpfis")


def interactions(
    data: pd.DataFrame, asked: Columns, timed: bool, implicit: bool
) -> tuple[pd.DataFrame, dict[str, Any], bool]:
    """The rows that count, what their ids were called, and whether they are ratings.

    Their columns are user and item; and rating, unless they are choices.
    """
    frame = prepared(data, "interactions")
    read = None if implicit or asked.weight else judge_interactions(frame, asked, "auto")
    if rated := read is not None and read.feedback == "ratings":
        assert read is not None
        rows = renamed(read.frame, {read.roles["response"]: "rating"}).assign(rating=read.response)
    else:
        read = judge_interactions(frame, asked, "choices")
        rows = read.frame
        if "response" not in read.roles:
            warn_of_response(read, asked)
        elif str(read.roles["response"]) not in read.rules.positive:
            _log.info("Every row counts as a positive, whatever its %s", read.roles["response"])
    rows = renamed(rows, {read.roles[role]: role for role in ("user", "item")})
    for role in ("user", "item"):
        spelling = _spellings(rows[role])
        if len(spelling) < rows[role].nunique():
            rows[role] = [spelling[key_of(value)] for value in rows[role]]
    if timed:
        if (name := find_column(rows, "time", asked.time)) is None:
            raise DataError("a split by time needs a column of times; name it with `time=`")
        rows = rows.drop(columns=name).assign(timestamp=moments(rows, name))
    return rows, read.roles, rated


def features_of(
    rows: pd.DataFrame, table: pd.DataFrame | None, role: str, name: Any
) -> pd.DataFrame | None:
    """`table`, with its ids spelt as `rows` spell them. `name` is what the user called them."""
    if table is None:
        return None
    (found,) = feature_tables(table, role, name)
    check_join(found, read_ids(rows, role))
    table = renamed(found.frame, {found.id_column: role})
    spelling = _spellings(table[role]) | _spellings(rows[role])
    return table.assign(**{role: [spelling[key_of(value)] for value in table[role]]})


def _spellings(ids: pd.Series) -> dict[str, Any]:
    """One value for each id, a number if it occurs as one: a model takes 1 and "1" for the same."""
    values = sorted(ids.unique().tolist(), key=lambda value: not isinstance(value, str))
    return {key_of(value): value for value in values}

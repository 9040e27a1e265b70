"""The user's tables, read for a model with certain settings."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpfis.analysis.metrics import on_levels
from bpfis.data.cells.values import distinct
from bpfis.data.encoding import Encoding, Rows, Tables
from bpfis.data.errors import DataError
from bpfis.data.tables.frames import Table, prepared
from bpfis.data.tables.partitions import Partitions, hashes
from bpfis.fitting.possible import Possible
from bpfis.inference.team import Team
from bpfis.settings import Settings


class Encoded(NamedTuple):
    encoding: Encoding
    rows: Rows
    validation: Rows | None


def folder_of(ratings: Table) -> Partitions | None:
    named = isinstance(ratings, str | os.PathLike) and Path(ratings).expanduser().is_dir()
    return Partitions(ratings) if named else None


def whole(ratings: Table) -> pd.DataFrame:
    """One frame, though `ratings` may name a folder of files."""
    return prepared(folder.whole() if (folder := folder_of(ratings)) else ratings, "ratings")


def read(
    settings: Settings,
    ratings: Table,
    item_features: Tables,
    user_features: Tables,
    *,
    validation: pd.DataFrame | None = None,
    kinds: Mapping[str, str] | None = None,
    **columns: Any,
) -> Encoded:
    """`columns` are the keywords of `Recommender.fit` that say how to read the columns."""
    if settings.segments:
        if user_features is None:
            raise DataError(f"`segments={settings.segments!r}` names a column of `user_features=`")
        kinds = {str(settings.segments): "categorical", **(kinds or {})}
    feedback = "auto" if settings.likelihood == "auto" else settings.own("likelihood").feedback
    unrated = columns["unrated"] = _unrated(settings, columns.get("unrated"))
    columns |= {"feedback": feedback, "kinds": kinds, "check": Possible(settings)}
    encoding, rows = Encoding.fit(ratings, item_features, user_features, **columns)
    if validation is None:
        return Encoded(encoding, rows, None)
    validation = prepared(validation, "validation")
    held = held_out(settings, Encoded(encoding, rows, None), validation, "validation", unrated)
    return Encoded(encoding, rows, held if len(held) or not len(validation) else None)


def _unrated(settings: Settings, unrated: Any) -> Any:
    """A likelihood of the user's own says itself what a response can be."""
    return [] if unrated is None and not isinstance(settings.likelihood, str) else unrated


def held_out(settings: Settings, data: Encoded, table: Table, label: str, unrated: Any) -> Rows:
    """The rows of `table` that count by the rules of `data`, less those that it trains on."""
    (encoding, rows, _), scale = data, ()
    if rows.response is not None and _unrated(settings, unrated) != []:
        levels, counts = np.unique(rows.response, return_counts=True)
        scale = tuple(levels if on_levels(counts) else levels[[0, -1]])
    return encoding.validation(table, rows, label, Possible(settings, scale))


def read_shard(
    settings: Settings,
    folder: Partitions,
    item_features: Tables,
    user_features: Tables,
    team: Team,
    *,
    validation: pd.DataFrame | None = None,
    **columns: Any,
) -> Encoded:
    """This worker's users. All workers judge the columns by one sample, and so encode alike."""

    def encoded() -> Encoded:
        own, sample = folder.shard(team.rank, team.size, **columns)
        common = read(settings, sample, item_features, user_features, **columns).encoding
        # An item's first row may be one that does not count, such as one with no rating.
        items = sample[common.column(sample, "item")].dropna().drop_duplicates()
        encoding, check = common.sharded(team.rank, team.size, items), Possible(settings)
        encoding, rows = encoding.add(own, check=check)
        rows = encoding.feedback.without_repeats(rows)
        if not len(rows):
            raise DataError(f"{folder.source}: it has too few users for {team.size} workers")
        if validation is None:
            return Encoded(encoding, rows, None)
        held = prepared(validation, "validation")
        codes, users = distinct(held[encoding.column(held, "user")])
        held = held[hashes([*users.tolist(), None])[codes] % team.size == team.rank]
        return Encoded(encoding, rows, encoding.validation(held, rows, check=check))

    encoding, rows, held_out = team.agreed(encoded)
    if encoding.timed and not all(team.gather(rows.time is not None)):
        encoding, rows = replace(encoding, timed=False), replace(rows, time=None)
    return Encoded(encoding, rows, held_out)

"""The user's tables, read for a model with certain settings."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from bpfis.analysis.metrics import on_levels
from bpfis.data.cells.values import distinct
from bpfis.data.encoding import Encoding, Rows, Tables
from bpfis.data.errors import DataError, refuse
from bpfis.data.tables.frames import Table, prepared
from bpfis.data.tables.partitions import Partitions, hashes
from bpfis.inference.svi.team import Team
from bpfis.settings import Settings

FAR = 3.0  # how many times their range a later rating may lie beyond ratings that have no levels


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
    ratings = prepared(ratings, "ratings")
    encoding, rows = Encoding.fit(
        ratings, item_features, user_features, feedback=feedback, kinds=kinds, **columns
    )
    check_responses(settings, encoding, ratings, "ratings")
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
    (encoding, rows, _), table = data, prepared(table, label)
    held = encoding.validation(table, rows, label)
    check_responses(settings, encoding, table, label)
    if encoding.feedback.graded and _unrated(settings, unrated) != []:
        levels, counts = np.unique(np.asarray(rows.response), return_counts=True)
        check_scale(encoding, table, held, levels if on_levels(counts) else levels[[0, -1]])
    return held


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
        encoding, rows = common.sharded(team.rank, team.size, items).add(own)
        rows = encoding.feedback.without_repeats(rows)
        if not len(rows):
            raise DataError(f"{folder.source}: it has too few users for {team.size} workers")
        check_responses(settings, encoding, own, "ratings")
        if validation is None:
            return Encoded(encoding, rows, None)
        held = prepared(validation, "validation")
        codes, users = distinct(held[encoding.column(held, "user")])
        held = held[hashes([*users.tolist(), None])[codes] % team.size == team.rank]
        check_responses(settings, encoding, held, "validation")
        return Encoded(encoding, rows, encoding.validation(held, rows))

    encoding, rows, held_out = team.agreed(encoded)
    if encoding.timed and not all(team.gather(rows.time is not None)):
        encoding, rows = replace(encoding, timed=False), replace(rows, time=None)
    return Encoded(encoding, rows, held_out)


def check_responses(settings: Settings, encoding: Encoding, rows: Table, label: str) -> None:
    """Refuse a response that the likelihood cannot give. Reading has checked the defaults'."""
    defaults = ("auto", "ordinal", encoding.feedback.defaults["likelihood"])
    if rows is None or settings.likelihood in defaults:
        return
    likelihood = settings.own("likelihood")
    if likelihood.chooses:
        return
    read = encoding.interactions(prepared(rows, label))
    possible = likelihood.check(torch.tensor(read.response, device="cpu")).numpy()
    cause = f"is {{}}, which the likelihood {type(likelihood).__name__} cannot give"
    refuse(read.frame, read.roles["response"], ~possible, cause)


def check_scale(encoding: Encoding, table: Table, rows: Rows, scale: np.ndarray) -> None:
    """Refuse later ratings that are off the fitted `scale`: its levels, or just its two ends.

    `rows` are those of `table`, which is read again only to find the line.
    """
    low, high = scale[0], scale[-1]
    if len(scale) > 2:
        # Few rows may not have shown the ends of a scale of five or of ten.
        low = min(low, np.diff(scale).min()) if high <= 10 else low
        high = 5 if 3 < high < 5 else 10 if 7 < high < 10 else high
    else:
        reach = FAR * (high - low or max(abs(high), 1))
        low, high = low - reach, high + reach

    def off(ratings: Any) -> np.ndarray:
        code = (scale[0] >= 0) & (ratings < 0) & (ratings % 1 == 0)
        return code | (ratings < low) | (ratings > high)

    if off(rows.response).any():
        read = encoding.interactions(table)
        cause = f"is {{}}, off the scale of the fitted ratings, {scale[0]:g} to {scale[-1]:g}"
        advice = "; leave such rows out, as a fit with `unrated=` does, or fit again with them"
        refuse(read.frame, read.roles["response"], off(read.response), cause, advice)

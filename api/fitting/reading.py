"""The user's tables, read for a model with certain settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch

from bpfis.data.cells import distinct
from bpfis.data.columns import prepared
from bpfis.data.encoding import Encoding, Rows, Tables
from bpfis.data.errors import DataError, refuse
from bpfis.data.tables.partitions import Partitions, hashes
from bpfis.inference.svi.team import Team
from bpfis.settings import DEFAULTS, Settings


class Encoded(NamedTuple):
    encoding: Encoding
    rows: Rows
    validation: Rows | None


def read(
    settings: Settings,
    ratings: pd.DataFrame,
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
    encoding, rows = Encoding.fit(
        ratings, item_features, user_features, feedback=feedback, kinds=kinds, **columns
    )
    held_out = None if validation is None else encoding.validation(validation, rows)
    check_responses(settings, encoding, ratings, "ratings")
    check_responses(settings, encoding, validation, "validation")
    return Encoded(encoding, rows, held_out)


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


def check_responses(
    settings: Settings, encoding: Encoding, rows: pd.DataFrame | None, label: str
) -> None:
    """Refuse a response that the likelihood cannot give. Reading has checked the defaults'."""
    defaults = ("auto", "ordinal", DEFAULTS[encoding.feedback]["likelihood"])
    if rows is None or settings.likelihood in defaults:
        return
    likelihood = settings.own("likelihood")
    if likelihood.chooses:
        return
    read = encoding.interactions(prepared(rows, label))
    possible = likelihood.check(torch.tensor(read.response, device="cpu")).numpy()
    cause = f"is {{}}, which the likelihood {type(likelihood).__name__} cannot give"
    refuse(read.frame, read.roles["response"], ~possible, cause)

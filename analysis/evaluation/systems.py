"""Comparing systems on the same held-out rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from bpfis.analysis.evaluation.comparison import (
    summarize,
    summarize_figures,
)
from bpfis.analysis.evaluation.ranking import Lists
from bpfis.analysis.evaluation.sources import Source, System, read_source
from bpfis.data.datasets import Dataset
from bpfis.data.errors import DataError, check_count
from bpfis.data.splits import IN_TIME, PROTOCOLS


def evaluate(
    systems: Mapping[str, System],
    data: Dataset | pd.DataFrame,
    *,
    item_features: pd.DataFrame | None = None,
    user_features: pd.DataFrame | None = None,
    protocol: str = "leave-one-out",
    seeds: Sequence[int] = (0, 1, 2),
    cutoff: int = 10,
    implicit: bool = True,
    **columns: Any,
) -> pd.DataFrame:
    """Fit every system on the same splits, judge it on the test part, and `summarize` the results.

    With `implicit`, a DataFrame's rows count as positives, but for non-clicks and returns, and a
    `Dataset` is made implicit. Without it, ratings stay ratings: predictions of them are judged,
    and lists are judged by the rows that were liked. `columns` are the keywords of
    `Recommender.fit` that say how to read a DataFrame.

    Each split's features are without the tags that its held-out users gave, or that came after a
    split by time. Systems see columns user, item, rating and timestamp. With `choice_set` they see
    the table's own, and `predict` each row's chance within its set.
    """
    if protocol not in PROTOCOLS:
        raise DataError(f"no protocol is named {protocol!r}; choose from {', '.join(PROTOCOLS)}")
    timed = protocol in IN_TIME
    source = read_source(data, item_features, user_features, timed, implicit, **columns)
    return compared(systems, source, protocol, seeds, cutoff)


def compared(
    systems: Mapping[str, System], source: Source, protocol: str, seeds: Sequence[int], cutoff: int
) -> pd.DataFrame:
    """`evaluate`, of data that has been read."""
    if not systems or not len(seeds):
        raise ValueError("evaluate needs at least one system and one seed")
    check_count("cutoff", cutoff)
    ranks, predictions, lists = (defaultdict[str, list](list) for _ in range(3))
    for seed in seeds:
        fold = source.fold(protocol, seed)
        for name, system in systems.items():
            fitted, judge, tops = source.fitted(system, fold), fold.judge, Lists(cutoff)
            if (found := judge.predictions(fitted)) is not None:
                predictions[name].append(found)
            if (found := judge.ranks(fitted, tops)) is not None:
                ranks[name].append(found)
            if name not in predictions and name not in ranks:
                raise ValueError(f"the system {name!r} {judge.lacking}")
            if tops.tops and (wanted := judge.wanted):
                lists[name].append(tops.metrics(wanted, judge.catalogue))
    parts = [summarize(results, cutoff=cutoff) for results in (ranks, predictions) if results]
    return pd.concat([*parts, *(summarize_figures(x) for x in [lists] if x)], ignore_index=True)

"""Comparing systems on held-out choice sets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.evaluation.comparison import summarize
from bpfis.analysis.metrics import of_choices
from bpfis.data.cells.dates import moments
from bpfis.data.encoding.interactions import Columns
from bpfis.data.encoding.offers import numbered_sets
from bpfis.data.encoding.surveys import judge_offers
from bpfis.data.errors import DataError
from bpfis.data.splits import IN_TIME, PROTOCOLS
from bpfis.data.tables.frames import Table, prepared


def evaluate_choices(
    systems: Mapping[str, Any],
    data: Table,
    features: Sequence[pd.DataFrame | None],
    protocol: str,
    seeds: Sequence[int],
    asked: Columns,
) -> pd.DataFrame:
    """A protocol holds out whole sets as it would items. With no times, the table's order counts.

    Systems see the table's own columns, and `predict` each row's chance within its set.
    """
    if protocol == "cold-items":
        raise DataError("choice sets are held out whole, so the protocol cannot be cold-items")
    table = prepared(data, "interactions")
    read = judge_offers(table, asked, features[0] is not None)
    frame, choice, chosen = numbered_sets(table, read)
    user, response = frame[read.roles["user"]].to_numpy(), read.roles["response"]
    sets = pd.DataFrame({"user": user, "item": choice, "timestamp": choice})
    if protocol in IN_TIME and read.time is not None:
        sets["timestamp"] = moments(frame, read.time)
    results = defaultdict[str, list](list)
    for seed in seeds:
        split = PROTOCOLS[protocol](sets, seed)
        train, test = (np.isin(choice, part["item"]) for part in (split.train, split.test))
        for name, fit in systems.items():
            tables = (None if table is None else table.copy() for table in features)
            fitted = fit(frame[train].copy(), *tables, seed)
            if not hasattr(fitted, "predict"):
                raise ValueError(f"the system {name!r} has no `predict`, which choice sets need")
            found = fitted.predict(frame[test].drop(columns=response))
            chance = np.asarray(found["mean"] if isinstance(found, pd.DataFrame) else found)
            rows = sets[test].assign(chosen=chosen[test], chance=chance)
            # What the rows leave over is the chance that nothing is chosen.
            how = {"user": "first", "chosen": "sum", "chance": "sum"}
            nothing = rows.groupby("item", as_index=False).agg(how)
            nothing[["chosen", "chance"]] = (1 - nothing[["chosen", "chance"]]).clip(lower=0)
            rows = pd.concat([rows, nothing])
            judged = of_choices(rows["user"], rows["item"], rows["chosen"], rows["chance"])
            results[name].append(judged.assign(item=rows["item"].unique()))
    return summarize(results)

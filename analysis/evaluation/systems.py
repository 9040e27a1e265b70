"""Comparing systems on the same held-out rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.evaluation.choices import evaluate_choices
from bpfis.analysis.evaluation.comparison import (
    summarize,
    summarize_figures,
)
from bpfis.analysis.evaluation.inputs import before, features_of, interactions
from bpfis.analysis.evaluation.occasions import rank_next_occasion
from bpfis.analysis.evaluation.ranking import Lists, rank_held_out
from bpfis.analysis.metrics import least_liked
from bpfis.data.datasets import Dataset
from bpfis.data.encoding.interactions import Columns
from bpfis.data.errors import DataError, check_count
from bpfis.data.splits import IN_TIME, PROTOCOLS

System = Callable[[pd.DataFrame, pd.DataFrame | None, pd.DataFrame | None, int], Any]
"""Training rows, item features, user features, seed -> a scorer, a fitted Recommender, or
anything else that has a `predict` for ratings."""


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
    split by time. Systems see columns user, item, rating and timestamp. With `choice_set`, see
    `evaluate_choices`.
    """
    if protocol not in PROTOCOLS:
        raise DataError(f"no protocol is named {protocol!r}; choose from {', '.join(PROTOCOLS)}")
    if not systems or not len(seeds):
        raise ValueError("evaluate needs at least one system and one seed")
    check_count("cutoff", cutoff)
    if isinstance(data, Dataset) and data.choice_set:
        data, columns = data.interactions, columns | {"choice_set": data.choice_set}
    asked = Columns.of(**columns)
    if asked.choice_set is not None:
        return evaluate_choices(
            systems, data, (item_features, user_features), protocol, seeds, asked
        )
    if isinstance(data, Dataset):
        rows = (data.implicit() if implicit else data).interactions
        names, rated = {"user": "user", "item": "item"}, "rating" in rows
    else:
        rows, names, rated = interactions(data, asked, protocol in IN_TIME, implicit)
    item_features = features_of(rows, item_features, "item", names["item"], asked.skip_missing)
    user_features = features_of(rows, user_features, "user", names["user"], asked.skip_missing)

    ranks, errors, lists = (defaultdict[str, list](list) for _ in range(3))
    for seed in seeds:
        split = wanted = PROTOCOLS[protocol](rows, seed)
        if rated:
            liked = split.test["rating"] >= least_liked(rows["rating"])
            wanted = replace(split, test=split.test[liked])
        items, users = data.features(split.held_out) if isinstance(data, Dataset) else (None, None)
        items = items if item_features is None else before(item_features, "item", split.held_out)
        users = users if user_features is None else before(user_features, "user", split.held_out)
        listed = [] if items is None else items["item"].tolist()
        catalogue = [*listed, *rows["item"].unique()]
        if protocol == "cold-items":
            catalogue = list(split.test["item"].unique())
        for name, fit in systems.items():
            # Copies, so that a system which edits its input cannot change the next one's.
            tables = [None if table is None else table.copy() for table in (items, users)]
            fitted = fit(split.train.copy(), tables[0], tables[1], seed)
            if rated and hasattr(fitted, "predict"):
                errors[name].append(_errors(fitted, split.test))
            if callable(fitted) or hasattr(fitted, "scores"):
                scorer = fitted if callable(fitted) else partial(fitted.scores, rank_by="auto")
                if protocol == "next-occasion":
                    ranks[name].append(rank_next_occasion(scorer, wanted, catalogue))
                    continue
                tops = Lists(cutoff)
                ranks[name].append(rank_held_out(scorer, wanted, catalogue, seed=seed, lists=tops))
                lists[name].append(tops.metrics(wanted, catalogue))
            elif name not in errors:
                raise ValueError(f"the system {name!r} returned no scorer, nor a model of ratings")
    parts = [summarize(results, cutoff=cutoff) for results in (ranks, errors) if results]
    return pd.concat([*parts, *(summarize_figures(x) for x in [lists] if x)], ignore_index=True)


def _errors(fitted: Any, test: pd.DataFrame) -> pd.DataFrame:
    """`fitted.predict` gives ratings, or a table like `Recommender.predict`'s."""
    found, rating = fitted.predict(test.drop(columns="rating")), test["rating"].to_numpy()
    frame = test[["user", "item"]].copy()
    if not isinstance(found, pd.DataFrame):
        return frame.assign(error=np.reshape(found, rating.shape) - rating)
    frame["error"] = found["mean"].to_numpy() - rating
    if "lower" in found:
        frame["covered"] = (found["lower"].to_numpy() <= rating) & (
            rating <= found["upper"].to_numpy()
        )
    if hasattr(fitted, "log_density"):
        frame["log_density"] = fitted.log_density(test)
    return frame

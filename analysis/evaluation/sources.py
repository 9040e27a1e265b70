"""Data that has been read for an evaluation, from which any protocol can make a fold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from bpfis.analysis.baselines import PooledLogit, biases, own_frequency, popularity
from bpfis.analysis.evaluation.inputs import before, features_of, interactions
from bpfis.analysis.evaluation.judges import Answers, Judge, RatingJudge, SetJudge
from bpfis.analysis.metrics import least_liked
from bpfis.data.cells.dates import moments
from bpfis.data.columns import folded
from bpfis.data.datasets import Dataset
from bpfis.data.encoding import Encoding
from bpfis.data.encoding.interactions import Columns
from bpfis.data.encoding.offers import numbered_sets
from bpfis.data.encoding.surveys import judge_offers
from bpfis.data.errors import DataError
from bpfis.data.splits import PROTOCOLS, Split
from bpfis.data.tables.frames import Table, prepared

System = Callable[[pd.DataFrame, pd.DataFrame | None, pd.DataFrame | None, int], Any]
"""Training rows, item features, user features, seed -> a scorer, a fitted Recommender, or
anything else that has a `predict` for ratings."""


class Fold(NamedTuple):
    """One split's judge; and features that give none of its held-out rows away."""

    judge: Judge
    items: pd.DataFrame | None
    users: pd.DataFrame | None


@dataclass(frozen=True)
class Source:
    """Ratings, or implicit feedback."""

    rows: pd.DataFrame  # user and item; and where there are any, rating and timestamp
    items: pd.DataFrame | None = None
    users: pd.DataFrame | None = None
    dataset: Dataset | None = None  # which has the features that were not given
    # The keywords by which a `Recommender` reads the training rows.
    reading: dict[str, Any] = field(default_factory=dict)
    likelihood: str = "softmax"  # and that it then needs

    def baselines(self, protocol: str) -> dict[str, System]:
        found: dict[str, System] = {"popularity": popularity}
        found |= {"biases": biases} if self._rated else {}
        return found | ({"own frequency": own_frequency} if protocol == "next-occasion" else {})

    @property
    def _rated(self) -> bool:
        return self.likelihood == "auto"

    def fold(self, protocol: str, seed: int, max_users: int | None = None) -> Fold:
        split = PROTOCOLS[protocol](self.rows, seed)
        held = split.held_out
        items, users = self.dataset.features(held) if self.dataset else (None, None)
        items = items if self.items is None else before(self.items, "item", held)
        users = users if self.users is None else before(self.users, "user", held)
        catalogue = [*([] if items is None else items["item"]), *self.rows["item"].unique()]
        if protocol == "cold-items":
            catalogue = list(split.test["item"].unique())
        judge = RatingJudge if self._rated else Judge
        liked = least_liked(self.rows["rating"]) if self._rated else None
        occasions = protocol == "next-occasion"
        return Fold(judge(split, catalogue, seed, max_users, liked, occasions), items, users)

    def fitted(self, system: System, fold: Fold) -> Answers:
        """It gets copies, so that a system which edits its input cannot change the next one's."""
        items, users = (None if x is None else x.copy() for x in (fold.items, fold.users))
        train = self.shown(fold.judge.split.train).copy()
        return Answers.of(system(train, items, users, fold.judge.seed))

    def shown(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Some of `rows`, as systems see them."""
        return rows

    def untimed(self, shown: pd.DataFrame) -> pd.DataFrame:
        return shown.drop(columns="timestamp", errors="ignore")


@dataclass(frozen=True, kw_only=True)
class OfferSource(Source):
    """Choice sets. A protocol holds out whole sets as it would items.

    Systems see the table's own columns, and `predict` each row's chance within its set.
    """

    table: pd.DataFrame  # a row for each of `rows`
    response: Any  # its column

    def baselines(self, protocol: str) -> dict[str, System]:
        def pooled(train: pd.DataFrame, items: Any, users: Any, seed: int) -> PooledLogit:
            return PooledLogit.fit(*Encoding.fit(train, items, users, **self.reading))

        return {"pooled logit": pooled}

    def fold(self, protocol: str, seed: int, max_users: int | None = None) -> Fold:
        if protocol == "cold-items":
            raise DataError("choice sets are held out whole, so the protocol cannot be cold-items")
        rows, split = self.rows, PROTOCOLS[protocol](self.rows, seed)
        parts = (split.train, split.validation, split.test)
        whole = Split(*(rows[rows["item"].isin(part["item"])] for part in parts))
        return Fold(SetJudge(whole, [], seed), self.items, self.users)

    def fitted(self, system: System, fold: Fold) -> Answers:
        if (predict := super().fitted(system, fold).predict) is None:
            return Answers()
        return Answers(predict=lambda rows: predict(self.shown(rows).drop(columns=self.response)))

    def shown(self, rows: pd.DataFrame) -> pd.DataFrame:
        return self.table.iloc[rows.index]

    def untimed(self, shown: pd.DataFrame) -> pd.DataFrame:
        return shown


def read_source(
    data: Dataset | Table,
    items: pd.DataFrame | None,
    users: pd.DataFrame | None,
    timed: bool,
    implicit: bool,
    **columns: Any,
) -> Source:
    """`timed` if it is to be split in time. The other arguments are those of `evaluate`."""
    if isinstance(data, Dataset) and data.choice_set:
        data, columns = data.interactions, columns | {"choice_set": data.choice_set}
    asked, dataset = Columns.of(**columns), data if isinstance(data, Dataset) else None
    if asked.choice_set is not None:
        return _of_offers(prepared(data, "interactions"), items, users, timed, columns)
    weight = asked.weight
    if dataset:
        rows = (dataset.implicit() if implicit else dataset).interactions
        names, rated = {"user": "user", "item": "item"}, "rating" in rows
        weight = weight or ("plays" if "plays" in rows else None)
    else:
        rows, names, rated = interactions(data, asked, timed, implicit)
    items = features_of(rows, items, "item", names["item"], asked.skip_missing)
    users = features_of(rows, users, "user", names["user"], asked.skip_missing)
    roles = {folded(names[role]): role for role in ("user", "item")}
    kinds = {roles.get(folded(c), c): kind for c, kind in (columns.get("kinds") or {}).items()}
    reading: dict[str, Any] = {"context": asked.context, "kinds": kinds, "weight": weight}
    reading["skip_missing"] = asked.skip_missing
    reading |= {"response": "rating", "unrated": []} if rated else {}
    return Source(rows, items, users, dataset, reading, "auto" if rated else "softmax")


def _of_offers(
    table: pd.DataFrame, items: Any, users: Any, timed: bool, columns: dict[str, Any]
) -> OfferSource:
    """With no times, the table's order counts."""
    read = judge_offers(table, Columns.of(**columns), items is not None)
    frame, choice, chosen = numbered_sets(table, read)
    user, response = frame[read.roles["user"]].to_numpy(), read.roles["response"]
    time = moments(frame, read.time) if timed and read.time is not None else choice
    rows = pd.DataFrame({"user": user, "item": choice, "rating": chosen, "timestamp": time})
    return OfferSource(rows, items, users, None, columns, "logit", table=frame, response=response)

"""Judging a fitted system on the test part of a split. Each kind of row has its judge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from bpfis.analysis.evaluation.comparison import ranking_metrics
from bpfis.analysis.evaluation.occasions import rank_next_occasion
from bpfis.analysis.evaluation.ranking import Lists, rank_held_out
from bpfis.analysis.metrics import Scorer, auc, of_choices
from bpfis.data.splits import Split


class Answers(NamedTuple):
    """What a fitted system can be asked."""

    scorer: Scorer | None = None
    # From rows with no response: a value for each, or a table like `Recommender.predict`'s.
    predict: Callable[[pd.DataFrame], Any] | None = None
    log_density: Callable[[pd.DataFrame], Any] | None = None

    @classmethod
    def of(cls, fitted: Any) -> "Answers":
        """Of a scorer, a `Recommender`, or anything that has some of its methods."""
        scorer = partial(fitted.scores, rank_by="auto") if hasattr(fitted, "scores") else None
        methods = (getattr(fitted, name, None) for name in ("predict", "log_density"))
        return cls(fitted if callable(fitted) else scorer, *methods)


@dataclass(frozen=True)
class Judge:
    """Of implicit feedback, by the ranks of what users went on to choose."""

    split: Split  # with the columns user and item; and for other judges, rating
    catalogue: Sequence[Any]
    seed: int = 0
    max_users: int | None = None  # whose lists are judged
    liked: float | None = None  # the least rating by which they are, if ratings judge lists
    occasions: bool = False  # the test part is users' next occasion, and can hold old items
    lacking: ClassVar[str] = "returned no scorer, nor a model of ratings"

    @property
    def wanted(self) -> Split | None:
        """The split whose test rows a good list would hold."""
        return self.split

    def ranks(self, system: Answers, lists: Lists | None = None) -> pd.DataFrame | None:
        """A row for each wanted item. `lists` collects users' best new items on the way."""
        if system.scorer is None or (wanted := self.wanted) is None:
            return None
        if self.occasions:
            return rank_next_occasion(system.scorer, wanted, self.catalogue)
        sample: dict[str, Any] = {"seed": self.seed, "max_users": self.max_users}
        return rank_held_out(system.scorer, wanted, self.catalogue, **sample, lists=lists)

    def predictions(self, system: Answers) -> pd.DataFrame | None:
        """How well each test response was predicted, as `summarize` takes it."""
        return None

    def figures(self, system: Answers) -> dict[str, float]:
        """Of its predictions, where there are responses to predict; or else of its lists."""
        outcomes = self.predictions(system)
        outcomes = self.ranks(system) if outcomes is None else outcomes
        assert outcomes is not None
        return ranking_metrics(outcomes)


class RatingJudge(Judge):
    """Of ratings and measurements, by their errors. Lists are judged by the rows that are liked."""

    @property
    def wanted(self) -> Split | None:
        if self.liked is None:
            return None
        test = self.split.test
        return replace(self.split, test=test[test["rating"] >= self.liked])

    def predictions(self, system: Answers) -> pd.DataFrame | None:
        if system.predict is None:
            return None
        test = self.split.test
        found, rating = system.predict(test.drop(columns="rating")), test["rating"].to_numpy()
        frame = test[["user", "item"]].assign(error=_means(found) - rating)
        if not isinstance(found, pd.DataFrame):
            return frame
        if "lower" in found:
            lower, upper = found["lower"].to_numpy(), found["upper"].to_numpy()
            frame["covered"] = (lower <= rating) & (rating <= upper)
        if system.log_density:
            frame["log_density"] = system.log_density(test)
        return frame


class ClickJudge(RatingJudge):
    """Of clicks, by how well predictions order them."""

    def figures(self, system: Answers) -> dict[str, float]:
        assert system.predict is not None
        test = self.split.test
        return {"auc": auc(_means(system.predict(test.drop(columns="rating"))), test["rating"])}


class SetJudge(RatingJudge):
    """Of choices among offers. A row's item is its set, and its rating whether it was chosen."""

    lacking = "has no `predict`, which choice sets need"

    def predictions(self, system: Answers) -> pd.DataFrame | None:
        if system.predict is None:
            return None
        rows = self.split.test
        rows = rows.assign(chance=_means(system.predict(rows.drop(columns="rating"))))
        # What the rows leave over is the chance that nothing is chosen.
        how = {"user": "first", "rating": "sum", "chance": "sum"}
        nothing = rows.groupby("item", as_index=False).agg(how)
        nothing[["rating", "chance"]] = (1 - nothing[["rating", "chance"]]).clip(lower=0)
        rows = pd.concat([rows, nothing])
        judged = of_choices(rows["user"], rows["item"], rows["rating"], rows["chance"])
        return judged.assign(item=rows["item"].unique())


def _means(predicted: Any) -> np.ndarray:
    return np.ravel(predicted["mean"] if isinstance(predicted, pd.DataFrame) else predicted)

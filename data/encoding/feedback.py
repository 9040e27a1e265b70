"""The kinds of feedback. Each says what a row can hold, which rows count, and how to fit them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from bpfis.data.encoding.rows import Rows
from bpfis.data.errors import refuse, warn

if TYPE_CHECKING:
    from bpfis.data.encoding.interactions import Interactions


class Feedback:
    name: ClassVar[str]  # in saved models, and in `Likelihood.feedback`
    label: ClassVar[str]
    responds: ClassVar[bool] = True  # or else each row is a choice from the catalogue
    graded: ClassVar[bool] = False  # its responses are opinions, on a scale
    timed: ClassVar[bool] = True  # it has a use for the rows' times
    lists: ClassVar[bool] = True  # and for a history
    # The share of validation rows that can be training rows too, without being copies of them.
    overlap: ClassVar[float] = 0.0
    metric: ClassVar[str]  # of held-out rows
    # Settings, chosen on validation data and the same for every data set. The last two are for SVI.
    defaults: ClassVar[dict[str, Any]] = {
        "k": 16,
        "learning_rate": 0.25,
        "kl_weight": 0.8,
        "max_gated": 1000,
    }
    epochs: ClassVar[int] = 60
    most_in_batch: ClassVar[int] = 1 << 15
    folded_at_once: ClassVar[int] = 20_000  # rows, which bounds the sampler's memory

    def check(self, read: "Interactions") -> None:
        """Refuse a response that it cannot hold."""

    def kept(self, rows: Rows) -> np.ndarray:
        """A mask of the rows that count: the last of those with one user, item and context."""
        keep, keys = np.ones(len(rows), bool), rows.keys()
        # Most tables have no repeats, and a plain sort shows that in the least time and memory.
        keys.sort()
        if (same := keys[1:] == keys[:-1]).any():
            keep[np.argsort(rows.keys(), kind="stable")[:-1][same]] = False
        return keep

    def totalled(self, rows: Rows) -> Rows:
        """With each row standing for its repeats too."""
        return rows

    def without_repeats(self, rows: Rows, read: "Interactions") -> Rows:
        keep = self.kept(rows)
        return rows if keep.all() else self.totalled(rows).where(keep)


class Ratings(Feedback):
    name = label = "ratings"
    graded, metric = True, "rmse"
    defaults: ClassVar = Feedback.defaults | {"likelihood": "normal"}

    def without_repeats(self, rows: Rows, read: "Interactions") -> Rows:
        """The rows' times, if any, decide between two ratings."""
        if (keep := self.kept(rows)).all():
            return rows
        keys = pd.Series(rows.keys())
        tied = np.flatnonzero(keys.isin(keys[~keep]))
        table = pd.DataFrame(
            {"key": keys[tied], "rating": np.asarray(rows.response)[tied], "time": 0}
        )
        cause = "if another order is right, name a column of times with `time=`"
        if rows.time is not None:
            table["time"], cause = rows.time[tied], f"they have the same {read.time}"
        newest = table[table["time"] == table.groupby("key")["time"].transform("max")]
        if undecided := (newest.groupby("key")["rating"].nunique() > 1).sum():
            warn(
                read.frame,
                f"{read.roles['response']} differs between the rows of {undecided:,} repeated "
                f"(user, item) pairs, and the last in the table is kept; {cause}",
            )
        keep[tied] = np.isin(tied, newest.drop_duplicates("key", keep="last").index)
        return rows.where(keep)


class Clicks(Feedback):
    """Each row is a trial of its own, and the same one is often tried again."""

    name = label = "clicks"
    timed, lists, overlap, metric = False, False, 0.9, "auc"
    defaults: ClassVar = Feedback.defaults | {"likelihood": "bernoulli"}

    def check(self, read: "Interactions") -> None:
        other = (read.response != 0) & (read.response != 1)
        refuse(read.frame, read.roles["response"], other, "is {}, but a click is 0 or 1")

    def kept(self, rows: Rows) -> np.ndarray:
        return np.ones(len(rows), bool)


class Implicit(Feedback):
    name, label = "choices", "implicit feedback"
    responds, metric = False, "ranking"
    defaults: ClassVar = Feedback.defaults | {
        "k": 64,
        "kl_weight": 0.5,
        "max_gated": 48,
        "likelihood": "softmax",
    }
    epochs, most_in_batch, folded_at_once = 20, 1 << 13, 1_000  # a choice brings its alternatives

    def totalled(self, rows: Rows) -> Rows:
        """Each has the latest of its repeats' times, and the sum of their weights."""
        totals = {
            name: pd.Series(values).groupby(rows.keys()).transform(how).to_numpy()
            for name, how in (("time", "max"), ("weight", "sum"))
            if (values := getattr(rows, name)) is not None
        }
        return replace(rows, **totals)


RATINGS, CLICKS, IMPLICIT = Ratings(), Clicks(), Implicit()
FEEDBACK = {kind.name: kind for kind in (RATINGS, CLICKS, IMPLICIT)}

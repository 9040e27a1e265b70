"""The kinds of feedback. Each says what a row can hold, which rows count, and how to fit them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bpfis.data.encoding.rows import Rows
from bpfis.data.errors import refuse, warn

if TYPE_CHECKING:
    from bpfis.data.encoding.interactions import Interactions

# The column and the id that stand in where rows have no items; and the id of "none".
NO_ITEM, NONE_ITEM = "(offer)", "(none of these)"
LEAST_REPEATS = 0.05  # the share of rows from which a log is taken to repeat
TRIALS = 5  # with so many responses for each (user, item), a study holds single rows out


class Feedback:
    name: ClassVar[str]  # in saved models, and in `Likelihood.feedback`
    label: ClassVar[str]
    responds: ClassVar[bool] = True  # or else each row is a choice from the catalogue
    in_sets: ClassVar[bool] = False  # its rows are the alternatives of choice sets
    repeats: ClassVar[bool] = False  # users come back to the same items
    trials: ClassVar[bool] = False  # its rows are those of an experiment
    graded: ClassVar[bool] = False  # its responses are opinions, on a scale
    timed: ClassVar[bool] = True  # it has a use for the rows' times
    lists: ClassVar[bool] = True  # and for a history
    # The share of validation rows that can be training rows too, without being copies of them.
    overlap: ClassVar[float] = 0.0
    protocol: ClassVar[str] = "random"  # by which a study holds rows out
    # Settings, chosen on validation data and the same for every data set.
    defaults: ClassVar[dict[str, Any]] = {"k": 16, "max_gated": 1000}
    # Those of mean-field SVI.
    kl_weight: ClassVar[float] = 0.8
    epochs: ClassVar[int] = 60
    most_in_batch: ClassVar[int] = 1 << 15

    def check(self, read: "Interactions") -> None:
        """Refuse a response that it cannot hold."""

    def keys(self, rows: Rows) -> np.ndarray:
        """A number for each row, which its copies share."""
        return rows.keys()

    def settled(self, rows: Rows) -> "Feedback":
        """The kind that a table's rows turn out to be."""
        return self

    def pause(self, rows: Rows) -> float:
        """The longest between the rows of one occasion, in seconds."""
        return 0.0

    def kept(self, rows: Rows) -> np.ndarray:
        """A mask of the rows that count: of each one's copies, the latest, or else the last."""
        keep, keys = np.ones(len(rows), bool), self.keys(rows)
        # Most tables have no repeats, and a plain sort shows that in the least time and memory.
        keys.sort()
        if (same := keys[1:] == keys[:-1]).any():
            order = np.lexsort([x for x in (rows.time, self.keys(rows)) if x is not None])
            keep[order[:-1][same]] = False
        return keep

    def totalled(self, rows: Rows) -> Rows:
        """With each row standing for its repeats too."""
        return rows

    def without_repeats(self, rows: Rows) -> Rows:
        keep = self.kept(rows)
        return rows if keep.all() else self.totalled(rows).where(keep)

    def check_repeats(self, rows: Rows, read: "Interactions") -> None:
        """Speak up where a table does not say which of its repeats count."""

    def spare(self, rows: Rows) -> Rows | None:
        """What `without_repeats` would lose, and a later update could need."""
        return None

    def held_together(self, rows: Rows) -> np.ndarray:
        """A number for each row. A study holds out all of a user's that share one, or none."""
        if self.trials or len(rows) >= TRIALS * len(pd.unique(rows.pairs())):
            return np.arange(len(rows))  # or a user would lose a whole condition
        return rows.item


class Ratings(Feedback):
    name = label = "ratings"
    graded = True
    defaults: ClassVar = Feedback.defaults | {"likelihood": "normal"}

    def check_repeats(self, rows: Rows, read: "Interactions") -> None:
        if (keep := self.kept(rows)).all():
            return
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


class Clicks(Feedback):
    """Each row is a trial of its own, and the same one is often tried again."""

    name = label = "clicks"
    timed, lists, overlap = False, False, 0.9
    defaults: ClassVar = Feedback.defaults | {"likelihood": "bernoulli"}

    def check(self, read: "Interactions") -> None:
        other = (read.response != 0) & (read.response != 1)
        refuse(read.frame, read.roles["response"], other, "is {}, but a click is 0 or 1")

    def kept(self, rows: Rows) -> np.ndarray:
        return np.ones(len(rows), bool)


class BinaryTrials(Clicks):
    name, label = "binary trials", "trials"
    trials, overlap = True, 1.0


class Trials(Feedback):
    """Trials whose response is a level or a measurement. Each one counts."""

    name = label = "trials"
    trials, graded, timed, lists, overlap = True, True, False, False, 1.0
    defaults: ClassVar = Ratings.defaults

    def kept(self, rows: Rows) -> np.ndarray:
        return np.ones(len(rows), bool)


class Implicit(Feedback):
    name, label = "choices", "implicit feedback"
    responds, protocol = False, "leave-one-out"
    defaults: ClassVar = Feedback.defaults | {
        "k": 64,
        "max_gated": 48,
        "likelihood": "softmax",
    }
    kl_weight, epochs, most_in_batch = 0.5, 20, 1 << 13

    def totalled(self, rows: Rows) -> Rows:
        """Each has the sum of its repeats' weights."""
        if rows.weight is None:
            return rows
        totals = pd.Series(rows.weight).groupby(self.keys(rows)).transform("sum")
        return replace(rows, weight=totals.to_numpy())

    def spare(self, rows: Rows) -> Rows | None:
        """Every row of the pairs that have several. They count if the log comes to repeat."""
        several = pd.Series(rows.pairs()).duplicated(keep=False).to_numpy()
        return rows.where(several) if several.any() and not _counted(rows) else None

    def held_together(self, rows: Rows) -> np.ndarray:
        return rows.item

    def settled(self, rows: Rows) -> Feedback:
        if _counted(rows):
            return self
        counts = np.unique(rows.pairs()[REPEATED.kept(rows)], return_counts=True)[1]
        copied = rows.time is None and counts.min() == counts.max()  # as by joining a table twice
        return self if copied or len(counts) > (1 - LEAST_REPEATS) * counts.sum() else REPEATED


def _hashed(values: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(values).view(np.int64)


def _counted(rows: Rows) -> bool:
    """Weights with no times are counts, which say all that repeated rows would."""
    return rows.time is None and rows.weight is not None


class Repeated(Implicit):
    """A log in which users come back to items. Each row counts, but for those of one moment."""

    name, label = "repeats", "a log that repeats"
    repeats, overlap, most_in_batch = True, 0.9, 1 << 15
    protocol = "random"  # a user has too many claims for two of their items to judge
    defaults: ClassVar = Implicit.defaults | {"k": 16}

    def keys(self, rows: Rows) -> np.ndarray:
        if rows.time is None:
            return rows.pairs()
        return rows.pairs() + _hashed(rows.time)

    def pause(self, rows: Rows) -> float:
        return rows.pause()

    def kept(self, rows: Rows) -> np.ndarray:
        return np.ones(len(rows), bool) if rows.time is None else super().kept(rows)

    def totalled(self, rows: Rows) -> Rows:
        return rows if rows.time is None else super().totalled(rows)

    def spare(self, rows: Rows) -> None:
        return None

    def check_repeats(self, rows: Rows, read: "Interactions") -> None:
        """Later rows with no times are one occasion, in which an item counts once."""
        if read.time is not None and rows.time is None:
            again = pd.Series(rows.pairs()).duplicated().to_numpy()
            advice = f"; the model orders its rows by a column {read.time!r}, so give these one"
            refuse(read.frame, read.roles["item"], again, "is {} again for this user", advice)


class ChoiceSets(Clicks):
    """Each row is an alternative, which was chosen or not. `offers.py` reads them."""

    name, label = "sets", "choice sets"
    in_sets, kl_weight = True, 1.0
    defaults: ClassVar = Feedback.defaults | {
        "k": 8,
        "max_gated": 64,
        "likelihood": "logit",
        "slab": "attendance",
    }

    def kept(self, rows: Rows) -> np.ndarray:
        """A set is a copy of an earlier one if it has its name, its offers and its choice."""
        if rows.label is None or rows.choice is None or not len(rows):
            return super().kept(rows)
        sets = pd.Series(rows.choice).groupby(rows.keys() + _hashed(rows.label))
        return rows.choice == sets.transform("first").to_numpy()

    def held_together(self, rows: Rows) -> np.ndarray:
        return np.asarray(rows.choice)


class Offers(NamedTuple):
    """How a table's rows fall into sets. "None" options are taken out of it, and noted here."""

    choice: np.ndarray  # (rows,) the set of each, numbered in the table's order
    line: np.ndarray  # (rows,) its position in the table as it was given
    declinable: np.ndarray  # (sets,) whether each has a "none" option
    declined: np.ndarray  # (sets,) whether that was chosen
    none_line: np.ndarray  # (sets,) its position, or −1 if it was not written
    label: np.ndarray  # (sets,) as in `Rows`

    def arranged(self, rows: Rows, none_item: int) -> Rows:
        """Set by set, each followed by its "none" option, which has only the last feature."""
        (sets,), width = self.declinable.nonzero(), rows.context.shape[1]
        member = np.zeros(len(self.declinable), int)  # a row of each set
        member[self.choice] = np.arange(len(rows))
        ones = np.ones(len(sets), np.float32), np.full(len(sets), width - 1)
        marks = sparse.csr_array((*ones, np.arange(len(sets) + 1)), (len(sets), width))
        order = np.argsort(np.append(self.choice, sets), kind="stable")
        response = None if rows.response is None else np.append(rows.response, self.declined[sets])
        choice = np.append(self.choice, sets)[order]
        return Rows(
            rows.user[member[choice]],
            np.append(rows.item, np.full(len(sets), none_item))[order],
            None if response is None else response[order],
            sparse.vstack([rows.context, marks], "csr")[order],
            weight=None if rows.weight is None else rows.weight[member[choice]],
            choice=choice,
            label=self.label[choice],
            line=np.append(self.line, self.none_line[sets])[order],
        )


RATINGS, CLICKS, CHOICE_SETS = Ratings(), Clicks(), ChoiceSets()
IMPLICIT, REPEATED = Implicit(), Repeated()
AS_TRIALS: dict[Feedback, Feedback] = {RATINGS: Trials(), CLICKS: BinaryTrials()}
FEEDBACK = {
    x.name: x for x in (RATINGS, CLICKS, CHOICE_SETS, IMPLICIT, REPEATED, *AS_TRIALS.values())
}

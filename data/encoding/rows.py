"""Encoded rows, and the rule for rows that repeat."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bpfis.data.encoding.interactions import Interactions
from bpfis.data.errors import warn


@dataclass(frozen=True)
class Rows:
    user: np.ndarray  # (rows,) int64 codes; -1 for an unknown user, only from Encoding.pairs
    item: np.ndarray  # likewise
    response: np.ndarray | None  # float64, in the user's units; None if implicit, and for pairs
    context: csr_array  # (rows, features) float32, with sorted indices
    time: np.ndarray | None = None  # float64; seconds, where `is_clock`
    weight: np.ndarray | None = None  # above 0

    def __len__(self) -> int:
        return len(self.user)

    def where(self, keep: np.ndarray) -> Self:
        """The rows that the mask `keep` marks."""
        if keep.all():
            return self
        user = self.user[keep]
        parts = (self.response, self.time, self.weight)
        response, time, weight = (None if part is None else part[keep] for part in parts)
        if self.context.nnz:
            context = self.context[np.flatnonzero(keep)]
        else:
            context = csr_array((len(user), self.context.shape[1]), dtype=np.float32)
        return type(self)(user, self.item[keep], response, context, time, weight)

    def totalled(self) -> Self:
        """Choices that repeat, each with the latest of their times and the sum of their weights."""
        totals = {
            name: pd.Series(values).groupby(self.keys()).transform(how).to_numpy()
            for name, how in (("time", "max"), ("weight", "sum"))
            if self.response is None and (values := getattr(self, name)) is not None
        }
        return replace(self, **totals)

    def keys(self) -> np.ndarray:
        """A number for each row, shared by the rows with the same user, item and context."""
        keys = np.left_shift(self.user, 32, dtype=np.int64)
        keys += self.item
        if self.context.nnz:
            keys += _fingerprints(self.context).view(np.int64)
        return keys


def repeats(rows: Rows, feedback: str) -> np.ndarray:
    """A mask of the rows to keep: the last of those with the same user, item and context.

    Clicks are all kept, because each is a trial of its own.
    """
    keep = np.ones(len(rows), bool)
    if feedback != "clicks":
        # Most tables have no repeats, and a plain sort shows that in the least time and memory.
        keys = rows.keys()
        keys.sort()
        if (same := keys[1:] == keys[:-1]).any():
            keep[np.argsort(rows.keys(), kind="stable")[:-1][same]] = False
    return keep


def without_repeats(rows: Rows, read: Interactions) -> Rows:
    """`repeats` applied, with the rows' times, if any, deciding between two ratings."""
    keep = repeats(rows, read.feedback)
    if keep.all():
        return rows
    if read.feedback != "ratings":
        return rows.totalled().where(keep)
    keys = pd.Series(rows.keys())
    tied = np.flatnonzero(keys.isin(keys[~keep]))
    table = pd.DataFrame({"key": keys[tied], "rating": np.asarray(rows.response)[tied], "time": 0})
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


def _fingerprints(matrix: csr_array) -> np.ndarray:
    """A 64-bit hash of each row: the sum of its entries, each mixed as in SplitMix64."""
    entry = matrix.indices.astype(np.uint64) << np.uint64(32)
    entry |= matrix.data.astype(np.float32).view(np.uint32)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        entry ^= entry >> np.uint64(shift)
        entry *= np.uint64(factor)
    return np.diff(np.append(np.uint64(0), np.cumsum(entry))[matrix.indptr])

"""Encoded rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, vstack

from bpfis.data.cells.dates import is_clock

PAUSE = 120.0  # seconds, at most, between the rows of one basket


@dataclass(frozen=True)
class Rows:
    user: np.ndarray  # (rows,) int64 codes; -1 for an unknown user, only from Encoding.pairs
    item: np.ndarray  # likewise
    response: np.ndarray | None  # float64, in the user's units; None if implicit, and for pairs
    context: csr_array  # (rows, features) float32, with sorted indices
    time: np.ndarray | None = None  # float64; seconds, where `is_clock`
    weight: np.ndarray | None = None  # above 0
    choice: np.ndarray | None = None  # its choice set, whose rows are neighbours
    line: np.ndarray | None = None  # if they were put in sets: its position in the table, or −1
    label: np.ndarray | None = None  # int64: a hash of what the table calls its choice set

    def __len__(self) -> int:
        return len(self.user)

    def where(self, keep: np.ndarray) -> Self:
        """The rows that the mask `keep` marks."""
        if keep.all():
            return self
        user = self.user[keep]
        parts = (self.response, self.time, self.weight, self.choice, self.line, self.label)
        response, *rest = (None if part is None else part[keep] for part in parts)
        if self.context.nnz:
            context = self.context[np.flatnonzero(keep)]
        else:
            context = csr_array((len(user), self.context.shape[1]), dtype=np.float32)
        return type(self)(user, self.item[keep], response, context, *rest)

    def then(self, other: Self) -> Self:
        """These choices from the catalogue, followed by the other's."""
        user, item, time, weight = (
            None if (mine := getattr(self, name)) is None else np.append(mine, getattr(other, name))
            for name in ("user", "item", "time", "weight")
        )
        assert user is not None and item is not None
        context = vstack([self.context, other.context], "csr")
        return type(self)(user, item, None, context, time, weight)

    def gathered(self, pause: float) -> Self:
        """A user's rows with no longer a `pause` between them all get the time of the last."""
        if not pause or self.time is None or not len(self):
            return self
        order = np.lexsort((self.time, self.user))
        time, found = self.time[order], np.empty_like(self.time)
        ends = np.append((np.diff(self.user[order]) != 0) | (np.diff(time) > pause), True)
        found[order] = time[ends][ends.cumsum() - ends]
        return replace(self, time=found)

    def pause(self) -> float:
        """`PAUSE` if rows come in bursts in which items seldom recur, as at a till; or else 0."""
        if self.time is None or not is_clock(self.time.max()):
            return 0.0
        rows = pd.DataFrame({"user": self.user, "item": self.item, "time": self.time})
        baskets = rows.assign(time=self.gathered(PAUSE).time)
        before, after = (len(x[["user", "time"]].drop_duplicates()) for x in (rows, baskets))
        if not 2 * rows["user"].nunique() <= after <= 2 / 3 * before:
            return 0.0
        return PAUSE * bool(baskets.duplicated().mean() - rows.duplicated().mean() <= 0.1)

    def pairs(self) -> np.ndarray:
        """A number for each row, shared by the rows with the same user and item."""
        keys = np.left_shift(self.user, 32, dtype=np.int64)
        keys += self.item
        return keys

    def keys(self) -> np.ndarray:
        """A number for each row, shared by the rows with the same user, item and context.

        The rows of a choice set have one number, which follows from them all and from the choice.
        """
        keys = self.pairs()
        if self.context.nnz:
            keys += _fingerprints(self.context).view(np.int64)
        if self.choice is not None and self.response is not None and len(self):
            keys *= 1 + 2 * self.response.astype(np.int64)
            (first,) = np.diff(self.choice, prepend=-1).nonzero()
            keys = np.add.reduceat(keys, first).repeat(np.diff(first, append=len(self)))
        return keys


def _fingerprints(matrix: csr_array) -> np.ndarray:
    """A 64-bit hash of each row: the sum of its entries, each mixed as in SplitMix64."""
    entry = matrix.indices.astype(np.uint64) << np.uint64(32)
    entry |= matrix.data.astype(np.float32).view(np.uint32)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        entry ^= entry >> np.uint64(shift)
        entry *= np.uint64(factor)
    return np.diff(np.append(np.uint64(0), np.cumsum(entry))[matrix.indptr])

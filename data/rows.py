"""Encoded rows, and the rule for rows that repeat."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array


@dataclass(frozen=True)
class Rows:
    user: np.ndarray  # (rows,) int64 codes; -1 for an unknown user, only from Encoding.pairs
    item: np.ndarray  # likewise
    response: np.ndarray | None  # float64, in the user's units; None if implicit, and for pairs
    context: csr_array  # (rows, features) float32, with sorted indices

    def __len__(self) -> int:
        return len(self.user)

    def where(self, keep: np.ndarray) -> Self:
        """The rows that the mask `keep` marks."""
        if keep.all():
            return self
        user = self.user[keep]
        response = None if self.response is None else self.response[keep]
        if self.context.nnz:
            context = self.context[np.flatnonzero(keep)]
        else:
            context = csr_array((len(user), self.context.shape[1]), dtype=np.float32)
        return type(self)(user, self.item[keep], response, context)


def repeats(rows: Rows, feedback: str) -> np.ndarray:
    """A mask of the rows to keep: the last of those with the same user, item and context.

    Clicks are all kept, because each is a trial of its own.
    """
    keep = np.ones(len(rows), bool)
    if feedback == "clicks" or len(rows) < 2:
        return keep
    # Most tables have no repeats, and a plain sort shows that in the least time and memory.
    pair = _pair_keys(rows)
    pair.sort()
    same = pair[1:] == pair[:-1]
    del pair
    if not same.any():
        return keep
    order = np.argsort(_pair_keys(rows), kind="stable")
    if rows.context.nnz:
        tied = np.append(same, False) | np.append(False, same)
        order, group = order[tied], np.cumsum(np.append(True, ~same))[tied]
        context = _fingerprints(rows.context[order])
        again = np.lexsort((context, group))
        order, group, context = order[again], group[again], context[again]
        same = (group[1:] == group[:-1]) & (context[1:] == context[:-1])
    keep[order[:-1][same]] = False
    return keep


def _pair_keys(rows: Rows) -> np.ndarray:
    keys = np.multiply(rows.user, int(rows.item.max()) + 2, dtype=np.int64)
    keys += rows.item
    return keys


def _fingerprints(matrix: csr_array) -> np.ndarray:
    """A 64-bit hash of each row: the sum of its entries, each mixed as in SplitMix64."""
    entry = matrix.indices.astype(np.uint64) << np.uint64(32)
    entry |= matrix.data.astype(np.float32).view(np.uint32)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        entry ^= entry >> np.uint64(shift)
        entry *= np.uint64(factor)
    return np.diff(np.append(np.uint64(0), np.cumsum(entry))[matrix.indptr])

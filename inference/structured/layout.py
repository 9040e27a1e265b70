"""Users side by side, so that one batched product or factorisation serves them all."""

from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.model.sparse.batch import CELLS, Batch
from bpfis.model.sparse.matrix import Sparse, order_by, take

# Rows of padding that cost about as much as a further block does. A GPU gets through a million
# rows while the host launches one block's kernels.
SPARE_ROWS, DEVICE_SPARE_ROWS = 4096, 2**20


def blocks_of(counts: Tensor, size: int) -> list[Tensor]:
    """Sorted users, in blocks of at most about `size` rows. counts: (users,) the rows of each.

    A block pads its users to one length, so they are grouped by their numbers of rows.
    """
    ranked, order = counts.cpu().sort(descending=True, stable=True)
    blocks, start, spare = [], 0, SPARE_ROWS if counts.is_cpu else DEVICE_SPARE_ROWS
    while start < len(ranked):
        run = ranked[start : start + max(size // max(int(ranked[start]), 1), 1)]
        padding = (run[0] - run).cumsum(0)
        stop = start + int((padding <= torch.clamp(run.cumsum(0) // 8, min=spare)).sum())
        blocks.append(order[start:stop].sort().values.to(counts.device))
        start = stop
    return blocks


@dataclass(frozen=True, eq=False)
class Padding:
    """Things that lie user by user, as a (users, most) rectangle."""

    source: Tensor  # (users, most) a thing for each spot
    real: Tensor  # (users, most) 1, or 0 for a spot that only pads
    place: Tensor  # (things,) the spot of each

    @classmethod
    def of(cls, owner: Tensor, users: int) -> "Padding":
        """owner: (things,), sorted."""
        counts = owner.bincount(minlength=users)
        spots = torch.arange(int(counts.max()), device=owner.device)
        real = spots < counts[:, None]
        source = ((counts.cumsum(0) - counts)[:, None] + spots) * real
        return cls(source.int(), real.float(), real.flatten().nonzero()[:, 0].int())

    def padded(self, x: Tensor) -> Tensor:
        """(things, chains, width) -> (users, chains, most, width). Spare spots hold anything."""
        return take(x, self.source.flatten()).view(*self.source.shape, *x.shape[1:]).transpose(1, 2)

    def flat(self, x: Tensor) -> Tensor:
        """The inverse of `padded`."""
        return take(x.transpose(1, 2).flatten(0, 1), self.place)


class CellList:
    """A batch's cells of all orders as one list, the features' first."""

    def __init__(self, batch: Batch, support: Tensor) -> None:
        """support: (cells,). Where a user has too many cells on, the best supported are held."""
        users = batch.keys["users"]
        owners = [
            torch.searchsorted(users, batch.keys[CELLS[order]] // batch.features**order)
            for order in batch.cells
        ]
        self.sizes, self.owner = [len(x) for x in owners], torch.cat(owners).int()
        self.features = Padding.of(owners[0], len(users))
        self.order = order_by(self.owner, -support).int()
        self.rank = self.order.argsort().int()
        counts = self.owner.bincount(minlength=len(users))
        self.bounds = torch.stack([counts.cumsum(0) - counts, counts.cumsum(0)]).int()

    def slots(self, on: Tensor) -> tuple[Tensor, Tensor]:
        """For each cell, how many better supported ones its user has on; and each user's total."""
        running = pad(take(on, self.order), (0, 0, 1, 0)).cumsum(0)
        first, last = (take(running, bound) for bound in self.bounds)
        return take(running, self.rank) - take(first, self.owner), last - first


class RowLayout(CellList):
    """And the rows that have them, by user."""

    def __init__(self, batch: Batch) -> None:
        each = [cells.entries for cells in batch.cells.values()]
        starts = [0, *accumulate(entries.width for entries in each)]
        shifted = (
            x.renumbered(x.columns + n, starts[-1]) for x, n in zip(each, starts, strict=False)
        )
        self.entries: Sparse = reduce(Sparse.joined, shifted)  # (rows, cells)
        self.cells, self.of_features = self.entries.T, each[0].T
        self.squares = self.entries.power(2), self.cells.power(2)
        self.repeats = (
            1 - 1 / self.cells.lengths.clamp_min(1)[:, None]
        )  # all rows but one, as a share
        self.user = batch.entries("users")
        self.rows = Padding.of(self.user.columns.long(), self.user.width)
        super().__init__(batch, self.cells.lengths)

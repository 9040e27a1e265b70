"""Sittings: the rows that one user gave within one day, or within some minutes.

A sitting's key is `(user 2³² + window) 4 + width`, where `width` numbers the window's length.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.model.sparse.matrix import Sparse, spans

WIDTHS = 4  # the most
USER = WIDTHS << 32


@dataclass(frozen=True, eq=False)
class Sittings:
    seconds: tuple[float, ...]  # the windows' lengths
    user: Tensor  # (rows,) of the data, sorted
    time: Tensor  # (rows,)

    def keys(self, user: Tensor, time: Tensor) -> Tensor:
        """(rows, widths)"""
        windows = (
            (time / length).floor().long() % 2**32 * WIDTHS + width
            for width, length in enumerate(self.seconds)
        )
        return torch.stack(list(windows), 1) + user[:, None] * USER

    def described(self, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each key's user, and its window's start and length in seconds."""
        length = torch.tensor(self.seconds, dtype=torch.float64, device=keys.device)[keys % WIDTHS]
        return keys // USER, (keys % USER // WIDTHS).int() * length, length

    def of_rows(self, user: Tensor, time: Tensor) -> tuple[Tensor, Sparse]:
        """The keys that some rows touch, and a (rows, keys) matrix."""
        keys, column = self.keys(user, time).unique(return_inverse=True)
        starts = torch.arange(len(user) + 1, device=user.device) * len(self.seconds)
        return keys, Sparse(starts.int(), column.flatten().int(), None, len(keys))

    def usual(self, user: Tensor) -> tuple[Tensor, Sparse]:
        """The same for rows with no time, which get the mean over their user's own rows."""
        users, place = user.unique(return_inverse=True)
        first = torch.searchsorted(self.user, users)
        lengths = torch.searchsorted(self.user, users, right=True) - first
        row = spans(first, lengths)[1]
        keys, rows = self.keys(self.user[row], self.time[row]).unique(return_counts=True)
        owner, each = torch.searchsorted(users, keys // USER), torch.arange(len(keys)).to(keys)
        shares = Sparse.from_entries(owner, each, rows / lengths[owner], (len(users), len(keys)))
        return keys, shares.take(place)

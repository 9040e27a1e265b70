"""The order in which a kernel of tensors visits the keys of a table.

Keys that share no row are independent given the rest, so they can be redrawn at once. A schedule
colours the keys accordingly, and lays out each colour's entries side by side.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from bpfis.inference.mcmc.target import Target
from bpfis.model.sparse.matrix import Sparse, take


def colours(entries: Sparse) -> Tensor:
    """Colour the columns of `entries` so that no row holds two of one colour.

    In each round, a column takes the round's colour if it outranks all the uncoloured columns
    that it meets (Jones and Plassmann). Busy columns go first, which keeps the colours few.
    """
    row, column = entries.rows.long(), entries.columns.long()
    each = torch.arange(entries.width)
    if entries.picks:
        return torch.zeros_like(each)
    scrambled = each * 2654435761 % 2**32
    rank = (column.bincount(minlength=entries.width) * 2**32 + scrambled).index_select(0, column)
    colour, rounds = torch.zeros_like(each), 0
    top = row.new_empty(len(entries))
    while len(row):
        top.scatter_reduce_(0, row, rank, "amax", include_self=False)
        beaten = colour.new_zeros(entries.width).index_add_(
            0, column, top.index_select(0, row) - rank
        )
        waiting = beaten.index_select(0, column).nonzero()[:, 0]
        row, column, rank = (part.index_select(0, waiting) for part in (row, column, rank))
        rounds += 1
        colour.index_fill_(0, column, rounds)
    return colour


@dataclass(frozen=True, eq=False)
class Colour:
    number: int
    keys: slice  # of the schedule's order
    entries: slice  # of the schedule's
    key: Sparse  # (entries, the colour's keys)
    total: Sparse  # its transpose


@dataclass(frozen=True, eq=False)
class Links:
    """The cells of one order that a colour's keys are members of, each seen from that member."""

    cell: Tensor  # (links,)
    others: tuple[Tensor, ...]  # (links,) for each other member, its place in the order
    entries: Sparse  # (the colour's entries, links), holding the product of the features' values


class Schedule:
    """A table's keys sorted by colour, and their entries sorted by key."""

    def __init__(self, entries: Sparse) -> None:
        """entries: (rows, keys)"""
        self.rows, colour = len(entries), colours(entries)
        self.order = colour.argsort(stable=True)
        self.rank = self.order.argsort()
        rank, self.entry = take(self.rank.int(), entries.columns).sort(stable=True)
        self.row, self.key = take(entries.rows, self.entry).long(), take(self.order, rank)
        self.value = None if entries.values is None else take(entries.values, self.entry)[:, None]

        each = torch.arange(max(entries.width, len(rank)) + 1)
        starts = torch.searchsorted(rank, each[: entries.width + 1].int(), out_int32=True)
        self.edges = (colour + 1).bincount(minlength=1).cumsum(0).unique()
        firsts, self.starts = self.edges.tolist(), starts[self.edges].tolist()
        self.colours = []
        for number, (first, last) in enumerate(pairwise(firsts)):
            span, size = slice(*self.starts[number : number + 2]), last - first
            count = span.stop - span.start
            key = Sparse.pick(rank[span] - first, size)
            total = Sparse(starts[first : last + 1] - span.start, each[:count].int(), None, count)
            self.colours.append(Colour(number, slice(first, last), span, key, total))

    def links(self, members: Tensor, entries: Sparse) -> list[Links]:
        """For each colour. members: (order, cells) keys; entries: (rows, cells)."""
        order, count = members.shape
        members = self.rank[members]
        rank, by_rank = members.flatten().sort(stable=True)
        others = [members.roll(shift, 0).flatten()[by_rank] for shift in range(1, order)]
        wanted = members[:, entries.columns] * self.rows + entries.rows
        entry = torch.searchsorted(self.rank[self.key] * self.rows + self.row, wanted).flatten()
        roles = torch.arange(order)[:, None]
        link = by_rank.argsort()[roles * count + entries.columns].flatten()
        values = None if entries.values is None else entries.values.repeat(order)
        whole = Sparse.from_entries(entry, link, values, (len(self.row), len(rank)))

        firsts = torch.searchsorted(rank, self.edges).tolist()
        bounds, found = whole.starts[self.starts].tolist(), []
        for c, colour in enumerate(self.colours):
            span, part = slice(*firsts[c : c + 2]), slice(*bounds[c : c + 2])
            matrix = Sparse(
                whole.starts[colour.entries.start : colour.entries.stop + 1] - part.start,
                whole.columns[part] - span.start,
                None if whole.values is None else whole.values[part],
                span.stop - span.start,
            )
            cell = by_rank[span] % max(count, 1)
            found.append(Links(cell, tuple(other[span] for other in others), matrix))
        return found


def schedule_of(target: Target, space: str) -> Schedule:
    return target.once(("schedule", space), lambda: Schedule(target.batch.entries(space)))

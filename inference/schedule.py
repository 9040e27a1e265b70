"""The order in which a Gibbs sweep visits selections.

Selections that share no row are independent given the rest, so they can be redrawn at once. A
schedule colours the selections accordingly, and lays out each colour's entries side by side.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.model.batch import Terms
from bpfis.model.matrix import Sparse


def colours(entries: Sparse) -> Tensor:
    """Colour the columns of `entries` so that no row holds two of one colour.

    In each round, a column takes the round's colour if it outranks all the uncoloured columns
    that it meets (Jones and Plassmann). Busy columns go first, which keeps the colours few.
    """
    row, column = entries.rows.long(), entries.columns.long()
    each = torch.arange(entries.width, device=row.device)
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
class Links:
    """The terms of one order that a colour's gates are parents of."""

    span: slice  # of the schedule's links
    others: tuple[Tensor, ...]  # (links,) for each other parent, its place in the schedule
    entries: Sparse  # (the colour's entries, links)


@dataclass(frozen=True, eq=False)
class Colour:
    variables: slice  # of the schedule's order
    entries: slice
    row: Tensor  # (entries,)
    variable: Tensor  # (entries,) counted from the colour's first
    total: Sparse  # (variables, entries)
    links: dict[int, Links]


class Schedule:
    """Variables sorted by colour, and their entries sorted by variable."""

    def __init__(
        self, entries: Sparse, colour: Tensor | None = None, terms: dict[int, Terms] | None = None
    ) -> None:
        """entries: (rows, variables). Give `terms` when the variables are their parents."""
        colour = colours(entries) if colour is None else colour
        self.order = colour.argsort(stable=True)
        self.place = self.order.argsort()
        rank = self.place.index_select(0, entries.columns)
        by_variable = entries.renumbered(rank, entries.width).T
        self.row, self.variable = by_variable.columns.long(), by_variable.rows.long()
        self.value = by_variable.weights[:, None]
        self.total = Sparse(by_variable.starts, _count(len(self.row), rank), None, len(self.row))

        edges = torch.nn.functional.pad(colour.bincount().cumsum(0), (1, 0))
        firsts, starts = edges.tolist(), by_variable.starts[edges].tolist()
        self.link_term: dict[int, Tensor] = {}
        links = {
            order: self._links(order, of_order, edges, starts)
            for order, of_order in (terms or {}).items()
        }
        self.colours = [
            Colour(
                slice(first, last),
                slice(start, stop),
                self.row[start:stop],
                self.variable[start:stop] - first,
                Sparse(
                    by_variable.starts[first : last + 1] - start,
                    self.total.columns[: stop - start],
                    None,
                    stop - start,
                ),
                {order: found[c] for order, found in links.items() if found[c].entries.entries},
            )
            for c, (first, last, start, stop) in enumerate(
                zip(firsts, firsts[1:], starts, starts[1:], strict=False)
            )
        ]

    def _links(self, order: int, terms: Terms, edges: Tensor, starts: list[int]) -> list[Links]:
        """A link is a term seen from one of its parents."""
        parents, count, rows = self.place[terms.parents], len(terms.set_of), len(terms.entries)
        parent, by_parent = parents.flatten().sort(stable=True)
        self.link_term[order] = by_parent % max(count, 1)
        others = [parents.roll(shift, 0).flatten()[by_parent] for shift in range(1, order)]

        term, roles = terms.entries.columns, torch.arange(order, device=parent.device)[:, None]
        wanted = parents[:, term] * rows + terms.entries.rows
        entry = torch.searchsorted(self.variable * rows + self.row, wanted).flatten()
        link = by_parent.argsort()[roles * count + term].flatten()
        values = None if terms.entries.values is None else terms.entries.values.repeat(order)
        whole = Sparse.from_entries(entry, link, values, (len(self.row), len(parent)))

        firsts, bounds = torch.searchsorted(parent, edges).tolist(), whole.starts[starts].tolist()
        found = []
        for c in range(len(starts) - 1):
            span, part = slice(firsts[c], firsts[c + 1]), slice(bounds[c], bounds[c + 1])
            matrix = Sparse(
                whole.starts[starts[c] : starts[c + 1] + 1] - part.start,
                whole.columns[part] - span.start,
                None if whole.values is None else whole.values[part],
                span.stop - span.start,
            )
            found.append(Links(span, tuple(other[span] for other in others), matrix))
        return found


def _count(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=like.device)

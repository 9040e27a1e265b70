"""The cells that a set of rows touches, laid out as sparse matrices.

Every table of the model belongs to a space, whose keys are sorted integers. With G gated features:

| space                           | key                                                   |
|---------------------------------|-------------------------------------------------------|
| users, items, sides             | the code                                              |
| sittings                        | see `sittings.py`                                     |
| features, pairs, triples        | f;  f G + g;  f G² + g G + h,  with f < g < h         |
| cells, pair_cells, triple_cells | owner G + f;  owner G² + pair;  owner G³ + triple     |

A cell is one owner's copy of a set of features, and an owner is usually one user. A batch lists
the keys that it touches, and numbers everything by position in those lists.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor

from bpfis.model.sparse.attributes import Attributes
from bpfis.model.sparse.design import Design, Observations, set_members
from bpfis.model.sparse.matrix import Sparse, take

# By order: the space of the sets, and that of their cells.
SETS = {1: "features", 2: "pairs", 3: "triples"}
CELLS = {1: "cells", 2: "pair_cells", 3: "triple_cells"}
ORDER = {space: order for spaces in (SETS, CELLS) for order, space in spaces.items()}
PERSONAL = ("users", "sittings", *CELLS.values())  # the spaces that belong to users
Keys = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class CellsOfOrder:
    """The cells of one order."""

    entries: Sparse  # (rows, cells), holding the product of the features' values
    parents: Tensor  # (order, cells) the first-order cells that each is made of
    set_of: Tensor  # (cells,)


@dataclass(frozen=True, eq=False)
class Scored:
    """What rows and grids have in common. A query is a user in a context."""

    keys: Keys
    # "users" and "user_sides", each (queries, keys); "item_sides", (items, keys); and where rows
    # have no times, "sittings", (queries, keys)
    sums: dict[str, Sparse]
    members: dict[int, Tensor]  # order: (order, sets) the features of each listed set


@dataclass(frozen=True, eq=False)
class Batch(Scored):
    """Rows of any kind."""

    query: Sparse  # (rows, queries)
    item: Sparse  # (rows, items)
    cells: dict[int, CellsOfOrder]
    features: int  # G
    response: Tensor | None
    exposure: Tensor | None
    sets: Sparse | None = None  # (rows, choice sets)
    attributes: Attributes | None = None
    _entries: dict[str, Sparse] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.item)

    def entries(self, name: str) -> Sparse:
        """(rows, keys): the keys of a space, or of one of `sums`, that each row touches."""
        if name in CELLS.values():
            return self.cells[ORDER[name]].entries
        if name in ("queries", "items"):
            return self.item if name == "items" else self.query
        if name not in self._entries:
            if name in SETS.values():
                cells = self.cells[ORDER[name]]
                sets = take(cells.set_of, cells.entries.columns)
                matrix = cells.entries.renumbered(sets, len(self.keys[name]))
            elif name == "users":
                user = take(self.sums[name].columns, self.query.columns)
                matrix = Sparse.pick(user, len(self.keys[name]))
            else:
                outer = self.item if name == "item_sides" else self.query
                matrix = self.sums[name].take(outer.columns.long())
            self._entries[name] = matrix
        return self._entries[name]

    @cached_property
    def cell_user(self) -> Sparse:
        """(cells, users), where each user owns their selections."""
        user = torch.searchsorted(self.keys["users"], self.keys["cells"] // self.features)
        return Sparse.pick(user, len(self.keys["users"]))

    def own(self, table: Tensor, order: int) -> Tensor:
        """A table by cell, as scoring wants it."""
        return table

    def shared(self, table: Tensor, order: int) -> Tensor:
        """A table by set, as one by cell."""
        return take(table, self.cells[order].set_of)

    def parents(self, order: int) -> Tensor:
        return self.cells[order].parents


@dataclass(frozen=True, eq=False)
class Grid(Scored):
    """Every query against every item. Each owner has a cell for every set in the catalogue.

    Cells are scored as (sets, queries) tables, so what is written for a batch serves here too.
    """

    query_owner: Tensor  # (queries,)
    owners: int
    item_sets: dict[int, Sparse]  # order: (items, sets)
    # By order, where sets can hold a feature of the context: (sets, queries) its value, or else 1.
    contexts: dict[int, Tensor]

    def own(self, table: Tensor, order: int) -> Tensor:
        by_owner = table.reshape(self.owners, self.item_sets[order].width, *table.shape[1:])
        return take(by_owner, self.query_owner).transpose(0, 1).contiguous()

    def shared(self, table: Tensor, order: int) -> Tensor:
        return table[:, None]

    def parents(self, order: int) -> Tensor:
        return self.members[order]

    def rows(
        self,
        query: Tensor,
        item: Tensor,
        response: Tensor | None = None,
        exposure: Tensor | None = None,
    ) -> Batch:
        """Some of the grid's (query, item) places, as a batch over the same keys."""
        owner, features, cells = self.query_owner[query], len(self.keys["features"]), {}
        each = torch.arange(self.owners, device=query.device)[:, None]
        for order, of_items in self.item_sets.items():
            taken, sets = of_items.take(item), of_items.width
            if order in self.contexts:
                values = taken.weights * self.contexts[order][taken.columns, query[taken.rows]]
                taken = replace(taken, values=values)
            cells[order] = CellsOfOrder(
                taken.renumbered(owner[taken.rows] * sets + taken.columns, self.owners * sets),
                (each * features + self.members[order][:, None]).flatten(1),
                torch.arange(sets, device=query.device).repeat(self.owners),
            )
        picks = (
            Sparse.pick(query, len(self.query_owner)),
            Sparse.pick(item, len(self.keys["items"])),
        )
        scored, size = (self.keys, self.sums, self.members), max(features, 1)
        return Batch(*scored, picks[0], picks[1], cells, size, response, exposure, picks[0])


@dataclass(frozen=True, eq=False)
class Choices(Grid):
    """A grid in which each query chose some of the items."""

    chosen: Tensor  # (choices,) flat positions in the (items, queries) grid
    counts: Tensor  # (queries,)
    exposure: Tensor  # (items,) log of how many items each stands for


def make_batch(
    design: Design, rows: Observations, orders: range, whole_users: Tensor | None = None
) -> Batch:
    """Lay out `rows`, listing the cells of features and of the given higher orders.

    `whole_users` (sorted, and including the rows') get a cell for every feature, touched or not.
    """
    users = rows.user.unique() if whole_users is None else whole_users
    whole_users = users if design.attributes else whole_users
    user = torch.searchsorted(users, rows.user)
    items, item = rows.item.unique(return_inverse=True)
    if rows.choice is not None and rows.exposure is not None:
        query = rows.choice
    elif rows.side.entries:
        query = torch.arange(len(rows), device=user.device)
    else:
        query = user.unique(return_inverse=True)[1]
    queries = int(query.max()) + 1 if len(rows) else 0
    example = query.new_empty(queries).scatter_(0, query, torch.arange(len(rows)).to(query))
    user_side = design.user_side.take(rows.user[example]).joined(rows.side.take(example))
    item_side = design.item_side.take(items)
    sides, side = torch.cat([user_side.columns, item_side.columns]).unique(return_inverse=True)
    keys = {"users": users, "items": items, "sides": sides.long()}
    sums = {
        "users": Sparse.pick(user[example], len(users)),
        "user_sides": user_side.renumbered(side[: user_side.entries], len(sides)),
        "item_sides": item_side.renumbered(side[user_side.entries :], len(sides)),
    }

    size, cells, members = max(design.features, 1), {}, {}
    owners, owner = design.owners(users).unique(return_inverse=True)
    # Where features follow from the items alone, their sets are found once for each item.
    by_item = not (rows.gated.entries or design.user_gated.entries)
    gated = design.item_gated.take(items) if by_item else design.gated(rows)
    for order in (1, *orders):
        held = design.attributes.filled(gated) if design.attributes and order == 1 else gated
        sets, matrix = design.sets_in(held, order)
        if whole := order == 1 and whole_users is not None and len(users) > 0:
            matrix = matrix.renumbered(sets[matrix.columns], design.features)
            sets = torch.arange(design.features, device=users.device)
        matrix, count = matrix.take(item) if by_item else matrix, max(len(sets), 1)
        cell = take(take(owner, user) * count, matrix.rows).add_(matrix.columns)
        if whole:
            codes = torch.arange(len(owners) * len(sets), device=users.device)
        else:
            codes, cell = _distinct(cell, len(owners) * count)
        own, set_of, of_sets = owners[codes // count], codes % count, set_members(sets, size, order)
        keys[SETS[order]], keys[CELLS[order]] = sets, own * size**order + sets[set_of]
        members[order] = torch.searchsorted(keys["features"], of_sets)
        parents = torch.searchsorted(keys["cells"], own * size + of_sets[:, set_of])
        cells[order] = CellsOfOrder(matrix.renumbered(cell, len(codes)), parents, set_of)
    picks = Sparse.pick(query, queries), Sparse.pick(item, len(items))
    entries = {}
    if design.sittings and rows.time is not None:
        keys["sittings"], entries["sittings"] = design.sittings.of_rows(rows.user, rows.time)
    elif design.sittings:
        keys["sittings"], sums["sittings"] = design.sittings.usual(rows.user[example])
    offers = None if rows.choice is None else rows.sets
    rest = cells, size, rows.response, rows.exposure, offers, design.attributes, entries
    return Batch(keys, sums, members, picks[0], picks[1], *rest)


def _distinct(codes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """`unique` with its inverse, for codes below `size`. Marking them needs no room for a sort."""
    if size > 4 * len(codes):
        return codes.unique(return_inverse=True)
    seen = torch.zeros(size, dtype=torch.bool, device=codes.device).index_fill_(0, codes, True)
    return seen.nonzero()[:, 0], take(seen.cumsum(0, dtype=torch.int32) - 1, codes)


class GridItems:
    """What a grid needs of its items, for use in many grids."""

    def __init__(
        self, design: Design, items: Tensor, orders: range, sizes: list[int] | None = None
    ) -> None:
        """`sizes`, the entries that each matrix will have, spares a GPU a wait for each."""
        matrices = _of_items(design, orders)
        each = zip_longest(matrices, sizes or ())
        self.items, (self.sides, *sets) = items, (matrix.take(items, n) for matrix, n in each)
        self.sets = dict(enumerate(sets, 1))

    @classmethod
    def among(cls, design: Design, items: Tensor, orders: range) -> tuple["GridItems", Tensor]:
        """For the distinct ones of `items`; and the place of each. The host waits only once."""
        items, order = items.sort()
        first = items.diff(prepend=items[:1] - 1) > 0
        lengths = (x.starts[items + 1] - x.starts[items] for x in _of_items(design, orders))
        count, *sizes = torch.stack([first.sum(), *((first * n).sum() for n in lengths)]).tolist()
        place = first.cumsum(0) - 1
        distinct = items.new_empty(count).scatter_(0, place, items)
        return cls(design, distinct, orders, sizes), torch.empty_like(place).scatter_(
            0, order, place
        )


def _of_items(design: Design, orders: range) -> list[Sparse]:
    return [design.item_side, design.item_gated, *(design.item_sets(n)[1] for n in orders)]


class GridQueries:
    """What a grid needs of its queries."""

    def __init__(self, design: Design, queries: Observations, orders: range) -> None:
        users, user = queries.user.unique(return_inverse=True)
        owners, self.owner = design.owners(queries.user).unique(return_inverse=True)
        self.owners, self.members = len(owners), {}
        sides = design.user_side.take(queries.user).joined(queries.side)
        self.sums = {"users": Sparse.pick(user, len(users)), "user_sides": sides}
        self.keys = {"users": users, "sides": torch.arange(sides.width, device=users.device)}
        if design.sittings:
            self.keys["sittings"], self.sums["sittings"] = design.sittings.usual(queries.user)
        features = torch.arange(design.features, device=users.device)
        for order in (1, *orders):
            sets = self.keys[SETS[order]] = features if order == 1 else design.item_sets(order)[0]
            self.keys[CELLS[order]] = (owners[:, None] * design.features**order + sets).flatten()
            self.members[order] = set_members(sets, max(design.features, 1), order)
        self.contexts = {}
        if design.crossed:
            values = queries.gated.dense.T.clone()
            values[: design.features - design.crossed] = 1
            self.contexts = {order: values[self.members[order][-1]] for order in orders}

    def against(self, items: GridItems) -> Grid:
        keys, sums = self.keys | {"items": items.items}, self.sums | {"item_sides": items.sides}
        return Grid(keys, sums, self.members, self.owner, self.owners, items.sets, self.contexts)

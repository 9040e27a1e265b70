"""The cells that a set of rows touches, laid out as sparse matrices.

Every table of the model is addressed by sorted integer keys. With G gated features:

| space            | key                                  |
|------------------|--------------------------------------|
| user, item, side | the code                             |
| feature          | the gated feature's code f           |
| pair             | f G + g, with f < g                  |
| cell             | owner G + f                          |
| term2, term3     | owner G² + pair, owner G³ + triple   |

A batch lists the keys that it touches, and numbers everything by position in those lists.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bpfis.model.design import Design, Observations, set_keys, set_members
from bpfis.model.matrix import Sparse


@dataclass(frozen=True, eq=False)
class Sides:
    """The user's side and the item's side of each row. A query is a user in a context."""

    keys: dict[str, Tensor]
    query_user: Sparse  # (queries, users)
    query_side: Sparse  # (queries, side features)
    item_side: Sparse  # (items, side features)


@dataclass(frozen=True, eq=False)
class Terms:
    """The pairs, or the triples, of a batch. A term is one owner's copy of a set of features."""

    entries: Sparse  # (rows, terms) holding the product of the features' values
    parents: Tensor  # (order, terms) cells
    set_of: Tensor  # (terms,)
    sets: Tensor  # (order, sets) features

    @cached_property
    def by_set(self) -> Sparse:
        """`entries`, with each term in the column of its set."""
        return self.entries.renumbered(self.set_of[self.entries.columns], self.sets.shape[1])


@dataclass(frozen=True, eq=False)
class Batch(Sides):
    """Rows of any kind."""

    query: Sparse  # (rows, queries)
    item: Sparse  # (rows, items)
    cells: Sparse  # (rows, cells) holding the features' values
    cell_feature: Sparse  # (cells, features)
    terms: dict[int, Terms]
    response: Tensor | None
    exposure: Tensor | None


@dataclass(frozen=True, eq=False)
class Grid(Sides):
    """Every query against every item. Each owner has a cell for every feature."""

    query_owner: Tensor  # (queries,)
    owners: int
    item_gated: Sparse  # (items, features)
    item_sets: dict[int, Sparse]  # (items, sets)
    sets: dict[int, Tensor]  # (order, sets) features

    def rows(
        self,
        query: Tensor,
        item: Tensor,
        response: Tensor | None = None,
        exposure: Tensor | None = None,
    ) -> Batch:
        """Some of the grid's (query, item) places, as a batch over the same keys."""
        owner = self.query_owner[query]
        each = torch.arange(self.owners, device=query.device)[:, None]
        features = self.item_gated.width

        def owned(of_items: Sparse) -> Sparse:
            taken = of_items.take(item)
            columns = owner[taken.rows] * taken.width + taken.columns
            return taken.renumbered(columns, self.owners * taken.width)

        terms = {
            order: Terms(
                owned(self.item_sets[order]),
                (each * features + sets[:, None]).flatten(1),
                torch.arange(sets.shape[1], device=query.device).repeat(self.owners),
                sets,
            )
            for order, sets in self.sets.items()
        }
        return Batch(
            self.keys,
            self.query_user,
            self.query_side,
            self.item_side,
            Sparse.pick(query, len(self.query_user)),
            Sparse.pick(item, len(self.item_side)),
            owned(self.item_gated),
            Sparse.pick(self.keys["feature"].repeat(self.owners), features),
            terms,
            response,
            exposure,
        )


@dataclass(frozen=True, eq=False)
class Choices(Grid):
    """A grid in which each query chose some of the items."""

    chosen: Tensor  # (choices,) flat positions in the (items, queries) grid
    counts: Tensor  # (queries,)
    exposure: Tensor  # (items,) log of how many items each stands for


def make_batch(
    design: Design, rows: Observations, orders: range, whole_users: Tensor | None = None
) -> Batch:
    """Lay out `rows`, listing the terms of the given orders.

    `whole_users` (sorted, and including the rows') get a cell for every feature, touched or not.
    """
    users = rows.user.unique() if whole_users is None else whole_users
    user = torch.searchsorted(users, rows.user)
    items, item = rows.item.unique(return_inverse=True)
    if rows.choice is not None:
        query = rows.choice
    elif rows.side.entries:
        query = torch.arange(len(rows), device=user.device)
    else:
        query = user.unique(return_inverse=True)[1]
    queries = int(query.max()) + 1 if len(rows) else 0
    example = query.new_empty(queries).scatter_(0, query, torch.arange(len(rows)).to(query))
    query_side = design.user_side.take(rows.user[example]).joined(rows.side.take(example))
    item_side = design.item_side.take(items)
    sides, side = torch.cat([query_side.columns, item_side.columns]).unique(return_inverse=True)

    size = max(design.features, 1)
    gated = design.item_gated.take(rows.item).joined(design.user_gated.take(rows.user))
    gated = gated.joined(rows.gated)
    entry_key = design.owners(rows.user)[gated.rows] * size + gated.columns
    if whole_users is None:
        cells, cell = entry_key.unique(return_inverse=True)
    else:
        every = torch.arange(design.features, device=users.device)
        cells = (design.owners(users).unique()[:, None] * size + every).flatten()
        cell = torch.searchsorted(cells, entry_key)
    features, cell_feature = (cells % size).unique(return_inverse=True)
    keys = {"user": users, "item": items, "side": sides.long(), "feature": features, "cell": cells}

    terms = {}
    for order in orders:
        starts, members, values = gated.combinations(order)
        codes = [entry_key[members[0]]] + [gated.columns[member] for member in members[1:]]
        keys[f"term{order}"], term = set_keys(codes, size).unique(return_inverse=True)
        count = len(keys[f"term{order}"])
        parents = [cell.new_empty(count).scatter_(0, term, cell[member]) for member in members]
        sets, set_of = (keys[f"term{order}"] % size**order).unique(return_inverse=True)
        terms[order] = Terms(
            Sparse(starts, term.int(), values, count),
            torch.stack(parents),
            set_of,
            torch.searchsorted(features, set_members(sets, size, order)),
        )
        if order == 2:
            keys["pair"] = sets
    return Batch(
        keys,
        Sparse.pick(user[example], len(users)),
        query_side.renumbered(side[: query_side.entries], len(sides)),
        item_side.renumbered(side[query_side.entries :], len(sides)),
        Sparse.pick(query, queries),
        Sparse.pick(item, len(items)),
        gated.renumbered(cell, len(cells)),
        Sparse.pick(cell_feature, len(features)),
        terms,
        rows.response,
        rows.exposure,
    )


def item_part(design: Design, items: Tensor, orders: range) -> dict:
    """The fields of a `Grid` that depend on its items alone, for use in many grids."""
    size = max(design.features, 1)
    sets = {order: design.item_sets(order) for order in orders}
    return {
        "item_side": design.item_side.take(items),
        "item_gated": design.item_gated.take(items),
        "item_sets": {order: matrix.take(items) for order, (_, matrix) in sets.items()},
        "sets": {order: set_members(keys, size, order) for order, (keys, _) in sets.items()},
    }


def query_part(design: Design, queries: Observations, orders: range) -> dict:
    """The fields of a `Grid` that depend on its queries alone. The keys lack the items'."""
    users, user = queries.user.unique(return_inverse=True)
    owners, owner = design.owners(queries.user).unique(return_inverse=True)
    features = torch.arange(design.features, device=users.device)
    keys = {
        "user": users,
        "side": torch.arange(len(design.side_field), device=users.device),
        "feature": features,
        "cell": (owners[:, None] * design.features + features).flatten(),
    }
    for order in orders:
        sets, _ = design.item_sets(order)
        keys[f"term{order}"] = (owners[:, None] * design.features**order + sets).flatten()
        if order == 2:
            keys["pair"] = sets
    return {
        "keys": keys,
        "query_user": Sparse.pick(user, len(users)),
        "query_side": design.user_side.take(queries.user).joined(queries.side),
        "query_owner": owner,
        "owners": len(owners),
    }


def grid_fields(of_queries: dict, of_items: dict, items: Tensor) -> dict:
    return {**of_queries, **of_items, "keys": {**of_queries["keys"], "item": items}}

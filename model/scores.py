"""The score of a row, given a value for every site.

    user  = the user's vector + their side features'      (a bias, then an embedding)
    item  = the item's vector + its side features'
    score = offset + user bias + item bias + user · item
            + Σ_f    s_f  x_f (w_f + (user + item) · v_f)
            + Σ_f<g  s_fg x_f x_g v_f · v_g               (and likewise for triples)

`values` maps each site to its rows for the batch's keys. In `row_scores` they may have a
dimension of chains after the first: a table is then (keys, chains, width), a gate (keys, chains).
"""

from dataclasses import replace

import torch
from torch import Tensor

from bpfis.model.batch import Batch, Grid, Sides
from bpfis.model.interactions import Interaction
from bpfis.model.matrix import Sparse, take
from bpfis.model.structure import Structure

Values = dict[str, Tensor]
# Up to this many gated features, a grid is quicker to score with their zeros written out.
DENSE_FEATURES = 100


def side_vectors(batch: Sides, values: Values) -> tuple[Tensor, Tensor]:
    """The vector of each query and of each item."""
    user = batch.query_user @ values["user"]
    if batch.query_side.entries:
        user = user + batch.query_side @ values["side"]
    if "item" not in values:
        return user, batch.item_side @ values["side"]
    if batch.item_side.entries:
        return user, values["item"] + batch.item_side @ values["side"]
    return user, values["item"]


def embeddings(values: Values, order: int) -> Tensor:
    return values["feature"][..., 1:] if order == 2 else values["triple"]


def set_products(values: Values, sets: Tensor) -> Tensor:
    """(sets, ..., k): the elementwise product of each set's embeddings."""
    table = embeddings(values, len(sets))
    product = take(table, sets[0])
    for member in sets[1:]:
        product = product * take(table, member)
    return product


def set_weights(values: Values, sets: Tensor) -> Tensor:
    """(sets, ...): the shared weight of each pair or triple."""
    if "pair_weight" in values:
        return values["pair_weight"][..., 0]
    return set_products(values, sets).sum(-1)


def term_weights(batch: Batch, values: Values, order: int) -> Tensor:
    terms = batch.terms[order]
    weight = take(set_weights(values, terms.sets), terms.set_of)
    return weight + values["own_pair_weight"][..., 0] if "own_pair_weight" in values else weight


def term_gates(structure: Structure, batch: Batch, values: Values, order: int) -> Tensor | float:
    if "gate" not in values:
        return 1.0
    parents = [take(values["gate"], cells) for cells in batch.terms[order].parents]
    return structure.rule.select(parents, values.get(f"coin{order}", 0.0))


def cell_effects(batch: Batch, values: Values, cell_user: Tensor) -> Tensor:
    """(cells, ...): what a unit of the feature adds when it is on, pairs aside.

    It is averaged over the user's rows that have the feature, since the item takes part.
    """
    user, item = side_vectors(batch, values)
    own = take(values["user"], cell_user)
    squares = batch.cells.power(2).T
    total = (squares @ own.new_ones(len(batch.cells))).view(-1, *[1] * (own.ndim - 1))
    anchor = squares @ (batch.query @ user + batch.item @ item) / total.clamp_min(1e-12)
    anchor = torch.where(total > 0, anchor, own)
    anchor[..., 0] = 1
    effect = (anchor * (batch.cell_feature @ values["feature"])).sum(-1)
    return effect + values["own_weight"][..., 0] if "own_weight" in values else effect


def row_scores(
    structure: Structure, batch: Batch, values: Values, network: Interaction | None = None
) -> Tensor:
    """(rows, ...). A site `coin2` or `coin3` holds the coins' mean when they are pooled."""
    user, item = side_vectors(batch, values)
    feature = batch.cell_feature @ values["feature"]
    gated = feature * values["gate"][..., None] if "gate" in values else feature
    first = gated[..., 0]
    if "own_weight" in values:
        first = first + values["own_weight"][..., 0]
    if "population" in values:
        first = first + (batch.cell_feature @ values["population"])[..., 0]
    score = values["offset"] + batch.cells @ first
    score = score + batch.query @ user[..., 0] + batch.item @ item[..., 0]

    user, item = batch.query @ user[..., 1:], batch.item @ item[..., 1:]
    if network is not None and not network.pools:
        return score + network(_pool_each_pair(structure, batch, values, network, user, item))
    selected = batch.cells @ gated[..., 1:]
    pooled = torch.addcmul(user * item, user + item, selected)
    for order in structure.orders:
        if order in batch.terms and network is None:
            effect = term_weights(batch, values, order) * term_gates(
                structure, batch, values, order
            )
            score = score + batch.terms[order].entries @ effect
        elif order in batch.terms:
            products = set_products(values, batch.terms[order].sets)
            pooled = pooled + _gated_sets(structure, batch, values, order) @ products
        else:
            pooled = pooled + _pool(structure, batch, values, order, selected)
    return score + (pooled.sum(-1) if network is None else network(pooled))


def _gated_sets(structure: Structure, batch: Batch, values: Values, order: int) -> Sparse:
    """(rows, sets), holding each term's selection times its features' values."""
    terms, gates = batch.terms[order], term_gates(structure, batch, values, order)
    if not isinstance(gates, Tensor):
        return terms.by_set
    of_entries = take(gates, terms.entries.columns)
    return replace(terms.by_set, values=of_entries * terms.entries.weights)


def _pool(
    structure: Structure, batch: Batch, values: Values, order: int, selected: Tensor
) -> Tensor:
    """Σ over a row's sets of selection × product of embeddings, in O(nk).

    A selection is `none + (some - none) any + (all - some) every`, in which `every` is a product
    of gates and `1 - any` a product of their complements. Each product pools.
    """
    vectors = batch.cell_feature @ embeddings(values, order)
    gate = values["gate"][..., None] if "gate" in values else 1.0
    every = _symmetric(batch.cells, vectors * gate, order, selected if order == 2 else None)
    rule = structure.rule
    none, some, full = rule.levels(values.get(f"coin{order}", 0.0))
    pooled = every if (rule.some, rule.all) == ("off", "on") else (full - some) * every
    if rule.some != "off":
        pooled = pooled + some * _symmetric(batch.cells, vectors, order)
    if rule.some != rule.none:
        pooled = pooled - (some - none) * _symmetric(batch.cells, vectors * (1 - gate), order)
    return pooled


def _symmetric(cells: Sparse, vectors: Tensor, order: int, sums: Tensor | None = None) -> Tensor:
    """The ANOVA kernel of each row, by Newton's recursion on the sums of powers."""
    sums = cells @ vectors if sums is None else sums
    squares = cells.power(2) @ vectors.square()
    pairs = (sums * sums - squares) / 2
    if order == 2:
        return pairs
    return (sums * (pairs - squares) + cells.power(3) @ vectors**3) / 3


def _pool_each_pair(
    structure: Structure,
    batch: Batch,
    values: Values,
    network: Interaction,
    user: Tensor,
    item: Tensor,
) -> Tensor:
    cells = batch.cells
    weight = cells.weights
    if "gate" in values:
        weight = weight * take(values["gate"], cells.columns)
    features = take(batch.cell_feature.columns, cells.columns)
    vectors = Sparse.pick(features, len(values["feature"])) @ embeddings(values, 2)
    spread = Sparse.pick(cells.rows, len(cells))
    with_ids = network.pair((spread @ user) * vectors) + network.pair((spread @ item) * vectors)
    pooled = network.pair(user * item) + spread.T @ (with_ids * weight[:, None])
    pairs = network.pair(set_products(values, batch.terms[2].sets))
    return pooled + _gated_sets(structure, batch, values, 2) @ pairs


def grid_scores(structure: Structure, grid: Grid, values: Values) -> Tensor:
    """(items, queries): `row_scores` of a plain FM at every place, as matrix products."""
    user, item = side_vectors(grid, values)
    feature, gated = values["feature"], grid.item_gated

    def by_query(site: str) -> Tensor:
        owned = values[site].reshape(grid.owners, values[site].numel() // grid.owners)
        return take(owned, grid.query_owner).T.contiguous()

    gate = by_query("gate") if "gate" in values else feature.new_ones(len(feature), len(user))
    effect = gate * torch.addmm(feature[:, :1], feature[:, 1:], user[:, 1:].T)
    if "own_weight" in values:
        effect = effect + by_query("own_weight")
    if "population" in values:
        effect = effect + values["population"]
    ones = torch.ones_like(user[:, :1])
    left = [item, torch.ones_like(item[:, :1])]
    right = [ones.T, user[:, 1:].T, user[:, :1].T + values["offset"]]
    parts = []
    if len(feature) <= DENSE_FEATURES:
        left += [gated.dense, gated.dense * (item[:, 1:] @ feature[:, 1:].T)]
        right += [effect, gate]
    else:
        of_item = (take(item[:, 1:], gated.rows) * take(feature[:, 1:], gated.columns)).sum(1)
        parts += [(gated, effect), (replace(gated, values=of_item * gated.weights), gate)]
    for order, sets in grid.sets.items():
        weight = set_weights(values, sets)[:, None]
        if "own_pair_weight" in values:
            weight = weight + by_query("own_pair_weight")
        coin = by_query(f"coin{order}") if structure.has_coins else values.get(f"coin{order}", 0.0)
        selection = structure.rule.select([take(gate, member) for member in sets], coin)
        parts.append((grid.item_sets[order], selection * weight))

    score = torch.cat(left, 1) @ torch.cat(right)
    for matrix, table in parts:
        if matrix.entries:
            score = score.add_(matrix @ table)
    return score

"""The scores of every query against every item, as matrix products.

Each term comes down to products of an (items, m) matrix and an (m, queries) one. Values may have a
dimension of members after the first, and the scores are then their mean.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.terms.scoring import LEVELS, Amount, Scope, by_level
from bpfis.model.terms.term import Lookup, Sum, Term

# Up to this many gated features, a grid is quicker to score with their zeros written out.
DENSE_FEATURES = 100
Product = tuple[Tensor | Sparse, Tensor]


def grid_scores(terms: Iterable[Term], scope: Scope) -> Tensor:
    """(items, queries). What depends on the items alone is kept in the scope's memo."""
    products = list(_products(list(terms), scope))
    dense = [(left, right) for left, right in products if isinstance(left, Tensor)]
    if torch.is_grad_enabled():  # one product makes a quicker backward pass
        left, right = zip(*dense, strict=True)
        dense = [(torch.cat(left, 1), torch.cat(right))]
    score = dense[0][0] @ dense[0][1]
    for matrix, table in dense[1:]:
        score = score.addmm_(matrix, table)
    for sparse, table in products:
        if isinstance(sparse, Sparse) and sparse.entries:
            score = score.add_(sparse @ table)
    return score


def grid_amounts(terms: Iterable[Term], scope: Scope) -> dict[str, Tensor]:
    """What the terms add for each query, item or cell; that is, all but their products."""
    amounts: list[Amount] = []
    for term in terms:
        if not term.right:
            amounts += _kept(scope, term.left, partial(_plain, scope, term))
            continue
        partners = vectors_by_level(scope, term.right)
        for level, vector in vectors_by_level(scope, term.left).items():
            if level in partners:
                amounts.append((level, _mean(scope, (vector * partners[level]).sum(-1))))
        for lookup in (x for x in term.left if x.order and "queries" in partners):
            vectors = scope.weights(lookup).squeeze(1)
            dots = torch.einsum("f...k,q...k->fq...", vectors, partners["queries"])
            dots = dots * scope.selection(1) if scope.selects(lookup) else dots
            amounts.append(("cells", _mean(scope, dots)))
    return by_level(amounts)


def vectors_by_level(scope: Scope, lookups: Sum) -> dict[str, Tensor]:
    """The sum of ids' and side features' vectors, for "queries" and for "items"."""

    def summed(same: Sum) -> Tensor:
        return by_level(map(scope.amount, same))[LEVELS[same[0].source]].contiguous()

    levels: dict[str, Sum] = {}
    for lookup in (x for x in scope.present(lookups) if not x.order):
        levels[LEVELS[lookup.source]] = (*levels.get(LEVELS[lookup.source], ()), lookup)
    return {level: _kept(scope, same, partial(summed, same)) for level, same in levels.items()}


def _products(terms: list[Term], scope: Scope) -> Iterator[Product]:
    grid, offset = scope.batch, _mean(scope, scope.values["offset"])
    items, queries = len(grid.keys["items"]), len(grid.query_owner)
    members = scope.values["offset"].numel()
    for term in (term for term in terms if term.right):
        mine, partners = (vectors_by_level(scope, side) for side in (term.left, term.right))
        for left, right in ((mine, partners), (partners, mine)):
            if "items" in left and "queries" in right:
                yield left["items"].flatten(1), right["queries"].flatten(1).T / members
        for lookup in (x for x in term.left if x.order and "items" in partners):
            yield from _against_items(scope, lookup, partners["items"])

    amounts = grid_amounts(terms, scope)
    of_items = amounts.pop("items", offset.new_zeros(items))
    of_queries = (offset + amounts.pop("queries", 0)).expand(queries)
    yield (
        torch.stack([of_items, torch.ones_like(of_items)], 1),
        torch.stack([torch.ones_like(of_queries), of_queries]),
    )
    for level, amount in amounts.items():
        sets = grid.item_sets[ORDER[level]]
        amount = amount * grid.contexts[ORDER[level]] if ORDER[level] in grid.contexts else amount
        dense = level == "cells" and sets.width <= DENSE_FEATURES
        yield sets.dense if dense else sets, amount.expand(-1, queries)


def _against_items(scope: Scope, lookup: Lookup, partners: Tensor) -> Iterator[Product]:
    """Features' embeddings against the items', under the queries' gates: one for each member."""
    x, vectors = scope.batch.item_sets[1], scope.weights(lookup).squeeze(1)
    on = vectors.new_ones(len(vectors), len(scope.batch.query_owner), *vectors.shape[1:-1])
    on = scope.selection(1) if scope.selects(lookup) else on
    each: Iterable[tuple[Tensor, Tensor, Tensor]] = [(partners, vectors, on)]
    if vectors.ndim == 3:
        each = zip(partners.unbind(1), vectors.unbind(1), (on / on.shape[2]).unbind(2), strict=True)
    for of_items, of_features, gates in each:
        if x.width <= DENSE_FEATURES and scope.values["offset"].numel() == 1:
            yield x.dense * (of_items @ of_features.T), gates
        else:
            dots = (take(of_items, x.rows) * take(of_features, x.columns)).sum(1)
            yield replace(x, values=dots * x.weights), gates


def _plain(scope: Scope, term: Term) -> list[Amount]:
    return [(level, _mean(scope, amount)) for level, amount in scope.amounts(term)]


def _mean(scope: Scope, amount: Tensor) -> Tensor:
    if scope.values["offset"].ndim == 1:
        return amount
    return amount[..., 0] if amount.shape[-1] == 1 else amount.mean(-1)


def _kept(scope: Scope, lookups: Sum, compute: Callable[[], Any]) -> Any:
    if any(LEVELS.get(x.source) != "items" for x in lookups):
        return compute()
    return scope.cached(("grid", lookups), [x.site.name for x in lookups], compute)

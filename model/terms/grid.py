"""The scores of every query against every item, as matrix products.

Each term comes down to products of an (items, m) matrix and an (m, queries) one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.terms.scoring import Scope, by_level
from bpfis.model.terms.term import Lookup, Term

# Up to this many gated features, a grid is quicker to score with their zeros written out.
DENSE_FEATURES = 100
Product = tuple[Tensor | Sparse, Tensor]


def grid_scores(terms: Iterable[Term], scope: Scope) -> Tensor:
    """(items, queries)"""
    grid, offset = scope.batch, scope.values["offset"]
    items, queries = len(grid.keys["items"]), len(grid.query_owner)
    amounts, products = [("queries", offset.expand(queries))], list[Product]()
    for term in terms:
        if not term.right:
            amounts += scope.amounts(term)
            continue
        partners = by_level(map(scope.amount, scope.present(term.right)))
        ids = by_level(scope.amount(x) for x in scope.present(term.left) if not x.order)
        for level, partner in partners.items():
            for mine, vector in ids.items():
                if mine == level:
                    amounts.append((level, (vector * partner).sum(-1)))
                else:
                    products.append((vector, partner.T) if mine == "items" else (partner, vector.T))
        for lookup in (x for x in term.left if x.order):
            amounts += _by_features(scope, lookup, partners, products)

    for level, amount in by_level(amounts).items():
        if level == "items":
            products.append((amount[:, None], offset.new_ones(1, queries)))
        elif level == "queries":
            products.append((offset.new_ones(items, 1), amount[None]))
        else:
            sets = grid.item_sets[ORDER[level]]
            dense = level == "cells" and sets.width <= DENSE_FEATURES
            products.append((sets.dense if dense else sets, amount.expand(-1, queries)))
    left, right = zip(*(pair for pair in products if isinstance(pair[0], Tensor)), strict=True)
    score = torch.cat(left, 1) @ torch.cat(right)
    for matrix, table in products:
        if isinstance(matrix, Sparse) and matrix.entries:
            score = score.add_(matrix @ table)
    return score


def _by_features(
    scope: Scope, lookup: Lookup, partners: dict[str, Tensor], products: list[Product]
) -> Iterator[tuple[str, Tensor]]:
    """Features' embeddings against the queries' are amounts; against the items', a product."""
    x, vectors = scope.batch.item_sets[1], scope.weights(lookup).squeeze(1)
    on = vectors.new_ones(len(vectors), len(scope.batch.query_owner))
    on = scope.selection(1) if scope.selects(lookup) else on
    if "queries" in partners:
        yield "cells", on * (vectors @ partners["queries"].T)
    if "items" in partners and x.width <= DENSE_FEATURES:
        products.append((x.dense * (partners["items"] @ vectors.T), on))
    elif "items" in partners:
        dots = (take(partners["items"], x.rows) * take(vectors, x.columns)).sum(1)
        products.append((replace(x, values=dots * x.weights), on))

"""Terms taken apart: what each feature or set adds to a row, and what it adds when it is on."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add

import torch
from torch import Tensor

from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import like, take
from bpfis.model.terms.scoring import Scope, total
from bpfis.model.terms.term import Lookup, Sum, Term

# Numbers multiplied at once: few enough to stay in the cache.
PIECE = 1 << 17
DENSE = 8


def parts(term: Term, scope: Scope) -> Iterator[tuple[str, Tensor]]:
    """A term's share of the scores, by name.

    A name that `Batch.entries` knows has an amount for each of its entries, and any other has one
    for each row. A product goes to the feature in it, or else to the term's own name.
    """
    for lookup in scope.present(term.left):
        if lookup.source == "sittings":  # an explanation has no time, so this is the user's mean
            yield "user", scope.on_rows(scope.amounts(term))
            continue
        pairs: list[tuple[Lookup, Sum]] = [(lookup, term.right)]
        if _is_id(lookup) and term.right:
            pairs = [(other, (lookup,)) for other in scope.present(term.right)]
        for one, partners in pairs:
            entries = scope.batch.entries(_entries(one))
            amount = _dots(scope, one, partners)
            if scope.selects(one):
                amount = amount * take(scope.selection(one.order), entries.columns)
            yield (
                term.name if _is_id(one) else _entries(one),
                amount * like(entries.weights, amount),
            )


def effects(
    terms: Iterable[Term], scope: Scope, order: int, gated: bool = True
) -> tuple[Tensor, Tensor | None]:
    """What a unit of each set adds when it is on, its pairs aside; or else what it adds for all.

    That is a part for each cell, (cells, ...), and a part that changes from row to row,
    (entries, ...), if there is one. Each user must own their selections.
    """
    offset, cells = scope.values["offset"], len(scope.batch.keys[CELLS[order]])
    of_cells, of_entries = [offset.new_zeros(cells, *offset.shape[1:])], []
    for term in terms:
        for lookup in (x for x in term.left if x.gated == gated and x.order == order):
            own = tuple(x for x in term.right if x.source == "users")
            rest = tuple(x for x in scope.present(term.right) if x not in own)
            if own or not term.right:
                of_cells.append(_effect(scope, lookup, own, by_cell=True))
            if rest:
                of_entries.append(_effect(scope, lookup, rest, by_cell=False))
    return reduce(add, of_cells), reduce(add, of_entries) if of_entries else None


def mean_effects(terms: Iterable[Term], scope: Scope, order: int) -> Tensor:
    """(cells, ...): `effects`, averaged over the rows of each cell."""
    of_cells, of_entries = effects(terms, scope, order)
    if of_entries is None:
        attributes = scope.batch.attributes
        return attributes.centred(of_cells) if attributes and order == 1 else of_cells
    entries = scope.batch.entries(CELLS[order])
    if scope.memo.get("mean", ([None],))[0][0] is not of_entries:
        weight = like(entries.weights.square(), of_entries)
        mean = torch.zeros_like(of_cells).index_add_(0, entries.columns, weight * of_entries)
        count = weight.new_zeros(len(mean), *weight.shape[1:]).index_add_(
            0, entries.columns, weight
        )
        scope.memo["mean"] = [of_entries], mean / count.clamp_min(1e-12)
    return of_cells + scope.memo["mean"][1]


def _effect(scope: Scope, lookup: Lookup, partners: Sum, by_cell: bool) -> Tensor:
    def compute() -> Tensor:
        if not by_cell:
            return _dots(scope, lookup, partners)
        if not partners:
            return scope.weights(lookup, total).squeeze(-1)
        own, keys = reduce(add, map(scope.weights, partners)), scope.batch.keys
        # Where users have many of the features, one product for all of them is quicker.
        if len(keys["users"]) * len(keys["features"]) > DENSE * len(keys["cells"]):
            return ((scope.batch.cell_user @ own) * scope.weights(lookup)).sum(-1)
        vectors = scope.values[lookup.site.name][..., lookup.columns]
        place = scope.batch.cell_user.columns * len(vectors) + scope.batch.cells[1].set_of
        return take(torch.einsum("u...k,f...k->uf...", own, vectors).flatten(0, 1), place)

    reads = [x.site.name for x in (lookup, *partners)]
    return scope.cached(("effect", lookup, partners), reads, compute)


def _is_id(lookup: Lookup) -> bool:
    return lookup.source in ("users", "items")


def _entries(lookup: Lookup) -> str:
    return CELLS.get(lookup.order, lookup.source)


def _dots(scope: Scope, lookup: Lookup, partners: Sum) -> Tensor:
    """(entries, ...): each entry's weight, against its row's partners."""
    entries = scope.batch.entries(_entries(lookup))
    if not partners:
        return take(scope.weights(lookup, total).squeeze(-1), entries.columns)
    weights, partner = scope.weights(lookup).contiguous(), scope.vector(partners)
    size = max(PIECE // partner.shape[1:].numel(), 1)
    pieces = zip(entries.rows.split(size), entries.columns.split(size), strict=True)
    return torch.cat([(take(partner, row) * take(weights, key)).sum(-1) for row, key in pieces])

"""The scores of rows, from the terms' declarations.

Values may have a dimension of chains after the first: a table is then (keys, chains, width), a
selection (keys, chains), and the scores (rows, chains).
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import reduce
from operator import add, mul
from typing import Any

from torch import Tensor

from bpfis.model.heredity import Heredity
from bpfis.model.sparse.batch import CELLS, Batch, Grid
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.terms.term import Lookup, Sum, Term

Values = dict[str, Tensor]
SELECTIONS = {1: "gate", 2: "coin2", 3: "coin3"}
# Whether a user makes use of a set, should its heredity allow it.
USED = {2: "used2", 3: "used3"}
# Amounts are added up by query, item or cell, where they are few, before they reach the rows.
Amount = tuple[str, Tensor]
LEVELS = dict.fromkeys(("users", "user_sides", "sittings"), "queries")
LEVELS |= dict.fromkeys(("items", "item_sides"), "items")


class Scope:
    """A batch or a grid, with a value for every site.

    Scopes that share a `memo` recompute only what depends on a table that has been replaced, so
    nothing that a scope returns may be changed in place.
    """

    def __init__(
        self,
        batch: Batch | Grid,
        values: Values,
        heredity: Heredity | None,
        memo: dict | None = None,
    ) -> None:
        self.batch: Any = batch  # whoever made the scope knows which
        self.values, self.heredity = values, heredity
        self.memo: dict[Hashable, tuple[list, Any]] = {} if memo is None else memo

    def cached(self, key: Hashable, reads: Iterable[str], compute: Callable[[], Any]) -> Any:
        inputs, known = [self.values.get(name) for name in reads], self.memo.get(key)
        if known is None or any(new is not old for new, old in zip(inputs, known[0], strict=True)):
            known = self.memo[key] = inputs, compute()
        return known[1]

    def coin(self, order: int) -> Tensor:
        """The coins; or their prior's mean, where they are pooled."""
        name = SELECTIONS[order]
        if name in self.values:
            return self.batch.own(self.values[name], order)
        return self.values[f"{name}/rate"]

    def parents(self, order: int) -> list[Tensor]:
        """The gates of each cell's features."""
        return [take(self.selection(1), member) for member in self.batch.parents(order)]

    def allowed(self, order: int) -> tuple[Tensor, Tensor]:
        """(cells, ...) each: whether a set's gates allow it, and whether they ask its coin."""
        rule = self.heredity
        assert rule is not None
        return self.cached(("allowed", order), ["gate"], lambda: rule.split(self.parents(order)))

    def if_used(self, amount: Tensor, order: int) -> Tensor:
        """`amount` for the sets that are used. Under the paper's rule they all are."""
        used = self.values.get(USED[order])
        return amount if used is None else amount * self.batch.own(used, order)

    def selection(self, order: int) -> Tensor:
        """(cells, ...): whether each is on. A pair is on if it is both allowed and used."""

        def compute() -> Tensor:
            if order == 1:
                return self.batch.own(self.values["gate"], 1)
            forced, optional = self.allowed(order)
            return self.if_used(forced.addcmul(optional, self.coin(order)), order)

        reads = ("gate", SELECTIONS[order], USED.get(order, "gate"))
        return self.cached(("selection", order), reads, compute)

    def selects(self, lookup: Lookup) -> bool:
        return lookup.gated and self.heredity is not None

    def present(self, lookups: Sum) -> Sum:
        """Those of `lookups` that are not known to be zero."""
        sums = self.batch.sums
        return tuple(x for x in lookups if not x.source.endswith("sides") or sums[x.source].entries)

    def weights(self, lookup: Lookup, change: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """(keys or cells, ..., channels), before selection. `change` is applied to each weight."""
        table = self.values[lookup.site.name]
        if table.shape[-1] > lookup.columns.stop - lookup.columns.start:
            table = table[..., lookup.columns]
        if not lookup.order:
            return change(table)
        if lookup.site.personal:
            return self.batch.own(change(table), lookup.order)
        if lookup.multiplies:
            table = reduce(mul, (take(table, one) for one in self.batch.members[lookup.order]))
        return self.batch.shared(change(table), lookup.order)

    def amount(self, lookup: Lookup, change: Callable[[Tensor], Tensor] = lambda x: x) -> Amount:
        """A lookup's value at its own level: (units, ..., channels)."""
        if lookup.order and lookup.order not in self.batch.members:
            return "rows", change(self._pooled(lookup))
        weights = self.weights(lookup, change)
        if not lookup.order:
            inner = self.batch.sums.get(lookup.source)
            if inner is None:
                return lookup.source, weights
            return LEVELS[lookup.source], inner @ weights
        if self.selects(lookup):
            weights = weights * self.selection(lookup.order)[..., None]
        return CELLS[lookup.order], weights

    def on_rows(self, amounts: Iterable[Amount]) -> Tensor:
        """(rows, ...): their sum."""
        parts = (
            amount if level == "rows" else self.batch.entries(level) @ amount
            for level, amount in by_level(amounts).items()
        )
        return reduce(add, parts)

    def vectors(self, lookups: Sum) -> list[Tensor]:
        """(rows, ..., channels) for each level among `lookups`. They add up to the sum."""
        levels: dict[str, Sum] = {}
        for lookup in self.present(lookups):
            level = LEVELS.get(lookup.source, lookup.source)
            levels[level] = (*levels.get(level, ()), lookup)
        return [self._vector(same) for same in levels.values()]

    def _vector(self, same: Sum) -> Tensor:
        reads = [x.site.name for x in same] + ["gate"] * any(x.gated for x in same)
        return self.cached(same, reads, lambda: self.on_rows(map(self.amount, same)))

    def vector(self, lookups: Sum) -> Tensor:
        return reduce(add, self.vectors(lookups))

    def amounts(self, term: Term) -> Iterator[Amount]:
        """What a term adds to the score."""
        if term.right:
            yield "rows", (self.vector(term.left) * self.vector(term.right)).sum(-1)
            return
        for lookup in self.present(term.left):
            level, amount = self.amount(lookup, total)
            yield level, amount.squeeze(-1)

    def _pooled(self, lookup: Lookup) -> Tensor:
        """Σ over a row's sets of selection × product of embeddings, in O(nk), with none listed.

        A selection is `none + (some - none) any + (all - some) every`, in which `every` is a
        product of gates and `1 - any` a product of their complements. Each product pools.
        """
        order, cells, rule = lookup.order, self.batch.entries("cells"), self.heredity
        single = Lookup("features", lookup.site, lookup.embedding, lookup.gated)
        every = _symmetric(cells, self.amount(single)[1], order, self.vector((single,)))
        if rule is None or not lookup.gated:
            return every
        none, some, full = rule.levels(self.coin(order)[..., None])
        pooled = every if (rule.some, rule.all) == ("off", "on") else (full - some) * every
        if rule.some != "off":
            pooled = pooled + some * _symmetric(cells, self.weights(single), order)
        if rule.some != rule.none:
            off = self.weights(single) * (1 - self.selection(1)[..., None])
            pooled = pooled - (some - none) * _symmetric(cells, off, order)
        return pooled


def total(channels: Tensor) -> Tensor:
    return channels if channels.shape[-1] == 1 else channels.sum(-1, keepdim=True)


def by_level(amounts: Iterable[Amount]) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    for level, amount in amounts:
        sums[level] = sums[level] + amount if level in sums else amount
    return sums


def _symmetric(cells: Sparse, vectors: Tensor, order: int, sums: Tensor | None = None) -> Tensor:
    """The ANOVA kernel of each row, by Newton's recursion on the sums of powers."""
    sums = cells @ vectors if sums is None else sums
    squares = cells.power(2) @ vectors.square()
    pairs = (sums * sums - squares) / 2
    if order == 2:
        return pairs
    return (sums * (pairs - squares) + cells.power(3) @ vectors**3) / 3

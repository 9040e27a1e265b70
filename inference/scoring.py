"""The scores that a posterior gives: of rows, and of whole catalogues."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from bpfis.inference.posterior import Posterior
from bpfis.model.sparse.batch import PERSONAL, Batch, Grid, GridItems, GridQueries, make_batch
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import order_by, spans
from bpfis.model.terms.grid import grid_scores
from bpfis.model.terms.scoring import Scope, Values

# About how many numbers the largest tensor of a chunk holds.
CHUNK = 1 << 22


def batches(posterior: Posterior, rows: Observations, draws: int) -> Iterator[Batch]:
    """`rows` in order, in batches that stay small with so many draws side by side."""
    design, system = posterior.design, posterior.system
    cost = draws * (design.entry_counts(rows, system.listed_orders) + system.k).cumsum(0)
    stops = (cost // CHUNK).unique_consecutive(return_counts=True)[1].cumsum(0)
    stops = rows.whole_sets(stops).tolist()
    for start, stop in zip([0, *stops], stops, strict=False):
        yield make_batch(design, rows.between(start, stop), system.listed_orders)


@torch.no_grad()
def _mean_score(posterior: Posterior, batch: Batch | Grid, values: list[Values]) -> Tensor:
    total = reduce(add, (posterior.system.score(batch, one) for one in values))
    return total if len(values) == 1 else total.div_(len(values))


@torch.no_grad()
def row_scores(posterior: Posterior, rows: Observations) -> Tensor:
    """(rows,): the score at each member's mean, averaged over members."""
    parts = [torch.zeros(0, device=rows.user.device)]
    for batch in batches(posterior, rows, posterior.averaged.members):
        parts.append(posterior.system.score(batch, posterior.stacked_means(batch.keys)).mean(1))
    return torch.cat(parts)


@torch.no_grad()
def score_draws(posterior: Posterior, rows: Observations, count: int) -> Tensor:
    """(rows, count)"""
    parts = [torch.zeros(0, count, device=rows.user.device)]
    for batch in batches(posterior, rows, count):
        parts.append(posterior.system.score(batch, posterior.draws(batch.keys, [*range(count)])))
    return torch.cat(parts)


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Scores queries against one list of items, a chunk at a time."""

    posterior: Posterior
    items: Tensor
    _memo: dict = field(default_factory=dict, init=False)

    @cached_property
    def _items(self) -> GridItems:
        return GridItems(self.posterior.design, self.items, self.posterior.system.orders)

    def scope(self, queries: Observations, orders: range) -> Scope:
        """Every member's means, along dimension 1. What users share is looked up once."""
        posterior = self.posterior
        grid = GridQueries(posterior.design, queries, orders).against(self._items)
        own = {space: keys for space, keys in grid.keys.items() if space in PERSONAL}
        values = posterior.stacked_means(own) | self._shared
        return posterior.system.scope(grid, values, self._memo)

    @cached_property
    def _shared(self) -> Values:
        design, nobody = self.posterior.design, self.items.new_full((1,), -1)
        queries = GridQueries(
            design, Observations.of(design, nobody, nobody), self.posterior.system.orders
        )
        keys = queries.against(self._items).keys
        return self.posterior.stacked_means({n: keys[n] for n in keys if n not in PERSONAL})

    def chunks(
        self, queries: Observations, draw: int | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield spans of `queries` with their (items, queries) scores: the mean, or one draw."""
        return ((span, scores) for span, scores, _ in self.scoped(queries, draw))

    def scoped(
        self, queries: Observations, draw: int | None = None
    ) -> Iterator[tuple[slice, Tensor, Scope | None]]:
        """`chunks`, with the scope that gave the scores, if one did."""
        posterior, design = self.posterior, self.posterior.design
        # A gated feature outside the item can pair with the item's, which a grid does not list.
        by_rows = (queries.gated.entries and not design.crossed) or design.user_gated.entries
        height = len(self.items) + design.features
        if not by_rows:
            cells = sum(sets.width for sets in self._items.sets.values())
            height += cells * posterior.averaged.members
        if by_rows or posterior.system.network is not None:
            height *= 4 + posterior.system.k // 2
        size = max(CHUNK // max(height, 1), 1)
        for start in range(0, len(queries), size):
            part = queries.between(start, start + size) if len(queries) > 1 else queries
            scope = None
            if by_rows or draw is not None or posterior.system.network is not None:
                scores = self._by_rows(part, draw) if by_rows else self._by_grid(part, draw)
            else:
                with torch.no_grad():
                    scope = self.scope(part, posterior.system.orders)
                    scores = grid_scores(posterior.system.terms, scope)
            scores = scores.view(len(self.items), len(part))
            yield slice(start, start + len(part)), scores, scope

    def _places(self, queries: int) -> tuple[Tensor, Tensor]:
        query = torch.arange(queries, device=self.items.device).repeat(len(self.items))
        return query, torch.arange(len(self.items), device=query.device).repeat_interleave(queries)

    def _by_rows(self, queries: Observations, draw: int | None) -> Tensor:
        posterior, (query, item) = self.posterior, self._places(len(queries))
        rows = queries.take(query)
        rows.item.copy_(self.items[item])
        batch = make_batch(posterior.design, rows, posterior.system.listed_orders)
        values = posterior.means(batch.keys) if draw is None else [posterior.draw(batch.keys, draw)]
        return _mean_score(posterior, batch, values)

    def _by_grid(self, queries: Observations, draw: int | None) -> Tensor:
        posterior = self.posterior
        system = posterior.system
        grid = GridQueries(posterior.design, queries, system.orders).against(self._items)
        values = posterior.means(grid.keys) if draw is None else [posterior.draw(grid.keys, draw)]
        if system.network is None:
            return _mean_score(posterior, grid, values)
        return _mean_score(posterior, grid.rows(*self._places(len(queries))), values)


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The k best finite scores in each column: (column, row, rank from 1), column by column.

    Ties go to the lower row. The k-th largest maximum of a block of rows cannot exceed the k-th
    largest score, so only the few scores that reach it need sorting.
    """
    rows, columns = scores.shape
    block = max(rows // (16 * k), 1)
    whole = rows // block * block
    maxima = torch.cat([scores[:whole].view(-1, block, columns).amax(1), scores[whole:]])
    floor = maxima.T.topk(min(k, len(maxima))).values[:, -1].clamp_min(-torch.finfo().max)
    column, which = (maxima >= floor).T.nonzero().unbind(1)
    tail = which >= whole // block
    first = torch.where(tail, which - whole // block + whole, which * block)
    source, row = spans(first, torch.where(tail, 1, block))
    column = column[source]
    reaching = scores[row, column] >= floor[column]
    row, column = row[reaching], column[reaching]
    order = order_by(column, -scores[row, column])
    row, column = row[order], column[order]
    rank = torch.arange(1, len(row) + 1, device=row.device) - torch.searchsorted(column, column)
    return column[rank <= k], row[rank <= k], rank[rank <= k]

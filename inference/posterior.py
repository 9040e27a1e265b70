"""A finished fit, and the scores that it gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from bpfis.inference.guide import Guide
from bpfis.inference.history import History
from bpfis.model.batch import Batch, Grid, grid_fields, item_part, make_batch, query_part
from bpfis.model.design import Design, Observations
from bpfis.model.hyper import Hyper
from bpfis.model.matrix import Sparse, spans, starts_of
from bpfis.model.scores import Values, grid_scores, row_scores
from bpfis.model.structure import Structure

# About how many numbers the largest tensor of a chunk holds.
CHUNK = 1 << 22


@dataclass(frozen=True, eq=False)
class Posterior:
    """An equal mixture of guides over the same keys: one after SVI, many after full Gibbs."""

    members: list[Guide]
    rows: Observations  # the data, sorted by user
    seed: int
    history: History | None = None

    @property
    def structure(self) -> Structure:
        return self.members[0].model.structure

    @property
    def design(self) -> Design:
        return self.members[0].model.design

    def member(self, draw: int) -> Guide:
        # Stepping by a prime spreads a few consecutive draws over the whole chain.
        return self.members[draw * 7919 % len(self.members)]

    def means(self, keys: dict[str, Tensor]) -> Iterator[tuple[Guide, Values]]:
        places = self.members[0].places(keys)
        return ((member, member.mean(keys, places)) for member in self.members)

    def draws(self, keys: dict[str, Tensor], draws: list[int]) -> tuple[Values, list[Hyper]]:
        """The numbered draws of every site, along dimension 1, and the priors of each."""
        numbers = torch.tensor(draws, device=self.design.device)
        hypers = [self.member(draw).model.hyper for draw in draws]
        if len(self.members) == 1:
            return self.members[0].draws(keys, self.seed, numbers), hypers
        places = self.members[0].places(keys)
        parts = [
            self.member(draw).draws(keys, self.seed, number, places)
            for draw, number in zip(draws, numbers[:, None], strict=True)
        ]
        sites = [name for name, site in self.structure.sites.items() if site.space in keys]
        values = {name: torch.cat([part[name] for part in parts], 1) for name in sites}
        return values | {"offset": torch.stack([part["offset"] for part in parts])}, hypers

    def draw(self, keys: dict[str, Tensor], draw: int, places: dict | None = None) -> Values:
        number = torch.tensor([draw], device=self.design.device)
        values = self.member(draw).draws(keys, self.seed, number, places)
        return {name: value[:, 0] if value.ndim > 1 else value for name, value in values.items()}

    def row_index(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """How many rows each of `users` has, and where all those rows are."""
        first = torch.searchsorted(self.rows.user, users)
        lengths = torch.searchsorted(self.rows.user, users, right=True) - first
        return lengths, spans(first, lengths)[1]

    def seen(self, users: Tensor) -> Sparse:
        """(users, items): the items in each user's rows."""
        lengths, index = self.row_index(users)
        return Sparse(starts_of(lengths), self.rows.item[index].int(), None, self.design.items)

    def costs(self, rows: Observations, orders: range) -> Tensor:
        """About how many entries each row has, its pairs and triples included."""
        design = self.design
        length = design.item_gated.lengths[rows.item] + design.user_gated.lengths[rows.user]
        length = (length + rows.gated.lengths).float()
        return 1 + length + sum(length**order / (2, 6)[order - 2] for order in orders)

    def batches(self, rows: Observations, width: int = 1) -> Iterator[Batch]:
        """`rows` in order, in batches that stay small with `width` values for each entry."""
        orders = self.structure.explicit_orders
        cost = (self.costs(rows, orders) + self.structure.k).double().cumsum(0) * width
        stops = (cost // CHUNK).unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        for start, stop in zip([0, *stops], stops, strict=False):
            yield make_batch(self.design, rows.between(start, stop), orders)

    def scores(self, rows: Observations) -> Tensor:
        """(rows,): the score at each member's mean, averaged over members."""
        parts = [
            reduce(add, (self._score(member, batch, at) for member, at in self.means(batch.keys)))
            / len(self.members)
            for batch in self.batches(rows)
        ]
        return torch.cat([torch.zeros(0, device=self.design.device), *parts]) + self._past(rows)

    def score_draws(self, rows: Observations, count: int) -> Tensor:
        """(rows, count)"""
        parts = [torch.zeros(0, count, device=self.design.device)]
        for batch in self.batches(rows):
            places = self.members[0].places(batch.keys)
            draws = [
                self._score(self.member(draw), batch, self.draw(batch.keys, draw, places))
                for draw in range(count)
            ]
            parts.append(torch.stack(draws, 1))
        return torch.cat(parts) + self._past(rows)[:, None]

    def noise_variance(self, user: Tensor) -> Tensor:
        """(rows,): the expected variance of each user's ratings about their scores."""
        variances = []
        for member in self.members:
            log_variance = 2 * member.model.hyper.log_noise.expand(len(user))
            if self.structure.user_noise:
                loc, log_scale = member.rows({"user": user})["user_noise"][..., 0].T
                log_variance = log_variance + 2 * (loc + (2 * log_scale).exp())
            variances.append(log_variance.exp())
        return torch.stack(variances).mean(0)

    def _score(self, member: Guide, batch: Batch, values: Values) -> Tensor:
        with torch.no_grad():
            return row_scores(self.structure, batch, values, member.model.network)

    def _past(self, rows: Observations) -> Tensor:
        """(rows,): what the user's history adds."""
        total = torch.zeros(len(rows), device=self.design.device)
        if self.history is None:
            return total
        row, _, weight = self.history.terms(rows, self.seen)
        return total.index_add_(0, row, weight)


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Scores queries against one list of items, a chunk at a time."""

    posterior: Posterior
    items: Tensor

    @cached_property
    def _items(self) -> dict:
        return item_part(self.posterior.design, self.items, self.posterior.structure.orders)

    @cached_property
    def _item_means(self) -> list[Values]:
        return [values for _, values in self.posterior.means({"item": self.items})]

    @cached_property
    def _past(self) -> Sparse | None:
        history = self.posterior.history
        return None if history is None else history.of_items(self.items)

    def chunks(
        self, queries: Observations, draw: int | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield spans of `queries` with their (items, queries) scores: the mean, or one draw."""
        posterior, design = self.posterior, self.posterior.design
        # A gated feature outside the item can pair with the item's, which a grid does not list.
        by_rows = (
            queries.gated.entries or design.user_gated.entries or posterior.members[0].pair_guide
        )
        height = len(self.items) + design.features
        if not by_rows:
            height += sum(sets.shape[1] for sets in self._items["sets"].values())
        if by_rows or posterior.members[0].model.network is not None:
            height *= 4 + posterior.structure.k // 2
        size = max(CHUNK // max(height, 1), 1)
        for start in range(0, len(queries), size):
            part = queries.between(start, start + size)
            scores = self._by_rows(part, draw) if by_rows else self._by_grid(part, draw)
            if self._past is not None and posterior.history is not None:
                scores += self._past @ posterior.history.chosen(posterior.seen(part.user))
            yield slice(start, start + len(part)), scores

    def _places(self, queries: int) -> tuple[Tensor, Tensor]:
        query = torch.arange(queries, device=self.items.device).repeat(len(self.items))
        return query, torch.arange(len(self.items), device=query.device).repeat_interleave(queries)

    @torch.no_grad()
    def _by_rows(self, queries: Observations, draw: int | None) -> Tensor:
        query, item = self._places(len(queries))
        rows = queries.take(query)
        rows.item.copy_(self.items[item])
        batch = make_batch(self.posterior.design, rows, self.posterior.structure.explicit_orders)
        if draw is None:
            values = [values for _, values in self.posterior.means(batch.keys)]
        else:
            values = [self.posterior.draw(batch.keys, draw)]
        return self._average(batch, values).view(len(self.items), len(queries))

    @torch.no_grad()
    def _by_grid(self, queries: Observations, draw: int | None) -> Tensor:
        posterior = self.posterior
        of_queries = query_part(posterior.design, queries, posterior.structure.orders)
        grid = Grid(**grid_fields(of_queries, self._items, self.items))
        if draw is None:
            means = zip(posterior.means(of_queries["keys"]), self._item_means, strict=True)
            values = [of_query | of_item for (_, of_query), of_item in means]
        else:
            values = [posterior.draw(grid.keys, draw)]
        if posterior.members[0].model.network is None:
            return self._average(grid, values)
        batch = grid.rows(*self._places(len(queries)))
        return self._average(batch, values).view(len(self.items), len(queries))

    def _average(self, batch: Batch | Grid, values: list[Values]) -> Tensor:
        structure, network = self.posterior.structure, self.posterior.members[0].model.network

        def score(one: Values) -> Tensor:
            if isinstance(batch, Grid):
                return grid_scores(structure, batch, one)
            return row_scores(structure, batch, one, network)

        total = score(values[0])
        for one in values[1:]:
            total += score(one)
        return total if len(values) == 1 else total.div_(len(values))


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
    order = scores[row, column].argsort(descending=True, stable=True)
    order = order[column[order].argsort(stable=True)]
    row, column = row[order], column[order]
    rank = torch.arange(1, len(row) + 1, device=row.device) - torch.searchsorted(column, column)
    return column[rank <= k], row[rank <= k], rank[rank <= k]

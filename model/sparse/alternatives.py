"""The alternatives that a softmax choice is compared with."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import spans

FEW_CONTEXTS = 12


@dataclass(frozen=True, eq=False)
class Proposal:
    """Draws items by the square root of their popularity.

    An item that a draw reaches with probability p stands for 1 / p items, which makes the
    softmax's denominator unbiased.
    """

    probability: Tensor  # (items,)

    @classmethod
    def by_popularity(cls, counts: Tensor) -> "Proposal":
        """Items that nobody chose are left out: they may be new rather than unwanted."""
        weight = counts.double().sqrt()
        return cls(weight / weight.sum())

    @cached_property
    def support(self) -> Tensor:
        return self.probability.nonzero()[:, 0]

    @cached_property
    def _edges(self) -> Tensor:
        """On the host, since a GPU has no deterministic running sum of floats."""
        return self.probability.cpu().cumsum(0).to(self.probability.device)

    def covers(self, draws: int) -> bool:
        """Whether the catalogue is so small that all of it is used."""
        return len(self.support) <= draws

    def reach(self, draws: int) -> Tensor:
        """The probability that each item is among `draws` draws."""
        if self.covers(draws):
            return (self.probability > 0).float()
        return -torch.expm1(draws * torch.log1p(-self.probability)).float()

    def draw(self, sets: int, draws: int, rng: torch.Generator) -> Tensor:
        """(sets, at most `draws`), with repeats."""
        if self.covers(draws):
            return self.support.expand(sets, -1)
        edges = self._edges
        points = torch.rand(sets, draws, generator=rng, device=edges.device).double()
        return torch.searchsorted(edges, points * edges[-1], right=True)


def queries_of(chosen: Observations) -> tuple[Observations, Tensor]:
    """A row for each distinct user in each distinct context, and which of them each row is."""
    every, query = torch.arange(len(chosen), device=chosen.user.device), chosen.queries
    return chosen.take(query.new_empty(count_of(query)).scatter_(0, query, every)), query


def count_of(codes: Tensor) -> int:
    return int(codes.max()) + 1 if len(codes) else 0


def few_contexts(chosen: Observations) -> bool:
    """Whether users have so few that each can have all of its user's alternatives."""
    return not chosen.side.entries or count_of(chosen.queries) <= FEW_CONTEXTS * len(
        chosen.user.unique()
    )


def choice_sets(
    chosen: Observations, proposal: Proposal, draws: int, rng: torch.Generator
) -> Observations:
    """Write choices out as rows: each query's own items, and drawn alternatives.

    A user's contexts have the same alternatives where they can. The luck of the draw would
    otherwise pass for a difference between them.
    """
    queries, query = queries_of(chosen)
    items, group = len(proposal.probability), torch.arange(len(queries), device=query.device)
    group = queries.user.unique(return_inverse=True)[1] if few_contexts(chosen) else group
    each = torch.arange(count_of(group), device=query.device)[:, None]
    drawn = each * items + proposal.draw(len(each), draws, rng)
    own = group[query] * items + chosen.item
    places = torch.cat([own, drawn.flatten()]).unique()
    exposure = torch.where(
        torch.isin(places, own), 0.0, -proposal.reach(draws)[places % items].log()
    )
    first = torch.searchsorted(places, group * items)
    choice, place = spans(first, torch.searchsorted(places, (group + 1) * items) - first)
    item, choice = places[place] % items, choice.long()
    picked = torch.searchsorted(choice * items + item, query * items + chosen.item)
    count = picked.bincount(minlength=len(item)).float()
    return replace(
        queries.take(choice), item=item, response=count, choice=choice, exposure=exposure[place]
    )

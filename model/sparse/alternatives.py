"""The alternatives that a softmax choice is compared with."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bpfis.model.sparse.design import Observations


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
    """The distinct occasions of choice, and each row's: a user, or the row if it has context."""
    every = torch.arange(len(chosen), device=chosen.user.device)
    if chosen.side.entries:
        return chosen, every
    users, query = chosen.user.unique(return_inverse=True)
    return chosen.take(torch.empty_like(users).scatter_(0, query, every)), query


def choice_sets(
    chosen: Observations, proposal: Proposal, draws: int, rng: torch.Generator
) -> Observations:
    """Write choices out as rows: each query's own items, and its own drawn alternatives."""
    queries, query = queries_of(chosen)
    items = len(proposal.probability)
    each = torch.arange(len(queries), device=query.device)[:, None]
    drawn = each * items + proposal.draw(len(queries), draws, rng)
    places, place = torch.cat([query * items + chosen.item, drawn.flatten()]).unique(
        return_inverse=True
    )
    count = place[: len(chosen)].bincount(minlength=len(places)).float()
    choice, item = places // items, places % items
    exposure = torch.where(count > 0, 0.0, -proposal.reach(draws)[item].log())
    return replace(
        queries.take(choice), item=item, response=count, choice=choice, exposure=exposure
    )

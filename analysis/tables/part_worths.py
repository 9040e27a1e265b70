"""Draws of what each attribute is worth, to some users and to the population."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.columns import Columns
from bpfis.inference.posterior import Posterior
from bpfis.model.rng import generator_for, uniform
from bpfis.model.sparse.batch import make_batch
from bpfis.model.sparse.design import set_members
from bpfis.model.sparse.matrix import find, spaced
from bpfis.model.terms.parts import effects

LEAST_DRAWS = 200
PANEL, NUMBERS_AT_ONCE = 2000, 1 << 22  # the first is the users who stand for all


def numbered_draws(posterior: Posterior) -> list[int]:
    """Every kept draw as often. Where there are few, unknown users and items are drawn anew."""
    return list(range(-(-LEAST_DRAWS // posterior.members) * posterior.members))


def interval(draws: Tensor, level: float = 0.9) -> tuple[Tensor, Tensor]:
    """Of draws along the last dimension, which may be infinite."""
    ordered, tail = draws.sort(-1).values, int((1 - level) / 2 * draws.shape[-1])
    return ordered[..., tail], ordered[..., -1 - tail]


class PartWorths:
    """A part-worth is 0 in a draw that ignores it. A pair adds its part in an average offer."""

    def __init__(self, posterior: Posterior) -> None:
        assert posterior.design.attributes is not None
        self.posterior, self.attributes = posterior, posterior.design.attributes
        self.draws = numbered_draws(posterior)
        self.panel = spaced(posterior.rows.user.unique_consecutive(), PANEL)

    def of(self, users: Tensor) -> Tensor:
        """(users, features, draws), for sorted users."""
        return torch.cat([self._of(part)[0] for part in self._split(users)])

    def weights(self, users: Tensor) -> Tensor:
        """(users,): their sampling weights, as shares."""
        rows = self.posterior.rows
        weight = torch.ones(self.posterior.design.users, device=users.device)
        if rows.weight is not None:
            weight.fill_(float(rows.weight.median()))[rows.user] = rows.weight.float()
        return weight[users] / weight[users].sum()

    def averaged(self, of_panel: Tensor) -> Tensor:
        """(users, ..., draws) -> (..., draws): the population's mean.

        Each draw weighs users by a Bayesian bootstrap, since they are a sample of the population.
        """
        rng = generator_for(of_panel.device, self.posterior.seed, 2**34)
        weights = -uniform(of_panel.new_empty(len(of_panel), len(self.draws)), rng).neg().log1p()
        weights = weights * self.weights(self.panel)[:, None]
        return torch.einsum("u...d,ud->...d", of_panel, weights / weights.sum(0))

    @cached_property
    def of_panel(self) -> Tensor:
        return self.of(self.panel)

    @cached_property
    def population(self) -> Tensor:
        """(features, draws)"""
        return self.averaged(self.of_panel)

    def columns(self, users: Tensor, tables: dict[int, Columns]) -> Columns:
        """As `Totals.columns`."""
        found = {}
        own = [(x.mean(-1), *interval(x)) for x in map(self.of, self._split(users))]
        shared = self.population.mean(-1), *interval(self.population)
        for end, mine, everyones in zip(
            ("", "_lower", "_upper"), zip(*own, strict=True), shared, strict=True
        ):
            found[f"total{end}"] = torch.cat(mine)
            found[f"population{end}"] = everyones.expand(len(users), -1)
        return {name: column.flatten() for name, column in found.items()}

    def of_sets(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of some pairs' weights over the users who met them, and its sd."""
        keys = members @ [self.posterior.design.features, 1]
        wanted = self.panel.new_tensor(keys)
        total = torch.zeros(len(keys), len(self.draws), device=wanted.device)
        count = torch.zeros(len(keys), device=wanted.device)
        size, shares = self.posterior.design.features**2, self.weights(self.panel)
        for part in self._split(self.panel):
            _, cells, weights = self._of(part)
            place, known = find(wanted, cells % size)
            share = shares[torch.searchsorted(self.panel, cells[known] // size)]
            total.index_add_(0, place[known], share[:, None] * weights[known])
            count.index_add_(0, place[known], share)
        mean = (total / count[:, None]).double().cpu()
        return mean.mean(1).numpy(), mean.std(1).numpy()

    def _split(self, users: Tensor) -> tuple[Tensor, ...]:
        features = self.posterior.design.features
        each = len(self.draws) * features * (1 + features + self.posterior.system.k)
        return users.split(max(NUMBERS_AT_ONCE // max(each, 1), 1))

    @torch.no_grad()
    def _of(self, users: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The part-worths; and for each pair that these users met, its cell and its weights."""
        posterior, system, size = self.posterior, self.posterior.system, len(self.attributes.usual)
        rows = posterior.rows.take(posterior.rows.index_of(users)[1])
        batch = make_batch(posterior.design, rows, system.orders, users)
        keys = {space: x for space, x in batch.keys.items() if space not in ("items", "sides")}
        scope = system.scope(batch, posterior.draws(keys, self.draws))

        def weights(order: int) -> Tensor:
            found = effects(system.terms, scope, order)[0]
            return found * scope.selection(order) if system.selects else found

        worths, sets = weights(1), users[:0]
        of_pairs = worths[:0]
        if system.orders:
            sets, of_pairs = batch.keys["pair_cells"], weights(2)
            others = set_members(sets, size, 2).flip(0)
            for parent, other in zip(batch.parents(2), others, strict=True):
                worths = worths.index_add(0, parent, of_pairs * self.attributes.usual[other, None])
        shape = len(users), size, len(self.draws)
        return self.attributes.centred(worths).view(shape), sets, of_pairs

"""The model that is fitted, over only the cells that a batch touches."""

from dataclasses import dataclass, replace

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.cells import Cells, Constants, Plates, Shares
from bpfis.model.default import story
from bpfis.model.priors import Priors, logit
from bpfis.model.selection import Selection
from bpfis.model.slabs import Personal
from bpfis.model.sparse.batch import Batch, Choices
from bpfis.model.sparse.design import Design
from bpfis.model.system import System
from bpfis.model.terms.scoring import Values


@dataclass(frozen=True, eq=False)
class Model:
    system: System
    priors: Priors

    def __call__(
        self, batch: Batch | Choices, hyper: Values, shares: Shares, observed: bool = True
    ) -> Tensor:
        """Draw everything that a batch touches, observe its responses, and return its scores."""
        if not self.is_default or not isinstance(batch, Batch) or shares:
            return self.by_terms(batch, hyper, shares, observed)
        data = Cells(self.system, self.priors, batch, hyper, observed)
        with Constants(data.rates):
            return story(data)

    @property
    def is_default(self) -> bool:
        """Whether `default.story` tells it."""
        system, likelihood = self.system, self.system.likelihood
        personal = isinstance(system.slab, Personal) and system.selects and self.users_apart
        plain = [*system.orders] == [2] and not system.pooled and self.priors.groups == 1
        return personal and plain and not likelihood.chooses

    def by_terms(
        self, batch: Batch | Choices, hyper: Values, shares: Shares, observed: bool = True
    ) -> Tensor:
        """The story of every other system: its terms say which sites it has, and how they score."""
        system, priors, keys = self.system, self.priors, batch.keys
        plate, drawn = Plates(keys, shares), {}

        # Each user switches features on or off. Their gates, and a coin where the heredity leaves
        # it open, say which pairs are allowed; of those, they use some.
        for name, site in system.selections.items():
            with plate(site.space):
                cells = keys[site.space]
                drawn[name] = pyro.sample(name, _selections(priors.rate(name, cells, hyper), cells))
        if "gate" in drawn:  # among offers, one gate covers a column
            drawn["gate"] = self.design.tied(drawn["gate"], -1)

        # Weights are Normal. Those under gates have the slab's prior, by default a Normal too.
        for name, site in system.weights.items():
            with plate(site.space):
                family = system.slab.distribution if name in ("feature", "side") else dist.Normal
                family = system.slab.of_tastes if site.floor else family
                prior = family(*priors.of_weights(site, keys[site.space], hyper))
                drawn[name] = pyro.sample(name, prior.to_event(1 - prior.event_dim))
        with plate("shared"):
            for name, scale in system.points.items():
                zero = hyper["offset"].new_zeros(1)
                drawn[name] = pyro.sample(name, dist.Normal(zero, zero + scale))

        # The terms add up to a score, around which the response is drawn.
        particles = Particles(system, drawn)
        score = particles.outward(system.score(batch, hyper | particles.values))
        parameters = system.likelihood.parameters(batch, particles.values)
        parameters = {name: particles.outward(value) for name, value in parameters.items()}
        system.likelihood.observe(batch, score, parameters, observed)
        return score

    @property
    def design(self) -> Design:
        return self.priors.design

    def on(self, design: Design) -> "Model":
        """The same model, of more users or items."""
        return replace(self, priors=replace(self.priors, design=design))

    def with_coins(self) -> "Model":
        """The same model, with no coin pooled."""
        return replace(self, system=replace(self.system, pooled=False))

    @property
    def sums_out(self) -> bool:
        """Whether the structured guide's step covers each user, given all that users share."""
        system = self.system
        return (
            self.users_apart
            and not system.likelihood.in_sets
            and (not system.likelihood.chooses or (system.selects and bool(system.tastes)))
        )

    @property
    def samples_users(self) -> bool:
        """Whether Gibbs can draw each user's own variables, given all that users share."""
        likelihood = self.system.likelihood
        normal = self.system.slab.own is None
        return self.users_apart and normal and (likelihood.conjugate or likelihood.in_sets)

    @property
    def users_apart(self) -> bool:
        """Each user has selections of their own, and scores are linear in their weights."""
        system = self.system
        has_ids = "items" in system.spaces or system.likelihood.in_sets
        return system.network is None and self.design.owner is None and has_ids


class Particles:
    """Pyro puts parallel draws on the left of a site. Scoring wants them in dimension 1."""

    def __init__(self, system: System, drawn: Values) -> None:
        own = {name: 1 + (name in system.weights) for name in drawn}
        leading = {value.shape[: -own[name]] for name, value in drawn.items()}
        self.shape = torch.broadcast_shapes(*leading) if len(leading) > 1 else leading.pop()
        self.values = dict(drawn)
        for name, value in drawn.items() if self.shape else ():
            tail = value.shape[-own[name] :]
            flat = value.expand(*self.shape, *tail).reshape(self.shape.numel(), *tail)
            self.values[name] = flat.transpose(0, 1)

    def outward(self, of_rows: Tensor) -> Tensor:
        return of_rows.T.reshape(*self.shape, len(of_rows)) if self.shape else of_rows


def _selections(rate: Tensor, keys: Tensor) -> Selection:
    return Selection(logits=logit(rate).expand(len(keys)))

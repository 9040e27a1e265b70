"""The model that is fitted: the story of `literal.py`, over only the cells that a batch touches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from bpfis.model.priors import Priors, logit
from bpfis.model.selection import Selection
from bpfis.model.sparse.batch import Batch, Choices, Keys
from bpfis.model.sparse.design import Design
from bpfis.model.system import System
from bpfis.model.terms.scoring import Values

Shares = Mapping[str, Tensor | float]


@dataclass(frozen=True, eq=False)
class Model:
    system: System
    priors: Priors

    def __call__(
        self, batch: Batch | Choices, hyper: Values, shares: Shares, observed: bool = True
    ) -> Tensor:
        """Draw everything that a batch touches, observe its responses, and return its scores."""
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

        # Weights are Normal. Features' have the slab's prior, which by default is Normal too.
        for name, site in system.weights.items():
            with plate(site.space):
                family = system.slab.distribution if name in ("feature", "side") else dist.Normal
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
        return self.users_apart and (likelihood.conjugate or likelihood.in_sets)

    @property
    def users_apart(self) -> bool:
        """Each user has selections of their own, and scores are linear in their weights."""
        system = self.system
        has_ids = "items" in system.spaces or system.likelihood.in_sets
        return system.network is None and self.design.owner is None and has_ids


class Plates:
    """A plate for each space of a batch, and one of size 1 for what all rows share.

    `shares` gives the part of each key's prior that the batch carries; it is 1 where a space is
    not named. A key's shares add up to 1 over an epoch, so that its KL counts once.
    """

    def __init__(self, keys: Keys, shares: Shares) -> None:
        self.sizes = {"shared": 1} | {space: len(codes) for space, codes in keys.items()}
        self.shares, self.device = shares, str(keys["users"].device)
        self.plates: dict[str, pyro.plate] = {}

    @contextmanager
    def __call__(self, space: str) -> Iterator[None]:
        if not self.sizes[space]:  # Pyro has no empty plate
            with poutine.block():
                yield
            return
        if space not in self.plates:
            self.plates[space] = pyro.plate(space, self.sizes[space], dim=-1, device=self.device)
        # As a tensor, because Pyro refuses a plain 0, the share of a prior counted elsewhere.
        with self.plates[space], poutine.scale(scale=torch.as_tensor(self.shares.get(space, 1.0))):
            yield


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

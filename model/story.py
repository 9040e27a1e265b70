"""The sparse form: the story of `literal.py`, over only the cells that a batch touches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from bpfis.model.batch import Batch, Choices
from bpfis.model.design import Design
from bpfis.model.hyper import Hyper, logit
from bpfis.model.interactions import Interaction
from bpfis.model.likelihoods import observe, row_noise
from bpfis.model.scores import Values, grid_scores, row_scores
from bpfis.model.structure import Structure


@dataclass(eq=False)
class Model:
    structure: Structure
    design: Design
    hyper: Hyper
    network: Interaction | None = None

    def __call__(self, batch: Batch | Choices, shares: Mapping[str, Tensor | float]) -> None:
        """Tell the story of one batch.

        `shares` gives, for each space, the part of each row's prior that this batch carries.
        A row's shares add up to 1 over an epoch, so its KL counts once.
        """
        values = self.constants()
        for space in self.structure.spaces:
            keys = batch.keys[space]
            sites = {
                name: site for name, site in self.structure.sites.items() if site.space == space
            }
            if not len(keys):
                for name, (_, width) in sites.items():
                    values[name] = keys.new_zeros((0, width) if width else (0,)).float()
                continue
            plate = pyro.plate(f"{space}s", len(keys), device=str(keys.device))
            # Pyro refuses a plain scale of 0, which is the share of a prior counted elsewhere.
            with plate, poutine.scale(scale=torch.as_tensor(shares[space])):
                values |= {name: pyro.sample(name, self.prior(name, keys)) for name in sites}
        if isinstance(batch, Choices):
            score = grid_scores(self.structure, batch, values)
        else:
            score = row_scores(self.structure, batch, values, self.network)
        if score.numel():
            log_noise = row_noise(batch, values, self.hyper.log_noise)
            observe(self.structure.likelihood, batch, score, log_noise)

    def prior(self, name: str, keys: Tensor) -> dist.TorchDistribution:
        site = self.structure.sites[name]
        if not site.width:
            return dist.Bernoulli(logits=logit(self.hyper.rate(self.design, name, keys)))
        loc, scale = self.hyper.slab(self.design, name, site.space, keys)
        if name in ("feature", "side") and self.structure.slab == "laplace":
            return dist.Laplace(loc, scale / math.sqrt(2)).to_event(1)
        if name in ("feature", "side") and self.structure.slab == "group-lasso":
            return GroupLaplace(loc, scale)
        return dist.Normal(loc, scale).to_event(1)

    def constants(self) -> Values:
        """What the score needs beside the sites: the offset, and the mean of pooled coins."""
        values = {"offset": self.hyper.offset}
        if self.structure.pooled:
            values |= {f"coin{order}": rate.mean() for order, rate in self.hyper.coin_rate.items()}
        return values


class GroupLaplace(dist.TorchDistribution):
    """The prior whose log-density is the group lasso's penalty, with the given mean and scale."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.real_vector

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.scale = loc, scale
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        width = self.event_shape[0]
        unit = self.scale / math.sqrt(width + 1)
        sphere = math.log(2) + width / 2 * math.log(math.pi) - math.lgamma(width / 2)
        length = torch.linalg.vector_norm((value - self.loc) / unit, dim=-1)
        return -length - unit.log().sum(-1) - sphere - math.lgamma(width)

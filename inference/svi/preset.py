"""The paper's own guide, which stores nothing for each pair."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

from bpfis.inference.svi.guide import Guide
from bpfis.model.priors import logit
from bpfis.model.rng import generator_for, normal
from bpfis.model.sparse.batch import Keys
from bpfis.model.sparse.design import set_members
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site

# Where the authors' code starts: the scale of every weight, and each gate's probability.
START_SCALE, START_INCLUSION = 0.01, 0.8
SAMPLED_PAIRS = 4096


class PairGuide(nn.Module):
    """A pair's weight has mean `mu · f(v_i * v_j)` and scale `|sigma · f(v_i * v_j)|`.

    `f` is the identity for BP-FM and one hidden layer for BP-NFM. A row has hundreds of pairs, so
    whatever all of them get drowns it. Hence the scale can reach 0, and the layer has no bias.
    Models saved in format version 1 keep their bias, and a softplus for the absolute value.
    """

    version1: Tensor

    def __init__(self, features: int, k: int, neural: bool) -> None:
        super().__init__()
        self.embedding = nn.Parameter(START_SCALE * torch.randn(features, k))
        layers = [nn.Linear(k, k)] if neural else []
        for layer in layers:
            nn.init.eye_(layer.weight)
        self.network: Any = nn.ModuleList(layers)
        self.mu = nn.Parameter(torch.ones(k))
        self.sigma = nn.Parameter(torch.full((k,), 0.1))
        self.register_buffer("version1", torch.zeros(()))

    def forward(self, pairs: Tensor) -> Tensor:
        """pairs: (2, pairs) feature codes -> (pairs, 2, 1): the mean and the log of the scale."""
        first, second = (self.embedding.index_select(0, member) for member in pairs)
        hidden = first * second
        for layer in self.network:
            hidden = linear(hidden, layer.weight, layer.bias * self.version1).relu()
        signed = hidden @ self.sigma
        scale = torch.where(self.version1 > 0, softplus(signed), signed.abs()) + 1e-6
        return torch.stack([hidden @ self.mu, scale.log()], 1)[..., None]

    def total_kl(self, samples: int, rng: torch.Generator) -> Tensor:
        """The KL of every pair's weight from a unit Normal, estimated from sampled pairs."""
        features, device = len(self.embedding), self.embedding.device
        first = torch.randint(features, (samples,), generator=rng, device=device)
        gap = torch.randint(1, features, (samples,), generator=rng, device=device)
        loc, log_scale = self(torch.stack([first, (first + gap) % features])).unbind(1)
        divergence = (loc.square() + (2 * log_scale).exp() - 1) / 2 - log_scale
        return divergence.mean() * (features * (features - 1) / 2)


@dataclass(eq=False)
class PaperGuide(Guide):
    """Pairs' weights come from `pairs`, and their coins from their features' gates."""

    pairs: PairGuide

    @cached_property
    def sites(self) -> dict[str, Site]:
        return {
            n: x for n, x in self.model.system.sites.items() if n not in ("pair_weight", "coin2")
        }

    def initialise(self, seed: int) -> None:
        for name, site in self.sites.items():
            table = self.tables[name] = self.prior_rows(site, self.keys[site.space])
            if site.width:
                standard = normal(table[:, 0], generator_for(table.device, seed, *name.encode()))
                table[:, 0], table[:, 1] = START_SCALE * standard, math.log(START_SCALE)
            else:
                prior = self.model.priors.rate(name, self.keys[site.space], self.hyper)
                table += logit(torch.full_like(table, START_INCLUSION)) - logit(prior)

    def parameters(self, keys: Keys, rows: Values) -> Values:
        parameters, size = super().parameters(keys, rows), self.model.design.features
        if "pairs" in keys:
            parameters["pair_weight"] = self.pairs(set_members(keys["pairs"], size, 2))
        if "pairs" in keys and self.model.system.coin_orders and "pair_cells" in keys:
            first = keys["pair_cells"] // size
            second = first // size * size + keys["pair_cells"] % size
            cells = torch.searchsorted(keys["cells"], torch.stack([first, second]))
            parameters["coin2"] = logit(parameters["gate"].sigmoid()[cells].prod(0))
        return parameters

    def modules(self) -> dict[str, nn.Module]:
        return super().modules() | {"pair_guide": self.pairs}

    def whole_kls(self, rng: torch.Generator) -> Values:
        return {"pairs": self.pairs.total_kl(SAMPLED_PAIRS, rng)}

    def copy(self, keys: Keys) -> Self:
        return replace(super().copy(keys), pairs=deepcopy(self.pairs))

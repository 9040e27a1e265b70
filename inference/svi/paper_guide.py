"""The paper's guide for pairs, which stores nothing for each pair."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

# Where the authors' code starts: the scale of every weight, and each gate's probability.
START_SCALE, START_INCLUSION = 0.01, 0.8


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

"""The paper's guide for pairs, which stores nothing for each pair."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


class PairGuide(nn.Module):
    """A pair's weight has mean `mu · f(v_i * v_j)` and scale `softplus(sigma · f(v_i * v_j))`.

    `f` is the identity for BP-FM and one hidden layer for BP-NFM. The paper's scale can be
    negative, hence the softplus.
    """

    def __init__(self, features: int, k: int, neural: bool) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.1 * torch.randn(features, k))
        self.network = nn.Sequential(nn.Linear(k, k), nn.ReLU()) if neural else nn.Identity()
        self.mu = nn.Parameter(torch.ones(k))
        self.sigma = nn.Parameter(torch.zeros(k))

    def forward(self, pairs: Tensor) -> Tensor:
        """pairs: (2, pairs) feature codes -> (pairs, 2, 1): the mean and the log of the scale."""
        first, second = (self.embedding.index_select(0, member) for member in pairs)
        hidden = self.network(first * second)
        scale = softplus(hidden @ self.sigma) + 1e-6
        return torch.stack([hidden @ self.mu, scale.log()], 1)[..., None]

    def total_kl(self, samples: int, rng: torch.Generator) -> Tensor:
        """The KL of every pair's weight from a unit Normal, estimated from sampled pairs."""
        features, device = len(self.embedding), self.embedding.device
        first = torch.randint(features, (samples,), generator=rng, device=device)
        gap = torch.randint(1, features, (samples,), generator=rng, device=device)
        loc, log_scale = self(torch.stack([first, (first + gap) % features])).unbind(1)
        divergence = (loc.square() + (2 * log_scale).exp() - 1) / 2 - log_scale
        return divergence.mean() * (features * (features - 1) / 2)

"""A selection's prior, and the relaxed Bernoulli that stands for it in a guide.

Comparing a relaxed density with a Bernoulli's mass does not return the prior when there is no
data. So a relaxed draw carries the probability that it stands for, and both distributions score
that instead. Their difference is then the exact Bernoulli KL, under any of Pyro's ELBOs.
"""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from bpfis.model.rng import logistic


class Selection(dist.Bernoulli):
    """A Bernoulli that can also score the draws of a `RelaxedSelection`."""

    def log_prob(self, value: Any) -> Tensor:
        if not hasattr(value, "probability"):
            return super().log_prob(value)
        return value.probability * self.logits - softplus(self.logits)


class RelaxedSelection(dist.TorchDistribution):
    """A Bernoulli whose draws are softened (binary Concrete) so that gradients pass.

    Where no gradient is taken, as in `Predictive`, its draws are 0 or 1 unless it is `soft`.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.unit_interval
    has_rsample = True

    def __init__(
        self, logits: Tensor, temperature: float, rng: Any = None, soft: bool = False
    ) -> None:
        self.logits, self.temperature, self.rng, self.soft = logits, temperature, rng, soft
        super().__init__(logits.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "RelaxedSelection":
        return RelaxedSelection(
            self.logits.expand(batch_shape), self.temperature, self.rng, self.soft
        )

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        logits = self.logits.expand(*sample_shape, *self.batch_shape)
        noisy = logits + logistic(logits, self.rng)
        soft = self.soft or torch.is_grad_enabled()
        draw: Any = (noisy / self.temperature).sigmoid() if soft else (noisy > 0).to(noisy.dtype)
        draw.probability = logits.sigmoid()
        return draw

    def log_prob(self, value: Tensor) -> Tensor:
        return getattr(value, "probability", value) * self.logits - softplus(self.logits)

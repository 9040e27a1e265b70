"""Ratings: Normal around the score."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.likelihoods.likelihood import Likelihood, Uncertain, normal_summary
from bpfis.model.sparse.batch import Batch
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site


@dataclass(frozen=True)
class Normal(Likelihood):
    """With `user_noise`, each user's noise is log-Normal around a shared one."""

    user_noise: bool = True

    standardised = conjugate = True
    points: ClassVar = {"log_noise": 1.0}
    observed, metric = "rating", "RMSE"

    def distribution(self, score: Tensor, **parameters: Tensor) -> dist.TorchDistribution:
        return dist.Normal(score, parameters["log_noise"].exp(), validate_args=False)

    @property
    def personal(self) -> dict[str, Site]:
        own = Site("user_noise", "users", scales=(0.2, 0.2))
        return {"log_noise": own} if self.user_noise else {}

    def loss(self, response: Tensor, score: Tensor, parameters: Values) -> Tensor:
        return (score - response).square()

    def mean_loss(self, mean: float) -> float:
        return mean**0.5

    def loss_in_units(self, loss: Any, spread: float) -> Any:
        return loss * spread

    def working(
        self, response: Tensor, score: Tensor, parameters: Values, rng: Any
    ) -> tuple[Tensor, Tensor]:
        return response, (-2 * parameters["log_noise"]).exp()

    def factorised(self, batch: Batch, score: Tensor, parameters: Values, rng: Any) -> Values:
        return {"precision": (-2 * parameters["log_noise"]).exp()}

    def gain(self, response: Tensor, score: Tensor, change: Tensor, **given: Tensor) -> Tensor:
        return (response - score).sub_(change, alpha=0.5).mul_(change).mul_(given["precision"])

    def derivatives(
        self, response: Tensor, score: Tensor, **given: Tensor
    ) -> tuple[Tensor, Tensor]:
        return (response - score) * given["precision"], given["precision"]

    def log_liked(self, score: Tensor, least: float, parameters: Values) -> Tensor:
        """The log of the chance of a rating of `least` or more."""
        variance = (2 * parameters["log_noise"]).exp() + parameters.get("mood", 0)
        return torch.special.log_ndtr((score - least) / variance.sqrt())

    def summary(self, mean: Tensor, sd: Tensor, parameters: Uncertain, level: float) -> Values:
        return normal_summary(mean, with_noise(sd, parameters), level)

    def log_predictive(
        self, response: Tensor, mean: Tensor, sd: Tensor, parameters: Uncertain
    ) -> Tensor:
        return dist.Normal(mean, with_noise(sd, parameters)).log_prob(response)


def with_noise(sd: Tensor, parameters: Uncertain) -> Tensor:
    loc, scale = parameters["log_noise"]
    return (sd.square() + (2 * (loc + scale.square())).exp().mean(1)).sqrt()

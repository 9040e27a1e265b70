"""Ratings: noise around the score, which is Normal or has heavy tails."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro.distributions as dist
from torch import Tensor

from bpfis.model.likelihoods.likelihood import Likelihood, Uncertain
from bpfis.model.likelihoods.tails import NORMAL, STUDENT, Tails
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site

# The prior of a row's noise ends here, in standard deviations of the ratings. On ratings that the
# model fits exactly, the noise would otherwise fall until single precision gave way.
LEAST_LOG_NOISE = math.log(0.01)


@dataclass(frozen=True)
class Normal(Likelihood):
    """With `user_noise`, each user's noise is log-Normal around a shared one.

    With `heavy_tails` the noise is Student's t, and each of a row's features multiplies it by a
    factor of its own, so that neither one stray rating nor a polarising feature passes for a taste.
    Given a Gamma weight on each row's precision it is still Normal, which the samplers use.
    """

    user_noise: bool = True
    heavy_tails: bool = False

    standardised = conjugate = True
    points: ClassVar = {"log_noise": 1.0}
    observed, metric = "rating", "RMSE"

    @property
    def tails(self) -> Tails:
        return STUDENT if self.heavy_tails else NORMAL

    def distribution(self, score: Tensor, **parameters: Tensor) -> dist.TorchDistribution:
        return self.tails.distribution(score, parameters["log_noise"].exp())

    @property
    def parts(self) -> dict[Site, str]:
        sites = [Site("user_noise", "users", scales=(0.2, 0.2))] * self.user_noise
        sites += [Site("feature_noise", "features")] * self.heavy_tails
        return dict.fromkeys(sites, "log_noise")

    def loss(self, response: Tensor, score: Tensor, parameters: Values) -> Tensor:
        return (score - response).square()

    def mean_loss(self, mean: float) -> float:
        return mean**0.5

    def loss_in_units(self, loss: Any, spread: float) -> Any:
        return loss * spread

    def gain(self, response: Tensor, score: Tensor, change: Tensor, **given: Tensor) -> Tensor:
        precision = (-2 * given["log_noise"]).exp()
        return (response - score).sub_(change, alpha=0.5).mul_(change).mul_(precision)

    def log_liked(self, score: Tensor, least: float, parameters: Values) -> Tensor:
        """The log of the chance of a rating of `least` or more."""
        return self.tails.log_cdf((score - least) / self._scale(parameters))

    def summary(self, mean: Tensor, sd: Tensor, parameters: Uncertain, level: float) -> Values:
        half = self.tails.quantile(mean.new_tensor(0.5 + level / 2)) * self._widened(sd, parameters)
        sd = (sd.square() + self.tails.variance * _mean_square(parameters)).sqrt()
        return {"mean": mean, "sd": sd, "lower": mean - half, "upper": mean + half}

    def log_predictive(
        self, response: Tensor, mean: Tensor, sd: Tensor, parameters: Uncertain
    ) -> Tensor:
        return self.tails.distribution(mean, self._widened(sd, parameters)).log_prob(response)

    def _widened(self, sd: Tensor, parameters: Uncertain) -> Tensor:
        """The scale of the noise, with that of a score whose standard deviation is `sd`."""
        return (self.tails.widening * sd.square() + _mean_square(parameters)).sqrt()

    def _scale(self, parameters: Values, factor: float = 1.0) -> Tensor:
        """Of `factor` times the noise, with the variance of the sittings that were not seen."""
        unseen = self.tails.widening * parameters.get("sitting_variance", 0)
        return ((factor * parameters["log_noise"].exp()).square() + unseen).sqrt()


def _mean_square(parameters: Uncertain) -> Tensor:
    loc, scale = parameters["log_noise"]
    return (2 * (loc + scale.square())).exp().mean(1)

"""Clicks, for data with real negatives: the score is a log-odds."""

import pyro.distributions as dist
from torch import Tensor
from torch.nn.functional import softplus

from bpfis.model.likelihoods.likelihood import (
    Likelihood,
    Uncertain,
    normal_summary,
    quadrature,
)
from bpfis.model.terms.scoring import Values


class Bernoulli(Likelihood):
    feedback, observed = "clicks", "click"
    conjugate = True

    def distribution(self, score: Tensor, **parameters: Tensor) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=score, validate_args=False)

    def _log_prob(self, response: Tensor, score: Tensor, parameters: Values) -> Tensor:
        return response * score - softplus(score)

    def summary(self, mean: Tensor, sd: Tensor, parameters: Uncertain, level: float) -> Values:
        """Of the click's probability, since an interval for 0 or 1 would say nothing."""
        scores, weights = quadrature(mean, sd)
        chance = scores.sigmoid() @ weights
        spread = ((scores.sigmoid() - chance[:, None]).square() @ weights).sqrt()
        ends = {name: end.sigmoid() for name, end in normal_summary(mean, sd, level).items()}
        return ends | {"mean": chance, "sd": spread}

"""Ratings, clicks and choices.

Scores are (rows, ...), and a response broadcasts against them.
"""

import math
from collections.abc import Mapping

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from bpfis.model.batch import Batch, Choices


def _like(column: Tensor | None, score: Tensor) -> Tensor:
    assert column is not None, "these rows have no response"
    return column.reshape(len(column), *[1] * (score.ndim - 1))


def row_noise(batch: Batch | Choices, values: Mapping[str, Tensor], log_noise: Tensor) -> Tensor:
    """The log of each row's noise: everyone's, plus the user's own where there is one."""
    if "user_noise" not in values or not isinstance(batch, Batch):
        return log_noise
    return log_noise + batch.query @ (batch.query_user @ values["user_noise"][..., 0])


def observe(likelihood: str, batch: Batch | Choices, score: Tensor, log_noise: Tensor) -> None:
    """The last line of the story."""
    if isinstance(batch, Choices):
        normaliser = (score + batch.exposure[:, None]).logsumexp(0)
        pyro.factor("choice", score.flatten()[batch.chosen].sum() - batch.counts @ normaliser)
    elif likelihood == "softmax":
        pyro.factor("choice", log_density(likelihood, batch, score, log_noise).sum())
    else:
        with pyro.plate("rows", len(score), device=str(score.device)):
            if likelihood == "normal":
                pyro.sample("rating", dist.Normal(score, log_noise.exp()), obs=batch.response)
            else:
                pyro.sample("click", dist.Bernoulli(logits=score), obs=batch.response)


def log_normaliser(batch: Batch, score: Tensor) -> Tensor:
    """(rows, ...): the log of the softmax's denominator in each row's choice set."""
    exposed = score + _like(batch.exposure, score)
    query = _like(batch.query.columns.long(), score).expand_as(score)
    top = score.new_zeros(batch.query.width, *score.shape[1:])
    top.scatter_reduce_(0, query, exposed.detach(), "amax", include_self=False)
    total = batch.query.T @ (exposed - batch.query @ top).exp()
    return batch.query @ (top + total.log())


def log_density(likelihood: str, batch: Batch, score: Tensor, log_noise: Tensor) -> Tensor:
    """Each row's log-likelihood. An alternative that was not chosen has 0."""
    response = _like(batch.response, score)
    if likelihood == "normal":
        error = (response - score) / log_noise.exp()
        return -0.5 * error.square() - log_noise - 0.5 * math.log(2 * math.pi)
    if likelihood == "bernoulli":
        return response * score - softplus(score)
    return response * (score - log_normaliser(batch, score))


def expected(likelihood: str, batch: Batch, score: Tensor) -> Tensor:
    """Each row's expected response: a rating, a click, or a number of choices."""
    if likelihood == "normal":
        return score
    if likelihood == "bernoulli":
        return score.sigmoid()
    choices = batch.query @ (batch.query.T @ _like(batch.response, score))
    return choices * (score + _like(batch.exposure, score) - log_normaliser(batch, score)).exp()


def gain(likelihood: str, response: Tensor, score: Tensor, change: Tensor) -> Tensor:
    """What a row's log-likelihood gains when `change` is added to its score.

    Ratings have unit noise here. Choices are Poisson counts with log-mean `score`, which is what
    a softmax becomes once its normaliser is drawn as an auxiliary variable.
    """
    if likelihood == "normal":
        return (response - score).sub_(change, alpha=0.5).mul_(change)
    if likelihood == "bernoulli":
        return response * change - softplus(score + change) + softplus(score)
    return response * change - torch.exp((score + change).clamp(max=60)) + score.exp()

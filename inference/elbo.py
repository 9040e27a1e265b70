"""The evidence lower bound, and the guide's two distributions."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import kl_divergence, register_kl
from torch.nn.functional import softplus

from bpfis.inference import noise

NO_SHAPE = torch.Size()


class RelaxedSelection(dist.TorchDistribution):
    """A Bernoulli whose draws are softened (binary Concrete) so that gradients pass.

    Its KL from a Bernoulli prior is that of the Bernoulli it stands for. Comparing the relaxed
    density with the prior's mass instead does not return the prior when there is no data.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.unit_interval
    has_rsample = True

    def __init__(
        self, logits: Tensor, temperature: float, generator: torch.Generator | None = None
    ) -> None:
        self.logits, self.temperature = logits, temperature
        self.generator = generator or torch.default_generator
        super().__init__(logits.shape, validate_args=False)

    def rsample(self, sample_shape: Any = NO_SHAPE) -> Tensor:
        shift = noise.logistic(self.logits.expand(sample_shape + self.batch_shape), self.generator)
        return ((self.logits + shift) / self.temperature).sigmoid()

    def log_prob(self, value: Tensor) -> Tensor:
        return value * self.logits - softplus(self.logits)


class Weights(dist.TorchDistribution):
    """Independent Normals over the last dimension, drawn from a generator of their own."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, log_scale: Tensor, generator: torch.Generator) -> None:
        self.loc, self.log_scale, self.scale = loc, log_scale, log_scale.exp()
        self.generator = generator
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def rsample(self, sample_shape: Any = NO_SHAPE) -> Tensor:
        standard = noise.normal(self.loc.expand(sample_shape + self.loc.shape), self.generator)
        return torch.addcmul(self.loc, self.scale, standard)

    def log_prob(self, value: Tensor) -> Tensor:
        return dist.Normal(self.loc, self.scale, validate_args=False).log_prob(value).sum(-1)


@register_kl(RelaxedSelection, torch.distributions.Bernoulli)
def _selection_kl(guide: RelaxedSelection, prior: torch.distributions.Bernoulli) -> Tensor:
    logits, prior_logits = guide.logits, _unexpanded(prior.logits)
    return logits.sigmoid() * (logits - prior_logits) - softplus(logits) + softplus(prior_logits)


@register_kl(Weights, torch.distributions.Independent)
def _weights_kl(guide: Weights, prior: torch.distributions.Independent) -> Tensor:
    base = prior.base_dist
    if not isinstance(base, torch.distributions.Normal):
        normal = torch.distributions.Normal(guide.loc, guide.scale, validate_args=False)
        return kl_divergence(normal, base).sum(-1)
    scale = _unexpanded(base.scale)
    spread = (guide.loc - base.loc).square() + guide.scale.square()
    return (spread * (0.5 / scale.square()) - guide.log_scale).sum(-1) + (scale.log() - 0.5).sum(-1)


def _unexpanded(parameter: Tensor) -> Tensor:
    """A plate repeats a shared prior for every row; one copy is enough to compute with."""
    return parameter[:1] if parameter.ndim and parameter.stride(0) == 0 else parameter


def elbo(
    model: Callable[[], object], guide: Callable[[], object], kl_weight: float = 1.0
) -> Tensor:
    """One draw of the ELBO, with analytic KLs wherever they exist.

    Pyro's `TraceMeanField_ELBO` computes the same for a full batch, but evaluates densities that
    it then discards, and scales a KL as the guide's site says where we follow the model's.
    `kl_weight` tempers the weights' KL; the selections' always counts in full.
    """
    # The block hides these sites from any handlers of the caller's, and validation would make
    # a GPU wait for the host.
    with poutine.block(), pyro.validation_enabled(False):
        guide_trace = poutine.trace(guide).get_trace()
        model_trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace()
        total = torch.zeros(())
        for name, site in model_trace.nodes.items():
            if site["type"] != "sample":
                continue
            prior: Any = site["fn"]
            value = site["value"]
            if site["is_observed"]:
                total = total + (prior.log_prob(value) * site["scale"]).sum()
            elif not poutine.util.site_is_subsample(site):
                posterior: Any = guide_trace.nodes[name]["fn"]
                try:
                    divergence = kl_divergence(posterior, prior)
                except NotImplementedError:
                    divergence = posterior.log_prob(value) - prior.log_prob(value)
                weight = 1.0 if isinstance(posterior, RelaxedSelection) else kl_weight
                total = total - weight * (divergence * site["scale"]).sum()
    return total

"""The evidence lower bound, and the guide's distribution for weights."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Normal, kl_divergence, register_kl

from bpfis.model.process import own_pyro
from bpfis.model.rng import normal
from bpfis.model.terms.scoring import Values

# Validation would make a GPU wait for the host. Each flag is put back as the caller had it.
UNCHECKED = dict.fromkeys(
    ["validate_distributions_pyro", "validate_distributions_torch", "validate_poutine"], False
)


class Weights(dist.TorchDistribution):
    """Independent Normals over the last dimension, drawn from a generator of their own."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, log_scale: Tensor, rng: torch.Generator) -> None:
        self.loc, self.log_scale, self.scale, self.rng = loc, log_scale, log_scale.exp(), rng
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        standard = normal(self.loc.expand(*sample_shape, *self.loc.shape), self.rng)
        return torch.addcmul(self.loc, self.scale, standard)

    def log_prob(self, value: Tensor) -> Tensor:
        return Normal(self.loc, self.scale, validate_args=False).log_prob(value).sum(-1)

    def divergence(self, loc: Tensor, scale: Tensor) -> Tensor:
        """The KL from a Normal prior."""
        # A prior that all rows share is repeated for each; one copy is enough to compute with.
        scale = scale[:1] if scale.stride(0) == 0 else scale
        spread = ((self.loc - loc).square() + self.scale.square()) * (0.5 / scale.square())
        return (spread - self.log_scale).sum(-1) + (scale.log() - 0.5).sum(-1)


@register_kl(Weights, torch.distributions.Independent)
def _weights_kl(guide: Weights, prior: torch.distributions.Independent) -> Tensor:
    base = prior.base_dist
    if not isinstance(base, Normal):
        return kl_divergence(Normal(guide.loc, guide.scale, validate_args=False), base).sum(-1)
    return guide.divergence(base.loc, base.scale)


class Estimate(NamedTuple):
    """One draw of the ELBO, in the two parts that tempering weighs apart."""

    rest: Tensor  # the log-likelihood, less the KL of the selections
    weights_kl: Tensor
    weights: Values  # their draws, as they enter the likelihood and nothing else

    def tempered(self, kl_weight: float = 1.0) -> Tensor:
        return self.rest - kl_weight * self.weights_kl


def elbo(
    model: Callable[[], object],
    guide: Callable[[], object],
    switches: Mapping[str, str] | None = None,
    tied: Callable[[Tensor], Tensor] = lambda gates: gates,
) -> Estimate:
    """The KLs are analytic wherever they can be.

    `switches` names, for some weights, the selection that they lie under. The guide is then
    q(s) q(a | s = 1), with the prior while s = 0, so a weight pays its KL only while it is on.
    `tied` is `Design.tied`.

    Pyro's `TraceMeanField_ELBO` computes the same for a full batch, but evaluates densities that
    it then discards, and scales a KL as the guide's site says where we follow the model's.
    """
    with own_pyro(), pyro.settings.context(**UNCHECKED):
        guide_trace: Any = poutine.trace(guide).get_trace()
        draws, weights = {}, {}
        for name, site in guide_trace.iter_stochastic_nodes():
            draws[name] = site["value"]
            if isinstance(site["fn"], Weights):
                weights[name] = site["value"] = draws[name].view_as(draws[name])
        model_trace: Any = poutine.trace(poutine.replay(model, guide_trace)).get_trace()
        rest = weights_kl = torch.zeros(())
        for name, site in model_trace.nodes.items():
            if site.get("is_observed"):
                rest = rest + (site["fn"].log_prob(site["value"]) * site["scale"]).sum()
            elif name in draws:
                posterior = guide_trace.nodes[name]["fn"]
                try:
                    divergence = kl_divergence(posterior, site["fn"])
                except NotImplementedError:
                    divergence = posterior.log_prob(draws[name]) - site["fn"].log_prob(draws[name])
                if switches and name in switches:
                    on = draws[switches[name]].probability
                    divergence = divergence * (tied(on) if switches[name] == "gate" else on)
                divergence = (divergence * site["scale"]).sum()
                if name in weights:
                    weights_kl = weights_kl + divergence
                else:
                    rest = rest - divergence
    return Estimate(rest, weights_kl, weights)

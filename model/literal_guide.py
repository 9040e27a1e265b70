"""A mean-field guide for the literal model, to be fitted by Pyro's own SVI."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroParam
from torch import Tensor
from torch.distributions import biject_to

from bpfis.model.selection import RelaxedSelection, Selection


class LiteralGuide(AutoGuide):
    """Relaxed Bernoulli selections and Normal weights, for `literal_model` or a variant of it.

    It finds the model's sites when it is first called. Each becomes a parameter `SITE_logits`, or
    two, `SITE_loc` and `SITE_scale`. Lower `temperature` as a fit goes on for sharper draws.
    """

    def __init__(self, model: Callable[..., Any], temperature: float = 0.5) -> None:
        super().__init__(poutine.block(model, hide=["rating"]))
        self.temperature = temperature

    def _setup_prototype(self, *arguments: Any, **keywords: Any) -> None:
        super()._setup_prototype(*arguments, **keywords)
        for name, site in self.prototype_trace.iter_stochastic_nodes():
            prior = site["fn"]
            if hasattr(prior, "logits"):
                setattr(self, f"{name}_logits", PyroParam(prior.logits.clone()))
                continue
            # A small part of a draw from the prior, so that embeddings start apart.
            loc = 0.1 * biject_to(prior.support).inv(site["value"]).detach()
            scale = torch.full_like(loc, 0.1)
            setattr(self, f"{name}_loc", PyroParam(loc))
            setattr(self, f"{name}_scale", PyroParam(scale, dist.constraints.positive))

    def forward(self, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        if self.prototype_trace is None:
            self._setup_prototype(*arguments, **keywords)
        plates, drawn = self._create_plates(*arguments, **keywords), {}
        for name, site in self.prototype_trace.iter_stochastic_nodes():
            posterior = self._posterior(name, site["fn"])
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    stack.enter_context(plates[frame.name])
                drawn[name] = pyro.sample(name, posterior)
        return drawn

    def _posterior(self, name: str, prior: Any) -> dist.TorchDistribution:
        if isinstance(prior, Selection):
            return RelaxedSelection(getattr(self, f"{name}_logits"), self.temperature)
        if isinstance(prior, dist.Categorical):
            return dist.Categorical(logits=getattr(self, f"{name}_logits"))
        normal = dist.Normal(getattr(self, f"{name}_loc"), getattr(self, f"{name}_scale"))
        if isinstance(prior, dist.Beta):
            return dist.TransformedDistribution(normal, biject_to(prior.support))
        return normal.to_event(prior.event_dim)

"""A guide for the literal model, the default story or your own edit of either."""

from collections.abc import Callable
from itertools import count
from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoMessenger
from pyro.nn import PyroParam
from torch import Tensor
from torch.distributions import biject_to, constraints

from bpfis.model.selection import RelaxedSelection, Selection

# For users' own weights: the selection without which each is in no score.
SWITCHES = {"weight": "selected", "pair_weight": "pair_used", "triple_weight": "triple_used"}
SWITCHES |= {"personal_weight": "gate", "personal_pair_weight": "used2"}
START_DRAWS = 151  # whose median strays by a tenth of their spread
_NUMBERS = count(1)


class LiteralGuide(AutoMessenger):  # type: ignore[metaclass]
    """Relaxed Bernoulli selections, and Normals on the real line for everything continuous.

    It finds the model's sites when it is first called. Each becomes a parameter `SITE_logits`, or
    two, `SITE_loc` and `SITE_scale`. Those of a user's own weight are given that it is on: while
    it is off it follows its prior, and costs nothing. Lower `temperature` for sharper draws.
    """

    def __init__(self, model: Callable[..., Any], temperature: float = 0.5) -> None:
        super().__init__(model)
        # Pyro stores parameters by name, and another guide's sites may have the same names.
        self._pyro_name = f"LiteralGuide{next(_NUMBERS)}"
        self.temperature = temperature
        self._latent: set[str] = set()
        self._knows_sites = False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        drawn = super().__call__(*arguments, **keywords)
        self._knows_sites = True
        return drawn

    def _pyro_sample(self, message: Any) -> None:
        prior = message["fn"]
        if isinstance(prior, torch.distributions.Bernoulli) and not message["is_observed"]:
            message["fn"] = Selection(logits=prior.logits)  # which can score relaxed draws
        super()._pyro_sample(message)

    def get_posterior(self, name: str, prior: Any) -> Any:
        if not self._knows_sites and name != "rating":
            self._add(name, prior)
        if name not in self._latent:  # a response that is to be drawn
            return prior
        if isinstance(prior, Selection):
            return RelaxedSelection(getattr(self, f"{name}_logits"), self.temperature).expand(
                prior.batch_shape
            )
        if isinstance(prior, dist.Categorical):
            return dist.Categorical(logits=getattr(self, f"{name}_logits")).expand(
                prior.batch_shape
            )
        bijection = biject_to(prior.support)
        normal = dist.Normal(getattr(self, f"{name}_loc"), getattr(self, f"{name}_scale"))
        found = normal.to_event(bijection.domain.event_dim).expand(prior.batch_shape)
        found = dist.TransformedDistribution(found, bijection.with_cache())
        switch: Any = self.trace.nodes.get(SWITCHES.get(name, ""), {}).get("value")
        if hasattr(switch, "probability") and switch.shape == prior.batch_shape:
            return _WhileOn(found, prior, switch)
        return found

    def _add(self, name: str, prior: Any) -> None:
        self._latent.add(name)
        if isinstance(prior, Selection | dist.Categorical):
            events = prior.logits.ndim - len(prior.batch_shape)
            logits = self._adjust_plates(prior.logits.detach(), events).clone()
            setattr(self, f"{name}_logits", PyroParam(logits, event_dim=events))
            return
        if prior.support.is_discrete:
            raise ValueError(f"{name} is a {type(prior).__name__}, which LiteralGuide cannot relax")
        # Near the prior's median, but apart, as embeddings must be. A rate starts at a half: from
        # near 0, nothing would be on for long enough to learn its weight.
        bijection = biject_to(prior.support)
        draws = bijection.inv(prior.sample((START_DRAWS,)).detach())
        loc = draws.median(0).values * (prior.support is not constraints.unit_interval)
        events = bijection.domain.event_dim
        loc = self._adjust_plates(loc.nan_to_num(0.0, 0.0, 0.0), events)
        scale = PyroParam(torch.full_like(loc, 0.1), constraints.positive, event_dim=events)
        setattr(self, f"{name}_loc", PyroParam(loc, event_dim=events))
        setattr(self, f"{name}_scale", scale)


class _WhileOn(dist.TorchDistribution):
    """A weight as it would be were its selection on. It pays its KL only as often as that is."""

    arg_constraints: dict = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, given_on: Any, prior: Any, switch: Any) -> None:
        self.given_on, self.prior, self.chance = given_on, prior, switch.probability
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.prior.support

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.given_on.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(value).lerp(self.given_on.log_prob(value), self.chance)

"""What chains sample, and the parts of it that kernels ask for."""

from collections.abc import Callable
from copy import copy
from functools import partial
from operator import add
from typing import Any

import torch
from torch import Tensor

from bpfis.inference.mcmc.state import State, Step
from bpfis.model.generative import Model
from bpfis.model.likelihoods.likelihood import response_of
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.sparse.batch import Batch
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.scoring import USED, Scope, Values
from bpfis.model.terms.term import Site


class Target:
    """The posterior of a model given one batch of rows."""

    def __init__(self, model: Model, batch: Batch) -> None:
        model = model.with_coins()
        self.model, self.system, self.priors = model, model.system, model.priors
        self.batch, self.likelihood = batch, model.system.likelihood
        self._memo: dict[Any, Any] = {}
        self._fixed: dict[Any, Any] = {}

    def twin(self) -> "Target":
        """The same target, for a chain in another thread."""
        twin = copy(self)
        twin._memo = {}
        return twin

    def start(self, values: Values) -> State:
        return State(values, self.system.score(self.batch, values))

    def scope(self, state: State) -> Scope:
        return self.system.scope(self.batch, state.values, self._memo)

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Something that depends on the batch alone."""
        return Scope(self.batch, {}, None, self._fixed).cached(key, (), compute)

    def prior(self, state: State, site: Site) -> tuple[Tensor, Tensor]:
        """The mean and the scale of each row of a table: (keys, chains, width)."""
        name, keys, values = site.name, self.batch.keys[site.space], state.values
        parts = (f"{name}/loc", f"{name}/scale")
        field = self.once(("fields", name), lambda: self.priors.fields(site, keys))
        if field is not None:
            loc, scale = (
                self.scope(state).cached(part, [part], partial(take, values[part], field))
                for part in parts
            )
            return loc, scale
        loc, scale = (values[part].expand(len(keys), -1, -1) for part in parts)
        if name not in self.priors.design.profiles:
            return loc, scale
        return values[parts[0]] + self.of_profiles(state, site), scale

    def profiles(self, site: Site) -> Tensor:
        every, keys = self.priors.design.profiles[site.name], self.batch.keys[site.space]
        return self.once(("profiles", site.name), lambda: take(every, keys))

    def of_profiles(self, state: State, site: Site) -> Tensor:
        """The part of each row's prior mean that follows from who rated what."""
        name = f"{site.name}/slope"
        compute = partial(torch.tensordot, self.profiles(site), state.values[name], 1)
        return self.scope(state).cached(name, [name], compute)

    def parameters(self, state: State, step: Step, given_weights: bool = True) -> Values:
        """The likelihood's, for each row. Given the rows' weights, heavy-tailed noise is Normal."""
        likelihood = self.likelihood
        reads = [*likelihood.points, *(site.name for site in likelihood.parts)]
        compute = partial(likelihood.parameters, self.batch, state.values)
        found = self.scope(state).cached("parameters", reads, compute)
        if given_weights and state.row_noise is not None:
            parts = {"own": found["log_noise"], "row": state.row_noise}
            scope = Scope(self.batch, parts, None, self._memo)
            found = found | {
                "log_noise": scope.cached("noise", parts, partial(add, *parts.values()))
            }
        if step.tempering and "log_noise" in found:
            return found | {"log_noise": found["log_noise"] + step.tempering}
        return found

    def response(self, state: State) -> Tensor:
        """The rows' own; or under an ordinal likelihood, this sweep's latent values."""
        return response_of(self.batch, state.score) if state.latent is None else state.latent

    def working(self, state: State, step: Step) -> tuple[Tensor, Tensor]:
        """A response that is Normal around the score, and its precision: (rows, chains) each."""
        if state.working:
            return state.working
        scope = Scope(self.batch, self.parameters(state, step), None, self._memo)
        precision = scope.cached(
            "precision", ["log_noise"], lambda: (-2 * scope.values["log_noise"]).exp_()
        )
        return self.response(state).expand_as(state.score), precision.expand_as(state.score)

    def gain_by_user(self, state: State, step: Step, score: Tensor) -> Tensor:
        """(users, chains): what each one's log-likelihood gains if the scores become `score`."""
        if isinstance(self.likelihood, Normal):  # given the latent values and the rows' weights
            change, given = score - state.score, self.parameters(state, step)
            gain = self.likelihood.gain(self.response(state), state.score, change, **given)
            return self.batch.entries("users").T @ gain
        parameters = self.parameters(state, step)
        before, after = (
            self.likelihood.log_prob(self.batch, one, parameters) for one in (state.score, score)
        )
        return self.batch.entries("users").T @ (after - before)

    def rates(self, state: State, name: str) -> Tensor:
        """The prior probability of each of some selections, under its user's present group."""
        keys = self.batch.keys[self.system.sites[name].space]
        if name in USED.values():
            slots = self.once(("slots", name), lambda: self.priors.slot(name, keys).int())
            return take(state.values[f"{name}/rate"], slots)
        if name != "gate" or state.grouping is None:
            return self.priors.rate(name, keys, state.values)
        return self.group_rates(state, state.grouping.group)

    def group_rates(self, state: State, group: Tensor) -> Tensor:
        """(cells, chains): the gates' rates, were each user in a one-hot `group`."""
        by_group = take(state.values["gate/rate"], self.batch.keys["cells"] % self.batch.features)
        return (by_group * (self.batch.cell_user @ group)).sum(-1)

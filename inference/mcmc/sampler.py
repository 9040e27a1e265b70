"""A sampler is a list of kernels. Each takes a state to the next, and reports what it accepted.

Every tensor of a state has chains in dimension 1, and no kernel changes one in place.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpfis.inference.mcmc.schedule import Schedule, colours
from bpfis.model import compiled
from bpfis.model.generative import Model
from bpfis.model.likelihoods.likelihood import response_of
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.sparse.batch import Batch
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.scoring import Scope, Values
from bpfis.model.terms.term import Site

# How much is added to the log of the noise when warm-up begins.
FIRST_TEMPERING = 1.0


class State(NamedTuple):
    values: Values  # the sites and the hyperparameters
    score: Tensor  # (rows, chains)
    # What kernels leave for their next turn and for summaries: tuning, and conditionals.
    notes: Values

    def moved(self, values: Values, score: Tensor | None = None, **notes: Tensor) -> "State":
        return State(
            self.values | values, self.score if score is None else score, self.notes | notes
        )


class Step(NamedTuple):
    rng: torch.Generator
    warm_up: bool = False  # proposals may adapt
    tempering: float = 0.0  # added to the log of the noise
    number: int | None = None  # of the sweep in a long chain, where some kernels take turns


# It returns each chain's share of accepted proposals, or None for an exact draw.
Kernel = Callable[[State, Step], tuple[State, Tensor | None]]
Kernels = dict[str, Kernel]


@dataclass(frozen=True, eq=False)
class Occasional:
    """A costly kernel that a long chain needs only once in `period` sweeps."""

    kernel: Kernel
    period: int
    phase: int

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        rests = step.number is not None and step.number % self.period != self.phase
        return (state, None) if rests else self.kernel(state, step)


class Target:
    """The posterior of a model given one batch, which lists the cells of every order."""

    def __init__(self, model: Model, batch: Batch) -> None:
        model = model.with_coins()
        self.model, self.system, self.priors = model, model.system, model.priors
        self.batch, self.likelihood = batch, model.system.likelihood
        self._memo: dict[Any, Any] = {}
        self._fixed: dict[Any, Any] = {}
        # In place of some sites' priors: each key's mean and scale, or its probability.
        self.instead: dict[str, tuple[Tensor, Tensor]] = {}

    def twin(self) -> "Target":
        """The same target, for a chain in another thread."""
        twin = copy(self)
        twin._memo = {}
        return twin

    @property
    def compiled(self) -> bool:
        """Whether the compiled kernels can serve."""
        return compiled.serves(self.priors.design.device)

    def start(self, values: Values) -> State:
        return State(values, self.system.score(self.batch, values), {})

    def scope(self, state: State) -> Scope:
        return self.system.scope(self.batch, state.values, self._memo)

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Something that depends on the batch alone."""
        return Scope(self.batch, {}, None, self._fixed).cached(key, (), compute)

    def prior(self, state: State, site: Site) -> tuple[Tensor, Tensor]:
        """The mean and the scale of each row of a table: (keys, chains, width)."""
        name, keys, values = site.name, self.batch.keys[site.space], state.values
        if name in self.instead:
            return self.instead[name]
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

    def schedule(self, entries: str) -> Schedule:
        def compute() -> Schedule:
            matrix = self.batch.entries(entries)
            # Users' and items' side features are one table, drawn a side at a time.
            return Schedule(matrix, colours(matrix), every_key=not entries.endswith("_sides"))

        return self.once(entries, compute)

    def parameters(self, state: State, step: Step, given_weights: bool = True) -> Values:
        """The likelihood's, for each row. Given the rows' weights, heavy-tailed noise is Normal."""
        likelihood = self.likelihood
        reads = [*likelihood.points, *(site.name for site in likelihood.parts)]
        compute = partial(likelihood.parameters, self.batch, state.values)
        found = self.scope(state).cached("parameters", reads, compute)
        if given_weights and "row_noise" in state.notes:
            parts = {"own": found["log_noise"], "row": state.notes["row_noise"]}
            scope = Scope(self.batch, parts, None, self._memo)
            found = found | {
                "log_noise": scope.cached("noise", parts, partial(add, *parts.values()))
            }
        if step.tempering and "log_noise" in found:
            return found | {"log_noise": found["log_noise"] + step.tempering}
        return found

    def response(self, state: State) -> Tensor:
        """The rows' own; or under an ordinal likelihood, this sweep's latent values."""
        latent = state.notes.get("latent")
        return response_of(self.batch, state.score) if latent is None else latent

    def given(self, state: State, step: Step) -> Values:
        """The arguments of the likelihood's `gain`, for each row."""
        parameters = self.parameters(state, step)
        given = self.likelihood.factorised(self.batch, state.score, parameters, step.rng)
        return {name: value.expand_as(state.score) for name, value in given.items()}

    def working(self, state: State, step: Step) -> tuple[Tensor, Tensor]:
        """A response that is Normal around the score, and its precision: (rows, chains) each."""
        response, parameters = self.response(state), self.parameters(state, step)
        compute = partial(self.likelihood.working, response, state.score, parameters, step.rng)
        if isinstance(self.likelihood, Normal):  # whose precision follows from the noise alone
            scope = Scope(self.batch, parameters, None, self._memo)
            precision = scope.cached("precision", ["log_noise"], lambda: compute()[1])
        else:
            response, precision = compute()
        return response.expand_as(state.score), precision.expand_as(state.score)

    def gain_by_user(self, state: State, step: Step, score: Tensor) -> Tensor:
        """(users, chains): what each one's log-likelihood gains if the scores become `score`."""
        if isinstance(self.likelihood, Normal):  # given the latent values and the rows' weights
            change, given = score - state.score, self.given(state, step)
            gain = self.likelihood.gain(self.response(state), state.score, change, **given)
            return self.batch.entries("users").T @ gain
        parameters = self.parameters(state, step)
        before, after = (
            self.likelihood.log_prob(self.batch, one, parameters) for one in (state.score, score)
        )
        return self.batch.entries("users").T @ (after - before)

    def rates(self, state: State, name: str) -> Tensor:
        """The prior probability of each gate or coin, under its user's present group."""
        keys = self.batch.keys[self.system.sites[name].space]
        if name in self.instead:
            return self.instead[name][0]
        if name != "gate" or "group" not in state.notes:
            return self.priors.rate(name, keys, state.values)
        by_group = state.values["gate/rate"][keys % self.batch.features]
        return (by_group * (self.batch.cell_user @ state.notes["group"])).sum(-1)


def sweep(kernels: Kernels, state: State, step: Step) -> tuple[State, Values]:
    """Give each kernel a turn. Also returns the acceptance rates of those that can reject."""
    acceptance = {}
    for name, kernel in kernels.items():
        state, accepted = kernel(state, step)
        if accepted is not None:
            acceptance[name] = accepted
    return state, acceptance


def warm_up(kernels: Kernels, state: State, rng: torch.Generator, sweeps: int) -> State:
    """Sweep while proposals adapt.

    Where rows say much, a wrong gate is soon locked in by its coins and the user's vector.
    So ratings begin by looking noisier than they are, and sharpen sweep by sweep.
    """
    for left in reversed(range(sweeps)):
        state, _ = sweep(kernels, state, Step(rng, True, FIRST_TEMPERING * left / sweeps))
    return state

"""Kernels for users' groups.

A group that is drawn given the gates hardly ever changes, because weakly informed gates copy the
group that they were drawn under. So a group is also proposed together with all its gates.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.users import UserGates
from bpfis.inference.mcmc.state import Grouping, State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.inference.svi.em import group_evidence
from bpfis.model.priors import logit
from bpfis.model.rng import categorical, logistic, uniform
from bpfis.model.sparse.matrix import like, take


def _log_prior(target: Target, state: State) -> Tensor:
    return target.priors.group_prior(target.batch.keys["users"], state.values).log()


def _draw(logits: Tensor, step: Step) -> Tensor:
    return one_hot(categorical(logits, step.rng), logits.shape[-1]).float()


def _kept(target: Target, state: State, new: State, names: list[str], accepted: Tensor) -> State:
    """`new` for the users who accepted it, and `state` for the others."""
    batch, values = target.batch, {}
    for name in names:
        moves = accepted if name == "user" else take(accepted, batch.cell_user.columns)
        values[name] = torch.where(
            like(moves, new.values[name]), new.values[name], state.values[name]
        )
    moves = take(accepted, batch.entries("users").columns)
    return state.moved(values, torch.where(moves, new.score, state.score))


@dataclass(frozen=True, eq=False)
class GroupSwitch(UserGates):
    """A Metropolis step to another group, whose rates the gates take over one at a time.

    They go in either order, so that the move is its own reverse. The importance weight of that
    passage is then its ratio (Neal, 2005).
    """

    label = "group"

    def __call__(self, state: State, step: Step) -> Move:
        if state.grouping is None:
            return state, None
        target, old = self.target, state.grouping.group
        group, log_prior = _draw((1 - old).log(), step), _log_prior(target, state)
        new, ratio = self.carry(
            state, step, target.group_rates(state, old), target.group_rates(state, group)
        )
        after, before = (log_prior.gather(2, x.argmax(2, True))[..., 0] for x in (group, old))
        accepted = uniform(ratio, step.rng).log() < ratio + after - before
        grouping = state.grouping._replace(group=torch.where(accepted[..., None], group, old))
        state = _kept(target, state, new, self.updates, accepted)
        return state.moved({}, grouping=grouping), accepted.float().mean(0)


@dataclass(frozen=True, eq=False)
class Groups(Kernel):
    """An exact draw of each user's group, given their gates. It follows those.

    With `jumps`, a group and its gates are first proposed from the evidence that warm-up found, and
    accepted by the ratio of the exact likelihood to that. Under the personal slab a gate that is
    off has a random weight, so this seldom passes. There warm-up draws from the proposal alone.
    """

    jumps: bool
    label = "group"

    @property
    def updates(self) -> list[str]:
        return ["gate"] * self.jumps

    def __call__(self, state: State, step: Step) -> Move:
        target, batch, accepted = self.target, self.target.batch, None
        rate = take(state.values["gate/rate"], batch.keys["cells"] % batch.features)
        evidence = (logit(state.chances[1]) - logit(target.rates(state, "gate"))).clamp(-8, 8)
        if state.grouping is not None:
            evidence = state.grouping.evidence.lerp(evidence, 0.3 * step.warm_up)
        log_prior = _log_prior(target, state)
        guessed = log_prior + batch.cell_user.T @ group_evidence(evidence[..., None], rate)
        starts = self.jumps and step.warm_up and bool(target.system.tastes)
        if self.jumps and state.grouping is not None and not starts:
            state, accepted = self._jump(state, step, _draw(guessed, step), evidence)
        fits = torch.where(state.values["gate"][..., None] > 0, rate, 1 - rate).log()
        logits = guessed if starts else log_prior + batch.cell_user.T @ fits
        grouping = Grouping(_draw(logits, step), logits.softmax(-1), evidence)
        return state.moved({}, grouping=grouping), accepted

    def _jump(self, state: State, step: Step, group: Tensor, evidence: Tensor) -> Move:
        target, batch = self.target, self.target.batch
        odds = logit(target.group_rates(state, group)) + evidence
        new = target.start(state.values | {"gate": (logistic(odds, step.rng) < odds).float()})
        change = new.values["gate"] - state.values["gate"]
        ratio = target.gain_by_user(state, step, new.score) - batch.cell_user.T @ (
            evidence * change
        )
        accepted = uniform(ratio, step.rng).log() < ratio
        return _kept(target, state, new, ["gate"], accepted), accepted.float().mean(0)

"""Kernels for gates, coins and users' groups."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.slopes import selection_slope
from bpfis.inference.svi.em import group_evidence
from bpfis.model.priors import logit
from bpfis.model.rng import categorical, logistic, uniform
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.scoring import SELECTIONS


@dataclass(frozen=True, eq=False)
class SelectionGibbs:
    """An exact draw of the gates, or of the coins of one order, under any likelihood.

    Each is on with log-odds `logit(rate) + evidence`, where the evidence is what its rows'
    log-likelihood gains by its being on. It notes the evidence as `SITE/evidence`.
    """

    target: Target
    order: int

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, name = self.target, SELECTIONS[self.order]
        slope, given = selection_slope(target, state, self.order), target.given(state, step)
        schedule, score = target.schedule(CELLS[self.order]), state.score.clone()
        on, evidence = (
            take(state.values[name], schedule.order),
            torch.zeros_like(state.values[name]),
        )
        needed = take(logistic(on, step.rng) - logit(target.rates(state, name)), schedule.order)
        was = take(state.values[name], schedule.key)
        response = take(target.response(state), schedule.row)
        given = {part: take(value, schedule.row) for part, value in given.items()}
        for colour in schedule.colours:
            change, entries = slope(colour, on), colour.entries
            off = colour.of_rows(score).addcmul_(was[entries], change, value=-1)
            known = {part: value[entries] for part, value in given.items()}
            gain = colour.total @ target.likelihood.gain(response[entries], off, change, **known)
            evidence[colour.keys] = gain
            now = torch.gt(gain, needed[colour.keys], out=on[colour.keys])
            score = colour.into_rows(score, off.addcmul_(take(now, colour.key.columns), change))
        on, evidence = take(on, schedule.rank), take(evidence, schedule.rank)
        return state.moved({name: on}, score, **{f"{name}/evidence": evidence}), None


def probability(target: Target, state: State, name: str) -> Tensor:
    """Each selection's conditional probability when it was last drawn."""
    return (state.notes[f"{name}/evidence"] + logit(target.rates(state, name))).sigmoid()


@dataclass(frozen=True, eq=False)
class Groups:
    """Each user's group, noted one-hot as `group`, with its conditional as `membership`.

    A group drawn given the gates hardly ever changes, because weakly informed gates copy the
    group that they were drawn under. So a group and all its gates are first proposed together,
    from the evidence that warm-up found, and accepted by the ratio of the exact likelihood to it.

    Under the personal slab a gate that is off has a random weight, so that proposal seldom passes.
    There warm-up also finds a start: it draws groups as if each gate's evidence were independent.
    Chains that `learn` the rates keep the start that SVI gave them, which does better.
    """

    target: Target
    learn: bool = False

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        batch, priors, accepted = self.target.batch, self.target.priors, None
        rate = take(state.values["gate/rate"], batch.keys["cells"] % batch.features)
        log_prior = priors.group_prior(batch.keys["users"], state.values).log()
        starts = step.warm_up and not self.learn and self.target.system.tastes
        if "gate/evidence" in state.notes and starts:
            return self._start(state, step, rate, log_prior), None
        if "gate/evidence" in state.notes:
            state, accepted = self._jump(state, step, rate, log_prior)
        gates = state.values["gate"][..., None]
        logits = log_prior + batch.cell_user.T @ torch.where(gates > 0, rate, 1 - rate).log()
        group = one_hot(categorical(logits, step.rng), priors.groups).float()
        return state.moved({}, group=group, membership=logits.softmax(-1)), accepted

    def _start(self, state: State, step: Step, rate: Tensor, log_prior: Tensor) -> State:
        latest = state.notes["gate/evidence"].clamp(-8, 8)
        guess = state.notes.get("guess", latest).lerp(latest, 0.3)
        logits = log_prior + self.target.batch.cell_user.T @ group_evidence(guess[..., None], rate)
        group = one_hot(categorical(logits, step.rng), rate.shape[-1]).float()
        return state.moved({}, group=group, membership=logits.softmax(-1), guess=guess)

    def _jump(
        self, state: State, step: Step, rate: Tensor, log_prior: Tensor
    ) -> tuple[State, Tensor]:
        target, batch, gate = self.target, self.target.batch, state.values["gate"]
        latest = state.notes["gate/evidence"].clamp(-8, 8)
        guess = state.notes.get("guess", latest)
        guess = (guess + latest) / 2 if step.warm_up else guess
        marginal = batch.cell_user.T @ group_evidence(guess[..., None], rate)
        group = take(categorical(log_prior + marginal, step.rng), batch.cell_user.columns)
        odds = logit(rate.gather(2, group[..., None])[..., 0]) + guess
        proposed = (logistic(odds, step.rng) < odds).float()
        score = target.system.score(batch, state.values | {"gate": proposed})
        ratio = target.gain_by_user(state, step, score)
        ratio = ratio - batch.cell_user.T @ (guess * (proposed - gate))
        accepted = uniform(ratio, step.rng).log() < ratio
        gate = torch.where(accepted[batch.cell_user.columns], proposed, gate)
        score = torch.where(accepted[batch.entries("users").columns], score, state.score)
        return state.moved({"gate": gate}, score, guess=guess), accepted.float().mean(0)

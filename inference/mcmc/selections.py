"""Kernels for gates, coins and users' groups."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.slopes import selection_slope
from bpfis.inference.svi.em import group_evidence
from bpfis.model.likelihoods.likelihood import response_of
from bpfis.model.priors import logit
from bpfis.model.rng import categorical, logistic, uniform
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.scoring import SELECTIONS


@dataclass(frozen=True, eq=False)
class Selections:
    """An exact draw of the gates, or of the coins of one order, under any likelihood.

    Each is on with log-odds `logit(rate) + evidence`, where the evidence is what its rows'
    log-likelihood gains by its being on. It notes the evidence as `SITE/evidence`.
    """

    target: Target
    order: int

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, name = self.target, SELECTIONS[self.order]
        slope, given = selection_slope(target, state, self.order), target.given(state, step)
        on, score = state.values[name].clone(), state.score.clone()
        response = response_of(target.batch, score)
        needed = logistic(on, step.rng) - logit(target.rates(state, name))
        evidence = torch.zeros_like(on)
        for colour in target.schedule(CELLS[self.order]).colours:
            change, keys = slope(colour, on), colour.keys
            off = colour.of_rows(score).addcmul_(colour.key @ take(on, keys), change, value=-1)
            known = {name: colour.of_rows(value) for name, value in given.items()}
            gains = target.likelihood.gain(colour.of_rows(response), off, change, **known)
            gain = colour.total @ gains
            now = (gain > take(needed, keys)).float()
            evidence.index_copy_(0, keys, gain)
            on.index_copy_(0, keys, now)
            score = colour.into_rows(score, off.addcmul_(colour.key @ now, change))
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
    """

    target: Target

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        batch, priors, accepted = self.target.batch, self.target.priors, None
        rate = take(state.values["gate/rate"], batch.keys["cells"] % batch.features)
        log_prior = priors.group_prior(batch.keys["users"], state.values).log()
        if "gate/evidence" in state.notes:
            state, accepted = self._jump(state, step, rate, log_prior)
        gates = state.values["gate"][..., None]
        logits = log_prior + batch.cell_user.T @ torch.where(gates > 0, rate, 1 - rate).log()
        group = one_hot(categorical(logits, step.rng), priors.groups).float()
        return state.moved({}, group=group, membership=logits.softmax(-1)), accepted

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

"""Giving full chains groups to start from, and one numbering of them at the end."""

from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from bpfis.inference.devices import HOST
from bpfis.inference.mcmc.averages import Average, mean
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.samplers import of_everything
from bpfis.inference.mcmc.target import Target
from bpfis.inference.posterior import Posterior
from bpfis.inference.svi.em import update_groups
from bpfis.inference.svi.guide import Guide
from bpfis.inference.svi.team import SOLO
from bpfis.model.priors import logit
from bpfis.model.rng import generator_for
from bpfis.model.terms.scoring import Values

GROUPED = ("gate/rate", "group_share", "membership")  # whose last dimension is the group


def first_groups(target: Target, start: Posterior, sweeps: int) -> Values:
    """The mixture that best fits the gates' evidence, as a chain with no groups finds it.

    Under the personal slab, SVI's evidence is too faint to show groups.
    """
    system, priors, keys = target.system, target.priors, target.batch.keys
    if priors.groups == 1 or not system.tastes or not sweeps:
        return {}
    plain = replace(
        priors, groups=1, learn_rates="gates", design=replace(priors.design, segment=None)
    )
    pilot, first = Target(replace(target.model, priors=plain), target.batch), plain.start(system)
    values = start.draws(keys, [0]) | {name: first[name][:, None] for name in GROUPED}
    chain, chances, rates = (
        Chain(pilot, of_everything(pilot), values, (start.seed, 2**34)),
        Average(),
        Average(),
    )

    def collect(chain: Chain) -> None:
        chances.add(chain.state.chances[1])
        rates.add(pilot.rates(chain.state, "gate"))

    chain.warm_up(sweeps // 2)
    chain.run(sweeps, collect)
    hyper = {name: start.hypers[0][name] for name in GROUPED}
    guide = Guide(target.model, hyper, keys, {"gate": logit(mean(chances)) - logit(mean(rates))})
    update_groups(guide, SOLO, generator_for(HOST, start.seed, 2**34), restart=True)
    return {name: hyper[name][:, None] for name in GROUPED}


def renumbering(first: Tensor, other: Tensor) -> Tensor:
    """For each group of one (users, groups) membership, the other's that best matches it."""
    return torch.from_numpy(linear_sum_assignment((first.T @ other).numpy(), maximize=True)[1])

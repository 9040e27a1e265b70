"""How often each pair with a context is used, from users' chains.

The guide's evidence for a pair that is seldom on is far too low, so SVI learns too low a rate, and
that rate then hides the pairs that rows do show.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bpfis.inference.mcmc.averages import mean
from bpfis.inference.mcmc.tally import NEGLIGIBLE, Tally
from bpfis.inference.mcmc.users import arrive, sample_of_users, users_chain
from bpfis.inference.posterior import Variational
from bpfis.inference.summary import CHUNK
from bpfis.inference.svi.team import Team
from bpfis.model.priors import USED_PRIOR
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.scoring import USED

# Chains run at this rate, at which both a cell's being on and its being off are seen often enough.
WORKING_RATE = 0.05
CHUNKS, WARM_UP, SWEEPS = 64, 4, 8
GRID = torch.linspace(-14, 6, 161).sigmoid()  # even in log-odds


def with_context_rates(posterior: Variational, team: Team) -> Variational:
    """Each such rate becomes its posterior mean, with the cells' selections summed out."""
    priors, name = posterior.model.priors, USED[2]
    if not posterior.design.crossed or 2 not in priors.sets or not priors.learns(name):
        return posterior
    key, crossed = f"{name}/rate", priors.crossed_slots(name)

    def at(rates: Tensor | float) -> Variational:
        hyper = posterior.fitted.hyper
        hyper = hyper | {key: torch.where(crossed, rates, hyper[key])}
        return replace(posterior, fitted=replace(posterior.fitted, hyper=hyper))

    working, evidence = at(WORKING_RATE), torch.zeros(len(crossed), len(GRID))
    for users in sample_of_users(posterior, CHUNK, CHUNKS):
        chain, tally = users_chain(working, users, [0], False), Tally(posterior.system, NEGLIGIBLE)
        arrive(chain, working, WARM_UP)
        chain.run(SWEEPS, tally)
        used = mean(tally.selections[posterior.system.selections[name]])
        slot = chain.target.priors.slot(name, chain.target.batch.keys["pair_cells"])
        evidence += Sparse.pick(slot, len(crossed)).T @ log_likelihoods(used)
    return at(mean_rates(team.sum(evidence.to(crossed.device))))


def log_likelihoods(used: Tensor) -> Tensor:
    """(cells, rates): of a cell's rows, from its posterior probability at the working rate."""
    on, off = used[:, None] / WORKING_RATE, (1 - used[:, None]) / (1 - WORKING_RATE)
    return (GRID * on + (1 - GRID) * off).log()


def mean_rates(evidence: Tensor) -> Tensor:
    """(sets,): posterior means. evidence: (sets, rates)"""
    grid = GRID.to(evidence.device)
    prior = USED_PRIOR[0] * grid.log() + USED_PRIOR[1] * (-grid).log1p()
    # The prior has a pole at 0, so the first point stands for everything below it.
    prior[0] -= (USED_PRIOR[0] * grid[:2].logit().diff()[0]).log()
    return (evidence + prior).softmax(1) @ grid

"""How often features, and pairs with a context, are on: from users' chains, after SVI.

Under implicit feedback the guide's evidence for a selection is far too low, and so are the rates
that SVI learns. A low rate hides what rows show, and a feature's pair with a context then stands in
for the feature.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.mcmc.averages import mean
from bpfis.inference.mcmc.tally import NEGLIGIBLE, Tally
from bpfis.inference.mcmc.users import arrive, sample_of_users, users_chain
from bpfis.inference.posterior import Posterior, Variational
from bpfis.inference.summary import CHUNK
from bpfis.inference.svi.team import Team
from bpfis.inference.threads import side_by_side
from bpfis.model.priors import GATE_PRIOR, USED_PRIOR
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.scoring import USED, Values

# By site: the rate at which chains run, where both on and off are seen often enough; and its prior.
WORKING_RATES, PRIORS = {"gate": 0.5, USED[2]: 0.05}, {"gate": GATE_PRIOR, USED[2]: USED_PRIOR}
# Users are sampled for about a seventh of SVI's time. Pairs are seldom on, so they take the most.
CHUNKS_AN_EPOCH, MOST_CHUNKS, WARM_UP, SWEEPS = 2, 64, 4, 8
GRID = torch.linspace(-14, 8, 177).sigmoid()  # even in log-odds


def with_sampled_rates(posterior: Variational, epochs: int, team: Team) -> Variational:
    """Each such rate becomes its posterior mean, with the cells' selections summed out."""
    if not (slots := _slots(posterior)):
        return posterior
    most = MOST_CHUNKS if USED[2] in slots else min(CHUNKS_AN_EPOCH * epochs, MOST_CHUNKS)
    chunks = sample_of_users(posterior, CHUNK, most)
    evidence = {name: torch.zeros(len(mask), len(GRID)) for name, mask in slots.items()}
    working = _with_rates(posterior, slots, WORKING_RATES).for_selections
    with side_by_side(len(chunks)) as each:
        sample = partial(_evidence, working, slots)
        for found in each(sample, chunks):
            evidence = {name: total + found[name] for name, total in evidence.items()}
    rates = {
        name: mean_rates(team.sum(total.to(posterior.design.device)), *PRIORS[name])
        for name, total in evidence.items()
    }
    return _with_rates(posterior, slots, rates)


@torch.no_grad()
def _evidence(working: Posterior, slots: Values, users: Tensor) -> Values:
    """By site, (slots, rates): the log likelihood of these users' rows."""
    chain, tally = users_chain(working, users, [0], False), Tally(working.system, NEGLIGIBLE)
    arrive(chain, working, WARM_UP)
    chain.run(SWEEPS, tally)
    evidence = {}
    for name, mask in slots.items():
        site = working.system.selections[name]
        slot = chain.target.priors.slot(name, chain.target.batch.keys[site.space])
        of_cells = log_likelihoods(mean(tally.selections[site]), WORKING_RATES[name])
        evidence[name] = Sparse.pick(slot, len(mask)).T @ of_cells
    return evidence


def _slots(posterior: Variational) -> Values:
    """By site: a mask of the rates to set."""
    priors, design = posterior.model.priors, posterior.design
    slots: Values = {}
    if not (posterior.system.likelihood.chooses and posterior.model.samples_users):
        return slots
    if priors.learn_rates == "gates" and priors.groups == 1 and design.features:
        slots["gate"] = ~design.has_context(torch.arange(design.features, device=design.device))
    if design.crossed and 2 in priors.sets and priors.learns(USED[2]):
        slots[USED[2]] = pad(design.has_context(priors.sets[2]), (0, 1))
    return slots


def _with_rates(
    posterior: Variational, slots: Values, rates: Values | dict[str, float]
) -> Variational:
    hyper = posterior.fitted.hyper
    old = {name: hyper[f"{name}/rate"] for name in slots}
    new = {n: torch.where(slots[n], rates[n], x.flatten()).view_as(x) for n, x in old.items()}
    gates = new.pop("gate", None)
    guide = replace(posterior.fitted, hyper=hyper | {f"{n}/rate": x for n, x in new.items()})
    return replace(posterior, fitted=guide, sampled_rates=gates)


def log_likelihoods(on: Tensor, rate: float) -> Tensor:
    """(cells, rates): of a cell's rows, from its probability of being `on` under a given `rate`."""
    return (GRID * on[:, None] / rate + (1 - GRID) * (1 - on[:, None]) / (1 - rate)).log()


def mean_rates(evidence: Tensor, first: float, second: float) -> Tensor:
    """(slots,): posterior means, under a Beta prior with these counts. evidence: (slots, rates)"""
    grid = GRID.to(evidence.device)
    prior = first * grid.log() + second * (-grid).log1p()
    # The prior has a pole at 0, so the first point stands for everything below it.
    prior[0] -= (first * grid[:2].logit().diff()[0]).log()
    return (evidence + prior).softmax(1) @ grid

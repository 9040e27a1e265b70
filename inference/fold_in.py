"""A posterior for new rows, with everything that users share held as it is."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from bpfis.inference.mcmc.personal import when_on
from bpfis.inference.mcmc.selections import probability
from bpfis.inference.mcmc.users import UserChains
from bpfis.inference.posterior import Marginals, Posterior, Variational
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.team import SOLO
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import find, like

# Chains, warm-up sweeps and kept sweeps. A conjugate likelihood draws the user's vector exactly,
# and under the softmax Newton's method starts it almost as well, so those need few.
EXACT, CHOSEN, OTHER = (16, 3, 3), (4, 1, 3), (16, 8, 12)


def by_gibbs(posterior: Posterior, users: Tensor, latest: Observations | None = None) -> Posterior:
    """`users` are sorted, and their rows are already in `posterior.rows`.

    With `latest`, their other rows are not read again: the posterior so far stands for them.
    """
    members, priors, system = posterior.members, posterior.model.priors, posterior.system
    likelihood = system.likelihood
    count, warm_up, kept = (
        EXACT if likelihood.conjugate else CHOSEN if likelihood.chooses else OTHER
    )
    draws = posterior.numbers if members > 1 else [*range(count)]
    chains = UserChains(posterior, users, draws, False, latest)
    keys, own = chains.batch.keys, {n: site for n, site in system.sites.items() if site.personal}
    if latest is not None:
        chains.kernels.pop("sitting shift", None)
    chains.settle()
    chains.warm_up(warm_up * (3 if priors.groups > 1 else 1))
    # What is kept are marginals, which would lose that this move's two parts cancel.
    chains.kernels.pop("sitting shift", None)
    seen = defaultdict(list)
    for _ in range(kept):
        state = when_on(chains.sweep())
        for name, site in own.items():
            value = state.values[name] if site.width else probability(chains.target, state, name)
            seen[name].append(value)
            # A conditional mean has less noise than a draw.
            seen[f"{name}/centre"].append(state.notes.get(f"{name}/centre", value))
        if priors.groups > 1:
            seen["membership"].append(state.notes["membership"])
    found = {
        name: torch.stack(values, 2).unflatten(1, (members, len(draws) // members)).flatten(2, 3)
        for name, values in seen.items()
    }
    hyper, marginals = posterior.stacked_hyper, Marginals()
    if priors.groups > 1:
        everyone = priors.membership(torch.arange(priors.design.users, device=users.device), hyper)
        theirs = keys["users"], found["membership"].mean(2)
        hyper = hyper | {"membership": everyone.index_copy(0, *theirs)}
    for name, site in own.items():
        sd = found[name].std(2) if site.width and found[name].numel() else found[name][:, :, 0]
        if site.width and latest is not None:  # estimating it afresh each time would let it drift
            known = find(posterior.keys[site.space], keys[site.space])[1]
            sd = torch.where(like(known, sd), chains.target.instead[name][1][:, :members], sd)
        marginals[name] = found[f"{name}/centre"].mean(2), sd if site.width else None
    return posterior.with_users(keys, hyper, marginals)


def by_svi(posterior: Variational, rows: Observations, plan: Plan) -> Variational:
    """For the models that the sampler does not cover. `rows` are all the rows of some users.

    Or else they are all those of some items, where the plan moves only items.
    """
    guide = posterior.guide
    blocks = Blocks(guide.model, rows, 1 << 14, SOLO, posterior.item_counts)
    local = replace(guide, keys=blocks.keys, tables=guide.rows(blocks.keys))
    trainer = Trainer(local, blocks, replace(plan, only=plan.only or "users"))
    for _ in trainer.epochs():
        pass
    return posterior.with_rows(blocks.keys, {n: local.tables[n] for n in trainer.moving_sites()})

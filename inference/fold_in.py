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
from bpfis.inference.svi.team import Team
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.model.sparse.design import Observations

CHAINS = 16
# Warm-up and kept sweeps. A conjugate likelihood draws the user's vector exactly, and needs few.
EXACT_SWEEPS, SWEEPS = (3, 3), (8, 12)


def by_gibbs(posterior: Posterior, users: Tensor) -> Posterior:
    """`users` are sorted, and their rows are already in `posterior.rows`."""
    members, priors = len(posterior.hypers), posterior.model.priors
    draws = list(range(CHAINS if members == 1 else members))
    chains = UserChains(posterior, users, draws, every_cell=False)
    own = {name: site for name, site in posterior.system.sites.items() if site.personal}
    warm_up, kept = EXACT_SWEEPS if posterior.system.likelihood.conjugate else SWEEPS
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

    stacked = {name: torch.stack(values, 2) for name, values in seen.items()}
    hypers, marginals = [], list[Marginals]()
    for member, hyper in enumerate(posterior.hypers):
        mine = [draw for draw in draws if posterior.member(draw) == member]
        found = {name: values[:, mine].flatten(1, 2) for name, values in stacked.items()}
        if priors.groups > 1:
            everyone = torch.arange(posterior.design.users, device=users.device)
            theirs = chains.batch.keys["users"], found["membership"].mean(1)
            hyper = hyper | {
                "membership": priors.membership(everyone, hyper).index_copy(0, *theirs)
            }
        hypers.append(hyper)
        marginals.append(
            {
                name: (found[f"{name}/centre"].mean(1), found[name].std(1) if site.width else None)
                for name, site in own.items()
            }
        )
    return posterior.with_users(chains.batch.keys, hypers, marginals)


def by_svi(posterior: Variational, rows: Observations, plan: Plan) -> Variational:
    """For the models that the sampler does not cover. `rows` are all the rows of some users.

    Or else they are all those of some items, where the plan moves only items.
    """
    guide = posterior.guide
    blocks = Blocks(guide.model, rows, 1 << 14, Team(), posterior.rows.item)
    local = replace(guide, keys=blocks.keys, tables=guide.rows(blocks.keys))
    trainer = Trainer(local, blocks, replace(plan, only=plan.only or "users"))
    for _ in trainer.epochs():
        pass
    return posterior.with_rows(blocks.keys, {n: local.tables[n] for n in trainer.moving_sites()})

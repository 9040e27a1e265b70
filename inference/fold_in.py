"""A posterior for new rows, with everything that users share held as it is."""

from dataclasses import replace

import torch
from torch import Tensor

from bpfis.inference.devices import moved
from bpfis.inference.mcmc.averages import Average
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.kernels.sittings import SittingShift
from bpfis.inference.mcmc.users import users_chain
from bpfis.inference.posterior import Marginals, Posterior, Variational
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.team import SOLO
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import find, like, run_means
from bpfis.model.system import System

# Chains, warm-up sweeps and kept sweeps. A conjugate likelihood draws the user's vector exactly,
# and under the softmax Newton's method starts it almost as well, so those need few.
EXACT, CHOSEN, OTHER = (16, 3, 6), (4, 1, 3), (16, 8, 12)
SWEEPS_AMONG_OFFERS = 15


class OwnMoments:
    """The collector of users' own variables: their conditional means, draws and squares."""

    def __init__(self, system: System) -> None:
        sites = (site for site in system.sites.values() if site.personal)
        self.sites = {site: (Average(), Average(), Average()) for site in sites}
        self.membership = Average()

    def __call__(self, chain: Chain) -> None:
        state = chain.state.switched_on()
        for site, averages in self.sites.items():
            value = state.values[site.name]
            for average, x in zip(
                averages, (state.means.get(site, value), value, value**2), strict=True
            ):
                average.add(x)
        if state.grouping is not None:
            self.membership.add(state.grouping.membership)


def by_gibbs(posterior: Posterior, users: Tensor, latest: Observations | None = None) -> Posterior:
    """`users` are sorted, and their rows are already in `posterior.rows`.

    With `latest`, their other rows are not read again: the posterior so far stands for them.
    """
    members, priors, likelihood = (
        posterior.members,
        posterior.model.priors,
        posterior.system.likelihood,
    )
    count, warm_up, kept = (
        EXACT if likelihood.conjugate else CHOSEN if likelihood.chooses else OTHER
    )
    draws = posterior.numbers if members > 1 else [*range(count)]
    chain = users_chain(posterior, users, draws, False, latest)
    if likelihood.in_sets and members > 1:
        return _with_draws(posterior, chain)
    # What is kept are marginals, which would lose that this move's two parts cancel.
    unshifted = [kernel for kernel in chain.kernels if not isinstance(kernel, SittingShift)]
    chain.kernels = chain.kernels if latest is None else unshifted
    chain.approach()
    chain.warm_up(warm_up * (3 if priors.groups > 1 else 1), tempered=True)
    chain.kernels = unshifted
    chain.run(kept, found := OwnMoments(posterior.system))

    def of_members(average: Average) -> Tensor:
        return moved(run_means(average.stretches(), members), users.device)

    keys, samples = moved(chain.target.batch.keys, users.device), kept * len(draws) // members
    hyper, marginals = posterior.stacked_hyper, Marginals()
    if priors.groups > 1:
        everyone = priors.membership(torch.arange(priors.design.users, device=users.device), hyper)
        theirs = keys["users"], of_members(found.membership)
        hyper = hyper | {"membership": everyone.index_copy(0, *theirs)}
    for site, averages in found.sites.items():
        mean, first, second = map(of_members, averages)
        sd = ((second - first**2).clamp_min(0) * samples / (samples - 1)).sqrt()
        if site.width and latest is not None:  # estimating it afresh each time would let it drift
            known = find(posterior.keys[site.space], keys[site.space])[1]
            held = moved(chain.target.instead[site.name][1][:, :members], users.device)
            sd = torch.where(like(known, sd), held, sd)
        marginals[site.name] = mean, sd if site.width else None
    return posterior.with_users(keys, hyper, marginals)


def _with_draws(posterior: Posterior, chain: Chain) -> Posterior:
    """A plain draw for each kept one. Marginals would lose how gates and weights go together."""
    chain.warm_up(SWEEPS_AMONG_OFFERS)
    keys, values = (
        moved(x, posterior.design.device) for x in (chain.target.batch.keys, chain.state.values)
    )
    own: Marginals = {n: (values[n], None) for n, x in posterior.system.sites.items() if x.personal}
    return posterior.with_users(keys, posterior.stacked_hyper, own)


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

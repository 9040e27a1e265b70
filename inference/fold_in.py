"""A posterior for users with new rows, with everything that users share held as it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from bpfis.inference.devices import moved
from bpfis.inference.mcmc.users import users_chain
from bpfis.inference.posterior import Marginals, Posterior, Variational
from bpfis.inference.structured.alone import Alone, groups_of, stretches
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.inference.team import SOLO
from bpfis.inference.threads import side_by_side
from bpfis.model.sparse.batch import PERSONAL
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import take

ROWS_AT_ONCE, OFFERS_AT_ONCE = 4096, 2_000  # the second have hundreds of draws each
SWEEPS_AMONG_OFFERS = 15


class MeanField(NamedTuple):
    """How a mean-field guide was fitted."""

    plan: Plan
    training_rows: Callable[[Observations], Observations]  # what it trains on, for some rows


def refitted(posterior: Posterior, users: Tensor, mean_field: MeanField) -> Posterior:
    """With some sorted users fitted to their rows, which are already in `posterior.rows`."""
    if not len(users):
        return posterior
    if posterior.model.sums_out:
        return by_steps(posterior, users)
    if not isinstance(posterior, Variational):
        return by_gibbs(posterior, users)
    rows = posterior.rows.take(posterior.rows.index_of(users)[1])
    return by_svi(posterior, mean_field.training_rows(rows), mean_field.plan)


@torch.no_grad()
def by_steps(posterior: Posterior, users: Tensor) -> Posterior:
    def fitted(block: Tensor) -> tuple[dict[str, Tensor], Marginals]:
        alone = Alone(posterior, block)
        running = alone.averaged()
        found = running.marginals(alone.shared, posterior.averaged.members)
        if alone.step.membership is not None:
            found["membership"] = running.mean("membership", posterior.averaged.members), None
        return alone.step.batch.keys, found

    with side_by_side(len(blocks := groups_of(posterior, users, ROWS_AT_ONCE))) as each:
        parts = list(each(fitted, blocks))
    spaces = {name: site.space for name, site in posterior.system.sites.items() if site.personal}
    spaces |= {"membership": "users"} if "membership" in parts[0][1] else {}
    keys = {
        x: torch.cat([keys[x] for keys, _ in parts]).sort()
        for x in PERSONAL
        if x in spaces.values()
    }
    # Each kept draw takes what was found for the stretch of the chains that it is from.
    stretch = stretches(posterior)

    def joined(name: str, part: int) -> Tensor | None:
        each = [x for _, found in parts if (x := found[name][part]) is not None]
        return take(torch.cat(each), keys[spaces[name]].indices)[:, stretch] if each else None

    marginals: Marginals = {name: (joined(name, 0), joined(name, 1)) for name in spaces}  # type: ignore[misc]
    hyper, priors = posterior.stacked_hyper, posterior.model.priors
    if theirs := marginals.pop("membership", None):
        everyone = priors.membership(torch.arange(priors.design.users, device=users.device), hyper)
        hyper = hyper | {"membership": everyone.index_copy(0, keys["users"].values, theirs[0])}
    return posterior.with_users({space: x.values for space, x in keys.items()}, hyper, marginals)


@torch.inference_mode()
def by_gibbs(posterior: Posterior, users: Tensor) -> Posterior:
    """Among offers: a plain draw for each kept one. Marginals would lose how they go together."""
    parts = posterior.rows.index_of(users)[0].cumsum(0) // OFFERS_AT_ONCE
    own = [name for name, site in posterior.system.sites.items() if site.personal]
    for part in users.split(parts.unique_consecutive(return_counts=True)[1].tolist()):
        chain = users_chain(posterior, part, posterior.numbers, False)
        chain.warm_up(SWEEPS_AMONG_OFFERS)
        keys, values = (
            moved(x, users.device) for x in (chain.target.batch.keys, chain.state.values)
        )
        drawn: Marginals = {name: (values[name], None) for name in own}
        posterior = posterior.with_users(keys, posterior.stacked_hyper, drawn)
    return posterior


def by_svi(posterior: Variational, rows: Observations, plan: Plan) -> Variational:
    """By mean-field, where weights cannot be summed out. `rows` are all the rows of some users.

    Or else they are all those of some items, where the plan moves only items.
    """
    guide = posterior.guide
    blocks = Blocks(guide.model, rows, 1 << 14, SOLO, posterior.item_counts)
    local = replace(guide, keys=blocks.keys, tables=guide.rows(blocks.keys))
    trainer = Trainer(local, blocks, replace(plan, only=plan.only or "users"))
    for _ in trainer.epochs():
        pass
    return posterior.with_rows(blocks.keys, {n: local.tables[n] for n in trainer.moving_sites()})

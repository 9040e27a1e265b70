"""A posterior for new rows, with everything that users share held as it is."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from bpfis.inference.blocks import Blocks
from bpfis.inference.chains import start_chains
from bpfis.inference.conjugate import Rates
from bpfis.inference.guide import Guide, find
from bpfis.inference.posterior import Posterior
from bpfis.inference.svi import Plan, Trainer
from bpfis.inference.team import Team
from bpfis.model.design import Observations
from bpfis.model.hyper import logit

CHAINS = 16
# Warm-up and kept sweeps. A Normal likelihood draws the user's vector exactly, and needs few.
SWEEPS = {"normal": (3, 3), "bernoulli": (8, 12), "softmax": (8, 12)}


def by_gibbs(posterior: Posterior, users: Tensor) -> Posterior:
    """`users` are sorted, and their rows are already in `posterior.rows`."""
    members = len(posterior.members)
    chains = list(range(CHAINS if members == 1 else members))
    sampler = start_chains(posterior, users, chains, every_cell=False)
    sampler.settle()
    selections = [name for name, site in posterior.structure.sites.items() if not site.width]
    warm_up, kept = SWEEPS[posterior.structure.likelihood]
    seen = defaultdict(list)
    sampler.warm_up(warm_up * (3 if sampler.grouped else 1))
    for _ in range(kept):
        sampler.sweep()
        seen["user"].append(sampler.values["user"])
        if posterior.structure.user_noise:
            seen["user_noise"].append(sampler.values["user_noise"])
        seen["centre"].append(sampler.vectors.centre)
        for name in selections:
            seen[name].append(sampler.probability(name))
        if sampler.grouped:
            seen["membership"].append(sampler.membership)

    guides, keys = [], sampler.batch.keys
    draws = {name: torch.stack(values, 2) for name, values in seen.items()}
    updates = []
    for member in posterior.members:
        mine = [chain for chain in chains if posterior.member(chain) is member]
        own = {name: values[:, mine].flatten(1, 2) for name, values in draws.items()}
        hyper = member.model.hyper
        if sampler.grouped:
            everyone = torch.arange(posterior.design.users, device=users.device)
            membership = hyper.members(posterior.design, everyone)
            membership = membership.index_copy(0, keys["user"], own["membership"].mean(1))
            hyper = replace(hyper, membership=membership)
        centres = {"user": own["centre"]} | (
            {"user_noise": own["user_noise"]} if "user_noise" in own else {}
        )
        rows = {
            name: torch.stack([centre.mean(1), own[name].std(1).clamp_min(1e-6).log()], 1)
            for name, centre in centres.items()
        }
        for name in selections:
            prior = hyper.rate(posterior.design, name, keys[member.sites[name].space])
            rows[name] = logit(own[name].mean(1)) - logit(prior)
        guides.append(replace(member, model=replace(member.model, hyper=hyper)))
        updates.append(rows)
    return replace(posterior, members=_with_rows(guides, keys, updates))


def by_svi(posterior: Posterior, rows: Observations, plan: Plan, rates: Rates) -> Posterior:
    """For the models that the sampler does not cover. `rows` are all the rows of some users."""
    (guide,) = posterior.members
    blocks = Blocks(guide.model, rows, 1 << 14, Team(), posterior.rows.item)
    local = replace(guide, keys=blocks.keys, tables=guide.rows(blocks.keys))
    for _ in Trainer(local, blocks, replace(plan, only_users=True), rates).epochs():
        pass
    own = {n: local.tables[n] for n, site in guide.sites.items() if site.space in blocks.private}
    return replace(posterior, members=_with_rows([guide], blocks.keys, [own]))


def _with_rows(
    guides: list[Guide], keys: dict[str, Tensor], updates: list[dict[str, Tensor]]
) -> list[Guide]:
    """Copies of guides that share their keys, with some rows replaced or added."""
    sites, old = guides[0].sites, guides[0].keys
    merged, tables = dict(old), [dict(guide.tables) for guide in guides]
    for space in {sites[name].space for name in updates[0]}:
        new = ~find(old[space], keys[space])[1]
        merged[space], order = torch.cat([old[space], keys[space][new]]), None
        if not bool((merged[space].diff() > 0).all()):
            merged[space], order = merged[space].sort()
        place = torch.searchsorted(merged[space], keys[space])
        for table, rows in zip(tables, updates, strict=True):
            for name in (name for name in rows if sites[name].space == space):
                grown = torch.cat([table[name], rows[name][new]])
                grown = grown if order is None else grown.index_select(0, order)
                table[name] = grown.index_copy_(0, place, rows[name])
    return [replace(g, keys=merged, tables=t) for g, t in zip(guides, tables, strict=True)]

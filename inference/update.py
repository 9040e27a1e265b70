"""A posterior for more rows, reached from the present one. Everything moves, shared weights too.

`share` is the part of the rows that are new. The more there are, the longer it takes.
"""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from bpfis.inference import fold_in
from bpfis.inference.addons.cold_items import with_cold_items
from bpfis.inference.chains import continued
from bpfis.inference.posterior import Draws, Posterior, Variational
from bpfis.inference.structured.fitting import Course, StructuredFit, batches_of, keys_of
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.inference.team import SOLO
from bpfis.model.priors import slope_posterior
from bpfis.model.sparse.design import Design, Observations

# Of mean-field SVI: over some users' or items' own rows, and then over all.
# Rates are in posteriors' scales.
OWN_EPOCHS, OWN_RATE = 10, 0.35
EPOCHS, RATE = 2, 0.2
# What the epochs or the sweeps grow by, when nearly all rows are new.
MORE_EPOCHS, MORE_SWEEPS = 30, 20
STEPS, MORE_STEPS = 9, 24  # likewise, the epochs of the structured guide
WORK = 0.35  # the sweeps that an update tallies, as a part of the fit's
Some = TypeVar("Some", bound=Posterior)


class Growth(NamedTuple):
    """What the new rows come to."""

    users: Tensor  # who have any
    items: Tensor  # that are nearly new
    share: float


def onward(
    old: Posterior, growth: Growth, size: int, sweeps: int, mean_field: fold_in.MeanField | None
) -> Posterior:
    """By the method that fitted it: in blocks of `size` rows, or by chains of so many `sweeps`."""
    if isinstance(old, Draws):
        return by_gibbs(old, sweeps, growth.share)
    assert isinstance(old, Variational)
    if mean_field is None:
        return by_steps(old, size, growth.share)
    return by_svi(old, mean_field.training_rows(old.rows), growth, mean_field.plan, size)


def by_svi(
    old: Variational, rows: Observations, growth: Growth, plan: Plan, size: int
) -> Variational:
    """`rows` are all that SVI trains on. Users and items that have far to go, go first."""
    users, items, share = growth
    plan = replace(plan, seed=plan.seed + len(rows), learn_priors=False, resumed=True)
    old, own = _with_everyone(old), replace(plan, epochs=OWN_EPOCHS, learning_rate=OWN_RATE)
    if len(users):
        old = fold_in.by_svi(old, rows.of_users(users), own)
    # Under the softmax every user's rows bear on an item, so it waits for everyone's epochs.
    if len(items) and rows.response is not None and "items" in old.system.spaces:
        theirs = rows.take(torch.isin(rows.item, items).nonzero()[:, 0])
        old = fold_in.by_svi(old, theirs, replace(own, only="items"))
    # Training works in place, and readers may still hold the old posterior.
    blocks = Blocks(old.model, rows, size, SOLO)
    guide = old.guide.copy(blocks.keys)
    epochs = EPOCHS + math.floor(MORE_EPOCHS * share)
    for _ in Trainer(guide, blocks, replace(plan, epochs=epochs, learning_rate=RATE)).epochs():
        pass
    return old.with_guide(with_cold_items(guide, old.item_counts))


def by_steps(old: Variational, size: int, share: float) -> Variational:
    """The structured guide goes on from where it is, under the priors that it has."""
    old, epochs = _with_everyone(old).untallied(), STEPS + math.floor(MORE_STEPS * share)
    batches = batches_of(old.model, old.rows, size, SOLO)
    start = old.with_guide(old.guide.copy(keys_of(old.model, batches, SOLO)))
    fit = StructuredFit(
        start, batches, Course(epochs, old.seed + len(old.rows), learns=False), SOLO
    )
    for _ in fit.epochs():
        pass
    return fit.posterior()


def by_gibbs(old: Draws, sweeps: int, share: float) -> Draws:
    """`sweeps` is the length of each of the fit's chains."""
    each = max(math.ceil(WORK * sweeps * old.chains / old.members), 2)
    return continued(_with_everyone(old), 1 + math.floor(MORE_SWEEPS * share), each)


@torch.no_grad()
def reprofiled(old: Some, design: Design) -> Some:
    """Under a design with other profiles of who rated what, each member's slopes on them."""
    model, hypers = old.model.on(design), []
    sites = [old.system.weights[name] for name in design.profiles]
    found = old.marginals({site.space: old.keys[site.space] for site in sites})
    for member, hyper in enumerate(old.hypers):
        hypers.append(dict(hyper))
        for site in sites:
            name, keys = f"{site.name}/slope", old.keys[site.space]
            evidence = model.priors.slope_evidence(
                site, keys, found[site.name][0][:, member], hyper
            )
            blank = {name: evidence.new_zeros(len(evidence), site.width)}
            axes, mean, _ = slope_posterior(site, evidence, hyper | blank)
            hypers[-1][name] = axes @ mean
    return replace(old, model=model).with_hypers(hypers)


def _with_everyone(old: Some) -> Some:
    """With a membership for each user, where there are groups."""
    priors, users = old.model.priors, torch.arange(old.design.users, device=old.design.device)
    if priors.groups == 1:
        return old
    return old.with_hypers([h | {"membership": priors.membership(users, h)} for h in old.hypers])

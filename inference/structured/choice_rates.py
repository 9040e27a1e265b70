"""The priors of tastes under implicit feedback, whose shared weights mean-field SVI fits.

Mean-field finds a fifth of a rate, so they are learned from the structured guide's steps.
"""

from dataclasses import replace

import torch

from bpfis.inference.posterior import Variational
from bpfis.inference.structured import messages, scales
from bpfis.inference.structured.alone import Alone, groups_of
from bpfis.inference.structured.users import SIZE
from bpfis.inference.team import Team
from bpfis.inference.threads import side_by_side
from bpfis.model.priors import logit
from bpfis.model.sparse.matrix import spaced
from bpfis.model.terms.scoring import Values

# Users are in blocks of about this cost. A longer fit samples more of them, up to the most.
BLOCK, EPOCHS_A_BLOCK, MOST_BLOCKS = 2048, 2, 12
STEPS = 10


@torch.no_grad()
def with_learned_rates(posterior: Variational, epochs: int, team: Team) -> Variational:
    """The rates, and features' scales of tastes, from a sample of users. No score changes."""
    system, design, hyper = posterior.system, posterior.design, dict(posterior.fitted.hyper)
    if not (system.likelihood.chooses and posterior.model.sums_out and design.features):
        return posterior
    every = groups_of(posterior, posterior.rows.user.unique_consecutive(), BLOCK)
    count = min(-(-epochs // EPOCHS_A_BLOCK), MOST_BLOCKS)
    chosen = [every[n] for n in spaced(torch.arange(len(every)), count).tolist()]
    # Sets' scales stay as they are. A few large effects would raise them, and so each other.
    wanted = [*system.selections, *(x.name for x in system.tastes if x.space == "cells")]

    def step(alone: Alone) -> Values:
        alone.shared |= {name: x[:, None] for name, x in hyper.items()}
        return messages.of_priors(alone.step, alone())

    with side_by_side(len(chosen)) as each:
        blocks = list(each(lambda users: Alone(posterior, users), chosen))
        for _ in range(STEPS):
            found = list(each(step, blocks))
            sums = {n: torch.stack([x[n] for x in found]).sum(0) for n in wanted if n in found[0]}
            hyper |= scales.of_users(posterior.model, team.sum_each(sums), hyper, SIZE)
    guide = replace(posterior.guide, hyper=hyper)
    for name in system.selections:
        space = system.sites[name].space
        before, after = (
            logit(guide.model.priors.rate(name, guide.keys[space], x))
            for x in (posterior.fitted.hyper, hyper)
        )
        guide.tables = guide.tables | {name: guide.tables[name] + before - after}
    return posterior.with_guide(guide)

"""Running the sampler for some users of a fit."""

from dataclasses import replace

import torch
from torch import Tensor

from bpfis.inference.gibbs import UserSampler
from bpfis.inference.noise import generator_for
from bpfis.inference.posterior import Posterior
from bpfis.model.batch import make_batch
from bpfis.model.choices import Proposal, choice_sets
from bpfis.model.design import Observations
from bpfis.model.structure import OWNED_SPACES

# A sampler needs a fixed target, so each user's alternatives are drawn once and frozen. Rows
# with context are each a choice set of their own, and get fewer.
ALTERNATIVES, ALTERNATIVES_IN_CONTEXT = 512, 32


def alternatives(posterior: Posterior) -> int:
    return ALTERNATIVES_IN_CONTEXT if posterior.rows.side.entries else ALTERNATIVES


def evidence_rows(posterior: Posterior, users: Tensor) -> Observations:
    """The rows that bear on `users`: for implicit feedback, what they passed over too."""
    rows = posterior.rows.take(posterior.row_index(users)[1])
    if posterior.structure.likelihood != "softmax":
        return rows
    proposal = Proposal.by_popularity(posterior.rows.item, posterior.design.items)
    generator = generator_for(users.device, posterior.seed, int(users[0]))
    return choice_sets(rows, proposal, alternatives(posterior), generator)


def start_chains(
    posterior: Posterior, users: Tensor, draws: list[int], every_cell: bool = True
) -> UserSampler:
    """A chain for each of `draws`, conditioned on that draw of the shared weights.

    Chains that share a draw still start from different draws of the users' own variables, so
    that their agreement means something.
    """
    rows, structure = evidence_rows(posterior, users), posterior.structure
    batch = make_batch(posterior.design, rows, structure.orders, users if every_cell else None)
    values, hypers = posterior.draws(batch.keys, draws)
    if len(set(draws)) < len(draws):
        own = {space: batch.keys[space] for space in ("user", *OWNED_SPACES) if space in batch.keys}
        starts = list(range(len(draws))) if len(posterior.members) == 1 else draws
        values |= replace(posterior, seed=posterior.seed + 1).draws(own, starts)[0]
    generator = generator_for(users.device, posterior.seed, int(users[0]), len(draws))
    return UserSampler(posterior.members[0].model, batch, values, hypers, generator)


def user_chunks(posterior: Posterior, budget: float) -> Tensor:
    """The first user of each chunk. A chunk's rows, cells and pairs number about `budget`."""
    rows, design = posterior.rows, posterior.design
    cost = posterior.costs(rows, posterior.structure.orders) + posterior.structure.k / 4
    of_users = rows.user.bincount(cost.double(), design.users) + design.features + 1
    if posterior.structure.likelihood == "softmax":
        sets = rows.user.bincount(minlength=design.users) if rows.side.entries else 1
        of_users += sets * alternatives(posterior) * cost.mean()
    chunk = (of_users.cumsum(0) - of_users) // budget
    return torch.searchsorted(chunk, chunk.unique_consecutive())

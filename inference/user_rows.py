"""The rows that bear on some users, and chunks of users that fit in memory."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.posterior import Posterior
from bpfis.model.rng import generator_for
from bpfis.model.sparse.alternatives import queries_of
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import spaced

CATALOGUE_COST = 900  # of a user in a context, whose choices are judged against a catalogue


def with_alternatives(posterior: Posterior, rows: Observations) -> Observations:
    """Rows sorted by user, as a sampler observes them."""
    rng = generator_for(rows.user.device, posterior.seed, *rows.user[:1].tolist())
    rows = posterior.design.independent(rows)
    return posterior.system.likelihood.with_alternatives(rows, posterior.item_counts, rng)


def evidence_rows(posterior: Posterior, users: Tensor) -> Observations:
    """The rows that bear on `users`."""
    return with_alternatives(posterior, posterior.rows.take(posterior.rows.index_of(users)[1]))


def user_chunks(posterior: Posterior, budget: int) -> Tensor:
    """The first user of each chunk, and then the number of users.

    A chunk's rows, cells and pairs number about `budget`. A user who has more is alone in theirs.
    """
    rows, design, system = posterior.rows, posterior.design, posterior.system
    cost = design.entry_counts(rows, system.orders) + system.k // 4
    of_users = cost.new_full((design.users,), design.features + 1).index_add_(0, rows.user, cost)
    if rows.response is None:
        of_users = CATALOGUE_COST * queries_of(rows)[0].user.bincount(minlength=design.users) + 1
    chunk = (of_users.cumsum(0) - of_users) // budget
    starts = (chunk.diff(prepend=chunk[:1] - 1) > 0) | (of_users >= budget)
    return pad(starts.nonzero()[:, 0], (0, 1), value=design.users)


def sample_of_users(posterior: Posterior, budget: int, most: int) -> list[Tensor]:
    """Up to `most` of `user_chunks`, evenly spaced."""
    edges = user_chunks(posterior, budget)
    chunks = spaced(edges.unfold(0, 2, 1), most).tolist()
    return [torch.arange(first, last, device=edges.device) for first, last in chunks]

"""Which of a user's items stand behind the part of a score that embeddings give.

A user's embedding was learned from their items, so `p_u · q_i` is high where item i is like some of
those. It is shared out among the few most like it. That is an attribution, not a term of the model.
"""

import torch
from torch import Tensor

from bpfis.fitting.fit import Fit
from bpfis.model.sparse.design import Observations
from bpfis.model.terms import ids
from bpfis.model.terms.grid import vectors_by_level

NEAREST, SHARPNESS = 5, 4
ROWS_AT_ONCE = 512


def resembling(fit: Fit, user: Tensor, item: Tensor, amount: Tensor) -> tuple[Tensor, ...]:
    """Each (row, item of the row's user, part of `amount`). Only an amount above 0 is shared."""
    past, parts = fit.posterior.rows, [(user[:0], item[:0], amount[:0])]
    if not has_embeddings(fit):
        return parts[0]
    directions = fit.once("directions", lambda: _directions(fit))
    for rows in (amount > 0).nonzero()[:, 0].split(ROWS_AT_ONCE):
        users, owner = user[rows].unique(return_inverse=True)
        whose, had = past.seen(users)
        had, column = had.unique(return_inverse=True)
        theirs = torch.zeros(len(users), len(had), dtype=torch.bool, device=user.device)
        theirs[whose, column] = True
        cosine = directions[item[rows]] @ directions[had].T
        cosine *= theirs[owner] & (had != item[rows, None])
        cosine, nearest = cosine.clamp_min(0).topk(min(NEAREST, len(had)))
        weight = cosine**SHARPNESS
        shares = weight / weight.sum(1, keepdim=True) * amount[rows, None]
        row, place = (weight > 0).nonzero().unbind(1)
        parts.append((rows[row], had[nearest[row, place]], shares[row, place]))
    return tuple(torch.cat(column) for column in zip(*parts, strict=True))


def has_embeddings(fit: Fit) -> bool:
    system = fit.posterior.system
    return ids.user_item(system.k) in system.terms


def _directions(fit: Fit) -> Tensor:
    """Items' vectors with their features', less the usual choice's, at a length of 1."""
    design, nobody = fit.posterior.design, torch.full((1,), -1, device=fit.device)
    scope = fit.catalogue.scope(Observations.of(design, nobody, nobody), range(0))
    vectors = vectors_by_level(scope, ids.item(fit.posterior.system.k))["items"].flatten(1)
    counts = fit.row_counts("item")[:-1].float()
    return torch.nn.functional.normalize(vectors - counts @ vectors / counts.sum())

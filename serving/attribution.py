"""Which of a user's items stand behind a recommendation, for `explain`, reasons and the report.

The history's weights are terms for those items already. Under implicit feedback, embeddings count
too. A user's embedding was learned from their items, so `p_u · q_i` is high where item i is like
some of those. It is shared out among the few most like it, which is no term of the model.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bpfis.fitting.fit import Fit
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import take
from bpfis.model.terms import ids
from bpfis.model.terms.grid import vectors_by_level
from bpfis.model.terms.scoring import Scope

NEAREST, SHARPNESS = 5, 4
ROWS_AT_ONCE = 512


class Behind(NamedTuple):
    """The first three list each row's sources. The others have a value for each row."""

    row: Tensor
    item: Tensor  # one of the row's user's
    amount: Tensor  # in the score; or for ratings, in the item's appeal
    of_embeddings: Tensor  # the part of `p_u · q_i` that is among the amounts
    trend: Tensor

    @property
    def total(self) -> Tensor:
        return torch.zeros_like(self.trend).index_add_(0, self.row, self.amount.float())


class Cited(NamedTuple):
    """What a short reason may say of `found`."""

    found: Behind
    verb: str  # what the user did to their items
    nameable: Tensor  # of each source
    popularity: Tensor  # of each row's item, where that counts beside the amounts


def behind(fit: Fit, rows: Observations, embeddings: Tensor | None = None) -> Behind:
    """`embeddings` has each row's `p_u · q_i`, if that is to be shared out too."""
    past, history, none = fit.posterior.rows, fit.history, torch.zeros(len(rows), device=fit.device)
    embeddings = none if embeddings is None else embeddings
    parts, trend = [_resembling(fit, rows.user, rows.item, embeddings)], none
    shared_out = embeddings - embeddings.index_fill(0, parts[0][0], 0)
    if history:
        parts += [history.terms(rows, past)] if history.tuned.strength else []
        trend = history.trend(past, rows.user, rows.item)
    row, item, amount = (torch.cat(column) for column in zip(*parts, strict=True))
    size = len(fit.encoding.items)
    keys, place = (row * size + item).unique(return_inverse=True)
    amount = amount.new_zeros(len(keys)).index_add_(0, place, amount)
    return Behind(keys // size, keys % size, amount, shared_out, trend)


def _resembling(fit: Fit, user: Tensor, item: Tensor, amount: Tensor) -> tuple[Tensor, ...]:
    """Each (row, item of the row's user, part of `amount`). Only an amount above 0 is shared."""
    past, parts = fit.posterior.rows, [(user[:0], item[:0], amount[:0])]
    if not has_embeddings(fit) or not (amount > 0).any():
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


def products_of(scope: Scope, query: Tensor, item: Tensor) -> Tensor:
    """(rows,): the term `user × item` of `explain`."""
    users = take(scope.batch.sums["users"] @ scope.values["user"], query)
    products = (users * take(scope.values["item"], item))[..., 1:].sum(-1)
    return products.view(len(item), -1).mean(1)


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

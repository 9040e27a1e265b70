"""What a block of users says of the weights and priors that they share.

For a table that is the gradient of the log-likelihood, with users' weights summed out, and the
diagonal of its curvature. Both follow from the terms' declarations. A fit has one chain.
"""

from functools import partial

import torch
from torch import Tensor

from bpfis.inference.structured import rates
from bpfis.inference.structured.conditional import RowFit
from bpfis.inference.structured.layout import Padding
from bpfis.inference.structured.responses import NOISE_INFORMATION
from bpfis.inference.structured.scales import moments
from bpfis.inference.structured.users import Outcome, UserStep
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.sparse.batch import CELLS, SETS
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.terms.scoring import Scope, Values
from bpfis.model.terms.term import Lookup, Site, Sum


def of_tables(step: UserStep, outcome: Outcome, rows: RowFit, gradients: Values) -> Values:
    """By site: (the batch's keys, 2, width). `gradients` are in the likelihood's parameters.

    Items' side features are left out, since what items are told says all of them.
    """
    system, batch, scope, cells = step.system, step.batch, outcome.scope, outcome.conditional.cells
    of_rows = torch.cat([rows.slope, rows.curvature], 1)[..., None]
    of_cells = torch.cat([cells.slope, cells.curvature], 1)[..., None].split(step.sizes)
    tables: Values = {}

    def add(site: Site, columns: slice, message: Tensor) -> None:
        if site.name not in tables:
            tables[site.name] = message.new_zeros(len(message), 2, site.width)
        tables[site.name][..., columns] += message

    def by_set(lookup: Lookup, message: Tensor) -> Tensor:
        if scope.selects(lookup):
            on = scope.selection(lookup.order)
            message = message * torch.cat([on, on**2], 1)[..., None]
        total = message.new_zeros(len(batch.keys[SETS[lookup.order]]), *message.shape[1:])
        return total.index_add_(0, batch.cells[lookup.order].set_of, message)

    for lookup in dict.fromkeys(scope.present(tuple(system.lookups))):
        site, order = lookup.site, lookup.order
        if site.personal or lookup.source == "item_sides":
            continue
        message = of_cells[order - 1] if order else of_rows
        if lookup.multiplies:
            vectors = scope.values[site.name][:, 0, lookup.columns]
            add(
                site,
                lookup.columns,
                _of_members(by_set(lookup, message), batch.members[order], vectors),
            )
            continue
        if lookup.embedding:
            partners = scope.present(system.partners(site, lookup.source))
            message = scope.cached(
                ("against", partners), (), partial(_against, scope, rows, partners)
            )
        if not order:
            message = _summed(batch.entries(lookup.source), message)
        elif lookup.embedding:  # users' own weights take up as much of it as of a plain weight
            entries = batch.entries(CELLS[1])
            message, plain = _summed(entries, message), entries.T.power(2) @ rows.curvature
            message[:, 1] *= (of_cells[0][:, 1] / plain.clamp_min(1e-9)).clamp_(max=1)
        add(site, lookup.columns, by_set(lookup, message) if order else message)
    for site, name in system.likelihood.parts.items():
        if not site.personal:
            # A row's features all move its noise, so each is told of the others' curvature too.
            entries = batch.entries(site.space)
            message = torch.cat([gradients[name], NOISE_INFORMATION * entries.lengths[:, None]], 1)
            add(site, slice(0, 1), _summed(entries, message[..., None]))
    return tables


def _against(scope: Scope, rows: RowFit, partners: Sum) -> Tensor:
    """(rows, 2, k), for an embedding that is multiplied by `partners`."""
    vector = scope.vector(partners)[:, 0]
    if not any(x.source == "users" for x in partners):
        return torch.stack([rows.slope * vector, rows.curvature * vector**2], 1)
    # A user's vector leans on the row itself, so the curvature is for the vector without that row.
    lean = rows.lean[:, 0, 1:] * scope.values["user/scale"][0, :, 1:]
    without = vector.addcmul(lean, rows.slope / rows.curvature.maximum(0.05 * rows.weight))
    curvature = without.square_().mul_(rows.curvature).addcmul_(lean, lean, value=2)
    return torch.stack([lean.addcmul(rows.slope, vector), curvature], 1)


def _summed(entries: Sparse, message: Tensor) -> Tensor:
    if entries.values is None:
        return entries.T @ message
    return torch.stack([entries.T @ message[:, 0], entries.T.power(2) @ message[:, 1]], 1)


def _of_members(of_sets: Tensor, members: Tensor, vectors: Tensor) -> Tensor:
    """For features, from a message for each set whose weight is the product of their vectors."""
    total = vectors.new_zeros(len(vectors), 2, vectors.shape[1])
    each = torch.stack([take(vectors, member) for member in members])
    for n, member in enumerate(members):
        others = each.roll(-n, 0)[1:].prod(0)
        total.index_add_(0, member, of_sets * torch.stack([others, others**2], 1))
    return total


def of_columns(x: Tensor, rows: RowFit, padding: Padding) -> Tensor:
    """For a few plain weights with the columns x: their whole curvature, then their gradient."""
    explained = (rows.white.mT @ padding.padded(x[:, None])).flatten(0, 2)
    return torch.cat([x.T @ (rows.weight * x) - explained.T @ explained, rows.slope.T @ x])


def of_points(likelihood: Likelihood, gradients: Values, rows: int) -> Values:
    """For each of the likelihood's own parameters: (2,)."""
    each = gradients.items()
    return {n: torch.stack([x.sum(), likelihood.information(n, x, rows)]) for n, x in each}


def of_users(outcome: Outcome) -> Tensor:
    """(users, 2, 1 + k): for the means of their priors."""
    weights, unit = outcome.conditional.weights, outcome.scope.values["user/scale"][0]
    mean, variance = (x[:, 0, : unit.shape[1]] for x in (weights.mean, weights.variance))
    return torch.stack([mean / unit, (1 - variance) / unit**2], 1)


def of_priors(step: UserStep, outcome: Outcome) -> Values:
    """For each site of users' own: the sums of its `moments` by field, or its rates' counts."""
    priors, values, found = step.priors, outcome.scope.values, outcome.conditional
    unit, (slope, _, _, kept) = values["user/scale"][0], found.cells
    gradient, curvature = of_users(outcome).unbind(1)
    each, sums = {"user": (gradient * unit**2, curvature * unit**2)}, Values()
    # A soft draw lets a large weight pass for a small effect. It is the effect that counts
    # here, weighed by the draw, or the pairs' scale would grow without end.
    effect = found.on**2 * found.on.sqrt() * outcome.drawn.scale**2 * slope
    if most := step.system.likelihood.most_step:
        effect = effect.clamp(-most * outcome.drawn.scale, most * outcome.drawn.scale)
    effect = effect / step.mixed.factor if step.mixed else effect
    own = torch.cat([effect, found.on * (1 - kept)], 1).split(step.sizes)
    for order, part in zip(step.orders, own, strict=True):
        if name := step.own.get(CELLS[order]):
            each[name] = part[:, :1], part[:, 1:]
    for name, (mean, _, learned) in step.rows.apart.items():
        each[name] = (mean - step.prior(name, values)[0])[:, 0], learned[:, 0]
    for name, pair in each.items():
        site, fields = step.system.weights[name], len(values[f"{name}/loc"])
        sums[name] = priors.field_sums(site, step.batch.keys[site.space], moments(*pair), fields)
    for name, slot in step.slots.items():
        if priors.learns(name) and (name != "gate" or priors.groups == 1):
            sums[name] = rates.counted(outcome.evidence[name][:, 0], slot, priors.slots(name))
    return sums

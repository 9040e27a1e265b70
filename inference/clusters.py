"""Hard groups of users, found before a fit so that each can share one set of selections."""

import torch
from torch import Tensor

from bpfis.inference import noise
from bpfis.model.design import Design, Observations
from bpfis.model.matrix import Sparse

# A mean over n rows is shrunk by n / (n + SHRINKAGE).
SHRINKAGE = 5.0


def profiles(design: Design, rows: Observations) -> Tensor:
    """(users, gated features): how each user's rows with a feature differ from everyone's."""
    gated = design.item_gated.take(rows.item).joined(rows.gated)
    cell = rows.user[gated.rows] * design.features + gated.columns
    shape = (design.users, design.features)

    def by_cell(weights: Tensor) -> Tensor:
        return cell.bincount(weights, shape[0] * shape[1]).view(shape).float()

    support = by_cell(gated.weights.square())
    if rows.response is None:
        shares = support / (rows.user.bincount(minlength=design.users)[:, None] + SHRINKAGE)
        return shares.sqrt() - shares.sqrt().mean(0)
    error = rows.response
    for code in (rows.item, rows.user):
        error = error - (code.bincount(error) / (code.bincount() + SHRINKAGE)).float()[code]
    return by_cell(gated.weights * error[gated.rows]) / (support + SHRINKAGE)


def cluster(points: Tensor, groups: int, generator: torch.Generator) -> Tensor:
    """The best of several runs of k-means, with the largest group numbered 0."""
    runs = []
    for _ in range(5):
        start = noise.uniform(points.new_empty(len(points)), generator).argsort()[:groups]
        centres = points[start]
        for _ in range(20):
            distance, group = torch.cdist(points, centres).min(1)
            centres = _centres(points, group, len(centres))
        runs.append((float(distance.square().sum()), group))
    group = min(runs, key=lambda run: run[0])[1]
    return group.bincount().argsort(descending=True, stable=True).argsort()[group]


def extended(points: Tensor, group: Tensor) -> Tensor:
    """`group`, and the nearest group for each further point."""
    centres = _centres(points[: len(group)], group, int(group.max()) + 1)
    return torch.cat([group, torch.cdist(points[len(group) :], centres).argmin(1)])


def _centres(points: Tensor, group: Tensor, groups: int) -> Tensor:
    members = Sparse.pick(group, groups).T
    return (members @ points) / members.lengths.clamp_min(1)[:, None]

"""Hard groups of users, found before a fit so that each can share one set of selections."""

import torch
from torch import Tensor

from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import Sparse, sums_by

# A mean over n rows is shrunk by n / (n + SHRINKAGE).
SHRINKAGE = 5.0


def profiles(design: Design, rows: Observations) -> Tensor:
    """(users, gated features): how each user's rows with a feature differ from everyone's."""
    gated = design.item_gated.take(rows.item).joined(rows.gated)
    cell = rows.user[gated.rows] * design.features + gated.columns
    shape = (design.users, design.features)

    def by_cell(weights: Tensor) -> Tensor:
        return sums_by(cell, weights, shape[0] * shape[1]).view(shape)

    support = by_cell(gated.weights.square())
    if rows.response is None:
        shares = support / (rows.user.bincount(minlength=design.users)[:, None] + SHRINKAGE)
        return shares.sqrt() - shares.sqrt().mean(0)
    error = rows.response
    for code in (rows.item, rows.user):
        counts = code.bincount()
        error = error - (sums_by(code, error, len(counts)) / (counts + SHRINKAGE))[code]
    return by_cell(gated.weights * error[gated.rows]) / (support + SHRINKAGE)


def cluster(points: Tensor, groups: int, seed: int) -> Tensor:
    """Each point's group by k-means, with the largest group numbered 0."""
    from sklearn.cluster import KMeans  # slow to import, and seldom needed

    distinct = len(points.unique(dim=0)) if points.numel() else 1
    if distinct == 1:
        return torch.zeros(len(points), dtype=torch.long, device=points.device)
    k_means = KMeans(min(groups, distinct), n_init=5, random_state=seed % 2**32)
    group = torch.tensor(k_means.fit_predict(points.cpu().numpy()), device=points.device).long()
    return group.bincount().argsort(descending=True, stable=True).argsort()[group]


def extended(points: Tensor, group: Tensor) -> Tensor:
    """`group`, and the nearest group for each further point."""
    members = Sparse.pick(group, int(group.max()) + 1).T
    centres = (members @ points[: len(group)]) / members.lengths.clamp_min(1)[:, None]
    return torch.cat([group, torch.cdist(points[len(group) :], centres).argmin(1)])

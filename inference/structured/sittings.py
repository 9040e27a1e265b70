"""The biases of users' sittings, which nest: each window lies within a longer one, and a user."""

import torch
from torch import Tensor

from bpfis.model.sparse.batch import Batch
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.sparse.sittings import WIDTHS


class Nest:
    def __init__(self, batch: Batch, widths: int) -> None:
        keys, entries = batch.keys["sittings"], batch.entries("sittings")
        each = entries.columns.view(-1, widths).unbind(1)
        self.levels = [batch.entries("users"), *(Sparse.pick(x, len(keys)) for x in each)]
        self.width = keys % WIDTHS

    def solved(
        self, residual: Tensor, precision: Tensor, bias_scale: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each sitting's mean and variance; and its rows' precision. Each is (sittings, chains).

        Rows pin only the sum of a user's bias and their sittings', so all are solved together, up
        the tree and down again. `residual` lacks them all. scales: (widths, chains)
        """
        priors, weights, weight = [bias_scale**2, *(scales**2)], [], precision
        for level, prior in zip(reversed(self.levels), reversed(priors), strict=True):
            total = level.T @ weight
            weights.append((weight, total))
            weight = weight / (level @ (1 + prior * total))
        doubt, found = torch.zeros_like(residual), []
        for level, prior, (weight, total) in zip(self.levels, priors, weights[::-1], strict=True):
            left = 1 / (1 + prior * total)
            mean = prior * left * (level.T @ (weight * residual))
            above = (level.T @ (weight * doubt)) / total.clamp_min(1e-12)
            variance = (prior * left + (1 - left) ** 2 * above) * (total > 0)
            residual, doubt = residual - level @ mean, level @ (left * (prior + left * above))
            found.append((mean, variance, level.T @ precision))
        mean, variance, whole = (torch.stack(x).sum(0) for x in zip(*found[1:], strict=True))
        return mean, variance, whole

"""Many small Bayesian regressions at once, one for each key of a table."""

import torch
from torch import Tensor

from bpfis.model.sparse.matrix import Sparse, starts_of, take

TILE = 32


class Tiles:
    """Each key's entries, cut into tiles of one size so that they multiply as one batch.

    Keys differ in size a hundredfold, so padding them to one length would waste the work.
    """

    def __init__(self, members: Sparse) -> None:
        """members: (keys, entries), with the entries in order."""
        starts, key = starts_of((members.lengths + TILE - 1) // TILE), members.rows
        self.count = int(starts[-1])
        each = torch.arange(max(self.count, members.entries), device=starts.device)
        self.slot = starts[key] * TILE + each[: members.entries] - members.starts[key]
        self.total = Sparse(starts, each[: self.count].int(), None, self.count)  # (keys, tiles)
        self.key = self.total.rows

    def of(self, design: Tensor) -> Tensor:
        """(entries, chains, d) -> (tiles, chains, TILE, d), padded with zeros."""
        padded = design.new_zeros(self.count * TILE, *design.shape[1:])
        padded = padded.index_copy_(0, self.slot, design).unflatten(0, (self.count, TILE))
        return padded.transpose(1, 2).contiguous()

    def times(self, tiled: Tensor, vectors: Tensor) -> Tensor:
        """(entries, chains): each entry's design, times its key's vector (keys, chains, d)."""
        products = (take(vectors, self.key)[..., None, :] @ tiled.mT)[..., 0, :]
        return take(products.mT.flatten(0, 1), self.slot)


def factor(gram: Tensor, prior_precision: Tensor) -> Tensor:
    """The Cholesky factor of a posterior precision. Overwrites `gram`."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    # The second term keeps single precision from losing a weak prior beside strong data.
    diagonal.mul_(1 + 1e-6).add_(prior_precision)
    return torch.linalg.cholesky_ex(gram).L


def whiten(lower: Tensor, vector: Tensor) -> Tensor:
    """L⁻¹ vector"""
    return torch.linalg.solve_triangular(lower, vector[..., None], upper=False)[..., 0]


def unwhiten(lower: Tensor, vector: Tensor) -> Tensor:
    """L⁻ᵀ vector: turns a standard Normal into one with precision L Lᵀ."""
    return torch.linalg.solve_triangular(lower.mT, vector[..., None], upper=True)[..., 0]

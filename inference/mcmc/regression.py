"""Many small Bayesian regressions at once, one for each key of a table."""

import torch
from torch import Tensor

from bpfis.model.sparse.matrix import Sparse, starts_of

TILE = 32


class Grams:
    """Σ h hᵀ over each group's rows.

    Groups differ in size a hundredfold, so padding them to one length would waste the work.
    Each is cut into tiles instead, which multiply as one batch.
    """

    def __init__(self, members: Sparse) -> None:
        """members: (groups, rows)"""
        tiles = (members.lengths + TILE - 1) // TILE
        starts, group = starts_of(tiles), members.rows
        self.tiles = int(starts[-1])
        each = torch.arange(max(self.tiles, members.entries), device=starts.device)
        slot = starts[group] * TILE + each[: members.entries] - members.starts[group]
        self.spread = Sparse.from_entries(
            slot, members.columns, None, (self.tiles * TILE, members.width)
        )
        self.total = Sparse(starts, each[: self.tiles].int(), None, self.tiles)

    def __call__(self, design: Tensor) -> Tensor:
        """design: (rows, chains, d) -> (groups, chains, d, d)"""
        tiled = (self.spread @ design).view(self.tiles, TILE, *design.shape[1:]).transpose(1, 2)
        tiled = tiled.contiguous()
        return self.total @ (tiled.mT @ tiled)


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

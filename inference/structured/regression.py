"""Weights that many items, or many users, have in common: a ridge regression among those."""

from collections.abc import Callable

import torch
from torch import Tensor

from bpfis.model.sparse.matrix import Sparse

ITERATIONS = 4


class Regressors:
    """Matrices that stand side by side, each for one table: (units, the table's keys)."""

    def __init__(self, blocks: dict[str, Sparse | Tensor]) -> None:
        self.blocks = blocks
        self.sizes = [x.width if isinstance(x, Sparse) else x.shape[1] for x in blocks.values()]
        self.backwards = [x.T for x in blocks.values()]
        self.squares = [x.power(2) if isinstance(x, Sparse) else x**2 for x in self.backwards]

    def __matmul__(self, table: Tensor) -> Tensor:
        first, *rest = map(lambda x, part: x @ part, self.blocks.values(), table.split(self.sizes))
        return sum(rest, first)

    def back(self, of_units: Tensor) -> Tensor:
        return torch.cat([x @ of_units for x in self.backwards])

    def diagonal(self, weight: Tensor) -> Tensor:
        return torch.cat([x @ weight for x in self.squares])

    def solved(
        self,
        weight: Tensor,
        gradient: Tensor,
        variance: Tensor,
        total: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """(Zᵀ weight Z + 1 / variance)⁻¹ gradient for each column; and the diagonal of Zᵀ weight Z.

        It takes a few preconditioned conjugate gradients. A variance of 0 holds a weight where it
        is. `total` adds up the units of all workers.
        """
        diagonal, scale = total(self.diagonal(weight)), variance.sqrt()
        size = 1 + diagonal * variance
        residual = scale * gradient
        solution, direction = torch.zeros_like(residual), residual / size
        left = (residual * direction).sum(0)
        for _ in range(ITERATIONS):
            image = scale * total(self.back(weight * (self @ (scale * direction)))) + direction
            step = left / (direction * image).sum(0).clamp_min(1e-30)
            solution, residual = solution + step * direction, residual - step * image
            left, before = (residual.square() / size).sum(0), left
            direction = residual / size + left / before.clamp_min(1e-30) * direction
        return scale * solution, diagonal

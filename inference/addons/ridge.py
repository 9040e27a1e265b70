"""Ridge regression on sparse features."""

import torch
from torch import Tensor

from bpfis.model.sparse.matrix import Sparse

RIDGE, ITERATIONS = 10.0, 30


def ridge(blocks: list[Sparse], target: Tensor, weight: Tensor) -> Tensor:
    """The fitted values of a weighted ridge regression on matrices that stand side by side.

    Each column of `target` is solved by preconditioned conjugate gradients.
    """

    def forward(solution: Tensor) -> Tensor:
        parts = solution.split([block.width for block in blocks])
        return torch.stack([block @ part for block, part in zip(blocks, parts, strict=True)]).sum(0)

    def back(rows: Tensor) -> Tensor:
        return torch.cat([block.T @ (weight * rows) for block in blocks])

    diagonal = torch.cat([block.power(2).T @ weight for block in blocks]) + RIDGE
    residual = back(target)
    solution, direction = torch.zeros_like(residual), residual / diagonal
    size = (residual * direction).sum(0)
    for _ in range(ITERATIONS):
        image = back(forward(direction)) + RIDGE * direction
        step = size / (direction * image).sum(0).clamp_min(1e-20)
        solution, residual = solution + step * direction, residual - step * image
        size, before = (residual.square() / diagonal).sum(0), size
        direction = residual / diagonal + size / before.clamp_min(1e-20) * direction
    return forward(solution)

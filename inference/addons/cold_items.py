"""Vectors for items that nobody has chosen yet, guessed from items with like features.

Under the softmax an item's own vector explains its audience first, and leaves its features
too little of what they could say about a new item.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bpfis.inference.svi.guide import Guide
from bpfis.model.sparse.matrix import Sparse

RIDGE, ITERATIONS = 10.0, 30


def with_cold_items(guide: Guide, chosen: Tensor) -> Guide:
    """Give each item outside `chosen` the regression of the others' vectors on its features."""
    design = guide.model.design
    every = torch.arange(design.items, device=chosen.device)
    warm = torch.isin(every, chosen)
    if not guide.model.system.likelihood.chooses or warm.all():
        return guide
    table = guide.rows({"items": every})["item"].clone()
    blocks = [design.item_gated, design.item_side, Sparse.pick(torch.zeros_like(every), 1)]
    table[~warm] = guide.prior_rows(guide.sites["item"], every[~warm])
    table[~warm, 0] = _ridge(blocks, table[:, 0], warm.float()[:, None])[~warm]
    return replace(guide, keys=guide.keys | {"items": every}, tables=guide.tables | {"item": table})


def _ridge(blocks: list[Sparse], target: Tensor, weight: Tensor) -> Tensor:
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

"""Vectors for items that nobody has chosen yet, guessed from items with like features.

Under the softmax an item's own vector explains its audience first, and leaves its features
too little of what they could say about a new item.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.addons.ridge import ridge
from bpfis.inference.svi.guide import Guide
from bpfis.model.sparse.matrix import Sparse


def with_cold_items(guide: Guide, counts: Tensor) -> Guide:
    """Give each item with no rows the regression of the others' vectors on its features."""
    design = guide.model.design
    every = torch.arange(design.items, device=counts.device)
    warm = pad(counts, (0, design.items - len(counts))) > 0
    if not guide.model.system.likelihood.ids_absorb_features or warm.all():
        return guide
    table = guide.rows({"items": every})["item"].clone()
    blocks = [design.item_gated, design.item_side, Sparse.pick(torch.zeros_like(every), 1)]
    table[~warm] = guide.prior_rows(guide.sites["item"], every[~warm])
    table[~warm, 0] = ridge(blocks, table[:, 0], warm.float()[:, None])[~warm]
    return replace(guide, keys=guide.keys | {"items": every}, tables=guide.tables | {"item": table})

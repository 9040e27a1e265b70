"""Adam over only the rows that a step touched, so that its cost follows the batch."""

import torch
from torch import Tensor

# With 1 - second = (1 - first)², a row's first step has exactly the size of the learning rate.
# That spares us a count of steps for every row, which Adam's bias correction would need.
FIRST, SECOND = 0.8, 0.96


class RowAdam:
    def __init__(self) -> None:
        self.moments: dict[str, Tensor] = {}  # name: (2, *table.shape)

    @torch.no_grad()
    def ascend(
        self,
        name: str,
        table: Tensor,
        gradient: Tensor,
        rate: Tensor | float,
        index: Tensor | slice | None = None,
        units: Tensor | float = 1.0,
    ) -> None:
        """Move `table[index]` up its gradient. An index tensor has no repeats.

        `rate` may have a value for each row, and `units` one for each column.
        """
        if name not in self.moments:
            self.moments[name] = table.new_zeros(2, *table.shape)
        whole = (table, *self.moments[name])
        if index is None:
            rows, first, second = whole
        elif isinstance(index, slice):
            rows, first, second = (part[index] for part in whole)
        else:
            rows, first, second = (part.index_select(0, index) for part in whole)
        first.lerp_(gradient, 1 - FIRST)
        second.mul_(SECOND).addcmul_(gradient, gradient, value=1 - SECOND)
        step = second.sqrt().add_(1e-6).div_(units)
        if isinstance(rate, Tensor):
            rows.addcdiv_(first, step.div_(rate.reshape(-1, *[1] * (rows.ndim - 1))))
        else:
            rows.addcdiv_(first, step, value=rate)
        if isinstance(index, Tensor):
            for part, changed in zip(whole, (rows, first, second), strict=True):
                part.index_copy_(0, index, changed)

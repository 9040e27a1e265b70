"""The processes that share one fit. Alone, every exchange returns what it was given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from bpfis.inference.errors import FitError


def _exchange(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise FitError(
            "lost contact with another worker; start them all again to resume from the checkpoint"
        ) from error


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def sum(self, value: Tensor) -> Tensor:
        if self.size > 1:
            value = value.contiguous().clone()
            _exchange(distributed.all_reduce, value)
        return value

    def concatenate(self, value: Tensor) -> Tensor:
        """Every worker's rows, in order of rank."""
        if self.size == 1:
            return value
        mine = torch.zeros(self.size, dtype=torch.long, device=value.device)
        mine[self.rank] = len(value)
        lengths = self.sum(mine).tolist()
        padded = value.new_zeros(max(*lengths, 1), *value.shape[1:])
        padded[: len(value)] = value
        parts = [torch.empty_like(padded) for _ in lengths]
        _exchange(distributed.all_gather, parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        _exchange(distributed.all_gather_object, values, value)
        return values

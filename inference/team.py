"""The processes that share one fit. Alone, every exchange returns what it was given."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from bpfis.inference.errors import FitError

_LOST = re.compile(
    r"connection (closed|reset|refused)|broken pipe|timed? ?out|remote process", re.I
)


@contextmanager
def exchanging() -> Iterator[None]:
    """Say in plain words why an exchange failed. Backends tell the causes apart only in text."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        if "Duplicate GPU" in cause:
            cause = "two workers are on one GPU; start one for each, with `device='cuda'`"
        elif _LOST.search(cause):
            cause = "lost contact with another worker; start them all again to resume"
        else:
            cause = f"the workers could not exchange their results: {cause}"
        raise FitError(cause) from error


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    sharded: bool = False  # each worker has only its own users' rows, and numbers them from 0

    @property
    def holders(self) -> "Team":
        """The workers whose rows add up to all the rows."""
        return self if self.sharded else Team()

    def sum(self, value: Tensor) -> Tensor:
        if self.size > 1:
            value = value.contiguous().clone()
            with exchanging():
                distributed.all_reduce(value)
        return value

    def sum_each(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """`sum`, of several tensors in one message."""
        if self.size == 1 or not values:
            return values
        total = self.sum(torch.cat([x.flatten() for x in values.values()]))
        parts = total.split([x.numel() for x in values.values()])
        return {
            name: part.view_as(x) for (name, x), part in zip(values.items(), parts, strict=True)
        }

    def concatenate(self, value: Tensor) -> Tensor:
        """Every worker's rows, in order of rank."""
        return self.concatenate_each([value])[0]

    def concatenate_each(self, values: list[Tensor]) -> list[Tensor]:
        """They travel as one message, since an exchange costs more than its bytes."""
        if self.size == 1:
            return values
        mine = torch.zeros(self.size, len(values), dtype=torch.long)
        mine[self.rank] = torch.tensor([len(value) for value in values])
        lengths = self.sum(mine.to(values[0].device)).cpu()
        widths = [math.prod(value.shape[1:]) * value.element_size() for value in values]
        sizes = lengths * torch.tensor(widths)
        spaces = (sizes.amax(0) + 7) // 8 * 8  # so that every part is aligned
        starts = (spaces.cumsum(0) - spaces).tolist()
        sent = values[0].new_zeros(max(int(spaces.sum()), 8), dtype=torch.uint8)
        for value, start, size in zip(values, starts, sizes[self.rank].tolist(), strict=True):
            sent[start : start + size].view(value.dtype).copy_(value.flatten())
        received = [torch.empty_like(sent) for _ in range(self.size)]
        with exchanging():
            distributed.all_gather(received, sent)
        joined = []
        for value, start, each, count in zip(values, starts, sizes.T, lengths.sum(0), strict=True):
            parts = (x[start : start + n] for x, n in zip(received, each.tolist(), strict=True))
            flat = torch.cat([part.view(value.dtype) for part in parts])
            joined.append(flat.view(int(count), *value.shape[1:]))
        return joined

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        with exchanging():
            distributed.all_gather_object(values, value)
        return values

    def total(self, value: Any) -> Any:
        """`sum`, for a number or a small array."""
        return sum(self.gather(value))

    def agreed(self, work: Callable[[], Any]) -> Any:
        """What `work` returns. If it refuses its input on any worker, they all raise that."""
        try:
            result, refusal = work(), None
        except ValueError as error:
            refusal = error
        for refused in filter(None, self.gather(refusal)):
            raise refused
        return result


SOLO = Team()

"""Running means over sweeps, and their Monte Carlo errors."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from bpfis.model.sparse.matrix import run_means
from bpfis.model.terms.scoring import Values

# An error is the standard error of so many batch means. Fewer and longer ones would be too noisy,
# and more would be too short to span what mixes slowly.
BATCHES = 8


@dataclass(eq=False)
class Average:
    """Of a tensor with chains in dimension 1."""

    total: Tensor = field(default_factory=lambda: torch.zeros(0, 1))
    count: int = 0
    marks: list[tuple[Tensor, int]] = field(default_factory=list)  # both, after each stretch

    def add(self, x: Tensor) -> None:
        self.total, self.count = self.total.add_(x) if self.count else x.clone(), self.count + 1

    def mark(self) -> None:
        self.marks.append((self.total.clone(), self.count))

    def stretches(self) -> Tensor:
        """The mean of each chain's stretches in turn, along dimension 1. With no marks, of each."""
        ends = pairwise([(torch.zeros(()), 0), *(self.marks or [(self.total, self.count)])])
        return torch.stack([(b - a) / (m - n) for (a, n), (b, m) in ends], 2).flatten(1, 2)

    def state(self) -> Values:
        totals, counts = zip((self.total, self.count), *self.marks, strict=True)
        return {"totals": torch.stack(totals), "counts": torch.tensor(counts)}

    def restore(self, state: Values) -> None:
        (self.total, self.count), *self.marks = zip(
            state["totals"], state["counts"].tolist(), strict=True
        )


def mean(*chains: Average) -> Tensor:
    return torch.cat([x.total for x in chains], 1).mean(1) / chains[0].count


def error(*chains: Average) -> Tensor:
    """The Monte Carlo standard error of `mean`."""
    stretches = torch.cat([x.stretches() for x in chains], 1)
    batches = run_means(stretches, min(BATCHES, stretches.shape[1]))
    count = batches.shape[1]
    return (
        (batches - batches.mean(1, keepdim=True)).square().sum(1) / (count * (count - 1))
    ).sqrt()

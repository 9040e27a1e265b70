"""What a user's rows say of each selection: its log Bayes factor, with their weights summed out.

That is the natural gradient of the guide's log-odds, less the prior's.
"""

from collections.abc import Iterator
from functools import reduce
from operator import mul
from typing import NamedTuple

from torch import Tensor

from bpfis.inference.structured.conditional import CellFit
from bpfis.model.heredity import Heredity


class Borrowed(NamedTuple):
    """The part of each cell's effect that is not its own weight, such as p_u · v_f."""

    mean: Tensor
    variance: Tensor
    covariance: Tensor  # with the `u` of `CellFit`


class Weighed(NamedTuple):
    """Each is (cells, chains)."""

    evidence: Tensor
    effect: Tensor  # its mean, were the cell on
    variance: Tensor


def judged(fit: CellFit, borrowed: Borrowed, on: Tensor, scale: Tensor) -> Weighed:
    """Moving a selection by d multiplies the likelihood by exp(d t u − d² t² whole / 2).

    The effect t and the slope u are jointly Normal, so the mean of that has a closed form.
    """
    prior, slope, curvature = on * scale**2, fit.slope, fit.curvature
    mean = borrowed.mean + prior * slope
    variance = borrowed.variance + scale**2 * fit.kept + 2 * prior * borrowed.covariance
    variance, covariance = variance.clamp_(min=0), borrowed.covariance - prior * curvature
    cross, spread = mean * slope, variance * slope**2 - curvature * mean**2

    def moved(d: Tensor, rest: Tensor) -> tuple[Tensor, Tensor]:
        widening = (rest**2 + d**2 * variance * curvature).clamp_(min=1e-12)
        return (d * (2 * cross * rest + d * spread) / widening - widening.log()) / 2, widening

    rest = 1 - (1 - on) * covariance
    (up, widening), (down, _) = moved(1 - on, rest), moved(-on, fit.kept + on * borrowed.covariance)
    return Weighed(
        up - down,
        (mean * rest + (1 - on) * variance * slope) / widening,
        variance / widening,
    )


def allowed_without_and_with(
    rule: Heredity, gates: list[Tensor], coin: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of a set's gates: how far the heredity allows the set with that off, and on."""
    none, some, every = rule.levels(coin)
    for n in range(len(gates)):
        others = gates[:n] + gates[n + 1 :]
        neither, both = reduce(mul, [1 - on for on in others]), reduce(mul, others)
        yield some + (none - some) * neither, some + (every - some) * both


def summed_out(evidence: Tensor, chance: Tensor) -> Tensor:
    """The log Bayes factor of giving a cell this chance of being on, against none."""
    return (1 - chance + chance * evidence.exp()).log()

"""The rates of selections, learned with the selections summed out.

A rate r has the likelihood Π (1 − r + r B) over its cells' Bayes factors B. Those are counted in
bins, so that blocks and workers add up in little room.
"""

import math

import torch
from torch import Tensor

from bpfis.model.priors import Priors

# Bins are even in the log of the factor. Beyond these, a cell says the same of every likely rate.
LEAST, MOST, BINS = -6.0, 14.0, 161
WIDTH = (MOST - LEAST) / (BINS - 1)
RATES = 89  # on a grid that is even in log-odds


def counted(evidence: Tensor, slot: Tensor, slots: int) -> Tensor:
    """(slots, bins). A cell is shared between two bins so that the mean of the factors is kept."""
    position = (evidence.nan_to_num().clamp(LEAST, MOST - 1e-3) - LEAST) / WIDTH
    lower = position.floor()
    upper = ((position - lower) * WIDTH).expm1_() / math.expm1(WIDTH)
    place, counts = lower.int() + slot * BINS, evidence.new_zeros(slots * BINS)
    return counts.index_add_(0, place, 1 - upper).index_add_(0, place + 1, upper).view(slots, BINS)


def log_likelihoods(counts: Tensor, rates: Tensor) -> Tensor:
    """(slots, rates), in double precision."""
    excess = torch.linspace(LEAST, MOST, BINS, device=counts.device).double().expm1()
    return counts.double() @ (excess[:, None] * rates.double()).log1p()


def learned(priors: Priors, name: str, counts: Tensor) -> Tensor:
    """(slots,): the posterior means of one site's rates."""
    odds = torch.linspace(-14, 8, RATES, device=counts.device).double()
    grid, nothing = odds.sigmoid(), counts.new_zeros(len(counts), 1)
    on, off = priors.rate_posterior(name, nothing, nothing)
    prior = on * grid.log() + off * (-grid).log1p()
    # The prior may have a pole at 0, so the first point stands for everything below it.
    prior[:, 0] -= (on[:, 0] * (odds[1] - odds[0])).log().clamp(max=0)
    return ((log_likelihoods(counts, grid) + prior).softmax(1) @ grid).float()

"""One numbering of the groups of several chains."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

GROUPED = ("gate/rate", "group_share", "membership")  # whose last dimension is the group


def renumbering(first: Tensor, other: Tensor) -> Tensor:
    """For each group of one (users, groups) membership, the other's that best matches it."""
    return torch.from_numpy(linear_sum_assignment((first.T @ other).numpy(), maximize=True)[1])

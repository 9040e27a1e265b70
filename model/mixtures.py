"""A slab's prior as a mixture of Normals around 0, under which weights can be summed out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.stats import norm
from torch import Tensor

SCALES = 2.0 ** np.arange(-6, 5.5, 0.5)
POINTS = np.sinh(np.linspace(-8.5, 8.5, 1000)) / 100  # close together near 0, and out to ±25
MOST_MISFIT = 0.02  # the share of the probability that the mixture may put elsewhere
NEGLIGIBLE = 1e-6


class Mixture(NamedTuple):
    scales: tuple[float, ...]
    shares: tuple[float, ...]


NORMAL = Mixture((1.0,), (1.0,))


def as_normals(distribution: Callable[[Tensor, Tensor], Any]) -> Mixture:
    """For a mean of 0 and a scale of 1. Errors are weighed relatively, so that tails count."""
    points = torch.tensor(POINTS, dtype=torch.float32)[:, None]
    prior = distribution(torch.zeros_like(points), torch.ones_like(points))
    inside = prior.support.check(points).flatten()
    density = torch.zeros(len(points))
    if inside.all():
        density = prior.log_prob(points).exp().flatten()
    widths = np.gradient(POINTS)
    wanted, each = density.numpy() * widths, norm.pdf(POINTS[:, None], 0, SCALES) * widths[:, None]
    weight = (wanted + 1e-9) ** -0.5
    shares = nnls(each * weight[:, None], wanted * weight, maxiter=10_000)[0]
    if not shares.any() or np.abs(each @ shares - wanted).sum() / 2 > MOST_MISFIT:
        raise ValueError(
            "a slab of your own must be a mixture of Normals around `loc`, as the Laplace, "
            f"Student's t and the horseshoe are; this {type(prior).__name__} is lopsided, or its "
            "tails are too light. LiteralGuide can fit a model with any prior."
        )
    kept = shares > NEGLIGIBLE
    shares = (shares[kept] / shares[kept].sum()).round(9)
    return Mixture(tuple(SCALES[kept].tolist()), tuple(shares.tolist()))

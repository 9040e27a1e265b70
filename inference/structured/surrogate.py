"""A Normal that stands in for each row's likelihood, whatever the likelihood is.

It has the slope and the curvature that the likelihood has on average, over the guide's belief about
the row's score. That is where the ELBO is highest (Khan and Lin, 2017).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.terms.scoring import Values

LEAST_SD, LEAST_PRECISION = 1e-3, 1e-5


class Surrogate(NamedTuple):
    """exp(shift × score − precision × score² / 2). Each is (rows, chains)."""

    precision: Tensor
    shift: Tensor

    def towards(self, other: "Surrogate", size: float) -> "Surrogate":
        return Surrogate(*(old.lerp(new, size) for old, new in zip(self, other, strict=True)))


class Linearised(NamedTuple):
    surrogate: Surrogate
    log_likelihood: Tensor  # its mean, summed over the rows
    gradients: Values  # of that, in the likelihood's own parameters


def linearised(
    likelihood: Likelihood,
    response: Tensor,
    mean: Tensor,
    variance: Tensor,
    parameters: Values,
    reach: float,
) -> Linearised:
    """Means are over two points, which is exact for a Normal.

    No row pulls its score further than `reach`. Far from the truth, a Newton step on a count would
    overshoot by orders of magnitude.
    """
    sd = variance.sqrt().clamp_(min=LEAST_SD)
    scores = torch.stack([mean - sd, mean + sd])
    total, (low, high), gradients = likelihood.gradients(response[:, None], scores, parameters)
    slope = (low + high) / 2
    # In a heavy tail the curvature has the wrong sign, which would make a variance negative.
    precision = ((low - high) / (2 * sd)).abs_().maximum(slope.abs() / reach)
    precision = precision.clamp_(min=LEAST_PRECISION)
    halves = {name: gradient / 2 for name, gradient in gradients.items()}
    return Linearised(Surrogate(precision, slope.addcmul_(precision, mean)), total / 2, halves)

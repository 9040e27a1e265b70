"""The two shapes of ratings' noise, at a scale of 1: Normal, and Student's t."""

import math
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

DEGREES = 6.0  # of freedom. The closed forms below are for this number.


class NormalTails:
    variance: ClassVar = 1.0
    # Adding a Normal of variance v widens the squared scale by about this times v.
    widening: ClassVar = 1.0
    far: ClassVar = 50.0  # stands for infinity

    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Normal(loc, scale, validate_args=False)

    def density(self, x: Tensor) -> Tensor:
        return (-x.square() / 2).exp() / math.sqrt(2 * math.pi)

    def cdf(self, x: Tensor) -> Tensor:
        """Unlike `ndtr`, it keeps its precision far into the lower tail."""
        return torch.special.erfc(x * -math.sqrt(0.5)).mul_(0.5)

    def log_cdf(self, x: Tensor) -> Tensor:
        return torch.special.log_ndtr(x)

    def quantile(self, p: Tensor) -> Tensor:
        return torch.special.ndtri(p).clamp_(max=6)


class StudentTails:
    """With y = 1 + x / √(6 + x²), the distribution function is y³ (20 − 15 y + 3 y²) / 16."""

    variance: ClassVar = DEGREES / (DEGREES - 2)
    widening: ClassVar = 0.75
    far: ClassVar = 300.0

    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.StudentT(loc.new_full((), DEGREES), loc, scale, validate_args=False)

    def density(self, x: Tensor) -> Tensor:
        return 15 / 16 / math.sqrt(DEGREES) * (1 + x.square() / DEGREES) ** -3.5

    def cdf(self, x: Tensor) -> Tensor:
        x = x.clamp(-self.far, self.far)
        return _polynomial(1 + x * (x.square() + DEGREES).rsqrt())

    def log_cdf(self, x: Tensor) -> Tensor:
        return self.cdf(x).log()

    def quantile(self, p: Tensor) -> Tensor:
        """By Newton's method on y, in the nearer tail."""
        tail = p.minimum(1 - p).clamp_min_(1e-12)
        root = (0.8 * tail).log_().div_(3).exp_()
        y = root * (1 + root * (0.25 + 0.32 * root))
        for _ in range(2):
            y = y - (_polynomial(y) - tail) / (15 / 16 * (y * (2 - y)).square())
        return ((1 - y) * (y * (2 - y) / DEGREES).rsqrt()).copysign_(p - 0.5)


def _polynomial(y: Tensor) -> Tensor:
    return y**3 * (20 / 16 + y * (3 / 16 * y - 15 / 16))


Tails = NormalTails | StudentTails
NORMAL, STUDENT = NormalTails(), StudentTails()

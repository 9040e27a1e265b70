"""The two shapes of ratings' noise, at a scale of 1: Normal, and Student's t."""

import math
from functools import cached_property
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

DEGREES = 10  # of freedom. An even number gives the closed forms below.
_HALF = DEGREES // 2
_NORMALISER = _HALF * math.comb(DEGREES - 1, _HALF)  # of Beta(_HALF, _HALF)


class NormalTails:
    variance: ClassVar = 1.0
    # Adding a Normal of variance v widens the squared scale by about this times v.
    widening: ClassVar = 1.0
    far: ClassVar = 50.0  # stands for infinity

    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Normal(loc, scale, validate_args=False)

    def log_density(self, x: Tensor) -> Tensor:
        return -(x.square() + math.log(2 * math.pi)) / 2

    def cdf(self, x: Tensor) -> Tensor:
        """Unlike `ndtr`, it keeps its precision far into the lower tail."""
        return torch.special.erfc(x * -math.sqrt(0.5)).mul_(0.5)

    def log_cdf(self, x: Tensor) -> Tensor:
        return torch.special.log_ndtr(x)

    def quantile(self, p: Tensor) -> Tensor:
        return torch.special.ndtri(p).clamp_(max=6)


class StudentTails:
    """z = (1 + x / √(DEGREES + x²)) / 2 is a symmetric Beta, whose cdf is a polynomial."""

    variance: ClassVar = DEGREES / (DEGREES - 2)
    widening: ClassVar = (DEGREES - 1.5) / DEGREES
    far: ClassVar = 100.0

    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return _StudentT(loc, scale)

    def log_density(self, x: Tensor) -> Tensor:
        peak = _NORMALISER / 2 ** (DEGREES - 1) * DEGREES**_HALF
        return math.log(peak) - (_HALF + 0.5) * (x.square() + DEGREES).log()

    def cdf(self, x: Tensor) -> Tensor:
        x = x.clamp(-self.far, self.far)
        return _beta_cdf(0.5 + 0.5 * x * (x.square() + DEGREES).rsqrt())

    def log_cdf(self, x: Tensor) -> Tensor:
        return self.cdf(x).log()

    def quantile(self, p: Tensor) -> Tensor:
        """By Newton's method on z, from a start that is right in the far tail and at the middle."""
        tail = p.minimum(1 - p).clamp_min_(1e-15)
        root = (tail * (_HALF / _NORMALISER)).log_().div_(_HALF).exp_()
        middle, second = (_HALF / _NORMALISER / 2) ** (1 / _HALF), (_HALF - 1) / (_HALF + 1)
        z = root * (1 + root * (second + root * ((0.5 / middle - 1) / middle - second) / middle))
        for _ in range(2):
            z = z - (_beta_cdf(z) - tail) / (_NORMALISER * _power(z * (1 - z), _HALF - 1))
        return ((0.5 - z) * (z * (1 - z) / DEGREES).rsqrt()).copysign_(p - 0.5)


class _StudentT(dist.StudentT):
    """Torch's own makes a Gamma to draw with at once, which makes the host wait for a GPU."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.df, self.loc, self.scale = torch.broadcast_tensors(
            loc.new_full((), DEGREES), loc, scale
        )
        torch.distributions.Distribution.__init__(self, self.loc.shape, validate_args=False)

    @cached_property
    def _chi2(self) -> dist.Chi2:  # type: ignore[override]
        return dist.Chi2(self.df, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_StudentT":
        return _StudentT(self.loc.expand(batch_shape), self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        return STUDENT.log_density((value - self.loc) / self.scale) - self.scale.log()


def _beta_cdf(z: Tensor) -> Tensor:
    """As a negative binomial's sum, whose terms are all positive."""
    rest, total = 1 - z, torch.full_like(z, math.comb(DEGREES - 2, _HALF - 1))
    for n in reversed(range(_HALF - 1)):
        total = total * rest + math.comb(_HALF - 1 + n, n)
    return total * _power(z, _HALF)


def _power(x: Tensor, exponent: int) -> Tensor:
    """Torch multiplies out only squares and cubes, and is many times slower above them."""
    return x**exponent if exponent <= 3 else x**3 * _power(x, exponent - 3)


Tails = NormalTails | StudentTails
NORMAL, STUDENT = NormalTails(), StudentTails()

"""Ratings on a few ordered levels: the score and its noise, cut into the levels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import NormalDist
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.model.likelihoods.likelihood import Uncertain
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.likelihoods.tails import Tails
from bpfis.model.sparse.matrix import constant
from bpfis.model.terms.scoring import Values

WIDTH_SCALE = 0.5  # of the prior on the log of a level's width, around where it starts
# A score's own uncertainty widens the noise by about this much. `shown` takes it as fixed, so
# that a whole catalogue's predicted ratings need no draws.
WIDENING = 1.1


@dataclass(frozen=True)
class Ordinal(Normal):
    """An ordered probit, or with heavy tails a robit.

    Given each row's latent value it is `Normal`, which the samplers use.

    The cuts start where a standard Normal would give each level its share of the rows. The width
    of each inner level is learned. The two cuts nearest to ±1 stay put, which keeps scores and
    effects in about the ratings' own units.
    """

    levels: tuple[float, ...] = ()  # rising, in the model's units
    shares: tuple[float, ...] = ()

    @property
    def widths(self) -> list[str]:
        """The names of the logs of the inner levels' widths. One alone is held by its cuts."""
        inner = range(1, len(self.levels) - 1)
        return [f"width{level}" for level in inner] if len(inner) > 1 else []

    @property
    def points(self) -> dict[str, float]:  # type: ignore[override]
        return Normal.points | dict.fromkeys(self.widths, WIDTH_SCALE)

    @cached_property
    def _start(self) -> tuple[list[float], int, int]:
        """The first cuts, and which two of them stay."""
        cuts = [NormalDist().inv_cdf(share) for share in accumulate(self.shares[:-1])]
        low = min(range(len(cuts) - 1), key=lambda n: abs(cuts[n] + 1), default=0)
        return cuts, low, min(range(low + 1, len(cuts)), key=lambda n: abs(cuts[n] - 1), default=0)

    def cuts(self, parameters: Values) -> Tensor:
        """(..., levels − 1)"""
        if not self.widths:
            return _like(self._start[0], parameters["log_noise"])
        return self.cuts_of(torch.stack([parameters[name] for name in self.widths], -1))

    def cuts_of(self, widths: Tensor) -> Tensor:
        """`cuts`, from the logs of the widths: (..., levels − 2)."""
        start, low, high = self._start
        gaps = _like([above - below for below, above in pairwise(start)], widths)
        # A product, since a GPU has no deterministic running sum.
        cuts = (widths.exp() * gaps) @ widths.new_ones(len(gaps), len(start)).triu_(1)
        cuts = cuts - cuts[..., low, None]
        return start[low] + cuts * (start[high] - start[low]) / cuts[..., high, None]

    def distribution(self, score: Tensor, **parameters: Tensor) -> "Levels":
        levels, noise = _like(self.levels, score), parameters["log_noise"].exp()
        return Levels(levels, self.cuts(parameters), score, noise, self.tails)

    def gradients(
        self, response: Tensor, score: Tensor, parameters: Values
    ) -> tuple[Tensor, Tensor, Values]:
        """In closed form, which is five times as quick as autograd."""
        with torch.enable_grad():
            widths = {name: parameters[name].detach().requires_grad_() for name in self.widths}
            edges = edges_of(self.cuts(parameters | widths))
        place = places_in(edges, nearest(_like(self.levels, score), response))
        precision, tails = (-parameters["log_noise"]).exp(), self.tails
        low, high = (
            (ends(edges.detach(), place + n) - score).mul_(precision).clamp_(-tails.far, tails.far)
            for n in (0, 1)
        )
        height = log_between(tails, low.minimum(-high), high.minimum(-low))
        below, above = (tails.log_density(x).sub_(height).clamp_(max=5).exp_() for x in (low, high))
        of_noise = (low * below).addcmul_(high, above, value=-1)
        found = {"log_noise": of_noise.sum(0)}
        below, above = below.mul_(precision), above.mul_(precision)
        if widths:
            place, of_edges = place.flatten(), edges.new_zeros(edges.numel())
            for shift, pull in enumerate((-below, above)):
                of_edges[shift:].index_add_(0, place, pull.view(-1, len(place)).sum(0))
            each = torch.autograd.grad(edges, [*widths.values()], of_edges.view_as(edges))
            found |= zip(widths, each, strict=True)
        return height.sum(), below - above, found

    def information(self, name: str, gradient: Tensor, rows: int) -> Tensor:
        """A level's width is about in proportion to its chance."""
        if name not in self.widths:
            return super().information(name, gradient, rows)
        return gradient.new_full((), rows * self.shares[1 + self.widths.index(name)])

    def log_unit(self, spread: float) -> float:
        return 0.0

    def shown(self, score: Tensor, parameters: Values) -> Tensor:
        levels, spread = _like(self.levels, score), self._scale(parameters, WIDENING)
        return Levels(levels, self.cuts(parameters), score, spread, self.tails).mean

    def log_liked(self, score: Tensor, least: float, parameters: Values) -> Tensor:
        cut = self.cuts(parameters)[..., sum(level < least for level in self.levels) - 1]
        standard = (score - cut) / self._scale(parameters, WIDENING)
        return self.tails.cdf(standard).clamp_(1e-37, 1).log_()

    def loss(self, response: Tensor, score: Tensor, parameters: Values) -> Tensor:
        return (self.shown(score, parameters) - response).square()

    def predictive(self, mean: Tensor, sd: Tensor, parameters: Uncertain) -> "Levels":
        """Each row's levels, with its own uncertainty, shifted so that their mean is `shown`."""
        given = {name: loc.mean(1) for name, (loc, _) in parameters.items()}
        wanted, spread = self.shown(mean, given), self._widened(sd, parameters)
        levels, cuts, centre = _like(self.levels, mean), self.cuts(given), mean
        for _ in range(6):  # Newton's method
            standard = (centre[:, None] - cuts) / spread[:, None]
            slope = self.tails.log_density(standard).exp() @ levels.diff()
            gap = wanted - Levels(levels, cuts, centre, spread, self.tails).mean
            centre = centre + spread * (gap / slope.clamp_min(1e-12)).clamp(-0.5, 0.5)
        return Levels(levels, cuts, centre, spread, self.tails)

    def summary(self, mean: Tensor, sd: Tensor, parameters: Uncertain, level: float) -> Values:
        """The interval's ends are levels, so it holds at least the share that was asked for."""
        found = self.predictive(mean, sd, parameters)
        above, tail = found.above, (1 - level) / 2
        ends = {"lower": (above >= 1 - tail).sum(-1), "upper": (above > tail).sum(-1)}
        given = {name: loc.mean(1) for name, (loc, _) in parameters.items()}
        moments = {"mean": self.shown(mean, given), "sd": found.variance.sqrt()}
        return moments | {name: found.levels[end] for name, end in ends.items()}

    def log_predictive(
        self, response: Tensor, mean: Tensor, sd: Tensor, parameters: Uncertain
    ) -> Tensor:
        return self.predictive(mean, sd, parameters).log_prob(response)


class Levels(dist.TorchDistribution):
    """The level between whose cuts `centre` falls, once noise of that scale is added."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.real  # a value counts as the nearest level

    def __init__(
        self, levels: Tensor, cuts: Tensor, centre: Tensor, noise: Tensor, tails: Tails
    ) -> None:
        self.tails = tails
        self.levels, self.cuts, self.centre, self.noise = levels, cuts, centre, noise
        shape = torch.broadcast_shapes(cuts.shape[:-1], centre.shape, noise.shape)
        super().__init__(shape, validate_args=False)

    @property
    def above(self) -> Tensor:
        """(..., levels − 1): the probability of lying above each cut."""
        return self.tails.cdf((self.centre[..., None] - self.cuts) / self.noise[..., None])

    @property
    def probs(self) -> Tensor:
        return -pad(pad(self.above, (0, 1)), (1, 0), value=1.0).diff()

    @property
    def mean(self) -> Tensor:
        mean = self.levels[0].expand(self.batch_shape)
        for cut, step in zip(self.cuts.unbind(-1), self.levels.diff(), strict=True):
            mean = mean + step * self.tails.cdf((self.centre - cut) / self.noise)
        return mean

    @property
    def variance(self) -> Tensor:
        return (self.probs * (self.levels - self.mean[..., None]).square()).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        latent = self.tails.distribution(self.centre.expand(shape), self.noise).sample()
        return self.levels[(latent[..., None] > self.cuts).sum(-1)]

    def bounds(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """A level's cuts in standard units, mirrored into the lower tail, where floats are fine."""
        edges, level = edges_of(self.cuts), nearest(self.levels, value)
        place, far = places_in(edges, level), self.tails.far
        low, high = (
            ((ends(edges, place + n) - self.centre) / self.noise).clamp(-far, far) for n in (0, 1)
        )
        return low.minimum(-high), high.minimum(-low)

    def log_prob(self, value: Tensor) -> Tensor:
        return log_between(self.tails, *self.bounds(value))


def log_between(tails: Tails, low: Tensor, high: Tensor) -> Tensor:
    """The log of the noise's probability between two points."""
    low, high = tails.log_cdf(low), tails.log_cdf(high)
    return high + (-(low - high).clamp(max=-1e-7).expm1()).log()


def _like(values: Sequence[float], table: Tensor) -> Tensor:
    return constant(tuple(values), table.device).to(table.dtype)


def nearest(levels: Tensor, value: Tensor) -> Tensor:
    return torch.bucketize(value.contiguous(), (levels[1:] + levels[:-1]) / 2)


def edges_of(cuts: Tensor) -> Tensor:
    """(..., levels + 1): level n lies between edges n and n + 1."""
    return pad(pad(cuts, (1, 0), value=-1e6), (0, 1), value=1e6)


def places_in(edges: Tensor, level: Tensor) -> Tensor:
    """Where each level's lower edge is, once the edges are flattened."""
    firsts = torch.arange(0, edges.numel(), edges.shape[-1], device=edges.device)
    return level + firsts.view(edges.shape[:-1])


def ends(edges: Tensor, place: Tensor) -> Tensor:
    return edges.flatten().index_select(0, place.flatten()).view(place.shape)

"""The kernels that an ordinal likelihood adds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.model.likelihoods.likelihood import response_of
from bpfis.model.likelihoods.ordinal import WIDTH_SCALE, Ordinal, normal_cdf
from bpfis.model.rng import normal, uniform


@dataclass(frozen=True, eq=False)
class Latent:
    """An exact draw of each row's latent value (Albert and Chib, 1993).

    It opens a sweep, whose other kernels take that value as a Normal response.
    """

    target: Target
    likelihood: Ordinal

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        response = response_of(self.target.batch, state.score)
        parameters = self.target.parameters(state, step)
        latent = self.likelihood.latent(response, state.score, parameters, step.rng)
        return state.moved({}, latent=latent), None


@dataclass(frozen=True, eq=False)
class Widths:
    """A Langevin step on the levels' widths, with the latent values summed out.

    Given those values a cut could not move past its nearest row. They are stale afterwards, so
    this closes a sweep. With gradient g, a curvature A of about the level's rows, and a random
    stride h, the proposal is N(w + h g / A, 2 h / A).
    """

    target: Target
    likelihood: Ordinal

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor]:
        names = self.likelihood.widths
        old = torch.cat([state.values[name] for name in names])  # (widths, chains)
        rows = old.new_tensor(self.likelihood.shares[1:-1])[:, None] * len(state.score)
        stride = 0.03 ** uniform(old[0], step.rng) / (rows + WIDTH_SCALE**-2)
        before, gradient = self._density(state, step, old)
        noise = normal(old, step.rng)
        new = old + stride * gradient + (2 * stride).sqrt() * noise
        after, gradient = self._density(state, step, new)
        back = (old - new - stride * gradient).square() / (2 * stride)
        ratio = after - before + (noise.square() - back).sum(0) / 2
        accepted = uniform(old[0], step.rng).log() < ratio
        drawn = dict(zip(names, torch.where(accepted, new, old).split(1), strict=True))
        return state.moved(drawn), accepted.float()

    def _density(self, state: State, step: Step, widths: Tensor) -> tuple[Tensor, Tensor]:
        """Each chain's log-density, and its gradient."""
        likelihood, target = self.likelihood, self.target
        with torch.enable_grad():
            widths = widths.detach().requires_grad_()
            cuts = likelihood.cuts(dict(zip(likelihood.widths, widths, strict=True))).T
        level = target.once("levels", self._levels)
        precision = (-target.parameters(state, step)["log_noise"]).exp()
        edges = pad(cuts.detach(), (0, 0, 1, 1), value=1e6)
        edges[0] = -1e6
        low, high = (
            ((edges.gather(0, n.expand_as(state.score)) - state.score) * precision).clamp(-12, 12)
            for n in (level, level + 1)
        )
        mass = (normal_cdf(high.minimum(-low)) - normal_cdf(low.minimum(-high))).clamp_min(1e-30)
        slopes, unit = torch.zeros_like(edges), precision / mass / math.sqrt(2 * math.pi)
        for n, edge, sign in ((level, low, -1), (level + 1, high, 1)):
            slopes.scatter_add_(0, n.expand_as(mass), (-edge.square() / 2).exp() * unit * sign)
        (gradient,) = torch.autograd.grad(cuts, widths, slopes[1:-1])
        prior = widths.detach() / WIDTH_SCALE
        density = mass.log().sum(0, dtype=torch.float64) - prior.square().sum(0) / 2
        return density, gradient - prior / WIDTH_SCALE

    def _levels(self) -> Tensor:
        """(rows, 1 or chains)"""
        response = self.target.batch.response
        assert response is not None
        levels = response.new_tensor(self.likelihood.levels)
        return torch.bucketize(response, (levels[1:] + levels[:-1]) / 2).view(len(response), -1)

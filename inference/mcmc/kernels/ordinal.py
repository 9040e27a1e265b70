"""The kernels that an ordinal likelihood adds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.state import State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.model.likelihoods.likelihood import response_of
from bpfis.model.likelihoods.ordinal import (
    WIDTH_SCALE,
    Ordinal,
    edges_of,
    ends,
    nearest,
    places_in,
)
from bpfis.model.likelihoods.tails import NORMAL
from bpfis.model.rng import normal, uniform


def _standard(
    target: Target, likelihood: Ordinal, state: State, edges: Tensor, root: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's two edges in standard units, and the lower one's place among `edges`.

    `root` is the root of each row's precision.
    """

    def places() -> Tensor:
        response = response_of(target.batch, state.score)
        return places_in(edges, nearest(response.new_tensor(likelihood.levels), response)).int()

    place = target.once(("levels", edges.shape), places)
    low, high = (ends(edges.flatten()[n:], place).sub_(state.score).mul_(root) for n in (0, 1))
    return low, high, place


@dataclass(frozen=True, eq=False)
class Latent(Kernel):
    """An exact draw of each row's latent value (Albert and Chib, 1993).

    Other kernels take that value as a Normal response. Under heavy tails
    the rows' weights are summed out, and must be drawn next.
    """

    likelihood: Ordinal

    @property
    def updates(self) -> list[str]:
        return []

    def __call__(self, state: State, step: Step) -> Move:
        target, score = self.target, state.score
        given, tails = target.parameters(state, step, given_weights=False), self.likelihood.tails
        edges = edges_of(self.likelihood.cuts(given)).expand(1, score.shape[1], -1)
        root = (-given["log_noise"].expand_as(score)).exp_()
        low, high, _ = _standard(target, self.likelihood, state, edges, root)
        # It is drawn mirrored into the lower tail, where floats are fine.
        middle, low, high = low + high, low.minimum(-high), high.minimum(-low)
        above = tails.cdf(high)
        drawn = tails.cdf(low).lerp_(above, uniform(score, step.rng).clamp_min_(1e-7))
        drawn = tails.quantile(drawn).clamp_(low, high)
        drawn = torch.where(above > 1e-30, drawn, high)
        return state.moved({}, latent=score.addcdiv(drawn, root.copysign_(middle), value=-1)), None


@dataclass(frozen=True, eq=False)
class Widths(Kernel):
    """A Langevin step on the levels' widths, with the latent values summed out.

    Given those values a cut could not move past its nearest row. They are stale afterwards, so
    `Latent` must follow. With gradient g, a curvature A of about the level's rows, and a random
    stride h, the proposal is N(w + h g / A, 2 h / A).
    """

    likelihood: Ordinal

    @property
    def updates(self) -> list[str]:
        return self.likelihood.widths

    def __call__(self, state: State, step: Step) -> Move:
        if state.latent is None:  # and so are the rows' weights
            return state, None
        names, root = self.likelihood.widths, self.target.working(state, step)[1].sqrt()
        old = torch.cat([state.values[name] for name in names])  # (widths, chains)
        rows = old.new_tensor(self.likelihood.shares[1:-1])[:, None] * len(state.score)
        stride = 0.03 ** uniform(old[0], step.rng) / (rows + WIDTH_SCALE**-2)
        before, gradient = self._density(state, root, old)
        noise = normal(old, step.rng)
        new = old + stride * gradient + (2 * stride).sqrt() * noise
        after, gradient = self._density(state, root, new)
        back = (old - new - stride * gradient).square() / (2 * stride)
        ratio = after - before + (noise.square() - back).sum(0) / 2
        accepted = uniform(old[0], step.rng).log() < ratio
        drawn = dict(zip(names, torch.where(accepted, new, old).split(1), strict=True))
        return state.moved(drawn), accepted.float()

    def _density(self, state: State, root: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        """Each chain's log-density, and its gradient."""
        likelihood = self.likelihood
        with torch.enable_grad():
            widths = widths.detach().requires_grad_()
            cuts = likelihood.cuts_of(widths.T[None])
        edges = edges_of(cuts.detach())
        low, high, place = _standard(self.target, likelihood, state, edges, root)
        low, high = low.clamp_(-12, 12), high.clamp_(-12, 12)
        mass = NORMAL.cdf(high.minimum(-low)).sub_(NORMAL.cdf(low.minimum(-high))).clamp_min_(1e-30)
        slopes, unit = torch.zeros_like(edges), (root / mass).mul_(1 / math.sqrt(2 * math.pi))
        for n, edge in enumerate((low, high)):
            height = edge.square_().mul_(-0.5).exp_().mul_(unit).flatten()
            slopes.view(-1)[n:].index_add_(0, place.flatten(), height, alpha=2 * n - 1)
        (gradient,) = torch.autograd.grad(cuts, widths, slopes[..., 1:-1])
        prior = widths.detach() / WIDTH_SCALE
        density = mass.log_().sum(0, dtype=torch.float64) - prior.square().sum(0) / 2
        return density, gradient - prior / WIDTH_SCALE

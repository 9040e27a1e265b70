"""The kernels that an ordinal likelihood adds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.model.likelihoods.likelihood import response_of
from bpfis.model.likelihoods.ordinal import WIDTH_SCALE, Ordinal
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
        with torch.enable_grad():
            widths = widths.detach().requires_grad_()
            moved = state.moved(dict(zip(self.likelihood.widths, widths.split(1), strict=True)))
            parameters = self.target.parameters(moved, step)
            of_rows = self.likelihood.log_prob(self.target.batch, state.score, parameters)
            density = of_rows.double().sum(0) - (widths / WIDTH_SCALE).square().sum(0) / 2
            return density.detach(), torch.autograd.grad(density.sum(), widths)[0]

"""The kernel that stretches users' or items' embeddings together with their prior."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference.mcmc.compiled.stretch import slopes_of
from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.model.priors import precision_prior
from bpfis.model.rng import normal, uniform
from bpfis.model.sparse.matrix import dots
from bpfis.model.terms.term import Site


@dataclass(frozen=True, eq=False)
class Stretch:
    """Metropolis steps that multiply a part of every embedding, and that part's scales, by one c.

    Most items have few rows and only echo their prior, so given them it barely moves. The parts are
    what follows from who rated what, and the rest. The score is linear in c, which is proposed from
    the likelihood's Normal. With a Gamma(a, b) prior on each of k precisions 1 / s², it is accepted
    by c^(−2ak − 1) exp(b (1 − 1 / c²) Σ 1 / s²).
    """

    target: Target
    site: Site

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor]:
        target, name, values = self.target, self.site.name, state.values
        faint = name in target.system.slab.faint
        parts = {"scale": (values[name] - target.prior(state, self.site)[0], faint)}
        if name in target.priors.design.profiles:
            parts["slope_scale"] = target.of_profiles(state, self.site), True
        response, precision = target.working(state, step)
        residual, drawn, rates = response - state.score, {name: values[name]}, []
        weighted = torch.empty_like(residual)
        embedding = torch.arange(self.site.width, device=residual.device) >= self.site.scalar
        slopes = slopes_of(target, state, self.site, [part for part, _ in parts.values()])
        for (label, (part, faint)), slope in zip(parts.items(), slopes, strict=True):
            scale = values[f"{name}/{label}"]
            curvature = dots(torch.mul(slope, precision, out=weighted), slope)
            change = dots(weighted, residual) / curvature
            c = 1 + change + normal(change, step.rng) * curvature.rsqrt()
            (shape, rate), precisions = precision_prior(faint), (scale**-2 * embedding).sum((0, 2))
            ratio = rate * (1 - c**-2) * precisions - (2 * shape * self.site.k + 1) * c.log()
            accepted = uniform(c, step.rng).log() < ratio  # never if c is negative or undefined
            change = torch.where(accepted, c - 1, 0)
            residual.addcmul_(slope, change, value=-1)
            growth = change[:, None] * embedding
            drawn[name] = drawn[name].addcmul(part, growth)
            for hyper in (label, "slope")[: 1 + (label != "scale")]:
                drawn[f"{name}/{hyper}"] = values[f"{name}/{hyper}"] * (1 + growth)
            rates.append(accepted.float())
        return state.moved(drawn, torch.sub(response, residual, out=residual)), torch.stack(
            rates
        ).mean(0)

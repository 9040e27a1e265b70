"""The kernel that stretches users' or items' weights together with their prior."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.loops.algebra import dot
from bpfis.inference.mcmc.loops.arrays import Runs, by_key, lanes_by_chain, runs_of
from bpfis.inference.mcmc.loops.lanes import AHEAD, LANES, prefetch
from bpfis.inference.mcmc.loops.partners import Partners, expect, partners_of, put_partner
from bpfis.inference.mcmc.state import State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.model.compiled import compiled
from bpfis.model.priors import MEAN_STRENGTH, precision_prior
from bpfis.model.rng import normal, uniform
from bpfis.model.sparse.matrix import dots
from bpfis.model.terms.term import Site


@dataclass(frozen=True, eq=False)
class Stretch(Kernel):
    """Metropolis steps that multiply a part of every embedding or bias, and its scales, by one c.

    Most items have few rows and only echo their prior, so given them it barely moves. The parts are
    what follows from who rated what, and the rest. The score is linear in c, which is proposed from
    the likelihood's Normal. With a Gamma(a, b) prior on each of k precisions 1 / s², it is accepted
    by c^(−2ak − 1) exp(b (1 − 1 / c²) Σ 1 / s²). A learned mean m, whose prior scales with s, adds
    1 / 2 to a and m² / 2 to b.
    """

    site: Site
    biases: bool = False  # and not the embeddings

    @property
    def updates(self) -> list[str]:
        return [self.site.name + part for part in ("/scale", "/slope_scale", "/slope", "")]

    def __call__(self, state: State, step: Step) -> Move:
        target, name, values = self.target, self.site.name, state.values
        parts = {"scale": values[name] - target.prior(state, self.site)[0]}
        if name in target.priors.design.profiles:
            parts["slope_scale"] = target.of_profiles(state, self.site)
        response, precision = target.working(state, step)
        residual, drawn, rates = response - state.score, {name: values[name]}, []
        weighted = torch.empty_like(residual)
        moving = (torch.arange(self.site.width) < self.site.scalar) == self.biases
        if self.biases:
            entries = target.batch.entries(self.site.space)
            slopes = [entries @ part[..., 0] for part in parts.values()]
        else:
            slopes = _slopes_of(target, state, self.site, list(parts.values()))
        for (label, part), slope in zip(parts.items(), slopes, strict=True):
            scale = values[f"{name}/{label}"]
            curvature = dots(torch.mul(slope, precision, out=weighted), slope)
            change = dots(weighted, residual) / curvature
            c = 1 + change + normal(change, step.rng) * curvature.rsqrt()
            shape, rate = precision_prior(target.system, self.site, label != "scale")
            rates_of = torch.full_like(scale, rate)
            if label == "scale" and name not in target.system.slab.centred:
                shape, rates_of = shape + 0.5, rate + MEAN_STRENGTH * values[f"{name}/loc"] ** 2 / 2
            ratio = (1 - c**-2) * (rates_of * scale**-2 * moving).sum((0, 2))
            ratio -= (2 * shape * moving.sum() + 1) * c.log()
            accepted = uniform(c, step.rng).log() < ratio  # never if c is negative or undefined
            change = torch.where(accepted, c - 1, 0)
            residual.addcmul_(slope, change, value=-1)
            growth = change[:, None] * moving
            drawn[name] = drawn[name].addcmul(part, growth)
            for hyper in (label, "slope")[: 1 + (label != "scale")]:
                drawn[f"{name}/{hyper}"] = values[f"{name}/{hyper}"] * (1 + growth)
            rates.append(accepted.float())
        return state.moved(drawn, response - residual), torch.stack(rates).mean(0)


def _slopes_of(target: Target, state: State, site: Site, parts: list[Tensor]) -> list[Tensor]:
    """(rows, chains): what each of some parts of a site's embeddings adds to the scores."""
    tables = lanes_by_chain(torch.stack([part[..., site.scalar :] for part in parts], 2))
    slopes = np.zeros((len(parts), *state.score.T.shape), np.float32)
    keys = runs_of(target.batch.entries(site.space))
    partners = partners_of(target, state, site, site.space)
    _slopes(keys, partners, tables, np.zeros((1, tables.shape[-1]), np.float32), slopes)
    return [by_key(slope) for slope in slopes]


@compiled
def _slopes(
    keys: Runs, partners: Partners, tables: np.ndarray, partner: np.ndarray, slopes: np.ndarray
) -> None:
    """`tables` is (chains, keys, parts, ·), and `slopes` (parts, chains, rows)."""
    size = tables.shape[2] * tables.shape[3]
    for c in range(len(tables)):
        for row in range(slopes.shape[2]):
            if row + 2 * AHEAD < slopes.shape[2]:
                expect(partners, c, row + 2 * AHEAD, row + AHEAD)
                for e in range(keys.starts[row + AHEAD], keys.starts[row + AHEAD + 1]):
                    for lane in range(0, size, LANES):
                        prefetch(tables, (c * tables.shape[1] + keys.place[e]) * size + lane)
            put_partner(partners, c, row, -1, np.float32(1), partner, 0)
            for e in range(keys.starts[row], keys.starts[row + 1]):
                for part in range(len(slopes)):
                    slopes[part, c, row] += dot(tables[c, keys.place[e]], part, partner[0])

"""The kernel for the scales of users' own weights under the personal slab."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.priors import ScalePrior
from bpfis.model.rng import gamma, normal, uniform
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse, dots, take
from bpfis.model.terms.term import Site


@dataclass(frozen=True, eq=False)
class TasteScales(Kernel):
    """Each source column's scale, or the one of all pairs, by two moves that respect its floor.

    The first is its conditional given the weights that are on, which barely moves when they only
    echo it. The second rescales it together with every weight: the score is linear in it, so it is
    proposed from the likelihood's Normal and accepted by the prior.
    """

    site: Site

    @property
    def updates(self) -> list[str]:
        return [f"{self.site.name}/scale", self.site.name]

    def __call__(self, state: State, step: Step) -> Move:
        target, name, rng = self.target, self.site.name, step.rng
        floor, centre, strength = ScalePrior.of(target.system, self.site)
        of_scales, of_cells, entries = target.once(("columns of", name), self._columns)
        weight = state.values[name][..., 0]
        old = of_scales.T @ state.values[f"{name}/scale"][..., 0] / of_scales.T.lengths[:, None]
        old = old.clamp_min(floor)  # against rounding
        on = torch.ones_like(weight)
        if target.system.selects:
            on = target.scope(state).selection(ORDER[self.site.space])
        squares = strength * centre**2 + of_cells.T @ (on * weight**2)
        scale = (squares / 2 / gamma((strength + of_cells.T @ on) / 2, rng)).sqrt()
        scale = torch.where(scale >= floor, scale, old)
        standard = weight / torch.where(on > 0, of_cells @ scale, of_cells @ old)

        def prior(x: Tensor) -> Tensor:
            return -(strength + 1) * x.log() - strength * (centre / x) ** 2 / 2 + x**2 / 2

        response, of_rows = target.working(state, step)
        residual, active, accepted = response - state.score, on * standard, []
        for now, matrix in zip(scale, entries, strict=True):
            slope = matrix @ active
            residual.addcmul_(slope, now)
            weighted = slope * of_rows
            precision = dots(weighted, slope) + 1  # the 1 keeps it proper, and `prior` undoes it
            new = dots(weighted, residual) / precision + normal(now, rng) * precision.rsqrt()
            accepted.append((uniform(new, rng).log() < prior(new) - prior(now)) & (new >= floor))
            now.copy_(torch.where(accepted[-1], new, now))
            residual.addcmul_(slope, now, value=-1)
        drawn = {name: (of_cells @ scale) * standard, f"{name}/scale": of_scales @ scale}
        state = state.moved({n: x[..., None] for n, x in drawn.items()}, response - residual)
        return state, torch.stack(accepted).float().mean(0)

    def _columns(self) -> tuple[Sparse, Sparse, list[Sparse]]:
        """(scales, columns) and (cells, columns) matrices; and each column's (rows, cells)."""
        batch, (column, count) = self.target.batch, self.target.priors.columns(self.site)
        space = self.site.space
        of_cells, entries = take(column, batch.keys[space] % len(column)), batch.entries(space)
        of_entries = take(of_cells, entries.columns)
        parts = [entries] if count == 1 else [entries.where(of_entries == n) for n in range(count)]
        return Sparse.pick(column, count), Sparse.pick(of_cells, count), parts

"""The kernel that trades population effects against items' biases."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.rng import normal
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.term import Site

MOST = 256  # sets of each order, the commonest first


@dataclass(frozen=True, eq=False)
class Population(Kernel):
    """An exact draw of the offset and of what items' features are to everyone, given items' totals.

    Rows pin each item's total t = b + z · c, so given the biases b the effects c barely move. Given
    t instead they are a regression with the biases as its errors, and no score changes.
    """

    sites: list[Site]

    @property
    def updates(self) -> list[str]:
        return [*(site.name for site in self.sites), "item", "offset"]

    def __call__(self, state: State, step: Step) -> Move:
        target, values = self.target, state.values
        places, design, gram = target.once("population", self._design)
        offset = values["offset"]
        spread = torch.full_like(offset, target.system.points["offset"])
        parts: list[tuple[Tensor, ...]] = [(offset, 0 * offset, spread)]
        for site, place in zip(self.sites, places, strict=True):
            parts.append(tuple(part[place] for part in self._with_prior(site, state)))
        old, loc, scale = (torch.cat(part).double() for part in zip(*parts, strict=True))
        bias, bias_loc, bias_scale = self._with_prior(target.system.weights["item"], state)

        precision = gram * bias_scale[0, :, None, None] ** -2
        precision.diagonal(dim1=1, dim2=2).add_(scale.T**-2)
        gradient = design.T @ ((bias - bias_loc) / bias_scale**2) + (loc - old) / scale**2
        lower = torch.linalg.cholesky_ex(precision).L
        white = torch.linalg.solve_triangular(lower, gradient.T[..., None], upper=False)
        white = white + normal(white, step.rng)
        change = torch.linalg.solve_triangular(lower.mT, white, upper=True)[..., 0].T.float()

        item, changes = values["item"].clone(), change.split([1, *map(len, places)])
        item[..., 0] -= design @ change
        drawn = {"item": item, "offset": offset + changes[0]}
        for site, place, own in zip(self.sites, places, changes[1:], strict=True):
            drawn[site.name] = values[site.name].index_add(0, place, own[..., None])
        return state.moved(drawn), None

    def _with_prior(self, site: Site, state: State) -> tuple[Tensor, ...]:
        """A table's scalar weights, and their prior's mean and scale."""
        prior = self.target.prior(state, site)
        return tuple(part[..., 0] for part in (state.values[site.name], *prior))

    def _design(self) -> tuple[list[Tensor], Sparse, Tensor]:
        """Each site's rows that are drawn, the (items, 1 + those) matrix, and its Gram matrix."""
        keys, design = self.target.batch.keys, self.target.priors.design
        places, columns = [], [Sparse.pick(torch.zeros_like(keys["items"]), 1).T]
        for site in self.sites:
            sets, matrix = torch.arange(design.features), design.item_gated
            if ORDER[site.space] > 1:
                sets, matrix = design.item_sets(ORDER[site.space])
            by_set = matrix.take(keys["items"]).T
            common = by_set.lengths.argsort(descending=True, stable=True)[:MOST]
            common = common[by_set.lengths[common] > 0]
            places.append(torch.searchsorted(keys[site.space], sets[common]))
            columns.append(by_set.take(common))
        matrix = reduce(Sparse.above, columns).T
        unit = torch.eye(matrix.width, dtype=torch.float64)
        return places, matrix, torch.cat([matrix.T @ (matrix @ x) for x in unit.split(32, 1)], 1)

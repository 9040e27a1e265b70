"""Kernels that trade population effects against items' biases, and against users' own weights."""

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
FEW = 32  # sets of one order, for `CommonTaste`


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
        change = _drawn(precision, gradient, step)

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


@dataclass(frozen=True, eq=False)
class CommonTaste(Kernel):
    """An exact draw of a few population effects, given the totals of the users who are on.

    Where most users are on, rows pin their totals, and an effect can only move if their own
    weights move against it. Only the scores of those who are off then change.
    """

    site: Site
    own: Site

    @property
    def updates(self) -> list[str]:
        return [self.site.name, self.own.name]

    def __call__(self, state: State, step: Step) -> Move:
        target, order = self.target, ORDER[self.site.space]
        cells, on = target.batch.cells[order], target.scope(state).selection(order)
        shared, own = (state.values[site.name] for site in (self.site, self.own))
        member = target.once(("member", order), lambda: torch.eye(len(shared))[cells.set_of])
        design = cells.entries @ ((1 - on)[..., None] * member[:, None])  # (rows, chains, sets)
        response, weight = target.working(state, step)
        (loc, scale), (own_loc, own_scale) = (target.prior(state, x) for x in (self.site, self.own))

        weighted = design * weight[..., None]
        precision = torch.einsum("rcs,rct->cst", weighted, design).double()
        diagonal = scale[..., 0] ** -2 + member.T @ (on / own_scale[..., 0] ** 2)
        precision.diagonal(dim1=1, dim2=2).add_(diagonal.T)
        gradient = torch.einsum("rcs,rc->sc", weighted, response - state.score)
        gradient += ((loc - shared) / scale**2)[..., 0]
        gradient += member.T @ (on * ((own - own_loc) / own_scale**2)[..., 0])
        change = _drawn(precision, gradient.double(), step)

        drawn = {
            self.site.name: shared + change[..., None],
            self.own.name: own - (on * (member @ change))[..., None],
        }
        return state.moved(drawn, state.score + (design * change.T).sum(-1)), None


def _drawn(precision: Tensor, gradient: Tensor, step: Step) -> Tensor:
    """A Normal change, (size, chains). precision: (chains, size, size)"""
    lower = torch.linalg.cholesky_ex(precision).L
    white = torch.linalg.solve_triangular(lower, gradient.T[..., None], upper=False)
    white = white + normal(white, step.rng)
    return torch.linalg.solve_triangular(lower.mT, white, upper=True)[..., 0].T.float()

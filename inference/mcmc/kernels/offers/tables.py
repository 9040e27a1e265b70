"""The kernels for weights that are not a user's part-worths."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import pad

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.offers.layout import ChainScores, columns_of, switches
from bpfis.inference.mcmc.loops.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    indices,
    normal_by_chain,
)
from bpfis.inference.mcmc.loops.partners import uses
from bpfis.inference.mcmc.loops.sets import Block, Sets, hamiltonian
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.priors import ScalePrior
from bpfis.model.rng import gamma, normal, uniform
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.term import Site


@dataclass(frozen=True, eq=False)
class TableStep(Kernel):
    """HMC on each row of a table in turn, given everything else."""

    site: Site
    entries: str

    @property
    def updates(self) -> list[str]:
        return [self.site.name]

    def __call__(self, state: State, step: Step) -> Move:
        target, site, scope = self.target, self.site, self.target.scope(state)
        columns, rows = columns_of(target, self.entries), ChainScores.of(target, state)
        table, chains = state.values[site.name], len(rows.scores)
        # Each entry counts if its cell is on. With no gates, they share one that is.
        partner, on, cell = torch.zeros(1, chains, site.width), torch.ones(1, chains), columns.place
        for lookup, partners in uses(target.system, site, self.entries):
            slope = scope.vector(partners) if partners else torch.ones(1, chains, 1)
            partner = partner + pad(
                slope, (int(lookup.columns.start), site.width - lookup.columns.stop)
            )
            if scope.selects(lookup):
                on, cell = scope.selection(lookup.order), self._cells(lookup.order)
        mean, scale = target.prior(state, site)
        weights = copy_by_chain(table)
        given = (
            weights,
            *map(by_chain, (mean, scale, partner, on)),
            normal_by_chain(table, step.rng),
        )
        uniforms = uniform(torch.empty(chains, len(table), 2), step.rng).numpy()
        block = Block.of(int(np.diff(columns.starts).max()), site.width)
        accepted = [
            _each_key(sets, block, columns, cell, *(x[chain] for x in (*given, uniforms)))
            for chain, sets in rows.each()
        ]
        state = state.moved({site.name: by_key(weights)}, by_key(rows.scores))
        return state, torch.tensor(accepted) / len(table)

    def _cells(self, order: int) -> np.ndarray:
        def compute() -> np.ndarray:
            entries = self.target.batch.entries
            place = entries(self.entries).columns.argsort(stable=True)
            return indices(entries(CELLS[order]).columns[place])

        return self.target.once(("cells of", self.entries), compute)


@compiled
def _each_key(
    sets: Sets,
    block: Block,
    columns: Runs,
    cell: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    partner: np.ndarray,
    on: np.ndarray,
    normals: np.ndarray,
    uniforms: np.ndarray,
) -> int:
    width, accepted = weights.shape[1], 0
    for key in range(len(weights)):
        count = 0
        for e in range(columns.starts[key], columns.starts[key + 1]):
            if on[min(cell[e], len(on) - 1)]:
                row = block.rows[count] = columns.place[e]
                for j in range(width):
                    block.slopes[count, j] = (
                        columns.x[e & columns.mask] * partner[min(row, len(partner) - 1), j]
                    )
                count += 1
        for j in range(width):
            block.weights[j], block.mean[j] = weights[key, j], mean[key, j]
            block.precision[j] = scale[key, j] ** -2
        accepted += hamiltonian(sets, block, count, width, normals[key], uniforms[key])
        for j in range(width):
            weights[key, j] = block.weights[j]
    return accepted


@dataclass(frozen=True, eq=False)
class MeanWorths(Kernel):
    """HMC on all the features' mean part-worths at once, with users' own weights held.

    Where a brand goes with its price, neither mean can move far without the other.
    """

    @property
    def updates(self) -> list[str]:
        return ["feature"]

    def __call__(self, state: State, step: Step) -> Move:
        target, table = self.target, state.values["feature"]
        cells, rows = target.batch.entries("cells"), ChainScores.of(target, state)
        (chains, count), features = rows.scores.shape, len(table)
        row, cell, x = cells.rows.numpy(), cells.columns.numpy(), cells.weights.numpy()
        on, weights = switches(state, "gate", cells.width), copy_by_chain(table)
        mean, scale = map(by_chain, target.prior(state, target.system.weights["feature"]))
        normals = normal(torch.empty(chains, features), step.rng).numpy()
        uniforms = uniform(torch.empty(chains, 2), step.rng).numpy()
        block, accepted = Block.of(count, features), torch.zeros(chains)
        block.rows[:] = np.arange(count)
        for chain, sets in rows.each():
            block.slopes[row, cell % features] = x * on[chain, cell]
            block.weights[:features] = weights[chain, :, 0]
            block.mean[:features] = mean[chain, :, 0]
            block.precision[:features] = scale[chain, :, 0] ** -2
            accepted[chain] = hamiltonian(
                sets, block, count, features, normals[chain], uniforms[chain]
            )
            weights[chain, :, 0] = block.weights[:features]
        return state.moved({"feature": by_key(weights)}, by_key(rows.scores)), accepted


@dataclass(frozen=True, eq=False)
class PairMeans(Kernel):
    """An exact draw of each pair's mean, and of how far users' weights stray from those.

    Each whole weight that is on stays as it is. The others tell nothing, and are drawn afresh.
    """

    @property
    def updates(self) -> list[str]:
        return ["pair_weight", "personal_pair_weight", "personal_pair_weight/scale"]

    def __call__(self, state: State, step: Step) -> Move:
        target, system, rng = self.target, self.target.system, step.rng
        mean, own, old = (state.values[name][..., 0] for name in self.updates)
        on = target.scope(state).selection(2) if system.selects else torch.ones_like(own)
        pair = target.once(
            "pair of cells", lambda: Sparse.pick(target.batch.cells[2].set_of, len(mean))
        )
        prior = target.prior(state, system.weights["pair_weight"])[1][..., 0] ** -2
        precision = pair.T @ on / old**2 + prior
        shift = (pair.T @ (on * own) / old**2 - prior * mean) / precision
        shift += normal(shift, rng) * precision.rsqrt()
        own = own - pair @ shift

        floor, centre, strength = ScalePrior.of(system, system.weights["personal_pair_weight"])
        squares = strength * centre**2 + (on * own**2).sum(0, keepdim=True)
        scale = (squares / 2 / gamma((strength + on.sum(0, keepdim=True)) / 2, rng)).sqrt()
        scale = torch.where(scale >= floor, scale, old)
        drawn = mean + shift, torch.where(on > 0, own, scale * normal(own, rng)), scale
        return state.moved(
            {n: x[..., None] for n, x in zip(self.updates, drawn, strict=True)}
        ), None

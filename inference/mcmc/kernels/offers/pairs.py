"""The kernel for which pairs of attributes each user makes use of."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.offers.layout import (
    ChainScores,
    allowances,
    columns_of,
    pair_weights,
    switches,
)
from bpfis.inference.mcmc.loops.arrays import Runs, by_chain, by_key, copy_by_chain, runs_of
from bpfis.inference.mcmc.loops.sets import Block, Sets, commit, gain
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.priors import ATTENDED_PAIR_PRIOR
from bpfis.model.rng import normal, uniform
from bpfis.model.sparse.matrix import Sparse

STRIDES = (20.0, 3.0, 0.5) * 2  # of the walk on a rate's log-odds, whose prior has a long tail
LEAST_LOG_ODDS = -80.0


class PairCells(NamedTuple):
    """Of one chain. The loop changes the first five."""

    used: np.ndarray
    coin: np.ndarray
    chance: np.ndarray  # of being on, given all else
    evidence: np.ndarray  # the likelihood ratio of that
    rate: np.ndarray  # (pairs,)
    weight: np.ndarray
    gates: np.ndarray  # how many of its parents' are on
    coin_rate: np.ndarray
    uniforms: np.ndarray  # (cells, 3)
    steps: np.ndarray  # (pairs, steps)
    bars: np.ndarray  # likewise: logs of uniforms


@dataclass(frozen=True, eq=False)
class PairSwitches(Kernel):
    """Pair by pair: its rate with its cells' switches summed out, and then an exact draw of those.

    The cells of one pair belong to different users, so they share no choice set.
    """

    learns: bool

    @property
    def updates(self) -> list[str]:
        names = [name for name in ("used2", "coin2") if name in self.target.system.sites]
        return names + ["used2/rate"] * self.learns

    def __call__(self, state: State, step: Step) -> Move:
        target, values, batch, rng = self.target, state.values, self.target.batch, step.rng
        columns = columns_of(target, "pair_cells")
        rows = ChainScores.of(target, state)
        keys = batch.keys
        chains, pairs, cells = len(rows.scores), len(keys["pairs"]), len(keys["pair_cells"])
        of_pairs = target.once(
            "cells of pairs", lambda: runs_of(Sparse.pick(batch.cells[2].set_of, pairs).T)
        )
        rate = torch.ones(pairs, chains)
        if target.system.used_orders:
            rate = target.priors.rate("used2", keys["pairs"], values).expand(pairs, chains)
        walk = torch.empty(chains, pairs, len(STRIDES) * self.learns)
        every = PairCells(
            switches(state, "used2", cells),
            switches(state, "coin2", cells),
            np.zeros((chains, cells), np.float32),
            np.zeros((chains, cells)),
            copy_by_chain(rate),
            pair_weights(target, state),
            by_chain(sum(target.scope(state).parents(2), torch.zeros(()))),
            by_chain(target.priors.rate("coin2", keys["pair_cells"], values).expand(cells, chains)),
            uniform(torch.empty(chains, cells, 3), rng).numpy(),
            (normal(walk, rng) * torch.tensor(STRIDES * self.learns)).numpy(),
            uniform(walk, rng).log().numpy(),
        )
        block, allowed = Block.of(int(np.diff(columns.starts).max()), 1), allowances(target)
        for chain, sets in rows.each():
            _pairs(sets, block, columns, of_pairs, allowed, PairCells(*(x[chain] for x in every)))
        drawn = {"used2": by_key(every.used), "coin2": by_key(every.coin)}
        means = {site: drawn[name] for name, site in target.system.sites.items() if name in drawn}
        if self.learns:
            slots = target.priors.slot("used2", keys["pairs"])
            drawn["used2/rate"] = values["used2/rate"].index_copy(0, slots, by_key(every.rate))
        drawn = {name: drawn[name] for name in self.updates}
        return state.moved(
            drawn, by_key(rows.scores), means=means, chances={2: by_key(every.chance)}
        ), None


@compiled
def _pairs(
    sets: Sets, block: Block, columns: Runs, of_pairs: Runs, allowed: np.ndarray, own: PairCells
) -> None:
    for pair in range(len(own.rate)):
        cells = of_pairs.place[of_pairs.starts[pair] : of_pairs.starts[pair + 1]]
        for cell in cells:
            sign = 1 - 2 * own.used[cell] * allowed[int(own.gates[cell]), int(own.coin[cell])]
            gained = sign * gain(sets, block, _flipped(block, columns, own, cell, sign))
            own.evidence[cell] = np.exp(min(max(gained, -200), 200))
        if own.steps.shape[1]:
            own.rate[pair] = _walked(own, allowed, cells, pair)
        for cell in cells:
            rule, (first, second, third) = allowed[int(own.gates[cell])], own.uniforms[cell]
            was, rate = own.used[cell] * rule[int(own.coin[cell])], own.rate[pair]
            may, heads = _allowed(own, allowed, cell), own.coin_rate[cell]
            odds = rate * may * own.evidence[cell]
            own.chance[cell] = odds / (odds + 1 - rate * may)
            on = first < own.chance[cell]
            if on:
                own.used[cell], own.coin[cell] = 1, second * may < heads * rule[1]
            else:  # it is not used, or else not allowed
                own.used[cell] = third * (1 - rate * may) < rate * (1 - may)
                barred = second * (1 - may) < heads * (1 - rule[1])
                own.coin[cell] = barred if own.used[cell] else second < heads
            if on != was:
                commit(sets, block, _flipped(block, columns, own, cell, 1 - 2 * was))


@compiled
def _allowed(own: PairCells, allowed: np.ndarray, cell: int) -> float:
    """Its chance, with the coin summed out."""
    gates = int(own.gates[cell])
    return allowed[gates, 0] + own.coin_rate[cell] * (allowed[gates, 1] - allowed[gates, 0])


@compiled
def _flipped(block: Block, columns: Runs, own: PairCells, cell: int, sign: float) -> int:
    first, last = np.int64(columns.starts[cell]), np.int64(columns.starts[cell + 1])
    for e in range(first, last):
        block.rows[e - first] = columns.place[e]
        block.change[e - first] = sign * own.weight[cell] * columns.x[e & columns.mask]
    return int(last - first)


@compiled
def _walked(own: PairCells, allowed: np.ndarray, cells: np.ndarray, pair: int) -> float:
    now = min(max(np.float64(own.rate[pair]), np.exp(LEAST_LOG_ODDS)), 1 - 1e-7)
    now, here = np.log(now / (1 - now)), -np.inf
    for n in range(-1, own.steps.shape[1]):
        new = now + own.steps[pair, n] if n >= 0 else now
        rate, product = 1 / (1 + np.exp(-new)), 1.0
        there = ATTENDED_PAIR_PRIOR[0] * np.log(rate) + ATTENDED_PAIR_PRIOR[1] * np.log1p(-rate)
        for cell in cells:
            product *= 1 + rate * _allowed(own, allowed, cell) * (own.evidence[cell] - 1)
            if not 1e-100 < product < 1e100:
                there, product = there + np.log(product), 1.0
        there += np.log(product)
        if n < 0 or (new > LEAST_LOG_ODDS and own.bars[pair, n] < there - here):
            now, here = new, there
    return 1 / (1 + np.exp(-now))

"""What the kernels of users' own weights share: their selections, and how those are drawn.

A cell is on if it is used and the heredity allows it. For a feature, being used is its gate. Each
kernel finds the Bayes factor of a cell's being on, with its weight summed out, and calls `settle`.
"""

from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel
from bpfis.inference.mcmc.loops.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    indices,
    normal_by_chain,
    of_key,
    one_or_each,
    runs_of,
)
from bpfis.inference.mcmc.loops.lanes import prefetch
from bpfis.inference.mcmc.state import State
from bpfis.inference.mcmc.target import Target
from bpfis.model.compiled import compiled
from bpfis.model.rng import uniform
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse, starts_of, take
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import SELECTIONS, USED
from bpfis.model.terms.term import Site

OFF, COIN, ON = range(3)
MOST_GAIN = 60.0  # in the log of a Bayes factor


class CellArrays(NamedTuple):
    """Each is (chains, cells). Those from `loc` to `coin_rate` may have one cell for all."""

    weight: np.ndarray
    used: np.ndarray
    coin: np.ndarray
    when_on: np.ndarray  # Normal draws, which are replaced by the weights were they on
    chance: np.ndarray  # uniform draws, which are replaced by the probabilities of being on
    means: np.ndarray  # (3, chains, cells): of the weight were it on, of `used`, and of the coin
    loc: np.ndarray
    scale: np.ndarray
    borrowed: np.ndarray  # what else a unit of it adds when it is on, such as p_u · v_f
    rate: np.ndarray
    coin_rate: np.ndarray
    gates: np.ndarray  # (chains, features' cells)
    parents: np.ndarray  # (order, cells) among those; or none, where there is no heredity to ask
    rule: np.ndarray  # OFF, COIN or ON, by how many parents are on


class CellLinks(NamedTuple):
    """The sets that each gate can switch. Most sets are not used, and those are left out."""

    starts: np.ndarray  # (gates + 1,), or none
    links: np.ndarray  # (links, 3): a set, and its other features' gates; a pair repeats one
    jumps: np.ndarray  # (chains, sets, 2): a set's gain when its other features are off, and on
    rows: Runs  # (sets, rows)


class BySet(NamedTuple):
    """The cells of one order, with those of each set together. They share no row."""

    sets: Sparse  # (sets, cells)
    place: Tensor  # (cells,) of each among the entries of `sets`
    rows: Sparse  # (places, rows)


def by_set(target: Target, order: int) -> BySet:
    def compute() -> BySet:
        cells = target.batch.cells[order]
        entries = cells.entries
        sets = Sparse.pick(cells.set_of, target.batch.members[order].shape[1]).T
        place = sets.columns.argsort().int()
        return BySet(sets, place, entries.renumbered(take(place, entries.columns), len(place)).T)

    return target.once(("by set", order), compute)


@dataclass(frozen=True, eq=False)
class CellKernel(Kernel):
    """A set that is not used has no weight and no coin to draw, and holds 0 for both."""

    site: Site

    @property
    def order(self) -> int:
        return ORDER.get(self.site.space, 0)

    @cached_property
    def _switches(self) -> tuple[Site | None, Site | None]:
        """The sites of whether each cell is used, and of its coin."""
        found, order = self.target.system.selections, self.order
        if order < 2:
            return found.get("gate") if order else None, None
        return found.get(USED[order]), found.get(SELECTIONS[order])

    @property
    def updates(self) -> list[str]:
        return [site.name for site in (self.site, *self._switches) if site]

    def laid_out(self, state: State, rng: torch.Generator) -> tuple[CellArrays, CellLinks]:
        target, system, order = self.target, self.target.system, self.order
        weight, one = state.values[self.site.name][..., 0], torch.ones_like(state.values["offset"])
        switches = (state.values[x.name] if x else one.expand_as(weight) for x in self._switches)
        rates = (target.rates(state, x.name) if x else one for x in self._switches)
        borrowed, gates, parents, rule = 0 * one, one, np.zeros((0, 0), np.uint32), [ON]
        if order and any(
            x.gated and x.order == order and x.site != self.site for x in system.lookups
        ):
            borrowed = effects(system.terms, target.scope(state), order)[0] - weight
        if order > 1 and system.heredity:
            cases = system.heredity.none, *[system.heredity.some] * (order - 1), system.heredity.all
            gates, rule = state.values["gate"], [("off", "coin", "on").index(x) for x in cases]
            parents = target.once(("parents", order), lambda: indices(target.batch.parents(order)))
        (used, coin), (rate, coin_rate) = map(copy_by_chain, switches), map(one_or_each, rates)
        loc, scale = (one_or_each(part[..., 0]) for part in target.prior(state, self.site))
        draws = normal_by_chain(weight, rng), uniform(weight.T, rng).numpy()
        means = np.empty((3, *used.shape), np.float32)
        prior = loc, scale, one_or_each(borrowed), rate, coin_rate
        heredity = by_chain(gates), parents, np.array(rule)
        cells = CellArrays(copy_by_chain(weight), used, coin, *draws, means, *prior, *heredity)
        return cells, links_of(target, state) if order == 1 and system.selects else NO_LINKS

    def drawn(self, state: State, cells: CellArrays, score: Tensor) -> State:
        sites, parts = (self.site, *self._switches), (cells.weight, cells.used, cells.coin)
        values, means = {}, {}
        for site, value, mean in zip(sites, parts, cells.means, strict=True):
            if site:
                shape = state.values[site.name].shape
                values[site.name], means[site] = by_key(value).view(shape), by_key(mean).view(shape)
        chances, when_on = {self.order: by_key(cells.chance)}, by_key(cells.when_on)[..., None]
        return state.moved(
            values, score, means=means, chances=chances, when_on={self.site: when_on}
        )


NO_LINKS = CellLinks(
    np.zeros(0, np.uint32),
    np.zeros((0, 3), np.uint32),
    np.zeros((0, 0, 2), np.float32),
    runs_of(Sparse.empty(0, 0, torch.device("cpu"))),
)


def links_of(target: Target, state: State) -> CellLinks:
    if not target.system.orders:
        return NO_LINKS
    reads = [name for name, x in target.system.sites.items() if ORDER.get(x.space, 0) > 1]
    reads += [x.site.name for x in target.system.lookups if x.multiplies]
    return target.scope(state).cached("links", reads, partial(_links, target, state))


def _links(target: Target, state: State) -> CellLinks:
    system, scope, gates, links, jumps = target.system, target.scope(state), [], [], []
    rows: list[Sparse] = []
    assert system.heredity is not None
    for order in system.orders:
        weight = scope.if_used(effects(system.terms, scope, order)[0], order)
        live = weight.nonzero()[:, 0].unique_consecutive()
        coin = take(scope.coin(order), live) if order in system.coin_orders else 0.0
        none, some, every = system.heredity.levels(coin)
        each = torch.arange(len(live)) + sum(len(x) for x in rows)
        parents = scope.batch.parents(order)[:, live]
        for member, *others in (parents.roll(shift, 0) for shift in range(order)):
            gates.append(member)
            links.append(torch.stack([each, others[0], others[-1]], 1))
        jumps.append(torch.stack([weight[live] * x for x in (some - none, every - some)], -1))
        rows.append(by_set(target, order).rows.take(by_set(target, order).place[live]))
    gate = torch.cat(gates)
    return CellLinks(
        indices(starts_of(gate.bincount(minlength=len(state.values["gate"])))),
        indices(torch.cat(links)[gate.argsort(stable=True)]),
        by_chain(torch.cat(jumps)),
        runs_of(reduce(Sparse.above, rows)),
    )


@compiled
def jump_of(links: CellLinks, gates: np.ndarray, c: int, n: int) -> np.float32:
    """What a unit of a linked set gains from the gate's being on."""
    linked, first, last = links.links[n, 0], gates[links.links[n, 1]], gates[links.links[n, 2]]
    alone = links.jumps[c, linked, 0] * (np.float32(1) - first) * (np.float32(1) - last)
    return alone + links.jumps[c, linked, 1] * first * last


@compiled
def put_jumps(
    links: CellLinks, gates: np.ndarray, c: int, cell: int, jumps: np.ndarray, clears: bool
) -> bool:
    """Add to the zeros in `jumps` what a gate adds to each row through its sets; or put them back.

    Returns whether there is anything.
    """
    found, sets = False, links.rows
    if len(links.starts):
        for n in range(links.starts[cell], links.starts[cell + 1]):
            jump, linked = jump_of(links, gates, c, n), links.links[n, 0]
            found |= jump != 0
            for e in range(sets.starts[linked], sets.starts[linked + (jump != 0)]):
                row = sets.place[e]
                jumps[row] = 0 if clears else jumps[row] + jump * sets.x[e & sets.mask]
    return found


@compiled
def expect_cell(cells: CellArrays, c: int, cell: int) -> None:
    """Fetch a cell ahead of its use. Those of one set lie far apart."""
    at = c * cells.weight.shape[1] + cell
    for table in (cells.weight, cells.used, cells.coin, cells.when_on, cells.chance):
        prefetch(table, at)
    for part in range(len(cells.means)):
        prefetch(cells.means, part * cells.weight.size + at)
    for parent in range(len(cells.parents)):
        prefetch(cells.parents, parent * cells.parents.shape[1] + cell)


@compiled
def standing(cells: CellArrays, c: int, cell: int) -> tuple[int, np.float32]:
    """What the heredity says of a cell, and whether it is on."""
    count = np.float32(0)
    for parent in range(len(cells.parents)):
        count += cells.gates[c, cells.parents[parent, cell]]
    case = cells.rule[np.uint64(count)]
    return case, cells.used[c, cell] * allowed_by(case, cells.coin[c, cell])


@compiled
def allowed_by(case: int, coin: float) -> np.float32:
    """Whether the heredity allows a cell, given its coin; the chance of that, given the rate."""
    return np.float32(case == ON) + np.float32(case == COIN) * np.float32(coin)


@compiled
def bayes_factor(gain: float) -> np.float32:
    return np.exp(np.float32(min(max(gain, -MOST_GAIN), MOST_GAIN)))


@compiled
def settle(
    cells: CellArrays, c: int, cell: int, case: int, rate: float, factor: float, new: float
) -> np.float32:
    """Draw a cell's use and coin at once, and give it the weight `new` if it is then on.

    Returns whether it is. One uniform draw serves: what is left of it decides an idle coin.
    """
    heads = of_key(cells.coin_rate, c, cell)
    prior = np.float64(rate) * allowed_by(case, heads)
    unit = 1 / (1 - prior + prior * factor)
    chance, barred, drawn = prior * factor * unit, (rate - prior) * unit, cells.chance[c, cell]
    on, used = drawn < chance, drawn < chance + barred
    idle = drawn < chance * heads if on else used and drawn < chance + barred * heads
    weight = of_key(cells.loc, c, cell) + of_key(cells.scale, c, cell) * cells.when_on[c, cell]
    cells.weight[c, cell] = new if on else weight if used or not len(cells.parents) else 0
    cells.used[c, cell], cells.coin[c, cell] = used, on if case == COIN else idle
    cells.when_on[c, cell], cells.chance[c, cell] = new, chance
    cells.means[1, c, cell] = chance + barred
    cells.means[2, c, cell] = chance + (1 - rate) * heads * unit if case == COIN else heads
    return np.float32(on)

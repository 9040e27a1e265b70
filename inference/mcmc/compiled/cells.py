"""Users' own weights and their selections, laid out for the twins of `personal.SpikeAndSlab`."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from bpfis.inference.mcmc.compiled.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    indices,
    one_or_each,
    runs_of,
)
from bpfis.inference.mcmc.personal import SpikeAndSlab
from bpfis.inference.mcmc.sampler import State
from bpfis.inference.mcmc.slopes import jumps
from bpfis.model.compiled import compiled
from bpfis.model.rng import logistic, normal
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import Values


class CellArrays(NamedTuple):
    """Each is (chains, cells), but the last four may have one cell for all."""

    weight: np.ndarray
    active: np.ndarray
    when_on: np.ndarray  # Normal draws, which are replaced by the weights were they on
    switch: np.ndarray  # logistic draws, which are replaced by the gates or coins
    evidence: np.ndarray
    centre: np.ndarray
    optional: np.ndarray
    loc: np.ndarray
    scale: np.ndarray
    odds: np.ndarray


class CellLinks(NamedTuple):
    """What else gates switch: a part of their own, and the cells of pairs and triples."""

    direct: np.ndarray  # (chains, gates), or with no gates if there are none to draw
    jumps: np.ndarray  # (chains, sets, 2): a set's gain when its other features are off, and on
    starts: np.ndarray  # (gates + 1,)
    links: np.ndarray  # (links, 3): a set, and its other features' gates; a pair repeats one
    rows: Runs  # (links, rows)


def laid_out(
    kernel: SpikeAndSlab, state: State, rng: torch.Generator
) -> tuple[CellArrays, CellLinks]:
    target, site, order = kernel.target, kernel.site, ORDER[kernel.site.space]
    weight, loc, scale, active, optional, odds = kernel.cells(state)
    across, chains = weight.T, weight.shape[1]
    cells = CellArrays(
        *map(copy_by_chain, (weight, active)),
        *(draw(across, rng).numpy() for draw in (normal, logistic)),
        *np.empty((2, *across.shape), np.float32),
        *map(one_or_each, (optional, loc, scale, odds)),
    )
    direct, of_sets, orders = weight[:0], [weight.new_zeros(0, chains, 2)], range(0)
    if kernel.has_switch and order == 1:
        without = target.scope(state.moved({site.name: torch.zeros_like(weight)[..., None]}))
        direct, orders = effects(target.system.terms, without, 1)[0], target.system.orders
        of_sets = [torch.stack(jumps(target.system, without, n), -1) for n in orders] or of_sets
    links = target.once(("links of", site.space), lambda: _links(kernel, orders))
    of_all = of_sets[0] if len(of_sets) == 1 else torch.cat(of_sets)
    return cells, CellLinks(by_chain(direct), by_chain(of_all), *links)


def _links(kernel: SpikeAndSlab, orders: range) -> tuple[np.ndarray, np.ndarray, Runs]:
    """Each gate's links lie together, the shortest first, so that its loop is easy to predict."""
    batch, nothing = kernel.target.batch, torch.zeros(0, dtype=torch.int32)
    gates, links, sets = [nothing], [nothing.view(0, 3)], 0
    for cells in (batch.cells[order] for order in orders):
        parents = cells.parents.int()
        each = torch.arange(sets, sets := sets + parents.shape[1], dtype=torch.int32)
        for member, *others in (parents.roll(shift, 0) for shift in range(len(parents))):
            gates.append(member)
            links.append(torch.stack([each, others[0], others[-1]], 1))
    parts = [batch.cells[order].entries.T for order in orders]
    rows = runs_of(reduce(Sparse.above, parts or [Sparse.empty(0, 0, nothing.device)]))
    gate, link = torch.cat(gates), torch.cat(links)
    lengths = torch.from_numpy(np.diff(rows.starts).view(np.int32)).index_select(0, link[:, 0])
    order = (gate * 16 + lengths.clamp(max=15)).argsort(stable=True)
    count = len(batch.keys["cells"]) * bool(kernel.site.space == "cells")
    starts = torch.searchsorted(gate[order], torch.arange(count + 1, dtype=torch.int32))
    return indices(starts), indices(link[order]), rows


def drawn(
    kernel: SpikeAndSlab, state: State, cells: CellArrays, rng: torch.Generator
) -> tuple[Values, Values]:
    """The new values, and the notes."""
    site = kernel.site.name
    parts = (cells.weight, cells.when_on, cells.centre)
    weight, when_on, centre = (by_key(part)[..., None] for part in parts)
    values, notes = {site: weight}, {f"{site}/on": when_on, f"{site}/centre": centre}
    if not kernel.has_switch:
        return values, notes
    switches, noted = kernel.switches(state, by_key(cells.switch), by_key(cells.evidence), rng)
    return values | switches, notes | noted


@compiled
def of_cell(table: np.ndarray, c: int, cell: int) -> np.float32:
    return table[c, np.uint64(min(cell, table.shape[1] - 1))]


@compiled
def put_others(
    links: CellLinks, rows: Runs, active: np.ndarray, c: int, cell: int, others: np.ndarray
) -> None:
    """Write, for each of a gate's rows, what its being on adds beside its own weight."""
    direct, sets, one = links.direct[c, cell], links.rows, np.float32(1)
    for e in range(rows.starts[cell], rows.starts[cell + 1]):
        others[rows.place[e]] = direct * rows.x[e & rows.mask]
    for n in range(links.starts[cell], links.starts[cell + 1]):
        linked, first, last = (
            links.links[n, 0],
            active[links.links[n, 1]],
            active[links.links[n, 2]],
        )
        jump = links.jumps[c, linked, 0] * (one - first) * (one - last)
        jump += links.jumps[c, linked, 1] * first * last
        if not jump:  # as for most sets, which are not used
            continue
        for e in range(sets.starts[linked], sets.starts[linked + 1]):
            others[sets.place[e]] += jump * sets.x[e & sets.mask]


@compiled
def settle(
    cells: CellArrays, c: int, cell: int, new: float, gain: float, odds: float, unused: float
) -> np.float32:
    """Draw a cell's gate or coin, given the gain of its being on. Returns whether it now is."""
    optional = of_cell(cells.optional, c, cell)
    evidence = np.float32(gain) * optional
    on = np.float32(evidence + odds > cells.switch[c, cell])
    active = cells.active[c, cell] + optional * (on - cells.active[c, cell])
    cells.evidence[c, cell], cells.switch[c, cell], cells.active[c, cell] = evidence, on, active
    cells.when_on[c, cell] = new
    cells.weight[c, cell] = active * new + (np.float32(1) - active) * unused
    return active

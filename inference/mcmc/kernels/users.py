"""The kernel that draws a user's gates with their bias, vector and own weights summed out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.cells import CellLinks, bayes_factor, jump_of, links_of
from bpfis.inference.mcmc.kernels.regression import Table, table_of
from bpfis.inference.mcmc.loops.algebra import dot, gram_of
from bpfis.inference.mcmc.loops.arrays import (
    Runs,
    by_chain,
    by_key,
    copy_by_chain,
    row_of,
    runs_of,
)
from bpfis.inference.mcmc.loops.lanes import (
    AHEAD,
    LANES,
    padded,
    prefetch,
    store,
    zeros,
)
from bpfis.inference.mcmc.loops.marginal import convolve, draw, flip_of, inner, relax, sum_out
from bpfis.inference.mcmc.loops.partners import Partners, partners_of, put_partner
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.rng import uniform
from bpfis.model.sparse.matrix import Sparse

# The cost is cubic in a user's cells, so only the best observed take part. Others mix well alone.
FEWEST_ROWS, MOST_CELLS = 10, 46


class Gates(NamedTuple):
    of_users: Runs  # (users, cells): those that take part
    slot: np.ndarray  # (cells,) each one's place among its user's, or −1
    embeddings: np.ndarray  # (chains, features, k)
    weights: Table
    on: np.ndarray  # (chains, cells)
    uniform: np.ndarray  # (chains, cells)
    rates: np.ndarray  # (chains, cells, 2): that they were drawn under, and that they will be
    ratio: np.ndarray  # (chains, users): the log of how much likelier the second rates are
    backwards: bool


@dataclass(frozen=True, eq=False)
class UserGates(Kernel):
    """An exact draw under the personal slab. A gate that would switch a set is left as it is."""

    @property
    def updates(self) -> list[str]:
        return ["user", "gate", "personal_weight"]

    def __call__(self, state: State, step: Step) -> Move:
        rate = self.target.rates(state, "gate")
        return self.carry(state, step, rate, rate, FEWEST_ROWS)[0], None

    def carry(
        self, state: State, step: Step, old: Tensor, new: Tensor, fewest: int = 0
    ) -> tuple[State, Tensor]:
        """Draw each gate in turn under a new rate. Also returns each user's log importance weight.

        That is the sum of the log odds of the new rate against the old, with the gate summed out.
        """
        target, batch, gate = self.target, self.target.batch, state.values["gate"]
        user, own = (target.system.weights[x] for x in ("user", "personal_weight"))
        vectors = (
            state.values["feature"] if user.k else gate.new_zeros(batch.features, gate.shape[1], 0)
        )
        of_users, slot = target.once(("users' cells", fewest), lambda: self._cells(fewest))
        table, held = table_of(target, state, [user], step), (slot < 0)[:, None]
        partners = partners_of(target, state, user, "users")._replace(on=by_chain(gate * held))
        ratio = torch.zeros(len(of_users), gate.shape[1])
        if new is not old:
            odds = torch.where(gate > 0, new / old, (1 - new) / (1 - old))
            ratio = batch.cell_user.T @ torch.where(held, odds.log(), 0)
        gates = Gates(
            runs_of(of_users),
            slot.numpy(),
            by_chain(vectors),
            table_of(target, state, [own], step),
            copy_by_chain(gate),
            uniform(gate.T, step.rng).numpy(),
            by_chain(torch.stack([old, new], -1)),
            copy_by_chain(ratio),
            bool(uniform(gate.new_empty(()), step.rng) < 0.5),
        )
        response, precision = target.working(state, step)
        residual, rows = by_chain(response - state.score), runs_of(batch.entries("users").T)
        size = (
            padded(padded(user.k) + int(np.diff(gates.of_users.starts).max(initial=0)) + 1) + LANES
        )
        slopes = np.empty((np.diff(rows.starts).max(initial=0), size), np.float32)
        room = slopes, np.empty((size + 1, size), np.float32), np.zeros((2 * size + 4, size))
        given = rows, partners, table, gates, links_of(target, state)
        _sweep(*given, by_chain(precision), residual, *room)
        drawn = map(by_key, (table.value, gates.on, gates.weights.value))
        values, score = dict(zip(self.updates, drawn, strict=True)), response - by_key(residual)
        return state.moved(values, score, means={user: by_key(table.drawn)}), by_key(gates.ratio)

    def _cells(self, fewest: int) -> tuple[Sparse, Tensor]:
        batch = self.target.batch
        owner, users = batch.cell_user.columns.long(), batch.cell_user.width
        rows = batch.entries("cells").columns.bincount(minlength=len(owner))
        order = (owner * (len(batch) + 1) - rows).argsort(stable=True)
        rank = torch.arange(len(owner)) - torch.searchsorted(owner, owner)
        rank = torch.where((rank < MOST_CELLS) & (rows[order] >= fewest), rank, -1).int()
        cells = order[rank >= 0]
        matrix = Sparse.from_entries(owner[cells], cells, None, (users, len(owner)))
        return matrix, torch.empty_like(rank).index_copy_(0, order, rank)


@compiled
def _sweep(
    rows: Runs,
    partners: Partners,
    table: Table,
    gates: Gates,
    links: CellLinks,
    precisions: np.ndarray,
    residuals: np.ndarray,
    slopes: np.ndarray,
    gram: np.ndarray,
    room: np.ndarray,
) -> None:
    """`matrix` is the M of `marginal.py`, with h after its last column.

    `point` is ω, and then what each feature now adds.
    """
    (chains, users, width), size, of_rows = table.value.shape, slopes.shape[1], partners.cells
    matrix, covariance, spare = room[:size], room[size : 2 * size], room[2 * size :]
    point, change, weights, items = spare[3], gram[size], gates.weights, partners.of_items
    for c in range(chains):
        on = gates.on[c]
        for user in range(users):
            mine = rows.place[rows.starts[user] : rows.starts[user + 1]]
            cells = gates.of_users.place[
                gates.of_users.starts[user] : gates.of_users.starts[user + 1]
            ]
            value = table.value[c, user]
            loc = table.loc[c, row_of(table.loc, user)]
            total = width + len(cells)
            for n, row in enumerate(mine):
                if row + AHEAD < residuals.shape[1]:
                    prefetch(
                        items, (c * items.shape[1] + partners.item[row + AHEAD]) * items.shape[2]
                    )
                root = np.sqrt(precisions[c, row])
                for lane in range(0, total + LANES, LANES):
                    store(slopes, n * size + lane, zeros())
                put_partner(partners, c, row, -1, root, slopes, n * size + 1)
                slopes[n, 0], slopes[n, total] = root, root * residuals[c, row]
                for e in range(of_rows.starts[row], of_rows.starts[row + 1]):
                    slot = gates.slot[of_rows.place[e]]
                    if slot >= 0:
                        slopes[n, width + slot] = root * of_rows.x[e & of_rows.mask]
            gram_of(slopes, len(mine), total, gram)
            for d in range(width):
                point[d] = value[d] - loc[d]
            for j, cell in enumerate(cells):
                borrowed = inner(gates.embeddings[c, partners.feature[cell]], value)
                point[width + j] = on[cell] * (borrowed + weights.value[c, cell, 0])
            sum_out(gram, point, table.scale[c, row_of(table.scale, user)], total, matrix, spare[0])

            for turn in range(2 * len(cells)):  # first turn on those that are, and then draw each
                j, draws = turn % len(cells), turn >= len(cells)
                if turn == len(cells):
                    relax(table.drawn[c, user], table.memory, point, matrix, total, covariance)
                j = len(cells) - 1 - j if gates.backwards else j
                cell, flips = cells[j], True
                if not draws and not on[cell]:
                    continue
                vector = gates.embeddings[c, partners.feature[cell]]
                scale = weights.scale[c, row_of(weights.scale, cell), 0]
                sign = 1 - 2 * on[cell] * draws
                mean = weights.loc[c, row_of(weights.loc, cell), 0] + inner(vector, loc)
                flip = flip_of(matrix, total, width + j, vector, scale, mean, sign, spare)
                if draws:
                    flips = _draw_gate(gates, links, c, user, cell, bayes_factor(sign * flip[0]))
                if flips:
                    convolve(matrix, total, flip[1], flip[2], flip[3], sign * mean, spare)

            if not len(cells):
                relax(table.drawn[c, user], table.memory, point, matrix, total, covariance)
            for d in range(width):
                spare[0, d], spare[1, d], spare[2, d] = d, 1, table.drawn[c, user, d]
                table.drawn[c, user, d] = loc[d] + matrix[d, total]
            count = width
            for j, cell in enumerate(cells):
                spare[0, count], spare[1, count] = (
                    width + j,
                    weights.scale[c, row_of(weights.scale, cell), 0] ** 2,
                )
                spare[2, count], count = weights.drawn[c, cell, 0], count + int(on[cell])
            draw(matrix, total, width, count, covariance, spare)
            change[:], count = 0, width
            for d in range(width):
                value[d], change[d] = loc[d] + spare[2, d], spare[2, d] - point[d]
            for j, cell in enumerate(cells):
                unused = (
                    weights.scale[c, row_of(weights.scale, cell), 0] * weights.drawn[c, cell, 0]
                )
                weight = weights.loc[c, row_of(weights.loc, cell), 0] + (
                    spare[2, count] if on[cell] else unused
                )
                borrowed = inner(gates.embeddings[c, partners.feature[cell]], value)
                change[width + j] = on[cell] * (borrowed + weight) - point[width + j]
                weights.value[c, cell, 0], count = weight, count + int(on[cell])
            for n, row in enumerate(mine):
                residuals[c, row] -= dot(slopes, n, change[: total + -total % LANES]) / slopes[n, 0]


@compiled
def _draw_gate(gates: Gates, links: CellLinks, c: int, user: int, cell: int, factor: float) -> bool:
    """Returns whether it flipped."""
    was, held = gates.on[c, cell], False
    old = np.float64(gates.rates[c, row_of(gates.rates, cell), 0])
    new = np.float64(gates.rates[c, row_of(gates.rates, cell), 1])
    if len(links.starts):
        for n in range(links.starts[cell], links.starts[cell + 1]):
            held |= jump_of(links, gates.on[c], c, n) != 0
    off, on = (1.0 - was, np.float64(was)) if held else (1.0, np.float64(factor))
    if new != old:
        gates.ratio[c, user] += math.log(
            ((1 - new) * off + new * on) / ((1 - old) * off + old * on)
        )
    if not held:
        gates.on[c, cell] = gates.uniform[c, cell] * (1 - new + new * on) < new * on
    return gates.on[c, cell] != was

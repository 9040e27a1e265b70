"""The kernel for each user's part-worths, vector and gates."""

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
from bpfis.inference.mcmc.kernels.offers.population import PopulationStep, SharedValues
from bpfis.inference.mcmc.loops.algebra import add_row
from bpfis.inference.mcmc.loops.arrays import Runs, by_chain, by_key, copy_by_chain, runs_of
from bpfis.inference.mcmc.loops.sets import FAR, Block, Sets, commit, gain, hamiltonian
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.compiled import compiled
from bpfis.model.sparse.matrix import Sparse, starts_of
from bpfis.model.terms import ids

ROUNDS = 4
SWAPS = 2  # in each round: tries at flipping two of a user's gates at once


class UserLayout(NamedTuple):
    starts: np.ndarray  # (users + 1,) of their rows
    leader: np.ndarray  # (features,)
    cells: Runs
    pair_starts: np.ndarray  # (users + 1,) of their pair cells
    parents: np.ndarray  # (2, pair cells)
    pairs: Runs
    allowed: np.ndarray  # as from `allowances`


class UserValues(NamedTuple):
    """Of one chain. The loop changes the first four."""

    weight: np.ndarray  # (cells,)
    vector: np.ndarray  # (users, 1 + k)
    gate: np.ndarray  # (cells,)
    chance: np.ndarray  # (cells,) of the gate, given all else
    partner: np.ndarray  # (rows, k) items' vectors, with no rows if there are none
    vector_mean: np.ndarray  # (users, 1 + k) of its prior
    used: np.ndarray  # (pair cells,)
    coin: np.ndarray
    pair_weight: np.ndarray


@dataclass(frozen=True, eq=False)
class Respondents(Kernel):
    """HMC on a user's own weights and vector together, and then an exact draw of each gate.

    A gate's conditional is given its column's weights. Those that are off have first been drawn
    from their prior, so each round tries new ones. Attributes that cancel, as a dear brand and its
    price do, can only come on together, so two gates are also flipped at once.

    If it `learns`, it goes several rounds, each after a draw of what users share: with few choices
    each, the two must take many turns.
    """

    learns: bool

    @property
    def updates(self) -> list[str]:
        own = [x for x in ("personal_weight", "user", "gate") if x in self.target.system.sites]
        return (
            own + ["feature", "feature/scale", "personal_weight/scale", "gate/rate"] * self.learns
        )

    def __call__(self, state: State, step: Step) -> Move:
        target, values, system = self.target, state.values, self.target.system
        layout, rows = target.once("respondents", self._layout), ChainScores.of(target, state)
        users, features, k = len(layout.starts) - 1, len(layout.leader), system.k
        chains, cells, pairs = len(rows.scores), users * features, layout.parents.shape[1]
        has_items = k and "item" in system.weights
        partner = (
            target.scope(state).vector(ids.item(k)) if has_items else torch.zeros(0, chains, k)
        )
        site = system.weights.get("user")
        vectors = values.get("user", torch.zeros(users, chains, 1))
        every = UserValues(
            copy_by_chain(values["personal_weight"][..., 0]),
            copy_by_chain(vectors),
            switches(state, "gate", cells),
            np.ones((chains, cells), np.float32),
            by_chain(partner),
            by_chain(target.prior(state, site)[0] if site else vectors),
            switches(state, "used2", pairs),
            switches(state, "coin2", pairs),
            pair_weights(target, state) if pairs else np.zeros((chains, 0), np.float32),
        )
        rate = values["gate/rate"][..., 0] if system.selects else torch.ones(features, chains)
        tables = (
            values["feature"],
            values["feature/scale"],
            values["personal_weight/scale"][..., 0],
            rate,
        )
        of_chains = SharedValues(*map(copy_by_chain, tables))
        random = np.random.default_rng(int(torch.randint(2**62, (), generator=step.rng)))
        population, rounds = PopulationStep(target, random), ROUNDS if self.learns else 1
        block = Block.of(int(np.diff(layout.starts).max()), features + k)
        along, accepted = np.zeros((features, len(block.vector)), np.float32), np.zeros(chains)
        for chain, sets in rows.each():
            own = UserValues(*(x[chain] for x in every))
            shared = SharedValues(*(x[chain] for x in of_chains))
            for _ in range(rounds):
                if self.learns and features:
                    population(shared, own.weight, own.vector, own.gate)
                normals = random.standard_normal((users, 2 * features + k), np.float32)
                uniforms = random.random((users, 2 + features + 3 * SWAPS), np.float32)
                accepted[chain] += _users(
                    sets, block, layout, own, shared, normals, uniforms, along
                )
        columns = {"personal_weight": every.weight, "gate/rate": of_chains.rate}
        columns["personal_weight/scale"] = of_chains.scale
        drawn = {name: x[..., None] for name, x in columns.items()}
        drawn |= {"user": every.vector, "gate": every.gate, "feature": of_chains.feature}
        drawn["feature/scale"] = of_chains.prior_scale
        state = state.moved(
            {name: by_key(drawn[name]) for name in self.updates}, by_key(rows.scores)
        )
        if system.selects:
            chance = by_key(every.chance)
            state = state.moved({}, means={system.sites["gate"]: chance}, chances={1: chance})
        return state, torch.tensor(accepted / users / rounds).float()

    def _layout(self) -> UserLayout:
        target, batch, system = self.target, self.target.batch, self.target.system
        assert batch.attributes is not None
        users, parents = len(batch.keys["users"]), torch.zeros(2, 0, dtype=torch.long)
        pairs, allowed = runs_of(Sparse.empty(0, 0, parents.device)), np.ones((3, 2), np.float32)
        if system.selects and system.orders:
            parents, pairs = batch.parents(2), columns_of(target, "pair_cells")
            allowed = allowances(target)
        starts, pair_starts = (
            starts_of(owner.bincount(minlength=users)).int().numpy()
            for owner in (batch.entries("users").columns, parents[0] // batch.features)
        )
        leader, cells = batch.attributes.leader.numpy(), columns_of(target, "cells")
        return UserLayout(
            starts, leader, cells, pair_starts, parents.contiguous().numpy(), pairs, allowed
        )


@compiled
def _users(
    sets: Sets,
    block: Block,
    layout: UserLayout,
    own: UserValues,
    shared: SharedValues,
    normals: np.ndarray,
    uniforms: np.ndarray,
    along: np.ndarray,
) -> int:
    """How many steps of HMC were accepted. `along` is room for each feature's slopes."""
    features, k, accepted = len(layout.leader), shared.feature.shape[1] - 1, 0
    for f in range(features):
        along[f, f] = 1
        for j in range(k):
            along[f, features + j] = shared.feature[f, 1 + j]
    for user in range(len(layout.starts) - 1):
        first, cells = layout.starts[user], user * features
        count = layout.starts[user + 1] - first
        _design(block, layout, own, shared, along, user)
        if hamiltonian(sets, block, count, features + k, normals[user], uniforms[user]):
            accepted += 1
            for j in range(k):
                own.vector[user, 1 + j] = block.weights[features + j]
        for f in range(features):
            fresh = shared.scale[f] * normals[user, features + k + f]
            own.weight[cells + f] = block.weights[f] if own.gate[cells + f] else fresh
        for n in range(2 + features, 2 + features + 3 * SWAPS, 3):
            a, b = int(uniforms[user, n] * features), int(uniforms[user, n + 1] * features)
            a, b = layout.leader[min(a, features - 1)], layout.leader[min(b, features - 1)]
            if a != b and max(shared.rate[a], shared.rate[b]) < 1:
                odds = _flips(sets, block, layout, own, shared, user, a, b)
                if uniforms[user, n + 2] < odds:
                    _flip(sets, block, layout, own, user, a, b)
        for f in range(features):
            if layout.leader[f] == f and shared.rate[f] < 1:
                _gate(sets, block, layout, own, shared, user, f, uniforms[user, 2 + f])
    return accepted


@compiled
def _design(
    block: Block,
    layout: UserLayout,
    own: UserValues,
    shared: SharedValues,
    along: np.ndarray,
    user: int,
) -> None:
    features, k, first = len(layout.leader), shared.feature.shape[1] - 1, layout.starts[user]
    for n in range(layout.starts[user + 1] - first):
        block.rows[n], block.slopes[n] = first + n, 0
        for j in range(k if len(own.partner) else 0):
            block.slopes[n, features + j] = own.partner[first + n, j]
    for f in range(features):
        cell = user * features + f
        block.weights[f], block.precision[f] = own.weight[cell], shared.scale[f] ** -2
        for e in range(layout.cells.starts[cell], layout.cells.starts[cell + 1]):
            x = own.gate[cell] * layout.cells.x[e & layout.cells.mask]
            add_row(block.slopes[layout.cells.place[e] - first], x, along, f)
    for j in range(k):
        block.weights[features + j], block.precision[features + j] = own.vector[user, 1 + j], 1
        block.mean[features + j] = own.vector_mean[user, 1 + j]


@compiled
def _gate(
    sets: Sets,
    block: Block,
    layout: UserLayout,
    own: UserValues,
    shared: SharedValues,
    user: int,
    leader: int,
    spot: float,
) -> None:
    features, cells = len(layout.leader), user * len(layout.leader)
    was = own.gate[cells + leader] > 0
    stays = 1 / (1 + _flips(sets, block, layout, own, shared, user, leader, leader))
    chance = stays if was else 1 - stays
    if (spot < chance) != was:
        _flip(sets, block, layout, own, user, leader, leader)
    for f in range(leader, features):
        if layout.leader[f] == leader:
            own.chance[cells + f] = chance


@compiled
def _flips(
    sets: Sets,
    block: Block,
    layout: UserLayout,
    own: UserValues,
    shared: SharedValues,
    user: int,
    one: int,
    other: int,
) -> float:
    """The posterior odds of flipping the gates of two leaders, which may be the same.

    It leaves the change of the scores in the block.
    """
    features, first, odds = len(layout.leader), layout.starts[user], 1.0
    count, cells = layout.starts[user + 1] - first, user * features
    block.change[:count] = 0
    for f in range(min(one, other), features):
        sign = _turn(layout, own, cells + f, one, other)
        if sign:
            worth = shared.feature[f, 0] + own.weight[cells + f]
            for j in range(1, shared.feature.shape[1]):
                worth += shared.feature[f, j] * own.vector[user, j]
            _add(block, layout.cells, cells + f, first, sign * worth)
            if layout.leader[f] == f:
                rate = np.float64(shared.rate[f])
                odds *= rate / (1 - rate) if sign > 0 else (1 - rate) / rate
    for cell in range(layout.pair_starts[user], layout.pair_starts[user + 1]):
        if own.used[cell]:
            a, b, coin = layout.parents[0, cell], layout.parents[1, cell], int(own.coin[cell])
            now = int(own.gate[a] + own.gate[b])
            then = now + _turn(layout, own, a, one, other) + _turn(layout, own, b, one, other)
            more = layout.allowed[then, coin] - layout.allowed[now, coin]
            _add(block, layout.pairs, cell, first, more * own.pair_weight[cell])
    return odds * np.exp(min(gain(sets, block, count), FAR))


@compiled
def _turn(layout: UserLayout, own: UserValues, cell: int, one: int, other: int) -> int:
    """What flipping those leaders' gates adds to a cell's."""
    leader = layout.leader[cell % len(layout.leader)]
    return (1 - 2 * int(own.gate[cell])) * ((leader == one) | (leader == other))


@compiled
def _flip(
    sets: Sets, block: Block, layout: UserLayout, own: UserValues, user: int, one: int, other: int
) -> None:
    commit(sets, block, layout.starts[user + 1] - layout.starts[user])
    for cell in range(user * len(layout.leader), (user + 1) * len(layout.leader)):
        own.gate[cell] += _turn(layout, own, cell, one, other)


@compiled
def _add(block: Block, columns: Runs, key: int, first: int, weight: float) -> None:
    for e in range(columns.starts[key], columns.starts[key + 1]):
        block.change[columns.place[e] - first] += weight * columns.x[e & columns.mask]

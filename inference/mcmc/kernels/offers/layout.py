"""A batch of choice sets, as the compiled loops read it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from bpfis.inference.mcmc.loops.arrays import Runs, by_chain, copy_by_chain, runs_of
from bpfis.inference.mcmc.loops.sets import Sets, refresh
from bpfis.inference.mcmc.state import State
from bpfis.inference.mcmc.target import Target
from bpfis.model.sparse.matrix import starts_of


def columns_of(target: Target, name: str) -> Runs:
    """A (rows, keys) matrix, key by key."""
    return target.once(("columns", name), lambda: runs_of(target.batch.entries(name).T))


class ChainScores(NamedTuple):
    """What all chains' `Sets` share, and their scores, which the loops change."""

    shared: tuple[np.ndarray, ...]
    scores: np.ndarray  # (chains, rows)

    @classmethod
    def of(cls, target: Target, state: State) -> "ChainScores":
        def shared() -> tuple[np.ndarray, ...]:
            sets, chosen = target.batch.sets, target.batch.response
            assert sets is not None and chosen is not None
            parts = starts_of(sets.T.lengths).int(), sets.columns, chosen, sets.T @ chosen
            return tuple(part.contiguous().numpy() for part in parts)

        return cls(target.once("sets", shared), copy_by_chain(state.score))

    def each(self) -> Iterator[tuple[int, Sets]]:
        chance = np.empty(self.scores.shape[1])
        for chain, score in enumerate(self.scores):
            sets = Sets._make((*self.shared, score, chance))
            refresh(sets, 0, len(sets.picks))
            yield chain, sets


def pair_weights(target: Target, state: State) -> np.ndarray:
    """(chains, pair cells): what each would add, were it on."""
    values, set_of = state.values, target.batch.cells[2].set_of
    return by_chain((values["pair_weight"][set_of] + values["personal_pair_weight"])[..., 0])


def allowances(target: Target) -> np.ndarray:
    """(3, 2): whether a pair is allowed, by how many of its gates are on and by its coin."""
    assert target.system.heredity is not None
    return np.array(
        [target.system.heredity.levels(coin) for coin in (0.0, 1.0)], np.float32
    ).T.copy()


def switches(state: State, name: str, cells: int) -> np.ndarray:
    """(chains, cells): a copy of some selections. Those that the system lacks are on."""
    lacking = torch.ones(cells, state.score.shape[1])
    return copy_by_chain(state.values.get(name, lacking))

"""A full chain's own sweeps in a scratch file, for users who are chosen only after the fit."""

import tempfile
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.target import Target
from bpfis.inference.nesting import nested, under
from bpfis.model.sparse.batch import CELLS, Keys
from bpfis.model.terms.scoring import Values

MOST_BYTES = 2e9  # of all chains' files
LEFT_OUT = ("items", "sides", "sittings", CELLS[2], CELLS[3])  # spaces that the scores stand for


@dataclass(frozen=True, eq=False)
class Logged:
    """Sweeps lie along dimension 1."""

    keys: Keys
    values: Values  # own weights are as they would be were they on
    score: Tensor  # of the users' rows
    pairs: Tensor  # (2, ·): the key of each pair cell that is on, and the sweep
    pair_effects: Tensor  # of those
    acceptance: Values


class Log:
    def __init__(self, target: Target, draws: int) -> None:
        self.target, self.draws, self.stride = target, draws, 1
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.starts: dict[int, int] = {}  # by sweep
        self.names: list[str] = []

    @staticmethod
    def suits(target: Target, draws: int) -> bool:
        """Under other slabs, an effect depends on the items too."""
        keys, system = target.batch.keys, target.system
        numbers = len(target.batch) + 2 * len(keys["cells"]) + (2 + system.k) * len(keys["users"])
        return system.selects and bool(system.tastes) and 0 < 3 * numbers * draws <= MOST_BYTES

    def __call__(self, sweeps: int, chain: Chain) -> None:
        """`sweeps` is how many the chain now means to keep."""
        self.stride = max(sweeps // self.draws, 1)
        if chain.done % self.stride:
            return
        sites, state = self.target.system.sites, chain.state.switched_on()
        values = {
            n: x
            for n, x in state.values.items()
            if n not in sites or sites[n].space not in LEFT_OUT
        }
        values = {n: x.half() if n in sites else x for n, x in values.items()}
        on, effects = torch.zeros(0, dtype=torch.long), torch.zeros(0)
        if self.target.system.orders:
            on = chain.target.scope(state).selection(2).nonzero()[:, 0]
            effects = chain.state.values["personal_pair_weight"][on].flatten()
        parts = nested(values=values, acceptance={n: x[None] for n, x in chain.acceptance.items()})
        parts |= {"score": state.score.half(), "pairs": on.int(), "effects": effects.half()}
        self.names, self.starts[chain.done] = self.names or list(parts), self.file.tell()
        for name in self.names:
            np.save(self.file, parts[name].numpy())

    def read(self, users: Tensor) -> Logged:
        """Evenly spaced sweeps, for some sorted users."""
        batch, sites, every = self.target.batch, self.target.system.sites, list[Values]()
        keys = {space: keys for space, keys in batch.keys.items() if space not in LEFT_OUT}
        owners = {"users": keys["users"], "cells": keys["cells"] // batch.features}
        mine = {space: torch.isin(owner, users).nonzero()[:, 0] for space, owner in owners.items()}
        wanted = {f"values/{n}": mine[x.space] for n, x in sites.items() if x.space in mine}
        wanted["score"] = torch.isin(batch.entries("users").columns, mine["users"]).nonzero()[:, 0]
        for done in [done for done in self.starts if not done % self.stride][-self.draws :]:
            self.file.seek(self.starts[done])
            parts = {name: torch.from_numpy(np.load(self.file)) for name in self.names}
            every.append(parts | {name: parts[name][rows] for name, rows in wanted.items()})
        on = [batch.keys.get(CELLS[2], users[:0])[parts.pop("pairs")] for parts in every]
        pairs = torch.cat([torch.stack([x, torch.full_like(x, n)]) for n, x in enumerate(on)], 1)
        effects = torch.cat([parts.pop("effects") for parts in every]).float()
        found = {name: torch.cat([parts[name] for parts in every], 1).float() for name in every[0]}
        keys |= {space: keys[space][rows] for space, rows in mine.items()}
        values, acceptance = under("values", found), under("acceptance", found)
        return Logged(keys, values, found["score"], pairs, effects, acceptance)

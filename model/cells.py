"""A batch and its priors, laid out for a Pyro program to read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from bpfis.model.priors import Priors
from bpfis.model.sparse.batch import Batch, Keys
from bpfis.model.system import System
from bpfis.model.terms.scoring import Values

Shares = Mapping[str, Tensor | float]


class Cells:
    """What `default.story` is told about some rows.

    Each cell of a feature has a `user` and a `feature`. Each cell of a pair has a `pair`, and the
    `first` and the `second` of the features' cells that it is made of. All are places in tables.
    """

    def __init__(
        self, system: System, priors: Priors, batch: Batch, hyper: Values, observed: bool = True
    ) -> None:
        assert system.heredity is not None
        self._system, self._priors, self.batch, self._hyper = system, priors, batch, hyper
        self.heredity, self.likelihood = system.heredity, system.likelihood
        self.response = batch.response if observed else None
        self.user, self.feature = batch.cell_user.columns.long(), batch.cells[1].set_of
        self.pair, (self.first, self.second) = batch.cells[2].set_of, batch.parents(2)

        keys, one = batch.keys, torch.ones_like(hyper["offset"])
        self.pi2 = priors.rate("coin2", keys["pair_cells"], hyper)
        none = one.new_zeros(priors.slots("gate"))
        on, off = priors.rate_posterior("gate", none, none)
        self.rate_prior = on[keys["features"] % len(on)], off[keys["features"] % len(off)]
        self.pair_rate_prior = priors.used_prior(hyper.get("used2/density", 0 * one))
        used = priors.rate("used2", keys["pairs"], hyper) if system.used_orders else one
        self.rates = {  # as they were learned or given
            "rate": priors.rate("gate", keys["features"], hyper).expand(len(keys["features"])),
            "pair_rate": used.expand(len(keys["pairs"])),
        }
        # What the settings leave out of the model is a constant.
        left_out = {"population": "features", "pair_population": "pairs", "feature": "features"}
        self._constants = {n: one.new_zeros(len(keys[x]), 1) for n, x in left_out.items()}
        self._constants |= dict.fromkeys(("coin2", "used2"), one.expand(len(self.pair)))
        self._constants["sitting"] = one.new_zeros(0, 1)
        self._constants = {n: x for n, x in self._constants.items() if n not in system.sites}
        for site, name in {"gate": "rate", "used2": "pair_rate"}.items():
            self._constants |= {} if priors.learns(site) else {name: self.rates[name]}
        self._keys = {"sittings": self.pair[:0], "rows": batch.item.columns} | keys

    def plates(self) -> "Plates":
        """For one run of a program."""
        return Plates(self._keys, {}, self._constants)

    def prior(self, name: str) -> tuple[Tensor, Tensor]:
        """The mean and the scale that the fit has for a site's weights."""
        system, zero = self._system, torch.zeros_like(self._hyper["offset"])
        if name not in system.weights:
            return zero, zero + system.points.get(name, 1.0)
        site = system.weights[name]
        return self._priors.of_weights(site, self.batch.keys[site.space], self._hyper)

    def slab(self, name: str) -> dist.TorchDistribution:
        """The prior of users' own weights: a Normal, unless the slab is your own."""
        return self._system.slab.of_tastes(*self.prior(name)).to_event(1)

    def by_row(self, space: str, table: Tensor) -> Tensor:
        """(..., rows, width): the sum of a table's rows that each row holds, times their values."""
        if not table.shape[-2]:
            return table.new_zeros(1, 1)
        return (self.batch.entries(space) @ table.movedim(-2, 0).contiguous()).movedim(0, -2)

    def noise(self, plate: "Plates") -> Values:
        """Draw the likelihood's own parameters, and return them for each row."""
        with plate("shared"):
            drawn = {n: pyro.sample(n, dist.Normal(*self.prior(n))) for n in self.likelihood.points}
        for site, name in self.likelihood.parts.items():
            with plate(site.space):
                part = pyro.sample(site.name, dist.Normal(*self.prior(site.name)).to_event(1))
            if part.shape[-2]:
                drawn[name] = drawn[name] + self.by_row(site.space, part)[..., 0]
        return drawn


class Plates:
    """A plate for each space of a batch, and one of size 1 for what all rows share.

    `shares` gives the part of each key's prior that the batch carries; it is 1 where a space is
    not named. A key's shares add up to 1 over an epoch, so that its KL counts once.
    """

    def __init__(self, keys: Keys, shares: Shares, constants: Values | None = None) -> None:
        self.constants = Constants(constants or {})
        self.sizes = {"shared": 1} | {space: len(codes) for space, codes in keys.items()}
        self.shares, self.device = shares, str(keys["users"].device)
        self.plates: dict[str, pyro.plate] = {}

    @contextmanager
    def __call__(self, space: str) -> Iterator[None]:
        if not self.sizes[space]:  # Pyro has no empty plate, and cannot check an empty Beta
            with poutine.block(), dist.validation_enabled(False), self.constants:
                yield
            return
        if space not in self.plates:
            self.plates[space] = pyro.plate(space, self.sizes[space], dim=-1, device=self.device)
        # As a tensor, because Pyro refuses a plain 0, the share of a prior counted elsewhere.
        share = poutine.scale(scale=torch.as_tensor(self.shares.get(space, 1.0)))
        with self.plates[space], share, self.constants:
            yield


class Constants(Messenger):
    """Gives some sites a value, and hides them from every handler outside it."""

    def __init__(self, values: Values) -> None:
        self.values = values

    def _pyro_sample(self, message: Any) -> None:
        if message["name"] in self.values:
            message.update(value=self.values[message["name"]], done=True, stop=True)

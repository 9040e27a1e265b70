"""A finished fit's posterior: a guide after SVI, or draws after Gibbs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from bpfis.inference.svi.guide import Guide, Places, places_of, stored_or
from bpfis.model.generative import Model
from bpfis.model.likelihoods.likelihood import Uncertain
from bpfis.model.priors import logit
from bpfis.model.rng import keyed_uniform
from bpfis.model.sparse.batch import Keys
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import find, like
from bpfis.model.system import System
from bpfis.model.terms.scoring import Values

# By site: the mean and standard deviation of each weight, or a selection's probability and None.
Marginals = dict[str, tuple[Tensor, Tensor | None]]


@dataclass(frozen=True, eq=False)
class Posterior(ABC):
    """An equal mixture of members: one guide, or many draws. A key it lacks has its prior."""

    model: Model
    keys: Keys
    rows: Observations  # the data, sorted by user
    seed: int

    @property
    @abstractmethod
    def hypers(self) -> list[Values]:
        """Each member's hyperparameters."""

    @abstractmethod
    def marginals(self, member: int, keys: Keys, places: Places) -> Marginals:
        """For the sites whose space is in `keys`."""

    @abstractmethod
    def with_users(self, keys: Keys, hypers: list[Values], marginals: list[Marginals]) -> Self:
        """With each member's hyperparameters, and some of its users' marginals, replaced."""

    @abstractmethod
    def states(self) -> list[Values]:
        """Each member's tensors, for saving."""

    def with_hypers(self, hypers: list[Values]) -> Self:
        return self.with_users({}, hypers, [{} for _ in hypers])

    @property
    def system(self) -> System:
        return self.model.system

    @property
    def design(self) -> Design:
        return self.model.design

    def member(self, draw: int) -> int:
        # Stepping by a prime spreads a few consecutive draws over the whole chain.
        return draw * 7919 % len(self.hypers)

    def means(self, keys: Keys) -> list[Values]:
        """For each member: its hyperparameters, and the mean of each site."""
        places = places_of(self.keys, keys)
        return [
            hyper | {name: mean for name, (mean, _) in self.marginals(m, keys, places).items()}
            for m, hyper in enumerate(self.hypers)
        ]

    @cached_property
    def stacked_hyper(self) -> Values:
        """The members' hyperparameters, along dimension 1."""
        return _stacked(self.hypers)

    def stacked_means(self, keys: Keys) -> Values:
        """`means`, with the members along dimension 1."""
        return _stacked(self.means(keys))

    def draws(self, keys: Keys, draws: list[int], places: Places | None = None) -> Values:
        """Numbered draws, along dimension 1. A key's draw is the same in every batch."""
        places = places or places_of(self.keys, keys)
        numbers = torch.tensor(draws, device=self.design.device)
        if len(self.hypers) == 1:
            return self._draws(0, keys, numbers, places)
        each = zip(draws, numbers[:, None], strict=True)
        parts = [self._draws(self.member(draw), keys, number, places) for draw, number in each]
        return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}

    def draw(self, keys: Keys, draw: int, places: Places | None = None) -> Values:
        return {name: value[:, 0] for name, value in self.draws(keys, [draw], places).items()}

    def _draws(self, member: int, keys: Keys, numbers: Tensor, places: Places) -> Values:
        values = {
            name: value[:, None].expand(-1, len(numbers), *value.shape[1:])
            for name, value in self.hypers[member].items()
        }
        for name, (mean, sd) in self.marginals(member, keys, places).items():
            site = self.system.sites[name]
            uniform = keyed_uniform(self.seed, name, keys[site.space], numbers, max(site.width, 1))
            if sd is None:
                values[name] = (uniform[..., 0] < mean[:, None]).float()
            else:
                values[name] = mean[:, None].addcmul(sd[:, None], torch.special.ndtri(uniform))
        return values

    def parameters(self, user: Tensor) -> Uncertain:
        """The likelihood's own parameters, for rows of these users."""
        likelihood, keys, found = self.system.likelihood, {"users": user}, {}
        places = places_of(self.keys, keys)
        for name in likelihood.points:
            mean = self.stacked_hyper[name].expand(len(user), -1)
            found[name] = mean, torch.zeros_like(mean)
            if site := likelihood.personal.get(name):
                own = (self.marginals(m, keys, places)[site.name] for m in range(mean.shape[1]))
                loc, sd = (torch.cat(part, 1) for part in zip(*own, strict=True))
                found[name] = mean + loc, sd
        return found

    def mood(self, user: Tensor, time: Tensor | None = None) -> Tensor:
        """(rows,): the variance of the biases of the sittings that the fit has not seen.

        A row with no time could be in any.
        """
        if not (sittings := self.design.sittings):
            return torch.zeros(len(user), device=user.device)
        variances = self.stacked_hyper["sitting/scale"].square().mean((1, 2))
        if time is None:
            return variances.sum().expand(len(user))
        seen = find(self.keys["sittings"], sittings.keys(user, time).flatten())[1]
        return (~seen).view(len(user), len(variances)).float() @ variances

    def _merged(
        self, keys: Keys, old: list[Values], new: list[Values]
    ) -> tuple[Keys, list[Values]]:
        """Copies of each member's tables, with the rows of `keys` replaced or added."""
        merged, tables = dict(self.keys), [dict(member) for member in old]
        spaces = {name: self.system.sites[name.partition("/")[0]].space for name in new[0]}
        for space in set(spaces.values()):
            fresh = ~find(self.keys[space], keys[space])[1]
            merged[space], order = torch.cat([self.keys[space], keys[space][fresh]]), None
            if not bool((merged[space].diff() > 0).all()):
                merged[space], order = merged[space].sort()
            place = torch.searchsorted(merged[space], keys[space])
            for table, rows in zip(tables, new, strict=True):
                for name in (name for name in rows if spaces[name] == space):
                    changed = rows[name].to(table[name].dtype)
                    grown = torch.cat([table[name], changed[fresh]])
                    grown = grown if order is None else grown.index_select(0, order)
                    table[name] = grown.index_copy_(0, place, changed)
        return merged, tables


@dataclass(frozen=True, eq=False)
class Variational(Posterior):
    """What a fitted guide says."""

    fitted: Guide

    @classmethod
    def of(cls, guide: Guide, rows: Observations, seed: int) -> "Variational":
        return cls(guide.model, guide.keys, rows, seed, guide)

    @property
    def guide(self) -> Guide:
        return replace(self.fitted, model=self.model, keys=self.keys)

    @property
    def hypers(self) -> list[Values]:
        return [self.fitted.hyper]

    def marginals(self, member: int, keys: Keys, places: Places) -> Marginals:
        guide = self.guide
        return {
            name: (row.sigmoid(), None) if row.ndim == 1 else (row[:, 0], row[:, 1].exp())
            for name, row in guide.parameters(keys, guide.rows(keys, places)).items()
        }

    def with_users(self, keys: Keys, hypers: list[Values], marginals: list[Marginals]) -> Self:
        rows = {}
        for name, (mean, sd) in marginals[0].items():
            if sd is None:
                prior = self.model.priors.rate(name, keys[self.system.sites[name].space], hypers[0])
                rows[name] = logit(mean) - logit(prior)
            else:
                rows[name] = torch.stack([mean, sd.clamp_min(1e-6).log()], 1)
        return replace(self, fitted=replace(self.fitted, hyper=hypers[0])).with_rows(keys, rows)

    def with_rows(self, keys: Keys, rows: Values) -> Self:
        """With some rows of the guide's tables replaced or added."""
        merged, (tables,) = self._merged(keys, [self.fitted.tables], [rows])
        return replace(self, keys=merged, fitted=replace(self.fitted, keys=merged, tables=tables))

    def states(self) -> list[Values]:
        return [self.fitted.state()]


@dataclass(frozen=True, eq=False)
class Draws(Posterior):
    """The kept states of some Gibbs chains, one chain after another.

    A user who was folded in has, given each draw, a mean and a `SITE/spread` for each weight, and a
    probability for each selection. Everyone else's spread is 0.
    """

    hyper: list[Values]
    tables: list[Values]  # in half or in single precision
    chains: int

    @classmethod
    def of(
        cls,
        model: Model,
        keys: Keys,
        rows: Observations,
        seed: int,
        states: list[Values],
        chains: int,
    ) -> Self:
        """From states that each hold the hyperparameters and the sites."""
        system, hyper, tables = model.system, [], []
        spreads = {f"{n}/spread": n for n, site in system.weights.items() if site.personal}
        zeros = {name: torch.zeros_like(states[0][site]) for name, site in spreads.items()}
        for state in states:
            own = {name: state.get(name, zero) for name, zero in zeros.items()}
            tables.append({name: state[name] for name in system.sites} | own)
            hyper.append({name: value for name, value in state.items() if name not in tables[-1]})
        keys = {space: keys[space] for space in system.spaces}
        return cls(model, keys, rows, seed, hyper, tables, chains)

    @property
    def hypers(self) -> list[Values]:
        return self.hyper

    def marginals(self, member: int, keys: Keys, places: Places) -> Marginals:
        priors, hyper, tables = self.model.priors, self.hyper[member], self.tables[member]
        found: Marginals = {}
        for name, site in self.system.sites.items():
            if site.space not in keys:
                continue
            place, codes = places[site.space], keys[site.space]
            if not site.width:
                found[name] = stored_or(tables[name], place, priors.rate(name, codes, hyper)), None
                continue
            loc, scale = priors.of_weights(site, codes, hyper)
            if site.personal:
                scale = stored_or(tables[f"{name}/spread"], place, scale)
            else:
                scale = scale * ~place[1][:, None]
            found[name] = stored_or(tables[name], place, loc), scale
        return found

    @cached_property
    def _stacked_tables(self) -> Values:
        """(members, keys, ...). Members' own tables become views of these, to hold one copy."""
        stacked = {}
        for name in self.system.sites:
            stacked[name] = torch.stack([tables[name] for tables in self.tables])
            for tables, view in zip(self.tables, stacked[name], strict=True):
                tables[name] = view
        return stacked

    def stacked_means(self, keys: Keys) -> Values:
        priors, places, hyper = self.model.priors, places_of(self.keys, keys), self.stacked_hyper
        means = dict(hyper)
        for name, site in self.system.sites.items():
            if site.space not in keys:
                continue
            (place, found), codes = places[site.space], keys[site.space]
            table = self._stacked_tables[name]
            if not table.shape[1]:
                table = table.new_zeros(len(table), 1, *table.shape[2:])
            mean = table[:, place].transpose(0, 1).float()
            if not found.all():
                if site.width:
                    prior = priors.of_weights(site, codes, hyper)[0]
                else:
                    prior = priors.rate(name, codes, hyper)
                mean = torch.where(like(found, mean), mean, prior)
            means[name] = mean
        return means

    def with_users(self, keys: Keys, hypers: list[Values], marginals: list[Marginals]) -> Self:
        rows = [
            {name: mean for name, (mean, _) in member.items()}
            | {f"{name}/spread": sd for name, (_, sd) in member.items() if sd is not None}
            for member in marginals
        ]
        merged, tables = self._merged(keys, self.tables, rows)
        return replace(self, keys=merged, hyper=hypers, tables=tables)

    def states(self) -> list[Values]:
        return [
            hyper | {n: x for n, x in tables.items() if not n.endswith("/spread") or x.any()}
            for hyper, tables in zip(self.hyper, self.tables, strict=True)
        ]


def _stacked(members: list[Values]) -> Values:
    if len(members) == 1:
        return {name: value[:, None] for name, value in members[0].items()}
    return {name: torch.stack([member[name] for member in members], 1) for name in members[0]}

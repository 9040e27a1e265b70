"""A finished fit's posterior: a guide after SVI, or draws after Gibbs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from bpfis.inference.addons.cold_items import with_cold_items
from bpfis.inference.svi.guide import Guide, Marginals, Places, places_of
from bpfis.model.generative import Model
from bpfis.model.likelihoods.likelihood import Uncertain
from bpfis.model.rng import keyed_uniform
from bpfis.model.sparse.batch import Keys
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import Sparse, find, like, run_means, take
from bpfis.model.system import System
from bpfis.model.terms.scoring import Values

if TYPE_CHECKING:
    from bpfis.inference.mcmc.log import Log


class Convergence(NamedTuple):
    """How far full chains have converged."""

    passed: dict[str, list[int]]  # by what was judged: how many have converged, and of how many
    predicts: bool  # whether the predictions have
    converged: bool  # and the selections too
    precise: bool  # longer chains would gain little


@dataclass(frozen=True, eq=False)
class Posterior(ABC):
    """An equal mixture of members: one guide, or many draws. A key it lacks has its prior."""

    model: Model
    keys: Keys
    rows: Observations  # the data, sorted by user
    seed: int
    # What the fit said of selections, as columns under `ORDER/`. It holds for its "users".
    tallies: Values = field(default_factory=dict, kw_only=True)
    # Of the chains that made it. A file of format version 1 has none.
    verdict: Convergence | None = field(default=None, kw_only=True)
    # For a study: the chains' sweeps, and the guide that they started from. They are not passed on
    # to any posterior that follows from this one.
    logs: list["Log"] = field(default_factory=list, init=False)
    starts: list["Posterior"] = field(default_factory=list, init=False)

    @property
    @abstractmethod
    def stacked_hyper(self) -> Values:
        """The members' hyperparameters, along dimension 1."""

    @abstractmethod
    def marginals(
        self, keys: Keys, members: Tensor | None = None, places: Places | None = None
    ) -> Marginals:
        """For the sites whose space is in `keys`, and for some members or (None) all."""

    @abstractmethod
    def with_users(self, keys: Keys, hyper: Values, marginals: Marginals) -> Self:
        """With the stacked hyperparameters, and some users' marginals, replaced."""

    @abstractmethod
    def states(self) -> list[Values]:
        """Each member's tensors, for saving."""

    @abstractmethod
    def with_tables(self, keys: Keys, change: Callable[[Values], Values]) -> Self:
        """Over other keys, with each set of its sites' tables changed to suit them."""

    @property
    def sampled(self) -> bool:
        """Whether it holds draws of chains, and not a guide."""
        return False

    def with_cold_items(self, counts: Tensor) -> Self:
        """With the items that have no rows in `counts` placed by their present features."""
        return self

    def untallied(self) -> Self:
        """Without any summary of selections that its fit kept."""
        return replace(self, tallies={})

    def _tallies_without(self, keys: Keys) -> Values:
        if not self.tallies or "users" not in keys:
            return self.tallies
        users = self.tallies["users"]
        return self.tallies | {"users": users[~torch.isin(users, keys["users"])]}

    def with_hypers(self, hypers: list[Values]) -> Self:
        return self.with_users({}, _stacked(hypers), {})

    @property
    def system(self) -> System:
        return self.model.system

    @property
    def design(self) -> Design:
        return self.model.design

    @property
    def members(self) -> int:
        return self.stacked_hyper["offset"].shape[1]

    @cached_property
    def hypers(self) -> list[Values]:
        return _unstacked(self.stacked_hyper)

    @cached_property
    def item_counts(self) -> Tensor:
        return self.design.item_counts(self.rows)

    def spread(self, count: int) -> list[int]:
        """Draws that show its spread: one for each member, or `count` of a guide."""
        return self.numbers if self.members > 1 else [*range(count)]

    def member(self, draw: int) -> int:
        # Stepping by a prime spreads a few consecutive draws over the whole chain.
        return draw * 7919 % self.members

    @cached_property
    def numbers(self) -> list[int]:
        """For each member, a draw that comes from it."""
        return sorted(range(self.members), key=self.member)

    @property
    def averaged(self) -> "Posterior":
        """The mixture whose members' means give this one's mean score."""
        return self

    def stacked_means(self, keys: Keys) -> Values:
        """The hyperparameters, and each site's mean, with `averaged`'s members in dimension 1."""
        means = {name: mean for name, (mean, _) in self.averaged.marginals(keys).items()}
        if attributes := self.design.attributes:
            means |= {
                n: attributes.centred(means[n])
                for n in ("feature", "personal_weight")
                if n in means
            }
        return self.averaged.stacked_hyper | means

    def means(self, keys: Keys) -> list[Values]:
        return _unstacked(self.stacked_means(keys))

    def draws(self, keys: Keys, draws: list[int], places: Places | None = None) -> Values:
        """Numbered draws, along dimension 1. A key's draw is the same in every batch."""
        device, members = self.design.device, None
        if self.members > 1:
            members = torch.tensor([self.member(draw) for draw in draws], device=device)
        values, numbers = _chosen(self.stacked_hyper, members), torch.tensor(draws, device=device)
        for name, (mean, sd) in self.marginals(keys, members, places).items():
            site, values[name] = self.system.sites[name], mean
            coordinates = (self.seed, name, keys[site.space], numbers, max(site.width, 1))
            if not site.width:
                values[name] = (keyed_uniform(*coordinates)[..., 0] < mean).float()
                values[name] = self.design.tied(values[name]) if name == "gate" else values[name]
            elif sd is not None:
                values[name] = mean.addcmul(sd, torch.special.ndtri(keyed_uniform(*coordinates)))
        return {name: x.expand(-1, len(draws), *x.shape[2:]) for name, x in values.items()}

    def draw(self, keys: Keys, draw: int) -> Values:
        return _unstacked(self.draws(keys, [draw]))[0]

    def parameters(self, rows: Observations) -> Uncertain:
        """The likelihood's own parameters, for some rows."""
        likelihood, found = self.system.likelihood, {}
        for name in likelihood.points:
            mean = self.stacked_hyper[name].expand(len(rows), -1)
            found[name] = mean, mean.new_zeros(()).expand_as(mean)
        for site, name in likelihood.parts.items():
            if site.space == "users":
                keys, place = rows.user.unique(return_inverse=True)
                entries = Sparse.pick(place, len(keys))
            else:
                entries = self.design.gated(rows)
                keys = torch.arange(entries.width, device=rows.user.device)
            (mean, spread), (loc, sd) = found[name], self.marginals({site.space: keys})[site.name]
            if sd is not None:
                spread = (spread.square() + entries.power(2) @ sd[..., 0].square()).sqrt()
            found[name] = mean + entries @ loc[..., 0], spread
        return found

    def sitting_variance(self, user: Tensor, time: Tensor | None = None) -> Tensor:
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

    def _merged(self, keys: Keys, old: Values, new: Values) -> tuple[Keys, Values]:
        """Copies of some tables, with the rows of `keys` replaced or added."""
        merged, tables = dict(self.keys), dict(old)
        spaces = {name: self.system.sites[name.partition("/")[0]].space for name in new}
        for space in set(spaces.values()):
            fresh = ~find(self.keys[space], keys[space])[1]
            merged[space], order = torch.cat([self.keys[space], keys[space][fresh]]), None
            joint = merged[space][max(len(self.keys[space]) - 1, 0) :]
            if not bool((joint.diff() > 0).all()):
                merged[space], order = merged[space].sort()
            place = torch.searchsorted(merged[space], keys[space])
            for name in (name for name in new if spaces[name] == space):
                changed = new[name].to(old[name].dtype)
                grown = torch.cat([old[name], changed[fresh]])
                grown = grown if order is None else grown.index_select(0, order)
                tables[name] = grown.index_copy_(0, place, changed)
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

    def with_guide(self, guide: Guide) -> Self:
        return replace(self, model=guide.model, keys=guide.keys, fitted=guide)

    def with_tables(self, keys: Keys, change: Callable[[Values], Values]) -> Self:
        guide = replace(self.fitted, keys=keys, tables=change(self.fitted.tables))
        return replace(self, keys=keys, fitted=guide)

    def with_cold_items(self, counts: Tensor) -> Self:
        return self.with_guide(with_cold_items(self.guide, counts))

    @cached_property
    def stacked_hyper(self) -> Values:
        return _stacked([self.fitted.hyper])

    def marginals(
        self, keys: Keys, members: Tensor | None = None, places: Places | None = None
    ) -> Marginals:
        rows = self.guide.parameters(keys, self.guide.rows(keys, places))
        rows |= {"gate": self.design.tied(rows["gate"])} if "gate" in rows else {}
        return {
            name: (row[:, :1], row[:, 1:].exp()) if row.ndim > 1 else (row.sigmoid()[:, None], None)
            for name, row in rows.items()
        }

    def with_users(self, keys: Keys, hyper: Values, marginals: Marginals) -> Self:
        guide = replace(self.guide, hyper=_unstacked(hyper)[0])
        return replace(self, fitted=guide).with_rows(keys, guide.rows_for(keys, marginals))

    def with_rows(self, keys: Keys, rows: Values) -> Self:
        """With some rows of the guide's tables replaced or added."""
        merged, tables = self._merged(keys, self.fitted.tables, rows)
        fitted = replace(self.fitted, keys=merged, tables=tables)
        return replace(self, keys=merged, fitted=fitted, tallies=self._tallies_without(keys))

    def states(self) -> list[Values]:
        return [self.fitted.state()]


@dataclass(frozen=True, eq=False)
class Draws(Posterior):
    """The kept states of some Gibbs chains, one chain after another along dimension 1.

    A user who was folded in has, given each draw, a mean and a `SITE/spread` for each weight, and a
    probability for each selection. Everyone else's spread is 0.
    """

    hyper: Values
    tables: Values  # in half or in single precision
    chains: int
    # The tables and the offset, averaged over every sweep of a few stretches of the chains. A file
    # of format version 1 or 2 has none.
    averages: Values = field(default_factory=dict)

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
        """From states that each hold the hyperparameters and the sites. It empties them."""
        spreads = {name for state in states for name in state if name.endswith("/spread")}
        zeros = {n: torch.zeros_like(states[0][n.removesuffix("/spread")]) for n in sorted(spreads)}
        names = [*(zeros | states[0])]
        hyper = {
            n: torch.stack([x.pop(n) if n in x else zeros[n] for x in states], 1) for n in names
        }
        tables = {name: hyper.pop(name) for name in (*model.system.sites, *zeros)}
        keys = {space: keys[space] for space in model.system.spaces}
        return cls(model, keys, rows, seed, hyper, tables, chains)

    @property
    def stacked_hyper(self) -> Values:
        return self.hyper

    @property
    def sampled(self) -> bool:
        return True

    def with_tables(self, keys: Keys, change: Callable[[Values], Values]) -> Self:
        return replace(self, keys=keys, tables=change(self.tables), averages=change(self.averages))

    @cached_property
    def averaged(self) -> Posterior:
        if not (tables := dict(self.averages)):
            return self
        offset = tables.pop("offset").float()
        hyper = {name: run_means(x, offset.shape[1]) for name, x in self.hyper.items()}
        return replace(self, hyper=hyper | {"offset": offset}, tables=tables, averages={})

    def marginals(
        self, keys: Keys, members: Tensor | None = None, places: Places | None = None
    ) -> Marginals:
        priors, hyper, found = self.model.priors, _chosen(self.hyper, members), Marginals()
        places = places or places_of(self.keys, keys)
        for name, site in self.system.sites.items():
            if site.space not in keys:
                continue
            (place, known), codes = places[site.space], keys[site.space]
            mean, spread = _rows(self.tables[name], place, members), f"{name}/spread"
            sd = _rows(self.tables[spread], place, members) if spread in self.tables else None
            if not known.all():
                known = like(known, mean)
                if site.width:
                    prior, scale = priors.of_weights(site, codes, hyper)
                    sd = torch.where(known, 0 if sd is None else sd, scale)
                else:
                    prior = priors.rate(name, codes, hyper)
                mean = torch.where(known, mean, prior)
            found[name] = mean, sd
        return found

    def with_users(self, keys: Keys, hyper: Values, marginals: Marginals) -> Self:
        rows, old, tallies = {}, dict(self.tables), self._tallies_without(keys)
        for name, (mean, sd) in marginals.items():
            rows[name] = mean
            if sd is not None:
                rows[f"{name}/spread"] = sd
                old.setdefault(f"{name}/spread", old[name].new_zeros(()).expand_as(old[name]))
        merged, tables = self._merged(keys, old, rows)
        if averages := self.averages:
            means = {
                n: run_means(x, averages["offset"].shape[1]) for n, (x, _) in marginals.items()
            }
            averages = self._merged(keys, averages, means)[1]
        changed: dict[str, Any] = {
            "hyper": hyper,
            "tables": tables,
            "averages": averages,
            "tallies": tallies,
        }
        return replace(self, keys=merged, **changed)

    def at(self, position: int) -> Self:
        """One draw of each chain."""
        members = torch.arange(
            position, self.members, self.members // self.chains, device=self.design.device
        )
        hyper, tables = _chosen(self.hyper, members), _chosen(self.tables, members)
        return replace(self, hyper=hyper, tables=tables, averages={}, tallies={})

    def states(self) -> list[Values]:
        return _unstacked(self.hyper | self.tables)


def _rows(table: Tensor, place: Tensor, members: Tensor | None) -> Tensor:
    """table[place][:, members], in single precision, and in the order that copies less."""
    if not len(table):
        table = table.new_zeros(1, *table.shape[1:])
    if members is not None and len(members) * len(table) < len(place) * table.shape[1]:
        return take(table[:, members], place).float()
    table = take(table, place)
    return (table if members is None else table[:, members]).float()


def _chosen(stacked: Values, members: Tensor | None) -> Values:
    return {name: x if members is None else x[:, members] for name, x in stacked.items()}


def _stacked(members: list[Values]) -> Values:
    if len(members) == 1:
        return {name: value[:, None] for name, value in members[0].items()}
    return {name: torch.stack([member[name] for member in members], 1) for name in members[0]}


def _unstacked(stacked: Values) -> list[Values]:
    each = zip(*(value.unbind(1) for value in stacked.values()), strict=True)
    return [dict(zip(stacked, values, strict=True)) for values in each]

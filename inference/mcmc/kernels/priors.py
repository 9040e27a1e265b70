"""Kernels for the priors' scales and rates."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import eigh

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.selections import coin_decides
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.priors import (
    DENSITY_MEAN,
    MOST_DENSITY,
    normal_gamma,
    precision_prior,
    slope_precision,
    slopes_on_axes,
)
from bpfis.model.rng import bernoulli, beta, gamma, normal, uniform
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.scoring import SELECTIONS
from bpfis.model.terms.term import Site

DENSITY_STEPS = 6


@dataclass(frozen=True, eq=False)
class Scales(Kernel):
    """An exact draw of every field's mean and precision, from their Normal-Gamma conditional."""

    @property
    def updates(self) -> list[str]:
        return [f"{site.name}/{part}" for site in self._sites for part in ("scale", "loc")]

    @property
    def _sites(self) -> list[Site]:
        system = self.target.system
        return [
            x for x in system.weights.values() if not x.floor and x.name not in system.slab.fixed
        ]

    def __call__(self, state: State, step: Step) -> Move:
        system, drawn = self.target.system, {}
        for site in self._sites:
            name = site.name
            kind = name in system.slab.centred, precision_prior(system, site)[1]
            centre, strength, shape, rate = normal_gamma(*self._moments(state, site), *kind)
            scale = drawn[f"{name}/scale"] = (rate / gamma(shape, step.rng)).sqrt()
            drawn[f"{name}/loc"] = centre + normal(centre, step.rng) * scale * strength.rsqrt()
        return state.moved(drawn), None

    def _moments(self, state: State, site: Site) -> tuple[Tensor, Tensor, Tensor]:
        """Each field's count, sum and sum of squares of weights, less their profiles' part."""
        target, table, loc = self.target, state.values[site.name], state.values[f"{site.name}/loc"]
        if site.name in target.priors.design.profiles:
            table = table - target.of_profiles(state, site)
        if len(loc) == 1:
            sums = (x.sum(0, keepdim=True) for x in (table, table.square()))
            return torch.full_like(loc, len(table)), next(sums), next(sums)

        def members() -> Sparse:
            field = target.priors.fields(site, target.batch.keys[site.space])
            assert field is not None
            return Sparse.pick(field, len(loc)).T

        fields = target.once(("members", site.name), members)
        count = fields.lengths[:, None, None].to(loc).expand_as(loc)
        return count, fields @ table, fields @ table.square()


@dataclass(frozen=True, eq=False)
class ProfileSlopes(Kernel):
    """An exact draw of the regression of a table on who rated what, and then of its scales."""

    site: Site

    @property
    def updates(self) -> list[str]:
        return [f"{self.site.name}/slope", f"{self.site.name}/slope_scale"]

    def __call__(self, state: State, step: Step) -> Move:
        site, values, profiles = self.site, state.values, self.target.profiles(self.site)
        gram, axes = self.target.once(("axes", site.name), lambda: eigh(profiles.T @ profiles))
        products = (values[site.name] - values[f"{site.name}/loc"]).flatten(1).T @ profiles
        mean, variance = slopes_on_axes(site, gram, (products @ axes).T, values)
        slope = torch.tensordot(axes, mean + variance.sqrt() * normal(mean, step.rng), 1)
        shape, rate = slope_precision(slope.square())
        scale = (rate / gamma(shape, step.rng)).sqrt()
        return state.moved({f"{site.name}/slope": slope, f"{site.name}/slope_scale": scale}), None


@dataclass(frozen=True, eq=False)
class GateRates(Kernel):
    """An exact draw of the gates' rates from their Betas, and of the groups' shares."""

    @property
    def updates(self) -> list[str]:
        return ["gate/rate", "group_share", "membership"]

    def __call__(self, state: State, step: Step) -> Move:
        batch, priors = self.target.batch, self.target.priors
        gates = state.values["gate"][..., None]
        slots, drawn = priors.slots("gate"), {}
        of_slot, members = Sparse.pick(batch.keys["cells"] % slots, slots).T, torch.ones_like(gates)
        if state.grouping is not None:
            users, (group, fitted, _) = batch.keys["users"], state.grouping
            members, segment = batch.cell_user @ group, priors.design.segment
            free = group if segment is None else group[segment[users] < 0]
            sizes = gamma(free.sum(0, keepdim=True) + 1, step.rng)
            drawn["group_share"] = sizes / sizes.sum(-1, keepdim=True)
            drawn["membership"] = state.values["membership"].index_copy(0, users, fitted)
        counts = priors.rate_posterior("gate", of_slot @ (members * gates), of_slot @ members)
        return state.moved(drawn | {"gate/rate": beta(*counts, step.rng)}), None


@dataclass(frozen=True, eq=False)
class SetDensity(Kernel):
    """Random-walk steps on the density of one order's sets, given the rate of each.

    Sets with no rate of their own then get the prior's mean.
    """

    name: str

    @property
    def updates(self) -> list[str]:
        return [f"{self.name}/density", f"{self.name}/rate"]

    def __call__(self, state: State, step: Step) -> Move:
        rates, now = state.values[f"{self.name}/rate"][:-1], state.values[f"{self.name}/density"]
        inner = rates.double().clamp(1e-35, 1 - 1e-7)
        on, off, count = inner.log().sum(0), (-inner).log1p().sum(0), len(rates)

        def height(density: Tensor) -> Tensor:
            a, b = self.target.priors.used_prior(density.double())
            normaliser = a.lgamma() + b.lgamma() - (a + b).lgamma()
            found = a * on + b * off - count * normaliser - density / DENSITY_MEAN
            return found.masked_fill((density < 0) | (density > MOST_DENSITY), -torch.inf)

        here, accepted = height(now), []
        for _ in range(DENSITY_STEPS):
            new = now + 2 * (count + 1) ** -0.5 * normal(now, step.rng)
            accepted.append(uniform(now, step.rng).log() < (there := height(new)) - here)
            now, here = torch.where(accepted[-1], new, now), torch.where(accepted[-1], there, here)
        a, b = self.target.priors.used_prior(now)
        drawn = {f"{self.name}/density": now, f"{self.name}/rate": torch.cat([rates, a / (a + b)])}
        return state.moved(drawn), torch.cat(accepted).float().mean(0)


@dataclass(frozen=True, eq=False)
class CoinRates(Kernel):
    """An exact draw of the rates of one order's coins from their Betas.

    Coins that have no say tell nothing of the rate and would only slow the chain, so
    the rate is drawn without them and they are then drawn afresh.
    """

    order: int

    @property
    def updates(self) -> list[str]:
        return [f"{SELECTIONS[self.order]}/rate", SELECTIONS[self.order]]

    def __call__(self, state: State, step: Step) -> Move:
        target, name = self.target, SELECTIONS[self.order]
        coins, counted = state.values[name], coin_decides(target.scope(state), self.order)
        slots = target.priors.slots(name)
        slot = Sparse.pick(target.batch.keys[CELLS[self.order]] % slots, slots)
        counts = target.priors.rate_posterior(name, slot.T @ (coins * counted), slot.T @ counted)
        rate = beta(*counts, step.rng)
        coins = torch.where(counted > 0, coins, bernoulli(slot @ rate, step.rng))
        return state.moved({name: coins, f"{name}/rate": rate}), None

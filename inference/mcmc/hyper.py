"""Kernels for the noise, and for the priors' scales and rates."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import mul

import torch
from torch import Tensor
from torch.linalg import eigh
from torch.nn.functional import logsigmoid

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.slopes import coin_decides
from bpfis.model.likelihoods.tails import DEGREES
from bpfis.model.priors import (
    DENSITY_MEAN,
    MOST_DENSITY,
    normal_gamma,
    precision_prior,
    slope_precision,
    slopes_on_axes,
    used_prior,
)
from bpfis.model.rng import bernoulli, beta, gamma, logistic, normal, uniform
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.terms.scoring import SELECTIONS
from bpfis.model.terms.term import Site

LOGISTIC_WIDTH = 0.6  # about a standard Normal's
# The prior of a row's noise ends here, in standard deviations of the ratings. On ratings that the
# model fits exactly, the noise would otherwise fall until single precision gave way.
LEAST_NOISE = 0.01
DENSITY_STEPS = 6


@dataclass(frozen=True, eq=False)
class Noise:
    """A Metropolis step on the log of the ratings' noise: everyone's, or each user's own part.

    With n rows whose squared residuals, over the other part's variance, sum to S, the log-density
    of x is −n x − S exp(−2x) / 2 plus its Normal prior's. The proposal is a heavy-tailed fit to
    that, wherever the chain now is.
    """

    target: Target
    name: str

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, batch, old = self.target, self.target.batch, state.values[self.name]
        if step.tempering:
            return state, None
        response, precision = target.working(state, step)
        squares = (response - state.score).square_().mul_(precision)
        if site := target.system.weights.get(self.name):
            users = batch.entries("users").T
            squares, rows = (users @ squares)[..., None], users.lengths[:, None, None]
            loc, scale = target.prior(state, site)
        else:
            squares, rows = squares.sum(0, keepdim=True), torch.full_like(old, len(batch))
            loc, scale = (
                torch.zeros_like(old),
                torch.full_like(old, target.system.points[self.name]),
            )
        squares = squares.double() * (2 * old).exp()

        # Newton's method, from where it would end if the prior were conjugate.
        prior = scale**-2
        mode = ((squares + prior / 2 * (2 * loc).exp()) / (rows + prior / 2)).log() / 2
        for _ in range(3):
            scaled = squares * (-2 * mode).exp()
            curvature = 2 * scaled + prior
            mode = mode + (scaled - rows - (mode - loc) * prior) / curvature
        width = LOGISTIC_WIDTH * curvature.rsqrt()

        def importance(x: Tensor) -> Tensor:
            density = -rows * x - (squares * (-2 * x).exp() + prior * (x - loc) ** 2) / 2
            return density - logsigmoid((x - mode) / width) - logsigmoid((mode - x) / width)

        new = mode + width * logistic(old, step.rng)
        accepted = uniform(old, step.rng).log() < importance(new) - importance(old.double())
        least = self._least(state, step) + new - old
        accepted &= (least > math.log(LEAST_NOISE)) | (new > old)
        state = state.moved({self.name: torch.where(accepted, new.float(), old)})
        return state, accepted.float().mean(0).flatten()

    def _least(self, state: State, step: Step) -> Tensor:
        """The log of the lowest noise that each value bears on."""
        old = state.values[self.name]
        of_rows = self.target.parameters(state, step, given_weights=False)["log_noise"]
        if self.name == "log_noise":
            return of_rows.amin(0, keepdim=True)
        user = self.target.batch.entries("users").columns.long()[:, None].expand_as(of_rows)
        return torch.zeros_like(old[..., 0]).scatter_reduce_(0, user, of_rows, "amin")[..., None]


@dataclass(frozen=True, eq=False)
class RowWeights:
    """An exact draw of the Gamma weight on each row's precision that makes Student's t a Normal.

    It follows the latent values, if there are any, and notes `row_noise`: what each weight adds to
    the log of its row's noise.
    """

    target: Target

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        log_noise = self.target.parameters(state, step, given_weights=False)["log_noise"]
        standard = (self.target.response(state) - state.score).mul_((-log_noise).exp_())
        # A χ² of DEGREES + 1 is a squared Normal and twice DEGREES / 2 exponentials.
        product = reduce(mul, (1 - uniform(standard, step.rng) for _ in range(DEGREES // 2)))
        chi_square = normal(standard, step.rng).square_().sub_(product.log_(), alpha=2)
        inverse = standard.square_().add_(DEGREES).div_(chi_square.clamp_min_(1e-6))
        return state.moved({}, row_noise=inverse.log_().mul_(0.5)), None


@dataclass(frozen=True, eq=False)
class Scales:
    """An exact draw of every field's mean and precision, from their Normal-Gamma conditional."""

    target: Target

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        system, drawn = self.target.system, {}
        for name, site in system.weights.items():
            if site.floor:
                continue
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
class ProfileSlopes:
    """An exact draw of the regression of a table on who rated what, and then of its scales."""

    target: Target
    site: Site

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        site, values, profiles = self.site, state.values, self.target.profiles(self.site)
        gram, axes = self.target.once(("axes", site.name), lambda: eigh(profiles.T @ profiles))
        products = (values[site.name] - values[f"{site.name}/loc"]).flatten(1).T @ profiles
        mean, variance = slopes_on_axes(site, gram, (products @ axes).T, values)
        slope = torch.tensordot(axes, mean + variance.sqrt() * normal(mean, step.rng), 1)
        shape, rate = slope_precision(slope.square())
        scale = (rate / gamma(shape, step.rng)).sqrt()
        return state.moved({f"{site.name}/slope": slope, f"{site.name}/slope_scale": scale}), None


@dataclass(frozen=True, eq=False)
class GateRates:
    """An exact draw of the gates' rates from their Betas, and of the groups' shares."""

    target: Target

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        batch, priors, gates = (
            self.target.batch,
            self.target.priors,
            state.values["gate"][..., None],
        )
        slots, drawn = priors.slots("gate"), {}
        of_slot, members = Sparse.pick(batch.keys["cells"] % slots, slots).T, torch.ones_like(gates)
        if priors.groups > 1:
            users, group = batch.keys["users"], state.notes["group"]
            members, segment = batch.cell_user @ group, priors.design.segment
            free = group if segment is None else group[segment[users] < 0]
            sizes = gamma(free.sum(0, keepdim=True) + 1, step.rng)
            drawn["group_share"] = sizes / sizes.sum(-1, keepdim=True)
            fitted = state.notes["membership"]
            drawn["membership"] = state.values["membership"].index_copy(0, users, fitted)
        counts = priors.rate_posterior("gate", of_slot @ (members * gates), of_slot @ members)
        return state.moved(drawn | {"gate/rate": beta(*counts, step.rng)}), None


@dataclass(frozen=True, eq=False)
class SetDensity:
    """Random-walk steps on the density of one order's sets, given the rate of each.

    Sets with no rate of their own then get the prior's mean.
    """

    name: str

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor]:
        rates, now = state.values[f"{self.name}/rate"][:-1], state.values[f"{self.name}/density"]
        inner = rates.double().clamp(1e-35, 1 - 1e-7)
        on, off, count = inner.log().sum(0), (-inner).log1p().sum(0), len(rates)

        def height(density: Tensor) -> Tensor:
            a, b = used_prior(density.double())
            normaliser = a.lgamma() + b.lgamma() - (a + b).lgamma()
            found = a * on + b * off - count * normaliser - density / DENSITY_MEAN
            return found.masked_fill((density < 0) | (density > MOST_DENSITY), -torch.inf)

        here, accepted = height(now), []
        for _ in range(DENSITY_STEPS):
            new = now + 2 * (count + 1) ** -0.5 * normal(now, step.rng)
            accepted.append(uniform(now, step.rng).log() < (there := height(new)) - here)
            now, here = torch.where(accepted[-1], new, now), torch.where(accepted[-1], there, here)
        a, b = used_prior(now)
        drawn = {f"{self.name}/density": now, f"{self.name}/rate": torch.cat([rates, a / (a + b)])}
        return state.moved(drawn), torch.cat(accepted).float().mean(0)


@dataclass(frozen=True, eq=False)
class CoinRates:
    """An exact draw of the rates of one order's coins from their Betas.

    Coins that have no say tell nothing of the rate and would only slow the chain, so
    the rate is drawn without them and they are then drawn afresh.
    """

    target: Target
    order: int

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, name = self.target, SELECTIONS[self.order]
        coins, counted = state.values[name], coin_decides(target.scope(state), self.order)
        slots = target.priors.slots(name)
        slot = Sparse.pick(target.batch.keys[CELLS[self.order]] % slots, slots)
        counts = target.priors.rate_posterior(name, slot.T @ (coins * counted), slot.T @ counted)
        rate = beta(*counts, step.rng)
        coins = torch.where(counted > 0, coins, bernoulli(slot @ rate, step.rng))
        return state.moved({name: coins, f"{name}/rate": rate}), None

"""The priors of weights and selections, and the priors on those. SVI and Gibbs both use these.

Their parameters, the hyperparameters, are tensors by name. Like a site's values, each may have a
dimension of chains after the first.

| name                     | shape                         |
|--------------------------|-------------------------------|
| SITE/loc, SITE/scale     | (fields, width)               |
| SITE/slope               | (profile, width)              |
| SITE/slope_scale         | (1, width)                    |
| gate/rate                | (features or 1, groups)       |
| coin2/rate, coin3/rate   | (features² or 1,)             |
| used2/rate, used3/rate   | (sets + 1 or 1,)              |
| used2/density, …         | (1,)                          |
| group_share, membership  | (1, groups), (users, groups)  |
| offset, log_noise, …     | (1,)                          |
"""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bpfis.model.defaults import GATE_PRIOR, USED_PRIOR
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.design import Design
from bpfis.model.sparse.matrix import Sparse, find, like, take
from bpfis.model.sparse.sittings import WIDTHS
from bpfis.model.system import System
from bpfis.model.terms.scoring import SELECTIONS, USED, Values
from bpfis.model.terms.term import Site

# A learned rate has a Beta prior whose mean is the given pi, worth this many observations.
# Around 0.5 that is the uniform distribution.
RATE_STRENGTH = 2.0
# For each field and column of a table: precision ~ Gamma(SHAPE, RATE), and mean ~ Normal(0, 1 /
# (MEAN_STRENGTH precision)). That keeps a field of one feature from fitting its prior to itself.
SHAPE, RATE, MEAN_STRENGTH = 1.0, 0.02, 1.0
# RATE holds a column of five features to a scale of about 0.07, which is too much for a useless
# one. Gibbs gives the first of these rates instead to the sites that the slab calls shrunk, and the
# second to those of them that add to a row by themselves, since many useless ones add up.
SHRUNK_RATE, QUIET_RATE = 1e-3, 1e-5
# Among offers: the Beta priors of the share of users who attend to an attribute, and who use a pair
# of them. The second has no density, and so leaves room for a pair that everyone uses.
ATTENDANCE_PRIOR, ATTENDED_PAIR_PRIOR = (1.0, 1.0), (0.05, 1.0)
TYPICAL_ATTENDANCE = 0.8  # where the first starts
# Respondents who are made to differ more than they do need larger part-worths to choose as they
# did. So the scale of features' vectors is learned, and the prior of own weights' scales follows
# it. Here are its `ScalePrior`'s centre and strength, and a cap.
LOADING_PRIOR = (0.1, 2.0, 0.45)
# Sampling weights exist because kinds of people differ, and a rare kind must not be drawn towards
# the sample's majority. So a respondent's vector starts from this times the log of their weight.
WEIGHT_SLOPE = 4.0
# Where many pairs matter, that prior gives way: its counts are multiplied and divided by e^density.
# The density has an exponential prior with this mean, up to a cap.
DENSITY_MEAN, MOST_DENSITY = 1.0, 4.0
# Where a feature's rate starts under that slab, and the mean of the priors of groups' rates.
TYPICAL_RATE = 0.25
CONTEXT_RATE = 0.5  # of the gates that implicit feedback gives to the context
# By order: how many weights the prior of their scale is worth. Rows say little of pairs' scale.
SCALE_STRENGTH = {1: 4.0, 2: 40.0, 3: 40.0}
USED_ORDER = {name: order for order, name in USED.items()}


class ScalePrior(NamedTuple):
    """scale⁻² ~ Gamma(strength / 2, strength centre² / 2), given that scale ≥ floor."""

    floor: float
    centre: float
    strength: float

    @classmethod
    def of(cls, system: System, site: Site) -> "ScalePrior":
        """For one of `system.tastes`. Where everything is on, no gate needs a floor."""
        if not system.selects:
            return cls(0.0, site.scales[0], SCALE_STRENGTH[1])
        floor = site.floor * system.likelihood.floor_unit
        strength = SCALE_STRENGTH[ORDER[site.space] if system.slab.sparse else 1]
        return cls(floor, max(floor, site.scales[0]), strength)


@dataclass(frozen=True, eq=False)
class Priors:
    design: Design
    pi1: Tensor  # (1,) or (features,)
    pi2: float
    learn_rates: str | None = None  # "overall", "feature", or "gates" for `rate_prior` alone
    groups: int = 1
    pair_rate: float | None = None  # how often an allowed set is used; None learns it for each
    # By order: the sorted keys of the sets with a rate of their own. All others share a last one.
    sets: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    # The personal slab's scales stay as they are. A file of format version 2 has them below the
    # floors, and one for each feature.
    holds_scales: bool = False
    rate_prior: tuple[float, float] = GATE_PRIOR
    pair_rate_prior: tuple[float, float] = USED_PRIOR

    def start(self, system: System) -> Values:
        """The hyperparameters at which a fit begins, for a response of unit scale."""
        design, zero = self.design, self.pi1.new_zeros(1)
        hyper = {name: zero.clone() for name in ("offset", *system.points)}
        for name, site in system.weights.items():
            column = design.fields(site.space)
            fields = int(column.max()) + 1 if column is not None and len(column) else 1
            if design.sittings and site.space == "sittings":
                fields = len(design.sittings.seconds)
            weight, embedding = system.likelihood.starting_scales.get(name, site.scales)
            scale = zero.new_tensor([weight] * site.scalar + [embedding] * site.k).repeat(fields, 1)
            if site.floor:
                centre = ScalePrior.of(system, site).centre
                scale = zero.new_full((len(self.columns(site)[0]), 1), centre)
            hyper |= {f"{name}/loc": torch.zeros_like(scale), f"{name}/scale": scale}
            if name in design.profiles:
                hyper[f"{name}/slope"] = zero.new_zeros(design.profiles[name].shape[1], site.width)
                hyper[f"{name}/slope_scale"] = scale / 2
                if design.attributes:
                    hyper[f"{name}/slope"][:, 1:2] = WEIGHT_SLOPE
        for name in (SELECTIONS[order] for order in system.orders):
            slots = self.slots(name) if name in system.selections else 1
            hyper[f"{name}/rate"] = zero.new_full((slots,), self.pi2)
        for name in (USED[order] for order in system.used_orders):
            rate = self.pair_rate or self.pair_rate_prior[0] / sum(self.pair_rate_prior)
            hyper[f"{name}/rate"] = zero.new_full((self.slots(name),), rate)
            hyper[f"{name}/density"] = zero.clone()
        grouped, share = self.groups > 1, zero.new_full((1, self.groups), 1 / self.groups)
        gates = self.pi1[:, None].expand(self.slots("gate"), self.groups).clone()
        gates = design.attributes.rates(gates) if design.attributes else gates
        membership = share.repeat(design.users if grouped else 0, 1)
        return hyper | {"gate/rate": gates, "group_share": share, "membership": membership}

    @cached_property
    def _source_columns(self) -> int:
        return int(self.design.gated_field.max()) + 1

    def columns(self, site: Site) -> tuple[Tensor, int]:
        """For each scale of a site of tastes, the source column that shares it; and their number.

        All pairs share one scale, and so do all triples; but those with a context have their own.
        """
        column = self.design.gated_field
        if site.space == "cells" and len(column):
            return column, self._source_columns
        scales = 1 + bool(self.design.crossed)
        return torch.arange(scales, device=column.device), scales

    def fields(self, site: Site, keys: Tensor) -> Tensor | None:
        """Each key's row of the site's hyperparameters; None where there is only one."""
        if site.floor and site.space == "cells":
            return keys % max(self.design.features, 1)
        if site.floor and self.design.crossed:
            return self.design.has_context(keys).long()
        if site.space == "sittings":
            return keys % WIDTHS
        field = self.design.fields(site.space)
        return None if field is None else take(field, keys)

    def of_weights(self, site: Site, keys: Tensor, hyper: Values) -> tuple[Tensor, Tensor]:
        """The mean and the scale of some rows of a table: (keys, ..., width)."""
        loc, scale = hyper[f"{site.name}/loc"], hyper[f"{site.name}/scale"]
        field = self.fields(site, keys)
        if field is not None:
            return take(loc, field), take(scale, field)
        shape = (len(keys), *loc.shape[1:])
        return (loc + self.of_profiles(site, keys, hyper)).expand(shape), scale.expand(shape)

    def of_profiles(self, site: Site, keys: Tensor, hyper: Values) -> Tensor | float:
        """The part of each row's prior mean that follows from who rated what."""
        if (profiles := self.design.profiles.get(site.name)) is None:
            return 0.0
        return torch.tensordot(take(profiles, keys % len(profiles)), hyper[f"{site.name}/slope"], 1)

    def slope_evidence(self, site: Site, keys: Tensor, table: Tensor, hyper: Values) -> Tensor:
        """The profiles' Gram matrix, beside their products with a table's rows less its mean."""
        profiles = take(self.design.profiles[site.name], keys)
        deviations = (table - hyper[f"{site.name}/loc"]).flatten(1)
        return profiles.T @ torch.cat([profiles, deviations], 1)

    def rate(self, name: str, keys: Tensor, hyper: Values) -> Tensor:
        """The prior probability of some gates or coins: (keys, ...), or (1, ...) if shared."""
        rate = hyper[f"{name}/rate"]
        if len(rate) > 1:
            rate = take(rate, self.slot(name, keys) if name in USED_ORDER else keys % len(rate))
        if name != "gate":
            return rate
        if self.groups == 1:
            return rate[..., 0]
        return (rate * self.membership(keys // self.design.features, hyper)).sum(-1)

    def group_prior(self, users: Tensor, hyper: Values) -> Tensor:
        """(users, ..., groups): the probability of each group, before seeing any rows."""
        share = hyper["group_share"]
        share = share.expand(len(users), *share.shape[1:])
        if self.design.segment is None:
            return share
        segment = like(torch.where(users < 0, -1, self.design.segment[users]), share)
        known = segment == torch.arange(self.groups, device=users.device)
        return torch.where(segment < 0, share, known.float())

    def membership(self, users: Tensor, hyper: Values) -> Tensor:
        """`group_prior`, but for the users whose group has been fitted."""
        prior, fitted = self.group_prior(users, hyper), hyper["membership"]
        if not len(fitted):
            return prior
        known = (users >= 0) & (users < len(fitted))
        return torch.where(like(known, prior), fitted[users * known], prior)

    def learns(self, name: str) -> bool:
        """Whether the rates of a site of selections are learned."""
        if name in USED_ORDER:
            return self.pair_rate is None
        if name == "gate":
            return self.learn_rates is not None or self.groups > 1
        return self.learn_rates in ("overall", "feature")

    def beta_rates(self, system: System) -> list[str]:
        """The sites of features and of pairs whose rates are learned, and shared by all users."""
        names = ("gate", "used2") if self.groups == 1 else ("used2",)
        return [name for name in names if name in system.selections and self.learns(name)]

    def held(self, name: str, rates: Tensor) -> Tensor:
        """Learned rates, but for a context's gates, which have no evidence but their few pairs'."""
        if name == "gate" and len(rates) > 1:
            rates[len(rates) - self.design.crossed :] = CONTEXT_RATE
        return rates

    def slots(self, name: str) -> int:
        """How many rates a site has when they are learned."""
        features = max(self.design.features, 1)
        if name in USED_ORDER:
            return len(self.sets.get(USED_ORDER[name], ())) + 1
        if name == "gate":
            by_feature = (
                self.learn_rates in ("feature", "gates") or len(self.pi1) > 1 or self.groups > 1
            )
            return features if by_feature or self.design.attributes else 1
        return features**2 if self.learn_rates == "feature" and name == "coin2" else 1

    def slot(self, name: str, keys: Tensor) -> Tensor:
        """Which of those rates is each cell's, or each set's."""
        if (order := USED_ORDER.get(name)) not in self.sets:
            return keys % self.slots(name)
        size = max(self.design.features, 1) ** order
        if size < len(keys):  # many users' cells share a few sets, so each is searched for once
            return take(self.slot(name, torch.arange(size, device=keys.device)), keys % size)
        place, known = find(self.sets[order], keys % size)
        return place.masked_fill_(~known, len(self.sets[order]))

    def rate_posterior(self, name: str, on: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """The Beta posterior of each rate, when `on` of its `count` selections are on.

        For sets it is at a density of 0, where SVI leaves it.
        """
        if name in USED_ORDER or (name == "gate" and self.learn_rates == "gates"):
            first, second = self.rate_prior if name == "gate" else self.pair_rate_prior
            if self.design.attributes:
                first, second = ATTENDANCE_PRIOR if name == "gate" else ATTENDED_PAIR_PRIOR
            elif name == "gate" and self.design.reluctance is not None:
                count = count + like(self.design.reluctance, on)
            return on + first, count - on + second
        mean = like(self.pi1, on) if name == "gate" else self.pi2
        return on + RATE_STRENGTH * mean, count - on + RATE_STRENGTH * (1 - mean)

    def used_prior(self, density: Tensor) -> tuple[Tensor, Tensor]:
        """The counts of the Beta prior of each set's rate."""
        on, off = self.pair_rate_prior
        return on * density.exp(), off * (-density).exp()

    def field_sums(self, site: Site, keys: Tensor, table: Tensor, fields: int) -> Tensor:
        """(fields, ...): the sum of a table's rows in each field."""
        field = self.fields(site, keys)
        if field is None or fields == 1:
            return table.sum(0, keepdim=True)
        return Sparse.pick(field, fields).T @ table


def slope_posterior(site: Site, evidence: Tensor, hyper: Values) -> tuple[Tensor, Tensor, Tensor]:
    """The Normal posterior of the slopes on profiles, each column of which has a prior scale.

    Returns the axes (profile, profile) along which they are independent, and on those axes their
    mean and variance, (profile, ..., width) each.
    """
    gram, axes = torch.linalg.eigh(evidence[:, : len(evidence)])
    return axes, *slopes_on_axes(site, gram, axes.T @ evidence[:, len(evidence) :], hyper)


def slopes_on_axes(
    site: Site, gram: Tensor, products: Tensor, hyper: Values
) -> tuple[Tensor, Tensor]:
    """`slope_posterior`, from evidence that is already on those axes."""
    slope = hyper[f"{site.name}/slope"]
    noise, prior = (hyper[f"{site.name}/{part}"] ** -2 for part in ("scale", "slope_scale"))
    variance = 1 / (like(gram.clamp_min(0), slope) * noise + prior)
    return products.reshape(slope.shape) * noise * variance, variance


def slope_precision(squares: Tensor) -> tuple[Tensor, Tensor]:
    """The shape and the rate of the Gamma posterior of each column's precision."""
    total = squares.sum(0, keepdim=True)
    return torch.full_like(total, SHAPE + len(squares) / 2), SHRUNK_RATE + total / 2


def normal_gamma(
    count: Tensor, total: Tensor, squares: Tensor, centred: bool, rate: float | None = None
) -> tuple[Tensor, ...]:
    """The posterior of a prior's mean and precision, from the moments of its weights.

    Returns the mean's centre and strength, and the shape and the rate of the precision.
    """
    strength = count + (torch.inf if centred else MEAN_STRENGTH)
    spread = (squares - total.square() / strength).clamp_min(0)
    return total / strength, strength, SHAPE + count / 2, (rate or RATE) + spread / 2


def precision_prior(system: System, site: Site, slopes: bool = False) -> tuple[float, float]:
    """The shape and the rate that chains give the precision of a site, or of its slopes."""
    if not slopes and site.name not in system.slab.shrunk:
        return SHAPE, RATE
    return SHAPE, SHRUNK_RATE if site.k else QUIET_RATE


def logit(rate: Tensor) -> Tensor:
    """Finite even for a rate of 0 or 1."""
    return rate.logit(eps=1e-7)

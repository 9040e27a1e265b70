"""Learning what users share under the personal slab: population effects, rates and scales."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.schedule import Colour
from bpfis.model.priors import POOL_RATE, POOL_STRENGTH, logit
from bpfis.model.rng import gamma, normal, uniform
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import Sparse, dots, take
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site

# Random-walk steps on each feature's log-scale and log-odds in one sweep, and their usual sizes.
WALK, STRIDES = 4, (0.25, 0.8)


class Quadratic(NamedTuple):
    """What a cell's log-likelihood gains by being on with weight a: c + b a − h a² / 2."""

    c: Tensor
    b: Tensor
    h: Tensor

    def at(self, weight: Tensor) -> Tensor:
        return self.c + weight * (self.b - self.h * weight / 2)

    def posterior(self, loc: Tensor | float, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Under a Normal prior: the weight's mean and precision; the gain with it summed out."""
        prior = scale**-2
        precision = self.h + prior
        mean = (self.b + prior * loc) / precision
        evidence = self.c + (precision * mean**2 - prior * loc**2 - (precision / prior).log()) / 2
        return mean, precision, evidence


def _features(target: Target, colour: Colour) -> tuple[Tensor, Sparse]:
    """A colour's features, and a (cells, features) matrix."""

    def compute() -> tuple[Tensor, Sparse]:
        cells = target.batch.keys["cells"][target.schedule("cells").order[colour.keys]]
        features, feature = (cells % target.batch.features).unique(return_inverse=True)
        return features, Sparse.pick(feature, len(features))

    return target.once(("features of", colour.number), compute)


def population_shift(
    target: Target, colour: Colour, gradient: Tensor, curvature: Tensor, values: Values, step: Step
) -> tuple[Tensor, Values]:
    """An exact draw of the population effects of a colour's features, with own weights summed out.

    Given those weights it would barely move, since a change in it can be taken up by all of them.
    The gradient and the curvature are each cell's. Returns each cell's shift, and the new table.
    """
    features, of_cells = _features(target, colour)
    site, table = target.system.weights["population"], values["population"]
    loc, scale = (part[..., 0] for part in target.priors.of_weights(site, features, values))
    place = torch.searchsorted(target.batch.keys["features"], features)
    precision = of_cells.T @ curvature + scale**-2
    shift = (of_cells.T @ gradient + (loc - table[place, :, 0]) / scale**2) / precision
    shift = shift + normal(shift, step.rng) * precision.rsqrt()
    return of_cells @ shift, {"population": table.index_add(0, place, shift[..., None])}


def feature_priors(
    target: Target,
    site: Site,
    colour: Colour,
    fit: Quadratic,
    odds: Tensor,
    hyper: Values,
    step: Step,
) -> tuple[Tensor, Tensor, Values]:
    """Metropolis steps on the scales and rates of a colour's features, with cells summed out.

    Those cells share no row, so the likelihood is Π (1 − π + π exp(evidence)). Given the cells
    instead, both would barely move, since most cells only echo them. Returns each cell's new scale
    and log-odds, and the hyperparameters that changed.
    """
    name, rng = site.name, step.rng
    learns_rate = target.priors.pools_rates and target.system.selects

    features, of_cells = _features(target, colour)
    column = target.priors.design.gated_field[features]
    pool, log_scale = (
        hyper[f"{name}/pool"][column, :, 0],
        hyper[f"{name}/scale"][features, :, 0].log(),
    )
    now = torch.stack([log_scale, torch.zeros_like(log_scale)])
    if learns_rate:
        now[1], mean = logit(hyper["gate/rate"][features, :, 0]), hyper["gate/pool"][column, :, 0]

    def density(point: Tensor) -> Tensor:
        gain = fit.posterior(0.0, (of_cells @ point[0]).exp())[2]
        of_prior = -POOL_STRENGTH * (point[0] + pool * (-2 * point[0]).exp() / 2)
        if learns_rate:
            of_prior += POOL_STRENGTH * (mean * point[1] + logsigmoid(-point[1]))
        if target.system.selects:
            log_odds = of_cells @ point[1] if learns_rate else odds
            gain = torch.logaddexp(logsigmoid(log_odds) + gain, logsigmoid(-log_odds))
        return of_prior + of_cells.T @ gain

    height, strides = density(now), now.new_tensor(STRIDES)[:, None, None]
    for _ in range(WALK):
        # Features differ a hundredfold in their rows, so the strides are of many sizes.
        new = now + strides * normal(now, rng) * normal(height, rng).exp()
        accepted = uniform(height, rng).log() < (new_height := density(new)) - height
        now, height = torch.where(accepted, new, now), torch.where(accepted, new_height, height)
    drawn = {f"{name}/scale": now[0].exp()} | (
        {"gate/rate": now[1].sigmoid()} if learns_rate else {}
    )
    drawn = {part: hyper[part].index_copy(0, features, x[..., None]) for part, x in drawn.items()}
    return of_cells @ now[0].exp(), of_cells @ now[1] if learns_rate else odds, drawn


@dataclass(frozen=True, eq=False)
class SetScale:
    """The one scale of users' own weights for pairs, or for triples, by two moves.

    The first is its exact conditional given the weights that are on, which barely moves when they
    only echo it. The second rescales it together with every weight, proposing from the
    likelihood's Normal in the scale and accepting by the prior.
    """

    target: Target
    site: Site

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor]:
        target, name, rng = self.target, self.site.name, step.rng
        weight, order = state.values[name][..., 0], ORDER[self.site.space]
        old, pool = state.values[f"{name}/scale"][..., 0], state.values[f"{name}/pool"][..., 0]
        on = target.scope(state).selection(order) if target.system.selects else 1 + 0 * weight
        squares = POOL_STRENGTH * pool + (on * weight**2).sum(0)
        scale = (squares / 2 / gamma((POOL_STRENGTH + on.sum(0, keepdim=True)) / 2, rng)).sqrt()
        standard = weight / torch.where(on > 0, scale, old)

        slope = target.batch.entries(self.site.space) @ (on * standard)
        response, of_rows = target.working(state, step)
        residual, weighted = (response - state.score).addcmul_(slope, scale), slope * of_rows
        precision = dots(weighted, slope) + 1  # the 1 keeps it proper, and is undone below
        new = dots(weighted, residual) / precision + normal(scale, rng) * precision.rsqrt()

        def prior(x: Tensor) -> Tensor:
            return -(POOL_STRENGTH + 1) * x.log() - POOL_STRENGTH * pool / x**2 / 2 + x**2 / 2

        accepted = uniform(new, rng).log() < prior(new) - prior(scale)
        new = torch.where(accepted, new, scale)
        drawn = {name: (new * standard)[..., None], f"{name}/scale": new[..., None]}
        return state.moved(drawn, slope.mul_(new - scale).add_(state.score)), accepted[0].float()


@dataclass(frozen=True, eq=False)
class ColumnScales:
    """Each column's pool, stretched together with its features' scales and all their weights.

    Given the scales it would take a hundred sweeps to follow a useless column down. The root of a
    pool is half-Normal, and the score is linear in it, so a Normal draw is taken if it is above 0.
    """

    target: Target
    site: Site

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, name, values = self.target, self.site.name, state.values
        column = target.priors.pools(self.site)[0]
        of_cells, parts = target.once("columns", self._columns)
        weight, old = values[name][..., 0], values[f"{name}/pool"][..., 0].sqrt()
        active = weight * values["gate"] if target.system.selects else weight
        response, of_rows = target.working(state, step)
        residual, stretch = response - state.score, torch.ones_like(old)
        for number, (entries, root) in enumerate(zip(parts, old, strict=True)):
            slope = entries @ (active / root)
            precision = dots(weighted := of_rows * slope, slope) + 2 * POOL_RATE
            change = (dots(weighted, residual) - 2 * POOL_RATE * root) / precision
            change = change + normal(change, step.rng) * precision.rsqrt()
            change = change * (root + change > 0)
            residual.addcmul_(slope, change, value=-1)
            stretch[number] = 1 + change / root
        stretch = stretch[..., None]
        drawn = {
            name: values[name] * take(stretch, of_cells),
            f"{name}/scale": values[f"{name}/scale"] * stretch[column],
            f"{name}/pool": values[f"{name}/pool"] * stretch**2,
        }
        return state.moved(drawn, torch.sub(response, residual, out=residual)), None

    def _columns(self) -> tuple[Tensor, list[Sparse]]:
        """Each cell's column; and for each column, a (rows, cells) matrix of its entries."""
        batch, (column, count) = self.target.batch, self.target.priors.pools(self.site)
        of_cells, entries = column[batch.keys["cells"] % batch.features], batch.entries("cells")
        if count == 1:
            return of_cells, [entries]
        of_entries = take(of_cells, entries.columns)
        return of_cells, [entries.where(of_entries == number) for number in range(count)]

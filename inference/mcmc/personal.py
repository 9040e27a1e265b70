"""The kernel for users' own weights, which lie under their selections."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bpfis.inference.mcmc.personal_priors import Quadratic, feature_priors, population_shift
from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.schedule import Colour
from bpfis.inference.mcmc.slopes import heeded, selection_slope
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.priors import logit
from bpfis.model.rng import logistic, normal, uniform
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.scoring import SELECTIONS, Values
from bpfis.model.terms.term import Site

# Damped Newton steps towards a weight's mode, where the likelihood is not Normal.
NEWTON_STEPS, NEWTON_LIMIT = 2, 1.0


class _Rows(NamedTuple):
    """The rows of one colour's cells."""

    likelihood: Likelihood
    colour: Colour
    response: Tensor
    given: Values
    x: Tensor | None  # the product of the features' values; None if it is always 1
    others: Tensor | None  # what else a cell's being on adds to its rows

    def of_cells(self, table: Tensor) -> Tensor:
        return take(table, self.colour.key.columns)

    def change(self, weight: Tensor) -> Tensor:
        """What each cell adds to its rows when it is on, with this weight."""
        own = self.of_cells(weight) if self.x is None else self.of_cells(weight).mul_(self.x)
        return own if self.others is None else own.add_(self.others)

    def gain(self, off: Tensor, change: Tensor) -> Tensor:
        return self.colour.total @ self.likelihood.gain(self.response, off, change, **self.given)

    def _derivatives(self, score: Tensor) -> tuple[Tensor, Tensor]:
        b, h = self.likelihood.derivatives(self.response, score, **self.given)
        b, h = (b, h) if self.x is None else (b * self.x, h * self.x**2)
        return self.colour.total @ b, self.colour.total @ h

    def marginal(self, off: Tensor, active: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's gradient and curvature in a shift of its rows, with its weight summed out."""
        b, h = self._derivatives(
            off + self.of_cells(active) * self.change(torch.zeros_like(active))
        )
        absorbed = 1 + active * h * scale**2
        return b / absorbed, h / absorbed

    def quadratic(self, off: Tensor, loc: Tensor, scale: Tensor) -> Quadratic:
        """Fitted near the weight's mode. It depends on the other cells alone."""
        weight = loc
        for left in reversed(range(1 if self.likelihood.conjugate else NEWTON_STEPS + 1)):
            change = self.change(weight)
            b, h = self._derivatives(off + change)
            if left:
                step = (b + (loc - weight) / scale**2) / (h + scale**-2)
                weight = weight + step.clamp(-NEWTON_LIMIT, NEWTON_LIMIT)
        at_zero = b.addcmul(h, weight)
        return Quadratic(
            self.gain(off, change).addcmul_(weight, b + at_zero, value=-0.5), at_zero, h
        )


@dataclass(frozen=True, eq=False)
class SpikeAndSlab:
    """Each cell's selection with its own weight summed out, and then the weight.

    Given a Normal working response the draw is exact. Otherwise the quadratic is an approximation,
    which proposes the weight and serves as its pseudo-prior while it is off (Carlin and Chib), so
    the chain is still exact. Only its first step takes every proposal, since it could not leave a
    start far out in a tail. It notes `SITE/on`, a draw of the weight given that it is on,
    and `SITE/centre`, its conditional mean.

    With `learns`, each feature's population effect, rate and scale are drawn just before its cells.
    """

    target: Target
    site: Site
    learns: bool = False

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, site, rng = self.target, self.site, step.rng
        name, schedule = SELECTIONS[ORDER[site.space]], target.schedule(site.space)
        tossed = self.tossed
        corrects = not target.likelihood.conjugate and f"{site.name}/on" in state.notes
        cells = (take(part, schedule.order) for part in self.cells(state))
        weight, loc, scale, active, heeds, odds = cells
        without = state.moved({site.name: torch.zeros_like(state.values[site.name])})
        slope = selection_slope(target, without, ORDER[site.space]) if tossed else None
        likelihood, response = target.likelihood, target.response(state)
        if likelihood.conjugate:
            response, precision = target.working(state, step)
            likelihood, given = Normal(), {"precision": precision}
        else:
            given = target.given(state, step)
        response = take(response, schedule.row)
        given = {part: take(x, schedule.row) for part, x in given.items()}

        forced, on, score = active * (1 - heeds), active.clone(), state.score.clone()
        standard, needed = normal(weight, rng), logistic(weight, rng)
        evidence, accepted, learned = torch.zeros_like(on), torch.ones_like(on), Values()
        centre = torch.zeros_like(on)
        for colour in schedule.colours:
            keys, entries = colour.keys, colour.entries
            known = {part: value[entries] for part, value in given.items()}
            x = None if schedule.value is None else schedule.value[entries]
            others = slope(colour, on) if slope else None
            rows = _Rows(likelihood, colour, response[entries], known, x, others)
            before = rows.change(weight[keys])
            off = colour.of_rows(score).addcmul_(rows.of_cells(active[keys]), before, value=-1)
            if self.learns and "population" in state.values:
                marginal = rows.marginal(off, active[keys], scale[keys])
                shift, drawn = population_shift(
                    target, colour, *marginal, state.values | learned, step
                )
                off, learned = off.add_(rows._replace(others=None).change(shift)), learned | drawn
            fit = rows.quadratic(off, loc[keys], scale[keys])
            if self.learns:
                arguments = (target, site, colour, fit, odds[keys], state.values | learned, step)
                scale[keys], odds[keys], drawn = feature_priors(*arguments)
                learned |= drawn
            mean, precision, gain = fit.posterior(loc[keys], scale[keys])
            centre[keys] = mean
            new = mean.addcmul_(standard[keys], precision.rsqrt_())
            if corrects:
                old_error = rows.gain(off, before) - fit.at(weight[keys])
                new_error = rows.gain(off, rows.change(new)) - fit.at(new)
                moves = (active[keys] == 0) | (uniform(new, rng).log() < new_error - old_error)
                new, accepted[keys] = torch.where(moves, new, weight[keys]), moves
                gain += torch.where(moves, new_error, old_error)
            weight[keys], evidence[keys] = new, gain.mul_(heeds[keys])
            torch.gt(gain.add_(odds[keys]), needed[keys], out=on[keys])
            now = torch.addcmul(forced[keys], heeds[keys], on[keys], out=active[keys])
            score = colour.into_rows(score, off.addcmul_(rows.of_cells(now), rows.change(new)))

        kept = torch.where(active > 0, weight, loc + scale * normal(loc, rng))
        drawn = learned | {site.name: take(kept, schedule.rank)[..., None]}
        notes = {
            f"{site.name}/{part}": take(x, schedule.rank)[..., None]
            for part, x in (("on", weight), ("centre", centre))
        }
        if tossed:
            drawn[name] = take(on, schedule.rank)
            notes[f"{name}/evidence"] = take(evidence, schedule.rank)
        rate = None if target.likelihood.conjugate or not len(on) else accepted.mean(0)
        return state.moved(drawn, score, **notes), rate

    @property
    def tossed(self) -> bool:
        """Whether the cells have gates or coins of their own."""
        return SELECTIONS[ORDER[self.site.space]] in self.target.system.selections

    def cells(self, state: State) -> tuple[Tensor, ...]:
        """Each cell's weight, with its prior's mean and scale, and the state of its selection.

        That is whether it is on, whether its own gate or coin decides so, and their prior log-odds.
        """
        target, site, order = self.target, self.site, ORDER[self.site.space]
        prior = target.prior(state, site)
        weight, loc, scale = (part[..., 0] for part in (state.values[site.name], *prior))
        ones, zeros = (weight.new_full(weight.shape[1:], x).expand_as(weight) for x in (1, 0))
        scope = target.scope(state)
        active = scope.selection(order) if target.system.selects else ones
        if not self.tossed:
            return weight, loc, scale, active, zeros, zeros
        odds = logit(target.rates(state, SELECTIONS[order])).expand_as(weight)
        return weight, loc, scale, active, ones if order == 1 else heeded(scope, order), odds


def when_on(state: State) -> State:
    """The state, with each own weight as it would be were its cell on."""
    noted = (name for name in state.values if f"{name}/on" in state.notes)
    return state.moved({name: state.notes[f"{name}/on"] for name in noted})

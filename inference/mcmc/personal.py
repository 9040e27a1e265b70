"""The kernel for users' own weights, which lie under their selections."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.inference.mcmc.schedule import Colour
from bpfis.inference.mcmc.slopes import coin_decides, selection_slope
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.priors import logit
from bpfis.model.rng import bernoulli, logistic, normal, uniform
from bpfis.model.sparse.batch import ORDER
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.scoring import SELECTIONS, USED, Values
from bpfis.model.terms.term import Site

# Damped Newton steps towards a weight's mode, where the likelihood is not Normal.
NEWTON_STEPS, NEWTON_LIMIT = 2, 1.0


class Quadratic(NamedTuple):
    """What a cell's log-likelihood gains by being on with weight a: c + b a − h a² / 2."""

    c: Tensor
    b: Tensor
    h: Tensor

    def at(self, weight: Tensor) -> Tensor:
        return self.c + weight * (self.b - self.h * weight / 2)

    def posterior(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Under a Normal prior: the weight's mean and precision; the gain with it summed out."""
        prior = scale**-2
        precision = self.h + prior
        mean = (self.b + prior * loc) / precision
        evidence = self.c + (precision * mean**2 - prior * loc**2 - (precision / prior).log()) / 2
        return mean, precision, evidence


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

    A set that is on only if it is used is drawn with its coin and its use summed out, and they are
    then drawn given the outcome. The probability of its being on is noted as `SITE/probability`.
    """

    target: Target
    site: Site

    def __call__(self, state: State, step: Step) -> tuple[State, Tensor | None]:
        target, site, rng = self.target, self.site, step.rng
        schedule, has_switch = target.schedule(site.space), self.has_switch
        corrects = not target.likelihood.conjugate and f"{site.name}/on" in state.notes
        cells = (take(part, schedule.order) for part in self.cells(state))
        weight, loc, scale, active, optional, odds = cells
        without = state.moved({site.name: torch.zeros_like(state.values[site.name])})
        slope = (
            selection_slope(target, without, 1) if has_switch and site.space == "cells" else None
        )
        likelihood, response = target.likelihood, target.response(state)
        if likelihood.conjugate:
            response, precision = target.working(state, step)
            likelihood, given = Normal(), {"precision": precision}
        else:
            given = target.given(state, step)
        response = take(response, schedule.row)
        given = {part: take(x, schedule.row) for part, x in given.items()}

        forced, on, score = active * (1 - optional), active.clone(), state.score.clone()
        standard, needed = normal(weight, rng), logistic(weight, rng)
        evidence, accepted = torch.zeros_like(on), torch.ones_like(on)
        centre = torch.zeros_like(on)
        for colour in schedule.colours:
            keys, entries = colour.keys, colour.entries
            known = {part: value[entries] for part, value in given.items()}
            x = None if schedule.value is None else schedule.value[entries]
            others = slope(colour, on) if slope else None
            rows = _Rows(likelihood, colour, response[entries], known, x, others)
            before = rows.change(weight[keys])
            off = colour.of_rows(score).addcmul_(rows.of_cells(active[keys]), before, value=-1)
            fit = rows.quadratic(off, loc[keys], scale[keys])
            mean, precision, gain = fit.posterior(loc[keys], scale[keys])
            centre[keys] = mean
            new = mean.addcmul_(standard[keys], precision.rsqrt_())
            if corrects:
                old_error = rows.gain(off, before) - fit.at(weight[keys])
                new_error = rows.gain(off, rows.change(new)) - fit.at(new)
                moves = (active[keys] == 0) | (uniform(new, rng).log() < new_error - old_error)
                new, accepted[keys] = torch.where(moves, new, weight[keys]), moves
                gain += torch.where(moves, new_error, old_error)
            weight[keys], evidence[keys] = new, gain.mul_(optional[keys])
            torch.gt(gain.add_(odds[keys]), needed[keys], out=on[keys])
            now = torch.addcmul(forced[keys], optional[keys], on[keys], out=active[keys])
            score = colour.into_rows(score, off.addcmul_(rows.of_cells(now), rows.change(new)))

        kept = torch.where(active > 0, weight, loc + scale * normal(loc, rng))
        drawn = {site.name: take(kept, schedule.rank)[..., None]}
        notes = {
            f"{site.name}/{part}": take(x, schedule.rank)[..., None]
            for part, x in (("on", weight), ("centre", centre))
        }
        if has_switch:
            switches, noted = self.switches(
                state, take(on, schedule.rank), take(evidence, schedule.rank), rng
            )
            drawn, notes = drawn | switches, notes | noted
        rate = None if target.likelihood.conjugate or not len(on) else accepted.mean(0)
        return state.moved(drawn, score, **notes), rate

    @property
    def has_switch(self) -> bool:
        """Whether the cells have a selection of their own."""
        return any(x.space == self.site.space for x in self.target.system.selections.values())

    @property
    def sparse(self) -> bool:
        """Whether they are sets, of which only some are used."""
        return ORDER[self.site.space] in self.target.system.used_orders

    def allowed(self, state: State) -> Tensor:
        """(cells, chains): the probability that the heredity allows a set, given its gates."""
        target, order = self.target, ORDER[self.site.space]
        forced, optional = target.scope(state).allowed(order)
        if order not in target.system.coin_orders:
            return forced
        return forced.addcmul(optional, target.rates(state, SELECTIONS[order]))

    def switches(
        self, state: State, on: Tensor, evidence: Tensor, rng: torch.Generator
    ) -> tuple[Values, Values]:
        """The selections' new values and their notes, from the outcome of each cell's draw."""
        target, order = self.target, ORDER[self.site.space]
        coin = SELECTIONS[order]
        if not self.sparse:
            return {coin: on}, {f"{coin}/evidence": evidence}
        used, allowed, rate = USED[order], self.allowed(state), target.rates(state, USED[order])
        prior, excess = rate * allowed, evidence.clamp(-15, 60).expm1_()
        on = on * allowed.sign()
        drawn = {used: on.maximum(bernoulli((rate - prior) / (1 - prior).clamp_min_(1e-7), rng))}
        notes = {f"{used}/evidence": (allowed * excess).log1p_()}
        notes[f"{self.site.name}/probability"] = prior * (1 + excess) / (1 + prior * excess)
        if order in target.system.coin_orders:
            asked = target.scope(state).allowed(order)[1]
            free = bernoulli(target.rates(state, coin).expand_as(on), rng)
            drawn[coin] = free.lerp_(on, asked * drawn[used])
            notes[f"{coin}/evidence"] = (rate * excess).log1p_().mul_(asked)
        return drawn, notes

    def cells(self, state: State) -> tuple[Tensor, ...]:
        """Each cell's weight, with its prior's mean and scale, and the state of its selection.

        That is whether it is on, whether its own switch decides, and that one's prior log-odds.
        """
        target, site, order = self.target, self.site, ORDER[self.site.space]
        prior = target.prior(state, site)
        weight, loc, scale = (part[..., 0] for part in (state.values[site.name], *prior))
        ones, zeros = (weight.new_full(weight.shape[1:], x).expand_as(weight) for x in (1, 0))
        scope = target.scope(state)
        active = scope.selection(order) if target.system.selects else ones
        if not self.has_switch:
            return weight, loc, scale, active, zeros, zeros
        if self.sparse:
            allowed = self.allowed(state)
            odds = logit(target.rates(state, USED[order]) * allowed)
            return weight, loc, scale, active, allowed.sign(), odds
        odds = logit(target.rates(state, SELECTIONS[order])).expand_as(weight)
        return weight, loc, scale, active, ones if order == 1 else coin_decides(scope, order), odds


def when_on(state: State) -> State:
    """The state, with each own weight as it would be were its cell on."""
    noted = (name for name in state.values if f"{name}/on" in state.notes)
    return state.moved({name: state.notes[f"{name}/on"] for name in noted})

"""The kernel of gates and coins over shared weights, as under the embedding slab."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul

import torch
from torch import Tensor

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.kernels.schedule import Colour, schedule_of
from bpfis.inference.mcmc.state import State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.model.priors import logit
from bpfis.model.rng import logistic
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import SELECTIONS, Scope


@dataclass(frozen=True, eq=False)
class Switches(Kernel):
    """An exact draw of the gates, or of the coins of one order, under any likelihood.

    Each is on with log-odds `logit(rate)`, plus what its rows' log-likelihood gains by that.
    """

    order: int

    @property
    def updates(self) -> list[str]:
        return [SELECTIONS[self.order]]

    def __call__(self, state: State, step: Step) -> Move:
        target, name = self.target, SELECTIONS[self.order]
        slope, given = selection_slope(target, state, self.order), target.parameters(state, step)
        schedule, score = schedule_of(target, CELLS[self.order]), state.score.clone()
        on, was = (take(state.values[name], x) for x in (schedule.order, schedule.key))
        odds = take(logit(target.rates(state, name)).expand_as(on), schedule.order)
        needed, response = logistic(on, step.rng), take(target.response(state), schedule.row)
        given = {part: take(x.expand_as(score), schedule.row) for part, x in given.items()}
        for colour in schedule.colours:
            change, entries, keys = slope(colour, on), colour.entries, colour.keys
            off = take(score, schedule.row[entries]).addcmul_(was[entries], change, value=-1)
            known = {part: value[entries] for part, value in given.items()}
            odds[keys] += colour.total @ target.likelihood.gain(
                response[entries], off, change, **known
            )
            now = torch.gt(odds[keys], needed[keys], out=on[keys])
            score.index_copy_(0, schedule.row[entries], off.addcmul_(colour.key @ now, change))
        chance = mean = take(odds.sigmoid_(), schedule.rank)
        if self.order > 1:
            forced, optional = target.scope(state).allowed(self.order)
            chance = forced + optional * mean
        means, chances = {target.system.selections[name]: mean}, {self.order: chance}
        return state.moved(
            {name: take(on, schedule.rank)}, score, means=means, chances=chances
        ), None


def coin_decides(scope: Scope, order: int) -> Tensor:
    """(cells, chains): 1 where a set follows its coin, and 0 where the coin has no say."""
    return scope.if_used(scope.allowed(order)[1], order)


def selection_slope(target: Target, state: State, order: int) -> Callable[[Colour, Tensor], Tensor]:
    """(entries, chains): what a gate, or a coin of a higher order, adds to a row when it is on.

    It takes the gates in the schedule's order, because a pair's gain from one depends on the other.
    """
    scope, system, schedule = target.scope(state), target.system, schedule_of(target, CELLS[order])
    assert system.heredity is not None
    of_cells, of_entries = effects(system.terms, scope, order)
    direct = take(of_cells if order == 1 else of_cells * coin_decides(scope, order), schedule.key)
    if of_entries is not None:
        direct += take(of_entries, schedule.entry)
    if schedule.value is not None:
        direct *= schedule.value
    sets = []
    for higher in system.orders if order == 1 else ():
        cells = target.batch.cells[higher]
        links = target.once(
            ("links", higher), partial(schedule.links, cells.parents, cells.entries)
        )
        none, some, every = system.heredity.levels(scope.coin(higher))
        weight = scope.if_used(effects(system.terms, scope, higher)[0], higher)
        sets.append((links, weight * (some - none), weight * (every - some)))

    def slope(colour: Colour, gates: Tensor) -> Tensor:
        total = direct[colour.entries]
        for links, alone, together in sets:
            mine = links[colour.number]
            if not mine.entries.entries:
                continue
            others = [take(gates, other) for other in mine.others]
            first, last = take(alone, mine.cell), take(together, mine.cell)
            if len(others) == 1:
                jump = torch.lerp(first, last, others[0])
            else:
                jump = first * reduce(mul, [1 - on for on in others]) + last * reduce(mul, others)
            total = total + mine.entries @ jump
        return total

    return slope

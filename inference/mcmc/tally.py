"""The collector of what sweeps say about selections, and the columns of tables that follow."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bpfis.inference.averages import Average, error, mean
from bpfis.inference.columns import MOST_ERROR, Columns, Moments, cell_columns, moments
from bpfis.inference.mcmc.chain import Chain
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import take
from bpfis.model.system import System
from bpfis.model.terms.parts import mean_effects
from bpfis.model.terms.scoring import SELECTIONS, Scope


class Tally:
    """Conditional probabilities stand in for draws wherever they can."""

    def __init__(self, system: System, epsilon: float) -> None:
        self.system, self.epsilon, orders = system, epsilon, (1, *system.orders)
        self.moments = {order: Moments(*(Average() for _ in Moments._fields)) for order in orders}
        self.selections = {site: Average() for site in system.selections.values()}
        self.gates, self.membership = Average(), Average()  # the first is of their draws

    @property
    def judged(self) -> list[Average]:
        """Those whose errors are wanted."""
        return [self.moments[1].first, *(x.on for x in self.moments.values())]

    @property
    def averages(self) -> list[Average]:
        every = (x for of_order in self.moments.values() for x in of_order)
        return [*every, *self.selections.values(), self.gates, self.membership]

    def __call__(self, chain: Chain) -> None:
        system, state = self.system, chain.state
        scope = chain.target.scope(state.switched_on())
        resting = {
            x.space for x in system.sites.values() if x.personal and x.name not in chain.updated
        }
        for order, averages in self.moments.items():
            if CELLS[order] in resting:
                continue
            chance = state.chances.get(order)
            chance = scope.selection(order) if chance is None and system.selects else chance
            effect = mean_effects(system.terms, scope, order)
            found = moments(effect, 1.0 if chance is None else chance, self.epsilon)
            for average, x in zip(averages, found, strict=True):
                average.add(x)
        for site, average in self.selections.items():
            if site.space not in resting:
                average.add(state.means[site])
        if system.selects and not resting:
            self.gates.add(state.values["gate"])
        if state.grouping is not None:
            self.membership.add(state.grouping.membership)


def tables_of(tallies: Sequence[Tally], scope: Scope) -> dict[int, Columns]:
    """By order, from some chains' tallies. `scope` has the shared weights that they had."""
    system, batch, tables = tallies[0].system, scope.batch, dict[int, Columns]()
    for order in tallies[0].moments:
        each = Moments(*zip(*(tally.moments[order] for tally in tallies), strict=True))
        found, coin = Moments(*(mean(*x) for x in each)), None
        on, errors = found.on, error(*each.on)
        if order in system.coin_orders:
            coin = mean(*(x.selections[system.selections[SELECTIONS[order]]] for x in tallies))
        if order > 1 and system.heredity:
            rule = system.heredity
            members = batch.parents(order)
            coins = 0 if coin is None else coin
            parents = [take(tables[1]["probability"], member) for member in members]
            if order not in system.used_orders:
                # The rule at the smooth marginals, plus the dependence that the draws show, has far
                # less noise than the share of draws in which the set was on.
                drawn = [take(mean(*(x.gates for x in tallies)), member) for member in members]
                on = (on + rule.select(parents, coins) - rule.select(drawn, coins)).clamp(0, 1)
            if rule.none == rule.some == "off":
                on = torch.minimum(on, torch.stack(parents).amin(0))
        tables[order] = cell_columns(system, scope, order, on, coin, found) | {"mcse": errors}
        chains = [tally.moments[order] for tally in tallies]
        tables[order]["converged"] = (
            converged(chains, system) if order == 1 else errors <= MOST_ERROR
        )
    return tables


def converged(chains: Sequence[Moments[Average]], system: System) -> Tensor:
    on, first = error(*(x.on for x in chains)), error(*(x.first for x in chains))
    variance = mean(*(x.second for x in chains)) - mean(*(x.first for x in chains)) ** 2
    return on.maximum(first / system.likelihood.effect_unit(variance)) <= MOST_ERROR

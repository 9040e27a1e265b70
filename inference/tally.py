"""Running means of what sweeps say about selections, and the columns of tables that follow."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from bpfis.inference.mcmc.personal import when_on
from bpfis.inference.mcmc.sampler import State, Target
from bpfis.inference.mcmc.selections import probability
from bpfis.inference.nesting import nested, under
from bpfis.model.heredity import STRONG
from bpfis.model.sparse.batch import CELLS, Batch
from bpfis.model.sparse.matrix import take
from bpfis.model.system import System
from bpfis.model.terms.parts import effects, mean_effects
from bpfis.model.terms.scoring import SELECTIONS, Scope, Values

# By default an effect is negligible below this many standard deviations of the ratings, or this
# much log-odds for clicks and choices.
NEGLIGIBLE = 0.1
INTERVAL_Z = 1.645  # of a 90% interval
TINY = 1e-20
Columns = dict[str, Tensor]


@dataclass(eq=False)
class Tally:
    """Sums of tensors, each with chains in dimension 1, and how many terms each has."""

    sums: Values = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, seen: Values) -> None:
        for name, x in seen.items():
            self.sums[name] = self.sums[name].add_(x) if name in self.sums else x.float().clone()
            self.counts[name] = self.counts.get(name, 0) + 1

    def means(self) -> Values:
        return {name: total.mean(1) / self.counts[name] for name, total in self.sums.items()}

    def state(self) -> Values:
        return nested(sums=self.sums, counts={n: torch.tensor(x) for n, x in self.counts.items()})

    @classmethod
    def restored(cls, state: Values) -> "Tally":
        return cls(under("sums", state), {n: int(x) for n, x in under("counts", state).items()})


def observe(target: Target, state: State, epsilon: float, sets: bool = True) -> Values:
    """One sweep's terms. Conditional probabilities stand in for draws wherever they can."""
    system, scope, seen = target.system, target.scope(when_on(state)), {}
    for order in (1, *system.orders) if sets else (1,):
        name = SELECTIONS[order]
        on: Tensor | float = 1.0
        if name in system.selections:
            on = seen[name] = probability(target, state, name)
        if order > 1 and system.selects:
            forced, optional = scope.allowed(order)
            on, seen["drawn"] = forced + optional * on, state.values["gate"]
        if order in system.used_orders:
            on = state.notes[f"{system.tastes[order - 1].name}/probability"]
        seen |= nested(**{str(order): moments(system, scope, order, on, epsilon)})
    if "membership" in state.notes:
        seen["membership"] = state.notes["membership"]
    return seen


def moments(system: System, scope: Scope, order: int, on: Tensor | float, epsilon: float) -> Values:
    """(cells, chains): functions of each cell's effect, weighted by the chance that it is on."""
    effect = mean_effects(system.terms, scope, order)
    on = torch.full_like(effect, TINY).add_(on)  # so that a cell that is never on has an effect
    first = on * effect
    parts = {
        "on": on,
        "first": first,
        "second": first * effect,
        "up": effect.sign().mul_(on).relu_(),
    }
    parts["large"] = effect.abs().gt_(epsilon).mul_(on)
    return parts | {"population": effects(system.terms, scope, order, gated=False)[0]}


def tables_of(system: System, batch: Batch, mean: Values) -> dict[int, Columns]:
    """By order, from the means of what `observe` gave."""
    chance, rule = mean["1/on"], system.heredity or STRONG
    tables = {1: cell_columns(chance, None, under("1", mean))}
    del tables[1]["coin"]
    for order in system.orders:
        coin, members = mean.get(SELECTIONS[order]), batch.parents(order)
        parents, drawn = (
            [take(x, m) for m in members] for x in (chance, mean.get("drawn", chance))
        )
        # The rule at the smooth marginals, plus the dependence that the draws show, has far less
        # noise than the share of draws in which the set was on.
        coins = 0.0 if coin is None else coin
        dependence = mean[f"{order}/on"] - rule.select(drawn, coins)
        on = (rule.select(parents, coins) + dependence).clamp(0, 1)
        if order in system.used_orders:  # which follow their own rows far more than their parents
            on = mean[f"{order}/on"]
        if rule.none == rule.some == "off":
            on = torch.minimum(on, torch.stack(parents).amin(0))
        tables[order] = cell_columns(on, coin, under(str(order), mean))
    return tables


def cell_columns(on: Tensor, coin: Tensor | None, mean: Values) -> Columns:
    """A table, from each cell's probability and the means of its `moments`."""
    effect, up = mean["first"] / mean["on"], mean["up"] / mean["on"]
    half = INTERVAL_Z * (mean["second"] / mean["on"] - effect**2).clamp_min(0).sqrt()
    return {
        "probability": on,
        "coin": torch.full_like(on, torch.nan) if coin is None else coin,
        "effect": effect,
        "matters": on * mean["large"] / mean["on"],
        "lower": effect - half,
        "upper": effect + half,
        "sign": torch.where(effect > 0, up, 1 - up).clamp(0, 1),
        "population": mean["population"],
        "total": mean["population"] + on * effect,
    }


def add_counts(tables: dict[int, Columns], batch: Batch, expected_choices: Tensor | None) -> None:
    """Add each table's keys, and how many of the user's rows bear on each."""
    chosen = batch.response if batch.exposure is not None else None
    counted = torch.ones(len(batch), device=batch.item.columns.device) if chosen is None else chosen
    for order, table in tables.items():
        entries = batch.cells[order].entries.T
        pattern = entries if entries.values is None else entries.pattern
        table["key"], table["rows"] = batch.keys[CELLS[order]], (pattern @ counted).round().long()
        for name in table.keys() & {"probability", "matters", "coin"}:
            table[name] = table[name].clamp(max=1)  # against rounding
        if expected_choices is not None:
            table["expected"] = pattern @ expected_choices


def kept(system: System, batch: Batch, mean: Values) -> Values:
    """The tables as a posterior keeps them: `ORDER/COLUMN`, in half precision, for "users"."""
    tables = tables_of(system, batch, mean)
    add_counts(tables, batch, None)
    found = nested(**{str(order): table for order, table in tables.items()})
    found = {n: x.half() if x.is_floating_point() else x for n, x in found.items()}
    found = {name: x for name, x in found.items() if not name.endswith("/total")}
    if "membership" in mean:
        found |= {"membership/key": batch.keys["users"], "membership/chance": mean["membership"]}
    return found | {"users": batch.keys["users"]}

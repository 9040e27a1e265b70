"""The slope of the score in a site, derived from the terms' declarations.

A score is linear in each key of a site given the others, so a slope is all that a kernel needs to
know of the model. One is a function of a colour, and of the site's present values in the
schedule's order, because a pair's slope in one of its features depends on the other.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import mul

import torch
from torch import Tensor

from bpfis.inference.mcmc.sampler import State, Target
from bpfis.inference.mcmc.schedule import Colour, Links
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import take
from bpfis.model.system import System
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import Scope
from bpfis.model.terms.term import Lookup, Site, Sum

Slope = Callable[[Colour, Tensor], Tensor]


def entries_of(lookup: Lookup) -> str:
    """The name, for `Batch.entries`, of where a lookup's site meets the rows."""
    return lookup.source if lookup.site.space == "sides" else lookup.site.space


def uses(system: System, site: Site, entries: str) -> Iterator[tuple[Lookup, Sum]]:
    """Each lookup of a site, with what its term multiplies it by."""
    for term in system.terms:
        for mine, partners in ((term.left, term.right), (term.right, term.left)):
            yield from ((x, partners) for x in mine if x.site == site and entries_of(x) == entries)


def weight_slope(target: Target, state: State, sites: Sequence[Site], entries: str) -> Slope:
    """(entries, chains, width), for sites of one space whose tables stand side by side."""
    scope, pieces, first = target.scope(state), [], 0
    for site in sites:
        for lookup, partners in uses(target.system, site, entries):
            columns = slice(first + lookup.columns.start, first + lookup.columns.stop)
            pieces.append((columns, _through(target, scope, lookup, partners)))
        first += site.width

    def slope(colour: Colour, table: Tensor) -> Tensor:
        total = table.new_zeros(len(colour.key), *table.shape[1:])
        for columns, piece in pieces:
            total[..., columns] += piece(colour, table[..., columns])
        return total

    return slope


def _through(target: Target, scope: Scope, lookup: Lookup, partners: Sum) -> Slope:
    """What one lookup gives: x · selection · everything else that the weight is multiplied by."""
    schedule = target.schedule(entries_of(lookup))
    on = scope.selection(lookup.order) if scope.selects(lookup) else None
    if lookup.multiplies:
        links = _links(target, "features", lookup.order)

        def by_members(colour: Colour, table: Tensor) -> Tensor:
            mine, table = links[colour.number], table.contiguous()
            others = reduce(mul, (take(table, other) for other in mine.others))
            return mine.entries @ (
                others if on is None else others * take(on, mine.cell)[..., None]
            )

        return by_members

    strength, partner = schedule.value, scope.vector(partners) if partners else None
    if on is not None:
        cell = take(scope.batch.cells[lookup.order].entries.columns, schedule.entry)
        strength = take(on, cell) if strength is None else take(on, cell) * strength

    def direct(colour: Colour, table: Tensor) -> Tensor:
        slope = table.new_ones(()) if partner is None else colour.of_rows(partner)
        return slope if strength is None else slope * strength[colour.entries, :, None]

    return direct


def coin_decides(scope: Scope, order: int) -> Tensor:
    """(cells, chains): 1 where a set follows its coin, and 0 where the coin has no say."""
    return scope.if_used(scope.allowed(order)[1], order)


def jumps(system: System, scope: Scope, order: int) -> tuple[Tensor, Tensor]:
    """What each set gains from one of its features when the others are all off, and all on."""
    assert system.heredity is not None
    none, some, every = system.heredity.levels(scope.coin(order))
    weight = scope.if_used(effects(system.terms, scope, order)[0], order)
    return weight * (some - none), weight * (every - some)


def selection_slope(target: Target, state: State, order: int) -> Slope:
    """(entries, chains): what a gate, or a coin of a higher order, adds to a row when it is on."""
    scope, system, schedule = target.scope(state), target.system, target.schedule(CELLS[order])
    of_cells, of_entries = effects(system.terms, scope, order)
    direct = take(
        of_cells if order == 1 or not system.selects else of_cells * coin_decides(scope, order),
        schedule.key,
    )
    if of_entries is not None:
        direct += take(of_entries, schedule.entry)
    if schedule.value is not None:
        direct *= schedule.value

    orders = system.orders if order == 1 and system.heredity else ()
    sets = [(_links(target, "cells", higher), *jumps(system, scope, higher)) for higher in orders]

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


def _links(target: Target, space: str, order: int) -> list[Links]:
    def compute() -> list[Links]:
        cells = target.batch.cells[order]
        of_features = target.batch.members[order][:, cells.set_of]
        members = cells.parents if space == "cells" else of_features
        return target.schedule(space).links(members, cells.entries)

    return target.once(("links", space, order), compute)

"""The columns of tables of selections, from the moments of each cell's effect."""

from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from bpfis.model.sparse.batch import CELLS, Batch
from bpfis.model.sparse.matrix import sums_by, take
from bpfis.model.system import System
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import Scope

# By default an effect is negligible below this many standard deviations of the ratings, or this
# much log-odds for clicks and choices.
NEGLIGIBLE = 0.1
# A cell has converged if this bounds the Monte Carlo errors of its probability and of its mean
# effect, in the units of `Likelihood.floor_unit`. Of those with JUDGED_ROWS, such a share may fail.
# The others mostly repeat their feature's rate.
MOST_ERROR, TOLERATED, JUDGED_ROWS = 0.05, 0.05, 10
INTERVAL_Z = 1.645  # of a 90% interval
TINY = 1e-20
Columns = dict[str, Tensor]
T = TypeVar("T")


class Moments(NamedTuple, Generic[T]):
    """Functions of a cell's effect, each times the chance that it is on."""

    on: T
    first: T
    second: T
    up: T
    large: T


def moments(effect: Tensor, chance: Tensor | float, epsilon: float) -> Moments[Tensor]:
    on = torch.full_like(effect, TINY).add_(chance)  # so that a cell that is never on has an effect
    first, up = on * effect, effect.sign().mul_(on).relu_()
    return Moments(on, first, first * effect, up, effect.abs().gt_(epsilon).mul_(on))


def cell_columns(
    system: System,
    scope: Scope,
    order: int,
    on: Tensor,
    coin: Tensor | None,
    found: Moments[Tensor],
) -> Columns:
    """`own_columns`, beside the effects that the system gives to everyone."""
    population = effects(system.terms, scope, order, gated=False)[0].mean(1)
    coin = torch.full_like(on, torch.nan) if coin is None else coin.clamp(max=1)
    return own_columns(on, found, population) | ({"coin": coin} if order > 1 else {})


def own_columns(on: Tensor, found: Moments[Tensor], population: Tensor) -> Columns:
    """A table, from each cell's probability and the means of its `moments`."""
    effect, up, on = found.first / found.on, found.up / found.on, on.clamp(max=1)
    half = INTERVAL_Z * (found.second / found.on - effect**2).clamp_min(0).sqrt()
    return {
        "probability": on,
        "effect": effect,
        "matters": on * (found.large / found.on).clamp(max=1),
        "lower": effect - half,
        "upper": effect + half,
        "sign": torch.where(effect > 0, up, 1 - up).clamp(0, 1),
        "population": population,
        "total": population + on * effect,
    }


def add_counts(tables: dict[int, Columns], batch: Batch) -> None:
    """Add each table's keys, and how many of the user's rows bear on each."""
    for order, table in tables.items():
        table["key"], table["rows"] = batch.keys[CELLS[order]], rows_of(batch, order)


def compact(tables: dict[int, Columns]) -> Columns:
    """As a posterior keeps them: under `ORDER/`, in half precision, and without what follows."""
    columns = ((f"{order}/{n}", x) for order, table in tables.items() for n, x in table.items())
    return {n: halved(x) for n, x in columns if not n.endswith("/total")}


def halved(x: Tensor) -> Tensor:
    return x.half() if x.is_floating_point() else x


def rows_of(batch: Batch, order: int) -> Tensor:
    """(cells,): how many rows each has. Alternatives that were not chosen are none."""
    entries = batch.cells[order].entries
    if (attributes := batch.attributes) and order == 1:  # "none" only borrows the other features
        declines = attributes.declines(features := batch.entries("features"))
        entries = entries.where(
            ~take(declines, entries.rows) | (features.columns == attributes.none)
        )
    if batch.exposure is None or batch.response is None:
        return entries.columns.bincount(minlength=entries.width)
    return (
        sums_by(entries.columns, take(batch.response, entries.rows), entries.width).round().long()
    )

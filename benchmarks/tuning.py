"""Choosing a peer's setting, so that none is held back by the edge of its grid."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Setting = dict[str, Any]
MOST_STEPS = 12  # beyond the grid, in all


def best_of(grid: Sequence[Setting], worth: Callable[[Setting], float]) -> Setting:
    """While a number of the best setting is the least or the greatest tried, go a step further."""
    if len(grid) == 1:
        return grid[0]
    tried, worths = list(grid), [worth(setting) for setting in grid]
    for _ in range(MOST_STEPS):
        further = next(_beyond(tried[worths.index(max(worths))], tried), None)
        if further is None:
            break
        tried.append(further)
        worths.append(worth(further))
    return tried[worths.index(max(worths))]


def _beyond(best: Setting, tried: list[Setting]) -> Iterator[Setting]:
    """Steps keep the ratio of the last two values. Numbers up to 1 are shares, and stay so."""
    for name, value in best.items():
        values = sorted({x[name] for x in tried if type(x.get(name)) in (int, float)})
        if len(values) < 2 or values[0] <= 0 or values[0] < value < values[-1]:
            continue
        inner = values[1] if value == values[0] else values[-2]
        if values[-1] > 1:
            step = value * value / inner
        elif value == 1:
            continue
        else:
            odds = _odds(value) ** 2 / _odds((1 + value) / 2 if inner == 1 else inner)
            step = odds / (1 + odds)
        step = max(round(step), 1) if isinstance(value, int) else float(f"{step:.3g}")
        if step != value:
            yield best | {name: step}


def _odds(share: float) -> float:
    return share / (1 - share)

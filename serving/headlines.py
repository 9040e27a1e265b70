"""A short plain reason for each entry of a list: the largest personal terms of `explain`."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from bpfis.fitting.fit import Fit
from bpfis.inference.columns import NEGLIGIBLE
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.grid import grid_amounts
from bpfis.model.terms.scoring import Scope
from bpfis.serving.attribution import Cited
from bpfis.serving.kinds.kind import Kind
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.scores import Scores

ROWS_AT_ONCE = 2048
RISING = 0.7  # the trend about doubles the item's chance
NAMED, LEAST_SHARE = 2, 0.5  # a second item is named if it counts for this share of the first
LEAST_LIKED = 0.2  # the share of a history's pull that liked items need, to be named for it


@torch.no_grad()
def headlines(scores: Scores, row: Tensor, query: Tensor, order: str) -> list[str]:
    """For some (item, query) places of `scores`. `order` is the column that ranked them."""
    fit, found, scope = scores.fit, list[str](), scores.scope
    if scope is None and "items" in fit.posterior.system.spaces:  # or ids are features
        users = Observations.of(fit.posterior.design, scores.user, scores.user)
        scope = fit.catalogue.scope(users, range(0))
    for start in range(0, len(row), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        user, item = scores.user[query[part]], scores.items[row[part]]
        found += _headlines(kind_of(fit), scope, query[part], user, item, order)
    return found


def _headlines(
    kind: Kind, scope: Scope | None, query: Tensor, user: Tensor, item: Tensor, order: str
) -> list[str]:
    fit, pairs = kind.fit, Observations.of(kind.fit.posterior.design, user, item)
    named: list[list[str] | None] = [[] for _ in range(len(user))]
    tastes, rising, verb = [""] * len(user), [False] * len(user), ""
    if scope is not None and order != "choose":
        tastes = _tastes(fit, scope, query, user, item)
    if scope is not None and (cited := kind.cited(scope, query, pairs, order)):
        named, rising, verb = _named(fit, cited), (cited.found.trend > RISING).tolist(), cited.verb
    usual, lines, counts = kind.usual_reason(order), [], fit.row_counts("item")[item].tolist()
    for items, taste, rows, rises in zip(named, tastes, counts, rising, strict=True):
        parts = [f"{verb} {' and '.join(items)}"] if items else []
        parts += [f"favour {taste}"] * bool(taste)
        if parts:
            lines.append(f"because you {', and '.join(parts)}" + "; and it is on the rise" * rises)
        elif items is None:
            lines.append("often rated by people who rated what you did")
        else:
            lines.append(
                "on the rise" if rises else usual if rows else "new, and judged by its features"
            )
    return [habit or line for habit, line in zip(kind.habits(pairs), lines, strict=True)]


def _named(fit: Fit, cited: Cited) -> list[list[str] | None]:
    """The titles of the user's items that count most for each row; of ratings, only liked ones.

    None where the user's items count, but not those that they liked.
    """
    found, least = cited.found, LEAST_SHARE * cited.popularity
    amounts = [Counter[int]() for _ in range(len(least))]
    sources = (x.tolist() for x in (found.row, found.item, found.amount * cited.nameable))
    for row, item, amount in zip(*sources, strict=True):
        amounts[row][item] = amount
    named: list[list[str] | None] = []
    for of_row, pull, floor in zip(amounts, found.total.tolist(), least.tolist(), strict=True):
        best = of_row.most_common(NAMED) if pull > floor else []
        titles = [fit.labels.titles[j] for j, x in best if x >= LEAST_SHARE * best[0][1]]
        named.append(None if best and of_row.total() <= LEAST_LIKED * pull else titles)
    return named


def _tastes(fit: Fit, scope: Scope, query: Tensor, user: Tensor, item: Tensor) -> list[str]:
    """The feature of each item that adds most to its score, of those that its user favours."""
    system, design, names = fit.posterior.system, fit.posterior.design, [""] * len(item)
    if not system.tastes or not design.features:  # other slabs' gates hold no tastes
        return names
    gated = [term for term in system.terms if all(x.gated and x.order == 1 for x in term.left)]
    held, best = design.item_gated.take(item), [0.0] * len(item)
    gains = grid_amounts(gated, scope)["cells"][held.columns, query[held.rows]] * held.weights
    wanted = (gains > NEGLIGIBLE) & (user[held.rows] >= 0)
    rows, features, values, gains = (
        x[wanted] for x in (held.rows, held.columns, held.weights, gains)
    )
    if not len(rows):
        return names
    users, place = user[rows].unique(return_inverse=True)
    leanings = _leanings(fit, users)[place, features]
    numeric = fit.once("numeric", lambda: fit.encoding.features["numeric"].to_numpy())
    columns = (rows, features, values, gains * (leanings * values > 0))
    for row, feature, value, gain in zip(*(column.tolist() for column in columns), strict=True):
        if gain > best[row]:
            side = ("a higher " if value > 0 else "a lower ") * bool(
                numeric[fit.tensorizer.gated[feature]]
            )
            best[row], names[row] = gain, side + fit.labels.features[feature]
    return names


def _leanings(fit: Fit, users: Tensor) -> Tensor:
    """(users, features): the sign of each taste that `inclusion` bears out, and 0 for the rest.

    It rests on rows, and more likely than not matters. A user who only minds a feature less than
    others do does not favour it.
    """
    table = fit.selections("gibbs" if fit.whole else "guide").table(users, 1)
    sign = np.sign(table["effect"])
    sure = (table["rows"] > 0) & (table["matters"] > 0.5) & (sign * table["total"] > 0)
    return fit.codes((sign * sure).to_numpy()).view(len(users), -1)

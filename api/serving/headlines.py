"""A short plain reason for each entry of a list: the largest personal terms of `explain`."""

from collections import Counter

import torch
from torch import Tensor

from bpfis.fitting.fit import Fit
from bpfis.inference.mcmc.tally import NEGLIGIBLE
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.grid import grid_amounts
from bpfis.model.terms.scoring import Scope
from bpfis.serving.chances import Scores
from bpfis.serving.predictions import row_counts
from bpfis.serving.resemblance import has_embeddings, resembling

ROWS_AT_ONCE = 2048
RISING = 0.7  # the trend about doubles the item's chance
NAMED, LEAST_SHARE = 2, 0.5  # a second item is named if it counts for this share of the first


@torch.no_grad()
def headlines(scores: Scores, row: Tensor, query: Tensor, order: str) -> list[str]:
    """For some (item, query) places of `scores`. `order` is the column that ranked them."""
    fit, found, scope = scores.fit, list[str](), scores.scope
    if scope is None and not fit.settings.preset:  # whose ids are features, and which has no grid
        users = Observations.of(fit.posterior.design, scores.user, scores.user)
        scope = fit.catalogue.scope(users, range(0))
    for start in range(0, len(row), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        user, item = scores.user[query[part]], scores.items[row[part]]
        found += _headlines(fit, scope, query[part], user, item, order)
    return found


def _headlines(
    fit: Fit, scope: Scope | None, query: Tensor, user: Tensor, item: Tensor, order: str
) -> list[str]:
    named: list[list[str]] = [[] for _ in range(len(user))]
    tastes, chooses = [""] * len(user), fit.likelihood.chooses
    if scope is not None:
        tastes = tastes if order == "choose" else _tastes(fit, scope, query, item)
        if chooses or order in ("choose", "chance"):
            named = _named(fit, scope, query, Observations.of(fit.posterior.design, user, item))
    verb = "chose" if chooses else "rated"
    by_rating = fit.encoding.feedback.graded and order in ("score", "like")
    usual = "well rated by others" if by_rating else "popular with others"
    lines, counts = [], row_counts(fit, "item")[item].tolist()
    rising = [False] * len(user)
    if fit.history and fit.history.tuned.trend and (chooses or order in ("choose", "chance")):
        rising = (fit.history.trend(fit.posterior.rows, user, item) > RISING).tolist()
    for items, taste, rows, rises in zip(named, tastes, counts, rising, strict=True):
        parts = [f"{verb} {' and '.join(items)}"] * bool(items) + [f"favour {taste}"] * bool(taste)
        if parts:
            lines.append(f"because you {', and '.join(parts)}" + "; and it is on the rise" * rises)
        else:
            lines.append(
                "on the rise" if rises else usual if rows else "new, and judged by its features"
            )
    return lines


def _named(fit: Fit, scope: Scope, query: Tensor, rows: Observations) -> list[list[str]]:
    """The titles of the user's items that count most for each row."""
    parts: list[tuple[Tensor, ...]] = (
        [fit.history.terms(rows, fit.posterior.rows)] if fit.history else []
    )
    if fit.likelihood.chooses and has_embeddings(fit):
        own = take(scope.batch.sums["users"] @ scope.values["user"], query) * take(
            scope.values["item"], rows.item
        )
        parts.append(resembling(fit, rows.user, rows.item, own[..., 1:].sum(-1).mean(-1)))
    amounts = [Counter[int]() for _ in range(len(rows))]
    for part in parts:
        for row, source, amount in zip(*(column.tolist() for column in part), strict=True):
            amounts[row][source] += amount
    least = [0.0] * len(rows)
    if history := fit.choosing:  # popularity counts beside them
        least = (LEAST_SHARE * history.of_items(history.share, rows.item)).tolist()
    named = []
    for of_row, floor in zip(amounts, least, strict=True):
        best = of_row.most_common(NAMED) if of_row.total() > floor else []
        named.append([fit.labels.titles[j] for j, x in best if x >= LEAST_SHARE * best[0][1]])
    return named


def _tastes(fit: Fit, scope: Scope, query: Tensor, item: Tensor) -> list[str]:
    """The feature of each item that its user favours most over other users, if any matters."""
    system, design, names = fit.posterior.system, fit.posterior.design, [""] * len(item)
    if not system.tastes or not design.features:  # other slabs' gates hold no tastes
        return names
    gated = [term for term in system.terms if all(x.gated and x.order == 1 for x in term.left)]
    held, best = design.item_gated.take(item), [NEGLIGIBLE] * len(item)
    gains = grid_amounts(gated, scope)["cells"][held.columns, query[held.rows]] * held.weights
    numeric = fit.once("numeric", lambda: fit.encoding.features["numeric"].to_numpy())
    columns = (held.rows, held.columns, held.weights, gains)
    for row, feature, value, gain in zip(*(column.tolist() for column in columns), strict=True):
        if gain > best[row]:
            side = ("a higher " if value > 0 else "a lower ") * bool(
                numeric[fit.tensorizer.gated[feature]]
            )
            best[row], names[row] = gain, side + fit.labels.features[feature]
    return names

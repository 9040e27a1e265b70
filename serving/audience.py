"""An item's best users."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from bpfis.data.errors import DataError, check_count
from bpfis.fitting.fit import Fit
from bpfis.serving import chances
from bpfis.serving.predictions import Context, has_rows, in_context


@torch.no_grad()
def audience(fit: Fit, item: Any, k: int | None, context: Context) -> pd.DataFrame:
    fit.require_items("audience")
    if k is not None:
        check_count("k", k)
    if len(code := fit.codes_of("item", item)) != 1:
        raise DataError("audience takes one item")
    rows, users = fit.posterior.rows, torch.arange(len(fit.encoding.users), device=fit.device)
    met = rows.user[rows.item == code].unique()  # among offers, they may have passed it over
    whose, had = rows.seen(met)
    users = users[~torch.isin(users, met[whose[had == code]])]
    names = ["score", *(fit.chances if fit.choosing else ())]
    asked = users.cpu().numpy()
    queries, parts = in_context(fit, asked, asked, context), []
    for _, scores in chances.chunks(fit, queries, code):
        parts.append(torch.cat(scores.columns(names)))
    nobody = torch.zeros(len(names), 0, dtype=torch.float64, device=fit.device)
    columns = dict(zip(names, torch.cat([nobody, *parts], 1), strict=True))
    order = chances.order_of(fit, "auto")
    if fit.likelihood.chooses:
        # A user's scores can all be shifted at no cost, so only their softmax compares.
        totals = (
            _totals(fit, context) if context else fit.once("totals", lambda: _totals(fit, None))
        )
        order, columns["choose"] = (
            "choose",
            (_sharpness(fit) * columns["score"] - totals[users]).exp().clamp(max=1),
        )
    best = columns[order].argsort(descending=True, stable=True)[:k]
    ids = {"user": fit.encoding.users[users[best].cpu().numpy()]}
    ids["item"] = fit.encoding.items[code.expand(len(best)).cpu().numpy()]
    frame = pd.DataFrame(ids | {"rank": range(1, len(best) + 1)})
    frame = frame.assign(**{name: column[best].cpu().numpy() for name, column in columns.items()})
    return frame.assign(known_user=has_rows(fit, "user", users[best]))


def _sharpness(fit: Fit) -> float:
    """The history's weights were chosen for their ranking, which leaves scores too sure."""
    return fit.history.tuned.sharpness if fit.history else 1.0


def _totals(fit: Fit, context: Context) -> Tensor:
    """(users,): the log of the softmax's denominator, over the items that each has not had."""
    users, parts = torch.arange(len(fit.encoding.users)).numpy(), []
    queries = in_context(fit, users, users, context)
    for span, scores in fit.catalogue.chunks(queries):
        query, seen = fit.posterior.rows.seen(queries.user[span])
        scores[seen, query] = -torch.inf
        parts.append((_sharpness(fit) * scores).logsumexp(0))
    return torch.cat(parts)

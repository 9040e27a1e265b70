"""Why a user gets an item: the model's terms, with those of the user's history."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.tables import explanation
from bpfis.fitting.fit import Fit
from bpfis.inference.addons.history import History
from bpfis.model.sparse.design import Observations
from bpfis.serving import chances

HISTORY_TERMS = 5


@torch.no_grad()
def reasons(fit: Fit, rows: Observations) -> pd.DataFrame:
    """`explanation.explain`, completed so that it adds up to what `recommend` shows."""
    frames = [explanation.explain(fit.selections(), rows)]
    if fit.tensorizer.levels:
        frames.append(_onto_scale(fit, rows, frames[0]))
    if fit.in_score and len(rows):
        frames += _in_score(fit, fit.in_score, rows)
    if fit.choosing and len(rows):
        frames = [frames[0].assign(choose=0.0), *frames[1:], *_choosing(fit, fit.choosing, rows)]
    frame = pd.concat([one for one in frames if len(one)] or frames[:1], ignore_index=True)
    frame = frame.fillna({"contribution": 0.0, "choose": 0.0})
    sizes = [-frame[name].abs() for name in ("choose", "contribution") if name in frame]
    order = np.lexsort((*sizes, frame["kind"] != "baseline", frame["row"]))
    return frame.iloc[order].reset_index(drop=True)


def _frame(kind: str, term: object, row: Tensor | None = None, **amounts: Tensor) -> pd.DataFrame:
    frame = pd.DataFrame({name: x.double().cpu().numpy() for name, x in amounts.items()})
    frame = frame.assign(
        row=frame.index if row is None else row.cpu().numpy(), term=term, kind=kind
    )
    return frame.astype({"term": object, "kind": object})


def _onto_scale(fit: Fit, rows: Observations, terms: pd.DataFrame) -> pd.DataFrame:
    """Terms add up on an open scale. This is what bending their sum onto the levels changes."""
    units, total = fit.tensorizer, terms.groupby("row")["contribution"].sum().to_numpy()
    raw = torch.tensor((total - units.centre) / units.spread, device=fit.device)
    bend = (chances.shown(fit, rows.user, raw) - raw) * units.spread
    return _frame("scale", "rating scale", contribution=bend)


def _largest(terms: pd.DataFrame, column: str, others: str) -> list[pd.DataFrame]:
    """The items that count most towards each row, and then the rest together."""
    size = terms[column].abs().groupby(terms["row"])
    small = size.rank(method="first", ascending=False) > HISTORY_TERMS
    rest = terms[small].groupby("row", as_index=False)[column].sum()
    return [terms[~small], rest.assign(term=others, kind="history")]


def _in_score(fit: Fit, history: History, rows: Observations) -> list[pd.DataFrame]:
    past, frames = fit.posterior.rows, []
    if history.dials.strength:
        row, item, amount = history.terms(rows, past)
        names = "chose " + fit.labels.titles[item.cpu().numpy()]
        terms = _frame("history", names, row, contribution=amount)
        frames += _largest(terms, "contribution", "other choices")
    if history.dials.trend:
        trend = history.trend(past, rows.user, rows.item)
        frames.append(_frame("trend", "recent popularity", contribution=trend))
    return frames


def _choosing(fit: Fit, history: History, rows: Observations) -> list[pd.DataFrame]:
    """The chance of being chosen, shared out in proportion to what gives the item its appeal."""
    past, choose = fit.posterior.rows, torch.empty(len(rows), device=fit.device)
    for part in torch.arange(len(rows), device=fit.device).split(1000):
        (users, user), (items, item) = (
            codes[part].unique(return_inverse=True) for codes in (rows.user, rows.item)
        )
        logs = history.log_choose(past, users, items, fit.posterior.design.items)
        choose[part] = logs[item, user].exp()
    row, item, amount = history.terms(rows, past)
    pull = torch.zeros_like(choose).index_add_(0, row, amount).clamp_min(0)
    share = history.of_items(history.share, rows.item)
    unit, counts = choose / (share + pull), pull[row] > 0
    row, item, amount = row[counts], item[counts], amount[counts]
    names = "rated " + fit.labels.titles[item.cpu().numpy()]
    terms = _frame("history", names, row, choose=amount * unit[row])
    popular = _frame("popularity", "popularity", choose=share * unit)
    return [*_largest(terms, "choose", "other ratings"), popular]

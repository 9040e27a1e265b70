"""Why a user gets an item: the model's terms, with those of the user's history."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.tables import explanation
from bpfis.fitting.fit import Fit
from bpfis.model.sparse.design import Observations
from bpfis.ranking.history import History
from bpfis.serving.attribution import behind
from bpfis.serving.scores import shown

HISTORY_TERMS = 5  # the fewest items to name


def model_terms(fit: Fit, rows: Observations) -> pd.DataFrame:
    return explanation.explain(fit.selections("gibbs" if fit.whole else "guide"), rows)


def joined(frames: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat([one for one in frames if len(one)] or frames[:1], ignore_index=True)


def largest_first(frame: pd.DataFrame) -> pd.DataFrame:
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


def onto_scale(fit: Fit, rows: Observations, terms: pd.DataFrame) -> pd.DataFrame:
    """Terms add up on an open scale. This is what bending their sum onto the levels changes."""
    units, total = fit.tensorizer, terms.groupby("row")["contribution"].sum().to_numpy()
    raw = torch.tensor((total - units.centre) / units.spread, device=fit.device)
    bend = (shown(fit, rows, raw) - raw) * units.spread
    return _frame("scale", "rating scale", contribution=bend)


def _largest(terms: pd.DataFrame, column: str, others: str, most: float) -> list[pd.DataFrame]:
    """The items that count most towards each row, until the rest are less than the first."""
    terms = terms.iloc[np.lexsort((-terms[column].abs(), terms["row"]))]
    by_row, backwards = terms.groupby("row")[column], terms[::-1].groupby("row")[column]
    unnamed = backwards.cumsum()[::-1].abs()  # this term, and all after it
    enough = (unnamed < by_row.transform("first").abs()) & (by_row.cumcount() >= HISTORY_TERMS)
    small = enough.groupby(terms["row"]).cummax() | (by_row.cumcount() >= most)
    rest = terms[small].groupby("row", as_index=False)[column].sum()
    return [terms[~small], rest.assign(term=others, kind="history")]


def with_choices(
    fit: Fit, rows: Observations, terms: pd.DataFrame, embeddings: np.ndarray, most: float
) -> list[pd.DataFrame]:
    """`terms`, with what the history adds. The embeddings' part goes to the user's items too."""
    found = behind(fit, rows, torch.tensor(embeddings, device=fit.device))
    terms.loc[terms["kind"] == "user × item", "contribution"] -= found.of_embeddings.cpu().numpy()
    names = "chose " + fit.labels.titles[found.item.cpu().numpy()]
    named = _frame("history", names, found.row, contribution=found.amount)
    frames = [terms, *_largest(named, "contribution", "other choices", most)]
    if not fit.history:
        return frames
    if fit.history.tuned.trend:
        frames.append(_frame("trend", "recent popularity", contribution=found.trend))
    crowd = fit.history.crowded(fit.posterior.rows, rows.user, rows.item)
    (new,) = crowd.nonzero().T
    return [*frames, _frame("popularity", "popularity", new, contribution=crowd[new])]


def of_choosing(fit: Fit, history: History, rows: Observations) -> list[pd.DataFrame]:
    """The chance of being chosen, shared out in proportion to what gives the item its appeal."""
    past, choose = fit.posterior.rows, torch.empty(len(rows), device=fit.device)
    for part in torch.arange(len(rows), device=fit.device).split(1000):
        (users, user), (items, item) = (
            codes[part].unique(return_inverse=True) for codes in (rows.user, rows.item)
        )
        logs = history.log_choose(past, users, items, fit.posterior.design.items)
        choose[part] = logs[item, user].exp()
    found = behind(fit, rows)
    pull, share = found.total.clamp_min(0), history.of_items(history.share, rows.item)
    unit, counts = choose / (share + pull), pull[found.row] > 0
    row, item, amount = found.row[counts], found.item[counts], found.amount[counts]
    names = "rated " + fit.labels.titles[item.cpu().numpy()]
    terms = _frame("history", names, row, choose=amount * unit[row])
    popular = _frame("popularity", "popularity", choose=share * unit)
    return [*_largest(terms, "choose", "other ratings", math.inf), popular]

"""Predictions and scores, in the user's ids and units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bpfis.data.encoding import Rows
from bpfis.data.encoding.tasks import ALTERNATIVE
from bpfis.data.errors import DataError
from bpfis.data.tables.frames import prepared
from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import Catalogue, row_scores, score_draws
from bpfis.model.likelihoods.likelihood import Uncertain
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.sparse.design import Observations
from bpfis.serving import chances, offers

DRAWS = 40
MAX_SCORES = 500_000_000
ROWS_AT_ONCE = 20_000
Context = Mapping[str, Any] | None


def in_context(
    fit: Fit, user: np.ndarray, item: np.ndarray, context: Context | pd.DataFrame
) -> Observations:
    """A table has a context for each row."""
    if isinstance(context, pd.DataFrame):
        if len(context) != len(user):
            raise DataError("context: give one value for each column, or a row for each user")
        return fit.observations(Rows(user, item, None, fit.encoding.contexts(context)))
    if context is None and fit.tensorizer.ids is None:
        return Observations.of(fit.posterior.design, fit.codes(user), fit.codes(item))
    matrix = csr_array((len(user), len(fit.encoding.features)), dtype=np.float32)
    if context is not None:
        matrix = fit.encoding.context_row(context)[np.zeros(len(user), int)]
    return fit.observations(Rows(user, item, None, matrix))


def _uncertain(
    fit: Fit, rows: Observations, draws: bool = True
) -> tuple[Tensor, Tensor, Uncertain]:
    """The mean and the standard deviation of each score, and the likelihood's parameters."""
    mean = row_scores(fit.posterior, rows, fit.in_score).double()
    sd = (
        score_draws(fit.posterior, rows, DRAWS).double().std(1)
        if len(rows) and draws
        else 1 + 0 * mean
    )
    given = fit.posterior.parameters(rows)
    given = {name: given[name] for name in fit.likelihood.points}
    if fit.posterior.design.sittings:
        unseen = fit.posterior.sitting_variance(rows.user, rows.time)
        # A new sitting's bias is among the draws; a row with no time has only the usual one.
        sd = sd if rows.time is not None else (sd.square() + unseen).sqrt()
        given |= (
            {"sitting_variance": (unseen[:, None], 0 * unseen[:, None])}
            if fit.tensorizer.levels
            else {}
        )
    return mean, sd, given


def predictive(
    fit: Fit, rows: Observations, level: float, probabilities: bool = False
) -> dict[str, np.ndarray]:
    """The likelihood's summary of each row: mean, sd, lower and upper; then levels' chances."""
    parts, units = [], fit.tensorizer
    names = [f"p_{np.format_float_positional(x, trim='-')}" for x in units.levels] * probabilities
    for start in range(0, max(len(rows), 1), ROWS_AT_ONCE):
        uncertain = _uncertain(fit, rows.between(start, start + ROWS_AT_ONCE))
        parts.append(fit.likelihood.summary(*uncertain, level))
        if names and isinstance(fit.likelihood, Ordinal):
            parts[-1] |= zip(names, fit.likelihood.predictive(*uncertain).probs.T, strict=True)
    columns = {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}
    mean = columns["mean"] * units.spread + units.centre
    mean = mean.clip(units.levels[0], units.levels[-1]) if units.levels else mean  # for rounding
    ends = {name: fit.labels.responses(columns[name]) for name in ("lower", "upper")}
    return columns | {"mean": mean, "sd": columns["sd"] * units.spread} | ends


def means(fit: Fit, rows: Observations) -> np.ndarray:
    """`predictive`'s mean. That of Normal or ordinal ratings needs no draws."""
    if not isinstance(fit.likelihood, Normal):
        return predictive(fit, rows, 0.9)["mean"]
    mean = fit.likelihood.summary(*_uncertain(fit, rows, draws=False), 0.9)["mean"]
    return mean.cpu().numpy() * fit.tensorizer.spread + fit.tensorizer.centre


def predict(
    fit: Fit, pairs: pd.DataFrame, level: float, probabilities: bool = False
) -> pd.DataFrame:
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}; it must be above 0 and below 1")
    if probabilities and not fit.tensorizer.levels:
        raise ValueError("`probabilities=True` needs a model with `likelihood='ordinal'`")
    index = pairs.index if isinstance(pairs, pd.DataFrame) else None
    pairs = prepared(pairs, "pairs")
    index = pairs.index if index is None else index
    if fit.likelihood.in_sets:
        rows_given, pairs = len(pairs), fit.encoding.alternatives(pairs)
        # The alternatives of a wide table each have their task's place in the index.
        return _in_sets(fit, pairs, level).set_axis(
            index if len(pairs) == rows_given else pairs.index
        )
    rows = fit.observations(fit.encoding.pairs(pairs))
    roles = ("user", "item")[: 1 + fit.encoding.has_items]
    ids = {role: pairs[fit.encoding.column(pairs, role)].array for role in roles}
    known = {f"known_{role}": has_rows(fit, role, getattr(rows, role)) for role in ids}
    found = predictive(fit, rows, level, probabilities)
    summary = {name: found.pop(name) for name in ("mean", "sd", "lower", "upper")}
    return pd.DataFrame(ids | summary | known | found, index=index)


def _in_sets(fit: Fit, table: pd.DataFrame, level: float) -> pd.DataFrame:
    encoded, roles = fit.encoding.pairs(table), ("user", "item")[: 1 + fit.encoding.has_items]
    rows = fit.observations(encoded)
    known = {f"known_{role}": has_rows(fit, role, getattr(rows, role)) for role in roles}
    found = offers.predictive(fit, rows, level).assign(**known).set_axis(encoded.line)
    ids = {
        role: table[fit.encoding.column(table, role)].array for role in ("user", "set", *roles[1:])
    }
    if fit.encoding.rules.wide and ALTERNATIVE in table:
        ids[ALTERNATIVE] = table[ALTERNATIVE].array
    # A row that is not on offer has no chance.
    absent = dict.fromkeys(found, 0.0) | dict.fromkeys(known, False)
    return pd.DataFrame(ids).join(found).fillna(absent).astype(found.dtypes)


def has_rows(fit: Fit, role: str, codes: Tensor) -> np.ndarray:
    """Whether the model has seen rows of each user or item."""
    return (fit.row_counts(role)[codes] > 0).cpu().numpy()


def scores(
    fit: Fit, users: pd.Index, items: pd.Index, context: Context, rank_by: str = "score"
) -> np.ndarray:
    fit.require_items("scores")
    name = chances.order_of(fit, rank_by)
    if len(users) * len(items) > MAX_SCORES:
        raise DataError(
            f"{len(users):,} users by {len(items):,} items is more than the {MAX_SCORES:,} scores "
            "that one array holds; use recommend, or ask for fewer users at a time"
        )
    user = fit.encoding.user_codes(users)
    item, place = fit.codes(fit.encoding.item_codes(items)).unique(return_inverse=True)
    result = np.empty((len(users), len(items)))
    for span, part in chances.chunks(fit, in_context(fit, user, user, context), item):
        result[span] = part.columns([name])[0].index_select(0, place).T.cpu().numpy()
    return result


def log_density(fit: Fit, frame: pd.DataFrame) -> np.ndarray:
    return log_densities(fit, fit.observations(fit.encoding.held_out(frame)))


def log_densities(fit: Fit, rows: Observations) -> np.ndarray:
    """Each held-out row's log predictive density; a choice's is over the user's unseen items."""
    if fit.likelihood.in_sets:
        return offers.outcomes(fit, rows)["log_probability"].to_numpy()
    if rows.response is not None:
        density = fit.likelihood.log_predictive(rows.response.double(), *_uncertain(fit, rows))
        return density.cpu().numpy() - fit.likelihood.log_unit(fit.tensorizer.spread)
    density = torch.full((len(rows),), torch.nan, device=fit.device)
    scored = (rows.item >= 0).nonzero()[:, 0]
    rows, items = rows.take(scored), torch.arange(len(fit.encoding.items), device=fit.device)
    for span, part in Catalogue(fit.posterior, items).chunks(rows):
        own = part.gather(0, rows.item[span][None])
        query, seen = fit.posterior.rows.seen(rows.user[span])
        part[seen, query] = -torch.inf
        density[scored[span]] = own[0] - part.scatter_(0, rows.item[span][None], own).logsumexp(0)
    return density.double().cpu().numpy()

"""Predictions and recommendations, in the user's ids and units."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import NormalDist
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bpfis.data.columns import key_of
from bpfis.data.encoding import Rows
from bpfis.data.errors import DataError
from bpfis.fitted import Fit
from bpfis.inference.posterior import Catalogue, top
from bpfis.model.design import Observations
from bpfis.model.matrix import Sparse

DRAWS = 40
MAX_SCORES = 500_000_000
Context = Mapping[str, Any] | None
Items: TypeAlias = Iterable[Any] | pd.DataFrame | None


def listed(ids: Any) -> pd.Index:
    """One id or many, as given."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    if isinstance(ids, pd.DataFrame):
        raise DataError("ids must be one id or a list of them; pass a column, not a whole table")
    return pd.Index(ids if isinstance(ids, np.ndarray | pd.Series | pd.Index) else list(ids))


def in_context(fit: Fit, user: np.ndarray, item: np.ndarray, context: Context) -> Observations:
    shape = (len(user), len(fit.encoding.features))
    matrix = csr_array(shape, dtype=np.float32)
    if context:
        matrix = fit.encoding.context_row(context)[np.zeros(len(user), int)]
    return fit.observations(Rows(user, item, None, matrix))


def predictive(fit: Fit, rows: Observations, level: float) -> dict[str, np.ndarray]:
    """Of a rating; of a click's probability; or of an implicit score, which has no noise."""
    posterior, layout, likelihood = fit.posterior, fit.layout, fit.settings.likelihood
    mean = posterior.scores(rows).double()
    draws = posterior.score_draws(rows, DRAWS).double()
    variance = draws.var(1) if len(rows) else mean
    if likelihood == "normal":
        variance = variance + posterior.noise_variance(rows.user)
    sd = variance.sqrt()
    half = NormalDist().inv_cdf(0.5 + level / 2) * sd
    columns = {"mean": mean, "sd": sd, "lower": mean - half, "upper": mean + half}
    if likelihood == "bernoulli":
        nodes, weights = (mean.new_tensor(part) for part in np.polynomial.hermite_e.hermegauss(16))
        chance, weights = (mean[:, None] + sd[:, None] * nodes).sigmoid(), weights / weights.sum()
        columns = {name: column.sigmoid() for name, column in columns.items()}
        columns["mean"] = chance @ weights
        columns["sd"] = ((chance - columns["mean"][:, None]).square() @ weights).sqrt()
    return {
        name: (column * layout.spread + (name != "sd") * layout.centre).cpu().numpy()
        for name, column in columns.items()
    }


def predict(fit: Fit, pairs: pd.DataFrame, level: float) -> pd.DataFrame:
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}; it must be above 0 and below 1")
    rows = fit.observations(fit.encoding.pairs(pairs))
    ids = {role: pairs[fit.encoding.column(pairs, role)].array for role in ("user", "item")}
    known = {f"known_{role}": has_rows(fit, role, getattr(rows, role)) for role in ids}
    return pd.DataFrame(ids | predictive(fit, rows, level) | known, index=pairs.index)


def has_rows(fit: Fit, role: str, codes: Tensor) -> np.ndarray:
    """Whether the model has seen rows of each user or item."""
    return torch.isin(codes, getattr(fit.posterior.rows, role).unique()).cpu().numpy()


def scores(fit: Fit, users: pd.Index, items: pd.Index, context: Context) -> np.ndarray:
    if len(users) * len(items) > MAX_SCORES:
        raise DataError(
            f"{len(users):,} users by {len(items):,} items is more than the {MAX_SCORES:,} scores "
            "that one array holds; use recommend, or ask for fewer users at a time"
        )
    user = fit.encoding.user_codes(users)
    item, place = fit.codes(fit.encoding.item_codes(items)).unique(return_inverse=True)
    result = np.empty((len(users), len(items)))
    if len(item):
        for span, part in Catalogue(fit.posterior, item).chunks(
            in_context(fit, user, user, context)
        ):
            result[span] = part.index_select(0, place).T.cpu().numpy()
    result *= fit.layout.spread
    return np.add(result, fit.layout.centre, out=result)


def recommend(
    fit: Fit,
    users: pd.Index,
    k: int,
    candidates: Items,
    exclude: Items,
    include_seen: bool,
    context: Context,
    draw: int | None,
) -> pd.DataFrame:
    """`draw` numbers the draw of the posterior to rank by; None ranks by the mean."""
    if not isinstance(k, int | np.integer) or k < 1:
        raise ValueError(f"k is {k!r}; it must be a whole number, 1 or more")
    encoding, posterior = fit.encoding, fit.posterior
    user = encoding.user_codes(users)
    allowed, only = _item_lists(fit, candidates, users, required=True)
    barred, never = _item_lists(fit, exclude, users, required=False)
    items = torch.arange(len(encoding.items), device=fit.device) if allowed is None else allowed
    if barred is not None and never is None:
        items = items[~torch.isin(items, barred)]
    place = torch.full((len(encoding.items),), -1, device=fit.device)
    place[items] = torch.arange(len(items), device=fit.device)

    def places(lists: Sparse) -> tuple[Tensor, Tensor]:
        row = place[lists.columns]
        return row[row >= 0], lists.rows[row >= 0]

    queries, nothing = in_context(fit, user, user, context), items[:0]
    found = [(nothing, nothing, nothing, nothing.float())]
    for span, part in Catalogue(posterior, items).chunks(queries, draw) if len(items) else ():
        positions = torch.arange(span.start, span.stop, device=fit.device)
        if only is not None:
            wanted = places(only.take(positions))
            part = torch.full_like(part, -torch.inf).index_put_(wanted, part[wanted])
        if never is not None:
            part[places(never.take(positions))] = -torch.inf
        if not include_seen:
            part[places(posterior.seen(queries.user[span]))] = -torch.inf
        column, row, rank = top(part, min(k, len(items)))
        found.append((column + span.start, items[row], rank, part[row, column]))
    position, item, ranks, score = (
        torch.cat(part).cpu().numpy() for part in zip(*found, strict=True)
    )
    frame = pd.DataFrame({"user": users[position], "item": encoding.items[item], "rank": ranks})
    frame["score"] = score.astype(float) * fit.layout.spread + fit.layout.centre
    frame["known_user"] = has_rows(fit, "user", queries.user)[position]
    if encoding.titles is not None:
        frame["title"] = encoding.titles.to_numpy()[item]
    return frame


def _item_lists(
    fit: Fit, given: Items, users: pd.Index, required: bool
) -> tuple[Tensor | None, Sparse | None]:
    """The distinct items named; and, for a (user, item) table, each of `users`' own list."""
    if given is None:
        return None, None
    encoding = fit.encoding
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        given = given[encoding.column(given, "item")]
    ids = listed(
        given[encoding.column(given, "item")] if isinstance(given, pd.DataFrame) else given
    )
    item = encoding.item_codes(ids)
    if required and (item < 0).any():
        raise DataError(
            f"candidates: the model does not know the item {ids[item < 0].tolist()[0]!r}; "
            "add it with fold_in(item_features=...)"
        )
    distinct = fit.codes(np.unique(item[item >= 0]))
    if not isinstance(given, pd.DataFrame):
        return distinct, None
    # Unknown users all have code -1, so lists are matched to users by their ids.
    named = pd.DataFrame(
        {"key": given[encoding.column(given, "user")].map(key_of).to_numpy(object)}
    )
    asked = pd.DataFrame({"key": users.map(key_of).to_numpy(object), "position": range(len(users))})
    matched = named.assign(item=item)[item >= 0].merge(asked, on="key")
    position, item_code = (fit.codes(matched[name].to_numpy()) for name in ("position", "item"))
    return distinct, Sparse.from_entries(
        position, item_code, None, (len(users), len(encoding.items))
    )


def log_density(fit: Fit, frame: pd.DataFrame) -> np.ndarray:
    """Each held-out row's log predictive density; a choice's is over the user's unseen items."""
    encoding, likelihood = fit.encoding, fit.settings.likelihood
    encoded = encoding.held_out(frame)
    rows = fit.observations(encoded)
    if likelihood == "softmax":
        density = torch.full((len(rows),), torch.nan, device=fit.device)
        scored = (rows.item >= 0).nonzero()[:, 0]
        rows, items = rows.take(scored), torch.arange(len(encoding.items), device=fit.device)
        for span, part in Catalogue(replace(fit.posterior, history=None), items).chunks(rows):
            own = part.gather(0, rows.item[span][None])
            seen = fit.posterior.seen(rows.user[span])
            part[seen.columns, seen.rows] = -torch.inf
            density[scored[span]] = own[0] - part.scatter_(0, rows.item[span][None], own).logsumexp(
                0
            )
        return density.double().cpu().numpy()
    columns, response = predictive(fit, rows, 0.9), encoded.response
    assert response is not None
    if likelihood == "bernoulli":
        return np.log(np.where(response > 0, columns["mean"], 1 - columns["mean"]))
    error = (response - columns["mean"]) / columns["sd"]
    return -0.5 * error**2 - np.log(columns["sd"] * np.sqrt(2 * np.pi))

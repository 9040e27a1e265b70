"""Adding users, rows and items to a fit, with no refit."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.data.encoding import Encoding, Rows, Tables
from bpfis.data.encoding.fields import Field
from bpfis.data.tables.frames import prepared
from bpfis.fitting import assembly, planning
from bpfis.fitting.fit import Fit
from bpfis.fitting.reading import check_responses, check_scale
from bpfis.fitting.widening import widened
from bpfis.inference import fold_in
from bpfis.inference.addons.cold_items import with_cold_items
from bpfis.inference.posterior import Posterior, Variational
from bpfis.model.sparse.design import Observations

# A user with this many rows is refitted to them all only each time that they grow by this factor.
HEAVY, GROWTH = 5_000, 1.05


def with_rows(
    fit: Fit, rows: pd.DataFrame | None, item_features: Tables, user_features: Tables
) -> Fit:
    fit.require_whole("fold_in")
    grown, new = with_data(fit, rows, item_features, user_features)
    users = new.user.unique()
    posterior = with_users(grown, users[~_slight(fit, grown, users)])
    if _redescribed(fit.encoding, grown.encoding):
        return replace(grown, posterior=posterior.untallied())
    grown = replace(grown, posterior=posterior)
    grown.inherit(fit, users)
    return grown


def _slight(before: Fit, after: Fit, users: Tensor) -> Tensor:
    """Whether each user has so many rows that reading them all again can wait."""
    old, new = (fit.posterior.rows.index_of(users)[0] for fit in (before, after))
    steps = [(count.clamp_min(1).double().log() / math.log(GROWTH)).floor() for count in (old, new)]
    return (old >= HEAVY) & (steps[0] == steps[1]) & (new > old)


def _redescribed(before: Encoding, after: Encoding) -> bool:
    """Whether a known user's or item's features have changed."""
    pairs = (
        (before.item_features, after.item_features),
        (before.user_features, after.user_features),
    )
    return any(old is not new and (old != new[: old.shape[0]]).nnz for old, new in pairs)


def with_data(
    fit: Fit,
    rows: pd.DataFrame | None,
    item_features: Tables,
    user_features: Tables,
    widens: Callable[[Field], bool] | None = None,
) -> tuple[Fit, Observations]:
    """The fit over more data, from which it has yet to learn; and the new rows."""
    rows = None if rows is None else prepared(rows, "rows")
    encoding, encoded = fit.encoding.add(rows, item_features, user_features, widens)
    if wider := len(encoding.features) > len(fit.encoding.features):
        fit = widened(fit, encoding)
    old, settings, tensorizer, device = fit.posterior, fit.settings, fit.tensorizer, fit.device
    check_responses(settings, encoding, rows, "rows")
    new = _completed(tensorizer.observations(encoding, encoded, device), old.rows).by_user()
    if encoding.feedback.graded and fit.likelihood.standardised and len(encoded):
        assert old.rows.response is not None
        ends = torch.stack(old.rows.response.aminmax()).cpu().numpy().astype(float)
        ends = np.round(ends * tensorizer.spread + tensorizer.centre, 5)
        check_scale(encoding, rows, encoded, np.array(tensorizer.levels or ends))
    _warn_of_levels(encoded, tensorizer.levels)
    users, others, latest = new.user.unique(), old.rows, new
    if len(again := old.rows.index_of(users)[1]):
        new = old.rows.take(again).then(new)
        both = encoding.feedback.totalled(tensorizer.rows(encoding, new))
        totals = tensorizer.observations(encoding, both, device)
        new = replace(new, time=totals.time, weight=totals.weight)
        kept = encoding.feedback.kept(both)
        new = new.take(fit.codes(np.flatnonzero(kept))).by_user()
        others = old.rows.take((~torch.isin(old.rows.user, users)).nonzero()[:, 0])
    every = others.then(new).by_user()

    new_features = wider or item_features is not None or user_features is not None
    # Columns that are merged into the rows describe new users and items too.
    sides = ((e.user_features.nnz, e.item_features.nnz) for e in (encoding, fit.encoding))
    new_features |= len(set(sides)) > 1
    if new_features or len(encoding.items) > old.design.items or tensorizer.ids is not None:
        design = tensorizer.design(encoding, device)
    else:
        design = old.design.with_users(len(encoding.users))
    design = assembly.with_groups(settings, encoding, design, every, old.design.owner)
    posterior = replace(old, model=old.model.on(tensorizer.with_rows(design, every)), rows=every)
    if new_features and isinstance(posterior, Variational):
        posterior = posterior.with_guide(with_cold_items(posterior.guide, old.item_counts))
    return replace(fit, encoding=encoding, posterior=posterior), latest


def with_users(fit: Fit, users: Tensor) -> Posterior:
    """The posterior, with some sorted users fitted to their rows."""
    posterior = fit.posterior
    if not len(users):
        return posterior
    if posterior.model.sums_out:
        return fold_in.by_steps(posterior, users)
    if not isinstance(posterior, Variational):
        return fold_in.by_gibbs(posterior, users)
    rows = posterior.rows.take(posterior.rows.index_of(users)[1])
    training = assembly.training_rows(fit.settings, rows, posterior.design.items)
    return fold_in.by_svi(posterior, training, planning.steps_of(fit.settings))


def _completed(new: Observations, old: Observations) -> Observations:
    """Rows with no times come a day after all others, and those with no weights weigh as usual."""
    if old.time is not None and new.time is None:
        new = replace(new, time=(old.time.max() + 86_400).expand(len(new)))
    if old.weight is not None and new.weight is None:
        new = replace(new, weight=old.weight.median().expand(len(new)))
    return new


def _warn_of_levels(rows: Rows, levels: tuple[float, ...]) -> None:
    if levels and len(strays := np.setdiff1d(np.asarray(rows.response), levels)):
        warnings.warn(
            f"rows: the model has no level {strays[0]:g}, so such a rating counts as the nearest "
            f"of {', '.join(f'{level:g}' for level in levels)}; fit again to add a level",
            stacklevel=6,
        )

"""Adding users, rows and items to a fit, with no refit."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.data.cells.dates import is_clock
from bpfis.data.encoding import Encoding, Tables
from bpfis.data.encoding.fields import Field
from bpfis.fitting import assembly, planning, preset
from bpfis.fitting.fit import Fit
from bpfis.fitting.possible import Possible
from bpfis.fitting.widening import widened
from bpfis.inference import fold_in
from bpfis.inference.posterior import Posterior
from bpfis.model.sparse.design import Observations

# A user with this many rows is refitted to them all only each time that they grow by this factor.
HEAVY, GROWTH = 5_000, 1.05


def with_rows(
    fit: Fit, rows: pd.DataFrame | None, item_features: Tables, user_features: Tables
) -> Fit:
    fit.require_whole("fold_in")
    grown, new = with_data(fit, rows, item_features, user_features)
    users = new.user.unique()
    for stray in unknown_levels(fit, new)[:1]:
        warnings.warn(
            f"rows: the model has no level {stray:g}, so until an `update` such a rating counts as "
            f"the nearest of {_possible(fit).in_words()}",
            stacklevel=4,
        )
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
    """The fit over more data, from which it has yet to learn; and the new rows.

    An update says which fields it `widens`, and may bring new levels too.
    """
    check = _possible(fit, updates=widens is not None)
    encoding, encoded = fit.encoding.add(rows, item_features, user_features, widens, check)
    if wider := len(encoding.features) > len(fit.encoding.features):
        fit = widened(fit, encoding)
    old, settings, tensorizer, device = fit.posterior, fit.settings, fit.tensorizer, fit.device
    new = _completed(tensorizer.observations(encoding, encoded, device), old.rows).by_user()
    every, encoding = _merged(replace(fit, encoding=encoding), new)

    new_features = wider or item_features is not None or user_features is not None
    # Columns that are merged into the rows describe new users and items too.
    sides = ((e.user_features.nnz, e.item_features.nnz) for e in (encoding, fit.encoding))
    new_features |= len(set(sides)) > 1
    if new_features or len(encoding.items) > old.design.items:
        design = tensorizer.design(encoding, device)
    else:
        design = old.design.with_users(len(encoding.users))
    design = assembly.with_groups(settings, encoding, design, every, old.design.owner)
    posterior = replace(old, model=old.model.on(tensorizer.with_rows(design, every)), rows=every)
    if new_features:
        posterior = posterior.with_cold_items(old.item_counts)
    return replace(fit, encoding=encoding, posterior=posterior), new


def with_users(fit: Fit, users: Tensor) -> Posterior:
    """The posterior, with some sorted users fitted to their rows."""
    return fold_in.refitted(fit.posterior, users, mean_field(fit))


def mean_field(fit: Fit) -> fold_in.MeanField:
    rows = partial(preset.training_rows, fit.settings, items=fit.posterior.design.items)
    return fold_in.MeanField(planning.steps_of(fit.settings), rows)


def _merged(fit: Fit, new: Observations) -> tuple[Observations, Encoding]:
    """The rows that one fit to its own and the new ones would hold, and what it would set aside."""
    encoding, old, feedback = fit.encoding, fit.posterior.rows, fit.encoding.feedback
    if new.label is not None and old.label is None:  # an older file's sets are all different
        old = replace(old, label=old.choice)
    theirs = torch.isin(old.user, new.user)
    again, others = (old.take(mask.nonzero()[:, 0]) for mask in (theirs, ~theirs))
    both = again.then(new)
    rows = fit.tensorizer.rows(encoding, both).gathered(encoding.rules.pause)
    if rows.response is None and not encoding.shard:
        held = np.arange(len(rows)) < len(again)
        log = encoding.with_spare(rows.where(held)).then(rows.where(~held))
        encoding = replace(encoding, spare=feedback.spare(log))
    if both.time is not None:
        both = replace(both, time=both.time.new_tensor(rows.time))
    if both.weight is not None:
        both = replace(both, weight=both.weight.new_tensor(feedback.totalled(rows).weight))
    kept = both.take(fit.codes(np.flatnonzero(feedback.kept(rows))))
    return others.then(kept).by_user(), encoding


def _completed(new: Observations, old: Observations) -> Observations:
    """Rows with no times come a day after all others, and those with no weights weigh as usual."""
    if old.time is not None and new.time is None:
        last = old.time.max()
        new = replace(new, time=(last + (86_400 if is_clock(float(last)) else 1)).expand(len(new)))
    if old.weight is not None and new.weight is None:
        new = replace(new, weight=old.weight.median().expand(len(new)))
    return new


def unknown_levels(fit: Fit, rows: Observations) -> np.ndarray:
    """The ratings among `rows` that a model of levels has no level for, in the user's units."""
    units = fit.tensorizer
    if not units.levels or rows.response is None:
        return np.zeros(0)
    found = units.in_units(rows.response.unique().cpu().numpy())
    return found[~np.isin(found, units.levels)]


def _possible(fit: Fit, updates: bool = False) -> Possible:
    units, response = fit.tensorizer, fit.posterior.rows.response
    if response is None or not fit.likelihood.standardised:
        return Possible(fit.settings)
    scale = units.levels or tuple(units.in_units(torch.stack(response.aminmax()).cpu().numpy()))
    return Possible(fit.settings, scale, bool(units.levels) and not updates)

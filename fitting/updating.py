"""Going on from a fit with more data, so that items and shared weights learn from it too."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from torch.nn.functional import pad

from bpfis.data.columns import folded
from bpfis.data.encoding import Tables
from bpfis.data.encoding.fields import Field
from bpfis.data.errors import DataError
from bpfis.fitting import folding
from bpfis.fitting.fit import Fit
from bpfis.fitting.reading import Encoded
from bpfis.fitting.tables import fit_job
from bpfis.fitting.training import Job
from bpfis.inference import update
from bpfis.inference.addons.profiles import Profiles
from bpfis.ranking.tuning import refreshed

GROWN = 1.5  # a user or an item whose rows grow by more than this factor is nearly new


def updated(
    fit: Fit, rows: pd.DataFrame | None, item_features: Tables, user_features: Tables
) -> Fit:
    fit.require_whole("update")
    if fit.encoding.shard:
        raise DataError("update would move what shards share by one shard's rows; use fold_in")
    settings, before = fit.settings, {role: fit.row_counts(role) for role in ("user", "item")}

    def widens(field: Field) -> bool:
        """A model may have no place for a feature without a gate; a new segment has no rates."""
        segments = field.side == "user" and folded(field.column) == folded(settings.segments or "")
        return fit.tensorizer.has_sides and not segments

    fit, new = folding.with_data(fit, rows, item_features, user_features, widens)
    if (data := _outgrown(fit)) is not None:
        # An older file keeps the slab and the noise that it was fitted with.
        kept = {name: getattr(settings, name) for name in ("slab", "heavy_tails", "pair_rate")}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The setting .* has no effect")
            refit = fit_job(replace(fit.asked, **kept), Job(data, fit.device, fit.interaction))
        return replace(refit, asked=fit.asked)
    posterior, tensorizer, users = fit.posterior, fit.tensorizer, new.user.unique()
    counts = {role: fit.row_counts(role) for role in before}
    before = {role: pad(old, (0, len(counts[role]) - len(old))) for role, old in before.items()}
    share = 1 - int(before["user"].sum()) / len(posterior.rows)
    if posterior.sampled:
        # One sweep moves a user who has a few more rows, but not one who is new.
        posterior = folding.with_users(
            fit, (counts["user"] > GROWN * before["user"]).nonzero()[:, 0]
        )
    if tensorizer.profiles:
        tensorizer = replace(tensorizer, profiles=Profiles.fit(posterior.rows, posterior.design))
        design = tensorizer.with_rows(posterior.design, posterior.rows)
        posterior = update.reprofiled(posterior, design)
    items = (counts["item"] > GROWN * before["item"]).nonzero()[:, 0]
    mean_field = None if settings.structured(posterior.system) else folding.mean_field(fit)
    growth, size = update.Growth(users, items, share), settings.batch_size
    assert size is not None
    posterior = update.onward(posterior, growth, size, settings.sweeps or 0, mean_field)
    history = fit.history and refreshed(fit.history.tuned, posterior)
    fit = replace(fit, tensorizer=tensorizer, posterior=posterior, history=history)
    return replace(fit, updates=fit.updates + 1)


def _outgrown(fit: Fit) -> Encoded | None:
    """All its rows, if they now need another model: a log has come to repeat, or a level is new."""
    encoding, units, held = fit.encoding, fit.tensorizer, fit.posterior.rows
    if len(folding.unknown_levels(fit, held)):
        rows = units.rows(encoding, held)
        response = units.in_units(np.asarray(rows.response))
        return Encoded(encoding, replace(rows, response=response), None)
    if encoding.spare is None:
        return None
    rows = encoding.with_spare(units.rows(encoding, held))
    if (feedback := encoding.feedback.settled(rows)) is encoding.feedback:
        return None
    rules = replace(encoding.rules, pause=feedback.pause(rows))
    encoding = replace(encoding, feedback=feedback, rules=rules, spare=None)
    return Encoded(encoding, feedback.without_repeats(rows.gathered(rules.pause)), None)

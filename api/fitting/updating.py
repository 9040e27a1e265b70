"""Going on from a fit with more data, so that items and shared weights learn from it too."""

from dataclasses import replace

import pandas as pd
import torch

from bpfis.data.columns import folded
from bpfis.data.encoding import Tables
from bpfis.data.encoding.fields import Field
from bpfis.fitting import assembly, folding
from bpfis.fitting.fit import Fit
from bpfis.inference import update
from bpfis.inference.addons.history_fit import refreshed
from bpfis.inference.addons.profiles import Profiles
from bpfis.inference.posterior import Draws, Variational
from bpfis.serving.predictions import row_counts


def updated(
    fit: Fit, rows: pd.DataFrame | None, item_features: Tables, user_features: Tables
) -> Fit:
    fit.require_whole("update")
    settings, before = fit.settings, row_counts(fit, "user")

    def widens(field: Field) -> bool:
        """The preset has no place for a feature without a gate, and a new segment has no rates."""
        segments = field.side == "user" and folded(field.column) == folded(settings.segments or "")
        return not settings.preset and not segments

    fit, users = folding.with_data(fit, rows, item_features, user_features, widens)
    posterior, tensorizer = fit.posterior, fit.tensorizer
    lengths, index = posterior.rows.index_of(users)
    earlier = before[users.clamp(max=len(before) - 1)]
    share = float((lengths - earlier).sum()) / len(posterior.rows)
    if isinstance(posterior, Draws):
        # One sweep moves a user who has a few more rows, but not one who is new.
        posterior = folding.with_users(fit, users[lengths >= 2 * earlier])
    if tensorizer.profiles:
        tensorizer = replace(tensorizer, profiles=Profiles.fit(posterior.rows, posterior.design))
        design = tensorizer.with_rows(posterior.design, posterior.rows)
        posterior = update.reprofiled(posterior, design)
    if isinstance(posterior, Variational):
        assert settings.batch_size is not None
        every, theirs = (
            assembly.training_rows(settings, part, posterior.design.items)
            for part in (posterior.rows, posterior.rows.take(index))
        )
        plan = assembly.plan_for(settings)
        posterior = update.by_svi(posterior, every, theirs, plan, settings.batch_size, share)
    else:
        assert isinstance(posterior, Draws)
        with torch.no_grad():
            posterior = update.by_gibbs(posterior, share)
    history = fit.history and refreshed(fit.history.dials, posterior.rows, posterior.design.items)
    curves = fit.curves.copy()
    curves.attrs["updates"] = curves.attrs.get("updates", 0) + 1
    return replace(fit, tensorizer=tensorizer, posterior=posterior, history=history, curves=curves)

"""Gathering what the report shows from a fitted model."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from bpfis import serving
from bpfis.analysis.report import ReportData
from bpfis.analysis.tables import explanation
from bpfis.analysis.tables.selections import TOLERATED_DISPUTES
from bpfis.inference import summary
from bpfis.inference.chains import user_chunks
from bpfis.recommender import Recommender

# The report samples at most this many chunks, users and (user, feature) cells.
CHUNKS, USERS, CELLS = 12, 1000, 100_000
LIKELIHOODS = {"normal": "ratings", "bernoulli": "clicks", "softmax": "implicit feedback"}
Health = list[tuple[Literal["ok", "warning"], str]]


def sample_of_users(model: Recommender, chunks: int = CHUNKS) -> pd.Index:
    """Everyone, or evenly spaced runs of users: the sampler works on a run at a time."""
    design = model._fit.posterior.design
    edges = [*user_chunks(model._fit.posterior, summary.CHUNK).tolist(), design.users]
    most = min(USERS, max(CELLS // max(design.features, 1), 3))
    count = min(chunks, len(edges) - 1, max(most * (len(edges) - 1) // design.users, 1))
    chosen = np.linspace(0, len(edges) - 2, count).round().astype(int)
    return model.users[np.concatenate([np.arange(edges[c], edges[c + 1]) for c in chosen])[:most]]


def report_data(model: Recommender, users: Any = None) -> ReportData:
    fit = model._fit
    held = (
        "runs of users, evenly spaced in the order of their ids"
        if users is None
        else "those asked for"
    )
    users = sample_of_users(model) if users is None else model.users[model._known(users).tolist()]
    orders = fit.posterior.structure.orders
    inclusion = model.inclusion(users)
    no_pairs = inclusion[:0].rename(columns={"feature": "feature_a"}).assign(feature_b="", coin=0.0)
    recommendations = model.recommend(users)
    titles = fit.labels.titles[fit.encoding.item_codes(recommendations["item"])]
    codes = (
        fit.encoding.user_codes(recommendations["user"]),
        fit.encoding.item_codes(recommendations["item"]),
    )
    terms = explanation.explain(model._sampled(), serving.in_context(fit, *codes, None))
    ids = recommendations[["user", "item"]].iloc[terms.pop("row")].reset_index(drop=True)
    grouped = model.rates()["group"].nunique() > 1
    return ReportData(
        title=f"{fit.settings.model.upper()} on {LIKELIHOODS[fit.settings.likelihood]}",
        summary=describe(model),
        health=health(model),
        inclusion=inclusion,
        pairs=model.pair_inclusion(users) if 2 in orders else no_pairs,
        triples=model.inclusion(users, order=3) if 3 in orders else None,
        recommendations=recommendations.assign(title=titles),
        explanations=pd.concat([ids, terms], axis=1),
        total_users=len(model.users),
        held=held,
        curves=model.curves,
        group_rates=model.rates() if grouped else None,
        membership=model.membership(users) if grouped else None,
    )


def describe(model: Recommender) -> dict[str, str]:
    fit, gated = model._fit, model.features["gated"]
    settings = fit.settings
    sizes = (
        f"{len(fit.posterior.rows):,} rows, {len(model.users):,} users, {len(model.items):,} items"
    )
    prior = (
        f"heredity {settings.rule.name}, " if fit.posterior.structure.selects else "no selection, "
    )
    return {
        "Data": sizes,
        "Features": f"{gated.sum():,} gated, {(~gated).sum():,} always on",
        "Model": f"{settings.model}, {prior}k = {settings.k}",
        "Negligible effect": f"below {model._sampled().epsilon:.2g}",
    }


def health(model: Recommender) -> Health:
    """How far the fit can be trusted, in plain words. It covers the users sampled so far."""
    settings, curves, selections = model._fit.settings, model.curves, model._sampled()
    notes: Health = []

    def note(fine: bool, *words: str) -> None:
        notes.append(("ok" if fine else "warning", " ".join(words)))

    if curves["validation"].isna().all():
        note(False, "The fit had no validation rows, so nothing checked for overfitting.")
    else:
        best = f"epoch {curves.attrs['best_epoch']} of {len(curves)}"
        note(True, f"Validation {curves.attrs['metric']} was best at {best}, which was kept.")
    if selections.source == "guide":
        note(
            False,
            "The sampler does not cover this model, so these are the guide's probabilities,",
            "which can be overconfident.",
        )
    elif selections.disputed > TOLERATED_DISPUTES:
        share = f"{selections.disputed:.0%} of selections"
        note(False, f"The sampler's chains disagree on {share}, so the probabilities are rough.")
    else:
        note(True, f"The sampler's chains agree on {1 - selections.disputed:.1%} of selections.")
    if settings.refine:
        note(True, "The shared weights were sampled too, so their uncertainty is included.")
    elif settings.kl_weight != 1:
        note(
            False,
            "The shared weights come from a tempered variational fit (KL weight",
            f"{settings.kl_weight:g}), which understates their uncertainty.",
        )
    else:
        note(True, "The shared weights come from a variational fit, not from the sampler.")
    if settings.pairs == "pooled":
        note(False, "Training pooled the pairs' coins, which is an approximation.")
    return notes

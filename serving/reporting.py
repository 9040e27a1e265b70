"""Gathering what the report shows from a fitted model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.report.page import ReportData
from bpfis.analysis.tables.population import matters_to, name_of
from bpfis.fitting.fit import Fit
from bpfis.inference.summary import CHUNK
from bpfis.inference.user_rows import user_chunks
from bpfis.model.sparse.batch import SETS
from bpfis.serving import conjoint, groups
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.lists import recommend
from bpfis.serving.queries import in_context
from bpfis.serving.scores import least_liked
from bpfis.serving.selections import inclusion, pairs_or_none

# The report samples at most this many chunks, users and (user, feature) cells.
CHUNKS, USERS, CELLS = 12, 2000, 100_000
SETS_JUDGED = 3000  # of each order, for the population
Health = list[tuple[str, str]]


def sample_of_users(fit: Fit, chunks: int = CHUNKS) -> pd.Index:
    """Everyone, or evenly spaced runs of users, which are quicker to sample than scattered ones."""
    design = fit.posterior.design
    edges = fit.once("runs of users", lambda: user_chunks(fit.posterior, CHUNK).tolist())
    most = min(USERS, max(CELLS // max(design.features, 1), 3))
    count = min(chunks, len(edges) - 1, max(most * (len(edges) - 1) // design.users, 1))
    chosen = np.linspace(0, len(edges) - 2, count).round().astype(int)
    codes = np.concatenate([np.arange(edges[c], edges[c + 1]) for c in chosen])
    return fit.encoding.users[codes[:most]]


def report_data(fit: Fit, users: Any = None, unlisted: pd.DataFrame | None = None) -> ReportData:
    """`unlisted` are (user, item) pairs that users have had, beside the fit's own rows."""
    fit.require_whole("report")
    encoding, held = fit.encoding, "those asked for"
    if users is None:
        users, held = sample_of_users(fit), "runs of users, evenly spaced in the order of their ids"
    known = fit.known(users)
    users, rates = encoding.users[known.tolist()], groups.rates(fit)
    tables = {1: inclusion(fit, users), 2: pairs_or_none(fit, users)}
    tables |= {3: inclusion(fit, users, 3)} if 3 in fit.posterior.system.orders else {}
    lists, terms = _lists(fit, users, unlisted, tables[1])
    studied = conjoint.has_attributes(fit)
    grouped = rates["group"].nunique() > 1
    return ReportData(
        title=f"{fit.settings.model.upper()} on {encoding.feedback.label}",
        summary=describe(fit),
        health=health(fit),
        inclusion=tables[1],
        pairs=tables[2],
        triples=tables.get(3),
        population=pd.concat(map(partial(_population, fit), tables, tables.values())),
        selects=fit.posterior.system.selects,
        liked=least_liked(fit) if "like" in kind_of(fit).scored.names else None,
        by_guide=fit.selections().judged and not fit.tables_follow_scores,
        held_out=unlisted is not None,
        recommendations=lists,
        explanations=terms,
        part_worths=conjoint.part_worths(fit, None, conjoint.usual_price(fit), 0.9)
        if studied
        else None,
        importance=conjoint.importance(fit, None, 0.9) if studied else None,
        total_users=len(encoding.users),
        held=held,
        curves=fit.curves,
        group_rates=rates if grouped else None,
        membership=groups.membership(fit, known) if grouped else None,
    )


def _lists(
    fit: Fit, users: pd.Index, unlisted: pd.DataFrame | None, features: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Users' recommendations, and the terms of each one's score."""
    encoding = fit.encoding
    if not encoding.has_items:
        terms = ["user", "item", "term", "kind", "probability", "contribution"]
        return pd.DataFrame(columns=["user", "item", "rank", "title"]), pd.DataFrame(columns=terms)
    if unlisted is not None:
        unlisted = unlisted[unlisted["user"].isin(users)].rename(columns=encoding.roles)
    lists = recommend(fit, users, exclude=unlisted, reasons=True)
    codes = encoding.user_codes(lists["user"]), encoding.item_codes(lists["item"])
    terms = kind_of(fit).account(in_context(fit, *codes, None), features)
    ids = lists[["user", "item"]].iloc[terms.pop("row")].reset_index(drop=True)
    return lists.assign(title=fit.labels.titles[codes[1]]), pd.concat([ids, terms], axis=1)


def _population(fit: Fit, order: int, table: pd.DataFrame) -> pd.DataFrame:
    """Of every feature, or of the sets with most rows."""
    selections = fit.selections()
    if order > 1:
        names = name_of(table)
        largest = table["rows"].groupby(names).sum().nlargest(SETS_JUDGED).index
        table = selections.with_whole_effects(table[names.isin(largest)], order)
    table = table if fit.posterior.system.selects else table.assign(matters=0.0)
    found = matters_to(table, selections.epsilon)
    found.insert(1, "order", order)
    return found


def describe(fit: Fit) -> dict[str, str]:
    settings, labels, rule = fit.settings, fit.labels, fit.posterior.system.heredity
    rows, users, items = len(fit.posterior.rows), len(labels.users), len(labels.items)
    prior = f"heredity {rule.name}" if rule else "no selection"
    slab = f", slab {settings.slab}" if rule else ""
    of_items = f", {items:,} items" * fit.encoding.has_items
    return {
        "Data": f"{rows:,} rows, {users:,} users{of_items}",
        "Features": f"{len(fit.tensorizer.gated):,} gated, {len(labels.sides):,} always on",
        "Model": f"{settings.model}, {prior}{slab}, k = {settings.k}",
        "Negligible effect": f"below {fit.selections().epsilon:.2g}",
    }


def health(fit: Fit, warned: Iterable[str] = (), supported: bool = True) -> Health:
    """How far the fit can be trusted, in plain words. It covers the users sampled so far.

    `warned` are the warnings that were given on the way, and `supported` is false if checks
    have not borne personal claims out. The last entry is the verdict.
    """
    settings, curves, selections = fit.settings, fit.curves, fit.selections()
    notes: Health = []

    def note(fine: bool, *words: str) -> None:
        notes.append(("ok" if fine else "warning", " ".join(words)))

    if curves["validation"].isna().all():
        note(False, "The fit had no validation rows, so nothing checked for overfitting.")
    elif curves.attrs["best_epoch"] == len(curves):
        last = curves["validation"].dropna().iloc[-1]
        note(
            True,
            f"SVI ran {len(curves)} epochs, to validation {curves.attrs['metric']} of {last:.4g}.",
        )
    else:
        best = f"epoch {curves.attrs['best_epoch']} of {len(curves)}"
        note(True, f"Validation {curves.attrs['metric']} was best at {best}, which was kept.")
    settled, method = fit.method()
    note(settled, method)
    complaint = selections.complaint()
    if not selections.judged:
        note(
            False,
            "This model's weights cannot be summed out, so these are mean-field probabilities,",
            "which can be overconfident.",
        )
    elif complaint:
        note(False, complaint)
    else:
        share = f"{1 - selections.failed:.1%} of selections"
        note(True, f"{selections.who} agree on {share}; any others are starred.")
    if fit.posterior.sampled:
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
    for order, sets in fit.tensorizer.kept_sets.items():
        note(True, f"Only the {len(sets):,} best supported {SETS[order]} are in the model.")
    mirrored = fit.posterior.system.selects and not fit.posterior.system.tastes
    if mirrored:
        note(
            False,
            "Under this slab a gate switches a weight that users share, so being off can be a",
            "taste too, and selections can change with the seed. The personal slab mends that.",
        )
    # A sampler's complaint is repeated as it covers more users, and the last stands above.
    told = tuple(text.partition(" on ")[0][:40] for level, text in notes if level == "warning")
    warnings = [("warning", text) for text in dict.fromkeys(warned) if not text.startswith(told)]
    rough = warnings or not selections.judged or complaint or not settled
    verdict = "Predictions and lists, as far as held-out rows bear them out. "
    if not supported:
        verdict += "Not what matters to any one user: the conclusion at the top says why."
    elif rough or mirrored:
        verdict += "Take what matters to a user as a lead, and check it against the warnings above."
    else:
        verdict += "Also what matters to a user, where they have plenty of rows."
    return [*notes, *warnings, ("verdict", verdict)]

"""Fitting several priors to one split, and saying which predicts better."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq

from bpfis.analysis import metrics
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.data.encoding import Tables
from bpfis.data.errors import DataError
from bpfis.data.splits import Split
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_tables
from bpfis.inference import pair_rates, summary
from bpfis.inference.mcmc.users import user_chunks
from bpfis.inference.scoring import row_scores
from bpfis.model.heredity import Heredity
from bpfis.serving import groups, predictions
from bpfis.serving.reporting import sample_of_users
from bpfis.serving.selections import inclusion
from bpfis.settings import PI1, Settings

# A difference is clear when it exceeds this many standard errors, and this much log density a
# row. Two fits of one model differ by very little, but by it in nearly every row.
CLEAR, NEGLIGIBLE = 2.0, 0.001
BY_PARENTS = ("on_with_none", "on_with_one", "on_with_both")


@dataclass(frozen=True, eq=False)
class Comparison:
    table: pd.DataFrame  # a row for each prior
    best: str | None  # None when there is no clear difference
    verdict: str
    models: dict[str, Any]  # by prior: its Recommender, or inside the package its Fit


def compare_fits(
    priors: list[Settings],
    match_density: bool,
    train: pd.DataFrame,
    test: pd.DataFrame,
    *features: Tables,
    judged: pd.DataFrame | None = None,
    **options: Any,
) -> Comparison:
    """`bpfis.compare`, of settings that differ in their prior. `options` go to `fit_tables`.

    The verdict is on the rows `judged`, which by default are those of `test`.
    """
    slabs, rules = [str(one.slab) for one in priors], [one.rule.name for one in priors]
    varied = [names for names in (slabs, rules) if len(set(names)) > 1]
    names = [", ".join(parts) for parts in zip(*varied, strict=True)]
    if len(set(names)) < max(len(priors), 2):
        raise ValueError("compare needs two or more different priors")
    priors = _matched(priors) if match_density else priors
    fits = {
        name: fit_tables(one, train, *features, **options)
        for name, one in zip(names, priors, strict=True)
    }
    found, validation = judge(fits, test if judged is None else judged), options.get("validation")
    details = [
        accuracy(fit, train, test, validation) | _selected(fit) | _by_parents(fit)
        for fit in fits.values()
    ]
    return replace(found, table=found.table.join(pd.DataFrame(details)))


def judge(models: dict[str, Fit], test: pd.DataFrame) -> Comparison:
    """Each model's mean log density, and its paired difference from the best, clustered by user."""
    densities = pd.DataFrame({n: predictions.log_density(fit, test) for n, fit in models.items()})
    encoding = next(iter(models.values())).encoding
    user = test[encoding.column(test, "user")].astype(str).to_numpy()
    scored = np.isfinite(densities).all(axis=1).to_numpy()
    if not scored.any():
        raise DataError("test: none of its rows can be scored")
    densities, user = densities[scored], user[scored]
    leader = densities.mean().idxmax()
    table = pd.DataFrame(
        [
            (name, density.mean(), *metrics.paired_difference(density, densities[leader], user))
            for name, density in densities.items()
        ],
        columns=["prior", "log_density", "difference", "standard_error"],
    )
    clear = -table["difference"] > (CLEAR * table["standard_error"]).clip(lower=NEGLIGIBLE)
    close = table.loc[~clear & (table["prior"] != leader), "prior"]
    if close.empty:
        verdict = f"{leader} predicts held-out rows best, by over {CLEAR:g} standard errors"
        return Comparison(table, leader, verdict, models)
    verdict = f"no clear difference: {leader} leads, but {' and '.join(close)} could be as good"
    return Comparison(table, None, verdict, models)


def accuracy(
    fit: Fit, train: pd.DataFrame, test: pd.DataFrame, validation: pd.DataFrame | None
) -> dict[str, float]:
    """RMSE for ratings, AUC for clicks, and the ranking metrics for implicit feedback."""
    encoding = fit.encoding
    if encoding.feedback.metric == "ranking":
        parts = []
        for frame in (train, train[:0] if validation is None else validation, test):
            rows = encoding.pairs(frame)
            known = (rows.user >= 0) & (rows.item >= 0)
            parts.append(pd.DataFrame({"user": rows.user[known], "item": rows.item[known]}))

        def scorer(user: Sequence[int], item: Sequence[int]) -> np.ndarray:
            ids = encoding.users[np.asarray(user)], encoding.items[np.asarray(item)]
            return predictions.scores(fit, *ids, None)

        return ranking_metrics(rank_held_out(scorer, Split(*parts), range(len(encoding.items))))
    held_out = encoding.held_out(test)
    assert held_out.response is not None
    if encoding.feedback.metric == "auc":
        score = row_scores(fit.posterior, fit.observations(held_out)).cpu().numpy()
        return {"auc": metrics.auc(score, held_out.response)}
    mean = predictions.means(fit, fit.observations(held_out))
    return {"rmse": metrics.rmse(mean, held_out.response)}


def _matched(priors: list[Settings]) -> list[Settings]:
    pi1, pi2 = priors[0].pi1 or PI1, priors[0].pi2
    if isinstance(pi1, Mapping) or priors[0].learn_rates:
        raise ValueError("match_density needs one fixed pi1")

    def density(rule: Heredity, pi1: float, pi2: float) -> float:
        return float(rule.select([torch.tensor(pi1, dtype=torch.float64)] * 2, pi2))

    target, matched = density(priors[0].rule, pi1, pi2), []
    for prior in priors:
        rule = prior.rule
        # Without heredity, pi1 has no say in how many pairs are on.
        name = "pi2" if rule.none == rule.some == rule.all else "pi1"

        def excess(rate: float, rule: Heredity = rule, name: str = name) -> float:
            return density(rule, **{"pi1": pi1, "pi2": pi2} | {name: rate}) - target

        if excess(1e-6) * excess(1 - 1e-6) > 0:
            raise ValueError(f"no {name} gives the prior {rule.name} a density of {target:.3g}")
        rate: Any = {name: round(brentq(excess, 1e-6, 1 - 1e-6), 6)}
        matched.append(replace(prior, **{"pi1": pi1} | rate))
    return matched


def _selected(fit: Fit) -> dict[str, float]:
    """For a typical user, how many of the features and pairs in their rows are on; and pi2."""
    posterior, users, rates = fit.posterior, sample_of_users(fit, chunks=3), groups.rates(fit)
    found = {"pi1": np.mean(rates["rate"]), "pi2": rates.attrs.get("pi2", fit.settings.pi2)}
    for name, order in (("features_on", 1), ("pairs_on", 2)):
        table = inclusion(fit, users, order)
        found[name] = table.loc[table["rows"] > 0, "probability"].sum() / len(users)
    quantiles = [np.nan] * 3
    if "pi2" in rates.attrs and posterior.model.samples_users and found["pairs_on"]:
        first = torch.arange(int(user_chunks(posterior, 4 * summary.CHUNK)[1]), device=fit.device)
        with torch.inference_mode():
            below = pair_rates.coin_rate(posterior, first).cpu().numpy().cumsum()
        quantiles = pair_rates.RATE_GRID.numpy()[np.searchsorted(below, [0.5, 0.05, 0.95])].tolist()
    return found | dict(zip(("pi2_median", "pi2_low", "pi2_high"), quantiles, strict=True))


def _by_parents(fit: Fit) -> dict[str, float]:
    """The median and a 90% interval of each share of `on_by_parents`."""
    posterior, shares = fit.posterior, torch.full((3, 1), torch.nan)
    if posterior.system.selects and posterior.system.orders and posterior.model.samples_users:
        with torch.inference_mode():
            shares = pair_rates.on_by_parents(posterior).cpu()
    found = shares.nanquantile(torch.tensor([0.5, 0.05, 0.95]), 1).T.flatten().tolist()
    names = (f"{name}{end}" for name in BY_PARENTS for end in ("", "_low", "_high"))
    return dict(zip(names, found, strict=True))

"""Fitting several priors to one split, and saying which predicts better."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq

from bpfis import serving
from bpfis.analysis import metrics
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.data.errors import DataError
from bpfis.data.features import Tables
from bpfis.data.splits import Split
from bpfis.inference import summary
from bpfis.inference.chains import user_chunks
from bpfis.inference.gibbs import can_sample
from bpfis.isolation import isolated
from bpfis.model.priors import Heredity
from bpfis.recommender import Recommender
from bpfis.reporting import sample_of_users
from bpfis.settings import Settings

# A difference is clear when it exceeds this many standard errors, and this much log density a
# row. Two fits of one model differ by very little, but by it in nearly every row.
CLEAR, NEGLIGIBLE = 2.0, 0.001


@dataclass(frozen=True, eq=False)
class Comparison:
    table: pd.DataFrame  # a row for each prior
    best: str | None  # None when there is no clear difference
    verdict: str
    models: dict[str, Recommender]


def compare(
    train: pd.DataFrame,
    test: pd.DataFrame,
    item_features: Tables = None,
    user_features: Tables = None,
    *,
    heredity: Sequence[str | Heredity] = ("strong", "weak", "none"),
    validation: pd.DataFrame | None = None,
    context: Sequence[str] | None = None,
    match_density: bool = False,
    **settings: Any,
) -> Comparison:
    """Fit each prior to `train`, and compare their log predictive densities on `test`.

    With `match_density`, the rates of the others are set so that each prior expects as many
    pairs to be on as the first does. Other keywords are settings of `Recommender`.
    """
    rules = [Settings(heredity=one).rule for one in heredity]
    if isinstance(heredity, str) or len(set(rules)) < max(len(rules), 2):
        raise ValueError("compare needs two or more different priors")
    rates = _matched(rules, settings) if match_density else [{} for _ in rules]
    models = {}
    for given, rule, own in zip(heredity, rules, rates, strict=True):
        chosen: dict[str, Any] = settings | own
        model = Recommender(heredity=given, **chosen)
        models[rule.name] = model.fit(
            train, item_features, user_features, validation=validation, context=context
        )

    with isolated():
        found = judge(models, test)
        details = [accuracy(m, train, test, validation) | _selected(m) for m in models.values()]
    return replace(found, table=found.table.join(pd.DataFrame(details)))


def judge(models: dict[str, Recommender], test: pd.DataFrame) -> Comparison:
    """Each model's mean log density, and its paired difference from the best, clustered by user."""
    densities = pd.DataFrame({n: serving.log_density(m._fit, test) for n, m in models.items()})
    encoding = next(iter(models.values()))._fit.encoding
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
    verdict = f"no clear difference between {leader} and {', '.join(close)}"
    return Comparison(table, None, verdict, models)


def accuracy(
    model: Recommender, train: pd.DataFrame, test: pd.DataFrame, validation: pd.DataFrame | None
) -> dict[str, float]:
    """RMSE for ratings, AUC for clicks, and the ranking metrics for implicit feedback."""
    fit = model._fit
    if fit.settings.likelihood == "softmax":
        parts = []
        for frame in (train, train[:0] if validation is None else validation, test):
            rows = fit.encoding.pairs(frame)
            known = (rows.user >= 0) & (rows.item >= 0)
            parts.append(pd.DataFrame({"user": rows.user[known], "item": rows.item[known]}))
        users, items = model.users, model.items

        def scorer(user: Sequence[int], item: Sequence[int]) -> np.ndarray:
            return model.scores(users[np.asarray(user)], items[np.asarray(item)])

        return ranking_metrics(rank_held_out(scorer, Split(*parts), range(len(items))))
    held_out = fit.encoding.held_out(test)
    assert held_out.response is not None
    score = fit.posterior.scores(fit.observations(held_out)).double().cpu().numpy()
    if fit.settings.likelihood == "bernoulli":
        return {"auc": metrics.auc(score, held_out.response)}
    return {"rmse": metrics.rmse(score * fit.layout.spread + fit.layout.centre, held_out.response)}


def _matched(rules: list[Heredity], settings: Mapping[str, Any]) -> list[dict[str, float]]:
    pi1, pi2 = settings.get("pi1", Settings.pi1), settings.get("pi2", Settings.pi2)
    if isinstance(pi1, Mapping) or settings.get("learn_rates"):
        raise ValueError("match_density needs one fixed pi1")

    def density(rule: Heredity, pi1: float, pi2: float) -> float:
        return float(rule.select([torch.tensor(pi1, dtype=torch.float64)] * 2, pi2))

    target, matched = density(rules[0], pi1, pi2), []
    for rule in rules:
        # Without heredity, pi1 has no say in how many pairs are on.
        name = "pi2" if rule.none == rule.some == rule.all else "pi1"

        def excess(rate: float, rule: Heredity = rule, name: str = name) -> float:
            return density(rule, **{"pi1": pi1, "pi2": pi2} | {name: rate}) - target

        if excess(1e-6) * excess(1 - 1e-6) > 0:
            raise ValueError(f"no {name} gives the prior {rule.name} a density of {target:.3g}")
        matched.append({name: round(brentq(excess, 1e-6, 1 - 1e-6), 6)})
    return matched


def _selected(model: Recommender) -> dict[str, float]:
    """For a typical user, how many of the features and pairs in their rows are on; and pi2."""
    posterior, users = model._fit.posterior, sample_of_users(model, chunks=3)
    found = {"pi1": np.mean(model.rates()["rate"]), "pi2": model.settings["pi2"]}
    for name, order in (("features_on", 1), ("pairs_on", 2)):
        table = model.inclusion(users, order=order)
        found[name] = table.loc[table["rows"] > 0, "probability"].sum() / len(users)
    quantiles = [np.nan] * 3
    rule, sampled = posterior.structure.rule, can_sample(posterior.members[0].model)
    if rule.has_coin and sampled and found["pairs_on"]:
        firsts = user_chunks(posterior, 4 * summary.CHUNK).tolist()
        first = torch.arange([*firsts, posterior.design.users][1], device=model._fit.device)
        with torch.inference_mode():
            below = summary.coin_rate(posterior, first).cumsum(0).cpu().numpy()
        quantiles = summary.RATE_GRID.numpy()[np.searchsorted(below, [0.5, 0.05, 0.95])].tolist()
    return found | dict(zip(("pi2_median", "pi2_low", "pi2_high"), quantiles, strict=True))

"""How well a fit predicts the test rows, beside a plain baseline."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from bpfis.analysis import metrics
from bpfis.analysis.baselines import PooledLogit, popularity, tuned_biases
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.analysis.evaluation.ranking import Scorer
from bpfis.data.encoding import Rows
from bpfis.data.splits import Split
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_job, job_for
from bpfis.inference.mcmc.record import WELL_OBSERVED
from bpfis.inference.nesting import under
from bpfis.inference.posterior import Posterior
from bpfis.inference.scoring import row_scores
from bpfis.serving import offers, predictions
from bpfis.serving.chances import least_liked
from bpfis.settings import SWAPPED, Settings
from bpfis.studying.material import Material

Results = dict[str, dict[str, float]]  # by system, and then by metric
RANKED_USERS = 10_000  # a sample, where there are more


def accuracy(fit: Fit, material: Material) -> dict[str, float]:
    """RMSE for ratings, AUC for clicks, ranks for implicit feedback, and hits for choice sets."""
    if fit.likelihood.in_sets:
        return _of_sets(offers.outcomes(fit, fit.observations(material.test)))
    if fit.encoding.feedback.metric == "ranking":
        return _ranked(fit, _scorer(fit), material.split)
    return _of_responses(fit, material.test)


def results(fit: Fit, material: Material) -> Results:
    """Of the fit, of a baseline, and of the same model with everything selected."""
    split, feedback = material.split, fit.encoding.feedback
    found = {"test": accuracy(fit, material), "baseline": _baseline(fit, material)}
    if (
        feedback.graded
        and feedback.lists
        and (liked := split.test["rating"] >= least_liked(fit)).any()
    ):
        for name, scorer in {"test": _scorer(fit), "baseline": popularity(split.train)}.items():
            ranked = _ranked(fit, scorer, replace(split, test=split.test[liked]))
            found[name]["liked_ndcg@10"] = ranked["full_ndcg@10"]
    if fit.tensorizer.sittings:
        untimed = replace(material.test, time=None)
        found["test"]["untimed_rmse"] = _of_responses(fit, untimed)["rmse"]
    for start in fit.starts:
        found["guide"] = _of_guide(fit, start, material)
    if (settings := _everything_selected(fit)) is not None:
        dense = fit_job(settings, job_for(settings, material.data, fit.interaction))
        found["everything_selected"] = accuracy(dense, material)
    return found


def _of_guide(fit: Fit, start: Posterior, material: Material) -> dict[str, float]:
    """Of the guide that the chains started from; and its probabilities' correlation with theirs."""
    found = accuracy(replace(fit, posterior=start, history=None), material)
    if cells := under("1", fit.posterior.tallies):
        judged = cells["rows"] >= WELL_OBSERVED
        guide = start.stacked_means({"cells": cells["key"]})["gate"][:, 0]
        both = torch.stack([guide, cells["probability"].float()])[:, judged]
        if judged.sum() > 2 and both.std(1).all():
            found["correlation"] = float(both.corrcoef()[0, 1])
    return found


def in_words(found: Results, fit: Fit) -> dict[str, str]:
    """A line for each system, by its label."""
    labels = {
        "test": fit.settings.model,
        "guide": "its guide alone",
        "everything_selected": "everything selected",
        "baseline": "biases only" if fit.encoding.feedback.responds else "popularity",
    }
    labels |= {"baseline": "one logit for all"} if fit.likelihood.in_sets else {}
    names = {"rmse": "test RMSE", "auc": "test AUC"}
    names |= {"log_probability": "test log probability", "hit_rate": "hit rate"}
    names |= {"hr@10": "HR@10 among 100", "full_ndcg@10": "full NDCG@10"}
    names["untimed_rmse"] = "or without the test rows' times"
    names["correlation"] = "probabilities' correlation with the chains'"
    lines = {
        label: ", ".join(f"{names[m]} {v:.4f}" for m, v in found[key].items() if m in names)
        for key, label in labels.items()
        if key in found
    }
    if "liked_ndcg@10" in found["test"]:
        ours, theirs = (found[key]["liked_ndcg@10"] for key in ("test", "baseline"))
        liked = f"on test ratings of {least_liked(fit):.3g} and over"
        lines["lists"] = f"NDCG@10 {ours:.4f} {liked}; popularity {theirs:.4f}"
    return lines


def _of_responses(fit: Fit, test: Rows) -> dict[str, float]:
    rows = fit.observations(test)
    assert test.response is not None
    if fit.encoding.feedback.metric == "auc":
        return {"auc": metrics.auc(row_scores(fit.posterior, rows).cpu().numpy(), test.response)}
    return {"rmse": metrics.rmse(predictions.means(fit, rows), test.response)}


def _scorer(fit: Fit) -> Scorer:
    """Of codes, by what lists are ordered by."""

    def scorer(user: Sequence[int], item: Sequence[int]) -> np.ndarray:
        ids = fit.encoding.users[np.asarray(user)], fit.encoding.items[np.asarray(item)]
        return predictions.scores(fit, *ids, None, "auto")

    return scorer


def _ranked(fit: Fit, scorer: Scorer, split: Split) -> dict[str, float]:
    catalogue = range(len(fit.encoding.items))
    return ranking_metrics(rank_held_out(scorer, split, catalogue, max_users=RANKED_USERS))


def _of_sets(outcomes: pd.DataFrame) -> dict[str, float]:
    return {
        "log_probability": outcomes["log_probability"].mean(),
        "hit_rate": outcomes["hit"].mean(),
    }


def _baseline(fit: Fit, material: Material) -> dict[str, float]:
    metric, split, test = fit.encoding.feedback.metric, material.split, material.test
    if test.choice is not None and test.response is not None:
        chances = PooledLogit.fit(fit.encoding, material.data.rows).chances(test)
        return _of_sets(metrics.of_choices(test.user, test.choice, test.response, chances))
    if metric == "ranking":
        return _ranked(fit, popularity(split.train), split)
    predicted = tuned_biases(split.train, split.validation).predict(split.test)
    measure = metrics.auc if metric == "auc" else metrics.rmse
    return {metric: measure(predicted, split.test["rating"])}


def _everything_selected(fit: Fit) -> Settings | None:
    asked = fit.asked
    name = {"bp-fm": "fm", "fis": "fm", "bp-nfm": "nfm"}.get(asked.model)
    if name is None or asked.preset or not fit.posterior.design.features:
        return None
    of_selection = {"groups", "segments", "share_selections", "learn_rates", "population"}
    of_selection |= {"heredity", "pi1", "pi2", "pair_rate", "pairs", *SWAPPED} | (
        {"slab"} if asked.personal else set()
    )
    kept = {key: value for key, value in asked.changed().items() if key not in of_selection}
    kept |= {"k": asked.k or None}
    kept |= {"history": False} if fit.encoding.feedback.graded else {}
    return replace(Settings(**kept), model=name, refine=fit.settings.refine)

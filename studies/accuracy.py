"""How well a fit predicts the test rows, beside a plain baseline."""

from dataclasses import replace

import torch

from bpfis.analysis.evaluation import ranking_metrics
from bpfis.analysis.evaluation.judges import Judge
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_job, job_for
from bpfis.inference.columns import WELL_OBSERVED
from bpfis.inference.nesting import under
from bpfis.inference.posterior import Posterior
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.scores import least_liked
from bpfis.settings import SWAPPED, Settings
from bpfis.studies.material import Material

Results = dict[str, dict[str, float]]  # by system, and then by metric
RANKED_USERS = 10_000  # a sample, where there are more


def accuracy(fit: Fit, material: Material) -> dict[str, float]:
    """RMSE for ratings, AUC for clicks, ranks for implicit feedback, and hits for choice sets."""
    return _judge(fit, material).figures(kind_of(fit).answers(material.test))


def _judge(fit: Fit, material: Material) -> Judge:
    kind, items = kind_of(fit), range(len(fit.encoding.items))
    return kind.judge(material.split, items, max_users=RANKED_USERS, liked=kind.liked)


def results(fit: Fit, material: Material) -> Results:
    """Of the fit, of a baseline, and of the same model with everything selected."""
    kind, judge, found = kind_of(fit), _judge(fit, material), Results()
    baseline = kind.baseline(judge.split, material.data.rows, material.test)
    any_liked = kind.liked is not None and judge.split.test["rating"].max() >= kind.liked
    for name, system in {"test": kind.answers(material.test), "baseline": baseline}.items():
        found[name] = judge.figures(system)
        if any_liked and (ranks := judge.ranks(system)) is not None:
            found[name]["liked_ndcg@10"] = ranking_metrics(ranks)["full_ndcg@10"]
    if fit.tensorizer.sittings:
        untimed = kind.answers(replace(material.test, time=None))
        found["test"]["untimed_rmse"] = judge.figures(untimed)["rmse"]
    for start in fit.posterior.starts:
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
        "baseline": kind_of(fit).baseline_name,
    }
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
    if kind_of(fit).liked is not None:  # ratings' history orders lists, and predicts nothing
        kept["history"] = False
    return replace(Settings(**kept), model=name, refine=fit.settings.refine)

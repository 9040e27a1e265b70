"""The paper's study: every system on implicit feedback, under leave-one-out.

Each fit's ranks are kept in a file of their own, so a study resumes, and its tables and figures
are drawn from whatever has been run.
"""

import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bpfis.analysis import plots
from bpfis.analysis.baselines import popularity
from bpfis.analysis.evaluation import as_table, ranking_metrics, summarize
from bpfis.analysis.evaluation.judges import Answers
from bpfis.analysis.evaluation.sources import Source
from bpfis.data import datasets
from bpfis.data.atomic import replacing
from bpfis.data.errors import DataError
from bpfis.data.tables import write_csv
from bpfis.fitting.tables import fit_tables
from bpfis.model.names import SYSTEMS as MODELS
from bpfis.serving.kinds.table import kind_of
from bpfis.settings import Settings
from bpfis.studies import showcase
from bpfis.studies.outputs import save_figure

_log = logging.getLogger("bpfis")

# The history's weights would hide the differences between systems, so only one has them.
SYSTEMS: dict[str, dict[str, Any] | None] = {
    "popularity": None,
    **{name: {"model": name, "history": False} for name in reversed(MODELS)},
    "bp-fm-strong": {"heredity": "strong", "history": False},
    "bp-fm-personal": {"slab": "personal", "history": False},
    "bp-fm-personal-strong": {"slab": "personal", "heredity": "strong", "history": False},
    "bp-fm-history": {},
    "bp-fm-paper": {"preset": "paper"},
    "bp-nfm-paper": {"preset": "paper", "model": "bp-nfm"},
}
SIZED = ("fm", "sfm", "afm", "nfm", "bp-fm", "bp-nfm")  # the paper's six
CURVES = ("fm", "bp-fm", "nfm", "bp-nfm")
ABLATED = ("fm", "fis", "bp-fm", "bp-fm-strong", "bp-fm-personal", "nfm", "bp-nfm")
# What each of the paper's claims needs: that the first system of each pair beats the second.
CLAIMS = {
    "selection helps": [
        ("bp-fm", "fm"),
        ("bp-fm-personal", "fm"),
        ("bp-nfm", "nfm"),
    ],
    "personal beats common": [("bp-fm", "fis"), ("bp-fm-personal", "fis"), ("bp-fm", "sfm")],
    "a network helps": [("bp-nfm", "bp-fm"), ("bp-nfm-paper", "bp-fm-paper")],
    "weak beats strong": [("bp-fm", "bp-fm-strong"), ("bp-fm-personal", "bp-fm-personal-strong")],
}
QUICK_USERS, QUICK_ITEMS = 40, 150


@dataclass(frozen=True)
class Experiments:
    out: Path
    seeds: list[int]
    sizes: list[int]
    max_users: int | None
    settings: dict[str, Any]
    quick: bool  # on a small part of each data set

    def path(self, dataset: str, system: str, k: int, seed: int) -> Path:
        return self.out / "fits" / f"{dataset}-{system}-k{k}-seed{seed}.parquet"

    def results(self, dataset: str, system: str, k: int) -> list[pd.DataFrame]:
        """Up to the first seed that is missing, since systems are paired seed by seed."""
        frames = []
        for seed in self.seeds:
            if not self.path(dataset, system, k, seed).exists():
                break
            frames.append(pd.read_parquet(self.path(dataset, system, k, seed)))
        return frames


def carry_out(plan: Experiments, sets: Iterable[datasets.Dataset], systems: list[str]) -> None:
    """Run the fits that the folder lacks."""
    for name in (name for name in systems if name not in SYSTEMS):
        raise ValueError(f"no system is named {name!r}; choose from {', '.join(SYSTEMS)}")
    for k in plan.sizes:
        Settings(k=k, seed=min(plan.seeds), **plan.settings)
    epochs = plan.settings.get("epochs")
    _claim(plan, {"quick": plan.quick, "max_users": plan.max_users, "epochs": epochs})
    for data in map(datasets.Dataset.implicit, sets):
        for seed in plan.seeds:
            _run_seed(plan, _small(data) if plan.quick else data, systems, seed)


def _claim(plan: Experiments, protocol: dict[str, Any]) -> None:
    """Results under different protocols must not end up in one table."""
    path = plan.out / "study.json"
    if not path.exists():
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(protocol))
    elif path.read_text() != json.dumps(protocol):
        raise DataError(f"{plan.out} holds a study with {path.read_text()}; name another --out")


def _small(data: datasets.Dataset) -> datasets.Dataset:
    rows = data.interactions
    rows = rows[rows["user"].isin(rows["user"].unique()[:QUICK_USERS])]
    kept = rows["item"].value_counts().index[:QUICK_ITEMS]
    return replace(
        data,
        interactions=rows[rows["item"].isin(kept)],
        items=data.items[data.items["item"].isin(kept)],
        users=None,
    )


def _run_seed(plan: Experiments, data: datasets.Dataset, systems: list[str], seed: int) -> None:
    source = Source(data.interactions, dataset=data)
    judge, items, users = source.fold("leave-one-out", seed, plan.max_users)
    split = judge.split
    for k in plan.sizes:
        for system in (s for s in systems if k == plan.sizes[0] or s in SIZED):
            path, settings = plan.path(data.name, system, k, seed), SYSTEMS[system]
            if path.exists():
                continue
            _log.info("%s: %s, k = %d, seed %d", data.name, system, k, seed)
            scorer, curves = popularity(split.train), None
            if settings is not None:
                # The paper's systems share their weights among users, and its features are items'.
                slab, theirs = ("auto", None) if "preset" in settings else ("embedding", users)
                given: dict[str, Any] = {"slab": slab} | plan.settings | settings
                asked = Settings(k=k, seed=seed, **given)
                # Every system is given the same sizes, whether or not it has a use for them.
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".* has no effect")
                    fit = fit_tables(asked, split.train, items, theirs, validation=split.validation)
                scorer, curves = kind_of(fit).scores, fit.curves
            if (system, k, seed) == ("bp-fm", plan.sizes[0], plan.seeds[0]):
                held_out = fit.encoding.pairs(split.held_out)
                figure = showcase.case_study(fit, *showcase.choose(fit), held_out)
                save_figure(figure, plan.out / f"case_study-{data.name}.png")
            ranks = judge.ranks(Answers(scorer))
            assert ranks is not None
            if curves is not None:
                ranks.attrs = {"curves": curves.to_dict("list"), "about": curves.attrs}
            with replacing(path) as scratch:
                ranks.to_parquet(scratch, index=False)


def tables(plan: Experiments, names: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Write results.csv, claims.csv and ablation.csv, and yield their parts for reading."""
    results, claims, ablations = [], [], []
    for name in names:
        runs = {s: frames for s in SYSTEMS if (frames := plan.results(name, s, plan.sizes[0]))}
        summary = summarize(runs)
        results.append(summary.assign(dataset=name))
        yield name, as_table(summary)
        if tests := list(_claims(runs)):
            table = pd.concat(tests)
            claims.append(table.assign(dataset=name))
            cells = table.assign(gain=table["difference"].map("{:+.4f}".format) + table["mark"])
            gains = cells.pivot(
                index=["claim", "system", "versus"], columns="metric", values="gain"
            )
            yield f"{name}: the paper's claims", gains
        ablated = {system: runs[system] for system in ABLATED if system in runs}
        if "fm" not in ablated or len(ablated) == 1:
            continue
        few, many = runs["fm"][0]["train_rows"].quantile([0.25, 0.75], interpolation="nearest")
        few = min(few, many - 1)  # on Last.fm nearly everyone has the same number
        parts = {"all users": (0, float("inf")), f"up to {few} rows": (0, few)}
        for label, (low, high) in (parts | {f"{many} rows or more": (many, float("inf"))}).items():
            within = {
                s: [f[f["train_rows"].between(low, high)] for f in fs] for s, fs in ablated.items()
            }
            if any(frame.empty for frame in within["fm"]):
                continue
            summary = summarize(within, "fm")
            ablations.append(summary.assign(dataset=name, users=label))
            yield f"{name}, {label}: each against fm", as_table(summary)
    for file, frames in {"results": results, "claims": claims, "ablation": ablations}.items():
        if frames:
            write_csv(pd.concat(frames), plan.out / f"{file}.csv")


def _claims(runs: dict[str, list[pd.DataFrame]]) -> Iterator[pd.DataFrame]:
    """The paired test behind each claim, as far as its systems have been run."""
    for claim, pairs in CLAIMS.items():
        for system, rival in (pair for pair in pairs if set(pair) <= set(runs)):
            summary = summarize({system: runs[system], rival: runs[rival]}, rival)
            yield summary[summary["system"] == system].assign(claim=claim)


def draw(plan: Experiments, names: list[str]) -> None:
    sizes = [
        {"dataset": name, "system": system, "k": k, "seed": seed} | ranking_metrics(ranks)
        for name in names
        for system in SIZED
        for k in plan.sizes
        for seed, ranks in zip(plan.seeds, plan.results(name, system, k), strict=False)
    ]
    if sizes:
        table = pd.DataFrame(sizes)
        write_csv(table, plan.out / "embedding_sizes.csv")
        # Seeds differ by more than sizes do, so a study that is part done draws only the seeds
        # that every point has.
        points = table.groupby(["dataset", "seed"])["k"].transform("size")
        whole = points == points.groupby(table["dataset"]).transform("max")
        figure = plots.embedding_sizes(table[whole], "arhr@10")
        save_figure(figure, plan.out / "embedding_sizes.png")
    for name in names:
        curves = {}
        for system in CURVES:
            for ranks in plan.results(name, system, plan.sizes[0])[:1]:
                curves[system] = pd.DataFrame(ranks.attrs["curves"])
                curves[system].attrs = ranks.attrs["about"]
        if curves:
            save_figure(plots.training_curves(curves), plan.out / f"training-{name}.png")

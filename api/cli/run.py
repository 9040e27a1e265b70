"""The main job: fit a data set, judge the fit on held-out rows, and draw users' selections."""

import json
import time
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bpfis.analysis import metrics, plots
from bpfis.analysis.baselines import popularity, tuned_biases
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.analysis.report.page import ReportData, write_report
from bpfis.analysis.tables.inference_data import MIN_DRAWS, inference_data, write_netcdf
from bpfis.analysis.tables.selections import discoveries
from bpfis.cli.flags import in_flags
from bpfis.cli.outputs import taking_turns
from bpfis.cli.setting_flags import chosen_settings
from bpfis.data import datasets
from bpfis.data.atomic import replacing
from bpfis.data.cells.values import key_of
from bpfis.data.encoding.feedback import RATINGS
from bpfis.data.errors import DataError
from bpfis.data.splits import Split, leave_one_out, random_split
from bpfis.data.tables import write_csv
from bpfis.fitting import planning
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_tables
from bpfis.isolation import isolated
from bpfis.planted import Planted, plant
from bpfis.serving import showcase
from bpfis.serving.chances import least_liked
from bpfis.serving.comparison import BY_PARENTS, Comparison, accuracy, compare_fits
from bpfis.serving.predictions import scores
from bpfis.serving.reporting import health, report_data, sample_of_users
from bpfis.serving.selections import inclusion
from bpfis.settings import Settings
from bpfis.storage import models

MOST_USERS, MOST_FEATURES = 6, 12
# What only some runs write, and so what --overwrite must not leave behind from another.
OCCASIONAL = (
    "comparison.csv",
    "priors.png",
    "groups.png",
    "groups.csv",
    "triples.csv",
    "reliability.png",
    "case_study.png",
    "inclusion.png",
)


@isolated()
def run(options: Namespace) -> None:
    """Warnings are shown as usual, and kept for the report."""
    warned: list[str] = []
    turn = taking_turns(_folder(options)) if options.out else nullcontext()
    with turn, warnings.catch_warnings():
        show = warnings.showwarning

        def keep(message: Warning | str, *rest: Any, **named: Any) -> None:
            warned.append(in_flags(str(message)))
            show(message, *rest, **named)

        warnings.showwarning = keep
        _run(options, warned)


def _run(options: Namespace, warned: list[str]) -> None:
    given = chosen_settings(options)
    slabs, rules = (
        dict.fromkeys(given.pop(n, [getattr(Settings, n)])) for n in ("slab", "heredity")
    )
    priors = [Settings(slab=slab, heredity=rule, **given) for slab in slabs for rule in rules]
    for prior in priors:
        planning.check(prior, None)
    asked = priors[0]
    if options.match_density and len(priors) == 1:
        raise ValueError("--match-density needs several priors, as in --heredity strong weak")
    if options.draws < MIN_DRAWS:
        raise ValueError(f"--draws is {options.draws}; it must be {MIN_DRAWS} or more")
    out = _folder(options)
    data, planted = _data(options, asked)
    rated = "rating" in data.interactions
    split = (random_split if rated else leave_one_out)(data.interactions, asked.seed)
    items, users = data.features(split.held_out)
    _check_names(options, data, items)

    shared: dict[str, Any] = {"validation": split.validation, "context": []}
    shared["weight"] = "plays" if "plays" in data.interactions else None
    shown: dict[str, Any] = shared | {"progress": not options.quiet, "traced": options.draws}
    comparison = None
    if len(priors) > 1:
        tables = (split.train, split.test, items, users)
        # Validation rows train no weight, and with them a verdict has twice the rows.
        judged = split.held_out if rated else None
        comparison = compare_fits(priors, options.match_density, *tables, judged=judged, **shown)
        fit = next(iter(comparison.models.values()))
    else:
        fit = fit_tables(asked, split.train, items, users, **shown)

    results = {"test": accuracy(fit, split.train, split.test, split.validation)}
    results["baseline"] = _baseline(split, items, rated)
    if rated and fit.encoding.feedback.graded:
        for name, quality in _list_quality(fit, split).items():
            results[name]["liked_ndcg@10"] = quality
    if fit.tensorizer.sittings:
        untimed = split.test.drop(columns="timestamp")
        results["test"]["untimed_rmse"] = accuracy(fit, split.train, untimed, None)["rmse"]
    if (settings := _everything_selected(asked)) is not None:
        settings = replace(settings, refine=fit.settings.refine)
        settings = replace(settings, history=False) if rated else settings
        dense = fit_tables(settings, split.train, items, users, **shared)
        results["everything_selected"] = accuracy(dense, split.train, split.test, split.validation)
        del dense

    out.mkdir(parents=True, exist_ok=True)
    for name in OCCASIONAL if options.overwrite else ():
        (out / name).unlink(missing_ok=True)
    models.save(fit, out / "model.bpfis")
    record = {
        "bpfis": version("bpfis"),
        "data": {"name": data.name, "edition": data.edition}
        | {part: len(getattr(split, part)) for part in ("train", "validation", "test")},
        "settings": fit.settings.as_json(),
        **results,
    }
    if comparison:
        table = json.loads(comparison.table.to_json(orient="records"))
        record["comparison"] = {"verdict": comparison.verdict, "priors": table}
    with replacing(out / "metrics.json") as scratch:
        scratch.write_text(json.dumps(record, indent=2) + "\n")
    lines = _accuracy_lines(results, fit, rated)
    drawn = _write(out, options, fit, data, comparison, planted, lines, warned)
    print(f"{data.name}: {data.edition}")
    print(*(f"  {label:<22}{text}" for label, text in lines.items()), sep="\n")
    print(in_flags(fit.method()[1]), *_user_lines(fit, drawn), sep="\n")
    if comparison:
        print(*_prior_lines(comparison), sep="\n")
    print(f"Wrote {out}: open report.html or case_study.png")


def _folder(options: Namespace) -> Path:
    if options.out is None:
        stem = f"{options.dataset}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 1000))
        return next(path for name in names if not (path := Path("runs", name)).exists())
    out = Path(options.out)
    for path in (out, *out.parents):
        if path.exists() and not path.is_dir():
            raise DataError(f"{path} is a file; --out names a folder")
    if out.exists() and any(out.iterdir()) and not options.overwrite:
        raise DataError(f"{out} is not empty; name another --out, or pass --overwrite")
    return out


def _data(options: Namespace, asked: Settings) -> tuple[datasets.Dataset, Planted | None]:
    if options.dataset == "synthetic":
        if options.implicit:
            raise ValueError("the synthetic data set has ratings; leave out --implicit")
        personal = planning.resolved(replace(asked, history=None), RATINGS).slab == "personal"
        seed, slab = asked.seed, "personal" if personal else "embedding"
        # The paper's rates: under the default priors too few pairs are on to show a heredity.
        rates: dict[str, Any] = {"pi1": 0.5, "pair_rate": 1.0} if personal else {}
        planted = plant(200, 100, 500, 16, 4, seed=seed, slab=slab, **rates)
        edition = f"planted under weak heredity, seed {seed}"
        return datasets.Dataset("synthetic", edition, planted.ratings, planted.items), planted
    data = datasets.load(options.dataset, options.data_dir, options.mirror)
    return data.implicit() if options.implicit or options.likelihood == "softmax" else data, None


def _check_names(options: Namespace, data: datasets.Dataset, items: pd.DataFrame) -> None:
    """Catch a mistyped --users or --features before the fit."""
    cells = items.drop(columns=["item", "title"], errors="ignore")
    values = {str(value) for column in cells for value in cells[column].explode().dropna().unique()}
    known = {"users": set(map(key_of, data.interactions["user"].unique())), "features": values}
    for flag, most in (("users", MOST_USERS), ("features", MOST_FEATURES)):
        names = getattr(options, flag) or []
        if len(names) > most:
            raise ValueError(f"--{flag} takes at most {most} names")
        for name in names:
            if name not in known[flag] and name.partition("=")[2] not in known[flag]:
                raise DataError(f"--{flag}: {data.name} has no {flag[:-1]} {name!r}")


def _baseline(split: Split, items: pd.DataFrame, rated: bool) -> dict[str, float]:
    if not rated:
        return ranking_metrics(rank_held_out(popularity(split.train), split, items["item"]))
    predicted = tuned_biases(split.train, split.validation).predict(split.test)
    return {"rmse": metrics.rmse(predicted, split.test["rating"])}


def _list_quality(fit: Fit, split: Split) -> dict[str, float]:
    """How high the fit's lists, and popularity's, put the test rows that users liked."""
    liked = replace(split, test=split.test[split.test["rating"] >= least_liked(fit)])

    def ours(users: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
        return scores(fit, pd.Index(users), pd.Index(items), None, "auto")

    catalogue = [*fit.encoding.items, *liked.test["item"]]
    return {
        name: ranking_metrics(rank_held_out(scorer, liked, catalogue))["full_ndcg@10"]
        for name, scorer in {"test": ours, "baseline": popularity(split.train)}.items()
    }


def _everything_selected(asked: Settings) -> Settings | None:
    name = {"bp-fm": "fm", "fis": "fm", "bp-nfm": "nfm"}.get(asked.model)
    if name is None or asked.preset:
        return None
    of_selection = {"groups", "segments", "share_selections", "learn_rates", "population"}
    of_selection |= {"heredity", "pi1", "pi2", "pair_rate", "pairs"} | (
        {"slab"} if asked.slab == "personal" else set()
    )
    kept = {key: value for key, value in asked.changed().items() if key not in of_selection}
    return replace(Settings(**kept), model=name)


def _accuracy_lines(results: dict[str, dict[str, float]], fit: Fit, rated: bool) -> dict[str, str]:
    labels = {
        "test": fit.settings.model,
        "everything_selected": "everything selected",
        "baseline": "biases only" if rated else "popularity",
    }
    names = {"rmse": "test RMSE", "hr@10": "HR@10 among 100", "full_ndcg@10": "full NDCG@10"}
    names["untimed_rmse"] = "or without the test rows' times"
    lines = {
        label: ", ".join(f"{names[m]} {v:.4f}" for m, v in results[key].items() if m in names)
        for key, label in labels.items()
        if key in results
    }
    if "liked_ndcg@10" in results["test"]:
        ours, theirs = (results[key]["liked_ndcg@10"] for key in ("test", "baseline"))
        liked = f"on test ratings of {least_liked(fit):.3g} and over"
        lines["lists"] = f"NDCG@10 {ours:.4f} {liked}; popularity {theirs:.4f}"
    return lines


def _user_lines(fit: Fit, users: list[Any]) -> list[str]:
    lines = ["What matters (probability, effect, rows), at a false-discovery rate of 10%:"]
    for user in users:
        found = discoveries(inclusion(fit, user), 0.1).head(4)
        cells = [
            f"{r.feature}{'' if getattr(r, 'converged', True) else '*'} "
            f"({r.probability:.2f}, {r.effect:+.2f}, {r.rows})"
            for r in found.itertuples()
        ]
        lines.append(f"  user {user}: {'; '.join(cells) or 'nothing clearly'}")
    return lines if users else []


def _prior_lines(comparison: Comparison) -> list[str]:
    table = comparison.table
    shown = table.loc[:, ~table.columns.str.startswith(BY_PARENTS)]
    lines = [shown.to_string(index=False, float_format="{:.4g}".format, na_rep="-")]
    lines.append(
        "Pairs with several rows that are on, when none, one and both of their features are:"
    )
    for _, row in table.iterrows():
        shares = ((row[name], row[f"{name}_low"], row[f"{name}_high"]) for name in BY_PARENTS)
        said = ["-" if np.isnan(x[0]) else "{:.1%} ({:.1%} to {:.1%})".format(*x) for x in shares]
        lines.append(f"  {row['prior']}: {'; '.join(said)}")
    return [*lines, f"Priors: {comparison.verdict}"]


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png")


def _write(
    out: Path,
    options: Namespace,
    fit: Fit,
    data: datasets.Dataset,
    comparison: Comparison | None,
    planted: Planted | None,
    lines: dict[str, str],
    warned: list[str],
) -> list[Any]:
    """Write the tables, the figures and the report, and return the users who were drawn."""
    held = None
    if options.users:
        held = [*sample_of_users(fit), *options.users]
    report = report_data(fit, held)
    report = replace(
        report, title=f"{report.title}: {data.edition}", summary={**report.summary, **lines}
    )
    tables = {"inclusion": report.inclusion, "pairs": report.pairs, "triples": report.triples}
    tables |= {
        "recommendations": report.recommendations,
        "curves": fit.curves,
        "groups": report.membership,
    }
    figures = {"training": plots.training_curves(fit.curves)}
    users: list[Any] = []
    if len(report.inclusion):
        users, features = showcase.choose(fit, options.users, options.features)
        figures["case_study"] = showcase.case_study(fit, users, features)
        figures["inclusion"] = plots.inclusion_heatmap(report.inclusion)
    if report.group_rates is not None:
        figures["groups"] = plots.group_heatmaps(report.group_rates, report.membership)
    if planted and users:
        figures["reliability"] = plots.reliability_diagram(_against_truth(report, planted))
    if comparison and users:
        tables["comparison"] = comparison.table
        fits = {
            name: showcase.tables(one, users, features) for name, one in comparison.models.items()
        }
        figures["priors"] = plots.prior_comparison(fits, users, features)
        figures["training"] = plots.training_curves(
            {n: m.curves for n, m in comparison.models.items()}
        )
        report = _with_priors(report, comparison)
    for name, table in tables.items():
        if table is not None:
            write_csv(table.round(4), out / f"{name}.csv")
    for name, figure in figures.items():
        save_figure(figure, out / f"{name}.png")
    exported = fit.known(users or fit.encoding.users[:3])
    chains = max(fit.settings.chains, 2) if fit.settings.refine else 4
    export = inference_data(fit.posterior, fit.labels, exported, chains, options.draws, fit.logs)
    write_netcdf(export, out / "posterior.nc")
    notes = [(level, in_flags(text)) for level, text in health(fit, warned)]
    write_report(replace(report, health=notes), out / "report.html")
    return users


def _against_truth(report: ReportData, planted: Planted) -> dict[str, tuple[Any, Any]]:
    curves = {}
    for order, (label, table) in enumerate(
        {"features": report.inclusion, "pairs": report.pairs}.items(), 1
    ):
        joined = table[table["rows"] > 0].merge(planted.truth(order))
        if len(joined):
            curves[label] = joined["probability"].to_numpy(), joined["selected"].to_numpy()
    return curves


def _with_priors(report: ReportData, comparison: Comparison) -> ReportData:
    held = report.inclusion["user"].unique()
    priors = {n: (inclusion(m, held), inclusion(m, held, 2)) for n, m in comparison.models.items()}
    summary = {**report.summary, "Priors": comparison.verdict}
    return replace(report, summary=summary, priors=priors, comparison=comparison.table.round(4))

"""Running a study: the fits, their accuracy and checks, and what there is to look at."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bpfis.analysis import plots
from bpfis.analysis.report.page import ReportData
from bpfis.analysis.tables.inference_data import MIN_DRAWS
from bpfis.analysis.tables.labels import TWIN_SEPARATOR
from bpfis.analysis.tables.population import IGNORES
from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.fitting.fit import Fit, listed
from bpfis.fitting.tables import fit_job, job_for
from bpfis.inference.traces import source_of
from bpfis.model.terms.networks import Interaction
from bpfis.planted import Planted
from bpfis.serving.reporting import report_data, sample_of_users
from bpfis.serving.selections import inclusion, pairs_or_none
from bpfis.settings import Settings
from bpfis.studies import accuracy, showcase
from bpfis.studies.checks import Checks, checked
from bpfis.studies.comparison import Comparison, compare_fits
from bpfis.studies.material import Material

MOST_SHOWN = {"users": 6, "features": 12}
# In each chain of the export. A guide's are nearly independent, and each costs a whole step.
DRAWS, GUIDE_DRAWS = 480, 100
NAMED = 4  # of a user's discoveries, in the summary


@dataclass(frozen=True)
class Wishes:
    """What is asked of a study, beside its data and its priors."""

    control: bool = False
    users: Sequence[Any] | None = None  # to draw
    features: Sequence[str] | None = None
    draws: int | None = None  # the most in each chain of the export
    progress: bool = True
    interaction: Interaction | None = None
    planted: Planted | None = None  # the truth, where it is known

    def __post_init__(self) -> None:
        if self.draws is not None and self.draws < MIN_DRAWS:
            raise ValueError(f"`draws={self.draws}` is too few; it must be {MIN_DRAWS} or more")
        for name, most in MOST_SHOWN.items():
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, listed(given).tolist() or None)
                if len(listed(given)) > most:
                    raise ValueError(f"the case study draws at most {most} {name}")


@dataclass(frozen=True, eq=False)
class Findings:
    fit: Fit  # under the first prior
    comparison: Comparison | None
    checks: Checks
    metrics: dict[str, Any]
    accuracy: dict[str, str]  # in words, by system
    report: ReportData
    figures: dict[str, Figure]
    users: list[Any]  # of the case study
    draws: int
    warned: list[str]

    def summary(self) -> str:
        data = self.metrics["data"]
        lines = [*self.checks.conclusion, "", _title(data["name"], data["edition"])]
        lines += [f"  {label:<22}{text}" for label, text in self.accuracy.items()]
        lines.append(self.fit.method()[1])
        found = self.checks.discoveries
        if self.users and len(found):
            lines.append("Discoveries (probability, effect, rows) of the users who are drawn:")
            for user in self.users:
                cells = [
                    f"{r.feature}{'' if getattr(r, 'converged', True) else '*'} "
                    f"({r.probability:.2f}, {_signed(r.effect)}, {r.rows})"
                    + ", which held-out rows contradict"
                    * (pd.notna(r.agrees) and not r.agrees)
                    for r in found[found["user"] == user].head(NAMED).itertuples()
                ]
                lines.append(f"  user {user}: {'; '.join(cells) or 'none'}{self._ignored(user)}")
        return "\n".join([*lines, *([str(self.comparison)] if self.comparison else [])])

    def _ignored(self, user: Any) -> str:
        if (worths := self.report.part_worths) is None:
            return ""
        own = inclusion(self.fit, user).merge(worths[["feature", "attribute"]])
        names = own.loc[own["probability"] < IGNORES, "attribute"].unique()
        return f"; most likely ignores {', '.join(names)}" * bool(len(names))


@contextmanager
def noting_warnings(warned: list[str]) -> Iterator[None]:
    """Warnings are shown as usual, and kept for the report."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def keep(message: Warning | str, *rest: Any, **named: Any) -> None:
            warned.append(str(message))
            show(message, *rest, **named)

        warnings.showwarning = keep
        yield


def conduct(
    material: Material, priors: dict[str, Settings], wishes: Wishes, warned: list[str]
) -> Findings:
    """`warned` is the list that `noting_warnings` is filling."""
    (first, asked), *others = priors.items()
    _check_names(material.data.encoding, wishes)
    job = job_for(asked, material.data, wishes.interaction, wishes.progress)
    job, comparison = replace(job, traced=wishes.draws or DRAWS), None
    if others:
        comparison = compare_fits(priors, material, job)
    fits = comparison.models if comparison else {first: fit_job(asked, job)}
    fit = fits[first]
    results = accuracy.results(fit, material)
    held = sample_of_users(fit)
    if wishes.users:
        held = fit.encoding.users[fit.known([*held, *wishes.users]).tolist()]
    checks = checked(fits, material, held, wishes.control, wishes.progress)

    sizes = {"train": material.data.rows, "validation": material.data.validation}
    metrics = {
        "bpfis": version("bpfis"),
        "conclusion": checks.conclusion,
        "data": {"name": material.name, "edition": material.edition}
        | {part: len(rows or ()) for part, rows in (sizes | {"test": material.test}).items()},
        "settings": fit.settings.as_json(),
        **results,
        "checks": {"supported": checks.supported} | checks.figures,
    }
    lines = accuracy.in_words(results, fit)
    report = report_data(fit, held if wishes.users else None, material.unlisted)
    report = replace(
        report,
        title=f"{report.title}: {material.edition}",
        summary={**report.summary, **lines},
        conclusion=checks.conclusion,
        **{
            name: table.assign(contradicted=checks.agreement(table) < 0)
            for name in ("inclusion", "pairs", "triples")
            if (table := getattr(report, name)) is not None
        },
    )
    if comparison:
        table = json.loads(comparison.table.to_json(orient="records"))
        metrics["comparison"] = {"verdict": comparison.verdict, "priors": table}
        report = _with_priors(report, comparison, held)
    users, features = list[Any](), list[str]()
    if len(report.inclusion):
        users, features = showcase.choose(fit, wishes.users, wishes.features, checks)
    report = replace(report, opening=(users, features))
    figures = _drawn(fits, material, report, wishes)
    draws = wishes.draws or (DRAWS if source_of(fit.posterior) == "gibbs" else GUIDE_DRAWS)
    return Findings(fit, comparison, checks, metrics, lines, report, figures, users, draws, warned)


def _signed(effect: float) -> str:
    return f"{effect:+.2f}" if abs(effect) >= 0.1 else f"{effect:+#.2g}"


def _title(name: str, edition: str) -> str:
    return name if name == edition else f"{name}: {edition}"


def _check_names(encoding: Encoding, wishes: Wishes) -> None:
    """Catch a mistyped user or feature before the fit."""
    for user in (user for user in wishes.users or () if encoding.user_codes(user)[0] < 0):
        raise DataError(f"there is no user {user!r} to draw")
    names = set(encoding.features["name"])
    for feature in map(str, wishes.features or ()):
        if not names & {feature, feature.partition(TWIN_SEPARATOR)[0]}:
            raise DataError(f"there is no feature {feature!r} to draw")


def _with_priors(report: ReportData, comparison: Comparison, users: pd.Index) -> ReportData:
    fits = comparison.models.items()
    return replace(
        report,
        summary={**report.summary, "Priors": comparison.verdict},
        priors={n: (inclusion(fit, users), pairs_or_none(fit, users)) for n, fit in fits},
        comparison=comparison.in_words(),
        priors_verdict=comparison.verdict,
    )


def _drawn(
    fits: dict[str, Fit], material: Material, report: ReportData, wishes: Wishes
) -> dict[str, Figure]:
    fit, *others = fits.values()
    curves = {name: one.curves for name, one in fits.items()} if others else fit.curves
    figures = {"training": plots.training_curves(curves)}
    if len(report.inclusion) and report.opening:
        users, features = report.opening
        figures["case_study"] = showcase.case_study(fit, users, features, material.held_out)
        figures["inclusion"] = plots.inclusion_heatmap(report.inclusion)
        if others:
            tables = {name: showcase.tables(one, users, features) for name, one in fits.items()}
            figures["priors"] = plots.prior_comparison(tables, users, features)
        if wishes.planted:
            figures["reliability"] = plots.reliability_diagram(_truth(report, wishes.planted))
    if report.part_worths is not None and report.importance is not None:
        figures["part_worths"] = plots.part_worth_chart(report.part_worths, report.importance)
    if report.group_rates is not None:
        figures["groups"] = plots.group_heatmaps(report.group_rates, report.membership)
    return figures


def _truth(report: ReportData, planted: Planted) -> dict[str, tuple[Any, Any]]:
    curves = {}
    for order, (label, table) in enumerate(
        {"features": report.inclusion, "pairs": report.pairs}.items(), 1
    ):
        joined = table[table["rows"] > 0].merge(planted.truth(order))
        if len(joined):
            curves[label] = joined["probability"].to_numpy(), joined["selected"].to_numpy()
    return curves

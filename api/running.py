"""The calls that fit several models to one data set: a comparison of priors, and a whole study."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from bpfis.data.datasets import Dataset
from bpfis.data.encoding import Tables
from bpfis.data.encoding.interactions import Columns
from bpfis.data.tables.frames import Table
from bpfis.fitting import planning, reading
from bpfis.fitting.tables import job_for
from bpfis.isolation import isolated
from bpfis.model.heredity import HEREDITIES
from bpfis.model.terms.networks import Interaction
from bpfis.recommender import Recommender, checked_settings, holding
from bpfis.settings import Settings
from bpfis.studies import material, outputs
from bpfis.studies.comparison import (
    Comparison,
    Heredities,
    Slabs,
    compare_fits,
    priors_of,
    several,
)
from bpfis.studies.study import Findings, Wishes, conduct, noting_warnings


class Study:
    """What `bpfis.run` found. It prints as the command's summary, and shows in a notebook."""

    def __init__(self, found: Findings, progress: bool) -> None:
        self._found = found
        self.conclusion: list[str] = found.checks.conclusion
        self.metrics: dict[str, Any] = found.metrics
        self.discoveries: pd.DataFrame = found.checks.discoveries
        self.population: pd.DataFrame = found.report.population
        self.figures: dict[str, Figure] = found.figures
        self.model: Recommender = holding(found.fit, progress)
        self.comparison = found.comparison and _of_recommenders(found.comparison, progress)

    @isolated()
    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        formats: str | Sequence[str] = "png",
        overwrite: bool = False,
    ) -> None:
        """Write what `bpfis run` does. Figures can be png, pdf and svg."""
        outputs.check_folder(out := Path(folder).expanduser(), overwrite)
        outputs.write(self._found, out, [formats] if isinstance(formats, str) else formats)

    def __repr__(self) -> str:
        return self._found.summary()

    def _repr_html_(self) -> str:
        return outputs.as_html(self._found)


@isolated()
def run(
    ratings: Table | Dataset,
    item_features: Tables = None,
    user_features: Tables = None,
    *,
    heredity: Heredities = Settings.heredity,
    slab: Slabs = Settings.slab,
    match_density: bool = False,
    control: bool = False,
    show_users: Sequence[Any] | None = None,
    show_features: Sequence[str] | None = None,
    draws: int | None = None,
    interaction: Interaction | None = None,
    progress: bool = True,
    **keywords: Any,
) -> Study:
    """Hold rows out, fit, judge the fit, check its personal claims, and draw them.

    Several of `heredity`, `slab`, a rate's prior or a floor are compared, and the first is the one
    described. `control` fits once more with features dealt to the wrong items. Other keywords
    are those by which `Recommender.fit` reads tables, and settings of `Recommender`.
    """
    columns, priors = _planned(keywords, heredity, slab, match_density, interaction)
    wishes = Wishes(control, show_users, show_features, draws, progress, interaction)
    asked, warned = next(iter(priors.values())), list[str]()
    with noting_warnings(warned):
        if not isinstance(ratings, Dataset):
            given = material.of_tables(ratings, item_features, user_features, asked, **columns)
        elif item_features is None and user_features is None:
            given = material.of_dataset(ratings, asked, **columns)
        else:
            raise ValueError("a data set has its own features; for others, pass its `interactions`")
        return Study(conduct(given, priors, wishes, warned), progress)


@isolated()
def compare(
    train: Table,
    test: Table,
    item_features: Tables = None,
    user_features: Tables = None,
    *,
    heredity: Heredities | None = None,
    slab: Slabs = Settings.slab,
    validation: pd.DataFrame | None = None,
    match_density: bool = False,
    interaction: Interaction | None = None,
    progress: bool = True,
    **keywords: Any,
) -> Comparison:
    """Fit each prior to `train`, and compare their log predictive densities on `test`.

    The priors are every combination of `heredity`, `slab`, the rates' priors and the floors. By
    default the heredities are strong, weak and none; or weak alone where there are several of
    anything else. With `match_density`, the rates of the
    others are set so that each prior expects as many pairs to be on as the first does. Other
    keywords are those by which `Recommender.fit` reads tables, and settings of `Recommender`.
    """
    if heredity is None:
        others = several(keywords | {"slab": slab}).values()
        heredity = Settings.heredity if max(map(len, others)) > 1 else list(HEREDITIES)
    columns, priors = _planned(keywords, heredity, slab, match_density, interaction)
    if len(priors) < 2:
        raise ValueError("compare needs two or more different priors")
    asked, tables = next(iter(priors.values())), (item_features, user_features)
    data = reading.read(asked, reading.whole(train), *tables, validation=validation, **columns)
    rows = reading.held_out(asked, data, test, "test", columns.get("unrated"))
    given = material.Material("", "", data, rows, rows)
    found = compare_fits(priors, given, job_for(asked, data, interaction, progress))
    return _of_recommenders(found, progress)


def _planned(
    keywords: dict[str, Any],
    heredity: Heredities,
    slab: Slabs,
    match_density: bool,
    interaction: Interaction | None,
) -> tuple[dict[str, Any], dict[str, Settings]]:
    """The keywords that say how to read tables; and from the rest, the priors."""
    columns = {
        part.name: keywords.pop(part.name) for part in fields(Columns) if part.name in keywords
    }
    keywords |= {"heredity": heredity, "slab": slab}
    lists = several(keywords)
    priors = priors_of(checked_settings(keywords, interaction), lists, match_density)
    for prior in priors.values():
        planning.check(prior, interaction)
    return columns, priors


def _of_recommenders(found: Comparison, progress: bool) -> Comparison:
    return replace(found, models={n: holding(fit, progress) for n, fit in found.models.items()})

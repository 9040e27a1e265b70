"""The main job: a whole study of the user's tables, or of a public or planted data set."""

import time
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from bpfis.cli.flags import in_flags
from bpfis.cli.outputs import taking_turns
from bpfis.cli.setting_flags import chosen_settings
from bpfis.cli.tables import column_keywords, feature_files, main_file
from bpfis.data import datasets
from bpfis.data.encoding.feedback import RATINGS
from bpfis.data.errors import DataError
from bpfis.fitting import planning
from bpfis.isolation import isolated
from bpfis.planted import Planted, plant
from bpfis.settings import Settings
from bpfis.studying import material, outputs
from bpfis.studying.comparison import priors_of, several
from bpfis.studying.study import Wishes, conduct, noting_warnings


@isolated()
def run(options: Namespace) -> None:
    given = chosen_settings(options)
    lists = several(given)
    priors = priors_of(Settings(**given), lists, options.match_density)
    for prior in priors.values():
        planning.check(prior, None)
    shown = [name for name in options.users or () if not _names_a_table(name)]
    options.users = [name for name in options.users or () if _names_a_table(name)]
    wishes = Wishes(options.control, shown, options.features, options.draws, not options.quiet)
    out, warned = _folder(options), list[str]()
    with taking_turns(out) if options.out else nullcontext(), noting_warnings(warned):
        outputs.check_folder(out, options.overwrite)  # again: another run may have had its turn
        data, planted = _material(options, next(iter(priors.values())))
        found = conduct(data, priors, replace(wishes, planted=planted), warned)
        outputs.write(found, out, options.formats, in_flags)
    print(in_flags(found.summary()))
    picture = f" or case_study.{options.formats[0]}" * ("case_study" in found.figures)
    print(f"Wrote {out}: open report.html{picture}")


def _names_a_table(name: str) -> bool:
    """`--users` takes ids to draw, and tables as `fit` does. An id has no suffix or is no file."""
    path = Path(name.partition("#")[0]).expanduser()
    return bool(path.suffix or "/" in name) and path.exists()


def _folder(options: Namespace) -> Path:
    if options.out is not None:
        outputs.check_folder(Path(options.out), options.overwrite)
        return Path(options.out)
    name = Path(options.ratings).stem if options.ratings else options.dataset or "movielens"
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, 1000))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def _material(options: Namespace, asked: Settings) -> tuple[material.Material, Planted | None]:
    columns = column_keywords(options)
    if options.ratings:
        if options.dataset:
            raise DataError("give either a file of ratings or --dataset")
        if options.implicit:
            raise DataError(
                "--implicit is for a --dataset; to take each row of your own as a choice, pass "
                "--likelihood softmax"
            )
        items, users = (feature_files(options, paths) for paths in (options.items, options.users))
        return material.of_tables(main_file(options), items, users, asked, **columns), None
    if options.items or options.users:
        raise DataError("tables of features need a file of ratings, as in: run ratings.csv --items")
    if options.dataset != "synthetic":
        data = datasets.load(options.dataset or "movielens", options.data_dir, options.mirror)
        return material.of_dataset(
            data.implicit() if options.implicit else data, asked, **columns
        ), None
    if options.implicit:
        raise ValueError("the synthetic data set has ratings; leave out --implicit")
    personal = planning.resolved(replace(asked, history=None), RATINGS).personal
    seed, slab = asked.seed, "personal" if personal else "embedding"
    # The paper's rates: under the default priors too few pairs are on to show a heredity.
    rates: dict[str, Any] = {"pi1": 0.5, "pair_rate": 1.0} if personal else {}
    planted = plant(200, 100, 500, 16, 4, seed=seed, slab=slab, **rates)
    edition = f"planted under weak heredity, seed {seed}"
    data = datasets.Dataset("synthetic", edition, planted.ratings, planted.items)
    return material.of_dataset(data, asked, **columns), planted

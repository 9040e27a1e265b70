"""The command that judges systems on held-out rows, beside baselines."""

import os
import sys
from argparse import Namespace
from importlib import import_module
from typing import Any

import pandas as pd

from bpfis.analysis.evaluation.sources import System, read_source
from bpfis.analysis.evaluation.systems import compared
from bpfis.cli.setting_flags import chosen_settings
from bpfis.cli.tables import column_keywords, table_file
from bpfis.data import datasets
from bpfis.data.errors import DataError
from bpfis.data.splits import IN_TIME
from bpfis.data.tables import write_csv
from bpfis.recommender import Recommender


def evaluate(options: Namespace) -> None:
    if (options.ratings is None) == (options.dataset is None):
        raise DataError("give either a file of interactions or --dataset")
    if any(len(paths or ()) > 1 for paths in (options.items, options.users)):
        raise DataError("evaluate takes one table of item features and one of user features")
    settings, timed = chosen_settings(options), options.protocol in IN_TIME
    if options.dataset:
        data = datasets.load(options.dataset, options.data_dir, options.mirror)
        if data.response:
            raise DataError(
                f"{data.name} is an experiment, and has no lists to judge; use bpfis run"
            )
    source = read_source(
        data if options.dataset else table_file(options, options.ratings),
        table_file(options, options.items[0], False) if options.items else None,
        table_file(options, options.users[0], False) if options.users else None,
        timed,
        options.implicit,
        **column_keywords(options),
    )

    def system(name: str) -> System:
        chosen: dict[str, Any] = settings | {"model": name, "likelihood": source.likelihood}
        Recommender(**chosen)  # a bad setting fails before any fit

        def fitted(train: pd.DataFrame, items: Any, users: Any, seed: int) -> Recommender:
            model = Recommender(progress=not options.quiet, seed=seed, **chosen)
            # Where rows are held out from all times, a user's latest say no more than others.
            train = train if timed else source.untimed(train)
            return model.fit(train, items, users, **source.reading)

        return fitted

    systems = source.baselines(options.protocol)
    systems |= {name: system(name) for name in settings.get("model", ["bp-fm"])}
    systems |= {name: _imported(name) for name in options.scorer}
    summary = compared(systems, source, options.protocol, options.seeds, options.cutoff)
    write_csv(summary, sys.stdout)


def _imported(name: str) -> System:
    module, _, function = name.partition(":")
    sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module), function)
    except (AttributeError, ImportError) as error:
        raise DataError(f"--scorer {name}: {error}; the form is MODULE:FUNCTION") from error
    finally:
        sys.path.pop()

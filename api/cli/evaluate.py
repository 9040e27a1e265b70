"""The command that judges systems on held-out rows, beside baselines."""

import os
import sys
from argparse import Namespace
from importlib import import_module
from typing import Any

import pandas as pd

from bpfis.analysis import evaluation
from bpfis.analysis.baselines import PooledLogit, biases, own_frequency, popularity
from bpfis.analysis.evaluation.inputs import interactions
from bpfis.analysis.evaluation.systems import System
from bpfis.cli.setting_flags import chosen_settings
from bpfis.cli.tables import column_keywords, feature_files, table_file
from bpfis.data import datasets
from bpfis.data.columns import folded
from bpfis.data.encoding import Encoding
from bpfis.data.encoding.interactions import Columns
from bpfis.data.errors import DataError
from bpfis.data.splits import IN_TIME
from bpfis.data.tables import write_csv
from bpfis.recommender import Recommender


def evaluate(options: Namespace) -> None:
    if (options.ratings is None) == (options.dataset is None):
        raise DataError("give either a file of interactions or --dataset")
    if any(len(paths or ()) > 1 for paths in (options.items, options.users)):
        raise DataError("evaluate takes one table of item features and one of user features")
    settings, columns = chosen_settings(options), column_keywords(options)
    kinds = columns["kinds"]
    if options.dataset:
        data = datasets.load(options.dataset, options.data_dir, options.mirror)
        if data.choice_set:
            return _evaluate_choices(
                options, data.interactions, columns | {"choice_set": data.choice_set}
            )
        if data.response:
            raise DataError(
                f"{data.name} is an experiment, and has no lists to judge; use bpfis run"
            )
        rated = "rating" in data.interactions and not options.implicit
    else:
        table = table_file(options, options.ratings)
        if options.choice_set:
            return _evaluate_choices(options, table, columns)
        _, names, rated = interactions(table, Columns.of(**columns), False, options.implicit)
        roles = {folded(names[role]): role for role in ("user", "item")}
        kinds = {roles.get(folded(column), column): kind for column, kind in kinds.items()}

    def system(name: str) -> System:
        chosen: dict[str, Any] = settings | {"model": name}
        chosen |= {} if rated else {"likelihood": "softmax"}
        Recommender(**chosen)  # a bad setting fails before any fit

        def fitted(train: pd.DataFrame, items: Any, users: Any, seed: int) -> Recommender:
            model = Recommender(progress=not options.quiet, seed=seed, **chosen)
            if options.protocol not in IN_TIME:
                # Rows are held out from all times, so a user's latest say no more than others.
                train = train.drop(columns="timestamp", errors="ignore")
            weight = columns["weight"] or ("plays" if options.dataset == "lastfm" else None)
            reading = {"context": options.context, "kinds": kinds, "weight": weight}
            reading["skip_missing"] = options.skip_missing
            reading |= {"response": "rating", "unrated": []} if rated else {}
            return model.fit(train, items, users, **reading)

        return fitted

    systems: dict[str, System] = {"popularity": popularity}
    systems |= {"biases": biases} if rated else {}
    systems |= {"own frequency": own_frequency} if options.protocol == "next-occasion" else {}
    systems |= {name: system(name) for name in settings.get("model", ["bp-fm"])}
    systems |= {name: _imported(name) for name in options.scorer}
    summary = evaluation.evaluate(
        systems,
        data if options.dataset else table,
        item_features=table_file(options, options.items[0], False) if options.items else None,
        user_features=table_file(options, options.users[0], False) if options.users else None,
        protocol=options.protocol,
        seeds=options.seeds,
        cutoff=options.cutoff,
        implicit=not rated,
        **columns,
    )
    write_csv(summary, sys.stdout)


def _evaluate_choices(options: Namespace, table: pd.DataFrame, columns: dict[str, Any]) -> None:
    settings = chosen_settings(options)

    def pooled(train: pd.DataFrame, items: Any, users: Any, seed: int) -> PooledLogit:
        return PooledLogit.fit(*Encoding.fit(train, items, users, **columns))

    def system(name: str) -> System:
        chosen: dict[str, Any] = settings | {"model": name, "progress": not options.quiet}
        Recommender(**chosen, likelihood="logit")  # a bad setting fails before any fit
        return lambda *given: Recommender(seed=given[3], **chosen).fit(*given[:3], **columns)

    systems: dict[str, System] = {"pooled logit": pooled}
    systems |= {name: system(name) for name in settings.get("model", ["bp-fm"])}
    systems |= {name: _imported(name) for name in options.scorer}
    items, users = (
        x[0] if (x := feature_files(options, y)) else None for y in (options.items, options.users)
    )
    given = {"item_features": items, "user_features": users, "protocol": options.protocol}
    write_csv(
        evaluation.evaluate(systems, table, seeds=options.seeds, **given, **columns), sys.stdout
    )


def _imported(name: str) -> System:
    module, _, function = name.partition(":")
    sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module), function)
    except (AttributeError, ImportError) as error:
        raise DataError(f"--scorer {name}: {error}; the form is MODULE:FUNCTION") from error
    finally:
        sys.path.pop()

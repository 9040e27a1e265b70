"""The commands that work on a user's own tables and saved models."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from bpfis.analysis import evaluation
from bpfis.analysis.baselines import popularity
from bpfis.cli.setting_flags import chosen_settings
from bpfis.data import datasets
from bpfis.data.errors import DataError
from bpfis.data.tables import read_table, write_csv
from bpfis.fitting import assembly
from bpfis.fitting.tables import discard, fit_tables
from bpfis.recommender import Recommender, load
from bpfis.settings import Settings
from bpfis.storage import models

USERS_AT_A_TIME = 10_000


def _tables(paths: list[str] | None) -> list[pd.DataFrame] | None:
    return [read_table(path) for path in paths] if paths else None


def _writable(path: Path, overwrite: bool) -> None:
    """Fail before the work, not after it."""
    if path.is_dir():
        raise DataError(f"{path} is a folder; name a file")
    if path.exists() and not overwrite:
        raise DataError(f"{path} exists; name another file, or pass --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise DataError(f"{path.parent}: cannot write there")


@contextmanager
def _workers(settings: dict[str, Any]) -> Iterator[bool]:
    """Join the other processes when started by torchrun, and say whether there are any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield False
        return
    on_gpu = assembly.choose_device(settings.get("device", "auto")).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo", timeout=timedelta(minutes=30)
    )
    try:
        yield True
    finally:
        torch.distributed.destroy_process_group()


def fit(options: Namespace) -> None:
    out, settings = Path(options.out), chosen_settings(options)
    asked, checkpoint = Settings(**settings), out.with_name(f"{out.name}.checkpoint")
    assembly.check(asked, None)
    _writable(out, options.overwrite)
    with _workers(settings) as distributed:
        fitted = fit_tables(
            asked,
            read_table(options.ratings),
            _tables(options.items),
            _tables(options.users),
            validation=read_table(options.validation) if options.validation else None,
            user=options.user_column,
            item=options.item_column,
            response=options.response_column,
            context=options.context,
            kinds=dict(options.kinds or ()),
            progress=not options.quiet,
            checkpoint=checkpoint,
            distributed=distributed,
        )
        if distributed and torch.distributed.get_rank():
            return
    models.save(fitted, out)
    discard(checkpoint)  # only now, so that a failed save loses nothing
    if not options.quiet:
        print(f"Saved {out}", file=sys.stderr)


def predict(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    write_csv(model.predict(read_table(options.pairs), level=options.level), sys.stdout)


def recommend(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    users = options.user or model.users
    for start in range(0, len(users), USERS_AT_A_TIME):
        frame = model.recommend(
            users[start : start + USERS_AT_A_TIME],
            options.k,
            candidates=options.candidates,
            exclude=options.exclude,
            include_seen=options.include_seen,
            context=dict(options.context),
            thompson=options.thompson,
            seed=options.seed,
        )
        write_csv(frame, sys.stdout, header=not start)


def explain(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    frame = model.explain(options.user, options.item, context=dict(options.context))
    if not frame.attrs["known_user"]:
        print(f"{options.user!r} has no rows, so this is the population's answer", file=sys.stderr)
    write_csv(frame, sys.stdout)


def inclusion(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    if options.fdr is None:
        write_csv(model.inclusion(options.user, order=options.order), sys.stdout)
    else:
        write_csv(model.discoveries(options.user, fdr=options.fdr, order=options.order), sys.stdout)


def report(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    out = Path(options.out or Path(options.path).with_suffix(".html"))
    _writable(out, options.overwrite)
    model.report(out, options.user)
    print(f"Wrote {out}", file=sys.stderr)


def evaluate(options: Namespace) -> None:
    if (options.ratings is None) == (options.dataset is None):
        raise DataError("give either a file of interactions or --dataset")
    if any(len(paths or ()) > 1 for paths in (options.items, options.users)):
        raise DataError("evaluate takes one table of item features and one of user features")
    settings = chosen_settings(options)

    def system(name: str) -> evaluation.System:
        chosen: dict[str, Any] = settings | {"model": name, "likelihood": "softmax"}
        Recommender(**chosen)  # a bad setting fails before any fit

        def fitted(train: pd.DataFrame, items: Any, users: Any, seed: int) -> evaluation.Scorer:
            model = Recommender(progress=not options.quiet, seed=seed, **chosen)
            return model.fit(train, items, users).scores

        return fitted

    systems: dict[str, evaluation.System] = {"popularity": popularity}
    systems |= {name: system(name) for name in settings.get("model", ["bp-fm"])}
    systems |= {name: _imported(name) for name in options.scorer}
    if options.dataset:
        data = datasets.load(options.dataset, options.data_dir, options.mirror)
    summary = evaluation.evaluate(
        systems,
        data if options.dataset else read_table(options.ratings),
        item_features=read_table(options.items[0]) if options.items else None,
        user_features=read_table(options.users[0]) if options.users else None,
        protocol=options.protocol,
        seeds=options.seeds,
    )
    write_csv(summary, sys.stdout)


def _imported(name: str) -> evaluation.System:
    module, _, function = name.partition(":")
    sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module), function)
    except (AttributeError, ImportError) as error:
        raise DataError(f"--scorer {name}: {error}; the form is MODULE:FUNCTION") from error
    finally:
        sys.path.pop()

"""The commands that work on a user's own tables and saved models."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from bpfis.analysis.tables.selections import discoveries
from bpfis.cli.outputs import check_writable, taking_turns
from bpfis.cli.setting_flags import chosen_settings
from bpfis.cli.tables import column_keywords, feature_files, main_file, table_file
from bpfis.data.columns import find_column, match_column, renamed
from bpfis.data.errors import DataError
from bpfis.data.tables import write_csv
from bpfis.fitting import planning
from bpfis.fitting.checkpoint import discard
from bpfis.fitting.devices import worker_device
from bpfis.fitting.tables import fit_tables
from bpfis.inference.team import exchanging
from bpfis.recommender import Recommender, load, opened
from bpfis.settings import Settings
from bpfis.storage import shards
from bpfis.storage.shards import PATTERN, Saved, file_of

USERS_AT_A_TIME = 10_000


@contextmanager
def _workers(settings: dict[str, Any]) -> Iterator[bool]:
    """Join the other processes when started by torchrun, and say whether there are any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield False
        return
    on_gpu = worker_device(settings.get("device", "auto"), command=True).type == "cuda"
    with exchanging():
        backend = "nccl" if on_gpu and torch.distributed.is_nccl_available() else "gloo"
        torch.distributed.init_process_group(backend, timeout=timedelta(minutes=30))
    try:
        yield True
    finally:
        torch.distributed.destroy_process_group()


def fit(options: Namespace) -> None:
    out, settings = Path(options.out), chosen_settings(options)
    planning.check(Settings(**settings), None)
    leads = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
    with taking_turns(out) if leads else nullcontext():
        _fit(options, out, settings)


def _fit(options: Namespace, out: Path, settings: dict[str, Any]) -> None:
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    folder = Path(options.ratings).expanduser().is_dir()
    size = int(os.environ.get("WORLD_SIZE", "1"))
    wanted = [file_of(out, n, size) for n in range(size)] if folder and size > 1 else [out]
    stale = set(out.glob(PATTERN)) - set(wanted)
    # Shards beside a checkpoint are from a fit that was cut off while saving.
    for path in (*wanted, *stale):
        check_writable(path, options.overwrite or (path != out and checkpoint.exists()))
    with _workers(settings) as distributed:
        fitted = fit_tables(
            Settings(**settings),
            main_file(options),
            feature_files(options, options.items),
            feature_files(options, options.users),
            validation=table_file(options, options.validation) if options.validation else None,
            **column_keywords(options),
            progress=not options.quiet,
            checkpoint=checkpoint,
            distributed=distributed,
        )
        if fitted.encoding.shard:
            shards.save(fitted, out)
            with exchanging():
                torch.distributed.barrier()
        if distributed and torch.distributed.get_rank():
            return
    if not fitted.encoding.shard:
        shards.save(fitted, out)
    for path in stale:
        path.unlink()
    discard(checkpoint)  # only now, so that a failed save loses nothing
    if not options.quiet:
        print(f"Saved {out}", file=sys.stderr)


def update(options: Namespace) -> None:
    if not (options.ratings or options.items or options.users):
        raise DataError("give a file of rows, --items or --users")
    with taking_turns(Path(options.out)):
        model = load(options.path, device=options.device)
        check_writable(Path(options.out), options.overwrite)
        rows = table_file(options, options.ratings) if options.ratings else None
        model.update(
            rows, feature_files(options, options.items), feature_files(options, options.users)
        )
        model.save(options.out)
    print(f"Saved {options.out}", file=sys.stderr)


def forget(options: Namespace) -> None:
    with taking_turns(Path(options.path)):
        Saved.at(options.path).forget(options.user, options.device)
    remains = "What they taught the shared weights remains until a refit, and so do other copies."
    print(f"Removed them from {options.path}. {remains}", file=sys.stderr)


def _models(options: Namespace, users: Any) -> Iterator[tuple[Recommender, Any]]:
    """The model with `users`; or in turn each shard of it, with those who belong there."""
    return opened(Saved.at(options.path), users, device=options.device)


def predict(options: Namespace) -> None:
    saved, table, found = Saved.at(options.path), None, []
    for number, path in enumerate(saved.files):
        model = load(path, device=options.device)
        table = table_file(options, options.pairs) if table is None else table
        pairs, columns = table, {}
        kinds = model.columns.drop_duplicates("kind").set_index("kind")["column"]
        for role in (role for role in ("user", "item") if f"{role} id" in kinds):
            fitted = kinds[f"{role} id"]
            given = getattr(options, f"{role}_column")
            columns[role] = find_column(pairs, role, given or match_column(pairs, [fitted]))
            if given:
                pairs, columns[role] = renamed(pairs, {columns[role]: fitted}), fitted
            if options.skip_missing:
                pairs = pairs[pairs[columns[role]].notna()]
        if saved.in_shards:
            pairs = pairs[saved.homes(pairs[columns["user"]].tolist()) == number]
        found.append(model.predict(pairs, level=options.level, probabilities=options.probabilities))
        del model
    write_csv(pd.concat(found).sort_index(kind="stable"), sys.stdout)


def recommend(options: Namespace) -> None:
    header = True
    for model, users in _models(options, options.user):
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
                rank_by=options.rank_by,
                reasons=options.reasons,
            )
            write_csv(frame, sys.stdout, header=header)
            header = False
        del model


def similar(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    find = model.similar_items if options.item else model.similar_users
    write_csv(find(options.item or options.user, options.k), sys.stdout)


def audience(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    write_csv(model.audience(options.item, options.k, context=dict(options.context)), sys.stdout)


def export(options: Namespace) -> None:
    tables = [Path(options.vectors, f"{n}.csv") for n in ("users", "items") if options.vectors]
    if not tables and not options.serving:
        raise DataError("give --serving, --vectors or both")
    model = load(options.path, device=options.device)
    for path in [*tables, *map(Path, filter(None, [options.serving]))]:
        if path.exists() and path.samefile(options.path):
            raise DataError(f"{path} is the full model, which would be lost; name another file")
        check_writable(path, options.overwrite)
    if tables:
        vectors = model.vectors(options.dimensions)
        for frame, path in zip(vectors, tables, strict=True):
            write_csv(frame.reset_index(), path)
        near, fetched = vectors[0].attrs.values()
        found = f"{near:.0%} of the exact top 10 in their top 10, and {fetched:.0%} in their top 50"
        print(f"Wrote {options.vectors}: inner products put {found}", file=sys.stderr)
    if options.serving:
        model.save(options.serving, serving=True)
        print(f"Saved {options.serving}", file=sys.stderr)


def explain(options: Namespace) -> None:
    model, _ = next(_models(options, [options.user]))
    frame = model.explain(options.user, options.item, context=dict(options.context))
    if not frame.attrs["known_user"]:
        print(f"{options.user!r} has no rows, so this is the population's answer", file=sys.stderr)
    write_csv(frame, sys.stdout)


def inclusion(options: Namespace) -> None:
    asked: dict[str, Any] = {"order": options.order, "sweeps": options.sweeps}
    tables = (model.inclusion(users, **asked) for model, users in _models(options, options.user))
    if options.fdr is not None:  # the rate holds over all shards together
        return write_csv(discoveries(pd.concat(tables), options.fdr), sys.stdout)
    for number, table in enumerate(tables):
        write_csv(table, sys.stdout, header=not number)


def report(options: Namespace) -> None:
    model = load(options.path, device=options.device)
    out = Path(options.out or Path(options.path).with_suffix(".html"))
    check_writable(out, options.overwrite)
    model.report(out, options.user)
    print(f"Wrote {out}", file=sys.stderr)

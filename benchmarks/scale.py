"""Time and peak memory of whole processes, up to ten million rows.

    python benchmarks/scale.py [PART ...] [--threads 2] [--device cuda]

Run it with nothing else on the machine. It needs about 8 GB and three quarters of an hour.
"""

import argparse
import contextlib
import io
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from long_tail import long_tailed
from measure import apart, peak_memory, run_parts, timed

import bpfis
from bpfis.data.tables import read_table

MILLION = 1_000_000
# How many features there are, and how many an item draws.
TAGS, GENRES = (1000, 5), (20, 3)


def planted(rows: int, features: tuple[int, int] = TAGS) -> tuple[Any, Any]:
    """Users have 100 rows on average, and items 200."""
    return long_tailed(rows, rows // 100, rows // 200, *features)


def _main_command(folder: str) -> tuple[float, float, float]:
    from numba.core.event import install_timer

    from bpfis.cli import main

    compiling = [0.0]
    with (
        contextlib.redirect_stdout(io.StringIO()),
        install_timer("numba:compile", compiling.append),
    ):
        main(["run", "--dataset", "movielens", "--quiet", "--out", folder, "--overwrite"])
    return sum(compiling), peak_memory(), Path(folder, "model.bpfis").stat().st_size / 1e6


def command(options: argparse.Namespace) -> None:
    """The main command, with nothing compiled yet, and then again."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = f"{folder}/compiled"
        for label in ("first run", "second run"):
            seconds, [(compiling, peak, size)] = timed(apart, _main_command, (f"{folder}/run",))
            print(
                f"{label}: {seconds:.0f} s, of which {compiling:.0f} compiling; {peak:.2f} GB; "
                f"a model of {size:.0f} MB",
                flush=True,
            )
        del os.environ["NUMBA_CACHE_DIR"]


def write_tables(folder: Path, rows: int, features: tuple[int, int]) -> None:
    ratings, items = planted(rows, features)
    ratings.to_csv(folder / "ratings.csv", index=False)
    items.to_csv(folder / "items.csv", index=False)


def _by_svi(folder: Path, options: argparse.Namespace) -> str:
    torch.set_num_threads(options.threads)
    started = time.perf_counter()
    rows = len(ratings := read_table(folder / "ratings.csv"))
    model = bpfis.Recommender(progress=False, refine=None, device=options.device)
    model.fit(ratings, read_table(folder / "items.csv"))
    del ratings
    seconds = time.perf_counter() - started
    posterior, _ = timed(model.inclusion, model.users[:100])
    lists, _ = timed(model.recommend, model.users[:1000])
    return (
        f"{rows:,} rows: fitted in {seconds:.0f} s, {len(model.curves)} epochs; 100 users' "
        f"tables {posterior:.1f} s; 1,000 users' top 10 {lists:.1f} s; peak {peak_memory():.2f} GB"
    )


def svi(options: argparse.Namespace) -> None:
    """The default model by SVI alone, from CSV files, and some answers from it."""
    for rows, features in ((MILLION, GENRES), (10 * MILLION, GENRES), (MILLION, TAGS)):
        with tempfile.TemporaryDirectory() as folder:
            apart(write_tables, (Path(folder), rows, features))
            print(f"{features[0]} features,", *apart(_by_svi, (Path(folder), options)), flush=True)


def sweep_time(folder: Path, device: str, threads: int) -> tuple[float, float]:
    """A sweep of one chain after warm-up, over some rounds of its kernels; and peak memory."""
    from bpfis.fitting import planning, reading, training
    from bpfis.inference.chains import FullChains
    from bpfis.settings import Settings

    torch.set_num_threads(threads)
    tables = (read_table(folder / f"{name}.csv") for name in ("ratings", "items"))
    data = reading.read(Settings(), next(tables), next(tables), None)
    settings = planning.resolved(Settings(epochs=1), data.encoding.feedback)
    *_, trainer = training.prepare(settings, training.Job(data, torch.device(device)))
    list(trainer.epochs())
    start = trainer.posterior()
    del trainer, data
    chains = FullChains(start, 1, None)
    del start
    chains.chains[0].warm_up(4)
    return timed(chains.chains[0].run, 12, chains.records[0], long=True)[0] / 12, peak_memory()


def gibbs(options: argparse.Namespace) -> None:
    for features in (GENRES, TAGS):
        with tempfile.TemporaryDirectory() as folder:
            apart(write_tables, (Path(folder), MILLION, features))
            [(seconds, peak)] = apart(sweep_time, (Path(folder), options.device, options.threads))
        print(f"1 million rows, {features[0]} features: {seconds:.2f} s, {peak:.2f} GB", flush=True)


def _whole_fit(folder: Path) -> str:
    model, tables = bpfis.Recommender(), ("ratings", "items")
    seconds, _ = timed(model.fit, *(read_table(folder / f"{name}.csv") for name in tables))
    return f"{model.settings['refine']}: {seconds:.0f} s, {peak_memory():.2f} GB"


def whole(options: argparse.Namespace) -> None:
    """The default fit, chains and all, of ten million rows."""
    with tempfile.TemporaryDirectory() as folder:
        apart(write_tables, (Path(folder), 10 * MILLION, GENRES))
        print(*apart(_whole_fit, (Path(folder),)), flush=True)


def _write_folders(folder: Path, rows: int) -> None:
    """All the rows, and a fiftieth of the users' rows, in files that know nothing of workers."""
    ratings, items = planted(rows, GENRES)
    items.to_parquet(folder / "items.parquet")
    for name, kept in (("all", ratings), ("few", ratings[ratings["user"] % 50 == 0])):
        (folder / name).mkdir()
        for number, part in kept.groupby(kept["item"] % 8):
            part.to_parquet(folder / name / f"{number}.parquet", index=False)


def _worker(folder: Path, name: str, rank: int, size: int, epochs: int) -> tuple[float, ...]:
    torch.set_num_threads(1)
    logging.disable()
    if size > 1:
        meeting = (folder / f"{name}.meeting").as_uri()
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=size)
    # The same model for any number of rows and workers.
    model = bpfis.Recommender(
        progress=False, epochs=epochs, refine=None, pairs="pooled", slab="embedding", device="cpu"
    )
    items, how = read_table(folder / "items.parquet"), {"distributed": size > 1}
    seconds, _ = timed(model.fit, folder / name, items, checkpoint=folder / "checkpoint", **how)
    model.save(folder / f"{name}-{size}")
    return seconds, peak_memory(), model.curves["elbo"].iloc[-1]


def shards(options: argparse.Namespace, rows: int = 8 * MILLION, epochs: int = 6) -> None:
    """One worker and then two, of a thread each. The fixed part is the peak with few rows."""
    with tempfile.TemporaryDirectory() as folder:
        apart(_write_folders, (Path(folder), rows))
        for size in (1, 2):
            few, every = (
                apart(_worker, *((Path(folder), name, r, size, epochs) for r in range(size)))
                for name in ("few", "all")
            )
            seconds, peak, elbo = map(max, zip(*every, strict=True))
            fixed = max(peak for _, peak, _ in few)
            print(
                f"{size} of {rows:,} rows, {epochs} epochs: {seconds:.1f} s; peak {peak:.2f} GB, "
                f"or {peak - fixed:.2f} less the fixed part; ELBO {elbo:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (command, svi, gibbs, whole, shards)})

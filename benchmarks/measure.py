"""Clocks and gauges that the benchmarks share."""

import argparse
import json
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from bpfis.data.atomic import replacing

Figures = dict[str, dict[str, float]]  # row: column: value


def timed(work: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    wait()
    return time.perf_counter() - started, result


def peak_memory() -> float:
    """The most that this process has held, in GB."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def apart(work: Callable[..., Any], *calls: tuple) -> list[Any]:
    """Make the calls at once, each in a new process, so that its peak memory is its own."""
    context = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, context) for _ in calls]
    try:
        started: list[Future] = [p.submit(work, *c) for p, c in zip(pools, calls, strict=True)]
        return [call.result() for call in started]
    finally:
        for pool in pools:
            pool.shutdown()


def run_parts(description: str, parts: dict[str, Callable[[argparse.Namespace], None]]) -> None:
    """The command line of a benchmark."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()!r}")
    torch.set_num_threads(options.threads)
    for part in options.parts or parts:
        print(f"\n{part}", flush=True)
        parts[part](options)


def run_seeded_parts(
    description: str, parts: dict[str, Callable[[int], Figures]], out: str
) -> None:
    """The same, for parts that give a seed's figures. Each is kept as a file, and run once."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(3), help="none: only print")
    parser.add_argument("--out", type=Path, default=Path(out))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()!r}")
    warnings.filterwarnings("ignore", "The sampler's chains disagree")
    for part in options.parts or parts:
        for seed in options.seeds:
            if not (path := options.out / f"{part}-seed{seed}.json").exists():
                figures = parts[part](seed)
                with replacing(path) as scratch:
                    scratch.write_text(json.dumps(figures, default=float))
        saved = [
            pd.DataFrame(json.loads(p.read_text())).T
            for p in options.out.glob(f"{part}-seed*.json")
        ]
        if saved:
            means = pd.concat(saved).astype(float).groupby(level=0, sort=False).mean()
            print(
                f"{part}: means over {len(saved)} seeds\n{means.round(3).to_string()}\n", flush=True
            )

"""Time a GPU beside two CPU cores, and run the CUDA tests. It prints as it goes, smallest first.

    pip install '.[test]' && python benchmarks/gpu.py

It needs no data and no network, and starts nothing that would take it past `--minutes`.
`--device cpu --rows 100000` checks the steps without a GPU.
"""

import argparse
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from measure import timed
from scale import GENRES, MILLION, planted

import bpfis
from bpfis.analysis.metrics import rmse

TESTS = Path(__file__).resolve().parent.parent / "tests/test_devices.py"
HELD, CHOICE_EPOCHS, TEST_SECONDS = 20_000, 4, 150


def measured(
    table: pd.DataFrame, items: pd.DataFrame, device: str, epochs: int | None = None
) -> tuple[float, bpfis.Recommender]:
    """A whole fit by SVI, from DataFrames."""
    model = bpfis.Recommender(
        epochs=epochs, refine=None, history=False, progress=False, device=device
    )
    return timed(model.fit, table, items)


def compared(rows: int, device: str) -> None:
    ratings, items = planted(rows, GENRES)
    held = np.arange(len(ratings)) % max(rows // HELD, 10) == 0
    train, test = ratings[~held], ratings[held]

    def show(label: str, ours: float, theirs: float) -> None:
        print(
            f"| {rows:,} | {label} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |", flush=True
        )

    times, models = zip(*(measured(train, items, x) for x in ("cpu", device)), strict=True)
    show("Ratings until converged, s", *times)
    show("Its epochs", *(len(x.curves) for x in models))
    show("RMSE", *(rmse(x.predict(test)["mean"], test["rating"]) for x in models))
    show("1,000 users' top 10, s", *(timed(x.recommend, x.users[:1000])[0] for x in models))
    if rows <= MILLION:
        chosen = train[["user", "item"]]
        times = tuple(measured(chosen, items, x, CHOICE_EPOCHS)[0] for x in ("cpu", device))
        show(f"Choices for {CHOICE_EPOCHS} epochs, s", *times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[MILLION // 5, MILLION, 3 * MILLION])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=8)
    options = parser.parse_args()
    on_gpu, end = options.device != "cpu", time.monotonic() + 60 * options.minutes
    if on_gpu and not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.set_num_threads(2)
    warnings.simplefilter("ignore")
    few, items = planted(HELD, GENRES)
    for device in ("cpu", options.device):  # compiles loops, and starts the device
        for table in (few, few[["user", "item"]]):
            measured(table, items, device, CHOICE_EPOCHS)[1].recommend()
    card = torch.cuda.get_device_name(options.device) if on_gpu else "The CPU again"
    print(
        f"| Rows | torch {torch.__version__} | Two cores | {card} | Ratio |\n|---|---|---|---|---|"
    )
    pace = 0.0  # seconds for each row
    for rows in options.rows:
        if time.monotonic() + pace * rows > end - TEST_SECONDS:
            print(f"There is no time for {rows:,} rows.")
            break
        pace = timed(compared, rows, options.device)[0] / rows
    tests = [sys.executable, "-m", "pytest", "-v", "-k", "a_gpu", TESTS]
    try:
        failed = subprocess.call(tests, timeout=max(end - time.monotonic(), 1))
    except subprocess.TimeoutExpired:
        sys.exit("error: the CUDA tests ran out of time")
    sys.exit("error: some CUDA tests failed; see above" if failed else 0)


if __name__ == "__main__":
    main()

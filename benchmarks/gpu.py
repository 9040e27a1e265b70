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
HELD, EPOCHS, TEST_SECONDS = 20_000, (1, 4), 120


def measured(
    table: pd.DataFrame, items: pd.DataFrame, device: str
) -> tuple[float, bpfis.Recommender]:
    """An epoch's time, as the difference between a short fit and a longer; and the longer."""
    settings: dict = {"refine": None, "history": False, "progress": False, "device": device}
    (short, _), (long, model) = (
        timed(bpfis.Recommender(epochs=epochs, **settings).fit, table, items) for epochs in EPOCHS
    )
    return (long - short) / (EPOCHS[1] - EPOCHS[0]), model


def compared(rows: int, device: str) -> None:
    ratings, items = planted(rows, GENRES)
    held = np.arange(len(ratings)) % max(rows // HELD, 10) == 0
    train, test = ratings[~held], ratings[held]

    def show(label: str, ours: float, theirs: float) -> None:
        print(
            f"| {rows:,} | {label} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |", flush=True
        )

    times, models = zip(*(measured(train, items, x) for x in ("cpu", device)), strict=True)
    show("An epoch of ratings, s", *times)
    show("RMSE", *(rmse(x.predict(test)["mean"], test["rating"]) for x in models))
    show("1,000 users' top 10, s", *(timed(x.recommend, x.users[:1000])[0] for x in models))
    if rows <= MILLION:
        chosen = train[["user", "item"]]
        show("An epoch of choices, s", *(measured(chosen, items, x)[0] for x in ("cpu", device)))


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
    measured(*planted(HELD, GENRES), options.device)  # starts the device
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

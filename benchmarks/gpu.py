"""Run the CUDA tests and time a GPU beside two CPU cores; print the table for the docs.

    pip install '.[test]' && python benchmarks/gpu.py

It needs no data and no network. `--device cpu --rows 100000` checks the steps without a GPU.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from measure import apart, timed
from scale import GENRES, MILLION, planted, sweep_time, write_tables

import bpfis
from bpfis.analysis.metrics import rmse

TESTS = Path(__file__).resolve().parent.parent / "tests/test_devices.py"
HELD = 20_000


def measured(folder: Path, rows: int, device: str) -> dict[str, float]:
    """An epoch's time is the difference between fits of one and of three."""
    torch.set_num_threads(2)
    warnings.simplefilter("ignore")
    ratings, items = planted(rows, GENRES)
    held = np.arange(len(ratings)) % max(rows // HELD, 10) == 0
    found, tables = {}, {"choices": ratings[~held][["user", "item"]], "ratings": ratings[~held]}

    def fit(table: object, epochs: int) -> bpfis.Recommender:
        settings: dict = {"refine": None, "history": False, "progress": False}
        return bpfis.Recommender(epochs=epochs, device=device, **settings).fit(table, items)

    for kind, table in tables.items():
        fit(table[:HELD], 1)  # starts the device
        (short, _), (long, model) = (timed(fit, table, epochs) for epochs in (1, 3))
        found[f"An epoch of {kind}, s"] = (long - short) / 2
    found["1,000 users' top 10, s"] = timed(model.recommend, model.users[:1000])[0]
    test = ratings[held]
    found["RMSE after three epochs"] = rmse(model.predict(test)["mean"], test["rating"])
    del model
    return found | {"A Gibbs sweep, s": sweep_time(folder, device, 2)[0]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=10 * MILLION)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    on_gpu = options.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    # A failed test does not stop the timings, since a GPU may be hard to get again.
    failed = subprocess.call([sys.executable, "-m", "pytest", "-q", "-k", "a_gpu", TESTS])
    with tempfile.TemporaryDirectory() as name:
        apart(write_tables, (folder := Path(name), options.rows, GENRES))
        [theirs], [ours] = (
            apart(measured, (folder, options.rows, device)) for device in (options.device, "cpu")
        )
    card = torch.cuda.get_device_name(options.device) if on_gpu else "The CPU again"
    print(f"\n| {options.rows:,} rows, torch {torch.__version__} | Two cores | {card} | Ratio |")
    print("|---|---|---|---|")
    for label, figure in ours.items():
        print(f"| {label} | {figure:.3g} | {theirs[label]:.3g} | {figure / theirs[label]:.2f} |")
    sys.exit("error: some CUDA tests failed; see above" if failed else 0)


if __name__ == "__main__":
    main()

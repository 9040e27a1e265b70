import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import xarray

from bpfis.analysis.tables.inference_data import arviz
from bpfis.cli import main
from bpfis.cli.study import SYSTEMS

SCRIPT = Path(__file__).parents[2] / "run_svi.py"
QUICK = ["--k", "4", "--epochs", "25", "--quiet"]


@pytest.mark.slow
def test_the_main_command_beats_biases_on_movielens(real_data, tmp_path):
    environment = os.environ | {"BPFIS_DATA": str(real_data)}
    command = [sys.executable, SCRIPT, "--dataset", "movielens", "--quiet"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (out,) = (tmp_path / "runs").iterdir()
    record = json.loads((out / "metrics.json").read_text())
    assert record["data"]["edition"] == "ml-latest-small (2018)"
    assert record["test"]["rmse"] < record["baseline"]["rmse"] - 0.035
    assert f"{record['test']['rmse']:.4f}" in done.stdout
    assert record["test"]["liked_ndcg@10"] > 2 * record["baseline"]["liked_ndcg@10"]
    assert f"popularity {record['baseline']['liked_ndcg@10']:.4f}" in done.stdout
    assert (out / "report.html").stat().st_size < 10e6
    assert pd.read_csv(out / "inclusion.csv")["user"].nunique() == 610


@pytest.mark.slow
def test_comparing_priors_on_planted_data(tmp_path, capsys):
    arguments = ["--heredity", "strong", "weak", "--match-density", "--out", str(tmp_path)]
    shown = ["--users", "3", "5", "--features", "f01", "f02", "f07"]
    assert main(["run", "--dataset", "synthetic", "--overwrite", *arguments, *shown, *QUICK]) == 0
    assert "user 5:" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "comparison.csv", index_col="prior")
    # Weak heredity with pi2 = 0.5 turns on a share pi1 of the pairs; strong, pi1 squared.
    assert table["pi1"].to_dict() == pytest.approx({"strong": 0.5, "weak": 0.25})
    assert table.loc["weak", "pi2_low"] < table.loc["weak", "pi2_high"]
    assert table["difference"].max() == 0 > table["difference"].min()
    figures = {path.stem for path in tmp_path.glob("*.png")}
    assert figures == {"case_study", "inclusion", "priors", "reliability", "training"}
    with xarray.open_dataset(tmp_path / "posterior.nc", group="posterior") as posterior:
        assert [str(user) for user in posterior["user"].values] == ["3", "5"]
        assert posterior["pair_scale"].ndim == 2
        assert ((posterior["pair_effect"] != 0) == posterior["pair_selected"]).all()
    exports = {n: arviz().from_netcdf(tmp_path / f"posterior-{n}.nc") for n in table.index}
    assert set(arviz().compare(exports).index) == {"strong", "weak"}


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        (["--groups", "2", "--order", "3", "--max-gated", "6"], "groups.png"),
        (["--slab", "personal", "embedding", "--max-gated", "6"], "priors.png"),
        (["--model", "linear"], "case_study.png"),
    ],
)
@pytest.mark.slow
def test_other_models_run_to_the_end(tmp_path, flags, file):
    arguments = ["--dataset", "synthetic", "--out", str(tmp_path), *QUICK, "--epochs", "4"]
    assert main(["run", *arguments, *flags]) == 0
    assert (tmp_path / file).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_quick_study_covers_every_system_and_resumes(real_data, tmp_path, capsys):
    command = ["study", "--quick", "--datasets", "movielens", "--out", str(tmp_path)]
    assert main([*command, "--systems", "fm"]) == 0
    first = {path: path.stat().st_mtime_ns for path in (tmp_path / "fits").iterdir()}
    assert main(command) == 0
    assert first == {path: path.stat().st_mtime_ns for path in first}
    results = pd.read_csv(tmp_path / "results.csv")
    assert set(results["system"]) == set(SYSTEMS)
    assert results["mean"].between(0, 1).all()
    means = results.set_index(["system", "metric"])["mean"]
    claims = pd.read_csv(tmp_path / "claims.csv")
    assert claims["claim"].nunique() == 4
    for row in claims.itertuples():
        gap = means[row.system, row.metric] - means[row.versus, row.metric]
        assert row.difference == pytest.approx(gap, abs=1e-5)
    assert pd.read_csv(tmp_path / "embedding_sizes.csv")["system"].nunique() == 6
    assert pd.read_csv(tmp_path / "ablation.csv")["users"].nunique() == 3
    figures = {path.stem for path in tmp_path.glob("*.png")}
    assert figures == {"case_study-movielens", "embedding_sizes", "training-movielens"}
    assert main([*command, "--epochs", "9"]) == 1
    assert "holds a study with" in capsys.readouterr().err


@pytest.mark.slow
def test_the_report_carries_every_warning_of_its_run(tmp_path, capsys):
    arguments = [
        "--dataset",
        "synthetic",
        "--out",
        str(tmp_path),
        "--max-gated",
        "4",
        "--sweeps",
        "9",
    ]
    assert main(["run", *arguments, *QUICK, "--epochs", "2"]) == 0
    warned = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    page = (tmp_path / "report.html").read_text()
    health = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])["health"]
    assert any("--sweeps" in line for line in warned)
    # The share of selections at fault changes as more users are sampled.
    carried = {re.sub(r"\d+%", "", f"warning: {text}") for _, text in health}
    assert carried >= {re.sub(r"\d+%", "", line) for line in warned}
    assert health[-1][0] == "verdict"

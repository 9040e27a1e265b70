"""The main command on a table of stars, with every default and no warning silenced."""

import json

import pandas as pd
import pytest
from worlds import world

import bpfis
from bpfis.analysis.tables.inference_data import arviz
from bpfis.cli import main


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder, told = tmp_path_factory.mktemp("run"), world("stars")
    pd.concat([told.train, told.test]).to_csv(folder / "ratings.csv", index=False)
    told.items.assign(tags=told.items["tags"].str.join("|")).to_csv(
        folder / "items.csv", index=False
    )
    files = [str(folder / name) for name in ("ratings.csv", "items.csv", "out")]
    assert main(["run", files[0], "--items", files[1], "--out", files[2], "--quiet"]) == 0
    return folder / "out"


def test_chains_on_an_ordinal_likelihood_converge_and_beat_biases(out):
    record = json.loads((out / "metrics.json").read_text())
    assert (record["settings"]["likelihood"], record["settings"]["refine"]) == ("ordinal", "gibbs")
    assert record["test"]["rmse"] < 0.7 * record["baseline"]["rmse"]
    assert "which converged" in (out / "report.html").read_text("utf-8")


def test_its_discoveries_are_the_planted_tastes(out):
    found = pd.read_csv(out / "discoveries.csv")
    planted = found["feature"] == found["user"].mod(2).map({0: "war", 1: "love"})
    assert planted.sum() >= 22 and planted.mean() >= 0.9  # of 24 users, each of whom has one
    assert json.loads((out / "metrics.json").read_text())["checks"]["supported"]


def test_its_files_tell_one_posterior(out):
    table = pd.read_csv(out / "inclusion.csv", dtype={"user": str})
    table = table.set_index(["user", "feature"])["probability"]
    loaded = bpfis.load(out / "model.bpfis").inclusion().set_index(["user", "feature"])
    assert (loaded["probability"] - table).abs().max() < 1e-3
    drawn = arviz().from_netcdf(out / "posterior.nc").posterior["selected"]
    drawn = drawn.mean(("chain", "draw")).to_series()
    assert (drawn - table[drawn.index]).abs().max() < 0.1
    assert {path.stem for path in out.glob("*.png")} == {"case_study", "inclusion", "training"}

import gzip
import io
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import bpfis
from bpfis.cli import flags, main
from bpfis.data import datasets, splits
from bpfis.settings import Settings

QUICK = ["--k", "4", "--epochs", "8", "--min-support", "5", "--quiet"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    planted = bpfis.plant(users=30, rows=20, items=40, features=4, per_item=2)
    names = {0: "007", 1: "7", 2: "NA"}
    ratings = planted.ratings.assign(
        user=planted.ratings["user"].map(lambda u: names.get(u, f"u{u}"))
    )
    ratings.round(2).to_csv(folder / "ratings.csv", index=False)
    features = planted.items["features"].map(lambda row: "|".join(row).replace("f0", "=1+1"))
    planted.items.assign(features=features).to_csv(folder / "items.csv", index=False)
    tables = [str(folder / "ratings.csv"), "--items", str(folder / "items.csv")]
    assert main(["fit", *tables, "--out", str(folder / "model"), *QUICK]) == 0
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(*arguments, fails=False):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if not fails:
            return out and pd.read_csv(io.StringIO(out), dtype={"user": str}, keep_default_na=False)
        assert not out
        assert err.startswith("error: ") and err.count("\n") == 1
        return err

    return run


def test_predict_recommend_and_explain_agree(run, tmp_path):
    best = run("recommend", "model", "--user", "007", "NA", "-k", 3)
    assert best["user"].tolist() == ["007"] * 3 + ["NA"] * 3
    assert best["rank"].tolist() == [1, 2, 3] * 2
    best[["user", "item"]].to_csv(tmp_path / "pairs.csv", index=False)
    predicted = run("predict", "model", tmp_path / "pairs.csv")
    np.testing.assert_allclose(predicted["mean"], best["score"], atol=1e-4)
    assert (predicted["lower"] < predicted["mean"]).all()
    terms = run("explain", "model", "--user", "007", "--item", best["item"][0])
    assert terms["contribution"].sum() == pytest.approx(best["score"][0], abs=1e-4)


def test_recommend_covers_every_user_and_leaves_out_what_they_saw(run, folder):
    best = run("recommend", "model", "-k", 99)
    seen = pd.read_csv(folder / "ratings.csv", dtype={"user": str}, keep_default_na=False)
    assert len(best) == 30 * 20
    assert best.merge(seen).empty


def test_a_formula_stays_text(run):
    assert "'=1+1" in run("inclusion", "model", "--user", "7")["feature"].tolist()


@pytest.mark.parametrize("form", ["european", "gzip", "parquet"])
@pytest.mark.slow
def test_other_forms_of_a_table_give_the_same_model(run, folder, tmp_path, form):
    ratings = pd.read_csv(folder / "ratings.csv", dtype={"user": str}, keep_default_na=False)
    path = tmp_path / {"european": "r.csv", "gzip": "r.tsv.gz", "parquet": "r.parquet"}[form]
    if form == "european":
        text = ratings.rename(columns=str.upper).to_csv(sep=";", decimal=",", index=False)
        path.write_bytes(f"Export\n\n{text}".replace("\n", "\r\n").encode("utf-16"))
    elif form == "gzip":
        path.write_bytes(gzip.compress(ratings.to_csv(sep="\t", index=False).encode()))
    else:
        ratings.to_parquet(path)
    run("fit", path, "--items", "items.csv", "--out", tmp_path / "model", *QUICK)
    pd.testing.assert_frame_equal(run("recommend", tmp_path / "model"), run("recommend", "model"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "ratings.csv", "--out", "model"], "model exists"),
        (["fit", "absent.csv", "--out", "new"], "absent.csv"),
        (["fit", "ratings.csv", "--out", "new", "--pi1", "2"], "pi1 is 2.0"),
        (["fit", "ratings.csv", "--out", "new", "--heredity", "mild"], "invalid choice"),
        (["fit", "ratings.csv", "--out", "new", "--device", "tpu"], "device is 'tpu'"),
        (["fit", "ratings.csv", "--out", "ratings.csv/new"], "ratings.csv"),
        (
            ["fit", "ratings.csv", "--out", "new", "--model=nfm", "--learning-rate=1e9", *QUICK],
            "diverged",
        ),
        (["predict", "ratings.csv", "ratings.csv"], "not a whole bpfis model"),
        (["recommend", "model", "-k", "0"], "k is 0"),
        (["recommend", "model", "--context", "rain"], "COLUMN=VALUE"),
        (["explain", "model", "--user", "7", "--item", "x"], "does not know the item 'x'"),
        (["evaluate"], "either a file"),
        (["evaluate", "ratings.csv", "--scorer", "absent:f"], "absent"),
        (["run", "--data-dir", "absent"], "absent does not exist"),
        (["run", "--dataset", "synthetic", "--out", "."], "not empty"),
        (["run", "--dataset", "synthetic", "--users", "x"], "no user 'x' to draw"),
        (["run", "--dataset", "synthetic", "--features", "x"], "no feature 'x' to draw"),
        (["run", "ratings.csv", "--dataset", "lastfm"], "either a file of ratings or --dataset"),
        (["run", "--items", "items.csv"], "need a file of ratings"),
        (["run", "ratings.csv", "--implicit"], "--likelihood softmax"),
        (["run", "ratings.csv", "--match-density"], "as in --heredity strong weak"),
        (["run", "absent.csv"], "absent.csv"),
        (["study", "--systems", "x"], "no system is named 'x'"),
        (["run", "--epoch", "3"], "unrecognized arguments"),
    ],
)
def test_a_mistake_gets_one_line(run, folder, arguments, message):
    assert message in run(*arguments, fails=True)
    assert not list(folder.glob("new*"))


def test_a_bad_rating_is_named_by_file_and_line(run, tmp_path):
    (tmp_path / "bad.csv").write_text("user,item,rating\na,x,4\nb,y,good\n")
    error = run("fit", tmp_path / "bad.csv", "--out", tmp_path / "model", fails=True)
    assert "bad.csv, line 3" in error and "good" in error


def test_the_report_holds_the_model_s_users(run, tmp_path):
    run("report", "model", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "BP-FM on ratings" in page and '"007"' in page
    assert "exists" in run("report", "model", "--out", tmp_path / "page.html", fails=True)


@pytest.mark.slow
def test_evaluate_takes_a_scorer_of_your_own(run, folder):
    (folder / "flat.py").write_text(
        "def system(train, items, users, seed):\n"
        "    return lambda users, items: [[0] * len(items)] * len(users)\n"
    )
    table = run(
        "evaluate",
        "ratings.csv",
        "--items",
        "items.csv",
        "--seeds",
        0,
        "--scorer",
        "flat:system",
        *QUICK,
    )
    hits = table[table["metric"] == "hr@10"].set_index("system")["mean"]
    assert list(hits.index) == ["popularity", "bp-fm", "flat:system"]
    assert hits["flat:system"] == 0 < hits["bp-fm"]  # ties count against a system


def test_evaluate_takes_ratings_as_ratings_unless_told_not_to(run):
    flags = ("evaluate", "ratings.csv", "--seeds", 0, "--cutoff", 5, "--protocol", "random", *QUICK)
    rated = run(*flags, "--sweeps", 10).set_index(["system", "metric"])["mean"]
    assert 0.7 < rated["bp-fm", "interval_coverage"] <= 1 and rated["bp-fm", "log_density"] < 0
    assert rated["bp-fm", "rmse"] == pytest.approx(rated["biases", "rmse"], rel=0.3)
    assert rated["popularity", "popularity_bias@5"] > 1
    assert {"full_ndcg@5", "rmse"} & set(run(*flags, "--implicit")["metric"]) == {"full_ndcg@5"}


@pytest.mark.slow
def test_the_commands_of_a_day(run, folder):
    (folder / "today.csv").write_text("user,item,rating\nnew,1,2\nnew,=late,3\n007,=late,1\n")
    (folder / "late.csv").write_text("item,features\n=late,f1|fresh\n")
    run("update", "model", "today.csv", "--items", "late.csv", "--out", "newer")
    assert "exists" in run("update", "model", "today.csv", "--out", "newer", fails=True)
    assert "give a file" in run("update", "model", "--out", "other", fails=True)
    assert "would be lost" in run(
        "export", "newer", "--serving", "newer", "--overwrite", fails=True
    )
    run("export", "newer", "--serving", "bare", "--vectors", "index", "--dimensions", 4)
    assert pd.read_csv(folder / "index" / "items.csv").shape == (41, 5)
    assert run("recommend", "bare", "--user", "new", "--reasons")["reason"].str.len().all()
    assert set(run("similar", "bare", "--item", "=late")["item"]) == {"'=late"}
    assert set(run("similar", "bare", "--user", "007", "7", "-k", 2)["user"]) == {"007", "7"}
    assert not {"new", "007"} & set(run("audience", "bare", "--item", "=late", "-k", 50)["user"])
    assert "saved for serving" in run("inclusion", "bare", fails=True)


def test_flags_cover_the_settings_the_data_sets_and_the_protocols():
    assert set(Settings().as_json()) <= set(vars(flags.parser().parse_args(["run"])))
    assert flags.DATASETS == datasets.NAMES
    assert set(flags.PROTOCOLS) == set(splits.PROTOCOLS)


def test_help_imports_nothing_heavy():
    code = (
        "import sys, json; from bpfis.cli.entry import parser; parser().format_help(); "
        "print(json.dumps(sorted({'torch', 'pandas', 'numpy'} & set(sys.modules))))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == []


@pytest.mark.slow
def test_ctrl_c_leaves_a_checkpoint_that_the_same_command_resumes(run, folder, tmp_path):
    out, checkpoint = tmp_path / "model", tmp_path / "model.checkpoint"
    command = ["fit", "ratings.csv", "--items", "items.csv", "--out", str(out), "--epochs", "150"]
    child = subprocess.Popen(
        [sys.executable, "-m", "bpfis", *command, "--quiet"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not checkpoint.exists() and child.poll() is None:
        time.sleep(0.01)
    child.send_signal(signal.SIGINT)
    assert child.communicate()[1] == "interrupted: the same command resumes\n"
    assert child.returncode == 130 and not out.exists()
    run(*command)
    assert len(bpfis.load(out).curves) == 150 and not checkpoint.exists()

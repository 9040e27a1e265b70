"""Tables as people have them, through the command line."""

import io
import re
import sys

import numpy as np
import pandas as pd
import pytest

import bpfis
from bpfis.cli import main
from bpfis.cli.flags import in_flags

pytestmark = pytest.mark.slow

QUICK = "--k 2 --epochs 2 --min-support 1 --quiet"
GENRES = ["War", "Noir", "Epic"]
ROWS = pd.DataFrame({"user": np.repeat(range(12), 9), "item": np.arange(108) * 7 % 20})
RATED = ROWS.assign(rating=np.where(ROWS["user"] % 3 == ROWS["item"] % 3, 5, 2))
ITEMS = pd.DataFrame({"item": range(20), "genre": np.resize(GENRES, 20)})


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Run a command line, and give its table and what it said."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        if line.startswith("fit"):
            # No chain converges on ratings with no noise, and the fit would say so.
            line += " --out model --overwrite" + " --refine none" * ("--sweeps" not in line)
        if line.startswith(("fit", "evaluate")) and "--epochs" not in line:
            line += f" {QUICK}"
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        assert "`" not in err
        return out and pd.read_csv(io.StringIO(out)), err

    return run


def test_merged_genres_guide_the_recommendations(run):
    RATED.merge(ITEMS).to_csv("merged.csv", index=False)
    assert not run("fit merged.csv --k 2 --epochs 30 --sweeps 30 --min-support 1 --quiet")[1]
    best = run("recommend model -k 1")[0]
    assert (best["user"] % 3 == best["item"] % 3).mean() > 0.9


def test_every_command_takes_the_same_flags_for_a_file_with_no_header(run):
    RATED.assign(extra="x").to_csv("r.txt", sep="^", header=False, index=False)
    ITEMS.replace("War", "Война").to_csv(
        "i.txt", sep="|", header=False, index=False, encoding="cp1251"
    )
    assert "--separator" in run("fit r.txt", 1)[1]
    assert (
        "the header is missing, so add one or name the columns with --columns r.txt="
        in run("fit r.txt --separator ^", 1)[1]
    )
    flags = (
        "--separator r.txt=^ --columns a,b,c --user-column a --item-column b --response-column c"
    )
    items = "--items i.txt --columns i.txt=b,genre --encoding i.txt=cp1251"
    assert not run(f"fit r.txt {flags} {items}")[1]
    assert set(bpfis.load("model").features["feature"]) == {"Война", "Noir", "Epic"}
    predicted = run(f"predict model r.txt {flags}")[0]
    assert predicted[["user", "item"]].equals(ROWS) and predicted["known_item"].all()
    ROWS.to_csv("plain.csv", index=False)
    ITEMS.to_csv("items.csv", index=False)
    assert "left out its first row, a header" in run("fit plain.csv --columns member,film")[1]
    lines = (f"r.txt {flags} {items} --implicit", "plain.csv --items items.csv")
    found = (run(f"evaluate {line} --seeds 0")[0].query("system == 'popularity'") for line in lines)
    pd.testing.assert_series_equal(*(table["mean"] for table in found))
    assert "j.txt is not one of this command's tables" in run("fit r.txt --columns j.txt=a", 1)[1]


def test_an_embedding_and_a_time_of_day_are_fitted_and_saved(run):
    vectors = np.random.default_rng(0).normal(size=(20, 3)).round(3).tolist()
    ITEMS.assign(e=vectors).to_csv("i.csv", index=False)
    RATED.assign(hour=np.resize(["9:15", "14:30", "21:00"], 108)).to_csv("r.csv", index=False)
    assert not run("fit r.csv --items i.csv")[1]
    terms, said = run("explain model --user 1 --item 2 --context hour=17:45")
    assert {"e[0]", "e[2]", "hour"} <= set(terms["term"]) and not said


def test_predict_reads_columns_under_other_names_and_skips_guests(run):
    RATED.to_csv("r.csv", index=False)
    run("fit r.csv")
    pd.DataFrame({"who": [3, None], "user": "clerk", "item": 5}).to_csv("p.csv", index=False)
    assert "line 3: user is missing" in run("predict model p.csv --user-column who", 1)[1]
    predicted = run("predict model p.csv --user-column who --skip-missing")[0]
    assert predicted[["user", "known_user"]].to_numpy().tolist() == [[3, True]]


@pytest.mark.parametrize(
    ("frame", "doubt"),
    [
        (ROWS.assign(rating=np.resize([-1, 6, 8, 9], 108)), "pass (--unrated -1),"),
        (ROWS.assign(rating=np.resize([0, 0, 0, 6, 8, 9], 108)), "keep all, (--unrated) with no"),
        (ROWS.assign(Note=np.resize([1, 4, 5, 3, 3, 2, 5], 108)), "pass (--response-column Note)"),
        (ROWS.assign(Note=np.resize([1, 4, 5, 3, 3, 2, 5], 108)), "(--kinds Note=ignored)"),
    ],
)
def test_a_doubt_stops_the_fit_and_the_flag_that_it_names_settles_it(run, frame, doubt):
    frame.to_csv("r.csv", index=False)
    (error,) = run("fit r.csv", 1)[1].splitlines()
    assert error.startswith("error: r.csv")
    assert not run(f"fit r.csv {re.search(doubt, error)[1]}")[1]


def test_a_folder_and_a_workbook_are_evaluated_as_their_text_is(run, tmp_path):
    RATED.to_csv("r.csv", index=False)
    RATED.to_excel("r.xlsx", index=False)
    (tmp_path / "folder").mkdir()
    RATED.astype(str).to_parquet("folder/a.parquet")
    found = [run(f"evaluate {x} --implicit --seeds 0")[0] for x in ("r.csv", "r.xlsx", "folder")]
    assert found[0].equals(found[1]) and found[0].equals(found[2])


def test_guests_are_skipped_on_request_and_overlap_is_counted(run):
    RATED.assign(user=RATED["user"].where(RATED["user"] > 0)).to_csv("r.csv", index=False)
    assert "(9 such rows); --skip-missing leaves" in run("fit r.csv", 1)[1]
    warning = run("fit r.csv --skip-missing --validation r.csv")[1]
    assert "99 of its 99 rows are also training rows" in warning
    assert len(bpfis.load("model").users) == 11


def test_evaluate_leaves_out_non_clicks_and_says_so_once(run):
    clicks = ROWS.assign(click=np.resize([1, 1, 0], 108))
    clicks.to_csv("all.csv", index=False)
    ROWS[clicks["click"] == 1].to_csv("clicked.csv", index=False)
    summary, said = run("evaluate all.csv --seeds 0 1")
    assert said.count("\n") == 1 and "left out 36 rows whose click is 0" in said
    assert summary["mean"][0] == run("evaluate clicked.csv --seeds 0 1")[0]["mean"][0]


def test_redirected_output_is_utf_8_and_comes_back(run, monkeypatch):
    RATED.replace({"user": {0: "@ann", 1: "-abC12"}}).to_csv("r.csv", index=False)
    ITEMS.assign(title="千と千尋").to_csv("i.csv", index=False)
    run("fit r.csv --items i.csv")
    with monkeypatch.context() as patch, open("best.csv", "w", encoding="cp1252") as file:
        patch.setattr(sys, "stdout", file)
        run("recommend model --user @ann --user=-abC12 -k 1")
    best = pd.read_csv("best.csv", encoding="utf-8")
    assert best[["user", "title"]].to_numpy().tolist() == [
        ["'@ann", "千と千尋"],
        ["'-abC12", "千と千尋"],
    ]
    assert run("predict model best.csv")[0]["known_user"].tolist() == [True, True]
    assert bpfis.load("model").predict(best)["known_user"].all()


@pytest.mark.parametrize(
    ("message", "flags"),
    [
        ("lower `batch_size=` or use `pairs='pooled'`", "lower --batch-size or use --pairs pooled"),
        ("`mirror=`, `data_dir=`, `history=False`", "--mirror, --data-dir, --no-history"),
        ("`response='My stars'`", "--response-column 'My stars'"),
        ("time='14:30' and `other=1`", "time='14:30' and `other=1`"),
    ],
)
def test_advice_names_flags(message, flags):
    assert in_flags(message) == flags

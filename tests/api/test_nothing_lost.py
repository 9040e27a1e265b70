"""Commands at the same time, erasing a person, and later ratings that are off the scale."""

import zipfile
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from worlds import QUICK, world

import bpfis
from bpfis.analysis.evaluation import evaluate
from bpfis.cli import main

pytestmark = pytest.mark.slow

FLAGS = ["--k", "2", "--epochs", "2", "--refine", "none", "--quiet"]


def stars():
    rows = world().train
    rows = rows.assign(
        user="person " + rows["user"].astype(str), rating=rows["rating"].round().clip(1, 5)
    )
    return rows.assign(timestamp=1.7e9 + np.arange(len(rows)) % 4 * 1e5)


@pytest.fixture(scope="module")
def model():
    return bpfis.Recommender(**QUICK).fit(stars(), world().items)


def at_once(*commands):
    with ThreadPoolExecutor(len(commands)) as pool:
        return sorted(pool.map(main, [list(map(str, command)) for command in commands]))


def test_two_updates_of_one_file_both_count(model, tmp_path):
    model.save(path := tmp_path / "model")
    for name in ("ann", "bo"):
        (tmp_path / name).mkdir()
        stars()[:5].assign(user=name).to_parquet(tmp_path / name / "rows.parquet")
    commands = (["update", path, tmp_path / n, "--out", path, "--overwrite"] for n in ("ann", "bo"))
    assert at_once(*commands) == [0, 0]
    assert {"ann", "bo"} < set(bpfis.load(path).users)


def test_of_two_fits_to_one_file_the_second_is_refused(tmp_path, capsys):
    stars().to_csv(tmp_path / "r.csv", index=False)
    command = ["fit", tmp_path / "r.csv", "--out", tmp_path / "model", *FLAGS]
    assert at_once(command, command) == [0, 1]
    assert "exists; name another file" in capsys.readouterr().err


@pytest.mark.parametrize("serving", [False, True])
def test_a_forgotten_user_is_nowhere_in_the_file(model, tmp_path, serving):
    model.save(path := tmp_path / "model", serving=serving)
    whole = path.read_bytes()
    assert (
        main(["forget", str(path), "--user", "person 17", "nobody"]) and path.read_bytes() == whole
    )
    assert not main(["forget", str(path), "--user", "person 17"])
    with zipfile.ZipFile(path) as members:
        assert not any(b"person 17" in members.read(name) for name in members.namelist())
    after, gone = bpfis.load(path), model.users.get_loc("person 17")
    old, new = (m._fit.posterior for m in (model, after))
    assert len(new.rows) == (stars()["user"] != "person 17").sum() and len(new.keys["sittings"])
    np.testing.assert_array_equal(
        new.tables["user"], np.delete(old.tables["user"].numpy(), gone, 0)
    )
    others = stars().query("user != 'person 17'")
    np.testing.assert_allclose(
        after.predict(others)["mean"], model.predict(others)["mean"], atol=1e-4
    )
    if not serving:
        columns = ["user", "feature", "probability", "effect", "rows"]
        pd.testing.assert_frame_equal(*(m.inclusion(after.users)[columns] for m in (after, model)))


def test_the_last_user_cannot_be_forgotten(model):
    with pytest.raises(bpfis.DataError, match="no user would be left"):
        copy(model).forget(model.users)


@pytest.mark.parametrize("rating", [-1, 0, 45])
def test_a_later_rating_off_the_scale_is_refused(model, rating):
    rows = pd.DataFrame({"user": "new", "item": [0, 1], "rating": [4, rating]})
    for call in (copy(model).fold_in, copy(model).update):
        with pytest.raises(bpfis.DataError, match=f"row 1: rating is '{rating}', off the scale"):
            call(rows)
    with pytest.raises(bpfis.DataError, match="validation, row 1: rating is"):
        bpfis.Recommender(**QUICK).fit(stars(), validation=rows)


def test_two_levels_are_predicted_between_them():
    rows = world().train.assign(rating=np.sign(world().train["rating"] - 3))
    model = bpfis.Recommender(**QUICK | {"sweeps": 60}).fit(rows, world().items)
    found, truth = model.predict(world().test), np.sign(world().test["rating"] - 3)
    assert found[["mean", "lower", "upper"]].abs().max().max() <= 1
    assert (np.sign(found["mean"]) == truth).mean() > 0.8


def test_one_stray_half_does_not_change_what_a_like_is():
    rows = world().train.assign(rating=(world().train["rating"] * 1.3 + 1).round().clip(0, 10))
    likes = []
    for stray in (7, 7.5):
        rows.iloc[0, 2] = stray
        fitted = bpfis.Recommender(**QUICK | {"sweeps": 40}).fit(rows, unrated=[])
        likes.append(fitted.scores(range(20), rank_by="like").mean())
    assert likes[1] == pytest.approx(likes[0], abs=0.02)


def test_polars_serves_wherever_pandas_does(model):
    pairs = stars()[:9].reset_index(drop=True)
    pd.testing.assert_frame_equal(
        model.predict(pl.from_pandas(pairs)),
        model.predict(pairs),
        check_dtype=False,
        check_categorical=False,
    )
    lists = (model.recommend(k=3, exclude=x) for x in (pairs, pl.from_pandas(pairs)))
    pd.testing.assert_frame_equal(*lists)


def test_an_evaluation_by_time_hides_later_tags():
    rows = stars().assign(timestamp=range(len(stars())))
    tags = pd.DataFrame({"item": [0, 0, 1], "tag": ["old", "new", "new"], "time": [0, 5000, 5000]})
    seen = []

    def system(train, items, users, seed):
        seen.append(items)
        return lambda users, items: np.zeros((len(users), len(items)))

    evaluate({"x": system}, rows, item_features=tags, protocol="time", seeds=[0])
    assert seen[0]["tag"].dropna().tolist() == ["old"] and seen[0]["item"].tolist() == [0, 1]


@pytest.mark.parametrize("serving", ["never", "before", "after"])
def test_text_that_was_a_forgotten_user_s_alone_goes_too(tmp_path, serving):
    rows, names = stars(), "person " + pd.Series(range(24)).astype(str)
    mine = rows["user"] == "person 17"
    rows["remark"] = np.where(
        mine & (rows["item"] % 2 == 0), "my ward", np.resize(["ok", "meh", "fine"], len(rows))
    )
    rows["wait"] = np.where(mine & ~mine.duplicated(), "ask Quill", np.arange(len(rows)) % 7 + 0.5)
    users = pd.DataFrame({"user": names, "phone": "tel 555-01" + names.str[7:].str.zfill(2)})
    users["referred_by"] = np.resize(["person 17", "person 3"], 24)
    model, path = bpfis.Recommender(**QUICK).fit(rows, world().items, users), tmp_path / "model"
    secrets = ["person 17", "555-0117", "my ward", "ask Quill"]

    def left():
        with zipfile.ZipFile(path) as members:
            return [x for x in secrets if x.encode() in members.read("bpfis.json")]

    model.save(path)
    assert left() == secrets
    model.save(path, serving=serving == "before")
    bpfis.load(path).forget("person 17").save(path, serving=serving == "after")
    assert not left()
    after, others = bpfis.load(path), rows[~mine]
    assert {"tel 555-0116", "person 3", "meh"} <= set(after.features["feature"])
    np.testing.assert_allclose(*(x.predict(others)["mean"] for x in (after, model)), atol=1e-4)


def test_a_short_number_is_erased_only_where_it_is_an_id():
    users = pd.DataFrame({"user": range(24), "store_id": np.arange(24) % 4})
    users["referrer_id"] = np.arange(24) % 3
    model = bpfis.Recommender(**QUICK).fit(world().train, world().items, users).forget(2)
    assert "store_id=2" in set(model.features["feature"])
    assert "referrer_id=2" not in set(model.features["feature"])


def test_overwriting_a_run_touches_only_what_a_run_wrote(tmp_path):
    stars().to_csv(tmp_path / "r.csv", index=False)
    world().items.explode("tags").to_csv(tmp_path / "groups.csv", index=False)
    (tmp_path / "pairs.csv").write_text("mine")
    mine = {path: path.read_bytes() for path in tmp_path.iterdir()}
    line = f"run {tmp_path}/r.csv --items {tmp_path}/groups.csv --out {tmp_path} --overwrite"
    assert not main([*line.split(), *FLAGS, "--groups", "2", "--order", "3"])
    assert "group" in pd.read_csv(tmp_path / "groups.run.csv")
    (tmp_path / "triples.csv").write_text("edited")
    assert not main([*line.split(), *FLAGS])
    assert all(path.read_bytes() == data for path, data in mine.items())
    assert "feature_a" in pd.read_csv(tmp_path / "pairs.run.csv")
    assert not [
        *tmp_path.glob("groups.run.*"),
        *tmp_path.glob("groups.png"),
        *tmp_path.glob("*.run.run.*"),
    ]
    assert (tmp_path / "triples.csv").read_text() == "edited"


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/x", "memory/memory.limit_in_bytes")],
)
def test_chains_keep_within_a_container_s_memory(monkeypatch, tmp_path, line, file):
    (tmp_path / "cgroup").write_text(line)
    (tmp_path / file).parent.mkdir()
    monkeypatch.setattr("bpfis.fitting.memory.GROUPS", tmp_path / "cgroup")
    monkeypatch.setattr("bpfis.fitting.memory.LIMITS", tmp_path)
    for limit, refine in (("max", "gibbs"), ("1000", None)):
        (tmp_path / file).write_text(limit + "\n")
        model = bpfis.Recommender(k=2, epochs=2, progress=False).fit(stars())
        assert model.settings["refine"] == refine

"""Fits in which each of two real processes holds only its own users. Run as a script, it is one."""

import io
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from workers import finish, start
from worlds import QUICK, world

import bpfis
from bpfis.cli import main
from bpfis.data.splits import random_split

pytestmark = pytest.mark.slow
SETTINGS = {name: QUICK[name] for name in ("k", "min_support", "progress", "device")}
SETTINGS |= {"refine": None, "epochs": 25, "batch_size": 100}
KINDS = {"stars": {}, "clicks": {"groups": 2}, "implicit": {}}


def rows_of(kind, part="train"):
    rows = getattr(world("ratings" if kind == "stars" else kind), part)
    rows = rows.assign(timestamp=1_500_000_000 + rows.index % 50 * 20_000)
    return rows.assign(rating=rows["rating"].round().clip(1, 5)) if kind == "stars" else rows


def write_folder(rows, folder):
    folder.mkdir()
    for number, part in rows.groupby(rows["item"] % 3):
        part.to_parquet(folder / f"{number}.parquet", index=False)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for kind in KINDS:
        write_folder(rows_of(kind), folder / kind)
    finish(start([Path(__file__).resolve()], folder))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_shards_split_the_users_and_share_the_rest(fitted, kind):
    (first, mine), (second, yours) = bpfis.shards(fitted / f"{kind}.model")
    whole = bpfis.Recommender(**SETTINGS | KINDS[kind]).fit(rows_of(kind), world().items)
    assert sorted([*mine, *yours]) == sorted(whole.users) and min(len(mine), len(yours)) > 5
    assert first.settings == second.settings == whole.settings
    pd.testing.assert_frame_equal(first.features, whole.features)
    pd.testing.assert_frame_equal(first.curves, second.curves)
    # Shards cut the rows into other blocks, which alone moves the bound by a tenth.
    assert first.curves["elbo"].iloc[-1] == pytest.approx(whole.curves["elbo"].iloc[-1], rel=0.15)
    # Strangers get the population's answer, whichever shard is theirs.
    strangers = bpfis.shards(fitted / f"{kind}.model", range(100, 110))
    np.testing.assert_allclose(*(model.scores(users[0]) for model, users in strangers), atol=1e-5)
    together = np.concatenate([first.scores(mine), second.scores(yours)])
    alone = whole.scores([*mine, *yours], first.items)
    assert np.corrcoef(together.ravel(), alone.ravel())[0, 1] > 0.9


def test_a_shard_serves_its_own_users_and_refuses_others(fitted, tmp_path):
    (model, mine), (_, yours) = bpfis.shards(fitted / "stars.model")
    assert len(model.recommend(mine, 3, reasons=True)) == 3 * len(mine)
    theirs = rows_of("stars").query("user == @yours[0]")
    for call in (model.predict, model.fold_in, lambda _: model.recommend(yours[0])):
        with pytest.raises(
            bpfis.DataError, match=f"user '{yours[0]}' is in shard 1, and this is 0"
        ):
            call(theirs)
    with pytest.raises(bpfis.DataError, match="use fold_in"):
        model.update(theirs)
    [(home, (user,))] = bpfis.shards(fitted / "stars.model", world().newcomer["user"].iloc[0])
    shutil.copytree(fitted / "stars.model", tmp_path / "model")
    home.fold_in(rows_of("stars", "newcomer")).save(tmp_path / "model")
    [(again, _)] = bpfis.shards(tmp_path / "model", user)
    np.testing.assert_array_equal(again.scores(user), home.scores(user))


def test_a_folder_of_shards_must_be_whole_and_of_one_fit(fitted, tmp_path):
    with pytest.raises(bpfis.DataError, match="this model is in shards"):
        bpfis.load(fitted / "stars.model")
    shutil.copy(fitted / "stars.model/shard-0-of-2.bpfis", tmp_path)
    with pytest.raises(bpfis.DataError, match=r"shard-1-of-2\.bpfis: this shard is missing"):
        next(bpfis.shards(tmp_path))
    shutil.copy(fitted / "clicks.model/shard-1-of-2.bpfis", tmp_path)
    with pytest.raises(bpfis.DataError, match="of different fits"):
        next(bpfis.shards(tmp_path))


def test_commands_go_through_the_shards(fitted, tmp_path, capsys):
    def output(command, *arguments):
        assert not main([command, str(fitted / "stars.model"), *map(str, arguments)])
        return pd.read_csv(io.StringIO(capsys.readouterr().out))

    pairs = rows_of("stars", "test")[["user", "item"]]
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    predicted = output("predict", tmp_path / "pairs.csv")
    np.testing.assert_array_equal(predicted[["user", "item"]], pairs)
    for model, users in bpfis.shards(fitted / "stars.model"):
        theirs = pairs["user"].isin(users).to_numpy()
        expected = model.predict(pairs[theirs])["mean"]
        np.testing.assert_allclose(predicted["mean"][theirs], expected, atol=1e-4)
        terms = output("explain", "--user", users[0], "--item", 0)["contribution"]
        assert terms.sum() == pytest.approx(model.scores(users[0], 0).item(), abs=1e-3)
    assert output("recommend", "-k", 2)["user"].value_counts().tolist() == [2] * 24
    assert output("inclusion", "--sweeps", 2)["user"].nunique() == 24


def test_a_killed_worker_loses_only_the_work_since_the_checkpoint(tmp_path):
    data = bpfis.plant(users=80, rows=50, items=100, features=6, per_item=2)
    split = random_split(data.ratings, 0)
    write_folder(split.train, tmp_path / "train")
    split.validation.to_csv(tmp_path / "validation.csv", index=False)
    data.items.to_parquet(tmp_path / "items.parquet")
    command = ["-m", "bpfis", "fit", "train", "--items", "items.parquet", "--k", 4]
    command += ["--validation", "validation.csv", "--batch-size", 500, "--device", "cpu", "--out"]

    survivor, victim = start([*command, "resumed"], tmp_path)
    while not (tmp_path / "resumed.checkpoint/latest").exists() and victim.poll() is None:
        time.sleep(0.01)
    victim.kill()
    victim.communicate()
    error = survivor.communicate(timeout=200)[1]
    assert survivor.returncode == 1 and "Traceback" not in error
    assert re.search(
        "Resuming after epoch [1-9]", finish(start([*command, "resumed"], tmp_path))[0]
    )
    assert not (tmp_path / "resumed.checkpoint").exists()
    assert not any("warning" in x.lower() for x in finish(start([*command, "whole"], tmp_path)))
    both = zip(*(bpfis.shards(tmp_path / name) for name in ("resumed", "whole")), strict=True)
    for (resumed, users), (whole, _) in both:
        np.testing.assert_array_equal(resumed.scores(users), whole.scores(users))


def test_one_workers_bad_row_stops_both_with_its_file_and_row(tmp_path):
    rows = rows_of("stars").astype({"rating": str})
    rows.loc[rows.index[rows["item"] % 3 == 1][4], "rating"] = "good"
    write_folder(rows, tmp_path / "train")
    for error in finish(start(["-m", "bpfis", "fit", "train", "--out", "model"], tmp_path), 1):
        assert "1.parquet, row 4: rating is 'good'" in error and "Traceback" not in error


def test_a_user_is_erased_from_their_shard(fitted, tmp_path):
    shutil.copytree(fitted / "stars.model", path := tmp_path / "model")
    users = [theirs for _, theirs in bpfis.shards(path)]
    assert not main(["forget", str(path), "--user", str(users[0][1]), str(users[1][1])])
    assert [x.tolist() for _, x in bpfis.shards(path)] == [x.delete(1).tolist() for x in users]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for kind, settings in KINDS.items():
        model = bpfis.Recommender(**SETTINGS | settings).fit(kind, world().items, distributed=True)
        model.save(f"{kind}.model")
    torch.distributed.destroy_process_group()

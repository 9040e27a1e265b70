"""Saved models and checkpoints."""

import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from worlds import QUICK, SHORT_CHAINS, Pooled, fit, shared_fit, world

import bpfis
from bpfis import DataError
from bpfis.cli import main
from bpfis.data import archive
from bpfis.fitting import checkpoint
from bpfis.storage import models


@pytest.fixture
def saved(tmp_path):
    shared_fit().save(tmp_path / "model.bpfis")
    return tmp_path / "model.bpfis"


def rewrite(path, name, change):
    """Replace one member of the archive by `change` of it, or drop it if that gives None."""
    with zipfile.ZipFile(path) as source:
        members = {member: source.read(member) for member in source.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as out:
        for member, content in members.items():
            if content is not None:
                out.writestr(member, content)


def rewrite_array(path, name, change):
    def changed(content):
        out = io.BytesIO()
        np.save(out, change(np.load(io.BytesIO(content))))
        return out.getvalue()

    rewrite(path, f"{name}.npy", changed)


def test_a_model_is_one_file_of_json_and_plain_arrays(saved):
    assert list(saved.parent.iterdir()) == [saved]
    with zipfile.ZipFile(saved) as source:
        assert json.loads(source.read(archive.HEADER))["version"] == 4
        for name in set(source.namelist()) - {archive.HEADER}:
            assert np.load(io.BytesIO(source.read(name)), allow_pickle=False).dtype.kind in "biuf"


def test_ids_titles_and_settings_survive(tmp_path):
    users = ["007", 7, "NA", "é", 2.5, 2**60]
    rows = pd.DataFrame({"user": users, "item": pd.to_datetime(["2020-01-01", "2021-01-01"] * 3)})
    items = pd.DataFrame({"item": rows["item"][:2], "title": ["=1+1", None], "tag": ["aa", "bb"]})
    settings = QUICK | {
        "min_support": 1,
        "pi1": {"aa": 0.2},
        "heredity": bpfis.Heredity(all="coin"),
    }
    model = bpfis.Recommender(**settings).fit(rows, items)
    model.save(tmp_path / "model")
    loaded = bpfis.load(tmp_path / "model", device="cpu")
    assert repr(loaded) == repr(model)
    for table in ("columns", "features", "curves"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(model, table))
    pd.testing.assert_frame_equal(loaded.recommend(), model.recommend())
    pd.testing.assert_frame_equal(loaded.predict(rows), model.predict(rows))


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file(saved, kept):
    content = saved.read_bytes()
    saved.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(DataError, match="truncated or damaged"):
        bpfis.load(saved)


def test_a_flipped_byte_is_noticed_or_harmless(saved):
    content = saved.read_bytes()
    for place in range(0, len(content), len(content) // 40):
        saved.write_bytes(content[:place] + bytes([content[place] ^ 255]) + content[place + 1 :])
        try:
            loaded = bpfis.load(saved, device="cpu")
        except DataError:
            continue
        np.testing.assert_array_equal(loaded.scores(1), shared_fit().scores(1))


@pytest.mark.parametrize(
    ("header", "message"),
    [({"version": 5}, "upgrade bpfis"), ({"kind": "checkpoint"}, "checkpoint, not a model")],
)
def test_a_newer_file_or_another_kind(saved, header, message):
    rewrite(saved, archive.HEADER, lambda text: json.dumps(json.loads(text) | header))
    with pytest.raises(DataError, match=message):
        bpfis.load(saved)


def test_a_missing_file_a_folder_and_a_table(tmp_path):
    world().train.to_csv(tmp_path / "ratings.csv")
    for path in (tmp_path / "absent", tmp_path, tmp_path / "ratings.csv"):
        with pytest.raises(DataError, match=path.name):
            bpfis.load(path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("member0/user", lambda array: array[1:]),
        ("member0/user", lambda array: array * np.nan),
        ("rows/item", lambda array: array + 1000),
        ("rows/user", lambda array: array.astype(object)),  # which only pickle could read
    ],
)
def test_parts_that_do_not_fit_are_refused_on_loading(saved, name, change):
    rewrite_array(saved, name, change)
    with pytest.raises(DataError, match=r"do not fit|damaged"):
        bpfis.load(saved)


@pytest.mark.parametrize(("refine", "part"), [("auto", "item"), (None, "table/item")])
def test_a_missing_part(saved, refine, part):
    shared_fit(refine=refine).save(saved)
    rewrite(saved, f"member0/{part}.npy", lambda _: None)
    with pytest.raises(DataError, match="do not fit"):
        bpfis.load(saved)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    content, broken = (
        saved.read_bytes(),
        models.load(saved, "cpu", interaction=None, likelihood=None, slab=None),
    )
    broken.posterior.tables["user"][0] = np.nan
    with pytest.raises(bpfis.FitError, match="not finite"):
        models.save(broken, saved)

    def full(*_, **__):
        raise OSError("disk full")

    monkeypatch.setattr(archive.npy, "write_array", full)
    with pytest.raises(OSError, match="disk full"):
        shared_fit().save(saved)
    assert list(saved.parent.iterdir()) == [saved] and saved.read_bytes() == content


def test_a_module_of_ones_own_must_be_brought_to_load(saved):
    unneeded = bpfis.load(saved, interaction=Pooled())
    np.testing.assert_array_equal(unneeded.scores(1), shared_fit().scores(1))
    fit(interaction=Pooled()).save(saved)
    with pytest.raises(DataError, match="runs the module Pooled"):
        bpfis.load(saved)


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """Start a fit, press Ctrl-C after some of a stage's steps, and return the call to repeat."""
    monkeypatch.setattr(checkpoint, "INTERVAL", 0)
    monkeypatch.setattr(checkpoint, "PATIENCE", 0)
    offer, path = checkpoint.Checkpoint.offer, tmp_path / "progress"

    def start(feedback, stage, steps, validate=False, **settings):
        told, offers = world(feedback), []

        def interrupting(self, reached, state):
            offer(self, reached, state)
            offers.append(reached)
            if reached == stage and offers.count(stage) == steps:
                raise KeyboardInterrupt

        def run(rows=told.train, checkpoint=path, **changes):
            model = bpfis.Recommender(**QUICK | settings | changes)
            validation = told.test if validate else None
            return model.fit(rows, told.items, validation=validation, checkpoint=checkpoint)

        monkeypatch.setattr(checkpoint.Checkpoint, "offer", interrupting)
        with pytest.raises(KeyboardInterrupt):
            run()
        assert path.exists()
        return run, offers

    return start


@pytest.mark.parametrize(
    ("feedback", "settings"),
    [
        ("ratings", {"learn_rates": "feature", "groups": 2}),
        ("clicks", {"model": "bp-nfm", "validate": True}),
        ("implicit", {}),
        ("ratings", {"preset": "paper"}),
    ],
    ids=str,
)
def test_a_resumed_fit_is_the_uninterrupted_one(interrupted, tmp_path, feedback, settings):
    run, offers = interrupted(feedback, "svi", 3, epochs=6, **settings)
    resumed = run()
    assert offers.count("svi") == 6 and not list(tmp_path.iterdir())
    whole = run(checkpoint=None)
    np.testing.assert_array_equal(resumed.scores(whole.users), whole.scores(whole.users))
    pd.testing.assert_frame_equal(resumed.curves, whole.curves)


@pytest.mark.parametrize(("stop", "groups"), [(1, None), (6, 2), (14, None)])
@pytest.mark.slow
@SHORT_CHAINS
def test_the_gibbs_stage_resumes(interrupted, monkeypatch, stop, groups):
    """After its warm-up, among its draws, and after it has doubled its length."""
    for name, value in {"WARM_UP": 3, "FIRST_CHECK": 12, "DOUBLINGS": 1, "LONG": 1}.items():
        monkeypatch.setattr(f"bpfis.inference.chains.{name}", value)
    run, offers = interrupted("ratings", "gibbs", stop, sweeps=None, epochs=10, groups=groups)
    resumed, whole = run(), run(checkpoint=None)
    assert offers == ["svi"] * 10 + ["gibbs"] * (1 + 10 + 5)
    np.testing.assert_array_equal(resumed.scores(whole.users), whole.scores(whole.users))
    pd.testing.assert_frame_equal(resumed.inclusion(), whole.inclusion())


def test_another_fits_checkpoint_is_refused_and_kept(interrupted, saved):
    run, _ = interrupted("ratings", "svi", 1)
    for changes in ({"seed": 1}, {"rows": world().train.iloc[1:]}, {"interaction": Pooled()}):
        with pytest.raises(DataError, match="other data, settings"):
            run(**changes)
    with pytest.raises(DataError, match="model, not a checkpoint"):
        run(checkpoint=saved)
    assert saved.exists()
    run()


@pytest.mark.slow
def test_a_failed_save_keeps_the_checkpoint(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("disk full")

    world().train.to_csv(tmp_path / "ratings.csv", index=False)
    command = [
        "fit",
        str(tmp_path / "ratings.csv"),
        "--out",
        str(tmp_path / "model"),
        "--epochs",
        "2",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(models, "save", full)
        assert main(command) == 1
    assert (tmp_path / "model.checkpoint").exists()
    assert main(command) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"ratings.csv", "model", ".model.lock"}


def test_running_out_of_memory_on_loading_is_not_called_damage(saved, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch, "from_numpy", full)
    with pytest.raises(bpfis.FitError, match="ran out of memory"):
        bpfis.load(saved)

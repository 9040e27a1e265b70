"""Two real processes, joined by gloo on the loopback interface. Run as a script, this is one."""

import time
from pathlib import Path

import pytest
import torch
from workers import finish, start

import bpfis
from bpfis.data.splits import random_split
from bpfis.fitting import planning
from bpfis.fitting import training as fitting
from bpfis.fitting.reading import read
from bpfis.inference.team import Team
from bpfis.model.rng import generator_for
from bpfis.settings import Settings

CPU = torch.device("cpu")
SETTINGS = {"k": 4, "min_support": 5, "batch_size": 1000, "refine": "none"}
KINDS = ["ratings", "choices"]


def planted():
    return bpfis.plant(users=80, rows=50, items=100, features=6, per_item=2)


def gradients(kind, team):
    """Each table's gradient from blocks 0 and 1, by key, at parameters that depend only on keys."""
    data = planted()
    ratings = data.ratings if kind == "ratings" else data.ratings[["user", "item"]]
    data = read(Settings(), ratings, data.items, None)
    settings = planning.resolved(Settings(**SETTINGS, pairs="pooled"), data.encoding.feedback)
    trainer = fitting.prepare(settings, fitting.Job(data, CPU, team=team))[-1]
    guide, found = trainer.guide, {}
    for name, site in guide.sites.items():
        table = guide.tables[name]
        table.copy_(guide.keys[site.space].sin().view(-1, *[1] * (table.ndim - 1)) / 3)
    for block, number in enumerate(trainer.blocks.numbers[: 2 // team.size]):
        generator = generator_for(CPU, number)
        _, own, _ = trainer.gradients(*trainer.blocks.get(block, generator), 0.5, 1.0, generator)
        for name, (gradient, place) in trainer.shared(own).items():
            keys = [0] if place is None else place.of(guide.keys[guide.sites[name].space]).tolist()
            for key, row in zip(keys, [gradient] if place is None else gradient, strict=True):
                found[name, key] = found.get((name, key), 0) + row
    return found


def message(rank):
    """Tensors of several types, of which each worker has a different number of rows, or none."""
    odd = torch.arange(3 + 6 * rank).half().view(-1, 3)
    return [odd, torch.arange(2 * rank) << 40, torch.ones(0, 2), torch.full((1,), rank > 0)]


@pytest.mark.slow
def test_two_workers_find_the_gradient_of_one(tmp_path):
    finish(start([Path(__file__).resolve()], tmp_path))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    joined = [torch.cat(parts) for parts in zip(message(0), message(1), strict=True)]
    torch.testing.assert_close([first["joined"], second["joined"]], [joined, joined])
    for kind in KINDS:
        alone = gradients(kind, Team())
        assert not {key for key in first[kind] if key[0] == "user"} & second[kind].keys()
        for together in (first[kind] | second[kind], second[kind] | first[kind]):
            torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_a_fit_survives_a_killed_worker_and_matches_one_process(tmp_path):
    data = planted()
    split = random_split(data.ratings, 0)
    split.train.to_csv(tmp_path / "train.csv", index=False)
    split.validation.to_csv(tmp_path / "validation.csv", index=False)
    data.items.to_parquet(tmp_path / "items.parquet")
    flags = [word for n, v in SETTINGS.items() for word in (f"--{n.replace('_', '-')}", v)]
    command = ["-m", "bpfis", "fit", "train.csv", "--items", "items.parquet", "--out", "model"]
    command += ["--validation", "validation.csv", "--epochs", 50, "--device", "cpu", *flags]
    command += ["--groups", 2, "--learn-rates", "overall"]

    survivor, victim = start(command, tmp_path)
    while not (tmp_path / "model.checkpoint/latest").exists() and victim.poll() is None:
        time.sleep(0.01)
    victim.kill()
    victim.communicate()
    error = survivor.communicate(timeout=200)[1]
    assert survivor.returncode == 1 and "Traceback" not in error
    assert "lost contact with another worker" in error
    assert "Resuming after epoch" in finish(start(command, tmp_path))[0]

    def error_of(model):
        return ((model.predict(split.test)["mean"] - split.test["rating"]) ** 2).mean() ** 0.5

    alone = bpfis.Recommender(
        progress=False, epochs=50, groups=2, learn_rates="overall", **SETTINGS
    )
    alone.fit(split.train, data.items, validation=split.validation)
    together = bpfis.load(tmp_path / "model")
    # The validation rows are few, and where they stop a fit moves its test error by 5%.
    best = [model.curves["validation"].min() for model in (together, alone)]
    assert best[0] == pytest.approx(best[1], rel=0.02)
    assert error_of(together) < 0.8 * split.test["rating"].std()
    assert together.inclusion()["user"].nunique() == 80


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    found = {kind: gradients(kind, Team(rank, 2)) for kind in KINDS}
    found["joined"] = Team(rank, 2).concatenate_each(message(rank))
    torch.save(found, f"{rank}.pt")
    torch.distributed.destroy_process_group()

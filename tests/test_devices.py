"""One code path for every device. Without a GPU, watchers stand in for one."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from offers import survey
from problems import RULES, plant
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from worlds import world

import bpfis
from bpfis.fitting import planning, training
from bpfis.fitting.devices import choose_device
from bpfis.fitting.reading import read
from bpfis.fitting.training import Job, prepare
from bpfis.inference import fold_in, summary, update
from bpfis.inference.chains import FullChains
from bpfis.inference.devices import HOST, moved
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.guide import Guide
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.inference.team import Team
from bpfis.settings import Settings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

FITS = {
    "ratings": ("normal", {"order": 3, "sweeps": 5}),
    "SVI alone": ("normal", {"refine": None, "slab": "embedding", "learn_rates": "feature"}),
    "clicks": ("bernoulli", {"sweeps": 5}),
    "refined groups": ("normal", {"refine": "gibbs", "sweeps": 5, "groups": 2}),
    "pooled clicks": ("bernoulli", {"pairs": "pooled"}),
    "choices": ("softmax", {}),
    "structured groups": ("normal", {"refine": None, "groups": 2, "order": 3}),
    "network": ("softmax", {"model": "bp-nfm"}),
    "shared selections": ("normal", {"groups": 2, "share_selections": True}),
    "paper": ("normal", {"preset": "paper"}),
}


@pytest.fixture(scope="module")
def planted():
    return bpfis.plant(12, 15, 30, 5, 2)


def whole_path(planted, name, device):
    """Fit, sample, fold in and serve; return the model and some rows."""
    likelihood, settings = FITS[name]
    rows = planted.ratings
    if likelihood == "bernoulli":
        rows = rows.assign(rating=(rows["rating"] > 0).astype(int))
    elif likelihood == "softmax":
        rows = rows.drop(columns="rating")
    old, new = rows[rows["user"] < 11], rows[rows["user"] == 11]
    held = np.arange(len(old)) % 8 == 0
    model = bpfis.Recommender(
        likelihood=likelihood,
        k=2,
        epochs=3,
        min_support=1,
        device=device,
        progress=False,
        **settings,
    )
    model.fit(old[~held], planted.items, validation=old[held])
    model.fold_in(new)
    for source in ("gibbs", "guide"):
        assert model.inclusion([0, 11], sweeps=1, source=source)["probability"].between(0, 1).all()
    assert np.isfinite(model.predict(rows.head(5))["mean"]).all()
    assert len(model.recommend([0, 11], 3)) == len(model.recommend([0, 11], 3, thompson=True)) == 6
    model.update(rows.head(9), pd.DataFrame({"item": [0], "features": [["new"]]}))
    assert len(model.recommend(0, 2, reasons=True)) == len(model.explain(0, 1).head(2)) == 2
    assert len(model.similar_items(0)) and len(model.similar_users(0)) and len(model.vectors()[0])
    assert len(model.audience(0, 1)) == 1
    return model, rows


def conjoint_path(device):
    """Fit choice sets and serve them; return the part-worths."""
    rows = survey(12, 6)
    model = bpfis.Recommender(sweeps=5, epochs=3, min_support=1, device=device, progress=False)
    new = rows["respondent"] == 11
    model.fit(rows[~new], choice_set="task").fold_in(rows[new])
    assert len(model.importance()) and len(model.inclusion([0, 11], sweeps=1))
    return model.part_worths([0, 11], price="price")


def our_line():
    """The innermost line of the package that is running."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("bpfis."):
        frame = frame.f_back
    return frame and f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class Placement(TorchFunctionMode):
    """Pretends that whatever is made with `device=` is on a GPU, and notes what would then fail.

    Anything else is on the host until it is moved. A GPU accepts host scalars and host indices.
    """

    def __init__(self):
        super().__init__()
        self.strays = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.__name__
        result = function(*arguments, **keywords)
        if name in ("__get__", "__set__", "__len__"):
            return result
        given = (
            arguments[:1] + arguments[2:] if name.endswith("etitem__") else (arguments, keywords)
        )
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor)]
        places = {getattr(t, "place", None) for t in tensors if t.ndim or name == "numpy"}
        moved = name == "to" or keywords.get("device") is not None
        if not moved and (places >= {"host", "gpu"} or (name == "numpy" and "gpu" in places)):
            self.strays.add(f"{our_line()} ({name})")
        place = self._place(name, arguments, keywords, tensors)
        if name in ("to", "cpu") and result is arguments[0]:
            result = result.view_as(result)  # a move makes a copy, and leaves the original be
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and not hasattr(leaf, "place"):
                leaf.place = place
        return result

    def excusing(self, work, refused):
        """For work that chains do on the host, before they move what they found back."""

        def excused(*arguments, **keywords):
            strays, found = set(self.strays), set(refused.found)
            with torch._C.DisableTorchFunction():
                result = work(*arguments, **keywords)
            self.strays, refused.found = strays, found
            return result

        return excused

    def _place(self, name, arguments, keywords, tensors):
        if name == "to" and isinstance(arguments[-1], Tensor):
            return getattr(arguments[-1], "place", None)
        targets = [keywords.get("device"), *(arguments[1:] if name == "to" else ())]
        if any(isinstance(target, torch.device) for target in targets):
            return "gpu"
        if name == "cpu" or not tensors:
            return "host"
        places = {getattr(tensor, "place", None) for tensor in tensors}
        return "gpu" if "gpu" in places else "host" if places == {"host"} else None


@pytest.mark.parametrize("name", [*FITS, "choice sets"])
@pytest.mark.slow
def test_every_tensor_is_on_the_datas_device_and_can_be_repeated(name, planted, monkeypatch):
    monkeypatch.setattr("bpfis.model.compiled.DEVICES", ())  # as on a GPU
    with Placement() as placement, Nondeterministic() as refused:
        on_host = [(training, "_refine"), (FullChains, "__init__"), (FullChains, "posterior")]
        on_host += [(x, "by_gibbs") for x in (update, fold_in, summary)]
        for owner, work in on_host:
            monkeypatch.setattr(owner, work, placement.excusing(getattr(owner, work), refused))
        whole_path(planted, name, "cpu") if name in FITS else conjoint_path("cpu")
    assert not sorted(placement.strays | refused.found)


def test_a_posterior_moves_whole():
    posterior, meta = plant(slab="personal", groups=2).known(), torch.device("meta")
    there = moved(posterior, meta)
    held = [there.rows.user, there.design.item_gated.starts, there.model.priors.pi1]
    held += [*there.model.priors.sets.values(), *there.hyper.values(), *there.tables.values()]
    assert {tensor.device for tensor in [*held, *there.keys.values()]} == {meta}
    assert moved(posterior, HOST) is posterior


def test_the_watcher_of_determinism_sees_what_cuda_refuses():
    with Nondeterministic() as refused:
        torch.arange(3).cumsum(0).bincount()
        assert not refused.found
        torch.arange(3).bincount(torch.ones(3).cumsum(0)).median(0)
    assert len(refused.found) == 3


def test_the_placement_watcher_sees_strays():
    with Placement() as placement:
        resident = torch.ones(3, device=torch.device("cpu"))
        (resident * torch.tensor(2.0) + torch.ones(3).to(resident.device)).cpu().numpy()
        assert not placement.strays
        torch.cat([resident, torch.zeros(3).exp()])
        resident.numpy()
    assert len(placement.strays) == 2


class Syncs(TorchDispatchMode):
    """Notes each operation whose result, or whose result's size, the host must wait for."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
            *operation.tags
        }
        if operation is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if waits and "output_size" not in keywords:
            self.found.add(f"{our_line()} ({operation})")
        return operation(*arguments, **keywords)


def warm_trainer(rule, device="cpu"):
    problem = plant(heredity=RULES[rule], order=3)
    for name in ("item_x", "user", "item", "response"):
        setattr(problem, name, getattr(problem, name).to(device))
    model, hyper = problem.model()
    blocks = Blocks(model, problem.rows(model), 8, Team())
    guide = Guide(model, hyper, blocks.keys, {})
    guide.initialise(0)
    trainer = Trainer(guide, blocks, Plan(2, 0.1))
    trainer.step(0, 0.0)
    return trainer


@pytest.mark.parametrize("rule", ["strong", "weak"])
def test_a_step_for_ratings_never_waits_for_the_device(rule):
    trainer = warm_trainer(rule)
    with Syncs() as syncs, Transfers() as transfers:
        trainer.step(0, 0.5)
    assert not sorted(syncs.found) + transfers.found


def warm_fit(name, device="cpu"):
    """A structured fit whose priors have begun to move."""
    stars = world().train.assign(rating=lambda x: x["rating"].round().clip(1, 5))
    rows, settings = {
        "ratings": (world().train, {"order": 3}),
        "stars": (stars.assign(timestamp=1.6e9 + 5e3 * np.arange(len(stars))), {"groups": 2}),
        "clicks": (stars.assign(rating=1 * (stars["rating"] > 3)), {"slab": "embedding"}),
    }[name]
    settings = Settings(k=2, min_support=1, epochs=5, **settings)
    data = read(settings, rows, world().items, None)
    settings = planning.resolved(settings, data.encoding.feedback)
    fit = prepare(settings, Job(data, torch.device(device)))[-1]
    list(fit.epochs())
    return fit


@pytest.mark.parametrize("name", ["ratings", "stars", "clicks"])
def test_a_structured_epoch_never_waits_for_the_device(name, monkeypatch):
    monkeypatch.setattr("bpfis.model.compiled.DEVICES", ())  # as on a GPU
    fit = warm_fit(name)
    with Syncs() as syncs, Transfers() as transfers:
        fit.step()
    assert not sorted(syncs.found) + transfers.found


def test_the_watchers_of_waits_see_them():
    with Syncs() as syncs, Transfers() as transfers:
        value = torch.tensor(2.0) * torch.ones(3)
        assert not syncs.found and not transfers.found
        value[0].item(), value.nonzero(), value.tolist()
        torch.tensor(2.0, device=HOST), torch.as_tensor([2.0], device=HOST), value.new_tensor(2.0)
    assert len(syncs.found) == 2 and len(transfers.found) == 4


def test_a_card_that_torch_has_no_kernels_for_is_passed_over(monkeypatch, caplog):
    def fails(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nfor execution")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fails)
    assert choose_device("auto") == HOST
    assert "no kernel image is available" in caplog.text and "the CPU is used" in caplog.text


def test_a_step_for_choices_waits_once(planted):
    data = read(Settings(), planted.ratings.drop(columns="rating"), planted.items, None)
    settings = planning.resolved(Settings(k=2, min_support=1), data.encoding.feedback)
    trainer = prepare(settings, Job(data, torch.device("cpu")))[-1]
    trainer.step(0, 0.0)
    with Syncs() as syncs, Transfers() as transfers:
        trainer.step(0, 0.5)
    assert not syncs.found and len(transfers.found) == 1, transfers.found


class Transfers(TorchFunctionMode):
    """Notes copies between Python and a device, which the dispatcher does not see on a CPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = function.__name__
        made = name in ("tensor", "as_tensor") and not isinstance(arguments[0], Tensor)
        if name in ("tolist", "cpu", "new_tensor") or (made and (keywords or {}).get("device")):
            self.found.append(f"{our_line()} ({name})")
        return function(*arguments, **keywords or {})


class Nondeterministic(TorchDispatchMode):
    """Notes what CUDA refuses under `torch.use_deterministic_algorithms(True)`, of what we use."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, first = operation.overloadpacket.__name__.rstrip("_"), next(iter(arguments), None)
        weighted = name == "bincount" and isinstance([*arguments, None][1], Tensor)
        running = name == "cumsum" and first.is_floating_point()
        on_host = running and getattr(first, "place", None) == "host"
        ranked = name == "kthvalue" or (name == "median" and len(arguments) > 1)
        if (weighted or running or ranked or name in ("histc", "put")) and not on_host:
            self.found.add(f"{our_line()} ({name})")
        return operation(*arguments, **keywords or {})


@needs_gpu
@pytest.mark.parametrize("name", FITS)
def test_a_gpu_can_be_deterministic(name, planted):
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (whole_path(planted, name, "cuda")[0].scores([0, 11]) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    np.testing.assert_array_equal(first, second)


@needs_gpu
def test_choice_sets_on_a_gpu_can_be_deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        pd.testing.assert_frame_equal(conjoint_path("cuda"), conjoint_path("cuda"))
    finally:
        torch.use_deterministic_algorithms(False)


@needs_gpu
def test_a_step_on_a_gpu_never_waits():
    trainer, fit = warm_trainer("weak", "cuda"), warm_fit("stars", "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(0, 0.5), fit.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("name", FITS)
def test_a_fit_on_a_gpu_serves_alike_on_a_cpu(name, planted, tmp_path):
    model, rows = whole_path(planted, name, "cuda")
    model.save(tmp_path / "model")
    loaded, pairs = bpfis.load(tmp_path / "model", device="cpu"), rows.head(40)
    np.testing.assert_allclose(loaded.scores([0, 11]), model.scores([0, 11]), atol=1e-3)
    pd.testing.assert_frame_equal(loaded.predict(pairs), model.predict(pairs), atol=1e-3)

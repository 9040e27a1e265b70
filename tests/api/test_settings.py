"""Settings, and the caller's own modes."""

import warnings

import numpy as np
import pytest
import torch
from worlds import QUICK, fit, shared_fit, world

import bpfis
from bpfis.cli import flags

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("given", "meant"),
    [("false", False), ("No", False), (0, False), (np.True_, True), ("true", True)],
)
def test_a_switch_means_what_it_says(given, meant):
    assert bpfis.Recommender(population=given).settings["population"] is meant


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population": "perhaps"}, "population is 'perhaps'; it must be true or false"),
        ({"k": 2.5}, "k is 2.5; it must be a whole number, 0 or more"),
        ({"groups": "many"}, "a whole number, 1 or more, or one of auto"),
        ({"kl_weight": float("nan")}, "a number, 0 or more"),
        ({"pi1": {"war": 2}}, "a mapping from features"),
        ({"model": "fm", "groups": 2}, "groups need personal selections"),
        ({"model": "fis", "refine": "gibbs"}, "shared selections"),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(settings, message):
    with pytest.raises(ValueError, match=message):
        bpfis.Recommender(**settings)


def test_numpys_numbers_become_pythons():
    settings = bpfis.Recommender(k=np.int64(3), order=np.int32(3), pi1=np.float32(0.25)).settings
    assert [type(settings[name]) for name in ("k", "order", "pi1")] == [int, int, float]


@pytest.mark.parametrize(
    ("feedback", "settings", "idle"),
    [
        ("ratings", {"refine": None, "chains": 3}, ["chains", "sweeps"]),
        ("ratings", {"sweeps": 6, "refine": "gibbs", "pi2": 0.2, "slab": "independent"}, []),
        ("ratings", {"model": "fm", "heredity": "strong", "pi1": 0.2}, ["heredity", "pi1"]),
        ("ratings", {"heredity": "strong", "pi2": 0.2}, ["pi2"]),
        ("ratings", {"model": "linear", "order": 3}, ["k", "order"]),
        ("ratings", {"model": "sfm", "slab": "independent"}, ["slab", "sweeps"]),
        ("clicks", {"user_noise": False}, ["user_noise"]),
    ],
)
def test_a_setting_with_no_effect_draws_a_warning(feedback, settings, idle):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bpfis.Recommender(**QUICK | settings).fit(world(feedback).train, world(feedback).items)
    assert [str(one.message).split("`")[1][:-1] for one in caught] == idle
    assert all(one.filename == __file__ for one in caught)


def test_flags_come_in_groups_with_the_declared_types(capsys):
    given = [
        "run",
        "--groups",
        "auto",
        "--order",
        "3",
        "--pi1",
        ".2",
        "--no-population",
        "--k",
        "8",
    ]
    found = vars(flags.parser().parse_args(given))
    expected = {"groups": "auto", "order": 3, "pi1": 0.2, "population": False, "k": 8}
    assert {name: found[name] for name in expected} == expected
    with pytest.raises(SystemExit):
        flags.parser().parse_args(["run", "--help"])
    assert {"the model:", "selections:", "fitting:"} <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("validate", [False, True])
def test_the_callers_validation_is_left_as_it_was(validate, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", validate)
    fit()
    assert torch.distributions.Distribution._validate_args is validate


@pytest.mark.parametrize("feedback", ["ratings", "implicit"])
def test_the_callers_default_device_does_not_matter(feedback, tmp_path):
    torch.set_default_device("meta")
    try:
        bpfis.plant(3, 4, 5, 3, 1)
        fit(feedback, model="bp-nfm").fold_in(world(feedback).newcomer).save(tmp_path / "model")
        bpfis.load(tmp_path / "model").explain(1, 0)
        scores = fit(feedback).scores(1)
        assert torch.get_default_device().type == "meta"
    finally:
        torch.set_default_device(None)
    np.testing.assert_array_equal(scores, shared_fit(feedback).scores(1))


@pytest.mark.parametrize("failure", [MemoryError, lambda: torch.empty(2**60, dtype=torch.uint8)])
def test_running_out_of_memory_names_what_to_lower(failure, monkeypatch):
    def step(*_):
        raise failure()

    monkeypatch.setattr("bpfis.inference.structured.fitting.StructuredFit.step", step)
    with pytest.raises(bpfis.FitError, match=r"the machine ran out of memory: lower .batch_size"):
        fit()


def test_a_table_too_small_for_any_gate_names_min_support():
    with pytest.warns(
        UserWarning, match="none is in 1000000 rows and out of as many. A lower `min_support=`"
    ):
        fit(min_support=10**6)

"""A fit's model and guide, under Pyro's own tools."""

from copy import copy
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from worlds import shared_fit, world

import bpfis
from bpfis.data import datasets

FITS = [
    ("ratings", {}),
    ("clicks", {"groups": 2, "order": 3}),
    ("implicit", {"history": False}),
    ("ratings", {"refine": "gibbs", "sweeps": 10}),
    ("ratings", {"model": "afm"}),
    ("ratings", {"model": "fis", "pairs": "pooled"}),
    ("ratings", {"model": "sfm"}),
    ("ratings", {"preset": "paper"}),
]


@pytest.fixture(autouse=True)
def stock():
    with pyro.validation_enabled(), poutine.seed(rng_seed=0):
        yield


@pytest.mark.parametrize(("feedback", "settings"), FITS, ids=str)
def test_predictive_draws_average_to_the_models_scores(feedback, settings):
    model = shared_fit(feedback, **settings)
    programs = model.to_pyro(world(feedback).train.query("user < 2"))
    rows, name = programs.rows, {"ratings": "rating", "clicks": "click"}.get(feedback, "choice")
    draws = Predictive(programs.model, guide=programs.guide, num_samples=2000, parallel=True)()
    if model.settings["refine"]:  # the guide has only the kept draws, and scores have every sweep
        model, fit = copy(model), model._fit
        model._fitted = replace(fit, posterior=replace(fit.posterior, averages={}))
    expected = model.scores([0, 1])[rows["user"], model.items.get_indexer(rows["item"])]
    error = draws["score"].mean(0).numpy() - expected
    assert np.abs(error / draws["score"].std(0).numpy()).max() < 0.15
    one_by_one = Predictive(programs.model, guide=programs.guide, num_samples=2)()
    assert one_by_one[name].shape[1:] == draws[name].shape[1:]
    assert Predictive(programs.model, num_samples=3, parallel=True)()["score"].isfinite().all()
    assert np.isfinite(
        Trace_ELBO(2, vectorize_particles=True).loss(programs.model, programs.guide, True)
    )


def test_responses_are_observed_and_drawn_in_the_users_units():
    model, rows = shared_fit(epochs=15), world().test
    programs = model.to_pyro(rows)
    observed = poutine.trace(programs.model).get_trace(observed=True).nodes["rating"]
    np.testing.assert_allclose(observed["value"], rows["rating"], atol=1e-5)
    drawn = Predictive(programs.model, guide=programs.guide, num_samples=2000, parallel=True)()
    np.testing.assert_allclose(drawn["rating"].std(0), model.predict(rows)["sd"], rtol=0.2)
    with pytest.raises(bpfis.DataError, match="no responses"):
        model.to_pyro(rows[["user", "item"]]).model(observed=True)
    with pytest.raises(bpfis.DataError, match="that the model knows"):
        model.to_pyro(world().newcomer)


def test_a_choice_falls_among_its_users_rows_as_often_as_the_softmax_says():
    programs = shared_fit("implicit").to_pyro(world("implicit").train.query("user < 2"))
    fixed = poutine.replay(programs.model, poutine.trace(programs.guide).get_trace())
    nodes = poutine.trace(fixed).get_trace().nodes
    drawn, mine = (
        nodes["choice"]["fn"].sample((2000,))[:, :16],
        (programs.rows["user"] == 0).to_numpy(),
    )
    chance = nodes["score"]["value"][: mine.sum()].softmax(0)
    torch.testing.assert_close(
        drawn.flatten().bincount(minlength=mine.sum()) / 32000, chance, atol=0.01, rtol=0
    )


@pytest.mark.slow
def test_conditioning_a_gate_on_real_data_moves_only_that_users_rows_with_that_feature(real_data):
    data = datasets.load("movielens", real_data)
    rows, items = data.interactions.query("user <= 40"), data.features()[0]
    model = bpfis.Recommender(epochs=5, progress=False).fit(rows, items, context=[])
    programs = model.to_pyro()
    draw, scores = programs.guide, []
    with torch.no_grad():
        draw = {n: s["value"] for n, s in poutine.trace(draw).get_trace().iter_stochastic_nodes()}
    for state in (0.0, 1.0):
        gates = draw["gate"].clone()
        gates[programs.index["gate"].get_loc((1, "Horror"))] = state
        scores.append(poutine.condition(programs.model, draw | {"gate": gates})())
    horror = items.loc[items["genres"].map(lambda genres: "Horror" in genres), "item"]
    expected = (programs.rows["user"] == 1) & programs.rows["item"].isin(horror)
    assert expected.any() and ((scores[0] != scores[1]).numpy() == expected).all()

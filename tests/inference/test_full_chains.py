"""The default fit: SVI, then full Gibbs chains until they converge."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from problems import seeded
from worlds import QUICK, SHORT_CHAINS, world

import bpfis
from bpfis.analysis.metrics import auc
from bpfis.analysis.tables.inference_data import inference_data
from bpfis.fitting import planning, reading
from bpfis.fitting.tables import fit_job, job_for
from bpfis.inference import chains as full
from bpfis.inference.mcmc import record
from bpfis.model.rng import polya_gamma
from bpfis.serving.kinds.table import kind_of
from bpfis.settings import Settings

pytestmark = pytest.mark.slow


@cache
def tastes():
    """Drawn by NumPy: a third of users like war films, a third dislike them, and all like dogs."""
    random, items = np.random.default_rng(0), world().items
    rows = pd.merge(pd.Series(range(30), name="user"), items, how="cross")
    has = {name: rows["tags"].map(lambda tags, name=name: name in tags) for name in ("war", "dogs")}
    rows["rating"] = 3 + has["war"] * (rows["user"] % 3 - 1) + 0.5 * has["dogs"]
    rows["rating"] += random.normal(0, 0.7, len(rows))
    return bpfis.Recommender(progress=False).fit(rows.drop(columns="tags"), items)


def test_likes_dislikes_and_what_everyone_shares_are_told_apart():
    table = tastes().inclusion()
    found = tastes().discoveries()
    found = found[found["feature"] == "war"].set_index("user")
    assert set(found.index) >= {user for user in range(30) if user % 3 != 1}
    assert (np.sign(found["effect"]) == found.index % 3 - 1).mean() > 0.9
    dogs = table[table["feature"] == "dogs"]
    assert dogs["population"].mean() == pytest.approx(0.5, abs=0.12)
    assert dogs["matters"].mean() < 0.2  # long chains give 0.12


@SHORT_CHAINS
def test_tables_explanations_and_the_export_are_one_posterior():
    users = [0, 1, 2]
    table = tastes().inclusion(users).set_index(["user", "feature"])
    drawn = tastes().to_arviz(users, chains=2, draws=240).posterior
    on, own = drawn["selected"], drawn["selected"] * drawn["effect"]
    spread = own.std(("chain", "draw")).to_series()[table.index]
    on, own = (x.mean(("chain", "draw")).to_series()[table.index] for x in (on, own))
    np.testing.assert_allclose(on, table["probability"], atol=0.12)
    error = spread / full.DRAWS**0.5
    assert ((own - table["probability"] * table["effect"]).abs() < 4 * error + 0.005).all()
    population = drawn["population"].mean(("chain", "draw")).to_series()
    terms = tastes().explain(0, 0).set_index("term")  # item 0 has every feature
    np.testing.assert_allclose(population, terms.loc[population.index, "population"], atol=0.03)
    assert terms.loc["war", "probability"] == pytest.approx(table.loc[(0, "war"), "probability"])
    assert terms.loc["war", "contribution"] == pytest.approx(own[0, "war"], abs=0.1)


@SHORT_CHAINS
def test_a_fit_s_logged_sweeps_export_the_posterior_that_its_tables_tally():
    settings = Settings(k=4, epochs=3, sweeps=160, min_support=5, pair_rate=0.3, history=False)
    data = reading.read(settings, world().train, world().items, None)
    fit = fit_job(settings, replace(job_for(settings, data), traced=120))
    users = fit.known([3, 1])
    data = inference_data(fit.posterior, fit.labels, users, 2, 120, logged=True)
    drawn, table = data.posterior, fit.selections().table(users, 1).set_index(["user", "feature"])
    assert (drawn.sizes["chain"], drawn.sizes["draw"]) == (2, 120)
    assert len(np.unique(drawn["population"][0, :, 0])) > full.DRAWS  # kept draws would repeat
    own = (drawn["selected"] * drawn["effect"]).mean(("chain", "draw")).to_series()[table.index]
    np.testing.assert_allclose(own, table["probability"] * table["effect"], atol=0.05)
    pairs = fit.selections().table(users, 2)
    pairs.index = [pairs["user"], pairs["feature_a"] + " × " + pairs["feature_b"]]
    on = drawn["pair_selected"].mean(("chain", "draw")).to_series()[pairs.index]
    np.testing.assert_allclose(on, pairs["probability"], atol=0.1)
    predicted = data.posterior_predictive["rating"].mean(("chain", "draw"))
    rows = pd.DataFrame({x: data.constant_data[f"row_{x}"] for x in ("user", "item")})
    np.testing.assert_allclose(predicted, kind_of(fit).predict(rows, 0.9)["mean"], atol=0.25)


def test_means_are_those_of_every_sweep_though_few_draws_are_kept(monkeypatch):
    def answers(draws):
        monkeypatch.setattr(full, "DRAWS", draws)
        model = bpfis.Recommender(**QUICK | {"sweeps": 40}).fit(world().train, world().items)
        return model.explain(0, 0).set_index("term")["population"].dropna(), model.inclusion()

    (few, of_few), (every, of_every) = answers(4), answers(60)
    np.testing.assert_allclose(few, every[few.index], atol=0.02)
    columns = ["probability", "effect", "matters"]
    pd.testing.assert_frame_equal(of_few[columns], of_every[columns])


def test_chains_give_the_same_draws_in_threads_as_in_turn():
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            model = bpfis.Recommender(**QUICK, history=False).fit(world().train, world().items)
            found.append(model.scores(range(5)))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_allclose(*found, atol=0.01)


def test_chains_double_until_they_are_precise_and_otherwise_stop_at_the_cap(monkeypatch, capsys):
    told, settings = world(), QUICK | {"sweeps": None, "progress": True}
    for name, value in {"WARM_UP": 4, "FIRST_CHECK": 12, "DOUBLINGS": 2}.items():
        monkeypatch.setattr(full, name, value)
    monkeypatch.setattr(record, "error", lambda *x: torch.ones(len(x[0].total)))
    with pytest.warns(UserWarning, match="After 52 sweeps they had not converged.*sweeps=208"):
        bpfis.Recommender(**settings).fit(told.train, told.items)
    monkeypatch.setattr(
        record, "error", lambda *x: torch.full((len(x[0].total),), x[0].count < 24) * 1.0
    )
    monkeypatch.setattr(record, "converged", lambda x, _: x[0].on.total[:, 0] >= 0)
    model = bpfis.Recommender(**settings).fit(told.train, told.items, validation=told.test)
    assert "2 full Gibbs chains, which converged in 28 sweeps" in capsys.readouterr().err
    assert model.curves.attrs["chains"]["sweep"] == [4 + 24 * n // 10 for n in range(1, 11)]


def test_kept_draws_are_the_chains_own_states(monkeypatch):
    states, keep = [], record.Record.keep
    monkeypatch.setattr(record.Record, "keep", lambda *x: states.append(x[1].state) or keep(*x))
    model = bpfis.Recommender(**QUICK, chains=1).fit(world().train, world().items)
    for name, table in model._fit.posterior.tables.items():
        assert torch.equal(table, torch.cat([x.values[name] for x in states], 1).half())


def test_data_too_large_for_the_memory_is_left_to_svi_and_the_fit_says_so(monkeypatch, caplog):
    monkeypatch.setattr(planning, "ROW_BYTES", 10**12)
    model = bpfis.Recommender(k=2, epochs=2).fit(world().train, world().items)
    assert (model.settings["refine"], model.settings["slab"]) == (None, "personal")
    assert "can be had here" in caplog.text


def test_a_given_pi1_is_honoured_and_otherwise_rates_are_learned():
    rates = tastes().rates().set_index("feature")["rate"]
    assert rates["war"] > rates.drop("war").max()
    given = bpfis.Recommender(**QUICK, pi1=0.2).fit(world().train, world().items)
    np.testing.assert_allclose(given.rates()["rate"], 0.2, rtol=1e-5)


def test_ratings_with_no_noise_do_not_break_the_chains():
    rows = pd.DataFrame({"user": np.repeat(range(12), 9), "item": np.arange(108) * 7 % 20})
    rows["rating"] = np.resize([1, 6, 8, 9], 108)
    predicted = bpfis.Recommender(progress=False).fit(rows).predict(rows)
    np.testing.assert_allclose(predicted["mean"], rows["rating"], atol=0.1)


def test_rare_clicks_are_predicted_at_their_rate():
    random, users, items = np.random.default_rng(0), 2000, 200
    kind = random.integers(8, size=items)
    odds = -6 + random.normal(0, 0.7, 8)[kind] + random.normal(0, 0.8, items)
    user = np.arange(users).repeat(60)
    item = random.random((users, items)).argsort(1)[:, :60].ravel()
    click = random.logistic(size=len(user)) < odds[item] + random.normal(0, 0.5, users)[user]
    rows = pd.DataFrame({"user": user, "item": item, "click": click.astype(int)})
    train, test = rows[::2], rows[1::2]
    assert 0.003 < train["click"].mean() < 0.007
    kinds = pd.DataFrame({"item": range(items), "kind": [f"kind {one}" for one in kind]})
    predicted = bpfis.Recommender(progress=False).fit(train, kinds).predict(test)["mean"]
    assert predicted.mean() == pytest.approx(rows["click"].mean(), rel=0.2)
    of_items = test["item"].map(train.groupby("item")["click"].mean())
    assert auc(predicted, test["click"]) >= auc(of_items, test["click"])


@pytest.mark.parametrize("tilt", [0.0, 1.5, -6.0, 25.0])
def test_polya_gamma_draws_have_the_known_laplace_transform(tilt):
    drawn = polya_gamma(torch.full((200_000,), tilt), seeded(0)).double()
    for t in (1.0, 10.0, 40.0):
        known = np.cosh(tilt / 2) / np.cosh(np.sqrt(tilt**2 / 4 + t / 2))
        assert float((-t * drawn).exp().mean()) == pytest.approx(known, rel=0.015)

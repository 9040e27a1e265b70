"""The export works with whichever ArviZ is installed, 0.23 or 1.x."""

import warnings
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from worlds import QUICK, SHORT_CHAINS, shared_fit, world

import bpfis
from bpfis.analysis.tables.inference_data import disagreement, write_netcdf
from bpfis.model.defaults import GATE_PRIOR

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz as az

OLD = az.__version__.startswith("0.")
OBSERVED = {"ratings": "rating", "clicks": "click", "implicit": "log_popularity"}
# Chains this short may disagree, and ArviZ divides by the variance of constant selections.
pytestmark = [pytest.mark.slow, SHORT_CHAINS]


@cache
def export(feedback="ratings", **settings):
    return shared_fit(feedback, **settings).to_arviz([3, 1], chains=2, draws=60)


@pytest.mark.parametrize("feedback", OBSERVED)
def test_groups_have_the_users_own_names_and_rows(feedback):
    data, name, train = export(feedback, epochs=15), OBSERVED[feedback], world(feedback).train
    assert isinstance(data, az.InferenceData if OLD else xr.DataTree)
    posterior = data.posterior
    assert posterior["selected"].dims == ("chain", "draw", "user", "feature")
    assert set(posterior["user"].values) == {1, 3}
    assert "war" in posterior["feature"].values and "×" in posterior["pair"].values[0]
    assert ("user_bias" in posterior) == (feedback != "implicit")
    assert "shared weights" in data.attrs["conditioned_on"]
    rows = pd.DataFrame({role: data.constant_data[f"row_{role}"] for role in ("user", "item")})
    rows = rows.merge(train, how="left")
    assert len(rows) == train["user"].isin([1, 3]).sum()
    if feedback == "implicit":
        rows[name] = np.log(rows["item"].map(train["item"].value_counts()))
    np.testing.assert_allclose(data.observed_data[name], rows[name], atol=1e-5)
    assert data.log_likelihood[name].shape == (2, 60, len(rows))
    assert data.prior_predictive[name].shape == (1, 60, len(rows))
    rate = float(data.prior["rate"].mean())
    assert rate == pytest.approx(GATE_PRIOR[0] / sum(GATE_PRIOR), abs=0.04)
    assert data.prior["pair_rate"].dims == ("chain", "draw", "pair")
    assert ((posterior["pair_effect"] != 0) <= posterior["pair_selected"]).all()
    assert float(data.prior["selected"].mean()) == pytest.approx(rate, abs=0.1)
    assert {"population", "scale"} <= set(posterior) and ("noise" in posterior) == (
        name == "rating"
    )
    assert float(data.posterior_predictive[name].mean()) == pytest.approx(
        rows[name].mean(), abs=0.2
    )
    assert np.isfinite(az.loo(data)["elpd_loo" if OLD else "elpd"])


def test_draws_are_in_the_ratings_units():
    told = world()
    scaled = told.train.assign(rating=told.train["rating"] * 1024)
    model = bpfis.Recommender(**QUICK).fit(scaled, told.items)
    data, plain = model.to_arviz([3, 1], chains=2, draws=60), export()
    for name in ("effect", "user_bias"):
        np.testing.assert_allclose(data.posterior[name], plain.posterior[name] * 1024, rtol=1e-4)
    expected = plain.log_likelihood["rating"] - np.log(1024)
    np.testing.assert_allclose(data.log_likelihood["rating"], expected, rtol=1e-4)


@pytest.mark.parametrize("rate", [1, 0.5])
def test_chains_differ_and_respect_heredity(rate):
    posterior = export(heredity="strong", pair_rate=rate).posterior
    assert (posterior["user_bias"][0] != posterior["user_bias"][1]).all()
    unused = False
    for pair in posterior["pair"].values:
        parents = posterior["selected"].sel(feature=pair.split(" × ")).prod("feature")
        assert (posterior["pair_selected"].sel(pair=pair) <= parents).all()
        unused = unused or bool((posterior["pair_selected"].sel(pair=pair) < parents).any())
    assert unused == (rate < 1)


def test_arviz_summarises_compares_and_plots():
    data = export()
    assert {"mean", "r_hat"} <= set(az.summary(data).columns)
    assert len(az.compare({"weak": data, "strong": export(heredity="strong")})) == 2
    az.plot_trace(data, var_names=["user_bias"])
    az.plot_forest(data, var_names=["effect"])
    if OLD:
        az.plot_ppc(data, num_pp_samples=5)
    else:
        az.plot_ppc_dist(data, num_samples=5)
    plt.close("all")


@pytest.mark.parametrize(
    "settings",
    [
        {"refine": None},
        {"pairs": "pooled"},
        {"groups": 2},
        {"order": 3},
        {"model": "linear"},
        {"model": "pfm"},
        {"slab": "embedding"},
        {"min_support": 10**6},
    ],
    ids=str,
)
def test_other_models_have_chains(settings):
    data = shared_fit(**settings).to_arviz(1, chains=2, draws=5)
    assert data.attrs["sampler"] == "gibbs"
    assert np.isfinite(data.log_likelihood["rating"]).all()


@pytest.mark.parametrize(
    ("feedback", "settings"),
    [
        ("ratings", {"model": "bp-nfm", "pairs": "pooled"}),
        ("clicks", {"model": "fis"}),
        ("implicit", {"model": "afm"}),
        ("implicit", {"preset": "paper"}),
    ],
    ids=str,
)
def test_a_model_with_no_sampler_gives_the_guides_draws_and_says_so(feedback, settings):
    with pytest.warns(UserWarning, match="independent draws"):
        data = shared_fit(feedback, **settings).to_arviz([1, 2], draws=10)
    assert data.attrs["sampler"] == "guide"
    assert data.posterior["effect"].shape[:3] == (1, 10, 2)


@pytest.mark.parametrize("feedback", OBSERVED)
@pytest.mark.parametrize("max_gated", [0, 10])
def test_context_and_a_user_with_no_rows(feedback, max_gated, tmp_path):
    told = world(feedback)
    rows = told.train.query("user < 3")
    rows = rows.assign(day=np.resize(["mon", "sat"], len(rows)))
    model = bpfis.Recommender(**QUICK, max_gated=max_gated)
    model.fit(rows, told.items, told.users, context=["day"])
    data = model.to_arviz([1, 9], draws=4)
    assert (data.posterior["user_log_likelihood"].sel(user=9) == 0).all()
    assert np.isfinite(data.posterior_predictive[OBSERVED[feedback]]).all()
    write_netcdf(data, tmp_path / "chains.nc")
    with pytest.raises(bpfis.DataError, match="no rows"):
        model.to_arviz(9)


def test_disagreement_is_told_in_plain_words():
    selected = np.zeros((2, 50, 2))
    dims, coords = ("chain", "draw", "user"), {"user": ["ann", "bo"]}
    assert disagreement(xr.Dataset({"selected": (dims, selected)}, coords)) is None
    selected[1, :, 1] = 1
    complaint = disagreement(xr.Dataset({"selected": (dims, selected)}, coords))
    assert "1 of 1" in complaint and "selected for user bo" in complaint
    scale = xr.Dataset({"pair_scale": (dims[:2], selected[..., 1] + np.arange(50) / 100)})
    assert "1 of 1 shared" in disagreement(scale, ["pair_scale"])


def test_a_file_keeps_mixed_ids_as_text(tmp_path):
    told = world()
    rows = told.train.assign(user=[f"é{u}" if u % 2 else u for u in told.train["user"]])
    data = bpfis.Recommender(**QUICK).fit(rows, told.items).to_arviz(["é1", 2], draws=4)
    write_netcdf(data, tmp_path / "chains.nc")
    read = az.from_netcdf(tmp_path / "chains.nc")
    assert [path.name for path in tmp_path.iterdir()] == ["chains.nc"]
    assert set(read.posterior["user"].values) == {"é1", "2"}
    assert read.posterior.attrs["sampler"] == "gibbs"
    np.testing.assert_array_equal(read.posterior["effect"], data.posterior["effect"])


@pytest.mark.parametrize(
    ("users", "options", "message"),
    [
        (None, {"draws": 10**6}, "fewer users, chains or draws"),
        (1, {"chains": 0}, "chains is 0"),
        (1, {"chains": 1000}, "chains is 1000"),
        (1, {"draws": 2.5}, "draws is 2.5"),
        ("nobody", {}, "does not know the user"),
    ],
)
def test_refusals(users, options, message):
    with pytest.raises(ValueError, match=message):
        shared_fit().to_arviz(users, **options)

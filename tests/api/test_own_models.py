"""Edited Pyro models, and slabs of one's own on users' own weights."""

import inspect
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import plant, seeded
from pyro.infer import SVI, Predictive, Trace_ELBO
from scipy.stats import laplace, norm
from worlds import QUICK, Heavy, shared_fit, world

import bpfis
from bpfis.data import datasets
from bpfis.data.splits import random_split
from bpfis.inference import summary
from bpfis.model import default
from bpfis.model.literal import LiteralGuide, Story, literal_model
from bpfis.model.mixtures import as_normals
from bpfis.model.slabs import Personal


class Laplace(bpfis.Slab):
    def distribution(self, loc, scale):
        return dist.Laplace(loc, scale / 2**0.5)


class Plain(bpfis.Slab):
    def distribution(self, loc, scale):
        return dist.Normal(loc, scale)


class Spiky(bpfis.Slab):
    """Nothing like a Normal."""

    SCALES, SHARES = (0.125, 4.0), (0.7, 0.3)

    def distribution(self, loc, scale):
        which = dist.Categorical(loc.new_tensor(self.SHARES).expand(*loc.shape, 2))
        scales = scale[..., None] * loc.new_tensor(self.SCALES)
        return dist.MixtureSameFamily(which, dist.Normal(loc[..., None], scales))


def test_a_laplace_is_matched_by_normals_far_into_its_tails():
    scales, shares = map(np.array, as_normals(Laplace().distribution))
    points = np.array([0.1, 0.5, 1, 2, 4, 6])
    found = norm.pdf(points[:, None], 0, scales) @ shares
    np.testing.assert_allclose(found, laplace.pdf(points, 0, 2**-0.5), rtol=0.02)


@pytest.mark.parametrize(
    "prior", [lambda _, s: dist.HalfNormal(s), lambda m, s: dist.Normal(m + 1, s)], ids=["+", "1"]
)
def test_a_slab_that_is_no_mixture_of_normals_is_refused(prior):
    slab = type("Odd", (bpfis.Slab,), {"distribution": staticmethod(prior)})()
    with pytest.raises(ValueError, match="must be a mixture of Normals"):
        bpfis.Recommender(slab=slab)


def test_probabilities_under_a_slab_of_your_own_are_near_the_enumerators():
    """The judge sums the Normal slab's exact posterior over each weight's scale."""
    story = {"slab": "personal", "k": 1, "pi1": 0.4, "pair_rate": 0.6, "heavy_tails": False}
    problem = plant(6, 12, features=2, density=0.9, weight_scale=1.5, pair_scale=1.2, **story)
    scales, shares = torch.tensor(Spiky.SCALES).double(), torch.tensor(Spiky.SHARES)
    choices, exact = torch.cartesian_prod(*[torch.arange(2)] * 3), []
    for user in range(6):
        each = []
        for choice in choices:
            own = {"weight_scale": 1.5 * scales[choice[:2]], "pair_scale": 1.2 * scales[choice[2]]}
            each.append(replace(problem, story=replace(problem.story, **own)).exact(user))
        evidence = torch.tensor([one.log_evidence for one in each]) + shares[choices].log().sum(1)
        on = torch.stack([torch.cat([one.selected, one.set_selected[2]]) for one in each])
        exact.append(evidence.softmax(0).double() @ on)

    def gaps(slab):
        known = problem.known()
        model = replace(known.model, system=replace(known.system, slab=slab))
        tables = summary.by_steps(replace(known, model=model), torch.arange(6), 200, 0.1).tables
        found = torch.column_stack([tables[n]["probability"].view(6, -1) for n in (1, 2)])
        return (found - torch.stack(exact)).abs()

    assert gaps(Personal(own=Spiky())).mean() < 0.03 < 0.06 < gaps(Personal()).mean()


def test_a_normal_slab_of_your_own_is_the_default_model():
    told, settings = world(), {"refine": "none", "epochs": 3, "progress": False}
    ours, plain = (
        bpfis.Recommender(**settings, **slab).fit(told.train, told.items).inclusion()
        for slab in ({}, {"slab": Plain()})
    )
    pd.testing.assert_frame_equal(ours, plain)


def test_a_slab_of_your_own_finds_personal_tastes_and_is_saved(tmp_path):
    told = world()
    model = bpfis.Recommender(slab=Laplace(), progress=False).fit(told.train, told.items)
    table = model.inclusion(features=["war", "love"])
    planted = (table["feature"] == "war") == (table["user"] % 2 == 0)
    assert table["matters"][planted].mean() > 0.9 and table["matters"][~planted].mean() < 0.4
    trace = pyro.poutine.trace(model.to_pyro().model).get_trace()
    assert "Laplace" in repr(trace.nodes["personal_weight"]["fn"])
    model.save(tmp_path / "model")
    loaded = bpfis.load(tmp_path / "model", slab=Laplace())
    pd.testing.assert_frame_equal(loaded.predict(told.test), model.predict(told.test))
    assert isinstance(loaded._fit.posterior.system.slab.own, Laplace)


@pytest.mark.slow
def test_a_horseshoe_predicts_real_ratings_as_the_normal_does(real_data):
    """Its tails would let a weight follow one odd rating for tens of stars."""

    class Horseshoe(bpfis.Slab):
        def distribution(self, loc, scale):
            local = dist.HalfCauchy(1.0).icdf(torch.arange(0.005, 1, 0.01))
            each = dist.Normal(loc[..., None], scale[..., None] * local)
            return dist.MixtureSameFamily(dist.Categorical(torch.ones_like(each.loc)), each)

    data = datasets.load("movielens", real_data)
    split, errors = random_split(data.interactions.query("user <= 120"), 0), []
    for slab in ("personal", Horseshoe()):
        model = bpfis.Recommender(slab=slab, refine=None, history=False, progress=False)
        predicted = model.fit(split.train, data.items).predict(split.test)["mean"]
        errors.append((predicted - split.test["rating"]).std())
    assert errors[1] == pytest.approx(errors[0], rel=0.01)
    assert model.pair_inclusion()["effect"].abs().max() < 10


@pytest.mark.parametrize("slab", ["personal", Spiky()], ids=str)
@pytest.mark.parametrize("tags", [0, 1])
def test_the_story_runs_on_rows_with_no_pair_or_no_feature(slab, tags):
    told = world()
    model = bpfis.Recommender(slab=slab, refine=None, epochs=3, progress=False)
    items = told.items[told.items["tags"].str.len() == tags]["item"]
    rows = told.train[told.train["item"].isin(items)]
    programs = model.fit(told.train, told.items if tags else None).to_pyro(rows)
    draws = Predictive(programs.model, guide=programs.guide, num_samples=200, parallel=True)()
    gap = draws["score"].mean(0).flatten().numpy() - model.predict(programs.rows)["mean"]
    assert gap.abs().mean() < 0.2


def test_one_that_is_not_personal_keeps_the_embedding_model():
    slab = type("Old", (Heavy,), {"personal": False})()
    model = bpfis.Recommender(**QUICK | {"slab": slab, "sweeps": None})
    index = model.fit(world().train, world().items).to_pyro().index
    assert "feature" in index and "personal_weight" not in index


def fitted(model, *arguments, steps=600):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    guide = LiteralGuide(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(steps):
        svi.step(*arguments)
    return Predictive(model, guide=guide, num_samples=200, parallel=True)(*arguments)


@pytest.mark.parametrize(
    "prior", [dist.HalfCauchy(1.0), dist.Gamma(2.0, 2.0), dist.LogNormal(0.0, 1.0)], ids=repr
)
def test_the_guide_takes_positive_sites_and_a_stock_bernoulli(prior):
    x = torch.randn(200, 2, generator=seeded(0))
    y = 2 * x[:, 0] + 0.5 * torch.randn(200, generator=seeded(1))

    def model():
        noise = pyro.sample("noise", prior)
        with pyro.plate("features", 2, dim=-1):
            selected = pyro.sample("selected", dist.Bernoulli(0.3))
            weight = pyro.sample("weight", dist.Normal(0.0, 2.0))
        score = ((selected * weight)[..., None, :] * x).sum(-1)
        with pyro.plate("rows", 200, dim=-1):
            pyro.sample("rating", dist.Normal(score, noise), obs=y)

    draws = fitted(model)
    assert draws["noise"].mean() == pytest.approx(0.5, abs=0.1)
    assert draws["selected"].mean(0).flatten().tolist() == pytest.approx([1, 0], abs=0.1)


@pytest.mark.slow
def test_an_edited_copy_of_the_story_gives_our_tables_in_the_users_units():
    source = inspect.getsource(default).replace(
        'data.slab("personal_weight")', "dist.StudentT(3, 0, spread[..., None]).to_event(1)"
    )
    new_site = '    spread = pyro.sample("spread", dist.HalfCauchy(1.0))\n    # 3.'
    exec(source.replace("    # 3.", new_site), edited := {})
    model = shared_fit(epochs=None, sweeps=None)
    programs = model.to_pyro()
    found = bpfis.from_draws(fitted(edited["story"], programs.cells), programs, chains=2)

    both = found.inclusion().merge(model.inclusion(), on=["user", "feature"])
    assert len(both) == 24 * 5 and (both["rows_x"] == both["rows_y"]).all()
    sure = both[both["matters_y"] > 0.99]
    assert len(sure) >= 20 and sure["matters_x"].mean() > 0.9
    assert (sure["effect_x"] - sure["effect_y"]).abs().mean() < 0.3
    assert len(found.discoveries(0)) and len(found.pair_inclusion([0, 1])) == 20
    assert found.heatmap().axes

    posterior = found.to_arviz([0, 1]).posterior
    assert posterior["spread"].shape == (2, 100)
    effect = float(posterior["effect"].sel(user=0, feature="war").mean())
    assert effect == pytest.approx(found.inclusion(0).set_index("feature")["effect"]["war"], 0.02)
    assert (posterior["pair_effect"].where(posterior["pair_selected"] == 0, 0) == 0).all()


def test_draws_of_the_literal_model_are_counted_as_by_hand():
    user, item = torch.cartesian_prod(torch.arange(2), torch.arange(4)).T
    x = torch.tensor([[1.0, 1, 0], [1, 0, 0], [1, 1, 0], [0, 0, 1]])[item]
    pyro.set_rng_seed(0)
    story = Story(3, 4, slab="personal", pi1=0.5, pair_rate=0.8)
    draws = Predictive(literal_model, num_samples=60, parallel=True)(story, user, item, x)
    found = bpfis.from_draws(draws, user=user, x=x, features=["a", "b", "c"])
    row = found.inclusion(1, epsilon=0.3).set_index("feature").loc["b"]
    on, weight = (draws[name].reshape(60, 3, 3)[:, 1, 1].numpy() for name in ("selected", "weight"))
    assert row[["rows", "probability", "effect", "matters"]].tolist() == pytest.approx(
        [2, on.mean(), weight[on > 0].mean(), (on * (abs(weight) > 0.3)).mean()], abs=1e-5
    )
    pairs = found.pair_inclusion()
    assert pairs[["user", "feature_a", "feature_b", "rows"]].to_numpy().tolist() == [
        [0, "a", "b", 2],
        [1, "a", "b", 2],
    ]
    assert found.to_arviz().posterior["pair_selected"].shape == (1, 60, 3, 3)

    with pytest.raises(ValueError, match="no site 'weight'"):
        bpfis.from_draws({"selected": draws["selected"]}, user=user, x=x)
    with pytest.raises(ValueError, match="no user 7"):
        found.inclusion(7)
    with pytest.raises(ValueError, match="60 draws cannot be 7 chains"):
        bpfis.from_draws(draws, user=user, x=x, chains=7)

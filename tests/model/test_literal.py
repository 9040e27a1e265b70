"""The literal model, against the equations; and fitted as it stands."""

import math
from itertools import combinations

import pyro
import pytest
import torch
from problems import RULES, plant
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from worlds import Counts

from bpfis.model.literal import LiteralGuide, Story, literal_model


def test_a_score_is_the_sum_in_the_equations():
    problem = plant(order=3, features=5)
    site, scores = problem.sites, problem.literal_scores()
    for user, item, x, score in zip(problem.user, problem.item, problem.x, scores, strict=True):
        p, q, v = site["user_embedding"][user], site["item_embedding"][item], site["embedding"]
        on = site["selected"][user]
        total = site["user_bias"][user] + site["item_bias"][item] + p @ q
        for i in range(5):
            total += on[i] * x[i] * (site["weight"][i] + p @ v[i] + q @ v[i])
        for place, (i, j) in enumerate(combinations(range(5), 2)):
            pair = [0, site["pair_coin"][user, place], 1][int(on[i] + on[j])]
            total += pair * x[i] * x[j] * (v[i] @ v[j])
        for place, members in enumerate(map(list, combinations(range(5), 3))):
            coin = site["triple_coin"][user, place]
            weight = site["triple_embedding"][members].prod(0).sum()
            total += [0, coin, coin, 1][int(on[members].sum())] * x[members].prod() * weight
        assert float(score) == pytest.approx(float(total), abs=1e-5)


@pytest.mark.parametrize(
    ("rule", "rates"), [("strong", (0, 0, 1)), ("weak", (0, 0.2, 1)), ("none", (0.2, 0.2, 0.2))]
)
def test_pairs_are_on_at_the_rate_that_their_parents_allow(rule, rates):
    problem = plant(1000, 1, features=8, heredity=RULES[rule], pi1=0.4, pi2=0.2)
    selected, pairs = problem.sites["selected"], problem.literal().nodes["pair_selected"]["value"]
    parents = selected[:, torch.combinations(torch.arange(8))].sum(-1)
    assert float(selected.mean()) == pytest.approx(0.4, abs=0.02)
    for count, rate in enumerate(rates):
        found = float(pairs[parents == count].mean())
        assert found == (rate if rate in (0, 1) else pytest.approx(rate, abs=0.025))


def test_a_score_under_the_personal_slab_is_the_sum_in_the_equations():
    problem = plant(slab="personal", pi1=0.6, pair_rate=0.6, population_scale=0.5)
    site, trace = problem.sites, problem.literal()
    scores, noise = trace.nodes["_RETURN"]["value"], trace.nodes["rating"]["fn"].scale
    for row, (user, item, x) in enumerate(zip(problem.user, problem.item, problem.x, strict=True)):
        on, total = site["selected"][user], site["user_bias"][user] + site["item_bias"][item]
        total += site["user_embedding"][user] @ site["item_embedding"][item]
        total += x @ (site["population"] + on * site["weight"][user])
        for place, (i, j) in enumerate(combinations(range(4), 2)):
            allowed = [0, site["pair_coin"][user, place], 1][int(on[i] + on[j])]
            own = allowed * site["pair_used"][user, place] * site["pair_weight"][user, place]
            total += x[i] * x[j] * (site["pair_population"][place] + own)
        assert float(scores[row]) == pytest.approx(float(total), abs=1e-5)
        assert float(noise[row]) == pytest.approx(
            float((site["feature_noise"].exp() ** x).prod()), rel=1e-5
        )


def test_under_the_personal_slab_each_feature_and_pair_has_a_rate_of_its_own():
    problem = plant(2000, 1, features=12, slab="personal", heredity=RULES["none"], pi2=1.0)
    on = problem.literal().nodes["pair_selected"]["value"]
    for found, rate in ((problem.sites["selected"], "rate"), (on, "pair_rate")):
        assert problem.sites[rate].max() > 0.05 > 0.01 > problem.sites[rate].min()
        torch.testing.assert_close(found.mean(0), problem.sites[rate], atol=0.035, rtol=0)


@pytest.mark.parametrize("independent", [False, True])
def test_pair_weights_have_the_stated_scale(independent):
    problem = plant(1, 1, features=200, k=4, pair_scale=0.7, independent_pairs=independent)
    weights = problem.literal().nodes["pair_weight"]["value"]
    assert float(weights.std()) == pytest.approx(0.7, rel=0.12)


@pytest.fixture
def stock():
    """Pyro as a researcher finds it: an empty parameter store, and validation on."""
    with pyro.get_param_store().scope(), pyro.validation_enabled(), poutine.seed(rng_seed=0):
        yield


def fitted(arguments, loss, steps, rate, **sides):
    guide = LiteralGuide(literal_model)
    optimizer = pyro.optim.ClippedAdam({"lr": rate, "betas": (0.8, 0.9), "lrd": 0.1 ** (1 / steps)})
    svi = SVI(literal_model, guide, optimizer, loss)
    assert all(math.isfinite(svi.step(*arguments, **sides)) for _ in range(steps))
    return guide


@pytest.mark.usefixtures("stock")
@pytest.mark.slow
def test_stock_svi_recovers_selections():
    problem = plant(12, 60, 60, 5, k=1, density=0.4, weight_scale=2.0, noise=0.3, binary=True)
    arguments = (problem.story, problem.user, problem.item, problem.x, problem.response)
    guide, sites = fitted(arguments, Trace_ELBO(), 200, 0.3), problem.sites
    strong = sites["weight"].abs() > 1
    assert strong.sum() >= 2
    assert ((guide.selected_logits > 0) == sites["selected"].bool())[
        :, strong
    ].float().mean() > 0.85
    draws = Predictive(literal_model, guide=guide, num_samples=50, parallel=True)(*arguments[:-1])
    error = draws["rating"].mean(0).flatten() - problem.response
    assert error.std() < 0.4 * problem.response.std()
    assert set(draws["pair_selected"].unique().tolist()) == {0, 1}


@pytest.mark.usefixtures("stock")
@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
@pytest.mark.parametrize("loss", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.slow
def test_stock_svi_returns_the_prior_on_no_data(loss):
    nobody = torch.zeros(0, dtype=torch.long)
    arguments = (Story(3, 2, k=1, pi1=0.2, pi2=0.7), nobody, nobody, torch.zeros(0, 3))
    guide, particles = LiteralGuide(literal_model), loss(32, 2, vectorize_particles=True)
    guide(*arguments)
    with torch.no_grad():
        guide.selected_logits.add_(3)
    svi = SVI(literal_model, guide, pyro.optim.ClippedAdam({"lr": 0.3, "lrd": 0.975}), particles)
    for _ in range(150):
        svi.step(*arguments)
    assert (guide.selected_logits.sigmoid() - 0.2).abs().max() < 0.01
    assert (guide.pair_coin_logits.sigmoid() - 0.7).abs().max() < 0.01
    assert (guide.weight_scale - 1).abs().max() < 0.1 and guide.weight_loc.abs().max() < 0.1


STORIES = {
    "triples and groups": {"order": 3, "groups": 2, "noise_spread": 0.3},
    "clicks": {"likelihood": "bernoulli", "independent_pairs": True, "population_scale": 0.5},
    "personal": {"slab": "personal", "order": 3, "population_scale": 0.5},
    "choices": {"likelihood": "softmax"},
    "counts": {"likelihood": Counts(), "weight_scale": 0.3},
}


@pytest.mark.usefixtures("stock")
@pytest.mark.parametrize("name", STORIES)
def test_parallel_draws_score_as_each_would_alone(name):
    problem = plant()
    arguments = (Story(3, 10, k=2, **STORIES[name]), problem.user, problem.item, problem.x)
    sides = {"user_side": problem.x[:, :2], "item_side": problem.x[:, 1:]}
    with pyro.plate("draws", 5, dim=-3):
        together = poutine.trace(literal_model).get_trace(*arguments, **sides).nodes
    alone = poutine.trace(literal_model).get_trace(*arguments, **sides)
    third = {
        site: together[site]["value"][3].reshape(node["value"].shape)
        for site, node in poutine.util.prune_subsample_sites(alone).iter_stochastic_nodes()
    }
    score = poutine.condition(literal_model, third)(*arguments, **sides)
    torch.testing.assert_close(together["_RETURN"]["value"][3, 0], score)

    response = third["rating"].sum(0) if name == "choices" else third["rating"]
    guide = fitted((*arguments, response), Trace_ELBO(3, vectorize_particles=True), 2, 0.1, **sides)
    predictive = Predictive(literal_model, guide=guide, num_samples=4, parallel=True)
    assert predictive(*arguments, **sides)["rating"].numel() == 4 * third["rating"].numel()


def test_the_model_can_be_drawn():
    problem = plant()
    graph = pyro.render_model(literal_model, (problem.story, problem.user, problem.item, problem.x))
    assert "selected -> rating" in graph.source


def test_two_guides_keep_their_own_parameters():
    """Nobody clears Pyro's store between two blocks of the manual."""
    guides = []
    for users in (3, 3, 2):
        user, item = torch.cartesian_prod(torch.arange(users), torch.arange(4)).T
        given = Story(users=users, items=4), user, item, torch.ones(len(user), 2), 1.0 * item
        guides.append(LiteralGuide(literal_model))
        guides[-1](*given)
        assert guides[-1].selected_logits.shape == (users, 2)
        assert not guides[-1].selected_logits.any()  # at the prior's half
        SVI(literal_model, guides[-1], pyro.optim.Adam({"lr": 0.1}), Trace_ELBO()).step(*given)
    assert all(guide.selected_logits.any() for guide in guides)

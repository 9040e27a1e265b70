"""The sampler of each user's selections, against enumeration."""

from dataclasses import replace

import pytest
import torch
from oracles.known import known_posterior
from problems import RULES, plant, set_place
from pyro import poutine
from torch.distributions import Bernoulli, StudentT
from torch.testing import assert_close

import bpfis
from bpfis.inference import pair_rates, summary
from bpfis.inference.mcmc.kernels import users
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.likelihoods.tails import DEGREES
from bpfis.model.literal import literal_model
from bpfis.planted import feature_names

pytestmark = pytest.mark.slow

USERS = torch.arange(3)
# Few rows and modest effects, so that the chains mix and any error is the conditionals' own.
STORY = {"rows": 4, "k": 1, "pi1": 0.4, "pi2": 0.3, "noise": 1.3, "pair_scale": 0.6}
STORY |= {"weight_scale": 0.6, "id_scale": 0.4}
PERSONAL = STORY | {"slab": "personal", "weight_scale": 1.5, "pair_scale": 1.2}
PERSONAL |= {"pair_rate": 0.6, "heavy_tails": False}
WORST, MEAN = 0.03, 0.007


class Clicks(Likelihood):
    def distribution(self, score):
        return Bernoulli(logits=score)


def prior_draws(problem, item, draws=200_000):
    """The literal model's trace for so many copies of one user, and their (draws, items) scores."""
    names = problem.sites.keys() & {"embedding", "item_bias", "item_embedding", "feature_noise"}
    rows = torch.arange(draws).repeat_interleave(len(item)), item.repeat(draws)
    with poutine.seed(rng_seed=0):
        model = poutine.trace(
            poutine.condition(literal_model, {n: problem.sites[n] for n in names})
        )
        nodes = model.get_trace(
            replace(problem.story, users=draws), *rows, problem.item_x[rows[1]]
        ).nodes
    return nodes, nodes["_RETURN"]["value"].view(draws, -1)


def assert_weighted(table, nodes, weight, order, error):
    """Hold a table to weighted `prior_draws`, and return their selections and effects."""
    prefix, place = "pair_" * (order - 1), set_place(table["key"], 3, order)
    on, effect = (nodes[prefix + name]["value"][:, place] for name in ("selected", "weight"))
    assert_close(table["probability"], weight @ on, atol=error, rtol=0)
    assert_close(table["matters"], weight @ (on * (effect.abs() > 0.5)), atol=error, rtol=0)
    mean = table["probability"] * table["effect"]
    assert_close(mean, weight @ (on * effect), atol=2 * error, rtol=0)
    return on, effect


@pytest.fixture
def many_chains(monkeypatch):
    """Chains cost almost nothing at this size, and sweeps do."""
    monkeypatch.setattr(summary, "CHAINS", 512)
    monkeypatch.setattr(users, "FEWEST_ROWS", 2)


def errors(problem, found):
    """Every probability that the sampler reports, less the exact one."""
    exact, features = [problem.exact(user) for user in USERS], problem.item_x.shape[1]
    gaps = [found.tables[1]["probability"] - torch.cat([one.selected for one in exact])]
    for order in exact[0].coin:
        table = found.tables[order]
        place = table["key"] // features**order, set_place(table["key"], features, order)
        gaps.append(
            table["probability"] - torch.stack([one.set_selected[order] for one in exact])[place]
        )
        if problem.story.heredity.has_coin:
            gaps.append(table["coin"] - torch.stack([one.coin[order] for one in exact])[place])
    if problem.story.groups:
        gaps.append((found.membership - torch.stack([one.group for one in exact])).flatten())
    return torch.cat(gaps).abs()


def assert_exact(problem, posterior=None):
    gaps = errors(problem, summary.by_gibbs(posterior or problem.known(), USERS, 40, 0.1))
    assert gaps.max() < WORST and gaps.mean() < MEAN


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_features_pairs_and_coins(many_chains, rule, likelihood):
    assert_exact(plant(heredity=RULES[rule], likelihood=likelihood, **STORY))


@pytest.mark.parametrize("rule", RULES)
def test_triples(many_chains, rule):
    assert_exact(plant(heredity=RULES[rule], order=3, density=0.7, seed=1, **STORY | {"k": 3}))


@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_groups(many_chains, likelihood):
    assert_exact(plant(groups=3, likelihood=likelihood, seed=2, **STORY))


def test_independent_pair_weights_on_binary_features(many_chains):
    assert_exact(plant(independent_pairs=True, binary=True, **STORY))


def test_a_pooled_fit_is_sampled_with_real_coins(many_chains):
    problem = plant(**STORY)
    posterior = problem.known()
    pooled = replace(posterior.model, system=replace(posterior.system, pooled=True))
    assert_exact(problem, replace(posterior, model=pooled))


@pytest.mark.parametrize(
    "story",
    [{"heredity": rule} for rule in RULES.values()]
    + [{"order": 3, "features": 3, "population_scale": 0.5}, {"groups": 2}]
    + [{"pair_rate": 1}, {"pair_rate": None, "pi1": None}]
    + [{"heavy_tails": True, "feature_noise_scale": 0.5, "rows": 3}],
    ids=str,
)
def test_the_personal_slab(many_chains, story):
    assert_exact(plant(**PERSONAL | story))


@pytest.mark.parametrize(
    "wrong", [{"pair_rate": 0.8}, {"heavy_tails": False, "noise": 1.0}], ids=str
)
def test_the_tolerance_catches_a_wrong_rate_or_noise(many_chains, wrong):
    problem = plant(**PERSONAL | {"heavy_tails": True, "feature_noise_scale": 0.5, "rows": 3})
    posterior = replace(problem, story=replace(problem.story, **wrong)).known()
    assert errors(problem, summary.by_gibbs(posterior, USERS, 40, 0.1)).max() > WORST


@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_the_personal_slab_against_weighted_draws_of_the_literal_model(many_chains, likelihood):
    """Importance sampling from the prior, which also judges the effects and `matters`."""
    story = PERSONAL | {"pair_scale": 1.0, "rows": 6, "heavy_tails": True}
    problem = plant(1, items=6, features=3, likelihood=likelihood, **story)
    nodes, score = prior_draws(problem, problem.item)
    noise = problem.story.noise * (problem.x @ problem.sites["feature_noise"]).exp()
    family = StudentT(DEGREES, score, noise) if likelihood == "normal" else Bernoulli(logits=score)
    density = family.log_prob(problem.response)
    weight = density.sum(1).softmax(0)
    tables = summary.by_gibbs(problem.known(), USERS[:1], 40, 0.5).tables
    for order in (1, 2):
        table = tables[order]
        on, effect = assert_weighted(table, nodes, weight, order, 0.02)
        given_on = weight[:, None] * on / (weight @ on)
        up = (given_on * (effect * table["effect"] > 0)).sum(0)
        inside = (given_on * ((table["lower"] < effect) & (effect < table["upper"]))).sum(0)
        assert_close(table["sign"], up, atol=0.04, rtol=0)
        assert_close(inside, torch.full_like(inside, 0.9), atol=0.05, rtol=0)


def test_population_effects_and_an_offset(many_chains):
    assert_exact(plant(population_scale=0.8, offset=0.5, **STORY))


def test_the_tolerance_catches_a_slightly_wrong_likelihood(many_chains):
    problem = plant(**STORY)
    wrong = replace(problem, story=replace(problem.story, noise=1.6))
    assert errors(problem, summary.by_gibbs(wrong.known(), USERS, 40, 0.1)).max() > WORST


@pytest.mark.parametrize("seed", range(3))
def test_default_chains_on_eight_features(seed):
    problem = plant(3, 40, 100, 8, k=4, density=0.3, binary=True, seed=seed)
    assert errors(problem, summary.by_gibbs(problem.known(), USERS, None, 0.1)).mean() < 0.01


def test_under_strong_heredity_no_pair_is_likelier_than_a_parent():
    tables = summary.by_gibbs(plant(heredity=RULES["strong"]).known(), USERS, 5, 0.1).tables
    key, of_features = tables[2]["key"], tables[1]["probability"].view(3, 4)
    for parent in (key // 4 % 4, key % 4):
        assert (tables[2]["probability"] <= of_features[key // 16, parent] + 1e-6).all()


@pytest.mark.parametrize("pi2", [0.0, 0.25, 0.8])
def test_the_rate_of_the_coins_is_found(pi2):
    problem = plant(80, 40, 100, 6, k=4, density=0.4, pi2=pi2, pair_scale=1.0, noise=0.5)
    unknown = replace(problem, story=replace(problem.story, pi2=0.5))
    density = pair_rates.coin_rate(unknown.known(), torch.arange(80))
    assert float(density.sum()) == pytest.approx(1, abs=1e-4)
    assert float(density @ pair_rates.RATE_GRID) == pytest.approx(pi2, abs=0.07)


def test_users_under_the_personal_slab_leave_the_group_that_they_start_in():
    """Sharp rates and many features lock a group to its gates. The shared weights are known."""
    story = {"groups": 2, "rate_strength": 0.3, "slab": "personal", "heredity": "strong"}
    planted = bpfis.plant(users=40, rows=60, items=200, features=24, per_item=3, **story)
    names = feature_names(24)
    x = torch.tensor([[n in row for n in names] for row in planted.items["features"]]).float()
    user, item, rating = (torch.tensor(planted.ratings[c].to_numpy()) for c in planted.ratings)
    posterior = known_posterior(planted.story, planted.sites, user, x, item, rating)
    found = summary.by_gibbs(posterior, torch.arange(40), 12, 0.0).membership
    assert found.gather(1, planted.sites["group"].view(40, 1)).mean() > 0.85

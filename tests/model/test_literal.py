"""The literal model, against the equations; and fitted as it stands."""

import math
from itertools import combinations

import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import RULES, plant, seeded
from pyro import poutine

from bpfis.inference.elbo import RelaxedSelection, elbo
from bpfis.model.literal import literal_model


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


@pytest.mark.parametrize("independent", [False, True])
def test_pair_weights_have_the_stated_scale(independent):
    problem = plant(1, 1, features=200, k=4, pair_scale=0.7, independent_pairs=independent)
    weights = problem.literal().nodes["pair_weight"]["value"]
    assert float(weights.std()) == pytest.approx(0.7, rel=0.12)


def test_svi_on_the_literal_model_recovers_selections():
    problem = plant(12, 60, 60, 5, k=1, density=0.4, weight_scale=2.0, noise=0.3, binary=True)
    sites, generator, steps = problem.sites, seeded(0), 120
    logits = {name: torch.zeros_like(sites[name]) for name in ("selected", "pair_coin")}
    means = {name: torch.zeros_like(sites[name]) for name in sites.keys() - logits.keys()}
    log_scales = {name: torch.full_like(mean, -2.0) for name, mean in means.items()}
    leaves = [leaf.requires_grad_() for p in (logits, means, log_scales) for leaf in p.values()]

    def guide(temperature):
        for name, logit in logits.items():
            pyro.sample(name, RelaxedSelection(logit, temperature, generator))
        for name in sorted(means):
            normal = dist.Normal(means[name], log_scales[name].exp())
            pyro.sample(name, normal.to_event(means[name].ndim - 1))

    def model():
        literal_model(problem.story, problem.user, problem.item, problem.x, problem.response)

    optimizer = torch.optim.Adam(leaves, lr=0.15, betas=(0.8, 0.9), maximize=True)
    with poutine.seed(rng_seed=0):
        for step in range(steps):
            optimizer.zero_grad()
            elbo(model, lambda step=step: guide(math.pow(0.3, step / steps))).backward()
            optimizer.step()
    strong = sites["weight"].abs() > 1
    assert strong.sum() >= 2
    assert ((logits["selected"] > 0) == sites["selected"].bool())[:, strong].float().mean() > 0.85

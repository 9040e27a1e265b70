"""The enumerator, against brute force through the literal model's own log-density."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from problems import PREFIXES, RULES, everywhere, plant
from scipy import stats
from torch.testing import assert_close

from oracles.exact import exact_posterior


def every_state(problem):
    """The literal model's trace with one user for each setting of gates, coins and group."""
    story, sites = problem.story, problem.sites
    names = ["selected"] + [f"{PREFIXES[order]}_coin" for order in range(2, story.order + 1)]
    sizes = [sites[name].shape[1] for name in names]
    states = torch.tensor(list(product(range(max(story.groups, 1)), *[(0, 1)] * sum(sizes))))
    own = dict(zip(names, states[:, 1:].float().split(sizes, 1), strict=True))
    own |= {"group": states[:, :1]} if story.groups else {}
    copies = replace(
        problem,
        story=replace(story, users=len(states)),
        sites=sites | own,
        user=torch.arange(len(states)).repeat_interleave(len(problem.item)),
        item=problem.item.repeat(len(states)),
    )

    def trace_at(vector):
        vectors = vector.expand(len(states), -1)
        return copies.literal(user_bias=vectors[:, 0], user_embedding=vectors[:, 1:])

    # The score is linear in the user's vector, so a few points give it everywhere.
    traces = [trace_at(vector) for vector in torch.eye(story.k + 2)[:, 1:]]
    base, *moved = (t.nodes["_RETURN"]["value"].view(len(states), -1).double() for t in traces)
    slopes = torch.stack([score - base for score in moved], -1)
    nodes = traces[0].nodes
    prior = sum(nodes[name]["fn"].log_prob(value).sum(-1) for name, value in own.items())
    scales = torch.tensor([story.bias_scale] + [story.id_scale] * story.k)
    return nodes, states[:, 0], prior, base, slopes * scales


def assert_matches(exact, nodes, group, joint):
    weight = joint.softmax(0)
    close = {"atol": 1e-4, "rtol": 0}
    assert exact.log_evidence == pytest.approx(float(joint.logsumexp(0)), abs=1e-3)
    assert_close(exact.selected, weight @ nodes["selected"]["value"].double(), **close)
    assert_close(exact.group, group.bincount(weight), **close)
    for order, on in exact.set_selected.items():
        for found, site in [(on, "selected"), (exact.coin[order], "coin")]:
            value = nodes[f"{PREFIXES[order]}_{site}"]["value"].double()
            assert_close(found, weight @ value, **close)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "story",
    [
        {"order": 3, "features": 3},
        {"groups": 2, "features": 3},
        {"independent_pairs": True},
        {"population_scale": 0.7, "offset": 0.4},
    ],
    ids=["triples", "groups", "independent", "population"],
)
def test_ratings_match_the_literal_model(rule, story):
    problem = plant(1, 6, heredity=RULES[rule], pi1=0.4, pi2=0.3, noise=0.7, **story)
    nodes, group, prior, base, slopes = every_state(problem)
    covariance = slopes @ slopes.mT + 0.7**2 * torch.eye(6)
    marginal = torch.distributions.MultivariateNormal(base, covariance)
    joint = prior + marginal.log_prob(problem.response.double())
    assert_matches(problem.exact(0), nodes, group, joint)


@pytest.mark.parametrize("likelihood", ["bernoulli", "softmax"])
def test_clicks_and_choices_match_a_plain_grid(likelihood):
    problem = everywhere(plant(1, items=6, features=3, k=1, pi1=0.4, pi2=0.3, id_scale=0.6))
    response = torch.tensor([1, 0, 0, 1, 1, 0] if likelihood == "bernoulli" else [3, 0, 1, 0, 2, 0])
    nodes, group, prior, base, slopes = every_state(problem)
    line = np.linspace(-6, 6, 49)
    points = torch.tensor(list(product(line, line)))
    mass = torch.tensor(stats.norm.pdf(points.numpy()).prod(1)) * (line[1] - line[0]) ** 2
    score = base[:, None] + points @ slopes.mT
    if likelihood == "bernoulli":
        chance = torch.where(response > 0, score, -score).sigmoid().prod(-1)
    else:
        chance = (score.softmax(-1) ** response).prod(-1)
    rows = (problem.item, problem.x, response)
    exact = exact_posterior(problem.story, problem.sites, *rows, likelihood)
    assert_matches(exact, nodes, group, prior + (chance @ mass).log())


def test_no_rows_give_the_prior():
    exact = plant(pi1=0.2, pi2=0.3).exact(user=99)
    assert_close(exact.selected, torch.full((4,), 0.2).double())
    assert_close(exact.set_selected[2], torch.full((6,), 0.04 + 0.32 * 0.3).double())
    assert exact.log_evidence == pytest.approx(0, abs=1e-9)


def test_a_coin_that_never_comes_up_is_strong_heredity():
    strong, weak = (plant(pi2=0.0, heredity=RULES[rule]).exact(0) for rule in ("strong", "weak"))
    assert_close(weak.set_selected, strong.set_selected)


def test_eight_features_are_within_reach():
    problem = plant(1, 100, 100, 8, k=4, noise=0.3)
    truth = problem.sites["selected"][0]
    assert (problem.exact(0).selected - truth).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("story", "message"),
    [
        ({"features": 13}, "too large"),
        ({"features": 9, "heredity": RULES["none"]}, "too large"),
        ({"features": 8, "k": 1, "likelihood": "bernoulli"}, "too large"),
        ({"likelihood": "softmax"}, "k = 1"),
    ],
)
def test_refuses_what_it_cannot_do(story, message):
    with pytest.raises(ValueError, match=message):
        plant(1, 30, density=1, **story).exact(0)

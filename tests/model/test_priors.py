"""Priors on selections and on weights, against their definitions."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import seeded

from bpfis.model.heredity import NO_HEREDITY, STRONG, WEAK, Heredity
from bpfis.model.slabs import GroupLasso

EVERY_RULE = [Heredity(*rules) for rules in product(("off", "coin", "on"), repeat=3)]
chances = st.floats(0, 1)


def by_definition(rule, parents, coin):
    case = rule.all if all(parents) else rule.some if any(parents) else rule.none
    return {"off": 0, "coin": coin, "on": 1}[case]


@pytest.mark.parametrize("order", [2, 3])
def test_every_rule_follows_its_truth_table(order):
    for rule, (*parents, coin) in product(EVERY_RULE, product((0.0, 1.0), repeat=order + 1)):
        assert rule.select(list(torch.tensor(parents)), coin) == by_definition(rule, parents, coin)


@given(st.sampled_from(EVERY_RULE), st.lists(chances, min_size=3, max_size=4))
def test_probabilities_in_give_the_probability_out(rule, probabilities):
    expected = sum(
        by_definition(rule, state[:-1], state[-1])
        * math.prod(p if on else 1 - p for p, on in zip(probabilities, state, strict=True))
        for state in product((0, 1), repeat=len(probabilities))
    )
    *parents, coin = torch.tensor(probabilities, dtype=torch.float64)
    assert float(rule.select(parents, coin)) == pytest.approx(expected, abs=1e-12)


def test_rules_are_values_with_names():
    assert [rule.name for rule in (STRONG, Heredity(), NO_HEREDITY)] == ["strong", "weak", "none"]
    assert Heredity("off", "off", "coin").name == "off-off-coin"
    assert WEAK.has_coin and not STRONG.has_coin
    with pytest.raises(ValueError, match="not 'maybe'"):
        Heredity(some="maybe")


@pytest.mark.parametrize("width", [1, 2, 3])
def test_group_laplace_is_a_density_with_the_given_mean_and_scale(width):
    loc = torch.randn(width, generator=seeded(0))
    scale, line = torch.tensor([0.5, 2.0, 1.0])[:width], torch.linspace(-8, 8, 300 // width)
    points = loc + scale * torch.cartesian_prod(*[line] * width).view(-1, width)
    mass = (
        GroupLasso().distribution(loc, scale).log_prob(points).exp()
        * (scale * (line[1] - line[0])).prod()
    )
    assert float(mass.sum()) == pytest.approx(1, abs=0.003)
    assert torch.allclose(mass @ (points - loc) ** 2, scale**2, rtol=0.01)

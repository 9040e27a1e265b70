"""The sparse scores, against the literal model's and against plain loops."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import RULES, dense, plant, random_values, rich_design, seeded
from torch.testing import assert_close

from bpfis.model.batch import Grid, grid_fields, item_part, make_batch, query_part
from bpfis.model.design import Observations
from bpfis.model.interactions import Attentional, Neural
from bpfis.model.likelihoods import gain, log_density
from bpfis.model.scores import grid_scores, row_scores
from bpfis.model.structure import Structure

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
SHAPES = {"pairs": {}, "triples": {"order": 3}, "independent": {"independent_pairs": True}}


def softened(problem):
    selections = problem.sites.keys() & {"selected", "pair_coin", "triple_coin"}
    return {
        name: torch.rand(problem.sites[name].shape, generator=seeded(len(name)))
        for name in selections
    }


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
@pytest.mark.parametrize("binary", [False, True], ids=["real", "binary"])
def test_scores_equal_the_literal_models(rule, shape, soft, binary):
    problem = plant(features=6, heredity=RULES[rule], binary=binary, **SHAPES[shape])
    changes, model = softened(problem) if soft else {}, problem.model()
    batch = problem.batch(model)
    found = row_scores(model.structure, batch, problem.values(batch.keys, **changes))
    assert_close(found, problem.literal_scores(**changes), **CLOSE)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(3, 6), st.floats(0, 1))
def test_scores_equal_the_literal_models_at_any_density(seed, users, features, density):
    problem = plant(users, 3, 4, features, seed=seed, density=density, order=3)
    model = problem.model()
    batch = problem.batch(model)
    found = row_scores(model.structure, batch, problem.values(batch.keys))
    assert_close(found, problem.literal_scores(), **CLOSE)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("order", [2, 3])
def test_pooling_puts_each_coin_at_its_mean(rule, order):
    problem = plant(features=6, heredity=RULES[rule], order=order, pi2=0.3)
    changes, model = softened(problem), problem.model()
    changes |= {n: torch.full_like(v, 0.3) for n, v in changes.items() if n.endswith("coin")}
    model.structure = replace(model.structure, pooled=True)
    batch = problem.batch(model)
    assert not batch.terms
    values = problem.values(batch.keys, **changes) | model.constants()
    found = row_scores(model.structure, batch, values)
    assert_close(found, problem.literal_scores(**changes), **CLOSE)


@pytest.mark.parametrize("order", [2, 3])
def test_under_strong_heredity_a_closed_gate_deletes_the_feature(order):
    problem = plant(1, features=6, heredity=RULES["strong"], order=order, density=0.9)
    gates = torch.tensor([[1.0, 0, 1, 1, 0, 1]])

    def scores(problem, selected):
        model = problem.model()
        batch = problem.batch(model)
        return row_scores(model.structure, batch, problem.values(batch.keys, selected=selected))

    deleted = replace(problem, item_x=problem.item_x * gates)
    assert_close(scores(problem, gates), scores(deleted, torch.ones(1, 6)), **CLOSE)


def every_place(design):
    places = torch.cartesian_prod(torch.arange(design.items), torch.arange(design.users))
    item, user = places.T.contiguous()
    return Observations.of(design, user, item)


@pytest.mark.parametrize(
    "options",
    [{"heredity": rule, "order": 3, "population": True} for rule in RULES.values()]
    + [
        {"pooled": True},
        {"independent_pairs": True},
        {"selects": False, "own_order": 2},
        {"selects": False, "k": 0, "order": 1},
    ],
)
def test_a_grid_scores_like_its_rows(options):
    generator, structure = seeded(0), Structure(**{"k": 3} | options)
    design, users, items = rich_design(3, 7, generator), torch.arange(3), torch.arange(7)
    of_queries = query_part(design, Observations.of(design, users, users), structure.orders)
    grid = Grid(**grid_fields(of_queries, item_part(design, items, structure.orders), items))
    values = random_values(structure, grid.keys, generator)
    values |= {"coin2": torch.tensor(0.3)} if structure.pooled else {}
    found, rows = grid_scores(structure, grid, values).flatten(), every_place(design)
    assert_close(found, row_scores(structure, grid.rows(rows.user, rows.item), values), **CLOSE)

    batch = make_batch(design, rows, structure.explicit_orders)
    for name, (space, _) in structure.sites.items():
        values[name] = values[name][torch.searchsorted(grid.keys[space], batch.keys[space])]
    assert_close(found, row_scores(structure, batch, values), **CLOSE)


def looped_score(structure, design, keys, values, network, user, item):
    """One row's score, a pair at a time."""

    def at(name, key):
        return values[name][keys[structure.sites[name].space].tolist().index(key)]

    def with_sides(name, code, matrix):
        sides = dense(matrix)[code].tolist()
        return at(name, code) + sum(x * at("side", side) for side, x in enumerate(sides) if x)

    ids = [with_sides("user", user, design.user_side), with_sides("item", item, design.item_side)]
    row = dense(design.item_gated)[item] + dense(design.user_gated)[user]
    present = row.nonzero()[:, 0].tolist()
    gate = {f: at("gate", user * 4 + f) for f in present}
    vector = {f: at("feature", f)[1:] for f in present}
    score = values["offset"] + ids[0][0] + ids[1][0]
    pairs = [(1.0, ids[0][1:] * ids[1][1:])]
    for f in present:
        score = score + row[f] * (gate[f] * at("feature", f)[0] + at("population", f)[0])
        pairs += [(gate[f] * row[f], one[1:] * vector[f]) for one in ids]
    for f, g in combinations(present, 2):
        coin = at("coin2", user * 16 + f * 4 + g) if structure.has_coins else 0.0
        on = structure.heredity.select([gate[f], gate[g]], coin)
        pairs.append((on * row[f] * row[g], vector[f] * vector[g]))
    if network is None:
        return score + sum(weight * product.sum() for weight, product in pairs)
    return score + network(sum(weight * network.pair(product) for weight, product in pairs))


@pytest.mark.parametrize("rule", ["strong", "weak"])
@pytest.mark.parametrize("kind", [None, Neural, Attentional])
def test_networks_and_side_features_equal_a_loop_over_pairs(kind, rule):
    generator, network = seeded(1), kind and kind(3).requires_grad_(False)
    for parameter in network.parameters() if network else ():
        parameter.normal_(0, 0.5, generator=generator)
    structure = Structure(k=3, heredity=RULES[rule], population=True, per_pair=kind is Attentional)
    design = rich_design(3, 4, generator, user_gated=True)
    for matrix in (design.item_gated, design.user_gated) if kind is Attentional else ():
        matrix.values.abs_()
    rows = every_place(design)
    batch = make_batch(design, rows, structure.explicit_orders)
    values = random_values(structure, batch.keys, generator)
    expected = [
        looped_score(structure, design, batch.keys, values, network, user, item)
        for user, item in zip(rows.user.tolist(), rows.item.tolist(), strict=True)
    ]
    assert_close(row_scores(structure, batch, values, network), torch.stack(expected), **CLOSE)


@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_a_gain_is_a_difference_of_log_densities(likelihood):
    problem = plant(likelihood=likelihood)
    batch = problem.batch(problem.model())
    score, change = torch.randn(2, len(problem.user), generator=seeded(0))
    density = {
        "normal": lambda score: torch.distributions.Normal(score, 1.0),
        "bernoulli": lambda score: torch.distributions.Bernoulli(logits=score),
    }[likelihood]
    before, after = (density(one).log_prob(problem.response) for one in (score, score + change))
    assert_close(log_density(likelihood, batch, score, torch.zeros(())), before)
    assert_close(gain(likelihood, problem.response, score, change), after - before)

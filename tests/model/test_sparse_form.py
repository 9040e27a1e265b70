"""The sparse scores, against the literal model's and against plain loops."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles.known import story_system
from problems import RULES, dense, plant, random_values, rich_design, seeded, system_of
from pyro import poutine
from torch.testing import assert_close

from bpfis.model import systems
from bpfis.model.likelihoods.bernoulli import Bernoulli
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.literal import Story, literal_model
from bpfis.model.slabs import Independent, Personal
from bpfis.model.sparse.batch import GridItems, GridQueries, make_batch
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.sittings import Sittings
from bpfis.model.terms import grid as grid_module
from bpfis.model.terms import ids
from bpfis.model.terms.networks import Attentional, Neural

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
SHAPES = {
    "pairs": {},
    "triples": {"order": 3},
    "independent": {"independent_pairs": True, "order": 3},
    "personal": {"slab": "personal", "order": 3, "population_scale": 0.7, "pair_rate": 0.6},
    "population": {"population_scale": 0.7, "offset": -0.4},
}


def softened(problem):
    selections = problem.sites.keys() & {"selected", "pair_coin", "triple_coin", "pair_used"}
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
    changes, model = softened(problem) if soft else {}, problem.model()[0]
    batch = problem.batch(model)
    found = model.system.score(batch, problem.values(batch.keys, **changes))
    assert_close(found, problem.literal_scores(**changes), **CLOSE)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(3, 6), st.floats(0, 1))
def test_scores_equal_the_literal_models_at_any_density(seed, users, features, density):
    problem = plant(users, 3, 4, features, seed=seed, density=density, order=3)
    model, _ = problem.model()
    batch = problem.batch(model)
    found = model.system.score(batch, problem.values(batch.keys))
    assert_close(found, problem.literal_scores(), **CLOSE)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("order", [2, 3])
def test_pooling_puts_each_coin_at_its_mean(rule, order):
    problem = plant(features=6, heredity=RULES[rule], order=order, pi2=0.3)
    changes, model = softened(problem), problem.model()[0]
    changes |= {n: torch.full_like(v, 0.3) for n, v in changes.items() if n.endswith("coin")}
    model = replace(model, system=replace(model.system, pooled=True))
    batch = problem.batch(model)
    assert list(batch.cells) == [1]
    values = problem.values(batch.keys, **changes)
    found = model.system.score(batch, values)
    assert_close(found, problem.literal_scores(**changes), **CLOSE)


@pytest.mark.parametrize("order", [2, 3])
def test_under_strong_heredity_a_closed_gate_deletes_the_feature(order):
    problem = plant(1, features=6, heredity=RULES["strong"], order=order, density=0.9)
    gates = torch.tensor([[1.0, 0, 1, 1, 0, 1]])

    def scores(problem, selected):
        model, _ = problem.model()
        batch = problem.batch(model)
        return model.system.score(batch, problem.values(batch.keys, selected=selected))

    deleted = replace(problem, item_x=problem.item_x * gates)
    assert_close(scores(problem, gates), scores(deleted, torch.ones(1, 6)), **CLOSE)


def every_place(design):
    places = torch.cartesian_prod(torch.arange(design.items), torch.arange(design.users))
    item, user = places.T.contiguous()
    return Observations.of(design, user, item)


def test_side_features_score_as_in_the_literal_model():
    story, design = Story(3, 5, k=2, population_scale=0.5), rich_design(3, 5, seeded(0))
    rows, system = every_place(design), story_system(story)
    user_side, item_side = dense(design.user_side)[:, 2:], dense(design.item_side)[:, :2]
    sides = {"user_side": user_side[rows.user], "item_side": item_side[rows.item]}
    with poutine.seed(rng_seed=0):
        x = dense(design.item_gated)
        trace = poutine.trace(literal_model).get_trace(
            story, rows.user, rows.item, x[rows.item], **sides
        )
    sites = {name: node["value"] for name, node in trace.nodes.items() if "value" in node}
    batch = make_batch(design, rows, system.listed_orders)
    problem = replace(plant(3, items=5, k=2), story=story, sites=sites, item_x=x)
    side = torch.cat([sites["item_side"], sites["user_side"]])[batch.keys["sides"]]
    assert_close(
        system.score(batch, problem.values(batch.keys) | {"side": side}), sites["_RETURN"], **CLOSE
    )


SYSTEMS = {f"{name}, triples": {"heredity": rule, "order": 3} for name, rule in RULES.items()}
SYSTEMS |= {
    "pooled": {"pooled": True},
    "independent": {"slab": Independent()},
    "personal": {"slab": Personal(), "order": 3},
}
SYSTEMS |= {name: {"recipe": getattr(systems, name)} for name in ("FM", "PFM", "POLY2", "LINEAR")}


@pytest.mark.parametrize("dense_features", [0, 100])
@pytest.mark.parametrize("name", SYSTEMS)
def test_a_grid_scores_like_its_rows(name, dense_features, monkeypatch):
    monkeypatch.setattr(grid_module, "DENSE_FEATURES", dense_features)
    generator, system = seeded(0), system_of(**SYSTEMS[name])
    design, users, items = rich_design(3, 7, generator), torch.arange(3), torch.arange(7)
    of_queries = GridQueries(design, Observations.of(design, users, users), system.orders)
    grid = of_queries.against(GridItems(design, items, system.orders))
    values = random_values(system, grid.keys, generator)
    found, rows = system.score(grid, values).flatten(), every_place(design)
    assert_close(found, system.score(grid.rows(rows.user, rows.item), values), **CLOSE)

    batch = make_batch(design, rows, system.listed_orders)
    for site in system.sites.values():
        place = torch.searchsorted(grid.keys[site.space], batch.keys[site.space])
        values[site.name] = values[site.name][place]
    assert_close(found, system.score(batch, values), **CLOSE)


def looped_score(system, design, keys, values, network, user, item):
    """One row's score, a pair at a time."""

    def at(name, key):
        return values[name][keys[system.sites[name].space].tolist().index(key)]

    def with_sides(name, code, matrix):
        sides = dense(matrix)[code].tolist()
        return at(name, code) + sum(x * at("side", side) for side, x in enumerate(sides) if x)

    ids = [with_sides("user", user, design.user_side), with_sides("item", item, design.item_side)]
    row = dense(design.item_gated)[item] + dense(design.user_gated)[user]
    present = row.nonzero()[:, 0].tolist()
    gate = {f: at("gate", user * 4 + f) for f in present}
    vector = {f: at("feature", f)[1:] for f in present}
    score = values["offset"][0] + ids[0][0] + ids[1][0]
    pairs = [(1.0, ids[0][1:] * ids[1][1:])]
    for f in present:
        score = score + row[f] * (gate[f] * at("feature", f)[0] + at("population", f)[0])
        pairs += [(gate[f] * row[f], one[1:] * vector[f]) for one in ids]
    for f, g in combinations(present, 2):
        coin = at("coin2", user * 16 + f * 4 + g) if system.coin_orders else 0.0
        on = system.heredity.select([gate[f], gate[g]], coin)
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
    system = system_of(heredity=RULES[rule], network=network)
    design = rich_design(3, 4, generator, user_gated=True)
    for matrix in (design.item_gated, design.user_gated) if kind is Attentional else ():
        matrix.values.abs_()
    rows = every_place(design)
    batch = make_batch(design, rows, system.listed_orders)
    values = random_values(system, batch.keys, generator)
    expected = [
        looped_score(system, design, batch.keys, values, network, user, item)
        for user, item in zip(rows.user.tolist(), rows.item.tolist(), strict=True)
    ]
    assert_close(system.score(batch, values), torch.stack(expected), **CLOSE)


@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_closed_forms_agree_with_what_the_distribution_gives(likelihood):
    problem = plant(likelihood=likelihood)
    batch, response = problem.batch(problem.model()[0]), problem.response
    score, change = torch.randn(2, len(response), generator=seeded(0))
    ours, given = Bernoulli(), {}
    if likelihood == "normal":
        ours, given = Normal(), {"log_noise": torch.tensor([-0.3])}
    before, after = (
        ours.distribution(x, **given).log_prob(response) for x in (score, score + change)
    )
    assert_close(ours.log_prob(batch, score, given), before)
    assert_close(ours.gain(response, score, change, **given), after - before)


def test_sittings_and_who_rated_what_are_as_in_the_literal_model():
    problem, random = plant(), seeded(0)
    story, (model, hyper) = problem.story, problem.model()
    time = 3 * torch.rand(len(problem.user), generator=random).double()
    profile = torch.randn(story.users, 2, generator=random)
    slope = torch.randn(2, 1 + story.k, generator=random)
    # The literal model has a column for each (user, window), in the order of the sparse keys.
    marks = torch.nn.functional.one_hot(problem.user * 3 + time.long()).float()
    marks = marks[:, marks.any(0)]
    mood = torch.randn(marks.shape[1], generator=random)
    given = poutine.condition(
        literal_model, problem.sites | {"sitting_bias": mood, "user_slope": slope}
    )
    rows, extras = (
        (problem.user, problem.item, problem.x),
        {"user_profile": profile, "sitting": marks},
    )
    nodes = poutine.trace(given).get_trace(story, *rows, **extras).nodes

    sittings = Sittings((1.0,), problem.user, time)
    design = replace(model.design, sittings=sittings, profiles={"user": profile})
    system = replace(model.system, terms=(*model.system.terms, ids.sitting_bias()))
    batch = make_batch(design, replace(problem.rows(model), time=time), system.listed_orders)
    score = system.score(batch, problem.values(batch.keys) | {"sitting": mood[:, None]})
    assert_close(score, nodes["_RETURN"]["value"], **CLOSE)
    prior = replace(model.priors, design=design).of_weights(
        system.weights["user"], batch.keys["users"], hyper | {"user/slope": slope}
    )
    literal = torch.column_stack([nodes[f"user_{n}"]["fn"].mean for n in ("bias", "embedding")])
    assert_close(prior[0], literal, **CLOSE)

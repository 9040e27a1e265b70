"""Whatever is derived from a term's declaration agrees with its score."""

from dataclasses import replace

import pytest
import torch
from problems import RULES, random_values, rich_design, seeded, system_of
from torch.testing import assert_close

from bpfis.inference.mcmc.kernels import regression
from bpfis.inference.mcmc.kernels.schedule import schedule_of
from bpfis.inference.mcmc.kernels.selections import selection_slope
from bpfis.inference.mcmc.loops.partners import entries_of
from bpfis.inference.mcmc.state import Step
from bpfis.inference.mcmc.target import Target
from bpfis.model import systems
from bpfis.model.generative import Model
from bpfis.model.priors import Priors
from bpfis.model.slabs import Independent, Personal
from bpfis.model.sparse.batch import ORDER, make_batch
from bpfis.model.sparse.design import Observations
from bpfis.model.terms import features, ids
from bpfis.model.terms.networks import Attentional, Neural
from bpfis.model.terms.scoring import USED
from bpfis.model.terms.term import Lookup, Site, Term

# A term that no system has: a bias for each pair, and an embedding of its own against the item.
NEW = (
    Term("pair biases", (Lookup("pairs", Site("pair_bias", "pairs")),)),
    Term(
        "affinity", (Lookup("features", Site("affinity", "features", False, 3), True),), ids.item(3)
    ),
    features.own_weights(1),
)
SYSTEMS = {name: system_of(heredity=rule, order=3) for name, rule in RULES.items()}
SYSTEMS |= {name: system_of(getattr(systems, name)) for name in ("FM", "PFM", "POLY2", "LINEAR")}
SYSTEMS["independent"] = system_of(slab=Independent(), order=3)
SYSTEMS["personal"] = system_of(slab=Personal(), order=3)
SYSTEMS["new terms"] = replace(system_of(), terms=(*system_of().terms, *NEW))
SAMPLED = SYSTEMS | {
    "new terms": replace(system_of(), terms=(*system_of(slab=Personal()).terms, *NEW))
}


def problem(system, chains=()):
    generator = seeded(0)
    design = rich_design(4, 6, generator, user_gated=True)
    user, item = torch.cartesian_prod(torch.arange(4), torch.arange(6)).T.contiguous()
    batch = make_batch(design, Observations.of(design, user, item), system.orders)
    target = Target(Model(system, Priors(design, torch.tensor([0.5]), 0.5)), batch)
    return target, random_values(system, batch.keys, generator, chains)


def assert_is_the_jacobian(target, values, site, entries, slope):
    def scores(table):
        return target.system.score(target.batch, values | {site.name: table})[:, 1]

    table, schedule = values[site.name], schedule_of(target, entries)
    jacobian = torch.autograd.functional.jacobian(scores, table)[:, :, 1]
    found = torch.zeros_like(jacobian)
    for colour in schedule.colours:
        rows, keys = schedule.row[colour.entries], schedule.key[colour.entries]
        assert len(rows.unique()) == len(rows)
        found[rows, keys] = slope(colour, table[schedule.order])[:, 1]
    drawn = torch.cat([schedule.order[colour.keys] for colour in schedule.colours])
    assert jacobian[:, drawn].abs().max() > 0
    assert_close(found[:, drawn], jacobian[:, drawn], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", SYSTEMS)
def test_with_no_randomness_a_regression_climbs_to_the_mode(name, monkeypatch):
    """Where autograd finds no gradient left, the compiled slopes were the score's."""
    monkeypatch.setattr(regression, "normal_by_chain", lambda x, _: 0 * regression.by_chain(x))
    target, values = problem(SAMPLED[name], (1,))
    values = {n: x[:, None] for n, x in target.priors.start(target.system).items()} | values
    response = torch.randn(24, generator=seeded(1))
    target.batch = replace(target.batch, response=response)
    for site, entries in {(x.site, entries_of(x)) for x in target.system.lookups}:
        state, kernel = target.start(values), regression.Regression(target, site, entries)
        for _ in range(40):
            state, _ = kernel(state, Step(seeded(0)))
        table, (loc, scale) = state.values[site.name].requires_grad_(), target.prior(state, site)
        score = target.system.score(target.batch, state.values)
        loss = (response[:, None] - score).square().sum() + ((table - loc) / scale).square().sum()
        drawn = target.batch.entries(entries).columns.unique()
        assert torch.autograd.grad(loss, table)[0][drawn].abs().max() < 0.05, site.name
        assert_close(state.score, score, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [name for name in SYSTEMS if SYSTEMS[name].selects])
def test_the_slopes_of_selections_are_the_derivatives_of_the_score(name):
    target, values = problem(SYSTEMS[name], (2,))
    state = target.start(values)
    for site in (x for x in target.system.selections.values() if x.name not in USED.values()):
        slope = selection_slope(target, state, ORDER[site.space])
        assert_is_the_jacobian(target, values, site, site.space, slope)


@pytest.mark.parametrize("network", [None, Neural, Attentional])
@pytest.mark.parametrize("name", ["weak", "PFM", "new terms"])
def test_parts_add_up_to_the_score(name, network):
    target, values = problem(replace(SYSTEMS[name], network=network and network(3)))
    total, batch = torch.zeros(24), target.batch
    for part, amounts in target.system.parts(batch, values).items():
        by_entry = part in batch.sums or part in ORDER
        total = total.index_add(
            0, batch.entries(part).rows if by_entry else torch.arange(24), amounts
        )
    assert_close(total, target.system.score(batch, values), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("network", [None, Neural, Attentional])
def test_chains_score_as_they_would_alone(network):
    system = system_of(order=3, network=network and network(3))
    target, values = problem(system, (3,))
    alone = system.score(target.batch, {name: value[:, 2] for name, value in values.items()})
    assert_close(system.score(target.batch, values)[:, 2], alone, atol=1e-4, rtol=1e-4)


def test_a_product_that_is_not_linear_in_each_feature_is_refused():
    embeddings = features.feature_ids(3).left
    with pytest.raises(ValueError, match="by ids or sides"):
        Term("square", embeddings, embeddings)

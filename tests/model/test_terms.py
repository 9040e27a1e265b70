"""Whatever is derived from a term's declaration agrees with its score."""

from dataclasses import replace

import pytest
import torch
from problems import RULES, random_values, rich_design, seeded, system_of
from torch.testing import assert_close

from bpfis.inference.mcmc.sampler import Target
from bpfis.inference.mcmc.slopes import entries_of, selection_slope, weight_slope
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

    table, schedule = values[site.name], target.schedule(entries)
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
def test_slopes_are_the_derivatives_of_the_score(name):
    target, values = problem(SYSTEMS[name], (2,))
    state = target.start(values)
    for site, entries in {(x.site, entries_of(x)) for x in target.system.lookups}:
        slope = weight_slope(target, state, [site], entries)
        assert_is_the_jacobian(target, values, site, entries, slope)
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

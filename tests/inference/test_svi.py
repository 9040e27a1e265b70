"""The ELBO, its minibatches, and the optimiser."""

from dataclasses import replace
from itertools import combinations

import pyro
import pytest
import torch
from problems import PREFIXES, RULES, everywhere, plant, seeded, set_place
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.testing import assert_close

from bpfis.inference.posterior import Variational
from bpfis.inference.svi import blocks as blocks_module
from bpfis.inference.svi import optimizer
from bpfis.inference.svi import trainer as svi
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.elbo import elbo
from bpfis.inference.svi.guide import Guide
from bpfis.inference.svi.preset import PairGuide
from bpfis.inference.svi.trainer import Plan, Trainer
from bpfis.inference.team import SOLO, Team
from bpfis.inference.validation import Validation
from bpfis.model import slabs
from bpfis.model.sparse.alternatives import Proposal, choice_sets
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.design import Observations

SLABS = {"normal": slabs.Slab(), "laplace": slabs.Laplace(), "group-lasso": slabs.GroupLasso()}


def trainer_for(problem, size=10**6, plan=None, **parts):
    """A trainer whose guide is far from its prior."""
    (model, hyper), generator = problem.model(), seeded(0)
    model = replace(model, system=replace(model.system, **parts))
    blocks = Blocks(model, problem.rows(model), size, Team())
    guide = Guide(model, hyper, blocks.keys, {})
    guide.initialise(0)
    for table in guide.tables.values():
        table += torch.randn(table.shape, generator=generator) * (0.3 if table.ndim > 1 else 1.5)
    return Trainer(guide, blocks, plan or Plan(10, 0.2))


def programs(trainer, seed=0):
    """The model and the guide over the first block, with the same noise at every call."""
    guide = trainer.guide
    batch, places = trainer.blocks.get(0, seeded(0))
    rows, shares = guide.rows(batch.keys), {space: place.share for space, place in places.items()}
    return (
        lambda: guide.model(batch, guide.hyper, shares),
        lambda: guide(batch.keys, rows, 0.5, seeded(seed)),
    )


def means(guide):
    return Variational.of(guide, None, 0).means(guide.keys)[0]


def literal_elbo(problem, guide, draws):
    """The literal model's likelihood at the draws, less the KLs from its own priors."""
    keys, features = guide.keys, problem.item_x.shape[1]
    parameters = guide.parameters(keys, guide.tables)
    cell = keys["cells"] // features, keys["cells"] % features
    # literal site: (our site, our columns, its rows)
    parts = {"selected": ("gate", None, cell)}
    for name, prefix in [("user", "user_"), ("item", "item_"), ("feature", "")]:
        parts[prefix + "bias" if prefix else "weight"] = name, 0, keys[f"{name}s"]
        parts[prefix + "embedding"] = name, slice(1, None), keys[f"{name}s"]
    if "triple" in draws:
        parts["triple_embedding"] = "triple", slice(None), keys["features"]
    if "pair_weight" in draws:
        parts["pair_weight"] = "pair_weight", 0, set_place(keys["pairs"], features, 2)
    for order, prefix in PREFIXES.items():
        if (terms := keys.get(CELLS[order])) is not None and f"coin{order}" in draws:
            place = terms // features**order, set_place(terms, features, order)
            parts[f"{prefix}_coin"] = f"coin{order}", None, place

    given = {site: problem.sites[site].clone() for site in parts}
    for site, (name, columns, rows) in parts.items():
        given[site][rows] = draws[name] if columns is None else draws[name][:, columns]
    nodes = problem.literal(**given).nodes
    total = nodes["rating"]["fn"].log_prob(problem.response).sum()
    for name, scale in guide.model.system.points.items():
        total = total + Normal(0.0, scale).log_prob(guide.hyper[name]).sum()
    for site, (name, columns, rows) in parts.items():
        prior = nodes[site]["fn"]
        if columns is None:
            pair = Bernoulli(logits=parameters[name]), Bernoulli(prior.mean[rows])
        else:
            loc, log_scale = parameters[name][:, :, columns].unbind(1)
            pair = Normal(loc, log_scale.exp()), Normal(prior.mean[rows], prior.stddev[rows])
        total = total - kl_divergence(*pair).sum()
    return total


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shape", [{"order": 3}, {"independent_pairs": True}])
def test_the_elbo_is_the_literal_models(rule, shape):
    problem = plant(features=5, heredity=RULES[rule], pi1=0.3, pi2=0.2, noise=0.7, **shape)
    trainer = trainer_for(problem)
    model, guide = programs(trainer)
    nodes = poutine.trace(guide).get_trace().nodes
    draws = {name: node["value"] for name, node in nodes.items() if node["type"] == "sample"}
    assert_close(
        elbo(model, guide).tempered(),
        literal_elbo(problem, trainer.guide, draws),
        rtol=1e-5,
        atol=0,
    )


def test_an_own_weight_pays_its_kl_only_while_it_is_on():
    trainer = trainer_for(plant(slab="personal", pi1=0.4, pair_rate=0.3))
    guide, saved = trainer.guide, 0
    for weight, switch in {"personal_weight": "gate", "personal_pair_weight": "used2"}.items():
        loc, log_scale = guide.tables[weight][..., 0].unbind(1)
        each = kl_divergence(Normal(loc, log_scale.exp()), Normal(0.0, 1.0))
        saved += (each * (1 - guide.parameters(guide.keys, guide.tables)[switch].sigmoid())).sum()
    paired = elbo(*programs(trainer), guide.model.system.switches).tempered()
    assert_close(paired - elbo(*programs(trainer)).tempered(), saved, rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
@pytest.mark.parametrize("likelihood", ["normal", "bernoulli", "softmax"])
@pytest.mark.parametrize("slab", SLABS)
def test_the_elbo_is_pyros(likelihood, slab):
    trainer = trainer_for(plant(likelihood=likelihood, pi1=0.3), slab=SLABS[slab])
    with pyro.validation_enabled(False):  # for speed, the guide that is trained has no plates
        loss = TraceMeanField_ELBO().differentiable_loss(*programs(trainer))
    assert float(elbo(*programs(trainer)).tempered()) == pytest.approx(-float(loss), rel=1e-5)


@pytest.mark.parametrize("slab", SLABS)
def test_a_stretch_follows_the_elbo_of_a_table_and_its_prior_stretched_together(slab):
    def run(log_stretch):
        trainer = trainer_for(plant(), slab=SLABS[slab])
        guide, factor = trainer.guide, torch.tensor([log_stretch, 0, 0]).exp()
        guide.hyper["feature/loc"] += 0.3
        guide.tables["feature"][:, 0] *= factor
        guide.tables["feature"][:, 1] += factor.log()
        for part in ("feature/loc", "feature/scale"):
            guide.hyper[part] *= factor
        return trainer.gradients(*trainer.blocks.get(0, seeded(0)), 0.5, 1.0, seeded(0))

    difference = (run(0.02)[0] - run(-0.02)[0]) / 0.04
    assert float(run(0.0)[2]["feature"][0]) == pytest.approx(float(difference), abs=0.01)


def test_what_is_recorded_is_the_elbo_whatever_the_weight_of_the_kl():
    trainer = trainer_for(plant())
    recorded = trainer.gradients(*trainer.blocks.get(0, seeded(0)), 0.5, 0.1, seeded(0))[0]
    assert_close(recorded, elbo(*programs(trainer)).tempered())


def test_without_evidence_the_posterior_is_the_prior():
    # Under so much noise the rows say nothing, but their cells are still fitted.
    problem = plant(pi1=0.2, pi2=0.2, noise=1e4)
    trainer = trainer_for(problem, plan=Plan(80, 0.4, learn_priors=False))
    guide = trainer.guide
    assert (means(guide)["gate"] - 0.2).abs().max() > 0.2
    list(trainer.epochs())
    for name, site in guide.sites.items():
        prior = guide.prior_rows(site, guide.keys[site.space])
        assert_close(guide.tables[name], prior, atol=0.05, rtol=0)
    for name in ("gate", "coin2"):
        assert (means(guide)[name] - 0.2).abs().max() < 0.01


def test_a_fit_recovers_planted_selections():
    problem = plant(30, 80, 80, 6, density=0.35, weight_scale=2.0, noise=0.5, binary=True)
    trainer = trainer_for(problem, plan=Plan(200, 0.25))
    trainer.guide.initialise(0)
    list(trainer.epochs())
    gates = means(trainer.guide)["gate"].view(30, 6)
    strong = problem.sites["weight"].abs() > 1
    assert ((gates > 0.5) == problem.sites["selected"].bool())[:, strong].float().mean() > 0.85


@pytest.mark.parametrize("likelihood", ["normal", "bernoulli", "softmax"])
def test_the_blocks_add_up_to_the_whole(likelihood):
    """With next to no spread in the guide, one draw is the expectation."""
    problem, totals = plant(6, likelihood=likelihood, order=3), []
    for size in (48, 16):
        trainer = trainer_for(problem, size)
        guide, blocks = trainer.guide, trainer.blocks
        assert len(blocks) == 48 // size
        for table in guide.tables.values():
            if table.ndim > 1:
                table[:, 1] = -12
            else:
                table.copy_(table.sign() * 25)
        total, gradient = 0, {name: torch.zeros_like(t) for name, t in guide.tables.items()}
        for block in range(len(blocks)):
            value, parts, _ = trainer.gradients(
                *blocks.get(block, seeded(0)), 0.5, 1.0, seeded(block)
            )
            total += value
            for name in gradient:
                gradient[name][parts[name][1].index] += parts[name][0]
        totals.append((total, gradient))
    assert_close(*totals, atol=5e-3, rtol=1e-4)


def test_sampled_alternatives_are_unbiased_and_their_shares_add_up(monkeypatch):
    monkeypatch.setattr(blocks_module, "SHARED_ALTERNATIVES", 6)
    problem = plant(4, 6, 30, likelihood="softmax", weight_scale=0.3)
    blocks, generator, repeats = trainer_for(problem, 12).blocks, seeded(0), 400
    shares, stands_for = torch.zeros(30), torch.zeros(len(blocks), 30)
    for _ in range(repeats):
        for block in range(len(blocks)):
            batch, places = blocks.get(block, generator)
            shares[batch.keys["items"]] += places["items"].share / repeats
            stands_for[block, batch.keys["items"]] += batch.exposure.exp() / repeats
    known = problem.item.unique()
    assert len(blocks) == 2 and len(known) > 12
    assert (shares[known] - 1).abs().max() < 0.06
    # If every item stands for one item on average, so does any sum over them.
    assert (stands_for[:, known] - 1).abs().max() < 0.3
    assert float(stands_for[:, known].mean()) == pytest.approx(1, abs=0.025)


def test_each_choice_set_has_an_unbiased_normaliser():
    model, users = plant(4000, 1, 30).model()[0], torch.arange(4000)
    proposal = Proposal.by_popularity(torch.arange(1, 31))
    chosen = Observations.of(model.design, users, users % 30)
    sets, score = choice_sets(chosen, proposal, 8, seeded(0)), torch.linspace(-1, 1, 30)
    totals = sets.choice.bincount((score[sets.item] + sets.exposure).exp())
    assert abs(totals.mean() - score.exp().sum()) < 4 * totals.std() / 4000**0.5
    assert torch.equal(sets.item[sets.response > 0], chosen.item)


def test_the_likelihood_of_choices_is_a_softmax_over_the_catalogue():
    problem = plant(likelihood="softmax")
    trainer = trainer_for(problem)
    batch, _ = trainer.blocks.get(0, seeded(0))
    given = poutine.condition(trainer.guide.model, problem.values(batch.keys))
    node = poutine.trace(given).get_trace(batch, trainer.guide.hyper, {}).nodes["choice"]
    scores = everywhere(problem).literal_scores().view(3, -1)
    expected = scores[problem.user, problem.item].sum()
    expected -= scores[:, problem.item.unique()].logsumexp(1)[problem.user].sum()
    assert_close(node["fn"].log_prob(node["value"]), expected)


@pytest.mark.parametrize("neural", [False, True])
def test_the_paper_guides_sampled_kl_is_the_sum_over_all_pairs(neural):
    guide, generator = PairGuide(7, 3, neural).requires_grad_(False), seeded(0)
    for parameter in guide.parameters():
        parameter.normal_(0, 0.8, generator=generator)
    loc, log_scale = guide(torch.tensor(list(combinations(range(7), 2))).T).unbind(1)
    expected = kl_divergence(Normal(loc, log_scale.exp()), Normal(0.0, 1.0)).sum()
    assert_close(guide.total_kl(200_000, generator), expected, rtol=0.02, atol=0)


def test_early_stopping_restores_the_best_state():
    trainer, states = trainer_for(plant(), plan=Plan(svi.VALIDATIONS, 0.2)), []
    best = int(svi.WARM_UP * svi.VALIDATIONS) + 3

    def validate(guide):
        states.append({name: tensor.clone() for name, tensor in guide.state().items()})
        return abs(len(states) - best)

    trainer.validate = validate
    assert len(list(trainer.epochs())) == best + svi.PATIENCE
    assert trainer.best_epoch == best
    assert_close(trainer.guide.state(), states[best - 1], atol=0, rtol=0)
    assert not torch.equal(states[-1]["table/item"], states[best - 1]["table/item"])


def test_a_lucky_check_does_not_end_a_fit_but_a_clear_fall_does():
    lucky = int(svi.WARM_UP * svi.VALIDATIONS) + 1

    def fit(later):
        trainer, states = trainer_for(plant(), plan=Plan(svi.VALIDATIONS, 0.2)), []

        def validate(guide):
            states.append(guide.tables["item"].clone())
            return -0.2 if len(states) <= lucky else later

        people = torch.zeros(200, dtype=torch.long)
        held = Observations.of(trainer.guide.model.design, people, people)
        trainer.validate, trainer.margin = validate, Validation(held, None, SOLO, False).margin
        list(trainer.epochs())
        assert torch.equal(trainer.guide.tables["item"], states[trainer.best_epoch - 1])
        return trainer.best_epoch

    # An NDCG of 0.2 on 200 rows has a standard error of 0.028 at most.
    assert fit(-0.18) == svi.VALIDATIONS
    assert fit(-0.16) == lucky


def test_row_adam_is_a_plain_adam_for_each_row():
    generator, adam = seeded(0), optimizer.RowAdam()
    table = torch.randn(6, 3, generator=generator)
    twin, first, second = table.clone(), torch.zeros(6, 3), torch.zeros(6, 3)
    units = torch.tensor([1.0, 0.5, 2.0])
    for index in [torch.tensor([4, 1]), slice(1, 3), None, torch.tensor([0, 4, 5]), slice(5, 6)]:
        rows, before = torch.arange(6)[slice(None) if index is None else index], table.clone()
        gradient = torch.randn(len(rows), 3, generator=generator)
        rates = torch.rand(len(rows), generator=generator)
        adam.ascend("table", table, gradient, rates, index, units)
        for row, slope, rate in zip(rows, gradient, rates, strict=True):
            first[row] = optimizer.FIRST * first[row] + (1 - optimizer.FIRST) * slope
            second[row] = optimizer.SECOND * second[row] + (1 - optimizer.SECOND) * slope**2
            twin[row] += rate * units * first[row] / (second[row].sqrt() + 1e-6)
        assert_close(table, twin)
        assert (table != before).any(1).nonzero()[:, 0].tolist() == sorted(rows.tolist())


@pytest.mark.parametrize("neural", [False, True])
def test_a_pair_of_unlearned_features_adds_neither_weight_nor_noise(neural):
    loc, log_scale = PairGuide(30, 16, neural)(torch.combinations(torch.arange(30)).T).unbind(1)
    assert loc.abs().sum() < 1 and (2 * log_scale).exp().sum() < 1e-3

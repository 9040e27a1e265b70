"""The structured guide's mathematics, against closed forms, the enumerator and Pyro's own ELBO."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import RULES, plant, seeded
from pyro import poutine
from pyro.infer import Trace_ELBO
from test_gibbs import PERSONAL, STORY, USERS, Clicks, assert_weighted, errors, prior_draws
from torch.distributions import Bernoulli, Beta, MultivariateNormal
from torch.testing import assert_close

from bpfis.inference import summary
from bpfis.inference.posterior import Variational
from bpfis.inference.structured import messages, program, rates
from bpfis.inference.structured.alone import Alone
from bpfis.inference.structured.fitting import Course, StructuredFit, batches_of, keys_of
from bpfis.inference.structured.layout import blocks_of
from bpfis.inference.structured.sittings import Nest
from bpfis.inference.svi.guide import Guide
from bpfis.inference.team import SOLO
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.sparse.batch import make_batch
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.sittings import Sittings


def fit_of(problem, epochs=12):
    model, hyper = problem.model()
    rows = problem.rows(model)
    batches = batches_of(model, rows, 10**6, SOLO)
    guide = Guide(model, hyper, keys_of(model, batches, SOLO), {})
    guide.at_priors(guide.model.design.users)
    course = Course(epochs, 0, learns=False)
    fit = StructuredFit(Variational.of(guide, rows, 0), batches, course, SOLO)
    list(fit.epochs())
    return fit


@pytest.mark.parametrize(
    "story", [PERSONAL, PERSONAL | {"order": 3, "heredity": RULES["none"]}, STORY], ids=str
)
def test_pyros_own_elbo_estimates_the_bound_that_the_steps_climb(story):
    fit = fit_of(plant(**story | {"population_scale": 0.5, "rows": 6, "k": 2}))
    assert fit.records[-1][0] > fit.records[0][0] - 5
    fit.course, ours = fit.course._replace(learning_rate=0.0), []
    for _ in range(300):
        ours.append(float(fit.step()))
        fit.records.append([0.0])
    (block,), guide, rng = fit.blocks, fit.guide, seeded(0)
    hyper = {name: x[:, None] for name, x in guide.hyper.items()}
    tables = {name: guide.tables[name] for name in block.shared}
    programs = (
        lambda: guide.model(block.batch, guide.hyper, {}),
        lambda: program.guide(block.step, hyper, tables, rng),
    )
    theirs = torch.tensor([-Trace_ELBO().differentiable_loss(*programs) for _ in range(300)])
    ours = torch.tensor(ours)
    error = ((ours.var() + theirs.var()) / 300).sqrt()
    assert abs(ours.mean() - theirs.mean()) < 3 * error < 1.2
    assert poutine.trace(programs[1]).get_trace().nodes["gate"]["fn"].has_rsample


def one_step(problem, on):
    """The step of a problem's first user, with these selections for its gates and its pairs."""
    alone = Alone(problem.known(), USERS[:1], chains=1)
    step, values = alone.step, dict(alone.shared)
    for _ in range(20):  # until no row's pull is limited
        alone()
    step.rows.make_room(torch.tensor(20))
    hard = dict(zip(("gate", "used2"), on[:, None].split(step.sizes), strict=True))
    drawn = step.draw(values, None, lambda name, x: hard.get(name, torch.ones_like(x.logits)))
    return step, drawn, step.rows.conditional(*drawn[:3], None)


def marginal_likelihood(problem, on, sites=None):
    """Of the first user's rows, with their weights summed out by one dense covariance."""
    story, sites, mine = problem.story, sites or problem.sites, problem.user == 0
    x, item, features = problem.x[mine].double(), problem.item[mine], problem.x.shape[1]
    pairs = x[:, torch.combinations(torch.arange(features))].prod(2) * on[features:]
    gated = x * on[:features]
    vector = sites["item_embedding"][item] + gated @ sites["embedding"].double()
    columns = [story.id_scale * vector, story.weight_scale * gated, story.pair_scale * pairs]
    design = torch.cat(columns, 1)
    covariance = design @ design.T + story.bias_scale**2 + story.noise**2 * torch.eye(len(x))
    mean = sites["item_bias"][item] + x @ sites["population"].double()
    mean = (
        mean
        + x[:, torch.combinations(torch.arange(features))].prod(2)
        @ sites["pair_population"].double()
    )
    return MultivariateNormal(mean, covariance).log_prob(problem.response[mine].double())


DENSE = PERSONAL | {"heredity": RULES["none"], "population_scale": 0.5, "rows": 30, "k": 3}


@given(st.integers(0, 10**6), st.sampled_from([0.05, 1.0]))
def test_each_bayes_factor_is_a_ratio_of_marginal_likelihoods(seed, noise):
    problem = plant(1, items=30, density=0.9, seed=seed, **DENSE | {"noise": noise})
    on = (torch.rand(10, generator=seeded(seed)) < 0.5).float()
    step, drawn, found = one_step(problem, on)
    step.system = replace(step.system, heredity=None)  # so that no pair speaks for a gate
    evidence = step.judge(drawn, found, 1.0).judged.evidence[:, 0]
    ends = [[on.index_fill(0, torch.tensor(n), end) for end in (1, 0)] for n in range(10)]
    exact = [marginal_likelihood(problem, a) - marginal_likelihood(problem, b) for a, b in ends]
    assert_close(evidence, torch.stack(exact).float().clamp(-25, 25), atol=0.15, rtol=0.05)


def test_shared_weights_get_the_gradient_of_the_marginal_likelihood():
    problem, on = plant(1, items=8, density=0.9, **DENSE), torch.tensor([1.0, 0, 1, 1, 0] * 2)
    step, drawn, found = one_step(problem, on)
    ours = messages.of_tables(step, step.judge(drawn, found, 1.0), step.rows.fit, {})
    names = ("item_bias", "item_embedding", "embedding", "population", "pair_population")
    sites = {name: problem.sites[name].clone().requires_grad_() for name in names}
    bias, vectors, *rest = torch.autograd.grad(
        marginal_likelihood(problem, on, sites), [*sites.values()]
    )
    items = torch.column_stack([bias, vectors])[step.batch.keys["items"]]
    theirs = {"item": items, "feature": rest[0], "population": rest[1], "pair_population": rest[2]}
    for name, exact in theirs.items():
        assert_close(ours[name][:, 0], exact.view(len(exact), -1), atol=2e-3, rtol=1e-3)


def test_a_cell_with_one_row_needs_no_room():
    """It counts as noise, and that is exact."""
    problem = plant(1, items=4, **DENSE | {"rows": 4})
    problem = replace(problem, item=torch.arange(4), item_x=torch.eye(4))
    step, drawn, held = one_step(problem, torch.ones(4))
    step.rows.room = 1
    loose = step.rows.conditional(*drawn[:3], None)
    assert (loose.slot < 0).sum() == 3 and not (held.slot < 0).any()
    assert_close(*(step.judge(drawn, x, 0.0).judged for x in (loose, held)), atol=1e-4, rtol=1e-4)


STORIES = [{"heredity": rule} for rule in RULES.values()]
STORIES += [{"order": 3, "features": 3}, {"groups": 2}, {"pair_rate": None, "pi1": None}]
STORIES += [{"heavy_tails": True, "feature_noise_scale": 0.5, "rows": 3}, {"rows": 40, "items": 40}]


@pytest.mark.parametrize("story", STORIES, ids=str)
def test_its_probabilities_are_near_the_enumerators(story):
    """It is an approximation, so the bounds are wider than the sampler's."""
    problem = plant(**PERSONAL | story)
    gaps = errors(problem, summary.by_steps(problem.known(), USERS, 60, 0.1))
    assert gaps.max() < 0.15 and gaps.mean() < 0.04


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("likelihood", ["normal", "bernoulli"])
def test_so_are_those_of_gates_over_shared_weights(rule, likelihood):
    problem = plant(heredity=RULES[rule], likelihood=likelihood, **STORY)
    gaps = errors(problem, summary.by_steps(problem.known(), USERS, 60, 0.1))
    assert gaps.max() < 0.3 and gaps.mean() < 0.04


def test_those_bounds_catch_a_wrong_noise():
    problem = plant(**PERSONAL | {"rows": 40, "items": 40})
    wrong = replace(problem, story=replace(problem.story, noise=2.0))
    assert errors(problem, summary.by_steps(wrong.known(), USERS, 60, 0.1)).mean() > 0.04


def test_its_bound_lies_just_below_the_enumerators_evidence():
    problem = plant(**PERSONAL | {"rows": 12})
    alone, bounds = Alone(problem.known(), USERS, chains=200).warmed(), []
    for _ in range(10):
        outcome = alone.step(alone.shared, alone.rng, 0.05)
        fit = alone.step.rows.follow(outcome.scope.values, outcome.conditional, 1.0)
        bounds.append(
            fit.log_likelihood - outcome.drawn.divergence - outcome.conditional.weights.divergence()
        )
    gap = sum(problem.exact(user).log_evidence for user in USERS) - float(sum(bounds)) / 2000
    assert -0.1 < gap < 0.6


@pytest.mark.parametrize("likelihood", ["softmax", "bernoulli", Clicks()], ids=str)
def test_other_likelihoods_against_weighted_draws_of_the_literal_model(likelihood):
    named = likelihood if isinstance(likelihood, str) else "bernoulli"
    story = PERSONAL | {"weight_scale": 1.0, "pair_scale": 0.8, "rows": 12, "binary": True}
    problem = plant(1, items=12, features=3, likelihood=named, **story)
    problem = replace(problem, likelihood=likelihood)
    item = problem.item.unique() if named == "softmax" else problem.item
    nodes, score = prior_draws(problem, item, 50_000)
    if named == "softmax":
        density = score.log_softmax(1)[:, torch.searchsorted(item, problem.item)]
    else:
        density = Bernoulli(logits=score).log_prob(problem.response)
    weight, tables = (
        density.sum(1).softmax(0),
        summary.by_steps(problem.known(), USERS[:1], 200, 0.5).tables,
    )
    for order in (1, 2):
        assert_weighted(tables[order], nodes, weight, order, 0.05)


@given(st.integers(0, 10**6))
def test_nested_sittings_are_solved_as_one_dense_regression_would(seed):
    generator, model = seeded(seed), plant(2).model()[0]
    user = torch.arange(2).repeat_interleave(15)
    time = 200 * torch.rand(30, generator=generator).double()
    design = replace(model.design, sittings=Sittings((100.0, 20.0), user, time))
    batch = make_batch(design, replace(Observations.of(design, user, user), time=time), range(0))
    residual, precision = (
        torch.randn(30, 1, generator=generator),
        0.5 + torch.rand(30, 1, generator=generator),
    )
    nest, scales = Nest(batch, 2), torch.tensor([[0.7], [0.4]])
    mean, variance, _ = nest.solved(residual, precision, torch.ones(1, 1), scales)
    x = torch.cat([batch.entries(name).dense for name in ("users", "sittings")], 1)
    prior = torch.cat([torch.ones(2), scales[nest.width, 0] ** -2])
    covariance = torch.linalg.inv(x.T @ (precision * x) + prior.diag())
    assert_close(mean, (covariance @ x.T @ (precision * residual))[2:], atol=1e-4, rtol=0)
    assert_close(variance[:, 0], covariance.diagonal()[2:], atol=1e-4, rtol=0)


@given(st.integers(0, 10**6), st.floats(0.1, 4))
def test_a_rate_from_binned_factors_is_its_exact_posterior_mean(seed, spread):
    evidence = spread * torch.randn(200, generator=seeded(seed)) - spread**2 / 4
    priors = plant(slab="personal").model()[0].priors
    counts = rates.counted(evidence, torch.zeros(200, dtype=torch.int32), 1)
    odds = torch.linspace(-200, 15, 20_000).double()
    grid = odds.sigmoid()
    height = (grid * evidence.double().expm1()[:, None]).log1p().sum(0)
    height += Beta(torch.tensor(0.1).double(), 2.0).log_prob(grid) + (grid * (1 - grid)).log()
    assert float(rates.learned(priors, "gate", counts)) == pytest.approx(
        float(height.softmax(0) @ grid), abs=0.01
    )


@given(st.integers(0, 10**6), st.booleans())
def test_the_ordinal_gradients_in_closed_form_are_autograds(seed, heavy):
    likelihood, generator = (
        Ordinal(True, heavy, (-2.0, -1, 0, 1, 2), (0.1, 0.2, 0.3, 0.3, 0.1)),
        seeded(seed),
    )
    response = torch.randint(-2, 3, (40, 1), generator=generator).float()
    parameters = {name: 0.2 * torch.randn(1, 3, generator=generator) for name in likelihood.widths}
    parameters["log_noise"] = 0.2 * torch.randn(40, 3, generator=generator)
    given = response, torch.randn(2, 40, 3, generator=generator), parameters
    ours, theirs = likelihood.gradients(*given), Likelihood.gradients(likelihood, *given)
    theirs[2].update({name: theirs[2][name].sum(0, keepdim=True) for name in likelihood.widths})
    assert_close(ours, theirs, atol=5e-3, rtol=2e-3)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=300), st.integers(1, 50_000))
def test_blocks_hold_every_user_once_and_little_padding(counts, size):
    counts, blocks = torch.tensor(counts), blocks_of(torch.tensor(counts), size)
    assert torch.cat(blocks).sort().values.tolist() == list(range(len(counts)))
    for block in blocks:
        padded, rows = len(block) * counts[block].max(), counts[block].sum()
        assert len(block) == 1 or (padded <= size and padded - rows <= max(4096, rows / 8))

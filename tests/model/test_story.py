"""The default story, against the literal model and against the story that is told by terms."""

from dataclasses import replace

import pytest
import torch
from problems import RULES, plant
from pyro import poutine
from pyro.infer import Trace_ELBO
from scipy.stats import norm, t
from torch.testing import assert_close
from worlds import shared_fit

from bpfis.model.cells import Cells
from bpfis.model.default import story
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.likelihoods.tails import DEGREES
from bpfis.model.literal import Story, literal_model
from bpfis.model.sparse.batch import make_batch

DEFAULT = {"slab": "personal", "population_scale": 0.7, "noise_spread": 0.3, "offset": 0.2}
LEVELS = (1.0, 2.0, 3.0)


def planted(likelihood, rule, **changes):
    """Every user has every feature and item, so both forms have the same cells."""
    cuts = {"cuts": tuple(norm.ppf([0.25, 0.6]))} if likelihood == "ordinal" else {}
    settings = DEFAULT | {"noise_spread": 0.3 * (likelihood != "bernoulli"), "heavy_tails": True}
    problem = plant(rows=30, items=3, density=1, heredity=RULES[rule], **settings | cuts | changes)
    problem = replace(problem, story=replace(problem.story, likelihood=likelihood))
    ours = likelihood
    if likelihood == "ordinal":
        ours = Ordinal(True, True, LEVELS, (0.25, 0.35, 0.4))
    with poutine.seed(rng_seed=0):
        return replace(
            problem, response=problem.literal().nodes["rating"]["value"], likelihood=ours
        )


def elbos(problem, seed):
    """Of one draw from one guide, whose density is the same in both forms, and so left out."""
    with poutine.seed(rng_seed=seed):
        arguments = (problem.story, problem.user, problem.item, problem.x, problem.response)
        nodes = poutine.trace(literal_model).get_trace(*arguments).nodes
    sites = {name: nodes[name]["value"] for name in problem.sites if name in nodes}
    literal = -Trace_ELBO().loss(poutine.condition(literal_model, sites), lambda *_: 0, *arguments)

    model, hyper = problem.model()
    hyper["pair_population/scale"][:] = problem.story.population_scale
    hyper["feature/scale"][:] = problem.story.embedding_scale()
    batch = problem.batch(model)
    values = problem.values(batch.keys, **sites) | {n: sites[n] for n in ("rate", "pair_rate")}
    if "user_noise" in sites:
        values["user_noise"] = sites["user_noise"][:, None]
    given = poutine.condition(story, values)
    # The literal model takes the offset and the noise as known.
    ours = poutine.block(given, hide=list(model.system.points))
    return -Trace_ELBO().loss(
        ours, lambda _: 0, Cells(model.system, model.priors, batch, hyper)
    ), literal


@pytest.mark.parametrize("rule", ["weak", "none"])
@pytest.mark.parametrize("likelihood", ["normal", "ordinal", "bernoulli"])
def test_its_elbo_is_the_literal_models(likelihood, rule):
    for seed in range(3):
        ours, literal = elbos(planted(likelihood, rule), seed)
        assert ours == pytest.approx(literal, rel=1e-4)


def test_that_would_catch_another_prior():
    problem = planted("normal", "weak", rate_prior=(2.0, 2.0))  # which the sparse form is not given
    ours, literal = elbos(problem, 0)
    assert abs(ours - literal) > 1


@pytest.mark.parametrize("heavy", [False, True])
def test_the_literal_models_stars_are_a_rating_cut_into_levels(heavy):
    told = Story(1, 1, k=1, likelihood="ordinal", heavy_tails=heavy, noise=0.8)
    ids, stars = torch.zeros(5, dtype=torch.long), torch.arange(1.0, 6)
    model = poutine.condition(literal_model, {"feature_noise": torch.zeros(2)})
    nodes = poutine.trace(model).get_trace(told, ids, ids, torch.ones(5, 2), stars).nodes
    score = float(nodes["_RETURN"]["value"][0])
    rating = t(DEGREES, score, 0.8) if heavy else norm(score, 0.8)
    below = torch.tensor([0, *rating.cdf(told.cuts), 1]).float()
    assert_close(nodes["rating"]["fn"].log_prob(stars).exp(), below.diff(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("feedback", "settings"),
    [("ratings", {}), ("clicks", {}), ("ratings", {"heredity": "strong", "pair_rate": 1})],
)
def test_it_is_what_a_fit_runs_and_agrees_with_the_terms(feedback, settings):
    posterior = shared_fit(feedback, refine="none", **settings)._fit.posterior
    model, hyper = posterior.model, posterior.guide.hyper
    batch = make_batch(posterior.design, posterior.rows, posterior.system.listed_orders)
    told = poutine.trace(model).get_trace(batch, hyper, {})
    assert "pair_selected" in told.nodes
    by_terms = poutine.trace(poutine.replay(model.by_terms, told)).get_trace(batch, hyper, {})
    assert_close(told.nodes["_RETURN"]["value"], by_terms.nodes["_RETURN"]["value"])
    assert_close(told.log_prob_sum(), by_terms.log_prob_sum())

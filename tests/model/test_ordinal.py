"""The ordered probit, against SciPy's Normal."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import rich_design, seeded, system_of
from scipy import stats

from bpfis.inference.mcmc.kernels.ordinal import Latent
from bpfis.inference.mcmc.state import State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.model.generative import Model
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.priors import Priors
from bpfis.model.sparse.batch import make_batch
from bpfis.model.sparse.design import Observations

STARS = Ordinal(False, levels=(-2.0, -1.0, 0.0, 0.5, 2.0), shares=(0.05, 0.15, 0.3, 0.4, 0.1))
LEVELS = torch.tensor(STARS.levels, dtype=torch.float64)
widths = st.lists(st.floats(-1, 1), min_size=3, max_size=3)


def parameters(log_noise=0.0, widths=(0.0, 0.0, 0.0)):
    values = zip(["log_noise", *STARS.widths], [log_noise, *widths], strict=True)
    return {name: torch.tensor([value], dtype=torch.float64) for name, value in values}


def test_at_the_start_a_standard_normal_gives_each_level_its_share():
    probs = STARS.distribution(torch.zeros(1).double(), **parameters()).probs
    np.testing.assert_allclose(probs[0], STARS.shares, atol=1e-9)


@given(st.floats(-3, 3), st.floats(-0.5, 1), widths)
def test_probabilities_are_a_normal_s_mass_between_rising_cuts(score, log_noise, widths):
    given = parameters(log_noise, widths)
    cuts = STARS.cuts(given)[0].numpy()
    assert (np.diff(cuts) > 0).all()
    mass = np.diff(stats.norm(score, np.exp(log_noise)).cdf([-np.inf, *cuts, np.inf]))
    levels = STARS.distribution(LEVELS.new_tensor([score]), **given)
    np.testing.assert_allclose(levels.probs[0], mass, atol=1e-9)
    np.testing.assert_allclose(levels.log_prob(LEVELS).exp(), mass, atol=1e-7)
    assert levels.mean.item() == pytest.approx(mass @ STARS.levels, abs=1e-9)


def test_a_far_level_has_a_finite_log_probability():
    found = STARS.distribution(torch.tensor([-12.0]).double(), **parameters()).log_prob(LEVELS[-1])
    assert found.item() == pytest.approx(stats.norm.logsf(12 + stats.norm.ppf(0.9)), rel=1e-6)


@pytest.mark.parametrize(("score", "level"), [(0.3, 2), (-4.0, 4), (3.0, 1)])
def test_latent_values_follow_the_truncated_normal(score, level):
    edges = np.array([-np.inf, *STARS.cuts(parameters())[0], np.inf])[level : level + 2]
    design, nobody = rich_design(1, 1, seeded(0)), torch.zeros(4000, dtype=torch.long)
    rows = Observations.of(design, nobody, nobody, LEVELS[level].float().expand(4000))
    model = Model(replace(system_of(k=1), likelihood=STARS), Priors(design, torch.ones(1) / 2, 0.5))
    target = Target(model, make_batch(design, rows, range(0)))
    values = {name: value.float()[None] for name, value in parameters().items()}
    state = State(values, torch.full((4000, 1), score))
    drawn = Latent(target, STARS)(state, Step(seeded(0)))[0].latent[:, 0]
    assert stats.kstest(drawn, stats.truncnorm(*(edges - score), loc=score).cdf).pvalue > 0.001

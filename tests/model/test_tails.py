"""The closed forms of Student's t, against SciPy's."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bpfis.model.likelihoods.normal import Normal
from bpfis.model.likelihoods.tails import DEGREES, STUDENT

T = stats.t(DEGREES)


@given(st.floats(-20, 20, width=32))
def test_the_density_and_the_distribution_function(x):
    np.testing.assert_allclose(STUDENT.log_density(torch.tensor(x)).exp(), T.pdf(x), rtol=1e-4)
    np.testing.assert_allclose(STUDENT.cdf(torch.tensor(x)), T.cdf(x), rtol=2e-4)


@given(st.floats(-12, -1e-3))
def test_the_quantile(exponent):
    p = torch.tensor([10**exponent])
    np.testing.assert_allclose(STUDENT.quantile(p), T.ppf(p.double()), rtol=1e-4, atol=1e-5)


@given(st.floats(0, 3))
def test_a_prediction_adds_a_scores_uncertainty_to_the_noise(sd):
    random, zero = np.random.default_rng(0), torch.zeros(1, 1)
    drawn = sd * random.normal(size=100_000) + random.standard_t(DEGREES, 100_000)
    found = Normal(heavy_tails=True).summary(
        zero[0], torch.tensor([sd]), {"log_noise": (zero, zero)}, 0.9
    )
    np.testing.assert_allclose(found["sd"], drawn.std(), rtol=0.01)
    assert abs((abs(drawn) < float(found["upper"])).mean() - 0.9) < 0.008

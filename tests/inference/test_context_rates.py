"""The rates of pairs with a context, against the Beta posterior."""

import pytest
import torch

from bpfis.inference.addons.context_rates import WORKING_RATE, log_likelihoods, mean_rates
from bpfis.model.priors import USED_PRIOR


@pytest.mark.parametrize(
    ("on", "off", "unseen"), [(0, 0, 50), (0, 300, 0), (3, 40, 500), (90, 10, 0)]
)
def test_sure_cells_give_the_beta_posteriors_mean_and_unseen_ones_add_nothing(on, off, unseen):
    used = torch.tensor([1.0] * on + [0.0] * off + [WORKING_RATE] * unseen)
    wanted = (USED_PRIOR[0] + on) / (sum(USED_PRIOR) + on + off)
    assert mean_rates(log_likelihoods(used).sum(0)[None]).item() == pytest.approx(wanted, rel=0.01)

"""Predictions of choices among what is offered. Each is a mean over draws of a softmax."""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.metrics import of_choices
from bpfis.analysis.tables.part_worths import interval, numbered_draws
from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import batches
from bpfis.model.likelihoods.softmax import log_chances
from bpfis.model.sparse.design import Observations


@torch.no_grad()
def chances(fit: Fit, rows: Observations) -> Iterator[Tensor]:
    """(rows, draws), some whole sets at a time."""
    posterior, draws = fit.posterior, numbered_draws(fit.posterior)
    for batch in batches(posterior, rows, len(draws)):
        assert batch.sets is not None
        score = posterior.system.score(batch, posterior.draws(batch.keys, draws))
        yield log_chances(batch.sets, score).exp().double()


def predictive(fit: Fit, rows: Observations, level: float = 0.9) -> pd.DataFrame:
    """Of each row's chance within its set: mean, sd, lower and upper."""
    parts = [torch.stack([x.mean(1), x.std(1), *interval(x, level)], 1) for x in chances(fit, rows)]
    table = torch.cat([torch.zeros(0, 4, device=fit.device), *parts]).cpu().numpy()
    return pd.DataFrame(table, columns=["mean", "sd", "lower", "upper"])


def outcomes(fit: Fit, rows: Observations) -> pd.DataFrame:
    """For each set: its user, the log probability of its choice, and whether that was likeliest."""
    assert rows.response is not None
    user, chosen = rows.user.cpu().numpy(), rows.response.cpu().numpy()
    means = torch.cat([rows.response[:0].double(), *(x.mean(1) for x in chances(fit, rows))])
    return of_choices(user, rows.sets.columns.cpu().numpy(), chosen, means.cpu().numpy())

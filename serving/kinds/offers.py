"""Fits to choices among what was offered. A prediction is a mean over draws of a softmax."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.baselines import PooledLogit
from bpfis.analysis.evaluation import slopes
from bpfis.analysis.evaluation.judges import Answers, SetJudge
from bpfis.analysis.evaluation.slopes import Case, Evidence
from bpfis.analysis.metrics import of_choices
from bpfis.analysis.tables.part_worths import PartWorths, interval, numbered_draws
from bpfis.data.encoding import Rows
from bpfis.data.encoding.tasks import ALTERNATIVE
from bpfis.data.splits import Split
from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import batches
from bpfis.model.likelihoods.softmax import log_chances
from bpfis.model.sparse.design import Observations
from bpfis.serving.kinds.kind import SUMMARY, Kind
from bpfis.serving.reasons import model_terms


class OfOffers(Kind):
    judge, baseline_name = SetJudge, "one logit for all"
    without_items = "alternatives have only attributes; use predict or shares on a table of offers"

    def expected(self, rows: Observations) -> np.ndarray:
        means = (part.mean(1) for part in chances_in_sets(self.fit, rows))
        return torch.cat([rows.user[:0].double(), *means]).cpu().numpy()

    def _predicted(
        self, table: pd.DataFrame, index: pd.Index, level: float, probabilities: bool
    ) -> pd.DataFrame:
        fit, table = self.fit, self.fit.encoding.alternatives(table)
        rows = fit.observations(encoded := fit.encoding.pairs(table))
        parts = [torch.zeros(0, len(SUMMARY), device=fit.device)]
        for drawn in chances_in_sets(fit, rows):
            parts.append(torch.stack([drawn.mean(1), drawn.std(1), *interval(drawn, level)], 1))
        known, ids = self._known(rows), self._ids(table)
        found = pd.DataFrame(torch.cat(parts).cpu().numpy(), encoded.line, SUMMARY).assign(**known)
        if fit.encoding.rules.wide and ALTERNATIVE in table:
            ids[ALTERNATIVE] = table[ALTERNATIVE].array
        # A row that is not on offer has no chance.
        absent = dict.fromkeys(found, 0.0) | dict.fromkeys(known, False)
        found = pd.DataFrame(ids).join(found).fillna(absent).astype(found.dtypes)
        # The alternatives of a wide table each have their task's place in the index.
        return found.set_axis(index if len(table) == len(index) else table.index)

    def log_densities(self, rows: Observations) -> np.ndarray:
        """One for each set."""
        assert rows.response is not None
        columns = (x.cpu().numpy() for x in (rows.user, rows.sets.columns, rows.response))
        user, choice, chosen = columns
        return of_choices(user, choice, chosen, self.expected(rows))["log_probability"].to_numpy()

    def account(self, rows: Observations, features: pd.DataFrame) -> pd.DataFrame:
        """No part of an attribute counts for everyone, so there is nothing to regroup."""
        return model_terms(self.fit, rows).drop(columns="population")

    def worths(self) -> PartWorths:
        worths = self.fit.selections().totals
        assert isinstance(worths, PartWorths)
        return worths

    def baseline(self, split: Split, train: Rows, test: Rows) -> Answers:
        chances = PooledLogit.fit(self.fit.encoding, train).chances(test)
        return Answers(predict=lambda rows: chances[rows.index])

    def slopes(self, case: Case) -> Evidence:
        return slopes.in_sets(case)

    def nothing_found(self, for_want_of_rows: str) -> str:
        return "no user clearly attends to any attribute"


@torch.no_grad()
def chances_in_sets(fit: Fit, rows: Observations) -> Iterator[Tensor]:
    """(rows, draws), some whole sets at a time."""
    posterior, draws = fit.posterior, numbered_draws(fit.posterior)
    for batch in batches(posterior, rows, len(draws)):
        assert batch.sets is not None
        score = posterior.system.score(batch, posterior.draws(batch.keys, draws))
        yield log_chances(batch.sets, score).exp().double()

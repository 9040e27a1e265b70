"""Choices among what was offered: a softmax over the rows of each set."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from bpfis.model.likelihoods.softmax import Softmax, chosen_rows, log_chances
from bpfis.model.sparse.batch import Batch
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.scoring import Values


class Logit(Softmax):
    """The multinomial logit. The alternatives are given, so it draws none."""

    feedback, observed, metric = "sets", "chosen", "log loss"
    from_means = False  # a choice is not linear in them
    exported = (
        "chosen",
        "Each row is one choice, and what is observed is the place in its set of what was chosen. "
        "`effect` is the part-worth if it is attended to, and `population` is the mean of those.",
    )
    starting_scales: ClassVar = {
        "user": (1.0, 1.0),
        "item": (0.5, 0.2),
        "side": (0.2, 0.1),
        "feature": (3.0, 0.33),
        "pair_weight": (0.3, 0),
    }

    def effect_unit(self, variance: Tensor) -> Tensor:
        """Part-worths can be huge, so their own spread may stand in."""
        return super().effect_unit(variance).maximum(2 * variance.clamp_min(0).sqrt())

    def outcomes(self, rows: Observations, counts: Tensor) -> Tensor:
        sets = rows.sets.columns
        return 1 + torch.arange(len(sets), device=sets.device) - torch.searchsorted(sets, sets)

    def alternatives(self, rows: Observations) -> int:
        return 0

    def with_alternatives(self, rows: Observations, counts: Tensor, rng: Any) -> Observations:
        return rows

    def best_constant(self, response: Tensor) -> Tensor:
        return response.new_zeros(1)

    def watched(self, batch: Batch, score: Tensor) -> Tensor:
        """Chances, on the scale of log-odds around a half. Scores have no level of their own."""
        assert batch.sets is not None
        return 4 * log_chances(batch.sets, score).exp()

    def losses(self, rows: Observations, score: Tensor, parameters: Values) -> Tensor:
        """One for each choice."""
        return -log_chances(rows.sets, score)[chosen_rows(rows)]

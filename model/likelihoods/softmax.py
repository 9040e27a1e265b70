"""Implicit feedback: each choice is a softmax over the catalogue.

A batch writes each choice set out as rows, whose response counts the times that they were chosen.
"""

from dataclasses import replace
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.likelihoods.likelihood import (
    Likelihood,
    Uncertain,
    normal_summary,
    response_of,
)
from bpfis.model.rng import seeded
from bpfis.model.sparse.alternatives import Proposal, choice_sets, few_contexts
from bpfis.model.sparse.batch import Batch, Choices
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import Sparse, like
from bpfis.model.terms.scoring import Values

# Each of a user's contexts is a choice set of its own. Where they have many, each gets fewer.
ALTERNATIVES, ALTERNATIVES_IN_CONTEXT = 512, 32


class Softmax(Likelihood):
    feedback, observed, metric = "choices", "choice", "NDCG@10"
    by_row = False
    most_step = 3.0  # a Newton step for a count can overshoot by far
    ids_absorb_features = True
    other_evidence = ("expected",)  # never choosing a common feature says much too
    exported = (
        "log_popularity",
        "Each row is one choice, among the user's own items and a fixed sample of the others; the "
        "history's weights are left out. What is observed is the log of the item's number of "
        "choices.",
    )
    # Choices are decided by taste far more than ratings are.
    starting_scales: ClassVar = {
        "user": (0.4, 1.0),
        "item": (0.5, 0.1),
        "side": (0.1, 0.1),
        "feature": (0.3, 0.1),
    }

    def observe(self, batch: Any, score: Tensor, parameters: Values, observed: bool) -> None:
        if isinstance(batch, Choices):
            normaliser = (score + batch.exposure[:, None]).logsumexp(0)
            pyro.factor("choice", score.flatten()[batch.chosen].sum() - batch.counts @ normaliser)
            return
        chosen, by_row = chosen_rows(batch), score.movedim(-1, 0)
        log_chance = (by_row + self._shift(batch, by_row)).movedim(0, -1)
        with pyro.plate("choices", len(chosen), dim=-1, device=str(score.device)):
            pyro.sample(self.observed, _Choice(batch, log_chance), obs=chosen if observed else None)

    def outcomes(self, rows: Observations, counts: Tensor) -> Tensor:
        return counts[rows.item].float().log()

    def alternatives(self, rows: Observations) -> int:
        """A sampler needs a fixed target, so they are drawn once and frozen."""
        return ALTERNATIVES if few_contexts(rows) else ALTERNATIVES_IN_CONTEXT

    def with_alternatives(self, rows: Observations, counts: Tensor, rng: Any) -> Observations:
        if not len(rows):
            nothing = torch.zeros(0, device=counts.device)
            return replace(rows, response=nothing, choice=rows.user, exposure=nothing)
        return choice_sets(rows, Proposal.by_popularity(counts), self.alternatives(rows), rng)

    def log_prob(self, batch: Batch, score: Tensor, parameters: Values) -> Tensor:
        """An alternative that was not chosen has 0."""
        return response_of(batch, score) * (score + self._shift(batch, score))

    def sample(self, batch: Batch, score: Tensor, parameters: Values, seed: int) -> Tensor:
        """(choices, ...): the row that each choice falls on."""
        log_chance = (score + self._shift(batch, score)).movedim(0, -1)
        with seeded(seed, score.device):
            return _Choice(batch, log_chance).sample().movedim(-1, 0)

    def _shift(self, batch: Batch, score: Tensor) -> Tensor:
        """What turns a score into the log-probability of the items that its row stands for."""
        assert batch.sets is not None
        exposed = score if batch.exposure is None else score + like(batch.exposure, score)
        return log_chances(batch.sets, exposed) - score

    def summary(self, mean: Tensor, sd: Tensor, parameters: Uncertain, level: float) -> Values:
        """Of the score itself."""
        return normal_summary(mean, sd, level)


def log_chances(sets: Sparse, score: Tensor) -> Tensor:
    """(rows, ...): the log of the softmax over each set. sets: (rows, sets)"""
    top = score.new_zeros(sets.width, *score.shape[1:])
    index = like(sets.columns.long(), score).expand_as(score)
    top.scatter_reduce_(0, index, score.detach(), "amax", include_self=False)
    return score - sets @ (top + (sets.T @ (score - sets @ top).exp()).log())


def chosen_rows(batch: Batch | Observations) -> Tensor:
    """(choices,): the row of each choice that was made."""
    assert batch.response is not None
    return torch.repeat_interleave(batch.response.long())


class _Choice(dist.TorchDistribution):
    """For each choice, one row of its choice set. log_chance: (..., rows)"""

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.nonnegative_integer

    def __init__(self, batch: Batch, log_chance: Tensor) -> None:
        assert batch.sets is not None
        self.log_chance, self.row_set = log_chance, batch.sets.columns.long()
        self.sets = self.row_set[chosen_rows(batch)]
        super().__init__(log_chance.shape[:-1] + self.sets.shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # Each set's probabilities add up to 1, so set n covers n to n + 1 of their running sum.
        # It is summed in whole numbers, which a GPU does deterministically.
        edges = (self.log_chance.double().exp() * 2**32).round().long().cumsum(-1).double() / 2**32
        edges = edges.expand(*sample_shape, *edges.shape).contiguous()
        spots = self.sets + torch.rand_like(
            edges[..., :1].expand(*edges.shape[:-1], len(self.sets))
        )
        first, end = (torch.searchsorted(self.row_set, self.sets, right=r) for r in (False, True))
        return torch.searchsorted(edges, spots.contiguous()).clamp(first, end - 1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_chance.gather(-1, value.expand(self.batch_shape))

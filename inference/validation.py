"""The loss on validation rows that early stopping watches."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from bpfis.inference.posterior import Posterior
from bpfis.inference.scoring import Catalogue, row_scores
from bpfis.inference.team import Team
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.sparse.design import Observations


class Validation:
    """Lower is better, so NDCG comes negated. Each worker scores its own users."""

    def __init__(self, rows: Observations, likelihood: Likelihood, team: Team, slow: bool) -> None:
        """Rows with no response are choices, and are ranked.

        A `slow` model, one that scores row by row, ranks fewer rows among fewer items.
        """
        self.likelihood = None if rows.response is None else likelihood
        limit = (200 if slow else 2000) if self.likelihood is None else 200_000
        every = -(-len(rows) * team.size // limit) or 1
        number = torch.arange(len(rows), device=rows.user.device)
        number = number if rows.choice is None else rows.sets.columns
        self.rows = rows.take((number % every == 0).nonzero()[:, 0])
        self.team, self.items = team, 500 if slow else 5000
        self.stride = 1 if self.likelihood else 3  # ranking costs a third of an epoch
        self.count = int(team.sum(rows.user.new_tensor(len(self.rows))))

    def margin(self, loss: float) -> float:
        """A bound on the standard error of NDCG, which jumps when one rank does; else 0."""
        return 0.0 if self.likelihood else (-loss * (1 + loss) / self.count) ** 0.5

    def __call__(self, posterior: Posterior) -> float:
        if self.likelihood is None:
            return self._mean(-self._gains(posterior))
        return next(self.running([posterior]))

    def running(self, posteriors: Iterable[Posterior]) -> Iterator[float]:
        """After each of some posteriors: the loss of the mean of their scores so far."""
        rows, total = self.rows, torch.zeros((), device=self.rows.user.device)
        assert self.likelihood is not None
        for count, posterior in enumerate(posteriors, 1):
            total = total + row_scores(posterior, rows)
            given = {name: loc.mean(1) for name, (loc, _) in posterior.parameters(rows).items()}
            yield self._mean(self.likelihood.losses(rows, total / count, given))

    def _mean(self, losses: Tensor) -> float:
        total, count = self.team.sum(torch.stack([losses.sum(), losses.new_tensor(len(losses))]))
        mean = float(total / count)
        return self.likelihood.mean_loss(mean) if self.likelihood else mean

    def _gains(self, posterior: Posterior) -> Tensor:
        """Each row's discounted gain at 10, among the most chosen items and those held out."""
        rows, counts = self.rows, posterior.item_counts
        popular = counts.argsort(descending=True, stable=True)[: self.items]
        items = torch.cat([popular, rows.item]).unique()
        place = torch.full_like(counts, -1).index_copy_(
            0, items, torch.arange(len(items)).to(items)
        )
        gains = [torch.zeros(0, device=items.device)]
        for span, scores in Catalogue(posterior, items).chunks(rows):
            own = scores.gather(0, place[rows.item[span]][None])
            query, seen = posterior.rows.seen(rows.user[span])
            listed = place[seen] >= 0
            scores[place[seen][listed], query[listed]] = -torch.inf
            rank = (scores >= own).sum(0).clamp_min(1)
            gains.append((rank <= 10) / torch.log2(rank + 1.0))
        return torch.cat(gains)

"""The loss on validation rows that early stopping watches."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from bpfis.inference.posterior import Catalogue, Posterior
from bpfis.inference.team import Team
from bpfis.model.design import Observations

METRICS = {"normal": "RMSE", "bernoulli": "log loss", "softmax": "NDCG@10"}


class Validation:
    """Lower is better, so NDCG comes negated. Each worker scores its own users."""

    def __init__(self, rows: Observations, likelihood: str, team: Team, slow: bool) -> None:
        """A `slow` model, one that scores row by row, ranks fewer rows among fewer items."""
        limit = (200 if slow else 2000) if likelihood == "softmax" else 200_000
        stride = -(-len(rows) * team.size // limit) or 1
        self.rows = rows.take(torch.arange(0, len(rows), stride, device=rows.user.device))
        self.likelihood, self.team, self.items = likelihood, team, 500 if slow else 5000

    def __call__(self, posterior: Posterior) -> float:
        rows = self.rows
        if self.likelihood == "softmax":
            losses = -self._gains(posterior)
        else:
            assert rows.response is not None
            score = posterior.scores(rows)
            if self.likelihood == "normal":
                losses = (score - rows.response).square()
            else:
                losses = binary_cross_entropy_with_logits(score, rows.response, reduction="none")
        total, count = self.team.sum(torch.stack([losses.sum(), losses.new_tensor(len(losses))]))
        return float((total / count) ** (0.5 if self.likelihood == "normal" else 1))

    def _gains(self, posterior: Posterior) -> Tensor:
        """Each row's discounted gain at 10, among the most chosen items and those held out."""
        rows, size = self.rows, posterior.design.items
        counts = posterior.rows.item.bincount(minlength=size)
        popular = counts.argsort(descending=True, stable=True)[: self.items]
        items = torch.cat([popular, rows.item]).unique()
        place = torch.full_like(counts, -1).index_copy_(
            0, items, torch.arange(len(items)).to(items)
        )
        gains = [torch.zeros(0, device=items.device)]
        for span, scores in Catalogue(posterior, items).chunks(rows):
            own = scores.gather(0, place[rows.item[span]][None])
            seen = posterior.seen(rows.user[span])
            listed = place[seen.columns] >= 0
            scores[place[seen.columns][listed], seen.rows[listed]] = -torch.inf
            rank = (scores >= own).sum(0).clamp_min(1)
            gains.append((rank <= 10) / torch.log2(rank + 1.0))
        return torch.cat(gains)

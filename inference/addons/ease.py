"""Item-to-item weights, which the setting `history` adds to an implicit model's scores.

This is Steck's EASE: each item's ridge regression on the others, over the user × item matrix.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import Sparse

# The closed form costs the cube of the items, so only the most chosen take part; and a
# candidate keeps only its largest weights.
MAX_ITEMS, NEIGHBOURS = 3000, 200


@dataclass(frozen=True, eq=False)
class Ease:
    items: Tensor  # (popular,) sorted item codes
    weights: Sparse  # (popular candidates, popular chosen items)
    strength: float = 1.0

    @classmethod
    def fit(cls, rows: Observations, penalty: float) -> "Ease":
        """`penalty` is the ratio of the noise's variance to the weights'."""
        counts = rows.item.bincount()
        items = counts.argsort(descending=True, stable=True)[:MAX_ITEMS]
        items = items[counts[items] > 1].sort().values
        size = len(items)
        user, item = rows.user.cpu().numpy(), rows.item.cpu().numpy()
        chosen = csr_array((np.ones(len(user), np.float32), (user, item)))
        chosen = chosen[:, items.cpu().numpy()].minimum(1)
        gram = torch.from_numpy((chosen.T @ chosen).toarray()).to(items.device, torch.float32)
        gram.diagonal().add_(penalty)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).contiguous()
        dense = inverse.div_(-inverse.diagonal().clone()[:, None]).fill_diagonal_(0)
        kept = min(NEIGHBOURS, size)
        columns = dense.abs().topk(kept, sorted=False).indices.sort().values
        starts = (torch.arange(size + 1, device=items.device) * kept).int()
        values = dense.gather(1, columns).flatten()
        return cls(items, Sparse(starts, columns.flatten().int(), values, size))

    def places(self, items: Tensor) -> Tensor:
        """Each item's place among the popular ones, or -1."""
        place = torch.searchsorted(self.items, items)
        return torch.where(torch.isin(items, self.items), place, -1)

    def chosen(self, past: Observations, users: Tensor) -> Tensor:
        """(popular, users): what each chose, among rows sorted by user."""
        user, item = past.seen(users)
        place = self.places(item)
        dense = torch.zeros(len(self.items) + 1, len(users), device=place.device)
        dense[place, user] = 1
        return dense[:-1]

    def terms(self, rows: Observations, past: Observations) -> tuple[Tensor, Tensor, Tensor]:
        """Each (row, item chosen in `past`, weight) that adds to a score."""
        parts = []
        for part in torch.arange(len(rows), device=rows.user.device).split(2048):
            users, user = rows.user[part].unique(return_inverse=True)
            weights = self.of_items(rows.item[part])
            row = weights.rows
            held = self.chosen(past, users)[weights.columns, user[row]] > 0
            parts.append(
                (part[row[held]], self.items[weights.columns[held]], weights.weights[held])
            )
        row, item, weight = (torch.cat(columns) for columns in zip(*parts, strict=True))
        return row, item, weight

    def scores(self, rows: Observations, past: Observations) -> Tensor:
        row, _, weight = self.terms(rows, past)
        return weight.new_zeros(len(rows)).index_add_(0, row, weight)

    def of_items(self, items: Tensor) -> Sparse:
        """(items, popular): the weights into each of `items`."""
        weights = self.weights.take(self.places(items))
        return replace(weights, values=weights.weights * self.strength)

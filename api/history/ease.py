"""Item-to-item weights: Steck's EASE, each item's ridge regression on the others."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.svi.team import SOLO, Team
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import Sparse, find, take

# The closed form costs the cube of the items, so only the most chosen take part; and a
# candidate keeps only its largest weights.
MAX_ITEMS, NEIGHBOURS = 3000, 200
DENSE_SHARE = 0.03


@dataclass(frozen=True, eq=False)
class Ease:
    items: Tensor  # (popular,) sorted item codes
    weights: Sparse  # (popular candidates, popular chosen items)

    def places(self, items: Tensor) -> Tensor:
        """Each item's place among the popular ones, or -1."""
        place, found = find(self.items, items)
        return torch.where(found, place, -1)

    def into(self, items: Tensor) -> Sparse:
        """(items, popular)"""
        return self.weights.take(self.places(items))

    def pull(self, chosen: Tensor, items: Tensor) -> Tensor:
        """(items, users), from what each user's choices weigh: (popular, users)."""
        if len(items) < len(self.items) // 2:
            return self.into(items) @ chosen
        if chosen.shape[1] == 1:  # it is quicker to go through the few items that they chose
            mine = chosen[:, 0].nonzero()[:, 0]
            out = self.weights.T.take(mine)
            amounts = out.weights * chosen[mine, 0].index_select(0, out.rows)
            pulled = torch.zeros_like(chosen[:, 0]).index_add_(0, out.columns, amounts)[:, None]
        else:
            pulled = self.weights @ chosen
        return take(pad(pulled, (0, 0, 1, 0)), self.places(items) + 1)


@dataclass(frozen=True, eq=False)
class Cooccurrence:
    items: Tensor  # (popular,) sorted item codes
    counts: Tensor  # (popular, popular): how many users chose both

    @classmethod
    def of(cls, rows: Observations, size: int, team: Team = SOLO) -> "Cooccurrence":
        """Over the rows of the whole team. There are `size` items."""
        counts = team.sum(rows.item.bincount(minlength=size))
        items = counts.argsort(descending=True, stable=True)[:MAX_ITEMS]
        items = items[counts[items] > 1].sort().values
        user, item = rows.user.cpu().numpy(), rows.item.cpu().numpy()
        chosen = csr_array((np.ones(len(user), np.float32), (user, item)), (user.max() + 1, size))
        chosen = chosen[:, items.cpu().numpy()].minimum(1)
        # Users with many items are quicker as dense rows.
        many = np.diff(chosen.indptr) > DENSE_SHARE * len(items)
        both = torch.from_numpy((chosen[~many].T @ chosen[~many]).toarray())
        both, chosen = both.to(items.device, torch.float32).contiguous(), chosen[many]
        for start in range(0, chosen.shape[0], MAX_ITEMS):
            dense = torch.from_numpy(chosen[start : start + MAX_ITEMS].toarray()).to(both)
            both.addmm_(dense.T, dense)
        return cls(items, team.sum(both))

    def commonest(self, count: int) -> "Cooccurrence":
        kept = self.counts.diagonal().argsort(descending=True, stable=True)[:count].sort().values
        return Cooccurrence(self.items[kept], self.counts[kept][:, kept])

    def solved(self, penalty: float, per_user: float) -> Ease:
        """The ridge penalty on an item's weights is `penalty + per_user × its users`."""
        gram, size = self.counts.clone(), len(self.items)
        gram.diagonal().mul_(1 + per_user).add_(penalty)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram)).T.contiguous()
        dense = inverse.div_(-inverse.diagonal().clone()[:, None]).fill_diagonal_(0)
        kept = min(NEIGHBOURS, size)
        columns = dense.abs().topk(kept, sorted=False).indices.sort().values
        starts = (torch.arange(size + 1, device=gram.device) * kept).int()
        values = dense.gather(1, columns).flatten().half().float()  # as a file holds them
        return Ease(self.items, Sparse(starts, columns.flatten().int(), values, size))

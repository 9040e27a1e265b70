"""Item-to-item weights: Steck's EASE, each item's ridge regression on the others.

Where the order of choices counts, an item also draws those that tend to come next.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.team import SOLO, Team
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import Sparse, find, order_by, take

# The closed form costs the cube of the items, so only the most chosen take part; and a
# candidate keeps only its largest weights.
MAX_ITEMS, NEIGHBOURS = 3000, 200
DENSE_SHARE = 0.03
FOLLOWERS = [0.5 ** (gap / 2) for gap in range(8)]
PRIOR_USERS = 10.0  # which hold a rare item's transitions near 0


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
    """Which of the popular items go together."""

    items: Tensor  # (popular,) sorted item codes
    users: Tensor  # (popular,) how many chose each
    # One of these two. The second is kept where users are few, since its solve is then quicker.
    both: Tensor | None  # (popular, popular): how many users chose both
    chosen: Tensor | None  # (users, popular)
    transitions: Tensor | None  # (popular, popular): how often the first came soon after the second

    @classmethod
    def of(
        cls, rows: Observations, size: int, team: Team = SOLO, ordered: bool = False
    ) -> "Cooccurrence":
        """Over the rows of the whole team. There are `size` items. `ordered` counts transitions."""
        counts = team.sum(rows.item.bincount(minlength=size))
        items = counts.argsort(descending=True, stable=True)[:MAX_ITEMS]
        items = items[counts[items] > 1].sort().values
        transitions = team.sum(_transitions(rows, items)) if ordered else None
        user, item = rows.user.cpu().numpy(), rows.item.cpu().numpy()
        chosen = csr_array((np.ones(len(user), np.float32), (user, item)), (user.max() + 1, size))
        chosen = chosen[:, items.cpu().numpy()].minimum(1)
        if team.size == 1 and 2 * chosen.shape[0] < len(items):
            dense = torch.from_numpy(chosen.toarray()).to(items.device, torch.float32)
            return cls(items, dense.sum(0), None, dense, transitions)
        # Users with many items are quicker as dense rows.
        many = np.diff(chosen.indptr) > DENSE_SHARE * len(items)
        both = torch.from_numpy((chosen[~many].T @ chosen[~many]).toarray(order="C"))
        both, chosen = both.to(items.device, torch.float32), chosen[many]
        for start in range(0, chosen.shape[0], MAX_ITEMS):
            dense = torch.from_numpy(chosen[start : start + MAX_ITEMS].toarray()).to(both)
            both.addmm_(dense.T, dense)
        both = team.sum(both)
        return cls(items, both.diagonal(), both, None, transitions)

    def commonest(self, count: int) -> "Cooccurrence":
        kept = self.users.argsort(descending=True, stable=True)[:count].sort().values
        both, transitions = (
            x if x is None else x[kept][:, kept] for x in (self.both, self.transitions)
        )
        chosen = None if self.chosen is None else self.chosen[:, kept]
        return Cooccurrence(self.items[kept], self.users[kept], both, chosen, transitions)

    def solved(self, penalty: float, per_user: float, transitions: float = 0.0) -> Ease:
        """The ridge penalty on an item's weights is `penalty + per_user × its users`.

        `transitions` times a cosine of how often one item follows another is added to them.
        """
        inverse, size = self._inverse(penalty + per_user * self.users), len(self.items)
        dense = inverse.div_(-inverse.diagonal().clone()[:, None])
        if transitions:
            assert self.transitions is not None
            scale = (self.users + PRIOR_USERS).rsqrt()
            dense.addcmul_(self.transitions * scale, scale[:, None], value=transitions)
        kept = min(NEIGHBOURS, size)
        columns = dense.fill_diagonal_(0).abs().topk(kept, sorted=False).indices.sort().values
        starts = (torch.arange(size + 1, device=dense.device) * kept).int()
        values = dense.gather(1, columns).flatten().half().float()  # as a file holds them
        return Ease(self.items, Sparse(starts, columns.flatten().int(), values, size))

    def _inverse(self, ridge: Tensor) -> Tensor:
        """Of the Gram matrix plus this diagonal; for few users, by Woodbury's identity."""
        if self.chosen is None:
            assert self.both is not None
            gram = self.both.clone()
            gram.diagonal().add_(ridge)
            return torch.cholesky_inverse(torch.linalg.cholesky(gram)).T.contiguous()
        scaled = self.chosen / ridge
        inner = scaled @ self.chosen.T
        inner.diagonal().add_(1)
        half = torch.linalg.solve_triangular(torch.linalg.cholesky(inner), scaled, upper=False)
        inverse = -half.T @ half
        inverse.diagonal().add_(1 / ridge)
        return inverse


def _transitions(rows: Observations, items: Tensor) -> Tensor:
    """A row shares a weight of 1 among its user's next few, the nearest first. Ties get none."""
    assert rows.time is not None
    order = order_by(rows.user, rows.time)
    user, time, (place, popular) = rows.user[order], rows.time[order], find(items, rows.item[order])
    counts = torch.zeros(len(items) ** 2, device=user.device)
    for gap, weight in enumerate(FOLLOWERS, 1):
        kept = (user[gap:] == user[:-gap]) & (time[gap:] > time[:-gap])
        keys = (place[gap:] * len(items) + place[:-gap])[kept & popular[gap:] & popular[:-gap]]
        counts.index_add_(0, keys, counts.new_full(keys.shape, weight / sum(FOLLOWERS)))
    return counts.view(len(items), len(items))

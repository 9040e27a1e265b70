"""Who rated what, summed up as a short profile of each user and item.

Which items a user chose to rate says much about their taste, whatever the ratings were, and an
item's audience says as much about it. The priors of their vectors are regressions on these.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.addons.ridge import ridge
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import Sparse

RANK = 64
COUNT_WEIGHT = 0.5  # of the log of the number of rows, beside singular vectors of length about 1


@dataclass(frozen=True, eq=False)
class Profiles:
    """A profile is the sum of some singular vectors over one's rows, and the log of their number.

    Profiles are centred on 0, which is also the profile of a user or an item with no rows.
    """

    basis: Tensor  # (items, rank) in half precision: what each item adds to a user's profile
    centre: Tensor  # (rank + 1,) the mean of users' profiles, before centring
    items: Tensor  # (items, rank + 1) in half precision

    @classmethod
    def fit(cls, rows: Observations, design: Design) -> "Profiles":
        from sklearn.utils.extmath import randomized_svd  # slow to import

        users, items = design.users, design.items
        places = rows.user.cpu().numpy(), rows.item.cpu().numpy()
        rated = csr_array((np.ones(len(rows), np.float32), places), (users, items))
        # Damped, so that the heaviest users and items do not take all the directions.
        left, right = (diags_array(np.maximum(rated.sum(axis), 1) ** -0.25) for axis in (1, 0))
        rank = max(min(RANK, *(len(np.unique(codes)) // 4 for codes in places)), 1)
        found = randomized_svd(left @ rated @ right, rank, n_iter=4, random_state=0)[2]
        basis = torch.tensor(found.T, dtype=torch.float32, device=rows.user.device).contiguous()
        by_user = Sparse.from_entries(rows.user, rows.item, None, (users, items))
        basis = _scaled(by_user, basis).half()
        of_users, centre = _centred(by_user, basis.float())
        audience = torch.linalg.qr((of_users + centre * (by_user.lengths > 0)[:, None])[:, :-1]).Q
        of_items, _ = _centred(by_user.T, _scaled(by_user.T, audience))
        # What gated features say of an item's audience is taken out. Otherwise items' vectors would
        # carry those features, and users' tastes for them would go round the gates.
        # Items count alike: weighing them by their rows predicts worse and finds no more tastes.
        known = (by_user.T.lengths[:, None] > 0).float()
        of_items -= ridge([design.item_gated], of_items, known) * known
        return cls(basis, centre, of_items.half())

    def tables(self, rows: Observations, users: int, items: int) -> dict[str, Tensor]:
        """By site, with a last row of zeros for code −1. Users' follow their present rows."""
        extra = (0, 0, 0, items + 1 - len(self.items))
        by_user = Sparse.from_entries(rows.user, rows.item, None, (users + 1, items + 1))
        of_users, _ = _centred(by_user, pad(self.basis.float(), extra), self.centre)
        return {"user": of_users, "item": pad(self.items.float(), extra)}


def _sums(rated: Sparse, basis: Tensor) -> Tensor:
    return (rated @ basis) * rated.lengths.clamp_min(1)[:, None] ** -0.5


def _scaled(rated: Sparse, basis: Tensor) -> Tensor:
    """`basis`, at the scale that gives its sums a mean squared length of 1."""
    size = _sums(rated, basis).square().sum() / rated.lengths.count_nonzero()
    return basis * size.clamp_min(1e-6).rsqrt()


def _centred(rated: Sparse, basis: Tensor, centre: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = rated.lengths[:, None]
    profiles = torch.cat([_sums(rated, basis), COUNT_WEIGHT * count.clamp_min(1).log()], 1)
    centre = profiles.sum(0) / count.count_nonzero() if centre is None else centre
    return (profiles - centre) * (count > 0), centre

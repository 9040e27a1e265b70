"""Who rated what, summed up as a short profile of each user and item.

Which items a user chose to rate says much about their taste, whatever the ratings were, and an
item's audience says as much about it. The priors of their vectors are regressions on these.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.addons.ridge import ridge
from bpfis.inference.team import SOLO, Team
from bpfis.model.rng import generator_for
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import Sparse

RANK, SPARE, ROUNDS = 64, 10, 5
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
    def fit(cls, rows: Observations, design: Design, team: Team = SOLO) -> "Profiles":
        """From the rows of the whole team."""
        by_user = Sparse.from_entries(rows.user, rows.item, None, (design.users, design.items))
        raters = team.sum(by_user.T.lengths.long())[:, None]
        users, items = team.total(int(by_user.lengths.count_nonzero())), raters.count_nonzero()
        basis = _directions(by_user, raters, max(min(RANK, users // 4, int(items) // 4), 1), team)
        size = team.sum(_sums(by_user, basis).square().sum()) / users
        basis = (basis * size.clamp_min(1e-6).rsqrt()).half()
        of_users = _profiles(_sums(by_user, basis.float()), by_user.lengths[:, None])
        centre, audience = team.sum(of_users.sum(0)) / users, of_users[:, :-1]
        audience = audience @ _axes(audience, team, -0.5)
        sums = team.sum(by_user.T @ audience) * raters.clamp_min(1) ** -0.5
        of_items = _profiles(sums * (sums.square().sum() / items).clamp_min(1e-6).rsqrt(), raters)
        known = (raters > 0).float()
        of_items = (of_items - of_items.sum(0) / items) * known
        # What gated features say of an item's audience is taken out. Otherwise items' vectors would
        # carry those features, and users' tastes for them would go round the gates.
        # Items count alike: weighing them by their rows finds more tastes, but predicts worse.
        of_items -= ridge([design.item_gated], of_items, known) * known
        return cls(basis, centre, of_items.half())

    def tables(self, rows: Observations, users: int, items: int) -> dict[str, Tensor]:
        """By site, with a last row of zeros for code −1. Users' follow their present rows."""
        extra = (0, 0, 0, items + 1 - len(self.items))
        by_user = Sparse.from_entries(rows.user, rows.item, None, (users + 1, items + 1))
        count, sums = by_user.lengths[:, None], _sums(by_user, pad(self.basis.float(), extra))
        of_users = (_profiles(sums, count) - self.centre) * (count > 0)
        return {"user": of_users, "item": pad(self.items.float(), extra)}


def _sums(rated: Sparse, basis: Tensor) -> Tensor:
    return (rated @ basis) * rated.lengths.clamp_min(1)[:, None] ** -0.5


def _profiles(sums: Tensor, count: Tensor) -> Tensor:
    return torch.cat([sums, COUNT_WEIGHT * count.clamp_min(1).log()], 1)


def _axes(table: Tensor, team: Team, power: float = 0.0) -> Tensor:
    """The principal axes of the team's rows, the longest first, times a power of their variance."""
    variance, axes = torch.linalg.eigh(team.sum(table.T @ table).double())
    scale = torch.where(variance > 1e-6 * variance[-1], variance**power, 0)
    return (axes * scale).flip(1).float()


def _directions(rated: Sparse, raters: Tensor, rank: int, team: Team) -> Tensor:
    """(items, rank): the leading right singular vectors, by subspace iteration.

    The matrix is damped, so that the heaviest users and items do not take all the directions.
    """
    left, right = (count.clamp_min(1) ** -0.25 for count in (rated.lengths[:, None], raters))
    shape, device = (rated.width, min(rank + SPARE, rated.width)), raters.device
    basis = torch.randn(shape, generator=generator_for(device, 0), device=device)
    for _ in range(ROUNDS):
        image = right * team.sum(rated.T @ (left**2 * (rated @ (right * basis))))
        basis = torch.linalg.qr(image).Q
    return basis @ _axes(left * (rated @ (right * basis)), team)[:, :rank]

"""The kernel that trades a user's bias against their sittings'."""

from dataclasses import dataclass

import torch

from bpfis.inference.mcmc.chain import Kernel, Move
from bpfis.inference.mcmc.state import State, Step
from bpfis.model.rng import normal
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.sparse.sittings import USER, WIDTHS


@dataclass(frozen=True, eq=False)
class SittingShift(Kernel):
    """An exact draw of what to add to a user's bias and take from all their sittings of one width.

    Rows pin the sum, so neither moves much given the other. The shift changes no score, and so its
    conditional is the product of the priors.
    """

    @property
    def updates(self) -> list[str]:
        return ["sitting", "user"]

    def __call__(self, state: State, step: Step) -> Move:
        target, sittings = self.target, state.values["sitting"][..., 0]
        user, spreads = state.values["user"].clone(), state.values["sitting/scale"][..., 0]
        loc, scale = (x[..., 0] for x in target.prior(state, target.system.weights["user"]))
        group = target.once("sittings' users and widths", self._groups)
        counts = group.T.lengths.view(WIDTHS, -1, 1)
        sums, shifts = (group.T @ sittings).unflatten(0, (WIDTHS, -1)), []
        for count, total, spread in zip(counts, sums, spreads, strict=False):
            precision = scale**-2 + count / spread**2
            gradient = (loc - user[..., 0]) / scale**2 + total / spread**2
            shifts.append(gradient / precision + normal(precision, step.rng) * precision.rsqrt())
            user[..., 0] += shifts[-1]
        sittings = sittings - take(torch.cat(shifts), group.columns)
        return state.moved({"user": user, "sitting": sittings[..., None]}), None

    def _groups(self) -> Sparse:
        """(sittings, widths × users)"""
        keys, users = self.target.batch.keys["sittings"], self.target.batch.keys["users"]
        group = keys % WIDTHS * len(users) + torch.searchsorted(users, keys // USER)
        return Sparse.pick(group, WIDTHS * len(users))

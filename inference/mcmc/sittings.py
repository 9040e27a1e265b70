"""The kernel that trades a user's bias against their sittings'."""

from dataclasses import dataclass

import torch

from bpfis.inference.mcmc.sampler import State, Step, Target
from bpfis.model.rng import normal
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.sparse.sittings import USER, WIDTHS


@dataclass(frozen=True, eq=False)
class SittingShift:
    """An exact draw of what to add to a user's bias and take from all their sittings of one width.

    Rows pin the sum, so neither moves much given the other. The shift changes no score, and so its
    conditional is the product of the priors.
    """

    target: Target

    def __call__(self, state: State, step: Step) -> tuple[State, None]:
        target, keys, sites = self.target, self.target.batch.keys, self.target.system.weights
        user, sitting = state.values["user"].clone(), state.values["sitting"][..., 0]
        of_users = target.priors.of_weights(sites["user"], keys["users"], state.values)
        of_sittings = target.priors.of_weights(sites["sitting"], keys["sittings"], state.values)
        loc, scale, spread = (part[..., 0] for part in (*of_users, of_sittings[1]))
        owner = target.once("sittings' users", self._owners)
        for width in range(len(state.values["sitting/scale"])):
            mine = (keys["sittings"] % WIDTHS == width)[:, None]
            precision = scale**-2 + owner.T @ (mine / spread**2)
            gradient = (loc - user[..., 0]) / scale**2 + owner.T @ (mine * sitting / spread**2)
            shift = gradient / precision + normal(precision, step.rng) * precision.rsqrt()
            user[..., 0] += shift
            sitting = sitting - mine * (owner @ shift)
        return state.moved({"user": user, "sitting": sitting[..., None]}), None

    def _owners(self) -> Sparse:
        keys = self.target.batch.keys
        user = torch.searchsorted(keys["users"], keys["sittings"] // USER)
        return Sparse.pick(user, len(keys["users"]))

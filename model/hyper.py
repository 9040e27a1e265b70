"""The parameters of the priors and of the likelihood."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.model.design import Design
from bpfis.model.structure import Structure

# Of a first-order weight and of an embedding. A fit learns them, but for the product of the
# users' and the items', which it changes only slowly.
STARTING_SCALES = {
    "user": (0.4, 0.4),
    "item": (0.35, 0.14),
    "side": (0.1, 0.05),
    "feature": (0.3, 0.2),
    "triple": (0.2, 0.2),
    "user_noise": (0.2, 0.2),
}
# Choices are decided by taste far more than ratings are.
CHOICE_SCALES = {"user": (0.4, 1.0), "item": (0.5, 0.1), "side": (0.1, 0.1), "feature": (0.3, 0.1)}


@dataclass(eq=False)
class Hyper:
    offset: Tensor  # ()
    log_noise: Tensor  # ()
    loc: dict[str, Tensor]  # site: (fields, width)
    scale: dict[str, Tensor]  # site: (fields, width)
    gate_rate: Tensor  # (groups, features), or (1, 1) when one rate serves all
    coin_rate: dict[int, Tensor]  # order: (1,), or (features²,) by pair
    group_share: Tensor  # (groups,)
    membership: Tensor  # (users, groups); it has no rows when there is one group

    @classmethod
    def start(
        cls, structure: Structure, design: Design, pi1: Tensor, pi2: float, groups: int = 1
    ) -> "Hyper":
        """Where a fit begins, for a response of unit scale. pi1: (1,) or (features,)."""
        device = design.device
        starting = STARTING_SCALES | (CHOICE_SCALES if structure.likelihood == "softmax" else {})
        loc, scale = {}, {}
        for name, site in structure.sites.items():
            if site.width:
                field = _field(design, site.space)
                weight, embedding = starting.get(name, (0.1, 0.1))
                fields = int(field.max()) + 1 if field is not None and len(field) else 1
                loc[name] = torch.zeros(fields, site.width, device=device)
                scale[name] = torch.full_like(loc[name], embedding)
                if name != "triple":
                    scale[name][:, 0] = weight
        share = torch.full((groups,), 1 / groups, device=device)
        rate = pi1.to(device).expand(groups, design.features if groups > 1 else -1)
        return cls(
            torch.zeros((), device=device),
            torch.zeros((), device=device),
            loc,
            scale,
            rate.clone(),
            {order: torch.full((1,), pi2, device=device) for order in structure.orders},
            share,
            share.repeat(design.users if groups > 1 else 0, 1),
        )

    @property
    def groups(self) -> int:
        return len(self.group_share)

    def slab(self, design: Design, site: str, space: str, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The prior mean and scale of some rows of a table; they broadcast to (keys, width)."""
        field = _field(design, space)
        if field is None:
            return self.loc[site], self.scale[site]
        of_keys = field.index_select(0, keys)
        return self.loc[site].index_select(0, of_keys), self.scale[site].index_select(0, of_keys)

    def members(self, design: Design, users: Tensor, *, prior: bool = False) -> Tensor:
        """(users, groups): the probability of each group, before or after seeing the rows."""
        members = self.group_share.expand(len(users), -1)
        if design.segment is not None:
            segment = torch.where(users < 0, -1, design.segment[users])[:, None]
            known = segment == torch.arange(self.groups, device=users.device)
            members = torch.where(segment < 0, members, known.float())
        if prior or not len(self.membership):
            return members
        fitted = (users >= 0) & (users < len(self.membership))
        return torch.where(fitted[:, None], self.membership[users * fitted], members)

    def rate(self, design: Design, site: str, keys: Tensor) -> Tensor:
        """The prior probability of some gates or coins; it broadcasts to (keys,)."""
        if site != "gate":
            rate = self.coin_rate[int(site[-1])]
            return rate if len(rate) == 1 else rate[keys % len(rate)]
        if self.gate_rate.numel() == 1:
            return self.gate_rate[0]
        of_groups = self.gate_rate.T[keys % design.features]
        if self.groups == 1:
            return of_groups[:, 0]
        return (of_groups * self.members(design, keys // design.features)).sum(1)


def _field(design: Design, space: str) -> Tensor | None:
    return {"feature": design.gated_field, "side": design.side_field}.get(space)


def fields_of(design: Design, space: str, keys: Tensor) -> Tensor:
    """The field of each key. Only features have more than one."""
    field = _field(design, space)
    return torch.zeros_like(keys) if field is None else field[keys]


def logit(rate: Tensor) -> Tensor:
    """Finite even for a rate of 0 or 1."""
    return rate.logit(eps=1e-7)

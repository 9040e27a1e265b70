"""Learning how large each table's weights are, by stretching a table and its prior together.

EM finds a prior's scale slowly when most rows are weakly informed, since those rows only echo
the prior. A stretch leaves the KL as it is and moves every row at once (parameter expansion).
"""

import torch
from torch import Tensor

from bpfis.inference.blocks import Place
from bpfis.inference.guide import Guide
from bpfis.inference.optimizer import RowAdam
from bpfis.inference.team import Team


class Stretch:
    def __init__(self, guide: Guide) -> None:
        self.guide = guide
        self.pulls: dict[str, Tensor] = {}  # site: the ELBO's slope in each column's log-stretch

    def note(self, name: str, gradient: Tensor, place: Place, kl_weight: float) -> None:
        """Add one block's part, from the gradient in the table's rows."""
        guide, space = self.guide, self.guide.sites[name].space
        loc, log_scale = place.of(guide.tables[name]).unbind(1)
        keys = place.of(guide.keys[space])
        mean, scale = guide.model.hyper.slab(guide.model.design, name, space, keys)
        # The gradient includes the KL's, which a stretch of the prior cancels.
        of_kl = ((loc - mean).mul_(loc) + (2 * log_scale).exp_()).div_(scale**2).sub_(1)
        share = place.share[:, None] if isinstance(place.share, Tensor) else place.share
        pull = of_kl.mul_(kl_weight * share).addcmul_(gradient[:, 0], loc).add_(gradient[:, 1])
        self.pulls[name] = pull.sum(0) + self.pulls.get(name, 0)

    def apply(self, optimizer: RowAdam, rate: float, team: Team) -> None:
        """Take one step along what has been noted."""
        guide, hyper = self.guide, self.guide.model.hyper
        pulls = {name: team.sum(pull) for name, pull in self.pulls.items()}
        self.pulls = {}
        if "user" in pulls and "item" in pulls:
            # Mean-field would shrink user × item to nothing, and predict worse for it. So the
            # users' embeddings may grow only as the items' shrink.
            balance = pulls["user"][1:] - pulls["item"][1:]
            pulls["user"][1:], pulls["item"][1:] = balance, -balance
        for name, pull in pulls.items():
            first = 0 if name == "triple" else 1
            pull[first:] = pull[first:].sum()
            step = torch.zeros_like(pull)
            optimizer.ascend(f"stretch/{name}", step, pull, rate)
            guide.tables[name][:, 0] *= step.exp()
            guide.tables[name][:, 1] += step
            hyper.loc[name], hyper.scale[name] = (
                part[name] * step.exp() for part in (hyper.loc, hyper.scale)
            )

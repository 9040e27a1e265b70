"""Closed-form updates of the priors, between epochs of SVI."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bpfis.inference import noise
from bpfis.inference.guide import Guide
from bpfis.inference.team import Team
from bpfis.model.hyper import fields_of, logit
from bpfis.model.matrix import Sparse
from bpfis.model.priors import RATE_STRENGTH

# A field's prior is pulled towards Normal(0, GUESS) as if by this many more features, which
# keeps a field with one feature from fitting its prior to itself.
PSEUDO_FEATURES, GUESS = 2.0, 0.1


@dataclass(frozen=True, eq=False)
class Rates:
    """The Beta priors of the selection rates, and which of them are learned."""

    pi1: Tensor  # (1,) or (features,): the priors' means
    pi2: float
    learn: str | None = None  # "overall" or "feature"

    def pseudo_counts(self, site: str) -> tuple[Tensor, Tensor]:
        mean = self.pi1 if site == "gate" else torch.full_like(self.pi1[:1], self.pi2)
        return RATE_STRENGTH * mean, RATE_STRENGTH * (1 - mean)

    def slots(self, site: str, features: int) -> int:
        """How many rates a site has. A key's rate is number `key % slots`."""
        if site == "gate" and len(self.pi1) > 1:
            return features
        if self.learn != "feature" or site == "coin3":
            return 1
        return max(features, 1) ** (1 if site == "gate" else 2)


def update_slabs(guide: Guide, private: set[str], team: Team) -> None:
    """Set each field's prior to the mean and spread of its weights under the guide."""
    model = guide.model
    for name, site in guide.sites.items():
        if not site.width:
            continue
        loc, log_scale = guide.tables[name].unbind(1)
        field = fields_of(model.design, site.space, guide.keys[site.space])
        moments = torch.stack([torch.ones_like(loc), loc, loc**2 + (2 * log_scale).exp()], 1)
        fields = len(model.hyper.loc[name])
        sums = (
            moments.sum(0, keepdim=True) if fields == 1 else Sparse.pick(field, fields).T @ moments
        )
        count, total, squares = (team.sum(sums) if site.space in private else sums).unbind(1)
        count = count + PSEUDO_FEATURES
        mean = total / count
        variance = (squares + PSEUDO_FEATURES * GUESS**2) / count - mean**2
        # One scale serves a whole embedding: a scale for each dimension lets mean-field prune
        # most of them.
        first = 0 if name == "triple" else 1
        variance[:, first:] = variance[:, first:].mean(1, keepdim=True)
        model.hyper.loc[name], model.hyper.scale[name] = mean, variance.clamp_min(1e-8).sqrt()


def update_rates(guide: Guide, rates: Rates, private: set[str], team: Team) -> None:
    """A few steps of EM on the rates, holding each selection's evidence as it is."""
    hyper = guide.model.hyper
    for name, site in guide.sites.items():
        if site.width or (name == "gate" and hyper.groups > 1):
            continue
        slots = rates.slots(name, guide.model.design.features)
        slot, evidence = guide.keys[site.space] % slots, guide.tables[name]
        rate = hyper.gate_rate[0] if name == "gate" else hyper.coin_rate[int(name[-1])]
        rate = rate.expand(slots)
        on, off = rates.pseudo_counts(name)
        for _ in range(3):
            probability = (evidence + logit(rate)[slot]).sigmoid()
            sums = torch.stack([slot.bincount(probability, slots), slot.bincount(None, slots)])
            selected, count = (team.sum(sums) if site.space in private else sums).float()
            rate = (selected + on) / (count + on + off)
        if name == "gate":
            hyper.gate_rate = rate[None]
        else:
            hyper.coin_rate[int(name[-1])] = rate


def group_evidence(evidence: Tensor, rate: Tensor) -> Tensor:
    """log p(rows | group) for a cell, up to a constant, with its gate summed out."""
    log_odds = logit(rate)
    return torch.logaddexp(logsigmoid(log_odds) + evidence, logsigmoid(-log_odds))


def update_groups(
    guide: Guide, rates: Rates, team: Team, generator: torch.Generator, restart: bool
) -> None:
    """EM for the mixture of users. With `restart`, take the best of several random starts."""
    hyper, design = guide.model.hyper, guide.model.design
    cells, evidence = guide.keys["cell"], guide.tables["gate"][:, None]
    users, user = (cells // design.features).unique(return_inverse=True)
    of_user = Sparse.pick(user, len(users))
    of_feature = Sparse.pick(cells % design.features, design.features)
    on, off = rates.pseudo_counts("gate")

    def improve(rate: Tensor, steps: int) -> tuple[float, Tensor, Tensor]:
        allowed = hyper.members(design, users, prior=True).log()
        for _ in range(steps):
            of_cells = of_feature @ rate.T
            joint = allowed + of_user.T @ group_evidence(evidence, of_cells)
            members = joint.softmax(1)
            weight = of_user @ members
            selected = team.sum(of_feature.T @ (weight * (evidence + logit(of_cells)).sigmoid()))
            rate = (selected.T + on) / (team.sum(of_feature.T @ weight).T + on + off)
        return float(team.sum(joint.logsumexp(1).sum())), rate, members

    starts = [hyper.gate_rate]
    if restart:
        starts += [0.25 + 0.5 * noise.uniform(hyper.gate_rate, generator) for _ in range(8)]
    results = [improve(start, 20 if restart else 2) for start in starts]
    _, hyper.gate_rate, members = max(results, key=lambda result: result[0])
    sizes = team.sum(members.sum(0)) + 1
    hyper.group_share = sizes / sizes.sum()
    fitted = team.sum(torch.zeros_like(hyper.membership).index_copy_(0, users, members))
    everyone = torch.arange(len(fitted), device=users.device)
    unseen = fitted.sum(1, keepdim=True) == 0
    hyper.membership = torch.where(unseen, hyper.members(design, everyone, prior=True), fitted)

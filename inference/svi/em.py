"""Closed-form updates of the hyperparameters, between epochs of SVI.

Each is set to its posterior mean under the priors that Gibbs draws it from.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bpfis.inference.svi.guide import Guide
from bpfis.inference.team import Team
from bpfis.model.priors import ScalePrior, logit, normal_gamma, slope_posterior, slope_precision
from bpfis.model.rng import uniform
from bpfis.model.sparse.matrix import Sparse, sums_by
from bpfis.model.terms.scoring import USED, Values
from bpfis.model.terms.term import Site


def update_scales(guide: Guide, private: set[str], team: Team) -> None:
    """Set each field's prior to the mean and spread of its weights under the guide."""
    hyper = guide.hyper
    for name, site in guide.sites.items():
        if site.width and name not in guide.model.system.slab.fixed:
            loc, log_scale = guide.tables[name].unbind(1)
            if f"{name}/slope" in hyper:
                hyper |= _slopes(guide, site, team if site.space in private else Team())
                loc = loc - guide.model.priors.of_profiles(site, guide.keys[site.space], hyper)
            moments = torch.stack([torch.ones_like(loc), loc, loc**2 + (2 * log_scale).exp()], 1)
            if switch := guide.model.system.switches.get(name):  # the guide is of those that are on
                moments = moments * guide.probability(switch)[:, None, None]
            keys, fields = guide.keys[site.space], len(hyper[f"{name}/loc"])
            sums = guide.model.priors.field_sums(site, keys, moments, fields)
            sums = team.sum(sums) if site.space in private else sums
            count, total, squares = sums.unbind(1)
            if site.floor:
                hyper[f"{name}/scale"] = _taste_scales(guide, site, count, squares)
                continue
            centred = name in guide.model.system.slab.centred
            hyper[f"{name}/loc"], _, shape, rate = normal_gamma(count, total, squares, centred)
            variance = rate / shape
            # One scale serves a whole embedding: with one for each dimension, mean-field prunes
            # most of them.
            embedding = variance[:, int(site.scalar) :]
            embedding.copy_(embedding.mean(1, keepdim=True))
            hyper[f"{name}/scale"] = variance.sqrt()


def _slopes(guide: Guide, site: Site, team: Team) -> Values:
    """The regression of a table's means on who rated what."""
    means, keys = guide.tables[site.name][:, 0], guide.keys[site.space]
    evidence = team.sum(guide.model.priors.slope_evidence(site, keys, means, guide.hyper))
    axes, mean, variance = slope_posterior(site, evidence, guide.hyper)
    shape, rate = slope_precision(mean.square() + variance)
    return {f"{site.name}/slope": axes @ mean, f"{site.name}/slope_scale": (rate / shape).sqrt()}


def _taste_scales(guide: Guide, site: Site, count: Tensor, squares: Tensor) -> Tensor:
    floor, centre, strength = ScalePrior.of(guide.model.system, site)
    column = Sparse.pick(*guide.model.priors.columns(site))
    variance = (column.T @ squares + strength * centre**2) / (column.T @ count + strength)
    if site.space != "cells":  # those with a context: the guide turns on only the largest
        variance[1:] = centre**2
    return column @ variance.sqrt().clamp_min(floor)


def update_rates(guide: Guide, private: set[str], team: Team, resumed: bool) -> None:
    """A few steps of EM on the rates, holding each selection's evidence as it is.

    A `resumed` fit keeps those of pairs' use, since chains may have set them.
    """
    priors = guide.model.priors
    for name, site in guide.sites.items():
        if site.width or not priors.learns(name) or (name == "gate" and priors.groups > 1):
            continue
        if resumed and name in USED.values():
            continue
        slots = priors.slots(name)
        slot, evidence = priors.slot(name, guide.keys[site.space]), guide.tables[name]
        rate = guide.hyper[f"{name}/rate"].flatten().expand(slots)
        for _ in range(3):
            probability = (evidence + logit(rate)[slot]).sigmoid()
            sums = torch.stack([sums_by(slot, probability, slots), slot.bincount(None, slots)])
            sums = (team.sum(sums) if site.space in private else sums).float()
            on, off = priors.rate_posterior(name, *sums)
            rate = on / (on + off)
        rate = priors.held(name, rate)
        guide.hyper[f"{name}/rate"] = rate[:, None] if name == "gate" else rate


def group_evidence(evidence: Tensor, rate: Tensor) -> Tensor:
    """log p(rows | group) for a cell, up to a constant, with its gate summed out."""
    log_odds = logit(rate)
    return torch.logaddexp(logsigmoid(log_odds) + evidence, logsigmoid(-log_odds))


def update_groups(guide: Guide, team: Team, rng: torch.Generator, restart: bool) -> None:
    """EM for the mixture of users. With `restart`, take the best of several random starts."""
    hyper, priors, features = guide.hyper, guide.model.priors, guide.model.design.features
    cells, evidence = guide.keys["cells"], guide.tables["gate"][:, None]
    users, user = (cells // features).unique(return_inverse=True)
    of_user, of_feature = Sparse.pick(user, len(users)), Sparse.pick(cells % features, features)
    allowed = priors.group_prior(users, hyper).log()

    def improve(rate: Tensor, steps: int) -> tuple[float, Tensor, Tensor]:
        for _ in range(steps):
            of_cells = of_feature @ rate
            joint = allowed + of_user.T @ group_evidence(evidence, of_cells)
            members = joint.softmax(1)
            weight = of_user @ members
            selected = team.sum(of_feature.T @ (weight * (evidence + logit(of_cells)).sigmoid()))
            on, off = priors.rate_posterior("gate", selected, team.sum(of_feature.T @ weight))
            rate = on / (on + off)
        return float(team.sum(joint.logsumexp(1).sum())), rate, members

    starts = [hyper["gate/rate"]]
    starts += [0.25 + 0.5 * uniform(starts[0], rng) for _ in range(8 * restart)]
    results = [improve(start, 60 if restart else 2) for start in starts]
    _, hyper["gate/rate"], members = max(results, key=lambda result: result[0])
    sizes = team.sum(members.sum(0, keepdim=True)) + 1
    hyper["group_share"] = sizes / sizes.sum()
    fitted = torch.zeros_like(hyper["membership"]).index_copy_(0, users, members)
    fitted = fitted if team.sharded else team.sum(fitted)
    prior = priors.group_prior(torch.arange(len(fitted), device=users.device), hyper)
    hyper["membership"] = torch.where(fitted.sum(1, keepdim=True) == 0, prior, fitted)

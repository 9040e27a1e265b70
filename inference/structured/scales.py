"""The scales of weights' priors, by MacKay's update under the priors that chains give them.

EM is slow here, because most weights only echo their prior. This update counts each weight only as
far as rows have informed it.
"""

import torch
from torch import Tensor

from bpfis.inference.structured import rates
from bpfis.model.generative import Model
from bpfis.model.priors import MEAN_STRENGTH, RATE, SHAPE, SHRUNK_RATE, ScalePrior
from bpfis.model.sparse.matrix import like, sums_by, take
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site

# The part of the way that a step takes a scale; and a rate or an embedding's scale, which would
# otherwise swing. No step aims further down than the factor; nor further up, for an embedding.
SPEED, SLOW_SPEED, MOST_CHANGE = 0.6, 0.3, 2**0.5
# Where tastes leave no rating in doubt, their scale would grow without end.
LARGEST_TASTE = 3.0


def moments(deviation: Tensor, learned: Tensor) -> Tensor:
    """(keys, 4, width), from the means less the prior's, and 1 − variance / the prior's."""
    return torch.stack([torch.ones_like(deviation), deviation, deviation**2, learned], 1)


def towards(old: Tensor, sums: Tensor, scalar: bool, rate: float) -> Tensor:
    """old: (fields, width); sums: (fields, 4, width), of `moments`.

    One scale serves a whole embedding. With one for each dimension, most would be pruned.
    """
    squares, learned, vector = sums[:, 2].clone(), sums[:, 3].clamp_min(0), slice(scalar, None)
    for part in (squares, learned):
        part[:, vector] = part[:, vector].mean(1, keepdim=True)
    change = ((squares + 2 * rate) / (learned + 2 * SHAPE)).sqrt() / old
    change[:, vector].clamp_(1 / MOST_CHANGE, MOST_CHANGE).pow_(SLOW_SPEED)
    change[:, : int(scalar)].clamp_(min=1 / MOST_CHANGE).pow_(SPEED)
    return old * change


def of_weights(model: Model, site: Site, sums: Tensor, hyper: Values) -> Values:
    """One site's prior, a step further on."""
    name, system = site.name, model.system
    loc, scale = hyper[f"{name}/loc"], hyper[f"{name}/scale"]
    if site.floor:
        floor, centre, strength = ScalePrior.of(system, site)
        column, count = model.priors.columns(site)
        squares, seen = (sums_by(column, sums[:, n, 0], count) for n in (2, 3))
        new = take(((squares + strength * centre**2) / (seen + strength)).sqrt(), column)
        if site.space != "cells" and system.selects and system.slab.sparse:
            # Sets that are faintly on would stand in for features, and raise it without end.
            new[:] = centre
        most = max(LARGEST_TASTE * system.likelihood.floor_unit, floor)
        return {f"{name}/scale": scale.lerp(new[:, None], SPEED).clamp(floor, most)}
    new = towards(scale, sums, site.scalar, SHRUNK_RATE if name in system.slab.shrunk else RATE)
    if name == "user":  # only its product with the scale of items' embeddings can be learned
        new[:, 1:] = scale[:, 1:]
    if name not in system.slab.centred:
        loc = loc + (sums[:, 1] - MEAN_STRENGTH * loc) / (sums[:, 0] + MEAN_STRENGTH)
    return {f"{name}/loc": loc, f"{name}/scale": new}


def of_users(model: Model, sums: Values, hyper: Values, speed: float = SLOW_SPEED) -> Values:
    """The priors of users' own sites, a step further on. `sums` are of `messages.of_priors`."""
    found: Values = {}
    for name, total in sums.items():
        if name in model.system.weights:
            found |= of_weights(model, model.system.weights[name], total, hyper)
        else:
            old, new = hyper[f"{name}/rate"], rates.learned(model.priors, name, total)
            found[f"{name}/rate"] = model.priors.held(name, old.lerp(like(new, old), speed))
    return found

"""The structured guide as a Pyro program, for the model in `model/default.py` and its kin."""

import math
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.inference.posterior import Draws, Posterior
from bpfis.inference.structured.alone import Alone
from bpfis.inference.structured.users import UserStep
from bpfis.inference.svi.elbo import UNCHECKED, Weights
from bpfis.model.cells import Plates
from bpfis.model.process import own_pyro
from bpfis.model.rng import normal
from bpfis.model.selection import RelaxedSelection
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import Values


def guide(step: UserStep, hyper: Values, tables: Values, rng: torch.Generator) -> Values:
    """Draw every site for a step's users. It returns them, with a dimension of one chain.

    `hyper` is stacked. `tables` has the batch's rows of the shared tables, as a `Guide` holds them.
    """
    system, plate = step.system, Plates(step.batch.keys, {})

    def sample(name: str, given: Any) -> Tensor:
        """A step's tensors have a dimension of chains, and Pyro's sites do not."""
        if isinstance(given, RelaxedSelection):
            given = RelaxedSelection(given.logits[:, 0], given.temperature, rng)
        elif isinstance(given, Weights):
            given = Weights(given.loc[:, 0], given.log_scale[:, 0], rng)
        with plate(system.sites[name].space):
            return pyro.sample(name, given)[:, None]

    # What users share is independent, and so are their gates. Pairs follow the gates.
    shared = {n: sample(n, Weights(x[:, :1], x[:, 1:], rng)) for n, x in tables.items()}
    with plate("shared"):
        for name in system.points:
            pyro.sample(name, dist.Delta(hyper[name][:, 0]))
    drawn = step.draw(hyper | shared, rng, sample)

    # Given those, a user's weights are one multivariate Normal. They share out its density.
    values, found = drawn.scope.values, step.rows.conditional(*drawn[:3], rng)
    (mean, root, _, _), unit = found.weights, values["user/scale"]
    noise, width = normal(mean, rng), unit.shape[2]
    joint, spread = mean + (noise[:, :, None] @ root)[:, :, 0], root.diagonal(0, 2, 3)
    density = -(noise**2 + math.log(2 * math.pi)) / 2 - spread.log()

    def put(name: str, standard: Tensor, scale: Tensor, height: Tensor) -> None:
        value, height = (values[name] + scale * standard)[:, 0], (height - scale.log()).sum((1, 2))
        values[name] = sample(name, dist.Delta(value, height, event_dim=1))

    put("user", joint[..., :width], unit, density[..., :width])
    # A weight that is not held has a Normal of its own, which is its prior while it is off.
    held, free, sd = found.slot >= 0, normal(drawn.on, rng), found.cells.kept.sqrt()
    spot = step.rows.layout.owner * mean.shape[2] + found.slot[:, 0].clamp_min(0)
    apart = (
        found.on * drawn.scale * found.cells.slope + sd * free,
        -(free**2 + math.log(2 * math.pi)) / 2 - sd.log(),
    )
    standard, height = (
        torch.where(held, take(x.flatten(), spot)[:, None], other)
        for x, other in zip((joint, density), apart, strict=True)
    )
    each = (x[..., None].split(step.sizes) for x in (standard, drawn.scale, height))
    for order, *parts in zip(step.orders, *each, strict=True):
        if name := step.own.get(CELLS[order], ""):
            put(name, *parts)
    return values


def drawn_users(posterior: Posterior, users: Tensor, count: int, number: int = 0) -> Draws:
    """Draws of some users' variables with the shared weights, from steps that go on between them.

    An own weight is as it would be were its cell on.
    """
    alone, states = Alone(posterior, users, True, number, chains=1).warmed(), list[Values]()
    step, keys = alone.step, alone.step.batch.keys
    shared = {space: keys[space] for space in keys if space in posterior.keys}
    marginals = {
        n: x for n, x in posterior.marginals(shared).items() if not step.system.sites[n].personal
    }
    tables = {name: torch.cat([mean, sd.log()], 1) for name, (mean, sd) in marginals.items()}  # type: ignore[union-attr]
    for _ in range(count):
        outcome = alone()
        with own_pyro(), pyro.settings.context(**UNCHECKED), torch.no_grad():
            values = guide(step, posterior.stacked_hyper, tables, alone.rng)
        scope, (_, effect, variance) = step.system.scope(step.batch, values), outcome.judged
        were_on = (effect + variance.sqrt() * normal(effect, alone.rng)).split(step.sizes)
        for order, effect in zip(step.orders, were_on, strict=True):
            if (name := step.own.get(CELLS[order])) and step.system.selects:
                change = (effect - effects(step.system.terms, scope, order)[0]) * (
                    1 - scope.selection(order)
                )
                values[name] = values[name] + change[..., None]
        states.append({name: x[:, 0] for name, x in values.items()})
    return Draws.of(
        replace(posterior.model, system=step.system),
        keys,
        posterior.rows,
        posterior.seed + number,
        states,
        1,
    )

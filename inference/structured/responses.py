"""What rows with responses say of their users: ratings, clicks, or a likelihood of your own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpfis.inference.nesting import nested, under
from bpfis.inference.structured.conditional import Conditional, given_rows
from bpfis.inference.structured.layout import RowLayout
from bpfis.inference.structured.sittings import Nest
from bpfis.inference.structured.surrogate import Linearised, Surrogate, linearised
from bpfis.model.generative import Model
from bpfis.model.likelihoods.normal import LEAST_LOG_NOISE
from bpfis.model.sparse.batch import Batch
from bpfis.model.terms.scoring import Scope, Values

# The most cells in one user's matrix. The room for them grows in steps of the second.
MOST_HELD, ROOM_STEP = 240, 4
# What one row says of the log of its noise, at most: a Normal's Fisher information.
NOISE_INFORMATION = 2.0
# The first step pulls a score by at most this, in the units of `Likelihood.floor_unit`. It doubles.
FIRST_REACH = 2.0


class Apart(NamedTuple):
    """A Normal for each of users' weights that stays out of their matrices: (keys, chains, 1)."""

    mean: Tensor
    sd: Tensor
    learned: Tensor  # the share of its prior's variance that rows have taken away


class Responses:
    """It holds each row's surrogate, and the guide of sittings and of users' noise."""

    def __init__(self, model: Model, batch: Batch, start: Values) -> None:
        """`start` has every site's mean."""
        self.model, self.batch, self.layout = model, batch, RowLayout(batch)
        self.support = self.layout.cells.lengths  # the rows of each cell
        self.apart, self.steps = dict[str, Apart](), 0
        for name in (x for x in ("sitting", "user_noise") if x in model.system.weights):
            self.apart[name] = Apart(start[name], *[torch.zeros_like(start[name])] * 2)
        sittings = model.design.sittings
        self.nest = sittings and Nest(batch, len(sittings.seconds))
        score = model.system.score(batch, start)
        self.surrogate = self._linearised(start, score, torch.full_like(score, 0.1)).surrogate
        self.make_room(self.layout.bounds.diff(dim=0).max().clamp(max=4 * ROOM_STEP))

    def make_room(self, wanted: Tensor) -> None:
        """For so many cells of each user. The host waits here, and so not within a step."""
        self.room = min(int(wanted) // ROOM_STEP * ROOM_STEP + ROOM_STEP, MOST_HELD)

    def conditional(self, scope: Scope, on: Tensor, scale: Tensor, rng: Any) -> Conditional:
        """`scope` has users' weights at their priors' means. It leaves its `RowFit` in `fit`."""
        system, (precision, shift) = self.model.system, self.surrogate
        score = system.score(self.batch, scope.values, scope.memo)
        slopes = [torch.ones_like(score)[..., None]]
        if partners := system.partners(system.weights["user"], "users"):
            slopes.append(scope.vector(partners))
        given = torch.cat(slopes, 2).mul_(scope.values["user/scale"]), shift / precision - score
        found, fit = given_rows(self.layout, *given, precision, on, scale, self.room)
        self.score, self.fit = score + fit.change, fit
        return found

    def follow(self, values: Values, found: Conditional, size: float) -> Linearised:
        """Move towards the last `conditional`, whose sites had these values."""
        fit, precision = self.fit, self.surrogate.precision
        if self.nest:
            unit, scales = values["user/scale"][..., 0], values["sitting/scale"][..., 0]
            lacking = self.batch.entries("sittings") @ values["sitting"][..., 0]
            lacking = lacking + self.layout.user @ (found.weights.mean[..., 0] * unit)
            residual, prior = fit.slope / precision + lacking, scales[self.nest.width] ** 2
            mean, variance, whole = self.nest.solved(residual, precision, unit, scales)
            self._move("sitting", mean, (whole + 1 / prior).rsqrt(), 1 - variance / prior, size)
        self.steps += 1
        new = self._linearised(values, self.score, fit.variance)
        self.surrogate = self.surrogate.towards(new.surrogate, size)
        if "user_noise" in self.apart:
            users, drawn = self.layout.user.T, values["user_noise"][..., 0]
            loc, scale = (values[f"user_noise/{part}"][..., 0] for part in ("loc", "scale"))
            seen = NOISE_INFORMATION * users.lengths[:, None]
            gradient = users @ new.gradients["log_noise"] + (loc - drawn) / scale**2
            variance = 1 / (seen + scale**-2)
            mean = drawn + (gradient * variance).clamp(-1, 1)
            mean = mean.maximum(LEAST_LOG_NOISE - values["log_noise"])
            self._move("user_noise", mean, variance.sqrt(), seen * variance, size)
        return new

    def _move(self, name: str, mean: Tensor, sd: Tensor, learned: Tensor, size: float) -> None:
        moved = self.apart[name].mean.lerp(mean[..., None], size)
        self.apart[name] = Apart(moved, *(x[..., None].expand_as(moved) for x in (sd, learned)))

    def _linearised(self, values: Values, mean: Tensor, variance: Tensor) -> Linearised:
        likelihood, response = self.model.system.likelihood, self.batch.response
        assert response is not None
        # A slab with long tails would not stop a weight from following a surrogate far too far.
        doublings = 0 if self.model.system.slab.own else min(self.steps, 30)
        reach = FIRST_REACH * likelihood.floor_unit * 2.0**doublings
        parameters = likelihood.parameters(self.batch, values)
        return linearised(likelihood, response, mean, variance, parameters, reach)

    def state(self) -> Values:
        parts = {name: apart._asdict() for name, apart in self.apart.items()}
        counts = {"counts": torch.tensor([self.steps, self.room])}
        return nested(surrogate=self.surrogate._asdict(), **parts) | counts

    def restore(self, state: Values) -> None:
        self.surrogate = Surrogate(**under("surrogate", state))
        self.apart = {name: Apart(**under(name, state)) for name in self.apart}
        self.steps, self.room = state["counts"].tolist()

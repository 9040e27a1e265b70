"""Natural-gradient steps on the weights that users share, each of which has a Normal of its own.

A table steps by its gradient over its curvature. Weights that say nearly the same thing would then
all overshoot together, or crawl. So three families are solved jointly: what items have in common,
what users have in common, and the plain weights of the context.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.nesting import nested, under
from bpfis.inference.structured import scales
from bpfis.inference.structured.regression import Regressors
from bpfis.inference.svi.guide import Guide
from bpfis.inference.team import SOLO, Team
from bpfis.model.priors import SHRUNK_RATE
from bpfis.model.sparse.batch import SETS
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.system import OFFSET_SCALE, System
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Lookup

MOST_COLUMNS = 64  # plain weights of the context that are solved jointly
# The most that an embedding moves in one step, as a root mean square in its prior's scale.
MOST_MOVE = 1.0
# The part of its step that a feature's embedding takes where it multiplies items' and other
# features'. All of a row's move for one residual, so whole steps swing.
CROWDED = 0.15
# A table slows down while the cosine of its successive moves is below this. Noise gives about −0.4.
TURNED, SLOWEST = -0.7, 0.02


class Messages(NamedTuple):
    """Of `messages.py`, from all users."""

    tables: Values
    users: Tensor  # this worker's
    columns: Tensor


def plain_lookups(system: System) -> list[Lookup]:
    """Those of shared weights that count for every user alike, and multiply nothing."""
    plain = (x for x in system.lookups if not (x.embedding or x.site.personal))
    return [x for x in plain if not (x.gated and system.selects)]


class Level:
    """The tables of a regression among items, or among users, one under another."""

    def __init__(
        self, blocks: dict[str, Sparse | Tensor], mean: Callable[[str], Tensor], team: Team
    ) -> None:
        self.matrix, self.mean, self.team = Regressors(blocks), mean, team
        self.width = mean("item").shape[1]
        # Only side features and slopes have embeddings here.
        columns = {n: mean(n)[:, : None if n == "side" or "/" in n else 1] for n in blocks}
        ones = mean("item").new_ones(len(next(iter(blocks.values()))), 1)
        self.mask = self.joined({n: torch.ones_like(x) for n, x in columns.items()}) > 0
        self.mask &= team.sum(self.matrix.diagonal(ones)) > 0

    def joined(self, tables: Values) -> Tensor:
        """A table that is not given is 0."""
        parts = (tables[n] if n in tables else 0 * self.mean(n) for n in self.matrix.blocks)
        return torch.cat([pad(x, (0, self.width - x.shape[1])) for x in parts])

    def put(self, tables: Values, joined: Tensor) -> None:
        """Replace this level's weights in `tables`."""
        parts = torch.where(self.mask, joined, self.joined(tables)).split(self.matrix.sizes)
        for name, part in zip(self.matrix.blocks, parts, strict=True):
            tables[name] = part[:, : self.mean(name).shape[1]]

    def solved(self, weight: Tensor, gradient: Tensor, variance: Values) -> tuple[Tensor, Tensor]:
        return self.matrix.solved(
            weight, gradient, self.joined(variance) * self.mask, self.team.sum
        )


class SharedStep:
    """It moves a guide's shared tables, its offset and its slopes on profiles, in place."""

    def __init__(self, guide: Guide, users: Tensor, support: Values, team: Team) -> None:
        """`users` are this worker's. `support` has the rows of each key of some plain weights."""
        design, system, items = guide.model.design, guide.model.system, guide.keys["items"]
        self.guide, self.sites = guide, {n: x for n, x in system.weights.items() if not x.personal}
        self.curvature, self.moves, self.brakes = Values(), Values(), Values()

        def keyed(space: str, codes: Tensor, matrix: Sparse) -> Sparse:
            place = torch.searchsorted(guide.keys[space], codes)
            return matrix.renumbered(take(place, matrix.columns), len(guide.keys[space]))

        of_items: dict[str, Sparse | Tensor] = {"offset": torch.ones_like(items).float()[:, None]}
        of_users: dict[str, Sparse | Tensor] = {}
        sides = torch.arange(design.item_side.width, device=items.device)
        for role, codes, blocks in (("item", items, of_items), ("user", users, of_users)):
            side = getattr(design, f"{role}_side").take(codes)
            if team.sum(codes.new_full((), side.entries)):
                blocks["side"] = keyed("sides", sides, side)
            if design.profiles:
                blocks[f"{role}/slope"] = take(design.profiles[role], codes)
        for lookup in (x for x in plain_lookups(system) if x.order):
            sets = design.sets_in(design.item_gated.take(items), lookup.order)
            of_items[lookup.site.name] = keyed(SETS[lookup.order], *sets)
        self.items = Level(of_items, self.mean, SOLO)
        self.users = Level(of_users, self.mean, team) if of_users else None
        self.names = list(dict.fromkeys([*self.sites, *of_items, *of_users]))

        # By name, the rows of the weights whose curvature is known in full: the best supported.
        support = {name: rows[:, None].float() for name, rows in support.items()}
        self.items.put(support, 0 * self.items.mask.float())
        rows = pad(torch.cat([x[:, 0] for x in support.values()]), (0, MOST_COLUMNS + 1))
        least = rows.topk(MOST_COLUMNS + 1).values[-1]
        columns = {name: (x[:, 0] > least).nonzero()[:, 0] for name, x in support.items()}
        self.columns = {"offset": items.new_zeros(1)} | {n: x for n, x in columns.items() if len(x)}

    def mean(self, name: str) -> Tensor:
        """(keys, width), to be changed in place."""
        if name in self.sites:
            return self.guide.tables[name][:, 0]
        return self.guide.hyper[name][:, None] if name == "offset" else self.guide.hyper[name]

    def prior(self, name: str) -> tuple[Tensor, Tensor]:
        guide, zero = self.guide, torch.zeros_like(self.mean(name))
        if site := self.sites.get(name):
            return guide.model.priors.of_weights(site, guide.keys[site.space], guide.hyper)
        return zero, zero + (OFFSET_SCALE if name == "offset" else guide.hyper[f"{name}_scale"])

    def __call__(self, messages: Messages, drawn: Values, size: float, learns: bool) -> None:
        """`messages` are at the `drawn` tables. If it `learns`, their priors move too."""
        guide, items, users = self.guide, self.items, self.users
        priors = {name: self.prior(name) for name in self.names}
        variance = {name: scale**2 for name, (_, scale) in priors.items()}
        pull = {name: (loc - self.mean(name)) / variance[name] for name, (loc, _) in priors.items()}
        noise = {name: drawn[name] - self.mean(name) for name in self.sites}
        noise["item"] = noise["item"] + items.matrix @ (items.joined(noise) * items.mask)
        gradient, moves, slab = Values(), Values(), guide.model.system.slab
        for name in () if slab.conjugate else self.sites.keys() & {"feature", "side"}:
            with torch.enable_grad():  # its own gradient, with a Normal's curvature
                height = slab.distribution(*priors[name]).log_prob(
                    at := drawn[name].clone().requires_grad_()
                )
                pull[name] = (
                    torch.autograd.grad(height.sum(), at)[0]
                    + (at.detach() - self.mean(name)) / variance[name]
                )
        for name in self.sites:
            found, curvature = messages.tables[name].unbind(1)
            gradient[name] = found.addcmul(curvature, noise[name])  # as it would be at the mean
            self.curvature[name] = self.curvature.get(name, curvature).lerp(curvature, size)
            moves[name] = (gradient[name] + pull[name]) / (
                self.curvature[name] + 1 / variance[name]
            )
        # The curvature given all other weights; and with items' or users' own parts summed out.
        given, beyond = dict(self.curvature), dict(self.curvature)

        left = 1 / (1 + given["item"] * variance["item"])
        of_items = left * gradient["item"] - (1 - left) * pull["item"]
        total = items.matrix.back(of_items) + items.joined(pull)
        step, diagonal = items.solved(given["item"] * left, total, variance)
        common = items.matrix @ step
        moves["item"] -= (1 - left) * common
        # What that adds to the average row, which the context's weights must not add again.
        rows = given["item"][:, :1]
        level = (rows * (moves["item"] + common)[:, :1]).sum(0, True) / rows.sum().clamp_min(1e-9)
        items.put(moves, step)
        items.put(beyond, diagonal)
        items.put(given, items.matrix.diagonal(given["item"]))
        if users:
            total = users.team.sum(users.matrix.back(messages.users[:, 0]))
            if "side" in users.matrix.blocks:  # they multiply less than a user's own vector does
                total[: len(gradient["side"])] = gradient["side"]
            step, diagonal = users.solved(
                messages.users[:, 1], total + users.joined(pull), variance
            )
            users.put(moves, step / 2)  # a light user's profile says what their items do
            users.put(beyond, diagonal)

        def picked(tables: Values) -> Tensor:
            return torch.cat([take(tables[n][:, 0], rows) for n, rows in self.columns.items()])

        curvature, total = messages.columns[:-1], messages.columns[-1] + picked(pull)
        total = total + curvature @ picked(noise | {"offset": -level})
        precision = curvature + (1 / picked(variance) + 1e-4 * curvature.diagonal().abs()).diag()
        step = torch.linalg.solve_ex(precision, total).result
        parts = step.split([len(rows) for rows in self.columns.values()])
        moves["offset"] = moves["offset"] + parts[0]
        for (name, rows), part in list(zip(self.columns.items(), parts, strict=True))[1:]:
            moves[name][:, 0].index_copy_(0, rows, part)

        for name, move in moves.items():
            site, tastes = self.sites.get(name), guide.model.system.tastes
            if site and site.space == "features" and not tastes:
                move[:, int(site.scalar) :] *= CROWDED
            self._move(name, size * move, priors[name][1])
        if "item/slope" in moves:  # an item's table holds its profile's part too
            self.mean("item").add_(items.matrix.blocks["item/slope"] @ self.moves["item/slope"])
        for name in self.sites:
            guide.tables[name][:, 1] = -(given[name] + 1 / variance[name]).log() / 2
        for name in (name for name in self.names if learns and name != "offset"):
            self._learn(name, 1 - 1 / (1 + beyond[name] * variance[name]))

    def _move(self, name: str, move: Tensor, scale: Tensor) -> None:
        """Two guards: an embedding's move is limited, and a table that turns back slows down."""
        first, standard = int(self.sites[name].scalar) if name in self.sites else 1, move / scale
        if move.shape[1] > first:
            length = standard[:, first:].square().mean(1, keepdim=True).sqrt()
            move[:, first:] *= (MOST_MOVE / length).clamp_(max=1)
        if name in self.moves:
            before = self.moves[name] / scale
            cosine = (standard * before).sum() / (standard.norm() * before.norm()).clamp_min(1e-20)
            brake = self.brakes.get(name, 1.0) * (cosine - TURNED).exp()
            self.brakes[name] = brake.clamp(SLOWEST, 1)
            move = move * self.brakes[name]
        self.moves[name] = move
        self.mean(name).add_(move)

    def _learn(self, name: str, learned: Tensor) -> None:
        guide, hyper = self.guide, self.guide.hyper
        each = scales.moments(self.mean(name) - self.prior(name)[0], learned)
        if site := self.sites.get(name):
            keys, fields = guide.keys[site.space], len(hyper[f"{name}/loc"])
            sums = guide.model.priors.field_sums(site, keys, each, fields)
            hyper |= scales.of_weights(guide.model, site, sums, hyper)
        else:
            sums = each.sum(0, keepdim=True)
            hyper[f"{name}_scale"] = scales.towards(hyper[f"{name}_scale"], sums, True, SHRUNK_RATE)

    def state(self) -> Values:
        return nested(curvature=self.curvature, moves=self.moves, brakes=self.brakes)

    def restore(self, state: Values) -> None:
        self.curvature, self.moves, self.brakes = (
            under(x, state) for x in ("curvature", "moves", "brakes")
        )

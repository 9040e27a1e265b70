"""One step for some users' posterior, given the weights that they share.

    q(gates)  q(sets | gates)  p(bias, vector, own weights | all those, the user's rows)

A step draws the selections, sums the weights out, and moves each selection's log-odds towards its
Bayes factor. A fit, `fold_in`, `update` and the tables of selections all repeat it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpfis.inference.structured import evidence
from bpfis.inference.structured.choices import ChosenItems
from bpfis.inference.structured.conditional import Conditional
from bpfis.inference.structured.evidence import Borrowed, Weighed, summed_out
from bpfis.inference.structured.mixed import Mixed
from bpfis.inference.structured.responses import Responses
from bpfis.inference.structured.switched import SwitchedShared
from bpfis.inference.svi.elbo import Weights
from bpfis.inference.svi.em import group_evidence
from bpfis.model.priors import logit
from bpfis.model.selection import RelaxedSelection
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import SELECTIONS, USED, Scope, Values

# At 0.4, draws are so soft that the pairs' scale grows without end to make up for it.
TEMPERATURE = 0.1
# The part of the way that a step goes. All selections move at once, so a whole step overshoots.
SIZE = 0.8
MOST_EVIDENCE = 25.0
Sample = Callable[[str, Any], Tensor]  # `pyro.sample`, or one that only draws


class Drawn(NamedTuple):
    """Cells of all orders are in one list, as in `CellList`."""

    scope: Scope  # the draws, with the weights that are summed out at their priors' means
    on: Tensor  # (cells, chains)
    scale: Tensor  # of each cell's own weight, or 0 if it has none
    divergence: Tensor  # the KL of what was drawn


class Outcome(NamedTuple):
    drawn: Drawn
    scope: Scope  # with users' biases and vectors at their conditional means
    conditional: Conditional
    judged: Weighed
    chance: Tensor  # (cells, chains): that each is on
    coins: Values  # by site: the probability of each
    evidence: Values  # by site of selections: each one's log Bayes factor


class UserStep:
    def __init__(self, rows: Responses | ChosenItems, start: Values) -> None:
        """`start` has every site's mean, and the hyperparameters, with chains in dimension 1."""
        self.rows, self.batch, self.sizes = rows, rows.batch, rows.layout.sizes
        self.system, self.priors = system, priors = rows.model.system, rows.model.priors
        self.orders, keys = list(self.batch.cells), self.batch.keys
        self.own = {x.space: x.name for x in system.weights.values() if x.space in CELLS.values()}
        self.slots = {n: priors.slot(n, keys[x.space]).int() for n, x in system.selections.items()}
        self.switched = None
        if system.selects and not system.tastes and isinstance(rows, Responses):
            self.switched = SwitchedShared(rows)
        self.mixed = None
        if system.slab.own is not None:
            self.mixed = Mixed(system.slab.own, start["offset"].expand(sum(self.sizes), -1))
        self.judges_coins = priors.learns("coin2")
        self.membership: Tensor | None = None  # (users, chains, groups)
        self.evidence: dict[int, Tensor] = {}  # by order: the guide's log-odds, less the prior's
        for order, size in zip(self.orders, self.sizes, strict=True) if system.selects else ():
            self.evidence[order] = torch.zeros_like(start["offset"]).expand(size, -1)
            name = USED[order] if order in system.used_orders else SELECTIONS[order]
            if name in self.slots:
                prior = priors.rate(name, keys[CELLS[order]], start)
                self.evidence[order] = logit(start[name]) - logit(prior)

    def __call__(self, shared: Values, rng: torch.Generator, size: float = SIZE) -> Outcome:
        """`size` is how far the log-odds move. The caller lets `rows` follow."""
        drawn = self.draw(shared, rng, lambda _, guide: guide.rsample())
        return self.judge(drawn, self.rows.conditional(*drawn[:3], rng), size)

    def rates(self, name: str, values: Values) -> Tensor:
        """(cells or 1, chains): the prior's probability. A set with no such site is always used."""
        if name not in self.slots:
            return values.get(f"{name}/rate", torch.ones_like(values["offset"]))
        rate = values[f"{name}/rate"]
        rate = take(rate, self.slots[name]) if len(rate) > 1 else rate
        if name != "gate" or rate.shape[2] == 1:
            return rate[..., 0] if name == "gate" else rate
        # A gate's group is the one that the user's other gates speak for.
        users, each = self.batch.cell_user, group_evidence(self.evidence[1][..., None], rate)
        joint = self.priors.group_prior(self.batch.keys["users"], values).log() + users.T @ each
        self.membership = joint.softmax(2)
        return ((users @ joint - each).softmax(2) * rate).sum(2)

    def prior(self, name: str, values: Values) -> tuple[Tensor, Tensor]:
        site = self.system.weights[name]
        return self.priors.of_weights(site, self.batch.keys[site.space], values)

    def draw(self, shared: Values, rng: Any, sample: Sample) -> Drawn:
        """The selections, and the weights that stay out of users' matrices."""
        values, divergences = dict(shared), [shared["offset"].new_zeros(())]
        scope = self.system.scope(self.batch, values)

        def select(name: str, rate: Tensor, evidence: Tensor) -> None:
            guide = RelaxedSelection(logit(rate) + evidence, TEMPERATURE, rng, soft=True)
            values[name] = sample(name, guide)
            divergences.append(
                (guide.logits.sigmoid() * evidence - summed_out(evidence, rate)).sum()
            )

        for order, found in self.evidence.items():
            if order == 1:
                select("gate", self.rates("gate", values), found)
                continue
            used, coin = (self.rates(names[order], values) for names in (USED, SELECTIONS))
            forced, optional = scope.allowed(order)
            if USED[order] in self.slots:
                select(USED[order], used, summed_out(found, forced.addcmul(optional, coin)))
            if SELECTIONS[order] in self.slots:
                select(SELECTIONS[order], coin, scope.if_used(optional * found, order))
        for name, (mean, sd, _) in self.rows.apart.items():
            guide = Weights(mean, sd.clamp_min(1e-4).log(), rng)
            values[name] = sample(name, guide)
            divergences.append(guide.divergence(*self.prior(name, values)).sum())

        values["user"], ons, scales = self.prior("user", values)[0], [], []
        for order, size in zip(self.orders, self.sizes, strict=True):
            one = torch.ones_like(values["offset"]).expand(size, -1)
            ons.append(scope.selection(order) if self.system.selects else one)
            if name := self.own.get(CELLS[order], ""):
                values[name], scale = self.prior(name, values)
            scales.append(scale[..., 0] if name else 0 * one)
        on, scale = torch.cat(ons), torch.cat(scales)
        if self.mixed:
            scale = scale * self.mixed.draw(rng)
            divergences.append((on * self.mixed.divergence()).sum())
        return Drawn(scope, on, scale, torch.stack(divergences).sum())

    def judge(self, drawn: Drawn, found: Conditional, size: float) -> Outcome:
        values = drawn.scope.values
        unit = values["user/scale"]
        user = values["user"].addcmul(unit, found.weights.mean[..., : unit.shape[2]])
        scope = self.system.scope(self.batch, values | {"user": user}, drawn.scope.memo)
        borrowed = self._borrowed(scope, found)
        if self.switched:
            judged = self.switched.judged(scope, found.cells, borrowed, found.on)
        else:
            judge = self.mixed.judged if self.mixed else evidence.judged
            judged = judge(found.cells, borrowed, found.on, drawn.scale)
        if isinstance(self.rows, ChosenItems):
            judged = self.rows.corrected(judged, found.cells)
        # Only once it is whole: a correction would outweigh a part that had been cut short.
        judged.evidence.clamp_(-MOST_EVIDENCE, MOST_EVIDENCE)
        if not self.system.selects:
            return Outcome(drawn, scope, found, judged, drawn.on, {}, {})

        gains = dict(zip(self.orders, judged.evidence.split(self.sizes), strict=True))
        rates = {n: [self.rates(x[n], values) for x in (USED, SELECTIONS)] for n in self.orders[1:]}
        for order in () if self.switched else rates:
            gains[1] = self._with_sets(drawn.scope, order, gains, *rates[order])
        chances = [(logit(self.rates("gate", values)) + gains[1]).sigmoid()]
        coins, of_sites = Values(), {"gate": gains[1]}
        for order, (used, coin) in rates.items():
            gain, (forced, optional) = gains[order], scope.allowed(order)
            of_sites[USED[order]] = summed_out(gain, forced.addcmul(optional, coin))
            if self.judges_coins:
                heads, tails = (summed_out(gain, used * x) for x in (forced + optional, forced))
                of_sites[SELECTIONS[order]] = heads - tails
            chance, coins[SELECTIONS[order]] = self._of_sets(order, chances[0], gain, used, coin)
            chances.append(chance)
        self.evidence = {
            order: old.lerp(gains[order], size) for order, old in self.evidence.items()
        }
        return Outcome(drawn, scope, found, judged, torch.cat(chances), coins, of_sites)

    def _borrowed(self, scope: Scope, found: Conditional) -> Borrowed:
        system, padding, unit = self.system, self.rows.layout.features, scope.values["user/scale"]
        mean = torch.cat([effects(system.terms, scope, order)[0] for order in self.orders])
        variance, covariance = torch.zeros_like(mean), torch.zeros_like(mean)
        for lookup in system.partners(system.weights["user"], "users"):
            if lookup.order and self.sizes[0]:
                vectors = scope.weights(lookup) * unit[..., 1:]
                root, each = found.weights.root[..., 1 : unit.shape[2]], padding.padded(vectors)
                variance[: len(vectors)] = padding.flat((each @ (root.mT @ root) * each).sum(3))
                covariance[: len(vectors)] = (vectors * found.lean[..., 1:]).sum(2)
        return Borrowed(mean, variance, covariance)

    def _with_sets(
        self, scope: Scope, order: int, gains: dict[int, Tensor], used: Tensor, coin: Tensor
    ) -> Tensor:
        """The gates' evidence, with that of the sets that they would allow, each summed out."""
        assert self.system.heredity is not None
        total, excess = gains[1].clone(), used * gains[order].expm1()
        ends = evidence.allowed_without_and_with(self.system.heredity, scope.parents(order), coin)
        for parent, (off, on) in zip(self.batch.parents(order), ends, strict=True):
            ratio = (1 + on * excess).clamp_(min=1e-12) / (1 + off * excess).clamp_(min=1e-12)
            total.index_add_(0, parent, ratio.log_())
        return total.clamp_(-MOST_EVIDENCE, MOST_EVIDENCE)

    def _of_sets(
        self, order: int, gates: Tensor, gain: Tensor, used: Tensor, coin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The chance that each set is on, and that of its coin, with the gates summed out."""
        assert self.system.heredity is not None
        parents = [take(gates, parent) for parent in self.batch.parents(order)]
        (forced, optional), weight = self.system.heredity.split(parents), used * gain.exp()
        heads, tossed = 1 - used + weight, 1 - used * coin + coin * weight
        chance = forced * weight / heads + optional * coin * weight / tossed
        return chance, coin * (1 + optional * (heads / tossed - 1))

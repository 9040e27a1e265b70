"""Stochastic variational inference over blocks of users."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from bpfis.inference.errors import Diverged
from bpfis.inference.nesting import nested, under
from bpfis.inference.svi import em
from bpfis.inference.svi.blocks import Blocks, Place
from bpfis.inference.svi.elbo import elbo
from bpfis.inference.svi.guide import Guide
from bpfis.inference.svi.optimizer import RowAdam
from bpfis.inference.svi.stretch import stretch
from bpfis.model.priors import logit
from bpfis.model.rng import generator_for
from bpfis.model.sparse.batch import Batch, Choices
from bpfis.model.terms.scoring import SELECTIONS, Values

FINAL_TEMPERATURE = 0.3
# The part of a fit over which the weights' KL rises to its full weight. Without it, mean-field
# gives up on the embeddings before they have found anything.
WARM_UP = 0.3
# Steps of the offset, the noise and a network, as a part of the learning rate.
POINT_SPEED = 0.1
# Log-odds have several units to travel.
SELECTION_SPEED = 3.0
RESUMED_SCALE_SPEED = 0.3
STRETCH_RATE = 0.15
VALIDATIONS, PATIENCE = 20, 6


@dataclass(frozen=True)
class Plan:
    epochs: int
    learning_rate: float
    kl_weight: float = 1.0
    seed: int = 0
    learn_priors: bool = True  # False keeps the priors and the noise as they are given
    alternate: bool = False  # selections in odd epochs and weights in even ones
    only: Literal["users", "items"] | None = None  # hold everything that is not theirs
    resumed: bool = False  # the guide is already fitted, to most of the rows


Gradients = dict[str, tuple[Tensor, Place | None]]


class Trainer:
    """Fits a guide in place. Its whole state is `state()`, so a fit can stop after any epoch."""

    def __init__(
        self,
        guide: Guide,
        blocks: Blocks,
        plan: Plan,
        validate: Callable[[Guide], float] | None = None,
    ) -> None:
        """`validate` returns a loss: lower is better."""
        self.guide, self.blocks, self.plan = guide, blocks, plan
        self.validate, self.team, self.optimizer = validate, blocks.team, RowAdam()
        self.margin: Callable[[float], float] = lambda loss: 0.0  # how far chance moves a loss
        self.stride = 1  # how many of the `VALIDATIONS` one check stands for
        self.records: list[list[float]] = []  # by epoch: ELBO, validation loss, temperature
        self.best: Values = {}
        self.stretches: Values = {}  # this epoch's gradient for `stretch`
        self._travelling: tuple[Future[Gradients], float] | None = None  # and their step size

    @property
    def total(self) -> int:
        return self.plan.epochs

    def points(self) -> Values:
        """The parameters that have no distribution in the guide."""
        if self.plan.only:
            return {}
        guide, system = self.guide, self.guide.model.system
        names = [name for name in system.points if name == "offset" or self.plan.learn_priors]
        if system.pooled and guide.model.priors.learns("coin2") and not system.tastes:
            # With no coins to count, the rate is learned as the part of a weight that it lets in.
            # A user's own weight would absorb that part, so the personal slab holds the rate.
            names += [f"{SELECTIONS[order]}/rate" for order in system.orders]
        points = {name: guide.hyper[name] for name in names}
        for prefix, module in guide.modules().items():
            points |= {f"{prefix}/{name}": value for name, value in module.named_parameters()}
        return points

    def gradients(
        self,
        batch: Batch | Choices,
        places: dict[str, Place],
        temperature: float,
        kl_weight: float,
        rng: torch.Generator,
    ) -> tuple[Tensor, Gradients, Values]:
        """A block's part of the ELBO; the tempered one's gradients; and those for `stretch`."""
        guide, part = self.guide, 1 / self.blocks.total
        rows = {n: places[site.space].of(guide.tables[n]) for n, site in guide.sites.items()}
        leaves = {name: rows[name] for name in self.moving_sites()} | self.points()
        for leaf in leaves.values():
            leaf.requires_grad_()
        shares = {space: place.share for space, place in places.items()} | {"shared": part}
        whole = guide.whole_kls(rng)
        shares |= dict.fromkeys(whole, 0.0)
        estimate = elbo(
            lambda: guide.model(batch, guide.hyper, shares),
            lambda: guide(batch.keys, rows, temperature, rng),
            guide.model.system.switches,
            guide.model.design.tied,
        )
        for divergence in whole.values():
            estimate = estimate._replace(weights_kl=estimate.weights_kl + part * divergence)
        draws = {name: draw for name, draw in estimate.weights.items() if name in leaves}
        wanted = [*leaves.values(), *draws.values()]
        found = torch.autograd.grad(estimate.tempered(kl_weight), wanted, materialize_grads=True)
        for leaf in leaves.values():
            leaf.requires_grad_(False)
        gradients = {
            name: (gradient, places[guide.sites[name].space] if name in rows else None)
            for name, gradient in zip(leaves, found, strict=False)
        }
        stretches = {
            name: (draw.detach() * gradient).sum(0)
            for (name, draw), gradient in zip(draws.items(), found[len(leaves) :], strict=True)
        }
        return estimate.tempered().detach(), gradients, stretches

    def moving_sites(self) -> list[str]:
        spaces = self.blocks.private if self.plan.only == "users" else {self.plan.only}
        return [n for n, s in self.guide.sites.items() if not self.plan.only or s.space in spaces]

    def shared(self, gradients: Gradients) -> Gradients:
        """Add up the workers' gradients of what they share. Users' own never leave a worker."""
        if self.team.size == 1:
            return gradients
        sent: Values = {}
        for name, (gradient, place) in gradients.items():
            if place is None:
                sent[name] = gradient[None]
            elif isinstance(place.index, Tensor) and isinstance(place.share, Tensor):
                sent |= {name: gradient, f"{name}/index": place.index, f"{name}/share": place.share}
        received = dict(zip(sent, self.team.concatenate_each(list(sent.values())), strict=True))
        summed = dict(gradients)
        for name in gradients.keys() & received.keys():
            if gradients[name][1] is None:
                summed[name] = received[name].sum(0), None
                continue
            index, row = received[f"{name}/index"].unique(return_inverse=True)
            gradient, share = (
                x.new_zeros(len(index), *x.shape[1:]).index_add_(0, row, x)
                for x in (received[name], received[f"{name}/share"])
            )
            summed[name] = gradient, Place(index, share)
        return summed

    def step(self, block: int, progress: float) -> Tensor:
        """One update from one block, `progress` of the way through the fit."""
        plan, guide, epoch = self.plan, self.guide, len(self.records)
        rng = generator_for(guide.model.design.device, plan.seed, epoch, self.blocks.numbers[block])
        warm_up = min(1.0, 0.1 + 0.9 * progress / WARM_UP) if plan.learn_priors else 1.0
        batch, places = self.blocks.get(block, rng)
        value, gradients, stretches = self.gradients(
            batch,
            places,
            FINAL_TEMPERATURE ** max(progress, plan.resumed),
            plan.kl_weight * warm_up,
            rng,
        )
        for name, gradient in stretches.items():
            self.stretches[name] = gradient + self.stretches.get(name, 0)
        rate = plan.learning_rate * (1 - progress)
        if self.team.size == 1:
            self._ascend(gradients, rate)
        else:
            # Gradients travel while the next ones are computed, so that no worker waits for a
            # slower one. What workers share is then one step behind.
            self._catch_up()
            self._travelling = self._exchanger.submit(self.shared, gradients), rate
        return value

    @cached_property
    def _exchanger(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)

    def _catch_up(self) -> None:
        if self._travelling:
            (gradients, rate), self._travelling = self._travelling, None
            self._ascend(gradients.result(), rate)

    def _ascend(self, gradients: Gradients, rate: float) -> None:
        plan, guide, epoch, points = self.plan, self.guide, len(self.records), self.points()
        for name, (gradient, place) in gradients.items():
            selection = name in guide.sites and not guide.sites[name].width
            if plan.alternate and selection != bool(epoch % 2):
                continue
            # A row that moves in n steps of an epoch takes steps that are √n times shorter.
            if place is not None:
                size, units = rate * place.share**0.5, self._units(name, place)
                self.optimizer.ascend(name, guide.tables[name], gradient, size, place.index, units)
            elif name.endswith("/rate"):
                self._step_rate(name, gradient, rate / len(self.blocks) ** 0.5)
            else:
                size = POINT_SPEED * rate / len(self.blocks) ** 0.5
                self.optimizer.ascend(name, points[name], gradient, size)

    def _step_rate(self, name: str, gradient: Tensor, size: float) -> None:
        """Move a pooled coins' rate on the scale of log-odds, under its Beta prior."""
        rate, nothing = self.guide.hyper[name], torch.zeros_like(gradient)
        on, off = self.guide.model.priors.rate_posterior(name, nothing, nothing)
        gradient = gradient * rate * (1 - rate) + (on - (on + off) * rate) / len(self.blocks)
        log_odds = logit(rate)
        self.optimizer.ascend(name, log_odds, gradient, size)
        self.guide.hyper[name] = log_odds.sigmoid()

    def _units(self, name: str, place: Place) -> Tensor | float:
        """A mean moves in units of its prior's scale, which differ tenfold between tables.

        In a resumed fit the unit is its own scale, so that what is well known stays put.
        """
        guide, site = self.guide, self.guide.sites[name]
        if not site.width:
            return SELECTION_SPEED
        if self.plan.resumed:
            scale = place.of(guide.tables[name])[:, 1].exp()
            return torch.stack([scale, torch.full_like(scale, RESUMED_SCALE_SPEED)], 1)
        keys = place.of(guide.keys[site.space])
        _, scale = guide.model.priors.of_weights(site, keys, guide.hyper)
        return torch.stack([scale, torch.ones_like(scale)], 1)

    def epochs(self) -> Iterator[list[float]]:
        """Run the epochs that remain, yielding each one's record; then restore the best state."""
        plan, blocks = self.plan, len(self.blocks)
        while len(self.records) < plan.epochs and not self._stalled():
            epoch = len(self.records)
            shuffle = generator_for(torch.device("cpu"), plan.seed, epoch)
            values = [
                self.step(block, (epoch + position / blocks) / plan.epochs)
                for position, block in enumerate(torch.randperm(blocks, generator=shuffle).tolist())
            ]
            self._catch_up()
            total = float(self.team.sum(torch.stack(values).sum()))
            self._check(math.isfinite(total))
            with torch.no_grad():
                self._update_priors(epoch)
                loss = self._validate(epoch)
            self.records.append([total, loss, FINAL_TEMPERATURE ** (epoch / plan.epochs)])
            yield self.records[-1]
        if self.best:
            self.guide.restore(self.best)
        # Beyond this, sums of products overflow in single precision.
        self._check(all(bool((t.abs() < 1e6).all()) for t in self.guide.state().values()))

    def _check(self, healthy: bool) -> None:
        if not healthy:
            raise Diverged(
                f"the fit diverged in epoch {min(len(self.records) + 1, self.plan.epochs)}: "
                f"try a `learning_rate=` below {self.plan.learning_rate:g}"
            )

    def _update_priors(self, epoch: int) -> None:
        plan, guide, private, team = self.plan, self.guide, self.blocks.private, self.team
        system, noted, self.stretches = guide.model.system, self.stretches, {}
        if plan.only:
            return
        # Not at first: the likelihood would shrink weights that are still random to nothing.
        if plan.learn_priors and epoch >= WARM_UP / 3 * plan.epochs:
            gradients = {
                name: team.sum(noted.get(name, torch.zeros_like(guide.hyper[f"{name}/loc"][0])))
                for name, site in system.weights.items()
                if not (site.floor and system.selects) and name not in system.slab.fixed
            }
            stretch(guide, gradients, self.optimizer, STRETCH_RATE * (1 - epoch / plan.epochs))
        # Weights that have not yet moved from their start would mislead every prior.
        settled = int(WARM_UP * plan.epochs)
        if epoch >= settled and plan.learn_priors:
            em.update_scales(guide, private, team)
        if epoch >= settled:
            em.update_rates(guide, private, team, plan.resumed)
        if epoch >= settled and guide.model.priors.groups > 1:
            rng = generator_for(guide.model.design.device, plan.seed, epoch)
            restart = epoch in (settled, 2 * settled) and not plan.resumed
            em.update_groups(guide, team, rng, restart)

    def _validate(self, epoch: int) -> float:
        between = self.stride * max(self.plan.epochs // VALIDATIONS, 1)
        if self.validate is None or (self.plan.epochs - 1 - epoch) % between:
            return math.nan
        loss = self.validate(self.guide)
        if epoch + 1 >= WARM_UP * self.plan.epochs and loss < self._bar():
            self.best = {name: tensor.clone() for name, tensor in self.guide.state().items()}
        return loss

    def _losses(self) -> list[tuple[float, int]]:
        """Validation losses and their epochs. A fit that is still warming up does not count."""
        return [
            (loss, epoch)
            for epoch, (_, loss, _) in enumerate(self.records, 1)
            if epoch >= WARM_UP * self.plan.epochs and not math.isnan(loss)
        ]

    def _bar(self) -> float:
        """Steps shrink as a fit goes on, so a later state wins unless it is clearly worse."""
        least = min(self._losses(), default=None)
        return math.inf if least is None else least[0] + self.margin(least[0])

    @property
    def best_epoch(self) -> int:
        if not (losses := self._losses()):
            return len(self.records)
        bar = self._bar()
        return max((epoch for loss, epoch in losses if loss < bar), default=min(losses)[1])

    def _stalled(self) -> bool:
        return self.stride * sum(epoch > self.best_epoch for _, epoch in self._losses()) >= PATIENCE

    def state(self) -> Values:
        state = nested(guide=self.guide.state(), best=self.best, adam=self.optimizer.moments)
        return state | {"records": torch.tensor(self.records, dtype=torch.float64)}

    def restore(self, state: Values) -> None:
        self.guide.restore(under("guide", state))
        self.best, self.optimizer.moments = under("best", state), under("adam", state)
        self.records = state["records"].tolist()

"""Stochastic variational inference over blocks of users."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference import conjugate
from bpfis.inference.blocks import Blocks, Place
from bpfis.inference.elbo import elbo
from bpfis.inference.errors import Diverged
from bpfis.inference.guide import Guide
from bpfis.inference.noise import generator_for
from bpfis.inference.optimizer import RowAdam
from bpfis.inference.stretch import Stretch
from bpfis.model.batch import Batch, Choices

FINAL_TEMPERATURE = 0.3
# The part of a fit over which the weights' KL rises to its full weight. Without it, mean-field
# gives up on the embeddings before they have found anything.
WARM_UP = 0.3
# Steps of the offset, the noise and a network, as a part of the learning rate.
POINT_SPEED = 0.1
# Log-odds have several units to travel.
SELECTION_SPEED = 3.0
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
    only_users: bool = False  # hold everything that users share


Gradients = dict[str, tuple[Tensor, Place | None]]


class Trainer:
    """Fits a guide in place. Its whole state is `state()`, so a fit can stop after any epoch."""

    def __init__(
        self,
        guide: Guide,
        blocks: Blocks,
        plan: Plan,
        rates: conjugate.Rates,
        validate: Callable[[Guide], float] | None = None,
    ) -> None:
        """`validate` returns a loss: lower is better."""
        self.guide, self.blocks, self.plan = guide, blocks, plan
        self.rates, self.validate, self.team = rates, validate, blocks.team
        self.optimizer, self.stretch = RowAdam(), Stretch(guide)
        self.history: list[list[float]] = []  # by epoch: ELBO, validation loss, temperature
        self.best: dict[str, Tensor] = {}

    def points(self) -> dict[str, Tensor]:
        """The parameters that have no distribution."""
        if self.plan.only_users:
            return {}
        structure, hyper = self.guide.model.structure, self.guide.model.hyper
        points = {} if structure.likelihood == "softmax" else {"offset": hyper.offset}
        if structure.likelihood == "normal" and self.plan.learn_priors:
            points["log_noise"] = hyper.log_noise
        for prefix, module in self.guide.modules().items():
            points |= {f"{prefix}/{name}": value for name, value in module.named_parameters()}
        return points

    def gradients(
        self,
        batch: Batch | Choices,
        places: dict[str, Place],
        temperature: float,
        kl_weight: float,
        generator: torch.Generator,
    ) -> tuple[Tensor, Gradients]:
        """A block's part of the ELBO, and its gradient in each row that the block touches."""
        guide = self.guide
        rows = {
            name: places[site.space].of(guide.tables[name]) for name, site in guide.sites.items()
        }
        leaves = {name: rows[name] for name in self._moving_sites()} | self.points()
        for leaf in leaves.values():
            leaf.requires_grad_()
        shares = {space: place.share for space, place in places.items()}
        if guide.pair_guide:
            shares["pair"] = 0.0  # the estimate below covers every pair
        value = elbo(
            lambda: guide.model(batch, shares),
            lambda: guide(batch, rows, temperature, generator),
            kl_weight,
        )
        if guide.pair_guide:
            value = (
                value - kl_weight * guide.pair_guide.total_kl(4096, generator) / self.blocks.total
            )
        found = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        for leaf in leaves.values():
            leaf.requires_grad_(False)
        return value.detach(), {
            name: (gradient, places[guide.sites[name].space] if name in rows else None)
            for name, gradient in zip(leaves, found, strict=True)
        }

    def _moving_sites(self) -> list[str]:
        sites = self.guide.sites.items()
        return [n for n, s in sites if not self.plan.only_users or s.space in self.blocks.private]

    def shared(self, gradients: Gradients) -> Gradients:
        """Add up the workers' gradients of what they share. Users' own never leave a worker."""
        if self.team.size == 1:
            return gradients
        summed: Gradients = {}
        for name, (gradient, place) in gradients.items():
            if place is None:
                gradient = self.team.sum(gradient)
            elif isinstance(place.index, Tensor) and isinstance(place.share, Tensor):
                index, row = self.team.concatenate(place.index).unique(return_inverse=True)
                gathered, shares = (
                    self.team.concatenate(gradient),
                    self.team.concatenate(place.share),
                )
                gradient = gradient.new_zeros(len(index), *gradient.shape[1:])
                gradient.index_add_(0, row, gathered)
                place = Place(index, shares.new_zeros(len(index)).index_add_(0, row, shares))
            summed[name] = gradient, place
        return summed

    def step(self, block: int, progress: float) -> Tensor:
        """One update from one block, `progress` of the way through the fit."""
        plan, guide, epoch = self.plan, self.guide, len(self.history)
        generator = generator_for(
            guide.model.design.device, plan.seed, epoch, self.blocks.numbers[block]
        )
        warmth = min(1.0, 0.1 + 0.9 * progress / WARM_UP) if plan.learn_priors else 1.0
        batch, places = self.blocks.get(block, generator)
        value, gradients = self.gradients(
            batch, places, FINAL_TEMPERATURE**progress, plan.kl_weight * warmth, generator
        )
        for name, (gradient, place) in gradients.items() if self._stretches(epoch) else ():
            if place is not None and guide.sites[name].width:
                self.stretch.note(name, gradient, place, plan.kl_weight * warmth)
        rate, points = plan.learning_rate * (1 - progress), self.points()
        for name, (gradient, place) in self.shared(gradients).items():
            selection = name in guide.sites and not guide.sites[name].width
            if plan.alternate and selection != bool(epoch % 2):
                continue
            # A row that moves in n steps of an epoch takes steps that are √n times shorter.
            if place is None:
                self.optimizer.ascend(
                    name, points[name], gradient, POINT_SPEED * rate / len(self.blocks) ** 0.5
                )
            else:
                size = rate * place.share**0.5
                units = self._units(name, place)
                self.optimizer.ascend(name, guide.tables[name], gradient, size, place.index, units)
        return value

    def _stretches(self, epoch: int) -> bool:
        """Not at first: the likelihood would shrink weights that are still random to nothing."""
        plan = self.plan
        return plan.learn_priors and not plan.only_users and epoch >= WARM_UP / 3 * plan.epochs

    def _units(self, name: str, place: Place) -> Tensor | float:
        """A mean moves in units of its prior's scale, which differ tenfold between tables."""
        guide, site = self.guide, self.guide.sites[name]
        if not site.width:
            return SELECTION_SPEED
        keys = place.of(guide.keys[site.space])
        _, scale = guide.model.hyper.slab(guide.model.design, name, site.space, keys)
        return torch.stack([scale, torch.ones_like(scale)], 1)

    def epochs(self) -> Iterator[list[float]]:
        """Run the epochs that remain, yielding each one's record; then restore the best state."""
        plan, blocks = self.plan, len(self.blocks)
        while len(self.history) < plan.epochs and not self._stalled():
            epoch = len(self.history)
            shuffle = generator_for(torch.device("cpu"), plan.seed, epoch)
            values = [
                self.step(block, (epoch + position / blocks) / plan.epochs)
                for position, block in enumerate(torch.randperm(blocks, generator=shuffle).tolist())
            ]
            total = float(self.team.sum(torch.stack(values).sum()))
            self._check(math.isfinite(total))
            with torch.no_grad():
                self._update_priors(epoch)
                loss = self._validate(epoch)
            self.history.append([total, loss, FINAL_TEMPERATURE ** (epoch / plan.epochs)])
            yield self.history[-1]
        if self.best:
            self.guide.restore(self.best)
        # Beyond this, sums of products overflow in single precision.
        self._check(all(bool((t.abs() < 1e6).all()) for t in self.guide.state().values()))

    def _check(self, healthy: bool) -> None:
        if not healthy:
            raise Diverged(
                f"the fit diverged in epoch {min(len(self.history) + 1, self.plan.epochs)}: "
                f"try a learning rate below {self.plan.learning_rate:g}"
            )

    def _update_priors(self, epoch: int) -> None:
        plan, guide, private = self.plan, self.guide, self.blocks.private
        if plan.only_users:
            return
        self.stretch.apply(self.optimizer, STRETCH_RATE * (1 - epoch / plan.epochs), self.team)
        # Weights that have not yet moved from their start would mislead every prior.
        settled = int(WARM_UP * plan.epochs)
        if epoch >= settled and plan.learn_priors:
            conjugate.update_slabs(guide, private, self.team)
        if epoch >= settled and self.rates.learn:
            conjugate.update_rates(guide, self.rates, private, self.team)
        if epoch >= settled and guide.model.hyper.groups > 1:
            generator = generator_for(guide.model.design.device, plan.seed, epoch)
            restart = epoch in (settled, 2 * settled)
            conjugate.update_groups(guide, self.rates, self.team, generator, restart)

    def _validate(self, epoch: int) -> float:
        due = (self.plan.epochs - 1 - epoch) % max(self.plan.epochs // VALIDATIONS, 1) == 0
        if self.validate is None or not due:
            return math.nan
        loss = self.validate(self.guide)
        if epoch + 1 >= WARM_UP * self.plan.epochs and all(loss < old for old, _ in self._losses()):
            self.best = {name: tensor.clone() for name, tensor in self.guide.state().items()}
        return loss

    def _losses(self) -> list[tuple[float, int]]:
        """Validation losses and their epochs. A fit that is still warming up does not count."""
        return [
            (loss, epoch)
            for epoch, (_, loss, _) in enumerate(self.history, 1)
            if epoch >= WARM_UP * self.plan.epochs and not math.isnan(loss)
        ]

    @property
    def best_epoch(self) -> int:
        return min(self._losses())[1] if self._losses() else len(self.history)

    def _stalled(self) -> bool:
        return sum(epoch > self.best_epoch for _, epoch in self._losses()) >= PATIENCE

    def state(self) -> dict[str, Tensor]:
        parts = {"guide": self.guide.state(), "best": self.best, "adam": self.optimizer.moments}
        state = {f"{p}/{name}": value for p, part in parts.items() for name, value in part.items()}
        return state | {"history": torch.tensor(self.history, dtype=torch.float64)}

    def restore(self, state: dict[str, Tensor]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {n.removeprefix(prefix): t for n, t in state.items() if n.startswith(prefix)}

        self.guide.restore(part("guide/"))
        self.best, self.optimizer.moments = part("best/"), part("adam/")
        self.history = state["history"].tolist()

    def collect(self) -> None:
        """Give every worker every user, so that the fit is an ordinary one."""
        guide, team = self.guide, self.team
        if team.size == 1:
            return
        guide.keys = dict(guide.keys)
        for space in sorted(self.blocks.private & set(guide.keys)):
            guide.keys[space], order = team.concatenate(guide.keys[space]).sort()
            for name, site in guide.sites.items():
                if site.space == space:
                    guide.tables[name] = team.concatenate(guide.tables[name])[order]

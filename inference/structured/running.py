"""The means of what steps find, from which users' marginals and their tables follow."""

from functools import partial

import torch
from torch import Tensor
from torch.special import ndtr

from bpfis.inference.columns import (
    JUDGED_ROWS,
    MOST_ERROR,
    TINY,
    Columns,
    Moments,
    add_counts,
    cell_columns,
)
from bpfis.inference.posterior import Marginals
from bpfis.inference.structured.choices import ChosenItems
from bpfis.inference.structured.users import Outcome, UserStep
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import run_means
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import SELECTIONS, USED, Values

BATCH = 4  # steps in a row, whose mean counts as one independent draw in a Monte Carlo error


class Running:
    """Sums over steps, for each chain. With `judged` it also keeps what errors need."""

    def __init__(self, step: UserStep, judged: bool) -> None:
        self.step, self.judged, self.sums, self.count = step, judged, Values(), 0

    def add(self, outcome: Outcome) -> None:
        step, sums, (_, effect, variance) = self.step, self.sums, outcome.judged
        on, values = outcome.chance + TINY, outcome.scope.values
        found = {"on": on, "first": on * effect, "user": values["user"]} | outcome.coins
        if self.judged:
            found["second"] = variance.addcmul(effect, effect).mul_(on)
        if step.membership is not None:
            found["membership"] = step.membership
        # Marginals are drawn independently, so each has the spread that it has given the others.
        unit, scale = values["user/scale"], outcome.drawn.scale
        found["user/sd"] = (
            unit * outcome.conditional.weights.precision[..., : unit.shape[2]].rsqrt()
        )
        found["own/sd"] = scale * (1 + scale**2 * outcome.conditional.cells.whole).rsqrt()
        for name, apart in step.rows.apart.items():
            found |= {name: apart.mean, f"{name}/sd": apart.sd}
        for name, x in found.items():
            sums[name] = sums[name].add_(x) if self.count else x.clone()
        self.count += 1
        for name in ("on", "first") if self.judged and not self.count % BATCH else ():
            batch = (sums[name] - sums.get(f"{name}/before", 0)) / BATCH
            sums[f"{name}/squares"] = batch.square_().sum(1) + sums.get(f"{name}/squares", 0)
            sums[f"{name}/before"] = sums[name].clone()

    def restart(self) -> None:
        self.sums, self.count = {}, 0

    def mean(self, name: str, members: int | None = None) -> Tensor:
        """For each chain; or for so many `members`, each of which has a run of them."""
        mean = self.sums[name] / self.count
        return mean if members in (None, mean.shape[1]) else run_means(mean, members)

    def error(self, name: str) -> Tensor:
        """(cells,): the Monte Carlo error of a mean over all chains. Too few steps cannot tell."""
        steps, chains = self.count // BATCH * BATCH, self.sums[name].shape[1]
        if (batches := steps // BATCH * chains) < 2 or not self.judged:
            return torch.full_like(self.sums[name][:, 0], 0.5)
        centre = self.sums[f"{name}/before"].mean(1) / steps
        variance = self.sums[f"{name}/squares"] / batches - centre**2
        return (variance.clamp_(min=0) / (batches - 1)).sqrt_()

    def converged(self) -> Tensor:
        """(cells,). Only a feature's cell is judged by its effect too."""
        errors, features = self.error("on"), slice(self.step.sizes[0])
        first = self.error("first")[features] / self.step.system.likelihood.floor_unit
        errors[features] = errors[features].maximum(first)
        return errors <= MOST_ERROR

    def failures(self) -> Tensor:
        """How many cells of features with enough rows have not converged, and of how many."""
        enough = self.step.rows.support[: self.step.sizes[0]] >= JUDGED_ROWS
        return torch.stack([(enough & ~self.converged()[: len(enough)]).sum(), enough.sum()])

    def marginals(self, shared: Values, members: int = 1) -> Marginals:
        """Those under which each cell adds its mean effect, beside the `shared` means."""
        step, system, mean = self.step, self.step.system, partial(self.mean, members=members)
        found: Marginals = {n: (mean(n), mean(f"{n}/sd")) for n in ("user", *step.rows.apart)}
        shared = {name: x[:, :members] for name, x in shared.items()}
        values = shared | {"user": found["user"][0]}
        for name in step.own.values():
            values[name] = torch.zeros_like(step.prior(name, shared)[0])
        scope = system.scope(step.batch, values)
        each = self._by_order(members, "on", "first", "own/sd")
        for order, (on, first, sd) in each.items():
            if SELECTIONS[order] in system.selections:
                values[SELECTIONS[order]] = on if order == 1 else mean(SELECTIONS[order])
            if order in system.used_orders:
                forced, optional = scope.allowed(order)
                allowed = forced + optional * scope.coin(order)
                rate = step.rates(USED[order], shared)
                values[USED[order]] = ((on + 1e-6 * rate) / (allowed + 1e-6)).clamp(max=1)
            if name := step.own.get(CELLS[order], ""):
                on = scope.selection(order).clamp_min(TINY) if system.selects else on
                weight = (first / on).where(on > 1e-12, 0) - effects(system.terms, scope, order)[0]
                found[name] = weight[..., None], sd[..., None]
        return found | {name: (values[name].clamp(0, 1), None) for name in system.selections}

    def _by_order(self, members: int, *names: str) -> dict[int, tuple[Tensor, ...]]:
        parts = (self.mean(name, members).split(self.step.sizes) for name in names)
        return dict(zip(self.step.orders, zip(*parts, strict=True), strict=True))

    def tables(self, shared: Values, epsilon: float) -> dict[int, Columns]:
        """As in `Summary`. An effect is taken to be Normal, given that its cell is on."""
        step, system, tables = self.step, self.step.system, dict[int, Columns]()
        scope = system.scope(step.batch, shared)
        for order, each in self._by_order(1, "on", "first", "second").items():
            on, first, second = (x[:, 0] for x in each)
            effect = first / on
            sd = (second / on - effect**2).clamp_min(1e-12).sqrt()
            large = ndtr((effect - epsilon) / sd) + ndtr((-effect - epsilon) / sd)
            moments, coin = Moments(on, first, second, on * ndtr(effect / sd), on * large), None
            if order in system.coin_orders:
                coin = self.mean(SELECTIONS[order]).mean(1)
            tables[order] = cell_columns(system, scope, order, on, coin, moments)
        add_counts(tables, step.batch)
        columns = {"mcse": self.error("on"), "converged": self.converged()}
        if isinstance(step.rows, ChosenItems):
            columns |= {"rows": step.rows.counts[:, 0].long(), "expected": step.rows.usual(shared)}
        for name, column in columns.items():
            for table, part in zip(tables.values(), column.split(step.sizes), strict=True):
                table[name] = part
        return tables

"""A fit of the structured guide, until it has converged.

An epoch draws the shared weights, takes a step for every block of users, and then one for what they
share. Once the ELBO has stopped rising, the epochs that follow are averaged.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpfis.inference.columns import NEGLIGIBLE, TOLERATED, Columns, compact
from bpfis.inference.errors import Diverged
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Variational
from bpfis.inference.structured import scales
from bpfis.inference.structured.block import UserBlock
from bpfis.inference.structured.layout import blocks_of
from bpfis.inference.structured.running import BATCH
from bpfis.inference.structured.shared import Messages, SharedStep
from bpfis.inference.structured.users import SIZE, TEMPERATURE
from bpfis.inference.svi import em
from bpfis.inference.svi.elbo import Weights
from bpfis.inference.svi.guide import Guide
from bpfis.inference.team import Team
from bpfis.inference.threads import side_by_side
from bpfis.inference.validation import Validation
from bpfis.model.generative import Model
from bpfis.model.likelihoods.normal import LEAST_LOG_NOISE
from bpfis.model.rng import generator_for, normal
from bpfis.model.sparse.batch import PERSONAL, Batch, Keys, make_batch
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.scoring import Values

# The ELBO has stopped rising when `BATCH` epochs gain less than this for each row.
PLATEAU, FEWEST_WARM, MOST_WARM = 0.005, 12, 100
FALL = 0.02, 30.0  # a loss in as many epochs that is not chance: for each row, and in all
# The epochs that are averaged: at least and at most; and fewer where they would visit more rows.
FEWEST, MOST, MOST_ROWS = 8, 64, 30_000_000
SETTLED = 3  # epochs before priors move. Weights that have not yet moved would mislead them.
REGROUPED = (6, 12)  # the epochs in which groups are searched for afresh


class Course(NamedTuple):
    epochs: int | None  # None: until it has converged
    seed: int
    learns: bool = True  # the priors, and the likelihood's own parameters
    tallies: bool = True  # it keeps the tables of selections, if they converge
    learning_rate: float = SIZE


def batches_of(model: Model, rows: Observations, size: int, team: Team) -> list[Batch]:
    """This worker's blocks, from rows sorted by user."""
    users, counts = rows.user.unique_consecutive(return_counts=True)
    if not team.sharded:
        if len(users) < team.size:
            raise ValueError(f"{team.size} workers cannot share {len(users)} users")
        users, counts = (x[team.rank :: team.size] for x in (users, counts))
    parts = (rows.take(rows.index_of(users[block])[1]) for block in blocks_of(counts, size))
    return [make_batch(model.design, part, model.system.orders) for part in parts]


def keys_of(model: Model, batches: list[Batch], team: Team) -> Keys:
    """Those of this worker's users, and the shared ones of all workers."""
    keys = {
        x: torch.cat([batch.keys[x] for batch in batches]).unique() for x in model.system.spaces
    }
    return {n: x if n in PERSONAL else team.concatenate(x).unique() for n, x in keys.items()}


class StructuredFit:
    """Its whole state is `state()`, so a fit can stop after any epoch."""

    def __init__(
        self, start: Variational, batches: list[Batch], course: Course, team: Team
    ) -> None:
        """It changes the guide of `start`, which has rows for just the keys of `keys_of`."""
        self.start, self.guide, self.course, self.team = start, start.fitted, course, team
        self.check: Validation | None = None
        self.rows = team.total(sum(map(len, batches)))
        self.most = min(max(MOST_ROWS // self.rows // BATCH * BATCH, FEWEST), MOST)
        self.judged = course.tallies and team.size == 1 and self.most > 2 * FEWEST
        self.judged &= start.system.selects
        self.blocks = [UserBlock(start, batch, self.judged) for batch in batches]
        support = {
            n: torch.zeros_like(start.keys[self.blocks[0].shared[n]]) for n in self.blocks[0].plain
        }
        for block in self.blocks:
            for name, source in block.plain.items():
                entries = replace(block.batch, _entries={}).entries(source)  # not kept
                support[name].index_add_(
                    0,
                    block.places[block.shared[name]],
                    entries.columns.bincount(minlength=entries.width),
                )
        support = {name: team.sum(x) for name, x in support.items()}
        self.shared = SharedStep(self.guide, start.keys["users"], support, team)
        for block in self.blocks:
            block.pick(self.shared.columns)
        self.records: list[list[float]] = []  # by epoch: ELBO, validation loss, temperature
        self.warm = 0  # the epochs that are left out, once that is known
        self.average = Values()

    @property
    def total(self) -> int | None:
        return self.course.epochs

    @property
    def best_epoch(self) -> int:
        return len(self.records)

    def epochs(self) -> Iterator[list[float]]:
        """Run the epochs that remain, yielding each one's record."""
        on_host = self.start.design.device.type == "cpu"
        with side_by_side(len(self.blocks) if on_host else 1) as each:
            while not self._finished():
                self._restart()
                total = float(self.step(each))
                if not math.isfinite(total):
                    raise Diverged(
                        f"the fit diverged in epoch {len(self.records) + 1}: try a "
                        f"`learning_rate=` below {self.course.learning_rate:g}"
                    )
                for block in self.blocks:
                    block.rows.make_room(block.wanted)
                self._regroup()
                self._accumulate()
                done, loss = len(self.records) + 1, math.nan
                if self.check and (not done % BATCH or done == self.course.epochs):
                    loss = self.check(self._marginals())
                self.records.append([total, loss, TEMPERATURE])
                yield self.records[-1]

    def step(self, each: Callable[..., Iterator[Any]] = map) -> Tensor:
        """One epoch, in which the host never waits for the device. It returns the ELBO."""
        guide, team, epoch = self.guide, self.team, len(self.records)
        size = self.course.learning_rate / 2 ** min(len(self._falls()), 3)
        size = size if epoch or not self.course.learns else 1.0
        learns, hyper = self.course.learns and epoch >= SETTLED, self._hyper(guide)
        drawn, divergence = self._draw(epoch)

        def run(number: int) -> Values:
            block, path = self.blocks[number], (self.course.seed, epoch, team.rank, number)
            rng = generator_for(divergence.device, *path)
            return block(block.given(hyper, drawn), rng, size, learns)

        sums = {f"tables/{name}": torch.zeros_like(guide.tables[name]) for name in drawn}
        of_users = torch.zeros_like(guide.tables["user"])
        for block, found in zip(self.blocks, each(run, range(len(self.blocks))), strict=True):
            of_users.index_add_(0, block.places["users"], found.pop("users"))
            for name, x in found.items():
                if name.startswith("tables/"):
                    sums[name].index_add_(0, block.places[block.shared[name[7:]]], x)
                else:
                    sums[name] = sums[name] + x if name in sums else x
        sums = team.sum_each(sums)
        self.shared(Messages(under("tables", sums), of_users, sums["columns"]), drawn, size, learns)
        guide.hyper |= scales.of_users(guide.model, under("priors", sums), guide.hyper)
        for name, message in under("points", sums).items() if self.course.learns else ():
            self._move_point(name, *message)
        return sums["elbo"] - divergence

    def _hyper(self, guide: Guide) -> Values:
        return {name: x[:, None] for name, x in guide.hyper.items()}

    def _draw(self, epoch: int) -> tuple[Values, Tensor]:
        """The shared tables, and their KL. Every other epoch mirrors the last, to cancel noise."""
        guide, drawn, divergences = self.guide, Values(), list[Tensor]()
        pair, sign = (epoch // 2, (-1) ** epoch) if self.warm else (-1 - epoch, 1)
        rng = generator_for(guide.model.design.device, self.course.seed, pair)
        for name in self.shared.sites:
            weights = Weights(guide.tables[name][:, 0], guide.tables[name][:, 1], rng)
            drawn[name] = weights.loc.addcmul(weights.scale, normal(weights.loc, rng), value=sign)
            divergences.append(weights.divergence(*self.shared.prior(name)).sum())
        for name, scale in guide.model.system.points.items():
            height = (guide.hyper[name][0] / scale) ** 2 + math.log(2 * math.pi * scale**2)
            divergences.append(height / 2)
        return drawn, torch.stack(divergences).sum()

    def _move_point(self, name: str, gradient: Tensor, curvature: Tensor) -> None:
        """Half a step, since users' and features' noise move for the same cause."""
        hyper, prior = self.guide.hyper, self.guide.model.system.points[name] ** -2
        step = ((gradient - prior * hyper[name]) / (curvature + prior)).clamp(-1, 1)
        hyper[name] = hyper[name] + self.course.learning_rate / 2 * step
        if name == "log_noise":
            hyper[name] = hyper[name].clamp_min(LEAST_LOG_NOISE)

    def _regroup(self) -> None:
        guide, epoch = self.guide, len(self.records)
        if guide.model.priors.groups == 1 or epoch < REGROUPED[0] * self.course.learns:
            return
        for block in self.blocks:
            guide.tables["gate"][block.places["cells"]] = block.step.evidence[1][:, 0]
        rng = generator_for(guide.model.design.device, self.course.seed, epoch)
        em.update_groups(guide, self.team, rng, self.course.learns and epoch in REGROUPED)

    def _shared_state(self) -> Values:
        return self.guide.hyper | nested(table={n: self.guide.tables[n] for n in self.shared.sites})

    def _accumulate(self) -> None:
        share = 1 / self.blocks[0].running.count
        for name, x in self._shared_state().items():
            self.average[name] = x.clone() if share == 1 else self.average[name].lerp(x, share)

    def _heights(self) -> list[float]:
        """The mean ELBO of each whole `BATCH` of epochs so far."""
        ends = range(BATCH, len(self.records) + 1, BATCH)
        return [sum(x[0] for x in self.records[end - BATCH : end]) / BATCH for end in ends]

    def _falls(self) -> list[int]:
        """The epochs after which the ELBO had clearly fallen. Each halves the steps."""
        most = FALL[0] * self.rows + FALL[1]
        return [BATCH * n for n, (a, b) in enumerate(pairwise(self._heights()), 2) if b < a - most]

    def _restart(self) -> None:
        """Until it is warm, only the latest few epochs are averaged."""
        done, epochs = len(self.records), self.course.epochs
        fell = done in self._falls()
        due = not done % BATCH or (epochs and done == epochs // 3)
        if not done or not due or (self.warm and not fell):
            return
        if epochs:
            warm = done >= epochs // 3
        else:
            fewest = FEWEST_WARM + BATCH * (self.guide.model.priors.groups > 1)
            before, now = [-math.inf, *self._heights()][-2:]
            level = now - before < PLATEAU * self.rows and not fell
            warm = done >= MOST_WARM or (done >= fewest and level)
            if warm and level and self.most == FEWEST:  # epochs are dear, so these level ones count
                self.warm = done - BATCH
                return
        self.warm = done * warm
        for block in self.blocks:
            block.running.restart()

    def _finished(self) -> bool:
        if self.course.epochs:
            return len(self.records) >= self.course.epochs
        count = self.blocks[0].running.count
        if not self.warm or count % BATCH or count < min(2 * FEWEST, self.most):
            return False
        return count >= self.most or not self.judged or self._converged(0.8 * TOLERATED)

    def _converged(self, tolerated: float) -> bool:
        failed, cells = torch.stack([x.running.failures() for x in self.blocks]).sum(0).tolist()
        return failed <= tolerated * cells

    def _marginals(self) -> Variational:
        """The averages so far, for this worker's users."""
        tables = under("table", self.average)
        guide = replace(self.guide, hyper={name: self.average[name] for name in self.guide.hyper})
        hyper, means = self._hyper(guide), {name: x[:, 0] for name, x in tables.items()}
        tables = {
            name: torch.empty_like(x) for name, x in guide.tables.items() if name not in tables
        } | tables
        for block in self.blocks:
            found = block.running.marginals(block.given(hyper, means))
            for name, rows in guide.rows_for(block.batch.keys, found).items():
                tables[name][block.places[guide.sites[name].space]] = rows
        return Variational.of(replace(guide, tables=tables), self.start.rows, self.start.seed)

    def posterior(self) -> Variational:
        found, tallies = self._marginals(), Values()
        if self.judged and self.blocks[0].running.count >= FEWEST and self._converged(TOLERATED):
            tallies = self._tallies(found)
        return replace(found.with_guide(found.fitted.collected(self.team)), tallies=tallies)

    def _tallies(self, found: Variational) -> Values:
        means = {name: found.fitted.tables[name][:, 0] for name in self.shared.sites}
        each = [
            x.running.tables(x.given(found.stacked_hyper, means), NEGLIGIBLE) for x in self.blocks
        ]
        tables: dict[int, Columns] = {}
        for order, first in each[0].items():
            place = torch.cat([x[order]["key"] for x in each]).argsort()
            tables[order] = {n: torch.cat([x[order][n] for x in each])[place] for n in first}
        tallies, users = compact(tables), found.keys["users"]
        if found.model.priors.groups > 1:
            chance = torch.cat([x.running.mean("membership")[:, 0] for x in self.blocks])
            place = torch.cat([x.places["users"] for x in self.blocks]).argsort()
            tallies |= nested(membership={"key": users, "chance": chance[place]})
        return tallies | {"users": users}

    def state(self) -> Values:
        blocks = {str(number): block.state() for number, block in enumerate(self.blocks)}
        parts = {"guide": self._shared_state(), "average": self.average}
        state = nested(**parts, shared=self.shared.state(), **blocks)
        records = torch.tensor(self.records, dtype=torch.float64)
        return state | {"records": records, "warm": torch.tensor(self.warm)}

    def restore(self, state: Values) -> None:
        self.guide.tables |= under("guide/table", state)
        self.guide.hyper = {name: state[f"guide/{name}"] for name in self.guide.hyper}
        self.average = under("average", state)
        self.shared.restore(under("shared", state))
        for number, block in enumerate(self.blocks):
            block.restore(under(str(number), state))
        self.records, self.warm = state["records"].tolist(), int(state["warm"])

"""Full Bayes: chains over everything, from a guide or from an earlier fit's draws."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from bpfis.inference.devices import HOST, moved
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.kernels.noise import ClickWeights
from bpfis.inference.mcmc.kernels.ordinal import Latent
from bpfis.inference.mcmc.log import Log
from bpfis.inference.mcmc.record import STRETCHES, Record, posterior_of, verdict_of
from bpfis.inference.mcmc.samplers import of_everything, opening
from bpfis.inference.mcmc.state import Grouping, State
from bpfis.inference.mcmc.target import Target
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Draws, Posterior
from bpfis.inference.svi.guide import places_of
from bpfis.inference.threads import side_by_side
from bpfis.model.sparse.batch import make_batch
from bpfis.model.terms.scoring import Values

DRAWS = 20  # kept, from all chains together
# By default: the sweeps that are left out; those before the first check; and how often they double.
WARM_UP, FIRST_CHECK, DOUBLINGS = 40, 120, 3
# Choices are predicted from draws and not from means, so they need more, as far as room allows.
DRAWS_OF_SETS, SWEEPS_OF_SETS, MOST_NUMBERS = 480, (60, 240), 40_000_000
ROWS_AT_ONCE = 1_000_000  # between two reports of progress
LONG = 8  # a run is long enough for kernels to take turns, at so many sweeps between kept draws


class Length(NamedTuple):
    warm_up: int
    kept: int  # the sweeps after that
    draws: int  # of each chain

    def ends(self) -> list[int]:
        """The sweeps after which a draw is kept."""
        return [self.warm_up + self.kept * (n + 1) // self.draws for n in range(self.draws)]


def _target(start: Posterior) -> Target:
    system = start.system
    listed = system.selects or system.listed_orders or len(system.orders) > 1
    return Target(
        start.model, make_batch(start.design, start.rows, system.orders if listed else range(0))
    )


class FullChains:
    """Their whole state is `state()`, so they can stop at any report and go on as before.

    With no `sweeps`, they double their length until they are precise. With `traced`, each also
    logs about so many of its sweeps.
    """

    def __init__(self, start: Posterior, count: int, sweeps: int | None, traced: int = 0) -> None:
        self.device, start = start.design.device, moved(start, HOST)
        first, self.rows, self.seed = _target(start), start.rows, start.seed
        usual, most = (WARM_UP, FIRST_CHECK), DRAWS
        if not start.system.likelihood.from_means:
            sites = start.system.sites.values()
            numbers = sum(len(first.batch.keys[x.space]) * max(x.width, 1) for x in sites)
            usual, most = SWEEPS_OF_SETS, min(max(MOST_NUMBERS // numbers, DRAWS), DRAWS_OF_SETS)
        warm_up, kept = (sweeps // 4, sweeps - sweeps // 4) if sweeps else usual
        draws = max(min(most // count, kept) // 2 * 2, STRETCHES)  # even, so that it halves
        self.length = Length(warm_up, kept, draws)
        self.most = sweeps or warm_up + (kept << DOUBLINGS)
        self.chains, self.records = list[Chain](), [Record(first) for _ in range(count)]
        self.logs = [Log(first, traced) for _ in range(count * Log.suits(first, count * traced))]
        for number in range(count):
            target, values = first.twin(), start.draws(first.batch.keys, [number])
            seed = start.seed, 2**32 + number
            values = opening(target, values, seed)
            self.chains.append(Chain(target, of_everything(target), values, seed))

    @property
    def done(self) -> int:
        return self.chains[0].done

    def sweeps(self) -> Iterator[None]:
        """Run those that remain, a few at a time, so that threads seldom wait for each other."""
        most = max(ROWS_AT_ONCE // len(self.rows), 1)
        with side_by_side(len(self.chains)) as each:
            while self.done < self.length.ends()[-1] or self._lengthened():
                stops = (self.length.warm_up, *self.length.ends())
                stop = min(self.done + most, *(n for n in stops if n > self.done))
                list(each(partial(self._run, stop), range(len(self.chains))))
                yield

    def _run(self, stop: int, number: int) -> None:
        warm_up, kept, draws = self.length
        chain = self.chains[number]
        record = self.records[number]
        if stop <= warm_up:  # in which no kernel rests: where pairs matter, their scale must climb
            return chain.warm_up(stop - chain.done)
        logs = [partial(self.logs[number], kept)] if self.logs else []
        chain.run(stop - chain.done, record, *logs, long=kept >= LONG * min(draws, DRAWS))
        if stop in self.length.ends():
            record.keep(chain, draws)

    def _lengthened(self) -> bool:
        if self.done == self.most or verdict_of(self.records).precise:
            return False
        self.length = self.length._replace(kept=2 * self.length.kept)
        for record in self.records:
            record.halve()
        return True

    def posterior(self) -> Draws:
        """It empties the chains."""
        self.chains = []
        draws = moved(posterior_of(self.records, self.rows, self.seed), self.device)
        draws.logs.extend(self.logs)
        return draws

    def state(self) -> Values:
        state = {"done": torch.tensor([self.done, self.length.kept])}
        for number, (chain, record) in enumerate(zip(self.chains, self.records, strict=True)):
            now = chain.state
            mine = nested(values=now.values, record=record.state()) | {"score": now.score}
            rows = {"latent": now.latent, "row_noise": now.row_noise}  # which outlast a sweep
            mine |= {name: x for name, x in rows.items() if x is not None}
            mine |= nested(grouping=now.grouping._asdict() if now.grouping else {})
            state |= nested(**{str(number): mine})
        return state

    def restore(self, state: Values) -> None:
        done, kept = state["done"].tolist()
        self.length = self.length._replace(kept=kept)
        for number, (chain, record) in enumerate(zip(self.chains, self.records, strict=True)):
            mine = under(str(number), moved(state, HOST))
            grouping = Grouping(**parts) if (parts := under("grouping", mine)) else None
            rows = mine["score"], mine.get("latent"), mine.get("row_noise")
            chain.state, chain.done = State(under("values", mine), *rows, grouping=grouping), done
            record.restore(under("record", mine))


def continued(old: Draws, warm_up: int, sweeps: int) -> Draws:
    """Every kept draw goes on for some sweeps, under a posterior that has changed a little.

    The draws stay as far apart as the whole fit made them, where running its chains on for the
    same work would give some that are nearly alike.
    """
    device, old = old.design.device, moved(old, HOST)
    first = _target(old)
    keys, places = first.batch.keys, places_of(old.keys, first.batch.keys)

    @torch.no_grad()
    def run(members: tuple[int, int]) -> Record:
        target, record = first.twin(), Record(first)
        kernels = of_everything(target)
        for member in range(*members):
            values = old.draws(keys, [old.numbers[member]], places)
            # A new item's rows all look like outliers until it has moved, so it first moves
            # without their weights.
            opening = [
                x for x in kernels if isinstance(x, Latent | ClickWeights) or x.updates == ["item"]
            ]
            chain = Chain(target, opening, values, (old.seed, len(old.rows), 2**33 + member))
            chain.run(1)
            chain.kernels = kernels
            chain.warm_up(warm_up)
            chain.run(sweeps, record, long=sweeps >= LONG)
            record.keep(chain, members[1] - members[0])
        return record

    with side_by_side(old.chains) as each:
        records = list(each(run, pairwise(range(0, old.members + 1, old.members // old.chains))))
    return moved(posterior_of(records, old.rows, old.seed), device)

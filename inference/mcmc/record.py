"""What is kept of full chains: a few plain draws, and the means of every sweep beside them."""

from dataclasses import replace

import torch

from bpfis.inference.averages import Average, error, mean
from bpfis.inference.columns import (
    JUDGED_ROWS,
    MOST_ERROR,
    NEGLIGIBLE,
    TOLERATED,
    WELL_OBSERVED,
    add_counts,
    compact,
    halved,
    rows_of,
)
from bpfis.inference.errors import Diverged
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.grouping import GROUPED, renumbering
from bpfis.inference.mcmc.tally import Tally, converged, tables_of
from bpfis.inference.mcmc.target import Target
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Convergence, Draws
from bpfis.model.sparse.batch import CELLS, ORDER
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import run_means, spaced
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import SELECTIONS, Values

# Each chain is cut into so many stretches for its errors, and so many for its weights' means.
# Embeddings slowly turn, so a mean over a whole chain would blur them.
STRETCHES, MEANS = 4, 2
WATCHED_ROWS = 2000
# Chains are precise at this root mean square error, in the probabilities that are well observed.
PRECISE = 0.022


class Record:
    """The collector of one full chain."""

    def __init__(self, target: Target) -> None:
        system, self.target = target.system, target
        self.tally = Tally(system, NEGLIGIBLE) if system.selects else None
        gated = CELLS.values() if system.selects else ()  # the tally has those
        names = (name for name, site in system.weights.items() if site.space not in gated)
        self.weights, self.scores = {name: Average() for name in ("offset", *names)}, Average()
        self.rates = {f"{name}/rate": Average() for name in target.priors.beta_rates(system)}
        self.draws: list[Values] = []

    def __call__(self, chain: Chain) -> None:
        if self.tally:
            self.tally(chain)
        self.scores.add(
            spaced(
                self.target.likelihood.watched(self.target.batch, chain.state.score), WATCHED_ROWS
            )
        )
        for name, average in (self.weights | self.rates).items():
            average.add(chain.state.values[name])

    def keep(self, chain: Chain, draws: int) -> None:
        """Keep its state, as one of so many draws. That may end a stretch."""
        if not chain.state.score.isfinite().all():
            raise Diverged("the Gibbs sampler diverged; fit with `refine='none'`")
        sites, values = self.target.system.sites, chain.state.values
        self.draws.append({n: x[:, 0].half() if n in sites else x[:, 0] for n, x in values.items()})
        for average in self._marked if len(self.draws) * STRETCHES % draws < STRETCHES else ():
            average.mark()

    def halve(self) -> None:
        """Make room for as many sweeps again."""
        self.draws = self.draws[1::2]
        for average in self._marked:
            average.marks = average.marks[1::2]

    @property
    def _marked(self) -> list[Average]:
        return [*self._shared, *(self.tally.judged if self.tally else ())]

    @property
    def _averages(self) -> list[Average]:
        return [*self._shared, *(self.tally.averages if self.tally else ())]

    @property
    def _shared(self) -> list[Average]:
        return [self.scores, *self.weights.values(), *self.rates.values()]

    def state(self) -> Values:
        draws = {f"draw{n}": draw for n, draw in enumerate(self.draws)}
        return nested(**draws, **{str(n): x.state() for n, x in enumerate(self._averages)})

    def restore(self, state: Values) -> None:
        for number, average in enumerate(self._averages):
            average.restore(under(str(number), state))
        self.draws = []
        while draw := under(f"draw{len(self.draws)}", state):
            self.draws.append(draw)


def verdict_of(records: list[Record]) -> Convergence:
    """It judges the same means that predictions and tables give."""
    target, tallies = records[0].target, [x.tally for x in records if x.tally]
    unit, precise = target.likelihood.floor_unit, True
    passes = {"predictions": error(*(x.scores for x in records)) <= NEGLIGIBLE * unit}
    if tallies:
        rows, cells = rows_of(target.batch, 1), [tally.moments[1] for tally in tallies]
        passes["selections"] = converged(cells, target.system)[rows >= JUDGED_ROWS]
        errors = error(*(x.on for x in cells))[rows >= WELL_OBSERVED]
        precise = not errors.square().mean().sqrt() > PRECISE
    for name in records[0].rates:
        kind = "features' rates" if name == "gate/rate" else "pairs' rates"
        passes[kind] = error(*(x.rates[name] for x in records)).flatten() <= MOST_ERROR
    passed = {kind: [int(x.sum()), len(x)] for kind, x in passes.items()}
    predicts, *others = (count >= (1 - TOLERATED) * of for count, of in passed.values())
    done = predicts and all(others)
    # Gates over shared weights stay on the side where they began, however long chains run.
    return Convergence(
        passed, predicts, done, done and precise if target.system.tastes else predicts
    )


def posterior_of(records: list[Record], rows: Observations, seed: int) -> Draws:
    """It takes the records' draws away, since they can be large."""
    target, tallies = records[0].target, [x.tally for x in records if x.tally]
    verdict = verdict_of(records)
    system, batch, means, found = target.system, target.batch, Values(), Values()
    for name in records[0].weights:
        each = [record.weights[name].stretches() for record in records]
        means[name] = torch.cat([run_means(x, min(MEANS, x.shape[1])) for x in each], 1)
    if tallies:
        means |= _selected_means(target, tallies, means)
        tables = tables_of(tallies, system.scope(batch, means))
        add_counts(tables, batch)
        found = compact(tables) | {"users": batch.keys["users"]}
        if target.priors.groups > 1:
            _number_alike(records, [tally.membership for tally in tallies])
            chance = mean(*(tally.membership for tally in tallies))
            found |= nested(membership={"key": batch.keys["users"], "chance": chance})
    states = [draw for record in records for draw in record.draws]
    for record in records:
        record.draws, record.tally = [], None
    del tallies
    draws = Draws.of(target.model, batch.keys, rows, seed, states, len(records))
    means = means if system.likelihood.from_means else {}
    averages = {name: halved(x) for name, x in means.items()}
    return replace(draws, averages=averages, tallies=found, verdict=verdict)


def _number_alike(records: list[Record], memberships: list[Average]) -> None:
    """Groups have no names, unless they are segments, so chains can come to swap them."""
    for record, membership in zip(records, memberships, strict=True):
        if record.target.priors.design.segment is None:
            order = renumbering(mean(memberships[0]), mean(membership))
            membership.total = membership.total[..., order]
            for draw in record.draws:
                draw |= {name: draw[name][..., order] for name in GROUPED}


def _selected_means(target: Target, tallies: list[Tally], shared: Values) -> Values:
    """Selections' means; and the own weights under which each cell adds its mean effect."""
    system, count = target.system, shared["offset"].shape[1]
    means = {
        site.name: mean(*(x.selections[site] for x in tallies))[:, None].expand(-1, count)
        for site in system.selections.values()
    }
    no_coins = {f"{SELECTIONS[order]}/rate": torch.zeros(()) for order in system.orders}
    for site in (site for site in system.weights.values() if site.space in CELLS.values()):
        order = ORDER[site.space]
        none = torch.zeros(()).expand(len(target.batch.keys[site.space]), count, 1)
        scope = system.scope(target.batch, shared | means | no_coins | {site.name: none})
        first = mean(*(x.moments[order].first for x in tallies))[:, None]
        weight = (
            first / scope.selection(order).clamp_min(1e-4) - effects(system.terms, scope, order)[0]
        )
        means[site.name] = weight[..., None]
    return means

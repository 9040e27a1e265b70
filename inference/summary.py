"""Each user's posterior over their selections, reduced to what tables report."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from bpfis.inference.averages import Average, error, mean
from bpfis.inference.columns import (
    JUDGED_ROWS,
    NEGLIGIBLE,
    Columns,
    Moments,
    add_counts,
    cell_columns,
    moments,
    rows_of,
)
from bpfis.inference.devices import moved
from bpfis.inference.mcmc.tally import Tally, tables_of
from bpfis.inference.mcmc.users import arrive, users_chain
from bpfis.inference.nesting import under
from bpfis.inference.posterior import Posterior
from bpfis.inference.structured.alone import Alone, groups_of
from bpfis.inference.threads import side_by_side
from bpfis.inference.user_rows import evidence_rows, user_chunks
from bpfis.model.sparse.batch import CELLS, Keys, make_batch
from bpfis.model.sparse.design import Design
from bpfis.model.sparse.matrix import spans, take
from bpfis.model.system import System
from bpfis.model.terms.parts import mean_effects
from bpfis.model.terms.scoring import Scope

# After SVI: so many chains, each on its own draw of the shared weights. After full chains, one
# on each kept draw, up to the most.
CHAINS, MOST_CHAINS = 16, 64
# A run is followed by a longer while that would lower its probabilities' mean Monte Carlo error to
# this, unless for all users it would visit more than so many entries of rows.
SWEEPS, TOLERATED_ERROR, AFFORDABLE = (12, 36, 108, 324, 972), 0.008, 3_000_000
# The entries of rows that are sampled at once: in bulk, and where one user waits for an answer.
CHUNK, SMALL_CHUNK = 150_000, 4_000
STEPPED_ROWS, TALLIED_CELLS = 2048, 10_000  # that are worked out, or read, at once


@dataclass(frozen=True, eq=False)
class Summary:
    """`tables[order]` has the columns key and rows, and those of `cell_columns`.

    Order 1 has a row for every (user, gated feature). Orders 2 and 3 have one for each set that
    occurs in the user's rows, and a column coin. Implicit feedback adds a column expected, and the
    sampler the columns mcse and converged.
    """

    users: Tensor
    tables: dict[int, Columns]
    membership: Tensor | None = None  # (users, groups)

    @cached_property
    def failures(self) -> tuple[int, int]:
        """How many cells of features with enough rows have not converged, and of how many."""
        table = self.tables[1]
        cells = table["rows"] + table.get("expected", 0) >= JUDGED_ROWS
        return int((cells & ~table["converged"]).sum()), int(cells.sum())


@dataclass(frozen=True, eq=False)
class Summaries:
    """Works out users' summaries in fixed blocks, so that none depends on who else is asked for."""

    posterior: Posterior
    plain: bool  # only the marginals that scores use are wanted
    sweeps: int | None
    epsilon: float  # an effect matters when its size exceeds this

    @property
    def usual(self) -> bool:
        return not self.plain and not self.sweeps and math.isclose(self.epsilon, NEGLIGIBLE)

    @property
    def method(self) -> Callable[..., Summary]:
        """For users whom the fit has not tallied. Only chains can restate what chains found."""
        model, restates = self.posterior.model, self.posterior.members > 1 and not self.usual
        if self.plain:
            return by_guide
        if model.sums_out and not restates:
            return by_steps
        return by_gibbs if model.samples_users else by_guide

    @cached_property
    def _blocks(self) -> tuple[list[Tensor], Tensor]:
        """Their users; and each user's block, or −1."""
        posterior, design = self.posterior, self.posterior.design
        everyone = torch.arange(design.users, device=design.device)
        rest = everyone[~torch.isin(everyone, self._tallied)]
        edges = user_chunks(posterior, SMALL_CHUNK if self.method is by_gibbs else CHUNK)
        blocks = list(rest.tensor_split(torch.searchsorted(rest, edges[1:-1]).tolist()))
        if self.method is by_steps:
            blocks = [x for run in blocks for x in groups_of(posterior, run, STEPPED_ROWS)]
        sizes = everyone.new_tensor([len(block) for block in blocks])
        each = torch.cat([everyone[:0], *blocks]), torch.repeat_interleave(sizes)
        return blocks, torch.full_like(everyone, -1).index_copy_(0, *each)

    @property
    def _tallied(self) -> Tensor:
        tallies, rows = self.posterior.tallies, self.posterior.rows
        return (
            tallies["users"]
            if self.usual and tallies and self.posterior.design.features
            else rows.user[:0]
        )

    def of(self, users: Tensor) -> Iterator[Summary]:
        """Summaries that cover these users, and maybe others."""
        posterior, ready, jobs = self.posterior, torch.isin(users, self._tallied), []
        if ready.any():
            parts = users[ready].split(max(TALLIED_CELLS // posterior.design.features, 1))
            jobs += [partial(by_tallies, posterior, part) for part in parts]
        if len(rest := users[~ready]):
            (blocks, block), method = self._blocks, self.method
            given = (self.epsilon,) if method is by_guide else (self.sweeps, self.epsilon)
            wanted = block[rest].unique().tolist()
            jobs += [partial(method, posterior, blocks[n], *given) for n in wanted if n >= 0]
            if -1 in wanted:
                jobs.append(partial(by_priors, posterior, rest[block[rest] < 0], self.epsilon))
        with side_by_side(len(jobs)) as each:
            yield from each(lambda job: torch.no_grad()(job)(), jobs)


def by_gibbs(posterior: Posterior, users: Tensor, sweeps: int | None, epsilon: float) -> Summary:
    """An effect matters when its size exceeds `epsilon`."""
    draws = posterior.spread(CHAINS)[:: -(-posterior.members // MOST_CHAINS)]
    chain = users_chain(posterior, users, draws)
    lengths = [sweeps] if sweeps else SWEEPS
    before = 1.0
    system, batch = chain.target.system, chain.target.batch
    entries = len(batch) + sum(cells.entries.entries for cells in batch.cells.values())
    entries = entries * len(posterior.rows) // max(int(posterior.rows.index_of(users)[0].sum()), 1)
    arrive(chain, posterior, max(lengths[0] * 3 // 4, 4))
    for length in lengths:
        chain.run(length, tally := Tally(system, epsilon))
        now = float(error(tally.moments[1].on)[rows_of(batch, 1) > 0].mean())
        # What stops falling is the part that comes from having few draws of the shared weights.
        if not TOLERATED_ERROR < now < 0.8 * before or 3 * length * entries > AFFORDABLE:
            break
        before = now
    tables = tables_of([tally], chain.target.scope(chain.state))
    add_counts(tables, batch)
    membership = mean(tally.membership) if chain.state.grouping else None
    return moved(Summary(users, tables, membership), users.device)


def by_steps(posterior: Posterior, users: Tensor, steps: int | None, epsilon: float) -> Summary:
    """By the structured guide, for users who have rows."""
    alone = Alone(posterior, users, every_cell=True)
    running = alone.averaged(steps, judged=True)
    membership = None if alone.step.membership is None else running.mean("membership").mean(1)
    return Summary(users, running.tables(alone.shared, epsilon), membership)


def by_priors(posterior: Posterior, users: Tensor, epsilon: float) -> Summary:
    """`by_steps`, for users who have no rows."""
    found = by_guide(posterior, users, epsilon)
    for table in found.tables.values():
        nothing = torch.zeros_like(table["probability"])
        table |= {"mcse": nothing, "converged": nothing == 0}
        table |= dict.fromkeys(posterior.system.likelihood.other_evidence, nothing)
    return found


def by_tallies(posterior: Posterior, users: Tensor) -> Summary:
    """What the fit found as it ran. Draws fill in the cells that have no rows."""
    system, size = posterior.system, posterior.design.features
    batch = make_batch(posterior.design, posterior.rows.between(0, 0), range(0), users)
    values = posterior.draws(batch.keys, posterior.spread(CHAINS))
    scope, tables = system.scope(batch, values), {}
    for order in (1, *system.orders):
        every = under(str(order), posterior.tallies)
        first, last = (
            torch.searchsorted(every["key"], x * size**order) for x in (users, users + 1)
        )
        index = spans(first, last - first)[1]
        table = tables[order] = {name: take(column, index) for name, column in every.items()}
        table |= {name: x.float() for name, x in table.items() if x.is_floating_point()}
        table["total"] = table["population"] + table["probability"] * table["effect"]
    keys = batch.keys["cells"]
    rates = posterior.model.priors.rate("gate", keys, values).expand(len(keys), -1)
    rate, errors = rates.mean(1), error(Average(rates, 1))
    prior = drawn_columns(system, scope, 1, rate, None, NEGLIGIBLE)
    prior |= {"key": keys, "rows": torch.zeros_like(keys), "mcse": errors, "converged": keys >= 0}
    population = posterior.stacked_means({"features": batch.keys["features"]}).get("population")
    if population is not None:  # as in the cells that have rows
        prior["population"] = take(population.mean((1, 2)), keys % size).half().float()
    prior["total"] = prior["population"] + rate * prior["effect"]
    place = torch.searchsorted(keys, tables[1]["key"])
    tables[1] = {name: prior[name].index_copy(0, place, x) for name, x in tables[1].items()}
    if groups := under("membership", posterior.tallies):
        return Summary(users, tables, groups["chance"][torch.searchsorted(groups["key"], users)])
    return Summary(users, tables)


def drawn_columns(
    system: System, draws: Scope, order: int, on: Tensor, coin: Tensor | None, epsilon: float
) -> Columns:
    """`cell_columns`, where the effects are draws that do not depend on the selections."""
    each = moments(mean_effects(system.terms, draws, order), 1.0, epsilon)
    return cell_columns(system, draws, order, on, coin, Moments(*(x.mean(1) for x in each)))


def owned_keys(design: Design, keys: Keys) -> Keys:
    """Keys in which each user has cells of their own, with those of their owner instead."""
    owned = dict(keys)
    for order, space in CELLS.items():
        if space in keys:
            span = max(design.features, 1) ** order
            owned[space] = design.owners(keys[space] // span) * span + keys[space] % span
    return owned


def by_guide(posterior: Posterior, users: Tensor, epsilon: float) -> Summary:
    """The guide's own probabilities, which ignore how selections depend on each other."""
    design, system = posterior.design, posterior.system
    rows = evidence_rows(posterior, users)
    batch = make_batch(replace(design, owner=None), rows, system.orders, users)
    keys = owned_keys(design, batch.keys)
    means = [system.scope(batch, values) for values in posterior.means(keys)]
    draws, tables = system.scope(batch, posterior.draws(keys, list(range(CHAINS)))), {}
    for order in batch.cells:
        on, coin = torch.ones(len(keys[CELLS[order]]), device=users.device), None
        if system.heredity:
            on = on * torch.stack([scope.selection(order) for scope in means]).mean(0)
        if system.heredity and system.heredity.has_coin and order > 1:
            coin = torch.stack([scope.coin(order) for scope in means]).mean(0).expand_as(on)
        tables[order] = drawn_columns(system, draws, order, on, coin, epsilon)
    add_counts(tables, batch)
    membership = [posterior.model.priors.membership(users, hyper) for hyper in posterior.hypers]
    return Summary(users, tables, torch.stack(membership).mean(0))

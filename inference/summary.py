"""Each user's posterior over their selections, reduced to what tables report."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bpfis.inference.devices import moved
from bpfis.inference.mcmc.averages import Average, error, mean
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.tally import (
    JUDGED_ROWS,
    NEGLIGIBLE,
    Columns,
    Moments,
    Tally,
    add_counts,
    cell_columns,
    moments,
    rows_of,
    tables_of,
)
from bpfis.inference.mcmc.users import arrive, evidence_rows, users_chain
from bpfis.inference.nesting import under
from bpfis.inference.posterior import Draws, Posterior
from bpfis.model.likelihoods.softmax import Softmax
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


def by_gibbs(posterior: Posterior, users: Tensor, sweeps: int | None, epsilon: float) -> Summary:
    """An effect matters when its size exceeds `epsilon`."""
    kept = posterior.numbers[:: -(-posterior.members // MOST_CHAINS)]
    draws = kept if posterior.members > 1 else list(range(CHAINS))
    chain, lengths, before = (
        users_chain(posterior, users, draws),
        [sweeps] if sweeps else SWEEPS,
        1.0,
    )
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
    add_counts(tables, batch, _population_choices(chain))
    membership = mean(tally.membership) if chain.state.grouping else None
    return moved(Summary(users, tables, membership), users.device)


def by_tallies(posterior: Draws, users: Tensor) -> Summary:
    """What full chains found as they ran. Kept draws fill in the cells that have no rows."""
    system, size = posterior.system, posterior.design.features
    batch = make_batch(posterior.design, posterior.rows.between(0, 0), range(0), users)
    values = posterior.draws(batch.keys, posterior.numbers)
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


def _population_choices(chain: Chain) -> Tensor | None:
    """(rows,): for implicit feedback, the choices expected of a user with no taste of their own."""
    target, state, values = chain.target, chain.state, dict(chain.state.values)
    if not isinstance(target.likelihood, Softmax) or not target.likelihood.chooses:
        return None
    for site in (site for site in target.system.weights.values() if site.personal):
        values[site.name] = target.priors.of_weights(site, target.batch.keys[site.space], values)[0]
    values |= {n: target.rates(state, n).expand_as(values[n]) for n in target.system.selections}
    return target.likelihood.expected(target.batch, target.start(values).score).mean(1)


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
    add_counts(tables, batch, None)
    membership = [posterior.model.priors.membership(users, hyper) for hyper in posterior.hypers]
    return Summary(users, tables, torch.stack(membership).mean(0))

"""Each user's posterior over their selections, reduced to what tables report."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from bpfis.inference.mcmc.convergence import converged
from bpfis.inference.mcmc.sampler import State, Target
from bpfis.inference.mcmc.users import UserChains, draws_for_chains, evidence_rows
from bpfis.inference.nesting import under
from bpfis.inference.posterior import Draws, Posterior
from bpfis.inference.tally import (
    NEGLIGIBLE,
    Columns,
    Tally,
    add_counts,
    cell_columns,
    moments,
    observe,
    tables_of,
)
from bpfis.model.likelihoods.softmax import Softmax
from bpfis.model.sparse.batch import CELLS, Keys, make_batch
from bpfis.model.sparse.design import Design, set_members
from bpfis.model.sparse.matrix import spans, take
from bpfis.model.system import System
from bpfis.model.terms.parts import mean_effects
from bpfis.model.terms.scoring import Scope

# After SVI: two chains for each of eight draws of the shared weights.
DRAWS = [draw for draw in range(8) for _ in range(2)]
# Choices bring their alternatives and cost more, so by default they get fewer chains and warm-ups.
CHOICE_CHAINS, CHOICE_WARM_UP = 12, 5
# A run is precise enough when its probabilities' mean Monte Carlo error is within this. One is
# followed by a longer, unless for all users that would visit more than so many entries of rows.
SWEEPS, TOLERATED_ERROR, AFFORDABLE = (12, 36, 108, 324, 972), 0.008, 3_000_000
# After full chains: so many sweeps from each of their kept draws.
SWEEPS_OF_DRAWS = 2
# The entries of rows that are sampled at once: in bulk, and where one user waits for an answer.
CHUNK, SMALL_CHUNK = 150_000, 4_000
# Chains agree on a set this unlikely, whatever they say of its features.
SURELY_OFF = 0.02


@dataclass(frozen=True, eq=False)
class Summary:
    """`tables[order]` has the columns key and rows, and those of `cell_columns`.

    Order 1 has a row for every (user, gated feature). Orders 2 and 3 have one for each set that
    occurs in the user's rows, and a column coin. Implicit feedback adds a column expected, and the
    sampler a column converged.
    """

    users: Tensor
    tables: dict[int, Columns]
    membership: Tensor | None = None  # (users, groups)

    @cached_property
    def failures(self) -> tuple[int, int]:
        """How many cells of features have not converged, and how many have evidence."""
        table = self.tables[1]
        cells = table["rows"] + table.get("expected", 0) > 0
        return int((~table["converged"]).sum()), int(cells.sum())


def _beyond(gate: Tensor, effect: Tensor, epsilon: float) -> Tensor:
    """(chains, 2, cells). To differ only on how negligible an effect is, is not to disagree."""
    return torch.stack([gate.T, softshrink(gate * effect, epsilon).T], 1)


def _run(chains: UserChains, sweeps: int, epsilon: float) -> tuple[Tally, Tensor]:
    """What the sweeps observe; and gates, then effects: (chains, sweeps, 2, cells)."""
    tally, traces = Tally(), []
    for _ in range(sweeps):
        tally.add(seen := observe(chains.target, chains.sweep(), epsilon))
        gate = chains.state.values.get("gate", seen["1/on"])
        traces.append(_beyond(gate, seen["1/first"] / seen["1/on"], epsilon))
    return tally, torch.stack(traces, 1)


def by_gibbs(posterior: Posterior, users: Tensor, sweeps: int | None, epsilon: float) -> Summary:
    """An effect matters when its size exceeds `epsilon`.

    After SVI and with no `sweeps`, the chains of a small fit run for each of `SWEEPS` in turn until
    they are precise enough.
    """
    quick = posterior.system.likelihood.chooses and not sweeps
    draws, apart, lengths = DRAWS[:CHOICE_CHAINS] if quick else DRAWS, 2, list(SWEEPS)
    if isinstance(posterior, Draws) and posterior.members > 1:
        apart, lengths = max(posterior.chains, 2), [SWEEPS_OF_DRAWS]
        draws = draws_for_chains(posterior, apart, posterior.members)
    chains, lengths = UserChains(posterior, users, draws), [sweeps] if sweeps else lengths
    batch, touched = chains.batch, chains.batch.entries("cells").T.lengths > 0
    entries = len(batch) + sum(cells.entries.entries for cells in batch.cells.values())
    entries = entries * len(posterior.rows) // max(int(posterior.rows.index_of(users)[0].sum()), 1)
    chains.arrive(CHOICE_WARM_UP if quick else max(lengths[0] * 3 // 4, 4))
    for length in lengths:
        tally, traces = _run(chains, length, epsilon)
        if length == lengths[-1] or 3 * length * entries > AFFORDABLE:
            break
        gaps = (tally.sums["1/on"][:, ::2] - tally.sums["1/on"][:, 1::2])[touched] / length
        if not (gaps.square().mean(1) / (2 * len(draws))).sqrt().mean() > TOLERATED_ERROR:
            break
    tables = tables_of(chains.target.system, batch, mean := tally.means())
    add_counts(tables, batch, _population_choices(chains.target, chains.state))
    _add_convergence(tables, traces, apart, touched, batch.features)
    return Summary(users, tables, mean.get("membership"))


def _add_convergence(
    tables: dict[int, Columns], traces: Tensor, chains: int, touched: Tensor, features: int
) -> None:
    """The stretches of `traces` share no draw of the shared weights. A set follows its features."""
    traces = traces[..., touched].unflatten(0, (chains, -1)).flatten(1, 2).flatten(2)
    passed = torch.from_numpy(converged(traces.cpu().numpy())).to(touched.device)
    passed = (~touched).masked_scatter(touched, passed.view(2, len(passed) // 2).all(0))
    for order, table in tables.items():
        owner = torch.searchsorted(tables[1]["key"], table["key"] // features**order * features)
        table["converged"] = passed[owner + set_members(table["key"], features, order)].all(0)
        if order > 1:
            table["converged"] |= table["probability"] < SURELY_OFF


def by_tallies(posterior: Draws, users: Tensor) -> Summary:
    """What full chains found as they ran. Kept draws judge them, and fill in untouched cells."""
    system, chains, size = posterior.system, max(posterior.chains, 2), posterior.design.features
    batch = make_batch(posterior.design, posterior.rows.between(0, 0), range(0), users)
    values = posterior.draws(batch.keys, draws_for_chains(posterior, chains, posterior.members))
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
    keys, effect = batch.keys["cells"], mean_effects(system.terms, scope, 1)
    gate = values["gate"]
    rate = posterior.model.priors.rate("gate", keys, values).mean(1).expand(len(keys))
    prior = drawn_columns(system, scope, 1, rate, None, NEGLIGIBLE)
    prior |= {"key": keys, "rows": torch.zeros_like(keys)}
    prior["population"] = prior["population"].half().float()  # as in the cells that have rows
    prior["total"] = prior["population"] + rate * prior["effect"]
    place = torch.searchsorted(keys, tables[1]["key"])
    tables[1] = {name: prior[name].index_copy(0, place, x) for name, x in tables[1].items()}
    traces = _beyond(gate, effect, NEGLIGIBLE)[:, None]
    _add_convergence(tables, traces, chains, tables[1]["rows"] > 0, size)
    if groups := under("membership", posterior.tallies):
        return Summary(users, tables, groups["chance"][torch.searchsorted(groups["key"], users)])
    return Summary(users, tables)


def drawn_columns(
    system: System, draws: Scope, order: int, on: Tensor, coin: Tensor | None, epsilon: float
) -> Columns:
    """`cell_columns`, where the effects are draws that do not depend on the selections."""
    each = moments(system, draws, order, 1.0, epsilon)
    return cell_columns(on, coin, {name: value.mean(1) for name, value in each.items()})


def _population_choices(target: Target, state: State) -> Tensor | None:
    """(rows,): for implicit feedback, the choices expected of a user with no taste of their own."""
    if not isinstance(target.likelihood, Softmax):
        return None
    values = dict(state.values)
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
    draws, tables = system.scope(batch, posterior.draws(keys, list(range(len(DRAWS))))), {}
    for order in batch.cells:
        on, coin = torch.ones(len(keys[CELLS[order]]), device=users.device), None
        if system.heredity:
            on = on * torch.stack([scope.selection(order) for scope in means]).mean(0)
        if system.heredity and system.heredity.has_coin and order > 1:
            coin = torch.stack([scope.coin(order) for scope in means]).mean(0).expand_as(on)
        tables[order] = drawn_columns(system, draws, order, on, coin, epsilon)
    del tables[1]["coin"]
    add_counts(tables, batch, None)
    membership = [posterior.model.priors.membership(users, hyper) for hyper in posterior.hypers]
    return Summary(users, tables, torch.stack(membership).mean(0))

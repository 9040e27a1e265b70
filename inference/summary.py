"""Each user's posterior over their selections, reduced to what tables report."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from bpfis.inference.mcmc.convergence import converged
from bpfis.inference.mcmc.personal import when_on
from bpfis.inference.mcmc.sampler import State, Target
from bpfis.inference.mcmc.selections import probability
from bpfis.inference.mcmc.users import UserChains, dealt, evidence_rows
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Draws, Posterior
from bpfis.model.heredity import STRONG
from bpfis.model.likelihoods.softmax import Softmax
from bpfis.model.sparse.batch import CELLS, Batch, Keys, make_batch
from bpfis.model.sparse.design import Design
from bpfis.model.system import System
from bpfis.model.terms.parts import effects, mean_effects
from bpfis.model.terms.scoring import SELECTIONS, Scope, Values

# After SVI: two chains for each of eight draws of the shared weights.
DRAWS = [draw for draw in range(8) for _ in range(2)]
# A run is precise enough when its probabilities' mean Monte Carlo error is within this. One is
# followed by a longer, unless that would visit more than so many entries of rows.
SWEEPS, TOLERATED_ERROR, AFFORDABLE = (12, 36, 108, 324, 972), 0.008, 3_000_000
# After full chains: so many sweeps from each of their kept draws.
SWEEPS_OF_DRAWS = 2
CHUNK = 150_000
INTERVAL_Z = 1.645  # of a 90% interval
TINY = 1e-20

Columns = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Summary:
    """`tables[order]` has the columns key and rows, and those of `cell_columns`.

    Order 1 has a row for every (user, gated feature). Orders 2 and 3 have one for each set that
    occurs in the user's rows, and a column coin. Implicit feedback adds a column expected, and the
    sampler a column converged.
    """

    tables: dict[int, Columns]
    membership: Tensor | None = None  # (users, groups)


def _run(chains: UserChains, sweeps: int, epsilon: float) -> tuple[Values, Tensor]:
    """The sums of what sweeps observe; and gates, then effects: (chains, sweeps, 2, cells)."""
    sums, traces = Values(), []
    for _ in range(sweeps):
        seen = _observe(chains.target, chains.sweep(), epsilon)
        # Chains that differ only on how negligible an effect is do not disagree.
        beyond = softshrink(seen["drawn"] * seen["1/first"] / seen["1/on"], epsilon)
        traces.append(torch.stack([seen["drawn"].T, beyond.T], 1))
        for name, value in seen.items():
            sums[name] = sums[name].add_(value) if name in sums else value.float().clone()
    return sums, torch.stack(traces, 1)


def by_gibbs(posterior: Posterior, users: Tensor, sweeps: int | None, epsilon: float) -> Summary:
    """An effect matters when its size exceeds `epsilon`.

    After SVI and with no `sweeps`, the chains run for each of `SWEEPS` in turn until they are
    precise enough.
    """
    draws, apart, lengths = DRAWS, 2, list(SWEEPS)
    if isinstance(posterior, Draws) and len(posterior.hypers) > 1:
        apart, lengths = max(posterior.chains, 2), [SWEEPS_OF_DRAWS]
        draws = dealt(posterior, apart, len(posterior.hypers))
    chains, lengths = UserChains(posterior, users, draws), [sweeps] if sweeps else lengths
    batch, rule = chains.batch, posterior.system.heredity or STRONG
    touched = batch.entries("cells").T.lengths > 0
    entries = sum(cells.entries.entries for cells in batch.cells.values())
    chains.arrive(max(lengths[0] * 3 // 4, 4))
    for length in lengths:
        sums, traces = _run(chains, length, epsilon)
        if length == lengths[-1] or 3 * length * entries > AFFORDABLE:
            break
        gaps = (sums["1/on"][:, ::2] - sums["1/on"][:, 1::2])[touched] / length
        if not (gaps.square().mean(1) / (2 * len(draws))).sqrt().mean() > TOLERATED_ERROR:
            break
    mean = {name: total.mean(1) / length for name, total in sums.items()}
    chance = mean["1/on"]
    tables = {1: cell_columns(chance, None, under("1", mean))}
    del tables[1]["coin"]
    # The halves of `draws` share no draw of the shared weights, and after full chains no chain.
    traces = traces[..., touched].unflatten(0, (apart, -1)).flatten(1, 2).flatten(2)
    passed = torch.from_numpy(converged(traces.cpu().numpy())).to(users.device)
    passed = tables[1]["converged"] = (~touched).masked_scatter(
        touched, passed.view(2, len(passed) // 2).all(0)
    )
    for order in posterior.system.orders:
        parents, coin = chance[batch.parents(order)], mean.get(SELECTIONS[order])
        # The rule at the smooth marginals, plus the dependence that the draws show, has far less
        # noise than the share of draws in which the set was on.
        drawn, tossed = mean["drawn"][batch.parents(order)], 0.0 if coin is None else coin
        dependence = mean[f"{order}/on"] - rule.select(list(drawn), tossed)
        on = (rule.select(list(parents), tossed) + dependence).clamp(0, 1)
        if rule.none == rule.some == "off":
            on = torch.minimum(on, parents.amin(0))
        tables[order] = cell_columns(on, coin, under(str(order), mean))
        tables[order]["converged"] = passed[batch.parents(order)].all(0)
    _add_counts(tables, batch, _population_choices(chains.target, chains.state))
    return Summary(tables, mean.get("membership"))


def moments(system: System, scope: Scope, order: int, on: Tensor | float, epsilon: float) -> Values:
    """(cells, chains): functions of each cell's effect, weighted by the chance that it is on."""
    effect = mean_effects(system.terms, scope, order)
    on = on * torch.ones_like(effect) + TINY  # so that a cell that is never on still has an effect
    parts = {"on": on, "first": on * effect, "second": on * effect**2, "up": on * (effect > 0)}
    parts["large"] = on * (effect.abs() > epsilon)
    return parts | {"population": effects(system.terms, scope, order, gated=False)[0]}


def cell_columns(on: Tensor, coin: Tensor | None, mean: Values) -> Columns:
    """A table, from each cell's probability and the means of its `moments`."""
    effect, up = mean["first"] / mean["on"], mean["up"] / mean["on"]
    half = INTERVAL_Z * (mean["second"] / mean["on"] - effect**2).clamp_min(0).sqrt()
    return {
        "probability": on,
        "coin": torch.full_like(on, torch.nan) if coin is None else coin,
        "effect": effect,
        "matters": on * mean["large"] / mean["on"],
        "lower": effect - half,
        "upper": effect + half,
        "sign": torch.where(effect > 0, up, 1 - up).clamp(0, 1),
        "population": mean["population"],
        "total": mean["population"] + on * effect,
    }


def drawn_columns(
    system: System, draws: Scope, order: int, on: Tensor, coin: Tensor | None, epsilon: float
) -> Columns:
    """`cell_columns`, where the effects are draws that do not depend on the selections."""
    each = moments(system, draws, order, 1.0, epsilon)
    return cell_columns(on, coin, {name: value.mean(1) for name, value in each.items()})


def _observe(target: Target, state: State, epsilon: float) -> Values:
    """One sweep's terms. Conditional probabilities stand in for draws wherever they can."""
    system, scope, seen = target.system, target.scope(when_on(state)), {}
    for order in (1, *system.orders):
        name = SELECTIONS[order]
        on: Tensor | float = 1.0
        if name in system.selections:
            on = seen[name] = probability(target, state, name)
        if order > 1 and system.heredity:
            on = system.heredity.select(scope.parents(order), on)
        seen |= nested(**{str(order): moments(system, scope, order, on, epsilon)})
    seen["drawn"] = state.values.get("gate", seen["1/on"])
    if "membership" in state.notes:
        seen["membership"] = state.notes["membership"]
    return seen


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
    _add_counts(tables, batch, None)
    membership = [posterior.model.priors.membership(users, hyper) for hyper in posterior.hypers]
    return Summary(tables, torch.stack(membership).mean(0))


def _add_counts(tables: dict[int, Columns], batch: Batch, expected_choices: Tensor | None) -> None:
    """Add each table's keys, and how many of the user's rows bear on each."""
    chosen = batch.response if batch.exposure is not None else None
    counted = torch.ones(len(batch), device=batch.item.columns.device) if chosen is None else chosen
    for order, table in tables.items():
        pattern = batch.cells[order].entries.pattern.T
        table["key"], table["rows"] = batch.keys[CELLS[order]], (pattern @ counted).round().long()
        for name in table.keys() & {"probability", "matters", "coin"}:
            table[name] = table[name].clamp(max=1)  # against rounding
        if expected_choices is not None:
            table["expected"] = pattern @ expected_choices


def coin_rate(posterior: Posterior, users: Tensor, sweeps: int = 30) -> Tensor:
    """The posterior of one `pi2` for all pairs, as probabilities on the grid `RATE_GRID`.

    Sampling the rate given the coins barely moves when each coin is weakly informed, and then
    looks far too certain. So we sum each coin out, given the rest, and multiply those terms as if
    they were independent: a pseudo-likelihood, under a uniform prior.
    """
    chains = UserChains(posterior, users, list(range(4)), every_cell=False)
    grid = RATE_GRID.to(users.device)
    edges = torch.linspace(-8, 8, 1601, device=users.device)
    per_bin = torch.log1p(grid[:, None].double() * torch.expm1(edges.double()))
    density: list[Tensor] = []
    for _ in range(sweeps):
        state = chains.sweep(warm=len(density) < sweeps // 2)
        # Weak evidence is most of it, so its two leading terms are kept exact, not binned.
        evidence = state.notes["coin2/evidence"].T.double()
        strong, excess = evidence.abs() > 0.05, torch.expm1(evidence.clamp(-1, 1))
        bins = ((evidence.clamp(-8, 8) + 8) * 100).round().long()
        counts = torch.stack(
            [b[s].bincount(minlength=1601) for b, s in zip(bins, strong, strict=True)]
        )
        first, second = ((excess * ~strong) ** power for power in (1, 2))
        weak = first.sum(1, keepdim=True) * grid - second.sum(1, keepdim=True) * grid**2 / 2
        density.append((counts.double() @ per_bin.T + weak).softmax(1).float())
        chains.state = state.moved({"coin2/rate": (density[-1] @ grid)[None]})
    return torch.stack(density[sweeps // 2 :]).mean((0, 1))


RATE_GRID = (torch.arange(200) + 0.5) / 200

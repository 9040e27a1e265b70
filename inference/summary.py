"""Each user's posterior over their selections, reduced to what tables report."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bpfis.inference.mcmc.sampler import State, Target
from bpfis.inference.mcmc.selections import probability
from bpfis.inference.mcmc.users import UserChains, evidence_rows
from bpfis.inference.posterior import Posterior
from bpfis.model.heredity import STRONG
from bpfis.model.likelihoods.softmax import Softmax
from bpfis.model.sparse.batch import CELLS, Batch, Keys, make_batch
from bpfis.model.sparse.design import Design
from bpfis.model.terms.parts import mean_effects
from bpfis.model.terms.scoring import SELECTIONS, Values

# Two chains for each of eight draws of the shared weights.
DRAWS = [draw for draw in range(8) for _ in range(2)]
# A run is precise enough when its probabilities' mean Monte Carlo error is within this.
SWEEPS, TOLERATED_ERROR = (12, 36), 0.015
CHUNK = 150_000

Columns = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Summary:
    """`tables[order]` has columns key, probability, effect, rows and matters.

    Order 1 has a row for every (user, gated feature). Orders 2 and 3 have one for each set that
    occurs in the user's rows, and a column coin. Implicit feedback adds a column expected.
    """

    tables: dict[int, Columns]
    membership: Tensor | None = None  # (users, groups)
    disputed: tuple[int, int] = (0, 0)  # comparisons on which two chains disagreed, of how many


def _sums(chains: UserChains, sweeps: int, epsilon: float) -> tuple[Values, Tensor]:
    """What some sweeps observe; and how far twin chains are apart on the cells that rows touch."""
    sums: Values = {}
    for _ in range(sweeps):
        for name, value in _observe(chains.target, chains.sweep(), epsilon).items():
            sums[name] = sums[name].add_(value) if name in sums else value.float().clone()
    gaps = (sums["probability"][:, ::2] - sums["probability"][:, 1::2]).abs() / sweeps
    return sums, gaps[chains.batch.entries("cells").T.lengths > 0]


def by_gibbs(posterior: Posterior, users: Tensor, sweeps: int | None, epsilon: float) -> Summary:
    """An effect matters when its size exceeds `epsilon`.

    With no `sweeps`, the chains run for each of `SWEEPS` in turn until they are precise enough.
    """
    chains, lengths = UserChains(posterior, users, DRAWS), SWEEPS if sweeps is None else (sweeps,)
    batch, rule = chains.batch, posterior.system.heredity or STRONG
    chains.warm_up(max(lengths[0] * 3 // 4, 4))
    for sweeps in lengths:
        sums, gaps = _sums(chains, sweeps, epsilon)
        error = (gaps.square().mean(1) / (2 * len(DRAWS))).sqrt().mean()
        if not error > TOLERATED_ERROR:
            break
    mean = {name: total.mean(1) / sweeps for name, total in sums.items()}
    chance = mean["probability"]
    effect = torch.where(chance > 1e-6, mean["effect"] / chance.clamp_min(1e-30), mean["weight1"])
    tables = {1: {"probability": chance, "effect": effect, "matters": mean["matters"]}}
    for order in posterior.system.orders:
        parents, coin = chance[batch.parents(order)], mean.get(SELECTIONS[order])
        # The rule at the smooth marginals, plus the dependence that the draws show, has far less
        # noise than the share of draws in which the set was on.
        drawn, tossed = mean["gate"][batch.parents(order)], 0.0 if coin is None else coin
        dependence = mean[f"on{order}"] - rule.select(list(drawn), tossed)
        on = (rule.select(list(parents), tossed) + dependence).clamp(0, 1)
        if rule.none == rule.some == "off":
            on = torch.minimum(on, parents.amin(0))
        tables[order] = set_columns(on, mean[f"weight{order}"], mean[f"large{order}"], coin)
    _add_counts(tables, batch, _population_choices(chains.target, chains.state))
    return Summary(tables, mean.get("membership"), (int((gaps > 0.5).sum()), gaps.numel()))


def _observe(target: Target, state: State, epsilon: float) -> Values:
    """One sweep's terms. Conditional probabilities stand in for draws wherever they can."""
    system, scope = target.system, target.scope(state)
    effect, seen = mean_effects(system.terms, scope, 1), {}
    on = probability(target, state, "gate") if system.selects else torch.ones_like(effect)
    seen |= {"probability": on, "gate": state.values.get("gate", on), "weight1": effect}
    seen |= {"effect": on * effect, "matters": on * (effect.abs() > epsilon)}
    for order in system.orders:
        weight = seen[f"weight{order}"] = mean_effects(system.terms, scope, order)
        seen[f"large{order}"] = weight.abs() > epsilon
        coin: Tensor | float = 0.0
        if order in system.coin_orders:
            coin = seen[SELECTIONS[order]] = probability(target, state, SELECTIONS[order])
        rule = system.heredity
        seen[f"on{order}"] = rule.select(scope.parents(order), coin) if rule else weight * 0 + 1
    if "membership" in state.notes:
        seen["membership"] = state.notes["membership"]
    return seen


def _population_choices(target: Target, state: State) -> Tensor | None:
    """(rows,): for implicit feedback, the choices expected of a user with no taste of their own."""
    if not isinstance(target.likelihood, Softmax):
        return None
    values = dict(state.values)
    values["user"] = values["user/loc"].expand_as(values["user"])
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
        weight = mean_effects(system.terms, draws, order)
        on, coin = torch.ones_like(weight[:, 0]), None
        if system.heredity:
            on = on * torch.stack([scope.selection(order) for scope in means]).mean(0)
        if system.heredity and system.heredity.has_coin and order > 1:
            coin = torch.stack([scope.coin(order) for scope in means]).mean(0).expand_as(on)
        large = (weight.abs() > epsilon).float().mean(1)
        tables[order] = set_columns(on, weight.mean(1), large, coin)
    del tables[1]["coin"]
    _add_counts(tables, batch, None)
    membership = [posterior.model.priors.membership(users, hyper) for hyper in posterior.hypers]
    return Summary(tables, torch.stack(membership).mean(0))


def set_columns(on: Tensor, effect: Tensor, large: Tensor, coin: Tensor | None) -> Columns:
    coin = torch.full_like(on, torch.nan) if coin is None else coin
    return {"probability": on, "coin": coin, "effect": effect, "matters": on * large}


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

"""Each user's posterior over their selections, reduced to what tables report."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bpfis.inference.chains import evidence_rows, start_chains
from bpfis.inference.gibbs import UserSampler
from bpfis.inference.posterior import Posterior
from bpfis.model.batch import Batch, make_batch
from bpfis.model.likelihoods import expected
from bpfis.model.matrix import Sparse, take
from bpfis.model.scores import Values, cell_effects, row_scores, term_gates, term_weights
from bpfis.model.structure import OWNED_SPACES

# Two chains for each of eight draws of the shared weights.
DRAWS = [draw for draw in range(8) for _ in range(2)]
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


def by_gibbs(posterior: Posterior, users: Tensor, sweeps: int, epsilon: float) -> Summary:
    """An effect matters when its size exceeds `epsilon`."""
    sampler = start_chains(posterior, users, DRAWS)
    structure, batch = sampler.structure, sampler.batch
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=users.device))
    sampler.warm_up(max(sweeps * 3 // 4, 4))
    shared = cell_effects(batch, sampler.values, sampler.cell_user.columns) - sampler.own_effects()
    for _ in range(sweeps):
        sampler.sweep()
        for name, value in _observe(sampler, shared + sampler.own_effects(), epsilon).items():
            sums[name] = sums[name] + value / sweeps
    mean = {name: total.mean(1) for name, total in sums.items()}
    for name in mean.keys() & {"probability", "matters", "coin2", "coin3"}:
        mean[name].clamp_(max=1)  # against rounding
    probability = mean["probability"]
    effect = mean["effect"] / probability.clamp_min(1e-30)
    effect = torch.where(probability > 1e-6, effect, mean["plain effect"])
    tables = {1: {"probability": probability, "effect": effect, "matters": mean["matters"]}}
    for order, terms in batch.terms.items():
        parents = [probability[cells] for cells in terms.parents]
        coin = mean.get(f"coin{order}", 0.0)
        # The rule at the smooth marginals, plus the dependence that the draws show, has far less
        # noise than the share of draws in which the term was on.
        drawn = [mean["gate"][cells] for cells in terms.parents]
        dependence = mean[f"on{order}"] - structure.rule.select(drawn, coin)
        on = (structure.rule.select(parents, coin) + dependence).clamp(0, 1)
        if structure.rule.none == structure.rule.some == "off":
            on = torch.minimum(on, torch.stack(parents).amin(0))
        tables[order] = _term_columns(on, sampler.weights[order], mean.get(f"coin{order}"), epsilon)
    choices = _population_choices(sampler) if structure.likelihood == "softmax" else None
    _add_counts(tables, batch, choices)
    gaps = (sums["probability"][:, ::2] - sums["probability"][:, 1::2]).abs()[
        batch.cells.T.lengths > 0
    ]
    return Summary(tables, mean.get("membership"), (int((gaps > 0.5).sum()), gaps.numel()))


def _observe(sampler: UserSampler, effect: Tensor, epsilon: float) -> Values:
    """One sweep's terms. Conditional probabilities stand in for draws wherever they can."""
    structure, batch, values = sampler.structure, sampler.batch, sampler.values
    on = sampler.probability("gate") if structure.selects else torch.ones_like(effect)
    seen = {"probability": on, "gate": values.get("gate", on), "plain effect": effect}
    seen |= {"effect": on * effect, "matters": on * (effect.abs() > epsilon)}
    for order, terms in batch.terms.items():
        coin: Tensor | float = 0.0
        if structure.has_coins:
            coin = seen[f"coin{order}"] = sampler.probability(f"coin{order}")
        parents = [take(seen["gate"], cells) for cells in terms.parents]
        seen[f"on{order}"] = structure.rule.select(parents, coin)
    if sampler.grouped:
        seen["membership"] = sampler.membership
    return seen


def _population_choices(sampler: UserSampler) -> Tensor:
    """(rows,): the choices expected of a user with no taste of their own."""
    values = dict(sampler.values)
    values["user"] = sampler.vectors.loc.expand_as(values["user"])
    values |= {name: rate.expand_as(values[name]) for name, rate in sampler.rates.items()}
    score = row_scores(sampler.structure, sampler.batch, values)
    return expected("softmax", sampler.batch, score).mean(1)


def by_guide(posterior: Posterior, users: Tensor, epsilon: float) -> Summary:
    """The guide's own probabilities, which ignore how selections depend on each other."""
    design, structure = posterior.design, posterior.structure
    rows = evidence_rows(posterior, users)
    batch = make_batch(replace(design, owner=None), rows, structure.orders, users)
    size, keys = max(design.features, 1), dict(batch.keys)
    for order, space in enumerate(OWNED_SPACES, 1):
        if space in keys:
            user, within = keys[space] // size**order, keys[space] % size**order
            keys[space] = design.owners(user) * size**order + within
    means = [values for _, values in posterior.means(keys)]
    draws, _ = posterior.draws(keys, list(range(len(DRAWS))))
    effect = cell_effects(batch, draws, torch.searchsorted(users, batch.keys["cell"] // size))

    def average(parts: list) -> Tensor:
        return torch.stack([torch.as_tensor(part, device=users.device) for part in parts]).mean(0)

    on = average([values.get("gate", torch.ones_like(effect[:, 0])) for values in means])
    matters = on * (effect.abs() > epsilon).float().mean(1)
    tables = {1: {"probability": on, "effect": effect.mean(1), "matters": matters}}
    for order in batch.terms:
        weight = term_weights(batch, draws, order)
        ones = torch.ones_like(weight[:, 0])
        on = ones * average([term_gates(structure, batch, values, order) for values in means])
        name = f"coin{order}"
        coin = ones * average([v[name] for v in means]) if name in means[0] else None
        tables[order] = _term_columns(on, weight, coin, epsilon)
    _add_counts(tables, batch, None)
    hypers = [member.model.hyper for member in posterior.members]
    if hypers[0].groups == 1:
        return Summary(tables)
    return Summary(tables, average([hyper.members(design, users) for hyper in hypers]))


def _term_columns(on: Tensor, weight: Tensor, coin: Tensor | None, epsilon: float) -> Columns:
    return {
        "probability": on,
        "coin": torch.full_like(on, torch.nan) if coin is None else coin,
        "effect": weight.mean(1),
        "matters": on * (weight.abs() > epsilon).float().mean(1),
    }


def _add_counts(tables: dict[int, Columns], batch: Batch, expected_choices: Tensor | None) -> None:
    """Add each table's keys, and how many of the user's rows bear on each."""
    keys = batch.keys
    chosen = batch.response if batch.exposure is not None else None
    counted = torch.ones(len(batch.cells), device=keys["user"].device) if chosen is None else chosen
    for order, table in tables.items():
        entries = batch.cells if order == 1 else batch.terms[order].entries
        pattern = Sparse(entries.starts, entries.columns, None, entries.width).T
        table["key"], table["rows"] = (
            keys[OWNED_SPACES[order - 1]],
            (pattern @ counted).round().long(),
        )
        if expected_choices is not None:
            table["expected"] = pattern @ expected_choices


def coin_rate(posterior: Posterior, users: Tensor, sweeps: int = 30) -> Tensor:
    """The posterior of one `pi2` for all pairs, as probabilities on the grid `RATE_GRID`.

    Sampling the rate given the coins barely moves when each coin is weakly informed, and then
    looks far too certain. So we sum each coin out, given the rest, and multiply those terms as if
    they were independent: a pseudo-likelihood, under a uniform prior.
    """
    sampler = start_chains(posterior, users, list(range(4)), every_cell=False)
    grid = RATE_GRID.to(users.device)
    edges = torch.linspace(-8, 8, 1601, device=users.device)
    per_bin = torch.log1p(grid[:, None].double() * torch.expm1(edges.double()))
    density: list[Tensor] = []
    for _ in range(sweeps):
        sampler.sweep(warming=len(density) < sweeps // 2)
        # Weak evidence is most of it, so its two leading terms are kept exact, not binned.
        evidence = sampler.evidence["coin2"].T.double()
        strong, excess = evidence.abs() > 0.05, torch.expm1(evidence.clamp(-1, 1))
        bins = ((evidence.clamp(-8, 8) + 8) * 100).round().long()
        counts = torch.stack(
            [b[s].bincount(minlength=1601) for b, s in zip(bins, strong, strict=True)]
        )
        first, second = ((excess * ~strong) ** power for power in (1, 2))
        weak = first.sum(1, keepdim=True) * grid - second.sum(1, keepdim=True) * grid**2 / 2
        density.append((counts.double() @ per_bin.T + weak).softmax(1).float())
        sampler.rates["coin2"] = (density[-1] @ grid)[None]
    return torch.stack(density[sweeps // 2 :]).mean((0, 1))


RATE_GRID = (torch.arange(200) + 0.5) / 200

"""One user's exact posterior, by enumeration: the judge of every faster method.

It is dense, in double precision, and shares no code with the sparse scorer or the samplers.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy.special import roots_genlaguerre
from torch import Tensor
from torch.distributions import LowRankMultivariateNormal, MultivariateNormal
from torch.nn.functional import softplus

from bpfis.model.likelihoods.tails import DEGREES
from bpfis.model.literal import Story

MAX_FEATURES, MAX_PERSONAL_BITS = 12, 15
# Settings of the gates and heeded coins. Under quadrature each costs nodes × rows as well.
MAX_STATES, MAX_QUADRATURE = 2**26, 2**29
NODES = 40
# Under heavy tails, each row's weight is summed over so many nodes, for at most so many rows.
WEIGHT_NODES, MAX_WEIGHTED_ROWS = 7, 3
PREFIXES = {2: "pair", 3: "triple"}


@dataclass(frozen=True, eq=False)
class Exact:
    """Posterior probabilities. Sets are in the order of `torch.combinations`."""

    selected: Tensor  # (features,)
    set_selected: dict[int, Tensor]  # order: (sets,)
    coin: dict[int, Tensor]  # order: (sets,)
    group: Tensor  # (groups,); it is [1] when the story has none
    log_evidence: float


def exact_posterior(
    story: Story,
    sites: Mapping[str, Tensor],
    item: Tensor,
    x: Tensor,
    response: Tensor,
    likelihood: str = "normal",
) -> Exact:
    """Sum over a user's selections and coins, and integrate out their bias and embedding.

    item, response: (rows,); x: (rows, features). `sites` holds the shared weights under the
    literal model's names. For "softmax" the rows are the whole catalogue, the response counts
    choices, and the evidence is that of one ordering of them. Clicks and choices need k = 1.
    """
    features = x.shape[1]
    if likelihood not in ("normal", "bernoulli", "softmax"):
        raise ValueError(f"likelihood is {likelihood!r}; it must be normal, bernoulli or softmax")
    if likelihood != "normal" and story.k != 1:
        raise ValueError("the quadrature for clicks and choices needs k = 1")
    if features > MAX_FEATURES:
        raise ValueError(f"too large to enumerate: {features} features, of {MAX_FEATURES} at most")
    shared = {name: value.cpu().double() for name, value in sites.items()}
    item, x, response = item.cpu(), x.cpu().double(), response.cpu().double()

    if story.slab == "personal":
        if likelihood != "normal":
            raise ValueError("the personal slab is enumerated for ratings only")
        return _personal(story, shared, item, x, response)
    gates = _settings(features)
    sets = {o: torch.combinations(torch.arange(features), o) for o in range(2, story.order + 1)}
    adds, forced, heeded = _sets(story, shared, sets, x, gates)
    free = heeded & (adds != 0).any(0) & (0 < story.pi2 < 1)
    _refuse_if_large(free, likelihood, len(x))
    # A heeded coin that is not enumerated is certain or meets no row, so its mean is exact.
    settled = forced + story.pi2 * (heeded & ~free).double()

    embedding, of_item = shared["embedding"], shared["item_embedding"][item]
    effects = x * (shared["weight"] + of_item @ embedding.T)
    scale = torch.tensor([story.bias_scale] + [story.id_scale] * story.k, dtype=torch.float64)
    everyone = story.offset + shared["item_bias"][item]
    if story.population_scale:
        everyone = everyone + x @ shared["population"]
    evidence, coins = gates.new_empty(len(gates)), torch.full_like(settled, story.pi2)
    for number, gate in enumerate(gates):
        base = everyone + effects @ gate + adds @ settled[number]
        # The score's slope in the user's bias and embedding, in units of their prior's scale.
        slope = torch.cat([x.new_ones(len(x), 1), of_item + (x * gate) @ embedding], 1) * scale
        columns = adds[:, free[number]]
        if likelihood == "normal":
            table = _normal(response - base, slope, columns, story.noise)
        else:
            table = _quadrature(likelihood, response, base, slope, columns)
        evidence[number], coins[number, free[number]] = _sum_coins(table, story.pi2)

    rate = shared["group_rate"] if story.groups else x.new_full((1, features), story.pi1)
    prior = torch.where(gates[:, None] > 0, rate, 1 - rate).log().sum(-1) - math.log(len(rate))
    joint = evidence[:, None] + prior
    total = joint.logsumexp((0, 1))
    weight = (joint - total).exp()
    of_gates, sizes = weight.sum(1), [len(members) for members in sets.values()]
    return Exact(
        of_gates @ gates,
        dict(zip(sets, (of_gates @ (forced + heeded * coins)).split(sizes), strict=True)),
        dict(zip(sets, (of_gates @ coins).split(sizes), strict=True)),
        weight.sum(0),
        float(total),
    )


def _personal(
    story: Story, shared: Mapping[str, Tensor], item: Tensor, x: Tensor, response: Tensor
) -> Exact:
    """Every setting of gates and sets. Given one, and the rows' weights, ratings are Normal."""
    features, rules = x.shape[1], (story.heredity.none, story.heredity.some, story.heredity.all)
    sets = {o: torch.combinations(torch.arange(features), o) for o in range(2, story.order + 1)}
    sizes = [len(members) for members in sets.values()]
    if features + sum(sizes) > MAX_PERSONAL_BITS:
        raise ValueError(f"too large to enumerate: {features + sum(sizes)} gates and sets")
    gates, on = _settings(features + sum(sizes)).split([features, sum(sizes)], 1)
    parents = [(gates[:, members].sum(-1), order) for order, members in sets.items()]
    case = torch.cat([(count > 0).long() + (count == order) for count, order in parents], 1)
    forced, heeded = (torch.tensor([r == wanted for r in rules])[case] for wanted in ("on", "coin"))
    of_sets = torch.cat([x[:, members].prod(-1) for members in sets.values()], 1)
    used = story.pair_rate or torch.cat([shared[f"{PREFIXES[order]}_rate"] for order in sets])
    chance = used * (forced + heeded * torch.tensor(story.pi2).double())
    if_off = story.pi2 * (1 - used) / (1 - story.pi2 * used + 1e-300)
    coins = torch.where(heeded, on + (1 - on) * if_off, story.pi2)

    error = response - story.offset - shared["item_bias"][item]
    if story.population_scale:
        of_all = torch.cat([shared[f"{PREFIXES[order]}_population"] for order in sets])
        error = error - x @ shared["population"] - of_sets @ of_all
    selected = x * gates[:, None]
    slopes = [
        story.bias_scale * torch.ones_like(selected[..., :1]),
        story.id_scale * (shared["item_embedding"][item] + selected @ shared["embedding"]),
        story.weight_scale * selected,
        story.pair_scale * of_sets * on[:, None],
    ]
    slopes, variance = torch.cat(slopes, -1), torch.full_like(error, story.noise**2)
    if story.heavy_tails:
        evidence = _student(error, slopes, variance * (2 * x @ shared["feature_noise"]).exp())
    else:
        evidence = LowRankMultivariateNormal(0 * error, slopes, variance).log_prob(error)
    evidence = evidence + torch.where(on > 0, chance, 1 - chance).log().sum(1)
    rate = shared["rate"][None] if story.pi1 is None else x.new_full((1, features), story.pi1)
    rate = shared["group_rate"] if story.groups else rate
    prior = torch.where(gates[:, None] > 0, rate, 1 - rate).log().sum(-1) - math.log(len(rate))
    total = (evidence[:, None] + prior).logsumexp((0, 1))
    weight = (evidence[:, None] + prior - total).exp()
    of_states = weight.sum(1)
    by_order = (dict(zip(sets, (of_states @ y).split(sizes), strict=True)) for y in (on, coins))
    return Exact(of_states @ gates, *by_order, weight.sum(0), float(total))


def _student(error: Tensor, slopes: Tensor, variance: Tensor) -> Tensor:
    """Each setting's evidence, by quadrature over the Gamma weight on each row's precision."""
    if len(error) > MAX_WEIGHTED_ROWS:
        raise ValueError(f"too large to enumerate: {len(error)} rows with heavy tails")
    nodes, mass = map(torch.tensor, roots_genlaguerre(WEIGHT_NODES, DEGREES / 2 - 1))
    which = torch.cartesian_prod(*[torch.arange(WEIGHT_NODES)] * len(error)).view(-1, len(error))
    noise = torch.diag_embed(variance / (nodes[which] / (DEGREES / 2)))
    ratings = MultivariateNormal(0 * error, (slopes @ slopes.mT)[:, None] + noise)
    return (ratings.log_prob(error) + (mass / mass.sum()).log()[which].sum(1)).logsumexp(1)


@cache
def _settings(bits: int) -> Tensor:
    """(2^bits, bits): every setting, with bit 0 changing fastest."""
    return (torch.arange(2**bits)[:, None] >> torch.arange(bits) & 1).double()


def _sets(
    story: Story, shared: Mapping[str, Tensor], sets: dict[int, Tensor], x: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What each set adds to each row, (rows, sets); and where the gates force it on or leave it
    to its coin, (settings, sets) each."""
    rules = (story.heredity.none, story.heredity.some, story.heredity.all)
    adds, cases = [x[:, :0]], [gates[:, :0].long()]
    for order, members in sets.items():
        if story.independent_pairs:
            weight = shared[f"{PREFIXES[order]}_weight"]
        else:
            table = shared["embedding" if order == 2 else "triple_embedding"]
            weight = table[members].prod(1).sum(-1)
        adds.append(x[:, members].prod(-1) * weight)
        parents = gates[:, members].sum(-1)
        cases.append((parents > 0).long() + (parents == order))
    forced, heeded = (
        torch.tensor([rule == wanted for rule in rules])[torch.cat(cases, 1)]
        for wanted in ("on", "coin")
    )
    return torch.cat(adds, 1), forced.double(), heeded


def _refuse_if_large(free: Tensor, likelihood: str, rows: int) -> None:
    states = float(free.sum(1).double().exp2().sum())
    nodes = NODES**2 if likelihood == "bernoulli" else NODES
    if states > MAX_STATES or (likelihood != "normal" and states * nodes * rows > MAX_QUADRATURE):
        raise ValueError(f"too large to enumerate: {states:.3g} settings of gates and coins")


def _normal(error: Tensor, slope: Tensor, columns: Tensor, noise: float) -> Tensor:
    """The log-likelihood of each setting of the coins, as a (high bits, low bits) table.

    It is quadratic in the coins, so the table is two short vectors and one matrix product.
    """
    both, slope = torch.cat([error[:, None], columns], 1) / noise, slope / noise
    lower = torch.linalg.cholesky(slope.T @ slope + torch.eye(slope.shape[1]))
    explained = torch.linalg.solve_triangular(lower, slope.T @ both, upper=False)
    form = both.T @ both - explained.T @ explained
    constant = -form[0, 0] / 2 - lower.diagonal().log().sum()
    constant = constant - len(error) * math.log(noise * math.sqrt(2 * math.pi))
    coins = columns.shape[1]
    low, high = slice(1, 1 + coins // 2), slice(1 + coins // 2, 1 + coins)

    def alone(part: slice) -> Tensor:
        on = _settings(part.stop - part.start)
        return on @ form[0, part] - ((on @ form[part, part]) * on).sum(1) / 2

    between = _settings(coins - coins // 2) @ form[high, low] @ _settings(coins // 2).T
    return (alone(low) + constant - between).add_(alone(high)[:, None])


@cache
def _nodes(with_bias: bool) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite points for a standard (bias, embedding), and the logs of their weights."""
    point, weight = map(torch.tensor, np.polynomial.hermite_e.hermegauss(NODES))
    log_weight = (weight / weight.sum()).log()
    if not with_bias:
        return torch.stack([torch.zeros_like(point), point], 1), log_weight
    return torch.cartesian_prod(point, point), (log_weight[:, None] + log_weight).flatten()


def _quadrature(
    likelihood: str, response: Tensor, base: Tensor, slope: Tensor, columns: Tensor
) -> Tensor:
    """`_normal`'s table for clicks or choices. The user's bias cancels in a softmax."""
    points, log_weight = _nodes(likelihood == "bernoulli")
    own, coins, parts = points @ slope.T, columns.shape[1], []
    for on in _settings(coins).split(max(2**20 // max(own.numel(), 1), 1)):
        score = (base + on @ columns.T)[:, None] + own
        if likelihood == "bernoulli":
            density = score @ response - softplus(score).sum(-1)
        else:
            density = score.log_softmax(-1) @ response
        parts.append((density + log_weight).logsumexp(1))
    return torch.cat(parts).view(-1, 2 ** (coins // 2))


def _sum_coins(table: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    """The log of a table's mean under the coins' prior, and each coin's posterior."""
    high, low = (_settings(size.bit_length() - 1) for size in table.shape)
    of_high, of_low = ((rate * on + (1 - rate) * (1 - on)).prod(1) for on in (high, low))
    top = table.max()
    mass = (table - top).exp_()
    by_low, by_high = of_high @ mass * of_low, mass @ of_low * of_high
    total = by_low.sum()
    return top + total.log(), torch.cat([by_low @ low, by_high @ high]) / total

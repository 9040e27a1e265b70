"""Chains for some users of a fit, given draws of what users share."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.mcmc.kernels import of_users
from bpfis.inference.mcmc.sampler import State, Step, Target, sweep, warm_up
from bpfis.inference.mcmc.weights import Langevin
from bpfis.inference.posterior import Marginals, Posterior
from bpfis.model.rng import bernoulli, generator_for
from bpfis.model.sparse.alternatives import Proposal, choice_sets
from bpfis.model.sparse.batch import PERSONAL, make_batch
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.scoring import Values

# A sampler needs a fixed target, so each user's alternatives are drawn once and frozen. Rows
# with context are each a choice set of their own, and get fewer.
ALTERNATIVES, ALTERNATIVES_IN_CONTEXT = 512, 32
HELD = 1e-3  # the scale of a prior that keeps a weight where it is


def alternatives(posterior: Posterior) -> int:
    return ALTERNATIVES_IN_CONTEXT if posterior.rows.side.entries else ALTERNATIVES


def with_alternatives(posterior: Posterior, rows: Observations) -> Observations:
    """Rows sorted by user; for implicit feedback, with what those users passed over too."""
    if not posterior.system.likelihood.chooses or not len(rows):
        return rows
    proposal = Proposal.by_popularity(posterior.item_counts)
    rng = generator_for(rows.user.device, posterior.seed, int(rows.user[0]))
    return choice_sets(rows, proposal, alternatives(posterior), rng)


def evidence_rows(posterior: Posterior, users: Tensor) -> Observations:
    """The rows that bear on `users`."""
    rows = posterior.rows.take(posterior.rows.index_of(users)[1])
    if not len(rows) and posterior.system.likelihood.chooses:
        nothing = torch.zeros(0, device=users.device)
        return replace(rows, response=nothing, choice=rows.user, exposure=nothing)
    return with_alternatives(posterior, rows)


def draws_for_chains(posterior: Posterior, chains: int, most: int) -> list[int]:
    """Numbered draws of the posterior: as many, up to `most`, for each of some chains in turn.

    Kept draws stay in their order, so each chain gets a stretch of its own.
    """
    members = posterior.members
    if members == 1:
        return list(range(chains * most))
    count = chains * max(min(most, members // chains), 1)
    return [posterior.numbers[place * members // count] for place in range(count)]


@dataclass(eq=False)
class UserChains:
    """A chain for each of `draws`, conditioned on that draw of the shared weights.

    Chains that share a draw still start from different draws of the users' own variables, so
    that their agreement means something.
    """

    posterior: Posterior
    users: Tensor
    draws: list[int]
    every_cell: bool = True  # False leaves out the gates that none of a user's rows touches
    # If given, only these rows count, and what the posterior says of their users is their prior.
    latest: Observations | None = None

    def __post_init__(self) -> None:
        posterior, users, draws = self.posterior, self.users, self.draws
        latest, whole = self.latest, users if self.every_cell else None
        rows = (
            evidence_rows(posterior, users)
            if latest is None
            else with_alternatives(posterior, latest)
        )
        self.batch = make_batch(posterior.design, rows, posterior.system.orders, whole)
        self.target, keys = Target(posterior.model, self.batch), self.batch.keys
        self.rng = generator_for(users.device, posterior.seed, int(users[0]), len(draws))
        values = posterior.draws(keys, draws)
        if len(set(draws)) < len(draws):
            own = {space: keys[space] for space in PERSONAL if space in keys}
            starts = list(range(len(draws))) if posterior.members == 1 else draws
            values |= replace(posterior, seed=posterior.seed + 1).draws(own, starts)
        for name, (mean, sd) in self._so_far().items() if latest is not None else ():
            sd = mean.new_zeros(()) if sd is None else sd
            self.target.instead[name] = torch.broadcast_tensors(
                mean, sd.clamp_min(HELD), values[name]
            )[:2]
        self.kernels = of_users(self.target)
        self.state = self.target.start(with_coins(self.target, values, self.rng))

    def _so_far(self) -> Marginals:
        """Of the users' own variables. `draws` must take the members in order."""
        keys = self.batch.keys
        return self.posterior.marginals({space: keys[space] for space in PERSONAL if space in keys})

    def settle(self) -> None:
        """Bring users who have no fit yet to where their rows put them."""
        for kernel in self.kernels.values():
            if isinstance(kernel, Langevin):
                self.state = kernel.climb(self.state, Step(self.rng))

    def arrive(self, sweeps: int) -> None:
        """Reach the posterior. The kept draws of full chains are there already."""
        if self.posterior.members == 1:
            self.warm_up(sweeps)
        elif self.target.priors.groups > 1:
            self.sweep(warm=True)

    def warm_up(self, sweeps: int) -> None:
        self.state = warm_up(self.kernels, self.state, self.rng, sweeps)

    def sweep(self, warm: bool = False) -> State:
        self.state, self.acceptance = sweep(self.kernels, self.state, Step(self.rng, warm))
        return self.state


def with_coins(target: Target, values: Values, rng: torch.Generator) -> Values:
    """`values`, with coins from their prior where the fit pooled them."""
    coins = {}
    for name, site in target.system.selections.items():
        if name not in values:
            keys = target.batch.keys[site.space]
            rate = target.priors.rate(name, keys, values)
            coins[name] = bernoulli(rate.expand(len(keys), -1), rng)
    return values | coins


def user_chunks(posterior: Posterior, budget: int) -> Tensor:
    """The first user of each chunk, and then the number of users.

    A chunk's rows, cells and pairs number about `budget`. A user who has more is alone in theirs.
    """
    rows, design, system = posterior.rows, posterior.design, posterior.system
    cost = design.entry_counts(rows, system.orders) + system.k // 4
    of_users = cost.new_full((design.users,), design.features + 1).index_add_(0, rows.user, cost)
    if system.likelihood.chooses:
        sets = rows.user.bincount(minlength=design.users) if rows.side.entries else 1
        of_users += sets * (alternatives(posterior) * cost.sum() // max(len(cost), 1))
    chunk = (of_users.cumsum(0) - of_users) // budget
    starts = (chunk.diff(prepend=chunk[:1] - 1) > 0) | (of_users >= budget)
    return pad(starts.nonzero()[:, 0], (0, 1), value=design.users)

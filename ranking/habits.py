"""Where a log repeats: the chance that a user's next occasion has an item that they have had.

An occasion is a user's rows of one moment, such as a basket. The chance is a logistic regression,
which learns how past rows fade, on what is known of the pair, the user and the item. How
many new items the occasion has is a Poisson regression.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.team import SOLO, Team
from bpfis.model.rng import generator_for, uniform
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import order_by, spaced, sums_by

if TYPE_CHECKING:
    from bpfis.ranking.history import HistorySettings

HALF_LIVES = (1.5, 6.0, 24.0)  # in occasions
HALF_LIFE_IN_GAPS = 16.0  # a gap is the usual time between a user's occasions
PRIOR_USERS = 5.0  # who hold a rare item's rate of return near that of all
# The regression sees the latest occasions of some users, and a sample of what they passed over.
LATEST, MOST_LATEST, MOST_USERS, ENOUGH, MOST_PASSED = 6, 60, 20_000, 20_000, 1_000_000
NEWTON_STEPS, RIDGE = 12, 1.0
IN_ORDER = [0, 1, 2, 3, 6, 7, 8, 9]  # the predictors of `described` that depend on rows' order
GOLDEN = 0.6180339887498949


class Had(NamedTuple):
    """The distinct (user, item) pairs of some users."""

    whose: Tensor  # the user's place among them
    item: Tensor
    log_odds: Tensor  # of being in the next
    new: Tensor  # (users,) how many new items an occasion of theirs has
    most: Tensor  # (users,) the log-odds that no new item reaches


class Occasions:
    """Some users' rows, in order. With no times, each row is an occasion, in a scrambled order."""

    def __init__(self, past: Observations, users: Tensor) -> None:
        lengths, index = past.index_of(users)
        whose, self.users = torch.repeat_interleave(lengths), len(users)
        first = (lengths.cumsum(0) - lengths)[whose]
        place = torch.arange(len(index), device=index.device) - first
        time = (
            (place + lengths[whose]).double() ** 2 * GOLDEN % 1
            if past.time is None
            else past.time[index]
        )
        order = order_by(whose, time)
        self.whose, self.time, self.index = whose, time[order], index[order]
        self.opens = (self.time.diff(prepend=self.time[:1]) != 0) | (place == 0)
        number = self.opens.cumsum(0)
        self.number = number - number[first]  # of its occasion, from 0
        self.counts = whose[self.opens].bincount(minlength=len(users))
        size = int(past.item[index].max()) + 1 if len(index) else 1
        keys, self.pair = (whose * size + past.item[self.index]).unique(return_inverse=True)
        self.owner, self.item = keys // size, keys % size

    @cached_property
    def times(self) -> Tensor:
        return self.pair.bincount(minlength=len(self.item)).float()

    @cached_property
    def firsts(self) -> Tensor:
        """(pairs,): the occasion on which each was new."""
        return self._most(-self.number, self.pair, len(self.item)).neg()

    @property
    def gap(self) -> float:
        gaps = self.time.diff()[(self.opens & (self.number > 0))[1:]]
        return float(gaps.median()) if len(gaps) else 1.0

    def described(self, back: int, returns: Tensor, gap: float) -> tuple[Tensor, Tensor]:
        """But for each user's last `back` occasions: the pairs so far, and (pairs, predictors)."""
        count, size = (self.counts - back).clamp_min(0), len(self.item)
        known = self.number < count[self.whose]
        pair, whose, time = self.pair[known], self.whose[known], self.time[known]
        age = (count[whose] - 1 - self.number[known]).float()
        waited = ((self._most(time, whose, self.users)[whose] - time) / gap).float()
        times = pair.bincount(minlength=size).float()
        (had,) = times.nonzero().T
        fading = [0.5 ** (age / life) for life in HALF_LIVES] + [
            0.5 ** (waited / HALF_LIFE_IN_GAPS)
        ]
        columns = [(sums_by(pair, weight, size)[had] + 0.1).log() for weight in fading]
        since, idle = (-self._most(-x, pair, size)[had] for x in (age, waited))
        times, owner = times[had], self.owner[had]
        columns += [times.log(), 1 / times, since.log1p(), (since == 0).float(), idle.log1p()]
        columns.append((count[owner] - self.firsts[had]).float().log())

        # How much the user returns to what they had, and how much other users return to the item.
        rows, distinct = (x.bincount(minlength=self.users).float() for x in (whose, owner))
        span = self._most(waited, whose, self.users)
        of_user = [(rows - distinct + 1).log(), distinct.log(), count.log(), span.log1p()]
        total, buyers = returns[self.item[had].clamp(max=len(returns) - 1)].T
        usual = returns[:, 0].sum() / returns[:, 1].sum()
        others = (buyers - 1).clamp_min(0)
        again = (total - self.times[had].log()).clamp_min(0) + PRIOR_USERS * usual
        again = ((again + 0.01) / (others + PRIOR_USERS)).log()
        columns += [*(x[owner] for x in of_user), again, again / times, others.log1p()]
        return had, torch.stack([*columns, torch.ones_like(times)], 1)

    def novelty(self, back: int) -> Tensor:
        """(users, predictors) of how many new items follow all but their last `back` occasions."""
        count = (self.counts - back).clamp_min(0)
        age = (count[self.owner] - 1 - self.firsts).float()
        columns = []
        for life in reversed(HALF_LIVES):
            new = sums_by(self.owner, 0.5 ** (age / life) * (age >= 0), self.users)
            occasions = (1 - 0.5 ** (count / life)) / (1 - 0.5 ** (1 / life))
            columns.append((new + 0.5) / (occasions + 0.5))
        # What has been had only once says how much is yet to come (Good and Turing).
        times = self.pair[self.number < count[self.whose]].bincount(minlength=len(self.item))
        count = count.clamp_min(1)
        for each in (times == 1, times > 0, times):
            columns.append((sums_by(self.owner, each.float(), self.users) + 0.5) / count)
        return pad(torch.stack([*columns, count.float()], 1).log(), (0, 1), value=1.0)

    def had(self, tuned: "HistorySettings", returns: Tensor) -> Had:
        weights, novelty = (returns.new_tensor(x) for x in (tuned.habits, tuned.novelty))
        new = (self.novelty(0)[:, : len(novelty)] @ novelty).exp()
        log_odds, most = self.described(0, returns, tuned.gap)[1] @ weights, new + torch.inf
        if tuned.by_count:  # the regression's odds are dealt out again in the order of the counts
            ranked = order_by(self.owner, log_odds)
            counted = ranked[order_by(self.owner[ranked], self.times[ranked])]
            log_odds = log_odds.index_copy(0, counted, log_odds[ranked])
            most.scatter_reduce_(0, self.owner, log_odds, "amin")
        return Had(self.owner, self.item, log_odds, new, most)

    @staticmethod
    def _most(values: Tensor, code: Tensor, size: int) -> Tensor:
        return values.new_zeros(size).scatter_reduce_(0, code, values, "amax", include_self=False)


def returns_of(rows: Observations, items: int, team: Team = SOLO) -> Tensor:
    """(items + 1, 2): the sum of the logs of each user's rows of it, and how many users have it."""
    keys, times = (rows.user * items + rows.item).unique(return_counts=True)
    parts = (
        sums_by(keys % items, x, items + 1) for x in (times.log(), torch.ones_like(times).float())
    )
    return team.sum(torch.stack(list(parts), 1))


def learned(rows: Observations, returns: Tensor, seed: int) -> dict[str, Any]:
    """The regressions' weights and the gap, as `HistorySettings` has them."""
    log = Occasions(rows, spaced(rows.user.unique_consecutive(), MOST_USERS))
    gap, rng, old, new = log.gap, generator_for(rows.user.device, seed), [], []
    latest = min(
        max(LATEST, ENOUGH * int(log.counts.sum()) // len(log.pair) // log.users), MOST_LATEST
    )
    share = min(MOST_PASSED / latest / len(log.item), 1.0)
    for back in range(1, latest + 1):
        (had, x), number = log.described(back, returns, gap), log.counts - back
        chosen = torch.isin(had, log.pair[log.number == number[log.whose]])
        kept = chosen | (uniform(x[:, 0], rng) < share)
        old.append((x[kept], chosen[kept].float()))
        finds = sums_by(log.owner, (log.firsts == number[log.owner]).float(), log.users)
        new.append((log.novelty(back)[number > 0], finds[number > 0]))
    (x, chosen), (z, finds) = (map(torch.cat, zip(*each, strict=True)) for each in (old, new))
    if rows.time is None:  # the order is made up
        x[:, IN_ORDER], z[:, : len(HALF_LIVES)] = 0, 0
    habits, novelty = _regressed(x, chosen, counts=False), _regressed(z, finds, counts=True)
    habits[-1] += math.log(share)
    found = {"habits": tuple(habits), "novelty": tuple(novelty)}
    return found | {"gap": gap, "by_count": rows.time is None}


def _regressed(x: Tensor, y: Tensor, counts: bool) -> list[float]:
    """A logistic ridge regression; or for `counts`, a Poisson one. The last column is 1."""
    weights = x.new_zeros(x.shape[1], dtype=torch.float64)
    weights[-1] = ((y.sum() + 1) / (len(y) + 1)).log() * counts
    for _ in range(NEWTON_STEPS):
        score = x @ weights.float()
        mean = score.exp() if counts else score.sigmoid()
        curvature = (x.T @ (x * (mean if counts else mean * (1 - mean))[:, None])).double()
        curvature.diagonal().mul_(1 + 1e-5).add_(RIDGE)
        step = torch.linalg.solve(curvature, (x.T @ (y - mean)).double() - RIDGE * weights)
        if counts and len(x):  # a whole step on a count can overshoot by far
            step /= (x @ step.float()).amax().clamp(min=2) / 2
        weights += step
    return weights.tolist()


def latest_finds(rows: Observations) -> Tensor:
    """Where the rows are that were new to their user in a last occasion, of three or more."""
    log = Occasions(rows, rows.user.unique_consecutive())
    last = (log.counts - 1)[log.whose]
    return log.index[(log.firsts[log.pair] == last) & (last >= 2)].sort().values

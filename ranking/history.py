"""What a user's earlier choices, and everyone's recent ones, say about their next.

With `pull` the sum of item-to-item weights over the user's history, an implicit model adds

    strength × pull + trend × presence × rise

to its score, and the next choice is a softmax of `sharpness × score` over the user's unseen items.
A newcomer, who has no rows, also gets `crowd`, which makes the average user's score `log(share)`:
a newcomer could be anyone, and the mean of users' choices is not the choice of the mean user.
A model of ratings has no score for choosing, so there it is one of

    sharpness × (log(share + strength × max(pull, 0)) + trend × presence × rise)

`share` is the part of all users who have the item, and `rise` the log of its recent popularity
over its popularity in all time. `presence` fades as the user's last row recedes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from bpfis.inference.team import SOLO, Team
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import sums_by
from bpfis.ranking.ease import Ease

MAX_LOG_WEIGHT = 3.0
PRIOR_ROWS = 3.0  # which hold a rare item's rise near 0
CHUNK = 1 << 22


@dataclass(frozen=True)
class HistorySettings:
    """The numbers that are chosen on held-out rows."""

    strength: float
    penalty: float
    penalty_per_user: float = 0.3
    half_life: float | None = None  # of a choice's weight, in the user's later choices
    oldest: float = 0.05  # what a choice still weighs long after, beside the latest's 1
    transitions: float = 0.0  # as in `Cooccurrence.solved`
    power: float = 0.0  # to which a choice's strength is raised
    trend: float = 0.0
    trend_half_life: float = 1.0  # in units of time
    now: float = 0.0
    sharpness: float = 1.0
    crowd: bool = False  # whether newcomers get that term
    # Where the log repeats: the weights of `habits.py`, and the usual time between occasions.
    habits: Sequence[float] = ()
    novelty: Sequence[float] = (1.0,)
    gap: float = 1.0
    by_count: bool = False  # with no times, nothing outranks what the user has had more often


@dataclass(frozen=True, eq=False)
class History:
    ease: Ease
    tuned: HistorySettings
    share: Tensor  # (fitted items + 1,) The last stands for any other item.
    rise: Tensor  # (fitted items + 1,)
    returns: Tensor | None = None  # as from `returns_of`, where the log repeats
    # If it has a context too: the rows' means, of gated features and then of sides.
    context: Tensor | None = None
    crowd: Tensor | None = None  # (fitted items + 1,)

    @classmethod
    def of(
        cls,
        ease: Ease,
        tuned: HistorySettings,
        rows: Observations,
        items: int,
        team: Team = SOLO,
        average: Tensor | None = None,
    ) -> "History":
        """`average` has the model's scores of all items for an unknown user, for `crowd`."""
        share, rise = popularity(tuned, rows, items, team)
        return cls(ease, tuned, share, rise, crowd=crowd_of(share, average))

    def with_habits(
        self, rows: Observations, returns: Tensor | None, team: Team = SOLO
    ) -> "History":
        """Only a log that repeats has `returns`."""
        if returns is None:
            return self
        ones = torch.ones(len(rows), device=rows.user.device)
        sums = team.sum(torch.cat([rows.gated.T @ ones, rows.side.T @ ones]))
        means = sums / team.total(len(rows))
        return replace(self, returns=returns, context=means if means.any() else None)

    def chosen(self, past: Observations, users: Tensor) -> Tensor:
        """(popular, users): what each of their choices weighs. `past` is sorted by user."""
        lengths, index = past.index_of(users)
        user, tuned = torch.repeat_interleave(lengths), self.tuned
        weight = torch.ones(len(index), device=index.device)
        if tuned.half_life and past.time is not None:
            later = later_rows(user, past.time[index])
            weight = tuned.oldest + (1 - tuned.oldest) * 0.5 ** (later / tuned.half_life)
        strengths = past.response if past.weight is None else past.weight
        if tuned.power and strengths is not None:
            # A standardised rating stands for the log of a weight.
            strength = strengths[index]
            if past.weight is not None and tuned.habits:  # an item's rows add up
                pairs, pair = (user * (past.item.max() + 1) + past.item[index]).unique(
                    return_inverse=True
                )
                strength = sums_by(pair, strength, len(pairs))[pair]
            strength = strength if past.weight is None else strength.log().float()
            usual = weight.new_zeros(len(users)).index_add_(0, user, strength) / lengths
            relative = (strength - usual[user]).clamp(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)
            weight = weight * (tuned.power * relative).exp()
        dense = weight.new_zeros(len(self.ease.items) + 1, len(users))
        # An item can recur, and its weightiest row counts.
        place = (self.ease.places(past.item[index]) + 1) * len(users) + user
        dense.view(-1).scatter_reduce_(0, place, weight, "amax")
        return dense[1:]

    def pull(self, past: Observations, users: Tensor, items: Tensor) -> Tensor:
        """(items, users)"""
        distinct, place = users.unique(return_inverse=True)
        if 2 * len(distinct) > len(users):
            return self.ease.pull(self.chosen(past, users), items)
        return self.ease.pull(self.chosen(past, distinct), items).index_select(1, place)

    def terms(self, rows: Observations, past: Observations) -> tuple[Tensor, Tensor, Tensor]:
        """Each (row, item chosen in `past`, amount) of `strength × pull`."""
        parts = []
        for part in torch.arange(len(rows), device=rows.user.device).split(2048):
            users, user = rows.user[part].unique(return_inverse=True)
            weights = self.ease.into(rows.item[part])
            row = weights.rows
            held = self.chosen(past, users)[weights.columns, user[row]]
            amount, kept = self.tuned.strength * weights.weights * held, held > 0
            parts.append((part[row[kept]], self.ease.items[weights.columns[kept]], amount[kept]))
        row, item, amount = (torch.cat(columns) for columns in zip(*parts, strict=True))
        return row, item, amount

    def of_items(self, table: Tensor, items: Tensor) -> Tensor:
        """`share` or `rise`, for items that may have come since the fit."""
        return table[items.clamp(max=len(table) - 1)]

    def trend(self, past: Observations, users: Tensor, items: Tensor) -> Tensor:
        """`trend × presence × rise`; `users` and `items` broadcast. A newcomer is present."""
        rise = self.tuned.trend * self.of_items(self.rise, items)
        if not self.tuned.trend or past.time is None:
            return rise
        lengths, index = past.index_of(users)
        presence = (
            (lengths == 0)
            .float()
            .scatter_reduce_(
                0, torch.repeat_interleave(lengths), _faded(past.time[index], self.tuned), "amax"
            )
        )
        return rise * presence

    def crowded(self, past: Observations, users: Tensor, items: Tensor) -> Tensor:
        """`crowd` for newcomers, and 0 for others; `users` and `items` broadcast."""
        table = torch.zeros_like(self.share) if self.crowd is None else self.crowd
        return self.of_items(table, items) * (past.index_of(users)[0] == 0)

    def row_scores(self, rows: Observations, past: Observations) -> Tensor:
        """(rows,): what an implicit model's scores gain."""
        row, _, amount = self.terms(rows, past)
        popular = self.trend(past, rows.user, rows.item) + self.crowded(past, rows.user, rows.item)
        return popular.index_add(0, row, amount)

    def grid_scores(self, past: Observations, users: Tensor, items: Tensor) -> Tensor:
        """(items, users): the same."""
        pull = self.pull(past, users, items).mul_(self.tuned.strength)
        if self.crowd is not None and not past.index_of(users)[0].all():
            pull += self.crowded(past, users, items[:, None])
        return pull.add_(self.trend(past, users, items[:, None])) if self.tuned.trend else pull

    def appeal(self, past: Observations, users: Tensor, items: Tensor) -> Tensor:
        """(items, users): what `sharpness` multiplies."""
        pull = self.pull(past, users, items).clamp_min_(0).mul_(self.tuned.strength)
        appeal = pull.add_(self.of_items(self.share, items)[:, None]).log_()
        return appeal.add_(self.trend(past, users, items[:, None])) if self.tuned.trend else appeal

    def log_choose(self, past: Observations, users: Tensor, items: Tensor, size: int) -> Tensor:
        """(items, users): the log of the chance of being rated next, among `size` items.

        An item that the user has, or that is unknown, is taken as one more among the unseen.
        """
        every, parts = torch.arange(-1, size, device=users.device).roll(-1), []
        for part in users.split(max(CHUNK // size, 1)):
            logits = self.appeal(past, part, every).mul_(self.tuned.sharpness)
            wanted, (user, seen) = logits[items], past.seen(part)
            logits[seen, user] = logits[-1] = -torch.inf
            total = logits.logsumexp(0)
            extra = logits[items].isinf()
            found = wanted - total
            found[extra] = logsigmoid(found[extra])
            parts.append(found)
        return torch.cat(parts, 1)


def popularity(
    tuned: HistorySettings, rows: Observations, items: int, team: Team = SOLO
) -> tuple[Tensor, Tensor]:
    """`share` and `rise`, over the rows of the whole team."""
    counts = team.sum(rows.item.bincount(minlength=items + 1)).float()
    rise = torch.zeros_like(counts)
    if tuned.trend and rows.time is not None:
        recent = team.sum(
            torch.zeros_like(counts).index_add_(0, rows.item, _faded(rows.time, tuned))
        )
        rise = ((recent * (counts.sum() / recent.sum()) + PRIOR_ROWS) / (counts + PRIOR_ROWS)).log()
    return (counts + 0.5) / (team.total(len(rows.user.unique())) + 1), rise


def crowd_of(share: Tensor, average: Tensor | None) -> Tensor | None:
    """Items that nobody chose get the rarest ones' mean, so their features still order them."""
    if average is None:
        return None
    gap, chosen = share[:-1].log() - average, share[:-1] > share[-1]
    gap -= gap[chosen].mean()
    rarest = share[:-1] == share[:-1][chosen].min()
    return torch.where(pad(chosen, (0, 1)), pad(gap, (0, 1)), gap[rarest].mean())


def later_rows(user: Tensor, time: Tensor) -> Tensor:
    """For each row, how many of its user's are strictly later. `user` is sorted."""
    key = user * (len(time) + 1) + time.unique(return_inverse=True)[1]
    ends = torch.searchsorted(user, user, right=True)
    return ends - torch.searchsorted(key.sort().values, key, right=True)


def _faded(time: Tensor, tuned: HistorySettings) -> Tensor:
    return (0.5 ** ((tuned.now - time).clamp_min(0) / tuned.trend_half_life)).float()

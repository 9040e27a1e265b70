"""Choosing the history's settings, one after another, by how high they rank held-out choices."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpfis.inference.posterior import Posterior
from bpfis.inference.scoring import Catalogue
from bpfis.inference.team import SOLO, Team
from bpfis.model.rng import generator_for
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import spaced, sums_by
from bpfis.ranking import habits
from bpfis.ranking.ease import Cooccurrence
from bpfis.ranking.history import History, HistorySettings, later_rows, popularity

# How many held-out rows are ranked, and among how many popular items; and for a network.
SIZES = {False: (2000, 3000), True: (200, 500)}
# A user gives up a row only if they have this many, and at most this share of all rows go.
ROWS_OF_A_USER, SHARE_ASIDE = 3, 0.03
# Fewer held-out rows decide nothing, and leave the settings cautious.
FEWEST = 50
CAUTIOUS: dict[str, Any] = {"penalty": 200.0, "half_life": 20.0}
# The settings that shape the weights are chosen with only so many items, whose solve is quick.
ROUGH_ITEMS = 1000
# Where the search starts. Beside a model's own scores, the weights need less of a penalty.
START = {
    "choices": HistorySettings(8.0, 100.0),
    "repeats": HistorySettings(32.0, 1000.0),
    "ratings": HistorySettings(32.0, 200.0, sharpness=1.25),
}
POWER = 0.25  # the least, so that weights always count
HALF_LIVES, HALF_LIVES_OF_REPEATS = (20.0, 5.0, 2.0), (400.0, 100.0, 20.0)
# Tried where recency counts. Transitions are of the last few choices, so old ones must fade. More
# weight ranks the very next choice a little better, and those of a later day worse.
ORDERED = {"transitions": 1.0, "oldest": 0.01}
POWERS = (0.5, 1.0)
PENALTIES_PER_USER = (0.1, 1.0)
OTHER_PENALTY = {"choices": 25.0, "repeats": 100.0, "ratings": 800.0}
# A trend of 1 gives a newcomer recent popularity. More can win on one period, but not the next.
TREND_SHARES, TRENDS, LATEST = (0.03, 0.1, 0.3), (0.5, 1.0), 0.1
# The least are for a great strength, which ranks well but spreads the scores far too wide.
SHARPNESS = [2 ** (n / 3) for n in range(-24, -6)] + torch.arange(0.25, 2.01, 0.125).tolist()
# A new strength must win by this share of the gain, and another change by a standard error.
GAIN, CLEAR = 0.003, 1.0


def set_aside(
    rows: Observations, seed: int, repeats: bool = False
) -> tuple[Observations, Observations]:
    """`rows` in two: the rest, and one row of each of some users; their latest, given times.

    Where the log `repeats`, it is what was new to them in their last occasion.
    """
    if repeats:
        return _without(rows, habits.latest_finds(rows))
    rng = generator_for(rows.user.device, seed)
    order = torch.rand(len(rows), generator=rng, device=rows.user.device)
    if rows.time is not None:
        order = order + later_rows(rows.user, rows.time).clamp(max=1)
    order = order.argsort()
    order = order[rows.user[order].argsort(stable=True)]
    counts = rows.user.unique_consecutive(return_counts=True)[1]
    return _without(rows, order[(counts.cumsum(0) - counts)[counts >= ROWS_OF_A_USER]])


def _without(rows: Observations, held: Tensor) -> tuple[Observations, Observations]:
    held = spaced(held, min(SIZES[False][0], int(SHARE_ASIDE * len(rows))))
    left = rows.item.bincount().index_add(0, rows.item[held], -torch.ones_like(held))
    held = held[left[rows.item[held]] > 0]  # no item loses its last row
    if len(held) < FEWEST:
        return rows, rows.between(0, 0)
    kept = torch.ones_like(rows.user).index_fill_(0, held, 0).nonzero()[:, 0]
    return rows.take(kept), rows.take(held)


@torch.no_grad()
def fit_history(
    posterior: Posterior,
    past: Observations,
    held: Observations,
    slow: bool,
    team: Team = SOLO,
    repeats: bool = False,
) -> History:
    """The settings are judged on `held`, given `past`. The result has all the posterior's rows.

    An implicit model must not have been trained on `held`. A `slow` one scores row by row. Where a
    team holds the rows, its first worker's users are the sample that judges.
    """
    rows, items = posterior.rows, posterior.design.items
    tuned = START["repeats" if repeats else "choices" if rows.response is None else "ratings"]
    tuned = replace(tuned, power=POWER * (rows.response is not None or rows.weight is not None))
    tuned = replace(tuned, crowd=rows.response is None)
    returns = habits.returns_of(rows, items, team) if repeats else None
    if returns is not None:
        tuned = replace(tuned, **team.gather(habits.learned(rows, returns, posterior.seed))[0])
    held = held.take((held.item >= 0).nonzero()[:, 0])
    if team.gather(len(held))[0] < FEWEST:
        return refreshed(replace(tuned, **CAUTIOUS), posterior, team, returns)
    most, among = SIZES[slow and rows.response is None]
    held = held.take(spaced(torch.arange(len(held), device=held.user.device), most))
    counts = Cooccurrence.of(past, items, team, ordered=past.time is not None and not repeats)
    whole = len(past) == len(rows)
    if team.rank == 0:
        search = _Search(posterior, past, held, among, counts)
        tuned = search.best(tuned, None if whole else _trend(rows, items))
        if whole and team.size == 1:
            return search.history(tuned).with_habits(rows, returns)
    return refreshed(team.gather(tuned)[0], posterior, team, returns)


@torch.no_grad()
def refreshed(
    tuned: HistorySettings, posterior: Posterior, team: Team = SOLO, returns: Tensor | None = None
) -> History:
    """The history of its rows, as of the latest, under settings that are already chosen."""
    rows, items = posterior.rows, posterior.design.items
    if tuned.trend and rows.time is not None:
        tuned = replace(tuned, now=max(team.gather(float(rows.time.max()))))
    counts = Cooccurrence.of(rows, items, team, ordered=bool(tuned.transitions))
    ease = counts.solved(tuned.penalty, tuned.penalty_per_user, tuned.transitions)
    if tuned.habits and returns is None:
        returns = habits.returns_of(rows, items, team)
    average = _average(posterior) if tuned.crowd else None
    return History.of(ease, tuned, rows, items, team, average).with_habits(rows, returns, team)


def _average(posterior: Posterior) -> Tensor:
    """(items,): the model's scores for an unknown user."""
    design = posterior.design
    items = torch.arange(design.items, device=design.device)
    nobody = Observations.of(design, *items.new_full((2, 1), -1))
    return next(Catalogue(posterior, items).chunks(nobody))[1][:, 0]


def _trend(rows: Observations, items: int) -> dict[str, Any]:
    """The trend under which earlier rows' popularity best ranks the latest tenth of all rows.

    Users' own latest rows cannot show it: most of them are long past.
    """
    if rows.time is None:
        return {}
    late = rows.time > rows.time.sort().values[int((1 - LATEST) * (len(rows) - 1))]
    before, after = (rows.take(part.nonzero()[:, 0]) for part in (~late, late))
    if len(after) < FEWEST:
        return {}
    assert before.time is not None
    owner, now = after.user.unique(return_inverse=True)[1], float(before.time.max())

    def trial(size: float, life: float) -> _Trial:
        tuned = HistorySettings(0.0, 0.0, trend=size, trend_half_life=life, now=now)
        share, rise = popularity(tuned, before, items)
        scores = share.log() + size * rise
        rank = len(scores) - torch.searchsorted(scores.sort().values, scores[after.item])
        counts = owner.bincount()
        return _Trial(tuned, sums_by(owner, 1 / torch.log2(rank + 1.0), len(counts)) / counts)

    tried = (trial(size, life) for life in _lives(before.time) for size in TRENDS)
    best = _winner(trial(0.0, 1.0), tried).tuned
    now = float(rows.time.max())
    return {"trend": best.trend, "trend_half_life": best.trend_half_life, "now": now}


def _lives(time: Tensor) -> list[float]:
    """Half-lives that reach back over the latest few hundredths, tenth or third of the rows."""
    times = time.sort().values
    starts = (times[int((1 - share) * (len(times) - 1))] for share in TREND_SHARES)
    return sorted({float(times[-1] - start) for start in starts} - {0.0})


class _Trial(NamedTuple):
    tuned: HistorySettings
    gains: Tensor  # (users,)


@dataclass(eq=False)
class _Search:
    posterior: Posterior
    past: Observations
    held: Observations
    among: int
    counts: Cooccurrence

    def __post_init__(self) -> None:
        past, held, size = self.past, self.held, self.posterior.design.items
        self.rated, self.solved = past.response is not None, lru_cache(self.counts.solved)
        popular = past.item.bincount(minlength=size).argsort(descending=True, stable=True)
        self.items = torch.cat([popular[: self.among], held.item]).unique()
        self.own = torch.searchsorted(self.items, held.item)[None]
        # Newcomers cannot be told apart, so each of their rows stands for a user.
        each = -1 - torch.arange(len(held), device=held.user.device)
        self.owner = torch.where(held.user < 0, each, held.user).unique(return_inverse=True)[1]
        rows = self.owner.bincount()
        self.owners, self.worth = len(rows), 1 / rows[self.owner]
        if held.weight is not None and past.weight is not None:
            self.worth *= (held.weight / past.weight.median()).log1p().float()

    @cached_property
    def base(self) -> Tensor:
        """(items, held): the model's own scores, with −∞ for what the user has."""
        if self.rated:
            base = torch.zeros(len(self.items), len(self.held), device=self.items.device)
        else:
            parts = Catalogue(self.posterior, self.items).chunks(self.held)
            base = torch.cat([scores for _, scores in parts], 1)
        own, (query, seen) = base.gather(0, self.own), self.past.seen(self.held.user)
        listed = torch.isin(seen, self.items)
        base[torch.searchsorted(self.items, seen[listed]), query[listed]] = -torch.inf
        return base.scatter_(0, self.own, own)

    @cached_property
    def average(self) -> Tensor | None:
        return None if self.rated else _average(self.posterior)

    def history(self, tuned: HistorySettings) -> History:
        ease = self.solved(tuned.penalty, tuned.penalty_per_user, tuned.transitions)
        return History.of(ease, tuned, self.past, self.posterior.design.items, average=self.average)

    def best(self, start: HistorySettings, trend: dict[str, Any] | None = None) -> HistorySettings:
        """`trend` holds its settings, where they are not to be chosen on these rows."""
        rough, time = self, self.past.time
        if len(self.counts.items) > ROUGH_ITEMS:
            rough = self.narrowed(ROUGH_ITEMS)
        found = rough.shaped(start)
        found = found if rough is self else self.climbed(found.tuned)
        if time is not None and trend is None:
            found = _winner(found, self.trends(found.tuned, time))
        return self.sharpened(replace(found.tuned, **trend or {}))

    def narrowed(self, count: int) -> "_Search":
        """The same search, with weights among fewer items and fewer to rank."""
        search = replace(self, among=min(count, self.among), counts=self.counts.commonest(count))
        search.base = self.base[torch.searchsorted(self.items, search.items)]
        search.average = self.average
        return search

    def shaped(self, start: HistorySettings) -> _Trial:
        found, kind = self.climbed(start), "repeats" if start.habits else "choices"
        if self.past.time is not None:
            lives = HALF_LIVES_OF_REPEATS if start.habits else HALF_LIVES
            found = self.better(found, ({"half_life": life} for life in lives))
        if found.tuned.half_life and self.counts.transitions is not None:
            found = self.better(found, [ORDERED])
        if start.power:
            found = self.better(found, ({"power": power} for power in POWERS))
        penalties = [{"penalty_per_user": penalty} for penalty in PENALTIES_PER_USER]
        penalties.append({"penalty": OTHER_PENALTY["ratings" if self.rated else kind]})
        return self.better(found, penalties)

    def better(self, found: _Trial, changes: Iterable[dict]) -> _Trial:
        """Each change is tried at its own best strength."""
        return _winner(found, (self.climbed(replace(found.tuned, **one)) for one in changes))

    def climbed(self, tuned: HistorySettings) -> _Trial:
        """Double or halve the strength for as long as that helps."""
        history = self.history(tuned)
        pull = history.pull(self.past, self.held.user, self.items)
        pull = pull.clamp_min_(0) if self.rated else pull
        share = history.of_items(history.share, self.items)[:, None]

        base, room = self.base + share if self.rated else self.base, torch.empty_like(pull)

        def at(strength: float) -> _Trial:
            scores = torch.add(base, pull, alpha=strength, out=room)
            return _Trial(replace(tuned, strength=strength), self.gains(scores))

        found = at(tuned.strength)
        for factor in (2.0, 0.5):
            while 0.1 < found.tuned.strength * factor < 1000:
                trial = at(found.tuned.strength * factor)
                if trial.gains.sum() <= (1 + GAIN) * found.gains.sum():
                    break
                found = trial
            if found.tuned != tuned:
                break
        return found

    def trends(self, tuned: HistorySettings, time: Tensor) -> Iterable[_Trial]:
        scores = self.scores(tuned)
        for life in _lives(time):
            unit = replace(tuned, trend=1.0, trend_half_life=life, now=float(time.max()))
            trend = self.history(unit).trend(self.past, self.held.user, self.items[:, None])
            for size in TRENDS:
                yield _Trial(replace(unit, trend=size), self.gains(scores.add(trend, alpha=size)))

    def scores(self, tuned: HistorySettings) -> Tensor:
        history = self.history(tuned)
        score = history.appeal if self.rated else history.grid_scores
        return score(self.past, self.held.user, self.items).add_(self.base)

    def gains(self, scores: Tensor) -> Tensor:
        """Each user's mean of 1 / log2(1 + rank): NDCG with no cut-off, which is steadier.

        It overwrites `scores`.
        """
        rank = scores.ge_(scores.gather(0, self.own)).sum(0)
        return sums_by(self.owner, self.worth / torch.log2(rank + 1), self.owners)

    def sharpened(self, tuned: HistorySettings) -> HistorySettings:
        """The sharpness under which the held-out rows are likeliest; for ratings, among all."""
        if not self.rated:
            return replace(tuned, sharpness=_likeliest(self.scores(tuned), self.own, self.worth))
        history, size = self.history(tuned), self.posterior.design.items
        every, device = torch.arange(size, device=self.items.device), self.items.device
        some = spaced(torch.arange(len(self.held), device=device), max(4_000_000 // size, FEWEST))
        held, worth = self.held.take(some), self.worth[some]
        logits = history.appeal(self.past, held.user, every)
        own, (query, seen) = logits.gather(0, held.item[None]), self.past.seen(held.user)
        logits[seen, query] = -torch.inf
        logits.scatter_(0, held.item[None], own)
        return replace(tuned, sharpness=_likeliest(logits, held.item[None], worth))


def _likeliest(logits: Tensor, own: Tensor, worth: Tensor) -> float:
    logits = logits - logits.gather(0, own)
    logits, room = logits.sub_(top := logits.amax(0)).clamp_min_(-1e4), torch.empty_like(logits)

    def rising(sharpness: float) -> bool:
        """Whether the loss, which is convex, rises here."""
        chance = torch.mul(logits, sharpness, out=room).clamp_min_(-60).exp_()
        total = chance.sum(0)
        return bool((chance.mul_(logits).sum(0) / total + top) @ worth > 0)

    between = [(low + high) / 2 for low, high in pairwise(SHARPNESS)]
    return SHARPNESS[bisect_left(between, True, key=rising)]


def _winner(holder: _Trial, trials: Iterable[_Trial]) -> _Trial:
    best = max(trials, key=lambda trial: float(trial.gains.sum()), default=holder)
    gap = best.gains - holder.gains
    return best if gap.sum() > CLEAR * (gap - gap.mean()).norm() else holder

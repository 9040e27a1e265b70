"""Where a log repeats: the chance that an item is in a user's next occasion, be it old or new."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from bpfis.data.cells.dates import is_clock
from bpfis.fitting.fit import Fit
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import Sparse, find
from bpfis.ranking.habits import Occasions
from bpfis.serving.scores import Scores, Spots, at

PERIODS = {"days": 86_400, "weeks": 604_800, "months": 2_629_800}
RECENT, FEWEST = 12, 4  # periods, over which "most" is judged


class NextOccasion(Scores):
    """A user's usual number of new items is shared out by a softmax of the scores.

    An old item has the chance of their habit, whose odds a context changes as it does the item's
    share of choices.
    """

    names = ("score", "chance")

    def ordering(self, name: str) -> Tensor:
        return super().ordering(name) if name == "score" else self._chance

    def columns(self, names: Collection[str], spots: Spots = None) -> dict[str, Tensor]:
        chance = {"chance": at(self._chance, spots).double().exp()} if "chance" in names else {}
        return super().columns(names, spots) | chance

    @cached_property
    def _chance(self) -> Tensor:
        fit, history, queries, raw = self.fit, self.fit.history, self.queries, self.raw
        assert history is not None and history.returns is not None
        past, catalogue, sharpness = fit.posterior.rows, fit.catalogue, history.tuned.sharpness
        had = Occasions(past, self.user).had(history.tuned, history.returns)
        every, log_odds = raw, had.log_odds
        partly = len(self.items) != len(catalogue.items) or bool(self.items[0] < 0)
        if partly or history.context is not None:
            pull = history.grid_scores(past, self.user, catalogue.items)
            every = _of_model(fit, queries) + pull if partly else raw
        if history.context is not None:
            # Shares are the model's own. With the history's pull, one item could have nearly all.
            usual = _of_model(fit, _in_context(queries, history.context)).log_softmax(0)
            log_odds = log_odds + ((every - pull).log_softmax(0) - usual)[had.item, had.whose]
        unseen = (sharpness * every).index_put_((had.item, had.whose), raw.new_tensor(-torch.inf))
        expected = sharpness * raw + (had.new.log() - unseen.logsumexp(0)).nan_to_num(posinf=0)
        expected = expected - softplus(expected - had.most + 1e-3)
        place, wanted = find(self.items, had.item)
        return logsigmoid(expected.index_put_((place[wanted], had.whose[wanted]), log_odds[wanted]))


def _of_model(fit: Fit, queries: Observations) -> Tensor:
    return torch.cat([scores for _, scores in fit.catalogue.chunks(queries)], 1)


def _in_context(queries: Observations, values: Tensor) -> Observations:
    every = torch.ones_like(queries.user, dtype=torch.bool)
    gated, side = (Sparse.repeated(x, every) for x in values.tensor_split([queries.gated.width]))
    return replace(queries, gated=gated, side=side)


def habits_in_words(fit: Fit, user: Tensor, item: Tensor) -> list[str]:
    """For each row, how often its user has had its item; nothing if they never have."""
    past, lines = fit.posterior.rows, [""] * len(user)
    for one in user.unique():
        index = past.index_of(one[None])[1]
        theirs, time = past.item[index], None if past.time is None else past.time[index]
        for row in ((user == one) & torch.isin(item, theirs)).nonzero()[:, 0].tolist():
            lines[row] = _how_often(theirs == item[row], time)
    return lines


def _how_often(with_item: Tensor, time: Tensor | None) -> str:
    """The periods count back from the user's last row, and only as far as their first.

    A habit that has missed the last two is over.
    """
    if time is not None and is_clock(float(time.max())):
        for name, seconds in PERIODS.items():
            ago = (time.max() - time) // seconds
            periods = min(int(ago.max()) + 1, RECENT)
            hits = ago[with_item & (ago < periods)].unique()
            if periods >= FEWEST and 2 * len(hits) > periods and hits.min() <= 1:
                return f"you choose this most {name}"
    times = int(with_item.sum())
    return f"you have chosen this {times:,} times" if times > 1 else "you have chosen this once"

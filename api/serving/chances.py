"""What lists are ordered by: the score, or the chance that a user chooses an item and likes it."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import Catalogue
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.sparse.design import Observations

CHANCES = ("choose", "like", "chance")
LIKED = 0.7  # how far up the scale a liked rating is: 4 stars of 5, or 8 of 10


def order_of(fit: Fit, rank_by: str) -> str:
    """The column that `rank_by` means for this model."""
    if rank_by not in ("auto", "score", *CHANCES):
        raise ValueError(f"rank_by is {rank_by!r}; it must be auto, score, {', '.join(CHANCES)}")
    if rank_by in CHANCES and not fit.choosing:
        raise ValueError(f"`rank_by={rank_by!r}` needs a model of ratings, with `history=True`")
    return rank_by if rank_by != "auto" else "chance" if fit.choosing else "score"


def least_liked(fit: Fit) -> float:
    """In the user's units: the lowest rating that counts as a like. Without levels, the mean."""
    levels = fit.tensorizer.levels
    if not levels:
        return fit.tensorizer.centre
    return next(x for x in levels if x - levels[0] >= LIKED * (levels[-1] - levels[0]))


def shown(fit: Fit, user: Tensor, score: Tensor) -> Tensor:
    """The model's scores, as users see them but for the units. `user` indexes the last axis."""
    return fit.likelihood.shown(score, _parameters(fit, user)) if fit.tensorizer.levels else score


def _parameters(fit: Fit, user: Tensor) -> dict[str, Tensor]:
    users, place = user.unique(return_inverse=True)
    found = {name: loc.mean(1) for name, (loc, _) in fit.posterior.parameters(users).items()}
    return {name: one[place] for name, one in (found | {"mood": fit.posterior.mood(users)}).items()}


class Scores:
    """Some queries against some items. Tables are (items, queries), and chances are logs."""

    def __init__(self, fit: Fit, user: Tensor, items: Tensor, raw: Tensor) -> None:
        self.fit, self.user, self.items, self.raw = fit, user, items, raw

    @cached_property
    def _choose(self) -> Tensor:
        posterior, history = self.fit.posterior, self.fit.choosing
        assert history is not None
        return history.log_choose(posterior.rows, self.user, self.items, posterior.design.items)

    def _like(self, user: Tensor, raw: Tensor) -> Tensor:
        fit, units = self.fit, self.fit.tensorizer
        assert isinstance(fit.likelihood, Normal)
        least = (least_liked(fit) - units.centre) / units.spread
        return fit.likelihood.log_liked(raw, least, _parameters(fit, user))

    def ordering(self, name: str) -> Tensor:
        """A table that rises with the column `name`, and may be written to."""
        if name in ("score", "like"):
            return self.raw
        if name == "choose":
            return self._choose
        return self._like(self.user, self.raw).add_(self._choose)

    def column(self, name: str, places: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """A column as users see it, at some (item, query) places or at all."""
        user, raw = (self.user[places[1]], self.raw[places]) if places else (self.user, self.raw)
        if name == "score":
            units = self.fit.tensorizer
            return shown(self.fit, user, raw).double() * units.spread + units.centre
        log = self._like(user, raw) if name != "choose" else torch.zeros_like(raw)
        if name != "like":
            log += self._choose[places] if places else self._choose
        return log.double().exp()


def chunks(
    fit: Fit, queries: Observations, items: Tensor, draw: int | None = None
) -> Iterator[tuple[slice, Scores]]:
    if len(items):
        for span, raw in Catalogue(fit.posterior, items, fit.in_score).chunks(queries, draw):
            yield span, Scores(fit, queries.user[span], items, raw)

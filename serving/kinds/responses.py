"""Fits to rows that have a response: clicks, the measurements of an experiment, and ratings."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.evaluation import slopes
from bpfis.analysis.evaluation.judges import ClickJudge
from bpfis.analysis.evaluation.slopes import Case, Evidence
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.scoring import Scope
from bpfis.serving.attribution import Cited, behind
from bpfis.serving.kinds.kind import Kind
from bpfis.serving.reasons import joined, of_choosing
from bpfis.serving.scores import Scores, Spots, at, least_liked


class OfClicks(Kind):
    judge = ClickJudge

    def expected(self, rows: Observations) -> np.ndarray:
        return self.row_scores(rows).cpu().numpy()

    def slopes(self, case: Case) -> Evidence:
        return slopes.in_responses(case, clicks=True)


class OfMeasurements(Kind):
    def expected(self, rows: Observations) -> np.ndarray:
        """The mean of a Normal or an ordinal response needs no draws."""
        fit = self.fit
        if not isinstance(fit.likelihood, Normal):
            return super().expected(rows)
        mean = fit.likelihood.summary(*self.uncertain(rows, draws=False), 0.9)["mean"]
        return mean.cpu().numpy() * fit.tensorizer.spread + fit.tensorizer.centre

    def usual_reason(self, order: str) -> str:
        by_rating = order in ("score", "like")
        return "well rated by others" if by_rating else super().usual_reason(order)


class OfRatings(OfMeasurements):
    """Their history is no part of the score. It says what a user will come to rate."""

    @property
    def scored(self) -> type[Scores]:
        return Chances if self.fit.history else Scores

    @property
    def liked(self) -> float:
        return least_liked(self.fit)

    @torch.no_grad()
    def explained(self, rows: Observations) -> pd.DataFrame:
        """With a history, it also shares out the chance of being chosen."""
        terms, history = super().explained(rows), self.fit.history
        if not history or not len(rows):
            return terms
        return joined([terms.assign(choose=0.0), *of_choosing(self.fit, history, rows)])

    def cited(self, scope: Scope, query: Tensor, rows: Observations, order: str) -> Cited | None:
        if order not in ("choose", "chance") or not (history := self.fit.history):
            return None
        found = behind(self.fit, rows)
        liked = self._were_liked(rows.user[found.row], found.item)
        verb = "liked" if self.fit.whole else "rated"
        return Cited(found, verb, liked, history.of_items(history.share, rows.item))

    def _were_liked(self, user: Tensor, item: Tensor) -> Tensor:
        """Of users' own items. A copy for serving has only its estimate of their ratings."""
        if not len(user):
            return torch.ones_like(user, dtype=torch.bool)
        fit = self.fit
        past, size = fit.posterior.rows, fit.posterior.design.items
        rows = past.take(past.index_of(user.unique())[1])
        keys, wanted = rows.user * size + rows.item, user * size + item
        rows = rows.take(torch.isin(keys, wanted).nonzero()[:, 0])
        response = rows.response if fit.whole else self.row_scores(rows)
        least = (self.liked - fit.tensorizer.centre) / fit.tensorizer.spread
        assert response is not None
        # An item that was rated in several contexts must have been liked in each.
        return ~torch.isin(wanted, (rows.user * size + rows.item)[response < least - 1e-4])


class Chances(Scores):
    """With the chances that a user chooses an item, that they would like it, and of both."""

    names = ("score", "choose", "like", "chance")

    @cached_property
    def _choose(self) -> Tensor:
        posterior, history = self.fit.posterior, self.fit.history
        assert history is not None
        return history.log_choose(posterior.rows, self.user, self.items, posterior.design.items)

    def _like(self, spots: Spots = None) -> Tensor:
        fit, units = self.fit, self.fit.tensorizer
        assert isinstance(fit.likelihood, Normal)
        least = (least_liked(fit) - units.centre) / units.spread
        return fit.likelihood.log_liked(at(self.raw, spots), least, self._given_at(spots))

    def ordering(self, name: str) -> Tensor:
        if name == "score":
            return super().ordering(name)
        if name == "choose":
            return self._choose
        return self._like() if name == "like" else self._like().add_(self._choose)

    def columns(self, names: Collection[str], spots: Spots = None) -> dict[str, Tensor]:
        found = super().columns(names, spots)
        if {*names} & {"choose", "chance"}:
            found["choose"] = at(self._choose, spots).double().exp()
        if {*names} & {"like", "chance"}:
            found["like"] = self._like(spots).double().exp()
        return found | ({"chance": found["choose"] * found["like"]} if "chance" in names else {})

"""Fits to implicit feedback, whose rows are choices from the whole catalogue."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.baselines import popularity
from bpfis.analysis.evaluation import slopes
from bpfis.analysis.evaluation.judges import Answers, Judge
from bpfis.analysis.evaluation.slopes import Case, Evidence
from bpfis.data.encoding import Rows
from bpfis.data.splits import Split
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.scoring import Scope
from bpfis.serving.attribution import Cited, behind, has_embeddings, products_of
from bpfis.serving.kinds.kind import Kind
from bpfis.serving.occasions import NextOccasion, habits_in_words
from bpfis.serving.queries import Context, in_context
from bpfis.serving.reasons import with_choices
from bpfis.serving.scores import Scores


class OfImplicit(Kind):
    """Its history adds to its scores; and where the log repeats, it holds users' habits."""

    judge, baseline_name = Judge, "popularity"
    judges_on_validation = False

    def row_scores(self, rows: Observations) -> Tensor:
        own, history = super().row_scores(rows), self.fit.history
        if not history or not len(rows):
            return own
        return own + history.row_scores(rows, self.fit.posterior.rows)

    def log_density(self, table: pd.DataFrame) -> np.ndarray:
        raise ValueError("log_density is for ratings and clicks; judge choices by their ranks")

    def log_densities(self, rows: Observations) -> np.ndarray:
        """Of each choice among the user's unseen items, by the model without its history."""
        fit = self.fit
        density = torch.full((len(rows),), torch.nan, device=fit.device)
        known = (rows.item >= 0).nonzero()[:, 0]
        rows = rows.take(known)
        for span, part in fit.catalogue.chunks(rows):
            item = rows.item[span][None]
            own, (query, seen) = part.gather(0, item), fit.posterior.rows.seen(rows.user[span])
            part[seen, query] = -torch.inf
            density[known[span]] = own[0] - part.scatter_(0, item, own).logsumexp(0)
        return density.double().cpu().numpy()

    @property
    def _has_habits(self) -> bool:
        return bool(self.fit.history and self.fit.history.tuned.habits)

    @property
    def scored(self) -> type[Scores]:
        return NextOccasion if self._has_habits else Scores

    @property
    def order_of_new(self) -> str:
        return "score"

    def _with_history(self, raw: Tensor, users: Tensor, items: Tensor) -> Tensor:
        history, past = self.fit.history, self.fit.posterior.rows
        return raw.add_(history.grid_scores(past, users, items)) if history else raw

    def for_audience(self, users: Tensor, item: Tensor, context: Context) -> dict[str, Tensor]:
        """A user's scores can all be shifted at no cost, so only their softmax compares."""
        score = self._of_item(["score"], users, item, context)["score"]
        compute = partial(self._totals, context)
        totals = compute() if context else self.fit.once("totals", compute)
        choose = (self._sharpness * score - totals[users]).exp().clamp(max=1)
        return {"score": score, "choose": choose}

    @property
    def _sharpness(self) -> float:
        """The history's weights were chosen for their ranking, which leaves scores too sure."""
        return self.fit.history.tuned.sharpness if self.fit.history else 1.0

    def _totals(self, context: Context) -> Tensor:
        """(users,): the log of the softmax's denominator, over the items that each has not had."""
        fit, users, parts = self.fit, np.arange(len(self.fit.encoding.users)), []
        for _, scores in self.chunks(in_context(fit, users, users, context), fit.catalogue.items):
            query, seen = fit.posterior.rows.seen(scores.user)
            scores.raw[seen, query] = -torch.inf
            parts.append((self._sharpness * scores.raw).logsumexp(0))
        return torch.cat(parts)

    def completed(
        self, rows: Observations, terms: pd.DataFrame, most: float, of_model: pd.DataFrame
    ) -> list[pd.DataFrame]:
        if not len(rows):
            return [terms]
        joint = of_model.query("kind == 'user × item'")["contribution"].to_numpy()
        return with_choices(self.fit, rows, terms, joint, most)

    def cited(self, scope: Scope, query: Tensor, rows: Observations, order: str) -> Cited:
        products = products_of(scope, query, rows.item) if has_embeddings(self.fit) else None
        found = behind(self.fit, rows, products)
        every = torch.ones_like(found.row, dtype=torch.bool)
        return Cited(found, "chose", every, torch.zeros_like(found.trend))

    def habits(self, rows: Observations) -> list[str]:
        if not self._has_habits:
            return super().habits(rows)
        return habits_in_words(self.fit, rows.user, rows.item)

    def baseline(self, split: Split, train: Rows, test: Rows) -> Answers:
        return Answers(popularity(split.train))

    def slopes(self, case: Case) -> Evidence:
        return slopes.in_choices(case)

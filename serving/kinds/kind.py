"""What every kind of fit can be asked, answered as for rows that each have a response."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.baselines import popularity, tuned_biases
from bpfis.analysis.evaluation import slopes
from bpfis.analysis.evaluation.judges import Answers, Judge, RatingJudge
from bpfis.analysis.evaluation.slopes import Case, Evidence
from bpfis.analysis.tables.part_worths import PartWorths
from bpfis.data.encoding import Rows
from bpfis.data.errors import DataError
from bpfis.data.splits import Split
from bpfis.data.tables.frames import Table, prepared
from bpfis.fitting.fit import Fit, listed
from bpfis.inference.scoring import Catalogue, row_scores, score_draws
from bpfis.model.likelihoods.likelihood import Uncertain
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.scoring import Scope
from bpfis.serving.account import NAMED_ITEMS, regrouped
from bpfis.serving.attribution import Cited
from bpfis.serving.queries import Context, has_rows, in_context
from bpfis.serving.reasons import joined, model_terms, onto_scale
from bpfis.serving.scores import Scores

DRAWS = 40
MAX_SCORES = 500_000_000
ROWS_AT_ONCE = 20_000
CHANCES = ("choose", "like", "chance")
SUMMARY = ("mean", "sd", "lower", "upper")


@dataclass(frozen=True, eq=False)
class Kind:
    """A view of a fit, which holds nothing of its own. `kind_of` gives the one that suits."""

    fit: Fit
    judge: ClassVar[type[Judge]] = RatingJudge
    judges_on_validation: ClassVar[bool] = True  # as well, when priors are compared
    baseline_name: ClassVar[str] = "biases only"
    without_items: ClassVar[str] = "trials have none; use predict"

    # Predictions

    def row_scores(self, rows: Observations) -> Tensor:
        return row_scores(self.fit.posterior, rows)

    def uncertain(self, rows: Observations, draws: bool = True) -> tuple[Tensor, Tensor, Uncertain]:
        """The mean and the standard deviation of each score, and the likelihood's parameters."""
        fit, mean = self.fit, self.row_scores(rows).double()
        sd = torch.ones_like(mean)
        if len(rows) and draws:
            sd = score_draws(fit.posterior, rows, DRAWS).double().std(1)
        given = fit.posterior.parameters(rows)
        given = {name: given[name] for name in fit.likelihood.points}
        if fit.posterior.design.sittings:
            unseen = fit.posterior.sitting_variance(rows.user, rows.time)
            # A new sitting's bias is among the draws; a row with no time has only the usual one.
            sd = sd if rows.time is not None else (sd.square() + unseen).sqrt()
            if fit.tensorizer.levels:
                given["sitting_variance"] = unseen[:, None], 0 * unseen[:, None]
        return mean, sd, given

    def predictive(
        self, rows: Observations, level: float, probabilities: bool = False
    ) -> dict[str, np.ndarray]:
        """The likelihood's summary of each row: mean, sd, lower and upper; then levels' chances."""
        fit, units, parts = self.fit, self.fit.tensorizer, []
        names = [f"p_{np.format_float_positional(x, trim='-')}" for x in units.levels]
        for start in range(0, max(len(rows), 1), ROWS_AT_ONCE):
            uncertain = self.uncertain(rows.between(start, start + ROWS_AT_ONCE))
            parts.append(fit.likelihood.summary(*uncertain, level))
            if probabilities and isinstance(fit.likelihood, Ordinal):
                parts[-1] |= zip(names, fit.likelihood.predictive(*uncertain).probs.T, strict=True)
        columns = {name: torch.cat([x[name] for x in parts]).cpu().numpy() for name in parts[0]}
        mean = columns["mean"] * units.spread + units.centre
        mean = mean.clip(units.levels[0], units.levels[-1]) if units.levels else mean  # rounding
        ends = {name: fit.labels.responses(columns[name]) for name in ("lower", "upper")}
        return columns | {"mean": mean, "sd": columns["sd"] * units.spread} | ends

    def predict(self, pairs: Table, level: float, probabilities: bool = False) -> pd.DataFrame:
        if not 0 < level < 1:
            raise ValueError(f"level is {level!r}; it must be above 0 and below 1")
        if probabilities and not self.fit.tensorizer.levels:
            raise ValueError("`probabilities=True` needs a model with `likelihood='ordinal'`")
        table = prepared(pairs, "pairs")
        index = pairs.index if isinstance(pairs, pd.DataFrame) else table.index
        return self._predicted(table, index, level, probabilities)

    def _predicted(
        self, table: pd.DataFrame, index: pd.Index, level: float, probabilities: bool
    ) -> pd.DataFrame:
        rows = self.fit.observations(self.fit.encoding.pairs(table))
        found = self.predictive(rows, level, probabilities)
        summary = {name: found.pop(name) for name in SUMMARY}
        return pd.DataFrame(self._ids(table) | summary | self._known(rows) | found, index=index)

    def _ids(self, table: pd.DataFrame) -> dict[str, Any]:
        encoding = self.fit.encoding
        roles = ("user", *["set"] * ("set" in encoding.roles), *["item"] * encoding.has_items)
        return {role: table[encoding.column(table, role)].array for role in roles}

    def _known(self, rows: Observations) -> dict[str, np.ndarray]:
        roles = ("user", "item")[: 1 + self.fit.encoding.has_items]
        return {f"known_{role}": has_rows(self.fit, role, getattr(rows, role)) for role in roles}

    def log_density(self, table: pd.DataFrame) -> np.ndarray:
        return self.log_densities(self.fit.observations(self.fit.encoding.held_out(table)))

    def log_densities(self, rows: Observations) -> np.ndarray:
        """Each held-out row's log predictive density."""
        assert rows.response is not None
        likelihood, spread = self.fit.likelihood, self.fit.tensorizer.spread
        density = likelihood.log_predictive(rows.response.double(), *self.uncertain(rows))
        return density.cpu().numpy() - likelihood.log_unit(spread)

    # Lists

    @property
    def scored(self) -> type[Scores]:
        return Scores

    def require_items(self, call: str) -> None:
        if not self.fit.encoding.has_items:
            raise DataError(f"{call} needs items, and this model's {self.without_items}")

    def order_of(self, rank_by: str) -> str:
        """The column that `rank_by` means for this model."""
        if rank_by not in ("auto", "score", *CHANCES):
            others = ", ".join(CHANCES)
            raise ValueError(f"rank_by is {rank_by!r}; it must be auto, score, {others}")
        if rank_by not in ("auto", *self.scored.names):
            also = " or of a log that repeats," * (rank_by == "chance")
            raise ValueError(
                f"`rank_by={rank_by!r}` needs a model of ratings,{also} with `history=True`"
            )
        return self.scored.names[-1] if rank_by == "auto" else rank_by

    def chunks(
        self, queries: Observations, items: Tensor, draw: int | None = None
    ) -> Iterator[tuple[slice, Scores]]:
        """`items` are sorted and distinct."""
        if not len(items):
            return
        fit = self.fit
        every = len(items) == len(fit.encoding.items) and bool(items[0] >= 0)
        catalogue = fit.catalogue if every else Catalogue(fit.posterior, items)
        for span, raw, scope in catalogue.scoped(queries, draw):
            part = queries.between(span.start, span.stop)
            raw = self._with_history(raw, part.user, items)
            yield span, self.scored(fit, part, items, raw, scope if every else None)

    def _with_history(self, raw: Tensor, users: Tensor, items: Tensor) -> Tensor:
        return raw

    def scores(
        self, users: Any, items: Any, context: Context = None, rank_by: str = "score"
    ) -> np.ndarray:
        """(users, items), by their ids."""
        self.require_items("scores")
        fit, users, items, name = self.fit, listed(users), listed(items), self.order_of(rank_by)
        if len(users) * len(items) > MAX_SCORES:
            raise DataError(
                f"{len(users):,} users by {len(items):,} items is more than the {MAX_SCORES:,} "
                "scores that one array holds; use recommend, or ask for fewer users at a time"
            )
        user = fit.encoding.user_codes(users)
        item, place = fit.codes(fit.encoding.item_codes(items)).unique(return_inverse=True)
        result = np.empty((len(users), len(items)))
        for span, part in self.chunks(in_context(fit, user, user, context), item):
            result[span] = part.columns([name])[name].index_select(0, place).T.cpu().numpy()
        return result

    @property
    def order_of_new(self) -> str:
        """The column that orders items which a user has not had."""
        return self.scored.names[-1]

    def orderings(self, users: Tensor, items: Tensor) -> Tensor:
        """(items, users): a table that rises with `order_of_new`, in no context."""
        queries = Observations.of(self.fit.posterior.design, users, users)
        return torch.cat([x.ordering(self.order_of_new) for _, x in self.chunks(queries, items)], 1)

    def for_audience(self, users: Tensor, item: Tensor, context: Context) -> dict[str, Tensor]:
        """The columns of some users for one item. The last compares between users."""
        return self._of_item(self.scored.names, users, item, context)

    def _of_item(
        self, names: Sequence[str], users: Tensor, item: Tensor, context: Context
    ) -> dict[str, Tensor]:
        asked, nobody = users.cpu().numpy(), users[:0].double()
        queries = in_context(self.fit, asked, asked, context)
        parts = [scores.columns(names) for _, scores in self.chunks(queries, item)]
        return {name: torch.cat([nobody, *(part[name][0] for part in parts)]) for name in names}

    # Explanations

    def completed(
        self, rows: Observations, terms: pd.DataFrame, most: float, of_model: pd.DataFrame
    ) -> list[pd.DataFrame]:
        """`terms`, and those that make them add up to the score that `recommend` shows.

        They may have been regrouped from those `of_model`. At most `most` of the user's items are
        named for a row.
        """
        return [terms, onto_scale(self.fit, rows, terms)] if self.fit.tensorizer.levels else [terms]

    @torch.no_grad()
    def explained(self, rows: Observations) -> pd.DataFrame:
        """The terms of each row's score, for `explain`."""
        terms = model_terms(self.fit, rows)
        return joined(self.completed(rows, terms, math.inf, terms))

    @torch.no_grad()
    def account(self, rows: Observations, features: pd.DataFrame) -> pd.DataFrame:
        """The same for the report, as `regrouped`."""
        terms = model_terms(self.fit, rows)
        if not len(rows):
            return terms.drop(columns="population")
        parts = regrouped(self.fit, rows, terms, features)
        parts = joined(self.completed(rows, parts, NAMED_ITEMS, terms))
        return parts.sort_values("row", kind="stable", ignore_index=True)

    def cited(self, scope: Scope, query: Tensor, rows: Observations, order: str) -> Cited | None:
        """The users' own items that a reason for each row could name."""
        return None

    def habits(self, rows: Observations) -> list[str]:
        """For each row, a reason that would outweigh any other; or nothing."""
        return [""] * len(rows)

    def usual_reason(self, order: str) -> str:
        return "popular with others"

    def worths(self) -> PartWorths | None:
        """For a choice study: the draws of what attributes are worth."""
        return None

    # Judging

    @property
    def liked(self) -> float | None:
        """The least rating by which its lists are judged, if ratings judge them."""
        return None

    def expected(self, rows: Observations) -> np.ndarray:
        """For each row, what its judge takes as the prediction."""
        return self.predictive(rows, 0.9)["mean"]

    def answers(self, test: Rows) -> Answers:
        """The fit as a system that knows ids by their codes, and rows by their places in `test`."""
        users, items = self.fit.encoding.users, self.fit.encoding.items

        def scorer(user: Sequence[int], item: Sequence[int]) -> np.ndarray:
            return self.scores(users[np.asarray(user)], items[np.asarray(item)], rank_by="auto")

        return Answers(scorer, lambda rows: self.expected(self.fit.observations(test))[rows.index])

    def baseline(self, split: Split, train: Rows, test: Rows) -> Answers:
        """Like `answers`, for the plain system that the fit must beat."""
        return Answers(popularity(split.train), tuned_biases(split.train, split.validation).predict)

    def slopes(self, case: Case) -> Evidence:
        """What held-out rows say of its discoveries."""
        return slopes.in_responses(case)

    def nothing_found(self, for_want_of_rows: str) -> str:
        return f"no user clearly differs from the rest on any feature{for_want_of_rows}"

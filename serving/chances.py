"""What lists are ordered by: the score, or the chance that a user chooses an item and likes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.analysis.metrics import lowest_liked_level
from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import Catalogue
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import spaced
from bpfis.model.terms.scoring import Scope
from bpfis.serving.occasions import log_chances_next

CHANCES = ("choose", "like", "chance")


def order_of(fit: Fit, rank_by: str) -> str:
    """The column that `rank_by` means for this model."""
    if rank_by not in ("auto", "score", *CHANCES):
        raise ValueError(f"rank_by is {rank_by!r}; it must be auto, score, {', '.join(CHANCES)}")
    if rank_by in CHANCES and rank_by not in fit.chances:
        also = " or of a log that repeats," * (rank_by == "chance")
        raise ValueError(
            f"`rank_by={rank_by!r}` needs a model of ratings,{also} with `history=True`"
        )
    return rank_by if rank_by != "auto" else ("score", *fit.chances)[-1]


def least_liked(fit: Fit) -> float:
    """In the user's units: the lowest rating that counts as a like. Without levels, the mean."""
    levels = fit.tensorizer.levels
    return lowest_liked_level(levels) if levels else fit.tensorizer.centre


def shown(fit: Fit, rows: Observations, score: Tensor) -> Tensor:
    """The model's scores of some rows, as users see them but for the units."""
    return fit.likelihood.shown(score, _parameters(fit, rows))


def _parameters(fit: Fit, rows: Observations) -> dict[str, Tensor]:
    """The likelihood's, at their means. Those that all rows share have one value."""
    varied, found = set(fit.posterior.system.likelihood.parts.values()), {}
    for name, (mean, _) in fit.posterior.parameters(rows).items():
        found[name] = (mean if name in varied else mean[:1]).mean(1)
    return found | {"sitting_variance": fit.posterior.sitting_variance(rows.user[:1])}


def _item_noise(fit: Fit) -> Tensor:
    """(items + 1,): what each item's features add to the log of the noise; last, 0 for code −1."""
    design = fit.posterior.design
    features = torch.arange(design.features, device=fit.device)
    means = fit.posterior.marginals({"features": features})["feature_noise"][0]
    return pad(design.item_gated @ means.mean((1, 2)), (0, 1))


@dataclass(eq=False)
class Scores:
    """Some queries against some items. Tables are (items, queries), and chances are logs."""

    fit: Fit
    queries: Observations
    items: Tensor
    raw: Tensor
    scope: Scope | None  # of the fit's whole catalogue, where that gave the scores

    @property
    def user(self) -> Tensor:
        return self.queries.user

    @cached_property
    def _choose(self) -> Tensor:
        posterior, history = self.fit.posterior, self.fit.choosing
        assert history is not None
        return history.log_choose(posterior.rows, self.user, self.items, posterior.design.items)

    @cached_property
    def _next(self) -> Tensor:
        return log_chances_next(self.fit, self.queries, self.items, self.raw)

    @cached_property
    def _given(self) -> dict[str, Tensor]:
        """The likelihood's parameters, each of which broadcasts against the tables."""
        fit, queries = self.fit, self.queries
        given = _parameters(fit, replace(queries, item=torch.full_like(queries.user, -1)))
        if "feature_noise" in fit.posterior.system.weights:
            of_items = fit.once("items' noise", lambda: _item_noise(fit))[self.items]
            given["log_noise"] = given["log_noise"] + of_items[:, None]
        return given

    def _like(self, given: dict[str, Tensor], raw: Tensor) -> Tensor:
        fit, units = self.fit, self.fit.tensorizer
        assert isinstance(fit.likelihood, Normal)
        least = (least_liked(fit) - units.centre) / units.spread
        return fit.likelihood.log_liked(raw, least, given)

    def ordering(self, name: str) -> Tensor:
        """A table that rises with the column `name`, and may be written to."""
        if name == "score":  # on a scale of levels, a noisier item lies nearer the middle
            bent = self.fit.tensorizer.levels and self._given["log_noise"].ndim > 1
            return self.fit.likelihood.shown(self.raw, self._given) if bent else self.raw
        if self.fit.repeats:
            return self._next
        if name == "like":
            return self._like(self._given, self.raw)
        if name == "choose":
            return self._choose
        return self._like(self._given, self.raw).add_(self._choose)

    def columns(
        self, names: Sequence[str], places: tuple[Tensor, Tensor] | None = None
    ) -> list[Tensor]:
        """Columns as users see them, at some (item, query) places or at all."""
        fit, units, found = self.fit, self.fit.tensorizer, {}
        raw, given = self.raw[places] if places else self.raw, {}
        if fit.repeats:
            tables = (self.raw if name == "score" else self._next for name in names)
            values = ((x[places] if places else x).double() for x in tables)
            return [
                x if name == "score" else x.exp() for name, x in zip(names, values, strict=True)
            ]
        if units.levels or {*names} - {"score"}:
            given = {
                n: x.expand_as(self.raw)[places] if places and x.shape != (1,) else x
                for n, x in self._given.items()
            }
        if "score" in names:
            score = fit.likelihood.shown(raw, given)
            found["score"] = score.double() * units.spread + units.centre
        if {*names} & {"like", "chance"}:
            found["like"] = self._like(given, raw).double().exp()
        if {*names} & {"choose", "chance"}:
            found["choose"] = (self._choose[places] if places else self._choose).double().exp()
        return [found["choose"] * found["like"] if n == "chance" else found[n] for n in names]


def chunks(
    fit: Fit, queries: Observations, items: Tensor, draw: int | None = None
) -> Iterator[tuple[slice, Scores]]:
    """`items` are sorted and distinct."""
    if len(items):
        every = len(items) == len(fit.encoding.items) and bool(items[0] >= 0)
        catalogue = fit.catalogue if every else Catalogue(fit.posterior, items, fit.in_score)
        for span, raw, scope in catalogue.scoped(queries, draw):
            yield (
                span,
                Scores(
                    fit,
                    queries.between(span.start, span.stop),
                    items,
                    raw,
                    scope if every else None,
                ),
            )


def orderings(fit: Fit, users: Tensor, items: Tensor) -> Tensor:
    """(items, users): what lists of new items are ordered by, with no context. Chances are logs."""
    queries = Observations.of(fit.posterior.design, users, users)
    order = "chance" if fit.choosing else "score"
    return torch.cat([scores.ordering(order) for _, scores in chunks(fit, queries, items)], 1)


def panel(fit: Fit, size: int) -> Tensor:
    """At most so many users who have rows, evenly spaced."""
    return spaced(fit.posterior.rows.user.unique_consecutive(), size)

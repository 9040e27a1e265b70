"""The scores of some queries against some items, and the columns of lists that follow."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.analysis.metrics import lowest_liked_level
from bpfis.fitting.fit import Fit
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import spaced
from bpfis.model.terms.scoring import Scope

Spots = tuple[Tensor, Tensor] | None  # some (item, query) places of a table; or all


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

    names: ClassVar[tuple[str, ...]] = ("score",)  # of lists' columns. The last orders them.
    fit: Fit
    queries: Observations
    items: Tensor
    raw: Tensor
    scope: Scope | None  # of the fit's whole catalogue, where that gave the scores

    @property
    def user(self) -> Tensor:
        return self.queries.user

    @cached_property
    def _given(self) -> dict[str, Tensor]:
        """The likelihood's parameters, each of which broadcasts against the tables."""
        fit, queries = self.fit, self.queries
        given = _parameters(fit, replace(queries, item=torch.full_like(queries.user, -1)))
        if "feature_noise" in fit.posterior.system.weights:
            of_items = fit.once("items' noise", lambda: _item_noise(fit))[self.items]
            given["log_noise"] = given["log_noise"] + of_items[:, None]
        return given

    def _given_at(self, spots: Spots) -> dict[str, Tensor]:
        return {
            name: x.expand_as(self.raw)[spots] if spots and x.shape != (1,) else x
            for name, x in self._given.items()
        }

    def ordering(self, name: str) -> Tensor:
        """A table that rises with the column `name`, and may be written to."""
        # On a scale of levels, a noisier item lies nearer the middle.
        bent = self.fit.tensorizer.levels and self._given["log_noise"].ndim > 1
        return self.fit.likelihood.shown(self.raw, self._given) if bent else self.raw

    def columns(self, names: Collection[str], spots: Spots = None) -> dict[str, Tensor]:
        """At least those that are named, as users see them."""
        if "score" not in names:
            return {}
        units = self.fit.tensorizer
        given = self._given_at(spots) if units.levels else {}
        score = self.fit.likelihood.shown(at(self.raw, spots), given)
        return {"score": score.double() * units.spread + units.centre}


def at(table: Tensor, spots: Spots) -> Tensor:
    return table[spots] if spots else table


def panel(fit: Fit, size: int) -> Tensor:
    """At most so many users who have rows, evenly spaced."""
    return spaced(fit.posterior.rows.user.unique_consecutive(), size)

"""Everything that a fit produced."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.analysis.tables.labels import Labels
from bpfis.analysis.tables.selections import Selections
from bpfis.data.encoding import Encoding, Rows
from bpfis.data.errors import DataError
from bpfis.fitting.tensorizer import Tensorizer
from bpfis.inference.columns import NEGLIGIBLE
from bpfis.inference.posterior import Posterior
from bpfis.inference.scoring import Catalogue
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.networks import Interaction
from bpfis.ranking.history import History
from bpfis.settings import Settings


@dataclass(frozen=True, eq=False)
class Fit:
    asked: Settings
    settings: Settings  # with every default filled in
    interaction: Interaction | None  # the user's own module, as they gave it
    encoding: Encoding
    tensorizer: Tensorizer
    posterior: Posterior
    history: History | None
    curves: pd.DataFrame  # by epoch: elbo, validation, temperature
    whole: bool = True  # False for a copy for serving, whose rows have no responses
    updates: int = 0  # that it has had since it was fitted
    stamp: str = ""  # by which shards are known to belong together
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Something that follows from the fit alone. Threads that race compute the same."""
        if key not in self._memo:
            self._memo.setdefault(key, compute())
        return self._memo[key]

    def inherit(self, earlier: "Fit", moved: Tensor) -> None:
        """Take over the selections that were sampled for an earlier fit, but for some users'."""
        for key, found in list(earlier._memo.items()):
            if isinstance(found, Selections):
                self._memo[key] = found.carried(self.posterior, self.labels, moved)

    def require_whole(self, call: str) -> None:
        if not self.whole:
            raise DataError(
                f"{call} needs the training responses, and this model was saved for serving, "
                "without them; use the full model"
            )

    @property
    def catalogue(self) -> Catalogue:
        """Of all items."""

        def compute() -> Catalogue:
            items = torch.arange(len(self.encoding.items), device=self.device)
            return Catalogue(self.posterior, items)

        return self.once("catalogue", compute)

    @property
    def device(self) -> torch.device:
        return self.posterior.design.device

    @cached_property
    def likelihood(self) -> Likelihood:
        """The one that answers are in terms of. The paper's preset trains under another."""
        return self.tensorizer.fitted(self.settings.own("likelihood"))

    @property
    def tables_follow_scores(self) -> bool:
        """Not after mean-field SVI, whose own probabilities are too rough for tables."""
        settings = self.settings  # an older file's guide is mean-field, and was tempered
        structured = settings.structured(self.posterior.system) and settings.kl_weight == 1
        return self.posterior.sampled or structured

    @cached_property
    def labels(self) -> Labels:
        encoding, tensorizer = self.encoding, self.tensorizer
        sides = encoding.features["name"].to_numpy(object)[tensorizer.side(encoding)]
        items = pd.Series(encoding.items.astype(str), dtype=object)
        titles = items if encoding.titles is None else encoding.titles.fillna(items)
        names = (titles.to_numpy(object), tensorizer.gated_names(encoding), sides)
        units = (tensorizer.centre, tensorizer.spread, tensorizer.levels)
        return Labels(encoding.users, encoding.items, *names, *units, tensorizer.units(encoding))

    def method(self, advise: bool = True) -> tuple[bool, str]:
        """Whether any full chains converged, and a sentence on how the model was fitted."""
        converged, sentence = self._first_fit(advise)
        since = f" It has had {self.updates} update{'s' * (self.updates > 1)} since."
        return converged, sentence + since * bool(self.updates)

    def _first_fit(self, advise: bool) -> tuple[bool, str]:
        settings, verdict = self.settings, self.posterior.verdict
        if not self.posterior.sampled:
            return True, "Fitted by SVI alone."
        chains = f"{settings.chains} full Gibbs chain{'s' * (settings.chains > 1)}"
        ran = f"Fitted by SVI and then {chains}"
        if verdict is None:  # a file of format version 1
            return True, f"{ran} of {settings.sweeps} sweeps."
        kinds = ((kind, *counts) for kind, counts in verdict.passed.items() if counts[1])
        passed = ", ".join(f"{count} of {watched} {kind}" for kind, count, watched in kinds)
        if verdict.converged:
            return True, f"{ran}, which converged in {settings.sweeps} sweeps: {passed} pass."
        state = "predictions, but not everything, had" if verdict.predicts else "they had not"
        advice = f" For longer chains, fit with `sweeps={4 * (settings.sweeps or 0)}`." * advise
        outcome = f"After {settings.sweeps} sweeps {state} converged: {passed} pass."
        return False, f"{ran}. {outcome}{advice}"

    def row_counts(self, role: str) -> Tensor:
        """Of each user or item; and last a 0, for code −1."""
        posterior = self.posterior

        def counts() -> Tensor:
            if role == "item":
                return pad(posterior.item_counts, (0, 1))
            return posterior.rows.user.bincount(minlength=posterior.design.users + 1)

        return self.once(("rows of", role), counts)

    def codes(self, codes: np.ndarray) -> Tensor:
        return torch.tensor(codes, dtype=torch.long, device=self.device)

    def observations(self, rows: Rows) -> Observations:
        return self.tensorizer.observations(self.encoding, rows, self.device)

    def known(self, users: Any) -> Tensor:
        """The sorted codes of users who must be known; None is everyone."""
        if users is None:
            return torch.arange(len(self.encoding.users), device=self.device)
        return self.codes_of("user", users).unique()

    def codes_of(self, role: str, ids: Any) -> Tensor:
        """The codes, in order, of some users or items that must be known."""
        asked = listed(ids)
        codes = getattr(self.encoding, f"{role}_codes")(asked)
        if not len(asked):
            raise DataError(f"the list of {role}s is empty")
        for one in asked[codes < 0].tolist():
            them = "them" if role == "user" else "it"
            raise DataError(f"the model does not know the {role} {one!r}; add {them} with fold_in")
        return self.codes(codes)

    def feature_codes(self, names: Any) -> Tensor:
        """The model's codes, in order, of some features that must be gated."""
        places = self.once("places", lambda: self.tensorizer.places(self.encoding))
        asked = listed(names)
        for name in (name for name in asked if name not in places):
            raise DataError(f"{name!r} is not a gated feature; `features` lists those that are")
        return self.codes(np.array([places[name] for name in asked]))

    def selections(
        self, source: str = "gibbs", sweeps: int | None = None, epsilon: float | None = None
    ) -> Selections:
        """Users are sampled when first asked for, and then remembered."""
        if source not in ("gibbs", "guide"):
            raise ValueError(f"source is {source!r}; it must be gibbs or guide")
        whole = sweeps is None or (isinstance(sweeps, Integral) and sweeps >= 1)
        if not whole or not (epsilon is None or epsilon >= 0):
            raise ValueError("sweeps must be a whole number, 1 or more, and epsilon 0 or more")
        key = (source, sweeps, NEGLIGIBLE * self.tensorizer.spread if epsilon is None else epsilon)
        return self.once(key, lambda: Selections(self.posterior, self.labels, *key))


def listed(ids: Any) -> pd.Index:
    """One id or many, as given."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    if isinstance(ids, pd.DataFrame):
        raise DataError("ids must be one id or a list of them; pass a column, not a whole table")
    return pd.Index(ids if isinstance(ids, np.ndarray | pd.Series | pd.Index) else list(ids))

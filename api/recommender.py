"""The object that users hold."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis import assembly, fitting, groups, preparation, serving
from bpfis.analysis.tables import explanation
from bpfis.analysis.tables.selections import Selections, discoveries
from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.data.features import Tables
from bpfis.fitted import Fit
from bpfis.inference.errors import Diverged
from bpfis.inference.team import Team
from bpfis.isolation import isolated
from bpfis.model.interactions import Interaction
from bpfis.settings import Settings
from bpfis.storage import models as storage
from bpfis.storage.checkpoint import Checkpoint

FEEDBACK = {"normal": "ratings", "bernoulli": "clicks", "softmax": "choices"}
SWEEPS = 12
# By default an effect is negligible below this many standard deviations of the ratings, or this
# much log-odds for clicks and choices.
NEGLIGIBLE = 0.1


class Recommender:
    """Learns which features, and which pairs of features, matter to each user.

    Settings are keyword arguments named like the command line's flags; docs/reference.md lists
    them. `interaction` is a module of your own to run under the selection layer.
    """

    def __init__(
        self, *, interaction: Interaction | None = None, progress: bool = True, **settings: Any
    ) -> None:
        for name in settings.keys() - {part.name for part in fields(Settings)}:
            raise TypeError(f"Recommender has no setting {name!r}")
        self._asked = asked = Settings(**settings)
        if interaction is not None:
            if not isinstance(interaction, Interaction):
                raise TypeError("interaction must be an instance of a bpfis.Interaction subclass")
            plain = asked.model in ("bp-fm", "fis", "fm") and asked.slab == "embedding"
            if (
                not plain
                or asked.preset
                or asked.refine
                or (asked.order == 3 and not interaction.pools)
            ):
                raise ValueError(
                    "interaction needs the model bp-fm, fis or fm with the embedding slab, no "
                    "preset and no refine; one with its own pair() also needs order=2"
                )
        self._interaction, self._progress = interaction, progress
        self._fitted: Fit | None = None
        self._selections: dict[tuple, Selections] = {}

    def __repr__(self) -> str:
        asked = (
            (part.name, getattr(self._asked, part.name), part.default) for part in fields(Settings)
        )
        changed = ", ".join(
            f"{name}={value!r}" for name, value, default in asked if value != default
        )
        return f"Recommender({changed})"

    @property
    def _fit(self) -> Fit:
        if self._fitted is None:
            raise RuntimeError("this Recommender is not fitted yet; call fit first")
        return self._fitted

    @property
    def settings(self) -> dict[str, Any]:
        """The settings; after a fit, with every default filled in."""
        return (self._fitted.settings if self._fitted else self._asked).as_json()

    @property
    def columns(self) -> pd.DataFrame:
        """How each column of each table was read."""
        return self._fit.encoding.columns.copy()

    @property
    def features(self) -> pd.DataFrame:
        """Every feature: its name, column and side, and whether it is gated."""
        features = self._fit.encoding.features
        gated = np.isin(np.arange(len(features)), self._fit.layout.gated)
        table = {"feature": features["name"], "column": features["field"], "side": features["side"]}
        return pd.DataFrame(table | {"gated": gated})

    @property
    def users(self) -> pd.Index:
        return self._fit.encoding.users

    @property
    def items(self) -> pd.Index:
        return self._fit.encoding.items

    @property
    def curves(self) -> pd.DataFrame:
        """By epoch of SVI: the ELBO per row, the validation metric and the temperature."""
        return self._fit.curves.copy()

    def fit(
        self,
        ratings: pd.DataFrame,
        item_features: Tables = None,
        user_features: Tables = None,
        *,
        validation: pd.DataFrame | None = None,
        user: str | None = None,
        item: str | None = None,
        response: str | None = None,
        context: Sequence[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit to ratings, clicks or (with no response column) implicit feedback.

        `validation` rows stop the fit early and restore its best state. With `checkpoint`,
        progress is kept in that file until the fit ends, and the same call resumes from it. With
        `distributed`, the processes of the default `torch.distributed` group share the work.
        """
        asked, device = self._asked, assembly.choose_device(self._asked.device)
        if asked.segments:
            if user_features is None:
                raise DataError(f"segments={asked.segments!r} names a column of user_features")
            kinds = {asked.segments: "categorical", **(kinds or {})}
        roles = {"user": user, "item": item, "response": response}
        encoding, rows = Encoding.fit(
            ratings,
            item_features,
            user_features,
            **roles,
            context=context,
            feedback=FEEDBACK.get(asked.likelihood, "auto"),
            kinds=kinds,
        )
        settings = asked.resolved({v: k for k, v in FEEDBACK.items()}[encoding.feedback])
        team = preparation.team_for(settings) if distributed else Team()
        held_out = None if validation is None else encoding.held_out(validation)
        job = fitting.Job(encoding, rows, held_out, device, self._interaction, self._progress, team)
        job.say(encoding.columns.to_string(index=False))
        with isolated():
            if settings.groups == "auto":
                settings = replace(settings, groups=preparation.best_groups(settings, job))
            if checkpoint is not None:
                identity = preparation.identity(settings, job)
                job = replace(job, checkpoint=Checkpoint(checkpoint, identity, team, device))
            try:
                self._set(fitting.fit(settings, job))
            except Diverged:
                job.discard_checkpoint()  # it would stand in the way of other settings
                raise
        job.discard_checkpoint()
        return self

    def _set(self, fit: Fit) -> None:
        self._fitted, self._selections = fit, {}

    def fold_in(
        self,
        rows: pd.DataFrame | None = None,
        item_features: Tables = None,
        user_features: Tables = None,
    ) -> Self:
        """Add new users, new rows of known ones, or new items, with no refit.

        Only the posterior of the users in `rows` changes. If the call fails, nothing does.
        """
        encoding, encoded = self._fit.encoding.add(rows, item_features, user_features)
        new_features = item_features is not None or user_features is not None
        with isolated():
            self._set(self._fit.with_rows(encoding, encoded, new_features))
        return self

    def predict(self, pairs: pd.DataFrame, *, level: float = 0.9) -> pd.DataFrame:
        """For each row of `pairs`: mean, sd, and the interval lower to upper.

        They are of the rating, of a click's probability, or of an implicit score. `known_user`
        and `known_item` are False where the answer rests on features and the population alone.
        """
        with isolated():
            return serving.predict(self._fit, pairs, level)

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        candidates: Iterable[Any] | pd.DataFrame | None = None,
        exclude: Iterable[Any] | pd.DataFrame | None = None,
        include_seen: bool = False,
        context: Mapping[str, Any] | None = None,
        thompson: bool = False,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """The best k unseen items for one user, several, or (None) all: user, item, rank, score.

        `candidates` and `exclude` are lists of items, or (user, item) tables. Ties go to the
        item that comes first in `items`. `thompson` ranks by one draw of the posterior instead of
        its mean: a new draw for each call, unless `seed` is given.
        """
        asked = self.users if users is None else serving.listed(users)
        draw = int(np.random.default_rng(seed).integers(2**31)) if thompson else None
        with isolated():
            return serving.recommend(
                self._fit, asked, k, candidates, exclude, include_seen, context, draw
            )

    def scores(
        self, users: Any, items: Any = None, *, context: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """A (users, items) array of the scores that `recommend` ranks by."""
        asked = self.items if items is None else serving.listed(items)
        with isolated():
            return serving.scores(self._fit, serving.listed(users), asked, context)

    def explain(
        self, user: Any, item: Any, *, context: Mapping[str, Any] | None = None
    ) -> pd.DataFrame:
        """The terms of one score: term, kind, probability, contribution. They add up to it."""
        encoding = self._fit.encoding
        user_code, item_code = encoding.user_codes(user), encoding.item_codes(item)
        if len(user_code) != 1 or len(item_code) != 1:
            raise DataError("explain takes one user and one item")
        if item_code[0] < 0:
            raise DataError(f"the model does not know the item {item!r}; add it with fold_in")
        with isolated():
            rows = serving.in_context(self._fit, user_code, item_code, context)
            frame = explanation.explain(self._sampled(), rows).drop(columns="row")
        frame.attrs["known_user"] = bool(serving.has_rows(self._fit, "user", rows.user)[0])
        return frame

    def inclusion(
        self,
        users: Any = None,
        *,
        order: int = 1,
        features: Iterable[str] | None = None,
        source: str = "gibbs",
        sweeps: int = SWEEPS,
        epsilon: float | None = None,
    ) -> pd.DataFrame:
        """For features (order 1), pairs (2) or triples (3): probability, effect, rows, matters.

        `matters` is the probability of being on with an effect larger than `epsilon`. Pairs and
        triples are those in the user's rows, or all those among `features`. `source="guide"`
        gives the variational guide's own probabilities.
        """
        fit = self._fit
        if order not in (1, *fit.posterior.structure.orders):
            raise ValueError(
                f"order is {order!r}, and this model goes up to {fit.posterior.structure.order}"
            )
        wanted = None
        if features is not None:
            names = serving.listed(features)
            codes = pd.Index(fit.labels.features).get_indexer(names)
            for name in names[codes < 0]:
                raise DataError(f"{name!r} is not a gated feature; `features` lists those that are")
            wanted = fit.codes(codes)
        with isolated():
            return self._sampled(source, sweeps, epsilon).table(self._known(users), order, wanted)

    def pair_inclusion(self, users: Any = None, **options: Any) -> pd.DataFrame:
        """`inclusion` for pairs."""
        return self.inclusion(users, order=2, **options)

    def discoveries(self, users: Any = None, *, fdr: float = 0.1, **options: Any) -> pd.DataFrame:
        """The rows of `inclusion` that matter, at a Bayesian false-discovery rate of `fdr`."""
        return discoveries(self.inclusion(users, **options), fdr)

    def membership(self, users: Any = None) -> pd.DataFrame:
        """user, group, probability: for a model with groups or segments."""
        with isolated():
            return groups.membership(self._fit, self._sampled(), self._known(users))

    def rates(self) -> pd.DataFrame:
        """group, feature, rate, users: each selection's prior probability, given or learned."""
        with isolated():
            return groups.rates(self._fit)

    def to_arviz(self, users: Any, *, chains: int = 4, draws: int = 250) -> Any:
        """Gibbs chains for some users, as `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x)."""
        from bpfis.analysis.tables.inference_data import inference_data

        fit = self._fit
        with isolated():
            return inference_data(fit.posterior, fit.labels, self._known(users), chains, draws)

    def report(self, path: str | os.PathLike[str], users: Any = None) -> None:
        """Write one HTML file in which to explore the fit."""
        from bpfis.analysis.report import write_report
        from bpfis.reporting import report_data

        with isolated():
            write_report(report_data(self, users), Path(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically, which `bpfis.load` opens on any device."""
        storage.save(self._fit, self._asked, self._interaction, path)

    def _sampled(
        self, source: str = "gibbs", sweeps: int = SWEEPS, epsilon: float | None = None
    ) -> Selections:
        if source not in ("gibbs", "guide"):
            raise ValueError(f"source is {source!r}; it must be gibbs or guide")
        if not isinstance(sweeps, Integral) or sweeps < 1 or not (epsilon is None or epsilon >= 0):
            raise ValueError("sweeps must be a whole number, 1 or more, and epsilon 0 or more")
        fit = self._fit
        key = (source, sweeps, NEGLIGIBLE * fit.layout.spread if epsilon is None else epsilon)
        if key not in self._selections:
            self._selections[key] = Selections(fit.posterior, fit.labels, *key)
        return self._selections[key]

    def _known(self, users: Any) -> Tensor:
        """The sorted codes of users who must be known."""
        if users is None:
            return torch.arange(len(self.users), device=self._fit.device)
        asked = serving.listed(users)
        codes = self._fit.encoding.user_codes(asked)
        if not len(asked):
            raise DataError("the list of users is empty")
        for user in asked[codes < 0].tolist():
            raise DataError(f"the model does not know the user {user!r}; add them with fold_in")
        return self._fit.codes(codes).unique()


def load(
    path: str | os.PathLike[str], *, device: str = "auto", interaction: Interaction | None = None
) -> Recommender:
    """Open a saved model. One fitted with a module of your own needs a new one as `interaction`."""
    model = Recommender(interaction=interaction)
    with isolated():
        fit, asked, model._interaction = storage.load(
            path, assembly.choose_device(device), interaction
        )
    model._asked = replace(asked, device=device)
    model._set(fit)
    return model

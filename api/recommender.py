"""The object that users hold."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from bpfis.analysis.report.page import write_report
from bpfis.analysis.tables.selections import discoveries
from bpfis.data.encoding import Tables
from bpfis.data.encoding.strengths import Weight
from bpfis.data.tables.frames import Table
from bpfis.fitting import folding, forgetting, planning, updating
from bpfis.fitting.checkpoint import discard
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_tables
from bpfis.isolation import isolated
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.slabs import Slab
from bpfis.model.terms.networks import Interaction
from bpfis.serving import audience, conjoint, groups, lists, neighbours, selections, vectors
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.programs import Programs
from bpfis.serving.reporting import report_data
from bpfis.settings import Settings
from bpfis.storage import models
from bpfis.storage import shards as stored
from bpfis.storage.shards import Saved

# One for each model, held while it changes. They are kept outside it, so that it can be copied.
_LOCKS: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


class Recommender:
    """Learns which features, and which pairs of features, matter to each user.

    Settings are keyword arguments named like the command line's flags; docs/reference.md lists
    them. `interaction` is a module of your own to run under the selection layer.

    Any method may be called from any thread. Calls that change the model take turns, and every
    other call answers wholly from the model as it was before such a change, or wholly as after.
    """

    def __init__(
        self, *, interaction: Interaction | None = None, progress: bool = True, **settings: Any
    ) -> None:
        self._asked = checked_settings(settings, interaction)
        self._given, self._interaction, self._progress = settings, interaction, progress
        self._fitted: Fit | None = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, as they were given. scikit-learn's `clone` needs them."""
        defaults = {part.name: part.default for part in fields(Settings)}
        return (
            {"interaction": self._interaction, "progress": self._progress} | defaults | self._given
        )

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments. They take effect at the next `fit`."""
        with self._changing():
            given = self.get_params()
            for name in params.keys() - given.keys():
                raise ValueError(f"Recommender has no setting {name!r}")
            vars(self).update(vars(type(self)(**given | params)) | {"_fitted": self._fitted})
        return self

    def _changing(self) -> threading.RLock:
        return _LOCKS.setdefault(self, threading.RLock())

    def __repr__(self) -> str:
        changed = ", ".join(f"{name}={value!r}" for name, value in self._asked.changed().items())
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
        """Every feature: its name, column and side, whether it is gated, and its `label`.

        The label is what tables call it. Features that the rows cannot tell apart share one, and
        a feature that is the same in every row is left out, and has none.
        """
        fit = self._fit
        features = fit.encoding.features
        place = features["name"].map(fit.tensorizer.places(fit.encoding))
        label = place.map(pd.Series(fit.labels.features)).astype(object).fillna(features["name"])
        label = label.mask(np.isin(np.arange(len(features)), fit.tensorizer.constant))
        table = {"feature": features["name"], "column": features["field"], "side": features["side"]}
        return pd.DataFrame(table | {"gated": place.notna(), "label": label})

    @property
    def users(self) -> pd.Index:
        return self._fit.encoding.users

    @property
    def items(self) -> pd.Index:
        return self._fit.encoding.items

    @property
    def curves(self) -> pd.DataFrame:
        """By epoch of SVI: the ELBO per row, the validation metric and the temperature.

        After Gibbs chains, `.attrs["chains"]` has that metric by sweep.
        """
        return self._fit.curves.copy()

    def fit(
        self,
        ratings: Table,
        item_features: Tables = None,
        user_features: Tables = None,
        *,
        validation: pd.DataFrame | None = None,
        user: str | None = None,
        item: str | None = None,
        response: str | None = None,
        choice_set: str | None = None,
        context: Sequence[str] | None = None,
        kinds: Mapping[str, str] | None = None,
        time: str | None = None,
        weight: Weight = None,
        unrated: Sequence[float] | None = None,
        skip_missing: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit to ratings, clicks or (with no response column) implicit feedback.

        With `choice_set`, each row is an alternative that was chosen or not, and that column says
        which of a user's rows were offered together.

        `validation` rows stop the fit early and restore its best state. With `checkpoint`,
        progress is kept in that file until the fit ends, and the same call resumes from it. With
        `distributed`, the processes of the default `torch.distributed` group share the work.
        A table is a pandas, Polars or Arrow one, or a path. If `ratings` names a folder of Parquet
        files, each process reads only its own users, and is left with their shard of the model.
        The other keywords say how to read the columns; docs/input.md has the rules.
        """
        fit = fit_tables(
            self._asked,
            ratings,
            item_features,
            user_features,
            interaction=self._interaction,
            progress=self._progress,
            checkpoint=checkpoint,
            distributed=distributed,
            validation=validation,
            user=user,
            item=item,
            response=response,
            choice_set=choice_set,
            context=context,
            kinds=kinds,
            time=time,
            weight=weight,
            unrated=unrated,
            skip_missing=skip_missing,
        )
        with self._changing():
            self._fitted = fit
        discard(checkpoint)
        return self

    @isolated()
    def fold_in(
        self,
        rows: pd.DataFrame | None = None,
        item_features: Tables = None,
        user_features: Tables = None,
    ) -> Self:
        """Add new users, new rows of known ones, or new items, with no refit.

        Only the posterior of the users in `rows` changes. If the call fails, nothing does.
        """
        with self._changing():
            self._fitted = folding.with_rows(self._fit, rows, item_features, user_features)
        return self

    @isolated()
    def update(
        self,
        rows: pd.DataFrame | None = None,
        item_features: Tables = None,
        user_features: Tables = None,
    ) -> Self:
        """Go on from the present fit with more rows, at a fraction of a refit's time.

        Unlike `fold_in`, it lets items, shared weights and the history learn, and takes on new
        categories. If the call fails, nothing changes.
        """
        with self._changing():
            self._fitted = updating.updated(self._fit, rows, item_features, user_features)
        return self

    @isolated()
    def forget(self, users: Any) -> Self:
        """Erase users: their ids, features, rows and own weights. `save` then writes it so.

        What their rows taught items' and features' weights remains until a refit. If any of them
        is unknown, nothing changes.
        """
        with self._changing():
            self._fitted = forgetting.without(self._fit, users)
        return self

    @isolated()
    def predict(
        self, pairs: pd.DataFrame, *, level: float = 0.9, probabilities: bool = False
    ) -> pd.DataFrame:
        """For each row of `pairs`: mean, sd, and the interval lower to upper.

        They are of the rating, of a click's probability, of an implicit score, or of an offer's
        probability within its set. `known_user` and
        `known_item` are False where the answer rests on features and the population alone.
        For ordinal ratings, `probabilities` adds a column for each level: `p_1`, `p_2` and so on.
        """
        return kind_of(self._fit).predict(pairs, level, probabilities)

    @isolated()
    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        candidates: Iterable[Any] | pd.DataFrame | None = None,
        exclude: Iterable[Any] | pd.DataFrame | None = None,
        include_seen: bool | Literal["only"] = False,
        context: Mapping[str, Any] | pd.DataFrame | None = None,
        thompson: bool = False,
        seed: int | None = None,
        rank_by: str = "auto",
        reasons: bool = False,
    ) -> pd.DataFrame:
        """The best k unseen items for one user, several, or (None) all: user, item, rank, score.

        A model of ratings adds the probabilities that the user will `choose` the item next and
        would `like` it, and ranks by their product, `chance`. `rank_by` names another of these
        columns: "score" ranks by the predicted rating. `reasons` adds a short plain `reason`.

        `include_seen` adds what they have had, and "only" lists nothing else. Where the log
        repeats, `chance` is then that of being in their next occasion. `users` may be a table
        with a context for each.

        `candidates` and `exclude` are lists of items, or (user, item) tables. Ties go to the
        item that comes first in `items`. `thompson` ranks by one draw of the posterior instead of
        its mean: a new draw for each call, unless `seed` is given.
        """
        fit = self._fit
        asked, where = lists.with_contexts(fit, users, context)
        draw = int(np.random.default_rng(seed).integers(2**31)) if thompson else None
        return lists.recommend(
            fit, asked, k, candidates, exclude, include_seen, where, draw, rank_by, reasons
        )

    @isolated()
    def similar_items(self, items: Any, k: int = 10) -> pd.DataFrame:
        """Items that suit the same users: item, neighbour, rank, similarity and `shared`."""
        return neighbours.similar(self._fit, "item", items, k)

    @isolated()
    def similar_users(self, users: Any, k: int = 10) -> pd.DataFrame:
        """Users whom the same items suit. `tastes` are the features that both are most drawn to."""
        return neighbours.similar(self._fit, "user", users, k)

    @isolated()
    def audience(
        self, item: Any, k: int | None = 10, *, context: Mapping[str, Any] | None = None
    ) -> pd.DataFrame:
        """The best k users (None: all) who have not had an item, with `recommend`'s columns.

        Implicit scores do not compare between users, so there they are ranked by `choose`, the
        probability that the item is their next.
        """
        return audience.audience(self._fit, item, k, context)

    @isolated()
    def vectors(self, dimensions: int = 128) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Users' and items' vectors, by id, whose inner products rank nearly as `recommend` does.

        `.attrs` says how nearly: the share of the exact top tens in their top 10, and top 50.
        """
        return vectors.vectors(self._fit, dimensions)

    @isolated()
    def log_density(self, rows: pd.DataFrame) -> np.ndarray:
        """The log probability, or density, of each held-out row's response; or of each set's."""
        return kind_of(self._fit).log_density(rows)

    @isolated()
    def scores(
        self,
        users: Any,
        items: Any = None,
        *,
        context: Mapping[str, Any] | None = None,
        rank_by: str = "score",
    ) -> np.ndarray:
        """A (users, items) array of `recommend`'s column `score`, or of the one named."""
        fit = self._fit
        asked = fit.encoding.items if items is None else items
        return kind_of(fit).scores(users, asked, context, rank_by)

    @isolated()
    def explain(
        self, user: Any, item: Any = None, *, context: Mapping[str, Any] | None = None
    ) -> pd.DataFrame:
        """The terms of one score: term, kind, probability, contribution, population.

        The contributions add up to the score. `population` is the part that every user gets.
        Where lists have the column `choose`, so does this, and its parts add up to that. In a
        choice study there is no `item`, and `context` holds an offer's attributes.
        """
        return selections.explain(self._fit, user, item, context)

    @isolated()
    def inclusion(
        self,
        users: Any = None,
        *,
        order: int = 1,
        features: Iterable[str] | None = None,
        source: str = "gibbs",
        sweeps: int | None = None,
        epsilon: float | None = None,
    ) -> pd.DataFrame:
        """For features (order 1), pairs (2) or triples (3): probability, effect, rows, matters.

        `matters` is the probability of being on with an effect larger than `epsilon`. Pairs and
        triples are those in the user's rows, or all those among `features`. `source="guide"`
        gives the variational guide's own probabilities.
        """
        sampling = {"source": source, "sweeps": sweeps, "epsilon": epsilon}
        return selections.inclusion(self._fit, users, order, features, **sampling)

    def pair_inclusion(self, users: Any = None, **options: Any) -> pd.DataFrame:
        """`inclusion` for pairs."""
        return self.inclusion(users, order=2, **options)

    def discoveries(self, users: Any = None, *, fdr: float = 0.1, **options: Any) -> pd.DataFrame:
        """The rows of `inclusion` that matter, at a Bayesian false-discovery rate of `fdr`."""
        return discoveries(self.inclusion(users, **options), fdr)

    @isolated()
    def part_worths(
        self, users: Any = None, *, price: str | None = None, level: float = 0.9
    ) -> pd.DataFrame:
        """For choice sets: attribute, feature, attended, part_worth, lower, upper.

        They are some users' own, or (None) the population's mean. `price` names a numeric
        attribute, and adds the willingness to pay in its units: wtp, wtp_lower, wtp_upper.
        """
        return conjoint.part_worths(self._fit, users, price, level)

    @isolated()
    def importance(self, users: Any = None, *, level: float = 0.9) -> pd.DataFrame:
        """Each attribute's share of the range of worth, for some users or (None) the population."""
        return conjoint.importance(self._fit, users, level)

    @isolated()
    def shares(self, market: Table, users: Any = None, *, level: float = 0.9) -> pd.DataFrame:
        """`market`, a row for each offer, with its share among some users or the population."""
        return conjoint.shares(self._fit, market, users, level)

    @isolated()
    def membership(self, users: Any = None) -> pd.DataFrame:
        """user, group, probability: for a model with groups or segments."""
        fit = self._fit
        fit.require_whole("membership")
        return groups.membership(fit, fit.known(users))

    @isolated()
    def rates(self) -> pd.DataFrame:
        """group, feature, rate, users: each selection's prior probability, given or learned."""
        return groups.rates(self._fit)

    @isolated()
    def to_arviz(self, users: Any, *, chains: int = 4, draws: int = 250) -> Any:
        """Gibbs chains for some users, as `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x)."""
        from bpfis.analysis.tables.inference_data import inference_data

        fit = self._fit
        fit.require_whole("to_arviz")
        return inference_data(fit.posterior, fit.labels, fit.known(users), chains, draws)

    @isolated()
    def to_pyro(self, rows: pd.DataFrame | None = None) -> Programs:
        """The fit's Pyro `.model` and `.guide`, over some rows or (None) those it was fitted on."""
        fit = self._fit
        fit.require_whole("to_pyro")
        return Programs(fit, rows)

    @isolated()
    def report(self, path: str | os.PathLike[str], users: Any = None) -> None:
        """Write one HTML file in which to explore the fit."""
        write_report(report_data(self._fit, users), Path(path))

    @isolated()
    def save(self, path: str | os.PathLike[str], *, serving: bool = False) -> None:
        """Write one file, atomically, which `bpfis.load` opens on any device.

        With `serving`, it has no ratings, clicks, weights or context of the training rows. It
        still says who had which item and when. docs/serving.md lists what it can then do.
        For a shard, `path` is the folder that holds all the shards' files.
        """
        stored.save(models.for_serving(self._fit) if serving else self._fit, path)


def holding(fit: Fit, progress: bool = True) -> Recommender:
    """The model that users see of a fit."""
    model = Recommender(interaction=fit.interaction, progress=progress, **fit.asked.changed())
    model._fitted = fit
    return model


@isolated()
def checked_settings(given: dict[str, Any], interaction: Interaction | None) -> Settings:
    for name in given.keys() - {part.name for part in fields(Settings)}:
        raise TypeError(f"Recommender has no setting {name!r}")
    asked = Settings(**given)
    planning.check(asked, interaction)
    return asked


@isolated()
def load(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    interaction: Interaction | None = None,
    likelihood: Likelihood | None = None,
    slab: Slab | None = None,
) -> Recommender:
    """Open a saved model. One that was fitted with a part of your own needs that part again."""
    parts = {"interaction": interaction, "likelihood": likelihood, "slab": slab}
    return holding(stored.load(path, device, **parts))


def shards(
    path: str | os.PathLike[str], users: Any = None, **options: Any
) -> Iterator[tuple[Recommender, pd.Index]]:
    """Open, one at a time, the shards of a model: each with those of `users` who belong to it.

    With no `users`, that is all whom it knows. `options` go to `load`.
    """
    return opened(Saved.of_shards(path), users, **options)


def opened(saved: Saved, users: Any, **options: Any) -> Iterator[tuple[Recommender, pd.Index]]:
    for file, theirs in saved.shared_out(users).items():
        model = load(file, **options)
        yield model, model.users if theirs is None else theirs
        del model

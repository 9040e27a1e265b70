"""From encoded tables to the model's tensors: which features get selections, and the units."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array, diags_array, eye_array

from bpfis.analysis.metrics import MOST_LEVELS, on_levels
from bpfis.analysis.tables.labels import TWIN_SEPARATOR
from bpfis.data.cells.dates import is_clock
from bpfis.data.encoding import Encoding, Rows
from bpfis.data.errors import DataError
from bpfis.fitting import attributes, twins
from bpfis.inference.addons.profiles import Profiles
from bpfis.inference.team import Team
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.sparse.sittings import Sittings
from bpfis.settings import Settings

# A row's pairs grow with the square of its gated features, and its triples with the cube.
MAX_GATED_IN_ROW = {2: 32, 3: 12}
MOST_CROSSED = 12  # features of the context that implicit feedback gates
MOST_SHARE = 0.9  # of the rows, that a category with a gate can be in
# The prior of a baseline's rate has this share of the users more, all of them off. That settles a
# tie between two accounts, and gives way to rows that prefer one.
RELUCTANCE = 0.2
SECONDS = {"date": 86_400, "time": 3_600}  # effects are for a day, or an hour
SITTING_SECONDS = (86_400.0, 600.0, 60.0)


@dataclass(frozen=True, eq=False)
class Tensorizer:
    gated: np.ndarray  # feature codes in the model's order: items', users', then the context's
    centre: float  # the model sees (response - centre) / spread
    spread: float
    levels: tuple[float, ...] = ()  # of ordinal ratings, in the user's units
    shares: tuple[float, ...] = ()  # of the rows, at each level
    sittings: tuple[float, ...] = ()  # their lengths in seconds
    profiles: Profiles | None = None
    elsewhere: torch.Tensor | None = None  # each item's rows in the other shards
    # (twins, 3): a feature, the gated one that stands for it, and −1 if they are opposites, else 1
    merged: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), np.int64))
    constant: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # left out
    kept_sets: dict[int, torch.Tensor] = field(default_factory=dict)  # as in `Design`
    usual: np.ndarray | None = None  # for choice sets, as in `Attributes`
    crossed: int = 0  # as in `Design`. Those features are always on too, against items' vectors.
    reluctance: np.ndarray | None = None  # as in `Design`
    has_sides: ClassVar[bool] = True  # features that are always on

    @classmethod
    def choose(cls, encoding: Encoding, rows: Rows, settings: Settings, team: Team) -> "Tensorizer":
        """From the rows of the whole team, so that its workers choose alike."""
        if encoding.feedback.in_sets:
            gated, constant, usual = attributes.chosen(encoding, rows, settings)
            return cls(gated, 0.0, 1.0, constant=constant, usual=usual)
        chosen = cls._gating(encoding, rows, settings, team)
        if not encoding.feedback.graded:
            return chosen
        if settings.likelihood == "ordinal":
            levels, counts = _levels(rows, team)
            if not 2 <= len(levels) <= MOST_LEVELS:
                raise DataError(
                    f"ratings: `likelihood='ordinal'` needs from 2 to {MOST_LEVELS} levels, and "
                    f"{encoding.roles['response']} has {len(levels):,}"
                )
            shares = tuple((counts / counts.sum()).tolist())
            chosen = replace(chosen, levels=tuple(levels.tolist()), shares=shares)
        return replace(chosen, sittings=_sittings(rows, team) if settings.sittings else ())

    def fitted(self, likelihood: Likelihood) -> Likelihood:
        """`likelihood`, with the levels that it needs."""
        if not isinstance(likelihood, Ordinal) or not self.levels:
            return likelihood
        levels = tuple((level - self.centre) / self.spread for level in self.levels)
        return replace(likelihood, levels=levels, shares=self.shares)

    @classmethod
    def _gating(
        cls, encoding: Encoding, rows: Rows, settings: Settings, team: Team
    ) -> "Tensorizer":
        """Gate the best-supported features that fit within the limits.

        A user's own features are the same in all their rows, so their embedding would absorb a
        gate. Under the softmax the context's terms cancel in the same way, but for its pairs with
        items' features.

        A feature that nearly every row has would take users' biases for a taste, so a gate needs
        rows without its feature too.
        """
        side, numeric = (encoding.features[name].to_numpy() for name in ("side", "numeric"))
        crosses = not encoding.feedback.responds and settings.personal
        eligible = (side == "item") | (
            (side == "context") & (encoding.feedback.responds or crosses)
        )
        of_items, of_rows = _pattern(encoding.item_features), _pattern(rows.context)
        counts, total = np.bincount(rows.item, minlength=len(encoding.items)), team.total(len(rows))
        values = encoding.item_features.astype(float), rows.context.astype(float)

        def over_rows(items: csr_array, context: csr_array) -> np.ndarray:
            return team.total(counts @ items + context.sum(0, dtype=float))

        support, sums = over_rows(of_items, of_rows), over_rows(*values)
        constant = eligible & twins.constant(sums, over_rows(*(x * x for x in values)), total)
        informed = np.where(numeric, support, np.minimum(support, total - support))
        eligible &= ~constant & (informed >= max(settings.min_support, 1))
        eligible &= numeric | (support <= MOST_SHARE * total)
        ranked = np.argsort(-support, kind="stable")
        assert settings.max_gated is not None
        ranked = ranked[eligible[ranked]]
        if crosses:
            of_context = side[ranked] == "context"
            ranked = ranked[
                ~of_context | (of_context.cumsum() <= MOST_CROSSED * (~of_context).any())
            ]
        ranked = ranked[: 2 * settings.max_gated]  # twins make room for more
        items, context = (_columns(matrix, ranked) for matrix in values)
        gram = team.total(items.T @ diags_array(counts * 1.0) @ items + context.T @ context)
        gram_codes = ranked
        merged = twins.twins(csr_array(gram), sums[ranked], total, side[ranked])
        merged[:, :2] = ranked[merged[:, :2]]
        ranked = ranked[~np.isin(ranked, merged[:, 0])][: settings.max_gated]

        def longest(count: int) -> int:
            chosen = np.isin(np.arange(len(side)), ranked[:count]).astype(np.float32)
            of_context = (of_rows @ chosen).max() if of_rows.nnz else 0
            return int((of_items @ chosen).max() + max(team.gather(of_context)))

        most = MAX_GATED_IN_ROW[settings.order]
        count = bisect_right(range(1, len(ranked) + 1), most, key=longest)
        gated, merged = ranked[:count], merged[np.isin(merged[:, 1], ranked[:count])]
        left_out: dict[str, Any] = {"merged": merged, "constant": np.flatnonzero(constant)}
        crossed = int((side[gated] == "context").sum()) * crosses
        gated, column = in_model_order(encoding, gated), _column_codes(encoding)
        place = pd.Index(gram_codes).get_indexer(gated)
        usual = twins.baselines(
            csr_array(gram)[place][:, place], total, np.where(numeric, -1, column)[gated]
        )
        users = team.total(len(pd.unique(rows.user)))
        left_out["reluctance"] = (
            RELUCTANCE * users * usual.astype(np.float32) if usual.any() else None
        )
        return cls(gated, *units_of(rows, settings, team), **left_out, crossed=crossed)

    def renumbered(self, codes: np.ndarray) -> "Tensorizer":
        """For an encoding in which each feature has another code."""
        merged = np.column_stack([codes[self.merged[:, :2]], self.merged[:, 2]])
        return replace(self, gated=codes[self.gated], merged=merged, constant=codes[self.constant])

    def with_users(self, encoding: Encoding, kept: np.ndarray) -> tuple["Tensorizer", np.ndarray]:
        """For only the users whom a mask marks; and a mask of the gated features that stay."""
        return self, np.ones(len(self.gated), bool)

    def side(self, encoding: Encoding) -> np.ndarray:
        """The codes of the features that are always on."""
        others = np.concatenate(
            [self.gated[: len(self.gated) - self.crossed], self.merged[:, 0], self.constant]
        )
        return np.setdiff1d(np.arange(len(encoding.features)), others)

    def units(self, encoding: Encoding) -> np.ndarray | None:
        """If any gated feature is a number: how many of its own units each one's 1 stands for."""
        if not encoding.features["numeric"].to_numpy()[self.gated].any():
            return None
        each = (np.resize(x.scale, x.width) / SECONDS.get(x.kind, 1) for x in encoding.fields)
        return np.concatenate(list(each))[self.gated]

    def _twin_places(self) -> np.ndarray:
        return pd.Index(self.gated).get_indexer(self.merged[:, 1])

    def places(self, encoding: Encoding) -> dict[str, int]:
        """The model's code of each gated feature, by its whole name and by each twin's."""
        names, places = encoding.features["name"].to_numpy(object), self._twin_places().tolist()
        found = {name: place for place, name in enumerate(self.gated_names(encoding))}
        for codes in self.merged[:, :2].T:
            found |= zip(names[codes], places, strict=True)
        return found

    def gated_names(self, encoding: Encoding) -> np.ndarray:
        every = encoding.features["name"].to_numpy(object)
        names = every[self.gated]
        for place, (twin, _, sign) in zip(self._twin_places(), self.merged, strict=True):
            names[place] += f"{TWIN_SEPARATOR}{'not ' if sign < 0 else ''}{every[twin]}"
        return names

    def _gated(self, encoding: Encoding, matrix: csr_array, side: str) -> csr_array:
        """The gated columns. A later item may have only some of some twins, and gets that share."""
        numeric, (twin, first, sign) = encoding.features["numeric"].to_numpy(), self.merged.T
        alike = (sign > 0) & ~numeric[twin] & ~numeric[first]
        if not alike.any() or not matrix.nnz:
            return _columns(matrix, self.gated)
        codes = np.concatenate([self.gated, twin[alike]])
        places = np.concatenate([np.arange(len(self.gated)), self._twin_places()[alike]])
        means = (1 / np.bincount(places)[places], (codes, places))
        return (
            (matrix @ csr_array(means, (matrix.shape[1], len(self.gated))))
            .astype(np.float32)
            .sorted_indices()
        )

    def _codes(self, encoding: Encoding) -> np.ndarray:
        """The feature of each of the model's gated columns."""
        return self.gated

    def _fields(self, encoding: Encoding) -> np.ndarray:
        return pd.factorize(_column_codes(encoding)[self.gated])[0]

    def design(self, encoding: Encoding, device: torch.device) -> Design:
        side = self.side(encoding)
        column = _column_codes(encoding)
        gated_field = self._fields(encoding)
        usual = self.usual
        return Design(
            _sparse(self._gated(encoding, encoding.item_features, "item"), device),
            _sparse(self._gated(encoding, encoding.user_features, "user"), device),
            _sparse(_columns(encoding.item_features, side), device),
            _sparse(_columns(encoding.user_features, side), device),
            torch.tensor(gated_field, dtype=torch.long, device=device),
            torch.tensor(pd.factorize(column[side])[0], dtype=torch.long, device=device),
            elsewhere=self.elsewhere,
            kept_sets=self.kept_sets,
            crossed=self.crossed,
            reluctance=None
            if self.reluctance is None
            else torch.tensor(self.reluctance, device=device),
            attributes=None
            if usual is None
            else attributes.of(encoding, self.gated, usual, device),
        )

    def with_rows(self, design: Design, rows: Observations) -> Design:
        """Add what follows from rows, sorted by user: sittings, weights, and who rated what."""
        if self.sittings and rows.time is not None:
            design = replace(design, sittings=Sittings(self.sittings, rows.user, rows.time))
        if design.attributes and rows.weight is not None:
            logs = torch.zeros(design.users + 1, 1, device=design.device)
            logs[rows.user, 0] = rows.weight.log().clamp(-3, 3).float()
            return replace(design, profiles={"user": logs})
        if self.profiles is None:
            return design
        return replace(design, profiles=self.profiles.tables(rows, design.users, design.items))

    def observations(self, encoding: Encoding, rows: Rows, device: torch.device) -> Observations:
        response = None
        if rows.response is not None:
            standard = (rows.response - self.centre) / self.spread
            response = torch.tensor(standard, dtype=torch.float32, device=device)
        return Observations(
            torch.tensor(rows.user, dtype=torch.long, device=device),
            torch.tensor(rows.item, dtype=torch.long, device=device),
            _sparse(self._gated(encoding, rows.context, "context"), device),
            _sparse(_columns(rows.context, self.side(encoding)), device),
            response,
            None if rows.choice is None else torch.tensor(rows.choice, device=device),
            time=None if rows.time is None else torch.tensor(rows.time, device=device),
            weight=None if rows.weight is None else torch.tensor(rows.weight, device=device),
            label=None if rows.label is None else torch.tensor(rows.label, device=device),
        )

    def in_units(self, response: np.ndarray) -> np.ndarray:
        """The model's responses as the user wrote them, as far as single precision kept that."""
        digits = 4 - math.floor(math.log10(self.spread))
        found = np.round(response.astype(float) * self.spread + self.centre, digits)
        for level in self.levels:
            found[np.abs(found - level) <= 10.0**-digits] = level
        return found

    def rows(self, encoding: Encoding, rows: Observations) -> Rows:
        """The inverse of `observations`, with the response left in the model's units."""
        gated = self._codes(encoding)
        context = csr_array((len(rows), len(encoding.features)), dtype=np.float32)
        for matrix, codes in ((rows.gated, gated), (rows.side, self.side(encoding)))[
            bool(self.crossed) :
        ]:
            if matrix.entries:
                places = (matrix.rows.cpu().numpy(), codes[matrix.columns.cpu().numpy()])
                context = context + csr_array((matrix.weights.cpu().numpy(), places), context.shape)
        features = encoding.features
        for twin, first, sign in self.merged[features["side"].iloc[self.merged[:, 0]] == "context"]:
            other_category = sign < 0 and not features["numeric"][twin]
            value = other_category + sign * context[:, [first]].toarray()
            context = context + csr_array(value) @ eye_array(1, context.shape[1], k=twin)
        parts = (rows.response, rows.time, rows.weight)
        response, time, weight = (x if x is None else x.double().cpu().numpy() for x in parts)
        choice, label = (x if x is None else x.cpu().numpy() for x in (rows.choice, rows.label))
        user, item, context = rows.user.cpu().numpy(), rows.item.cpu().numpy(), context.astype("f4")
        return Rows(
            user, item, response, context.sorted_indices(), time, weight, choice, None, label
        )


def few_levels(rows: Rows, team: Team) -> bool:
    """Whether ratings look like stars: a few values, which repeat."""
    if max(team.gather(len(pd.unique(np.asarray(rows.response))))) > MOST_LEVELS:
        return False
    counts = _levels(rows, team)[1]
    return on_levels(counts) and 2 <= len(counts) <= counts.sum() / 3


def _levels(rows: Rows, team: Team) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ratings, and the rows at each."""
    counts = pd.concat(team.gather(pd.Series(rows.response).value_counts())).groupby(level=0).sum()
    return counts.index.to_numpy(), counts.to_numpy()


def _sittings(rows: Rows, team: Team) -> tuple[float, ...]:
    """The lengths of window that cut users' rows finer than the last, but not into single rows."""
    if rows.time is None or not all(team.gather(is_clock(rows.time.max()))):
        return ()
    kept, before = list[float](), team.total(len(pd.unique(rows.user)))
    for length in SITTING_SECONDS:
        windows = pd.unique((rows.user << 32) + (rows.time // length).astype(np.int64))
        count, total = team.total(np.array([len(windows), len(rows)]))
        if 1.1 * before <= count <= total / 1.5:
            kept, before = [*kept, length], count
    return tuple(kept)


def units_of(rows: Rows, settings: Settings, team: Team) -> tuple[float, float]:
    """The centre and the spread of the response."""
    if not settings.own("likelihood").standardised:
        return 0.0, 1.0
    assert rows.response is not None
    count = team.total(len(rows))
    centre = float(team.total(rows.response.sum()) / count)
    spread = float(np.sqrt(team.total(np.square(rows.response - centre).sum()) / count))
    # Ratings that are all equal have no scale of their own.
    return centre, spread if spread > 1e-9 * abs(centre) else 1e-3 * max(abs(centre), 1.0)


def _column_codes(encoding: Encoding) -> np.ndarray:
    return pd.factorize(encoding.features["side"] + "/" + encoding.features["field"])[0]


def in_model_order(encoding: Encoding, codes: np.ndarray) -> np.ndarray:
    rank = encoding.features["side"].map({"item": 0, "user": 1, "context": 2}).to_numpy(int)
    return codes[np.lexsort((codes, rank[codes]))]


def _pattern(matrix: csr_array) -> csr_array:
    return csr_array((np.ones_like(matrix.data), matrix.indices, matrix.indptr), matrix.shape)


def _columns(matrix: csr_array, codes: np.ndarray) -> csr_array:
    if not matrix.nnz or not len(codes):
        return csr_array((matrix.shape[0], len(codes)), dtype=np.float32)
    return matrix[:, codes].sorted_indices()


def _sparse(matrix: csr_array, device: torch.device) -> Sparse:
    if not matrix.nnz:
        return Sparse.empty(matrix.shape[0], matrix.shape[1], device)
    values = torch.tensor(matrix.data, dtype=torch.float32, device=device)
    return Sparse(
        torch.tensor(matrix.indptr, dtype=torch.int32, device=device),
        torch.tensor(matrix.indices, dtype=torch.int32, device=device),
        None if (matrix.data == 1).all() else values,
        matrix.shape[1],
    )

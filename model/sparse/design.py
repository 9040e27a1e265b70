"""The data as the model sees it: codes, sparse features and responses."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from bpfis.model.sparse.attributes import Attributes
from bpfis.model.sparse.matrix import Sparse, find, spans, sums_by
from bpfis.model.sparse.sittings import Sittings


def set_keys(members: list[Tensor], features: int) -> Tensor:
    """One integer for each pair or triple of feature codes."""
    key = members[0].long()
    for member in members[1:]:
        key = key * features + member
    return key


def set_members(keys: Tensor, features: int, order: int) -> Tensor:
    """The inverse of `set_keys`, ignoring any owner above them: (order, sets)."""
    return torch.stack([keys // features**place % features for place in reversed(range(order))])


def kinds_of(matrix: Sparse) -> tuple[int, Tensor]:
    """How many distinct rows it has, and which each is. Two are confused once in about 10¹²."""
    terms = matrix.weights.double() * (1 + matrix.columns.double()).sqrt().mul(997).sin()
    sums = sums_by(matrix.rows, terms, len(matrix)).round(decimals=12)
    kinds, kind = sums.unique(return_inverse=True)
    return len(kinds), kind


@dataclass(frozen=True, eq=False)
class Design:
    """The features of every user and item.

    Gated features have selections. The rest, the side features, are always on: their vectors
    are added to the user's or the item's own. Each kind is numbered from 0, and gated codes run
    through items' features, then users', then the context's, so that a row's are in order.
    """

    item_gated: Sparse  # (items, gated features)
    user_gated: Sparse  # (users, gated features)
    item_side: Sparse  # (items, side features)
    user_side: Sparse  # (users, side features)
    gated_field: Tensor  # (gated features,) the field, which has its own prior
    side_field: Tensor  # (side features,)
    owner: Tensor | None = None  # (users,) whose selections each user has; None: their own
    segment: Tensor | None = None  # (users,) the group of each, where it is known; else -1
    sittings: Sittings | None = None
    # By site: (keys + 1, size), on which its prior's mean is a regression.
    profiles: dict[str, Tensor] = field(default_factory=dict)
    elsewhere: Tensor | None = None  # (fitted items,) their rows in the other shards of a fit
    # By order, where there are too many: the sorted keys of the only sets that are in the model.
    kept_sets: dict[int, Tensor] = field(default_factory=dict)
    attributes: Attributes | None = None  # for choices among what was offered
    # Under implicit feedback: how many gated features, the last, are the context's. Alone they
    # would cancel, so they count only in sets, one at a time, with an item's.
    crossed: int = 0
    # (gated features,): so many further users, all off, are added to the prior of each one's rate.
    reluctance: Tensor | None = None
    _item_sets: dict[int, tuple[Tensor, Sparse]] = field(default_factory=dict, init=False)

    @property
    def users(self) -> int:
        return len(self.user_side)

    @property
    def items(self) -> int:
        return len(self.item_side)

    @property
    def features(self) -> int:
        """The number of gated features."""
        return len(self.gated_field)

    @property
    def device(self) -> torch.device:
        return self.gated_field.device

    def owners(self, users: Tensor) -> Tensor:
        """Where selections are shared, an unknown user has those of owner 0."""
        return users if self.owner is None else torch.where(users < 0, 0, self.owner[users])

    def tied(self, gates: Tensor, dim: int = 0) -> Tensor:
        """Something of each cell's gate, or of the one that it shares."""
        return self.attributes.tied(gates, dim) if self.attributes else gates

    def fields(self, space: str) -> Tensor | None:
        """The field of every key of a space; None where they all have the same."""
        return {"features": self.gated_field, "sides": self.side_field}.get(space)

    def has_context(self, keys: Tensor) -> Tensor:
        """Whether each cell, pair or triple has a feature that is `crossed`. It would be last."""
        return keys % max(self.features, 1) >= self.features - self.crossed

    def gated(self, rows: "Observations") -> Sparse:
        """(rows, gated features): those of each row's item, its user and its context."""
        of_ids = self.item_gated.take(rows.item).joined(self.user_gated.take(rows.user))
        return of_ids.joined(rows.gated)

    def entry_counts(self, rows: "Observations", orders: range) -> Tensor:
        """About how many entries each row has, its pairs and triples included."""
        length = self.item_gated.lengths[rows.item] + self.user_gated.lengths[rows.user]
        length = (length + rows.gated.lengths).long()
        return 1 + length + sum(length**order // math.factorial(order) for order in orders)

    def item_counts(self, rows: "Observations") -> Tensor:
        """(items,): how many rows each has, in all."""
        counts = rows.item.bincount(minlength=self.items)
        if self.elsewhere is not None:
            counts[: len(self.elsewhere)] += self.elsewhere
        return counts

    def independent(self, rows: "Observations") -> "Observations":
        """Where contexts are gated: one row for each kind of item that an occasion has.

        Five yoghurts in one basket are one decision. Counted as five, they would pass for a taste
        for yoghurt on such days.
        """
        if not self.crossed or rows.time is None or not len(rows):
            return rows
        times, time = rows.time.unique(return_inverse=True)
        kinds, kind = kinds_of(self.item_gated)
        occasion = (rows.queries * len(times) + time).unique(return_inverse=True)[1]
        keys, order = (occasion * kinds + kind[rows.item]).sort(stable=True)
        return rows.take(order[keys.diff(prepend=keys[:1] - 1) > 0].sort().values)

    def with_users(self, users: int) -> "Design":
        """This design with more users, who have no features."""
        gated, side = (
            matrix.above(Sparse.empty(users - self.users, matrix.width, self.device))
            for matrix in (self.user_gated, self.user_side)
        )
        return replace(self, user_gated=gated, user_side=side)

    def item_sets(self, order: int) -> tuple[Tensor, Sparse]:
        """The catalogue's distinct pairs or triples: their keys, and an (items, sets) matrix."""
        if order not in self._item_sets:
            gated = self.item_gated
            if self.crossed and order > 1:  # as if in every context; a grid scales them by its own
                context = torch.arange(
                    self.features - self.crossed, self.features, device=self.device
                )
                every = Sparse.from_entries(0 * context, context, None, (1, self.features))
                gated = gated.joined(every.take(context.new_zeros(self.items)))
            self._item_sets[order] = self.sets_in(gated, order)
        return self._item_sets[order]

    def sets_in(self, gated: Sparse, order: int) -> tuple[Tensor, Sparse]:
        """`item_sets`, of any rows of gated features."""
        starts, members, values = gated.combinations(order)
        codes = [gated.columns[member] for member in members]
        keys, column = set_keys(codes, self.features).unique(return_inverse=True)
        matrix = Sparse(starts, column.int(), values, len(keys))
        first = self.features - self.crossed
        if self.crossed and order == 1:
            return keys, replace(matrix, values=matrix.weights * (keys < first)[column])
        if order not in self.kept_sets and not self.crossed:
            return keys, matrix
        kept = set_members(keys, self.features, order)[-2] < first
        kept &= find(self.kept_sets[order], keys)[1] if order in self.kept_sets else True
        keys, matrix = keys[kept], matrix.where(kept[column])
        return keys, matrix.renumbered((kept.cumsum(0) - 1)[matrix.columns], len(keys))


@dataclass(frozen=True, eq=False)
class Observations:
    """Rows. Code -1 is a user or an item that the model has never met."""

    user: Tensor  # (rows,) int64
    item: Tensor  # (rows,) int64
    gated: Sparse  # (rows, gated features) the context
    side: Sparse  # (rows, side features) the context
    response: Tensor | None = None
    choice: Tensor | None = None  # (rows,) its choice set, whose rows are neighbours
    exposure: Tensor | None = None  # (rows,) if alternatives are drawn: log of the items it is for
    time: Tensor | None = None  # (rows,) float64
    weight: Tensor | None = None  # (rows,) the strength of each choice
    label: Tensor | None = None  # (rows,) int64: a hash of the name of its choice set

    @classmethod
    def of(
        cls, design: Design, user: Tensor, item: Tensor, response: Tensor | None = None
    ) -> "Observations":
        """Rows without context."""
        gated = Sparse.empty(len(user), design.features, user.device)
        side = Sparse.empty(len(user), len(design.side_field), user.device)
        return cls(user, item, gated, side, response)

    def __len__(self) -> int:
        return len(self.user)

    @property
    def sets(self) -> Sparse:
        """(rows, choice sets)"""
        assert self.choice is not None
        names, place = self.choice.unique_consecutive(return_inverse=True)
        return Sparse.pick(place, len(names))

    @cached_property
    def queries(self) -> Tensor:
        """(rows,): numbers the distinct users in distinct contexts, in the order of the users."""
        user = self.user.unique(return_inverse=True)[1]
        if not self.side.entries:
            return user
        contexts, context = kinds_of(self.side)
        return (user * contexts + context).unique(return_inverse=True)[1]

    def whole_sets(self, stops: Tensor) -> Tensor:
        """Some places among the rows, each moved on until it cuts no choice set."""
        if self.choice is None or not len(self):
            return stops
        ends = self.choice.unique_consecutive(return_counts=True)[1].cumsum(0)
        return ends[torch.searchsorted(ends, stops)].unique()

    def take(self, index: Tensor) -> "Observations":
        parts = {part.name: getattr(self, part.name) for part in fields(self)}
        for name, part in parts.items():
            if part is not None:
                parts[name] = part.take(index) if isinstance(part, Sparse) else part[index]
        return Observations(**parts)

    def then(self, other: "Observations") -> "Observations":
        """These rows, followed by the other's."""
        columns = {
            name: torch.cat([mine, theirs])
            for name in ("user", "item", "response", "time", "weight", "label")
            if (mine := getattr(self, name)) is not None
            and (theirs := getattr(other, name)) is not None
        }
        if self.choice is not None and other.choice is not None:
            after = self.choice.max() + 1 if len(self) else 0
            columns["choice"] = torch.cat([self.choice, other.choice + after])
        gated, side = self.gated.above(other.gated), self.side.above(other.side)
        return Observations(gated=gated, side=side, **columns)

    def between(self, start: int, stop: int) -> "Observations":
        return self.take(torch.arange(start, min(stop, len(self)), device=self.user.device))

    def of_users(self, users: Tensor) -> "Observations":
        return self.take(torch.isin(self.user, users).nonzero()[:, 0])

    def index_of(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Among rows sorted by user: how many each of `users` has, and where they all are."""
        first = torch.searchsorted(self.user, users)
        lengths = torch.searchsorted(self.user, users, right=True) - first
        return lengths, spans(first, lengths)[1]

    def seen(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Among rows sorted by user: for each row of `users`, whose it is, and its item."""
        lengths, index = self.index_of(users)
        whose = torch.repeat_interleave(lengths)
        if self.choice is not None and self.response is not None:  # being shown it is not having it
            whose, index = (x[self.response[index] > 0] for x in (whose, index))
        return whose, self.item[index]

    def by_user(self) -> "Observations":
        in_order = bool((self.user.diff() >= 0).all())
        return self if in_order else self.take(self.user.argsort(stable=True))

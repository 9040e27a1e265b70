"""From the user's tables to codes and sparse matrices, and back to the user's ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bpfis.data.cells import labelled, numbers, refuse, source_of
from bpfis.data.columns import (
    NAMES,
    IdColumn,
    Ids,
    find_column,
    folded,
    match_column,
    no_column,
    prepared,
    read_ids,
)
from bpfis.data.errors import DataError
from bpfis.data.features import (
    FeatureTable,
    Matrices,
    Reading,
    Tables,
    checked_kinds,
    describe,
    feature_tables,
    judge_column,
    judge_tables,
)
from bpfis.data.fields import Field
from bpfis.data.rows import Rows, repeats

__all__ = ["FEEDBACK", "Encoding", "Rows", "repeats"]

FEEDBACK = ("ratings", "clicks", "choices")
MAX_RESPONSE = 1e100  # the variance of anything much larger overflows
_MATRICES = ("item_features", "user_features")


@dataclass(frozen=True, eq=False, repr=False)
class Encoding:
    """What was learnt about the tables when fitting: ids, features and how to read more rows."""

    user_ids: Ids
    item_ids: Ids
    fields: tuple[Field, ...]
    features: pd.DataFrame  # by feature code: name, field, side, numeric
    item_features: csr_array  # (items, features) float32, with sorted indices
    user_features: csr_array  # (users, features)
    titles: pd.Series | None  # display text by item code; None for an item that has none
    feedback: str  # what a row is: one of FEEDBACK
    columns: pd.DataFrame  # how each column was read: table, column, kind, features, note
    roles: dict[str, str]  # what the ratings call the user, the item and the response

    @property
    def users(self) -> pd.Index:
        """The user's own ids, by code."""
        return self.user_ids.index

    @property
    def items(self) -> pd.Index:
        return self.item_ids.index

    def __repr__(self) -> str:
        sizes = f"{len(self.users)} users, {len(self.items)} items, {len(self.features)} features"
        return f"<Encoding: {sizes}, {self.feedback}>"

    @classmethod
    def fit(
        cls,
        ratings: pd.DataFrame,
        item_features: Tables = None,
        user_features: Tables = None,
        *,
        user: str | None = None,
        item: str | None = None,
        response: str | None = None,
        context: Sequence[str] | None = None,
        feedback: str = "auto",
        kinds: Mapping[str, str] | None = None,
    ) -> tuple[Self, Rows]:
        """Learn how to read the tables, and encode the ratings. docs/input.md has the rules."""
        if feedback not in ("auto", *FEEDBACK):
            choices = ", ".join(FEEDBACK)
            raise DataError(f"feedback is {feedback!r}; choose auto or one of {choices}")
        frame = prepared(ratings, "ratings")
        roles = _find_roles(frame, user, item, response, context)
        if not len(frame):
            raise DataError(f"{source_of(frame)}: the table has no rows")
        feedback, values = _responses(frame, roles.get("response"), feedback)
        users, items = read_ids(frame, roles["user"]), read_ids(frame, roles["item"])
        item_tables = feature_tables(item_features, "item", roles["item"])
        user_tables = feature_tables(user_features, "user", roles["user"])
        chosen = checked_kinds(kinds, [frame, *(t.frame for t in item_tables + user_tables)])

        item_fields, item_readings = judge_tables(item_tables, items, chosen)
        user_fields, user_readings = judge_tables(user_tables, users, chosen)
        row_fields, row_readings = _judge_context(frame, roles, context, feedback, chosen)
        fields = (*item_fields, *user_fields, *row_fields)
        user_ids = Ids.of([]).extended([users, *(table.ids for table in user_tables)])
        item_ids = Ids.of([]).extended([items, *(table.ids for table in item_tables)])

        matrices = Matrices(fields)
        item_matrix = matrices.updated(None, item_tables, item_ids)
        user_matrix = matrices.updated(None, user_tables, user_ids)
        rows = Rows(user_ids.codes(users), item_ids.codes(items), values, matrices.context(frame))
        del users, items, values  # so that dropping repeats does not hold two copies
        rows = rows.where(repeats(rows, feedback))
        matrices.warn()

        readings = _role_readings(frame, roles, feedback, len(frame) - len(rows))
        encoding = cls(
            user_ids=user_ids,
            item_ids=item_ids,
            fields=fields,
            features=describe(fields),
            item_features=item_matrix,
            user_features=user_matrix,
            titles=_titles(None, item_tables, item_ids, fields),
            feedback=feedback,
            columns=pd.DataFrame(readings + row_readings + item_readings + user_readings),
            roles={role: str(column) for role, column in roles.items()},
        )
        return encoding, rows

    def pairs(self, frame: pd.DataFrame) -> Rows:
        """Rows to predict, in order, with none dropped. Context columns are optional."""
        frame = prepared(frame, "pairs")
        matrices = Matrices(self.fields)
        user = self.user_ids.codes(read_ids(frame, self.column(frame, "user")))
        item = self.item_ids.codes(read_ids(frame, self.column(frame, "item")))
        rows = Rows(user, item, None, matrices.context(frame))
        matrices.warn()
        return rows

    def held_out(self, frame: pd.DataFrame) -> Rows:
        """`pairs`, with their responses."""
        rows, frame = self.pairs(frame), prepared(frame, "held-out rows")
        if self.feedback == "choices":
            return rows
        _, response = _responses(frame, self.column(frame, "response"), self.feedback)
        return replace(rows, response=response)

    def add(
        self, rows: pd.DataFrame | None, item_features: Tables = None, user_features: Tables = None
    ) -> tuple[Self, Rows]:
        """An encoding that also knows the users and items of these tables, and `rows` encoded.

        Old codes, the features and their scaling stay as they are. A known id's new feature row
        replaces what it had from the fitted table with those columns.
        """
        matrices = Matrices(self.fields)
        values = None if self.feedback == "choices" else np.empty(0)
        users = items = IdColumn(np.empty(0, np.int64), [], [])
        context = None
        if rows is not None:
            frame = prepared(rows, "rows")
            users = read_ids(frame, self.column(frame, "user"))
            items = read_ids(frame, self.column(frame, "item"))
            if values is not None:
                _, values = _responses(frame, self.column(frame, "response"), self.feedback)
            context = matrices.context(frame)
        item_tables = feature_tables(item_features, "item", self.roles["item"])
        user_tables = feature_tables(user_features, "user", self.roles["user"])
        for table in item_tables + user_tables:
            known = {*map(folded, [*self.columns["column"], table.id_column, table.title_column()])}
            matrices.left_out += [f"column {c!r}" for c in table.frame if folded(c) not in known]

        user_ids = self.user_ids.extended([users, *(table.ids for table in user_tables)])
        item_ids = self.item_ids.extended([items, *(table.ids for table in item_tables)])
        grown = replace(
            self,
            user_ids=user_ids,
            item_ids=item_ids,
            item_features=matrices.updated(self.item_features, item_tables, item_ids),
            user_features=matrices.updated(self.user_features, user_tables, user_ids),
            titles=_titles(self.titles, item_tables, item_ids, self.fields),
        )
        if context is None:
            context = csr_array((0, matrices.width), dtype=np.float32)
        encoded = Rows(user_ids.codes(users), item_ids.codes(items), values, context)
        matrices.warn()
        return grown, encoded.where(repeats(encoded, self.feedback))

    def context_row(self, values: Mapping[str, object]) -> csr_array:
        """(1, features): the context in which to score, by column."""
        known = [field.column for field in self.fields if field.side == "context"]
        for column in values:
            if folded(column) not in map(folded, known):
                has = f"its context columns are {', '.join(known)}" if known else "it has none"
                raise DataError(f"context: the model has no context column {column!r}; {has}")
        cells = {column: pd.Series([value]) for column, value in values.items()}
        matrices = Matrices(self.fields)
        row = matrices.context(labelled(pd.DataFrame(cells, index=[0]), "context"))
        matrices.warn()
        return row

    def user_codes(self, ids: Iterable[Any]) -> np.ndarray:
        """The code of each id, -1 for an unknown one."""
        return self.user_ids.codes(_listed(ids, "user"))

    def item_codes(self, ids: Iterable[Any]) -> np.ndarray:
        return self.item_ids.codes(_listed(ids, "item"))

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Everything, as a dict that JSON can hold and numeric arrays."""
        meta = {
            "users": self.users.tolist(),
            "items": self.items.tolist(),
            "fields": [asdict(field) | {"values": list(field.values)} for field in self.fields],
            "names": self.features["name"].tolist(),
            "titles": None if self.titles is None else self.titles.tolist(),
            "feedback": self.feedback,
            "columns": self.columns.to_dict("list"),
            "roles": dict(self.roles),
        }
        arrays = {
            f"{name}_{part}": getattr(getattr(self, name), part)
            for name in _MATRICES
            for part in ("data", "indices", "indptr")
        }
        return meta, arrays

    @classmethod
    def from_state(cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        fields = tuple(Field(**f | {"values": tuple(f["values"])}) for f in meta["fields"])
        # Names are stored, so that a saved model keeps them if the rules for naming change.
        features = describe(fields).assign(name=pd.Series(meta["names"], dtype=str))
        matrices = {}
        for name, ids in zip(_MATRICES, (meta["items"], meta["users"]), strict=True):
            parts = tuple(arrays[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
            matrices[name] = csr_array(parts, shape=(len(ids), len(features)), copy=True)
            matrices[name].check_format()
        return cls(
            user_ids=Ids.of(meta["users"]),
            item_ids=Ids.of(meta["items"]),
            fields=fields,
            features=features,
            titles=None if meta["titles"] is None else pd.Series(meta["titles"], dtype=object),
            feedback=meta["feedback"],
            columns=pd.DataFrame(meta["columns"])[list(Reading._fields)],
            roles=dict(meta["roles"]),
            **matrices,
        )

    def column(self, frame: pd.DataFrame, role: str) -> Any:
        """The column of `frame` that holds the user, the item or the response."""
        others = {folded(field.column) for field in self.fields if field.side == "context"}
        others |= {folded(column) for column in self.roles.values()}
        usual = (name for name in NAMES[role] if name not in others)
        column = match_column(frame, (self.roles[role], *usual))
        if column is None:
            raise no_column(frame, f"{role} column", f"; call it {self.roles[role]!r}")
        return column


def _listed(ids: Any, side: str) -> IdColumn:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    typed = isinstance(ids, np.ndarray | pd.Series | pd.Index)
    column = pd.Series(ids) if typed else pd.Series(list(ids), dtype=object)
    return read_ids(labelled(column.to_frame(side), f"{side}s"), side)


def _find_roles(
    frame: pd.DataFrame, user: Any, item: Any, response: Any, context: Sequence[str] | None
) -> dict[str, Any]:
    roles = {"user": find_column(frame, "user", user), "item": find_column(frame, "item", item)}
    found = find_column(frame, "response", response)
    # A column that the user has given another part is not the response, whatever its name.
    taken = {folded(column) for column in (*roles.values(), *(context or ()))}
    if found is not None and (response is not None or folded(found) not in taken):
        roles["response"] = found
    if len(set(roles.values())) < len(roles):
        parts = ", ".join(f"{role}={column!r}" for role, column in roles.items())
        raise DataError(f"{source_of(frame)}: one column cannot play two parts ({parts})")
    return roles


def _responses(frame: pd.DataFrame, column: Any, feedback: str) -> tuple[str, np.ndarray | None]:
    if feedback == "choices" or (column is None and feedback == "auto"):
        return "choices", None
    if column is None:
        raise no_column(frame, "response column", f"; {feedback} need one, named with response=")
    values = numbers(frame, column)
    if max(values.max(initial=0), -values.min(initial=0)) > MAX_RESPONSE:
        raise refuse(frame, column, abs(values) > MAX_RESPONSE, "is {}, which is too large")
    other = (values != 0) & (values != 1)
    if feedback == "auto":
        feedback = "ratings" if other.any() or values.min() == values.max() else "clicks"
    if feedback == "clicks" and other.any():
        raise refuse(frame, column, other, "is {}, but a click is 0 or 1")
    return feedback, values


def _role_readings(
    frame: pd.DataFrame, roles: dict[str, Any], feedback: str, dropped: int
) -> list[Reading]:
    source = source_of(frame)
    note = f"repeated rows dropped, keeping the last: {dropped:,}" if dropped else ""
    readings = [
        Reading(source, str(roles["user"]), "user id"),
        Reading(source, str(roles["item"]), "item id", 0, note),
    ]
    if "response" in roles:
        kind, note = "response", feedback
        if feedback == "choices":
            kind, note = (
                "ignored",
                "implicit feedback has no response: each row is a choice",
            )
        readings.append(Reading(source, str(roles["response"]), kind, 0, note))
    return readings


def _judge_context(
    frame: pd.DataFrame,
    roles: dict[str, Any],
    context: Sequence[str] | None,
    feedback: str,
    kinds: dict[str, str],
) -> tuple[list[Field], list[Reading]]:
    others = [column for column in frame.columns if column not in roles.values()]
    wanted = others if context is None and feedback != "choices" else []
    for name in [context] if isinstance(context, str) else context or ():
        column = match_column(frame, [name])
        if column is None:
            raise no_column(frame, f"context column named {name!r}")
        if column not in others:
            raise DataError(f"{source_of(frame)}: {name!r} is an id or the response, not context")
        wanted.append(column)
    fields, readings = [], []
    for column in others:
        if column in wanted:
            field, reading = judge_column(frame, column, "context", kinds.get(folded(column)))
            fields += [field] if field else []
        else:
            note = "not named in context="
            if context is None:
                note = "implicit feedback: to use it, name it in context= or as response="
            reading = Reading(source_of(frame), str(column), "ignored", 0, note)
        readings.append(reading)
    return fields, readings


def _titles(
    old: pd.Series | None, tables: list[FeatureTable], ids: Ids, fields: Sequence[Field]
) -> pd.Series | None:
    used = {folded(field.column) for field in fields if field.side == "item"}
    titled = [(t, c) for t in tables if (c := t.title_column()) and folded(c) not in used]
    if not titled and (old is None or len(old) == len(ids.index)):
        return old
    titles = np.full(len(ids.index), None, object)
    if old is not None:
        titles[: len(old)] = old.to_numpy()
    for table, column in reversed(titled):
        cells = table.frame[column]
        given = cells.notna().to_numpy()
        titles[ids.codes(table.ids)[given]] = [str(cell) for cell in cells[given].tolist()]
    return pd.Series(titles, dtype=object)

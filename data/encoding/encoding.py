"""What a fit learns about its tables, by which it reads later ones."""

from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from bpfis.data.cells.dates import moments
from bpfis.data.cells.values import Notation, key_of
from bpfis.data.columns import NAMES, Reading, folded, match_column, no_column
from bpfis.data.encoding.experiments import with_item
from bpfis.data.encoding.features import (
    check_kinds,
    describe,
    judge_context,
    judge_tables,
    role_readings,
    titles_of,
)
from bpfis.data.encoding.feedback import FEEDBACK, IMPLICIT, NO_ITEM, NONE_ITEM, Feedback
from bpfis.data.encoding.fields import Field, entries
from bpfis.data.encoding.ids import IdColumn, Ids, read_ids
from bpfis.data.encoding.interactions import (
    Columns,
    Interactions,
    RowRules,
    judge_interactions,
    read_interactions,
)
from bpfis.data.encoding.matrices import Matrices
from bpfis.data.encoding.offers import read_offers
from bpfis.data.encoding.rows import Rows
from bpfis.data.encoding.shapes import (
    FeatureTable,
    Tables,
    feature_tables,
    merged_table,
    names_and_values,
    pivoted,
)
from bpfis.data.encoding.surveys import judge_offers
from bpfis.data.encoding.tasks import as_long, refuse_packed
from bpfis.data.encoding.times import time_among
from bpfis.data.errors import DataError, refuse, warn
from bpfis.data.tables.frames import Table, below_headers, one_row_each, prepared
from bpfis.data.tables.partitions import hashes

_MATRICES = ("item_features", "user_features")
_CSR, _SPARE = ("data", "indices", "indptr"), ("user", "item", "time", "weight")
_SIDES = ("item", "user")
Check = Callable[[Interactions], None]  # refuses what a particular model cannot take


def _anything(read: Interactions) -> None:
    pass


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
    feedback: Feedback  # what a row is
    columns: pd.DataFrame  # how each column was read: table, column, kind, features, note
    roles: dict[str, str]  # what the ratings call the user, the item and the response
    time: str | None  # and the time
    timed: bool  # whether the fitted rows have times
    rules: RowRules
    merged: dict[str, list[str]]  # by side, the columns of the ratings that describe it
    pivots: dict[str, list[list[str]]]  # by side, each table's columns of names and of values
    shard: tuple[int, int] | None = None  # its number and their count, if users are split
    spare: Rows | None = None  # as in `Feedback.spare`

    @property
    def users(self) -> pd.Index:
        """The user's own ids, by code."""
        return self.user_ids.index

    @property
    def items(self) -> pd.Index:
        return self.item_ids.index

    @property
    def has_items(self) -> bool:
        """The alternatives of a choice study may have only attributes, and trials conditions."""
        return self.roles["item"] != NO_ITEM

    @property
    def none_item(self) -> int:
        """The code of the option of choosing nothing, or −1."""
        return self.item_ids.code_of.get(NONE_ITEM, -1)

    def __repr__(self) -> str:
        sizes = f"{len(self.users)} users, {len(self.items)} items, {len(self.features)} features"
        return f"<Encoding: {sizes}, {self.feedback.name}>"

    @classmethod
    def fit(
        cls,
        ratings: Table,
        item_features: Tables = None,
        user_features: Tables = None,
        *,
        feedback: str = "auto",
        check: Check = _anything,
        **columns: Any,
    ) -> tuple[Self, Rows]:
        """Learn how to read the tables, and encode the ratings. docs/input.md has the rules.

        The other keywords are the fields of `Columns`.
        """
        if feedback not in ("auto", *FEEDBACK):
            choices = ", ".join(FEEDBACK)
            raise DataError(f"feedback is {feedback!r}; choose auto or one of {choices}")
        asked = Columns.of(**columns)
        kind, frame = FEEDBACK.get(feedback), prepared(ratings, "ratings")
        if kind and kind.in_sets != (asked.choice_set is not None):
            raise DataError("`choice_set=` and `likelihood='logit'` each need the other")
        if asked.choice_set is None:
            refuse_packed(frame, ", and name the impression with `choice_set=`")
            read = judge_interactions(frame, asked, kind)
        else:
            read = judge_offers(frame, asked, item_features is not None)
        check(read)
        if read.roles["item"] == NO_ITEM and item_features is not None:
            raise no_column(frame, "item column", "; `item_features=` need one, named with `item=`")
        frame, tables = read.frame, {}
        for side, given in zip(_SIDES, (item_features, user_features), strict=True):
            as_given = feature_tables(given, side, read.roles[side])
            tables[side] = [pivoted(t, names_and_values(t, asked.kinds)) for t in as_given]
        every = tables["item"] + tables["user"]
        check_kinds(columns.get("kinds") or {}, [frame, *(table.frame for table in every)])

        context, merged = judge_context(read, asked, every)
        found, ids = {}, {}
        for side in _SIDES:
            if merged[side]:
                tables[side].append(merged_table(frame, side, read.roles[side], merged[side]))
            found[side] = judge_tables(tables[side], read.ids(side), asked, read.feedback.trials)
            ids[side] = Ids.of([]).extended([read.ids(side), *(t.ids for t in tables[side])])
        if read.rules.declinable:
            ids["item"] = ids["item"].extended(
                [IdColumn(np.zeros(1, int), [NONE_ITEM], [NONE_ITEM])]
            )
        described = found["item"] + found["user"]
        fields = tuple(field for table in (*described, context) for field in table.entries)

        matrices = Matrices(fields)
        item_matrix, user_matrix = (
            matrices.updated(None, tables[side], ids[side], [t.entries for t in found[side]])
            for side in _SIDES
        )
        rows = _rows(read, ids["user"], ids["item"], matrices.context(frame, context.entries))
        context.entries.clear()  # so that looking for repeats does not hold two copies
        if read.feedback.timed and read.time is not None and frame[read.time].notna().any():
            rows = replace(rows, time=moments(frame, read.time))
        read = replace(read, feedback=read.feedback.settled(rows))
        read = replace(read, rules=replace(read.rules, pause=read.feedback.pause(rows)))
        rows = rows.gathered(read.rules.pause)
        read.feedback.check_repeats(
            rows, read if rows.time is not None else replace(read, time=None)
        )
        rows, spare = read.feedback.without_repeats(rows), read.feedback.spare(rows)
        matrices.warn()

        readings = role_readings(read, rows) + context.readings
        readings += [reading for table in described for reading in table.readings]
        encoding = cls(
            user_ids=ids["user"],
            item_ids=ids["item"],
            fields=fields,
            features=describe(fields),
            item_features=item_matrix,
            user_features=user_matrix,
            titles=titles_of(None, tables["item"], ids["item"], fields),
            feedback=read.feedback,
            columns=pd.DataFrame(readings),
            roles={role: str(column) for role, column in read.roles.items()},
            time=None if read.time is None else str(read.time),
            timed=rows.time is not None,
            rules=read.rules,
            merged={side: list(map(str, merged[side])) for side in _SIDES},
            pivots={s: [list(t.pivoted) for t in tables[s] if t.pivoted] for s in _SIDES},
            spare=spare,
        )
        return encoding, rows

    def sharded(self, number: int, count: int, items: pd.Series) -> Self:
        """With only one shard's users, and with any of `items` that it lacks.

        It refuses other shards' users, instead of taking them as new.
        """
        mine = hashes(self.users.tolist()) % count == number
        frame = prepared(items.astype(object).to_frame("item"), "items")
        ids = self.item_ids.extended([read_ids(frame[frame["item"].map(key_of) != ""], "item")])
        columns = self.columns.copy()
        columns.loc[:1, "note"] = ""  # these counted a sample's rows
        return replace(
            self.with_users(mine),
            item_ids=ids,
            item_features=Matrices(self.fields).updated(self.item_features, [], ids),
            titles=titles_of(self.titles, [], ids, self.fields),
            columns=columns,
            shard=(number, count),
            spare=None,  # which only an update needs
        )

    def _check_shard(self, *columns: IdColumn) -> None:
        if self.shard is None:
            return
        keys = [key for column in columns for key in column.keys]
        strangers = [key for key in keys if key not in self.user_ids.code_of]
        for key, home in zip(strangers, hashes(strangers) % self.shard[1], strict=True):
            if home != self.shard[0]:
                raise DataError(f"the user {key!r} is in shard {home}, and this is {self.shard[0]}")

    def pairs(self, frame: pd.DataFrame) -> Rows:
        """Rows to predict, in order, with none dropped. Context columns are optional."""
        frame = prepared(frame, "pairs")
        if self.feedback.in_sets:
            return self._known(self._offers(frame, answered=False))
        roles = self._ids_of(frame)
        frame = with_item(frame, roles["item"])
        users, items = (read_ids(frame, column) for column in roles.values())
        return self._known(Interactions(frame, roles, users, items, None, IMPLICIT, self.rules))

    def held_out(self, frame: pd.DataFrame) -> Rows:
        """`pairs`, with their responses."""
        every_row = RowRules(notation=self.rules.notation, words=self.rules.words)
        return self._known(self.interactions(prepared(frame, "held-out rows"), every_row))

    def validation(
        self, frame: Table, training: Rows, label: str = "validation", check: Check = _anything
    ) -> Rows:
        """The held-out rows that count, less those that are also among `training`."""
        check(read := self.interactions(prepared(frame, label)))
        rows = self._known(read)
        shared = np.isin(self.feedback.keys(rows), self.feedback.keys(training))
        if shared.sum() <= self.feedback.overlap * len(rows):
            return rows
        told = f"{shared.sum():,} of its {len(rows):,} rows are also training rows"
        warn(read.frame, f"{told}, and are left out of {label}")
        return rows.where(~shared)

    def with_users(self, kept: np.ndarray) -> Self:
        """With only the users whom a mask marks."""
        users = Ids.of(self.users[kept].tolist())
        features, spare = self.user_features[np.flatnonzero(kept)], self.spare
        if spare is not None:
            spare = replace(spare, user=(kept.cumsum() - 1)[spare.user]).where(kept[spare.user])
        return replace(self, user_ids=users, user_features=features, spare=spare)

    def with_spare(self, held: Rows) -> Rows:
        """Some rows that a fit holds, with those that they stand for; and all other `spare`."""
        if self.spare is None:
            return held
        return held.where(~np.isin(held.pairs(), self.spare.pairs())).then(self.spare)

    def add(
        self,
        rows: Table,
        item_features: Tables = None,
        user_features: Tables = None,
        widens: Callable[[Field], bool] | None = None,
        check: Check = _anything,
    ) -> tuple[Self, Rows]:
        """An encoding that also knows the users and items of these tables, and all `rows` encoded.

        Old codes, the features and their scaling stay as they are. A known id's new feature row
        replaces what it had from the fitted table with those columns. The fields that `widens`
        accepts take on their new categories, which moves the codes of later features.
        """
        if rows is None:
            rows = pd.DataFrame(columns=list(dict.fromkeys(self.roles.values())))
        read, matrices = self.interactions(prepared(rows, "rows")), Matrices(self.fields)
        check(read)
        item_tables = self._later_tables(item_features, "item", read, matrices)
        user_tables = self._later_tables(user_features, "user", read, matrices)
        self._check_shard(read.users, *(table.ids for table in user_tables))
        if widens is not None:
            frames = [(table.frame, table.side) for table in (*item_tables, *user_tables)]
            self = self._widened(
                matrices.new_categories([*frames, (read.frame, "context")], widens)
            )
            matrices = Matrices(self.fields, matrices.left_out)
        item_ids = self.item_ids.extended([read.items, *(table.ids for table in item_tables)])
        user_ids = self.user_ids.extended([read.users, *(table.ids for table in user_tables)])
        grown = replace(
            self,
            user_ids=user_ids,
            item_ids=item_ids,
            item_features=matrices.updated(self.item_features, item_tables, item_ids),
            user_features=matrices.updated(self.user_features, user_tables, user_ids),
            titles=titles_of(self.titles, item_tables, item_ids, self.fields),
        )
        encoded = _rows(read, user_ids, item_ids, matrices.context(read.frame))
        matrices.warn()
        encoded = self._timed(encoded, read)
        self.feedback.check_repeats(encoded, replace(read, time=self.time if self.timed else None))
        return grown, encoded

    def _widened(self, new: Mapping[Field, tuple[str, ...]]) -> Self:
        if not new:
            return self
        fields = tuple(replace(f, values=f.values + new.get(f, ())) for f in self.fields)
        features, columns = describe(fields), self.columns.copy()
        wide = replace(self, fields=fields, features=features, columns=columns)
        codes = wide.codes_of(self)
        features.loc[codes, "name"] = self.features["name"].to_numpy()
        for field, values in new.items():
            line = (columns["column"] == field.column) & (columns["features"] == field.width)
            columns.loc[line, "features"] += len(values)

        def moved(old: csr_array) -> csr_array:
            parts = old.data, codes[old.indices], old.indptr
            return csr_array(parts, (old.shape[0], len(features)))

        spare = self.spare and replace(self.spare, context=moved(self.spare.context))
        items, users = moved(self.item_features), moved(self.user_features)
        return replace(wide, item_features=items, user_features=users, spare=spare or None)

    def codes_of(self, earlier: "Encoding") -> np.ndarray:
        """The present code of each feature of an encoding that this one grew from."""
        pairs = list(zip(self.fields, earlier.fields, strict=True))
        shifts = np.cumsum([0, *(now.width - then.width for now, then in pairs)])[:-1]
        return np.arange(len(earlier.features)) + shifts.repeat([f.width for f in earlier.fields])

    def _timed(self, rows: Rows, read: Interactions) -> Rows:
        """By the fitted column of times, or else by one that the fit did not have."""
        frame, column = read.frame, match_column(read.frame, [self.time])
        if self.timed and column is None:
            known = {*map(folded, [*self.columns["column"], *read.roles.values()])}
            new = [name for name in frame if folded(name) not in known]
            column = time_among(frame, new, lambda _: True, f"call the row's {self.time!r}")
        if not self.timed or column is None or not frame[column].notna().any():
            return rows
        return replace(rows, time=moments(frame, column)).gathered(self.rules.pause)

    def _later_tables(
        self, given: Tables, side: str, read: Interactions, matrices: Matrices
    ) -> list[FeatureTable]:
        """`given` in the fitted shapes, after what merged columns say of new ids."""
        tables = feature_tables(given, side, self.roles[side])
        for pair in self.pivots[side]:
            tables = [pivoted(table, pair) for table in tables]
        for table in tables:
            known = {*map(folded, [*self.columns["column"], table.id_column, table.title_column()])}
            matrices.left_out += [f"column {c!r}" for c in table.frame if folded(c) not in known]
        if columns := self._merged(read.frame, side):
            ids = self.item_ids if side == "item" else self.user_ids
            if (new := ids.codes(read.ids(side)) < 0).any():
                tables.insert(0, merged_table(read.frame[new], side, read.roles[side], columns))
        return tables

    def interactions(self, frame: pd.DataFrame, rules: RowRules | None = None) -> Interactions:
        """The rows of a later table that count, by default under the rules of the fit."""
        if self.feedback.in_sets:
            return self._offers(below_headers(frame), answered=True, fitting=rules is None)
        if rules is None:
            frame = one_row_each(below_headers(frame), self.roles["user"], self.roles["item"])
        roles = self._ids_of(frame)
        if self.feedback.responds:
            roles["response"] = self.column(frame, "response")
        elif "response" in self.roles:
            roles["response"] = match_column(frame, [self.roles["response"]])
        return read_interactions(frame, roles, self.feedback, rules or self.rules)

    def _offers(self, frame: pd.DataFrame, answered: bool, fitting: bool = False) -> Interactions:
        """A study has no worth for a level that it never offered, so it refuses one."""
        frame = self.alternatives(frame, answered)
        roles = self._ids_of(frame)
        if answered:
            roles["response"] = self.column(frame, "response")
        rules = replace(self.rules, skip_missing=answered and self.rules.skip_missing)
        read = read_offers(frame, roles, rules, fitting)
        for field in self.fields[: len(self.fields) - self.rules.declinable]:
            if field.side != "context" or not len(frame):
                continue
            if (column := match_column(frame, [field.column])) is None:  # it is not average
                raise no_column(frame, f"column of the attribute {field.column!r}")
            if not self.has_items and (unknown := entries(field, read.frame, column).unknown):
                rows = read.frame[column].map(key_of).str.contains(unknown[0], regex=False)
                known = ", ".join([*field.values[:8], *["..."] * (field.width > 8)])
                advice = f"the model knows only {known}" if known else "that is no number"
                refuse(read.frame, column, rows, "is {}, and ", advice)
        return read

    def alternatives(self, frame: pd.DataFrame, answered: bool = False) -> pd.DataFrame:
        """A later table of choice sets, with a row for each alternative."""
        roles = ["user", "set", *["response"] * answered]
        return as_long(frame, {role: self.column(frame, role) for role in roles}, self.rules)

    def _ids_of(self, frame: pd.DataFrame) -> dict[str, Any]:
        """The columns of the user, the item and any choice set."""
        fitted = {role: name for role, name in self.roles.items() if role != "response"}
        return {r: name if name == NO_ITEM else self.column(frame, r) for r, name in fitted.items()}

    def _known(self, read: Interactions) -> Rows:
        self._check_shard(read.users)
        matrices = Matrices(self.fields)
        rows = _rows(read, self.user_ids, self.item_ids, matrices.context(read.frame))
        for side in _SIDES:
            if (columns := self._merged(read.frame, side)) and (getattr(rows, side) < 0).any():
                matrices.left_out += [f"{c} of a new {side} (fold it in first)" for c in columns]
        matrices.warn()
        return self._timed(rows, read)

    def _merged(self, frame: pd.DataFrame, side: str) -> list[Any]:
        found = (match_column(frame, [name]) for name in self.merged[side])
        return [column for column in found if column is not None]

    def context_row(self, values: Mapping[str, object]) -> csr_array:
        """(1, features): the context in which to score, by column."""
        if not isinstance(values, Mapping | pd.Series):
            raise DataError("context: give a value for each column, as in {'weekend': True}")
        known = [field.column for field in self.fields if field.side == "context"]
        for column in dict(values):
            if folded(column) not in map(folded, known):
                has = f"its context columns are {', '.join(known)}" if known else "it has none"
                raise DataError(f"context: the model has no context column {column!r}; {has}")
        cells = {column: pd.Series([value]) for column, value in values.items()}
        return self.contexts(prepared(pd.DataFrame(cells, index=[0]), "context"))

    def contexts(self, frame: pd.DataFrame) -> csr_array:
        """(rows, features)"""
        matrices = Matrices(self.fields)
        rows = matrices.context(frame)
        matrices.warn()
        return rows

    def user_codes(self, ids: Iterable[Any]) -> np.ndarray:
        """The code of each id, -1 for an unknown one."""
        return _codes(self.user_ids, ids, "user", self._check_shard)

    def item_codes(self, ids: Iterable[Any]) -> np.ndarray:
        return _codes(self.item_ids, ids, "item")

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Everything, as a dict that JSON can hold and numeric arrays."""
        meta = {
            "users": self.users.tolist(),
            "items": self.items.tolist(),
            "fields": [_stored(field) for field in self.fields],
            "names": self.features["name"].tolist(),
            "titles": None if self.titles is None else self.titles.tolist(),
            "feedback": self.feedback.name,
            "columns": self.columns.to_dict("list"),
            "roles": dict(self.roles),
            "time": self.time,
            "timed": self.timed,
            "rules": _stored(self.rules),
            "merged": self.merged,
            "pivots": self.pivots,
            "shard": self.shard,
        }
        matrices, arrays = {name: getattr(self, name) for name in _MATRICES}, {}
        if self.spare:
            matrices["spare"] = self.spare.context
            arrays = {f"spare_{n}": x for n in _SPARE if (x := getattr(self.spare, n)) is not None}
        arrays |= {f"{n}_{part}": getattr(x, part) for n, x in matrices.items() for part in _CSR}
        return meta, arrays

    @classmethod
    def from_state(cls, meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        fields = tuple(Field(**_restored(field)) for field in meta["fields"])
        # Names are stored, so that a saved model keeps them if the rules for naming change.
        features = describe(fields).assign(name=pd.Series(meta["names"], dtype=str))

        def matrix(name: str, rows: Sized) -> csr_array:
            parts = tuple(arrays[f"{name}_{part}"] for part in _CSR)
            found = csr_array(parts, shape=(len(rows), len(features)), copy=True)
            found.check_format()
            return found

        spare = None
        if "spare_user" in arrays:
            user, item, time, weight = (arrays.get(f"spare_{name}") for name in _SPARE)
            assert user is not None and item is not None
            spare = Rows(user, item, None, matrix("spare", user), time, weight)
        return cls(
            user_ids=Ids.of(meta["users"]),
            item_ids=Ids.of(meta["items"]),
            fields=fields,
            features=features,
            titles=None if meta["titles"] is None else pd.Series(meta["titles"], dtype=object),
            feedback=FEEDBACK[meta["feedback"]],
            columns=pd.DataFrame(meta["columns"])[list(Reading._fields)],
            roles=dict(meta["roles"]),
            time=meta["time"],
            timed=meta["timed"],
            rules=RowRules(**_restored(meta["rules"])),
            merged=meta["merged"],
            pivots=meta["pivots"],
            shard=tuple(meta["shard"]) if meta["shard"] else None,
            item_features=matrix("item_features", meta["items"]),
            user_features=matrix("user_features", meta["users"]),
            spare=spare,
        )

    def column(self, frame: pd.DataFrame, role: str) -> Any:
        """The column of `frame` that holds the user, the item or the response."""
        others = {folded(field.column) for field in self.fields if field.side == "context"}
        others |= {folded(column) for column in self.roles.values()}
        usual = (name for name in NAMES.get(role, ()) if name not in others)
        column = match_column(frame, (self.roles[role], *usual))
        if column is None:
            raise no_column(frame, f"{role} column", f"; call it {self.roles[role]!r}")
        return column


def _codes(
    known: Ids, ids: Any, side: str, check: Callable[[IdColumn], None] | None = None
) -> np.ndarray:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    typed = isinstance(ids, np.ndarray | pd.Series | pd.Index)
    if typed and len(ids) == 1:  # a service asks for one known user at a time
        (one,) = ids.tolist()
        if type(one) in (int, str) and str(one) in known.code_of:
            return np.array([known.code_of[str(one)]])
    column = pd.Series(ids) if typed else pd.Series(list(ids), dtype=object)
    frame = prepared(column.reset_index(drop=True).to_frame(side), f"{side}s")
    read = read_ids(frame, side)
    if check:
        check(read)
    return known.codes(read)


def _stored(value: Field | RowRules) -> dict[str, Any]:
    return {key: list(part) if type(part) is tuple else part for key, part in asdict(value).items()}


def _restored(stored: Mapping[str, Any]) -> dict[str, Any]:
    parts = {key: tuple(part) if type(part) is list else part for key, part in stored.items()}
    return parts | {"notation": Notation(**stored.get("notation", {}))}


def _rows(read: Interactions, users: Ids, items: Ids, context: csr_array) -> Rows:
    codes = users.codes(read.users), items.codes(read.items)
    rows = Rows(*codes, read.response, context, weight=read.weight)
    return read.offers.arranged(rows, items.code_of.get(NONE_ITEM, -1)) if read.offers else rows

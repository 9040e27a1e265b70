"""Each user's best items."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.data.cells.values import key_of
from bpfis.data.columns import match_column
from bpfis.data.errors import DataError, check_count
from bpfis.data.tables.frames import is_frame, prepared
from bpfis.fitting.fit import Fit, listed
from bpfis.inference.scoring import top
from bpfis.model.sparse.matrix import Sparse
from bpfis.serving.headlines import headlines
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.queries import Context, has_rows, in_context

Items: TypeAlias = Iterable[Any] | pd.DataFrame | None


def recommend(
    fit: Fit,
    users: pd.Index,
    k: int = 10,
    candidates: Items = None,
    exclude: Items = None,
    include_seen: bool | str = False,
    context: Context | pd.DataFrame = None,
    draw: int | None = None,
    rank_by: str = "auto",
    reasons: bool = False,
) -> pd.DataFrame:
    """`draw` numbers the draw of the posterior to rank by; None ranks by the mean."""
    check_count("k", k)
    kind = kind_of(fit)
    kind.require_items("recommend")
    if include_seen not in (False, True, "only"):
        raise ValueError(f"include_seen is {include_seen!r}; it must be false, true or 'only'")
    encoding, posterior = fit.encoding, fit.posterior
    user, order = encoding.user_codes(users), kind.order_of(rank_by)
    names = kind.scored.names
    allowed, only = _item_lists(fit, candidates, users, required=True)
    barred, never = _item_lists(fit, exclude, users, required=False)
    items = torch.arange(len(encoding.items), device=fit.device) if allowed is None else allowed
    items = items[items != encoding.none_item]
    place = torch.full((len(encoding.items),), -1, device=fit.device)
    place[items] = torch.arange(len(items), device=fit.device)

    def places(query: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        row = place[item]
        return row[row >= 0], query[row >= 0]

    def entries(lists: Sparse) -> tuple[Tensor, Tensor]:
        return places(lists.rows, lists.columns)

    queries, nothing = in_context(fit, user, user, context), items[:0]
    found = [(nothing, nothing, nothing, *[nothing.double()] * len(names))]
    because: list[str] = []
    for span, scores in kind.chunks(queries, items, draw):
        part = scores.ordering(order)
        positions = torch.arange(span.start, span.stop, device=fit.device)
        if only is not None:
            wanted = entries(only.take(positions))
            part = torch.full_like(part, -torch.inf).index_put_(wanted, part[wanted])
        if never is not None:
            part[entries(never.take(positions))] = -torch.inf
        elif barred is not None:
            part[places(barred, barred)[0]] = -torch.inf
        if not include_seen:
            part[places(*posterior.rows.seen(queries.user[span]))] = -torch.inf
        elif include_seen == "only":
            had = places(*posterior.rows.seen(queries.user[span]))
            part = torch.full_like(part, -torch.inf).index_put_(had, part[had])
        column, row, rank = top(part, min(k, len(items)))
        values = scores.columns(names, (row, column))
        found.append((column + span.start, items[row], rank, *(values[name] for name in names)))
        because += headlines(scores, row, column, order) if reasons else []
    position, item, ranks, score, *rest = (
        torch.cat(part).cpu().numpy() for part in zip(*found, strict=True)
    )
    table = {"user": users[position]}
    if isinstance(context, pd.DataFrame):
        table |= {name: context[name].array[position] for name in context}
    table |= {"item": encoding.items[item], "rank": ranks, "score": score}
    table["known_user"] = has_rows(fit, "user", queries.user)[position]
    if encoding.titles is not None:
        table["title"] = encoding.titles.to_numpy()[item]
    table |= zip(names[1:], rest, strict=True)
    if reasons:
        table["reason"] = because
    return pd.DataFrame(table)


def with_contexts(fit: Fit, users: Any, context: Any) -> tuple[pd.Index, Context | pd.DataFrame]:
    """Whom lists are for; and their context, or a row of it for each.

    Either argument may be a table of users with a context each.
    """
    if not is_frame(users) and not is_frame(context):
        return fit.encoding.users if users is None else listed(users), context
    if users is not None and context is not None:
        raise DataError(
            "give one table of users with their contexts, and no other users or context"
        )
    table = prepared(context if users is None else users, "users")
    ids = fit.encoding.column(table, "user")
    fields = [field.column for field in fit.encoding.fields if field.side == "context"]
    columns = [column for name in fields if (column := match_column(table, [name])) is not None]
    if not columns and table.shape[1] > 1:
        has = (
            f"its context columns are {', '.join(fields)}"
            if fields
            else "it has none, so pass a column of users"
        )
        raise DataError(f"users: the table has none of the model's context columns; {has}")
    return listed(table[ids]), table[columns] if columns else None


def _item_lists(
    fit: Fit, given: Items, users: pd.Index, required: bool
) -> tuple[Tensor | None, Sparse | None]:
    """The distinct items named; and, for a (user, item) table, each of `users`' own list."""
    if given is None:
        return None, None
    encoding, given = fit.encoding, prepared(given, "items") if is_frame(given) else given
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        given = given[encoding.column(given, "item")]
    ids = listed(
        given[encoding.column(given, "item")] if isinstance(given, pd.DataFrame) else given
    )
    item = encoding.item_codes(ids)
    if required and (item < 0).any():
        raise DataError(
            f"candidates: the model does not know the item {ids[item < 0].tolist()[0]!r}; "
            "add it with fold_in(item_features=...)"
        )
    distinct = fit.codes(np.unique(item[item >= 0]))
    if not isinstance(given, pd.DataFrame):
        return distinct, None
    # Unknown users all have code -1, so lists are matched to users by their ids.
    named = pd.DataFrame(
        {"key": given[encoding.column(given, "user")].map(key_of).to_numpy(object)}
    )
    asked = pd.DataFrame({"key": users.map(key_of).to_numpy(object), "position": range(len(users))})
    matched = named.assign(item=item)[item >= 0].merge(asked, on="key")
    position, item_code = (fit.codes(matched[name].to_numpy()) for name in ("position", "item"))
    return distinct, Sparse.from_entries(
        position, item_code, None, (len(users), len(encoding.items))
    )

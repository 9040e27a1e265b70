"""What matters to each user: tables of selections, and explanations."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from bpfis.data.encoding.feedback import NO_ITEM
from bpfis.data.errors import DataError
from bpfis.fitting.fit import Fit
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.queries import Context, has_rows, in_context
from bpfis.serving.reasons import largest_first


def inclusion(
    fit: Fit, users: Any, order: int = 1, features: Iterable[str] | None = None, **sampling: Any
) -> pd.DataFrame:
    """`sampling` are the arguments of `Fit.selections`."""
    fit.require_whole("inclusion")
    orders = (1, *fit.posterior.system.orders)
    if order not in orders:
        raise ValueError(f"order is {order!r}, and this model goes up to {orders[-1]}")
    wanted = None
    if features is not None:
        wanted = fit.feature_codes(features)
    return fit.selections(**sampling).table(fit.known(users), order, wanted)


def pairs_or_none(fit: Fit, users: Any, features: Iterable[str] | None = None) -> pd.DataFrame:
    """`inclusion` for pairs, which has no rows if the model has no pairs."""
    if fit.posterior.system.orders:
        return inclusion(fit, users, 2, features)
    empty = inclusion(fit, users, 1, [])
    return empty.rename(columns={"feature": "feature_a"}).assign(feature_b="", coin=0.0)


def explain(fit: Fit, user: Any, item: Any, context: Context) -> pd.DataFrame:
    if fit.encoding.has_items == (item is None):
        raise DataError(
            "explain needs an item"
            if item is None
            else "this model has no ids of items; give a row's other columns as `context=`"
        )
    item = NO_ITEM if item is None else item
    user_code, item_code = fit.encoding.user_codes(user), fit.encoding.item_codes(item)
    if len(user_code) != 1 or len(item_code) != 1:
        raise DataError("explain takes one user and one item")
    if item_code[0] < 0:
        raise DataError(f"the model does not know the item {item!r}; add it with fold_in")
    rows = in_context(fit, user_code, item_code, context)
    frame = largest_first(kind_of(fit).explained(rows)).drop(columns="row")
    if not fit.encoding.has_items:  # their stand-in is the same for all
        absent = frame["kind"].isin(["item", "user × item"])
        shared = frame["contribution"][absent].sum()
        frame.loc[frame["kind"] == "baseline", "contribution"] += shared
        frame = frame[~absent].reset_index(drop=True)
    frame.attrs["known_user"] = bool(has_rows(fit, "user", rows.user)[0])
    return frame

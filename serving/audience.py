"""An item's best users."""

from typing import Any

import pandas as pd
import torch

from bpfis.data.errors import DataError, check_count
from bpfis.fitting.fit import Fit
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.queries import Context, has_rows


@torch.no_grad()
def audience(fit: Fit, item: Any, k: int | None, context: Context) -> pd.DataFrame:
    kind = kind_of(fit)
    kind.require_items("audience")
    if k is not None:
        check_count("k", k)
    if len(code := fit.codes_of("item", item)) != 1:
        raise DataError("audience takes one item")
    rows, users = fit.posterior.rows, torch.arange(len(fit.encoding.users), device=fit.device)
    met = rows.user[rows.item == code].unique()  # among offers, they may have passed it over
    whose, had = rows.seen(met)
    users = users[~torch.isin(users, met[whose[had == code]])]
    columns = kind.for_audience(users, code, context)
    best = [*columns.values()][-1].argsort(descending=True, stable=True)[:k]
    ids = {"user": fit.encoding.users[users[best].cpu().numpy()]}
    ids["item"] = fit.encoding.items[code.expand(len(best)).cpu().numpy()]
    frame = pd.DataFrame(ids | {"rank": range(1, len(best) + 1)})
    frame = frame.assign(**{name: column[best].cpu().numpy() for name, column in columns.items()})
    return frame.assign(known_user=has_rows(fit, "user", users[best]))

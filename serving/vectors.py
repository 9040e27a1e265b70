"""Vectors whose inner products rank items nearly as `recommend` does, for an index.

Pairs, the history and a mixture of draws are no inner product of a useful size. So each user's
lists are written out as a softmax over all items, and that table is factorised.
"""

import pandas as pd
import torch
from torch import Tensor

from bpfis.data.errors import check_count
from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import top
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.scores import panel

PANEL, PANEL_CELLS, USERS_AT_ONCE = 2000, 1 << 26, 256
# Scores are multiplied by this before the softmax. The higher, the more the top of a list counts.
SHARPNESS = 0.25
JUDGED, TOP, FETCHED = 500, 10, 50


@torch.no_grad()
def vectors(fit: Fit, dimensions: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    check_count("dimensions", dimensions)
    kind_of(fit).require_items("vectors")
    encoding = fit.encoding
    users, items = (
        torch.arange(len(x), device=fit.device) for x in (encoding.users, encoding.items)
    )

    def table(some: Tensor) -> Tensor:
        scores = kind_of(fit).orderings(some, items)
        return torch.nn.functional.normalize((SHARPNESS * scores).softmax(0), dim=0)

    sample = table(panel(fit, min(PANEL, max(PANEL_CELLS // len(items), 2 * dimensions))))
    variance, axes = torch.linalg.eigh((sample.T @ sample).double())
    kept = min(dimensions, int((variance > 1e-6 * variance[-1]).sum()))
    basis = sample @ (axes[:, -kept:] * variance[-kept:].rsqrt()).flip(1).float()
    of_users = torch.cat([table(some).T @ basis for some in users.split(USERS_AT_ONCE)])
    frames = []
    for role, ids, found in (("user", encoding.users, of_users), ("item", encoding.items, basis)):
        names = [f"v{number}" for number in range(kept)]
        frames.append(pd.DataFrame(found.cpu().numpy(), ids.rename(role), names))
    frames[0].attrs = frames[1].attrs = _agreement(fit, of_users, basis)
    return frames[0], frames[1]


def _agreement(fit: Fit, of_users: Tensor, of_items: Tensor) -> dict[str, float]:
    """The share of the exact top tens that inner products put in their top 10, and their top 50."""
    items = torch.arange(len(of_items), device=fit.device)

    def best(users: Tensor, scores: Tensor, k: int) -> Tensor:
        query, seen = fit.posterior.rows.seen(users)
        scores[seen, query] = -torch.inf
        column, row, _ = top(scores, min(k, len(items)))
        return column * len(items) + row

    hits = {TOP: list[Tensor](), FETCHED: list[Tensor]()}
    for users in panel(fit, JUDGED).split(USERS_AT_ONCE):
        exact = best(users, kind_of(fit).orderings(users, items), TOP)
        for k, found in hits.items():
            found.append(torch.isin(exact, best(users, of_items @ of_users[users].T, k)))
    return {f"top_10_in_{k}": float(torch.cat(found).float().mean()) for k, found in hits.items()}

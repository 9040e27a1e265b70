"""Similar items and similar users: those whose scores rise and fall together.

Each item is scored for a panel of users, and each user for a panel of items. That takes in every
part of the model, whichever the system, and describes a cold item as well as any other.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bpfis.data.errors import check_count
from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import CHUNK, top
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.scores import panel

PANEL, PANEL_CELLS, DIMENSIONS = 1000, 1 << 25, 64
# A direction's weight is this power of its size. Below 1, broad tastes drown fine ones less.
WHITENING = 0.5
# A neighbour with n rows has its similarity scaled by sqrt((n + 1) / (n + 1 + DOUBT)).
DOUBT = 2.0
SHARED, TASTES, TASTE_ITEMS = 5, 3, 5


@dataclass(frozen=True, eq=False)
class _Space:
    directions: Tensor  # (users or items, dimensions), of length 1
    trust: Tensor  # (users or items,)
    tastes: np.ndarray | None = None  # (users, features): how drawn each is to their items


@torch.no_grad()
def similar(fit: Fit, role: str, ids: Any, k: int) -> pd.DataFrame:
    """`role` is "item" or "user"."""
    check_count("k", k)
    kind_of(fit).require_items(f"similar_{role}s")
    encoding, codes = fit.encoding, fit.codes_of(role, ids)
    space = fit.once(("space of", role), lambda: _space(fit, role))
    found = []
    for start in range(0, len(codes), size := max(CHUNK // len(space.trust), 1)):
        part = codes[start : start + size]
        cosine = (space.directions @ space.directions[part].T).mul_(space.trust[:, None])
        cosine[part, torch.arange(len(part), device=fit.device)] = -torch.inf
        cosine[cosine <= 0] = -torch.inf
        column, row, rank = top(cosine, min(k, len(cosine)))
        found.append((part[column], row, rank, cosine[row, column].double()))
    own, other, ranks, similarity = (torch.cat(x).cpu().numpy() for x in zip(*found, strict=True))
    names = getattr(encoding, f"{role}s")
    table = {role: names[own], "neighbour": names[other], "rank": ranks, "similarity": similarity}
    if role == "item" and encoding.titles is not None:
        table["title"] = encoding.titles.to_numpy()[other]
    table["shared"] = _shared(fit, getattr(encoding, f"{role}_features"), own, other)
    if space.tastes is not None:
        table["tastes"] = _tastes(fit, space.tastes, own, other)
    return pd.DataFrame(table)


def _space(fit: Fit, role: str) -> _Space:
    counts = {side: fit.row_counts(side)[:-1] for side in ("user", "item")}
    every = torch.arange(len(counts[role]), device=fit.device)
    size, tastes = min(PANEL, max(PANEL_CELLS // len(every), 2 * DIMENSIONS)), None
    if role == "item":
        scores = kind_of(fit).orderings(panel(fit, size), every)
    else:
        popular = counts["item"].argsort(descending=True, stable=True)[:size].sort().values
        scores = kind_of(fit).orderings(every, popular).T
    scale = float(scores.abs().max())
    # What is left is neither an item's popularity nor a user's general level.
    scores -= scores.mean(0)
    scores -= scores.mean(1, keepdim=True)
    if role == "user":
        held = (fit.encoding.item_features[popular.cpu().numpy()] > 0).astype(np.float32)
        items = held.sum(0)
        tastes = scores.cpu().numpy() @ held * ((items >= TASTE_ITEMS) / (items + TASTE_ITEMS))
    variance, axes = torch.linalg.eigh((scores.T @ scores).double())
    variance, axes = variance[-DIMENSIONS:].float(), axes[:, -DIMENSIONS:].float()
    real = variance > scores.numel() * (1e-5 * scale) ** 2  # the rest is rounding
    weights = torch.where(real, variance ** ((WHITENING - 1) / 2), 0)
    directions = torch.nn.functional.normalize(scores @ (axes * weights))
    return _Space(directions, ((counts[role] + 1) / (counts[role] + 1 + DOUBT)).sqrt(), tastes)


def _shared(fit: Fit, matrix: csr_array, own: np.ndarray, other: np.ndarray) -> list[str]:
    """The categories that both have, the rarest first."""
    features = fit.encoding.features
    names = features["name"].to_numpy()
    holders = np.bincount(matrix.indices, minlength=len(features))
    both = csr_array(matrix[own].multiply(matrix[other]).multiply(~features["numeric"].to_numpy()))
    both.eliminate_zeros()
    each = np.split(both.indices, both.indptr[1:])[:-1]
    return [", ".join(names[x[holders[x].argsort(kind="stable")[:SHARED]]]) for x in each]


def _tastes(fit: Fit, tastes: np.ndarray, own: np.ndarray, other: np.ndarray) -> list[str]:
    """The features of the items that both are most drawn to."""
    names, found = fit.encoding.features["name"].to_numpy(), []
    for one, another in zip(own, other, strict=True):
        both = np.minimum(tastes[one], tastes[another])
        best = np.argsort(-both, kind="stable")[:TASTES]
        found.append(", ".join(names[best[both[best] > 0]]))
    return found

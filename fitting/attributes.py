"""For choices among what was offered: which features are attributes, and what they share."""

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array

from bpfis.data.encoding import Encoding, Rows
from bpfis.data.errors import DataError
from bpfis.model.sparse.attributes import Attributes
from bpfis.settings import Settings

RARE = 0.05  # of an even share of the offers


def chosen(encoding: Encoding, rows: Rows, settings: Settings) -> tuple[np.ndarray, ...]:
    """The codes of the features to gate, and of those to leave out; and the mean of each gated one.

    A feature counts by the sets in which it differs between alternatives. An item's needs
    `min_support` rows too. With no items there is no other place for a feature, so all are gated.
    """
    assert rows.choice is not None and settings.max_gated is not None
    x = (encoding.item_features[rows.item] + rows.context).astype(float)
    differs = np.diff(rows.choice, prepend=-1) == 0
    steps = x[np.flatnonzero(differs)] - x[np.flatnonzero(differs) - 1]
    varies, support = abs(steps).sum(0) > 0, (x != 0).sum(0)
    side, codes = encoding.features["side"].to_numpy(), np.arange(len(encoding.features))
    gated = codes[varies & ((side == "context") | (support >= settings.min_support))]
    if not encoding.has_items and not len(gated):
        raise DataError("ratings: the alternatives have no attribute that tells them apart")
    if not encoding.has_items and len(gated) > settings.max_gated:
        widest = encoding.features["field"][gated].mode()[0]
        raise DataError(
            f"ratings: the attributes have {len(gated):,} levels, most of them of {widest}; name a "
            f"column of ids with `item=`, or allow them with `max_gated={len(gated)}`"
        )
    none = codes[-1:] if encoding.rules.declinable else codes[:0]
    ranked = gated[np.argsort(-support[gated], kind="stable")]
    gated = np.union1d(ranked[: max(settings.max_gated, 1)], none)
    gated = gated[np.argsort(side[gated] == "context", kind="stable")]
    offers: csr_array = x[np.flatnonzero(x[:, none].sum(1) == 0)]
    left_out = codes[:0] if encoding.has_items else np.setdiff1d(codes, gated)
    return gated, left_out, offers[:, gated].mean(0).astype(np.float32)


def of(
    encoding: Encoding, gated: np.ndarray, usual: np.ndarray, device: torch.device
) -> Attributes:
    field = np.repeat(np.arange(len(encoding.fields)), [x.width for x in encoding.fields])[gated]
    same = field[:, None] == field
    # Only where every offer has one of the column's levels does a shift of them all cancel.
    whole = np.array([encoding.fields[x].kind == "categorical" for x in field], bool)
    whole &= np.isclose(same @ usual, 1, atol=1e-5) & (same.sum(1) > 1)
    # The worth of a level that was hardly offered, such as a mistyped one, is unknown.
    counted = same * (encoding.has_items | (usual * same.sum(1) >= RARE))
    centring = np.eye(len(gated)) - counted * (whole / counted.sum(1).clip(1))[:, None]
    leader = pd.Series(np.arange(len(gated))).groupby(field).transform("min").to_numpy()
    tables = (torch.tensor(x, dtype=torch.float32, device=device) for x in (centring, usual))
    none = len(gated) - 1 if encoding.rules.declinable else -1
    return Attributes(
        torch.tensor(leader, device=device), next(tables), next(tables), none, encoding.rules.panel
    )

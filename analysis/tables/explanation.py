"""A score, taken apart into terms that add up to it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.tables.selections import Selections
from bpfis.model.sparse.batch import CELLS, ORDER, Batch, make_batch
from bpfis.model.sparse.design import Observations, set_members
from bpfis.model.sparse.matrix import find, take
from bpfis.model.terms.scoring import Values

KINDS = {1: "feature", 2: "pair", 3: "triple"}
DRAWN_ROWS = 60_000  # rows times draws, at once


def explain(selections: Selections, rows: Observations) -> pd.DataFrame:
    """Columns row, term, kind, probability, contribution and population, in the user's units."""
    frames, size = [], max(DRAWN_ROWS // selections.posterior.averaged.members, 1)
    for start in range(0, max(len(rows), 1), size):
        frames.append(_explain(selections, rows.between(start, start + size)))
        frames[-1]["row"] += start
    return pd.concat(frames, ignore_index=True)


@torch.no_grad()
def _explain(selections: Selections, rows: Observations) -> pd.DataFrame:
    posterior, labels = selections.posterior, selections.labels
    batch = make_batch(posterior.design, rows, posterior.system.orders)
    means = posterior.stacked_means(batch.keys)
    # Every explanation has these rows, though some systems have no such term.
    always = dict.fromkeys(("item", "user × item"), torch.zeros(len(rows), 1))
    parts = always | posterior.system.parts(batch, means)
    if posterior.design.attributes:  # what all of a user's offers have in common changes no choice
        unused = () if "item" in posterior.system.weights else ("item", "user × item")
        parts = {name: x for name, x in parts.items() if name not in ("baseline", *unused)}
    # The part of a feature's or a set's contribution that every user gets.
    ungated = tuple(
        t for t in posterior.system.terms if all(x.order and not x.gated for x in t.left)
    )
    shared = replace(posterior.system, terms=ungated, network=None).parts(batch, means)
    chances, frames = _probabilities(selections, batch, means), []
    for name, of_members in parts.items():
        amount = of_members.mean(1)
        if name in CELLS.values():
            order, entries = ORDER[name], batch.entries(name)
            members = set_members(batch.keys[name][entries.columns], batch.features, order)
            names = [" × ".join(one) for one in labels.features[members.T.cpu().numpy()]]
            chance = take(chances[order], entries.columns) if chances else None
            of_all = shared[name].mean(1) if name in shared else 0 * amount
            frames.append(_frame(KINDS[order], entries.rows, names, amount, chance))
            frames[-1]["population"] = of_all.double().cpu().numpy()
            frames[-1] = frames[-1][entries.weights.cpu().numpy() != 0]  # as a context has, alone
        elif name in batch.sums:
            entries = batch.entries(name)
            names = labels.sides[batch.keys["sides"][entries.columns].cpu().numpy()]
            frames.append(_frame("feature", entries.rows, names, amount))
        else:
            frames.append(_frame(name, torch.arange(len(rows)), name, amount))
    frame = pd.concat(frames, ignore_index=True)
    frame[["contribution", "population"]] *= labels.spread
    frame.loc[frame["kind"] == "baseline", "contribution"] += labels.centre
    return frame


def _frame(
    kind: str, row: Tensor, names: object, amount: Tensor, chance: Tensor | None = None
) -> pd.DataFrame:
    columns = {"row": row.long().cpu().numpy(), "term": names, "kind": kind}
    columns["probability"] = np.nan if chance is None else chance.double().cpu().numpy()
    columns["contribution"] = amount.double().cpu().numpy()
    return pd.DataFrame(columns).astype({"term": object, "kind": object})


def _probabilities(selections: Selections, batch: Batch, means: Values) -> dict[int, Tensor]:
    """By order, for each of the batch's cells: the probability that `inclusion` gives.

    An unknown user has the prior's, and a set that a user never met follows its features.
    """
    system, users = selections.posterior.system, batch.keys["users"]
    if not system.selects:
        return {}
    known = users[users >= 0]
    mean = {name: value.mean(1) for name, value in means.items()}

    def sampled(order: int, otherwise: Tensor) -> Tensor:
        if selections.source != "gibbs" or not len(known):
            return otherwise
        table = selections.columns(known, order)
        place, found = find(table["key"], batch.keys[CELLS[order]])
        return otherwise.masked_scatter(found, table["probability"][place[found]])

    scope = system.scope(batch, mean | {"gate": sampled(1, mean["gate"])})
    return {order: sampled(order, scope.selection(order)) for order in batch.cells}

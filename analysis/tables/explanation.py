"""A score, taken apart into terms that add up to it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.tables.selections import Selections
from bpfis.inference.guide import find
from bpfis.model.batch import Batch, make_batch
from bpfis.model.design import Observations, set_members
from bpfis.model.interactions import Neural
from bpfis.model.matrix import Sparse, take
from bpfis.model.scores import Values, row_scores, side_vectors, term_gates, term_weights
from bpfis.model.story import Model
from bpfis.model.structure import OWNED_SPACES

HISTORY_TERMS = 5
KINDS = {1: "feature", 2: "pair", 3: "triple"}


class Part(NamedTuple):
    kind: str
    row: Tensor
    names: np.ndarray | str
    probability: Tensor | None = None


def explain(selections: Selections, rows: Observations) -> pd.DataFrame:
    """Columns row, term, kind, probability and contribution, largest first within a row."""
    posterior, labels = selections.posterior, selections.labels
    batch = make_batch(posterior.design, rows, posterior.structure.orders)
    with torch.no_grad():
        of_members = [
            list(_contributions(member.model, batch, values))
            for member, values in posterior.means(batch.keys)
        ]
    contributions = [torch.stack(same).mean(0) for same in zip(*of_members, strict=True)]
    parts = list(zip(_parts(selections, batch, rows), contributions, strict=True))
    frames = [_frame(part, contribution) for part, contribution in parts]
    frame = pd.concat([*frames, *_history(selections, rows)], ignore_index=True)
    frame["contribution"] *= labels.spread
    baseline = frame["kind"] == "baseline"
    frame.loc[baseline, "contribution"] += labels.centre
    order = np.lexsort((-frame["contribution"].abs(), ~baseline, frame["row"]))
    return frame.iloc[order].reset_index(drop=True)


def _frame(part: Part, contribution: Tensor) -> pd.DataFrame:
    chance = np.nan if part.probability is None else part.probability.double().cpu().numpy()
    columns = {"row": part.row.cpu().numpy(), "term": part.names, "kind": part.kind}
    amounts = {"probability": chance, "contribution": contribution.double().cpu().numpy()}
    return pd.DataFrame(columns | amounts).astype({"term": object, "kind": object})


def _side_entries(batch: Batch) -> tuple[Sparse, Sparse]:
    """(rows, side features): the item's, and the user's or the context's."""
    return (
        batch.item_side.take(batch.item.columns.long()),
        batch.query_side.take(batch.query.columns.long()),
    )


def _contributions(model: Model, batch: Batch, values: Values) -> Iterator[Tensor]:
    """The amounts of `_parts`, in the same order."""
    structure, cells = model.structure, batch.cells
    user, item = side_vectors(batch, values)
    user, item = batch.query @ user, batch.item @ item
    own_user = batch.query @ (batch.query_user @ values["user"])
    own_item = batch.item @ values["item"] if "item" in values else torch.zeros_like(item)
    # Only a plain or neural FM adds up its pairs. Another network's are left to its own term.
    adds = float(model.network is None or isinstance(model.network, Neural))

    def against(vectors: Tensor, anchor: Tensor) -> Tensor:
        return vectors[:, 0] + adds * (vectors[:, 1:] * anchor[:, 1:]).sum(1)

    amounts = [values["offset"].expand(len(cells)), own_user[:, 0], own_item[:, 0]]
    amounts.append(against(own_user, own_item) - own_user[:, 0])
    for sides, anchor in zip(_side_entries(batch), (user, own_item), strict=True):
        vectors = take(values["side"], sides.columns)
        amounts.append(sides.weights * against(vectors, take(anchor, sides.rows)))
    feature = take(batch.cell_feature.columns, cells.columns)
    effect = against(take(values["feature"], feature), take(user + item, cells.rows))
    if "gate" in values:
        effect = effect * take(values["gate"], cells.columns)
    for site, index in (("population", feature), ("own_weight", cells.columns)):
        if site in values:
            effect = effect + take(values[site][:, 0], index)
    amounts.append(effect * cells.weights)
    for order, terms in batch.terms.items():
        effect = (
            adds * term_weights(batch, values, order) * term_gates(structure, batch, values, order)
        )
        amounts.append(take(effect, terms.entries.columns) * terms.entries.weights)
    yield from amounts
    if model.network is not None:
        rest = row_scores(structure, batch, values, model.network) - sum(amounts[:4])
        matrices = [
            *_side_entries(batch),
            cells,
            *(terms.entries for terms in batch.terms.values()),
        ]
        for matrix, amount in zip(matrices, amounts[4:], strict=True):
            rest.index_add_(0, matrix.rows, -amount)
        yield rest


def _parts(selections: Selections, batch: Batch, rows: Observations) -> Iterator[Part]:
    posterior, labels = selections.posterior, selections.labels
    every = torch.arange(len(rows), device=rows.user.device)
    for kind in ("baseline", "user", "item", "user × item"):
        yield Part(kind, every, kind)
    for sides in _side_entries(batch):
        yield Part(
            "feature", sides.rows, labels.sides[batch.keys["side"][sides.columns].cpu().numpy()]
        )

    size, chances = max(posterior.design.features, 1), _probabilities(selections, batch)
    for order, space in zip((1, *batch.terms), OWNED_SPACES, strict=False):
        entries = batch.cells if order == 1 else batch.terms[order].entries
        members = set_members(batch.keys[space][entries.columns], size, order).T.cpu().numpy()
        names = np.array([" × ".join(names) for names in labels.features[members]], object)
        chance = take(chances[order], entries.columns) if chances else None
        yield Part(KINDS[order], entries.rows, names, chance)
    if posterior.members[0].model.network is not None:
        yield Part("network", every, "network")


def _probabilities(selections: Selections, batch: Batch) -> dict[int, Tensor]:
    """By order, for each of the batch's cells or terms: the probability that `inclusion` gives.

    An unknown user has the prior's, and a set that a user never met follows its parents.
    """
    posterior, users = selections.posterior, batch.keys["user"]
    if not posterior.structure.selects:
        return {}
    known, each = users[users >= 0], [values for _, values in posterior.means(batch.keys)]
    means = {name: torch.stack([values[name] for values in each]).mean(0) for name in each[0]}

    def sampled(order: int, otherwise: Tensor) -> Tensor:
        if selections.source != "gibbs" or not len(known):
            return otherwise
        table = selections.columns(known, order)
        place, found = find(table["key"], batch.keys[OWNED_SPACES[order - 1]])
        return otherwise.masked_scatter(found, table["probability"][place[found]])

    means["gate"] = sampled(1, means["gate"])
    return {1: means["gate"]} | {
        order: sampled(order, torch.as_tensor(term_gates(posterior.structure, batch, means, order)))
        for order in batch.terms
    }


def _history(selections: Selections, rows: Observations) -> Iterator[pd.DataFrame]:
    """The chosen items that count most towards each row, and then the rest together."""
    posterior, history = selections.posterior, selections.posterior.history
    if history is None or not history.strength:
        return
    row, item, amount = history.terms(rows, posterior.seen)
    names = "chose " + selections.labels.titles[item.cpu().numpy()]
    frame = _frame(Part("history", row, names), amount)
    size = frame["contribution"].abs()
    small = size.groupby(frame["row"]).rank(method="first", ascending=False) > HISTORY_TERMS
    yield frame[~small]
    rest = frame[small].groupby("row", as_index=False)["contribution"].sum()
    yield rest.assign(term="other choices", kind="history", probability=np.nan)

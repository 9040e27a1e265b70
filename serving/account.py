"""Scores taken apart for a reader, into parts that each mean what their name says.

The model's terms share what everyone thinks of an item among its bias, its features' weights and
its vector, so none of them is the item's appeal: a well-loved film can have a negative bias. Here
those terms give way to what the scores themselves say.
"""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.tables.explanation import KINDS
from bpfis.fitting.fit import Fit
from bpfis.inference.scoring import Catalogue
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import spaced
from bpfis.serving.queries import in_context
from bpfis.serving.scores import panel

PANEL, REFERENCE = 200, 500  # users who stand for all, and rows whose items do
NAMED_ITEMS = 8  # of the user's, for one score


def regrouped(
    fit: Fit, rows: Observations, terms: pd.DataFrame, features: pd.DataFrame
) -> pd.DataFrame:
    """Columns row, term, kind, probability and contribution, which add up as the model's `terms`.

    | Kind | Contribution |
    |---|---|
    | baseline | The average user's score for the average item |
    | item | Their score for this item, less that |
    | user | This user's score for the average item, less that, and less their own tastes |
    | feature, pair, triple | What the user's own taste for it adds |
    | user × item | The rest of the model's terms |

    `features` is the table of `inclusion` for the users of `rows`.
    """
    own = terms[terms["kind"].isin(KINDS.values()) & terms["population"].notna()]
    own = own.assign(contribution=own["contribution"] - own["population"])
    own = own.drop(columns="population")
    if not fit.tables_follow_scores:
        own = own.assign(probability=np.nan)

    everyone, reference = panel(fit, PANEL), spaced(fit.posterior.rows.item, REFERENCE)
    average = _scores(fit, everyone, reference).mean()
    (items, item), (users, user) = (
        np.unique(codes.cpu().numpy(), return_inverse=True) for codes in (rows.item, rows.user)
    )
    appeal = _scores(fit, everyone, fit.codes(items)).mean(1) - average
    level = _scores(fit, fit.codes(users), reference).mean(0) - average
    level -= _tastes_in(fit, reference, features)[users]
    parts = {"baseline": np.full(len(rows), average), "item": appeal[item], "user": level[user]}
    whole, named = (np.bincount(x["row"], x["contribution"], len(rows)) for x in (terms, own))
    parts["user × item"] = whole - named - sum(parts.values())
    general = (
        pd.DataFrame({"row": range(len(rows)), "term": kind, "kind": kind, "contribution": amount})
        for kind, amount in parts.items()
    )
    return pd.concat([*general, own], ignore_index=True)


def _scores(fit: Fit, users: Tensor, items: Tensor) -> np.ndarray:
    """(items, users): the sum of the model's terms, in the response's units."""
    distinct, place = items.unique(return_inverse=True)
    queries = in_context(fit, users.cpu().numpy(), users.cpu().numpy(), None)
    raw = torch.cat([part for _, part in Catalogue(fit.posterior, distinct).chunks(queries)], 1)
    return raw[place].double().cpu().numpy() * fit.labels.spread + fit.labels.centre


def _tastes_in(fit: Fit, items: Tensor, features: pd.DataFrame) -> np.ndarray:
    """(users,): what each one's own tastes for features add to the mean score of `items`."""
    design = fit.posterior.design
    held = design.item_gated.take(items)
    mean = np.bincount(held.columns.cpu(), held.weights.cpu(), design.features) / len(items)
    feature = pd.Index(fit.labels.features).get_indexer(features["feature"])
    amount = features["probability"] * features["effect"] * mean[feature]
    user = fit.encoding.users.get_indexer(features["user"])
    return np.bincount(user, amount, design.users) * fit.posterior.system.selects

"""Data drawn from the literal model, with the truth beside it."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from bpfis.analysis.tables.selections import NAMES
from bpfis.isolation import isolated
from bpfis.model.heredity import Heredity
from bpfis.model.literal import Story, literal_model
from bpfis.model.process import own_pyro
from bpfis.model.rng import seeded
from bpfis.settings import Settings

MAX_CELLS = 200_000_000


@dataclass(frozen=True, eq=False)
class Planted:
    ratings: pd.DataFrame  # user, item, rating
    items: pd.DataFrame  # item, features
    story: Story
    sites: dict[str, Tensor]  # the value of every site of the literal model

    def truth(self, order: int = 1) -> pd.DataFrame:
        """For each user and feature, pair or triple: whether it is `selected`; its `weight`."""
        prefix = ("", "pair_", "triple_")[order - 1]
        selected, weight = self.sites[f"{prefix}selected"], self.sites[f"{prefix}weight"]
        sets = np.array(list(combinations(feature_names(len(self.sites["embedding"])), order)))
        frame = pd.DataFrame(np.tile(sets, (self.story.users, 1)), columns=NAMES[order])
        frame.insert(0, "user", np.arange(self.story.users).repeat(len(sets)))
        return frame.assign(
            selected=selected.flatten().bool().numpy(),
            weight=weight.expand_as(selected).flatten().numpy(),
        )


def feature_names(features: int) -> list[str]:
    return [f"f{number:0{len(str(features - 1))}}" for number in range(features)]


def plant(
    users: int = 500,
    rows: int = 100,
    items: int = 1000,
    features: int = 30,
    per_item: float = 5,
    *,
    heredity: str | Heredity = "weak",
    seed: int = 0,
    **story: Any,
) -> Planted:
    """Give each user `rows` distinct items, and draw their ratings from the literal model.

    An item has `per_item` features on average. Other keywords are fields of `Story`.
    """
    told = Story(users, items, heredity=Settings(heredity=heredity).rule, **story)
    if told.slab == "attendance" or told.likelihood == "logit":
        raise ValueError("plant draws no choice sets; call literal_model with a design of them")
    if not 0 < rows <= items or not 0 < per_item <= features:
        raise ValueError("rows must be from 1 to items, and per_item above 0 and up to features")
    if users * rows * features**told.order / (2, 6)[told.order - 2] > MAX_CELLS:
        raise ValueError("the literal model is dense: plant fewer users, rows or features")
    random = np.random.default_rng(seed)
    x = random.random((items, features)) < per_item / features
    user = np.arange(users).repeat(rows)
    item = np.concatenate([random.choice(items, rows, replace=False) for _ in range(users)])
    with isolated(), seeded(seed), own_pyro():
        arguments = (torch.tensor(user), torch.tensor(item), torch.tensor(x[item]).float())
        trace = poutine.trace(literal_model).get_trace(told, *arguments)
    sites: dict[str, Any] = {
        name: site["value"]
        for name, site in poutine.util.prune_subsample_sites(trace).nodes.items()
        if site["type"] == "sample"
    }
    names = np.array(feature_names(features))
    ratings, response = pd.DataFrame({"user": user, "item": item}), sites["rating"].double().numpy()
    return Planted(
        # Under the softmax a user's items were those on offer, and the rows are those chosen.
        ratings[response.sum(0) > 0] if response.ndim > 1 else ratings.assign(rating=response),
        pd.DataFrame({"item": range(items), "features": [names[row].tolist() for row in x]}),
        told,
        sites,
    )

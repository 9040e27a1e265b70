"""One small planted world, told as ratings, as stars, as clicks and as implicit feedback."""

import warnings
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch

import bpfis

QUICK = {"k": 4, "epochs": 3, "sweeps": 12, "min_support": 5, "progress": False, "device": "cpu"}
# For tests that set `sweeps` too low to converge, since they are of something else.
SHORT_CHAINS = pytest.mark.filterwarnings("ignore:The (sampler's|exported) chains disagree")


@dataclass(frozen=True)
class World:
    train: pd.DataFrame
    test: pd.DataFrame
    items: pd.DataFrame
    users: pd.DataFrame
    newcomer: pd.DataFrame  # rows of a user who is in no other table


@cache
def world(feedback="ratings"):
    """Each user likes or dislikes one of two features, and there is a taste that all share."""
    if feedback == "stars":
        told = world()
        parts = {name: getattr(told, name) for name in ("train", "test", "newcomer")}
        stars = {
            n: x.assign(rating=(x["rating"] / 2 + 1.5).round().clip(1, 5)) for n, x in parts.items()
        }
        return replace(told, **stars)
    random = np.random.default_rng(0)
    users, items, names = 25, 80, np.array(["war", "love", "song", "dogs", "space"])
    has = random.random((items, len(names))) < 0.4
    has[0] = True
    taste = np.tile([0.0, 0.0, 2.0, -1.5, 0.0], (users, 1))
    taste[np.arange(users), np.arange(users) % 2] = random.choice([-2.0, 2.0], users)
    bias = random.normal(0, 0.5, users)
    taste[-1, 0], bias[-1] = 3.0, 1.5
    score = taste @ has.T + bias[:, None]
    rated = feedback != "implicit"
    keen = random.gumbel(size=score.shape) + (0 if rated else score)
    item = np.argsort(-keen)[:, : 50 if rated else 20]
    user = np.arange(users).repeat(item.shape[1])
    rows = pd.DataFrame({"user": user, "item": item.ravel()})
    if feedback == "ratings":
        rows["rating"] = 3 + score[user, item.ravel()] + random.normal(0, 0.5, len(rows))
    elif feedback == "clicks":
        rows["click"] = (score[user, item.ravel()] + random.logistic(size=len(rows)) > 0) * 1
    rows = rows.sample(frac=1, random_state=0)
    new = rows["user"] == users - 1
    held = rows.groupby("user").cumcount() % 5 == 0
    return World(
        rows[~new & ~held],
        rows[~new & held],
        pd.DataFrame({"item": range(items), "tags": [names[row].tolist() for row in has]}),
        pd.DataFrame({"user": range(users - 1), "town": ["Oslo", "Lima"] * (users // 2)}),
        rows[new],
    )


def fit(feedback="ratings", **settings):
    """Not every system has a use for the quick settings."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The setting .(k|min_support|sweeps)=. has no effect")
        return _fit(feedback, settings)


def _fit(feedback, settings):
    told = world(feedback)
    users = told.users if "segments" in settings else None
    return bpfis.Recommender(**QUICK | settings).fit(told.train, told.items, users)


# For tests that only read the model.
shared_fit = cache(fit)


class Pooled(bpfis.Interaction):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(QUICK["k"]))

    def forward(self, pooled):
        return pooled @ self.weight


class PerPair(Pooled):
    def pair(self, product):
        return product.tanh()


class Counts(bpfis.Likelihood):
    """Negative binomial, with a dispersion to learn."""

    points: ClassVar = {"log_shape": 2.0}

    def distribution(self, score, log_shape):
        return dist.NegativeBinomial(log_shape.exp(), logits=score - log_shape)


class Heavy(bpfis.Slab):
    def __init__(self, df=4.0):
        self.df = df

    def distribution(self, loc, scale):
        return dist.StudentT(self.df, loc, scale * (1 - 2 / self.df) ** 0.5)

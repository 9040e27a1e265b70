"""From a fit, to ArviZ, to a heredity, a network, a likelihood and a slab of your own.

The data is planted, so it needs no download and the right answer is known: a pair counts for a
user as soon as either of its features does.
"""

import arviz as az
import pyro.distributions as dist
import torch
from pyro.infer import Predictive

import bpfis
from bpfis.data.splits import random_split

either = bpfis.Heredity(none="off", some="on", all="on")
sizes = {"users": 150, "items": 300, "features": 8}
story = {"slab": "personal", "heredity": either, "pi1": 0.5, "pair_rate": 1, "pair_scale": 1.5}
planted = bpfis.plant(**sizes, per_item=3, **story)
split = random_split(planted.ratings, seed=0)
settings = {"k": 4, "epochs": 40, "progress": False}

# 1. Fit with the paper's prior, and see what matters to one user.
model = bpfis.Recommender(heredity="weak", **settings).fit(split.train, planted.items)
print(model.discoveries(0).round(2).to_string(index=False))

# 2. Check that user's chains in ArviZ.
chains = model.to_arviz([0], draws=100)
print(az.summary(chains, var_names=["effect"]))

# 3. Set a prior of your own against it on held-out rows.
found = bpfis.compare(
    split.train, split.held_out, planted.items, heredity=["weak", either], **settings
)
print(found.table[["prior", "log_density", "difference", "standard_error"]].to_string(index=False))
print(found.verdict)


# 4. Run your own network under the selection layer.
class Saturating(bpfis.Interaction):
    """The sum of a row's selected pairs, with diminishing returns."""

    def __init__(self) -> None:
        super().__init__()
        self.log_limit = torch.nn.Parameter(torch.ones(()))

    def forward(self, pooled: torch.Tensor) -> torch.Tensor:
        limit = self.log_limit.exp()
        return limit * torch.tanh(pooled.sum(-1) / limit)


# A network pools embeddings that users share, so this data is planted with those.
planted = bpfis.plant(**sizes, per_item=3, pair_scale=1.5)
split = random_split(planted.ratings, seed=0)
own = bpfis.Recommender(interaction=Saturating(), **settings).fit(split.train, planted.items)
error = own.predict(split.test)["mean"] - split.test["rating"]
print(f"RMSE with Saturating: {(error**2).mean() ** 0.5:.3f}, of {split.test['rating'].std():.3f}")


# 5. Model counts with a likelihood of your own.
class Poisson(bpfis.Likelihood):
    """The score is the log of the expected count."""

    def distribution(self, score: torch.Tensor) -> dist.Poisson:
        return dist.Poisson(score.clamp(max=20).exp())


# 6. Let a few tastes be far larger than the rest, with a slab of your own.
class StudentT(bpfis.Slab):
    """Heavy tails, at the scale that the fit learns."""

    def __init__(self, df: float = 4.0) -> None:
        self.df = df

    def distribution(self, loc: torch.Tensor, scale: torch.Tensor) -> dist.StudentT:
        return dist.StudentT(self.df, loc, scale * ((self.df - 2) / self.df) ** 0.5)


story = {"slab": "personal", "pi1": 0.3, "weight_scale": 0.6, "pair_scale": 0.5}
plays = bpfis.plant(**sizes, per_item=2, likelihood=Poisson(), **story)
counts = bpfis.Recommender(likelihood=Poisson(), slab=StudentT(), **settings)
counts.fit(plays.ratings, plays.items)
print(counts.predict(plays.ratings.head(3)).round(2).to_string(index=False))
claims = counts.discoveries(range(50)).merge(plays.truth())
print(f"{claims['selected'].sum()} of {len(claims)} discoveries in the counts were planted")

# 7. Hand the fit to Pyro: draw user 0's counts from the posterior predictive.
programs = counts.to_pyro(plays.ratings.query("user == 0"))
draws = Predictive(programs.model, guide=programs.guide, num_samples=200, parallel=True)()
print(f"User 0's total: {draws['response'].sum(-1).mean():.0f} expected")

"""From a fit, to ArviZ, to a prior and an interaction module of your own.

The data is planted, so it needs no download and the right answer is known: a pair counts for a
user as soon as either of its features does.
"""

import arviz as az
import torch

import bpfis
from bpfis.data.splits import random_split

either = bpfis.Heredity(none="off", some="on", all="on")
planted = bpfis.plant(users=150, items=300, features=8, per_item=3, pair_scale=1.5, heredity=either)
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


own = bpfis.Recommender(interaction=Saturating(), **settings).fit(split.train, planted.items)
error = own.predict(split.test)["mean"] - split.test["rating"]
print(f"RMSE with Saturating: {(error**2).mean() ** 0.5:.3f}, of {split.test['rating'].std():.3f}")

"""The generative story, with a sample site for every selection and weight.

This is the specification. It generates planted data, can be fitted when small, and is what the
sparse form and the samplers are tested against. It costs users × features² in memory.
"""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.priors import RATE_STRENGTH, WEAK, Heredity


@dataclass(frozen=True)
class Story:
    """The sizes and priors of the literal model. Scales are standard deviations."""

    users: int
    items: int
    k: int = 4
    order: int = 2
    heredity: Heredity = WEAK
    pi1: float = 0.5
    pi2: float = 0.5
    groups: int = 0  # 0: everyone selects at pi1. Otherwise each group draws its own rates.
    rate_strength: float = RATE_STRENGTH
    independent_pairs: bool = False  # the paper's slab: a Normal for each pair
    weight_scale: float = 1.0
    pair_scale: float = 0.5
    bias_scale: float = 0.5
    id_scale: float = 0.3
    noise: float = 1.0
    noise_spread: float = 0.0  # of the log of each user's own noise

    def embedding_scale(self, order: int = 2) -> float:
        """The scale at which a product of `order` embeddings sums to a weight of `pair_scale`."""
        return float((self.pair_scale**2 / self.k) ** (0.5 / order))


def literal_model(
    story: Story, user: Tensor, item: Tensor, x: Tensor, rating: Tensor | None = None
) -> Tensor:
    """Draw ratings and return their means. user, item, rating: (rows,); x: (rows, features)."""
    users = pyro.plate("users", story.users, dim=-2)
    features = pyro.plate("features", x.shape[1], dim=-1)
    with features:
        weight = pyro.sample("weight", dist.Normal(0.0, story.weight_scale))
        embedding = pyro.sample("embedding", _vector(story.embedding_scale(), story.k))
    with pyro.plate("user_ids", story.users):
        user_bias = pyro.sample("user_bias", dist.Normal(0.0, story.bias_scale))
        user_embedding = pyro.sample("user_embedding", _vector(story.id_scale, story.k))[user]
    with pyro.plate("item_ids", story.items):
        item_bias = pyro.sample("item_bias", dist.Normal(0.0, story.bias_scale))
        item_embedding = pyro.sample("item_embedding", _vector(story.id_scale, story.k))[item]
    rate = _inclusion_rate(story, users, features)
    with users, features:
        selected = pyro.sample("selected", dist.Bernoulli(rate))

    score = user_bias[user] + item_bias[item] + (user_embedding * item_embedding).sum(-1)
    effect = weight + (user_embedding + item_embedding) @ embedding.T
    score = score + (selected[user] * effect * x).sum(-1)
    for order, name in [(2, "pair"), (3, "triple")][: story.order - 1]:
        parents = torch.combinations(torch.arange(x.shape[1]), order).T  # (order, sets)
        sets = pyro.plate(f"{name}s", parents.shape[1], dim=-1)
        with users, sets:
            coin = pyro.sample(f"{name}_coin", dist.Bernoulli(story.pi2))
        on = story.heredity.select([selected[:, parent] for parent in parents], coin)
        pyro.deterministic(f"{name}_selected", on)
        set_weight = _set_weight(story, name, parents, embedding, sets, features)
        score = score + (on[user] * set_weight * x[:, parents].prod(1)).sum(-1)
    noise = _noise(story)[user]
    with pyro.plate("rows", len(x)):
        pyro.sample("rating", dist.Normal(score, noise), obs=rating)
    return score


def _vector(scale: float, k: int) -> dist.TorchDistribution:
    return dist.Normal(0.0, scale).expand([k]).to_event(1)


def _noise(story: Story) -> Tensor:
    if not story.noise_spread:
        return torch.full((story.users,), float(story.noise))
    with pyro.plate("noisy_users", story.users):
        return story.noise * pyro.sample("user_noise", dist.Normal(0.0, story.noise_spread)).exp()


def _inclusion_rate(story: Story, users: pyro.plate, features: pyro.plate) -> Tensor | float:
    if not story.groups:
        return story.pi1
    on, off = story.rate_strength * story.pi1, story.rate_strength * (1 - story.pi1)
    with pyro.plate("groups", story.groups, dim=-2), features:
        rate = pyro.sample("group_rate", dist.Beta(on, off))
    with users:
        group = pyro.sample("group", dist.Categorical(torch.ones(story.groups)))
    return rate[group.squeeze(-1)]


def _set_weight(
    story: Story,
    name: str,
    parents: Tensor,
    embedding: Tensor,
    sets: pyro.plate,
    features: pyro.plate,
) -> Tensor:
    if story.independent_pairs:
        with sets:
            return pyro.sample(f"{name}_weight", dist.Normal(0.0, story.pair_scale))
    if name == "triple":
        with features:
            embedding = pyro.sample("triple_embedding", _vector(story.embedding_scale(3), story.k))
    return pyro.deterministic(f"{name}_weight", embedding[parents].prod(0).sum(-1))

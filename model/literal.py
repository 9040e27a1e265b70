"""The generative story, with a sample site for every selection and weight.

This is the specification. It generates planted data, can be fitted when small, and is what the
sparse model and the samplers are tested against, so it shares no scoring code with them. It costs
users × features² in memory.
"""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.heredity import WEAK, Heredity
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.literal_guide import LiteralGuide
from bpfis.model.priors import RATE_STRENGTH
from bpfis.model.selection import Selection

__all__ = ["LiteralGuide", "Story", "literal_model"]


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
    offset: float = 0.0
    population_scale: float = 0.0  # of each feature's ungated effect; 0 leaves it out
    side_scale: float = 0.2  # of the biases and embeddings of features that have no gate
    likelihood: str | Likelihood = "normal"  # or "bernoulli", "softmax"
    slab: str = "embedding"  # or "personal": each user has their own weight under each selection
    choices: int = 10  # that each user makes under the softmax, where they are not observed
    sitting_scale: float = 0.2  # of the bias of each sitting
    slope_scale: float = 0.2  # of the slopes of ids' priors on who rated what

    def __post_init__(self) -> None:
        if self.slab not in ("embedding", "personal"):
            raise ValueError(f"slab is {self.slab!r}; it must be embedding or personal")

    def embedding_scale(self, order: int = 2) -> float:
        """The scale at which a product of `order` embeddings sums to a weight of `pair_scale`."""
        return float((self.pair_scale**2 / self.k) ** (0.5 / order))


def literal_model(
    story: Story,
    user: Tensor,
    item: Tensor,
    x: Tensor,
    rating: Tensor | None = None,
    *,
    user_side: Tensor | None = None,
    item_side: Tensor | None = None,
    user_profile: Tensor | None = None,
    item_profile: Tensor | None = None,
    sitting: Tensor | None = None,
) -> Tensor:
    """Draw responses and return their scores. user, item, rating: (rows,); x: (rows, features).

    `user_side` and `item_side`, (rows, side features), hold the features that have no gate.
    `user_profile` (users, size) and `item_profile` (items, size) sum up who rated what. `sitting`,
    (rows, sittings), marks those that hold each row. Under the softmax a user's rows are the items
    on offer, and `rating` counts the choices of each.
    """
    users = pyro.plate("users", story.users, dim=-2)
    features = pyro.plate("features", x.shape[1], dim=-1)
    personal = story.slab == "personal"
    with features:
        if not personal:
            weight = pyro.sample("weight", dist.Normal(0.0, story.weight_scale))
        embedding = _table(pyro.sample("embedding", _vector(story.embedding_scale(), story.k)))
    own, user_bias, user_embedding = _ids(story, "user", story.users, user, user_side, user_profile)
    _, item_bias, item_embedding = _ids(story, "item", story.items, item, item_side, item_profile)
    rate = _inclusion_rate(story, users, features)
    with users, features:
        selected = pyro.sample("selected", Selection(rate))
        if personal:
            weight = pyro.sample("weight", dist.Normal(own @ embedding.mT, story.weight_scale))

    # Rows run down dimension -2 from here, and features or sets along -1.
    score = story.offset + user_bias + item_bias + _sum(user_embedding * item_embedding)
    if personal:
        effect = weight[..., user, :]
    else:
        effect = weight + (user_embedding + item_embedding) @ embedding.mT
    score = score + _sum(selected[..., user, :] * effect * x)
    for order, name in [(2, "pair"), (3, "triple")][: min(story.order, x.shape[1]) - 1]:
        parents = torch.combinations(torch.arange(x.shape[1]), order).T  # (order, sets)
        sets = pyro.plate(f"{name}s", parents.shape[1], dim=-1)
        with users, sets:
            coin = pyro.sample(f"{name}_coin", Selection(story.pi2))
            on = story.heredity.select([selected[..., parent] for parent in parents], coin)
            pyro.deterministic(f"{name}_selected", on, event_dim=0)
            if personal:
                weight = pyro.sample(f"{name}_weight", dist.Normal(0.0, story.pair_scale))
        if not personal:
            weight = _set_weight(story, name, parents, embedding, sets, features)
        score = score + _sum((on * weight)[..., user, :] * x[:, parents].prod(1))
        if personal and story.population_scale:
            with sets:
                population = pyro.sample(
                    f"{name}_population", dist.Normal(0.0, story.population_scale)
                )
            score = score + _sum(population * x[:, parents].prod(1))
    if story.population_scale:
        with features:
            population = pyro.sample("population", dist.Normal(0.0, story.population_scale))
        score = score + _sum(population * x)

    if sitting is not None:
        with pyro.plate("sittings", sitting.shape[1], dim=-1):
            mood = pyro.sample("sitting_bias", dist.Normal(0.0, story.sitting_scale))
        score = score + _sum(mood * sitting)

    score = score[:, 0] if score.ndim == 2 else score.mT
    if len(x):
        _observe(story, score, user, rating)
    return score


def _sum(terms: Tensor) -> Tensor:
    return terms.sum(-1, keepdim=True)


def _vector(scale: float, k: int) -> dist.TorchDistribution:
    return dist.Normal(0.0, scale).expand([k]).to_event(1)


def _table(vectors: Tensor) -> Tensor:
    """(..., keys, k): without the dimension that parallel draws leave for the users' plate."""
    return vectors if vectors.ndim == 2 else vectors.squeeze(-3)


def _ids(
    story: Story, role: str, count: int, code: Tensor, side: Tensor | None, profile: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids' embeddings; and each row's bias and embedding, with its side features' added."""
    mean = torch.zeros(1 + story.k)
    if profile is not None:
        with pyro.plate(f"{role}_profile", profile.shape[1], dim=-1):
            mean = profile @ pyro.sample(f"{role}_slope", _vector(story.slope_scale, 1 + story.k))
    with pyro.plate(f"{role}_ids", count, dim=-1):
        bias = pyro.sample(f"{role}_bias", dist.Normal(mean[..., 0], story.bias_scale))
        prior = dist.Normal(mean[..., 1:], story.id_scale).to_event(1)
        own = _table(pyro.sample(f"{role}_embedding", prior))
    bias, embedding = _table(bias[..., None])[..., code, :], own[..., code, :]
    if side is None:
        return own, bias, embedding
    with pyro.plate(f"{role}_sides", side.shape[1], dim=-1):
        vectors = side @ _table(pyro.sample(f"{role}_side", _vector(story.side_scale, 1 + story.k)))
    return own, bias + vectors[..., :1], embedding + vectors[..., 1:]


def _inclusion_rate(story: Story, users: pyro.plate, features: pyro.plate) -> Tensor | float:
    if not story.groups:
        return story.pi1
    on, off = story.rate_strength * story.pi1, story.rate_strength * (1 - story.pi1)
    with pyro.plate("groups", story.groups, dim=-2), features:
        rate = pyro.sample("group_rate", dist.Beta(on, off))
    with users:
        group = pyro.sample("group", dist.Categorical(torch.ones(story.groups)))
    return (group == torch.arange(story.groups)).to(rate.dtype) @ rate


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
            prior = _vector(story.embedding_scale(3), story.k)
            embedding = _table(pyro.sample("triple_embedding", prior))
    weight = embedding[..., parents, :].prod(-3).sum(-1)
    with sets:
        weight = weight if weight.ndim == 1 else weight[..., None, :]
        return pyro.deterministic(f"{name}_weight", weight, event_dim=0)


def _observe(story: Story, score: Tensor, user: Tensor, rating: Tensor | None) -> None:
    """score: (..., rows)"""
    if story.likelihood == "softmax":
        mine = user == user.unique()[:, None]  # (choosers, rows)
        logits = torch.where(mine, score, -torch.inf)
        counts = None if rating is None else mine * rating
        most = story.choices if counts is None else int(counts.sum(1).max())
        with pyro.plate("choosers", len(mine), dim=-1):
            logits = logits if score.ndim == 1 else logits.unsqueeze(-3)
            pyro.sample("rating", dist.Multinomial(most, logits=logits), obs=counts)
        return
    if isinstance(story.likelihood, Likelihood):
        priors = story.likelihood.points.items()
        points = {name: pyro.sample(name, dist.Normal(0.0, scale)) for name, scale in priors}
        response = story.likelihood.distribution(score, **points)
    elif story.likelihood == "bernoulli":
        response = dist.Bernoulli(logits=score)
    elif story.likelihood == "normal":
        response = dist.Normal(score, story.noise * _own_noise(story, user))
    else:
        raise ValueError(f"the literal model has no likelihood {story.likelihood!r}")
    with pyro.plate("rows", score.shape[-1], dim=-1):
        pyro.sample("rating", response, obs=rating)


def _own_noise(story: Story, user: Tensor) -> Tensor | float:
    if not story.noise_spread:
        return 1.0
    with pyro.plate("noisy_users", story.users, dim=-1):
        return pyro.sample("user_noise", dist.Normal(0.0, story.noise_spread)).exp()[..., user]

"""The generative story, with a sample site for every selection and weight.

This is the specification. It generates planted data, can be fitted when small, and is what the
sparse model and the samplers are tested against, so it shares no scoring code with them. It costs
users × features² in memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.likelihoods.ordinal import Levels
from bpfis.model.likelihoods.tails import DEGREES, NORMAL, STUDENT
from bpfis.model.literal_guide import LiteralGuide
from bpfis.model.priors import ATTENDANCE_PRIOR, ATTENDED_PAIR_PRIOR
from bpfis.model.selection import Selection
from bpfis.model.story import Story

__all__ = ["LiteralGuide", "Story", "literal_model"]

# It draws users' or items' weights: their own embeddings, and each row's bias and embedding.
Ids = Callable[[], tuple[Tensor, Tensor, Tensor]]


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
    attribute: Tensor | None = None,
    choice_set: Tensor | None = None,
) -> Tensor:
    """Draw responses and return their scores. user, item, rating: (rows,); x: (rows, features).

    `user_side` and `item_side`, (rows, side features), hold the features that have no gate.
    `user_profile` (users, size) and `item_profile` (items, size) sum up who rated what. `sitting`,
    (rows, sittings), marks those that hold each row. Under the softmax a user's rows are the items
    on offer, and `rating` counts the choices of each.

    Under the logit, `choice_set` (rows,) numbers the sets from 0, and `rating` marks what was
    chosen. `attribute` (features,) numbers each feature's column, with −1 for that of "none".
    """
    users = pyro.plate("users", story.users, dim=-2)
    features = pyro.plate("features", x.shape[1], dim=-1)
    user_ids = partial(_ids, story, "user", story.users, user, user_side, user_profile)
    item_ids = partial(_ids, story, "item", story.items, item, item_side, item_profile)
    slab: Callable[..., Tensor] = _personal if story.slab == "personal" else _embedding
    if story.slab == "attendance":
        slab = partial(_attendance, attribute=attribute)
    score = slab(story, user, x, users, features, user_ids, item_ids)
    if sitting is not None:
        with pyro.plate("sittings", sitting.shape[1], dim=-1):
            sitting_bias = pyro.sample("sitting_bias", dist.Normal(0.0, story.sitting_scale))
        score = score + _sum(sitting_bias * sitting)
    if story.likelihood == "logit":
        _choose(_by_row(score), choice_set, rating)
    elif len(x):
        _observe(story, _by_row(score), user, x, features, rating)
    return _by_row(score)


def _personal(
    story: Story,
    user: Tensor,
    x: Tensor,
    users: pyro.plate,
    features: pyro.plate,
    user_ids: Ids,
    item_ids: Ids,
) -> Tensor:
    """The default model. Users, and then rows, run down dimension -2; features or sets along -1."""
    own_embedding, user_bias, user_embedding = user_ids()
    _, item_bias, item_embedding = item_ids()
    score = story.offset + user_bias + item_bias + _sum(user_embedding * item_embedding)

    # Each user has a taste for some features, which is like those of users like them.
    rate = _inclusion_rate(story, users, features)
    with features:
        embedding = _table(pyro.sample("embedding", _vector(story.embedding_scale(), story.k)))
    with users, features:
        selected = pyro.sample("selected", Selection(rate))
        weight = pyro.sample(
            "weight", dist.Normal(own_embedding @ embedding.mT, story.weight_scale)
        )
    score = score + _sum((selected * weight)[..., user, :] * x)
    score = score + _population(story, "population", features, x)

    # The heredity allows them some pairs, and then triples. They use some of those.
    for name, parents, sets in _sets(story, x.shape[1]):
        with sets:
            rate = _rate(f"{name}_rate", story.pair_rate, story.pair_rate_prior)
        with users, sets:
            coin = pyro.sample(f"{name}_coin", Selection(story.pi2))
            allowed = story.heredity.select([selected[..., parent] for parent in parents], coin)
            used = pyro.sample(f"{name}_used", Selection(rate))
            on = pyro.deterministic(f"{name}_selected", allowed * used, event_dim=0)
            weight = pyro.sample(f"{name}_weight", dist.Normal(0.0, story.pair_scale))
        score = score + _sum((on * weight)[..., user, :] * x[:, parents].prod(1))
        score = score + _population(story, f"{name}_population", sets, x[:, parents].prod(1))
    return score


def _attendance(
    story: Story,
    user: Tensor,
    x: Tensor,
    users: pyro.plate,
    features: pyro.plate,
    user_ids: Ids,
    item_ids: Ids,
    attribute: Tensor | None,
) -> Tensor:
    """Choices among offers, in which a user whose gate is off ignores the attribute."""
    attribute = torch.arange(x.shape[1]) if attribute is None else attribute
    attributes = pyro.plate("attributes", int(attribute.max()) + 1, dim=-1)
    with pyro.plate("user_ids", story.users, dim=-1):
        own_embedding = _table(pyro.sample("user_embedding", _vector(1.0, story.k)))

    # Each user attends to some attributes. Those who do have weights around a common mean.
    with attributes:
        rate = _rate("rate", story.pi1, ATTENDANCE_PRIOR)
    with users, attributes:
        attends = pyro.sample("selected", Selection(rate))
    selected = torch.where(attribute < 0, 1.0, attends[..., attribute])
    with features:
        mean = pyro.sample("mean", dist.Normal(0.0, story.mean_scale))
        embedding = _table(pyro.sample("embedding", _vector(story.loading_scale, story.k)))
    with users, features:
        around = mean + own_embedding @ embedding.mT
        weight = pyro.sample("weight", dist.Normal(around, story.weight_scale))
    score = _sum((selected * weight)[..., user, :] * x)

    # The heredity allows them some pairs, which "none" does not have.
    offer = 1 - _sum(x[:, attribute < 0])
    for name, parents, sets in _sets(story, x.shape[1]):
        with sets:
            rate = _rate(f"{name}_rate", story.pair_rate, ATTENDED_PAIR_PRIOR)
            mean = pyro.sample(f"{name}_mean", dist.Normal(0.0, story.pair_mean_scale))
        with users, sets:
            coin = pyro.sample(f"{name}_coin", Selection(story.pi2))
            allowed = story.heredity.select([selected[..., parent] for parent in parents], coin)
            used = pyro.sample(f"{name}_used", Selection(rate))
            on = pyro.deterministic(f"{name}_selected", allowed * used, event_dim=0)
            weight = pyro.sample(f"{name}_weight", dist.Normal(mean, story.pair_scale))
        score = score + _sum((on * weight)[..., user, :] * x[:, parents].prod(1)) * offer

    if story.items:
        _, item_bias, item_embedding = item_ids()
        score = score + item_bias + _sum(own_embedding[..., user, :] * item_embedding)
    return score


def _choose(score: Tensor, choice_set: Tensor | None, chosen: Tensor | None) -> None:
    """One row of each set. score: (..., rows)"""
    if choice_set is None:
        raise ValueError("the logit needs choice_set")
    offered = choice_set == choice_set.unique()[:, None]  # (sets, rows)
    logits = torch.where(offered, score, -torch.inf)
    picked = None if chosen is None else (offered * chosen).argmax(1)
    with pyro.plate("choice_sets", len(offered), dim=-1):
        logits = logits if score.ndim == 1 else logits.unsqueeze(-3)
        pyro.sample("rating", dist.Categorical(logits=logits), obs=picked)


def _embedding(
    story: Story,
    user: Tensor,
    x: Tensor,
    users: pyro.plate,
    features: pyro.plate,
    user_ids: Ids,
    item_ids: Ids,
) -> Tensor:
    """The factorization machine, in which users switch weights that they share."""
    with features:
        weight = pyro.sample("weight", dist.Normal(0.0, story.weight_scale))
        embedding = _table(pyro.sample("embedding", _vector(story.embedding_scale(), story.k)))
    _, user_bias, user_embedding = user_ids()
    _, item_bias, item_embedding = item_ids()
    score = story.offset + user_bias + item_bias + _sum(user_embedding * item_embedding)

    rate = _inclusion_rate(story, users, features)
    with users, features:
        selected = pyro.sample("selected", Selection(rate))
    effect = weight + (user_embedding + item_embedding) @ embedding.mT
    score = score + _sum(selected[..., user, :] * effect * x)

    for name, parents, sets in _sets(story, x.shape[1]):
        with users, sets:
            coin = pyro.sample(f"{name}_coin", Selection(story.pi2))
            on = story.heredity.select([selected[..., parent] for parent in parents], coin)
            pyro.deterministic(f"{name}_selected", on, event_dim=0)
        weight = _set_weight(story, name, parents, embedding, sets, features)
        score = score + _sum((on * weight)[..., user, :] * x[:, parents].prod(1))
    return score + _population(story, "population", features, x)


def _sets(story: Story, features: int) -> Iterator[tuple[str, Tensor, pyro.plate]]:
    """For pairs, and then triples: their name, their features (order, sets), and their plate."""
    for order, name in [(2, "pair"), (3, "triple")][: min(story.order, features) - 1]:
        parents = torch.combinations(torch.arange(features), order).T
        yield name, parents, pyro.plate(f"{name}s", parents.shape[1], dim=-1)


def _rate(name: str, given: float | None, prior: tuple[float, float]) -> Any:
    return pyro.sample(name, dist.Beta(*prior)) if given is None else given


def _population(story: Story, name: str, plate: pyro.plate, x: Tensor) -> Tensor | float:
    """What features or sets add for everyone."""
    if not story.population_scale:
        return 0.0
    with plate:
        return _sum(pyro.sample(name, dist.Normal(0.0, story.population_scale)) * x)


def _by_row(column: Tensor) -> Tensor:
    return column[:, 0] if column.ndim == 2 else column.mT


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
        with features:
            return _rate("rate", story.pi1, story.rate_prior)
    assert story.pi1 is not None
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


def _observe(
    story: Story,
    score: Tensor,
    user: Tensor,
    x: Tensor,
    features: pyro.plate,
    rating: Tensor | None,
) -> None:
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
    elif story.likelihood in ("normal", "ordinal"):
        noise = story.noise * _own_noise(story, user)
        if story.heavy_tails:
            with features:
                widening = pyro.sample("feature_noise", dist.Normal(0.0, story.feature_noise_scale))
            noise = noise * _by_row(_sum(widening * x)).exp()
        tails = STUDENT if story.heavy_tails else NORMAL
        response = (
            dist.StudentT(DEGREES, score, noise) if story.heavy_tails else dist.Normal(score, noise)
        )
        if story.likelihood == "ordinal":  # that rating, cut into levels
            cuts = torch.tensor(story.cuts)
            levels = torch.arange(1.0, len(cuts) + 2)
            response = Levels(levels, cuts, score, torch.as_tensor(noise), tails)
    else:
        raise ValueError(f"the literal model has no likelihood {story.likelihood!r}")
    with pyro.plate("rows", score.shape[-1], dim=-1):
        pyro.sample("rating", response, obs=rating)


def _own_noise(story: Story, user: Tensor) -> Tensor | float:
    if not story.noise_spread:
        return 1.0
    with pyro.plate("noisy_users", story.users, dim=-1):
        return pyro.sample("user_noise", dist.Normal(0.0, story.noise_spread)).exp()[..., user]

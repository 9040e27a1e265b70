"""A posterior that knows the shared weights that generated its data: the best a fit could do."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bpfis.inference.posterior import Draws
from bpfis.model import names, systems
from bpfis.model.generative import Model
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.literal import Story
from bpfis.model.priors import Priors
from bpfis.model.slabs import Independent, Personal, Slab
from bpfis.model.sparse.design import Design, Observations, set_keys
from bpfis.model.sparse.matrix import Sparse
from bpfis.model.system import System
from bpfis.model.terms.scoring import Values


def story_system(story: Story, likelihood="normal") -> System:
    slab = Independent() if story.independent_pairs else Slab()
    slab = Personal() if story.slab == "personal" else slab
    recipe = systems.BP_FM if story.population_scale else systems.FM
    if likelihood == "normal":
        likelihood = Normal(bool(story.noise_spread), story.heavy_tails)
    elif isinstance(likelihood, str):
        likelihood = names.part(names.LIKELIHOODS, likelihood)()
    terms = (*recipe.terms(story.k), *slab.terms(story.k, story.order))
    terms = tuple(
        t for t in dict.fromkeys(terms) if story.population_scale or t.name != "population"
    )
    return System(terms, slab, likelihood, story.heredity, sparse_sets=story.pair_rate != 1)


def every_set(features, most, device=None):
    codes = torch.arange(features, device=device)
    return {n: set_keys(list(torch.combinations(codes, n).T), features) for n in range(2, most + 1)}


def story_model(story: Story, item_x: Tensor, likelihood="normal") -> tuple[Model, Values]:
    """The sparse form of a literal story, and its hyperparameters. item_x: (items, features)."""
    features, device = item_x.shape[1], item_x.device
    item, feature = item_x.nonzero().unbind(1)
    values = item_x[item, feature].float()
    design = Design(
        Sparse.from_entries(
            item, feature, None if bool((values == 1).all()) else values, (len(item_x), features)
        ),
        Sparse.empty(story.users, features, device),
        Sparse.empty(len(item_x), 0, device),
        Sparse.empty(story.users, 0, device),
        item.new_zeros(features),
        item.new_zeros(0),
    )
    pi1 = torch.tensor([story.pi1 or 0.25], device=device)
    sets = {} if story.pair_rate else every_set(features, story.order, device)
    learns = None if story.pi1 else "gates"
    priors = Priors(design, pi1, story.pi2, learns, max(story.groups, 1), story.pair_rate, sets)
    model = Model(story_system(story, likelihood), priors)
    hyper = priors.start(model.system)
    hyper["offset"] += story.offset
    if "log_noise" in hyper:
        hyper["log_noise"] += torch.tensor(float(story.noise)).log()
    scales = {
        "user": (story.bias_scale, story.id_scale),
        "item": (story.bias_scale, story.id_scale),
        "feature": (story.weight_scale, story.embedding_scale()),
        "triple": (story.embedding_scale(3),) * 2,
        "pair_weight": (story.pair_scale,) * 2,
        "triple_weight": (story.pair_scale,) * 2,
        "population": (story.population_scale,) * 2,
        "personal_weight": (story.weight_scale,) * 2,
        "personal_pair_weight": (story.pair_scale,) * 2,
        "personal_triple_weight": (story.pair_scale,) * 2,
        "user_noise": (story.noise_spread,) * 2,
        "feature_noise": (story.feature_noise_scale,) * 2,
    }
    for name in scales.keys() & model.system.weights.keys():
        hyper[f"{name}/scale"][:, 0], hyper[f"{name}/scale"][:, 1:] = scales[name]
    return model, hyper


def known_posterior(
    story: Story,
    sites: Mapping[str, Tensor],
    user: Tensor,
    item_x: Tensor,
    item: Tensor,
    response: Tensor | None,
    likelihood="normal",
) -> Draws:
    """One draw, of the shared weights in `sites`, with users at their prior.

    user, item, response: (rows,); item_x: (items, features). For "softmax" a row is one choice
    and needs no response, and the catalogue is the items that somebody chose.
    """
    (model, hyper), features = story_model(story, item_x, likelihood), item_x.shape[1]
    if story.groups:
        hyper["gate/rate"] = sites["group_rate"].T.float()
    if "rate" in sites:
        hyper["gate/rate"] = sites["rate"][:, None].float()
    for order in model.priors.sets:
        hyper[f"used{order}/rate"][:-1] = sites["pair_rate" if order == 2 else "triple_rate"]
    codes = torch.arange(features)
    keys = dict.fromkeys(model.system.spaces, codes[:0])
    keys |= {"items": torch.arange(len(item_x)), "features": codes}
    truth = {
        name: torch.zeros(0, site.width) if site.width else torch.zeros(0)
        for name, site in model.system.sites.items()
    }
    truth["item"] = torch.column_stack([sites["item_bias"], sites["item_embedding"]])
    truth["feature"] = sites["embedding"]
    if story.slab != "personal":
        truth["feature"] = torch.column_stack([sites["weight"], sites["embedding"]])
    if "triple" in truth:
        truth["triple"] = sites["triple_embedding"]
    for name in truth.keys() & {
        "feature_noise",
        "population",
        "pair_population",
        "triple_population",
        "pair_weight",
        "triple_weight",
    }:
        truth[name] = sites[name][:, None]
    keys |= zip(("pairs", "triples"), every_set(features, 3).values(), strict=True)
    response = None if response is None or likelihood == "softmax" else response.float()
    rows = Observations.of(model.design, user, item, response).by_user()
    return Draws.of(model, keys, rows, 0, [hyper | truth], 1)

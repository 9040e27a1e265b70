"""A posterior that knows the shared weights that generated its data: the best a fit could do."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bpfis.inference.guide import Guide
from bpfis.inference.posterior import Posterior
from bpfis.inference.refine import CERTAIN
from bpfis.model.design import Design, Observations, set_keys
from bpfis.model.hyper import Hyper
from bpfis.model.literal import Story
from bpfis.model.matrix import Sparse
from bpfis.model.story import Model
from bpfis.model.structure import Structure


def story_model(story: Story, item_x: Tensor, likelihood: str = "normal") -> Model:
    """The sparse form of a literal story, with its priors. item_x: (items, features)."""
    if story.independent_pairs and story.order == 3:
        raise ValueError("the sparse form has no independent weights for triples")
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
    structure = Structure(
        likelihood=likelihood,
        k=story.k,
        order=story.order,
        heredity=story.heredity,
        independent_pairs=story.independent_pairs,
    )
    pi1 = torch.tensor([story.pi1], device=device)
    hyper = Hyper.start(structure, design, pi1, story.pi2, max(story.groups, 1))
    hyper.log_noise = torch.tensor(float(story.noise), device=device).log()
    scales = {
        "user": (story.bias_scale, story.id_scale),
        "item": (story.bias_scale, story.id_scale),
        "feature": (story.weight_scale, story.embedding_scale()),
        "triple": (story.embedding_scale(3), story.embedding_scale(3)),
        "pair_weight": (story.pair_scale, story.pair_scale),
    }
    for name in scales.keys() & hyper.scale.keys():
        hyper.scale[name][:, 0], hyper.scale[name][:, 1:] = scales[name]
    return Model(structure, design, hyper)


def known_posterior(
    story: Story,
    sites: Mapping[str, Tensor],
    user: Tensor,
    item_x: Tensor,
    item: Tensor,
    response: Tensor | None,
    likelihood: str = "normal",
) -> Posterior:
    """One guide that is certain of the shared weights in `sites`, with users at their prior.

    user, item, response: (rows,); item_x: (items, features). For "softmax" a row is one choice
    and needs no response, and the catalogue is the items that somebody chose.
    """
    model, device = story_model(story, item_x, likelihood), item_x.device
    features = item_x.shape[1]
    if story.groups:
        model.hyper.gate_rate = sites["group_rate"].to(device, torch.float32)
    truth = {
        "item": torch.column_stack([sites["item_bias"], sites["item_embedding"]]),
        "feature": torch.column_stack([sites["weight"], sites["embedding"]]),
    }
    codes = torch.arange(features, device=device)
    keys = dict.fromkeys(model.structure.spaces, codes[:0])
    keys |= {"item": torch.arange(len(item_x), device=device), "feature": codes}
    if story.order == 3:
        truth["triple"] = sites["triple_embedding"]
    if story.independent_pairs:
        truth["pair_weight"] = sites["pair_weight"][:, None]
        keys["pair"] = set_keys(list(torch.combinations(codes).T), features)

    guide = Guide(model, keys, {})
    guide.tables = {name: guide.prior_rows(name, codes[:0]) for name in guide.sites}
    for name, value in truth.items():
        value = value.to(device, torch.float32)
        guide.tables[name] = torch.stack([value, torch.full_like(value, -CERTAIN)], 1)
    response = None if response is None or likelihood == "softmax" else response.float()
    return Posterior([guide], Observations.of(model.design, user, item, response).by_user(), 0)

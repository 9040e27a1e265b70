"""From settings and encoded tables to an unfitted model."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.data.columns import folded
from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.fitting import preset
from bpfis.fitting.tensorizer import Tensorizer
from bpfis.inference.addons import clusters
from bpfis.inference.svi.guide import Guide
from bpfis.model import names
from bpfis.model.generative import Model
from bpfis.model.priors import TYPICAL_ATTENDANCE, TYPICAL_RATE, Priors
from bpfis.model.rng import seeded
from bpfis.model.slabs import Designed
from bpfis.model.sparse.batch import SETS, Keys
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.system import System
from bpfis.model.terms import ids
from bpfis.model.terms.networks import Interaction
from bpfis.settings import PI1, Settings

FEW_FEATURES = 3


def system_for(settings: Settings, interaction: Interaction | None, items: bool = True) -> System:
    """The system that resolved settings describe. Parts that cannot go together are refused."""
    recipe, likelihood = names.part(names.SYSTEMS, settings.model), settings.own("likelihood")
    personal, grouped = recipe.selections == "personal", settings.groups or settings.segments
    _check_offers(settings, interaction)
    if grouped and not personal:
        raise ValueError("groups need personal selections: the model bp-fm or bp-nfm")
    if settings.preset:
        recipe, likelihood = preset.parts(settings, recipe, interaction)
    if interaction is not None and (recipe.network or not recipe.embeddings):
        raise ValueError("interaction needs a model with embeddings, and no network of its own")

    k, slab = settings.k * recipe.embeddings, recipe.slab or settings.own("slab")
    plain = settings.model == "bp-fm" and settings.personal and interaction is None
    if not settings.k and (not plain or settings.preset or likelihood.chooses):
        raise ValueError("`k=0` is for ratings or clicks, under the default model and slab")
    terms = recipe.terms(k) if items or not likelihood.in_sets else []
    if likelihood.in_sets:  # nothing of an attribute counts for those who ignore it
        terms = [term for term in terms if term.name != "population"]
    terms += slab.terms(k, settings.order if recipe.pairs else 1)
    terms = [
        term for term in dict.fromkeys(terms) if settings.population or term.name != "population"
    ]
    with seeded(settings.seed):
        network = recipe.network(k) if recipe.network else deepcopy(interaction)
    heredity = settings.rule if recipe.selections else None
    pooled = settings.pairs == "pooled" and heredity is not None and heredity.has_coin
    system = System(tuple(terms), slab, likelihood, heredity, network, pooled)
    if system.selects and system.tastes and settings.pair_rate != 1:
        system = replace(system, sparse_sets=True)
    if settings.refine == "gibbs" and (need := gibbs_needs(settings, system)):
        raise ValueError(f"`refine='gibbs'` {need}")
    return system


def _check_offers(settings: Settings, interaction: Interaction | None) -> None:
    if (settings.likelihood == "logit") != (settings.slab == "attendance"):
        raise ValueError("`slab='attendance'` is for choice sets, and they take no other")
    if settings.likelihood != "logit":
        return
    if settings.model not in ("bp-fm", "fm", "linear") or interaction is not None:
        raise ValueError("choice sets need the model bp-fm, fm or linear, with no interaction")
    names = ("preset", "groups", "segments", "learn_rates")
    wrong = [name for name in names if getattr(settings, name)] + ["order"] * (settings.order > 2)
    for name in wrong + ["pairs"] * (settings.pairs == "pooled"):
        raise ValueError(f"`{name}={getattr(settings, name)!r}` does not go with choice sets")


def gibbs_needs(settings: Settings, system: System) -> str | None:
    """Why full Gibbs chains cannot sample a system, if they cannot."""
    if not system.likelihood.conjugate and not system.likelihood.in_sets:
        return "is for ratings and clicks, under the normal, ordinal or bernoulli likelihood"
    shared = settings.model == "fis" or settings.share_selections
    if system.network is not None or not system.slab.conjugate or shared or settings.preset:
        return "needs a Normal slab, and no network, preset or shared selections"
    return None


def segment_features(settings: Settings, encoding: Encoding) -> np.ndarray:
    """The user features that name the known segments."""
    features = encoding.features
    named = features["field"].map(folded) == folded(settings.segments)
    codes = np.flatnonzero(named & (features["side"] == "user"))
    if not len(codes):
        raise DataError(f"user features: there is no column {settings.segments!r} of segments")
    return codes


def with_groups(
    settings: Settings,
    encoding: Encoding,
    design: Design,
    rows: Observations,
    owner: Tensor | None = None,
) -> Design:
    """Say whose selections each user has, and their segment. `owner` holds earlier users'."""
    device = design.device
    if names.part(names.SYSTEMS, settings.model).selections == "common":
        return replace(design, owner=torch.zeros(design.users, dtype=torch.long, device=device))
    if settings.segments:
        marks = encoding.user_features[:, segment_features(settings, encoding)].tocoo()
        segment = np.full(design.users, -1)
        segment[marks.row] = marks.col
        known = torch.tensor(segment, device=device)
        return (
            replace(design, owner=known + 1)
            if settings.share_selections
            else replace(design, segment=known)
        )
    if not settings.share_selections:
        return design
    if owner is None:
        profiles = clusters.profiles(design, rows)
        owner = clusters.cluster(profiles, int(settings.groups or 1), settings.seed)
    elif len(owner) < design.users:
        owner = clusters.extended(clusters.profiles(design, rows), owner)
    return replace(design, owner=owner)


def _pi1(settings: Settings, encoding: Encoding, tensorizer: Tensorizer) -> list[float]:
    if not isinstance(settings.pi1, Mapping):
        return [settings.pi1 or PI1]
    places, given = tensorizer.places(encoding), dict[int, float]()
    for name, rate in settings.pi1.items():
        if name not in places:
            known = name in set(encoding.features["name"])
            raise DataError(
                f"pi1 names {name!r}, which {'has no selection' if known else 'is not a feature'}"
            )
        if given.setdefault(places[name], rate) != rate:
            merged = tensorizer.gated_names(encoding)[places[name]]
            raise DataError(f"pi1 gives two rates to {merged!r}, which the rows show to be one")
    rates = pd.Series([given.get(place) for place in range(len(set(places.values())))], dtype=float)
    if encoding.feedback.in_sets:  # any level names its column's gate
        rates = rates.groupby(encoding.features["field"].to_numpy()[tensorizer.gated]).transform(
            "mean"
        )
    return rates.fillna(PI1).tolist() or [PI1]


def empty_guide(
    settings: Settings,
    encoding: Encoding,
    tensorizer: Tensorizer,
    design: Design,
    interaction: Interaction | None,
    designed: bool | None = None,
    **stored: Any,
) -> Guide:
    """A guide over a new model, with no rows yet.

    A saved one says whether its slab is `Designed`, and `stored` are its fields of `Priors`.
    """
    assert settings.k is not None
    groups = len(segment_features(settings, encoding)) if settings.segments else settings.groups
    groups = 1 if settings.share_selections or not design.features else int(groups or 1)
    system = system_for(settings, interaction, encoding.has_items)
    terms = (*system.terms, *[ids.sitting_bias()] * bool(design.sittings))
    system = replace(system, terms=terms, likelihood=tensorizer.fitted(system.likelihood))
    if designed is None:
        designed = encoding.feedback.trials or (
            encoding.feedback.responds and design.features <= FEW_FEATURES
        )
    if designed and settings.personal and system.tastes:
        system = replace(
            system, slab=Designed(settings.floor, settings.pair_floor, system.slab.own)
        )
    learn_rates: str | None = settings.learn_rates
    rates = _pi1(settings, encoding, tensorizer)
    if settings.pi1 is None and system.tastes and not stored.get("holds_scales"):
        rates = [TYPICAL_ATTENDANCE if design.attributes else TYPICAL_RATE]
        if groups == 1:
            learn_rates = learn_rates or "gates"
    pi1 = torch.tensor(rates, device=design.device)
    priors = Priors(design, pi1, settings.pi2, learn_rates, groups, settings.pair_rate, **stored)
    priors = replace(
        priors, rate_prior=settings.rate_prior, pair_rate_prior=settings.pair_rate_prior
    )
    model = Model(system, priors)
    guide = Guide(model, priors.start(model.system), {}, {})
    guide = preset.guide_for(guide, settings) if settings.preset else guide
    for module in guide.modules().values():
        module.to(design.device).eval().requires_grad_(False)
    return guide


def over(guide: Guide, keys: Keys) -> Guide:
    """An empty guide for the keys that some rows touch. Each set among them gets its own rate."""
    system, priors = guide.model.system, guide.model.priors
    if not system.used_orders or priors.pair_rate is not None:
        return replace(guide, keys=keys)
    priors = replace(priors, sets={order: keys[SETS[order]] for order in system.used_orders})
    return replace(guide, model=Model(system, priors), hyper=priors.start(system), keys=keys)

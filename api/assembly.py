"""From settings and encoded tables to an unfitted model."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bpfis.data.columns import folded
from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.inference import clusters
from bpfis.inference.conjugate import Rates
from bpfis.inference.guide import Guide
from bpfis.inference.noise import generator_for
from bpfis.inference.paper_guide import PairGuide
from bpfis.layout import Layout
from bpfis.model.design import Design, Observations
from bpfis.model.hyper import Hyper
from bpfis.model.interactions import Attentional, Interaction, Neural
from bpfis.model.story import Model
from bpfis.model.structure import Structure
from bpfis.settings import MODELS, Settings

# Past this many listed pairs and triples, each about 50 bytes, pairs="auto" pools the coins.
MAX_LISTED_TERMS = 30_000_000


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device is {name!r}; it must be auto, cpu or cuda")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device is {name!r}; it must be auto, cpu, cuda or cuda:N") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but PyTorch finds no such GPU; use cpu or auto")
    return device


def listed_terms(settings: Settings, design: Design, rows: Observations) -> float:
    """How many terms explicit coins would have to list."""
    if settings.likelihood == "softmax":
        return design.users * sum(len(design.item_sets(o)[0]) for o in range(2, settings.order + 1))
    length = (design.item_gated.lengths[rows.item] + rows.gated.lengths).bincount().double()
    n = torch.arange(len(length), device=length.device)
    pairs = n * (n - 1) / 2
    return float(length @ (pairs * (1 + (n - 2) / 3 * (settings.order == 3))).double())


def structure_for(settings: Settings, interaction: Interaction | None) -> Structure:
    """`settings` are resolved, and their `pairs` is no longer "auto"."""
    assert settings.k is not None
    structure = Structure(
        likelihood=settings.likelihood,
        k=settings.k,
        order=settings.order,
        heredity=settings.rule,
        population=settings.population and MODELS[settings.model].get("selects", True),
        user_noise=settings.user_noise and settings.likelihood == "normal" and not settings.preset,
        independent_pairs=settings.slab == "independent",
        per_pair=settings.model == "afm" or not (interaction is None or interaction.pools),
    )
    structure = replace(structure, **MODELS[settings.model])
    if settings.preset == "paper":
        return replace(
            structure,
            likelihood="normal",
            k=0,
            population=False,
            independent_pairs=True,
            item_ids=False,
        )
    return replace(structure, pooled=settings.pairs == "pooled" and structure.has_coins)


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
    if settings.model == "fis":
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
        generator = generator_for(device, settings.seed)
        owner = clusters.cluster(
            clusters.profiles(design, rows), int(settings.groups or 1), generator
        )
    elif len(owner) < design.users:
        owner = clusters.extended(clusters.profiles(design, rows), owner)
    return replace(design, owner=owner)


def rates_for(
    settings: Settings, encoding: Encoding, layout: Layout, device: torch.device
) -> Rates:
    if not isinstance(settings.pi1, Mapping):
        return Rates(
            torch.tensor([settings.pi1], device=device), settings.pi2, settings.learn_rates
        )
    names = layout.gated_names(encoding)
    for name in set(settings.pi1) - set(names):
        known = name in set(encoding.features["name"])
        raise DataError(
            f"pi1 names {name!r}, which {'has no selection' if known else 'is not a feature'}"
        )
    pi1 = torch.tensor([settings.pi1.get(name, 0.5) for name in names] or [0.5], device=device)
    return Rates(pi1, settings.pi2, settings.learn_rates)


def empty_guide(
    settings: Settings,
    encoding: Encoding,
    design: Design,
    rates: Rates,
    interaction: Interaction | None,
) -> Guide:
    """A guide over a new model, with no rows yet."""
    assert settings.k is not None
    structure = structure_for(settings, interaction)
    groups = len(segment_features(settings, encoding)) if settings.segments else settings.groups
    groups = 1 if settings.share_selections or not design.features else int(groups or 1)
    hyper = Hyper.start(structure, design, rates.pi1, settings.pi2, groups)
    network: Interaction | None = deepcopy(interaction)
    pair_guide = None
    # Torch's layers draw their first weights from the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        if settings.preset == "paper":
            pair_guide = PairGuide(design.features, settings.k, settings.model == "bp-nfm")
            hyper.scale = {name: torch.ones_like(scale) for name, scale in hyper.scale.items()}
        elif settings.model in ("nfm", "bp-nfm"):
            network = Neural(settings.k)
        elif settings.model == "afm":
            network = Attentional(settings.k)
    guide = Guide(Model(structure, design, hyper, network), {}, {}, pair_guide)
    for module in guide.modules().values():
        module.to(design.device).eval().requires_grad_(False)
    return guide

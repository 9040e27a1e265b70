"""The two samplers, as lists of kernels chosen by what sites a system has."""

import torch

from bpfis.inference.mcmc.chain import Chain, Kernel
from bpfis.inference.mcmc.kernels.groups import Groups, GroupSwitch
from bpfis.inference.mcmc.kernels.noise import ClickWeights, Noise, RowWeights
from bpfis.inference.mcmc.kernels.offers.pairs import PairSwitches
from bpfis.inference.mcmc.kernels.offers.respondents import Respondents
from bpfis.inference.mcmc.kernels.offers.tables import MeanWorths, PairMeans, TableStep
from bpfis.inference.mcmc.kernels.ordinal import Latent, Widths
from bpfis.inference.mcmc.kernels.population import FEW, CommonTaste, Population
from bpfis.inference.mcmc.kernels.priors import (
    CoinRates,
    GateRates,
    ProfileSlopes,
    Scales,
    SetDensity,
)
from bpfis.inference.mcmc.kernels.regression import Offset, Regression
from bpfis.inference.mcmc.kernels.selections import Switches
from bpfis.inference.mcmc.kernels.sittings import SittingShift
from bpfis.inference.mcmc.kernels.stretch import Stretch
from bpfis.inference.mcmc.kernels.taste_scales import TasteScales
from bpfis.inference.mcmc.kernels.tastes import NormalTastes
from bpfis.inference.mcmc.kernels.users import UserGates
from bpfis.inference.mcmc.loops.partners import entries_of
from bpfis.inference.mcmc.target import Target
from bpfis.model.likelihoods.bernoulli import Bernoulli
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.sparse.batch import CELLS, ORDER
from bpfis.model.terms.scoring import SELECTIONS, USED, Values

OPENING = 30  # sweeps
MOST_DENSE = 10**7  # offers times features, for a step that holds them all


def of_users(target: Target) -> list[Kernel]:
    """Everything that belongs to users. Given what they share, they are independent.

    A user's vector was fitted on the same rows as their selections and multiplies them, so
    holding it at a point would make the inclusion probabilities overconfident.
    """
    if target.likelihood.in_sets:
        return _among_offers(target, learns=False)
    noise = [Noise(target, ["user_noise"])] if "user_noise" in target.system.weights else []
    return [*_augmentation(target), *noise, *_vectors(target), *_cells(target, learns=False)]


def of_everything(target: Target) -> list[Kernel]:
    """Full Bayes, for a conjugate likelihood and a Normal slab, or for choice sets.

    Cells come late, so that their conditionals still hold when a sweep is tallied. Kernels that
    take turns only speed up what others also move, or move a few numbers that rows pin.
    """
    if target.likelihood.in_sets:
        return _among_offers(target, learns=True)
    system, priors, cells = target.system, target.priors, _cells(target, learns=True)
    with_cells = {name for kernel in cells for name in kernel.updates}
    tables = dict.fromkeys((x.site, entries_of(x)) for x in system.lookups if not x.site.personal)
    kernels = _augmentation(target)
    if isinstance(system.likelihood, Ordinal) and system.likelihood.widths:
        kernels.insert(0, Widths(target, system.likelihood, period=12))
    for site, entries in tables:
        if site.name not in with_cells and target.batch.entries(entries).entries:
            kernels.append(Regression(target, site, entries, period=2))
    kernels.append(Offset(target, period=2))
    populations = [site for name, site in system.weights.items() if name.endswith("population")]
    if populations and "item" in system.weights:
        kernels.append(Population(target, populations, period=4))
    tastes = {ORDER[site.space]: site for site in system.tastes} if _collapses(target) else {}
    for site in () if system.slab.sparse else populations:
        if ORDER[site.space] in tastes and 0 < len(target.batch.keys[site.space]) <= FEW:
            kernels.append(CommonTaste(target, site, tastes[ORDER[site.space]], period=2))
    if "log_noise" in system.points:
        names = ["log_noise", *(site.name for site in system.likelihood.parts)]
        kernels.append(Noise(target, names, period=2))
    for site in () if priors.holds_scales else system.tastes:
        rare = site.space != "cells" and system.slab.sparse
        kernels.append(TasteScales(target, site, period=12 if rare else 4))
    kernels += [
        ProfileSlopes(target, system.weights[name], period=2) for name in priors.design.profiles
    ]
    for name in ("user", "item") if system.k else ():
        kernels.append(Stretch(target, system.weights[name], period=4))
    kernels += [Stretch(target, system.weights["item"], biases=True, period=4)]
    kernels += [Scales(target, period=2), *_vectors(target), *cells]
    if system.selects and priors.learns("gate") and "gate/rate" not in with_cells:
        kernels.append(GateRates(target))
    kernels += [SetDensity(target, x, period=6) for x in USED.values() if f"{x}/rate" in with_cells]
    if priors.learns("coin2"):
        kernels += [CoinRates(target, order) for order in system.coin_orders]
    return kernels


def opening(target: Target, values: Values, seed: tuple[int, ...]) -> Values:
    """Where a full chain starts, given a draw of the guide.

    Among offers the guide can ignore attributes that cancel, and a weight that nobody attends to
    wanders off, never to be found. So everyone starts by attending, to weights that fit that.
    """
    if not (target.likelihood.in_sets and target.system.selects and len(values["gate"])):
        return values
    kernel = TableStep(target, target.system.weights["feature"], "features")
    chain = Chain(target, [kernel], values | {"gate": torch.ones_like(values["gate"])}, (*seed, 0))
    chain.run(OPENING)
    return chain.state.values


def _among_offers(target: Target, learns: bool) -> list[Kernel]:
    """Users' own variables, or with `learns` everything. Gates come last, for the tally."""
    system, kernels = target.system, list[Kernel]()
    for site, entries in dict.fromkeys((x.site, entries_of(x)) for x in system.lookups):
        wanted = site.space == "pair_cells" or (learns and not site.personal)
        if wanted and target.batch.entries(entries).entries:
            kernels.append(TableStep(target, site, entries))
    dense = len(target.batch.entries("cells").lengths) * target.batch.features
    kernels += [MeanWorths(target)] * (learns and 0 < dense <= MOST_DENSE)
    kernels += [Scales(target)] * (learns and "item" in system.weights)
    if system.orders and len(target.batch.keys["pairs"]):
        rates = learns and bool(system.used_orders) and target.priors.learns("used2")
        kernels += [PairMeans(target)] * learns + [PairSwitches(target, rates)] * system.selects
    return [*kernels, Respondents(target, learns)]


def _augmentation(target: Target) -> list[Kernel]:
    """What makes the response Normal."""
    likelihood, kernels = target.likelihood, list[Kernel]()
    if isinstance(likelihood, Ordinal):
        kernels.append(Latent(target, likelihood, period=2))
    if isinstance(likelihood, Normal) and likelihood.heavy_tails:
        kernels.append(RowWeights(target, period=2))
    if isinstance(likelihood, Bernoulli):
        kernels.append(ClickWeights(target))
    return kernels


def _collapses(target: Target) -> bool:
    return target.system.selects and bool(target.system.tastes)


def _vectors(target: Target) -> list[Kernel]:
    """Users' biases and vectors, and their sittings'."""
    weights, kernels = target.system.weights, list[Kernel]()
    if site := weights.get("sitting"):
        kernels += [SittingShift(target, period=2), Regression(target, site, site.space, period=2)]
    if _collapses(target):
        return [*kernels, *[GroupSwitch(target)] * (target.priors.groups > 1), UserGates(target)]
    return [*kernels, Regression(target, weights["user"], "users")]


def _cells(target: Target, learns: bool) -> list[Kernel]:
    """Selections, own weights and groups."""
    system, kernels = target.system, list[Kernel]()
    own = {site.space: site for site in system.weights.values()}
    for order in (1, *system.orders):
        if site := own.get(CELLS[order]):
            period = 1 if order == 1 else 4 if system.slab.sparse else 2
            kernels.append(NormalTastes(target, site, learns and bool(site.floor), period=period))
        elif SELECTIONS[order] in system.selections:
            kernels.append(Switches(target, order))
        if order == 1 and target.priors.groups > 1:
            kernels.append(Groups(target, jumps=not _collapses(target)))
    return kernels

"""The two samplers, as lists of kernels chosen by what sites a system has."""

from bpfis.inference.mcmc.compiled.choices import ChosenSpikeAndSlab, CompiledLangevin
from bpfis.inference.mcmc.compiled.feature_noise import FeatureNoise
from bpfis.inference.mcmc.compiled.personal import CompiledSpikeAndSlab
from bpfis.inference.mcmc.compiled.weights import CompiledRegression
from bpfis.inference.mcmc.hyper import (
    CoinRates,
    GateRates,
    Noise,
    ProfileSlopes,
    RowWeights,
    Scales,
    SetDensity,
)
from bpfis.inference.mcmc.ordinal import Latent, Widths
from bpfis.inference.mcmc.personal import SpikeAndSlab
from bpfis.inference.mcmc.population import Population
from bpfis.inference.mcmc.sampler import Kernels, Occasional, Target
from bpfis.inference.mcmc.selections import Groups, SelectionGibbs
from bpfis.inference.mcmc.sittings import SittingShift
from bpfis.inference.mcmc.slopes import entries_of
from bpfis.inference.mcmc.stretch import Stretch
from bpfis.inference.mcmc.taste_scales import TasteScales
from bpfis.inference.mcmc.weights import Langevin, Offset, Regression
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.likelihoods.ordinal import Ordinal
from bpfis.model.likelihoods.softmax import Softmax
from bpfis.model.sparse.batch import CELLS
from bpfis.model.terms.scoring import SELECTIONS, USED
from bpfis.model.terms.term import Site

# By kernel: once in how many sweeps a long chain runs it, and in which. Few pairs are on,
# and the rest only speed up what other kernels also move, or move a few numbers that rows pin.
TURNS = dict.fromkeys(("personal_pair_weight", "personal_triple_weight"), (2, 0))
TURNS |= dict.fromkeys(("population and items", "personal_weight/scale", "sitting shift"), (2, 1))
TURNS |= dict.fromkeys(("personal_pair_weight/scale", "personal_triple_weight/scale"), (4, 1))
TURNS |= {
    "widths": (4, 3),
    "user/stretch": (2, 1),
    "item/stretch": (2, 1),
    "item/bias stretch": (2, 1),
}


def of_users(target: Target, learns: bool = False) -> Kernels:
    """Everything that belongs to users. Given what they share, they are independent.

    A user's vector was fitted on the same rows as their selections and multiplies them, so
    holding it at a point would make the inclusion probabilities overconfident.
    """
    system, kernels = target.system, Kernels()
    if isinstance(system.likelihood, Ordinal):
        kernels["latent"] = Latent(target, system.likelihood)
    if isinstance(system.likelihood, Normal) and system.likelihood.heavy_tails:
        kernels["row weights"] = RowWeights(target)
    if "sitting" in system.weights:
        kernels["sitting shift"] = SittingShift(target)
    kernels |= _weights(target, personal=True)
    if "user_noise" in system.weights:
        kernels["user_noise"] = Noise(target, "user_noise")
    if target.priors.groups > 1:
        kernels["group"] = Groups(target, learns)
    own = {site.space: site for site in system.weights.values()}
    for order in (1, *system.orders):
        if site := own.get(CELLS[order]):
            kernels[site.name] = _spike_and_slab(target, site, learns)
        elif SELECTIONS[order] in system.selections:
            kernels[SELECTIONS[order]] = SelectionGibbs(target, order)
    return kernels


def of_everything(target: Target) -> Kernels:
    """Full Bayes on the CPU, for a conjugate likelihood and a Normal slab."""
    system, priors = target.system, target.priors
    kernels = of_users(target, learns=True) | _weights(target, personal=False)
    kernels["offset"] = Offset(target)
    shared = [site for name, site in system.weights.items() if name.endswith("population")]
    if shared and "item" in system.weights:
        kernels["population and items"] = Population(target, shared)
    if "log_noise" in system.points:
        kernels["log_noise"] = Noise(target, "log_noise")
    if site := system.weights.get("feature_noise"):
        kernels[site.name] = FeatureNoise(target, site)
    for site in () if priors.holds_scales else system.tastes:
        kernels[f"{site.name}/scale"] = TasteScales(target, site)
    for name in priors.design.profiles:
        kernels[f"{name}/slope"] = ProfileSlopes(target, system.weights[name])
    for name in ("user", "item") if system.k else ():
        kernels[f"{name}/stretch"] = Stretch(target, system.weights[name])
    kernels["item/bias stretch"] = Stretch(target, system.weights["item"], biases=True)
    kernels["scales"] = Scales(target)
    drawn = [x.rate for x in kernels.values() if isinstance(x, CompiledSpikeAndSlab)]
    if system.selects and priors.learns("gate") and "gate" not in drawn:
        kernels["gate/rate"] = GateRates(target)
    for name in (str(rate) for rate in drawn if rate in USED.values()):
        kernels[f"{name}/density"] = SetDensity(name)
    for order in system.coin_orders if priors.learns("coin2") else ():
        kernels[f"{SELECTIONS[order]}/rate"] = CoinRates(target, order)
    if isinstance(system.likelihood, Ordinal) and system.likelihood.widths:
        kernels["widths"] = Widths(target, system.likelihood)
    return kernels | {n: Occasional(kernels[n], *TURNS[n]) for n in kernels.keys() & TURNS}


def _compiles_choices(target: Target) -> bool:
    return target.compiled and type(target.likelihood) is Softmax


def _spike_and_slab(target: Target, site: Site, learns: bool) -> SpikeAndSlab:
    if learns or (target.compiled and target.likelihood.conjugate):
        return CompiledSpikeAndSlab(target, site, learns and bool(site.floor))
    return (ChosenSpikeAndSlab if _compiles_choices(target) else SpikeAndSlab)(target, site)


def _weights(target: Target, personal: bool) -> Kernels:
    """All but cells' own. Tables that meet the rows in the same places are drawn together."""
    together: dict[str, dict[Site, None]] = {}
    for lookup in target.system.lookups:
        # Under the personal slab, the kernel of sets' cells draws their population effects.
        with_cells = lookup.site.space in CELLS.values() or (
            lookup.order > 1 and target.system.tastes
        )
        if lookup.site.personal == personal and not with_cells:
            together.setdefault(entries_of(lookup), {})[lookup.site] = None
    kernels: Kernels = {}
    for entries, sites in together.items():
        twins = {site.name: CompiledRegression(target, site, entries) for site in sites}
        conjugate = target.likelihood.conjugate
        if target.compiled and conjugate and all(twin.covers() for twin in twins.values()):
            if target.batch.entries(entries).entries or entries == "users":
                kernels |= {f"{entries}/{name}": twin for name, twin in twins.items()}
        elif not conjugate:
            kind = CompiledLangevin if _compiles_choices(target) else Langevin
            kernels |= {site.name: kind(target, site) for site in sites}
        elif target.schedule(entries).colours:
            # Most items have too few rows to repay a solve.
            by_coordinate = entries == "items" or sum(site.width for site in sites) == 1
            kernels[entries] = Regression(target, list(sites), entries, by_coordinate)
    return kernels

"""The two samplers, as lists of kernels chosen by what sites a system has."""

from bpfis.inference.mcmc.hyper import CoinRates, GateRates, Noise, Scales
from bpfis.inference.mcmc.sampler import Kernels, Target
from bpfis.inference.mcmc.selections import Groups, Selections
from bpfis.inference.mcmc.slopes import entries_of
from bpfis.inference.mcmc.weights import Langevin, Offset, Regression
from bpfis.model.terms.scoring import SELECTIONS
from bpfis.model.terms.term import Site


def of_users(target: Target) -> Kernels:
    """Everything that belongs to users. Given what they share, they are independent.

    A user's vector was fitted on the same rows as their selections and multiplies them, so
    holding it at a point would make the inclusion probabilities overconfident.
    """
    system, kernels = target.system, _weights(target, personal=True)
    kernels |= {site.name: Noise(target, site.name) for site in system.likelihood.personal.values()}
    if target.priors.groups > 1:
        kernels["group"] = Groups(target)
    orders = (1, *system.coin_orders) if system.selects else ()
    return kernels | {SELECTIONS[order]: Selections(target, order) for order in orders}


def of_everything(target: Target) -> Kernels:
    """Full Bayes, for a Normal likelihood and a Normal slab."""
    system, priors = target.system, target.priors
    kernels = of_users(target) | _weights(target, personal=False)
    kernels |= {"offset": Offset(target), "log_noise": Noise(target, "log_noise")}
    kernels["scales"] = Scales(target)
    if system.selects and (priors.learn_rates or priors.groups > 1):
        kernels["gate/rate"] = GateRates(target)
    for order in system.coin_orders if priors.learn_rates else ():
        kernels[f"{SELECTIONS[order]}/rate"] = CoinRates(target, order)
    return kernels


def _weights(target: Target, personal: bool) -> Kernels:
    """Tables that meet the rows in the same places are drawn together."""
    together: dict[str, dict[Site, None]] = {}
    for lookup in target.system.lookups:
        if lookup.site.personal == personal:
            together.setdefault(entries_of(lookup), {})[lookup.site] = None
    kernels: Kernels = {}
    for entries, sites in together.items():
        if not target.likelihood.conjugate:
            kernels |= {site.name: Langevin(target, site) for site in sites}
        elif target.schedule(entries).colours:
            # Most items have too few rows to repay a solve.
            by_coordinate = entries == "items" or sum(site.width for site in sites) == 1
            kernels[entries] = Regression(target, list(sites), entries, by_coordinate)
    return kernels

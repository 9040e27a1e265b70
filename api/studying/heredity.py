"""Which heredity the training rows point to, once they may choose."""

import torch

from bpfis.fitting.fit import Fit
from bpfis.inference.mcmc import by_parents
from bpfis.model.heredity import HEREDITIES, Heredity
from bpfis.serving.reporting import sample_of_users
from bpfis.serving.selections import inclusion

# With fewer pairs that are likely on, the rates would only drift, and could seem to have settled.
FEWEST_PAIRS = 200
SETTLED = 0.9  # the share of a chain's draws that are closest to one heredity


def learned(fit: Fit, compared: list[Heredity]) -> tuple[Heredity | None, str]:
    """A heredity that one chain stays at and another comes to; and a sentence for the verdict."""
    if not by_parents.covers(fit.posterior):
        return None, ""
    if (inclusion(fit, sample_of_users(fit), 2)["probability"] > 0.5).sum() < FEWEST_PAIRS:
        return None, ". Too few users' pairs are on to learn a heredity from them"
    rules = [*dict.fromkeys([*compared, *HEREDITIES.values()])]
    # Each pair has a rate of its own too, so only the ratios of the three can be learned.
    ideal = _relative(torch.tensor([rule.levels(fit.settings.pi2) for rule in rules]))
    drawn = _relative(by_parents.coin_rates(fit.posterior, rules))
    closest = (drawn[:, :, None] - ideal).norm(dim=3).argmin(2)  # (chains, draws)
    settled = [(closest == n).float().mean(1) >= SETTLED for n in range(len(rules))]
    found = [n for n, chains in enumerate(settled) if chains[n] and chains.sum() > 1]
    if len(found) != 1:
        return None, ". Chains that learn the heredity do not agree on one"
    none, one, both = drawn[settled[found[0]]].flatten(0, 1).median(0).values.tolist()
    rule = rules[found[0]]
    return rule, (
        f". Left to the training rows, pairs with none, one and both of their features on are on "
        f"in the ratio {none:.2f} : {one:.2f} : {both:.2f}, which is closest to {rule.name}"
    )


def _relative(rates: torch.Tensor) -> torch.Tensor:
    return rates / rates.amax(-1, keepdim=True).clamp_min(1e-9)

"""Which parts a model has. Every system of the study is one value of `Structure`."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bpfis.model.priors import STRONG, WEAK, Heredity


class Site(NamedTuple):
    """A table of latent variables, with one row for each key of its space."""

    space: str
    width: int  # 0 for a Bernoulli selection


# Spaces whose rows belong to whoever holds a set of selections, usually one user.
OWNED_SPACES = ("cell", "term2", "term3")


@dataclass(frozen=True)
class Structure:
    likelihood: str = "normal"  # or "bernoulli", "softmax"
    k: int = 16  # 0: no embeddings
    order: int = 2  # 1: no pairs of features
    selects: bool = True  # False: everything is on
    heredity: Heredity = WEAK
    pooled: bool = False  # replace each coin by its mean
    population: bool = False  # an ungated weight beside each gated one
    user_noise: bool = False  # each user's ratings have a noise of their own
    slab: str = "normal"  # the features' prior; or "laplace", "group-lasso"
    independent_pairs: bool = False  # a weight for each pair, not a product of embeddings
    own_order: int = 0  # users have their own weights for features (1) and pairs (2)
    item_ids: bool = True  # False when the item's id is a gated feature instead
    per_pair: bool = False  # the interaction network looks at each pair before pooling

    @property
    def rule(self) -> Heredity:
        """With everything on there is nothing to inherit, and strong heredity is the cheapest."""
        return self.heredity if self.selects else STRONG

    @property
    def has_coins(self) -> bool:
        return self.rule.has_coin and not self.pooled

    @property
    def orders(self) -> range:
        return range(2, self.order + 1)

    @property
    def explicit_orders(self) -> range:
        """The orders whose terms must be listed one by one, because they do not pool."""
        explicit = self.has_coins or self.independent_pairs or self.own_order == 2 or self.per_pair
        return self.orders if explicit else range(0)

    @cached_property
    def sites(self) -> dict[str, Site]:
        """A row of a weight table is a first-order weight, followed by an embedding."""
        vector = 1 + self.k
        sites = {
            "user": (True, Site("user", vector)),
            "user_noise": (self.user_noise, Site("user", 1)),
            "item": (self.item_ids, Site("item", vector)),
            "side": (True, Site("side", vector)),
            "feature": (True, Site("feature", vector)),
            "population": (self.population, Site("feature", 1)),
            "triple": (self.order == 3, Site("feature", self.k)),
            "pair_weight": (self.independent_pairs, Site("pair", 1)),
            "own_weight": (self.own_order >= 1, Site("cell", 1)),
            "own_pair_weight": (self.own_order == 2, Site("term2", 1)),
            "gate": (self.selects, Site("cell", 0)),
            "coin2": (self.has_coins and self.order >= 2, Site("term2", 0)),
            "coin3": (self.has_coins and self.order == 3, Site("term3", 0)),
        }
        return {name: site for name, (present, site) in sites.items() if present}

    @property
    def spaces(self) -> list[str]:
        return list(dict.fromkeys(site.space for site in self.sites.values()))

"""A system: a list of terms, a slab, a likelihood, and a heredity if it selects."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from bpfis.model.heredity import Heredity
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.slabs import Slab
from bpfis.model.sparse.batch import CELLS, ORDER, SETS, Batch, Grid
from bpfis.model.terms.grid import grid_scores
from bpfis.model.terms.networks import Interaction, network_scores
from bpfis.model.terms.parts import parts
from bpfis.model.terms.scoring import SELECTIONS, USED, Scope, Values, by_level
from bpfis.model.terms.term import Lookup, Site, Sum, Term

# The scale of the offset's Normal prior: wide enough for the log-odds of a rare click.
OFFSET_SCALE = 5.0


@dataclass(frozen=True, eq=False)
class System:
    terms: tuple[Term, ...]
    slab: Slab
    likelihood: Likelihood
    heredity: Heredity | None = None  # None: everything is on
    network: Interaction | None = None  # it takes the terms that have embeddings
    pooled: bool = False  # each coin is replaced by its mean
    sparse_sets: bool = False  # only some of the sets that the heredity allows are used

    @property
    def selects(self) -> bool:
        return self.heredity is not None

    @cached_property
    def lookups(self) -> list[Lookup]:
        return [lookup for term in self.terms for lookup in term.lookups]

    @property
    def k(self) -> int:
        return max(lookup.site.k for lookup in self.lookups)

    @property
    def orders(self) -> range:
        """The sizes of the sets of features, from pairs up."""
        return range(2, max(lookup.order for lookup in self.lookups) + 1)

    @property
    def coin_orders(self) -> range:
        coins = self.heredity is not None and self.heredity.has_coin and not self.pooled
        return self.orders if coins else range(0)

    @property
    def used_orders(self) -> range:
        return self.orders if self.sparse_sets else range(0)

    @property
    def listed_orders(self) -> range:
        """The orders whose cells must be listed one by one, because they do not pool."""
        products = all(x.multiplies for x in self.lookups if x.order > 1)
        pools = products and not self.coin_orders and (self.network is None or self.network.pools)
        return range(0) if pools else self.orders

    @cached_property
    def weights(self) -> dict[str, Site]:
        sites = [lookup.site for lookup in self.lookups] + list(self.likelihood.parts)
        return {site.name: site for site in sites}

    @property
    def tastes(self) -> list[Site]:
        """The personal slab's own weights: of features, then of pairs, then of triples."""
        return [site for site in self.weights.values() if site.floor]

    @cached_property
    def selections(self) -> dict[str, Site]:
        orders = {SELECTIONS[order]: order for order in (1, *self.coin_orders) if self.selects}
        orders |= {USED[order]: order for order in self.used_orders}
        return {name: Site(name, CELLS[order], scalar=False) for name, order in orders.items()}

    @cached_property
    def switches(self) -> dict[str, str]:
        """For some of `tastes`, by name: a selection without which it is in no score."""
        found = {site.name: USED.get(ORDER[site.space], "gate") for site in self.tastes}
        return {name: switch for name, switch in found.items() if switch in self.selections}

    @cached_property
    def sites(self) -> dict[str, Site]:
        return self.selections | self.weights

    @property
    def points(self) -> dict[str, float]:
        """The numbers that every row shares, and the scale of each one's Normal prior."""
        offset = {"offset": OFFSET_SCALE} if self.likelihood.by_row else {}
        return offset | self.likelihood.points

    @property
    def spaces(self) -> list[str]:
        """Those of the sites; and those of the sets, each of which may have a rate."""
        rated = (SETS[order] for order in self.used_orders)
        return list(dict.fromkeys([*(site.space for site in self.sites.values()), *rated]))

    def scope(self, batch: Batch | Grid, values: Values, memo: dict | None = None) -> Scope:
        return Scope(batch, values, self.heredity, memo)

    def uses(self, site: Site) -> Iterator[tuple[Lookup, Sum]]:
        """Each lookup of a site, with what its term multiplies it by."""
        for term in self.terms:
            for mine, others in ((term.left, term.right), (term.right, term.left)):
                yield from ((x, others) for x in mine if x.site == site)

    def partners(self, site: Site, source: str) -> Sum:
        """All that the terms multiply a site's embeddings by, where it is read from `source`."""
        return tuple(y for x, others in self.uses(site) if x.source == source for y in others)

    def score(self, batch: Batch | Grid, values: Values, memo: dict | None = None) -> Tensor:
        """(rows, ...); or for a grid, which takes no network, (items, queries)."""
        scope = self.scope(batch, values, memo)
        if isinstance(batch, Grid):
            return grid_scores(self.terms, scope)
        inner = [term for term in self.terms if self.network is not None and term.has_embeddings]
        amounts = [x for term in self.terms if term not in inner for x in scope.amounts(term)]
        if self.network is not None:
            amounts.append(("rows", network_scores(self.network, inner, scope)))
        return values["offset"] + scope.on_rows(amounts)

    def parts(self, batch: Batch, values: Values) -> dict[str, Tensor]:
        """The scores, taken apart as `terms.parts` does. A network gets what is left over."""
        scope, network = self.scope(batch, values), self.network

        def amounts() -> Iterator[tuple[str, Tensor]]:
            yield "baseline", values["offset"].expand(len(batch), *values["offset"].shape[1:])
            for term in self.terms:
                hidden = network is not None and term.has_embeddings and not network.includes_sum
                yield from ((name, amount * (not hidden)) for name, amount in parts(term, scope))

        found = by_level(amounts())
        if network is not None:
            rest = self.score(batch, values)
            for name, amount in found.items():
                if name in batch.sums or name in CELLS.values():
                    rest = rest.index_add(0, batch.entries(name).rows, -amount)
                else:
                    rest = rest - amount
            found["network"] = rest
        return found

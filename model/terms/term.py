"""The language in which terms are declared.

A `Lookup` adds up some weights over what a row holds. A `Term` is a sum of lookups, or the inner
product of two such sums. So a term is linear in each weight given the others, and its declaration
is all that is needed to derive

    the scores of rows          scoring.py
    those of a whole catalogue  grid.py
    an explanation              parts.py
    Gibbs conditionals          inference/mcmc/kernels/
"""

from dataclasses import dataclass

from bpfis.model.sparse.batch import ORDER, PERSONAL


@dataclass(frozen=True)
class Site:
    """A table of latent variables, with a row for each key of its space.

    A row is a first-order weight, an embedding of size `k`, or the one and then the other. With
    neither it is a selection. `scales` are where the priors of the two start.
    """

    name: str
    space: str
    scalar: bool = True
    k: int = 0
    scales: tuple[float, float] = (0.1, 0.1)
    # The personal slab's weights alone have one: the least scale of their prior, if they are gated.
    floor: float = 0.0

    @property
    def width(self) -> int:
        return self.scalar + self.k

    @property
    def personal(self) -> bool:
        """Whether its rows belong to users."""
        return self.space in PERSONAL


@dataclass(frozen=True)
class Lookup:
    """Σ x · selection · weight, over those of `source` that a row holds.

    `source` is "users", "items", "user_sides", "item_sides", "sittings", "features", "pairs" or
    "triples". A pair's weight may come from a table of pairs, from one of users' pair cells, or
    from a table of features, whose two rows are then multiplied. Triples are alike.
    """

    source: str
    site: Site
    embedding: bool = False  # read the embedding, not the first-order weight
    gated: bool = False  # it counts only where the user has the set on

    @property
    def order(self) -> int:
        """The size of the sets of gated features that it runs over; 0 for ids and sides."""
        return ORDER.get(self.source, 0)

    @property
    def multiplies(self) -> bool:
        return self.order > 1 and self.site.space == "features"

    @property
    def columns(self) -> slice:
        return slice(self.site.scalar, self.site.width) if self.embedding else slice(0, 1)


Sum = tuple[Lookup, ...]


@dataclass(frozen=True)
class Term:
    """`left`, or `left · right`. Only features on the left can have a partner on the right."""

    name: str
    left: Sum
    right: Sum = ()

    def __post_init__(self) -> None:
        if self.right and (any(x.order for x in self.right) or any(x.order > 1 for x in self.left)):
            raise ValueError(
                f"{self.name}: a product is of ids, sides or features, by ids or sides"
            )

    @property
    def lookups(self) -> Sum:
        return self.left + self.right

    @property
    def has_embeddings(self) -> bool:
        return any(lookup.embedding for lookup in self.left)

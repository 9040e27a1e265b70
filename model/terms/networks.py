"""What a model makes of its selected pairs, when that is more than their sum."""

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from bpfis.model.sparse.matrix import Sparse, like, take
from bpfis.model.terms.scoring import Scope
from bpfis.model.terms.term import Term


class Interaction(nn.Module):
    """A network under the selection layer.

    Each pair of embeddings in a row gives a product `v_i * v_j`. The selection layer passes it
    through `pair`, multiplies by the pair's selection and by `x_i x_j`, and sums over the row.
    `forward` turns that sum into the row's score. Leave `pair` alone where you can: as the
    identity it lets strong heredity pool a row in O(nk).
    """

    # Whether `forward` is the plain sum and something more, so that `explain` can name the pairs.
    includes_sum = False

    def pair(self, product: Tensor) -> Tensor:
        """product: (..., k) -> (..., channels)"""
        return product

    def forward(self, pooled: Tensor) -> Tensor:
        """pooled: (..., channels) -> (...)"""
        raise NotImplementedError

    @property
    def pools(self) -> bool:
        return type(self).pair is Interaction.pair


class Neural(Interaction):
    """The neural FM: one hidden layer over the pooled pairs, beside the FM's own sum."""

    includes_sum = True

    def __init__(self, k: int, hidden: int = 32) -> None:
        super().__init__()
        self.hidden = nn.Linear(k, hidden)
        # At zero the network starts as a plain FM, which stands in for NFM's pre-training.
        self.output = nn.Parameter(torch.zeros(hidden))

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled.sum(-1) + self.hidden(pooled).relu() @ self.output


class Attentional(Interaction):
    """The attentional FM: pairs averaged under a softmax of learned attention."""

    def __init__(self, k: int, hidden: int = 8) -> None:
        super().__init__()
        self.hidden = nn.Linear(k, hidden)
        self.attention = nn.Parameter(torch.zeros(hidden))
        self.projection = nn.Parameter(torch.full((k,), 4.0))

    def pair(self, product: Tensor) -> Tensor:
        # A softmax is a ratio of two sums, so both of them pool.
        weight = (self.hidden(product).relu() @ self.attention).clamp(-10, 10).exp()
        return torch.stack([weight * (product @ self.projection), weight], -1)

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled[..., 0] / pooled[..., 1]


def network_scores(network: Interaction, terms: Iterable[Term], scope: Scope) -> Tensor:
    """(rows, ...): the network's output for the products of embeddings in `terms`."""
    return network(reduce(add, (part for term in terms for part in _pool(network, term, scope))))


def _pool(network: Interaction, term: Term, scope: Scope) -> Iterator[Tensor]:
    if not term.right:
        yield scope.on_rows(scope.amount(lookup, network.pair) for lookup in term.left)
        return
    if network.pools:
        yield scope.vector(term.left) * scope.vector(term.right)
        return
    partners, cells = scope.vectors(term.right), scope.batch.entries("cells")
    for vector in scope.vectors(tuple(x for x in term.left if not x.order)):
        yield from (network.pair(vector * partner) for partner in partners)
    for lookup in (x for x in term.left if x.order):
        rows = Sparse.pick(cells.rows, len(cells))
        vectors = Sparse.pick(cells.columns, cells.width) @ scope.weights(lookup)
        pairs = reduce(add, (network.pair((rows @ partner) * vectors) for partner in partners))
        weight = like(cells.weights, pairs)
        if scope.selects(lookup):
            weight = weight * take(scope.selection(1), cells.columns)[..., None]
        yield rows.T @ (pairs * weight)

"""The attributes of offers: which features share a gate, and what "none" stands against."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.model.sparse.matrix import Sparse


@dataclass(frozen=True, eq=False)
class Attributes:
    """Under it every user has a cell for every feature, so tables of cells are whole runs."""

    leader: Tensor  # (features,) the first of its column, whose gate stands for the column's
    centring: Tensor  # (features, features) takes off the mean of a categorical column's levels
    usual: Tensor  # (features,) their mean over what was offered
    none: int  # the feature that marks a "none" option, whose gate is always on; or −1
    learns_spread: bool = True  # whether chains learn the scale of features' vectors

    def tied(self, gates: Tensor, dim: int = 0) -> Tensor:
        """With each cell given its leader's value."""
        dim %= gates.ndim
        by_user = self._by_user(gates, dim)
        return by_user.index_select(dim + 1, self.leader).flatten(dim, dim + 1)

    def rates(self, of_features: Tensor) -> Tensor:
        """One for each column, and 1 for "none"."""
        rates = self.tied(of_features) if len(self.leader) else of_features
        rates[self.none : self.none + 1] = 1
        return rates

    def centred(self, weights: Tensor) -> Tensor:
        """What is added to all the levels of a column changes no choice, so it is left out."""
        return torch.einsum("fg,ug...->uf...", self.centring, self._by_user(weights)).flatten(0, 1)

    def _by_user(self, cells: Tensor, dim: int = 0) -> Tensor:
        features = len(self.leader)  # which a log of bare items lacks
        return cells.unflatten(dim, (cells.shape[dim] // max(features, 1), features))

    def declines(self, gated: Sparse) -> Tensor:
        """(rows,): whether each is a "none" option."""
        rows = torch.zeros(len(gated), dtype=torch.bool, device=self.usual.device)
        return rows.index_fill_(0, gated.rows[gated.columns == self.none].long(), True)

    def filled(self, gated: Sparse) -> Sparse:
        """ "None" counts as an average offer, plus its own weight.

        Ignoring an attribute then leaves the appeal of offers as a whole as it was.
        """
        if self.none < 0:
            return gated
        return gated.joined(Sparse.repeated(self.usual, self.declines(gated)))

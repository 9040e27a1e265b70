"""The evidence for selections over weights that users share, as under the embedding slab.

What such a gate adds differs from row to row, by the item's vector and by the sets that it allows.
Its mean over the user's rows is judged exactly. What is left is taken to be independent by row.
"""

import torch
from torch import Tensor

from bpfis.inference.structured import evidence
from bpfis.inference.structured.conditional import CellFit
from bpfis.inference.structured.evidence import Borrowed, Weighed
from bpfis.inference.structured.responses import Responses
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.terms.parts import effects
from bpfis.model.terms.scoring import Scope


class SwitchedShared:
    def __init__(self, rows: Responses) -> None:
        self.rows, batch = rows, rows.batch
        self.entries = entries = batch.entries(CELLS[1])
        self.cell = Sparse.pick(entries.columns, entries.width)  # (entries, cells)
        self.row, self.x = entries.rows, entries.weights[:, None]
        # For each order and each of a set's features: (that feature's entries, the sets' cells).
        codes = self.row.long() * entries.width + entries.columns
        self.links: dict[int, list[Sparse]] = {}
        for order, cells in list(batch.cells.items())[1:]:
            sets, self.links[order] = cells.entries, []
            for parent in cells.parents:
                wanted = sets.rows.long() * entries.width + take(parent, sets.columns)
                places = torch.searchsorted(codes, wanted), sets.columns, sets.values
                self.links[order].append(Sparse.from_entries(*places, (len(codes), sets.width)))

    def judged(self, scope: Scope, cells: CellFit, borrowed: Borrowed, on: Tensor) -> Weighed:
        system, fit, x, size = self.rows.model.system, self.rows.fit, self.x, self.entries.width
        assert system.heredity is not None
        adds = effects(system.terms, scope, 1)[1]
        own = adds = torch.zeros_like(take(fit.slope, self.row)) if adds is None else x * adds
        for order, links in self.links.items():
            weight, coin = effects(system.terms, scope, order)[0], scope.coin(order)
            ends = evidence.allowed_without_and_with(system.heredity, scope.parents(order), coin)
            for link, (without, with_it) in zip(links, ends, strict=True):
                adds = adds + link @ (weight * (with_it - without))
        slope, weight, curvature = (
            take(y, self.row) for y in (fit.slope, fit.weight, fit.curvature)
        )
        level, own = (
            self.cell.T @ (weight * x * y) / cells.whole[:size].clamp_min(1e-12)
            for y in (adds, own)
        )
        left, mean = adds - x * (self.cell @ level), borrowed.mean.clone()
        mean[:size] += level
        gain, effect, variance = evidence.judged(cells, borrowed._replace(mean=mean), on, 0 * on)
        gain[:size] += self.cell.T @ (left * slope)
        gain[:size] += (on[:size] - 0.5) * (self.cell.T @ (curvature * left**2))
        effect[:size] += own - level  # a feature's effect leaves out its sets'
        return Weighed(gain, effect, variance)

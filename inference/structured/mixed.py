"""Own weights under a slab of the user's own, which is a mixture of Normals.

Each cell draws one of the Normals, and a step goes on as it would under that one. Its evidence is
summed over all of them.
"""

import torch
from torch import Tensor

from bpfis.inference.structured import evidence
from bpfis.inference.structured.conditional import CellFit
from bpfis.inference.structured.evidence import Borrowed, Weighed
from bpfis.model.mixtures import as_normals
from bpfis.model.rng import categorical
from bpfis.model.slabs import Slab


class Mixed:
    def __init__(self, slab: Slab, cells: Tensor) -> None:
        """cells: any (cells, chains)."""
        self.scales, shares = map(cells.new_tensor, as_normals(slab.distribution))
        self.prior = shares.log()
        self.logits = self.prior.expand(*cells.shape, -1)  # of each Normal, were the cell on
        self.factor = torch.ones_like(cells)  # on the prior's scale, as last drawn

    def draw(self, rng: torch.Generator) -> Tensor:
        self.factor = self.scales[categorical(self.logits, rng)]
        return self.factor

    def divergence(self) -> Tensor:
        return (self.logits.exp() * (self.logits - self.prior)).sum(-1)

    def judged(self, fit: CellFit, borrowed: Borrowed, on: Tensor, scale: Tensor) -> Weighed:
        """As `evidence.judged`. It also moves each cell's choice among the Normals."""
        slope, whole, curvature, kept = (x[..., None] for x in fit)
        mean, variance, covariance = (x[..., None] for x in borrowed)
        on, scale = on[..., None], scale[..., None]
        scales = scale / self.factor[..., None] * self.scales

        # Take the weight out, with the variance that it had, and put it back with each other one.
        before, after = (on * scale) ** 2, (on * scales) ** 2
        slope, curvature, covariance = slope / kept, curvature / kept, covariance / kept
        left = 1 / (1 + after * curvature)
        change = after * left - before * kept
        variance = (variance + change * covariance**2).clamp_(min=0)
        each = evidence.judged(
            CellFit(slope * left, whole, curvature * left, left),
            Borrowed(mean + change * covariance * slope, variance, covariance * left),
            on,
            scales,
        )
        joint = self.prior + each.evidence
        self.logits = joint.log_softmax(-1)
        share = self.logits.exp()
        effect = (share * each.effect).sum(-1)
        spread = (share * (each.variance + (each.effect - effect[..., None]) ** 2)).sum(-1)
        return Weighed(joint.logsumexp(-1), effect, spread)

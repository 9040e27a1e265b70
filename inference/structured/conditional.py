"""Users' weights given their selections and the shared weights: a multivariate Normal for each.

Weights are in units of their priors' scales, around their priors' means. Every tensor has chains in
dimension 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bpfis.inference.structured.layout import RowLayout
from bpfis.model.sparse.matrix import take

# A relaxed draw below this counts as off: its weight is not worth a place in a matrix.
FAINT = 0.02
# Single precision cannot factorise a matrix whose diagonal is much over a million times its least
# eigenvalue, as where ratings have next to no noise. Beyond that, the prior narrows.
JITTER = 2e-6


class Joint(NamedTuple):
    """A user's bias, vector and held cells, in that order."""

    mean: Tensor  # (users, chains, size)
    root: Tensor  # (users, chains, size, size): the covariance is rootᵀ root
    variance: Tensor  # its diagonal
    precision: Tensor  # the diagonal of its inverse

    @classmethod
    def of(cls, gram: Tensor, gradient: Tensor) -> "Joint":
        """From the curvature and the gradient of the log-likelihood at the prior's mean."""
        diagonal = gram.diagonal(dim1=2, dim2=3)
        precision = diagonal.add_((JITTER * diagonal).clamp_(min=1)).clone()
        unit = torch.eye(gram.shape[-1], device=gram.device)
        lower = torch.linalg.cholesky_ex(gram.mT, upper=True).L.mT
        root = torch.linalg.solve_triangular(
            lower, unit, upper=False, left=False
        )  # the quicker side
        mean = (gradient[:, :, None] @ root.mT @ root)[:, :, 0]
        return cls(mean, root, root.square().sum(2), precision)

    def divergence(self) -> Tensor:
        """The KL from the prior, of all users together."""
        spread = self.variance.sum() - self.mean.numel()
        return (self.mean.square().sum() + spread) / 2 - self.root.diagonal(0, 2, 3).log().sum()


class CellFit(NamedTuple):
    """What a user's rows say along each cell's column x. Each is (cells, chains).

    `u` is the slope of the log-likelihood in the cell's effect, which varies with the weights.
    """

    slope: Tensor  # the mean of u
    whole: Tensor  # the curvature with all weights held
    curvature: Tensor  # and with them summed out
    kept: Tensor  # the share of its own weight's prior variance that is left


class Conditional(NamedTuple):
    weights: Joint
    cells: CellFit
    on: Tensor  # (cells, chains): the selections that it is given
    slot: Tensor  # (cells, chains): each one's place among its user's weights, or −1
    lean: Tensor  # (features' cells, chains, 1 + k): the covariance of `u` with the bias and vector


class RowFit(NamedTuple):
    """Each is (rows, chains), unless it says otherwise."""

    change: Tensor  # what the weights' means add to the score
    variance: Tensor  # of the score
    slope: Tensor  # of the log-likelihood in the score
    weight: Tensor  # its curvature
    curvature: Tensor  # the same, with the weights summed out
    lean: Tensor  # (rows, chains, 1 + k): the covariance of that slope with the bias and the vector
    white: (
        Tensor  # (users, chains, most, size): two slopes' covariance is an inner product of these
    )
    wanted: Tensor  # the most cells that a user had on


def given_rows(
    layout: RowLayout,
    slopes: Tensor,
    residual: Tensor,
    precision: Tensor,
    on: Tensor,
    scale: Tensor,
    room: int,
) -> tuple[Conditional, RowFit]:
    """Under a Normal likelihood, whose rows have this residual at the prior's mean.

    slopes: (rows, chains, 1 + k), of the scores in the bias and the vector. `on` and `scale` are
    each cell's selection and the scale of its own weight. The cost is cubic in the weights, so only
    up to `room` cells are held for a user. Any others that are on count as noise, which is exact
    for a cell with one row.
    """
    rows, width, spread = layout.rows, slopes.shape[2], on * scale
    active = (on > FAINT) & (scale > 0)
    slot, wanted = layout.slots(active)
    held, slot = active & (slot < room), slot.clamp_(max=room - 1)
    columns = spread.new_zeros(*spread.shape, room).scatter_(
        2, slot[..., None], (spread * held)[..., None]
    )
    loose = (spread * ~held).square_()
    noise = layout.squares[0] @ loose
    weight = precision / (1 + precision * noise)
    root = rows.padded(weight.sqrt()[..., None]) * rows.real[:, None, :, None]
    design = rows.padded(torch.cat([slopes, layout.entries @ columns], 2)).mul_(root)
    target = rows.padded(residual[..., None]) * root
    weights = Joint.of(design.mT @ design, (target.mT @ design)[:, :, 0])

    # In the coordinates that make the weights independent, covariances are inner products.
    white = design @ weights.root.mT
    leverage = rows.flat(torch.linalg.vector_norm(white, dim=3)).square_().clamp_(max=1)
    slope = rows.flat((target - design @ weights.mean[..., None]) * root)[..., 0]
    white.mul_(root)
    lean = rows.flat(white @ -weights.root[..., :width])
    whole = layout.squares[1] @ weight
    explained = torch.linalg.vector_norm(layout.cells @ rows.flat(white), dim=2).square_()
    curvature = (whole - explained).clamp_(min=0)
    # Noise is independent by row, where a weight would be one for all of its cell's rows.
    common = (loose * curvature).mul_(layout.repeats).add_(1)
    curvature, of_cells = curvature.div_(common), (layout.cells @ slope).div_(common)

    # Those differences lose their digits where rows pin a weight, so its own entries are read.
    chain = torch.arange(on.shape[1], device=on.device)
    spot = ((layout.owner[:, None] * len(chain) + chain) * (width + room) + width + slot).flatten()
    mean, variance = (take(x.flatten(), spot).view_as(on) for x in (weights.mean, weights.variance))
    pinned = held & (variance < 0.5)
    cells = CellFit(
        torch.where(pinned, mean / spread, of_cells),
        whole,
        torch.where(pinned, (1 - variance) / spread**2, curvature),
        torch.where(held, variance, (1 - loose * curvature).clamp_(min=1e-6)),
    )
    first = layout.sizes[0]
    covariance = (weights.root.mT @ weights.root[..., :width]).flatten(0, 2)
    own = take(covariance, spot[: first * len(chain)]).view(first, len(chain), width)
    of_features = layout.of_features @ lean
    of_features = torch.where(pinned[:first, :, None], own / spread[:first, :, None], of_features)
    found = Conditional(weights, cells, on, torch.where(held, slot + width, -1), of_features)
    change, left = residual - slope / precision, 1 - leverage
    variance = (leverage + left * noise * weight) / precision
    return found, RowFit(change, variance, slope, weight, weight * left, lean, white, wanted.max())

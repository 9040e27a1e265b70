"""Slabs: what lies under the selections, and its prior."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.defaults import FLOOR, PAIR_FLOOR
from bpfis.model.mixtures import NORMAL, as_normals
from bpfis.model.terms import features
from bpfis.model.terms.term import Term
from bpfis.model.value import Value


class Slab(Value):
    """Features have Normal weights and embeddings, and a pair's weight is their inner product.

    For a prior of your own, subclass this and override `distribution`. Under the default model it
    is then the prior of users' own weights, unless `personal` is False.
    """

    personal: ClassVar[bool] = True
    own: "Slab | None" = None  # under the personal slab: the prior of tastes, if it is not Normal
    # The sites whose prior mean is 0, and is not learned.
    centred: ClassVar[tuple[str, ...]] = ("sitting", "feature_noise")
    # The sites whose scale may fall to next to nothing.
    shrunk: ClassVar[tuple[str, ...]] = ("feature_noise",)
    # The sites whose prior stays as it starts.
    fixed: ClassVar[tuple[str, ...]] = ()
    # Whether most pairs are expected to count for nothing, so that rows say little of their scale.
    sparse: ClassVar[bool] = True

    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        """The prior of the weights under the gates. A fit learns a scale for each source column.

        loc, scale: (weights, width). Where users share those weights, it matches their mean and
        their standard deviation.
        """
        return dist.Normal(loc, scale)

    def of_tastes(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return self.own.distribution(loc, scale) if self.own else dist.Normal(loc, scale)

    def terms(self, k: int, order: int) -> list[Term]:
        """The terms that selections switch on and off."""
        with_ids = [features.feature_ids(k)] if k else []
        sets = [self.set_term(k, size) for size in range(2, order + 1)]
        return [features.feature_weights(k), *with_ids, *sets]

    def set_term(self, k: int, order: int) -> Term:
        return features.embedding_products(k, order)

    @property
    def conjugate(self) -> bool:
        """Whether the prior is the Normal, which Gibbs needs."""
        return type(self).distribution is Slab.distribution and self.own is None


class Shared(Slab):
    """The embedding slab, with a prior of your own on features' weights. It prints as that."""

    personal = False

    def __init__(self, prior: Slab) -> None:
        self.prior = prior

    def __repr__(self) -> str:
        return repr(self.prior)

    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return self.prior.distribution(loc, scale)

    @property
    def conjugate(self) -> bool:
        return self.prior.conjugate


class Independent(Slab):
    """Each pair has a weight of its own, as in the paper."""

    def set_term(self, k: int, order: int) -> Term:
        return features.set_weights(order)


class Personal(Slab):
    """Each user has their own weight under each selection, beside an ungated one for everyone.

    Nothing under a gate has a mean that all users share, so off means "like everyone else", and on
    can mean either sign.
    """

    # A mean that a column's embeddings shared would pass a user's bias off as a taste for each.
    centred = (
        *Slab.centred,
        *("user", "item", "feature", "pair_population", "triple_population"),
        *("personal_weight", "personal_pair_weight", "personal_triple_weight"),
    )
    shrunk = (*Slab.shrunk, "feature", "population", "pair_population", "triple_population")

    def __init__(
        self, floor: float = FLOOR, pair_floor: float = PAIR_FLOOR, own: Slab | None = None
    ) -> None:
        self.floor, self.pair_floor = floor, pair_floor
        if own is not None and as_normals(own.distribution) != NORMAL:
            self.own = own

    def terms(self, k: int, order: int) -> list[Term]:
        terms = []
        for size in range(1, order + 1):
            start, floor = (0.2, self.floor) if size == 1 else (0.05, self.pair_floor)
            terms += [features.population(size), features.personal_weights(size, start, floor)]
        return [*terms, features.personal_means(k)] if k else terms


class Designed(Personal):
    """For a few features, or an experiment's conditions, each of which is expected to count.

    Shrinking their shared effects would leave every user to be on instead, all in one direction.
    """

    shrunk = (*Slab.shrunk, "feature")
    sparse = False


class Laplace(Slab):
    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Laplace(loc, scale / math.sqrt(2))


class GroupLasso(Slab):
    """A feature's weight and embedding shrink together."""

    def distribution(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return _GroupLaplace(loc, scale)


class _GroupLaplace(dist.TorchDistribution):
    """The vector whose log-density is the group lasso's penalty."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = dist.constraints.real_vector

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.unit = loc, scale / math.sqrt(loc.shape[-1] + 1)
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        direction = torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape))
        length = dist.Gamma(torch.full_like(direction[..., :1], direction.shape[-1]), 1.0).sample()
        return self.loc + self.unit * length * torch.nn.functional.normalize(direction, dim=-1)

    def log_prob(self, value: Tensor) -> Tensor:
        width = self.event_shape[0]
        sphere = math.log(2) + width / 2 * math.log(math.pi) - math.lgamma(width / 2)
        length = torch.linalg.vector_norm((value - self.loc) / self.unit, dim=-1)
        return -length - self.unit.log().sum(-1) - sphere - math.lgamma(width)

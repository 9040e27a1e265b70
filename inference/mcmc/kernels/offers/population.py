"""Exact draws of what users' part-worths gather around, given those that are on."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bpfis.inference.mcmc.target import Target
from bpfis.model.priors import ATTENDANCE_PRIOR, LOADING_PRIOR, ScalePrior


class SharedValues(NamedTuple):
    """Of one chain."""

    feature: np.ndarray  # (features, 1 + k)
    prior_scale: np.ndarray  # (columns, 1 + k) of those
    scale: np.ndarray  # (features,) of own weights
    rate: np.ndarray  # (features,) of the gates; 1 where they stay on


class PopulationStep:
    """It works on one chain's arrays, in place: a step is too small to be worth a tensor's cost."""

    def __init__(self, target: Target, random: np.random.Generator) -> None:
        system, attributes = target.system, target.batch.attributes
        assert attributes is not None
        self.leader, self.none, self.random = attributes.leader.numpy(), attributes.none, random
        self.prior = ScalePrior.of(system, system.weights["personal_weight"])
        self.column = target.priors.design.gated_field.numpy()
        self.learns_scales = attributes.learns_scales
        self.learns_rates = system.selects and target.priors.learns("gate")

    def __call__(
        self, shared: SharedValues, weight: np.ndarray, vector: np.ndarray, gate: np.ndarray
    ) -> None:
        """Each whole weight that is on stays as it is, and so do the scores.

        For each feature that is a regression on users' vectors. Own weights that are off tell
        nothing, and are drawn afresh.
        """
        random, (features, width), leader = self.random, shared.feature.shape, self.leader
        own, on = (x.reshape(len(vector), features) for x in (weight, gate))
        slopes = np.column_stack([np.ones(len(vector)), vector[:, 1:]])
        weighted = (on / shared.scale**2).T[:, None] * slopes.T  # (features, 1 + k, users)
        precision = shared.prior_scale[self.column] ** -2
        gram = weighted @ slopes + precision[..., None] * np.eye(width)
        pull = weighted @ own.T[..., None] - (precision * shared.feature)[..., None]
        pull += np.linalg.cholesky(gram) @ random.standard_normal(pull.shape)
        shift = np.linalg.solve(gram, pull)[..., 0]
        shared.feature[:] += shift
        own -= slopes @ shift.T

        counts = on.sum(0)
        if self.learns_scales:
            floor, centre, strength = self.prior
            squares = strength * centre**2 + np.bincount(leader, (on * own**2).sum(0))
            freedom = strength + np.bincount(leader, counts)
            scale = np.sqrt(squares / random.chisquare(freedom))[leader]
            shared.scale[:] = np.where(scale >= floor, scale, shared.scale)
            shared.prior_scale[:, 1:] = self._loading_scale(shared.feature[:, 1:])
        own[:] = np.where(on > 0, own, shared.scale * random.standard_normal(own.shape))
        if self.learns_rates:
            rates = random.beta(
                ATTENDANCE_PRIOR[0] + counts, ATTENDANCE_PRIOR[1] + len(on) - counts
            )
            shared.rate[:] = rates.clip(1e-6, 1 - 1e-6)[leader]
            shared.rate[self.none : self.none + 1] = 1

    def _loading_scale(self, vectors: np.ndarray) -> float:
        """An exact draw under the cap, by inverting its distribution function."""
        centre, strength, cap = LOADING_PRIOR
        squares = strength * centre**2 + (vectors.astype(float) ** 2).sum()
        count = strength + vectors.size
        tail = special.chdtrc(count, squares / cap**2) * (1 - self.random.random())
        return float(np.sqrt(squares / special.chdtri(count, tail))) if tail else cap

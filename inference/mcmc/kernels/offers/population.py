"""Exact draws of what users' part-worths gather around, given those that are on."""

from typing import NamedTuple

import numpy as np

from bpfis.inference.mcmc.target import Target
from bpfis.model.priors import ATTENDANCE_PRIOR, ScalePrior


class SharedValues(NamedTuple):
    """Of one chain."""

    feature: np.ndarray  # (features, 1 + k)
    scale: np.ndarray  # (features,) of own weights
    rate: np.ndarray  # (features,) of the gates; 1 where they stay on


class PopulationStep:
    """It works on one chain's arrays, in place: a step is too small to be worth a tensor's cost."""

    def __init__(self, target: Target, precision: np.ndarray, random: np.random.Generator) -> None:
        """precision: (features, 1 + k) of the features' prior."""
        system, attributes = target.system, target.batch.attributes
        assert attributes is not None
        self.leader, self.none, self.random = attributes.leader.numpy(), attributes.none, random
        self.prior, self.precision = (
            ScalePrior.of(system, system.weights["personal_weight"]),
            precision,
        )
        self.learns_rates = system.selects and target.priors.learns("gate")

    def __call__(
        self, shared: SharedValues, weight: np.ndarray, vector: np.ndarray, gate: np.ndarray
    ) -> None:
        """Each whole weight that is on stays as it is, and so do the scores.

        For each feature that is a regression on users' vectors. Own weights that are off tell
        nothing, and are drawn afresh.
        """
        random, (features, width), leader = self.random, shared.feature.shape, self.leader
        own, on = weight.reshape(-1, features), gate.reshape(-1, features)
        slopes = np.column_stack([np.ones(len(vector)), vector[:, 1:]])
        weighted = (on / shared.scale**2).T[:, None] * slopes.T  # (features, 1 + k, users)
        gram = weighted @ slopes + self.precision[..., None] * np.eye(width)
        pull = weighted @ own.T[..., None] - (self.precision * shared.feature)[..., None]
        pull += np.linalg.cholesky(gram) @ random.standard_normal(pull.shape)
        shift = np.linalg.solve(gram, pull)[..., 0]
        shared.feature[:] += shift
        own -= slopes @ shift.T

        floor, centre, strength = self.prior
        counts = on.sum(0)
        squares = strength * centre**2 + np.bincount(leader, (on * own**2).sum(0))
        scale = np.sqrt(squares / random.chisquare(strength + np.bincount(leader, counts)))[leader]
        shared.scale[:] = np.where(scale >= floor, scale, shared.scale)
        own[:] = np.where(on > 0, own, shared.scale * random.standard_normal(own.shape))
        if self.learns_rates:
            rates = random.beta(
                ATTENDANCE_PRIOR[0] + counts, ATTENDANCE_PRIOR[1] + len(on) - counts
            )
            shared.rate[:] = rates.clip(1e-6, 1 - 1e-6)[leader]
            shared.rate[self.none : self.none + 1] = 1

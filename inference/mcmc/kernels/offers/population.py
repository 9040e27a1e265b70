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
        self.usual = system.likelihood.starting_scales["feature"][1]  # the scale of vectors
        self.learns_spread = attributes.learns_spread and system.k > 0
        assert target.batch.sets is not None
        if not system.k and target.batch.sets.width < 2 * len(target.batch.keys["users"]):
            # One choice each cannot show that people differ, so they are taken to differ little.
            self.prior = self.prior._replace(centre=LOADING_PRIOR[0])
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

        if self.learns_spread:
            shared.prior_scale[:, 1:] = self._spread(shared)
        floor, centre, strength = self.prior
        centre *= shared.prior_scale[0, 1] / self.usual if self.learns_spread else 1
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

    def _spread(self, shared: SharedValues) -> float:
        """The scale of features' vectors, by a Metropolis step.

        It is proposed given those vectors, under its cap, and judged by own weights' scales.
        """
        centre, strength, cap = LOADING_PRIOR
        vectors, old = shared.feature[:, 1:].astype(float), float(shared.prior_scale[0, 1])
        squares, count = strength * centre**2 + (vectors**2).sum(), strength + vectors.size
        tail = special.chdtrc(count, squares / cap**2) * (1 - self.random.random())
        new = float(np.sqrt(squares / special.chdtri(count, tail))) if tail else cap

        centres = self.prior.centre / self.usual * np.array([[old], [new]])
        ratios = (centres / shared.scale[np.unique(self.leader)]) ** 2
        before, after = self.prior.strength / 2 * (np.log(ratios) - ratios).sum(1)
        return new if self.random.exponential() > before - after else old

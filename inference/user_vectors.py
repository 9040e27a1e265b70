"""Drawing each user's bias and embedding, given their selections.

They were fitted on the same rows as the selections and multiply them, so holding them at a
point would make the inclusion probabilities overconfident.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bpfis.inference import noise
from bpfis.inference.regression import Grams, factor, unwhiten, whiten
from bpfis.model.batch import Batch
from bpfis.model.likelihoods import expected, log_density
from bpfis.model.matrix import Sparse, take

ACCEPTANCE = 0.6
LOGISTIC_WIDTH = 0.6  # about a standard Normal's


class UserVectors:
    """The score is linear in a user's vector: `design` (rows, chains, width) is its slope.

    Under the Normal likelihood the draw is exact. Otherwise it is a Metropolis step whose
    proposal goes part of the way along Newton's direction; the curvature and the length of the
    step adapt only during warm-up. Each method returns the new vectors and scores.
    """

    def __init__(self, likelihood: str, batch: Batch, generator: torch.Generator) -> None:
        self.likelihood, self.batch, self.generator = likelihood, batch, generator
        user = take(batch.query_user.columns, batch.query.columns)
        self.of_row = Sparse.pick(user, batch.query_user.width)
        self.grams = Grams(self.of_row.T)
        self.lower: Tensor | None = None
        self.stride = torch.tensor(0.5)
        self.centre = torch.zeros(())  # an estimate of the conditional mean, with less noise

    def set_prior(self, loc: Tensor, scale: Tensor) -> None:
        """loc, scale: (chains, width)"""
        self.loc, self.precision = loc, scale**-2

    def set_noise(self, log_noise: Tensor) -> None:
        """log_noise: (users, chains). `weight` is the precision of a row: 1 but for ratings."""
        self.log_noise = log_noise if self.likelihood == "normal" else torch.zeros_like(log_noise)
        self.weight = (-2 * self.log_noise).exp()

    def draw_noise(
        self, own: Tensor, score: Tensor, shared: Tensor, loc: Tensor, scale: Tensor
    ) -> Tensor:
        """A Metropolis step on the log of each user's own noise: (users, chains).

        The proposal is a heavy-tailed fit to the conditional, wherever the chain now is.
        """
        assert self.batch.response is not None
        squares = (self.of_row.T @ (self.batch.response[:, None] - score).square()) / (
            2 * shared
        ).exp()
        rows = self.of_row.T.lengths[:, None]

        def density(value: Tensor) -> Tensor:
            return -rows * value - (squares * (-2 * value).exp() + ((value - loc) / scale) ** 2) / 2

        # Newton's method, from where it would end if the prior were conjugate.
        prior = scale**-2 / 2
        mode = ((squares + prior * (2 * loc).exp()) / (rows + prior)).log() / 2
        for _ in range(3):
            scaled = squares * (-2 * mode).exp()
            curvature = 2 * scaled + scale**-2
            mode = mode + (scaled - rows - (mode - loc) / scale**2) / curvature
        width = LOGISTIC_WIDTH * curvature.rsqrt()

        def importance(value: Tensor) -> Tensor:
            standard = (value - mode) / width
            return density(value) - logsigmoid(standard) - logsigmoid(-standard)

        new = mode + width * noise.logistic(own, self.generator)
        accepted = noise.uniform(own, self.generator).log() < importance(new) - importance(own)
        return torch.where(accepted, new, own)

    def draw(
        self, vectors: Tensor, score: Tensor, design: Tensor, warming: bool
    ) -> tuple[Tensor, Tensor]:
        if self.likelihood == "normal" or warming or self.lower is None:
            self.lower = self._curvature(score, design)
        lower, shake = self.lower, noise.normal(vectors, self.generator)
        pull = whiten(lower, self._slope(vectors, score, design))
        self.centre = vectors + unwhiten(lower, pull)
        if self.likelihood == "normal":
            change = unwhiten(lower, pull + shake)
            return vectors + change, self._moved(score, design, change)

        stride = self.stride.to(vectors).expand(vectors.shape[:2])[..., None]
        spread = (stride * (2 - stride)).sqrt()
        forward = stride * pull + spread * shake
        change = unwhiten(lower, forward)
        new, new_score = vectors + change, self._moved(score, design, change)
        back = (forward + stride * whiten(lower, self._slope(new, new_score, design))) / spread
        ratio = self._gain(vectors, score, new, new_score) + (shake**2 - back**2).sum(-1) / 2
        ratio = ratio.nan_to_num(-torch.inf)
        if warming:
            factor_ = (ratio.clamp(max=0).exp() - ACCEPTANCE).exp()
            self.stride = (stride[..., 0] * factor_).clamp(0.01, 1.0)
        accepted = noise.uniform(ratio, self.generator).log() < ratio
        return self._keep(accepted, vectors, score, new, new_score)

    def climb(
        self, vectors: Tensor, score: Tensor, design: Tensor, steps: int = 5
    ) -> tuple[Tensor, Tensor]:
        """Damped Newton steps to the mode, then a shake: a start for a user with no fit yet."""
        length = torch.ones_like(vectors[..., :1])
        for _ in range(steps):
            lower = self._curvature(score, design)
            change = length * unwhiten(lower, whiten(lower, self._slope(vectors, score, design)))
            new, new_score = vectors + change, self._moved(score, design, change)
            better = self._gain(vectors, score, new, new_score) > 0
            length = torch.where(better[..., None], (2 * length).clamp(max=1), length / 3)
            vectors, score = self._keep(better, vectors, score, new, new_score)
        change = unwhiten(lower, noise.normal(vectors, self.generator))
        return vectors + change, self._moved(score, design, change)

    def _moved(self, score: Tensor, design: Tensor, change: Tensor) -> Tensor:
        return score + (self.of_row @ change).mul_(design).sum(-1)

    def _keep(
        self, moves: Tensor, vectors: Tensor, score: Tensor, new: Tensor, new_score: Tensor
    ) -> tuple[Tensor, Tensor]:
        of_rows = take(moves, self.of_row.columns)
        return torch.where(moves[..., None], new, vectors), torch.where(of_rows, new_score, score)

    def _gain(self, vectors: Tensor, score: Tensor, new: Tensor, new_score: Tensor) -> Tensor:
        prior = (self.precision * ((vectors - self.loc) ** 2 - (new - self.loc) ** 2)).sum(-1) / 2
        return prior + self.likelihood_gain(score, new_score)

    def likelihood_gain(self, score: Tensor, new_score: Tensor) -> Tensor:
        """(users, chains): the change in each user's log-likelihood."""
        log_noise = self.of_row @ self.log_noise
        before, after = (
            log_density(self.likelihood, self.batch, s, log_noise) for s in (score, new_score)
        )
        return self.of_row.T @ (after - before)

    def _slope(self, vectors: Tensor, score: Tensor, design: Tensor) -> Tensor:
        assert self.batch.response is not None
        surprise = self.batch.response[:, None] - expected(self.likelihood, self.batch, score)
        of_rows = (self.of_row.T @ (design * surprise[..., None])) * self.weight[..., None]
        return of_rows - self.precision * (vectors - self.loc)

    def _curvature(self, score: Tensor, design: Tensor) -> Tensor:
        if self.likelihood == "normal":
            gram = self.grams(design).mul_(self.weight[..., None, None])
            return factor(gram, self.precision)
        mean = expected(self.likelihood, self.batch, score)[..., None]
        if self.likelihood == "bernoulli":
            return factor(self.grams(design * (mean * (1 - mean)).sqrt()), self.precision)
        query = self.batch.query
        centred = design - query @ ((query.T @ (design * mean)) / (query.T @ mean))
        return factor(self.grams(centred.mul_(mean.sqrt())), self.precision)

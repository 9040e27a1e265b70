"""What a likelihood must say, which is one distribution, and all that follows from that."""

import math
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.model.rng import seeded
from bpfis.model.sparse.batch import Batch
from bpfis.model.sparse.design import Observations
from bpfis.model.sparse.matrix import like
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site
from bpfis.model.value import Value

NODES, INTERVAL_DRAWS = 16, 1000
# In log-odds, the floors on tastes are twice those in ratings' standard deviations: a logistic's
# is 1.8.
LOG_ODDS_UNIT = 2.0
# By name: a parameter's mean and standard deviation in each draw of a fit, (rows, draws) each.
Uncertain = dict[str, tuple[Tensor, Tensor]]


class Likelihood(Value):
    """How a row's score becomes its response.

    For one of your own, subclass this and write `distribution`. Fitting, the sampler of users'
    selections, predictions and the export to ArviZ then follow. The other methods are there to
    be overridden by closed forms. Scores are (rows, ...), and responses broadcast against them.
    """

    # How tables are read: "ratings" (any number; a user's last for an item counts), "clicks" (0
    # or 1; each row is a trial) or "choices" (no response).
    feedback: ClassVar[str] = "ratings"
    # Whether to shift and scale responses to a mean of 0 and a variance of 1 inside the model.
    standardised: ClassVar[bool] = False
    # Further real parameters of `distribution`, and the scale of each one's Normal(0, ·) prior.
    points: ClassVar[dict[str, float]] = {}
    observed: ClassVar[str] = "response"  # the name of its site
    metric: ClassVar[str] = "log loss"  # the name of `loss`
    conjugate: ClassVar[bool] = False  # whether a kernel makes it Normal, as full Gibbs needs
    starting_scales: ClassVar[dict[str, tuple[float, float]]] = {}  # in place of sites' own
    # Each response depends on its own row's score alone. If not, a shift of all scores cancels.
    by_row: ClassVar[bool] = True
    # Whether it predicts from the weights' means. If not, chains must keep many more draws.
    from_means: ClassVar[bool] = True
    most_step: ClassVar[float | None] = None  # of a taste, in its prior's scales
    # Whether items' own vectors take up what their features could say of an item with no rows.
    ids_absorb_features: ClassVar[bool] = False
    # The columns of a table of selections that count a cell's evidence, beside its `rows`.
    other_evidence: ClassVar[tuple[str, ...]] = ()
    # What is observed in a row of an export, where that is not its response: a name and a note.
    exported: ClassVar[tuple[str, str] | None] = None

    def distribution(self, score: Tensor, **parameters: Tensor) -> dist.TorchDistribution:
        """The distribution of each row's response."""
        raise NotImplementedError

    @property
    def chooses(self) -> bool:
        return self.feedback == "choices"

    @property
    def floor_unit(self) -> float:
        """Of the floors on tastes' scales. The score of a click or a choice is in log-odds."""
        return LOG_ODDS_UNIT if self.feedback in ("clicks", "choices") else 1.0

    def effect_unit(self, variance: Tensor) -> Tensor:
        """What the Monte Carlo errors of effects with such a variance are judged against."""
        return torch.full_like(variance, self.floor_unit)

    def outcomes(self, rows: Observations, counts: Tensor) -> Tensor | None:
        """What an export would observe of a choice that fell on each row. `counts` are items'."""
        return None

    @property
    def in_sets(self) -> bool:
        """Whether rows are the alternatives of choice sets."""
        return self.feedback == "sets"

    @property
    def parts(self) -> dict[Site, str]:
        """Sites of users or of features, and the one of `points` that each adds to."""
        return {}

    def parameters(self, batch: Any, values: Values) -> Values:
        """Each of `points`, as (rows, ...) or (1, ...)."""
        found = {name: values[name] for name in self.points}
        for site, name in self.parts.items():
            found[name] = found[name] + batch.entries(site.space) @ values[site.name][..., 0]
        return found

    def observe(self, batch: Any, score: Tensor, parameters: Values, observed: bool) -> None:
        """The last line of the model. Parallel draws are on the left of `score` here."""
        with pyro.plate("rows", len(batch), dim=-1, device=str(score.device)):
            response = batch.response if observed else None
            pyro.sample(self.observed, self.distribution(score, **parameters), obs=response)

    def log_prob(self, batch: Batch, score: Tensor, parameters: Values) -> Tensor:
        return self._log_prob(response_of(batch, score), score, parameters)

    def _log_prob(self, response: Tensor, score: Tensor, parameters: Values) -> Tensor:
        return self.distribution(score, **parameters).log_prob(response)

    def gradients(
        self, response: Tensor, score: Tensor, parameters: Values
    ) -> tuple[Tensor, Tensor, Values]:
        """The whole log-likelihood; and its gradients in the scores, and in each parameter.

        A parameter's is for each row, where that is cheap. score: (points, rows, chains)
        """
        with torch.enable_grad():
            given = {
                n: x.detach().expand(score.shape[1:]).requires_grad_()
                for n, x in parameters.items()
            }
            total = self._log_prob(response, score := score.detach().requires_grad_(), given).sum()
            slope, *rest = torch.autograd.grad(
                total, [score, *given.values()], materialize_grads=True
            )
        return total.detach(), slope, dict(zip(given, rest, strict=True))

    def information(self, name: str, gradient: Tensor, rows: int) -> Tensor:
        """About the curvature of so many rows' log-likelihood in one of `points`."""
        return gradient.square().sum()

    def sample(self, batch: Batch, score: Tensor, parameters: Values, seed: int) -> Tensor:
        with seeded(seed, score.device):
            return self.distribution(score, **parameters).sample()

    def check(self, response: Tensor) -> Tensor:
        """Whether each response is one that the distribution can give."""
        zero = response.new_zeros(())
        support = self.distribution(zero, **dict.fromkeys(self.points, zero)).support
        return (support or dist.constraints.real).check(response)

    def best_constant(self, response: Tensor) -> Tensor:
        """(1,): the one score that fits best, from which a fit's offset starts."""
        scores = torch.linspace(-12, 12, 97, device=response.device)
        values, counts = response[:: -(-len(response) // 50_000)].unique(return_counts=True)
        given = dict.fromkeys(self.points, scores.new_zeros(()))
        fit = (counts[:, None] * self._log_prob(values[:, None], scores, given)).sum(0)
        return scores[fit.nan_to_num(-torch.inf).argmax(0, keepdim=True)]

    def loss(self, response: Tensor, score: Tensor, parameters: Values) -> Tensor:
        """Each row's part of the validation metric, which is `mean_loss` of their mean."""
        return -self._log_prob(response, score, parameters)

    def losses(self, rows: Observations, score: Tensor, parameters: Values) -> Tensor:
        assert rows.response is not None
        return self.loss(rows.response, score, parameters)

    def mean_loss(self, mean: float) -> float:
        return mean

    def loss_in_units(self, loss: Any, spread: float) -> Any:
        """The metric, for responses that were divided by `spread`."""
        return loss + self.log_unit(spread)

    def log_unit(self, spread: float) -> float:
        """What a log-density loses when responses are multiplied by `spread`."""
        return math.log(spread)

    # What the samplers need.

    def alternatives(self, rows: Observations) -> int:
        """How many items `with_alternatives` draws for each user, or each row with a context."""
        return 0

    def with_alternatives(self, rows: Observations, counts: Tensor, rng: Any) -> Observations:
        """Rows sorted by user, and what they were chosen over. `counts` are the items' rows."""
        return rows

    def watched(self, batch: Batch, score: Tensor) -> Tensor:
        """What must settle for predictions to have converged, in the units of a score."""
        return score

    def gain(self, response: Tensor, score: Tensor, change: Tensor, **given: Tensor) -> Tensor:
        """What a row's log-likelihood gains when `change` is added to its score."""
        after = self._log_prob(response, score + change, given)
        return after - self._log_prob(response, score, given)

    # What predictions need. A row's score is Normal(mean, sd) under the posterior.

    def shown(self, score: Tensor, parameters: Values) -> Tensor:
        """What users see as the score."""
        return score

    def summary(self, mean: Tensor, sd: Tensor, parameters: Uncertain, level: float) -> Values:
        """The mean and sd of each row's response, and the interval lower to upper."""
        scores, weights = quadrature(mean, sd)
        given = {name: loc.mean(1, keepdim=True) for name, (loc, _) in parameters.items()}
        response = self.distribution(scores, **given)
        expected = response.mean @ weights
        variance = (response.variance + (response.mean - expected[:, None]).square()) @ weights
        steps = torch.arange(INTERVAL_DRAWS, device=mean.device).to(mean) + 0.5
        scores = mean[:, None] + sd[:, None] * torch.special.ndtri(steps / INTERVAL_DRAWS)
        with seeded(0, mean.device):
            draws = self.distribution(scores, **given).sample().sort(1).values
        tail = int((1 - level) / 2 * INTERVAL_DRAWS)
        ends = {"lower": draws[:, tail], "upper": draws[:, -1 - tail]}
        return {"mean": expected, "sd": variance.sqrt()} | ends

    def log_predictive(
        self, response: Tensor, mean: Tensor, sd: Tensor, parameters: Uncertain
    ) -> Tensor:
        scores, weights = quadrature(mean, sd)
        given = {name: loc.mean(1, keepdim=True) for name, (loc, _) in parameters.items()}
        return (self._log_prob(response[:, None], scores, given) + weights.log()).logsumexp(1)


def response_of(batch: Batch, score: Tensor) -> Tensor:
    assert batch.response is not None, "these rows have no response"
    return like(batch.response, score)


def quadrature(mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite points (rows, nodes), and their weights."""
    nodes, weights = (mean.new_tensor(part) for part in np.polynomial.hermite_e.hermegauss(NODES))
    return mean[:, None] + sd[:, None] * nodes, weights / math.sqrt(2 * math.pi)


def normal_summary(mean: Tensor, sd: Tensor, level: float) -> Values:
    half = torch.special.ndtri(mean.new_tensor(0.5 + level / 2)) * sd
    return {"mean": mean, "sd": sd, "lower": mean - half, "upper": mean + half}

"""The sizes and priors of the literal model."""

from dataclasses import dataclass
from typing import Any

from bpfis.model.defaults import GATE_PRIOR, USED_PRIOR
from bpfis.model.heredity import WEAK, Heredity
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.priors import RATE_STRENGTH, TYPICAL_RATE


@dataclass(frozen=True)
class Story:
    """Scales are standard deviations. None is the slab's own default.

    Under the personal slab those are the default fit's: each feature and each pair draws its rate,
    and ratings have heavy tails.
    """

    users: int
    items: int
    k: int = 4
    order: int = 2
    heredity: Heredity = WEAK
    pi1: float | None = None  # 0.5 under the embedding slab
    pi2: float = 0.5
    pair_rate: float | None = None  # how often an allowed set is on; 1 under the embedding slab
    groups: int = 0  # 0: everyone selects at pi1. Otherwise each group draws its own rates.
    rate_strength: float = RATE_STRENGTH
    independent_pairs: bool = False  # the paper's slab: a Normal for each pair
    weight_scale: float = 1.0
    pair_scale: Any = None  # 0.5, or under the personal slab 1
    bias_scale: float = 0.5
    id_scale: float = 0.3
    noise: float = 1.0
    noise_spread: float = 0.0  # of the log of each user's own noise
    heavy_tails: bool | None = None  # Student-t noise, times a factor for each feature
    feature_noise_scale: float = 0.1  # of the logs of those factors
    offset: float = 0.0
    population_scale: float = 0.0  # of each feature's ungated effect; 0 leaves it out
    side_scale: float = 0.2  # of the biases and embeddings of features that have no gate
    likelihood: str | Likelihood = "normal"  # or "ordinal", "bernoulli", "softmax", "logit"
    slab: str = "embedding"  # or "personal", or for choices among offers "attendance"
    choices: int = 10  # that each user makes under the softmax, where they are not observed
    sitting_scale: float = 0.2  # of the bias of each sitting
    slope_scale: float = 0.2  # of the slopes of ids' priors on who rated what
    # Under the attendance slab: of features' means and embeddings, and of pairs' means.
    mean_scale: float = 3.0
    loading_scale: float = 0.33
    pair_mean_scale: float = 0.3
    # Under the personal slab: the Beta priors of the rates that are not given.
    rate_prior: tuple[float, float] = GATE_PRIOR
    pair_rate_prior: tuple[float, float] = USED_PRIOR
    cuts: tuple[float, ...] = (-1.5, -0.5, 0.5, 1.5)  # between ordinal ratings, which count from 1

    def __post_init__(self) -> None:
        if self.slab not in ("embedding", "personal", "attendance"):
            raise ValueError(f"slab is {self.slab!r}; it must be embedding, personal or attendance")
        personal = self.slab != "embedding"
        if self.pair_rate not in (None, 1) and not personal:
            raise ValueError("pair_rate is for the personal slab")
        defaults = {"pi1": 0.5, "pair_rate": 1.0, "pair_scale": 0.5, "heavy_tails": False}
        if personal:
            defaults = {"pair_scale": 1.0, "heavy_tails": True}
            defaults |= {"pi1": TYPICAL_RATE} if self.groups else {}
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    def embedding_scale(self, order: int = 2) -> float:
        """The scale at which a product of `order` embeddings sums to a weight of `pair_scale`."""
        return float((self.pair_scale**2 / max(self.k, 1)) ** (0.5 / order))

"""Where some chains are. Every tensor has chains in dimension 1, and none is changed in place."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site


class Grouping(NamedTuple):
    group: Tensor  # (users, chains, groups), one-hot
    membership: Tensor  # likewise: its conditional probability
    evidence: Tensor  # (cells, chains): what warm-up found the rows to say of each gate


@dataclass(frozen=True, eq=False)
class State:
    values: Values  # the sites and the hyperparameters
    score: Tensor  # (rows, chains)
    latent: Tensor | None = None  # of ordinal ratings
    row_noise: Tensor | None = None  # what each row's Gamma weight adds to the log of its noise
    working: tuple[Tensor, Tensor] | None = None  # of clicks: a Normal response, and its precision
    grouping: Grouping | None = None
    # Conditionals, as kernels last found them. They have less noise than the draws.
    means: Mapping[Site, Tensor] = field(default_factory=dict)  # a selection's is its probability
    chances: Mapping[int, Tensor] = field(default_factory=dict)  # by order: that a cell is on
    when_on: Mapping[Site, Tensor] = field(default_factory=dict)  # own weights, were they on

    def moved(self, values: Values, score: Tensor | None = None, **parts: Any) -> "State":
        """With some values replaced. Conditionals among `parts` are added to those it has."""
        for name in parts.keys() & {"means", "chances", "when_on"}:
            parts[name] = {**getattr(self, name), **parts[name]}
        score = self.score if score is None else score
        return replace(self, values=self.values | values, score=score, **parts)

    def switched_on(self) -> "State":
        """With each own weight as it would be were its cell on."""
        return self.moved({site.name: weight for site, weight in self.when_on.items()})


class Step(NamedTuple):
    rng: torch.Generator
    number: int = 1  # how many sweeps came before
    warm_up: bool = False  # proposals may adapt
    tempering: float = 0.0  # added to the log of the noise
    long: bool = False  # the chain has arrived, and will run for long

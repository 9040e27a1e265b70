"""What a user can set, checked once. It imports no torch, so that `--help` is quick."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from bpfis.model.priors import HEREDITIES, Heredity

# Each system of the study, as changes to the default structure.
MODELS: dict[str, dict[str, Any]] = {
    "bp-fm": {},
    "bp-nfm": {},
    "fis": {},
    "fm": {"selects": False},
    "nfm": {"selects": False},
    "afm": {"selects": False},
    "sfm": {"selects": False, "slab": "group-lasso"},
    "laplace-fm": {"selects": False, "slab": "laplace"},
    "pfm": {"selects": False, "own_order": 2},
    "poly2": {"selects": False, "k": 0, "independent_pairs": True, "own_order": 1},
    "linear": {"selects": False, "k": 0, "order": 1},
}

CHOICES: dict[str, tuple[Any, ...]] = {
    "model": tuple(MODELS),
    "likelihood": ("auto", "normal", "bernoulli", "softmax"),
    "order": (2, 3),
    "learn_rates": (None, "overall", "feature"),
    "slab": ("embedding", "independent"),
    "pairs": ("auto", "exact", "pooled"),
    "refine": (None, "gibbs"),
    "preset": (None, "paper"),
}

# Chosen on validation data, and the same for every data set.
_RATED = {"k": 16, "epochs": 60, "learning_rate": 0.25, "kl_weight": 0.8, "max_gated": 1000}
_CHOSEN = {"k": 64, "epochs": 20, "learning_rate": 0.25, "kl_weight": 0.5, "max_gated": 48}
DEFAULTS: dict[str, dict[str, Any]] = {
    "normal": _RATED | {"history": False},
    "bernoulli": _RATED | {"history": False},
    "softmax": _CHOSEN | {"history": True},
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means the default for the likelihood. docs/reference.md describes each setting."""

    model: str = "bp-fm"
    likelihood: str = "auto"
    heredity: str | Heredity = "weak"
    pi1: float | Mapping[str, float] = 0.5
    pi2: float = 0.5
    learn_rates: str | None = None
    k: int | None = None
    order: int = 2
    groups: int | str | None = None
    segments: str | None = None
    share_selections: bool = False
    population: bool = True
    user_noise: bool = True
    slab: str = "embedding"
    pairs: str = "auto"
    min_support: int = 100
    max_gated: int | None = None
    history: bool | None = None
    preset: str | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    kl_weight: float | None = None
    batch_size: int | None = None
    refine: str | None = None
    sweeps: int = 200
    seed: int = 0
    device: str = "auto"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                _refuse(name, getattr(self, name), f"one of {', '.join(map(str, choices))}")
        if not isinstance(self.heredity, Heredity) and self.heredity not in tuple(HEREDITIES):
            _refuse("heredity", self.heredity, "strong, weak, none or a bpfis.Heredity")
        self._check_numbers()
        self._check_combinations()

    def _check_numbers(self) -> None:
        least = {"k": 1, "min_support": 0, "max_gated": 0, "epochs": 1, "batch_size": 1}
        least |= {"sweeps": 5, "seed": 0} | ({} if self.groups == "auto" else {"groups": 1})
        optional = {part.name for part in fields(self) if part.default is None}
        for name, minimum in least.items():
            value = getattr(self, name)
            if value is None and name in optional:
                continue
            if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
                _refuse(name, value, f"a whole number, {minimum} or more")
            object.__setattr__(self, name, int(value))
        for name in ("learning_rate", "kl_weight"):
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                    _refuse(name, value, "a number above 0")
                object.__setattr__(self, name, float(value))
        if isinstance(self.pi1, Mapping):
            rates = {str(key): _rate(f"pi1[{key!r}]", rate) for key, rate in self.pi1.items()}
            object.__setattr__(self, "pi1", rates)
        else:
            object.__setattr__(self, "pi1", _rate("pi1", self.pi1))
        object.__setattr__(self, "pi2", _rate("pi2", self.pi2, closed=True))

    def _check_combinations(self) -> None:
        personal = self.model in ("bp-fm", "bp-nfm")
        plain = self.model in ("bp-fm", "fm") and self.slab == "embedding" and not self.preset
        clashes = {
            "refine='gibbs' needs the model bp-fm or fm, with the embedding slab and personal "
            "selections": self.refine and (not plain or self.share_selections),
            "groups need personal selections: the model bp-fm or bp-nfm": (
                self.groups or self.segments
            )
            and not personal,
            "give groups or segments, not both": self.groups and self.segments,
            "share_selections needs groups or segments": self.share_selections
            and not (self.groups or self.segments),
            "order=3 needs the embedding slab, and one of the models bp-fm, bp-nfm, fis, fm and "
            "nfm": self.order == 3
            and (
                self.model not in ("bp-fm", "bp-nfm", "fis", "fm", "nfm")
                or self.slab != "embedding"
                or self.preset
            ),
            "slab='independent' needs the model bp-fm, fis or fm": self.slab == "independent"
            and self.model not in ("bp-fm", "fis", "fm"),
            "preset='paper' needs the model bp-fm or bp-nfm, with no groups, learned rates or "
            "pooled pairs": self.preset
            and (
                not personal
                or self.groups
                or self.segments
                or self.learn_rates
                or self.pairs == "pooled"
            ),
            "a learned pi2 needs a prior mean strictly between 0 and 1": self.learn_rates
            and self.pi2 in (0, 1),
        }
        for message, clash in clashes.items():
            if clash:
                raise ValueError(message)

    @property
    def rule(self) -> Heredity:
        return self.heredity if isinstance(self.heredity, Heredity) else HEREDITIES[self.heredity]

    def resolved(self, likelihood: str) -> "Settings":
        """These settings with the likelihood's defaults filled in."""
        if self.refine and likelihood != "normal":
            raise ValueError("refine='gibbs' is for ratings; these are clicks or implicit feedback")
        if self.history and (likelihood != "softmax" or self.preset):
            raise ValueError("history=True is for implicit feedback, without a preset")
        defaults = DEFAULTS[likelihood] | (
            {"kl_weight": 1.0, "history": False} if self.preset else {}
        )
        if self.refine:
            defaults["epochs"] = 20  # SVI then only has to find the chain a start
        missing: dict[str, Any] = {
            name: value for name, value in defaults.items() if getattr(self, name) is None
        }
        return replace(self, likelihood=likelihood, **missing)

    def as_json(self) -> dict[str, Any]:
        plain = {part.name: getattr(self, part.name) for part in fields(self)}
        if isinstance(self.heredity, Heredity):
            plain["heredity"] = vars(self.heredity).copy()
        return plain

    @classmethod
    def from_json(cls, plain: Mapping[str, Any]) -> "Settings":
        heredity = plain["heredity"]
        return cls(
            **{
                **plain,
                "heredity": Heredity(**heredity) if isinstance(heredity, dict) else heredity,
            }
        )


def _rate(name: str, value: Any, closed: bool = False) -> float:
    if not isinstance(value, Real) or not (0 < float(value) < 1 or (closed and value in (0, 1))):
        _refuse(name, value, "a probability" if closed else "a probability above 0 and below 1")
    return float(value)


def _refuse(name: str, value: Any, wanted: str) -> None:
    raise ValueError(f"{name} is {value!r}; it must be {wanted}")

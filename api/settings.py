"""What a user can set. Validation, the command line's flags and their help all come from here.

It imports nothing heavy until a value is checked, so that `--help` is quick.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from annotated_types import Ge, Gt, Le, Lt

from bpfis.model.defaults import FLOOR, GATE_PRIOR, PAIR_FLOOR, USED_PRIOR
from bpfis.model.heredity import HEREDITIES, Heredity
from bpfis.model.names import LIKELIHOODS, SLABS, SYSTEMS

if TYPE_CHECKING:
    from bpfis.model.system import System

    SystemName = str
    LikelihoodName = str
    SlabName = str
    HeredityName = str
else:
    SystemName, SlabName = Literal[*SYSTEMS], Literal["auto", *SLABS]
    LikelihoodName, HeredityName = Literal["auto", *LIKELIHOODS], Literal[*HEREDITIES]


class Own(NamedTuple):
    """Marks an object of the user's own, which must be an instance of this public class."""

    name: str


Count = Annotated[int, Ge(1), "a whole number, 1 or more"]
Natural = Annotated[int, Ge(0), "a whole number, 0 or more"]
Sweeps = Annotated[int, Ge(5), "a whole number, 5 or more"]
Chains = Annotated[int, Ge(1), Le(30), "a whole number from 1 to 30"]
Positive = Annotated[float, Gt(0), Lt(math.inf), "a number above 0"]
Weight = Annotated[float, Ge(0), Lt(math.inf), "a number, 0 or more"]
Rate = Annotated[float, Gt(0), Lt(1), "a probability above 0 and below 1"]
Rates = Annotated[Mapping[Any, Rate], "a mapping from features to such probabilities"]
Probability = Annotated[float, Ge(0), Le(1), "a probability"]
Share = Annotated[float, Gt(0), Le(1), "a probability above 0"]
Beta = Annotated[tuple[Positive, Positive], "two numbers above 0"]
Switch = Annotated[bool, "true or false"]
Text = Annotated[str, "text"]
OwnHeredity = Annotated[Heredity, "a bpfis.Heredity"]
OwnLikelihood = Annotated[Any, Own("Likelihood"), "an instance of a bpfis.Likelihood"]
OwnSlab = Annotated[Any, Own("Slab"), "an instance of a bpfis.Slab"]


class Needs(NamedTuple):
    """What a setting needs if it is to have any effect."""

    text: str
    met: Callable[["Settings", "System"], object]


RATED = ("normal", "ordinal")
SELECTS = Needs("a model with selections", lambda _, system: system.selects)
COINS = Needs("a heredity with coins", lambda s, system: system.selects and s.rule.has_coin)
PAIRS = Needs("a model with pairs", lambda _, system: system.orders)
EMBEDDINGS = Needs("a model with embeddings", lambda s, system: system.k or s.preset)
NO_PRESET = Needs("a fit without a preset", lambda s, _: not s.preset)
RATINGS = Needs("the normal or the ordinal likelihood", lambda s, _: s.likelihood in RATED)
ANY_RATINGS = Needs("ratings", lambda _, system: system.likelihood.feedback == "ratings")
MEAN_FIELD = Needs("the mean-field guide", lambda s, system: not s.structured(system))
GIBBS = Needs("full Gibbs chains", lambda s, _: s.refine)
POPULATION = Needs(
    "a model with population effects",
    lambda s, system: (system.selects or system.tastes) and not s.preset,
)
PERSONAL = Needs("the personal slab", lambda _, system: system.tastes)
FLOORS = Needs("the personal slab", lambda s, _: s.personal)
OWN_RATES = Needs(
    "a fit with no pi1, learn_rates or groups",
    lambda s, _: not (s.pi1 or s.learn_rates or s.groups or s.segments),
)
PAIR_RATES = Needs("a fit with no pair_rate", lambda s, _: s.pair_rate is None)
FREE_SLAB = Needs("a model with no slab of its own", lambda s, system: system.slab == s.own("slab"))

PI1 = 0.5
SWAPPED = ("rate_prior", "pair_rate_prior", "floor", "pair_floor")  # a study takes several of each
MODEL, SELECTION, FITTING = "the model", "selections", "fitting"


def setting(default: Any, group: str, help: str, *needs: Needs) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "needs": needs})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means the default for the kind of feedback. docs/reference.md describes each setting."""

    model: SystemName = setting("bp-fm", MODEL, "the system to fit")
    likelihood: LikelihoodName | OwnLikelihood = setting(
        "auto", MODEL, "by default, as the table suggests"
    )
    slab: SlabName | OwnSlab = setting(
        "auto", MODEL, "what lies under the gates; personal for bp-fm", FREE_SLAB
    )
    k: Natural | None = setting(None, MODEL, "embedding size", EMBEDDINGS)
    order: Literal[2, 3] = setting(2, MODEL, "3 adds triples of features", PAIRS)
    population: Switch = setting(True, MODEL, "an ungated effect beside each gated one", POPULATION)
    user_noise: Switch = setting(True, MODEL, "a noise for each user", RATINGS, NO_PRESET)
    heavy_tails: Switch = setting(
        True, MODEL, "Student-t noise, which features can widen", RATINGS, NO_PRESET
    )
    who_rated: Switch = setting(
        True, MODEL, "who rated what informs the priors", ANY_RATINGS, NO_PRESET
    )
    sittings: Switch = setting(True, MODEL, "a bias for each, given times", ANY_RATINGS, NO_PRESET)
    history: Switch | None = setting(None, MODEL, "lists draw on what each user chose before")
    preset: Literal["paper"] | None = setting(None, MODEL, "the paper's own slab and training")

    heredity: HeredityName | OwnHeredity = setting("weak", SELECTION, "the pairs' prior", SELECTS)
    pi1: Rate | Rates | None = setting(
        None, SELECTION, f"a gate's prior (default: learned, or {PI1})", SELECTS
    )
    pi2: Probability = setting(0.5, SELECTION, "prior probability of a pair's coin", COINS)
    pair_rate: Share | None = setting(
        None,
        SELECTION,
        "how often an allowed pair is on (default: learned)",
        SELECTS,
        PAIRS,
        PERSONAL,
    )
    rate_prior: Beta = setting(
        GATE_PRIOR, SELECTION, "the Beta prior of each feature's rate", SELECTS, FLOORS, OWN_RATES
    )
    pair_rate_prior: Beta = setting(
        USED_PRIOR, SELECTION, "the same, of each pair's", SELECTS, FLOORS, PAIRS, PAIR_RATES
    )
    floor: Positive = setting(FLOOR, SELECTION, "the least scale of a taste", SELECTS, FLOORS)
    pair_floor: Positive = setting(
        PAIR_FLOOR, SELECTION, "the same, for a pair", SELECTS, FLOORS, PAIRS
    )
    learn_rates: Literal["overall", "feature"] | None = setting(
        None, SELECTION, "learn pi1 and pi2 in this way, not the slab's own", SELECTS
    )
    pairs: Literal["auto", "exact", "pooled"] = setting(
        "auto",
        SELECTION,
        "keep every pair and its coin, or pool the coins (an approximation)",
        PAIRS,
    )
    min_support: Natural = setting(100, SELECTION, "rows that a gate needs", NO_PRESET)
    max_gated: Natural | None = setting(None, SELECTION, "the most features to gate", NO_PRESET)
    groups: Count | Literal["auto"] | None = setting(
        None, SELECTION, "a number of groups of users, or auto"
    )
    segments: Text | Natural | None = setting(
        None, SELECTION, "the user table's column of known groups"
    )
    share_selections: Switch = setting(False, SELECTION, "each group has one set of selections")

    epochs: Count | None = setting(None, FITTING, "passes of SVI (default: until converged)")
    learning_rate: Positive | None = setting(None, FITTING, "the size of SVI's steps")
    kl_weight: Weight | None = setting(
        None, FITTING, "below 1, tempers the weights' KL", MEAN_FIELD
    )
    batch_size: Count | None = setting(None, FITTING, "rows that are worked on at once")
    refine: Literal["auto", "gibbs", "none"] | None = setting(
        "auto", FITTING, "full Gibbs chains after SVI, but not for implicit feedback"
    )
    chains: Chains = setting(2, FITTING, "how many", GIBBS)
    sweeps: Sweeps | None = setting(None, FITTING, "of each (default: until converged)", GIBBS)
    seed: Natural = setting(0, FITTING, "repeats a CPU run exactly")
    device: Any = setting("auto", FITTING, "auto, cpu, cuda or cuda:N")

    def __post_init__(self) -> None:
        for part in fields(self):
            object.__setattr__(self, part.name, _checked(part.name, getattr(self, part.name)))
        if self.refine == "none":
            object.__setattr__(self, "refine", None)
        if isinstance(self.pi1, Mapping):
            object.__setattr__(self, "pi1", {str(name): rate for name, rate in self.pi1.items()})
        if self.groups and self.segments:
            raise ValueError("give `groups=` or `segments=`, not both")
        if self.share_selections and not (self.groups or self.segments):
            raise ValueError("`share_selections=` needs `groups=` or `segments=`")
        if self.learn_rates and self.pi2 in (0, 1):
            raise ValueError("a learned pi2 needs a prior mean strictly between 0 and 1")

    @property
    def rule(self) -> Heredity:
        return self.heredity if isinstance(self.heredity, Heredity) else HEREDITIES[self.heredity]

    @property
    def personal(self) -> bool:
        """Whether the slab is the personal one, maybe with a prior of the user's own."""
        return self.slab == "personal" if isinstance(self.slab, str) else self.slab.personal

    def own(self, name: Literal["likelihood", "slab"]) -> Any:
        """The part that a setting names or holds."""
        from bpfis.model.names import part

        value, names = getattr(self, name), {"likelihood": LIKELIHOODS, "slab": SLABS}[name]
        if name == "likelihood" and value in RATED:
            return part(names, value)(self.user_noise, self.heavy_tails)
        if name == "slab" and self.personal:
            own = None if isinstance(value, str) else value
            return part(names, "personal")(self.floor, self.pair_floor, own)
        return part(names, value)() if isinstance(value, str) else value

    def structured(self, system: "System") -> bool:
        """Whether SVI fits the structured guide. Otherwise it fits the mean-field one."""
        shared, likelihood = self.model == "fis" or self.share_selections, system.likelihood
        apart = not (shared or self.preset) and system.network is None
        return apart and likelihood.by_row and self.pairs != "pooled"

    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        given = ((part.name, getattr(self, part.name), part.default) for part in fields(self))
        return {name: value for name, value, default in given if value != default}

    def idle(self, resolved: "Settings", system: "System") -> Iterator[str]:
        """A sentence for each changed setting that has no effect on the system."""
        needs = {part.name: part.metadata["needs"] for part in fields(self)}
        for name in self.changed():
            unmet = [need.text for need in needs[name] if not need.met(resolved, system)]
            if unmet:
                yield f"The setting `{name}=` has no effect here: it needs {unmet[0]}."

    def as_json(self) -> dict[str, Any]:
        """A likelihood or a slab of the user's own is given as it prints."""
        plain = {part.name: getattr(self, part.name) for part in fields(self)}
        plain |= {n: str(plain[n]) for n in ("likelihood", "slab", "device")}
        plain |= {name: list(x) for name, x in plain.items() if isinstance(x, tuple)}
        if isinstance(self.heredity, Heredity):
            plain["heredity"] = vars(self.heredity).copy()
        return plain


def alternatives(name: str) -> tuple[Any, ...]:
    """The types that a setting may have."""
    hint = Settings.__dataclass_fields__[name].type
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


@cache
def _validator(name: str) -> Callable[[Any], Any]:
    from pydantic import InstanceOf, TypeAdapter

    import bpfis

    def concrete(hint: Any) -> Any:
        own = [mark for mark in getattr(hint, "__metadata__", ()) if isinstance(mark, Own)]
        return InstanceOf[getattr(bpfis, own[0].name)] if own else hint  # type: ignore[misc]

    either: Any = Union[*map(concrete, alternatives(name))]
    return TypeAdapter(either).validate_python


def _checked(name: str, value: Any) -> Any:
    try:
        return _validator(name)(value.item() if getattr(value, "ndim", None) == 0 else value)
    except ValueError:
        wanted = [
            f"one of {', '.join(map(str, get_args(hint)))}"
            if get_origin(hint) is Literal
            else hint.__metadata__[-1]
            for hint in alternatives(name)
            if hint is not type(None)
        ]
        raise ValueError(f"{name} is {value!r}; it must be {', or '.join(wanted)}") from None

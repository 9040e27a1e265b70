"""The one loop that runs kernels: for a fit, an update, a fold-in, a table or an export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from bpfis.inference.devices import HOST
from bpfis.inference.mcmc.state import State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.model.rng import bernoulli, generator_for
from bpfis.model.terms.scoring import Values

# How much is added to the log of the noise when a tempered warm-up begins.
FIRST_TEMPERING = 1.0
# The next state; and each chain's share of accepted proposals, or None for an exact draw.
Move = tuple[State, Tensor | None]


@dataclass(frozen=True, eq=False)
class Kernel(ABC):
    target: Target
    # After its warm-up, a long chain runs it once in so many sweeps.
    period: int = field(default=1, kw_only=True)

    @property
    @abstractmethod
    def updates(self) -> list[str]:
        """The only ones of a state's values that it may change."""

    @property
    def label(self) -> str:
        """Under which its rate of acceptance is reported."""
        return self.updates[0].replace("/", "_")

    @abstractmethod
    def __call__(self, state: State, step: Step) -> Move: ...


class Chain:
    """Chains that share a target, side by side. `seed` and a sweep's number fix its draws."""

    def __init__(
        self, target: Target, kernels: list[Kernel], values: Values, seed: tuple[int, ...]
    ) -> None:
        self.target, self.kernels, self.seed, self.done = target, kernels, seed, 0
        rng, values = generator_for(HOST, *seed, -1), dict(values)
        for name, site in target.system.selections.items():
            if name not in values:  # coins that the fit pooled
                keys = target.batch.keys[site.space]
                rate = target.priors.rate(name, keys, values)
                values[name] = bernoulli(rate.expand(len(keys), -1), rng)
        self.state = target.start(values)
        # The values that the last sweep drew, and what each kernel that can reject last accepted.
        self.updated, self.acceptance = set[str](), Values()

    def run(self, sweeps: int, *collectors: Callable[["Chain"], None], long: bool = False) -> None:
        """Each collector is called after each sweep. In a `long` run, costly kernels take turns."""
        for _ in range(sweeps):
            self._sweep(long=long)
            for collector in collectors:
                collector(self)

    def warm_up(self, sweeps: int, tempered: bool = False) -> None:
        """Sweep while proposals adapt.

        Where rows say much, a wrong gate is soon locked in by its coins and the user's vector.
        If `tempered`, ratings begin by looking noisier than they are, and sharpen sweep by sweep.
        """
        for left in reversed(range(sweeps)):
            self._sweep(True, tempered * FIRST_TEMPERING * left / sweeps)

    def _sweep(self, warm_up: bool = False, tempering: float = 0, long: bool = False) -> None:
        step = Step(generator_for(HOST, *self.seed, self.done), self.done, warm_up, tempering, long)
        kernels = [x for x in self.kernels if not long or not self.done % x.period]
        self.updated = {name for kernel in kernels for name in kernel.updates}
        for kernel in kernels:
            self.state, accepted = kernel(self.state, step)
            if accepted is not None:
                self.acceptance[kernel.label] = accepted
        self.done += 1

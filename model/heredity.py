"""How the selection of a pair follows from those of its features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Rule = Literal["off", "coin", "on"]


@dataclass(frozen=True)
class Heredity:
    """What becomes of a pair (or a triple) when none, some or all of its features are on.

    It is "off", "on", or left to a "coin" that the user keeps, which comes up with
    probability `pi2`. Strong, weak and no heredity are three of these values; any other is a
    prior of your own. For instance, `Heredity(none="off", some="off", all="coin")` lets two
    selected features interact without making them.
    """

    none: Rule = "off"
    some: Rule = "coin"
    all: Rule = "on"

    def __post_init__(self) -> None:
        for rule in (self.none, self.some, self.all):
            if rule not in ("off", "coin", "on"):
                raise ValueError(f"a heredity rule is 'off', 'coin' or 'on', not {rule!r}")

    @property
    def has_coin(self) -> bool:
        return "coin" in (self.none, self.some, self.all)

    @property
    def name(self) -> str:
        named = [name for name, heredity in HEREDITIES.items() if heredity == self]
        return named[0] if named else f"{self.none}-{self.some}-{self.all}"

    def in_words(self) -> str:
        """For a reader who has not met heredity."""
        said = {"off": "cannot", "coin": "sometimes can", "on": "can"}
        if self.none == self.some == self.all:
            return f"A pair {said[self.all]} matter to a user whether or not its features do."
        return (
            f"A pair {said[self.all]} matter to a user if both of its features do, "
            f"{said[self.some]} if one does, and {said[self.none]} if neither does."
        )

    def levels(self, coin: Tensor | float) -> tuple[Tensor | float, ...]:
        """The selection when none, some and all of the parents are on."""
        value = {"off": 0.0, "coin": coin, "on": 1.0}
        return value[self.none], value[self.some], value[self.all]

    def select(self, parents: Sequence[Tensor], coin: Tensor | float) -> Tensor:
        """The selection of a pair or triple, from its parents' and its coin.

        It is linear in each argument, so independent probabilities give the probability.
        """
        forced, optional = self.split(parents)
        return forced + optional * coin

    def split(self, parents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The chance that its parents turn a set on, and that they leave it to its coin."""
        cases = {"all": reduce(mul, parents)}
        if self.none != "off" or self.some != "off":
            any_on = reduce(lambda a, b: (a + b).addcmul_(a, b, value=-1), parents)
            cases["some"] = any_on - cases["all"]
            if self.none != "off":
                cases["none"] = 1 - any_on
        nothing = cases["all"].new_zeros(()).expand_as(cases["all"])
        forced, optional = (
            reduce(
                add, [x for case, x in cases.items() if getattr(self, case) == rule] or [nothing]
            )
            for rule in ("on", "coin")
        )
        return forced, optional


STRONG = Heredity(none="off", some="off", all="on")
WEAK = Heredity(none="off", some="coin", all="on")
NO_HEREDITY = Heredity(none="coin", some="coin", all="coin")
HEREDITIES = {"strong": STRONG, "weak": WEAK, "none": NO_HEREDITY}

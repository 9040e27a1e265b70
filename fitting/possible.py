"""The responses that a model can take. Each table is held to them as it is read."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from bpfis.data.encoding.interactions import Interactions
from bpfis.data.errors import refuse
from bpfis.settings import Settings

FAR = 3.0  # how many times their range a later rating may lie beyond ratings that have no levels


@dataclass(frozen=True)
class Possible:
    settings: Settings
    scale: tuple[float, ...] = ()  # of the fitted ratings: its levels, or just its two ends
    closed: bool = False  # the scale is of levels, and none can be added at its ends

    def __call__(self, read: Interactions) -> None:
        if read.response is None or not len(rating := read.response):
            return
        refused = partial(refuse, read.frame, read.roles["response"])
        # Reading has already checked what the defaults need.
        if self.settings.likelihood not in (
            "auto",
            "ordinal",
            read.feedback.defaults["likelihood"],
        ):
            likelihood = self.settings.own("likelihood")
            possible = likelihood.check(torch.tensor(rating, device="cpu")).numpy()
            name = type(likelihood).__name__
            refused(~possible, f"is {{}}, which the likelihood {name} cannot give")
        if not self.scale:
            return
        low, high = self.scale[0], self.scale[-1]
        cause = f"is {{}}, off the scale of the fitted ratings, {low:g} to {high:g}"
        advice = "; leave such rows out, as a fit with `unrated=` does, or fit again with them"
        refused(self._off(rating), cause, advice)
        if self.closed:
            beyond = ~np.isclose(rating.clip(low, high), rating)
            cause = f"is {{}}, beyond the model's levels of {self.in_words()}"
            refused(beyond, cause, "; `update` adds a level")

    def in_words(self) -> str:
        return ", ".join(f"{level:g}" for level in self.scale)

    def _off(self, rating: np.ndarray) -> np.ndarray:
        low, high = self.scale[0], self.scale[-1]
        code = (low >= 0) & (rating < 0) & (rating % 1 == 0)
        if len(self.scale) > 2:
            # Few rows may not have shown the ends of a scale of five or of ten.
            low = min(low, np.diff(self.scale).min()) if high <= 10 else low
            high = 5 if 3 < high < 5 else 10 if 7 < high < 10 else high
        else:
            reach = FAR * (high - low or max(abs(high), 1))
            low, high = low - reach, high + reach
        return code | (rating < low) | (rating > high)

"""The user's own names and units for what the model knows by codes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

TWIN_SEPARATOR = " / "  # between the names of features that count as one


@dataclass(frozen=True, eq=False)
class Labels:
    users: pd.Index
    items: pd.Index
    titles: np.ndarray  # by item; its id where it has no title
    features: np.ndarray  # the gated features
    sides: np.ndarray  # the features that are always on
    centre: float  # response = centre + spread × the model's score
    spread: float
    levels: tuple[float, ...] = ()  # of ordinal ratings
    # Where some gated features are numbers: for each feature, a step of 1 in its own units.
    units: np.ndarray | None = None

    def responses(self, values: np.ndarray) -> np.ndarray:
        """The model's responses in the user's units; ordinal ones are exactly the levels."""
        values, levels = values.astype(float) * self.spread + self.centre, np.array(self.levels)
        if not self.levels:
            return values
        return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]

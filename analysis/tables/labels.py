"""The user's own names and units for what the model knows by codes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Labels:
    users: pd.Index
    items: pd.Index
    titles: np.ndarray  # by item; its id where it has no title
    features: np.ndarray  # the gated features
    sides: np.ndarray  # the features that are always on
    centre: float  # response = centre + spread × the model's score
    spread: float

"""A saved model of format version 2, rewritten as one of version 3."""

from typing import Any

import numpy as np


def upgraded(
    meta: dict[str, Any], old: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its noise is Normal, every allowed pair is on, and no feature is merged or left out.

    Its personal slab has a scale and a rate for each feature, which were learned under other
    priors. They stay as each draw has them, so the pools that they were learned in can go.
    """
    settings = meta["settings"] | {"heavy_tails": False, "pair_rate": 1.0}
    arrays = {name: array for name, array in old.items() if not name.endswith("/pool")}
    arrays |= {"merged": np.zeros((0, 3), np.int64), "constant": np.zeros(0, np.int64)}
    return meta | {"settings": settings, "holds_scales": True}, arrays

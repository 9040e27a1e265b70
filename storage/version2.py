"""A saved model of format version 2, rewritten as one of version 3."""

from typing import Any

import numpy as np
import torch

from bpfis.inference.averages import Average, error
from bpfis.inference.columns import MOST_ERROR
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.design import set_members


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
    if "tallies/1/key" in arrays:
        arrays |= _errors(arrays, meta["members"])
    return meta | {"settings": settings, "holds_scales": True}, arrays


def _errors(arrays: dict[str, np.ndarray], members: int) -> dict[str, np.ndarray]:
    """Its tallies have none. The kept gates bound them, and a set follows its features."""
    gates = np.stack([arrays[f"member{number}/gate"] for number in range(members)], 1)
    keys, size, found = arrays["keys/cells"], len(arrays["gated"]), dict[str, np.ndarray]()
    of_gates = error(Average(torch.from_numpy(gates).float(), 1))
    for order in (order for order in CELLS if f"tallies/{order}/key" in arrays):
        key = torch.from_numpy(arrays[f"tallies/{order}/key"])
        parents = key // size**order * size + set_members(key, size, order)
        errors = of_gates[np.searchsorted(keys, parents)].amax(0).numpy()
        found[f"tallies/{order}/mcse"] = errors.astype(np.float16)
        found[f"tallies/{order}/converged"] = errors <= MOST_ERROR
    return found

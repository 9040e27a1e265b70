"""Loops that numba compiles for the CPU. Each is the twin of some tensor code, which a GPU runs."""

from collections.abc import Callable
from typing import Any

import numba
import torch

DEVICES = ("cpu",)


def serves(device: torch.device) -> bool:
    return device.type in DEVICES


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs outside Python's lock, so chains can run in threads. It cannot allocate.

    Without numba's runtime, passing arrays between loops costs no reference counts.
    """
    flags = {"contract", "nsz", "arcp"}  # fast arithmetic that still passes NaN on
    options: dict[str, Any] = {"nogil": True, "fastmath": flags, "error_model": "numpy"}
    options |= {"_nrt": False, "no_cfunc_wrapper": True, "forceinline": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # there is no folder to keep the compiled code in
        return numba.njit(**options)(function)

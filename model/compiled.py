"""Loops that numba compiles for the CPU."""

import hashlib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numba
import torch

DEVICES = ("cpu",)


def serves(device: torch.device) -> bool:
    return device.type in DEVICES


@cache
def _sources() -> str:
    """A digest of all the code that a loop can call, or take a constant from."""
    folders = (Path(str(files(f"bpfis.{name}"))) for name in ("model", "inference"))
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs outside Python's lock, so chains can run in threads. It cannot allocate.

    Without numba's runtime, passing arrays between loops costs no reference counts.
    """
    flags = {"contract", "nsz", "arcp"}  # fast arithmetic that still passes NaN on
    options: dict[str, Any] = {"nogil": True, "fastmath": flags, "error_model": "numpy"}
    options |= {"_nrt": False, "no_cfunc_wrapper": True, "forceinline": True}
    # Numba watches only a loop's own file, but files its machine code under this name.
    function.__qualname__ += f"_{_sources()}"
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # there is no folder to keep the compiled code in
        return numba.njit(**options)(function)

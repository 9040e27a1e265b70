"""Twins of the costliest kernels, as loops that numba compiles for the CPU.

The tensor kernels visit keys a colour at a time, which suits a GPU. These visit one key after
another while its rows are in the cache. The same tests judge both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from bpfis.model.sparse.matrix import Sparse


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs outside Python's lock, so chains can run in threads."""
    flags = {"reassoc", "contract", "nsz", "arcp"}  # fast arithmetic that still passes NaN on
    options: dict[str, Any] = {"nogil": True, "fastmath": flags, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # there is no folder to keep the compiled code in
        return numba.njit(**options)(function)


class Runs(NamedTuple):
    """A sparse matrix, as the loops read it. Unsigned indices spare them a check for wrapping."""

    starts: np.ndarray
    place: np.ndarray
    x: np.ndarray


def runs_of(matrix: Sparse) -> Runs:
    starts, place = (indices(part) for part in (matrix.starts, matrix.columns))
    return Runs(starts, place, matrix.weights.contiguous().numpy())


def indices(codes: Tensor) -> np.ndarray:
    return codes.numpy().astype(np.uint32, order="C")


def by_chain(table: Tensor) -> np.ndarray:
    """(keys, chains, ...) -> (chains, keys, ...), for reading only."""
    return np.ascontiguousarray(table.numpy().swapaxes(0, 1), np.float32)


def copy_by_chain(table: Tensor) -> np.ndarray:
    return np.array(table.numpy().swapaxes(0, 1), np.float32, order="C")


def by_key(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array.swapaxes(0, 1)))

"""Tensors as the compiled loops read them, and back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.mcmc.loops.lanes import padded
from bpfis.model.compiled import compiled
from bpfis.model.rng import normal
from bpfis.model.sparse.matrix import Sparse

ONE = np.ones(1, np.float32)


class Runs(NamedTuple):
    """A sparse matrix, as the loops read it. Unsigned indices spare them a check for wrapping."""

    starts: np.ndarray
    place: np.ndarray
    x: np.ndarray  # entry e has x[e & mask]
    mask: np.uint32


def runs_of(matrix: Sparse) -> Runs:
    starts, place = indices(matrix.starts), indices(matrix.columns)
    if matrix.values is None:
        return Runs(starts, place, ONE, np.uint32(0))
    return Runs(starts, place, matrix.values.contiguous().numpy(), np.uint32(2**32 - 1))


def indices(codes: Tensor) -> np.ndarray:
    return codes.int().contiguous().numpy().view(np.uint32)


def by_chain(table: Tensor) -> np.ndarray:
    """(keys, chains, ...) -> (chains, keys, ...), for reading only."""
    return np.ascontiguousarray(table.numpy().swapaxes(0, 1), np.float32)


def one_or_each(table: Tensor) -> np.ndarray:
    """`by_chain`, with one key standing for all where they are known to be alike."""
    return by_chain(table[:1] if table.stride(0) == 0 else table)


def copy_by_chain(table: Tensor) -> np.ndarray:
    return np.array(table.numpy().swapaxes(0, 1), np.float32, order="C")


def normal_by_chain(table: Tensor, rng: torch.Generator) -> np.ndarray:
    return normal(table.transpose(0, 1), rng).numpy()


def lanes_by_chain(table: Tensor) -> np.ndarray:
    """`copy_by_chain`, with the last dimension padded to whole lanes."""
    extra = padded(table.shape[-1]) - table.shape[-1]
    return copy_by_chain(pad(table, (0, extra)) if extra else table)


def by_key(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array.swapaxes(0, 1)))


@compiled
def row_of(table: np.ndarray, key: int) -> np.uint64:
    """Where a key is in a table from `one_or_each`."""
    return np.uint64(min(key, table.shape[1] - 1))


@compiled
def of_key(table: np.ndarray, c: int, key: int) -> np.float32:
    return table[c, row_of(table, key)]

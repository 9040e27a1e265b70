"""Keeping the caller's PyTorch modes out of our work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bpfis.inference.errors import FitError


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FitError(
            "the GPU ran out of memory: lower batch_size, k or max_gated, choose pairs='pooled' "
            "or strong heredity, or use device='cpu'"
        ) from error


@contextmanager
def isolated() -> Iterator[None]:
    """Run with gradients and in single precision, then give the caller their own modes back."""
    theirs = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            _memory_advice(),
        ):
            yield
    finally:
        torch.set_default_dtype(theirs)

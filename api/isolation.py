"""Keeping the caller's PyTorch and Pyro modes out of our work."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR

from bpfis.inference.errors import FitError


def out_of_memory(error: BaseException) -> bool:
    # Torch's CPU allocator raises a plain RuntimeError.
    named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return named or "DefaultCPUAllocator" in str(error)


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        raise FitError(
            f"{'the GPU' if on_gpu else 'the machine'} ran out of memory: lower `batch_size=`, "
            "`k=` or `max_gated=`, or choose `pairs='pooled'` or `heredity='strong'`"
            + (", or use `device='cpu'`" if on_gpu else "")
        ) from error


@contextmanager
def isolated() -> Iterator[None]:
    """Run with PyTorch's own defaults, then give the caller their modes back."""
    theirs = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    # Blocking hides our sites from a caller's plate, but it would still hold the dimension.
    plates, _DIM_ALLOCATOR._stack = _DIM_ALLOCATOR._stack, []
    try:
        with (
            # Only when needed, since a device's context slows every call down.
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            _memory_advice(),
        ):
            yield
    finally:
        torch.set_default_dtype(theirs)
        _DIM_ALLOCATOR._stack = plates

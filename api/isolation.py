"""Keeping the caller's PyTorch modes out of our work."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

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
            "`k=` or `max_gated=`, or leave out the chains with `refine='none'`"
            + (", or use `device='cpu'`" if on_gpu else "")
        ) from error


class _SinglePrecision:
    """The default dtype belongs to the process, so the last of our calls to end puts it back."""

    def __init__(self) -> None:
        self.lock, self.calls, self.theirs = threading.Lock(), 0, torch.float32

    def __enter__(self) -> None:
        with self.lock:
            if not self.calls:
                self.theirs = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)
            self.calls += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.calls -= 1
            if not self.calls:
                torch.set_default_dtype(self.theirs)


_SINGLE_PRECISION = _SinglePrecision()


@contextmanager
def isolated() -> Iterator[None]:
    """Run with PyTorch's own defaults, then give the caller their modes back."""
    with (
        _SINGLE_PRECISION,
        # Only when needed, since a device's context slows every call down.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        _memory_advice(),
    ):
        yield

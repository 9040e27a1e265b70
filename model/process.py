"""What Pyro and PyTorch keep once for a whole process, which our threads must take in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pyro import poutine
from pyro.poutine.runtime import _DIM_ALLOCATOR

# Held while using Pyro's stack of handlers, or the global generator.
TURN = threading.RLock()


@contextmanager
def own_pyro() -> Iterator[None]:
    """Run a Pyro program hidden from the caller's handlers, and from our other threads'."""
    with TURN:
        # Blocking hides our sites from a caller's plate, but it would still hold the dimension.
        plates, _DIM_ALLOCATOR._stack = _DIM_ALLOCATOR._stack, []
        try:
            with poutine.block():
                yield
        finally:
            _DIM_ALLOCATOR._stack = plates

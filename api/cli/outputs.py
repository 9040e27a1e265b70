"""Keeping a command from writing over what is there, or over another command's work."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bpfis.data.errors import DataError


def check_writable(path: Path, overwrite: bool) -> None:
    """Fail before the work, not after it."""
    if path.is_dir():
        raise DataError(f"{path} is a folder; name a file")
    if path.exists() and not overwrite:
        raise DataError(f"{path} exists; name another file, or pass --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise DataError(f"{path.parent}: cannot write there")


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """Commands that write one model run one after another, each from the last one's result.

    The lock is an empty file beside it, which stays: deleting it would let two commands in.
    """
    if path.is_char_device():
        yield
        return
    real = Path(os.path.realpath(path))
    real.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(real.with_name(f".{real.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print(f"Waiting for another command that is writing {path}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()

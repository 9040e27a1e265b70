"""Writing a file so that a reader sees the old content or the new, never a part."""

import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PATIENCE = 10.0  # seconds. Windows does not replace a file while a reader has it open.


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path, and move it into place if the block succeeds.

    A file that is there keeps its permissions, and a symbolic link keeps pointing at it.
    """
    if Path(path).is_char_device() or Path(path).is_fifo():
        yield Path(path)  # such as /dev/null, which must not become a file
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    clear_scratch(target)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with _owning(scratch):
            if target.exists():
                scratch.touch(0o600)  # private while it is written, in case the old file is
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            if target.exists():
                with suppress(AttributeError, OSError):  # not on Windows, nor to another's group
                    os.chown(scratch, -1, target.stat().st_gid)
                shutil.copymode(target, scratch)
            _move(scratch, target)
    except OSError as error:
        if str(error.filename).startswith(str(scratch)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def clear_scratch(target: Path) -> None:
    """Delete what writers of a file left when they were killed. A live one holds its lock."""
    for left in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.part*"):
        with (
            suppress(OSError),
            _owning(left if left.suffix == ".part" else left.with_suffix(""), 0),
        ):
            pass


@contextmanager
def _owning(scratch: Path, timeout: float = -1) -> Iterator[None]:
    (lock := FileLock(f"{scratch}.lock", timeout)).acquire()
    try:
        yield
    finally:
        scratch.unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            os.unlink(lock.lock_file)


def _move(scratch: Path, target: Path) -> None:
    for _ in range(50):
        with suppress(PermissionError):
            return os.replace(scratch, target)
        time.sleep(PATIENCE / 50)
    kept = scratch.rename(target.with_name(scratch.stem.removeprefix(".")))
    raise PermissionError(f"{target} is in use or protected, so the new file is kept as {kept}")

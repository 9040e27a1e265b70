"""Writing a file so that a reader sees the old content or the new, never a part."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        if target.exists():
            scratch.touch(0o600)  # private while it is written, in case the old file is
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            with suppress(AttributeError, OSError):  # not on Windows, nor to another's group
                os.chown(scratch, -1, target.stat().st_gid)
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        if error.filename == str(scratch):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        scratch.unlink(missing_ok=True)

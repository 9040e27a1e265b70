"""Downloading a data set's zip archive, so that its folder appears whole or not at all."""

import re
import shutil
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from bpfis.data.errors import DataError

TIMEOUT = 15.0  # seconds of silence, so that a slow but steady download can finish
_NOTICES = ("readme", "readme.txt", "license.txt")
MAX_BYTES = 2 << 30  # three times the largest file of any known set


@contextmanager
def downloaded(
    url: str, files: Sequence[str], target: Path, checksum: str | None = None
) -> Iterator[Path]:
    """Yield a scratch folder with `files` from the zip at `url`; it becomes `target` on success.

    Reading the files inside the block is the content check: if the block raises, nothing is kept.
    Any failure raises `DataError` with the bare cause.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            archive, folder = Path(scratch, "archive.zip"), Path(scratch, target.name)
            _fetch(url, archive, checksum)
            _unpack(archive, files, folder)
            try:
                yield folder
            except DataError as error:
                raise DataError(str(error).replace(str(folder), target.name)) from error
            try:
                folder.rename(target)
            except OSError:
                # Another process may have finished the same download first.
                if not target.is_dir():
                    raise
    except OSError as error:
        raise DataError(f"cannot write to {target.parent}: {error.strerror or error}") from error


def _fetch(url: str, archive: Path, checksum: str | None) -> None:
    import pooch  # slow to import, and most runs download nothing

    def copy(url: str, path: str, _: object) -> None:
        urllib.request.urlretrieve(url, path)  # pooch has no downloader for a file: mirror

    pooch.get_logger().setLevel("WARNING")
    http = pooch.HTTPDownloader(timeout=TIMEOUT, chunk_size=1 << 20)
    downloader = http if url.lower().startswith("http") else copy
    try:
        pooch.retrieve(url, checksum, archive.name, archive.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        if reason := re.search(r"certificate verify failed: ([\w ,-]+)", cause):
            cause = f"the server's certificate is not valid: {reason[1].strip()}"
        elif "does not match the known hash" in cause:
            cause = f"the archive is not the published one, whose checksum is {checksum}"
        raise DataError(cause) from error


def _unpack(archive: Path, files: Sequence[str], folder: Path) -> None:
    """Extract `files` and the readme by our names, so that no member chooses where it is put."""
    folder.mkdir()
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {PurePosixPath(m.filename).name: m for m in opened.infolist()}
            members |= {m.filename.partition("/")[2]: m for m in opened.infolist()}
            if missing := [name for name in files if name not in members]:
                raise DataError(f"the archive has no {', '.join(missing[:5])}")
            # The readme holds the licence, which travels with the data.
            readmes = [name for name in members if name.lower() in _NOTICES]
            for name in [*files, *readmes]:
                if members[name].file_size > MAX_BYTES:
                    raise DataError(f"{name} is larger than any known data set")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with opened.open(members[name]) as source, (folder / name).open("wb") as written:
                    shutil.copyfileobj(source, written)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"the reply is not a sound zip archive: {error}") from error

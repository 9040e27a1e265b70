"""The container of saved models and checkpoints: a zip of JSON and plain arrays, no pickle."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from bpfis.data.atomic import replacing
from bpfis.data.errors import DataError

Path = str | os.PathLike[str]
HEADER = "bpfis.json"


def write(
    path: Path,
    kind: str,
    version: int,
    meta: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    stamp: str = "",
) -> None:
    # Checkpoints are written often and soon deleted, so they are not worth compressing.
    method = zipfile.ZIP_DEFLATED if kind == "model" else zipfile.ZIP_STORED
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w", method, compresslevel=6) as out:
        out.writestr(HEADER, json.dumps({"kind": kind, "version": version, **meta}))
        out.comment = stamp.encode()
        for name, array in arrays.items():
            with out.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def stamp(path: Path) -> bytes:
    """The zip's comment, which is quick to read. Shards of one fit have the same."""
    try:
        with zipfile.ZipFile(path) as source:
            return source.comment
    except zipfile.BadZipFile as error:
        raise DataError(f"{path}: not a whole bpfis model; it is truncated or damaged") from error


def read(path: Path, kind: str, newest: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as source:
            meta = json.loads(source.read(HEADER))
            if meta["kind"] != kind:
                raise DataError(f"{path}: this is a bpfis {meta['kind']}, not a {kind}")
            if meta["version"] > newest:
                raise DataError(
                    f"{path}: its format is version {meta['version']}, and this bpfis reads up "
                    f"to version {newest}; upgrade bpfis"
                )
            arrays = {}
            for name in source.namelist():
                if name.endswith(".npy"):
                    with source.open(name) as member:
                        arrays[name.removesuffix(".npy")] = npy.read_array(
                            member, allow_pickle=False
                        )
                        member.read()  # reaching the end checks the CRC
            return meta, arrays
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DataError(f"{path}: {error.strerror}") from error
    except DataError:
        raise
    except (zipfile.BadZipFile, zlib.error, *_DAMAGE) as error:
        raise DataError(f"{path}: not a whole bpfis {kind}; it is truncated or damaged") from error


_DAMAGE = (EOFError, KeyError, OSError, RuntimeError, TypeError, ValueError)

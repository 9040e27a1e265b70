"""A model that was fitted in shards: a folder with one ordinary saved model for each."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bpfis.data import archive
from bpfis.data.errors import DataError
from bpfis.data.tables.partitions import hashes

PATTERN = "shard-*-of-*.bpfis"


def file_of(folder: archive.Path, number: int, count: int) -> Path:
    if Path(folder).is_file():
        raise DataError(f"{os.fspath(folder)} is a file, and a shard is saved into a folder")
    return Path(folder, f"shard-{number}-of-{count}.bpfis")


def files(folder: archive.Path) -> list[Path]:
    """In order. They must all be there, and of one fit."""
    found = set(Path(folder).glob(PATTERN))
    if not found:
        raise DataError(f"{os.fspath(folder)}: expected a model, or a folder of a model's shards")
    if len({archive.stamp(path) for path in found}) > 1:
        raise DataError(f"{os.fspath(folder)}: its shards are of different fits; keep one fit's")
    count = int(min(found).stem.rpartition("-")[2])
    wanted = [file_of(folder, number, count) for number in range(count)]
    for path in (path for path in wanted if path not in found):
        raise DataError(f"{path}: this shard is missing")
    return wanted


def homes(users: Iterable[Any], count: int) -> np.ndarray:
    """Each user's shard, whether or not the model knows them."""
    return hashes(users) % count

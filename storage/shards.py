"""A saved model, be it one file or a folder with an ordinary saved model for each shard.

The commands go through `Saved`, and so need not know which they have.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data import archive
from bpfis.data.errors import DataError
from bpfis.data.tables.partitions import hashes
from bpfis.fitting import forgetting
from bpfis.fitting.fit import Fit, listed
from bpfis.fitting.redacting import holders
from bpfis.isolation import isolated
from bpfis.storage import models

PATTERN = "shard-*-of-*.bpfis"


def file_of(folder: archive.Path, number: int, count: int) -> Path:
    if Path(folder).is_file():
        raise DataError(f"{os.fspath(folder)} is a file, and a shard is saved into a folder")
    return Path(folder, f"shard-{number}-of-{count}.bpfis")


def save(fit: Fit, path: archive.Path) -> None:
    """For a shard, `path` is the folder that holds them all."""
    models.save(fit, file_of(path, *fit.encoding.shard) if fit.encoding.shard else path)


def load(path: archive.Path, device: str, **parts: Any) -> Fit:
    if any(Path(path).glob(PATTERN)):
        raise DataError(
            f"{path}: this model is in shards; name one of its files, or go through bpfis.shards"
        )
    return models.load(path, device, **parts)


@dataclass(frozen=True)
class Saved:
    files: list[Path]  # in order
    in_shards: bool

    @classmethod
    def at(cls, path: archive.Path) -> "Saved":
        return cls.of_shards(path) if Path(path).is_dir() else cls([Path(path)], False)

    @classmethod
    def of_shards(cls, folder: archive.Path) -> "Saved":
        """They must all be there, and of one fit."""
        found, name = set(Path(folder).glob(PATTERN)), os.fspath(folder)
        if not found:
            raise DataError(f"{name}: expected a model, or a folder of a model's shards")
        if len({archive.stamp(path) for path in found}) > 1:
            raise DataError(f"{name}: its shards are of different fits; keep one fit's")
        count = int(min(found).stem.rpartition("-")[2])
        wanted = [file_of(folder, number, count) for number in range(count)]
        for path in (path for path in wanted if path not in found):
            raise DataError(f"{path}: this shard is missing")
        return cls(wanted, True)

    def homes(self, users: Iterable[Any]) -> np.ndarray:
        """The number of each user's file, whether or not the model knows them."""
        return hashes(users) % len(self.files)

    def shared_out(self, users: Any) -> dict[Path, pd.Index | None]:
        """Each file that some of `users` belong to, with those. None stands for all."""
        if users is None:
            return dict.fromkeys(self.files)
        home = self.homes((asked := listed(users)).tolist())
        return {self.files[number]: asked[home == number] for number in np.unique(home)}

    @isolated()
    def forget(self, users: Any, device: str) -> None:
        """Every user is looked up before any file is written. All shards name all categories."""
        if not self.in_shards:
            (file,) = self.files
            return models.save(forgetting.without(models.load(file, device), users), file)
        theirs = self.shared_out(users)

        def without(file: Path) -> Fit:
            fit = models.load(file, device)
            return forgetting.without_rows(fit, theirs[file]) if file in theirs else fit

        unheld = np.sum([holders(without(file)) for file in self.files], 0) == 0
        for file in self.files:
            models.save(forgetting.without_features(without(file), unheld, users), file)

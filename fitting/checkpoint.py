"""Saving a fit's progress, so that it can go on after Ctrl-C or a kill."""

import hashlib
import json
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpfis.data import archive
from bpfis.data.atomic import clear_scratch
from bpfis.data.errors import DataError
from bpfis.inference.errors import FitError
from bpfis.inference.nesting import nested, under
from bpfis.inference.team import Team, exchanging

VERSION = 6
LATEST, TURNS = "latest", ("turn-0", "turn-1")
# At most one write in this many seconds, and at most a twentieth of the time spent writing.
INTERVAL, PATIENCE = 1.0, 20


def fingerprint(description: Any, arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def discard(path: str | os.PathLike[str] | None) -> None:
    """Delete a checkpoint. Every worker may do so at once."""
    if path is None:
        return
    clear_scratch(Path(path))
    if not Path(path).is_dir():
        return Path(path).unlink(missing_ok=True)
    Path(path, LATEST).unlink(missing_ok=True)
    for turn in TURNS:
        shutil.rmtree(Path(path, turn), ignore_errors=True)
    with suppress(OSError):  # it holds something else, or has gone already
        Path(path).rmdir()


class Checkpoint:
    """One file."""

    def __init__(
        self, path: str | os.PathLike[str], identity: str, team: Team, device: torch.device
    ) -> None:
        self.path, self.identity, self.team, self.device = Path(path), identity, team, device
        self.due = 0.0

    def load(self) -> tuple[str, dict[str, Tensor]]:
        """The stage that was reached and this worker's state; no stage if there is no file."""
        if not self.path.exists():
            return "", {}
        meta, arrays = self._read(self.path)
        return meta["stage"], {n: torch.from_numpy(x).to(self.device) for n, x in arrays.items()}

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        meta, arrays = ({}, {}) if path.is_dir() else archive.read(path, "checkpoint", VERSION)
        if (meta.get("version"), meta.get("identity")) != (VERSION, self.identity):
            raise DataError(
                f"{self.path}: this checkpoint is of a fit with other data, settings or workers, "
                "or of an earlier bpfis; repeat that fit to resume it, or delete it"
            )
        return meta, arrays

    def offer(self, stage: str, state: Callable[[], dict[str, Tensor]]) -> None:
        """Write the state, if it is time to."""
        started = time.monotonic()
        if self.team.sum(torch.tensor(float(started >= self.due), device=self.device)):
            self._write({"identity": self.identity, "stage": stage}, state())
            now = time.monotonic()
            self.due = now + max(INTERVAL, PATIENCE * (now - started))

    def _write(self, meta: dict[str, str], state: dict[str, Tensor]) -> None:
        arrays = {name: tensor.cpu().numpy() for name, tensor in state.items()}
        archive.write(self.path, "checkpoint", VERSION, meta, arrays)


class TeamCheckpoint(Checkpoint):
    """A folder, in which each worker writes its own part with `torch.distributed.checkpoint`.

    Writes take turns between two subfolders, and `LATEST` names one only when it is whole. So a
    worker that is killed while writing leaves the last checkpoint as it was.
    """

    turn = TURNS[1]

    def load(self) -> tuple[str, dict[str, Tensor]]:
        from torch.distributed import checkpoint  # slow to import

        latest = self.path if self.path.is_file() else self.path / LATEST
        meta = self.team.agreed(lambda: self._read(latest)[0] if latest.exists() else {})
        if len({one.get("turn") for one in self.team.gather(meta)}) > 1:
            raise DataError(f"{self.path}: every worker must see the same checkpoint here")
        if not meta:
            return "", {}
        self.turn, mine = meta["turn"], f"{self.team.rank}/"

        def read() -> dict[str, Any]:
            reader = checkpoint.FileSystemReader(self.path / self.turn)
            try:
                parts: dict[str, Any] = reader.read_metadata().state_dict_metadata
                state = {
                    name: torch.empty(part.size, dtype=part.properties.dtype, device=self.device)
                    for name, part in parts.items()
                    if name.startswith(mine)
                }
                with warnings.catch_warnings(action="ignore"):  # that no group takes part
                    checkpoint.load(state, storage_reader=reader, no_dist=True)
            except (checkpoint.CheckpointException, EOFError, OSError, UnpicklingError) as error:
                raise DataError(f"{self.path}: this checkpoint is damaged; delete it") from error
            return state

        return meta["stage"], under(str(self.team.rank), self.team.agreed(read))

    def _write(self, meta: dict[str, str], state: dict[str, Tensor]) -> None:
        from torch.distributed import checkpoint

        self.turn = TURNS[self.turn == TURNS[0]]
        Path(self.path, self.turn, ".metadata").unlink(missing_ok=True)  # or torch would warn
        writer = checkpoint.FileSystemWriter(self.path / self.turn)
        try:
            with exchanging():
                checkpoint.save(nested(**{str(self.team.rank): state}), storage_writer=writer)
        except checkpoint.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise FitError(f"{self.path}: the checkpoint could not be written ({cause})") from None
        if self.team.rank == 0:
            archive.write(self.path / LATEST, "checkpoint", VERSION, meta | {"turn": self.turn}, {})

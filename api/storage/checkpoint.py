"""Saving a fit's progress, so that it can go on after Ctrl-C or a kill."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpfis.data.errors import DataError
from bpfis.inference.svi.team import Team
from bpfis.storage import archive

VERSION = 2
# At most one write in this many seconds, and at most a twentieth of the time spent writing.
INTERVAL, PATIENCE = 1.0, 20


def fingerprint(description: Any, arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Checkpoint:
    """One file for the whole team, so that every worker resumes from the same epoch."""

    def __init__(
        self, path: str | os.PathLike[str], identity: str, team: Team, device: torch.device
    ) -> None:
        self.path, self.identity, self.team, self.device = Path(path), identity, team, device
        self.due = 0.0

    def load(self) -> tuple[str, dict[str, Tensor]]:
        """The stage that was reached and this worker's state; no stage if there is no file."""
        if not self.path.exists():
            return "", {}
        meta, arrays = archive.read(self.path, "checkpoint", VERSION)
        if meta["version"] != VERSION or meta["identity"] != self.identity:
            raise DataError(
                f"{self.path}: this checkpoint is of a fit with other data, settings or workers, "
                "or of an earlier bpfis; repeat that fit to resume it, or delete the file"
            )
        mine = f"{self.team.rank}/"
        return meta["stage"], {
            name.removeprefix(mine): torch.from_numpy(array).to(self.device)
            for name, array in arrays.items()
            if name.startswith(mine)
        }

    def offer(self, stage: str, state: Callable[[], dict[str, Tensor]]) -> None:
        """Write the state, if it is time to."""
        started = time.monotonic()
        if not self.team.sum(torch.tensor(float(started >= self.due), device=self.device)):
            return
        mine = {f"{self.team.rank}/{n}": tensor.cpu().numpy() for n, tensor in state().items()}
        arrays = {name: array for part in self.team.gather(mine) for name, array in part.items()}
        if self.team.rank == 0:
            meta = {"identity": self.identity, "stage": stage}
            archive.write(self.path, "checkpoint", VERSION, meta, arrays)
        now = time.monotonic()
        self.due = now + max(INTERVAL, PATIENCE * (now - started))

"""Moving a posterior between devices. Full chains run on the CPU, wherever SVI does."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch

from bpfis.model.system import System

HOST = torch.device("cpu")
T = TypeVar("T")


def moved(value: T, device: torch.device) -> T:
    """With each tensor in it on `device`. A system has none, but for a network, which stays."""
    found: Any = value
    if isinstance(found, torch.Tensor):
        found = found.to(device)
    elif isinstance(found, dict):
        parts = {name: moved(part, device) for name, part in found.items()}
        found = found if all(parts[name] is found[name] for name in parts) else parts
    elif is_dataclass(found) and not isinstance(found, System | type):
        parts = {part.name: getattr(found, part.name) for part in fields(found) if part.init}
        changed = {n: new for n, old in parts.items() if (new := moved(old, device)) is not old}
        found = replace(found, **changed) if changed else found
    return found

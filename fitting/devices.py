"""Which device a fit runs on, and which GPU each worker takes."""

import logging
import os

import torch

from bpfis.model.process import TURN

_log = logging.getLogger("bpfis")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and _gpu_works() else "cpu"
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device is {name!r}; it must be auto, cpu or cuda")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"device is {name!r}; it must be auto, cpu, cuda or cuda:N") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but PyTorch finds no such GPU; use cpu or auto")
    return device


def _gpu_works() -> bool:
    """PyTorch lists a card for which it has no kernels, and fails only when one is wanted."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        _log.warning(f"PyTorch cannot run on this machine's GPU ({cause}), so the CPU is used.")
        return False
    return True


def readied(device: torch.device) -> torch.device:
    """CUDA's linear algebra loads on its first use, and fails if two threads make that call."""
    if device.type == "cuda":
        with TURN:
            torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))
    return device


def worker_device(name: str, command: bool = False) -> torch.device:
    """The device of one of several workers, which becomes its current one.

    A GPU with no number is the one that the program has set, or else that of the worker's rank on
    its machine. Under a `command`, every worker has the same `name`, and NCCL is yet to start.
    """
    device, group = choose_device(name), torch.distributed
    if device.type != "cuda":
        return device
    cards, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.index is not None and command and local > 1:
        raise ValueError(f"`device={name!r}` puts {local} workers on one GPU; use `device='cuda'`")
    if device.index is None:
        if local > cards and (command or group.get_backend() == "nccl"):  # gloo lets them share
            raise ValueError(
                f"this machine has {local} workers and {cards} GPU{'s' * (cards > 1)}; start one "
                "worker for each GPU, or use `device='cpu'`"
            )
        rank = os.environ.get("LOCAL_RANK") or (os.environ["RANK"] if command else group.get_rank())
        device = torch.device("cuda", torch.cuda.current_device() or int(rank) % cards)
    torch.cuda.set_device(device)
    return device

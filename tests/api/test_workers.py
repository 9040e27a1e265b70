"""Which GPU a worker takes, on a pretended machine; and what a failed exchange says."""

import pytest
import torch

from bpfis import FitError
from bpfis.fitting.devices import worker_device
from bpfis.inference.team import exchanging


@pytest.fixture
def machine(monkeypatch):
    """As torchrun would start one worker. Returns the devices that it makes current."""

    def pretend(cards, workers, rank, current=0):
        bound = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr("bpfis.fitting.devices._gpu_works", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        monkeypatch.setattr(torch.cuda, "set_device", bound.append)
        monkeypatch.setattr(torch.distributed, "get_backend", lambda: "nccl")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        return bound

    return pretend


@pytest.mark.parametrize("command", [False, True])
@pytest.mark.parametrize("rank", range(3))
def test_each_rank_takes_its_own_gpu(machine, rank, command):
    bound = machine(4, 3, rank)
    assert [worker_device("auto", command)] == bound == [torch.device("cuda", rank)]


def test_a_programs_own_choice_of_gpu_stands(machine):
    machine(4, 2, 1, current=3)
    assert worker_device("cuda").index == 3 and worker_device("cuda:2").index == 2


def test_workers_that_would_share_a_gpu_are_refused(machine):
    bound = machine(2, 3, 2)
    with pytest.raises(ValueError, match="3 workers and 2 GPUs"):
        worker_device("auto")
    with pytest.raises(ValueError, match="puts 3 workers on one GPU"):
        worker_device("cuda:0", command=True)
    assert worker_device("cpu").type == "cpu" and not bound


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("NCCL error\nDuplicate GPU detected : rank 1 and rank 0", "two workers are on one GPU"),
        ("Connection closed by peer", "lost contact"),
        ("CUDA error: an illegal memory access", "could not exchange .* illegal memory access"),
    ],
)
def test_a_failed_exchange_gives_its_own_cause(cause, message):
    with pytest.raises(FitError, match=message), exchanging():
        raise RuntimeError(cause)

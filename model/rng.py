"""Random numbers that belong to one fit and leave the global generator alone."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from bpfis.model.compiled import compiled, serves
from bpfis.model.process import TURN


def generator_for(device: torch.device, *path: int) -> torch.Generator:
    """A generator seeded by a path such as (seed, epoch, block), so no state needs saving."""
    seed = np.random.SeedSequence([step % 2**64 for step in path]).generate_state(1, np.uint64)
    return torch.Generator(device).manual_seed(int(seed[0]) >> 1)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Borrow the global generator, for layers and distributions that take no other."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with TURN, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(seed).get_state(), gpu)
        yield


def normal(like: Tensor, rng: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=rng, dtype=like.dtype, device=like.device)


def uniform(like: Tensor, rng: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=rng, dtype=like.dtype, device=like.device)


def logistic(like: Tensor, rng: torch.Generator) -> Tensor:
    return uniform(like, rng).logit_(eps=1e-7)


def bernoulli(probability: Tensor, rng: torch.Generator) -> Tensor:
    return (uniform(probability, rng) < probability).float()


def gamma(shape: Tensor, rng: torch.Generator) -> Tensor:
    """On the CPU. It is NumPy's, since torch.distributions offers no way to pass a generator."""
    random = np.random.default_rng(int(torch.randint(2**62, (), generator=rng)))
    return shape.new_tensor(random.standard_gamma(shape.numpy(), shape.shape)).clamp_min_(1e-30)


def beta(on: Tensor, off: Tensor, rng: torch.Generator) -> Tensor:
    first, second = gamma(on, rng), gamma(off, rng)
    return (first / (first + second)).clamp(1e-6, 1 - 1e-6)


def polya_gamma(tilt: Tensor, rng: torch.Generator, terms: int = 3) -> Tensor:
    """PG(1, tilt) = Σ_n Exponential / (2π² (n − ½)² + tilt² / 2).

    The terms after the first few are drawn as one Gamma with their mean and variance.
    """
    z = tilt.double().abs().clamp_min(0.01)
    tanh = (z / 2).tanh()
    mean, variance = tanh / (2 * z), (2 * tanh - z * (1 - tanh**2)) / (4 * z**3)
    total = torch.zeros_like(tilt)
    for n in range(terms):
        weight = 1 / (2 * (math.pi * (n + 0.5)) ** 2 + z**2 / 2)
        total -= weight.to(tilt) * (-uniform(tilt, rng)).log1p()
        mean, variance = mean - weight, variance - weight**2
    return total + gamma((mean**2 / variance).to(tilt), rng) * (variance / mean).to(tilt)


def categorical(logits: Tensor, rng: torch.Generator) -> Tensor:
    """One index along the last dimension."""
    return (logits - (-uniform(logits, rng).clamp_min(1e-20).log()).log()).argmax(-1)


def keyed_uniform(seed: int, site: str, keys: Tensor, draws: Tensor, width: int) -> Tensor:
    """(keys, draws, width) uniforms, each a hash of its own coordinates.

    Draw 3 of an item is then the same number in any batch, in any order and on any device,
    without a whole table ever being drawn.
    """
    salt = _mix(keys.new_full((), (zlib.crc32(site.encode()) << 30) + seed % 2**30))
    columns = torch.arange(width, device=keys.device)
    of_keys, of_draws = _mix(keys ^ salt), _mix(draws[:, None] * 65537 + columns)
    if serves(keys.device):
        out = torch.empty(len(keys), of_draws.numel())
        _uniforms(*(x.flatten().numpy().view(np.uint64) for x in (of_keys, of_draws)), out.numpy())
        return out.view(len(keys), *of_draws.shape)
    return ((_mix(of_keys[:, None, None] + of_draws) >> 20 & 2**23 - 1) + 0.5) / 2**23


@compiled
def _uniforms(of_keys: np.ndarray, of_draws: np.ndarray, out: np.ndarray) -> None:
    """The twin of the last line above."""
    for key in range(len(of_keys)):
        for n in range(len(of_draws)):
            bits = of_keys[key] + of_draws[n] + np.uint64(0x9E3779B97F4A7C15)
            bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            bits = (bits ^ bits >> np.uint64(31)) >> np.uint64(20) & np.uint64(2**23 - 1)
            out[key, n] = (np.float32(np.int32(bits)) + np.float32(0.5)) * np.float32(2**-23)


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser, on signed integers that wrap around."""
    bits = bits - 0x61C8864680B583EB
    bits = (bits ^ (bits >> 30 & 2**34 - 1)) * -0x40A7B892E31B1A47
    bits = (bits ^ (bits >> 27 & 2**37 - 1)) * -0x6B2FB644ECCEEE15
    return bits ^ (bits >> 31 & 2**33 - 1)

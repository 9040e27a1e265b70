"""Chains that learn the heredity: a pair's coin has a rate for each number of gates that are on.

Strong heredity is the rates (0, 0, 1), weak is (0, pi2, 1), and with none all three are alike. They
have uniform priors. Everything else is sampled as in a fit.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bpfis.inference.devices import HOST, moved
from bpfis.inference.mcmc.chain import Chain, Kernel, Move
from bpfis.inference.mcmc.kernels.priors import CoinRates
from bpfis.inference.mcmc.samplers import of_everything
from bpfis.inference.mcmc.state import State, Step
from bpfis.inference.mcmc.target import Target
from bpfis.inference.posterior import Draws, Posterior
from bpfis.inference.threads import side_by_side
from bpfis.model.heredity import Heredity
from bpfis.model.rng import bernoulli, beta
from bpfis.model.sparse.batch import make_batch
from bpfis.model.sparse.matrix import sums_by

# Sweeps: with the rates held where they start; and then in all, of which half are left out.
HELD, SWEEPS = 50, 600


class _ThreeCoins(Heredity):
    """To move a gate, a kernel must know the coin that a pair would have after. So while gates are
    drawn, `coin2` holds three coins as bits. At other times it holds the one that counts."""

    def levels(self, coin: Tensor | float) -> tuple[Tensor | float, ...]:
        return tuple(coin // 2**n % 2 for n in range(3))


class _Target(Target):
    def parents(self, state: State) -> Tensor:
        """(pair cells,), for one chain."""
        return state.values["gate"][self.batch.parents(2), 0].sum(0).long()

    def rates(self, state: State, name: str) -> Tensor:
        if name != "coin2":
            return super().rates(state, name)
        return state.values["coin2/rate"][self.parents(state)]


@dataclass(frozen=True, eq=False)
class _Gates(Kernel):
    """A kernel that moves gates, with the coins that do not count yet drawn from their priors."""

    target: _Target
    inner: Kernel

    @property
    def updates(self) -> list[str]:
        return [*self.inner.updates, "coin2"]

    def __call__(self, state: State, step: Step) -> Move:
        coin, powers = state.values["coin2"], 2 ** torch.arange(3.0)
        coins = bernoulli(state.values["coin2/rate"].T.expand(len(coin), 3), step.rng)
        bits = coins.scatter_(1, self.target.parents(state)[:, None], coin) @ powers[:, None]
        state, accepted = self.inner(state.moved({"coin2": bits}), step)
        return state.moved(
            {"coin2": coins.gather(1, self.target.parents(state)[:, None])}
        ), accepted


@dataclass(frozen=True, eq=False)
class _Rates(Kernel):
    """An exact draw of the three rates, from the coins of the pairs that are used."""

    target: _Target

    @property
    def updates(self) -> list[str]:
        return ["coin2/rate"]

    def __call__(self, state: State, step: Step) -> Move:
        coin, scope = state.values["coin2"], self.target.scope(state)
        heads, tails = (
            sums_by(self.target.parents(state), scope.if_used(x, 2)[:, 0], 3)[:, None]
            for x in (coin, 1 - coin)
        )
        return state.moved({"coin2/rate": beta(1 + heads, 1 + tails, step.rng)}), None


def covers(posterior: Posterior) -> bool:
    system, sampled = posterior.system, isinstance(posterior, Draws)
    pairs = [*system.orders] == [2] and len(posterior.keys.get("pairs", ())) > 0
    conjugate = system.likelihood.conjugate
    return sampled and pairs and system.selects and bool(system.tastes) and conjugate


def coin_rates(fit: Posterior, starts: list[Heredity]) -> Tensor:
    """(chains, draws, 3). The rates move slowly, so a chain starts at each of some heredities."""
    with side_by_side(len(starts)) as each:
        return torch.stack([*each(partial(_run, moved(fit, HOST)), starts, range(len(starts)))])


@torch.no_grad()
def _run(start: Posterior, rule: Heredity, number: int) -> Tensor:
    batch = make_batch(start.design, start.rows, start.system.orders)
    system = replace(start.system, heredity=_ThreeCoins("coin", "coin", "coin"))
    target, kernels = _Target(replace(start.model, system=system), batch), list[Kernel]()
    for kernel in (x for x in of_everything(target) if not isinstance(x, CoinRates)):
        kernel = replace(kernel, period=1) if "coin2" in kernel.updates else kernel
        kernels.append(_Gates(target, kernel) if "gate" in kernel.updates else kernel)
    values = start.draws(batch.keys, [number])
    scope = start.system.scope(batch, values)
    forced, optional = scope.allowed(2)
    values["coin2"] = forced + optional * scope.coin(2)
    values["coin2/rate"] = torch.tensor(rule.levels(0.5)).clamp(0.1, 0.9)[:, None]
    chain, drawn = Chain(target, kernels, values, (start.seed, 2**34 + number)), list[Tensor]()
    chain.run(HELD, long=True)
    kernels.append(_Rates(target))
    chain.run(SWEEPS, lambda _: drawn.append(chain.state.values["coin2/rate"][:, 0]), long=True)
    return torch.stack(drawn[SWEEPS // 2 :])

"""Full Bayes: chains over everything, each from its own draw of a guide, until they converge."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpfis.inference import tally
from bpfis.inference.devices import HOST, moved
from bpfis.inference.errors import Diverged
from bpfis.inference.mcmc.convergence import converged
from bpfis.inference.mcmc.kernels import TURNS, of_everything, of_users
from bpfis.inference.mcmc.sampler import Kernels, State, Step, Target, sweep
from bpfis.inference.mcmc.users import with_coins
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Draws, Posterior
from bpfis.inference.tally import NEGLIGIBLE, Tally, observe
from bpfis.inference.threads import side_by_side
from bpfis.model.rng import generator_for
from bpfis.model.sparse.batch import CELLS, make_batch
from bpfis.model.sparse.matrix import spaced
from bpfis.model.terms.parts import mean_effects
from bpfis.model.terms.scoring import Values

DRAWS = 60  # kept, from all chains together
# The sweeps after which the chains are checked; the last is the cap. Many rows have a cap alone.
CHECKS, MANY_ROWS, SWEEPS_OF_MANY = (200, 300, 400), 50_000, 120
# The mean over kept draws of a cell's selection counts as at least this, in `_recentred`.
SELDOM = 0.25
ROWS_AT_ONCE, SWEEPS_AT_ONCE = 1_000_000, 10
# How many quantities of each kind are watched, and the share of all that may still fail.
WATCHED, TOLERATED = 80, 0.05


@dataclass(eq=False)
class _Chain:
    target: Target
    kernels: Kernels
    now: State
    kept: dict[int, Values] = field(default_factory=dict)  # by sweep
    trace: list[Tensor] = field(default_factory=list)
    weights: Tally = field(default_factory=Tally)  # of every sweep after warm-up
    selections: Tally = field(default_factory=Tally)


class FullChains:
    """Their whole state is `state()`, so they can stop after any sweep and go on as before.

    With no `sweeps`, they stop at the first of `CHECKS` at which they have converged.
    """

    def __init__(self, start: Posterior, count: int, sweeps: int | None) -> None:
        self.device, start = start.design.device, moved(start, HOST)
        checks = (SWEEPS_OF_MANY,) if len(start.rows) > MANY_ROWS else CHECKS
        self.start, self.checks, self.done = start, (sweeps,) if sweeps else checks, 0
        first = Target(start.model, make_batch(start.design, start.rows, start.system.orders))
        self.chains, self.share = list[_Chain](), max(DRAWS // count, 2)
        for number in range(count):
            target, rng = first.twin(), self._rng(number, -1)
            values = with_coins(target, start.draws(target.batch.keys, [number]), rng)
            self.chains.append(_Chain(target, of_everything(target), target.start(values)))
        rows = first.batch.entries("cells").T.lengths
        best = rows.argsort(descending=True, stable=True)[: max(len(rows) // 5, WATCHED)]
        self._cells = spaced(best, WATCHED)
        self._of_users = list(of_users(first))
        self._selects = first.system.selects and len(self._cells) > 0
        self.verdict: dict[str, Any] = {}

    def _rng(self, chain: int, number: int) -> torch.Generator:
        return generator_for(HOST, self.start.seed, number, 2**32 + chain)

    def sweeps(self) -> Iterator[None]:
        """Run those that remain, a few at a time, so that threads seldom wait for each other."""
        most = max(min(ROWS_AT_ONCE // len(self.start.rows), SWEEPS_AT_ONCE), 1)
        with side_by_side(len(self.chains)) as each:
            while not self._finished():
                stop = min(self.done + most, *(n for n in self.checks if n > self.done))
                list(each(partial(self._run, range(self.done, stop)), range(len(self.chains))))
                self.done = stop
                yield

    def _run(self, sweeps: range, number: int) -> None:
        for done in sweeps:
            self._sweep(number, done)

    @property
    def _warm_up(self) -> int:
        """The sweeps that are left out."""
        return self.checks[-1] // 4

    def _sweep(self, number: int, done: int) -> None:
        chain, warm_up = self.chains[number], done < self._warm_up
        # No kernel rests during warm-up: where pairs matter, their scale has far to climb.
        step = Step(self._rng(number, done), warm_up, number=None if warm_up else done)
        own = {name: chain.kernels[name] for name in self._of_users}
        chain.now, _ = sweep(own, chain.now, step)
        if not step.warm_up and self._selects:  # while its conditionals are still those noted
            sets = done % TURNS["personal_pair_weight"][0] == 0
            chain.selections.add(observe(chain.target, chain.now, NEGLIGIBLE, sets))
        chain.now, _ = sweep(
            {n: x for n, x in chain.kernels.items() if n not in own}, chain.now, step
        )
        chain.trace.append(torch.cat(list(self._watched(chain).values())))
        if step.warm_up:
            return
        chain.weights.add(_in_effect(chain.target, chain.now.values))
        # The length is not known yet, so what is kept is thinned as the chain grows.
        stride = 1 << max(((done - self._warm_up) // self.share).bit_length() - 1, 0)
        chain.kept = {n: x for n, x in chain.kept.items() if not n % stride}
        if not done % stride:
            chain.kept[done] = kept_draw(chain.target, chain.now)

    def _watched(self, chain: _Chain) -> Values:
        """Samples of what the fit reports. Embeddings can turn, so only their products count."""
        target, values = chain.target, chain.now.values
        found = {"predictions": chain.now.score}
        if self._selects:
            effect = mean_effects(target.system.terms, target.scope(chain.now), 1)
            found["personal effects"] = (values["gate"] * effect)[self._cells]
        parameters = target.likelihood.parameters(target.batch, values)
        if "log_noise" in parameters:
            found["noise level"] = parameters["log_noise"].mean(0)
        named = {"population": "population effects"}
        if target.priors.groups == 1 and target.priors.learn_rates:
            named["gate/rate"] = "rates"
        if self._selects and target.system.tastes:
            first = target.priors.columns(target.system.tastes[0])[0].diff(
                prepend=torch.tensor([-1])
            )
            found["scales"] = values["personal_weight/scale"][first != 0]
        found |= {label: values[name] for name, label in named.items() if name in values}
        return {label: spaced(value.flatten(), WATCHED) for label, value in found.items()}

    def _finished(self) -> bool:
        if self.done not in self.checks:
            return False
        if not all(bool(chain.now.score.isfinite().all()) for chain in self.chains):
            raise Diverged("the Gibbs sampler diverged; fit with `refine='none'`")
        traces = torch.stack([torch.stack(chain.trace[self._warm_up :]) for chain in self.chains])
        passed, watched = converged(traces.cpu().numpy()), self._watched(self.chains[0])
        kinds = np.repeat(list(watched), [len(values) for values in watched.values()])
        self.verdict = {
            "converged": bool(1 - passed.mean() <= TOLERATED),
            "predicts": bool(1 - passed[kinds == "predictions"].mean() <= 2 * TOLERATED),
            "passed": {k: [int(passed[kinds == k].sum()), len(watched[k])] for k in watched},
        }
        return self.verdict["converged"] or self.done == self.checks[-1]

    def kept_sweeps(self) -> list[int]:
        """The sweeps whose draws the posterior holds."""
        return spaced(torch.tensor(list(self.chains[0].kept)), self.share).tolist()

    def _draws(self, states: list[Values]) -> Draws:
        start, target, count = self.start, self.chains[0].target, len(self.chains)
        return Draws.of(target.model, target.batch.keys, start.rows, start.seed, states, count)

    def snapshots(self) -> Iterator[Draws]:
        """Where the chains were after each of `kept_sweeps`."""
        for done in self.kept_sweeps():
            yield moved(self._draws([x.kept[done] for x in self.chains]), self.device)

    def posterior(self) -> Draws:
        target, chosen = self.chains[0].target, self.kept_sweeps()
        kept = (_recentred([x.kept[n] for n in chosen], x.weights.means()) for x in self.chains)
        draws = self._draws([state for states in kept for state in states])
        if not self._selects:
            return moved(draws, self.device)
        each = [chain.selections.means() for chain in self.chains]
        mean = {name: torch.stack([one[name] for one in each]).mean(0) for name in each[0]}
        draws = replace(draws, tallies=tally.kept(target.system, target.batch, mean))
        return moved(draws, self.device)

    def state(self) -> Values:
        state = {"done": torch.tensor(self.done)}
        for number, chain in enumerate(self.chains):
            kept = nested(**{str(done): draw for done, draw in chain.kept.items()})
            mine = nested(values=chain.now.values, notes=chain.now.notes, kept=kept)
            mine |= nested(weights=chain.weights.state(), selections=chain.selections.state())
            mine |= {"score": chain.now.score, "trace": torch.stack(chain.trace)}
            state |= nested(**{str(number): mine})
        return state

    def restore(self, state: Values) -> None:
        self.done, state = int(state["done"]), moved(state, HOST)
        for number, chain in enumerate(self.chains):
            mine = under(str(number), state)
            chain.now = State(under("values", mine), mine["score"], under("notes", mine))
            sweeps = sorted({int(name.partition("/")[0]) for name in under("kept", mine)})
            chain.kept = {done: under(f"kept/{done}", mine) for done in sweeps}
            chain.trace = list(mine["trace"])
            chain.weights = Tally.restored(under("weights", mine))
            chain.selections = Tally.restored(under("selections", mine))


def _in_effect(target: Target, values: Values) -> Values:
    """The weights that are averaged. Users' own count while they are on, and their pairs' not."""
    found = {}
    for name, site in target.system.weights.items():
        if site.space not in CELLS.values():
            found[name] = values[name]
        elif site.space == "cells" and "gate" in values:
            found[f"{name}/on"] = values[name] * values["gate"][..., None]
    return found


def _recentred(draws: list[Values], means: Values) -> list[Values]:
    """One chain's kept draws, shifted so that their means are those of all its sweeps."""
    draws = [dict(draw) for draw in draws]
    for label, mean in means.items():
        name = label.removesuffix("/on")
        tables, share = torch.stack([draw[name] for draw in draws]).float(), mean.new_ones(())
        counted = tables
        if name != label:
            gates = torch.stack([draw["gate"] for draw in draws]).float()[..., None]
            counted, share = tables * gates, gates.mean(0).clamp_min(SELDOM)
        shifted = _coarse(tables + (mean - counted.mean(0)) / share)
        for draw, table in zip(draws, shifted, strict=True):
            draw[name] = table
    return draws


def kept_draw(target: Target, state: State) -> Values:
    """The state of one chain, as a posterior holds it."""
    sites = target.system.sites
    return {n: _coarse(x[:, 0]) if n in sites else x[:, 0] for n, x in state.values.items()}


def _coarse(draw: Tensor) -> Tensor:
    """Rounded to 8 significant bits, which is finer than its own noise, and saves smaller."""
    return ((draw.half().view(torch.int16) + 4) & -8).view(torch.half)

"""Full Bayes: chains over everything, each from its own draw of a guide, until they converge."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.errors import Diverged
from bpfis.inference.mcmc.convergence import converged
from bpfis.inference.mcmc.kernels import of_everything
from bpfis.inference.mcmc.sampler import Kernels, State, Step, Target, sweep
from bpfis.inference.mcmc.users import with_coins
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Draws, Posterior
from bpfis.inference.threads import side_by_side
from bpfis.model.rng import generator_for
from bpfis.model.sparse.batch import make_batch
from bpfis.model.sparse.matrix import spaced
from bpfis.model.terms.parts import mean_effects
from bpfis.model.terms.scoring import Values

DRAWS = 60  # kept, from all chains together
# The sweeps after which the chains are checked. The last is the cap, which is lower for many rows.
CHECKS, MANY_ROWS = (100, 200, 300, 400), 50_000
# How many quantities of each kind are watched, and the share of all that may still fail.
WATCHED, TOLERATED = 80, 0.05


@dataclass(eq=False)
class _Chain:
    target: Target
    kernels: Kernels
    now: State
    kept: dict[int, Values] = field(default_factory=dict)  # by sweep
    trace: list[Tensor] = field(default_factory=list)


class FullChains:
    """Their whole state is `state()`, so they can stop after any sweep and go on as before.

    With no `sweeps`, they stop at the first of `CHECKS` at which they have converged.
    """

    def __init__(self, start: Posterior, count: int, sweeps: int | None) -> None:
        checks = CHECKS[:2] if len(start.rows) > MANY_ROWS else CHECKS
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
        self.verdict: dict[str, Any] = {}

    def _rng(self, chain: int, number: int) -> torch.Generator:
        return generator_for(self.start.design.device, self.start.seed, number, 2**32 + chain)

    def sweeps(self) -> Iterator[None]:
        """Run those that remain."""
        with side_by_side(len(self.chains)) as each:
            while not self._finished():
                list(each(self._sweep, range(len(self.chains))))
                self.done += 1
                yield

    @property
    def _warm_up(self) -> int:
        """The first quarter of the sweeps is left out."""
        return self.done // 4

    def _sweep(self, number: int) -> None:
        chain, done = self.chains[number], self.done
        step = Step(self._rng(number, done), done < self.checks[0] // 4)
        chain.now, _ = sweep(chain.kernels, chain.now, step)
        chain.trace.append(torch.cat(list(self._watched(chain).values())))
        # The length is not known yet, so what is kept is thinned as the chain grows.
        stride = 1 << max(((done - self._warm_up) // self.share).bit_length() - 1, 0)
        chain.kept = {n: x for n, x in chain.kept.items() if n >= self._warm_up and not n % stride}
        if not done % stride:
            chain.kept[done] = kept_draw(chain.target, chain.now)

    def _watched(self, chain: _Chain) -> Values:
        """Samples of what the fit reports. Embeddings can turn, so only their products count."""
        target, values = chain.target, chain.now.values
        found = {"predictions": chain.now.score}
        if target.system.selects and len(self._cells):
            effect = mean_effects(target.system.terms, target.scope(chain.now), 1)
            found["personal effects"] = (values["gate"] * effect)[self._cells]
        parameters = target.likelihood.parameters(target.batch, values)
        if "log_noise" in parameters:
            found["noise level"] = parameters["log_noise"].mean(0)
        named = {"population": "population effects"}
        if target.priors.groups == 1 and target.priors.learn_rates:
            named["gate/rate"] = "rates"
        named |= {"personal_weight/scale": "scales"}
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

    def posterior(self) -> Draws:
        start, target = self.start, self.chains[0].target
        kept = [list(chain.kept.values()) for chain in self.chains]
        places = spaced(torch.arange(len(kept[0])), self.share).tolist()
        states = [of_chain[place] for of_chain in kept for place in places]
        return Draws.of(target.model, target.batch.keys, start.rows, start.seed, states, len(kept))

    def state(self) -> Values:
        state = {"done": torch.tensor(self.done)}
        for number, chain in enumerate(self.chains):
            kept = nested(**{str(done): draw for done, draw in chain.kept.items()})
            mine = nested(values=chain.now.values, notes=chain.now.notes, kept=kept)
            mine |= {"score": chain.now.score, "trace": torch.stack(chain.trace)}
            state |= nested(**{str(number): mine})
        return state

    def restore(self, state: Values) -> None:
        self.done = int(state["done"])
        for number, chain in enumerate(self.chains):
            mine = under(str(number), state)
            chain.now = State(under("values", mine), mine["score"], under("notes", mine))
            sweeps = sorted({int(name.partition("/")[0]) for name in under("kept", mine)})
            chain.kept = {done: under(f"kept/{done}", mine) for done in sweeps}
            chain.trace = list(mine["trace"])


def kept_draw(target: Target, state: State) -> Values:
    """The state of one chain, as a posterior holds it."""
    sites = target.system.sites
    return {n: _coarse(x[:, 0]) if n in sites else x[:, 0] for n, x in state.values.items()}


def _coarse(draw: Tensor) -> Tensor:
    """Rounded to 8 significant bits, which is finer than its own noise, and saves smaller."""
    return ((draw.half().view(torch.int16) + 4) & -8).view(torch.half)

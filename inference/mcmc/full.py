"""Full Bayes for ratings: one chain over everything, started from a guide."""

from collections.abc import Iterator

import torch

from bpfis.inference.errors import Diverged
from bpfis.inference.mcmc.kernels import of_everything
from bpfis.inference.mcmc.sampler import State, Step, Target, sweep
from bpfis.inference.mcmc.users import with_coins
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Draws, Posterior
from bpfis.model.rng import generator_for
from bpfis.model.sparse.batch import make_batch
from bpfis.model.terms.scoring import Values

DRAWS = 50


class FullChain:
    """Its whole state is `state()`, so it can stop after any sweep and go on as if it had not."""

    def __init__(self, start: Posterior, sweeps: int) -> None:
        self.start, self.total, self.done = start, sweeps, 0
        self.target = Target(start.model, make_batch(start.design, start.rows, start.system.orders))
        self.kernels = of_everything(self.target)
        values = start.draws(self.target.batch.keys, [0])
        self.now = self.target.start(with_coins(self.target, values, self._rng(-1)))
        self.kept: list[Values] = []

    def _rng(self, number: int) -> torch.Generator:
        return generator_for(self.start.design.device, self.start.seed, number, 2**32)

    def sweeps(self) -> Iterator[Values]:
        """Run those that remain, and yield their acceptance rates. The first fifth is warm-up."""
        warm_up = self.total // 5
        kept = {self.total - 1 - (self.total - warm_up) * draw // DRAWS for draw in range(DRAWS)}
        while self.done < self.total:
            step = Step(self._rng(self.done), self.done < warm_up)
            self.now, acceptance = sweep(self.kernels, self.now, step)
            if self.done in kept:
                self.kept.append({n: value[:, 0].clone() for n, value in self.now.values.items()})
            self.done += 1
            yield acceptance
        if not all(bool(value.isfinite().all()) for value in self.now.values.values()):
            raise Diverged("the Gibbs sampler diverged; fit without `refine='gibbs'`")

    def posterior(self) -> Draws:
        start, target = self.start, self.target
        return Draws.of(target.model, target.batch.keys, start.rows, start.seed, self.kept)

    def state(self) -> Values:
        kept = {f"kept{number}": draw for number, draw in enumerate(self.kept)}
        counts = torch.tensor([self.done, len(self.kept)])
        state = nested(values=self.now.values, notes=self.now.notes, **kept)
        return state | {"score": self.now.score, "counts": counts}

    def restore(self, state: Values) -> None:
        self.done, kept = state["counts"].tolist()
        self.now = State(under("values", state), state["score"], under("notes", state))
        self.kept = [under(f"kept{number}", state) for number in range(kept)]

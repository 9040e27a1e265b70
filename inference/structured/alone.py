"""Some users' posterior, with everything that users share held as it is."""

import torch
from torch import Tensor

from bpfis.inference.columns import TOLERATED
from bpfis.inference.posterior import Posterior
from bpfis.inference.structured.choices import ChosenItems
from bpfis.inference.structured.layout import blocks_of
from bpfis.inference.structured.responses import Responses
from bpfis.inference.structured.running import BATCH, Running
from bpfis.inference.structured.users import SIZE, Outcome, UserStep
from bpfis.model.rng import generator_for, normal
from bpfis.model.sparse.alternatives import queries_of
from bpfis.model.sparse.batch import Keys, make_batch
from bpfis.model.terms.scoring import Values

CHAINS = 4  # side by side, for rows with responses. After Gibbs, each has means of its own.
WARM_UP, FEWEST, MOST = 6, 8, 64  # steps, of which the last two are averaged
# A user in a context costs as much as so many rows, where each step scores a catalogue for them.
QUERY_ROWS = 48


class Alone:
    """Steps for users who all have rows.

    Items' means have learned these users' own rows, which would then count twice, so items are
    drawn. Other shared weights are at their means, so that few draws of them add no error.
    """

    def __init__(
        self,
        posterior: Posterior,
        users: Tensor,
        every_cell: bool = False,
        number: int = 0,
        chains: int = CHAINS,
    ) -> None:
        """Without `every_cell`, gates that no row touches may be left out. `number` is a seed."""
        model, design = posterior.model.with_coins(), posterior.design
        rows = posterior.rows.take(posterior.rows.index_of(users)[1])
        self.rng = generator_for(users.device, posterior.seed, int(users[0]), number)
        self.noise, self.done = Values(), 0
        found: Responses | ChosenItems
        if rows.response is None:
            found = ChosenItems(model, design.independent(rows), posterior.item_counts, self.rng)
            self.shared = _means(posterior, found.batch.keys, 1)
            found.start(self.shared)
        else:
            batch = make_batch(design, rows, model.system.orders, users if every_cell else None)
            self.shared = _means(posterior, batch.keys, chains)
            found = Responses(model, batch, self.shared)
        self.step = UserStep(found, self.shared)
        drawn = ("items", "features") if rows.response is None else ("items",)
        self.spread = _spreads(posterior, {x: found.batch.keys[x] for x in drawn}, self.shared)

    def __call__(self) -> Outcome:
        step, shared = self.step, dict(self.shared)
        for name, sd in self.spread.items():  # every other draw mirrors the last, to cancel noise
            self.noise[name] = -self.noise[name] if self.done % 2 else sd * normal(sd, self.rng)
            shared[name] = shared[name] + self.noise[name]
        outcome = step(shared, self.rng, SIZE if self.done else 1.0)
        step.rows.follow(outcome.scope.values, outcome.conditional, SIZE)
        if isinstance(step.rows, Responses):
            step.rows.make_room(step.rows.fit.wanted)
        self.done += 1
        return outcome

    def warmed(self) -> "Alone":
        while self.done < WARM_UP:
            self()
        return self

    def averaged(self, steps: int | None = None, judged: bool = False) -> Running:
        """If `judged` and with no `steps`, it goes on until nearly all cells have converged."""
        running = Running(self.warmed().step, judged)
        while running.count < (steps or FEWEST) or (judged and not steps and _unsettled(running)):
            running.add(self())
        return running


def _unsettled(running: Running) -> bool:
    if running.count % BATCH:
        return True
    failed, cells = running.failures().tolist()
    return running.count < MOST and failed > TOLERATED * cells


def _means(posterior: Posterior, keys: Keys, chains: int) -> Values:
    """For so many chains, if there is only one of each. Pooled coins are at their rate."""
    values = posterior.stacked_means(keys)
    for name, site in posterior.model.with_coins().system.selections.items():
        if name not in values:
            rate = posterior.model.priors.rate(name, keys[site.space], values)
            values[name] = rate.expand(len(keys[site.space]), -1)
    if posterior.averaged.members > 1:
        return values
    return {name: x.expand(-1, chains, *x.shape[2:]) for name, x in values.items()}


def _spreads(posterior: Posterior, keys: Keys, means: Values) -> Values:
    """Standard deviations: a guide's own; or those of kept draws, about their stretch's mean."""
    found = Values()
    for name, (mean, sd) in posterior.marginals(keys).items():
        if posterior.members > posterior.averaged.members:
            variance = (mean - means[name][:, stretches(posterior)]).square()
            sd = (variance if sd is None else variance + sd**2).mean(1, keepdim=True).sqrt()
        if sd is not None:
            found[name] = sd.expand_as(means[name])
    return found


def stretches(posterior: Posterior) -> Tensor:
    """For each member, the one of `averaged` that it is from."""
    runs = torch.arange(posterior.members).tensor_split(posterior.averaged.members)
    each = torch.cat([torch.full_like(run, n) for n, run in enumerate(runs)])
    return each.to(posterior.design.device)


def groups_of(posterior: Posterior, users: Tensor, size: int) -> list[Tensor]:
    """Those of some sorted users who have rows, in blocks that cost about `size` rows each."""
    rows, (counts, index) = posterior.rows, posterior.rows.index_of(users)
    if rows.response is None:
        queries = queries_of(rows.take(index))[0].index_of(users)[0]
        counts = QUERY_ROWS * queries + counts // 8  # so heavy users' draws are not everyone's
    users, counts = users[counts > 0], counts[counts > 0]
    return [users[block] for block in blocks_of(counts, size)]

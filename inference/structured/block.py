"""Some users of a fit, whose step is taken at once."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Posterior
from bpfis.inference.structured import messages
from bpfis.inference.structured.responses import Responses
from bpfis.inference.structured.running import Running
from bpfis.inference.structured.shared import plain_lookups
from bpfis.inference.structured.users import SIZE, UserStep
from bpfis.model.sparse.batch import Batch
from bpfis.model.sparse.matrix import take
from bpfis.model.terms.scoring import Values


class UserBlock:
    def __init__(self, start: Posterior, batch: Batch, judged: bool) -> None:
        """`start` has a row for each of the batch's keys."""
        values, self.batch, self.system = start.stacked_means(batch.keys), batch, start.system
        self.rows = Responses(start.model, batch, values)
        self.step = UserStep(self.rows, values)
        self.running = Running(self.step, judged)
        self.shared = {n: x.space for n, x in self.system.weights.items() if not x.personal}
        self.places = {
            space: torch.searchsorted(start.keys[space], batch.keys[space])
            for space in self.system.spaces
        }
        plain = (x for x in plain_lookups(self.system) if not x.source.startswith("item"))
        self.plain = {x.site.name: x.source for x in plain}
        self.picks: Values = {}

    def pick(self, columns: Values) -> None:
        """For `messages.of_columns`: by site, some of its rows. The offset is the first."""
        start, self.width = 1, sum(map(len, columns.values()))
        for name, rows in list(columns.items())[1:]:
            picked = (self.places[self.shared[name]][:, None] == rows).float()
            self.picks[name] = pad(picked, (start, self.width - start - len(rows)))
            start += len(rows)

    def given(self, hyper: Values, tables: Values) -> Values:
        """Stacked hyperparameters, and its own rows of the shared tables."""
        return hyper | {n: take(tables[n], self.places[x])[:, None] for n, x in self.shared.items()}

    def __call__(self, shared: Values, rng: torch.Generator, size: float, learns: bool) -> Values:
        """One step. It returns its messages, and its part of the ELBO."""
        step, rows = self.step, self.rows
        outcome = step(shared, rng, size)
        new = rows.follow(outcome.scope.values, outcome.conditional, SIZE)
        self.running.add(outcome)
        x = pad(torch.ones_like(rows.score), (0, self.width - 1))
        for name, picked in self.picks.items():
            x += self.batch.entries(self.plain[name]) @ picked
        divergence = outcome.drawn.divergence + outcome.conditional.weights.divergence()
        found = nested(
            tables=messages.of_tables(step, outcome, rows.fit, new.gradients),
            priors=messages.of_priors(step, outcome) if learns else {},
            points=messages.of_points(self.system.likelihood, new.gradients, len(self.batch)),
        )
        found |= {"elbo": new.log_likelihood - divergence, "users": messages.of_users(outcome)}
        found |= {"columns": messages.of_columns(x, rows.fit, rows.layout.rows)}
        self.wanted: Tensor = rows.fit.wanted
        del rows.fit  # on large data there is room for only a few blocks'
        return found

    def state(self) -> Values:
        evidence = {str(order): x for order, x in self.step.evidence.items()}
        state = nested(rows=self.rows.state(), evidence=evidence, sums=self.running.sums)
        state |= {"mixed": self.step.mixed.logits} if self.step.mixed else {}
        return state | {"count": torch.tensor(self.running.count)}

    def restore(self, state: Values) -> None:
        self.rows.restore(under("rows", state))
        self.step.evidence = {n: state[f"evidence/{n}"] for n in self.step.evidence}
        if self.step.mixed:
            self.step.mixed.logits = state["mixed"]
        self.running.sums, self.running.count = under("sums", state), int(state["count"])

"""Draw by draw, some users' own variables and what they imply for their rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bpfis.inference import noise
from bpfis.inference.chains import evidence_rows, start_chains
from bpfis.inference.gibbs import can_sample
from bpfis.inference.guide import find
from bpfis.inference.posterior import Posterior
from bpfis.model.batch import make_batch
from bpfis.model.design import set_members
from bpfis.model.likelihoods import log_density, log_normaliser, row_noise
from bpfis.model.matrix import Sparse
from bpfis.model.scores import Values, cell_effects, row_scores
from bpfis.model.structure import OWNED_SPACES

MAX_PAIRS = 20
MAX_WARM_UP = 100
OBSERVED = {"normal": "rating", "bernoulli": "click", "softmax": "log_popularity"}
# Every trace is conditioned on this draw of the shared weights.
SHARED_DRAW = 0
PRIOR_WIDTH = 8  # prior draws made at once

Trace = dict[str, np.ndarray]  # each (chains, draws, values), in the model's units


class Tracer:
    """A state is the value of every site and the rows' scores, with chains along dimension 1."""

    def __init__(self, posterior: Posterior, users: Tensor) -> None:
        design, self.model = posterior.design, posterior.member(SHARED_DRAW).model
        self.posterior, self.users, self.size = posterior, users, max(design.features, 1)
        # The sampler gives pooled pairs their coins back.
        pooled = posterior.structure.pooled and not can_sample(self.model)
        self.structure = replace(posterior.structure, pooled=pooled)
        self.likelihood = self.structure.likelihood
        self.generator = noise.generator_for(users.device, posterior.seed, int(users[0]), 0, 1)

        self.rows = rows = evidence_rows(posterior, users)
        self.batch = make_batch(replace(design, owner=None), rows, self.structure.orders, users)
        self.cell_user = torch.searchsorted(users, self.batch.keys["cell"] // self.size)
        self.keys = dict(self.batch.keys)
        for order, space in enumerate(OWNED_SPACES, 1):
            if space in self.keys:
                self.keys[space] = self._owned(self.keys[space], order)

        # The paper's preset fits implicit feedback to negatives that are not kept: no response.
        self.observed, counted = rows.response, torch.ones_like(rows.user, dtype=torch.float32)
        if self.likelihood == "softmax":
            assert rows.response is not None
            counted = rows.response
            self.popularity = posterior.rows.item.bincount()[rows.item].float().log()
            self.observed = self.popularity[counted > 0]
        self.points = counted.nonzero()[:, 0]
        self.pair_keys = self._best_pairs(counted)
        self.pairs = set_members(self.pair_keys, self.size, 2)

    def _owned(self, keys: Tensor, order: int) -> Tensor:
        span = self.size**order
        return self.posterior.design.owners(keys // span) * span + keys % span

    def _best_pairs(self, counted: Tensor) -> Tensor:
        """The pairs that occur in most of these users' rows."""
        if not self.structure.selects or 2 not in self.batch.terms:
            return self.users[:0]
        entries = self.batch.terms[2].by_set
        rows = Sparse(entries.starts, entries.columns, None, entries.width).T @ counted
        best = rows.argsort(descending=True, stable=True)[:MAX_PAIRS]
        return self.batch.keys["pair"][best[rows[best] > 0]]

    def by_gibbs(self, chains: int, draws: int) -> Trace:
        sampler = start_chains(self.posterior, self.users, [SHARED_DRAW] * chains)
        # Starts from the prior are further apart than the posterior's draws, as R-hat needs.
        sampler.values |= self._own_prior(chains)
        sampler.refresh()
        sampler.settle()
        sampler.warm_up(min(draws, MAX_WARM_UP))

        def states() -> Iterator[tuple[Values, Tensor]]:
            for _ in range(draws):
                sampler.sweep()
                yield sampler.values, sampler.score

        return self._trace(states())

    def by_guide(self, draws: int) -> Trace:
        """One chain of independent draws, of the shared weights too."""
        each = range(0, draws, PRIOR_WIDTH)
        parts = (self.posterior.draws(self.keys, [*range(n, n + PRIOR_WIDTH)])[0] for n in each)
        return self._one_chain(parts, draws)

    def from_prior(self, draws: int) -> Trace:
        shared, _ = self.posterior.draws(self.keys, [SHARED_DRAW] * PRIOR_WIDTH)
        parts = (shared | self._own_prior(PRIOR_WIDTH) for _ in range(0, draws, PRIOR_WIDTH))
        return self._one_chain(parts, draws)

    def _own_prior(self, chains: int) -> Values:
        design, hyper, values = self.model.design, self.model.hyper, {}
        for name, site in self.structure.sites.items():
            if site.space != "user" and site.space not in OWNED_SPACES:
                continue
            # Users who share selections share a key, and so a draw.
            keys, copy = self.keys[site.space].unique(return_inverse=True)
            if site.width:
                loc, scale = hyper.slab(design, name, site.space, keys)
                shake = noise.normal(loc.expand(len(keys), chains, -1), self.generator)
                values[name] = (loc + scale * shake)[copy]
            elif name == "gate" and hyper.groups > 1:
                odds = hyper.members(design, self.users, prior=True).log()
                group = noise.categorical(odds[:, None].expand(-1, chains, -1), self.generator)
                values[name] = self._toss(
                    hyper.gate_rate[group[self.cell_user], keys[:, None] % self.size]
                )
            else:
                rate = hyper.rate(design, name, keys)
                values[name] = self._toss(rate[:, None].expand(len(keys), chains))[copy]
        return values

    def _toss(self, chance: Tensor) -> Tensor:
        return (noise.uniform(chance, self.generator) < chance).float()

    def _one_chain(self, parts: Iterable[Values], draws: int) -> Trace:
        trace = self._trace((values, self._scores(values)) for values in parts)
        return {name: np.concatenate(part)[None, :draws] for name, part in trace.items()}

    def _scores(self, values: Values) -> Tensor:
        if self.model.network is None:
            return row_scores(self.structure, self.batch, values)
        # A network takes one draw at a time.
        draws = (
            {name: value[:, n] if value.ndim > 1 else value for name, value in values.items()}
            for n in range(PRIOR_WIDTH)
        )
        scores = [row_scores(self.structure, self.batch, one, self.model.network) for one in draws]
        return torch.stack(scores, 1)

    def _trace(self, states: Iterable[tuple[Values, Tensor]]) -> Trace:
        seen = [self._observe(values, score) for values, score in states]
        return {name: torch.stack([s[name].T for s in seen], 1).cpu().numpy() for name in seen[0]}

    def _observe(self, values: Values, score: Tensor) -> Values:
        seen = {}
        if self.posterior.design.features:
            seen["effect"] = cell_effects(self.batch, values, self.cell_user)
            if self.structure.selects:
                seen["selected"] = values["gate"].int()
        if len(self.pair_keys):
            seen["pair_selected"] = self._pair_selections(values).int()
        if self.likelihood != "softmax":  # under which a user's bias cancels
            seen["user_bias"] = values["user"][..., 0].clone()
        if self.observed is not None:
            log_noise = row_noise(self.batch, values, self.model.hyper.log_noise)
            density = log_density(self.likelihood, self.batch, score, log_noise)
            seen |= {"density": density[self.points], "predicted": self._predict(score, log_noise)}
        return seen

    def _pair_selections(self, values: Values) -> Tensor:
        """(users × pairs, chains). The coin of a pair that a user never met follows its prior."""
        gates = values["gate"].view(len(self.users), self.size, -1)
        parents = [gates[:, member].flatten(0, 1) for member in self.pairs]
        keys = (self.users[:, None] * self.size**2 + self.pair_keys).flatten()
        rate = self.model.hyper.rate(self.model.design, "coin2", keys)
        coin = self._toss(rate[:, None].expand_as(parents[0]))
        if self.structure.has_coins:
            place, found = find(self.batch.keys["term2"], keys)
            coin = torch.where(found[:, None], values["coin2"][place], coin)
        return self.structure.rule.select(parents, coin)

    def _predict(self, score: Tensor, log_noise: Tensor) -> Tensor:
        if self.likelihood == "normal":
            return score + log_noise.exp() * noise.normal(score, self.generator)
        if self.likelihood == "bernoulli":
            return self._toss(score.sigmoid())
        choice, exposure = self.rows.choice, self.rows.exposure
        assert choice is not None and exposure is not None
        # Each choice set's probabilities add up to 1, so set n covers n to n + 1 of their sum.
        chance = (score + exposure[:, None] - log_normaliser(self.batch, score)).double().exp()
        sets = choice[self.points]
        spots = sets[:, None] + noise.uniform(chance[self.points], self.generator)
        row = torch.searchsorted(chance.cumsum(0).T.contiguous(), spots.T.contiguous()).T
        first, end = (torch.searchsorted(choice, sets, right=end)[:, None] for end in (False, True))
        return self.popularity[row.clamp(first, end - 1)]

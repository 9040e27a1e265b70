"""Draw by draw, some users' own variables and what they imply for their rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bpfis.inference.devices import moved
from bpfis.inference.mcmc.chain import Chain
from bpfis.inference.mcmc.log import Log, Logged
from bpfis.inference.mcmc.users import arrive, draws_for_chains, users_chain
from bpfis.inference.nesting import nested
from bpfis.inference.posterior import Draws, Posterior
from bpfis.inference.structured.program import drawn_users
from bpfis.inference.summary import owned_keys
from bpfis.inference.user_rows import evidence_rows
from bpfis.model.likelihoods.softmax import chosen_rows
from bpfis.model.mixtures import as_normals
from bpfis.model.rng import bernoulli, beta, categorical, generator_for, normal
from bpfis.model.sparse.batch import make_batch
from bpfis.model.sparse.design import set_members
from bpfis.model.sparse.matrix import find
from bpfis.model.terms.parts import mean_effects
from bpfis.model.terms.scoring import Values

MAX_PAIRS = 20
WARM_UP = 20
PRIOR_WIDTH = 8  # prior draws made at once

Trace = dict[str, np.ndarray]  # each (chains, draws, values), in the model's units
Origin = Literal["logs", "gibbs", "steps", "guide"]


def source_of(posterior: Posterior, logged: bool = False) -> Origin:
    """The best way to draw its users. Only if `logged` may that be its own chains' sweeps."""
    if logged and posterior.logs:
        return "logs"
    if posterior.model.samples_users:
        return "gibbs"
    return "steps" if posterior.model.sums_out else "guide"


class Tracer:
    def __init__(self, posterior: Posterior, users: Tensor) -> None:
        design, model = posterior.design, posterior.model
        self.posterior, self.users, self.priors = posterior, users, model.priors
        # The sampler gives pooled pairs their coins back.
        self.system = (
            model.with_coins() if model.samples_users or model.sums_out else model
        ).system
        self.likelihood = self.system.likelihood
        self.rng = generator_for(users.device, posterior.seed, int(users[0]), 0, 1)
        self.rows = rows = evidence_rows(posterior, users)
        self.batch = make_batch(replace(design, owner=None), rows, self.system.orders, users)
        self.keys, self.memo = owned_keys(design, self.batch.keys), dict[Any, Any]()

        # The paper's preset fits implicit feedback to negatives that are not kept: no response.
        self.observed, self.points = rows.response, torch.arange(len(rows), device=users.device)
        self.outcome = self.likelihood.outcomes(rows, posterior.item_counts)
        if self.outcome is not None:
            self.points = chosen_rows(self.batch)
            self.observed = self.outcome[self.points]
        self.pair_keys = self._best_pairs()
        self.pairs = set_members(self.pair_keys, self.batch.features, 2)

    def _best_pairs(self) -> Tensor:
        """The pairs that occur in most of these users' rows."""
        if not self.system.selects or 2 not in self.batch.cells:
            return self.users[:0]
        rows = self.batch.entries("pairs").take(self.points).T.lengths
        best = rows.argsort(descending=True, stable=True)[:MAX_PAIRS]
        return self.batch.keys["pairs"][best[rows[best] > 0]]

    def from_posterior(self, source: Origin, chains: int, draws: int, most: int) -> Trace:
        if source == "logs":
            return self.by_logs(self.posterior.logs)
        if source == "gibbs":
            return self.by_gibbs(chains, draws, most)
        return self.by_steps(chains, draws) if source == "steps" else self.by_guide(draws)

    def by_gibbs(self, count: int, draws: int, most: int) -> Trace:
        """Each chain goes through up to `most` draws of the shared weights that no other has.

        Beside the variables, it has each kernel's rate of acceptance.
        """
        shared = draws_for_chains(self.posterior, count, min(most, draws))
        chain, each = users_chain(self.posterior, self.users, shared), len(shared) // count
        arrive(chain, self.posterior, WARM_UP)
        seen: list[Values] = []

        def collect(chain: Chain) -> None:
            found = nested(acceptance={name: x[None] for name, x in chain.acceptance.items()})
            state = moved(chain.state.switched_on(), self.users.device)
            seen.append(self._observe(state.values, state.score) | found)

        chain.run(sweeps := -(-draws // each), collect)
        trace, kept = _stacked(seen), np.arange(draws) * (each * sweeps) // draws
        return {n: x.reshape(count, each * sweeps, x.shape[2])[:, kept] for n, x in trace.items()}

    def by_logs(self, logs: Sequence[Log]) -> Trace:
        """The fit's own chains, in which everything moves."""
        users, each = self.users.cpu(), []
        for log in logs:
            logged = moved(log.read(users), self.users.device)
            keys = logged.keys
            sites = {n: site for n, site in self.system.sites.items() if n in logged.values}
            hyper = {name: x for name, x in logged.values.items() if name not in sites}
            drawn = Draws(
                self.posterior.model, keys, self.rows, self.posterior.seed, hyper, logged.values, 1
            )
            wanted = {space: codes for space, codes in self.keys.items() if space in keys}
            values = drawn.draws(wanted, drawn.numbers)
            seen = self._observe(values, logged.score, logged)
            each.append(seen | nested(acceptance=logged.acceptance))
        return {name: torch.stack([x[name].T for x in each]).cpu().numpy() for name in each[0]}

    def by_steps(self, count: int, draws: int) -> Trace:
        """Draws of the structured guide. Each chain has fitted it to the users afresh."""
        users, each = self.rows.user.unique_consecutive(), []
        for number in range(count):
            drawn = drawn_users(self.posterior, users, draws, number)
            parts = (
                drawn.draws(self.keys, drawn.numbers[n : n + PRIOR_WIDTH])
                for n in range(0, draws, PRIOR_WIDTH)
            )
            each.append(self._one_chain(parts, draws))
        return {name: np.concatenate([x[name] for x in each]) for name in each[0]}

    def by_guide(self, draws: int) -> Trace:
        """One chain of independent draws, of the shared weights too."""
        each = range(0, draws, PRIOR_WIDTH)
        parts = (self.posterior.draws(self.keys, [*range(n, n + PRIOR_WIDTH)]) for n in each)
        return self._one_chain(parts, draws)

    def from_prior(self, draws: int) -> Trace:
        shared = self.posterior.draws(self.keys, list(range(PRIOR_WIDTH)))
        parts = (self._own_prior(shared) for _ in range(0, draws, PRIOR_WIDTH))
        return self._one_chain(parts, draws)

    def _own_prior(self, shared: Values) -> Values:
        """`shared`, with the rates and the users' own variables drawn from their priors."""
        shared = shared | self._prior_rates(shared)
        priors, values, chains = self.priors, dict(shared), shared["offset"].shape[1]
        for name, site in self.system.sites.items():
            if not site.personal:
                continue
            # Users who share selections share a key, and so a draw.
            keys, copy = self.keys[site.space].unique(return_inverse=True)
            if site.width:
                loc, scale = priors.of_weights(site, keys, shared)
                if site.floor and (own := self.system.slab.own):
                    factors, shares = map(loc.new_tensor, as_normals(own.distribution))
                    scale = (
                        scale * factors[categorical(shares.log().expand(*loc.shape, -1), self.rng)]
                    )
                values[name] = (loc + scale * normal(loc, self.rng))[copy]
            elif name == "gate" and priors.groups > 1:
                group = categorical(priors.group_prior(self.users, shared).log(), self.rng)
                rate = shared["gate/rate"][keys % self.batch.features]
                rate = rate.gather(2, group[self.batch.cell_user.columns][..., None])[..., 0]
                values[name] = bernoulli(rate, self.rng)
            else:
                rate = priors.rate(name, keys, shared).expand(len(keys), chains)
                values[name] = bernoulli(rate, self.rng)[copy]
                values[name] = priors.design.tied(values[name]) if name == "gate" else values[name]
        return values

    def _prior_rates(self, shared: Values) -> Values:
        """Those that the fit learns, of features and of pairs."""
        priors, rates = self.priors, {}
        for name in priors.beta_rates(self.system):
            none = torch.zeros_like(shared[f"{name}/rate"])
            drawn = beta(*priors.rate_posterior(name, none, none), self.rng)
            rates[f"{name}/rate"] = priors.held(name, drawn)
        if "gate/rate" in rates and (attributes := priors.design.attributes):
            rates["gate/rate"] = attributes.rates(rates["gate/rate"])
        return rates

    def _one_chain(self, parts: Iterable[Values], draws: int) -> Trace:
        seen = [self._observe(one, self.system.score(self.batch, one)) for one in parts]
        return {
            n: torch.cat([x[n] for x in seen], 1).T[None, :draws].cpu().numpy() for n in seen[0]
        }

    def _observe(self, values: Values, score: Tensor, logged: Logged | None = None) -> Values:
        """`logged` stands in for the pairs' cells, which its values lack."""
        seen, likelihood = self._shared(values), self.likelihood
        if self.posterior.design.features:
            scope = self.system.scope(self.batch, values, self.memo)
            seen["effect"] = mean_effects(self.system.terms, scope, 1)
            if self.system.selects:
                seen["selected"] = values["gate"].int()
        if len(self.pair_keys):
            seen |= self._own_pairs(values, logged)
        if self.outcome is None:  # a user's bias cancels in a softmax
            seen["user_bias"] = values["user"][..., 0].clone()
        if self.observed is not None:
            given = (self.batch, score, likelihood.parameters(self.batch, values))
            seed = int(torch.randint(2**62, (), generator=self.rng, device=score.device))
            drawn = likelihood.sample(*given, seed)
            seen["predicted"] = drawn if self.outcome is None else self.outcome[drawn]
            seen["density"] = likelihood.log_prob(*given)[self.points]
        return seen

    def _shared(self, values: Values) -> Values:
        """Population effects, rates, scales and noise, as far as the system has them."""
        system, features, seen = self.system, self.posterior.design.features, {}
        if "population" in values and features:
            seen["population"] = values["population"][..., 0]
        if attributes := self.posterior.design.attributes:
            seen["population"] = attributes.centred(values["feature"][..., 0])
        if "pair_population" in values and len(self.pair_keys):
            place = torch.searchsorted(self.batch.keys["pairs"], self.pair_keys)
            seen["pair_population"] = values["pair_population"][place, :, 0]
        if system.selects and features:
            rate = values["gate/rate"].expand(features, -1, -1).transpose(1, 2).flatten(0, 1)
            seen["rate" if self.priors.groups == 1 else "group_rate"] = rate
        for name, site in {"coin_rate": "coin2", "pair_rate": "used2"}.items():
            if site in system.selections and len(self.pair_keys):
                rate = self.priors.rate(site, self.pair_keys, values)
                seen[name] = rate.expand(len(self.pair_keys), -1)
        if "feature_noise" in values and features:
            seen["noise_factor"] = values["feature_noise"][..., 0].exp()
        if "personal_weight" in values and features:
            seen["scale"] = values["personal_weight/scale"][..., 0]
        if "personal_pair_weight" in system.weights and features:  # with a context it is fixed
            seen["pair_scale"] = values["personal_pair_weight/scale"][:1, ..., 0]
        if "log_noise" in values and self.likelihood.standardised:
            own = values.get("user_noise", torch.zeros_like(values["user"]))[..., 0]
            if "feature_noise" in values:  # only a row's whole noise is well determined
                users = self.batch.entries("users").T
                of_rows = self.batch.entries("features") @ values["feature_noise"][..., 0]
                own = own + (users @ of_rows) / users.lengths.clamp_min(1)[:, None]
            seen["noise"] = (values["log_noise"] + own).exp()
        return seen

    def _own_pairs(self, values: Values, logged: Logged | None) -> Values:
        """(users × pairs, chains). A pair that a user never met follows its priors, and adds 0."""
        assert self.system.heredity is not None
        gates = values["gate"].view(len(self.users), self.batch.features, -1)
        parents = [gates[:, member].flatten(0, 1) for member in self.pairs]
        keys = (self.users[:, None] * self.batch.features**2 + self.pair_keys).flatten()
        place, met = find(self.batch.keys["pair_cells"], keys)

        def switch(name: str) -> Tensor:
            prior = bernoulli(self.priors.rate(name, keys, values).expand_as(parents[0]), self.rng)
            listed = name in self.system.selections and not logged
            return torch.where(met[:, None], values[name][place], prior) if listed else prior

        on = self.system.heredity.select(parents, switch("coin2"))
        on = on * switch("used2") if self.system.used_orders else on
        if logged:
            place, wanted = find(keys.sort().values, logged.pairs[0])
            cells = keys.argsort()[place[wanted]], logged.pairs[1, wanted]
            on[met], effect = 0, torch.zeros_like(on)
            on[cells], effect[cells] = 1, logged.pair_effects[wanted]
        else:
            scope = self.system.scope(self.batch, values, self.memo)
            effect = on * met[:, None] * mean_effects(self.system.terms, scope, 2)[place]
        return {"pair_selected": on.int(), "pair_effect": effect}


def _stacked(seen: list[Values]) -> Trace:
    return {name: torch.stack([s[name].T for s in seen], 1).cpu().numpy() for name in seen[0]}

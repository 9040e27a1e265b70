"""The mean-field guide: a table of parameters for each site of the model."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from bpfis.inference.svi.elbo import Weights
from bpfis.inference.team import Team
from bpfis.model.generative import Model
from bpfis.model.priors import logit
from bpfis.model.rng import generator_for, normal
from bpfis.model.selection import RelaxedSelection
from bpfis.model.sparse.batch import PERSONAL, Keys
from bpfis.model.sparse.design import Design
from bpfis.model.sparse.matrix import find, like, take
from bpfis.model.terms.scoring import Values
from bpfis.model.terms.term import Site

# Gates over users' own weights start on: a weight that is seldom on never finds its value.
START_EVIDENCE = 4.0
# By space: where some keys are among the stored ones, and whether they are there at all.
Places = dict[str, tuple[Tensor, Tensor]]
# By site: each value's mean, and its standard deviation if it has one: (keys, members, ...). The
# mean of a selection is its probability.
Marginals = dict[str, tuple[Tensor, Tensor | None]]
# With fewer users than this, tastes' scales start wider, by up to the factor. From their floor, a
# few people's strong tastes would pass for noise. With more, a wide start only costs epochs.
FEW_USERS, WIDEST = 400, 4.0


def private_spaces(design: Design) -> tuple[str, ...]:
    """Those in which no two users have a key in common."""
    return PERSONAL if design.owner is None else ("users", "sittings")


def places_of(stored: Keys, keys: Keys) -> Places:
    return {space: find(stored[space], keys[space]) for space in stored if space in keys}


def stored_or(table: Tensor, place: tuple[Tensor, Tensor], otherwise: Tensor) -> Tensor:
    """The rows of a table at some keys, and `otherwise` for the keys that it lacks."""
    if not len(table):
        return otherwise.expand(len(place[0]), *table.shape[1:])
    return torch.where(like(place[1], table), take(table, place[0]), otherwise)


@dataclass(eq=False)
class Guide:
    """Holds a row for each key that data touched. Every other key stays at its prior.

    A weight's row is (2, width): means, and logs of scales. A selection's row is its evidence,
    the posterior log-odds less the prior's, so that it follows a prior that is being learned.
    The hyperparameters, the offset and the noise are points.
    """

    model: Model
    hyper: Values
    keys: Keys  # space: sorted keys
    tables: Values  # site: rows

    @cached_property
    def sites(self) -> dict[str, Site]:
        """The sites that have a table."""
        return self.model.system.sites

    def __call__(self, keys: Keys, rows: Values, temperature: float, rng: torch.Generator) -> None:
        """The Pyro guide for some keys, whose rows of the tables are given."""
        for name, parameters in self.parameters(keys, rows).items():
            if len(parameters) and parameters.ndim == 1:
                pyro.sample(name, RelaxedSelection(parameters, temperature, rng))
            elif len(parameters):
                pyro.sample(name, Weights(parameters[:, 0], parameters[:, 1], rng))
        for name in self.model.system.points:
            pyro.sample(name, dist.Delta(self.hyper[name]))

    def initialise(self, seed: int) -> None:
        """Start with small, distinct embeddings and with no evidence on selections but tastes'."""
        for name, site in self.sites.items():
            self.tables[name] = self.prior_rows(site, self.keys[site.space])
            if name == "gate" and name in self.model.system.switches.values():
                self.tables[name] += START_EVIDENCE
            elif site.width:
                log_scale = self.tables[name][:, 1]
                # An embedding that stands alone is a factor of three, with no gradient near zero.
                spread = log_scale.exp() * (0.1 if site.scalar else 0.7)
                # Seeded by the table, so that workers agree on the tables that they share.
                rng = generator_for(spread.device, seed, *name.encode())
                loc = spread * normal(log_scale, rng)
                self.tables[name] = torch.stack([loc, log_scale - 1.5], 1)

    def at_priors(self, users: int) -> None:
        """Start at the priors' means. Only embeddings are spread, so that their draws differ."""
        wider = min(max((FEW_USERS / users) ** 0.5, 1.0), WIDEST)
        for name, site in self.sites.items():
            if name.endswith("population"):
                self._widen(site)
            elif site.floor and site.space == "cells":
                self.hyper[f"{name}/scale"] = self.hyper[f"{name}/scale"] * wider
            self.tables[name] = self.prior_rows(site, self.keys[site.space])
            if site.scalar:
                self.tables[name][:, 1, 0] -= 3

    def _widen(self, site: Site) -> None:
        """Leave room for one large effect among the weights that share a scale.

        From a narrow start, an effect that everyone shares would pass for a taste of each user's.
        """
        keys, scale = self.keys[site.space], self.hyper[f"{site.name}/scale"]
        ones = scale.new_ones(len(keys), 1)
        counts = self.model.priors.field_sums(site, keys, ones, len(scale)).clamp_min(1)
        wide = self.model.system.likelihood.floor_unit * counts.rsqrt()
        self.hyper[f"{site.name}/scale"] = scale.maximum(wide)

    def prior_rows(self, site: Site, keys: Tensor) -> Tensor:
        if not site.width:
            return torch.zeros(len(keys), device=keys.device)
        loc, scale = self.model.priors.of_weights(site, keys, self.hyper)
        return torch.stack([loc, scale.log()], 1)

    def rows(self, keys: Keys, places: Places | None = None) -> Values:
        """The tables' rows for some keys of some spaces."""
        places = places or places_of(self.keys, keys)
        return {
            name: stored_or(self.tables[name], places[s.space], self.prior_rows(s, keys[s.space]))
            for name, s in self.sites.items()
            if s.space in keys
        }

    def parameters(self, keys: Keys, rows: Values) -> Values:
        """`rows`, with evidence turned into log-odds."""
        model, parameters = self.model, dict(rows)
        for name, site in self.sites.items():
            if not site.width and name in rows:
                prior = model.priors.rate(name, keys[site.space], self.hyper)
                parameters[name] = rows[name] + logit(prior)
        return parameters

    def rows_for(self, keys: Keys, marginals: Marginals) -> Values:
        """The rows of the tables that give some keys these marginals, of one member."""
        rows = {}
        for name, (mean, sd) in marginals.items():
            if sd is None:
                prior = self.model.priors.rate(name, keys[self.sites[name].space], self.hyper)
                rows[name] = logit(mean[:, 0]) - logit(prior)
            else:
                rows[name] = torch.cat([mean, sd.clamp_min(1e-6).log()], 1)
        return rows

    def collected(self, team: Team) -> Self:
        """Where every worker has all the rows, it gets every user, as in an ordinary fit."""
        if team.size == 1 or team.sharded:
            return self
        keys, tables = dict(self.keys), dict(self.tables)
        for space in (x for x in private_spaces(self.model.design) if x in keys):
            keys[space], order = team.concatenate(keys[space]).sort()
            for name in (name for name, site in self.sites.items() if site.space == space):
                tables[name] = team.concatenate(tables[name])[order]
        return replace(self, keys=keys, tables=tables)

    def probability(self, name: str) -> Tensor:
        """Of each selection that has a row in a table."""
        prior = self.model.priors.rate(name, self.keys[self.sites[name].space], self.hyper)
        found = (self.tables[name] + logit(prior)).sigmoid()
        return self.model.design.tied(found) if name == "gate" else found

    def modules(self) -> dict[str, torch.nn.Module]:
        network = self.model.system.network
        return {} if network is None else {"network": network}

    def whole_kls(self, rng: torch.Generator) -> Values:
        """By space: the KL of all its weights, where that is not shared out among batches."""
        return {}

    def copy(self, keys: Keys) -> Self:
        """With rows for these keys. Training it leaves this one as it is."""
        system, hyper = self.model.system, {name: x.clone() for name, x in self.hyper.items()}
        model = replace(self.model, system=replace(system, network=deepcopy(system.network)))
        return replace(self, model=model, hyper=hyper, keys=keys, tables=self.rows(keys))

    def state(self) -> Values:
        """Every fitted tensor but the keys, by name. They are not copies."""
        state = self.hyper | {f"table/{name}": table for name, table in self.tables.items()}
        for prefix, module in self.modules().items():
            state |= {f"{prefix}/{name}": value for name, value in module.state_dict().items()}
        return {name: tensor.detach() for name, tensor in state.items()}

    def restore(self, state: Values) -> None:
        """Take over the tensors of `state`."""
        self.tables = {name: state[f"table/{name}"] for name in self.sites}
        self.hyper = {name: state[name] for name in self.hyper}
        for prefix, module in self.modules().items():
            module.load_state_dict({n: state[f"{prefix}/{n}"] for n in module.state_dict()})

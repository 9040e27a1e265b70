"""The mean-field guide: a table of parameters for each site of the model."""

from dataclasses import dataclass, fields

import pyro
import torch
from torch import Tensor

from bpfis.inference import noise
from bpfis.inference.elbo import RelaxedSelection, Weights
from bpfis.inference.paper_guide import PairGuide
from bpfis.model.batch import Sides
from bpfis.model.design import set_members
from bpfis.model.hyper import logit
from bpfis.model.scores import Values
from bpfis.model.story import Model
from bpfis.model.structure import Site


def find(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Where each wanted key is among sorted `keys`, and whether it is there at all."""
    if not len(keys):
        return torch.zeros_like(wanted), torch.zeros_like(wanted, dtype=torch.bool)
    place = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return place, keys.index_select(0, place) == wanted


@dataclass(eq=False)
class Guide:
    """Holds a row for each key that data touched. Every other key stays at its prior.

    A weight's row is (2, width): means, and logs of scales. A selection's row is its evidence,
    the posterior log-odds less the prior's, so that it follows a prior that is being learned.
    """

    model: Model
    keys: dict[str, Tensor]  # space: sorted keys
    tables: dict[str, Tensor]  # site: rows
    pair_guide: PairGuide | None = None

    @property
    def sites(self) -> dict[str, Site]:
        """The sites that have a table."""
        derived = ("pair_weight", "coin2") if self.pair_guide else ()
        return {n: site for n, site in self.model.structure.sites.items() if n not in derived}

    def initialise(self, seed: int) -> None:
        """Start with small, distinct embeddings and with no evidence on any selection."""
        for name, site in self.sites.items():
            keys = self.keys[site.space]
            if not site.width:
                self.tables[name] = torch.zeros(len(keys), device=keys.device)
                continue
            log_scale = self.prior_rows(name, keys)[:, 1]
            # A product of three has no gradient near zero.
            spread = log_scale.exp() * (0.7 if name == "triple" else 0.1)
            # Seeded by the table, so that workers agree on the tables that they share.
            generator = noise.generator_for(keys.device, seed, list(self.sites).index(name))
            loc = spread * noise.normal(log_scale, generator)
            self.tables[name] = torch.stack([loc, log_scale - 1.5], 1)

    def prior_rows(self, name: str, keys: Tensor) -> Tensor:
        site = self.sites[name]
        if not site.width:
            return torch.zeros(len(keys), device=keys.device)
        loc, scale = self.model.hyper.slab(self.model.design, name, site.space, keys)
        return torch.stack([loc, scale.log()], 1).expand(len(keys), -1, -1)

    def rows(self, keys: dict[str, Tensor], places: dict | None = None) -> dict[str, Tensor]:
        """The parameters for some keys of each space. `places` is `self.places(keys)`."""
        places = places or self.places(keys)
        rows = {}
        for name, site in self.sites.items():
            if site.space in keys:
                place, found = places[site.space]
                rows[name] = self.prior_rows(name, keys[site.space])
                if len(self.tables[name]):
                    found = found[:, None, None] if site.width else found
                    stored = self.tables[name].index_select(0, place)
                    rows[name] = torch.where(found, stored, rows[name])
        return rows

    def places(self, keys: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        return {space: find(self.keys[space], keys[space]) for space in self.keys if space in keys}

    def parameters(self, keys: dict[str, Tensor], rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """`rows`, with evidence turned into log-odds and the derived sites filled in."""
        model, parameters = self.model, dict(rows)
        for name, site in self.sites.items():
            if not site.width and name in rows:
                prior = model.hyper.rate(model.design, name, keys[site.space])
                parameters[name] = rows[name] + logit(prior)
        if self.pair_guide and "pair" in keys:
            size = model.design.features
            parameters["pair_weight"] = self.pair_guide(set_members(keys["pair"], size, 2))
            if model.structure.has_coins and "term2" in keys:
                first = keys["term2"] // size
                second = first // size * size + keys["term2"] % size
                cells = torch.searchsorted(keys["cell"], torch.stack([first, second]))
                parameters["coin2"] = logit(parameters["gate"].sigmoid()[cells].prod(0))
        return parameters

    def __call__(
        self, batch: Sides, rows: dict[str, Tensor], temperature: float, generator: torch.Generator
    ) -> None:
        """The Pyro guide."""
        for name, parameters in self.parameters(batch.keys, rows).items():
            if not len(parameters):
                continue
            if parameters.ndim == 1:
                pyro.sample(name, RelaxedSelection(parameters, temperature, generator))
            else:
                loc, log_scale = parameters.unbind(1)
                pyro.sample(name, Weights(loc, log_scale, generator))

    def mean(self, keys: dict[str, Tensor], places: dict | None = None) -> Values:
        values = self.model.constants()
        for name, parameters in self.parameters(keys, self.rows(keys, places)).items():
            values[name] = parameters.sigmoid() if parameters.ndim == 1 else parameters[:, 0]
        return values

    def draws(
        self, keys: dict[str, Tensor], seed: int, draws: Tensor, places: dict | None = None
    ) -> Values:
        """Numbered draws, along dimension 1. A key's draw is the same in every batch."""
        values = self.model.constants()
        for name, parameters in self.parameters(keys, self.rows(keys, places)).items():
            space, width = self.model.structure.sites[name]
            uniform = noise.keyed_uniform(seed, name, keys[space], draws, max(width, 1))
            if width:
                loc, log_scale = parameters[:, None].unbind(2)
                values[name] = torch.addcmul(loc, log_scale.exp(), torch.special.ndtri(uniform))
            else:
                values[name] = (uniform[..., 0] < parameters.sigmoid()[:, None]).float()
        return values

    def modules(self) -> dict[str, torch.nn.Module]:
        modules = {"network": self.model.network, "pair_guide": self.pair_guide}
        return {name: module for name, module in modules.items() if module is not None}

    def state(self) -> dict[str, Tensor]:
        """Every fitted tensor but the keys, by name. They are not copies."""
        state = {f"table/{name}": table for name, table in self.tables.items()}
        for part in fields(self.model.hyper):
            value = getattr(self.model.hyper, part.name)
            if isinstance(value, dict):
                state |= {f"{part.name}/{key}": tensor for key, tensor in value.items()}
            else:
                state[part.name] = value
        for prefix, module in self.modules().items():
            state |= {f"{prefix}/{name}": value for name, value in module.state_dict().items()}
        return {name: tensor.detach() for name, tensor in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take over the tensors of `state`."""
        hyper = self.model.hyper
        self.tables = {name: state[f"table/{name}"] for name in self.sites}
        for part in fields(hyper):
            value = getattr(hyper, part.name)
            if isinstance(value, dict):
                setattr(hyper, part.name, {key: state[f"{part.name}/{key}"] for key in value})
            else:
                setattr(hyper, part.name, state[part.name])
        for prefix, module in self.modules().items():
            module.load_state_dict(
                {name: state[f"{prefix}/{name}"] for name in module.state_dict()}
            )

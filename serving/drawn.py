"""Draws from a Pyro model of your own, as tables, a heatmap and an ArviZ export."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from matplotlib.figure import Figure
from torch import Tensor

from bpfis.analysis.plots import inclusion_heatmap
from bpfis.analysis.tables.inference_data import container
from bpfis.analysis.tables.selections import IN_UNITS, NAMES, discoveries
from bpfis.fitting.fit import listed
from bpfis.inference.columns import NEGLIGIBLE, Moments, moments, own_columns, rows_of
from bpfis.model.sparse.batch import CELLS
from bpfis.model.sparse.design import set_members
from bpfis.serving.programs import Programs

# By order: what the export calls each part, and the sites that can hold it. The default story and
# the literal model have their own names for two of them.
SITES = {
    1: {
        "selected": ("selected", "gate"),
        "effect": ("weight",),
        "population": ("population",),
        "rate": ("rate",),
    },
    2: {
        "pair_selected": ("pair_selected",),
        "pair_effect": ("pair_weight", "personal_pair_weight"),
        "pair_population": ("pair_population",),
        "pair_rate": ("pair_rate",),
    },
}
DIMENSION = {1: "feature", 2: "pair"}


def from_draws(
    draws: Mapping[str, Tensor],
    programs: Programs | None = None,
    *,
    user: Tensor | None = None,
    x: Tensor | None = None,
    features: Sequence[str] | None = None,
    chains: int = 1,
) -> "OwnDraws":
    """`draws` are as `Predictive` returns them, with any `chains` one after another.

    For a copy of the default story, give the `programs` whose `cells` it took. For one of the
    literal model, give its `user` and `x`, and maybe the names of its `features`.
    """
    if programs is not None:
        return OwnDraws(draws, _sparse(programs), programs.labels.spread, chains)
    if user is None or x is None:
        raise ValueError("from_draws needs the `programs` of a fit, or both `user=` and `x=`")
    names = np.array([f"x{n}" for n in range(x.shape[1])] if features is None else features, object)
    if len(names) != x.shape[1]:
        raise ValueError(f"there are {len(names)} names for {x.shape[1]} features")
    gates = _site(draws, SITES[1]["selected"])
    users = int(user.max()) + 1 if gates is None else gates.shape[1] // len(names)
    return OwnDraws(draws, _dense(user.cpu(), x.cpu(), users, names), 1.0, chains)


@dataclass(frozen=True, eq=False)
class _Layout:
    """The features, or the pairs, and each user's cells of them."""

    sets: pd.Index
    cells: pd.DataFrame  # user, the names of its features, and rows
    set_of: Tensor


class OwnDraws:
    """It answers as a `Recommender` does, but from the draws alone."""

    def __init__(
        self, draws: Mapping[str, Tensor], layouts: dict[int, _Layout], spread: float, chains: int
    ) -> None:
        self._draws, self._spread, self._chains = draws, spread, chains
        has_pairs = "pair_selected" in draws
        self._layouts = {order: x for order, x in layouts.items() if order == 1 or has_pairs}
        self._parts = {order: self._read(order) for order in self._layouts}
        if (count := len(self._parts[1]["selected"])) % chains:
            raise ValueError(f"{count} draws cannot be {chains} chains of one length")

    def _read(self, order: int) -> dict[str, Tensor]:
        """(draws, cells) for the selection and the effect, and (draws, sets) for what is shared."""
        layout, parts = self._layouts[order], {}
        for place, (name, sites) in enumerate(SITES[order].items()):
            value, is_own = _site(self._draws, sites), place < 2
            if value is None and not is_own:
                continue
            if value is None:
                raise ValueError(f"the draws have no site {' or '.join(map(repr, sites))}")
            size = len(layout.cells if is_own else layout.sets)
            if is_own and value.shape[1] == len(layout.sets) != size:  # users share it
                value = value[:, layout.set_of]
            if value.shape[1] != size:
                raise ValueError(f"a draw of {sites[0]} has {value.shape[1]} values, not {size}")
            parts[name] = value
        return parts

    def inclusion(
        self, users: Any = None, *, order: int = 1, epsilon: float | None = None
    ) -> pd.DataFrame:
        """As `Recommender.inclusion`. `effect` is the weight in the draws where it is on."""
        if order not in self._parts:
            raise ValueError(f"order is {order!r}, and these draws go up to {max(self._parts)}")
        layout, parts = self._layouts[order], self._parts[order]
        on, effect, population, _ = (parts.get(name) for name in SITES[order])
        assert on is not None and effect is not None
        negligible = NEGLIGIBLE if epsilon is None else epsilon / self._spread
        found = Moments(*(x.mean(0) for x in moments(effect, on, negligible)))
        shared = 0 * found.on if population is None else population.mean(0)[layout.set_of]
        columns = own_columns(on.mean(0), found, shared)
        table = layout.cells.assign(**{name: x.double().numpy() for name, x in columns.items()})
        table[table.columns.intersection(IN_UNITS)] *= self._spread
        wanted = self._of(users, layout) & ((table["rows"] > 0) | (order == 1))
        return table[wanted].reset_index(drop=True)

    def pair_inclusion(self, users: Any = None, **options: Any) -> pd.DataFrame:
        """`inclusion` for pairs."""
        return self.inclusion(users, order=2, **options)

    def discoveries(self, users: Any = None, *, fdr: float = 0.1, **options: Any) -> pd.DataFrame:
        """The rows of `inclusion` that matter, at a Bayesian false-discovery rate of `fdr`."""
        return discoveries(self.inclusion(users, **options), fdr)

    def heatmap(self, users: Any = None, features: Sequence[str] | None = None) -> Figure:
        """Users × features, as `plots.inclusion_heatmap` draws them."""
        return inclusion_heatmap(self.inclusion(), users, features)

    def to_arviz(self, users: Any = None) -> Any:
        """Our variables under their usual names, and every other site under its own."""
        variables: dict[str, xr.DataArray] = {}
        for order, parts in self._parts.items():
            layout, dimension = self._layouts[order], DIMENSION[order]
            wanted = self._of(users, layout).to_numpy()
            row, ids = pd.factorize(layout.cells["user"][wanted])
            for place, name in enumerate(SITES[order]):
                if name not in parts:
                    continue
                value, coords = parts[name].numpy(), {dimension: layout.sets.to_numpy(str)}
                value = value * self._spread if place in (1, 2) else value
                value = value * parts["pair_selected"].numpy() if name == "pair_effect" else value
                if place < 2:  # a cell that none of a user's rows holds has no draws
                    table = np.full((len(value), len(ids), len(layout.sets)), np.nan, np.float32)
                    table[:, row, layout.set_of.numpy()[wanted]] = value[:, wanted]
                    value, coords = table, {"user": ids.tolist()} | coords
                variables[name] = self._by_chain(value, [*coords]).assign_coords(coords)
        ours = {site for parts in SITES.values() for sites in parts.values() for site in sites}
        for name in (name for name in self._draws if name not in {*ours, *variables}):
            value = self._draws[name].detach().cpu().numpy()
            value = value.reshape(len(value), *(n for n in value.shape[1:] if n != 1))
            dims = [f"{name}_dim_{n}" for n in range(value.ndim - 1)]
            is_dimension = name in ("user", *DIMENSION.values())
            variables[f"{name}_site" if is_dimension else name] = self._by_chain(value, dims)
        attrs = {"inference_library": "bpfis", "sampler": "your own"}
        posterior = xr.Dataset(variables, attrs=attrs | {"sample_dims": ["chain", "draw"]})
        numbers = {dim: np.arange(posterior.sizes[dim]) for dim in ("chain", "draw")}
        return container({"posterior": posterior.assign_coords(numbers)}, attrs)

    def _by_chain(self, value: np.ndarray, dims: list[str]) -> xr.DataArray:
        shape = (self._chains, len(value) // self._chains, *value.shape[1:])
        return xr.DataArray(value.reshape(shape), dims=["chain", "draw", *dims])

    def _of(self, users: Any, layout: _Layout) -> pd.Series:
        """Whether each cell is one of theirs."""
        known = self._layouts[1].cells["user"]
        asked = known if users is None else listed(users)
        for stranger in asked[~asked.isin(known)]:
            raise ValueError(f"the draws have no user {stranger!r}")
        return layout.cells["user"].isin(asked)


def _site(draws: Mapping[str, Tensor], names: Sequence[str]) -> Tensor | None:
    """(draws, values)"""
    found = (draws[name].detach().cpu().float().flatten(1) for name in names if name in draws)
    return next(found, None)


def _layout(users: Any, members: np.ndarray, set_of: Tensor, rows: Tensor) -> _Layout:
    """members: (order, sets) names. The others have one value for each cell."""
    names = dict(zip(NAMES[len(members)], members[:, set_of.numpy()], strict=True))
    cells = pd.DataFrame({"user": users, **names, "rows": rows.cpu().numpy()})
    return _Layout(pd.Index([" × ".join(one) for one in members.T]), cells, set_of)


def _sparse(programs: Programs) -> dict[int, _Layout]:
    batch, labels, layouts = programs.cells.batch, programs.labels, {}
    for order, space in {1: "features", 2: "pairs"}.items():
        members = set_members(batch.keys[space].cpu(), batch.features, order).numpy()
        user = (batch.keys[CELLS[order]] // batch.features**order).cpu().numpy()
        set_of, rows = batch.cells[order].set_of.cpu(), rows_of(batch, order)
        layouts[order] = _layout(labels.users[user], labels.features[members], set_of, rows)
    return layouts


def _dense(user: Tensor, x: Tensor, users: int, names: np.ndarray) -> dict[int, _Layout]:
    layouts = {}
    for order in (1, 2):
        members = torch.combinations(torch.arange(len(names)), order).T
        holds = (x[:, members] != 0).all(1).long()
        rows = holds.new_zeros(users, holds.shape[1]).index_add_(0, user, holds)
        owner, set_of = torch.cartesian_prod(torch.arange(users), torch.arange(len(rows.T))).T
        layouts[order] = _layout(owner.numpy(), names[members.numpy()], set_of, rows.flatten())
    return layouts

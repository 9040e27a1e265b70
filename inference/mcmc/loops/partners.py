"""What multiplies an embedding in each row, kept by query, item and feature and not by row."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bpfis.inference.mcmc.loops.arrays import Runs, by_chain, indices, lanes_by_chain, runs_of
from bpfis.inference.mcmc.loops.lanes import LANES, load, padded, plus, prefetch, store, zeros
from bpfis.inference.mcmc.state import State
from bpfis.inference.mcmc.target import Target
from bpfis.model.compiled import compiled
from bpfis.model.system import System
from bpfis.model.terms.scoring import by_level
from bpfis.model.terms.term import Lookup, Site, Sum


def entries_of(lookup: Lookup) -> str:
    """The name, for `Batch.entries`, of where a lookup's site meets the rows."""
    return lookup.source if lookup.site.space == "sides" else lookup.site.space


def uses(system: System, site: Site, entries: str) -> Iterator[tuple[Lookup, Sum]]:
    """`System.uses`, by the entries that are read."""
    return (use for use in system.uses(site) if entries_of(use[0]) == entries)


class Partners(NamedTuple):
    """The first three are (chains, keys, padded k), with no keys where they play no part."""

    of_queries: np.ndarray
    of_items: np.ndarray
    of_features: np.ndarray
    query: np.ndarray  # (rows,)
    item: np.ndarray  # (rows,)
    cells: Runs  # (rows, cells)
    feature: np.ndarray  # (cells,)
    on: np.ndarray  # (chains, cells)


def partners_of(
    target: Target, state: State, site: Site, entries: str, each_other: bool = False
) -> Partners:
    """With `each_other`, the keys are features, and partners of all those in their rows."""
    scope, batch = target.scope(state), target.batch
    lookups = [x for _, others in uses(target.system, site, entries) for x in scope.present(others)]
    lookups += [Lookup("features", site, embedding=True)] * each_other
    offset, plain = state.values["offset"], tuple(x for x in lookups if not x.order)

    def of_levels() -> dict[str, np.ndarray]:
        return {name: lanes_by_chain(x) for name, x in by_level(map(scope.amount, plain)).items()}

    tables = scope.cached(("partners", plain), [x.site.name for x in plain], of_levels)
    features = none = np.zeros((offset.shape[1], 0, padded(site.k)), np.float32)
    on = offset.new_zeros(0, offset.shape[1])
    if sum(x.order for x in lookups) > 1:
        raise ValueError(f"chains need {site.name} to multiply at most one table of features")
    for lookup in (x for x in lookups if x.order):
        features = lanes_by_chain(state.values[lookup.site.name][..., lookup.columns])
        every = offset.new_ones(len(batch.keys["cells"]), offset.shape[1])
        on = scope.selection(1) if scope.selects(lookup) else every
    return Partners(
        tables.get("queries", none),
        tables.get("items", none),
        features,
        indices(batch.query.columns),
        indices(batch.item.columns),
        runs_of(batch.entries("cells")),
        target.once("cells' features", lambda: indices(batch.cells[1].set_of)),
        by_chain(on),
    )


@compiled
def expect(partners: Partners, c: int, later: int, sooner: int) -> None:
    """Fetch the keys of one row's partner, and the parts of another's, ahead of their use."""
    queries, items, cells = partners.of_queries, partners.of_items, partners.cells
    prefetch(partners.query, later)
    prefetch(queries, (c * queries.shape[1] + partners.query[sooner]) * queries.shape[2])
    if items.shape[1]:
        prefetch(items, (c * items.shape[1] + partners.item[sooner]) * items.shape[2])
    if partners.of_features.shape[1]:
        prefetch(cells.starts, later)
        prefetch(cells.place, cells.starts[sooner])


@compiled
def put_partner(
    partners: Partners, c: int, row: int, without: int, factor: np.float32, out: np.ndarray, at: int
) -> None:
    """Write `factor` times a row's partner, less the part of the feature `without`."""
    queries, items, features = partners.of_queries, partners.of_items, partners.of_features
    size, cells = queries.shape[2], partners.cells
    for lane in range(0, size, LANES):
        vector = zeros()
        if queries.shape[1]:
            vector = load(queries, (c * queries.shape[1] + partners.query[row]) * size + lane)
        if items.shape[1]:
            place = (c * items.shape[1] + partners.item[row]) * size + lane
            vector = plus(vector, 1.0, load(items, place))
        if features.shape[1]:
            for e in range(cells.starts[row], cells.starts[row + 1]):
                cell = cells.place[e]
                feature = np.int64(partners.feature[cell])
                x = cells.x[e & cells.mask] * partners.on[c, cell] * np.float32(feature != without)
                vector = plus(
                    vector, x, load(features, (c * features.shape[1] + feature) * size + lane)
                )
        store(out, at + lane, plus(zeros(), factor, vector))

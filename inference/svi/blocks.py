"""Minibatches of whole users.

A block holds all the rows of a run of users. Their own parameters are then one slice of each
table, their KL counts once an epoch, and a worker needs no other worker's users.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference.svi.team import Team
from bpfis.model.generative import Model
from bpfis.model.sparse.alternatives import Proposal, choice_sets, queries_of
from bpfis.model.sparse.batch import (
    CELLS,
    Batch,
    Choices,
    Grid,
    GridItems,
    GridQueries,
    Keys,
    make_batch,
)
from bpfis.model.sparse.design import Observations

# Alternatives drawn for one step, shared by the whole block.
SHARED_ALTERNATIVES = 1024
# Alternatives for each query, where a network makes every score cost a forward pass.
OWN_ALTERNATIVES = 128


@dataclass(frozen=True, eq=False)
class Place:
    """Where a batch's keys are in a table, and the share of their KL that the batch carries."""

    index: Tensor | slice
    share: Tensor | float

    def of(self, table: Tensor) -> Tensor:
        index = self.index
        return table[index] if isinstance(index, slice) else table.index_select(0, index)


def cut_points(user: Tensor, cost: Tensor, budget: float, multiple: int = 1) -> list[int]:
    """Cut rows sorted by user into runs of whole users, each costing about `budget`.

    The number of runs is a multiple of `multiple`.
    """
    if not len(user):
        return [0, 0]
    ends = user.unique_consecutive(return_counts=True)[1].cumsum(0)
    if len(ends) < multiple:
        raise ValueError(f"{multiple} workers cannot share {len(ends)} users")
    total = cost.double().cumsum(0)[ends - 1]
    runs = (
        min(max(round(float(total[-1]) / budget / multiple), 1), len(ends) // multiple) * multiple
    )
    steps = torch.arange(1, runs + 1, device=user.device)
    last = torch.searchsorted(total, total[-1] * steps / runs - 1e-6)
    # One heavy user can fill several runs; every run still needs a user of its own.
    last = (last - steps).cummax(0).values.clamp(max=len(ends) - 1 - runs) + steps
    return [0, *ends[last].tolist()]


class Blocks:
    """This worker's blocks, and the keys that its tables need."""

    def __init__(
        self, model: Model, rows: Observations, size: int, team: Team, chosen: Tensor | None = None
    ) -> None:
        """`rows` are sorted by user. `size` is the number of rows in a block.

        Alternatives are drawn by their popularity in `chosen`, or else in `rows`.
        """
        self.model, self.team = model, team
        system, design = model.system, model.design
        self.chooses = system.likelihood.chooses and rows.choice is None
        if self.chooses and rows.side.entries:
            size = min(size, 512)  # each row is then a column of the grid
        cuts = cut_points(rows.user, torch.ones_like(rows.user), size, team.size)
        self.total = len(cuts) - 1
        self.numbers = list(range(team.rank, self.total, team.size))
        parts = (rows.between(cuts[number], cuts[number + 1]) for number in self.numbers)
        self.private = {"users", "sittings", *(CELLS.values() if design.owner is None else ())}
        self.keys: Keys = {}
        self.places: list[dict[str, Place]] = [{} for _ in self.numbers]
        if self.chooses:
            self.chosen = list(parts)
            self.queries = [
                GridQueries(design, queries_of(part)[0], system.orders) for part in self.chosen
            ]
            self._place([queries.keys for queries in self.queries])
            popular = rows.item if chosen is None else chosen
            self._share_items(Proposal.by_popularity(popular, design.items))
        else:
            self.batches = [make_batch(design, part, system.listed_orders) for part in parts]
            self._place([batch.keys for batch in self.batches])

    def __len__(self) -> int:
        return len(self.numbers)

    def _place(self, keys_of_blocks: list[Keys]) -> None:
        for space in self.model.system.spaces:
            if space not in keys_of_blocks[0]:
                continue
            touched = torch.cat([keys[space] for keys in keys_of_blocks])
            if space in self.private:
                self.keys[space], start = touched, 0
                for keys, places in zip(keys_of_blocks, self.places, strict=True):
                    places[space] = Place(slice(start, start + len(keys[space])), 1.0)
                    keys[space] = touched[places[space].index]  # a view, to free the copy
                    start += len(keys[space])
                continue
            self.keys[space], blocks = self.team.concatenate(touched).unique(return_counts=True)
            for keys, places in zip(keys_of_blocks, self.places, strict=True):
                index = torch.searchsorted(self.keys[space], keys[space])
                places[space] = Place(index, 1 / blocks[index])

    def _share_items(self, proposal: Proposal) -> None:
        """An item's share is one over the number of blocks that it is expected to be in."""
        self.proposal = proposal
        blocks = torch.zeros_like(proposal.probability).float()
        for chosen, queries in zip(self.chosen, self.queries, strict=True):
            if self.model.system.network is None:
                reach = proposal.reach(SHARED_ALTERNATIVES)
            else:
                reach = 1 - (1 - proposal.reach(OWN_ALTERNATIVES)) ** len(queries.owner)
            blocks += reach.index_fill(0, chosen.item, 1.0)
        self.item_share = 1 / self.team.sum(blocks)
        self.keys["items"] = proposal.probability.nonzero()[:, 0]
        self.exposure = -proposal.reach(SHARED_ALTERNATIVES).log()

    def get(self, block: int, rng: torch.Generator) -> tuple[Batch | Choices, dict[str, Place]]:
        """The batch of this worker's `block`; for choices, with fresh alternatives."""
        if not self.chooses:
            return self.batches[block], self.places[block]
        chosen = self.chosen[block]
        batch: Batch | Choices
        if self.model.system.network is None:
            drawn = self.proposal.draw(1, SHARED_ALTERNATIVES, rng)[0]
            items, item = torch.cat([chosen.item, drawn]).unique(return_inverse=True)
            item, query = item[: len(chosen)], queries_of(chosen)[1]
            counts = query.bincount().float()
            batch = Choices(
                **vars(self._grid(block, items)),
                chosen=item * len(counts) + query,
                counts=counts,
                exposure=self.exposure[items].index_fill_(0, item, 0.0),
            )
        else:
            sets = choice_sets(chosen, self.proposal, OWN_ALTERNATIVES, rng)
            items, item = sets.item.unique(return_inverse=True)
            assert sets.choice is not None
            batch = self._grid(block, items).rows(sets.choice, item, sets.response, sets.exposure)
        place = Place(torch.searchsorted(self.keys["items"], items), self.item_share[items])
        return batch, {**self.places[block], "items": place}

    def _grid(self, block: int, items: Tensor) -> Grid:
        of_items = GridItems(self.model.design, items, self.model.system.orders)
        return self.queries[block].against(of_items)

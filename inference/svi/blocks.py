"""Minibatches of whole users.

A block holds all the rows of a run of users. Their own parameters are then one slice of each
table, their KL counts once an epoch, and a worker needs no other worker's users.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bpfis.inference.svi.guide import private_spaces
from bpfis.inference.team import Team
from bpfis.model.generative import Model
from bpfis.model.sparse.alternatives import Proposal, choice_sets, count_of, queries_of
from bpfis.model.sparse.batch import (
    Batch,
    Choices,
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


def cut_points(user: Tensor, size: int, team: Team) -> list[int]:
    """Cut rows sorted by user into runs of whole users, each of about `size` rows.

    Every worker gets as many: all that it cuts if it has a shard, or else its part of them.
    """
    if not len(user):
        return [0, 0]
    ends = user.unique_consecutive(return_counts=True)[1].cumsum(0)
    multiple = 1 if team.sharded else team.size
    if len(ends) < multiple:
        raise ValueError(f"{multiple} workers cannot share {len(ends)} users")
    rows, users = team.holders.total(len(user)), min(team.holders.gather(len(ends)))
    runs = min(max(round(rows / size / team.size), 1), users // multiple) * multiple
    steps = torch.arange(1, runs + 1, device=user.device)
    last = torch.searchsorted(ends * runs, len(user) * steps)
    # One heavy user can fill several runs; every run still needs a user of its own.
    last = (last - steps).cummax(0).values.clamp(max=len(ends) - 1 - runs) + steps
    return [0, *ends[last].tolist()]


class Blocks:
    """This worker's blocks, and the keys that its tables need."""

    def __init__(
        self, model: Model, rows: Observations, size: int, team: Team, counts: Tensor | None = None
    ) -> None:
        """`rows` are sorted by user. `size` is the number of rows in a block.

        Alternatives are drawn by items' `counts`, or else by their popularity in all rows.
        """
        self.model, self.team = model, team
        system, design = model.system, model.design
        self.chooses = system.likelihood.chooses and rows.choice is None
        every, rows = rows, design.independent(rows)
        if self.chooses and rows.side.entries:
            size = min(
                size, 512 * len(rows) // count_of(rows.queries)
            )  # a query is a column of the grid
        cuts = cut_points(rows.user, size, team)
        self.total = (len(cuts) - 1) * team.holders.size
        self.numbers = list(range(team.rank, self.total, team.size))
        mine = range(len(self.numbers)) if team.sharded else self.numbers
        parts = (rows.between(cuts[run], cuts[run + 1]) for run in mine)
        self.private = set(private_spaces(design))
        self.keys: Keys = {}
        self.places: list[dict[str, Place]] = [{} for _ in self.numbers]
        if self.chooses:
            self.chosen = list(parts)
            occasions = [queries_of(part) for part in self.chosen]
            self.queries = [GridQueries(design, rows, system.orders) for rows, _ in occasions]
            self.query_of = [(query, query.bincount().float()) for _, query in occasions]
            self._place([queries.keys for queries in self.queries])
            counts = design.item_counts(every) if counts is None else counts
            self._share_items(Proposal.by_popularity(counts))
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
            own, counts = map(self.team.concatenate, touched.unique(return_counts=True))
            self.keys[space], place = own.unique(return_inverse=True)
            blocks = torch.zeros_like(self.keys[space]).index_add_(0, place, counts)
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
        self.keys["items"] = proposal.support
        self.exposure = -proposal.reach(SHARED_ALTERNATIVES).log()

    def get(self, block: int, rng: torch.Generator) -> tuple[Batch | Choices, dict[str, Place]]:
        """The batch of this worker's `block`; for choices, with fresh alternatives."""
        if not self.chooses:
            return self.batches[block], self.places[block]
        chosen, design, orders = self.chosen[block], self.model.design, self.model.system.orders
        batch: Batch | Choices
        if self.model.system.network is None:
            drawn = self.proposal.draw(1, SHARED_ALTERNATIVES, rng)[0]
            of_items, item = GridItems.among(design, torch.cat([chosen.item, drawn]), orders)
            items, item, (query, counts) = of_items.items, item[: len(chosen)], self.query_of[block]
            batch = Choices(
                **vars(self.queries[block].against(of_items)),
                chosen=item * len(counts) + query,
                counts=counts,
                exposure=self.exposure[items].index_fill_(0, item, 0.0),
            )
        else:
            sets = choice_sets(chosen, self.proposal, OWN_ALTERNATIVES, rng)
            of_items, item = GridItems.among(design, sets.item, orders)
            items, grid = of_items.items, self.queries[block].against(of_items)
            assert sets.choice is not None
            batch = grid.rows(sets.choice, item, sets.response, sets.exposure)
        place = Place(torch.searchsorted(self.keys["items"], items), self.item_share[items])
        return batch, {**self.places[block], "items": place}

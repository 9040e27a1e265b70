"""A sparse matrix whose product with a dense table is quick both forwards and backwards."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bpfis.model.compiled import compiled, serves

# A GPU adds up each row of a product on one thread, so longer rows are cut into pieces.
LONG_ROW = 64


def starts_of(lengths: Tensor) -> Tensor:
    """Where each of a run of segments starts, and then where the last one ends."""
    return pad(lengths.cumsum(0), (1, 0)).int()


@lru_cache(256)
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Made once for a device, since copying numbers there makes the host wait."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def take(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`. Torch copies rows of one number ten times faster when they lie flat."""
    if table.ndim > 1 and table.numel() == table.shape[0]:
        return table.reshape(-1).index_select(0, index).view(-1, *table.shape[1:])
    return table.index_select(0, index)


def find(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Where each wanted key is among sorted `keys`, and whether it is there at all."""
    if not len(keys):
        return torch.zeros_like(wanted), torch.zeros_like(wanted, dtype=torch.bool)
    place = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return place, keys.index_select(0, place) == wanted


def order_by(code: Tensor, within: Tensor) -> Tensor:
    """The order that sorts by `code`, and then by `within`. Ties stay as they are."""
    order = within.argsort(stable=True)
    return order[code[order].argsort(stable=True)]


def sums_by(code: Tensor, values: Tensor, size: int) -> Tensor:
    """`code.bincount(values, size)`, which a GPU refuses when it must be deterministic."""
    return values.new_zeros(size).index_add_(0, code, values)


def dots(a: Tensor, b: Tensor) -> Tensor:
    """`(a * b).sum(0)` for (rows, chains). One chain needs no room for the product."""
    return a[:, 0].dot(b[:, 0])[None] if a.shape[1] == b.shape[1] == 1 else (a * b).sum(0)


def like(column: Tensor, table: Tensor) -> Tensor:
    """`column`, with trailing dimensions of 1 so that it multiplies the rows of `table`."""
    return column.reshape(*column.shape, *[1] * (table.ndim - column.ndim))


def spaced(values: Tensor, most: int) -> Tensor:
    """At most so many of `values`, evenly spaced."""
    count = min(len(values), most)
    return values[torch.arange(count, device=values.device) * len(values) // max(count, 1)]


def run_means(table: Tensor, count: int) -> Tensor:
    """Dimension 1 cut into so many runs of about one length, and each run's mean."""
    return torch.stack([run.float().mean(1) for run in table.tensor_split(count, 1)], 1)


def spans(first: Tensor, lengths: Tensor, size: int | None = None) -> tuple[Tensor, Tensor]:
    """Concatenate `range(first[i], first[i] + lengths[i])`; return each element's i, and it."""
    source = torch.repeat_interleave(lengths.long(), output_size=size)
    shift = first.long() - (lengths.cumsum(0) - lengths)
    return source, shift.index_select(0, source) + torch.arange(len(source), device=first.device)


@dataclass(frozen=True, eq=False)
class Sparse:
    """Compressed rows. `values` is None when every entry is 1.

    Torch's own backward pass for `embedding_bag` sorts the entries at every call. A batch is
    used many times, so we keep its transpose and run the forward kernel on that instead.
    """

    starts: Tensor  # (rows + 1,) int32
    columns: Tensor  # (entries,) int32
    values: Tensor | None  # (entries,)
    width: int
    picks: bool = False  # each row is known to hold a single 1

    @classmethod
    def pick(cls, columns: Tensor, width: int) -> "Sparse":
        """The matrix for which `matrix @ table` is `table[columns]`."""
        starts = torch.arange(len(columns) + 1, dtype=torch.int32, device=columns.device)
        return cls(starts, columns.int(), None, width, picks=True)

    @classmethod
    def empty(cls, rows: int, width: int, device: torch.device) -> "Sparse":
        starts = torch.zeros(1, dtype=torch.int32, device=device)
        return cls(starts.expand(rows + 1), starts[:0], None, width)

    @classmethod
    def from_entries(
        cls, rows: Tensor, columns: Tensor, values: Tensor | None, shape: tuple[int, int]
    ) -> "Sparse":
        """Entries may come in any order; those of one row keep theirs."""
        rows, order = rows.int().sort(stable=True)
        edges = torch.arange(shape[0] + 1, dtype=torch.int32, device=rows.device)
        return cls(
            torch.searchsorted(rows, edges, out_int32=True),
            columns.int().index_select(0, order),
            None if values is None else values.index_select(0, order),
            shape[1],
        )

    @classmethod
    def repeated(cls, row: Tensor, where: Tensor) -> "Sparse":
        """A dense `row` in each place that the mask `where` marks, and empty rows elsewhere."""
        (columns,) = row.nonzero().T
        one = cls.from_entries(0 * columns, columns, row[columns], (1, len(row)))
        return one.take(where.long() - 1)

    def __len__(self) -> int:
        return self.starts.shape[0] - 1

    @property
    def entries(self) -> int:
        return self.columns.shape[0]

    @property
    def lengths(self) -> Tensor:
        return self.starts.diff()

    @property
    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.lengths, output_size=self.entries)

    @property
    def weights(self) -> Tensor:
        """`values`, with the ones written out."""
        if self.values is None:
            return torch.ones(self.entries, device=self.columns.device)
        return self.values

    @property
    def pattern(self) -> "Sparse":
        """A 1 wherever there is an entry."""
        return replace(self, values=None)

    @cached_property
    def T(self) -> "Sparse":
        return Sparse.from_entries(self.columns, self.rows, self.values, (self.width, len(self)))

    @cached_property
    def pieces(self) -> tuple["Sparse", "Sparse"]:
        """Two matrices of short rows whose product is this one, the right-hand one first."""
        cuts = torch.arange(
            LONG_ROW, self.entries, LONG_ROW, dtype=torch.int32, device=self.starts.device
        )
        starts = torch.cat([self.starts, cuts]).sort().values
        each = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
        first = each[: len(self) + 1] + torch.searchsorted(cuts, self.starts, out_int32=True)
        return replace(self, starts=starts), Sparse(first, each[:-1], None, len(starts) - 1)

    @cached_property
    def dense(self) -> Tensor:
        table = self.weights.new_zeros(len(self), self.width)
        return table.index_put_((self.rows, self.columns), self.weights)

    def power(self, exponent: int) -> "Sparse":
        """Each entry raised to `exponent`."""
        return self if self.values is None else replace(self, values=self.values**exponent)

    def renumbered(self, columns: Tensor, width: int) -> "Sparse":
        """The same entries, placed in other columns."""
        return Sparse(self.starts, columns.int(), self.values, width)

    def take(self, rows: Tensor, entries: int | None = None) -> "Sparse":
        """The given rows. Row -1 stands for an unknown user or item, and is empty."""
        if not self.entries:
            return Sparse.empty(len(rows), self.width, rows.device)
        first = self.starts[rows]
        lengths = torch.where(rows < 0, 0, self.starts[rows + 1] - first)
        _, entry = spans(first, lengths, entries)
        values = None if self.values is None else self.values.index_select(0, entry)
        return Sparse(starts_of(lengths), self.columns.index_select(0, entry), values, self.width)

    def where(self, kept: Tensor) -> "Sparse":
        """Only the entries that a mask marks."""
        starts = starts_of(kept).index_select(0, self.starts)
        values = None if self.values is None else self.values[kept]
        return Sparse(starts, self.columns[kept], values, self.width)

    def joined(self, other: "Sparse") -> "Sparse":
        """Each row's entries, followed by those of the same row of `other`."""
        if not other.entries or not self.entries:
            return other if other.entries else self
        plain = self.values is None and other.values is None
        return Sparse.from_entries(
            torch.cat([self.rows, other.rows]),
            torch.cat([self.columns, other.columns]),
            None if plain else torch.cat([self.weights, other.weights]),
            (len(self), self.width),
        )

    def above(self, other: "Sparse") -> "Sparse":
        """These rows, followed by the other's."""
        if not self.entries and not other.entries:
            return Sparse.empty(len(self) + len(other), self.width, self.starts.device)
        plain = self.values is None and other.values is None
        return Sparse(
            torch.cat([self.starts, other.starts[1:] + self.entries]),
            torch.cat([self.columns, other.columns]),
            None if plain else torch.cat([self.weights, other.weights]),
            self.width,
        )

    def combinations(self, order: int) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Every set of `order` entries that share a row, in row order.

        Returns the rows' starts, each member's entry, and the product of the members' values.
        """
        rows = self.rows.long()
        ends = self.starts[1:].index_select(0, rows)
        members = [torch.arange(self.entries, device=rows.device)]
        for _ in range(order - 1):
            after = members[-1] + 1
            source, partner = spans(after, ends.index_select(0, members[-1]) - after)
            members = [member.index_select(0, source) for member in members] + [partner]
        counts = rows.index_select(0, members[0]).bincount(minlength=len(self))
        if self.values is None:
            return starts_of(counts), members, None
        return starts_of(counts), members, torch.stack([self.values[m] for m in members]).prod(0)

    def __matmul__(self, table: Tensor) -> Tensor:
        """table: (width, ...) -> (rows, ...)"""
        if not self.entries or not table.numel():
            return table.new_zeros(len(self), *table.shape[1:])
        if table.ndim == 2 and not torch.is_grad_enabled():  # a sweep makes thousands of these
            return _bag(self, table)
        shape = (len(self), *table.shape[1:])
        flat = table.reshape(len(table), -1)
        if flat.requires_grad or (self.values is not None and self.values.requires_grad):
            return _Product.apply(flat, self.values, self).view(shape)
        return _bag(self, flat).view(shape)


def _bag(matrix: Sparse, table: Tensor) -> Tensor:
    if matrix.picks:
        return take(table, matrix.columns)
    weights = None if matrix.values is None else matrix.values.detach().to(table.dtype)
    table = table.detach().contiguous()
    if table.shape[1] == 1 and table.dtype == torch.float32 and serves(table.device):
        out, values = table.new_empty(len(matrix), 1), table[:0, 0] if weights is None else weights
        parts = (matrix.starts, matrix.columns, values, table.view(-1), out.view(-1))
        starts, columns, *rest = (part.contiguous().numpy() for part in parts)
        _times_column(starts.view(np.uint32), columns.view(np.uint32), *rest)
        return out
    if not serves(table.device) and matrix.entries > LONG_ROW * len(matrix) + LONG_ROW:
        pieces, of_rows = matrix.pieces
        return _bag(of_rows, _bag(pieces, table))
    # The operator itself, in mode 0 (sum): its Python wrapper's checks outweigh a small product.
    return torch.embedding_bag(
        table, matrix.columns, matrix.starts, False, 0, False, weights, True
    )[0]


@compiled
def _times_column(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    """The twin of `embedding_bag`, which is slow for one column. No values are all ones."""
    for row in range(len(out)):
        total = np.float32(0)
        for e in range(starts[row], starts[row + 1]):
            total += table[columns[e]] * values[e] if len(values) else table[columns[e]]
        out[row] = total


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, values: Tensor | None, matrix: Sparse) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(table)
        return _bag(matrix, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        matrix, (table,) = ctx.matrix, ctx.saved_tensors
        of_table = _bag(matrix.T, gradient) if ctx.needs_input_grad[0] else None
        of_values = None
        if ctx.needs_input_grad[1]:
            of_rows = gradient.index_select(0, matrix.rows)
            of_values = of_rows.mul_(table.index_select(0, matrix.columns)).sum(1)
        return of_table, of_values, None

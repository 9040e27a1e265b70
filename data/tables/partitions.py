"""A folder of Parquet files, read a batch at a time so that a worker keeps only its own users."""

import os
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as compute

from bpfis.data.cells.values import key_of
from bpfis.data.columns import find_column
from bpfis.data.errors import DataError

BATCH = 1 << 17
# About so many rows, of whole users, are what every worker judges the columns by.
SAMPLE = 100_000
# The sample also has the first row with each item; and with each value of any other column, until
# it has shown this many numbers, or this many texts.
MOST_NUMBERS, MOST_TEXTS = 1_000, 100_000
_LOGGED = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
Part = tuple[pa.RecordBatch, np.ndarray]  # some rows, and their numbers in the folder


def hashes(ids: Iterable[Any]) -> np.ndarray:
    """A user's shard is this, modulo the number of shards. Saved models depend on it."""
    keys = (str(one) if type(one) is int else key_of(one).lstrip("'") for one in ids)
    return np.fromiter((zlib.crc32(key.encode(errors="replace")) for key in keys), np.int64)


@dataclass(frozen=True)
class Files:
    """Which file each row of a folder is in, for messages."""

    names: list[str]
    starts: list[int]

    def __call__(self, row: int) -> tuple[str, int]:
        number = bisect_right(self.starts, row) - 1
        return self.names[number], row - self.starts[number]

    def __deepcopy__(self, _: object) -> Self:  # pandas copies a table's attrs at every step
        return self


class Partitions:
    """Files are in order, `part-2` before `part-10`. A folder named `year=2020` adds a column."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from pyarrow import dataset  # slow to import

        self.source, folder = os.fspath(path), Path(path).expanduser()
        for kind in (kind for log, kind in _LOGGED.items() if any(folder.glob(log))):
            cause = f"this {kind} table's files also hold deleted rows"
            raise DataError(f"{self.source}: {cause}; export its present rows, as with Polars")
        with _reading(self.source):
            # A folder's value stays text, as a cell of CSV does: 007 is not 7.
            plain = dataset.dataset(folder, format="parquet")
            keys = re.findall(r"([^/]+)=[^/]*/", "".join(plain.files[:1]).removeprefix(str(folder)))
            text = pa.schema((key, pa.string()) for key in keys if key not in plain.schema.names)
            named = dataset.partitioning(text, flavor="hive")
            found = dataset.dataset(folder, format="parquet", partitioning=named)
        self.parts = sorted(found.get_fragments(), key=lambda part: _numbered(part.path))
        if not self.parts:
            raise DataError(f"{self.source}: this folder has no Parquet files")
        self.schema, first, sizes = _viewless(found.schema), self.parts[0], []
        for part in self.parts:
            with _reading(part.path):
                if odd := _names(part.physical_schema) ^ _names(first.physical_schema):
                    raise DataError(f"{part.path}: of it and {first.path}, one lacks {min(odd)!r}")
                both = [self.schema, _viewless(part.physical_schema)]
                self.schema = pa.unify_schemas(both, promote_options="permissive")
                sizes.append(part.count_rows())
        self.schema = pa.schema(x for x in self.schema if x.name in _names(self.schema))
        *starts, self.rows = accumulate(sizes, initial=0)
        self.files = Files([part.path for part in self.parts], starts)

    def whole(self) -> pd.DataFrame:
        return self._frame(list(self._batches()))

    def shard(self, number: int, count: int, **roles: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
        """One shard's rows, and the sample, which is the same for every shard.

        `roles` are the names that were given for the columns user, item and time.
        """
        empty = self._frame([])
        user, item, time = (find_column(empty, r, roles.get(r)) for r in ("user", "item", "time"))
        flat = {x.name for x in self.schema if not pa.types.is_nested(x.type)}
        for name in {user, item} - flat:
            raise DataError(f"{self.source}: {name} holds lists; give one id a row")
        seen, own, sample = dict.fromkeys(flat - {user, time}), list[Part](), list[Part]()
        for batch, rows in self._batches():
            ids = compute.dictionary_encode(batch[user], "encode")
            hashed = hashes(ids.dictionary.to_pylist())[ids.indices.to_numpy()]
            sampled = hashed < 2**32 * SAMPLE / self.rows
            for name in list(seen):
                sampled[_first_rows(seen, name, batch[name], name == item)] = True
            for kept, mask in ((own, hashed % count == number), (sample, sampled)):
                kept.append((batch.filter(mask), rows[mask]))
        return self._frame(own), self._frame(sample)

    def _batches(self) -> Iterator[Part]:
        how: dict[str, Any] = {"batch_size": BATCH, "batch_readahead": 1, "use_threads": False}
        for part, start in zip(self.parts, self.files.starts, strict=True):
            with _reading(part.path):
                for batch in filter(len, part.to_batches(self.schema, **how)):
                    yield batch, np.arange(start, start := start + len(batch))

    def _frame(self, parts: list[Part]) -> pd.DataFrame:
        frame = from_arrow(pa.Table.from_batches([batch for batch, _ in parts], self.schema))
        frame.index = pd.Index(np.concatenate([np.arange(0), *(rows for _, rows in parts)]))
        frame.attrs = {"source": self.source, "files": self.files}
        parts.clear()
        pa.default_memory_pool().release_unused()
        return frame


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """With text as categories, and with whole numbers exact beside gaps."""
    frame = table.cast(_viewless(table.schema)).to_pandas(
        strings_to_categorical=True, integer_object_nulls=True, maps_as_pydicts="lossy"
    )
    frame.attrs = {}
    return frame


def _viewless(schema: pa.Schema) -> pa.Schema:
    """Arrow cannot filter views of text, nor pandas take every kind of dictionary."""
    plain = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    types = (x.type.value_type if pa.types.is_dictionary(x.type) else x.type for x in schema)
    fields = (x.with_type(plain.get(str(t), t)) for x, t in zip(schema, types, strict=True))
    return pa.schema(fields, schema.metadata)


def _numbered(path: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), path)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{path}: cannot be read as part of one Parquet table ({cause})") from None


def _names(schema: pa.Schema) -> set[str]:
    """Of its columns, less an unnamed index that pandas stored."""
    return {name for name in schema.names if not name.startswith("__index_level")}


def _first_rows(seen: dict[str, Any], name: str, column: pa.Array, endless: bool) -> np.ndarray:
    """The rows that first show a value of a column, which `seen` then holds, up to its limit."""
    known = column[:0] if seen[name] is None else seen[name]
    new = compute.unique(column.filter(compute.invert(compute.is_in(column, known))))
    seen[name] = pa.concat_arrays([known, new])
    text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if not endless and len(seen[name]) > (MOST_TEXTS if text else MOST_NUMBERS):
        del seen[name]
        new = new[:0]
    return compute.index_in(new, column).to_numpy()

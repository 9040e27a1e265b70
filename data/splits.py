"""Ways to divide interactions into training, validation and test parts.

Every function takes a frame with `user` and `item` columns and keeps its other columns, its index
and its row order. But for `next_occasion`, rows that repeat a (user, item) pair land in one part:
otherwise a model would be tested on a pair that it was trained on.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.values import key_of
from bpfis.data.errors import DataError

_TRAIN, _VALIDATION, _TEST = range(3)


@dataclass(frozen=True)
class Split:
    """Three disjoint parts of one frame."""

    train: pd.DataFrame
    validation: pd.DataFrame
    test: pd.DataFrame
    since: Any = None  # if the split is at one moment for everyone: the first that is held out

    @property
    def held_out(self) -> pd.DataFrame:
        """The validation and test rows: what no feature may be built from."""
        rows = pd.concat([self.validation, self.test])
        rows.attrs = rows.attrs | {"since": self.since}
        return rows


def known_before(tags: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    """A mask of the (user, item, timestamp) rows that give away nothing of `held_out`.

    A user tags what they have seen; and in a split by time, later tags are not there yet.
    """
    known = np.ones(len(tags), bool)
    if "user" in tags and "item" in tags:
        pairs = [pd.MultiIndex.from_frame(x[["user", "item"]]) for x in (tags, held_out)]
        known &= ~pairs[0].isin(pairs[1])
    if (since := held_out.attrs.get("since")) is not None and "timestamp" in tags:
        known &= (tags["timestamp"] < since).to_numpy()
    return known


def random_split(
    frame: pd.DataFrame, seed: int, validation: float = 0.1, test: float = 0.1
) -> Split:
    """Hold out the given shares of the (user, item) pairs, chosen uniformly."""
    return _random_groups(frame, _codes(frame, "user", "item"), seed, validation, test, "pairs")


def leave_one_out(frame: pd.DataFrame, seed: int) -> Split:
    """Hold out one random item for test and one for validation from each user.

    A user with fewer than three distinct items stays whole in the training part.
    """
    pairs = _codes(frame, "user", "item")
    return _two_of_each(frame, pairs, seed, np.zeros(pairs.max() + 1, np.int64))


def last_item(frame: pd.DataFrame, seed: int) -> Split:
    """Hold out each user's latest item for test, and the one before it for validation.

    An item is as late as its first row, and the seed breaks ties. A user with fewer than three
    distinct items stays whole in the training part.
    """
    pairs = _codes(frame, "user", "item")
    return _two_of_each(frame, pairs, seed, -_starts(frame, pairs)[1])


def next_occasion(frame: pd.DataFrame) -> Split:
    """Hold out the rows of each user's latest moment, repeats and all, if they have three moments.

    There is no validation part. For one, split the training part in the same way.
    """
    user = _codes(frame, "user")
    moments = pd.Series(_starts(frame, user)[0]).groupby(user)
    last = (moments.obj == moments.transform("max")) & (moments.transform("nunique") >= 3)
    if not last.any():
        raise DataError("the next occasion needs a user with rows at 3 moments; none has")
    return _divide(frame, np.where(last, _TEST, _TRAIN))


def _starts(frame: pd.DataFrame, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The moment of each row, and that of each pair's first."""
    if "timestamp" not in frame:
        raise DataError("a split by time needs a 'timestamp' column, and this data has none")
    moments = _codes(frame, "timestamp")
    start = np.full(pairs.max() + 1, moments.max())
    np.minimum.at(start, pairs, moments)
    return moments, start


def _two_of_each(frame: pd.DataFrame, pairs: np.ndarray, seed: int, place: np.ndarray) -> Split:
    """Hold out each user's two pairs with the lowest `place`."""
    owner = np.empty(pairs.max() + 1, dtype=np.int64)
    owner[pairs] = _codes(frame, "user")
    counts = np.bincount(owner)
    if counts.max() < 3:
        raise DataError("leaving one out needs a user with at least 3 distinct items; none has")
    order = np.lexsort((np.random.default_rng(seed).random(len(owner)), place, owner))
    first = (np.cumsum(counts) - counts)[counts >= 3]
    parts = np.full(len(owner), _TRAIN)
    parts[order[first]] = _TEST
    parts[order[first + 1]] = _VALIDATION
    return _divide(frame, parts[pairs])


def by_time(frame: pd.DataFrame, validation: float = 0.1, test: float = 0.1) -> Split:
    """Cut all users' histories at the same two moments: train, then validation, then test.

    A pair belongs to the period of its first row, and its repeats in a later period are dropped,
    since they would bring the future into training. Rows of one moment stay together, so the
    shares are approximate.
    """
    pairs = _codes(frame, "user", "item")
    moments, start = _starts(frame, pairs)
    planned = _parts_in_order(len(start), validation, test, "pairs")
    ordered = np.sort(start)
    parts = np.full(len(frame), _TRAIN)
    for part in (_VALIDATION, _TEST):
        if (planned == part).any():
            parts[moments >= ordered[planned == part][0]] = part
    first_part = np.full(len(start), _TEST)
    np.minimum.at(first_part, pairs, parts)
    if set(np.unique(first_part)) != set(np.unique(planned)):
        raise DataError("too many rows share a timestamp to split them by time")
    kept = parts == first_part[pairs]
    split = _divide(frame[kept], parts[kept])
    return replace(split, since=split.held_out["timestamp"].min())


def cold_items(frame: pd.DataFrame, seed: int, validation: float = 0.1, test: float = 0.1) -> Split:
    """Hold out every row of the given shares of the items."""
    return _random_groups(frame, _codes(frame, "item"), seed, validation, test, "items")


def cold_users(frame: pd.DataFrame, seed: int, validation: float = 0.1, test: float = 0.1) -> Split:
    """Hold out every row of the given shares of the users."""
    return _random_groups(frame, _codes(frame, "user"), seed, validation, test, "users")


PROTOCOLS: dict[str, Callable[[pd.DataFrame, int], Split]] = {
    "random": random_split,
    "leave-one-out": leave_one_out,
    "last-item": last_item,
    "time": lambda frame, seed: by_time(frame),
    "cold-items": cold_items,
    "cold-users": cold_users,
    "next-occasion": lambda frame, seed: next_occasion(frame),
}
IN_TIME = ("last-item", "time", "next-occasion")  # the protocols that hold out later rows


def _codes(frame: pd.DataFrame, *columns: str) -> np.ndarray:
    """Number the distinct values of `columns` in sorted order, so that row order has no say."""
    if frame.empty:
        raise DataError("there are no rows to split")
    combined = np.zeros(len(frame), dtype=np.int64)
    for column in columns:
        if column not in frame:
            raise DataError(f"a split needs a column named {column!r}")
        codes, distinct = pd.factorize(frame[column], sort=True)
        if (codes < 0).any():
            raise DataError(f"row {frame.index[np.argmax(codes < 0)]} has no {column}")
        if distinct.dtype.kind not in "iufM":  # 1 and "1" are one id, as they are to a model
            codes = pd.factorize(np.array(list(map(key_of, distinct)), object))[0][codes]
        combined = combined * len(distinct) + codes
    return combined if len(columns) == 1 else np.unique(combined, return_inverse=True)[1]


def _parts_in_order(count: int, validation: float, test: float, unit: str) -> np.ndarray:
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise DataError(
            f"the validation and test shares must be 0 or more and add up to less than 1, "
            f"not {validation} and {test}"
        )
    held = [max(1, round(count * share)) if share else 0 for share in (validation, test)]
    if sum(held) >= count:
        raise DataError(f"too few distinct {unit} to split: {count}")
    return np.repeat([_TRAIN, _VALIDATION, _TEST], [count - sum(held), *held])


def _random_groups(
    frame: pd.DataFrame, groups: np.ndarray, seed: int, validation: float, test: float, unit: str
) -> Split:
    parts = _parts_in_order(groups.max() + 1, validation, test, unit)
    return _divide(frame, np.random.default_rng(seed).permutation(parts)[groups])


def _divide(frame: pd.DataFrame, parts: np.ndarray) -> Split:
    return Split(frame[parts == _TRAIN], frame[parts == _VALIDATION], frame[parts == _TEST])

"""Finding columns by their names, and the report on how each was read."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd

from bpfis.data.errors import DataError, shown, source_of


def _id_names(*nouns: str) -> tuple[str, ...]:
    return (f"{nouns[0]}id", nouns[0], *(f"{noun}id" for noun in nouns[1:]), *nouns[1:])


SUBJECTS = _id_names("subject", "participant", "subj")
# Folded names, the likeliest first.
NAMES: dict[str, tuple[str, ...]] = {
    "user": (
        *_id_names("user", "customer", "member", "visitor", "client", "reviewer", "account"),
        *("uid", "username", "users", *SUBJECTS),
    ),
    "item": (
        *_id_names("item", "movie", "film", "product", "article", "book", "bookmark", "track"),
        *_id_names("song", "video", "game", "anime", "recipe", "business", "artist"),
        *("iid", "sku", "asin", "isbn", "items"),
    ),
    "response": (
        *("rating", "ratings", "response", "score", "stars", "click", "clicked", "isclick"),
        *("label", "liked", "target", "userrating", "bookrating", "y"),
    ),
    "time": (
        *("timestamp", "time", "datetime", "date", "ts", "createdat", "eventtime", "ratedat"),
        *("updatedat", "unixreviewtime", "reviewdate", "ratingdate", "invoicedate", "orderdate"),
    ),
}

_PRICES = {"price", "cost", "fare", "fee", "premium", "rent", "toll", "preis", "prix", "precio"}

NAME_THEM = "name the columns with `header=False, columns=`"
NO_HEADER = f"the header is missing, so add one or {NAME_THEM}"
NUMBER = re.compile(r"[-+$€£]?[\d.,]*\d%?")
_TYPED = re.compile(r"(.+):((?:token|float)(?:_seq)?)")


class Reading(NamedTuple):
    """How one column was read: a row of `Encoding.columns`."""

    table: str
    column: str
    kind: str
    features: int = 0
    note: str = ""


def is_data(names: Iterable[object]) -> bool:
    """Whether what was taken for a header is the first row."""
    return any(NUMBER.fullmatch(str(name)) for name in names)


def name_and_type(column: Any) -> tuple[str, str]:
    """RecBole's `genre:token_seq` as its two parts. Other columns have no type."""
    typed = _TYPED.fullmatch(str(column))
    return (typed[1], typed[2]) if typed else (str(column), "")


@lru_cache(maxsize=4096)
def folded(name: Any) -> str:
    """A column's name without case or punctuation: `User_ID` and `userId` are one name."""
    text = unicodedata.normalize("NFC", name_and_type(name)[0]).casefold()
    return re.sub(r"[\s_.-]+", "", text) or text


def words_of(column: Any) -> list[str]:
    """`tagID` gives tag and id. A name with no letters gives one empty word."""
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name_and_type(column)[0])
    return [word.lower() for word in found] or [""]


def is_price(name: Any) -> bool:
    return not _PRICES.isdisjoint(words_of(name))


def match_column(frame: pd.DataFrame, names: Iterable[Any]) -> Any | None:
    """The column that has the earliest of `names`, if any does."""
    labels = frame.columns.tolist()
    present = {folded(label): label for label in reversed(labels)}
    for name in names:
        if name in labels:
            return name
        if folded(name) in present:
            return present[folded(name)]
    return None


def no_column(frame: pd.DataFrame, what: str, advice: str = "") -> DataError:
    found = ", ".join(map(shown, frame.columns[:12])) + (", ..." if frame.shape[1] > 12 else "")
    if "separator" in frame.attrs and is_data(frame.columns):
        advice = f"; {NO_HEADER}"
    elif "separator" in frame.attrs and frame.shape[1] == 1:
        advice += "; if it has several columns, give their `separator=`"
    elif "separator" in frame.attrs and what == "user column":
        advice += f", or if the file has no header, {NAME_THEM}"
    return DataError(f"{source_of(frame)}: no {what} among {found or 'no columns'}{advice}")


def find_column(frame: pd.DataFrame, role: str, name: Any = None) -> Any:
    """The column called `name`, or else the one with a usual name for `role`.

    A response or a time is optional, so with no `name` their absence gives None.
    """
    found = match_column(frame, NAMES[role] if name is None else [name])
    if found is None and name is not None:
        raise no_column(frame, f"column named {name!r}")
    if found is None and role in ("user", "item"):
        raise no_column(frame, f"{role} column", f"; name it with `{role}=`")
    return found


def renamed(frame: pd.DataFrame, names: dict[Any, str]) -> pd.DataFrame:
    """Another column that has one of the new names gives way."""
    clashes = [name for name in names.values() if name in frame and name not in names]
    return frame.drop(columns=clashes).rename(columns=names)

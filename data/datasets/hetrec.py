"""Readers of the three HetRec 2011 sets: Last.fm, MovieLens and Delicious."""

from pathlib import Path

import numpy as np
import pandas as pd

from bpfis.data.datasets.movielens import NO_GENRE
from bpfis.data.datasets.records import Records, Tables, lists_by
from bpfis.data.errors import DataError

FILES_LASTFM = (
    "user_artists.dat",
    "artists.dat",
    "tags.dat",
    "user_taggedartists.dat",
    "user_friends.dat",
)
FILES_MOVIELENS = (
    "user_ratedmovies.dat",
    "movies.dat",
    "movie_genres.dat",
    "tags.dat",
    "user_taggedmovies.dat",
)
FILES_DELICIOUS = ("user_taggedbookmarks.dat", "bookmarks.dat", "tags.dat", "user_contacts.dat")

_DATE_PARTS = ("day", "month", "year", "hour", "minute", "second")


def read_lastfm(folder: Path) -> Tables:
    artists = _open(folder / "artists.dat", "id", "name")
    items = pd.DataFrame({"item": artists.keys("id"), "title": artists.text("name")})
    listens = _open(folder / "user_artists.dat", "userID", "artistID", "weight")
    interactions = pd.DataFrame(
        {
            "user": listens.integers("userID"),
            "item": listens.references("artistID", items["item"], "artists.dat"),
            "plays": listens.integers("weight"),
        }
    )
    applied = _open(folder / "user_taggedartists.dat", "userID", "artistID", "tagID")
    tags = _tags(applied, "artistID", folder / "tags.dat", "tagID", "tagValue")
    users = _friends(folder / "user_friends.dat", "friendID", interactions)
    return Tables(interactions, items, users, tags)


def read_movielens(folder: Path) -> Tables:
    # Many rows have the year of another film (47, Se7en, has 1954), so there is no decade.
    movies = _open(folder / "movies.dat", "id", "title")
    ids = movies.keys("id")
    genres = _open(folder / "movie_genres.dat", "movieID", "genre")
    listed = lists_by(genres.integers("movieID"), genres.text("genre"), ids)
    items = pd.DataFrame(
        {
            "item": ids,
            "title": movies.text("title"),
            "genres": [[genre for genre in row if genre != NO_GENRE] for row in listed],
        }
    )
    rated = _open(folder / "user_ratedmovies.dat", "userID", "movieID", "rating")
    interactions = pd.DataFrame(
        {
            "user": rated.integers("userID"),
            "item": rated.references("movieID", ids, "movies.dat"),
            "rating": rated.stars("rating"),
            "timestamp": _timestamps(rated),
        }
    )
    # movie_tags.dat has totals only, from which held-out users' tags could not be taken out.
    applied = _open(folder / "user_taggedmovies.dat", "userID", "movieID", "tagID")
    tags = _tags(applied, "movieID", folder / "tags.dat", "id", "value")
    return Tables(interactions, items, tags=tags.assign(timestamp=_timestamps(applied)))


def read_delicious(folder: Path) -> Tables:
    bookmarks = _open(folder / "bookmarks.dat", "id", "title")
    applied = _open(folder / "user_taggedbookmarks.dat", "userID", "bookmarkID", "tagID")
    tags = _tags(applied, "bookmarkID", folder / "tags.dat", "id", "value")
    tags["timestamp"] = _timestamps(applied)
    interactions = tags.groupby(["user", "item"], as_index=False)[["timestamp"]].min()
    # The readme counts more URLs than the paper has items, so neither file is taken as complete.
    titles = dict(zip(bookmarks.keys("id"), bookmarks.text("title"), strict=True))
    ids = np.union1d(list(titles), interactions["item"])
    items = pd.DataFrame({"item": ids, "title": [titles.get(i) or f"Bookmark {i}" for i in ids]})
    users = _friends(folder / "user_contacts.dat", "contactID", interactions)
    return Tables(interactions, items, users, tags)


def _open(path: Path, *columns: str) -> Records:
    return Records(path, columns, "\t")


def _tags(applied: Records, item: str, vocabulary: Path, key: str, value: str) -> pd.DataFrame:
    words = _open(vocabulary, key, value)
    names = pd.Series(words.text(value), index=words.keys(key))
    return pd.DataFrame(
        {
            "user": applied.integers("userID"),
            "item": applied.integers(item),
            "tag": names.loc[applied.references("tagID", names.index, vocabulary.name)].array,
        }
    )


def _friends(path: Path, friend: str, interactions: pd.DataFrame) -> pd.DataFrame:
    links = _open(path, "userID", friend)
    users = np.unique(interactions["user"])
    friends = lists_by(links.integers("userID"), links.integers(friend).tolist(), users)
    return pd.DataFrame({"user": users, "friends": friends})


def _timestamps(records: Records) -> np.ndarray:
    """Seconds since 1970 from six date columns, read as UTC: the readmes name no time zone."""
    # The readmes name these columns with the prefix in some files and without it in others.
    prefix = "date_" if "date_day" in records.frame else ""
    for part in _DATE_PARTS:
        if prefix + part not in records.frame:
            raise DataError(f"{records.path}: no column named {prefix + part!r}")
    parts = pd.DataFrame({part: records.integers(prefix + part) for part in _DATE_PARTS})
    moments = pd.to_datetime(parts, errors="coerce")
    records.refuse(moments.isna().to_numpy(), f"{prefix}day", "is not part of a valid date")
    return moments.to_numpy().astype("datetime64[s]").astype(np.int64)

"""The reader of Arthur Fortes's sample of 5,000 MyAnimeList users."""

import html
from pathlib import Path

import pandas as pd

from bpfis.data.datasets.records import Records, Tables

FILES = ("anime_ratings.dat", "anime_info.dat")
HOME = "'Processed Datasets/Anime' in github.com/caserec/Datasets-for-Recommender-Systems"


def read(folder: Path) -> Tables:
    # The columns `rating` and `members` summarise the answers, so they would leak.
    info = Records(folder / "anime_info.dat", ["anime_ids", "name", "genre", "type"], "\t")
    items = pd.DataFrame(
        {
            "item": info.keys("anime_ids"),
            "title": [html.unescape(name) for name in info.text("name")],
            "genres": [cell.split(", ") if cell else [] for cell in info.text("genre")],
            "type": [kind or None for kind in info.text("type")],
        }
    )
    rated = Records(folder / "anime_ratings.dat", ["User_ID", "Anime_ID", "Feedback"], "\t")
    rating = rated.integers("Feedback")
    rated.refuse((rating < 1) | (rating > 10), "Feedback", "is not between 1 and 10")
    item = rated.references("Anime_ID", items["item"], "anime_info.dat")
    rows = {"user": rated.integers("User_ID"), "item": item, "rating": rating.astype(float)}
    return Tables(pd.DataFrame(rows), items)

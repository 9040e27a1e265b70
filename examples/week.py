"""A week of running a recommender on MovieLens: fit, serve, update each day, look around, explain.

python examples/week.py
"""

import tempfile
from pathlib import Path

import pandas as pd

import bpfis
from bpfis.data import datasets
from bpfis.data.splits import Split

data = datasets.load("movielens")
rows = data.implicit().interactions
day = rows["timestamp"] // 86_400
# The data set's last full week with over 500 choices.
week = (day // 7).value_counts().loc[lambda choices: choices > 500].index.max()
later = rows[day >= 7 * week]
split = Split(rows[day < 7 * week], later[:0], later, since=7 * week * 86_400)
items = data.features(split.held_out)[0]  # without the tags that came later
titles = items.set_index("item")["title"]

# Sunday night: fit, and hand a copy to the servers.
model = bpfis.Recommender(progress=False).fit(split.train, items)
folder = tempfile.TemporaryDirectory()
path = Path(folder.name, "serving.bpfis")
model.save(path, serving=True)

hits = []
for number, today in rows[day // 7 == week].groupby(day % 7):
    # By day, the servers answer from last night's copy.
    lists = bpfis.load(path).recommend(today["user"].unique(), k=10, reasons=True)
    hits.append(len(lists.merge(today, on=["user", "item"])))
    print(
        f"Day {number + 1}: {len(today)} choices, of which {hits[-1]} were in the morning's lists"
    )
    # By night, the model learns from the day.
    model.update(today).save(path, serving=True)

user = today["user"].iloc[0]
film = titles.index[titles == "Toy Story (1995)"][0]
best = model.recommend(user, k=5, reasons=True)
neighbours = model.similar_items(film, k=5)
with pd.option_context("display.width", 200, "display.max_colwidth", 120, "display.max_columns", 9):
    print(f"\nFor user {user}", best[["title", "reason"]], sep="\n")
    print(f"\nWhy {best['title'][0]}", model.explain(user, best["item"][0]).head(6), sep="\n")
    print(f"\nLike {titles[film]}", neighbours[["title", "similarity", "shared"]], sep="\n")
    print(f"\nLike user {user}", model.similar_users(user, k=3), sep="\n")
    print(f"\nWho should hear of {titles[film]}", model.audience(film, k=3), sep="\n")
folder.cleanup()

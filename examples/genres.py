"""Which genres divide MovieLens's users? A count of discoveries, with a repeat and a control.

python examples/genres.py [--sweeps 480] [--out genres.png]
"""

import argparse

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import bpfis
from bpfis.data import datasets

ENOUGH_ROWS, ENOUGH_USERS = 20, 40

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sweeps", type=int, default=480)
parser.add_argument("--out", default="genres.png")
options = parser.parse_args()

data = datasets.load("movielens")
films = data.items[["item", "genres", "decade"]]
genres = sorted(films["genres"].explode().dropna().unique())


def tastes(films: pd.DataFrame, seed: int) -> pd.DataFrame:
    """For each user and genre that they have rated often: +1 or -1 for a discovery, or else 0."""
    model = bpfis.Recommender(sweeps=options.sweeps, history=False, seed=seed, progress=False)
    model.fit(data.interactions, films)
    found = model.discoveries(None, features=genres, fdr=0.1)
    pairs = model.discoveries(None, order=2, fdr=0.1)
    print(f"seed {seed}: {len(found)} tastes for a genre, and {len(pairs)} for a pair")
    cells = model.inclusion(None, features=genres).query(f"rows >= {ENOUGH_ROWS}")
    signs = found[["user", "feature"]].assign(taste=np.sign(found["effect"]))
    return cells[["user", "feature"]].merge(signs, how="left").fillna({"taste": 0})


# A claim counts only if two separate fits both make it.
both = tastes(films, 0).merge(tastes(films, 1), on=["user", "feature"])
both["taste"] = both["taste_x"].where(both["taste_x"] == both["taste_y"], 0)
# The control deals the same lists of genres out to the wrong films.
control = tastes(films.assign(genres=films["genres"].sample(frac=1, random_state=0).array), 2)

by_genre = both.groupby("feature")["taste"]
table = pd.DataFrame(
    {
        "users": by_genre.size(),
        "above": by_genre.agg(lambda taste: (taste > 0).mean()),
        "below": by_genre.agg(lambda taste: (taste < 0).mean()),
    }
).query(f"users >= {ENOUGH_USERS}")
table = table.loc[(table["above"] + table["below"]).sort_values().index]
print(table[::-1].round(3).to_string())
for name, cells in {"real genres": both, "shuffled genres": control}.items():
    print(f"{name}: {(cells['taste'] != 0).sum()} of {len(cells)} well-observed cells")

figure = Figure(figsize=(6, 4), dpi=150, layout="constrained")
ax = figure.subplots()
labels = [f"{genre} ({users})" for genre, users in table["users"].items()]
ax.barh(labels, -100 * table["below"], color="#e08214", label="rate it lower than others do")
ax.barh(labels, 100 * table["above"], color="#542788", label="rate it higher")
ax.xaxis.set_major_formatter(lambda share, _: f"{abs(share):g}%")
ax.set_xlabel(f"Share of the users with {ENOUGH_ROWS} ratings of the genre (their number)")
ax.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=2, frameon=False)
figure.savefig(options.out)

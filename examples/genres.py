"""Which genres divide MovieLens's users? A study's discoveries, counted by genre.

python examples/genres.py [--sweeps N] [--out genres.png]
"""

import argparse

import pandas as pd
from matplotlib.figure import Figure

import bpfis
from bpfis.data import datasets

ENOUGH_ROWS, ENOUGH_USERS = 20, 40

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sweeps", type=int)
parser.add_argument("--out", default="genres.png")
options = parser.parse_args()

study = bpfis.run(datasets.load("movielens"), control=True, sweeps=options.sweeps, progress=False)
print(*study.conclusion, sep="\n")

genres = study.model.features.query("column == 'genres' and gated")["feature"]
cells = study.model.inclusion(features=genres).query(f"rows >= {ENOUGH_ROWS}")
cells = cells[["user", "feature"]].merge(study.discoveries, how="left")
effects = cells.groupby("feature")["effect"]
table = pd.DataFrame(
    {
        "users": effects.size(),
        "above": effects.agg(lambda effect: (effect > 0).mean()),
        "below": effects.agg(lambda effect: (effect < 0).mean()),
    }
).query(f"users >= {ENOUGH_USERS}")
table = table.loc[(table["above"] + table["below"]).sort_values().index]
print(table[::-1].round(3).to_string())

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

"""Who plans in the two-step task? Each person's interaction of reward and transition.

python examples/planners.py [--out planners.png]
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import bpfis
from bpfis.data import datasets

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="planners.png")
options = parser.parse_args()

study = bpfis.run(datasets.load("two-step"), progress=False)
print(*study.conclusion, sep="\n")

everyone = study.population.query("order == 2")["population"].item()
people = study.model.pair_inclusion().sort_values("effect", ignore_index=True)
found = people["user"].isin(study.discoveries.query("order == 2")["user"])
kinds = {
    "Plans less than most": (found & (people["effect"] < 0), "#e08214"),
    "Cannot be told from most": (~found, "#999999"),
    "Plans more than most": (found & (people["effect"] > 0), "#542788"),
}

figure = Figure(figsize=(7.5, 3.4), dpi=150, layout="constrained")
ax = figure.subplots()
for label, (chosen, colour) in kinds.items():
    rows = people[chosen]
    reach = np.abs(rows[["lower", "upper"]].sub(rows["effect"], axis=0)).T
    ax.errorbar(rows.index, everyone + rows["effect"], reach, fmt="o", ms=4, c=colour, label=label)
ax.axhline(everyone, c="black", lw=0.8, ls="--", label="The population")
ax.axhline(0, c="black", lw=0.8)
ax.set(xticks=[], xlabel=f"{len(people)} people", ylabel="Reward × transition, in log-odds")
ax.spines[["top", "right", "bottom"]].set_visible(False)
ax.legend(frameon=False, loc="upper left")
figure.savefig(options.out)

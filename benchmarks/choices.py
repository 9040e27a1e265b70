"""Choices among offers, beside bayesm's hierarchical logit. It needs Rscript and bayesm.

python benchmarks/choices.py accuracy|planted|agreement [--datasets camera yogurt] [--seeds 0 1 2]
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import bpfis
from bpfis.analysis import metrics
from bpfis.analysis.tables.inference_data import arviz
from bpfis.data import datasets
from bpfis.fitting import reading
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_job, job_for
from bpfis.recommender import holding
from bpfis.settings import Settings

STEPS, KEEP = 20_000, 10  # of bayesm, whose first quarter is left out
MOST_SWEEPS = 4000
IDS, SET = ["user", "task", "chosen"], ["user", "task"]


def last_quarter(rows: pd.DataFrame) -> pd.Series:
    return rows["task"] > np.ceil(0.75 * rows.groupby("user")["task"].transform("max"))


def table_of(name: str) -> pd.DataFrame:
    return datasets.load(name).interactions.sort_values(SET, kind="stable", ignore_index=True)


def design(rows: pd.DataFrame) -> pd.DataFrame:
    """As bayesm's manual has the camera study. Its priors want other numbers on a unit scale."""
    x = rows.drop(columns=IDS)
    if "brand" in x:
        brands = pd.get_dummies(x.pop("brand"))
        x = x.join(brands.drop(columns="none" if "none" in brands else brands.columns[-1]))
        if "none" in brands:
            return x.astype(float)
    x = x.astype(float)
    for name in x.columns.intersection(["price", "time"]):
        x[name] /= (x[name] - x[name].groupby([rows["user"], rows["task"]]).transform("mean")).std()
    return x


def bayesm(rows: pd.DataFrame, x: pd.DataFrame, components: int, seed: int) -> tuple:
    """(users, features, draws), and the seconds that they took."""
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "rows.csv"), Path(folder, "draws.bin")
        rows[["user", "chosen"]].join(x).to_csv(given, index=False)
        command = ["Rscript", Path(__file__).with_name("bayesm.R"), given, out]
        numbers = map(str, (components, STEPS, KEEP, seed))
        seconds = subprocess.run([*command, *numbers], capture_output=True, check=True).stdout
        draws = np.fromfile(out, np.float32).reshape(STEPS // KEEP, x.shape[1], -1).T
    return draws[..., STEPS // KEEP // 4 :], float(seconds)


def fitted(rows: pd.DataFrame, seed: int, **settings: object) -> bpfis.Recommender:
    return bpfis.Recommender(seed=seed, progress=False, **settings).fit(rows, choice_set="task")


def sizes(draws: np.ndarray, chains: int) -> dict[str, float]:
    """The median ESS of users' part-worths, and of their means. draws: (users, features, draws)"""

    def median(cells: np.ndarray) -> float:
        by_chain = cells.T.reshape(chains, -1, len(cells)).astype(float)
        return float(arviz().ess(arviz().convert_to_dataset(by_chain))["x"].median())

    return {
        "ess": median(draws.reshape(-1, draws.shape[2])[::7]),
        "ess_mean": median(draws.mean(0)),
    }


def every_sweep(fit: Fit) -> np.ndarray:
    """(users, features, sweeps): part-worths, one chain after another. Pairs are left out."""
    design, parts = fit.posterior.design, []
    for log in fit.posterior.logs:
        x = log.read(torch.arange(design.users)).values
        along = torch.einsum("usk,fsk->ufs", x["user"][..., 1:], x["feature"][..., 1:])
        whole = (along + x["feature"][..., 0]).flatten(0, 1) + x["personal_weight"][..., 0]
        parts.append(design.attributes.centred(whole * x["gate"]).view_as(along))
    return torch.cat(parts, 2).numpy()


def judged(test: pd.DataFrame, chance: np.ndarray) -> dict[str, float]:
    found = metrics.of_choices(test["user"], test.groupby(SET).ngroup(), test["chosen"], chance)
    return found[["log_probability", "hit"]].mean().to_dict()


def accuracy(name: str, seed: int) -> list[dict]:
    """Each user's last quarter of sets is held out. Our time includes logging every sweep."""
    rows, found = table_of(name), []
    held, x = last_quarter(rows), design(rows)
    train, test = rows[~held], rows[held]
    start, settings = time.perf_counter(), Settings(seed=seed)
    data = reading.read(settings, train, None, None, choice_set="task")
    fit = fit_job(settings, replace(job_for(settings, data), traced=MOST_SWEEPS))
    ours = {"system": "bpfis", "seconds": time.perf_counter() - start, "converged": fit.method()[0]}
    chance = holding(fit).predict(test)["mean"]
    found.append(ours | judged(test, chance) | sizes(every_sweep(fit), len(fit.posterior.logs)))
    user, sets = (
        pd.factorize(rows["user"], sort=True)[0][held],
        test.groupby(SET).ngroup().to_numpy(),
    )
    for components in (1, 3):
        draws, seconds = bayesm(train, x[~held], components, seed)
        raised = pd.DataFrame(np.exp(np.einsum("rf,rfd->rd", x[held], draws[user], dtype=float)))
        chance = (raised / raised.groupby(sets).transform("sum")).mean(axis=1).to_numpy()
        theirs = {"system": f"bayesm, {components}", "seconds": seconds}
        found.append(theirs | judged(test, chance) | sizes(draws, 1))
    return [row | {"ess_per_second": row["ess"] / row["seconds"]} for row in found]


def planted(name: str, seed: int) -> list[dict]:
    """On camera's design, each user ignores 30% of the attributes, and weighs the rest about 2."""
    rows, random = table_of(name), np.random.default_rng(seed)
    user, x = pd.factorize(rows["user"])[0], design(rows)
    column = pd.Series([f if f in rows else "brand" for f in x], x.columns)
    attends = pd.DataFrame(random.random((user.max() + 1, 7)) < 0.7, columns=column.unique())
    signs = np.array([{"price": -1, "panasonic": -1, "sony": -1}.get(f, 1) for f in x])
    weights = signs * random.normal(2, 0.5, (len(attends), len(signs))) * attends[column].to_numpy()
    offer = (rows["brand"] != "none").to_numpy()
    score = np.where(offer, ((x - x[offer].mean()).to_numpy() * weights[user]).sum(1), 0)
    utility = pd.Series(score + random.gumbel(size=len(rows)))
    best = utility == utility.groupby([user, rows["task"]]).transform("max")
    model = fitted(rows.assign(chosen=best.astype(int)), seed)

    def with_truth(table: pd.DataFrame) -> pd.DataFrame:
        table = table[table["feature"] != "none"]
        places = (
            model.users.get_indexer(table["user"]),
            attends.columns.get_indexer(column[table["feature"]]),
        )
        return table.assign(truth=attends.to_numpy()[places], attribute=places[1])

    cells = with_truth(model.inclusion()).drop_duplicates(["user", "attribute"])
    claims = with_truth(model.discoveries())
    gaps = (cells["probability"] - cells["truth"]).groupby(
        (10 * cells["probability"]).astype(int).clip(upper=9)
    )
    found = {
        "system": "bpfis",
        "auc": metrics.auc(cells["probability"], cells["truth"].astype(float)),
    }
    found |= {"calibration": gaps.sum().abs().sum() / len(cells), "discoveries": len(claims)}
    return [found | {"false": 1 - claims["truth"].mean()}]


def agreement(name: str, seed: int) -> list[dict]:
    """With everything on: users' part-worths, regressed on bayesm's. Brands are centred."""
    rows, found = table_of(name), []
    theirs = pd.DataFrame(bayesm(rows, x := design(rows), 1, seed)[0].mean(2), columns=x.columns)
    brands = [feature for feature in x if feature not in rows]
    theirs[brands] = theirs[brands].sub(theirs[brands].mean(axis=1), axis=0)
    table = fitted(rows, seed, model="fm").part_worths(np.unique(rows["user"]))
    ours = table.pivot(index="user", columns="feature", values="part_worth")[x.columns]
    for system, centre in {"as they are": 0, "less each feature's mean": 1}.items():
        a, b = ((t - centre * t.mean()).to_numpy().ravel() for t in (theirs, ours))
        found.append(
            {
                "system": system,
                "correlation": np.corrcoef(a, b)[0, 1],
                "slope": np.polyfit(a, b, 1)[0],
            }
        )
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "planted", "agreement"])
    parser.add_argument("--datasets", nargs="+", default=["camera"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    fitted(table_of("camera"), 0, sweeps=5)  # so that compiling is not timed
    for name in options.datasets:
        runs = pd.DataFrame(
            row for seed in options.seeds for row in globals()[options.part](name, seed)
        )
        means = runs.set_index("system").astype(float).groupby("system", sort=False).mean()
        print(name, means.round(4).to_string(), sep="\n", flush=True)

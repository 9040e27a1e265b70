"""Whether the inclusion probabilities are true, judged by planted data and exact enumeration.

    python benchmarks/posterior.py [PART ...] [--seeds 0 1 ...]

Each (part, seed) is kept as a file under --out, so a run resumes, and two can share the seeds.
"""

import argparse
import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tastes import slopes

import bpfis
from bpfis.analysis import metrics
from bpfis.analysis.tables.labels import Labels
from bpfis.analysis.tables.selections import Selections, discoveries
from bpfis.data import datasets
from bpfis.data.atomic import replacing
from bpfis.data.splits import random_split
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_tables
from bpfis.inference import summary
from bpfis.inference.posterior import Posterior
from bpfis.planted import Planted, feature_names
from bpfis.serving.comparison import judge
from bpfis.serving.groups import membership
from bpfis.serving.predictions import log_density
from bpfis.serving.selections import inclusion
from bpfis.settings import Settings

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracles.exact import exact_posterior
from oracles.known import known_posterior

Figures = dict[str, dict[str, float]]  # row: column: value
# Where a part makes many fits, their chains are short.
SHORT: dict[str, Any] = {"sweeps": 100}
# Tables are judged on the first users, all of whom took part in the fit.
JUDGED = 100


def fitted(ratings: pd.DataFrame, items: pd.DataFrame, **settings: Any) -> Fit:
    return fit_tables(Settings(**settings), ratings, items, context=[])


def plant(**story: Any) -> Planted:
    return bpfis.plant(slab="personal", **story)


def item_matrix(planted: Planted) -> torch.Tensor:
    names = feature_names(len(planted.sites["embedding"]))
    return torch.tensor([[n in row for n in names] for row in planted.items["features"]]).float()


def knowing(planted: Planted) -> Posterior:
    user, item, rating = (torch.tensor(planted.ratings[c].to_numpy()) for c in planted.ratings)
    return known_posterior(planted.story, planted.sites, user, item_matrix(planted), item, rating)


def with_true_weights(planted: Planted, like: Fit) -> Selections:
    names = np.array(feature_names(len(planted.sites["embedding"])), object)
    labels = Labels(like.labels.users, like.labels.items, names, names, names[:0], 0.0, 1.0)
    return Selections(knowing(planted), labels, "gibbs", None, like.selections().epsilon)


def judged(table: pd.DataFrame, truth: pd.DataFrame, name: str) -> dict[str, float]:
    """Only cells that the user's rows touch: the others sit at the prior and would flatter."""
    joined = table[table["rows"] > 0].merge(truth)
    claims = discoveries(joined, 0.1)
    right = claims["selected"] & (claims["weight"].abs() > table.attrs["epsilon"])
    return {
        f"{name} ECE": metrics.expected_calibration_error(
            joined["probability"], joined["selected"]
        ),
        f"{name} AUC": metrics.auc(joined["probability"], joined["selected"]),
        f"{name} FDR": 1 - right.mean(),
    }


def calibration(seed: int) -> Figures:
    planted = plant(seed=seed)
    default = fitted(planted.ratings, planted.items, seed=seed)
    svi = fitted(planted.ratings, planted.items, seed=seed, refine=None)
    known = with_true_weights(planted, default)
    tables: dict[str, Callable[[int], pd.DataFrame]] = {
        "default": lambda order: inclusion(default, range(JUDGED), order=order),
        "refine=None": lambda order: inclusion(svi, range(JUDGED), order=order),
        "guide alone": lambda order: inclusion(svi, range(JUDGED), order=order, source="guide"),
        "true weights": lambda order: known.table(torch.arange(JUDGED), order),
    }
    return {
        name: judged(table(1), planted.truth(1), "feature")
        | judged(table(2), planted.truth(2), "pair")
        for name, table in tables.items()
    }


def other_tastes(seed: int) -> Figures:
    """Tastes that the slab does not assume, drawn by NumPy. A fifth of the cells have one."""
    random, (users, features, items, each) = np.random.default_rng(seed), (300, 12, 600, 100)
    names, has = np.array(feature_names(features)), random.random((items, features)) < 0.25
    catalogue = pd.DataFrame({"item": range(items), "features": [list(names[x]) for x in has]})
    user, item = np.arange(users).repeat(each), random.random((users, items)).argsort()[:, :each]
    rows, item = pd.DataFrame({"user": user, "item": item.ravel()}), item.ravel()
    base = random.normal(0, 0.5, users)[user] + random.normal(0, 0.5, items)[item]
    shape, figures = (users, features), {}
    for name, size in {
        "heavy tails": 0.4 * random.standard_t(2, shape),
        "none near zero": random.choice([-1, 1], shape) * random.uniform(0.6, 0.9, shape),
    }.items():
        taste = size * (random.random(shape) < 0.2)
        rating = base + (taste[user] * has[item]).sum(1) + random.normal(size=len(rows))
        table = inclusion(fitted(rows.assign(rating=rating), catalogue, seed=seed), None)
        table["true"] = taste[table["user"], np.searchsorted(names, table["feature"])]
        claims = discoveries(table, 0.1)
        right = claims["true"] * np.sign(claims["effect"]) > table.attrs["epsilon"]
        figures[name] = {"discoveries": len(claims), "FDR": 1 - right.mean()}
    return figures


def enumeration(seed: int) -> Figures:
    """With the shared weights known. Each user's 5 gates and 10 coins are summed over."""
    planted = plant(users=6, features=5, per_item=2.5, seed=seed)
    posterior, x = knowing(planted), item_matrix(planted)
    exact = []
    for _, rows in planted.ratings.groupby("user"):
        item, rating = (torch.tensor(rows[column].to_numpy()) for column in ("item", "rating"))
        exact.append(exact_posterior(planted.story, planted.sites, item, x[item], rating))
    features = torch.cat([one.selected for one in exact])
    pairs = torch.cat([one.set_selected[2] for one in exact])
    figures = {}
    for sweeps in (None, 12, 1000):
        tables = summary.by_gibbs(posterior, torch.arange(len(exact)), sweeps, 0.0).tables
        figures[f"{sweeps or 'default'} sweeps"] = {
            "feature error": float((tables[1]["probability"] - features).abs().mean()),
            "pair error": float((tables[2]["probability"] - pairs).abs().mean()),
        }
    return figures


def heredity(seed: int) -> Figures:
    figures = {}
    for truth in ("strong", "weak"):
        planted = plant(users=200, features=16, per_item=4, heredity=truth, seed=seed)
        split = random_split(planted.ratings, seed)
        models = {
            prior: fitted(split.train, planted.items, heredity=prior, seed=seed, **SHORT)
            for prior in ("strong", "weak", "none")
        }
        found = judge(models, split.held_out)
        table = found.table.set_index("prior")
        figures[f"planted {truth}"] = {"picked": float(found.best == truth)} | {
            f"{prior} less best": table.loc[prior, "difference"] for prior in table.index
        }
    return figures


def copies(seed: int) -> Figures:
    """MovieLens with a shuffled copy of each genre, and tastes planted in the real ratings.

    Each of six copies is worth half a star up to a sixth of the users, and down to another sixth.
    Each of three pairs of real genres is worth a star, up or down, to a tenth of the users.
    """
    random, data = np.random.default_rng(seed), datasets.load("movielens")
    items, ratings = data.features()[0], data.interactions.copy()
    real = items["genres"].str.join("|").str.get_dummies().astype(bool)
    has = real.add_prefix("copy of ").apply(lambda column: random.permutation(column.to_numpy()))
    items["copies"] = [has.columns[row].tolist() for row in has.to_numpy()]
    users, planted = ratings["user"].unique(), {}

    def add(name: Any, holders: pd.Series, share: int, size: float) -> None:
        some = random.choice(users, len(users) // share, replace=False)
        taste = pd.Series(np.resize([size, -size], len(some)), some)
        touched = ratings["item"].isin(items["item"][holders])
        ratings["rating"] += ratings["user"].map(taste).fillna(0) * touched
        planted.update({(user, name): effect for user, effect in taste.items()})

    for copy in random.choice(has.columns, 6, replace=False):
        add(frozenset([copy]), has[copy], 3, 0.5)
    for a, b in (("Comedy", "Romance"), ("Action", "Sci-Fi"), ("Crime", "Drama")):
        add(frozenset([a, b]), real[a] & real[b], 10, 1.0)
    fit, figures = fitted(ratings, items, seed=seed), {}
    for name, table in {
        "copies": inclusion(fit, None, 1, has.columns),
        "pairs": inclusion(fit, None, 2),
    }.items():
        sets = map(frozenset, table.filter(like="feature").to_numpy())
        table["true"] = [planted.get(cell, 0) for cell in zip(table["user"], sets, strict=True)]
        claims, visible = discoveries(table, 0.1), (table["true"] != 0) & (table["rows"] >= 20)
        right = claims["true"] * claims["effect"] > 0
        figures[name] = {
            "discoveries": len(claims),
            "not planted": float((~right).sum()),
            "planted with 20 rows": float(visible.sum()),
            "found": float((right & (claims["rows"] >= 20)).sum()),
        }
    return figures


def halves(seed: int) -> Figures:
    """Do the discoveries on half of each user's ratings keep their sign in the other half?"""
    data = datasets.load("movielens")
    ratings = data.interactions.sample(frac=1, random_state=seed).reset_index(drop=True)
    first = ratings.groupby("user").cumcount() % 2 == 0
    items = data.features()[0]
    claims = discoveries(inclusion(fitted(ratings[first], items, seed=seed), None), 0.1)
    other = inclusion(fitted(ratings[~first], items, seed=seed), None).query("rows >= 20")
    judges = {"the other half's fit": other.rename(columns={"effect": "slope"})}
    judges["a regression on the other half"] = slopes(ratings[~first], items, least=0)
    figures = {}
    for name, judge_of in judges.items():
        both = claims.merge(judge_of[["user", "feature", "slope"]])
        figures[name] = {
            "judged": len(both),
            "same sign": (both["effect"] * both["slope"] > 0).mean(),
        }
    return figures


def groups(seed: int) -> Figures:
    """Four groups with sharp rates. Half the users keep 50 rows to train on, and half only 10."""
    planted = plant(users=600, rows=60, groups=4, rate_strength=0.5, seed=seed)
    ratings, few = planted.ratings, planted.ratings["user"] % 2 == 0
    held, figures = ratings.groupby("user").cumcount() >= np.where(few, 10, 50), {}
    for count in (None, 4):
        model = fitted(ratings[~held], planted.items, seed=seed, groups=count, **SHORT)
        found = {"log density, 10 rows": log_density(model, ratings[held & few]).mean()}
        if count:
            group = membership(model, model.known(None))["probability"].to_numpy()
            group, truth = (
                group.reshape(600, -1).argmax(1),
                planted.sites["group"].flatten().numpy(),
            )
            found["Rand, 50 rows"] = metrics.adjusted_rand_index(group[1::2], truth[1::2])
            known = with_true_weights(replace(planted, ratings=ratings[~held]), model)
            best = known.membership(torch.arange(2 * JUDGED)).argmax(1)[1::2]
            found["with true weights"] = metrics.adjusted_rand_index(
                best, truth[1 : 2 * JUDGED : 2]
            )
            found["Rand, 10 rows"] = metrics.adjusted_rand_index(group[::2], truth[::2])
        figures[f"{count or 'no'} groups"] = found
    return figures


def triples(seed: int) -> Figures:
    """Twelve features, four on an item."""
    figures = {}
    for rule in ("strong", "weak"):
        planted = plant(users=JUDGED, features=12, per_item=4, order=3, heredity=rule, seed=seed)
        model = fitted(planted.ratings, planted.items, order=3, heredity=rule, seed=seed, **SHORT)
        tables = {"AUC": inclusion(model, None, order=3)}
        tables["with true weights"] = with_true_weights(planted, model).table(model.known(None), 3)
        joined = {name: table.merge(planted.truth(3)) for name, table in tables.items()}
        figures[rule] = {n: metrics.auc(t["probability"], t["selected"]) for n, t in joined.items()}
    return figures


PARTS: dict[str, Callable[[int], Figures]] = {
    "calibration": calibration,
    "other-tastes": other_tastes,
    "enumeration": enumeration,
    "heredity": heredity,
    "copies": copies,
    "halves": halves,
    "groups": groups,
    "triples": triples,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(3), help="none: only print")
    parser.add_argument("--out", type=Path, default=Path("runs/posterior"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()!r}")
    warnings.filterwarnings("ignore", "The sampler's chains disagree")
    for part in options.parts or PARTS:
        for seed in options.seeds:
            if not (path := options.out / f"{part}-seed{seed}.json").exists():
                figures = PARTS[part](seed)
                with replacing(path) as scratch:
                    scratch.write_text(json.dumps(figures, default=float))
        saved = [
            pd.DataFrame(json.loads(p.read_text())).T
            for p in options.out.glob(f"{part}-seed*.json")
        ]
        if saved:
            means = pd.concat(saved).groupby(level=0, sort=False).mean()
            print(
                f"{part}: means over {len(saved)} seeds\n{means.round(3).to_string()}\n", flush=True
            )


if __name__ == "__main__":
    main()

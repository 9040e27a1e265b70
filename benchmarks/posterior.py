"""Whether the inclusion probabilities are true, judged by planted data and exact enumeration.

    python benchmarks/posterior.py [PART ...] [--seeds 0 1 ...]

Each (part, seed) is kept as a file under --out, so a run resumes, and two can share the seeds.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import bpfis
from bpfis.analysis import metrics
from bpfis.analysis.tables.labels import Labels
from bpfis.analysis.tables.selections import Selections, discoveries
from bpfis.data import datasets
from bpfis.data.atomic import replacing
from bpfis.data.splits import random_split
from bpfis.inference import summary
from bpfis.inference.exact import exact_posterior
from bpfis.inference.known import known_posterior
from bpfis.inference.posterior import Posterior
from bpfis.planted import Planted, feature_names
from bpfis.serving import predictions as serving
from bpfis.serving.comparison import judge

Figures = dict[str, dict[str, float]]  # row: column: value
REFINED: dict[str, Any] = {"refine": "gibbs", "sweeps": 100}
# Tables are judged on the first users, all of whom took part in the fit.
JUDGED = 100


def fitted(ratings: pd.DataFrame, items: pd.DataFrame, **settings: Any) -> bpfis.Recommender:
    return bpfis.Recommender(progress=False, **settings).fit(ratings, items, context=[])


def item_matrix(planted: Planted) -> torch.Tensor:
    names = feature_names(len(planted.sites["weight"]))
    return torch.tensor([[n in row for n in names] for row in planted.items["features"]]).float()


def knowing(planted: Planted) -> Posterior:
    user, item, rating = (torch.tensor(planted.ratings[c].to_numpy()) for c in planted.ratings)
    return known_posterior(planted.story, planted.sites, user, item_matrix(planted), item, rating)


def with_true_weights(planted: Planted, like: bpfis.Recommender) -> Selections:
    names = np.array(feature_names(len(planted.sites["weight"])), object)
    labels = Labels(like.users, like.items, names, names, names[:0], 0.0, 1.0)
    return Selections(knowing(planted), labels, "gibbs", 24, like._sampled().epsilon)


def true_effects(planted: Planted) -> pd.DataFrame:
    """Each (user, feature)'s effect when on, averaged over the user's rows as the tables do."""
    sites, story, x = planted.sites, planted.story, item_matrix(planted)
    item = torch.tensor(planted.ratings["item"].to_numpy()).view(story.users, -1)
    of_items = (x * (sites["item_embedding"] @ sites["embedding"].T))[item].sum(1)
    effect = sites["weight"] + sites["user_embedding"] @ sites["embedding"].T
    effect = effect + of_items / x[item].sum(1).clamp_min(1)
    return planted.truth().assign(weight=effect.flatten().numpy())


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


def calibration(seed: int, rows: int = 100) -> Figures:
    planted = bpfis.plant(rows=rows, seed=seed)
    truths = {1: true_effects(planted), 2: planted.truth(2)}
    plain = fitted(planted.ratings, planted.items, seed=seed)
    refined = fitted(planted.ratings, planted.items, seed=seed, **REFINED)
    known = with_true_weights(planted, plain)
    tables: dict[str, Callable[[int], pd.DataFrame]] = {
        "guide alone": lambda order: plain.inclusion(range(JUDGED), order=order, source="guide"),
        "SVI, then Gibbs": lambda order: plain.inclusion(range(JUDGED), order=order),
        "--refine gibbs": lambda order: refined.inclusion(range(JUDGED), order=order),
        "true weights": lambda order: known.table(torch.arange(JUDGED), order),
    }
    return {
        name: judged(table(1), truths[1], "feature") | judged(table(2), truths[2], "pair")
        for name, table in tables.items()
    }


def enumeration(seed: int) -> Figures:
    """Eight features, five of them on an item, with the shared weights known."""
    planted = bpfis.plant(users=6, features=8, seed=seed)
    posterior, x = knowing(planted), item_matrix(planted)
    exact = []
    for _, rows in planted.ratings.groupby("user"):
        item, rating = (torch.tensor(rows[column].to_numpy()) for column in ("item", "rating"))
        exact.append(exact_posterior(planted.story, planted.sites, item, x[item], rating))
    features = torch.cat([one.selected for one in exact])
    pairs = torch.cat([one.set_selected[2] for one in exact])
    figures = {}
    for sweeps in (12, 100, 300):
        tables = summary.by_gibbs(posterior, torch.arange(len(exact)), sweeps, 0.0).tables
        figures[f"{sweeps} sweeps"] = {
            "feature error": float((tables[1]["probability"] - features).abs().mean()),
            "pair error": float((tables[2]["probability"] - pairs).abs().mean()),
        }
    return figures


def heredity(seed: int) -> Figures:
    figures = {}
    for truth in ("strong", "weak"):
        planted = bpfis.plant(heredity=truth, seed=seed)
        split = random_split(planted.ratings, seed)
        models = {
            prior: fitted(split.train, planted.items, heredity=prior, seed=seed)
            for prior in ("strong", "weak", "none")
        }
        found = judge(models, split.held_out)
        table = found.table.set_index("prior")
        figures[f"planted {truth}"] = {"picked": float(found.best == truth)} | {
            f"{prior} less best": table.loc[prior, "difference"] for prior in table.index
        }
    return figures


def copies(seed: int) -> Figures:
    """MovieLens with a shuffled copy of each genre; six copies are worth half a star to some."""
    random, data = np.random.default_rng(seed), datasets.load("movielens")
    items, ratings = data.features()[0], data.interactions.copy()
    has = items["genres"].str.join("|").str.get_dummies().add_prefix("copy of ")
    has = has.apply(lambda column: random.permutation(column.to_numpy())).astype(bool)
    items["copies"] = [has.columns[row].tolist() for row in has.to_numpy()]
    users, planted = ratings["user"].unique(), set()
    for copy in random.choice(has.columns, 6, replace=False):
        some = random.choice(users, len(users) // 3, replace=False)
        touched = ratings["user"].isin(some) & ratings["item"].isin(items["item"][has[copy]])
        ratings.loc[touched, "rating"] += random.choice([-0.5, 0.5])
        planted |= {(user, copy) for user in some}
    figures = {}
    for name, settings in {"defaults": {}, "learned rates": {"learn_rates": "feature"}}.items():
        table = fitted(ratings, items, seed=seed, **settings).inclusion(features=has.columns)
        table["planted"] = [
            cell in planted for cell in zip(table["user"], table["feature"], strict=True)
        ]
        claims, visible = discoveries(table, 0.1), table["planted"] & (table["rows"] >= 30)
        figures[name] = {
            "discoveries": len(claims),
            "false": float((~claims["planted"]).sum()),
            "planted with 30 rows": float(visible.sum()),
            "found": float((claims["planted"] & (claims["rows"] >= 30)).sum()),
        }
    return figures


def halves(seed: int) -> Figures:
    """Each half of a heavy user's ratings becomes a user. Do the two agree?"""
    random, data = np.random.default_rng(seed), datasets.load("movielens")
    ratings = data.interactions.sample(frac=1, random_state=seed).reset_index(drop=True)
    figures = {}
    for name in ("real users", "rows shuffled among users"):
        user = (
            ratings["user"]
            if name == "real users"
            else pd.Series(random.permutation(ratings["user"]))
        )
        half = np.where(
            user.map(user.value_counts()) >= 400, 1 + user.groupby(user).cumcount() % 2, 0
        )
        model = fitted(ratings.assign(user=half * 1000 + user), data.features()[0], seed=seed)
        table = model.inclusion(model.users[model.users >= 1000])
        table = table.assign(half=table["user"] // 1000, user=table["user"] % 1000)
        table["signed"] = table["probability"] * table["effect"]
        both = table[table["rows"] >= 20].pivot(index=["user", "feature"], columns="half").dropna()
        # What a feature is to everyone would agree between any two users, so it is taken out.
        both = both - both.groupby("feature").transform("mean")
        figures[name] = {
            f"correlation of {column}": both[column].corr().iloc[0, 1]
            for column in ("probability", "signed")
        }
    return figures


def groups(seed: int) -> Figures:
    """Four groups with sharp rates. Half the users keep 50 rows to train on, and half only 10."""
    planted = bpfis.plant(users=600, rows=60, groups=4, rate_strength=0.5, seed=seed)
    ratings, few = planted.ratings, planted.ratings["user"] % 2 == 0
    held = ratings.groupby("user").cumcount() >= np.where(few, 10, 50)
    variants: dict[str, dict[str, Any]] = {
        "common": {"model": "fis"},
        "personal": {},
        "4 groups": {"groups": 4},
    }
    variants["4 groups, refined"] = {"groups": 4} | REFINED
    variants["personal, refined"] = REFINED
    variants["4 groups, shared"] = {"groups": 4, "share_selections": True}
    figures = {}
    for name, settings in variants.items():
        model = fitted(ratings[~held], planted.items, seed=seed, **settings)
        figures[name] = {
            "log density, 10 rows": serving.log_density(model._fit, ratings[held & few]).mean()
        }
        if "groups" in settings:
            group = model.membership()["probability"].to_numpy().reshape(600, -1).argmax(1)
            truth = planted.sites["group"].flatten().numpy()
            figures[name]["Rand, 50 rows"] = metrics.adjusted_rand_index(group[1::2], truth[1::2])
            figures[name]["Rand, 10 rows"] = metrics.adjusted_rand_index(group[::2], truth[::2])

    data = datasets.load("movielens")
    split = random_split(data.interactions, seed)
    train = split.train.sample(frac=1, random_state=seed)
    train = train[(train["user"] % 2 == 1) | (train.groupby("user").cumcount() < 10)]
    for name, settings in variants.items():
        model = fitted(train, data.features(split.held_out)[0], seed=seed, **settings)
        density = serving.log_density(model._fit, split.test[split.test["user"] % 2 == 0])
        figures[name]["MovieLens, 10 rows"] = density.mean()
    return figures


def triples(seed: int) -> Figures:
    """Twelve features, four on an item. Times are CPU seconds, so runs can share cores."""
    figures = {}
    for rule in ("strong", "weak"):
        planted = bpfis.plant(features=12, per_item=4, order=3, heredity=rule, seed=seed)
        seconds = {}
        for order in (2, 3):
            started = time.process_time()
            model = fitted(planted.ratings, planted.items, order=order, heredity=rule, seed=seed)
            seconds[order] = time.process_time() - started
        refined = fitted(
            planted.ratings, planted.items, order=3, heredity=rule, seed=seed, **REFINED
        )
        truth, figures[rule] = planted.truth(3), {"time over order 2": seconds[3] / seconds[2]}
        for name, found in {
            "AUC": model.inclusion(range(JUDGED), order=3),
            "AUC, refined": refined.inclusion(range(JUDGED), order=3),
            "AUC, true weights": with_true_weights(planted, model).table(torch.arange(JUDGED), 3),
        }.items():
            table = found.merge(truth)
            figures[rule][name] = metrics.auc(table["probability"], table["selected"])
    return figures


PARTS: dict[str, Callable[[int], Figures]] = {
    "calibration": calibration,
    "calibration-20": lambda seed: calibration(seed, rows=20),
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
    parser.add_argument("--seeds", type=int, nargs="*", default=range(10), help="none: only print")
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

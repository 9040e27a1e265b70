"""Whether the inclusion probabilities are true: on the model's own data, and by enumeration.

    python benchmarks/posterior.py [PART ...] [--seeds 0 1 ...]

Each (part, seed) is kept as a file under --out, so a run resumes, and two can share the seeds.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from measure import Figures, run_seeded_parts

import bpfis
from bpfis.analysis import metrics
from bpfis.analysis.tables.labels import Labels
from bpfis.analysis.tables.selections import Selections, discoveries
from bpfis.data.splits import random_split
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_tables
from bpfis.inference import summary
from bpfis.inference.pair_rates import on_by_parents
from bpfis.inference.posterior import Posterior
from bpfis.model.heredity import HEREDITIES
from bpfis.planted import Planted, feature_names
from bpfis.serving.groups import membership
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.selections import inclusion
from bpfis.settings import Settings
from bpfis.studies.comparison import BY_PARENTS, judge

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracles.exact import exact_posterior
from oracles.known import known_posterior

# Where a part makes many fits, their chains are short.
SHORT: dict[str, Any] = {"sweeps": 100}
JUDGED = 100  # users, where all would take long
# Under the default priors so few pairs are on that a small sample has none to judge by.
MANY_PAIRS: dict[str, Any] = {"pi1": 0.4, "pair_rate": 0.4}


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
        f"{name} claims": len(claims),
        f"{name} false": float((~right).sum()),
    }


def calibration(seed: int) -> Figures:
    planted = plant(seed=seed)
    default = fitted(planted.ratings, planted.items, seed=seed)
    svi = fitted(planted.ratings, planted.items, seed=seed, refine=None)
    known, everyone = with_true_weights(planted, default), torch.arange(planted.story.users)
    tables: dict[str, Callable[[int], pd.DataFrame]] = {
        "default": lambda order: inclusion(default, None, order=order),
        "refine=None": lambda order: inclusion(svi, None, order=order),
        "true weights": lambda order: known.table(everyone, order),
    }
    return {
        name: judged(table(1), planted.truth(1), "feature")
        | judged(table(2), planted.truth(2), "pair")
        for name, table in tables.items()
    }


def enumeration(seed: int) -> Figures:
    """With the shared weights known. Each user's 5 gates and 10 pairs are summed over."""
    planted = plant(users=6, features=5, per_item=2.5, heavy_tails=False, seed=seed, **MANY_PAIRS)
    posterior, x = knowing(planted), item_matrix(planted)
    exact = []
    for _, rows in planted.ratings.groupby("user"):
        item, rating = (torch.tensor(rows[column].to_numpy()) for column in ("item", "rating"))
        exact.append(exact_posterior(planted.story, planted.sites, item, x[item], rating))
    features = torch.cat([one.selected for one in exact])
    pairs = torch.cat([one.set_selected[2] for one in exact])
    figures = {}
    for name, method, sweeps in (
        ("chains", summary.by_gibbs, None),
        ("1,000 sweeps", summary.by_gibbs, 1000),
        ("the guide's steps", summary.by_steps, None),
    ):
        tables = method(posterior, torch.arange(len(exact)), sweeps, 0.0).tables
        figures[name] = {
            "feature error": float((tables[1]["probability"] - features).abs().mean()),
            "pair error": float((tables[2]["probability"] - pairs).abs().mean()),
        }
    return figures


class Clicks(bpfis.Likelihood):
    feedback = "clicks"

    def distribution(self, score: torch.Tensor) -> Any:  # type: ignore[override]
        return pyro.distributions.Bernoulli(logits=score)


def own_likelihood(seed: int) -> Figures:
    """A Bernoulli that is written by hand, beside the built-in one and its chains."""
    planted = plant(users=300, features=12, per_item=3, likelihood="bernoulli", pi1=0.3, seed=seed)
    fits = {"own": {"likelihood": Clicks()}, "chains": {}, "svi": {"refine": None}}
    own, *others = (
        inclusion(fitted(planted.ratings, planted.items, seed=seed, **x), None)["probability"]
        for x in fits.values()
    )
    return {
        n: {"mean gap": (own - x).abs().mean()} for n, x in zip([*fits][1:], others, strict=True)
    }


def heredity(seed: int) -> Figures:
    """The verdict, on data as `--dataset synthetic` plants it. The truth takes turns by seed."""
    truth, sizes = list(HEREDITIES)[seed % 3], {"items": 500, "features": 16, "per_item": 4}
    planted = plant(users=200, heredity=truth, seed=seed, **sizes, pi1=0.5, pair_rate=1.0)
    split = random_split(planted.ratings, seed)
    models = {x: fitted(split.train, planted.items, heredity=x, seed=seed) for x in HEREDITIES}
    held_out = models[truth].encoding.held_out(split.held_out)
    found, shares = judge(models, held_out), on_by_parents(models[truth].posterior).nanmean(1)
    table = found.table.set_index("prior")
    figures = table["difference"].to_dict() | table["standard_error"].add_suffix(" SE").to_dict()
    figures |= {"leads": figures[truth] == 0, "named": found.best == truth}
    print(f"seed {seed}, planted {truth}: {found.verdict}", flush=True)
    figures["another named"] = found.best not in (truth, None)
    return {f"planted {truth}": figures | dict(zip(BY_PARENTS, shares.tolist(), strict=True))}


def groups(seed: int) -> Figures:
    """Four groups with sharp rates. Half the users keep 50 rows to train on, and half only 10."""
    planted = plant(users=600, rows=60, groups=4, rate_strength=0.5, seed=seed)
    ratings, few = planted.ratings, planted.ratings["user"] % 2 == 0
    held, figures = ratings.groupby("user").cumcount() >= np.where(few, 10, 50), {}
    for count, refine in ((None, "auto"), (4, "auto"), (4, None)):
        model = fitted(ratings[~held], planted.items, seed=seed, groups=count, refine=refine)
        found = {"log density, 10 rows": kind_of(model).log_density(ratings[held & few]).mean()}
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
        figures[f"{count or 'no'} groups, refine={refine}"] = found
    return figures


def triples(seed: int) -> Figures:
    """Twelve features, four on an item."""
    figures = {}
    for rule in ("strong", "weak"):
        planted = plant(
            users=JUDGED, features=12, per_item=4, order=3, heredity=rule, seed=seed, **MANY_PAIRS
        )
        model = fitted(planted.ratings, planted.items, order=3, heredity=rule, seed=seed, **SHORT)
        tables = {"AUC": inclusion(model, None, order=3)}
        tables["with true weights"] = with_true_weights(planted, model).table(model.known(None), 3)
        joined = {name: table.merge(planted.truth(3)) for name, table in tables.items()}
        figures[rule] = {n: metrics.auc(t["probability"], t["selected"]) for n, t in joined.items()}
    return figures


PARTS: dict[str, Callable[[int], Figures]] = {
    "calibration": calibration,
    "enumeration": enumeration,
    "own-likelihood": own_likelihood,
    "heredity": heredity,
    "groups": groups,
    "triples": triples,
}


if __name__ == "__main__":
    run_seeded_parts(__doc__, PARTS, "runs/posterior")

"""Whether the account of each user is true on real ratings.

    python benchmarks/tastes.py [--datasets movielens anime] [--fits NAME ...] [--seeds 0 1 2]

The judge shares nothing with the model. Each fit's tables are kept under --out, so a run resumes.
"""

import argparse
import warnings
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import lsqr

import bpfis
from bpfis.analysis.metrics import rmse
from bpfis.analysis.tables.selections import discoveries
from bpfis.data import datasets
from bpfis.data.splits import random_split

FITS: dict[str, dict[str, Any]] = {
    "default": {},
    "svi": {"refine": None},
    "embedding": {"slab": "embedding", "refine": None},
}
# A taste is evident at this many rows, this z-score, and this share of the rating scale's top.
ROWS, Z, SIZE = 20, 3.3, 0.05
# A non-taste is evident at this many rows, and a z-score below 1.
FLAT_ROWS, PAIR_ROWS = 40, 3
HEAVY_USER, RIDGE = 100, 5.0


def judged(ratings: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    """`slopes`, with which are `evident`, and which are `flat`: non-tastes, given enough rows."""
    found = slopes(ratings, items, HEAVY_USER)
    size = found["slope"].abs()
    evident = (size > Z * found["error"]) & (size > SIZE * ratings["rating"].max())
    return found.assign(evident=evident, flat=size < found["error"])


def residuals(ratings: pd.DataFrame, items: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Each row's genres; and its rating, less a ridge regression on them and on the two ids."""
    genres = items.set_index("item")["genres"].str.join("|").str.get_dummies().loc[ratings["item"]]
    ids = [
        sparse.csr_array(pd.get_dummies(ratings[role], sparse=True, dtype=float).sparse.to_coo())
        for role in ("user", "item")
    ]
    design = sparse.hstack([*ids, sparse.csr_array(genres.to_numpy(float))])
    centred = (ratings["rating"] - ratings["rating"].mean()).to_numpy()
    return genres, centred - design @ lsqr(design, centred, damp=RIDGE**0.5)[0]


def slopes(ratings: pd.DataFrame, items: pd.DataFrame, least: int) -> pd.DataFrame:
    """user, feature, slope, error: residuals regressed on genres, for users with `least` rows."""
    (genres, residual), found = residuals(ratings, items), []
    for user, rows in ratings.reset_index().groupby("user").indices.items():
        mine = genres.iloc[rows]
        mine = mine.loc[:, mine.sum() >= ROWS]
        if len(rows) < least or mine.empty:
            continue
        x = np.column_stack([mine, np.ones(len(rows))])
        inverse = np.linalg.pinv(x.T @ x)
        slope = inverse @ x.T @ residual[rows]
        variance = ((residual[rows] - x @ slope) ** 2).sum() / (len(rows) - x.shape[1])
        error = np.sqrt(variance * inverse.diagonal())
        found += [(user, *cell) for cell in zip(mine, slope, error, strict=False)]
    return pd.DataFrame(found, columns=["user", "feature", "slope", "error"])


def pair_slopes(ratings: pd.DataFrame, items: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """For some users' pairs: the slope of their residuals in the pair, beside its two features.

    A pair is left out unless the user has `PAIR_ROWS` of it, and rows that part it from those two.
    """
    residual, rows_of = residuals(ratings, items)[1], ratings.reset_index().groupby("user").indices
    described = items.set_index("item").drop(columns="title", errors="ignore")
    holders, found = {}, []
    for column in described:
        for value, those in (
            described[column].explode().dropna().reset_index().groupby(column)["item"]
        ):
            holders[f"{column}={value}"] = holders[str(value)] = those
    for user, *names in pairs[["user", "feature_a", "feature_b"]].itertuples(index=False):
        rows = rows_of.get(user, [])
        a, b = (
            ratings["item"].iloc[rows].isin(holders[name.split(" / ")[0]]).to_numpy()
            for name in names
        )
        x = np.column_stack([a & b, a, b, np.ones(len(rows))])
        if (a & b).sum() >= PAIR_ROWS and np.linalg.matrix_rank(x) > np.linalg.matrix_rank(
            x[:, 1:]
        ):
            found.append((user, *names, np.linalg.lstsq(x, residual[rows], rcond=None)[0][0]))
    return pd.DataFrame(found, columns=["user", "feature_a", "feature_b", "slope"])


def fitted(path: Path, data: datasets.Dataset, seed: int, settings: dict[str, Any]) -> pd.DataFrame:
    """Every seed has the same split, so that tables differ by the fit alone."""
    if not path.exists():
        split = random_split(data.interactions, 0)
        model = bpfis.Recommender(progress=False, seed=seed, **settings)
        model.fit(
            split.train, data.features(split.held_out)[0], validation=split.validation, context=[]
        )
        table = model.inclusion()
        claims = discoveries(table, 0.1)[["user", "feature"]].assign(discovered=1.0)
        table = table.merge(claims, how="left").query(f"rows >= {ROWS}")
        pairs, epsilon = model.pair_inclusion(), model.inclusion(model.users[0]).attrs["epsilon"]
        sure = pairs[pairs["probability"] > 0.9]
        table.attrs = {
            "test RMSE": rmse(model.predict(split.test)["mean"], split.test["rating"]),
            "epochs": len(model.curves),
            "sweeps": model.settings["sweeps"] or 0,
            "pairs above 0.5": int((pairs["probability"] > 0.5).sum()),
            "pairs above 0.9": len(sure),
            "of those, negligible": int((sure["effect"].abs() < epsilon).sum()),
            "pairs discovered": len(discoveries(pairs, 0.1)),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(path)
    return pd.read_parquet(path)


def figures(tables: list[pd.DataFrame], tastes: pd.DataFrame) -> dict[str, float]:
    """A taste is found if the table gives it the judge's sign, and is sure enough of it."""
    found = pd.DataFrame([table.attrs for table in tables]).mean().to_dict()
    cells = pd.concat(tastes.merge(table, how="left") for table in tables)
    flat, cells = cells[cells["flat"] & (cells["rows"] >= FLAT_ROWS)], cells[cells["evident"]]
    found["non-tastes above 0.5"] = (flat["probability"] > 0.5).mean()
    sure = {name: cells[name] > 0.5 for name in ("probability", "matters", "discovered")}
    for name, claimed in sure.items():
        found[f"tastes, by {name}"] = (claimed & (cells["effect"] * cells["slope"] > 0)).mean()
    found["not converged"] = 1 - pd.concat(tables)["converged"].mean()
    moves = [(a["probability"] - b["probability"]).abs() for a, b in combinations(tables, 2)]
    if moves:
        found |= {
            "largest move": pd.concat(moves).max(),
            "moves of 0.35": (pd.concat(moves) > 0.35).mean(),
            "moves of 0.1": (pd.concat(moves) > 0.1).mean(),
            "mcse": (pd.concat(tables)["mcse"] ** 2).mean() ** 0.5,
            "the error that seeds show": (pd.concat(moves) ** 2 / 2).mean() ** 0.5,
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--datasets", nargs="+", default=["movielens"])
    parser.add_argument("--fits", nargs="+", choices=FITS, default=["default"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/tastes"))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The sampler's chains disagree")
    for dataset in options.datasets:
        data, rows = datasets.load(dataset), {}
        tastes = judged(random_split(data.interactions, 0).train, data.items)
        chains = None
        for name in options.fits:
            paths = {
                seed: options.out / f"{dataset}-{name}-{seed}.parquet" for seed in options.seeds
            }
            tables = [fitted(path, data, seed, FITS[name]) for seed, path in paths.items()]
            rows[name], both = figures(tables, tastes), pd.concat(tables, ignore_index=True)
            chains = both["probability"] if name == "default" else chains
            if name == "svi" and chains is not None:
                rows[name]["correlation with the chains"] = both["probability"].corr(chains)
        print(f"{dataset}: {tastes['evident'].sum()} evident tastes")
        print(pd.DataFrame(rows).round(4).to_string(), flush=True)


if __name__ == "__main__":
    main()

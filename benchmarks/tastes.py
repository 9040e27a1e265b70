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
HEAVY_USER, RIDGE = 100, 5.0


def evident(ratings: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    found = slopes(ratings, items, HEAVY_USER)
    size = found["slope"].abs()
    return found[(size > Z * found["error"]) & (size > SIZE * ratings["rating"].max())]


def slopes(ratings: pd.DataFrame, items: pd.DataFrame, least: int) -> pd.DataFrame:
    """user, feature, slope, error: residuals regressed on genres, for users with `least` rows."""
    genres = items.set_index("item")["genres"].str.join("|").str.get_dummies().loc[ratings["item"]]
    ids = [
        sparse.csr_array(pd.get_dummies(ratings[role], sparse=True, dtype=float).sparse.to_coo())
        for role in ("user", "item")
    ]
    design = sparse.hstack([*ids, sparse.csr_array(genres.to_numpy(float))])
    centred = (ratings["rating"] - ratings["rating"].mean()).to_numpy()
    residual = centred - design @ lsqr(design, centred, damp=RIDGE**0.5)[0]
    found = []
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
        table.attrs = {"rmse": rmse(model.predict(split.test)["mean"], split.test["rating"])}
        path.parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(path)
    return pd.read_parquet(path)


def figures(tables: list[pd.DataFrame], tastes: pd.DataFrame) -> dict[str, float]:
    """A taste is found if the table gives it the judge's sign, and is sure enough of it."""
    found = {"test RMSE": float(np.mean([table.attrs["rmse"] for table in tables]))}
    cells = pd.concat(tastes.merge(table, how="left") for table in tables)
    sure = {name: cells[name] > 0.5 for name in ("probability", "matters", "discovered")}
    for name, claimed in sure.items():
        right = (
            (claimed & (cells["effect"] * cells["slope"] > 0)).groupby(cells["slope"] > 0).mean()
        )
        found |= {f"likes, by {name}": right[True], f"dislikes, by {name}": right[False]}
    found["not converged"] = 1 - pd.concat(tables)["converged"].mean()
    moves = [(a["probability"] - b["probability"]).abs() for a, b in combinations(tables, 2)]
    if moves:
        found |= {
            "largest move": pd.concat(moves).max(),
            "moves of 0.5": (pd.concat(moves) > 0.5).mean(),
            "moves of 0.3": (pd.concat(moves) > 0.3).mean(),
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--datasets", nargs="+", default=["movielens"])
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/tastes"))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The sampler's chains disagree")
    for dataset in options.datasets:
        data, rows = datasets.load(dataset), {}
        tastes = evident(random_split(data.interactions, 0).train, data.items)
        for name in options.fits:
            paths = {
                seed: options.out / f"{dataset}-{name}-{seed}.parquet" for seed in options.seeds
            }
            rows[name] = figures(
                [fitted(path, data, seed, FITS[name]) for seed, path in paths.items()], tastes
            )
        likes = int((tastes["slope"] > 0).sum())
        print(f"{dataset}: {likes} evident likes, {len(tastes) - likes} dislikes")
        print(pd.DataFrame(rows).round(4).to_string(), flush=True)


if __name__ == "__main__":
    main()

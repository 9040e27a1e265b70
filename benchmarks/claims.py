"""Whether discoveries are true on data that the model did not draw. All fits are the default,
but for those of the parts that end in -svi, which have no chains.

    python benchmarks/claims.py [PART ...] [--seeds 0 1 ...]

Each (part, seed) is kept as a file under --out, so a run resumes, and two can share the seeds.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measure import Figures, run_seeded_parts
from tastes import pair_slopes, slopes

import bpfis
from bpfis.analysis.metrics import expected_calibration_error, rmse
from bpfis.data import datasets

ENOUGH_ROWS = 20


def fitted(
    rows: pd.DataFrame, items: pd.DataFrame | None, seed: int, **settings: Any
) -> bpfis.Recommender:
    return bpfis.Recommender(seed=seed, progress=False, **settings).fit(rows, items, context=[])


def dealt(
    random: np.random.Generator, users: int, items: int, each: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """Rows in which each user has so many items; and the sum of each row's two biases."""
    user, item = (
        np.arange(users).repeat(each),
        random.random((users, items)).argsort()[:, :each].ravel(),
    )
    biases = random.normal(0, 0.5, users)[user] + random.normal(0, 0.5, items)[item]
    return pd.DataFrame({"user": user, "item": item}), biases


def claimed(model: bpfis.Recommender) -> dict[str, float]:
    return {"features": len(model.discoveries()), "pairs": len(model.discoveries(order=2))}


def other_tastes(seed: int) -> Figures:
    """Tastes that the slab does not assume, among 300 users with 100 rows and 12 features."""
    random, shape, figures = np.random.default_rng(seed), (300, 12), {}
    names, has = np.array([f"f{n:02}" for n in range(12)]), random.random((600, 12)) < 0.25
    items = pd.DataFrame({"item": range(600), "features": [list(names[x]) for x in has]})
    rows, biases = dealt(random, 300, 600, 100)
    sign = random.choice([-1, 1], shape)
    for name, (share, size) in {
        "heavy tails": (0.2, 0.4 * random.standard_t(2, shape)),
        "none near zero": (0.2, sign * random.uniform(0.6, 0.9, shape)),
        "0.9 stars": (0.25, sign * 0.9),
        "no tastes": (0.0, sign),
    }.items():
        taste = size * (random.random(shape) < share)
        rating = (
            biases
            + (taste[rows["user"]] * has[rows["item"]]).sum(1)
            + random.normal(size=len(rows))
        )
        rating = (3.3 + rating).round().clip(1, 5) if "stars" in name else rating
        model = fitted(rows.assign(rating=rating), items, seed)
        claims = model.discoveries()
        true = taste[claims["user"], np.searchsorted(names, claims["feature"])]
        right = true * np.sign(claims["effect"]) > claims.attrs["epsilon"]
        figures[name] = claimed(model) | {"false features": float((~right).sum())}
    return figures


def implicit_tastes(seed: int) -> Figures:
    """400 users choose 50 of 2,000 items. Of their cells, a share has a Normal(0, 0.8) taste."""
    random, shape, figures = np.random.default_rng(seed), (400, 12), {}
    names, has = np.array([f"f{n:02}" for n in range(12)]), random.random((2000, 12)) < 0.2
    items = pd.DataFrame({"item": range(2000), "features": [list(names[x]) for x in has]})
    for share in (0.3, 0.0):
        taste = random.normal(0, 0.8, shape) * (random.random(shape) < share)
        scores = taste @ has.T + random.normal(size=2000) + random.gumbel(size=(400, 2000))
        chosen = np.argsort(-scores)[:, :50]
        rows = pd.DataFrame({"user": np.arange(400).repeat(50), "item": chosen.ravel()})
        model = fitted(rows, items, seed)
        table, claims = model.inclusion(), model.discoveries()
        cells, true = (taste[x["user"], names.searchsorted(x["feature"])] for x in (table, claims))
        figures[f"a share of {share}"] = claimed(model) | {
            "false features": (true * np.sign(claims["effect"]) <= claims.attrs["epsilon"]).sum(),
            "rate": model.rates()["rate"].mean(),
            "ECE": expected_calibration_error(table["probability"], cells != 0),
        }
    return figures


def sparse_reviews(seed: int, **settings: Any) -> Figures:
    """3,000 users, 11 ratings each, no tastes. Five of 60 categories get 1 or 5 at random."""
    random = np.random.default_rng(seed)
    rows, biases = dealt(random, 3000, 1200, 11)
    category = random.integers(60, size=1200)
    items = pd.DataFrame({"item": range(1200), "category": [f"kind {n}" for n in category]})
    rating = (4.1 + 0.8 * biases + random.normal(0, 0.7, len(rows))).round().clip(1, 5)
    polarised = np.where(random.random(len(rows)) < 0.3, 1, 5)
    rating = np.where(category[rows["item"]] < 5, polarised, rating)
    return {"polarised": claimed(fitted(rows.assign(rating=rating), items, seed, **settings))}


def alike(seed: int) -> Figures:
    """MovieLens, with a column that repeats Horror, and with a language that films nearly share."""
    data, random, figures = datasets.load("movielens"), np.random.default_rng(seed), {}
    films = data.items[["item", "genres", "decade"]]
    for name, columns in {
        "as it is": {},
        "a copy; all English": {
            "scary": films["genres"].map(lambda x: "Horror" in x),
            "language": "English",
        },
        "95% English": {"english": random.random(len(films)) < 0.95},
    }.items():
        found = fitted(data.interactions, films.assign(**columns), seed).discoveries()["feature"]
        figures[name] = {
            word: found.str.contains(word, case=False).sum() for word in ("horror", "english")
        }
    return figures


def shuffled(seed: int, **settings: Any) -> Figures:
    """MovieLens, with each film's features dealt to another."""
    data = datasets.load("movielens")
    films = data.items[["genres", "decade"]].sample(frac=1, random_state=seed)
    return {
        "shuffled": claimed(
            fitted(data.interactions, films.assign(item=data.items["item"].array), seed, **settings)
        )
    }


def noise_columns(seed: int) -> Figures:
    """Held-out RMSE from 2,400 ratings: with no features, a genre, and 8 random columns too."""
    random, (rows, biases) = (
        np.random.default_rng(seed),
        dealt(np.random.default_rng(seed + 100), 100, 120, 30),
    )
    genre, taste = random.integers(4, size=120), random.normal(0, 0.35, (100, 4))
    rating = (
        3.4 + biases + taste[rows["user"], genre[rows["item"]]] + random.normal(0, 0.45, len(rows))
    )
    rows, held = rows.assign(rating=rating.round().clip(1, 5)), np.arange(len(rows)) % 5 == 0
    items = pd.DataFrame({"item": range(120), "genre": [f"genre {n}" for n in genre]})
    noise = {f"n{n}": random.choice(list("abcde"), 120) for n in range(8)}
    tables = {"none": None, "genre": items, "with noise": items.assign(**noise)}
    errors = {
        name: rmse(
            fitted(rows[~held], table, seed).predict(rows[held])["mean"], rows["rating"][held]
        )
        for name, table in tables.items()
    }
    return {"RMSE": errors}


def camera(seed: int) -> Figures:
    """The camera study as clicks: `total` beside a regression of each respondent's own scores."""
    rows = pd.read_csv(Path(os.environ["BPFIS_DATA"], "camera", "choices.csv"))
    attributes = ["brand", "pixels", "zoom", "video", "swivel", "wifi", "price"]
    rows["item"] = rows.groupby(attributes, dropna=False).ngroup()
    items = rows[["item", *attributes]].drop_duplicates().sort_values("item")
    clicks = rows[["respondent", "item", "chosen"]].set_axis(["user", "item", "click"], axis=1)
    model = fitted(clicks, items, seed)
    x = pd.get_dummies(items[attributes], dummy_na=True, dtype=float)
    root = np.sqrt(rows["item"].value_counts().sort_index().to_numpy())[:, None]
    scores, table = model.scores(model.users, items["item"]).T, model.inclusion()
    found = pd.DataFrame(
        np.linalg.lstsq(root * x.to_numpy(), root * scores, rcond=None)[0].T, columns=x.columns
    )
    totals = table.pivot(index="user", columns="feature", values="total").loc[model.users]
    return {
        name: {
            "mean total": totals[name].mean(),
            "mean slope": found[name].mean(),
            "totals below 0": (totals[name] < 0).mean(),
            "slopes below 0": (found[name] < 0).mean(),
            "correlation": np.corrcoef(totals[name], found[name])[0, 1],
        }
        for name in ("wifi", "price")
    }


def copies(seed: int, **settings: Any) -> Figures:
    """MovieLens with a shuffled copy of each genre, and tastes planted in the real ratings.

    Each of six copies is worth half a star up to a sixth of the users, and down to another sixth.
    Each of three pairs of real genres is worth a star, up or down, to a tenth of the users. Other
    pairs may hold real tastes, so only claims on those three can be judged.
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
    pairs = (("Comedy", "Romance"), ("Action", "Sci-Fi"), ("Crime", "Drama"))
    for a, b in pairs:
        add(frozenset([a, b]), real[a] & real[b], 10, 1.0)
    model, figures = fitted(ratings, items, seed, **settings), {}
    gated = has.columns.intersection(model.features.query("gated")["feature"])

    def judged(table: pd.DataFrame) -> pd.DataFrame:
        sets = list(map(frozenset, table.filter(like="feature").to_numpy()))
        table = table.assign(
            true=[planted.get(cell, 0) for cell in zip(table["user"], sets, strict=True)]
        )
        return table.loc[[len(one) == 1 or one in map(frozenset, pairs) for one in sets]]

    for name, asked in {"copies": {"features": gated}, "pairs": {"order": 2}}.items():
        table, claims = judged(model.inclusion(**asked)), judged(model.discoveries(**asked))
        right = claims["true"] * claims["effect"] > 0
        figures[name] = {
            "discoveries": len(claims),
            "not planted": float((~right).sum()),
            "planted with 20 rows": float(
                ((table["true"] != 0) & (table["rows"] >= ENOUGH_ROWS)).sum()
            ),
            "found": float((right & (claims["rows"] >= ENOUGH_ROWS)).sum()),
        }
    return figures


def halves(dataset: str, seed: int, **settings: Any) -> Figures:
    """Do the claims on half of each user's ratings keep their sign in the other half?

    The judges are the regressions of `tastes.py`.
    """
    data = datasets.load(dataset)
    ratings = data.interactions.sample(frac=1, random_state=seed).reset_index(drop=True)
    first = ratings.groupby("user").cumcount() % 2 == 0
    items = data.features()[0]
    model, other = fitted(ratings[first], items, seed, **settings), ratings[~first]
    likely = model.pair_inclusion().query("probability > 0.5")
    judged = {"features": model.discoveries().merge(slopes(other, items, least=0))}
    of_pairs = pair_slopes(other, items, likely)
    judged |= {
        "pairs above 0.5": likely.merge(of_pairs),
        "pairs": model.discoveries(order=2).merge(of_pairs),
    }
    return {
        name: {"judged": len(both), "same sign": (both["effect"] * both["slope"] > 0).sum()}
        for name, both in judged.items()
    }


PARTS: dict[str, Callable[[int], Figures]] = {
    "other-tastes": other_tastes,
    "implicit-tastes": implicit_tastes,
    "sparse-reviews": sparse_reviews,
    "alike": alike,
    "shuffled": shuffled,
    "noise-columns": noise_columns,
    "camera": camera,
    "copies": copies,
    "halves": partial(halves, "movielens"),
    "anime-halves": partial(halves, "anime"),
}
PARTS |= {
    f"{name}-svi": partial(PARTS[name], refine=None)  # type: ignore[call-arg]
    for name in ("sparse-reviews", "shuffled", "copies", "halves")
}

if __name__ == "__main__":
    run_seeded_parts(__doc__, PARTS, "runs/claims")

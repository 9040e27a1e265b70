"""Running a service: updates, similar items, the time of one request, and what is handed off.

    python benchmarks/daily.py [PART ...] [--seeds 0 1 2]

Times are ratios within one run, so run it with nothing else on the machine.
"""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from scipy import sparse
from speed import timed

import bpfis
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.analysis.metrics import rmse
from bpfis.data import datasets
from bpfis.data.splits import PROTOCOLS, Split

DAYS, NEIGHBOURS, NICHE = 10, 10, (3, 10)
Figures = dict[str, dict[str, float]]  # row: column: value


def model_for(seed: int) -> bpfis.Recommender:
    return bpfis.Recommender(progress=False, seed=seed)


def updates(seed: int, rated: bool) -> Figures:
    """MovieLens by time. The ninth tenth of the rows arrives in ten parts, and the last is tested.

    Few users come back, so one row in ten of the ninth tenth is held out too, as a second test.
    """
    data = datasets.load("movielens")
    split = PROTOCOLS["time"]((data if rated else data.implicit()).interactions, seed)
    items, later = data.features(split.held_out)[0], split.validation.sort_values("timestamp")
    among = later.sample(frac=0.1, random_state=seed)
    later, nothing = later.drop(among.index), later[:0]
    known = pd.concat([split.train, later])

    def judged(model: bpfis.Recommender) -> dict[str, float]:
        found = {}
        for name, test in {"future": split.test, "among": among}.items():
            if rated:
                found[f"RMSE {name}"] = rmse(model.predict(test)["mean"], test["rating"])
                test = test[test["rating"] >= 4]
            scorer = partial(model.scores, rank_by="auto")
            ranks = rank_held_out(scorer, Split(known, nothing, test), items["item"])
            found[f"NDCG@10 {name}"] = ranking_metrics(ranks)["full_ndcg@10"]
        return found

    first = model_for(seed).fit(split.train, items)
    seconds, refit = timed(model_for(seed).fit, known, items)
    model, days = copy(first), np.array_split(np.arange(len(later)), DAYS)
    times = [timed(model.update, later.iloc[day])[0] for day in days]
    return {
        "not updated": judged(first),
        "updated": judged(model) | {"time": statistics.mean(times) / seconds},
        "refitted": judged(refit) | {"time": 1.0},
    }


def neighbours(seed: int) -> Figures:
    """A fifth of Last.fm's users are held out, and each of their artists is a query.

    Precision is the share of its ten neighbours that the same user listens to. ALS's setting is
    chosen in the same way on another fifth, which no system trains on.
    """
    from implicit.cpu.als import AlternatingLeastSquares

    data = datasets.load("lastfm")
    rows, users = data.interactions, data.interactions["user"].unique()
    part = rows["user"].map(
        pd.Series(np.random.default_rng(seed).permutation(len(users)) % 5, users)
    )
    train, validation, test = rows[part > 1], rows[part == 1], rows[part == 0]
    items = data.features(rows[part <= 1])[0]
    problem = peers.Problem(train, validation, items, None)
    artists, listeners = problem.item_ids, problem.matrix().getnnz(0)
    asked = np.flatnonzero(listeners)
    niche = (listeners >= NICHE[0]) & (listeners <= NICHE[1])

    def judged(found: np.ndarray, held: pd.DataFrame) -> dict[str, float]:
        """found: (artists, neighbours)"""
        user, item = pd.factorize(held["user"])[0], artists.get_indexer(held["item"])
        has = sparse.csr_array((np.ones(len(item)), (user, item)), (user.max() + 1, len(artists)))
        user, item = user[listeners[item] > 0], item[listeners[item] > 0]
        hits = has.toarray()[user[:, None], found[item]].mean(1)
        return {
            "precision": hits.mean(),
            "precision, niche": hits[niche[item]].mean(),
            "listeners of niche's neighbours": np.median(listeners[found[niche]]),
        }

    def als(confidence: float, penalty: float) -> np.ndarray:
        peer = AlternatingLeastSquares(peers.FACTORS, penalty, confidence, random_state=seed)
        peer.fit(problem.matrix(), show_progress=False)
        found = np.zeros((len(artists), NEIGHBOURS), int)
        for query, row in zip(asked, peer.similar_items(asked, NEIGHBOURS + 1)[0], strict=True):
            found[query] = row[row != query][:NEIGHBOURS]
        return found

    table = model_for(seed).fit(train, items).similar_items(artists[asked], NEIGHBOURS)
    ours = np.zeros((len(artists), NEIGHBOURS), int)
    ours[asked] = artists.get_indexer(table["neighbour"]).reshape(len(asked), NEIGHBOURS)
    tried = (als(**setting) for setting in peers.IALS_GRID)
    theirs = max(tried, key=lambda found: judged(found, validation)["precision"])
    return {"bpfis": judged(ours, test), "ALS": judged(theirs, test)}


def _saved(seed: int, folder: Path) -> Iterator[tuple[str, Path, Path]]:
    for name in ("lastfm", "movielens"):
        data = datasets.load(name)
        weight = "plays" if name == "lastfm" else None
        model = model_for(seed).fit(data.interactions, *data.features(), weight=weight)
        model.save(folder / "full")
        model.save(folder / "serving", serving=True)
        yield name, folder / "full", folder / "serving"


def serving(seed: int) -> Figures:
    """Requests for 300 different users, from a model that has just been loaded."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, full, bare in _saved(seed, Path(folder)):
            model = bpfis.load(full)
            users = np.random.default_rng(seed).permutation(model.users)[:300].tolist()
            times = [1e3 * timed(model.recommend, user, reasons=True)[0] for user in users]
            exact, served = (one.recommend(users) for one in (model, bpfis.load(bare)))
            figures[name] = {
                "first ms": times[0],
                "median ms": statistics.median(times),
                "99th percentile ms": float(np.quantile(times[1:], 0.99)),
                "top 10 kept for serving": len(exact.merge(served, on=["user", "item"]))
                / len(exact),
            } | model.vectors()[0].attrs
    return figures


PARTS: dict[str, Callable[[int], Figures]] = {
    "implicit-updates": partial(updates, rated=False),
    "rating-updates": partial(updates, rated=True),
    "neighbours": neighbours,
    "serving": serving,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()!r}")
    warnings.filterwarnings("ignore", "Fitted by SVI")
    for part in options.parts or PARTS:
        runs = [pd.DataFrame(PARTS[part](seed)).T for seed in options.seeds]
        means = pd.concat(runs).groupby(level=0, sort=False).mean()
        print(f"{part}: means over {len(runs)} seeds\n{means.round(4).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()

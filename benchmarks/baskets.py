"""Next baskets on the grocery log, and what a context adds there. It needs the `grocery` extra.

python benchmarks/baskets.py [next] [untimed] [size] [shuffled] [planted] [later] [--seeds 0 1 2]
"""

import argparse
import resource
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import peers
from scipy import sparse
from tuning import best_of

import bpfis
from bpfis.analysis.baselines import own_frequency
from bpfis.analysis.evaluation import as_table, summarize
from bpfis.analysis.evaluation.occasions import rank_next_occasion
from bpfis.analysis.metrics import Scorer
from bpfis.data import datasets
from bpfis.data.splits import Split, next_occasion


def _weighted(problem: peers.Problem, weight: Any) -> sparse.csr_matrix:
    train = problem.train
    at = problem.user_positions(train["user"]), problem.item_ids.get_indexer(train["item"])
    return sparse.csr_matrix((weight, at), problem.matrix().shape, np.float32)


def _scorer(problem: peers.Problem, rows: Callable[[np.ndarray], np.ndarray]) -> Scorer:
    def score(users: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
        return rows(problem.user_positions(users))[:, problem.item_ids.get_indexer(items)]

    return score


def _later_baskets(train: pd.DataFrame) -> np.ndarray:
    return train.groupby("user")["timestamp"].rank("dense", ascending=False).to_numpy() - 1


def recent_frequency(problem: peers.Problem, seed: int, half_life: float) -> Scorer:
    """A basket's weight halves with every so many later ones. Popularity breaks ties."""
    own = _weighted(problem, 0.5 ** (_later_baskets(problem.train) / half_life))
    share = 1e-4 * np.asarray(problem.matrix().mean(0))
    return _scorer(problem, lambda users: own[users].toarray() + share)


def tifu_knn(
    problem: peers.Problem, seed: int, within: float, between: float, neighbours: int, own: float
) -> Scorer:
    """Hu, He, Gao and Zhang (2020): baskets fade within seven groups, and so do the groups."""
    train, later = problem.train, _later_baskets(problem.train)
    baskets = train.groupby("user")["timestamp"].transform("nunique").to_numpy()
    groups = np.minimum(baskets, 7)
    group = later * groups // baskets
    inside = later - np.ceil(group * baskets / groups)
    x = _weighted(problem, within**inside * between**group / baskets)
    products = (x @ x.T).toarray()
    distances = np.diag(products)[None] - 2 * products + np.diag(np.full(len(products), np.inf))
    neighbours = min(neighbours, len(products) - 2)
    nearest = np.argpartition(distances, neighbours)[:, :neighbours]
    starts = np.arange(len(nearest) + 1) * neighbours
    means = sparse.csr_matrix(
        (np.full(nearest.size, (1 - own) / neighbours, "f4"), nearest.ravel(), starts),
        products.shape,
    )
    return _scorer(problem, lambda users: own * x[users].toarray() + (means[users] @ x).toarray())


# Each is tuned for the metric on which it is a rival.
PEERS = {
    "own frequency": (lambda problem, seed: own_frequency(problem.train), [{}], "full"),
    "recent frequency": (recent_frequency, peers.grid(half_life=(5, 10, 20, 40, 80)), "full"),
    "TIFU-KNN": (
        tifu_knn,
        peers.grid(
            within=(0.9, 1), between=(0.6, 0.8), neighbours=(100, 300), own=(0.2, 0.35, 0.5, 0.7)
        ),
        "full",
    ),
    "EASE": (peers.ease, peers.grid(penalty=(400, 1600, 6400)), "new"),
}


def figures(ranks: pd.DataFrame) -> dict[str, float]:
    table = summarize({"one": [ranks]})
    return dict(zip(table["metric"].str.partition("_")[0], table["mean"].round(4), strict=True))


def fitted(train: pd.DataFrame, items: pd.DataFrame, seed: int, **reading: Any) -> Any:
    return bpfis.Recommender(seed=seed, progress=False).fit(train, items, **reading)


def next_basket(data: datasets.Dataset, split: Split, seeds: list[int]) -> None:
    """Peers are tuned on each household's basket before the last. None of them has a seed."""
    inner, items, results = next_occasion(split.train), data.items["item"], {}
    tuning, whole = (peers.Problem(x.train, x.validation, data.items, None) for x in (inner, split))
    for name, (fit, grid, metric) in PEERS.items():

        def worth(setting: dict, fit: Any = fit, metric: str = metric) -> float:
            return figures(rank_next_occasion(fit(tuning, 0, **setting), inner, items))[metric]

        best = best_of(grid, worth)
        results[name] = [rank_next_occasion(fit(whole, 0, **best), split, items)] * len(seeds)
        print(name, best, figures(results[name][0]), flush=True)
    for seed in seeds:
        model = fitted(split.train, data.items, seed)
        ranks = rank_next_occasion(
            lambda *ids, m=model: m.scores(*ids, rank_by="auto"), split, items
        )
        results.setdefault("bpfis", []).append(ranks)
        print("bpfis", seed, figures(ranks), flush=True)
    print(as_table(summarize(results, "bpfis")).to_string())


def untimed(data: datasets.Dataset, split: Split, seeds: list[int]) -> None:
    """Beside the user's own frequency, with times and without. Categories repeat as apps do."""
    category = data.items.set_index("item")["category"].astype(str)
    by_category = data.interactions.assign(item=data.interactions["item"].map(category))
    logs = {"products": split, "categories": next_occasion(by_category.dropna().drop_duplicates())}
    for name, one in logs.items():
        items = pd.concat([one.train, one.test])[["item"]].drop_duplicates()
        count = rank_next_occasion(own_frequency(one.train), one, items["item"])
        results = {"own frequency": [count] * len(seeds)}
        for label, columns in (("with times", ["timestamp"]), ("without", [])):
            models = (fitted(one.train[["user", "item", *columns]], items, seed) for seed in seeds)
            results[label] = [
                rank_next_occasion(partial(x.scores, rank_by="auto"), one, items["item"])
                for x in models
            ]
        print(name, as_table(summarize(results, "own frequency")).to_string(), flush=True)


def size(data: datasets.Dataset, split: Split, seeds: list[int]) -> None:
    """Run it alone, for the peak to be the fit's."""
    rows, seconds = data.interactions, []
    fitted(rows[:20_000], data.items, 0)  # so that compiling is not timed
    for part in (rows[rows["user"] % 10 == 0], rows):
        start = time.perf_counter()
        fitted(part, data.items[data.items["item"].isin(part["item"])], 0)
        seconds.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{len(part):,} rows: {seconds[-1]:.0f} s, {peak:.2f} GB", flush=True)
    print(f"ratio {seconds[1] / seconds[0]:.1f}")


def _households(data: datasets.Dataset, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A quarter of them, with each row's weekend; and their items."""
    rows = data.interactions[data.interactions["user"] % 4 == seed % 4].reset_index(drop=True)
    weekend = pd.to_datetime(rows["timestamp"], unit="s").dt.day_of_week >= 5
    return rows.assign(weekend=weekend), data.items[data.items["item"].isin(rows["item"])]


def shuffled(data: datasets.Dataset, split: Split, seeds: list[int]) -> None:
    """NDCG@10 with no context, with the weekend, and with it dealt to other baskets."""
    for seed in seeds:
        rows, items = _households(data, seed)
        basket = rows.groupby(["user", "timestamp"]).ngroup()
        dealt = np.random.default_rng(seed).permutation(rows["weekend"].groupby(basket).first())
        for name, table in {
            "none": rows,
            "real": rows,
            "shuffled": rows.assign(weekend=dealt[basket]),
        }.items():
            parts, context = next_occasion(table), ["weekend"] * (name != "none")
            model = fitted(parts.train, items, seed, context=context)
            days = parts.test.groupby("user")[["weekend"]].first()

            def scorer(
                users: Any, among: Any, model: Any = model, days: Any = days[context]
            ) -> Any:
                return model.scores(
                    users, among, context=days.loc[users] if days.size else None, rank_by="auto"
                )

            print(seed, name, figures(rank_next_occasion(scorer, parts, items["item"])), flush=True)


def _of_weekend(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["feature_b"] == "weekend"]


def planted(data: datasets.Dataset, split: Split, seeds: list[int]) -> None:
    """Real rows, whose weekend is drawn anew: at odds e^±1.5 times as high in the planted cells.

    Those are a tenth of the households, in each of the five commonest categories.
    """
    for seed in seeds:
        (rows, items), random = _households(data, seed), np.random.default_rng(seed)
        cells = rows[["user"]].assign(
            feature_a=rows["item"].map(items.set_index("item")["category"])
        )
        truth = cells[cells["feature_a"].isin(cells["feature_a"].value_counts().index[:5])]
        truth = truth.drop_duplicates().sample(frac=0.1, random_state=seed)
        truth["planted"] = random.choice([-1.5, 1.5], len(truth))
        odds = np.exp(cells.merge(truth, how="left")["planted"].fillna(0)) / 2
        rows["weekend"] = random.random(len(rows)) < odds / (1 + odds)
        model = fitted(rows, items, seed, context=["weekend"])
        claims = _of_weekend(model.discoveries(order=2)).merge(truth, how="left")
        true = claims[claims["planted"] * claims["effect"] > 0]
        seen = _of_weekend(model.pair_inclusion()).merge(truth).query("rows >= 20")
        found, false = len(seen.merge(true[["user", "feature_a"]])), len(claims) - len(true)
        print(f"{seed}: found {found} of {len(seen)}; {false} of {len(claims)} false", flush=True)


def later(data: datasets.Dataset, split: Split, seeds: list[int]) -> None:
    """Discoveries in the first half of the year, and their sign in the second half's rows."""
    for seed in seeds:
        rows, items = _households(data, seed)
        early = rows["timestamp"] < rows["timestamp"].median()
        model = fitted(rows[early], items, seed, context=["weekend"])
        rest, gaps = rows[~early].merge(items), []
        column = model.features.set_index("label")["column"].groupby(level=0).first()
        claims = _of_weekend(model.discoveries(order=2))
        for claim in claims.itertuples():
            has = rest[column[claim.feature_a]] == claim.feature_a.partition(" / ")[0]
            own, usual = (
                x.groupby(rest["weekend"]).mean().reindex([False, True]).diff().iloc[1]
                for x in (has[rest["user"] == claim.user], has)
            )
            gaps.append(np.sign(claim.effect) * (own - usual))
        agree, judged = (np.array(gaps) > 0).sum(), np.isfinite(gaps).sum()
        print(f"{seed}: {len(claims)} discoveries; {agree} of {judged} agree", flush=True)


PARTS = {
    "next": next_basket,
    "untimed": untimed,
    "size": size,
    "shuffled": shuffled,
    "planted": planted,
    "later": later,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    grocery = datasets.load("grocery")
    for name in options.parts:
        PARTS[name](grocery, next_occasion(grocery.interactions), options.seeds)

"""The paper's own method on Last.fm, beside an FM and an NFM that are trained in the same way.

    python benchmarks/paper.py [--seeds 0 1 2] [--models bp-fm fm] [--part validation] [--friends]

Each user's held-out artist is ranked among 99 that they have not listened to.
"""

import argparse

import accuracy
import numpy as np
import pandas as pd

import bpfis
from bpfis.data.splits import Split

MODELS, NEGATIVES = ["fm", "bp-fm", "nfm", "bp-nfm"], 99


def candidates(split: Split, part: str, items: np.ndarray, seed: int) -> dict[int, np.ndarray]:
    """By user: the held-out item, and then the negatives."""
    random, held = np.random.default_rng(seed), getattr(split, part)
    had = pd.concat([split.train, split.validation, split.test]).groupby("user")["item"].unique()
    return {
        user: np.append(item, random.choice(items[~np.isin(items, had[user])], NEGATIVES, False))
        for user, item in zip(held["user"], held["item"], strict=True)
    }


def figures(scores: list[np.ndarray]) -> dict[str, float]:
    """Ties count against the held-out item."""
    table = np.array(scores)
    rank = (table >= table[:, :1]).sum(1)
    hit = rank <= 10
    return {"hr@1": (rank == 1).mean(), "hr@10": hit.mean(), "arhr@10": (hit / rank).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=accuracy.SEEDS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--part", choices=["validation", "test"], default="test")
    parser.add_argument("--friends", action="store_true", help="as features; ten times as slow")
    options, found = parser.parse_args(), {}
    for seed in options.seeds:
        problem, split = accuracy.prepare(accuracy.PARTS["ranking"][1], seed)
        asked = candidates(split, options.part, problem.items["item"].to_numpy(), seed)
        counts = split.train["item"].value_counts()
        found["popularity", seed] = figures(
            [counts.reindex(x, fill_value=0) for x in asked.values()]
        )
        for name in options.models:
            model = bpfis.Recommender(model=name, preset="paper", seed=seed, progress=False)
            users = problem.users if options.friends else None
            model.fit(problem.train, problem.items, users, context=[])
            found[name, seed] = figures([model.scores(user, x)[0] for user, x in asked.items()])
            print(name, seed, pd.Series(found[name, seed]).round(4).to_dict(), flush=True)
    print(pd.DataFrame(found).T.groupby(level=0, sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()

"""Speed, as ratios within one run and with equal threads.

    python benchmarks/speed.py [PART ...] [--threads 2] [--device cuda]

Run it with nothing else on the machine.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import accuracy
import numpy as np
import pandas as pd
import peers
from long_tail import long_tailed
from measure import run_parts, timed
from threadpoolctl import threadpool_limits

import bpfis
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.analysis.metrics import rmse

# The peers' settings are those that benchmarks/accuracy.py chose on validation data; but LightFM
# gains a little from sampling more, at several times the cost.
LIGHTFM: dict[str, dict[str, Any]] = {
    "movielens": {"features": "shared", "max_sampled": 100, "penalty": 1e-3, "epochs": 40},
    "lastfm": {"features": "shared", "max_sampled": 100, "penalty": 1e-4, "epochs": 18},
}
IALS: dict[str, dict[str, Any]] = {
    "movielens": {"confidence": 4, "penalty": 30},
    "lastfm": {"confidence": 4, "penalty": 10},
}
RANKING, RATINGS = accuracy.PARTS["ranking"][:2], accuracy.PARTS["ratings"][0]


def quickest(work: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    """The best of three, which leaves out imports and most of a shared machine's noise."""
    return min((timed(work, *arguments, **keywords) for _ in range(3)), key=lambda run: run[0])


def figure(task: accuracy.Task, model: Any) -> float:
    """On the validation rows. Higher is better."""
    result = accuracy.score(task, model, 0, "validation")
    if task.rated:
        return -rmse(result["error"], 0 * result["error"])
    return ranking_metrics(result)["full_ndcg@10"]


def race(task: accuracy.Task, peer: Callable[..., Any], plans: list[dict], device: str) -> float:
    """Whole fits of rising length, until one matches the peer. Returns the peer's time."""
    problem = accuracy.prepare(task, 0)[0]
    seconds, fitted = quickest(peer, problem, 0)
    goal, fit = figure(task, fitted), partial(accuracy.ours, problem, 0, device=device)
    for plan in plans:
        if (reached := figure(task, fit(**plan))) >= goal:
            break
    ours = quickest(fit, **plan)[0]
    print(
        f"{task.dataset}: {peer.func.__name__} {abs(goal):.4f} in {seconds:.2f} s; "  # type: ignore[attr-defined]
        f"{plan} {abs(reached):.4f} in {ours:.2f} s; ratio {ours / seconds:.2f}; "
        f"matched: {reached >= goal}",
        flush=True,
    )
    return seconds


def to_ndcg(options: argparse.Namespace) -> None:
    plans = [{"epochs": epochs} for epochs in (1, 2, 4, 6, 9, 14, 20)]
    for task in RANKING:
        lightfm = partial(peers.lightfm, threads=options.threads, **LIGHTFM[task.dataset])
        for peer in (lightfm, partial(peers.ials, threads=options.threads, **IALS[task.dataset])):
            race(task, peer, plans, options.device)


def to_rmse(options: argparse.Namespace) -> None:
    """myFM at its best, for three seeds. It makes no lists, so here neither do we."""
    problem, bare = accuracy.prepare(RATINGS, 0)[0], {"history": False, "validate": False}
    fit = partial(accuracy.ours, problem, device=options.device, **bare)
    fit(0, refine=None, epochs=1)  # imports
    for seed in accuracy.SEEDS:
        seconds, peer = timed(peers.myfm_probit, problem, seed, features=True)
        goal = figure(RATINGS, peer)
        print(f"seed {seed}: myFM {-goal:.4f} in {seconds:.1f} s", flush=True)
        plans = ({"refine": None, "epochs": epochs} for epochs in (6, 9, 12, 18, 24))
        short = next((x for x in plans if figure(RATINGS, fit(seed, **x)) >= goal), None)
        for plan in filter(
            None, [short, {"refine": None}, {"refine": "auto"} if not seed else None]
        ):
            ours, model = timed(fit, seed, **plan)
            print(
                f"  {plan}: {-figure(RATINGS, model):.4f} in {ours:.1f} s, × {ours / seconds:.2f}"
            )


def growth(options: argparse.Namespace) -> None:
    """An epoch of 100,000 rows, as one thing at a time grows."""

    def epoch(per_item: int = 5, **settings: Any) -> float:
        data = long_tailed(100_000, 1000, 4000, 100, per_item)
        given = {"refine": None, "history": False, "progress": False, "device": options.device}
        short, long = (
            timed(bpfis.Recommender(epochs=n, **given, **settings).fit, *data)[0] for n in (4, 12)
        )
        return (long - short) / 8

    epoch()
    print(f"5 features on an item, k = 16: {(first := epoch()):.2f} s")
    for change in ({"k": 32}, {"k": 64}, {"per_item": 10}, {"per_item": 20}, {"groups": 4}):
        print(f"{change}: {epoch(**change) / first:.1f} times that", flush=True)


def serving(options: argparse.Namespace) -> None:
    from implicit.als import AlternatingLeastSquares

    problem = accuracy.prepare(RANKING[1], 0)[0]
    seen = problem.matrix()[:-1]
    with threadpool_limits(1, "blas"):
        peer = AlternatingLeastSquares(peers.FACTORS, iterations=2, num_threads=options.threads)
        peer.fit(seen, show_progress=False)
    theirs = min(timed(peer.recommend, np.arange(seen.shape[0]), seen)[0] for _ in range(3))
    for label, history in (("with history", True), ("without", False)):
        model = bpfis.Recommender(progress=False, epochs=4, history=history, device=options.device)
        model.fit(problem.train, problem.items, problem.users)
        ours = min(timed(model.recommend)[0] for _ in range(3))
        print(
            f"Last.fm top 10 for all, {label}: {ours:.2f} s, {len(model.users) / ours:,.0f} users "
            f"a second; implicit {theirs:.2f} s; ratio {ours / theirs:.1f}"
        )


def fold_in(options: argparse.Namespace) -> None:
    """A third of the users with 70 rows or more arrive late, with 50 rows each."""
    problem, split = accuracy.prepare(RATINGS, 0)
    train = split.train.sample(frac=1, random_state=0)
    late = (train["user"] % 3 == 0) & (train["user"].map(train["user"].value_counts()) >= 70)
    arriving = train[late].groupby("user").head(50)
    held_out = pd.concat(
        [train[late].drop(arriving.index), split.test[split.test["user"].isin(arriving["user"])]]
    )

    def fit(rows: pd.DataFrame) -> bpfis.Recommender:
        return bpfis.Recommender(progress=False, device=options.device).fit(rows, problem.items)

    model, refit = fit(train[~late]), fit(pd.concat([train[~late], arriving]))
    times = [timed(model.fold_in, rows)[0] for _, rows in arriving.groupby("user")]
    folded, again = (rmse(m.predict(held_out)["mean"], held_out["rating"]) for m in (model, refit))
    print(
        f"fold-in of 50 rows: median {1e3 * statistics.median(times):.0f} ms over {len(times)} "
        f"users; RMSE {folded:.4f}, a refit's {again:.4f} ({folded / again - 1:+.1%})"
    )
    predicted = fit(train).predict(split.test)
    covered = split.test["rating"].between(predicted["lower"], predicted["upper"]).mean()
    print(f"90% intervals cover {covered:.1%} of test ratings")


def one_rating(options: argparse.Namespace) -> None:
    """What it costs users to be fitted again, when each has one new rating."""
    problem, split = accuracy.prepare(RATINGS, 0)
    new = split.validation.groupby("user").head(1)
    test = split.test[split.test["user"].isin(new["user"])]
    for refine in ("auto", None):
        model = accuracy.ours(problem, 0, False, refine=refine, device=options.device)
        before = rmse(model.predict(test)["mean"], test["rating"])
        for call in ("fold_in", "update"):
            seconds, changed = timed(getattr(copy(model), call), new)
            after = rmse(changed.predict(test)["mean"], test["rating"])
            failed = 1 - changed.inclusion().query("rows >= 10")["converged"].mean()
            print(
                f"refine={refine}, {call} in {seconds:.1f} s: RMSE {after / before - 1:+.2%}; "
                f"{failed:.1%} of cells have not converged",
                flush=True,
            )


def choices_fold_in(options: argparse.Namespace) -> None:
    """A tenth of the users arrive late, one at a time, with all their rows."""
    for task in RANKING:
        problem, split = accuracy.prepare(task, 0)
        late = problem.train["user"] % 10 == 0
        model = bpfis.Recommender(progress=False, device=options.device)
        model.fit(problem.train[~late], problem.items, context=[])
        _ask(task.dataset, model, model.users[:40])
        times = [timed(model.fold_in, rows)[0] for _, rows in problem.train[late].groupby("user")]
        theirs = replace(split, test=split.test[split.test["user"] % 10 == 0])
        ndcg = ranking_metrics(rank_held_out(model.scores, theirs, problem.items["item"]))
        print(
            f"{task.dataset}: median {1e3 * statistics.median(times):.0f} ms over {len(times)} "
            f"users, whose NDCG@10 is {ndcg['full_ndcg@10']:.4f}",
            flush=True,
        )


def choices_tables(options: argparse.Namespace) -> None:
    """Every Last.fm user's table, beside the fit."""
    problem = accuracy.prepare(RANKING[1], 0)[0]
    model = bpfis.Recommender(progress=False, device=options.device)
    fit = timed(model.fit, problem.train, problem.items, context=[])[0]
    seconds, table = timed(model.inclusion)
    failed = 1 - table.query("rows + expected >= 10")["converged"].mean()
    print(f"fit {fit:.1f} s; {len(model.users):,} users' tables {seconds:.1f} s; {failed:.1%} fail")


def first_answers(options: argparse.Namespace) -> None:
    """Selections of users who have not been asked for, and what a very heavy user changes."""
    problem = accuracy.prepare(RATINGS, 0)[0]
    model = bpfis.Recommender(progress=False, device=options.device)
    model.fit(problem.train, problem.items)
    _ask("MovieLens", model, model.users[:40])
    print(f"inclusion for all {len(model.users)}: {timed(model.inclusion)[0]:.2f} s")

    ratings, items = long_tailed(100_000, 2000, 60_000, 20, 3)
    heavy = pd.DataFrame({"user": 1000, "item": range(50_003)})
    heavy["rating"] = np.random.default_rng(0).normal(size=len(heavy)).round(2)
    rows = pd.concat([ratings[ratings["user"] != 1000], heavy[:50_000]]).sort_values("user")
    for settings in ({"sweeps": 40}, {"refine": None, "epochs": 10}):
        model = bpfis.Recommender(progress=False, device=options.device, **settings)
        _ask(f"beside 50,000 rows, {settings}", model.fit(rows, items), [999, 1001, 500, 1500])
        times = [timed(model.fold_in, heavy[n : n + 1])[0] for n in range(50_000, 50_003)]
        again = timed(model.inclusion, 999)[0]
        print(f"one more row of theirs: {max(times):.2f} s; a neighbour again: {again:.3f} s")


def _ask(label: str, model: bpfis.Recommender, users: Any) -> None:
    """The model's first answer of all loads compiled code, so it is for someone else."""
    model.explain(model.users[-1], item := model.items[0])
    times = {
        "inclusion": [timed(model.inclusion, user)[0] for user in users[::2]],
        "explain": [timed(model.explain, user, item)[0] for user in users[1::2]],
    }
    print(f"{label}: slowest first", ", ".join(f"{n} {max(x):.3f} s" for n, x in times.items()))


PARTS = {
    "to-rmse": to_rmse,
    "to-ndcg": to_ndcg,
    "growth": growth,
    "serving": serving,
    "fold-in": fold_in,
    "one-rating": one_rating,
    "choices-fold-in": choices_fold_in,
    "choices-tables": choices_tables,
    "first-answers": first_answers,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # short chains say that they are short
    run_parts(__doc__, PARTS)

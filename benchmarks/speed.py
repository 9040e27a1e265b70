"""Speed, as ratios within one run and with equal threads.

    python benchmarks/speed.py [PART ...] [--threads 2] [--device cuda]

Run it with nothing else on the machine.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import accuracy
import numpy as np
import pandas as pd
import peers
import torch
from long_tail import long_tailed
from measure import run_parts, timed
from threadpoolctl import threadpool_limits
from torch.distributions import Independent, Normal, kl_divergence

import bpfis
from bpfis.analysis.evaluation import rank_held_out, ranking_metrics
from bpfis.analysis.metrics import rmse
from bpfis.fitting import planning, reading, training
from bpfis.inference.svi import trainer as svi
from bpfis.inference.svi.elbo import Weights, elbo
from bpfis.model.priors import logit
from bpfis.model.selection import RelaxedSelection, Selection
from bpfis.model.sparse.batch import Batch
from bpfis.settings import Settings

# The peers' settings are those that benchmarks/accuracy.py chose on validation data.
LIGHTFM: dict[str, dict[str, Any]] = {
    "movielens": {"features": "shared", "max_sampled": 100, "penalty": 1e-3, "epochs": 40},
    "lastfm": {"features": "shared", "max_sampled": 100, "penalty": 1e-4, "epochs": 18},
}
MYFM: dict[str, Any] = {"initial_scale": 0.1, "normalise": True}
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
    """myFM makes no lists and takes no validation rows, so here neither do we."""
    bare = {"history": False, "validate": False}
    plans = [{"sweeps": sweeps} | bare for sweeps in (16, 24, 32, 40, 50, 100)]
    myfm = partial(peers.myfm, threads=options.threads, **MYFM)
    seconds = race(RATINGS, myfm, plans, options.device)
    ours, model = timed(accuracy.ours, accuracy.prepare(RATINGS, 0)[0], 0, device=options.device)
    print(f"default: {-figure(RATINGS, model):.4f} in {ours:.1f} s; ratio {ours / seconds:.2f}")


def trainer_for(
    ratings: pd.DataFrame, items: pd.DataFrame, device: str, **settings: Any
) -> svi.Trainer:
    data = reading.read(Settings(), ratings, items, None, context=[])
    resolved = planning.resolved(Settings(refine=None, **settings), data.encoding.feedback)
    trainer = training.prepare(resolved, training.Job(data, torch.device(device)))[-1]
    trainer.records = [[0.0] * 3] * (trainer.plan.epochs // 2)  # a step from the middle of a fit
    return trainer


def step_times(trainers: dict[str, svi.Trainer], rounds: int = 7) -> dict[str, float]:
    """The median time of a step. The trainers take turns, so that drift falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds):
        for name, trainer in trainers.items():
            blocks = range(0, len(trainer.blocks), max(len(trainer.blocks) // 5, 1))
            times[name].append(statistics.mean(timed(trainer.step, b, 0.5)[0] for b in blocks))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def show_ratios(times: dict[str, float]) -> None:
    first = next(iter(times.values()))
    print("; ".join(f"{n} {1e3 * t:.1f} ms ({t / first:.2f}×)" for n, t in times.items()))


def untraced_elbo(trainer: svi.Trainer, batch: Batch, shares: dict) -> torch.Tensor:
    """The same ELBO without Pyro's handlers, plates and traces."""
    guide, system, priors = trainer.guide, trainer.guide.model.system, trainer.guide.model.priors
    values, total, rng = dict(guide.hyper), torch.zeros(()), torch.Generator(priors.design.device)
    for name, row in guide.parameters(batch.keys, guide.rows(batch.keys)).items():
        site = guide.sites[name]
        if site.width:
            weights = Weights(row[:, 0], row[:, 1], rng)
            moments = priors.of_weights(site, batch.keys[site.space], guide.hyper)
            values[name] = weights.rsample()
            kl = kl_divergence(weights, Independent(Normal(*moments, validate_args=False), 1))
        else:
            relaxed, rate = (
                RelaxedSelection(row, 0.5, rng),
                priors.rate(name, batch.keys[site.space], guide.hyper),
            )
            values[name], prior = (
                relaxed.rsample(),
                Selection(logits=logit(rate), validate_args=False),
            )
            kl = relaxed.log_prob(values[name]) - prior.log_prob(values[name])
        total = total - (kl * shares[site.space]).sum()
    given = system.likelihood.parameters(batch, values)
    return total + system.likelihood.log_prob(batch, system.score(batch, values), given).sum()


def steps(options: argparse.Namespace) -> None:
    problem = accuracy.prepare(RATINGS, 0)[0]
    variants: dict[str, dict] = {
        "dense": {"model": "fm"},
        "strong": {"heredity": "strong"},
        "weak": {},
    }
    variants |= {"4 groups": {"groups": 4}, "4 shared": {"groups": 4, "share_selections": True}}
    trainers = {
        n: trainer_for(problem.train, problem.items, options.device, **v)
        for n, v in variants.items()
    }
    times = step_times(trainers)
    show_ratios(times)
    for name in ("weak", "4 shared"):
        guide = trainers[name].guide
        stored = sum(len(guide.tables[site]) for site in ("gate", "coin2"))
        print(f"{name}: {stored:,} selections stored")

    trainer, guide = trainers["weak"], trainers["weak"].guide
    generator = torch.Generator(options.device)
    batch, places = trainer.blocks.get(0, generator)
    shares = {space: place.share for space, place in places.items()}
    assert isinstance(batch, Batch)

    def traced() -> torch.Tensor:
        rows = guide.rows(batch.keys)
        return elbo(
            lambda: guide.model(batch, guide.hyper, shares),
            lambda: guide(batch.keys, rows, 0.5, generator),
        ).tempered()

    gaps = [timed(traced)[0] - timed(untraced_elbo, trainer, batch, shares)[0] for _ in range(60)]
    print(f"Pyro's tracing: {statistics.median(gaps) / times['weak']:.0%} of a weak step")


def growth(options: argparse.Namespace) -> None:
    """A step of 8,192 rows, as one thing at a time grows."""

    def case(scale: int = 1, per_item: int = 5, **settings: Any) -> svi.Trainer:
        data = long_tailed(25_000 * scale, 500 * scale, 1000 * scale, 100, per_item)
        return trainer_for(*data, options.device, batch_size=8192, min_support=20, **settings)

    base = case()
    show_ratios(step_times({"500 users, 1,000 items": base, "100 times as many": case(100)}))
    show_ratios(step_times({"k = 16": base, "32": case(k=32), "64": case(k=64)}))
    for rule in ("strong", "weak"):
        cases = {f"{rule}, {n} features": case(per_item=n, heredity=rule) for n in (5, 10, 20)}
        show_ratios(step_times(cases, rounds=4))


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
    "steps": steps,
    "growth": growth,
    "serving": serving,
    "fold-in": fold_in,
    "choices-fold-in": choices_fold_in,
    "first-answers": first_answers,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # short chains say that they are short
    run_parts(__doc__, PARTS)

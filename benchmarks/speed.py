"""Speed and memory, as ratios within one run and with equal threads.

    python benchmarks/speed.py [PART ...] [--threads 2] [--device cuda]

Run it with nothing else on the machine. `scale` needs about 4 GB and a few minutes.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import accuracy
import numpy as np
import pandas as pd
import peers
import torch
from long_tail import long_tailed
from torch.distributions import Independent, Normal, kl_divergence

import bpfis
from bpfis.analysis.evaluation import ranking_metrics
from bpfis.analysis.metrics import rmse
from bpfis.data.tables import read_table
from bpfis.fitting import reading, training
from bpfis.inference.svi import trainer as svi
from bpfis.inference.svi.elbo import Weights, elbo
from bpfis.model.priors import logit
from bpfis.model.selection import RelaxedSelection, Selection
from bpfis.model.sparse.batch import Batch
from bpfis.settings import Settings

# The peers' settings are those that benchmarks/accuracy.py chose on validation data.
LIGHTFM: dict[str, Any] = {"feature_weight": 2.0, "penalty": 1e-3}
MYFM: dict[str, Any] = {"initial_scale": 0.1, "normalise": True}
RANKING, RATINGS = accuracy.PARTS["ranking"][:2], accuracy.PARTS["ratings"][0]


def timed(work: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    result = work(*arguments, **keywords)
    wait()
    return time.perf_counter() - started, result


def to_accuracy(options: argparse.Namespace) -> None:
    """Whole fits from DataFrames, of rising length, until one matches the peer on validation."""

    def race(
        task: accuracy.Task, peer: str, seconds: float, goal: float, plans: list[dict]
    ) -> None:
        for plan in plans:
            ours, model = timed(accuracy.ours, problem, 0, device=options.device, **plan)
            if (reached := figure(task, model)) >= goal:
                break
        print(
            f"{task.dataset}: {peer} {abs(goal):.4f} in {seconds:.1f} s; {plan} {abs(reached):.4f} "
            f"in {ours:.1f} s; ratio {ours / seconds:.2f}; matched: {reached >= goal}"
        )

    def figure(task: accuracy.Task, model: Any) -> float:
        result = accuracy.score(task, model, 0, "validation")
        if task.kind == "ratings":
            return -rmse(result["error"], 0 * result["error"])
        return ranking_metrics(result)["full_ndcg@10"]

    for task in RANKING:
        problem = accuracy.prepare(task, 0)[0]
        seconds, scorer = timed(peers.lightfm, problem, 0, threads=options.threads, **LIGHTFM)
        for history in (True, False):
            plans = [{"epochs": epochs, "history": history} for epochs in (2, 4, 6, 9, 14, 20)]
            race(task, "LightFM", seconds, figure(task, scorer), plans)
    problem = accuracy.prepare(RATINGS, 0)[0]
    seconds, predictor = timed(peers.myfm, problem, 0, threads=options.threads, **MYFM)
    plans = [{"sweeps": sweeps, "history": False} for sweeps in (12, 25, 50, 100, 200)]
    race(RATINGS, "myFM", seconds, figure(RATINGS, predictor), plans)


def trainer_for(
    ratings: pd.DataFrame, items: pd.DataFrame, device: str, **settings: Any
) -> svi.Trainer:
    data = reading.read(Settings(), ratings, items, None, context=[])
    resolved = Settings(refine=None, **settings).resolved(data.encoding.feedback)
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
    from threadpoolctl import threadpool_limits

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


def _write_tables(folder: Path, tenths: int) -> None:
    ratings, items = long_tailed(1_000_000 * tenths, 10_000 * tenths, 5_000 * tenths)
    ratings.to_csv(folder / "ratings.csv", index=False)
    items.to_csv(folder / "items.csv", index=False)


def _one_epoch(folder: Path, options: argparse.Namespace) -> str:
    torch.set_num_threads(options.threads)
    started = time.perf_counter()
    model = bpfis.Recommender(progress=False, epochs=1, device=options.device)
    rows = len(ratings := read_table(folder / "ratings.csv"))
    model.fit(ratings, read_table(folder / "items.csv"))
    del ratings
    seconds = time.perf_counter() - started
    posterior, _ = timed(model.inclusion, model.users[:100])
    lists, _ = timed(model.recommend, model.users[:1000])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{rows:,} rows, pairs {model.settings['pairs']}: read and one epoch {seconds:.1f} s "
        f"({rows / seconds:,.0f} rows a second); 100 users' posteriors {posterior:.1f} s; "
        f"1,000 users' top 10 {lists:.1f} s; peak {peak:.2f} GB"
    )


def scale(options: argparse.Namespace) -> None:
    """Each size runs in a process of its own, so that its peak memory is its own."""
    context = multiprocessing.get_context("spawn")
    for tenths in (1, 10):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
        ):
            fresh.submit(_write_tables, Path(folder), tenths).result()
            print(fresh.submit(_one_epoch, Path(folder), options).result(), flush=True)


PARTS = {
    "scale": scale,
    "to-accuracy": to_accuracy,
    "steps": steps,
    "growth": growth,
    "serving": serving,
    "fold-in": fold_in,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()!r}")
    torch.set_num_threads(options.threads)
    for part in options.parts or PARTS:
        print(f"\n{part}", flush=True)
        PARTS[part](options)


if __name__ == "__main__":
    main()

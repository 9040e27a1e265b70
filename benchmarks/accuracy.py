"""Accuracy against other recommenders, on the same splits and features, with equal tuning.

    python benchmarks/accuracy.py [ranking] [time] [ratings] [lists] [cold] [noise] [--systems ...]

Each system is tuned on the validation part of seed 0, then fitted on the training part of every
seed and scored on its test part. Results are kept under --out, so an interrupted run resumes, and
the tables show whatever is there. After changing a system's code, delete its folders.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peers
import sasrec
from peers import Problem
from tuning import best_of

import bpfis
from bpfis.analysis.evaluation import as_table, rank_held_out, ranking_metrics, summarize
from bpfis.analysis.metrics import Scorer
from bpfis.data import datasets
from bpfis.data.atomic import replacing
from bpfis.data.errors import DataError
from bpfis.data.splits import PROTOCOLS, Split

SEEDS = (0, 1, 2)
# By data set: the lowest rating that is a like, and the highest that is a dislike.
LIKED, DISLIKED = {"movielens": 4, "anime": 8}, {"movielens": 2.5, "anime": 5}
RARE = 2  # ratings
NOISE_TAGS = 200
NOISE_TAGS_PER_ITEM = 10


@dataclass(frozen=True)
class System:
    """`fit(problem, seed, **setting)` returns a scorer; or for ratings a Recommender, or a
    function from rows to ratings or to each level's probability.
    """

    fit: Callable[..., Any]
    grid: Sequence[dict[str, Any]]
    tasks: Sequence[str]  # the names of the tasks it enters
    dataset: str | None = None  # the only one that it enters


def ours(problem: Problem, seed: int, validate: bool = True, **settings: Any) -> Any:
    """With its defaults. Like the peers, it is tuned on the validation rows."""
    weight, model = (
        settings.pop("weight", None),
        bpfis.Recommender(progress=False, seed=seed, **settings),
    )
    validation = problem.validation if validate else None
    model.fit(
        problem.train,
        problem.items,
        problem.users,
        context=[],
        validation=validation,
        weight=weight,
    )
    return model if "rating" in problem.train else model.scores


NO_PAIRS = bpfis.Heredity(none="off", some="off", all="off")
NOISE = ["noise-ranking", "noise-ratings"]
RATED, RANKED = ["ratings", "timed-ratings"], ["ranking", "time", "lists"]
SYSTEMS = {
    "bpfis": System(ours, [{}], [*RATED, *RANKED, *NOISE]),
    "bpfis-short": System(ours, [{"sweeps": 120}], ["ratings", "lists"], "anime"),
    "bpfis-short-dense": System(ours, [{"sweeps": 120, "model": "fm"}], ["ratings"], "anime"),
    "bpfis-alone": System(ours, [{"validate": False}], ["time", "cold"]),
    "bpfis-plays": System(ours, [{"weight": "plays"}], ["ranking"], "lastfm"),
    "bpfis-dense": System(ours, [{"model": "fm"}], ["ranking", "ratings", *NOISE]),
    "bpfis-strong": System(ours, [{"heredity": "strong"}], ["ratings"]),
    "bpfis-no-pairs": System(ours, [{"heredity": NO_PAIRS}], ["ratings"]),
    "bpfis-embedding": System(ours, [{"slab": "embedding"}], ["ratings"]),
    "bpfis-embedding-strong": System(
        ours, [{"slab": "embedding", "heredity": "strong"}], ["ratings"], "anime"
    ),
    "bpfis-svi": System(ours, [{"refine": None}], ["ratings"]),
    "popularity": System(peers.popularity, [{}], [*RANKED, "cold"]),
    "recent-popularity": System(peers.recent_popularity, peers.RECENT_GRID, ["time"]),
    "ease": System(peers.ease, peers.EASE_GRID, RANKED),
    "recent-ease": System(peers.recent_ease, peers.RECENT_EASE_GRID, ["time"]),
    "sasrec": System(sasrec.sasrec, sasrec.GRID, ["time"]),
    "ials": System(peers.ials, peers.IALS_GRID, ["ranking"]),
    "lightfm": System(peers.lightfm, peers.LIGHTFM_GRID, ["ranking"]),
    "lightfm-cold": System(partial(peers.lightfm, cold=True), peers.LIGHTFM_COLD_GRID, ["cold"]),
    "biases": System(peers.biases, [{}], ["ratings"]),
    "myfm": System(peers.myfm, peers.MYFM_GRID, ["ratings", "noise-ratings"]),
    "myfm-probit": System(peers.myfm_probit, peers.PROBIT_GRID, ["ratings"]),
    "myfm-probit-dated": System(peers.myfm_probit, [{"features": True}], ["timed-ratings"]),
    "myfm-probit-timed": System(peers.myfm_probit, peers.PROBIT_TIMED_GRID, ["timed-ratings"]),
}


@dataclass(frozen=True)
class Task:
    """One table: a data set under one protocol."""

    kind: str
    dataset: str
    protocol: str
    noise: bool = False

    @property
    def name(self) -> str:
        return f"noise-{self.kind}" if self.noise else self.kind

    @property
    def rated(self) -> bool:
        """Whether it is judged by RMSE."""
        return self.kind in RATED

    def folder(self, out: Path, system: str) -> Path:
        return out / self.name / self.dataset / self.protocol / system


PARTS = {
    "ranking": [
        Task("ranking", name, "leave-one-out") for name in ("movielens", "lastfm", "anime")
    ],
    "time": [Task("time", "movielens", protocol) for protocol in ("last-item", "time")],
    "ratings": [
        Task("ratings", "movielens", "random"),
        Task("timed-ratings", "movielens", "random"),
        Task("ratings", "anime", "random"),
    ],
    "lists": [Task("lists", name, "random") for name in ("movielens", "anime")],
    "cold": [Task("cold", name, "cold-items") for name in ("movielens", "lastfm")],
    "noise": [
        Task("ranking", "movielens", "leave-one-out", noise=True),
        Task("ratings", "movielens", "random", noise=True),
    ],
}


@lru_cache(maxsize=len(SEEDS))
def prepare(task: Task, seed: int) -> tuple[Problem, Split]:
    data = datasets.load(task.dataset)
    if task.dataset == "movielens" and data.tags is None:
        raise DataError(f"the benchmark needs the edition with tags, not {data.edition}")
    data = data if task.rated or task.kind == "lists" else data.implicit()
    untimed = ["timestamp"] * (task.kind == "ratings")
    rows = data.interactions.drop(columns=untimed, errors="ignore")
    split = PROTOCOLS[task.protocol](rows, seed)
    items, users = data.features(split.held_out)
    items = with_noise(items, seed) if task.noise else items
    return Problem(split.train, split.validation, items, users), split


def with_noise(items: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Mix random tags into the real ones' column, so that no model can tell them by their field."""
    draws = np.random.default_rng(seed).random((len(items), NOISE_TAGS))
    chosen = draws.argsort(axis=1)[:, :NOISE_TAGS_PER_ITEM]
    pairs = zip(items["tags"], chosen, strict=True)
    return items.assign(tags=[[*real, *(f"noise {tag}" for tag in row)] for real, row in pairs])


def score(task: Task, fitted: Any, seed: int, part: str) -> pd.DataFrame:
    """Each held-out row's ranks or error."""
    problem, split = prepare(task, seed)
    rows = getattr(split, part)
    if task.rated:
        train_rows = rows["user"].map(split.train["user"].value_counts()).fillna(0).astype(int)
        return rows[["user", "item"]].assign(train_rows=train_rows, **_errors(fitted, rows))
    if task.kind == "lists":
        ours = isinstance(fitted, bpfis.Recommender)
        return _lists(task, partial(fitted.scores, rank_by="auto") if ours else fitted, seed, part)
    catalogue = np.unique(rows["item"]) if task.kind == "cold" else problem.items["item"]
    return rank_held_out(fitted, split, catalogue, part=part, seed=seed)


def _errors(fitted: Any, rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """Each row's error; and where levels have probabilities, the log of the true one's."""
    asked, rating = rows.drop(columns="rating"), rows["rating"].to_numpy()
    if isinstance(fitted, bpfis.Recommender):
        found = fitted.predict(asked, probabilities=True).filter(like="p_")
        found = found.rename(columns=lambda name: float(name.removeprefix("p_")))
    elif not isinstance(found := fitted(asked), pd.DataFrame):
        return {"error": np.asarray(found) - rating}
    levels, chances = found.columns.to_numpy(float), found.to_numpy()
    true = chances[rating[:, None] == levels]
    return {"error": chances @ levels - rating, "log_density": np.log(true)}


def _lists(task: Task, scorer: Scorer, seed: int, part: str) -> pd.DataFrame:
    """The liked rows' ranks. Two more columns, each one number, describe everyone's top tens."""
    problem, split = prepare(task, seed)
    rows, users, items = getattr(split, part), problem.user_ids, problem.item_ids
    liked = replace(split, **{part: rows[rows["rating"] >= LIKED[task.dataset]]})
    scores = np.array(scorer(users, items), float)

    def places(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        frame = frame[frame["user"].isin(users)]
        return users.get_indexer(frame["user"]), items.get_indexer(frame["item"])

    for known in (split.train, split.validation)[: 1 + (part == "test")]:
        scores[places(known)] = -np.inf
    top, disliked = np.argpartition(-scores, 10)[:, :10], np.zeros(scores.shape, bool)
    disliked[places(rows[rows["rating"] <= DISLIKED[task.dataset]])] = True
    rare = np.bincount(places(split.train)[1], minlength=len(items)) <= RARE
    return rank_held_out(scorer, liked, items, part=part, seed=seed).assign(
        disliked_hits=np.take_along_axis(disliked, top, 1).sum(), rare_share=rare[top].mean()
    )


def run(task: Task, name: str, out: Path) -> None:
    """Tune and test one system, skipping what is on disk."""
    system, folder = SYSTEMS[name], task.folder(out, name)
    setting, tuned = tune(task, system, folder)
    for seed in SEEDS:
        path = folder / f"seed-{seed}.parquet"
        if path.exists() and pd.read_parquet(path).attrs["setting"] == _key(setting):
            continue
        reuse = seed == SEEDS[0] and tuned is not None
        fitted = tuned if reuse else system.fit(prepare(task, seed)[0], seed, **setting)
        lists = replace(task, kind="lists")
        # A fit to all that a set holds also makes its lists.
        whole = task.rated and not task.noise and "lists" in system.tasks
        whole = whole and prepare(task, seed)[0].train.equals(prepare(lists, seed)[0].train)
        for one in (task, lists)[: 1 + whole]:
            result = score(one, fitted, seed, "test")
            result.attrs = {"setting": _key(setting)}
            one.folder(out, name).mkdir(parents=True, exist_ok=True)
            with replacing(one.folder(out, name) / path.name) as scratch:
                result.to_parquet(scratch, index=False)
        print(f"{folder}: seed {seed} done", file=sys.stderr)


def tune(task: Task, system: System, folder: Path) -> tuple[dict[str, Any], Any]:
    """The setting with the best validation RMSE or full NDCG@10, and its model if just fitted."""
    path, seed = folder / "tuning.json", SEEDS[0]
    problem, tried = prepare(task, seed)[0], json.loads(path.read_text()) if path.exists() else {}
    leader: dict[str, Any] = {"worth": -np.inf}

    def worth(setting: dict[str, Any]) -> float:
        model = None
        if _key(setting) not in tried:
            model = system.fit(problem, seed, **setting)
            result = score(task, model, seed, "validation")
            tried[_key(setting)] = (
                {"rmse": float(np.sqrt(np.mean(result["error"].to_numpy() ** 2)))}
                if task.rated
                else ranking_metrics(result)
            )
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(tried, indent=1))
        figures = tried[_key(setting)]
        found = -figures["rmse"] if task.rated else figures["full_ndcg@10"]
        if found > leader["worth"]:
            leader.update(worth=found, model=model)
        return found

    grid = [x for x in system.grid if problem.users is not None or not x.get("user_features")]
    return best_of(grid, worth), leader.get("model")


def saved(task: Task, name: str, out: Path) -> list[pd.DataFrame]:
    """A system's results up to its first missing seed, since seeds are paired by position."""
    frames: list[pd.DataFrame] = []
    for seed in SEEDS:
        path = task.folder(out, name) / f"seed-{seed}.parquet"
        if not path.exists():
            break
        frames.append(pd.read_parquet(path))
        if frames[-1].attrs != frames[0].attrs:  # left from a setting that has since lost
            return frames[:-1]
    return frames


def report(task: Task, out: Path, reference: str | None) -> str:
    results = {name: frames for name in SYSTEMS if (frames := saved(task, name, out))}
    tables = []
    if task.noise:
        for name, noisy in results.items():
            if clean := saved(replace(task, noise=False), name, out):
                tables.append(_noise_table(name, clean, noisy))
    elif results:
        table = as_table(summarize(results, reference if reference in results else None))
        for column in ("disliked_hits", "rare_share"):
            having = {n: frames for n, frames in results.items() if column in frames[0]}
            means = {n: np.mean([one[column].mean() for one in having[n]]) for n in having}
            table = table.assign(**{column: pd.Series(means).round(4)}) if means else table
        tables.append(table.assign(setting=[results[n][0].attrs["setting"] for n in table.index]))
    body = pd.concat(tables).to_string(na_rep="") if tables else "no results yet"
    return f"{task.name}: {task.dataset}, {task.protocol}\n{body}\n"


def _noise_table(name: str, clean: list[pd.DataFrame], noisy: list[pd.DataFrame]) -> pd.DataFrame:
    shared = min(len(clean), len(noisy))
    summary = summarize({name: clean[:shared], f"{name} + noise": noisy[:shared]}, name)
    means = summary.pivot(index="metric", columns="system", values="mean")
    change = (means[f"{name} + noise"] / means[name] - 1).map("{:+.1%}".format)
    return pd.concat([as_table(summary).astype(str), change.to_frame(f"{name}, change").T])


def _key(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(setting.items()))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument(
        "--systems",
        nargs="*",
        choices=SYSTEMS,
        default=list(SYSTEMS),
        help="the systems to run (default: all); with no names, only print the tables",
    )
    sets = ["movielens", "lastfm", "anime"]
    parser.add_argument("--datasets", nargs="+", choices=sets, default=sets)
    parser.add_argument("--reference", choices=SYSTEMS, help="test every system against this one")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is named {unknown[0]!r}; choose from {', '.join(PARTS)}")

    tasks = (task for part in options.parts or PARTS for task in PARTS[part])
    for task in (task for task in tasks if task.dataset in options.datasets):
        for name in options.systems:
            system = SYSTEMS[name]
            if task.name not in system.tasks or system.dataset not in (None, task.dataset):
                continue
            try:
                if task.noise:
                    run(replace(task, noise=False), name, options.out)
                run(task, name, options.out)
            except (DataError, ModuleNotFoundError) as error:
                sys.exit(f"error: {name} on {task.dataset}: {error}")
        print(report(task, options.out, options.reference), flush=True)


if __name__ == "__main__":
    main()

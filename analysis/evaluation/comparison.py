"""From each held-out row's result to a table of systems, with intervals and paired tests."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bpfis.analysis import metrics


class _Outcomes(NamedTuple):
    """The values whose mean is a metric (or its square, for RMSE), and the user behind each."""

    values: np.ndarray
    users: np.ndarray


def ranking_metrics(ranks: pd.DataFrame, cutoff: int = 10) -> dict[str, float]:
    """hr@1, hr@N and arhr@N among 100, and full_hr@N and full_ndcg@N in the whole catalogue.

    Each is computed for a user and then averaged over users, so that heavy users weigh no more.
    With several held-out items, a user's hit rate is the share of them that are hits.
    """
    return {name: _figure(name, outcomes) for name, outcomes in _outcomes(ranks, cutoff).items()}


def summarize(
    results: Mapping[str, Sequence[pd.DataFrame]], reference: str | None = None, cutoff: int = 10
) -> pd.DataFrame:
    """One row for each system and metric, from one frame for each system and seed.

    Frames come from `rank_held_out`, or have user, item and `error` columns, which gives `rmse`.
    Those may also have `log_density`, and `covered`, whether the response is in its interval.
    Columns: system, metric, seeds, mean, low and high (a 95% t-interval over seeds), and a paired
    test: versus, difference, p_value, mark. Each system is tested against `reference`; without
    one, the best is tested against the second best. A test uses the seeds that both have, matched
    by position, and treats all rows of one user as one cluster.
    """
    if not results or not all(len(frames) for frames in results.values()):
        raise ValueError("every system needs the results of at least one seed")
    if reference is not None and reference not in results:
        raise ValueError(f"the reference {reference!r} is not one of {', '.join(results)}")
    _check_paired(results)
    outcomes = {
        system: [_outcomes(frame, cutoff) for frame in results[system]] for system in results
    }
    rows = []
    for metric in dict.fromkeys(name for seeds in outcomes.values() for name in seeds[0]):
        runs = {s: [seed[metric] for seed in x] for s, x in outcomes.items() if metric in x[0]}
        figures = {system: [_figure(metric, run) for run in runs[system]] for system in runs}
        if metric == "interval_coverage" or reference not in (None, *runs):
            rivals = {}  # more coverage is no better
        elif reference is None:
            sign = 1 if metric == "rmse" else -1
            loss = {s: np.nan_to_num(sign * np.mean(figures[s]), nan=np.inf) for s in runs}
            order = sorted(runs, key=loss.__getitem__)
            rivals = {order[0]: order[1]} if len(order) > 1 else {}
        else:
            rivals = {system: reference for system in runs if system != reference}
        for system in runs:
            mean, margin = metrics.t_interval(figures[system])
            rival, difference, p_value = rivals.get(system), np.nan, np.nan
            if rival is not None:
                shared = min(len(runs[system]), len(runs[rival]))
                gaps = np.subtract(figures[system][:shared], figures[rival][:shared])
                difference = float(gaps.mean())
                p_value = _p_value(runs[system][:shared], runs[rival][:shared])
            rows.append(
                {
                    "system": system,
                    "metric": metric,
                    "seeds": len(runs[system]),
                    "mean": mean,
                    "low": mean - margin,
                    "high": mean + margin,
                    "versus": rival,
                    "difference": difference,
                    "p_value": p_value,
                    "mark": metrics.significance_mark(p_value),
                }
            )
    return pd.DataFrame(rows)


def summarize_figures(figures: Mapping[str, Sequence[Mapping[str, float]]]) -> pd.DataFrame:
    """`summarize`, for figures of a whole run, which have no users to pair."""
    rows = []
    for metric in next(iter(figures.values()))[0]:
        for system, seeds in figures.items():
            mean, margin = metrics.t_interval([seed[metric] for seed in seeds])
            row = {"system": system, "metric": metric, "seeds": len(seeds), "mean": mean}
            rows.append(row | {"low": mean - margin, "high": mean + margin, "mark": ""})
    return pd.DataFrame(rows)


def as_table(summary: pd.DataFrame) -> pd.DataFrame:
    """A summary for reading: a row for each system, and cells such as `0.1480 ±0.0120**`."""
    table: dict[str, dict[str, object]] = {}
    for row in summary.to_dict("records"):
        margin = "" if np.isnan(row["high"]) else f" ±{row['high'] - row['mean']:.4f}"
        cells = table.setdefault(row["system"], {"seeds": row["seeds"]})
        cells[row["metric"]] = f"{row['mean']:.4f}{margin}{row['mark']}"
    return pd.DataFrame.from_dict(table, orient="index").rename_axis("system")


def _outcomes(frame: pd.DataFrame, cutoff: int) -> dict[str, _Outcomes]:
    if "hit" in frame:
        found = {"log_probability": frame["log_probability"], "hit_rate": frame["hit"]}
        return {n: _Outcomes(x.to_numpy(float), frame["user"].to_numpy()) for n, x in found.items()}
    if "error" in frame:
        found = {"rmse": frame["error"] ** 2, "log_density": frame.get("log_density")}
        found["interval_coverage"] = frame.get("covered")
        user = frame["user"].to_numpy()
        return {n: _Outcomes(x.to_numpy(float), user) for n, x in found.items() if x is not None}
    if "repeat" in frame:
        parts = {"full": frame, "repeat": frame[frame["repeat"]], "new": frame[~frame["repeat"]]}
        return {
            f"{kind}_ndcg@{cutoff}": _by_user(
                part, "full_rank" if kind == "full" else "kind_rank", cutoff
            )
            for kind, part in parts.items()
            if len(part)
        }
    owners, users = pd.factorize(frame["user"])
    rank, full_rank = frame["rank"].to_numpy(float), frame["full_rank"].to_numpy(float)
    by_row = {
        "hr@1": rank <= 1,
        f"hr@{cutoff}": rank <= cutoff,
        f"arhr@{cutoff}": metrics.reciprocal_ranks(rank, cutoff),
        f"full_hr@{cutoff}": full_rank <= cutoff,
    }
    by_user = {name: np.bincount(owners, by_row[name]) / np.bincount(owners) for name in by_row}
    by_user[f"full_ndcg@{cutoff}"] = metrics.ndcg_by_user(full_rank, cutoff, owners)
    return {name: _Outcomes(values, np.asarray(users)) for name, values in by_user.items()}


def _by_user(frame: pd.DataFrame, rank: str, cutoff: int) -> _Outcomes:
    owners, users = pd.factorize(frame["user"])
    return _Outcomes(
        metrics.ndcg_by_user(frame[rank].to_numpy(float), cutoff, owners), np.asarray(users)
    )


def _figure(metric: str, outcomes: _Outcomes) -> float:
    mean = outcomes.values.mean()
    return float(np.sqrt(mean) if metric == "rmse" else mean)


def _p_value(ours: Sequence[_Outcomes], theirs: Sequence[_Outcomes]) -> float:
    # The same people return in every seed, so more seeds are not more independent users.
    return metrics.paired_p_value(
        np.concatenate([run.values for run in ours]),
        np.concatenate([run.values for run in theirs]),
        np.concatenate([run.users for run in ours]),
    )


def _check_paired(results: Mapping[str, Sequence[pd.DataFrame]]) -> None:
    longest = max(results, key=lambda system: len(results[system]))
    for system, frames in results.items():
        for position, (ours, theirs) in enumerate(zip(frames, results[longest], strict=False)):
            if not all(np.array_equal(ours[key], theirs[key]) for key in ("user", "item")):
                raise ValueError(
                    f"{system} and {longest} were scored on different rows in run {position}, "
                    "so they cannot be compared"
                )

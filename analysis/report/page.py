"""The report: one HTML file that holds its own data, style and script, and so opens offline."""

import base64
import bisect
import html
import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.tables.choose import (
    FEW_ROWS,
    HALF_WEIGHT_ROWS,
    PAIR,
    choose_features,
    choose_users,
    evidence,
)
from bpfis.analysis.tables.explanation import KINDS
from bpfis.analysis.tables.population import IGNORES, by_steps, discovered
from bpfis.data.atomic import replacing
from bpfis.data.errors import DataError
from bpfis.data.tables.writing import significant

# The most rows that the page holds. Together these keep MovieLens's report under 10 MB.
MAX_PAIRS = 300_000
MAX_TRIPLES = 80_000
MAX_PRIOR_PAIRS = 700_000
MAX_TERMS, LEAST_TERM = 14, 0.05  # for each score; and in negligible effects

# The page holds numbers as whole multiples of 1 / scale: what it shows, and no more.
SCALES = {
    "probability": 100,
    "matters": 100,
    "coin": 100,
    "effect": 1000,
    "population": 1000,
    "total": 1000,
    "lower": 1000,
    "upper": 1000,
    "contribution": 1000,
    "score": 1000,
    "like": 100,
    "one_in": 1,
    "expected": 10,
    "rows": 1,
    "rank": 1,
    "converged": 1,
    "discovery": 1,
    "contradicted": 1,
}
CELL = ["probability", "effect", "rows", "matters", "converged"]
MORE = ["lower", "upper", "population", "total"]


@dataclass(frozen=True, kw_only=True)
class ReportData:
    """What the report shows. It holds the users of `inclusion`, and ignores others' rows.

    `health` has (level, sentence) entries, of level ok, warning or verdict. `held` says how the
    users were chosen when they are fewer than `total_users`. `priors` maps a label to that fit's
    (inclusion, pairs), and `comparison` is shown as it is. `population` is from `matters_to`, with
    each row's `order`.
    """

    title: str
    summary: Mapping[str, str]
    health: Sequence[tuple[str, str]]
    inclusion: pd.DataFrame
    pairs: pd.DataFrame
    triples: pd.DataFrame | None = None
    population: pd.DataFrame
    conclusion: Sequence[str] = ()
    selects: bool = True  # or else it makes no discoveries
    liked: float | None = None  # the least rating that the lists count as a like
    by_guide: bool = False  # whether scores are from the guide, and tables from the sampler
    held_out: bool = False  # whether lists leave out rows that the fit did not see
    recommendations: pd.DataFrame
    explanations: pd.DataFrame
    total_users: int
    held: str = ""
    curves: pd.DataFrame | None = None
    group_rates: pd.DataFrame | None = None
    membership: pd.DataFrame | None = None
    priors: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]] | None = None
    comparison: pd.DataFrame | None = None
    priors_verdict: str = ""
    opening: tuple[list[Any], list[str]] | None = None  # the users and features first shown
    part_worths: pd.DataFrame | None = None  # the population's, for choice sets
    importance: pd.DataFrame | None = None


def write_report(data: ReportData, path: str | os.PathLike[str]) -> None:
    """Write the page to `path`, atomically."""
    source = files("bpfis.analysis.report")
    parts = {
        "title": html.escape(data.title),
        "style": (source / "report.css").read_text("utf-8"),
        "script": (source / "report.js").read_text("utf-8"),
        # No "<" may reach the script element, or a title could close it.
        "data": json.dumps(_content(data), allow_nan=False).replace("<", "\\u003c"),
    }
    # One pass, so that a placeholder inside someone's text stays text.
    template = (source / "report.html").read_text("utf-8")
    page = re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], template)
    with replacing(path) as scratch:
        scratch.write_text(page, "utf-8", errors="replace")


def _content(data: ReportData) -> dict[str, Any]:
    for level, _ in data.health:
        if level not in ("ok", "warning", "verdict"):
            raise DataError(f"a health entry is (level, sentence), and {level!r} is not a level")
    # Whole numbers hold effects by steps. The page divides those of a choice study by their units.
    data = replace(data, inclusion=by_steps(data.inclusion), pairs=by_steps(data.pairs))
    priors = {label: [*map(by_steps, fit)] for label, fit in (data.priors or {}).items()}
    names = [data.inclusion["feature"], *(fit[0]["feature"] for fit in priors.values())]
    features = _index(list(dict.fromkeys(f for column in names for f in column.unique().tolist())))
    held = data.inclusion if len(features) else data.recommendations
    pack = _Pack(_index(held["user"].unique().tolist()), features)
    users, shown = data.opening or _opening(data)
    detail = [*CELL, "coin", "discovery", "contradicted"]
    negligible = data.inclusion.attrs.get("epsilon") or 0.1

    def marked(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(discovery=discovered(table) & data.selects)

    content = {
        "conclusion": list(data.conclusion),
        "summary": [[str(label), str(text)] for label, text in data.summary.items()],
        "health": [[level, str(sentence)] for level, sentence in data.health],
        "users": [str(user) for user in pack.users],
        "features": [str(feature) for feature in features],
        "totalUsers": int(data.total_users),
        "held": data.held,
        "opening": {
            "users": pack.users.get_indexer(users).tolist(),
            "features": features.get_indexer(shown).tolist(),
        },
        "inclusion": pack.selections(marked(data.inclusion), ["feature"], [*detail, *MORE]),
        "pairs": pack.selections(marked(data.pairs), PAIR, detail, MAX_PAIRS),
        "priors": [
            {
                "label": str(label),
                "inclusion": pack.selections(inclusion, ["feature"], CELL),
                "pairs": pack.selections(pairs, PAIR, CELL, MAX_PRIOR_PAIRS // len(priors)),
            }
            for label, (inclusion, pairs) in priors.items()
        ],
        "population": _records(data.population),
        "negligible": negligible,
        "enoughRows": FEW_ROWS,
        "liked": data.liked,
        "byGuide": data.by_guide,
        "heldOut": data.held_out,
        **_recommendations(data, pack, LEAST_TERM * negligible),
    }
    if data.triples is not None:
        keys = [*PAIR, "feature_c"]
        content["triples"] = pack.selections(marked(data.triples), keys, detail, MAX_TRIPLES)
    if data.group_rates is not None:
        columns = ["group", "feature", "rate", "users"]
        content["rates"] = _records(
            data.group_rates[columns].astype({"group": str, "feature": str})
        )
    if data.membership is not None:
        owner = pack.users.get_indexer(data.membership["user"])
        columns = ["group", "probability"]
        content["membership"] = pack.table(data.membership[columns], owner, len(pack.users))
    if data.curves is not None:
        best = data.curves.attrs.get("best_epoch")
        content["curves"] = {
            "epochs": _records(data.curves[["epoch", "elbo", "validation"]]),
            "metric": str(data.curves.attrs.get("metric", "score")),
            "best": None if best is None else int(best),
        }
    if data.part_worths is not None and data.importance is not None:
        units = (
            data.inclusion.reindex(columns=["feature", "unit"]).groupby("feature")["unit"].first()
        )
        content["offers"] = {
            "worths": _records(data.part_worths),
            "importance": _records(data.importance),
            "price": data.part_worths.attrs.get("price"),
            "units": units.reindex(features).fillna(1).tolist(),
            "ignores": IGNORES,
        }
    if data.comparison is not None:
        content["comparison"] = _as_text(data.comparison) | {"verdict": data.priors_verdict}
    return content | {"bytes": pack.compressed()}


def _opening(data: ReportData) -> tuple[list[Any], list[str]]:
    users = choose_users(data.inclusion, pairs=data.pairs) if len(data.inclusion) else []
    return users, choose_features(data.inclusion, users=users, pairs=data.pairs)


def _recommendations(data: ReportData, pack: "_Pack", least: float) -> dict[str, Any]:
    held = data.recommendations[pack.users.get_indexer(data.recommendations["user"]) >= 0]
    owner = pack.users.get_indexer(held["user"])
    order = np.lexsort((held["rank"].to_numpy(float), owner))
    ranked, owner = held.iloc[order], owner[order]
    titles = ranked["title"].astype(object).where(ranked["title"].notna(), ranked["item"])

    terms = data.explanations
    keys = pd.MultiIndex.from_frame(ranked[["user", "item"]])
    if keys.has_duplicates:
        raise DataError("the recommendations give a user the same item twice")
    explained = keys.get_indexer(pd.MultiIndex.from_frame(terms[["user", "item"]]))
    shown = ranked.filter(["rank", "score", "like", "reason"]).assign(title=titles.to_numpy())
    if "choose" in ranked:
        shown["one_in"] = 1 / ranked["choose"].clip(lower=1e-12)
    # A taste is named only if it counts, and if the reader can look it up under Population.
    size, taste = terms["contribution"].abs(), terms["kind"].isin(KINDS.values())
    named = ~taste | ((size >= least) & terms["term"].isin(data.population["feature"]))
    named &= size.where(named).groupby(explained).rank("first", ascending=False) <= MAX_TERMS
    columns = ["term", "kind", "contribution"] + ["probability"] * bool(
        terms["probability"].count()
    )
    table = pack.table(terms[columns], np.where(named, explained, -1), len(ranked))
    left_out = explained[~named & (explained >= 0)]
    return {
        "recommendations": pack.table(shown, owner, len(pack.users)),
        "terms": table | {"omitted": np.bincount(left_out, minlength=len(ranked)).tolist()},
    }


class _Pack:
    """Tables as integer columns in one compressed buffer, with each owner's rows together."""

    def __init__(self, users: pd.Index, features: pd.Index) -> None:
        self.users, self.features = users, features
        self.buffer = bytearray()

    def selections(
        self, frame: pd.DataFrame, keys: list[str], values: list[str], limit: int | None = None
    ) -> dict[str, Any]:
        """Each user's features, pairs or triples. Past `limit` rows, the weakest are left out."""
        codes = {key: self.features.get_indexer(frame[key]) for key in keys}
        for key, code in codes.items():
            if (code < 0).any():
                raise DataError(f"unknown feature {str(frame[key].iloc[code.argmin()])!r}")
        values = [v for v in [*values, "expected"] if v in frame and frame[v].notna().any()]
        rows = evidence(frame)
        priority = rows / (rows + HALF_WEIGHT_ROWS) * (1 + frame["matters"].to_numpy(float))
        priority += 2 * np.asarray(frame.get("discovery", 0))
        owner = self.users.get_indexer(frame["user"])
        return self.table(frame[values], owner, len(self.users), codes, limit, priority)

    def table(
        self,
        frame: pd.DataFrame,
        owner: np.ndarray,
        owners: int,
        codes: Mapping[str, np.ndarray] | None = None,
        limit: int | None = None,
        priority: np.ndarray | None = None,
    ) -> dict[str, Any]:
        """Pack `frame`, whose rows belong to `owner` (of `owners`; -1 for none)."""
        rows = np.flatnonzero(owner >= 0)
        totals = np.bincount(owner[rows], minlength=owners)
        counts = totals
        if limit is not None and priority is not None and len(rows) > limit:
            counts = np.minimum(totals, _fair_share(totals, limit))
            rows = rows[np.lexsort((-priority[rows], owner[rows]))]
            place = np.arange(len(rows)) - (np.cumsum(totals) - totals)[owner[rows]]
            rows = np.sort(rows[place < counts[owner[rows]]])
        rows = rows[np.argsort(owner[rows], kind="stable")]
        columns = {key: self._integers(code[rows]) for key, code in (codes or {}).items()}
        for name in frame:
            if name in SCALES:
                scaled = np.rint(frame[name].to_numpy(float)[rows] * SCALES[name])
                columns[name] = self._integers(scaled) | {"scale": SCALES[name]}
            else:
                code, texts = pd.factorize(frame[name].iloc[rows], use_na_sentinel=False)
                columns[name] = self._integers(code) | {"texts": [str(t) for t in texts.tolist()]}
        return {
            "starts": np.concatenate([[0], np.cumsum(counts)]).tolist(),
            "omitted": (totals - counts).tolist(),
            "columns": columns,
        }

    def _integers(self, values: np.ndarray) -> dict[str, Any]:
        """Append whole numbers, as their distance from the least; 0 marks a missing one.

        All the low bytes come first, then the next bytes: like with like compresses best.
        """
        known = np.isfinite(values)
        base = int(values[known].min()) - 1 if known.any() else 0
        stored = np.where(known, values - base, 0).astype("<u8")
        width = max(1, -(-int(stored.max(initial=0)).bit_length() // 8))
        at = len(self.buffer)
        self.buffer += stored.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()
        return {"at": at, "width": width, "base": base}

    def compressed(self) -> str:
        return base64.b64encode(zlib.compress(self.buffer, 1)).decode()


def _fair_share(totals: np.ndarray, limit: int) -> int:
    """The most rows an owner may keep if all together keep at most `limit`."""
    caps = range(int(totals.max()) + 1)
    return bisect.bisect_right(caps, limit, key=lambda cap: np.minimum(totals, cap).sum()) - 1


def _index(labels: list[Any]) -> pd.Index:
    return pd.Index(labels, tupleize_cols=False)


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows as JSON can hold them: NaN and infinities become null."""
    return json.loads(significant(frame, 6).to_json(orient="records", double_precision=15))


def _as_text(frame: pd.DataFrame) -> dict[str, Any]:
    if frame.index.name is not None or not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.rename_axis([name or "" for name in frame.index.names]).reset_index()

    def text(value: Any) -> str:
        if not isinstance(value, float | np.floating):
            return "" if value is None or value is pd.NA else str(value)
        if np.isnan(value):
            return ""
        return f"{value:,.1f}" if abs(float(value)) >= 100 else f"{value:.4f}"

    return {
        "head": [str(name) for name in frame],
        "numeric": [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes],
        "rows": [[text(value) for value in row] for row in frame.itertuples(index=False)],
    }

"""The paper's case study, for a fitted model: whom and what to draw, and the table of items."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bpfis.analysis import plots
from bpfis.analysis.tables.choose import choose_features, choose_users
from bpfis.data.encoding import Rows
from bpfis.fitting.fit import Fit
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.reporting import sample_of_users
from bpfis.serving.selections import inclusion, pairs_or_none
from bpfis.studies.checks import Checks

POOL, ITEMS = 100, 6


def choose(
    fit: Fit,
    users: Sequence[Any] | None = None,
    features: Sequence[str] | None = None,
    checks: Checks | None = None,
) -> tuple[list[Any], list[str]]:
    """Fill in what was not given: users whose tastes differ, and features with evidence.

    With `checks`, only a pair that they bear out can lead, and none that they contradict is shown.
    """

    def pairs_of(users: Any) -> pd.DataFrame:
        pairs = pairs_or_none(fit, users)
        if checks is None:
            return pairs
        agreement = checks.agreement(pairs)
        leads = (agreement > 0) & (not checks.doubts_pairs)
        return pairs.assign(matters=pairs["matters"] * leads, contradicted=agreement < 0)

    if features is not None:
        features = fit.labels.features[fit.feature_codes(features).cpu().numpy()].tolist()
    if users is None:
        sample = sample_of_users(fit)
        users = choose_users(inclusion(fit, sample, 1, features), pairs=pairs_of(sample))
    fit.known(users)
    users = list(dict.fromkeys(fit.encoding.users[fit.encoding.user_codes(users)].tolist()))
    if features is None:
        features = choose_features(inclusion(fit, users), users=users, pairs=pairs_of(users))
    return users, list(dict.fromkeys(features))


def tables(fit: Fit, users: list[Any], features: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    return inclusion(fit, users, 1, features), pairs_or_none(fit, users, features)


def case_study(fit: Fit, users: list[Any], features: list[str], held_out: Rows) -> Figure:
    items = _items(fit, users, features, held_out) if fit.encoding.has_items else None
    return plots.case_study(*tables(fit, users, features), users, features, items)


def _items(fit: Fit, users: list[Any], features: list[str], held_out: Rows) -> pd.DataFrame | None:
    """Well-known items that one of the users ranks high and another does not."""
    names, gated = np.array(features, object), fit.posterior.design.item_gated
    has = gated.T.take(fit.feature_codes(features)).dense.T.cpu().numpy() > 0
    counts = fit.posterior.item_counts.cpu().numpy().copy()
    counts[fit.posterior.rows.seen(fit.known(users))[1].cpu().numpy()] = 0
    counts[held_out.item[np.isin(held_out.user, fit.encoding.user_codes(users))]] = 0
    pool = np.argsort(-counts * has.any(1), kind="stable")[:POOL]
    pool = pool[(counts[pool] > 0) & has[pool].any(1)]
    pool = pool[~pd.Index(fit.labels.titles[pool]).duplicated()]
    if not len(pool):
        return None
    scored = kind_of(fit).scores(users, fit.encoding.items[pool], rank_by="auto")
    ranks = (-scored).argsort(1, kind="stable").argsort(1) + 1
    # A user's first choice, and then those of their top ten that the others like least.
    appeal = np.where(ranks <= 10, ranks.max(0) / np.sqrt(ranks), 0) + 1000 * (ranks == 1)
    chosen = list(dict.fromkeys((-appeal).argsort(1, kind="stable").T.ravel()))[:ITEMS]
    frame = pd.DataFrame(
        {
            "title": fit.labels.titles[pool[place]],
            "features": names[has[pool[place]]].tolist(),
            "user": user,
            "rank": ranks[number, place],
        }
        for place in chosen
        for number, user in enumerate(users)
    )
    frame.attrs["among"] = (
        f"the {len(pool)} most popular items with these features that none of them has seen"
    )
    return frame

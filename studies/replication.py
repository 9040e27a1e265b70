"""Whether rows that the fit never saw agree with its discoveries. The judge shares no weight."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import combinations
from operator import mul

import numpy as np
import pandas as pd
from scipy import sparse

from bpfis.analysis.tables.totals import to_scipy
from bpfis.data.encoding import Rows
from bpfis.fitting.fit import Fit

SHUFFLES, POOL = 400, 20_000
RIDGE = 5.0  # on the biases that residuals are free of
Z = 1.96


def replicated(fit: Fit, train: Rows, held: Rows, claims: pd.DataFrame) -> pd.DataFrame:
    """For each claim: its `held_out_rows`, whether they agree in sign, and the `chance` of that.

    `claims` has the codes of a `user`, of the `members` of a feature, pair or triple, and an
    `effect`. The sign in the user's held-out rows is that of their slope in the claim, beside its
    smaller subsets. `agrees` and `chance` are NaN where those rows cannot show one.
    """
    found, random = np.full((len(claims), 3), np.nan), np.random.default_rng(fit.settings.seed)
    found[:, 0] = 0
    if len(claims):
        judge = _by_choices if held.response is None else _by_responses
        judge = judge if held.choice is None else _by_sets
        signs = np.sign(claims["effect"].to_numpy())
        for place, rows, slope, by_chance in judge(fit, train, held, claims, random):
            found[place] = rows, signs[place] * slope > 0, (signs[place] * by_chance > 0).mean()
    table = pd.DataFrame(found, claims.index, ["held_out_rows", "agrees", "chance"])
    return table.astype({"held_out_rows": int})


def share_agreeing(judged: pd.DataFrame) -> dict[str, float]:
    """Its count, share and chance; and Wilson's 95% interval, widened for users with several."""
    judged = judged[judged["agrees"].notna()]
    count, agree = len(judged), int(judged["agrees"].sum())
    if not count:
        return {"judged": 0, "agree": 0}
    share = agree / count
    by_user = (judged["agrees"] - share).groupby(judged["user"].to_numpy(), sort=False).sum()
    size = count / max((by_user**2).sum() / max(agree * (1 - share), 1e-12), 1)
    centre, half = (
        share + Z**2 / (2 * size),
        Z * np.sqrt((share * (1 - share) + Z**2 / 4 / size) / size),
    )
    low, high = (float((centre + x) / (1 + Z**2 / size)) for x in (-half, half))
    figures = {"share": share, "low": low, "high": high, "chance": float(judged["chance"].mean())}
    return {"judged": count, "agree": agree} | figures


# A claim's place, its held-out rows, what has the sign of their slope, and the same by chance.
Evidence = Iterator[tuple[int, int, float, np.ndarray]]


def _by_responses(
    fit: Fit, train: Rows, held: Rows, claims: pd.DataFrame, random: np.random.Generator
) -> Evidence:
    """Residuals are from what users, items, features and the claimed sets are to everyone.

    Chance shuffles a user's own.
    """
    features, members = _gated(fit, held), claims["members"].to_numpy()
    residual, rows_of = (
        _residuals(fit, train, held, set(members)),
        pd.Series(held.user).groupby(held.user).indices,
    )
    for user, places in claims.groupby("user").indices.items():
        if (rows := rows_of.get(user)) is None:
            continue
        x, own = features[rows].toarray(), residual[rows]
        shuffled = random.permuted(np.tile(own, (SHUFFLES, 1)), axis=1)
        for place in places:
            # The model's effect is beside those of the user's larger sets, and so is the judge's.
            larger = (one for one in members[places] if {*one} > {*members[place]})
            terms = _terms(x, members[place], larger)
            if (contrast := _contrast(terms)) is not None:
                apart, count = terms @ contrast, int(np.count_nonzero(terms[:, -1]))
                yield place, count, own @ apart, shuffled @ apart


def _by_choices(
    fit: Fit, train: Rows, held: Rows, claims: pd.DataFrame, random: np.random.Generator
) -> Evidence:
    """A user's held-out choices, against everyone's. Chance draws as many of those."""
    everyone = _gated(fit, train.where(random.permutation(len(train)) < POOL)).tocsc()
    features, users = _gated(fit, held).tocsc(), claims["user"].to_numpy()
    rows_of = pd.Series(held.user).groupby(held.user).indices
    for members, places in claims.groupby(claims["members"].to_numpy()).indices.items():
        usual, own = (
            _terms(x[:, list(members)].toarray(), range(len(members))) for x in (everyone, features)
        )
        if (contrast := _contrast(usual)) is None:
            continue
        apart = usual @ contrast
        for place in places:
            if (rows := rows_of.get(users[place])) is not None:
                by_chance = random.choice(apart, (SHUFFLES, len(rows))).sum(1)
                count = int(np.count_nonzero(own[rows, -1]))
                yield place, count, (own[rows] @ contrast).sum(), by_chance


def _by_sets(
    fit: Fit, train: Rows, held: Rows, claims: pd.DataFrame, random: np.random.Generator
) -> Evidence:
    """What a user chose, against what else those sets offered. Chance chooses blindly."""
    features, members = _gated(fit, held), claims["members"].to_numpy()
    assert held.choice is not None and held.response is not None
    offers = np.flatnonzero(held.item != fit.encoding.none_item)
    rows_of = pd.Series(offers).groupby(held.user[offers]).indices
    for user, places in claims.groupby("user").indices.items():
        if user not in rows_of:
            continue
        rows = offers[rows_of[user]]
        x, chosen, sets = (
            features[rows].toarray(),
            held.response[rows],
            pd.factorize(held.choice[rows])[0],
        )
        blind = chosen[np.argsort(sets + random.random((SHUFFLES, len(rows))), 1)]
        for place in places:
            terms = _terms(x, members[place])
            terms -= pd.DataFrame(terms).groupby(sets).transform("mean").to_numpy()
            terms *= (np.bincount(sets, chosen) > 0)[sets, None]
            contrast = _contrast(terms)
            if contrast is not None and abs(chosen @ (apart := terms @ contrast)) > 1e-6:
                tied = np.abs(blind @ apart) <= 1e-6  # as the user's own would have been left out
                count = int(np.count_nonzero(x[:, list(members[place])].prod(1)))
                yield place, count, chosen @ apart, (blind @ apart)[~tied]


def _terms(
    x: np.ndarray, members: Sequence[int], larger: Iterable[Sequence[int]] = ()
) -> np.ndarray:
    """(rows, subsets): the product of each subset of `members` or of `larger` sets; theirs last."""
    subsets = {
        one
        for whole in (members, *larger)
        for size in range(len(whole) + 1)
        for one in combinations(whole, size)
    }
    others = sorted(subsets - {tuple(members)})
    return np.column_stack([x[:, list(one)].prod(1) for one in (*others, members)])


def _contrast(terms: np.ndarray) -> np.ndarray | None:
    """Weights that leave of the last column what the others do not explain, if anything is left."""
    weights = np.append(-np.linalg.lstsq(terms[:, :-1], terms[:, -1], rcond=None)[0], 1)
    return weights if np.abs(terms @ weights).max() > 1e-6 else None


def _gated(fit: Fit, rows: Rows) -> sparse.csr_array:
    return to_scipy(fit.posterior.design.gated(fit.observations(rows)))


def _residuals(fit: Fit, train: Rows, held: Rows, claimed: set[tuple[int, ...]]) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression, Ridge  # slow to import

    sets = sorted({x for one in claimed for size in (2, 3) for x in combinations(one, size)})

    def design(rows: Rows) -> sparse.csr_array:
        sizes = len(fit.encoding.users), len(fit.encoding.items)
        ids = (
            sparse.eye_array(n, format="csr")[x]
            for n, x in zip(sizes, (rows.user, rows.item), strict=True)
        )
        x = _gated(fit, rows).tocsc()
        products = (reduce(mul, (x[:, [member]] for member in one)) for one in sets)
        return sparse.hstack([*ids, x, *products], "csr")

    if fit.encoding.feedback.metric == "auc":
        clicks = LogisticRegression(solver="newton-cg").fit(design(train), train.response)
        return held.response - clicks.predict_proba(design(held))[:, 1]
    return held.response - Ridge(RIDGE).fit(design(train), train.response).predict(design(held))

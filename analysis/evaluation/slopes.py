"""Users' slopes in the features that are claimed for them, in rows that the fit never saw."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import combinations
from operator import mul
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from bpfis.data.encoding import Encoding, Rows

SHUFFLES, POOL = 400, 20_000
RIDGE = 5.0  # on the biases that residuals are free of


class Case(NamedTuple):
    """Some claims, and the rows that are to judge them."""

    encoding: Encoding
    gated: Callable[[Rows], sparse.csr_array]  # (rows, gated features)
    train: Rows
    held: Rows
    claims: pd.DataFrame  # the codes of a `user`, and of the `members` of a feature or a set
    random: np.random.Generator


# A claim's place, its held-out rows, what has the sign of their slope, and the same by chance.
Evidence = Iterator[tuple[int, int, float, np.ndarray]]


def in_responses(case: Case, clicks: bool = False) -> Evidence:
    """Residuals are from what users, items, features and the claimed sets are to everyone.

    Chance shuffles a user's own.
    """
    _, gated, _, held, claims, random = case
    features, members = gated(held), claims["members"].to_numpy()
    residual = _residuals(case, set(members), clicks)
    rows_of = pd.Series(held.user).groupby(held.user).indices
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


def in_choices(case: Case) -> Evidence:
    """A user's held-out choices, against everyone's. Chance draws as many of those."""
    _, gated, train, held, claims, random = case
    everyone = gated(train.where(random.permutation(len(train)) < POOL)).tocsc()
    features, users = gated(held).tocsc(), claims["user"].to_numpy()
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


def in_sets(case: Case) -> Evidence:
    """What a user chose, against what else those sets offered. Chance chooses blindly."""
    encoding, gated, _, held, claims, random = case
    features, members = gated(held), claims["members"].to_numpy()
    assert held.choice is not None and held.response is not None
    offers = np.flatnonzero(held.item != encoding.none_item)
    rows_of = pd.Series(offers).groupby(held.user[offers]).indices
    for user, places in claims.groupby("user").indices.items():
        if user not in rows_of:
            continue
        rows = offers[rows_of[user]]
        x = features[rows].toarray()
        chosen = held.response[rows]
        sets = pd.factorize(held.choice[rows])[0]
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


def _residuals(case: Case, claimed: set[tuple[int, ...]], clicks: bool) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression, Ridge  # slow to import

    encoding, gated, train, held, _, _ = case
    sets = sorted({x for one in claimed for size in (2, 3) for x in combinations(one, size)})

    def design(rows: Rows) -> sparse.csr_array:
        sizes = len(encoding.users), len(encoding.items)
        ids = (
            sparse.eye_array(n, format="csr")[x]
            for n, x in zip(sizes, (rows.user, rows.item), strict=True)
        )
        x = gated(rows).tocsc()
        products = (reduce(mul, (x[:, [member]] for member in one)) for one in sets)
        return sparse.hstack([*ids, x, *products], "csr")

    if clicks:
        fitted = LogisticRegression(solver="newton-cg").fit(design(train), train.response)
        return held.response - fitted.predict_proba(design(held))[:, 1]
    return held.response - Ridge(RIDGE).fit(design(train), train.response).predict(design(held))

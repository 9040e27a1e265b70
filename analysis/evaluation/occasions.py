"""Judging a list for a user's next occasion, which may hold old items as well as new."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.evaluation.ranking import places, scored_users
from bpfis.analysis.metrics import Scorer
from bpfis.data.splits import Split


def rank_next_occasion(
    scorer: Scorer, split: Split, catalogue: Iterable[Any], max_users: int | None = None
) -> pd.DataFrame:
    """For each test (user, item): whether it is a `repeat`, and two ranks, in which ties lose.

    `full_rank` is in the whole catalogue. `kind_rank` is among the user's old items if it is one,
    and otherwise among the rest.
    """
    held = split.test[["user", "item"]].drop_duplicates().reset_index(drop=True)
    ranks, repeat = np.zeros((2, len(held)), np.int64), np.zeros(len(held), bool)
    for _, rows, targets, known, scores in scored_users(
        scorer, held, split.train, catalogue, 0, max_users
    ):
        old = np.zeros(len(scores), bool)
        old[known] = True
        repeat[rows] = old[targets]
        ranks[0, rows] = places(scores, targets, np.ones_like(old))
        for kind in (old, ~old):
            ranks[1, rows[kind[targets]]] = places(scores, targets[kind[targets]], kind)
    return held.assign(repeat=repeat, full_rank=ranks[0], kind_rank=ranks[1])[ranks[0] > 0]

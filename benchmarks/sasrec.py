"""RecTools's SASRec, as a peer. It needs NumPy 1, so give it an environment of its own:

pip install . 'rectools[torch]' 'pyarrow<21'
python benchmarks/accuracy.py time --systems sasrec
"""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import peers
import torch
from peers import Problem

from bpfis.analysis.evaluation.ranking import Scorer

GRID = peers.grid(dropout=(0.2, 0.5))
EPOCHS_BETWEEN_CHECKS, MOST_EPOCHS, PATIENCE = 8, 96, 2


def sasrec(problem: Problem, seed: int, dropout: float) -> Scorer:
    """With the full softmax and items' genres. It keeps its best epoch on the validation rows.

    It has nothing for a user with no history, who gets recent popularity, tuned on those rows.
    """
    from pytorch_lightning import Trainer, seed_everything
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    seed_everything(seed, verbose=False)
    rows = problem.train.sample(frac=1, random_state=seed).sort_values("timestamp", kind="stable")
    rows = rows.assign(user_id=rows["user"], item_id=rows["item"], weight=1.0)
    genres = problem.items[["item", "genres"]].explode("genres").dropna()
    genres = genres[genres["item"].isin(rows["item"])].set_axis(["id", "value"], axis=1)
    data = Dataset.construct(
        rows.assign(datetime=rows["timestamp"].astype("datetime64[s]")),
        item_features_df=genres.assign(feature="genre"),
        cat_item_features=["genre"],
    )

    def quiet(**_: Any) -> Any:
        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        return Trainer(accelerator="cpu", **dict.fromkeys(off, False))

    model = SASRecModel(
        n_factors=peers.FACTORS,
        n_heads=2,
        dropout_rate=dropout,
        session_max_len=50,
        batch_size=32,
        lr=0.003,
        get_trainer_func=quiet,
    )
    new = max(
        (peers.recent_popularity(problem, seed, **setting) for setting in peers.RECENT_GRID),
        key=lambda scorer: problem.validation_ndcg(scorer, False),
    )

    def after(epochs: int) -> Scorer:
        model.fit_partial(data, min_epochs=epochs, max_epochs=epochs)
        with torch.no_grad():
            lists = model.recommend(
                problem.user_ids,
                data,
                len(problem.item_ids),
                False,
                on_unsupported_targets="ignore",
            )
        table = np.full(problem.matrix().shape, -np.inf, np.float32)
        at = (
            problem.user_positions(lists["user_id"]),
            problem.item_ids.get_indexer(lists["item_id"]),
        )
        table[at] = lists["score"]

        def score(users: Sequence[Any], items: Sequence[Any]) -> np.ndarray:
            own = table[problem.user_positions(users)][:, problem.item_ids.get_indexer(items)]
            return np.where(np.isfinite(own).any(1, keepdims=True), own, new(users, items))

        return score

    scorers, figures = [], []
    while len(figures) * EPOCHS_BETWEEN_CHECKS < MOST_EPOCHS:
        scorers.append(after(EPOCHS_BETWEEN_CHECKS))
        figures.append(problem.validation_ndcg(scorers[-1], False))
        if len(figures) - np.argmax(figures) > PATIENCE:
            break
    print("SASRec, by check:", np.round(figures, 4), file=sys.stderr)
    return scorers[int(np.argmax(figures))]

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

from bpfis.analysis.metrics import Scorer

GRID = peers.grid(dropout=(0.2, 0.5))
LENGTH = 200  # of a sequence, as SASRec's authors have it for MovieLens
EPOCHS_BETWEEN_CHECKS, MOST_EPOCHS, PATIENCE = 4, 96, 3


def sasrec(problem: Problem, seed: int, dropout: float) -> Scorer:
    """With the full softmax and items' genres. It keeps its best epoch on the validation rows.

    RecTools trains on the end of each sequence alone, so a longer history is cut into several.
    It has nothing for a user with no history, who gets recent popularity, tuned on those rows.
    """
    from pytorch_lightning import Trainer, seed_everything
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel
    from rectools.models.nn.transformers.lightning import TransformerLightningModule

    class Unpadded(TransformerLightningModule):
        """The same loss, without the time that scoring the padding would take."""

        def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
            items, real = self.torch_model.item_model.get_all_embeddings(), batch["y"] > 0
            states = self.torch_model.encode_sessions(batch, items)[real]
            return torch.nn.functional.cross_entropy(states @ items.T, batch["y"][real])

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    seed_everything(seed, verbose=False)
    rows = problem.train.sample(frac=1, random_state=seed).sort_values("timestamp", kind="stable")
    earlier = rows.groupby("user").cumcount(ascending=False) // LENGTH
    sequence = earlier * len(problem.user_ids) + problem.user_positions(rows["user"])
    rows = rows.assign(user_id=sequence, item_id=rows["item"], weight=1.0)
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
        session_max_len=LENGTH,
        batch_size=16,
        lr=0.003,
        get_trainer_func=quiet,
        lightning_module_type=Unpadded,
    )
    new = max(
        (peers.recent_popularity(problem, seed, **setting) for setting in peers.RECENT_GRID),
        key=lambda scorer: problem.validation_ndcg(scorer, False),
    )

    def after(epochs: int) -> Scorer:
        model.fit_partial(data, min_epochs=epochs, max_epochs=epochs)
        with torch.no_grad():
            lists = model.recommend(
                np.arange(len(problem.user_ids)),
                data,
                len(problem.item_ids),
                False,
                on_unsupported_targets="ignore",
            )
        table = np.full(problem.matrix().shape, -np.inf, np.float32)
        table[lists["user_id"], problem.item_ids.get_indexer(lists["item_id"])] = lists["score"]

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

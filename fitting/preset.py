"""The paper's own model and training, as a recipe: what `preset="paper"` changes in a fit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array, hstack

from bpfis.data.encoding import Encoding, Rows
from bpfis.fitting.tensorizer import Tensorizer, in_model_order, units_of
from bpfis.inference.svi.guide import Guide
from bpfis.inference.svi.preset import PairGuide, PaperGuide
from bpfis.inference.team import Team
from bpfis.model import systems
from bpfis.model.likelihoods.likelihood import Likelihood
from bpfis.model.likelihoods.normal import Normal
from bpfis.model.rng import generator_for, seeded
from bpfis.model.sparse.design import Observations
from bpfis.model.systems import Recipe
from bpfis.model.terms.networks import Interaction
from bpfis.settings import Settings

OFF: dict[str, Any] = {"heavy_tails": False, "who_rated": False, "sittings": False}
DEFAULTS: dict[str, Any] = {"learning_rate": 0.1, "kl_weight": 0.0}


def parts(
    settings: Settings, recipe: Recipe, interaction: Interaction | None
) -> tuple[Recipe, Likelihood]:
    if settings.likelihood == "ordinal":
        raise ValueError("`preset='paper'` has a Normal likelihood, not an ordinal one")
    own = interaction is not None or not isinstance(settings.likelihood, str)
    grouped = settings.groups or settings.segments
    extended = grouped or settings.learn_rates or settings.order > 2 or settings.pairs == "pooled"
    if settings.model not in ("bp-fm", "bp-nfm", "fm", "nfm") or extended or own:
        raise ValueError(
            "`preset='paper'` needs the model bp-fm, bp-nfm, fm or nfm, with no groups, "
            "learned rates, triples, pooled pairs, interaction or likelihood of your own"
        )
    return replace(systems.PAPER, selections=recipe.selections), Normal(user_noise=False)


def guide_for(plain: Guide, settings: Settings) -> PaperGuide:
    """Its priors are all standard Normals."""
    assert settings.k is not None
    with seeded(settings.seed):
        pairs = PairGuide(plain.model.design.features, settings.k, "nfm" in settings.model)
    for name in plain.model.system.weights:
        plain.hyper[f"{name}/scale"].fill_(1)
    return PaperGuide(plain.model, plain.hyper, {}, {}, pairs)


def training_rows(settings: Settings, rows: Observations, items: int) -> Observations:
    """The paper turns implicit feedback into ratings: 1, and 0 for as many unseen items."""
    if not settings.preset or rows.response is not None:
        return rows
    rng = generator_for(rows.user.device, settings.seed)
    drawn = torch.randint(items, rows.item.shape, generator=rng, device=rows.item.device)
    unseen = ~torch.isin(rows.user * items + drawn, rows.user * items + rows.item)
    ones = torch.ones(len(rows), device=drawn.device)
    negatives = replace(rows, item=drawn, response=1 - ones).take(unseen.nonzero()[:, 0])
    return replace(rows, response=ones).then(negatives).by_user()


@dataclass(frozen=True, eq=False, kw_only=True)
class PaperTensorizer(Tensorizer):
    """It gates every feature, and the ids too."""

    ids: tuple[int, int]  # how many items and users have theirs gated
    has_sides = False

    @classmethod
    def choose(cls, encoding: Encoding, rows: Rows, settings: Settings, team: Team) -> Tensorizer:
        gated = in_model_order(encoding, np.arange(len(encoding.features)))
        ids = len(encoding.items), len(encoding.users)
        return cls(gated, *units_of(rows, settings, team), ids=ids)

    def with_users(self, encoding: Encoding, kept: np.ndarray) -> tuple[Tensorizer, np.ndarray]:
        items, users = self.ids[0], kept[: self.ids[1]]
        stays = np.append(np.ones(items + len(self.gated), bool), users)[self._order(encoding)]
        return replace(self, ids=(items, int(users.sum()))), stays

    def units(self, encoding: Encoding) -> None:
        return None

    def gated_names(self, encoding: Encoding) -> np.ndarray:
        items = [f"item={item}" for item in encoding.items[: self.ids[0]]]
        users = [f"user={user}" for user in encoding.users[: self.ids[1]]]
        return np.array([*items, *super().gated_names(encoding), *users], object)[
            self._order(encoding)
        ]

    def _order(self, encoding: Encoding) -> np.ndarray:
        """The model's order of [item ids, features, user ids]: user ids go before the context."""
        context = encoding.features["side"].to_numpy()[self.gated] == "context"
        return np.argsort(np.pad(context, self.ids), kind="stable")

    def _gated(self, encoding: Encoding, matrix: csr_array, side: str) -> csr_array:
        rows, features = matrix.shape[0], super()._gated(encoding, matrix, side)
        items, users = (
            eye_array(rows, count) if side == mine else csr_array((rows, count))
            for mine, count in zip(("item", "user"), self.ids, strict=True)
        )
        return csr_array(hstack([items, features, users]))[
            :, self._order(encoding)
        ].sorted_indices()

    def _codes(self, encoding: Encoding) -> np.ndarray:
        return np.pad(self.gated, self.ids)[self._order(encoding)]

    def _fields(self, encoding: Encoding) -> np.ndarray:
        return np.zeros(len(self.gated) + sum(self.ids), int)

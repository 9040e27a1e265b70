"""Everything that a fit produced, and adding rows to it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis import assembly
from bpfis.analysis.tables.labels import Labels
from bpfis.data.encoding import Encoding, Rows, repeats
from bpfis.data.errors import DataError
from bpfis.inference import fold_in
from bpfis.inference.cold_items import with_cold_items
from bpfis.inference.gibbs import can_sample
from bpfis.inference.noise import generator_for
from bpfis.inference.posterior import Posterior
from bpfis.inference.svi import Plan
from bpfis.layout import Layout
from bpfis.model.design import Observations
from bpfis.settings import Settings

# Rows folded in at once, which bounds the sampler's memory.
FOLD_IN_ROWS = {"normal": 20_000, "bernoulli": 20_000, "softmax": 1_000}
# In standard deviations of the ratings. Much further out, single precision loses the other rows.
MAX_DEVIATIONS = 1e5


@dataclass(frozen=True, eq=False)
class Fit:
    settings: Settings  # with every default filled in
    encoding: Encoding
    layout: Layout
    posterior: Posterior
    curves: pd.DataFrame  # by epoch: elbo, validation, temperature

    @property
    def device(self) -> torch.device:
        return self.posterior.design.device

    @property
    def labels(self) -> Labels:
        encoding, layout = self.encoding, self.layout
        sides = encoding.features["name"].to_numpy(object)[layout.side(encoding)]
        items = pd.Series(encoding.items.astype(str), dtype=object)
        titles = items if encoding.titles is None else encoding.titles.fillna(items)
        return Labels(
            encoding.users,
            encoding.items,
            titles.to_numpy(object),
            layout.gated_names(encoding),
            sides,
            layout.centre,
            layout.spread,
        )

    def codes(self, codes: np.ndarray) -> Tensor:
        return torch.tensor(codes, dtype=torch.long, device=self.device)

    def observations(self, rows: Rows) -> Observations:
        return self.layout.observations(self.encoding, rows, self.device)

    def with_rows(self, encoding: Encoding, rows: Rows, new_features: bool) -> "Fit":
        """The fit after `rows`, under an encoding that may know more users and items."""
        old, settings = self.posterior, self.settings
        new = self.layout.observations(encoding, rows, self.device).by_user()
        if new.response is not None and bool((new.response.abs() > MAX_DEVIATIONS).any()):
            raise DataError(
                "rows: a rating is too far from those that the model was fitted on, whose mean "
                f"is {self.layout.centre:g}; check the units, or fit again"
            )
        users = new.user.unique()
        again = old.row_index(users)[1]
        others = old.rows
        if len(again):
            new = old.rows.take(again).then(new)
            kept = repeats(self.layout.rows(encoding, new), encoding.feedback)
            new = new.take(self.codes(np.flatnonzero(kept))).by_user()
            others = old.rows.take((~torch.isin(old.rows.user, users)).nonzero()[:, 0])
        every = others.then(new).by_user()

        design = old.design
        if new_features or len(encoding.items) > design.items or self.layout.ids is not None:
            design = self.layout.design(encoding, self.device)
        else:
            design = design.with_users(len(encoding.users))
        design = assembly.with_groups(settings, encoding, design, every, old.design.owner)
        members = [replace(m, model=replace(m.model, design=design)) for m in old.members]
        if new_features:
            members = [with_cold_items(member, old.rows.item) for member in members]
        posterior = replace(old, members=members, rows=every)
        if len(new) and can_sample(members[0].model):
            counts = posterior.row_index(users)[0].cumsum(0) // FOLD_IN_ROWS[settings.likelihood]
            with torch.inference_mode():
                for part in users.split(counts.unique_consecutive(return_counts=True)[1].tolist()):
                    posterior = fold_in.by_gibbs(posterior, part)
        elif len(new):
            rates = assembly.rates_for(settings, encoding, self.layout, self.device)
            training = training_rows(settings, new, design.items)
            posterior = fold_in.by_svi(posterior, training, plan_for(settings), rates)
        return replace(self, encoding=encoding, posterior=posterior)


def plan_for(settings: Settings) -> Plan:
    assert settings.epochs and settings.learning_rate and settings.kl_weight
    paper = settings.preset == "paper"
    return Plan(
        settings.epochs,
        settings.learning_rate,
        settings.kl_weight,
        settings.seed,
        learn_priors=not paper,
        alternate=paper,
    )


def training_rows(settings: Settings, rows: Observations, items: int) -> Observations:
    """The paper turns implicit feedback into ratings: 1, and 0 for as many unseen items."""
    if settings.preset != "paper" or settings.likelihood != "softmax":
        return rows
    generator = generator_for(rows.user.device, settings.seed)
    drawn = torch.randint(items, rows.item.shape, generator=generator, device=rows.item.device)
    unseen = ~torch.isin(rows.user * items + drawn, rows.user * items + rows.item)
    ones = torch.ones(len(rows), device=drawn.device)
    negatives = replace(rows, item=drawn, response=1 - ones).take(unseen.nonzero()[:, 0])
    return replace(rows, response=ones).then(negatives).by_user()

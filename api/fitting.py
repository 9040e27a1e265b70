"""Running a fit: SVI, then full Gibbs or the history's weights where they are asked for."""

import logging
import math
import sys
from copy import deepcopy
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from bpfis import assembly
from bpfis.data.encoding import Encoding, Rows
from bpfis.data.errors import DataError
from bpfis.fitted import Fit, plan_for, training_rows
from bpfis.inference.blocks import Blocks
from bpfis.inference.cold_items import with_cold_items
from bpfis.inference.conjugate import Rates
from bpfis.inference.errors import Diverged
from bpfis.inference.guide import Guide
from bpfis.inference.history import History
from bpfis.inference.noise import generator_for
from bpfis.inference.posterior import Posterior
from bpfis.inference.refine import FullSampler, kept_sweeps
from bpfis.inference.svi import Trainer
from bpfis.inference.team import Team
from bpfis.inference.validation import METRICS, Validation
from bpfis.layout import Layout
from bpfis.model.design import Design, Observations
from bpfis.model.interactions import Interaction
from bpfis.settings import Settings
from bpfis.storage.checkpoint import Checkpoint

_log = logging.getLogger("bpfis")

HISTORY_PENALTY, HISTORY_STRENGTH = 200.0, 8.0


@dataclass(frozen=True)
class Job:
    """What a fit needs beside its settings."""

    encoding: Encoding
    rows: Rows
    validation: Rows | None
    device: torch.device
    interaction: Interaction | None = None
    progress: bool = False
    team: Team = Team()  # noqa: RUF009
    checkpoint: Checkpoint | None = None

    def say(self, message: str) -> None:
        if self.progress and self.team.rank == 0:
            print(message, file=sys.stderr)

    def discard_checkpoint(self) -> None:
        if self.checkpoint and self.team.rank == 0:
            self.checkpoint.path.unlink(missing_ok=True)

    def bar(self, name: str, total: int, done: int) -> tqdm:
        quiet = not self.progress or self.team.rank > 0
        interval = 0.2 if sys.stderr.isatty() else 10.0
        return tqdm(desc=name, total=total, initial=done, disable=quiet, mininterval=interval)


def prepare(settings: Settings, job: Job) -> tuple[Settings, Layout, Observations, Trainer]:
    """Everything up to the first step."""
    encoding, device = job.encoding, job.device
    assert settings.max_gated is not None
    if settings.preset == "paper":
        layout = Layout.everything(encoding, job.rows)
    else:
        limits = (settings.min_support, settings.max_gated, settings.order)
        layout = Layout.choose(encoding, job.rows, *limits)
    rows = layout.observations(encoding, job.rows, device).by_user()
    design = assembly.with_groups(settings, encoding, layout.design(encoding, device), rows)
    settings = _sized(settings, design, rows, job.team)
    rates = assembly.rates_for(settings, encoding, layout, device)
    guide = assembly.empty_guide(settings, encoding, design, rates, job.interaction)
    _describe(settings, guide, rows, job)

    assert settings.batch_size is not None
    training = training_rows(settings, rows, design.items)
    blocks = Blocks(guide.model, training, settings.batch_size, job.team)
    guide.keys = blocks.keys
    guide.initialise(settings.seed)
    trainer = Trainer(guide, blocks, plan_for(settings), rates)
    if (check := _validation(settings, job, layout, guide)) is not None:
        trainer.validate = lambda guide: check(Posterior([guide], rows, settings.seed))
    return settings, layout, rows, trainer


def fit(settings: Settings, job: Job) -> Fit:
    """`settings` are resolved for the likelihood."""
    stage, saved = job.checkpoint.load() if job.checkpoint else ("", {})
    settings, layout, rows, trainer = prepare(settings, job)
    guide = trainer.guide
    if stage:
        trainer.restore(saved)
        job.say(f"Resuming after epoch {len(trainer.history)}")
    with job.bar("SVI", trainer.plan.epochs, len(trainer.history)) as bar:
        for _ in trainer.epochs():
            if job.checkpoint:
                job.checkpoint.offer("svi", trainer.state)
            bar.update()
    trainer.collect()
    curves = _curves(trainer, settings, layout, len(rows))

    members = [with_cold_items(guide, rows.item)]
    if settings.refine:
        members = _refine(settings, job, trainer, rows, saved if stage == "gibbs" else {})
        settings = replace(settings, pairs="exact")
    del trainer, saved
    posterior = Posterior(members, rows, settings.seed)
    if settings.history:
        posterior = _with_history(
            posterior, _validation(settings, replace(job, team=Team()), layout, guide)
        )
    return Fit(settings, job.encoding, layout, posterior, curves)


def _sized(settings: Settings, design: Design, rows: Observations, team: Team) -> Settings:
    """Fill in the settings that depend on the size of the data."""
    if settings.pairs == "auto":
        terms = assembly.listed_terms(settings, design, rows) / team.size
        many = terms > assembly.MAX_LISTED_TERMS and settings.rule.has_coin and not settings.preset
        settings = replace(settings, pairs="pooled" if many else "exact")
    if settings.batch_size is None:
        # A CPU is quickest when a step fits its cache; a GPU needs large steps to be kept busy.
        most = 1 << (15 if design.device.type == "cpu" else 20)
        most >>= 2 if settings.likelihood == "softmax" else 0
        settings = replace(settings, batch_size=min(max(len(rows) // 5, 2048), most))
    return settings


def _describe(settings: Settings, guide: Guide, rows: Observations, job: Job) -> None:
    design, structure = guide.model.design, guide.model.structure
    if settings.model == "afm" and any(
        bool((matrix.weights < 0).any()) for matrix in (design.item_gated, rows.gated)
    ):
        raise DataError(
            "the model afm weighs pairs by their values, so it takes no numeric features"
        )
    job.say(
        f"{len(rows):,} rows, {design.users:,} users, {design.items:,} items; "
        f"{design.features:,} features {'have selections' if structure.selects else 'interact'}, "
        f"{len(design.side_field):,} are added to their user or item"
    )
    if structure.pooled:
        _log.warning(
            "Pairs are pooled: training replaces each pair's coin by its mean, an approximation. "
            "pairs='exact' keeps every coin."
        )


def _validation(settings: Settings, job: Job, layout: Layout, guide: Guide) -> Validation | None:
    if job.validation is None:
        return None
    rows = layout.observations(job.encoding, job.validation, job.device)
    if job.team.size > 1:
        rows = rows.of_users(guide.keys["user"])
    if settings.likelihood == "softmax":
        rows = rows.take((rows.item >= 0).nonzero()[:, 0])
    if not job.team.sum(rows.user.new_tensor(len(rows))):
        raise DataError("validation: none of its rows has a user and an item that can be scored")
    return Validation(rows, settings.likelihood, job.team, bool(guide.modules()))


def _curves(trainer: Trainer, settings: Settings, layout: Layout, rows: int) -> pd.DataFrame:
    curves = pd.DataFrame(trainer.history, columns=["elbo", "validation", "temperature"])
    curves.insert(0, "epoch", range(1, len(curves) + 1))
    curves["elbo"] = curves["elbo"] / rows - math.log(layout.spread)
    curves["validation"] *= -1 if settings.likelihood == "softmax" else layout.spread
    curves.attrs = {"metric": METRICS[settings.likelihood], "best_epoch": trainer.best_epoch}
    return curves


def _refine(
    settings: Settings, job: Job, trainer: Trainer, rows: Observations, saved: dict[str, Tensor]
) -> list[Guide]:
    rates: Rates = trainer.rates
    generator = generator_for(job.device, settings.seed, len(saved))
    sampler = FullSampler(trainer.guide, rows, rates, generator)
    members, start = [], 0
    if saved:
        start, blank = int(saved["sweeps"]), sampler.snapshot()
        for number in range(int(saved["draws"])):
            members.append(
                replace(blank, model=replace(blank.model, hyper=deepcopy(blank.model.hyper)))
            )
            prefix = f"draw{number}/"
            members[-1].restore({n.removeprefix(prefix): t for n, t in saved.items()})
        sampler = FullSampler(members.pop(), rows, rates, generator)

    warm_up, kept = kept_sweeps(settings.sweeps)
    with job.bar("Gibbs", settings.sweeps, start) as bar:
        for sweep in range(start, settings.sweeps):
            sampler.sweep(warming=sweep < warm_up)
            if sweep in kept:
                members.append(sampler.snapshot())

            def state(done: int = sweep + 1) -> dict[str, Tensor]:
                draws = [*members, sampler.snapshot()]
                state = {
                    f"draw{i}/{n}": t for i, d in enumerate(draws) for n, t in d.state().items()
                }
                counts = {"sweeps": torch.tensor(done), "draws": torch.tensor(len(draws))}
                return trainer.state() | state | counts

            if job.checkpoint:
                job.checkpoint.offer("gibbs", state)
            bar.update()
    if not all(bool(tensor.isfinite().all()) for tensor in members[-1].state().values()):
        raise Diverged("the Gibbs sampler diverged; fit without refine='gibbs'")
    return members


def _with_history(posterior: Posterior, validate: Validation | None) -> Posterior:
    """Add the history's weights, at the strength that validation rows prefer."""
    history = History.fit(posterior.rows, HISTORY_PENALTY)
    scales = (1.0,) if validate is None else (1.0, 0.0, 0.5, 2.0, 4.0)
    options = [
        replace(posterior, history=replace(history, strength=HISTORY_STRENGTH * scale))
        for scale in scales
    ]
    return options[0] if validate is None else min(options, key=validate)

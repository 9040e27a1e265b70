"""Running a fit: SVI, then full Gibbs and the history where they are asked for."""

import logging
import sys
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from bpfis.data.encoding.feedback import RATINGS
from bpfis.data.errors import DataError
from bpfis.fitting import assembly, planning, preset
from bpfis.fitting.checkpoint import Checkpoint
from bpfis.fitting.fit import Fit
from bpfis.fitting.reading import Encoded
from bpfis.fitting.tensorizer import Tensorizer
from bpfis.inference.addons.profiles import Profiles
from bpfis.inference.chains import DRAWS, FullChains
from bpfis.inference.mean_field import MeanFieldFit
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Posterior, Variational
from bpfis.inference.structured.fitting import Course, StructuredFit, batches_of, keys_of
from bpfis.inference.svi.blocks import Blocks
from bpfis.inference.svi.guide import Guide
from bpfis.inference.team import SOLO, Team
from bpfis.inference.validation import Validation
from bpfis.model.sparse.batch import Keys
from bpfis.model.sparse.design import Observations
from bpfis.model.terms.networks import Attentional, Interaction
from bpfis.ranking.history import History
from bpfis.ranking.tuning import fit_history, set_aside
from bpfis.settings import Settings

_log = logging.getLogger("bpfis")


@dataclass(frozen=True)
class Job:
    """What a fit needs beside its settings."""

    data: Encoded
    device: torch.device
    interaction: Interaction | None = None
    progress: bool = False
    team: Team = SOLO
    checkpoint: Checkpoint | None = None
    traced: int = 0  # how many sweeps of each chain to log, for an export

    def say(self, message: str) -> None:
        if self.progress and self.team.rank == 0:
            print(message, file=sys.stderr)

    def bar(self, name: str, total: int | None, done: int) -> tqdm:
        quiet = not self.progress or self.team.rank > 0
        interval = 0.2 if sys.stderr.isatty() else 10.0
        return tqdm(desc=name, total=total, initial=done, disable=quiet, mininterval=interval)


def prepare(
    settings: Settings, job: Job
) -> tuple[Settings, Tensorizer, Observations, MeanFieldFit | StructuredFit]:
    """Everything up to the first step, from resolved settings."""
    (encoding, encoded, _), device = job.data, job.device
    holders = job.team.holders
    kind = preset.PaperTensorizer if settings.preset else Tensorizer
    tensorizer = kind.choose(encoding, encoded, settings, holders)
    rows = tensorizer.observations(encoding, encoded, device).by_user()
    if job.team.sharded:
        counts = rows.item.bincount(minlength=len(encoding.items))
        tensorizer = replace(tensorizer, elsewhere=holders.sum(counts) - counts)
    design = assembly.with_groups(settings, encoding, tensorizer.design(encoding, device), rows)
    if settings.who_rated and encoding.feedback is RATINGS:
        tensorizer = replace(tensorizer, profiles=Profiles.fit(rows, design, holders))
    system = assembly.system_for(settings, job.interaction, encoding.has_items)
    settings, sets, notes = planning.sized(
        settings, system, encoding.feedback, design, rows, job.team
    )
    for note in notes if job.team.rank == 0 else ():
        _log.warning(note)
    tensorizer = replace(tensorizer, kept_sets=sets)
    design = tensorizer.with_rows(replace(design, kept_sets=sets), rows)
    guide = assembly.empty_guide(settings, encoding, tensorizer, design, job.interaction)
    _describe(settings, guide, rows, job)

    assert settings.batch_size and settings.learning_rate
    trainer: MeanFieldFit | StructuredFit
    if settings.structured(guide.model.system):
        batches = batches_of(guide.model, rows, settings.batch_size, job.team)
        guide = _started(guide, keys_of(guide.model, batches, job.team), rows, holders)
        guide.at_priors(holders.total(design.users))
        course = Course(
            settings.epochs,
            settings.seed,
            True,
            not settings.refine,
            min(settings.learning_rate, 1),
        )
        trainer = StructuredFit(
            Variational.of(guide, rows, settings.seed), batches, course, job.team
        )
        trainer.check = _validation(job, tensorizer, guide)
        return settings, tensorizer, rows, trainer
    training = preset.training_rows(settings, rows, design.items)
    if settings.history and not encoding.feedback.responds and job.data.validation is None:
        # The history's strength is judged on the rest.
        training = set_aside(rows, settings.seed, encoding.feedback.repeats)[0]
    blocks = Blocks(guide.model, training, settings.batch_size, job.team)
    guide = _started(guide, blocks.keys, training, holders)
    guide.initialise(settings.seed)
    start, check = Variational.of(guide, rows, settings.seed), _validation(job, tensorizer, guide)
    trainer = MeanFieldFit(start, blocks, planning.steps_of(settings), check)
    return settings, tensorizer, rows, trainer


def _started(guide: Guide, keys: Keys, rows: Observations, holders: Team) -> Guide:
    guide = assembly.over(guide, keys)
    if rows.response is not None:
        constant = guide.model.system.likelihood.best_constant(rows.response)
        guide.hyper["offset"] = holders.sum(constant) / holders.size
    return guide


def train(asked: Settings, settings: Settings, job: Job) -> Fit:
    stage, saved = job.checkpoint.load() if job.checkpoint else ("", {})
    settings, tensorizer, rows, trainer = prepare(settings, job)
    if stage:
        trainer.restore(saved)
        job.say(f"Resuming after epoch {len(trainer.records)}")
    with job.bar("SVI", trainer.total, len(trainer.records)) as bar:
        for _ in trainer.epochs():
            if job.checkpoint:
                job.checkpoint.offer("svi", trainer.state)
            bar.update()
        bar.total = bar.n
    curves = _curves(trainer, settings, tensorizer, job.team.holders.total(len(rows)))
    settings = replace(settings, epochs=settings.epochs or len(curves))
    posterior: Posterior = trainer.posterior()
    check, slow = trainer.check, bool(trainer.guide.modules())
    # A study reports on the guide that its chains start from, where that was fitted to the end.
    reported = job.traced and settings.refine and settings.structured(posterior.system)
    starts = [posterior] if reported else []
    of_svi = trainer.state() if job.checkpoint else {}
    del trainer  # chains on large data need the room
    if settings.refine:
        chains = FullChains(posterior, settings.chains, settings.sweeps, job.traced)
        del posterior
        _refine(chains, job, of_svi, under("gibbs", saved))
        settings = replace(settings, sweeps=chains.done)
        posterior = draws = chains.posterior()
        posterior.starts.extend(starts)
        ends = chains.length.ends()
        del chains
        if check is not None:
            places = range(len(ends))[:: -(-len(ends) // DRAWS)]
            losses = pd.Series(check.running(map(draws.at, places)))
            ends = [ends[n] for n in places]
            losses = posterior.system.likelihood.loss_in_units(losses, tensorizer.spread)
            curves.attrs["chains"] = {"sweep": ends, "validation": losses.tolist()}
    del of_svi, saved
    history = _history(posterior, job, tensorizer, slow) if settings.history else None
    encoding = job.data.encoding
    fit = Fit(asked, settings, job.interaction, encoding, tensorizer, posterior, history, curves)
    # Tables of selections flag their own cells, and warn when they are asked for.
    if asked.sweeps or posterior.verdict is None or posterior.verdict.predicts:
        job.say(fit.method(advise=False)[1])
    else:
        warnings.warn(fit.method()[1], stacklevel=6)
    return fit


def _describe(settings: Settings, guide: Guide, rows: Observations, job: Job) -> None:
    design, system = guide.model.design, guide.model.system
    if isinstance(system.network, Attentional) and any(
        bool((matrix.weights < 0).any()) for matrix in (design.item_gated, rows.gated)
    ):
        raise DataError(
            "the model afm weighs pairs by their values, so it takes no numeric features"
        )
    count, users = (job.team.holders.total(size) for size in (len(rows), design.users))
    items = f", {design.items:,} items" * job.data.encoding.has_items
    job.say(
        f"{count:,} rows, {users:,} users{items}; "
        f"{design.features:,} features {'have selections' if system.selects else 'interact'}, "
        f"{len(design.side_field):,} are added to their user or item"
    )
    could_gate = design.item_side.entries or (rows.side.entries and rows.response is not None)
    if system.selects and could_gate and settings.max_gated and not design.features:
        warnings.warn(
            f"No feature has a selection, because none is in {settings.min_support} rows and out "
            "of as many. A lower `min_support=` gives some of them one.",
            stacklevel=8,
        )
    if system.pooled:
        learns = settings.learn_rates and not system.tastes
        learned = " One pi2 is learned for all pairs." if learns else ""
        _log.warning(
            "Pairs are pooled: training replaces each pair's coin by its mean, an approximation."
            f"{learned} `pairs='exact'` keeps every coin."
        )


def _validation(job: Job, tensorizer: Tensorizer, guide: Guide) -> Validation | None:
    if job.data.validation is None:
        return None
    rows = _held_out(job, tensorizer)
    if job.team.size > 1:
        rows = rows.of_users(guide.keys["users"])
    if rows.response is None:
        rows = rows.take((rows.item >= 0).nonzero()[:, 0])
    if not job.team.sum(rows.user.new_tensor(len(rows))):
        if job.data.encoding.feedback.repeats:
            return None
        raise DataError("validation: none of its rows has a user and an item that can be scored")
    return Validation(rows, guide.model.system.likelihood, job.team, bool(guide.modules()))


def _curves(
    trainer: MeanFieldFit | StructuredFit, settings: Settings, units: Tensorizer, rows: int
) -> pd.DataFrame:
    curves = pd.DataFrame(trainer.records, columns=["elbo", "validation", "temperature"])
    curves.insert(0, "epoch", range(1, len(curves) + 1))
    likelihood = settings.own("likelihood")
    curves["elbo"] = curves["elbo"] / rows - likelihood.log_unit(units.spread)
    if likelihood.chooses:
        curves["validation"] *= -1
    else:
        likelihood = trainer.guide.model.system.likelihood
        curves["validation"] = likelihood.loss_in_units(curves["validation"], units.spread)
    curves.attrs = {"metric": likelihood.metric, "best_epoch": trainer.best_epoch}
    return curves


def _refine(chains: FullChains, job: Job, of_svi: dict, saved: dict) -> None:
    if saved:
        chains.restore(saved)
    with job.bar("Gibbs", chains.most, chains.done) as bar:
        for _ in chains.sweeps():
            if job.checkpoint:
                job.checkpoint.offer("gibbs", lambda: of_svi | nested(gibbs=chains.state()))
            bar.update(chains.done - bar.n)
        bar.total = chains.done


def _history(posterior: Posterior, job: Job, tensorizer: Tensorizer, slow: bool) -> History:
    repeats = job.data.encoding.feedback.repeats
    if job.data.validation is None:
        past, held = set_aside(posterior.rows, posterior.seed, repeats)
    else:
        past, held = posterior.rows, _held_out(job, tensorizer)
    return fit_history(posterior, past, held, slow, job.team.holders, repeats)


def _held_out(job: Job, tensorizer: Tensorizer) -> Observations:
    """Scores are judged by the items that are new to a user. Habits see to the others."""
    encoding, rows, held = job.data
    assert held is not None
    if encoding.feedback.repeats:
        held = held.where(~np.isin(held.pairs(), rows.pairs()))
    return tensorizer.observations(encoding, held, job.device)

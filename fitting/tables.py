"""A whole fit, from the user's tables: its workers, its number of groups and its checkpoint."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from bpfis.data.encoding import Tables
from bpfis.fitting import planning, reading
from bpfis.fitting.checkpoint import Checkpoint, TeamCheckpoint, discard, fingerprint
from bpfis.fitting.devices import choose_device, readied, worker_device
from bpfis.fitting.fit import Fit
from bpfis.fitting.training import Job, train
from bpfis.inference.errors import Diverged
from bpfis.inference.team import SOLO, Team
from bpfis.inference.validation import Validation
from bpfis.isolation import isolated
from bpfis.model.terms.networks import Interaction
from bpfis.settings import Settings

GROUP_COUNTS = (1, 2, 4, 8)


@isolated()
def fit_tables(
    asked: Settings,
    ratings: pd.DataFrame | str | os.PathLike[str],
    item_features: Tables = None,
    user_features: Tables = None,
    *,
    interaction: Interaction | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    **options: Any,
) -> Fit:
    """`options` go to `reading.read`. The caller deletes the checkpoint once the fit is safe."""
    folder = reading.folder_of(ratings)
    if distributed and options.get("choice_set") is not None:
        raise ValueError("choice sets are fitted in one process")
    team = _team(asked, folder is not None) if distributed else SOLO
    device = readied((worker_device if distributed else choose_device)(asked.device))
    if folder and team.sharded:
        data = reading.read_shard(asked, folder, item_features, user_features, team, **options)
    else:
        table = folder.whole() if folder else ratings
        data = reading.read(asked, table, item_features, user_features, **options)
        del table
    return fit_job(asked, Job(data, device, interaction, progress, team), checkpoint)


def job_for(
    asked: Settings,
    data: reading.Encoded,
    interaction: Interaction | None = None,
    progress: bool = False,
) -> Job:
    """For one process."""
    return Job(data, readied(choose_device(asked.device)), interaction, progress)


def fit_job(asked: Settings, job: Job, checkpoint: str | os.PathLike[str] | None = None) -> Fit:
    """A fit of tables that have been read."""
    (encoding, rows, _), team = job.data, job.team
    settings, notes = planning.for_data(asked, encoding, rows, job.interaction, team)
    job.say("\n".join([*notes, encoding.columns.to_string(index=False)]))
    if settings.groups == "auto":
        settings = replace(settings, groups=_best_groups(settings, job))
    identity = _identity(settings, job) if checkpoint is not None or team.sharded else ""
    if checkpoint is not None:
        kind = Checkpoint if team.size == 1 else TeamCheckpoint
        job = replace(job, checkpoint=kind(checkpoint, identity, team, job.device))
    try:
        fit = train(asked, settings, job)
    except Diverged:
        discard(checkpoint)  # it would stand in the way of other settings
        raise
    return replace(fit, stamp=identity) if team.sharded else fit


def _team(settings: Settings, partitioned: bool) -> Team:
    if not torch.distributed.is_initialized():
        raise ValueError("distributed=True needs torch.distributed.init_process_group first")
    if settings.refine == "gibbs" or settings.groups == "auto":
        raise ValueError("`refine='gibbs'` and `groups='auto'` run in one process")
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    clustered = settings.share_selections and not settings.segments
    if partitioned and size > 1 and (settings.preset or clustered):
        raise ValueError("a preset, or groups that share selections, need one table, not a folder")
    return Team(rank, size, partitioned and size > 1)


def _identity(settings: Settings, job: Job) -> str:
    """What a checkpoint must match: all that the result of a fit depends on."""
    meta, arrays = job.data.encoding.state()
    parts = list(arrays.values())
    for rows in (job.data.rows, job.data.validation):
        if rows is not None:
            parts += [rows.user, rows.item, rows.context.indices, rows.context.data]
            parts += [
                x for x in (rows.response, rows.time, rows.weight, rows.choice) if x is not None
            ]
    description = [settings.as_json(), meta["users"], meta["items"], job.team.size, job.device.type]
    if job.interaction is not None:
        description.append(type(job.interaction).__qualname__)
        parts += [tensor.cpu().numpy() for tensor in job.interaction.state_dict().values()]
    return fingerprint(job.team.gather(fingerprint(description, parts)), [])


def _best_groups(settings: Settings, job: Job) -> int:
    """The number of groups that does best on validation rows; a tenth is held out if need be."""
    encoding, rows, validation = job.data
    if validation is None:
        if len(rows) < 10:
            return 1
        held = np.random.default_rng(settings.seed).permutation(len(rows)) % 10 == 1
        rows, validation = rows.where(~held), rows.where(held)
    quiet = replace(job, data=reading.Encoded(encoding, rows, validation), progress=False)
    losses = {}
    for groups in GROUP_COUNTS:
        trial = replace(settings, groups=groups, history=False, refine=None)
        fit = train(trial, trial, quiet)
        held_out = fit.observations(validation)
        held_out = held_out.take((held_out.item >= 0).nonzero()[:, 0])
        losses[groups] = Validation(held_out, fit.likelihood, job.team, False)(fit.posterior)
        job.say(f"{groups} groups: validation loss {losses[groups]:.4f}")
    return min(losses, key=losses.__getitem__)

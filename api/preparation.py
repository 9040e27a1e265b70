"""What `Recommender.fit` settles before it starts: its workers, its identity, its groups."""

from dataclasses import replace

import numpy as np
import torch

from bpfis import fitting
from bpfis.inference.team import Team
from bpfis.inference.validation import Validation
from bpfis.settings import Settings
from bpfis.storage.checkpoint import fingerprint

GROUP_COUNTS = (1, 2, 4, 8)


def team_for(settings: Settings) -> Team:
    if not torch.distributed.is_initialized():
        raise ValueError("distributed=True needs torch.distributed.init_process_group first")
    if settings.refine or settings.groups == "auto":
        raise ValueError("refine='gibbs' and groups='auto' run in one process")
    return Team(torch.distributed.get_rank(), torch.distributed.get_world_size())


def identity(settings: Settings, job: fitting.Job) -> str:
    """What a checkpoint must match: all that the result of a fit depends on."""
    meta, arrays = job.encoding.state()
    parts = list(arrays.values())
    for rows in (job.rows, job.validation):
        if rows is not None:
            parts += [rows.user, rows.item, rows.context.indices, rows.context.data]
            parts += [] if rows.response is None else [rows.response]
    description = [settings.as_json(), meta["users"], meta["items"], job.team.size, job.device.type]
    if job.interaction is not None:
        description.append(type(job.interaction).__qualname__)
        parts += [tensor.cpu().numpy() for tensor in job.interaction.state_dict().values()]
    return fingerprint(description, parts)


def best_groups(settings: Settings, job: fitting.Job) -> int:
    """The number of groups that does best on validation rows; a tenth is held out if need be."""
    rows = job.rows
    if job.validation is None:
        if len(rows) < 10:
            return 1
        held = np.random.default_rng(settings.seed).permutation(len(rows)) % 10 == 1
        job = replace(job, rows=rows.where(~held), validation=rows.where(held))
    assert job.validation is not None
    losses = {}
    for groups in GROUP_COUNTS:
        trial = replace(settings, groups=groups, refine=None, history=False)
        fit = fitting.fit(trial, replace(job, progress=False))
        held_out = fit.observations(job.validation)
        held_out = held_out.take((held_out.item >= 0).nonzero()[:, 0])
        losses[groups] = Validation(held_out, settings.likelihood, job.team, False)(fit.posterior)
        job.say(f"{groups} groups: validation loss {losses[groups]:.4f}")
    return min(losses, key=losses.__getitem__)

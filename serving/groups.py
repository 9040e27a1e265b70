"""Groups of users, and the rates at which they select, as tables."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.fitting import assembly
from bpfis.fitting.fit import Fit


def names(fit: Fit) -> list[str]:
    settings, design = fit.settings, fit.posterior.design
    if settings.segments:
        codes = assembly.segment_features(settings, fit.encoding)
        segments = fit.encoding.features["name"].iloc[codes].tolist()
        return ["no segment", *segments] if settings.share_selections else segments
    count = fit.posterior.model.priors.groups
    count = count if design.owner is None else int(design.owner.max()) + 1
    return [str(number + 1) for number in range(count)] if count > 1 else ["everyone"]


def membership(fit: Fit, users: Tensor) -> pd.DataFrame:
    groups, design = names(fit), fit.posterior.design
    if design.owner is not None:
        chance = np.eye(len(groups))[design.owner[users].cpu().numpy()]
    elif fit.posterior.model.priors.groups > 1:
        chance = fit.selections().membership(users)
    else:
        groups, chance = groups[:1], np.ones((len(users), 1))
    ids = fit.encoding.users[users.cpu().numpy()].repeat(len(groups))
    return pd.DataFrame({"user": ids, "group": groups * len(users), "probability": chance.ravel()})


def rates(fit: Fit) -> pd.DataFrame:
    """Where a group shares one set of selections, its rate is that selection's probability."""
    groups, posterior, features = names(fit), fit.posterior, fit.labels.features
    design, shape = posterior.design, (len(groups), len(features))
    hypers, priors = posterior.hypers, posterior.model.priors
    if design.owner is not None:
        cells = torch.arange(shape[0] * shape[1], device=fit.device)
        rate = posterior.means({"cells": cells})[0]["gate"].view(shape)
        sizes = design.owner.bincount(minlength=len(groups)).float()
    else:
        rate = torch.stack([hyper["gate/rate"].T for hyper in hypers]).mean(0).expand(shape)
        rate = rate if posterior.system.selects else torch.ones_like(rate)
        everyone = torch.arange(design.users, device=fit.device)
        sizes = torch.stack([priors.membership(everyone, h).sum(0) for h in hypers]).mean(0)
    table = pd.DataFrame(
        {
            "group": np.repeat(groups, len(features)),
            "feature": np.tile(features, len(groups)),
            "rate": rate.double().cpu().numpy().ravel(),
            "users": sizes.expand(len(groups)).double().cpu().numpy().repeat(len(features)),
        }
    )
    if posterior.system.heredity and posterior.system.heredity.has_coin:
        table.attrs["pi2"] = float(torch.stack([h["coin2/rate"].mean() for h in hypers]).mean())
    return table

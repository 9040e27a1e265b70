"""Making room in a fit for categories that it has not met. They are always on, with no gate."""

from dataclasses import replace

import numpy as np
import torch

from bpfis.data.encoding import Encoding
from bpfis.fitting.fit import Fit


def widened(fit: Fit, encoding: Encoding) -> Fit:
    """The same fit, over `encoding`'s features. Its design is for the caller to complete."""
    old, codes = fit.posterior, encoding.codes_of(fit.encoding)
    tensorizer = fit.tensorizer.renumbered(codes)
    design = replace(tensorizer.design(encoding, fit.device), owner=old.design.owner)
    sides = codes[fit.tensorizer.side(fit.encoding)]
    place = fit.codes(np.searchsorted(tensorizer.side(encoding), sides))
    context = old.rows.side.renumbered(place[old.rows.side.columns], len(design.side_field))
    model, keys = old.model.on(design), dict(old.keys)
    hypers = old.hypers
    if "sides" in keys:
        keys["sides"] = place[keys["sides"]]
        # A column whose features all had gates needs a prior for those that have none.
        start, (now, then) = model.priors.start(old.system), (design, old.design)
        fields = torch.stack([now.side_field[place], then.side_field]).unique(dim=1)
        hypers = [
            hyper
            | {
                name: start[name].index_copy(0, fields[0], hyper[name][fields[1]])
                for name in ("side/loc", "side/scale")
            }
            for hyper in hypers
        ]
    posterior = replace(old, model=model, keys=keys, rows=replace(old.rows, side=context))
    return replace(fit, tensorizer=tensorizer, posterior=posterior.with_hypers(hypers))

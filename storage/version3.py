"""A saved model of format version 3, rewritten as one of version 4."""

from typing import Any

import numpy as np
import torch

from bpfis.fitting import preset
from bpfis.model.priors import logit


def upgraded(
    meta: dict[str, Any], old: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Under implicit feedback it has two sets of rates, and keeps those that its tables used.

    Its gates keep their probabilities, and so it keeps its scores. Its records of convergence,
    updates and shards are among its curves.
    """
    arrays = dict(old)
    if (rates := arrays.pop("sampled_rates", None)) is not None:
        own = arrays["member0/gate/rate"]
        if rates.shape != own.shape or not ((rates > 0) & (rates < 1)).all():
            raise ValueError("its features' rates are damaged")
        shift = (logit(torch.from_numpy(own)) - logit(torch.from_numpy(rates))).flatten().numpy()
        evidence = arrays["member0/table/gate"] + shift[arrays["keys/cells"] % len(shift)]
        arrays |= {"member0/gate/rate": rates, "member0/table/gate": evidence}
    curves = dict(meta["curves"])
    verdict = curves.pop("gibbs", None)
    if verdict is not None:  # format version 2 did not ask for precision
        verdict = {"precise": verdict["converged"]} | verdict
    records = {
        "verdict": verdict,
        "updates": curves.pop("updates", 0),
        "stamp": curves.pop("fit", ""),
    }
    rules = dict(meta["encoding"]["rules"])
    rules.pop("positions", None)  # the columns that number alternatives, which only its fit needed
    encoding = meta["encoding"] | {"rules": rules}
    settings = meta["settings"]  # which under the preset named parts that it never had
    settings = settings | preset.OFF if settings["preset"] else settings
    return meta | records | {"settings": settings, "curves": curves, "encoding": encoding}, arrays

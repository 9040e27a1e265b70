"""Learning how large each table's weights are, by stretching a table and its prior together.

EM finds a prior's scale slowly when most rows are weakly informed, since those rows only echo
the prior. Under any slab a stretch leaves the KL as it is, so it follows the likelihood alone,
and it moves every row at once (parameter expansion).
"""

import torch

from bpfis.inference.svi.guide import Guide
from bpfis.inference.svi.optimizer import RowAdam
from bpfis.model.terms.scoring import Values


def stretch(guide: Guide, gradients: Values, optimizer: RowAdam, rate: float) -> None:
    """One step. gradients: by site, the log-likelihood's in each column's log-stretch."""
    gradients = {name: gradient.clone() for name, gradient in gradients.items()}
    if "user" in gradients and "item" in gradients:
        # Mean-field would shrink user × item to nothing, and predict worse for it. So the
        # users' embeddings may grow only as the items' shrink.
        balance = gradients["user"][1:] - gradients["item"][1:]
        gradients["user"][1:], gradients["item"][1:] = balance, -balance
    for name, gradient in gradients.items():
        embedding = gradient[int(guide.sites[name].scalar) :]
        embedding.fill_(embedding.sum())
        step = torch.zeros_like(gradient)
        optimizer.ascend(f"stretch/{name}", step, gradient, rate)
        guide.tables[name][:, 0] *= step.exp()
        guide.tables[name][:, 1] += step
        parts = (f"{name}/{part}" for part in ("loc", "scale", "slope", "slope_scale"))
        for part in guide.hyper.keys() & parts:
            guide.hyper[part] = guide.hyper[part] * step.exp()

"""Saved models. docs/reference.md describes the format."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis import assembly
from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.fitted import Fit
from bpfis.inference.errors import FitError
from bpfis.inference.history import History
from bpfis.inference.posterior import Posterior
from bpfis.layout import Layout
from bpfis.model.design import Observations
from bpfis.model.interactions import Interaction
from bpfis.model.matrix import Sparse
from bpfis.settings import Settings
from bpfis.storage import archive

VERSION = 1


def save(fit: Fit, asked: Settings, interaction: Interaction | None, path: archive.Path) -> None:
    posterior, layout, rows = fit.posterior, fit.layout, fit.posterior.rows
    tensors: dict[str, Tensor | None] = {"owner": posterior.design.owner}
    tensors |= {"rows/user": rows.user, "rows/item": rows.item, "rows/response": rows.response}
    tensors |= _matrix("rows/gated", rows.gated) | _matrix("rows/side", rows.side)
    tensors |= {f"keys/{space}": keys for space, keys in posterior.members[0].keys.items()}
    for number, member in enumerate(posterior.members):
        state = member.state()
        if not _finite(state):
            raise FitError("the model holds values that are not finite, so it was not saved")
        tensors |= {f"member{number}/{name}": tensor for name, tensor in state.items()}
    if history := posterior.history:
        tensors |= {"history/items": history.items} | _matrix("history/weights", history.weights)

    encoding, arrays = fit.encoding.state()
    arrays = {f"encoding/{name}": array for name, array in arrays.items()}
    arrays |= {name: t.cpu().contiguous().numpy() for name, t in tensors.items() if t is not None}
    arrays |= {"gated": layout.gated} | {
        f"curves/{c}": fit.curves[c].to_numpy() for c in fit.curves
    }
    meta = {
        "asked": asked.as_json(),
        "settings": fit.settings.as_json(),
        "encoding": encoding,
        "layout": {"centre": layout.centre, "spread": layout.spread, "ids": layout.ids},
        "members": len(posterior.members),
        "history_strength": history.strength if history else None,
        "interaction": None if interaction is None else type(interaction).__qualname__,
        "curves": fit.curves.attrs,
    }
    archive.write(path, "model", VERSION, meta, arrays)


def load(
    path: archive.Path, device: torch.device, interaction: Interaction | None
) -> tuple[Fit, Settings, Interaction | None]:
    """The fit, the settings that were asked for, and `interaction` if the model runs it."""
    meta, arrays = archive.read(path, "model", VERSION)
    if meta.get("interaction") and interaction is None:
        raise DataError(
            f"{path}: this model runs the module {meta['interaction']}; "
            "pass one to bpfis.load as interaction="
        )
    try:
        own = interaction if meta["interaction"] else None
        fit = _rebuilt(meta, arrays, device, own)
        _check(fit.posterior)
        return fit, Settings.from_json(meta["asked"]), own
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{path}: its parts do not fit together ({cause})") from error


def _rebuilt(
    meta: dict[str, Any],
    arrays: dict[str, np.ndarray],
    device: torch.device,
    interaction: Interaction | None,
) -> Fit:
    def under(prefix: str) -> dict[str, np.ndarray]:
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    def tensors(prefix: str) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array).to(device) for name, array in under(prefix).items()}

    def matrix(name: str, width: int) -> Sparse:
        parts = tensors(f"{name}/")
        return Sparse(parts["starts"], parts["columns"], parts.get("values"), width)

    settings = Settings.from_json(meta["settings"])
    kinds = {"normal": "ratings", "bernoulli": "clicks", "softmax": "choices"}
    meta["encoding"]["feedback"] = kinds[settings.likelihood]
    encoding = Encoding.from_state(meta["encoding"], under("encoding/"))
    ids = meta["layout"]["ids"]
    layout = Layout(arrays["gated"], **meta["layout"] | {"ids": ids and tuple(ids)})
    design, columns = layout.design(encoding, device), tensors("rows/")
    rows = Observations(
        columns["user"],
        columns["item"],
        matrix("rows/gated", design.features),
        matrix("rows/side", len(design.side_field)),
        columns.get("response"),
    )
    design = assembly.with_groups(settings, encoding, design, rows, tensors("owner").get(""))
    rates = assembly.rates_for(settings, encoding, layout, device)
    blank = assembly.empty_guide(settings, encoding, design, rates, interaction)
    members, keys = [], tensors("keys/")
    for number in range(meta["members"]):
        model = replace(blank.model, hyper=deepcopy(blank.model.hyper))
        members.append(replace(blank, model=model, keys=keys))
        members[-1].restore(tensors(f"member{number}/"))
    history = None
    if meta["history_strength"] is not None:
        items = tensors("history/")["items"]
        history = History(items, matrix("history/weights", len(items)), meta["history_strength"])
    curves = pd.DataFrame(under("curves/"))
    curves.attrs = meta["curves"]
    return Fit(settings, encoding, layout, Posterior(members, rows, settings.seed, history), curves)


def _check(posterior: Posterior) -> None:
    """Refuse now what would otherwise surface later, as an index error or a NaN."""
    design, rows = posterior.design, posterior.rows
    for codes, count in ((rows.user, design.users), (rows.item, design.items)):
        if len(codes) != len(rows.side) or bool(((codes < 0) | (codes >= count)).any()):
            raise ValueError("its rows do not match its users and items")
    for member in posterior.members:
        for name, site in member.sites.items():
            shape = (len(member.keys[site.space]), *((2, site.width) if site.width else ()))
            if member.tables[name].shape != shape:
                raise ValueError(f"the table {name} has the wrong shape")
        if not _finite(member.state()):
            raise ValueError("it holds values that are not finite")


def _finite(state: dict[str, Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in state.values())


def _matrix(name: str, matrix: Sparse) -> dict[str, Tensor | None]:
    return {f"{name}/{part}": getattr(matrix, part) for part in ("starts", "columns", "values")}

"""Saved models. docs/reference.md describes the format."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.data import archive
from bpfis.data.encoding import Encoding
from bpfis.data.errors import DataError
from bpfis.fitting import assembly
from bpfis.fitting.devices import choose_device, readied
from bpfis.fitting.fit import Fit
from bpfis.fitting.preset import PaperTensorizer
from bpfis.fitting.redacting import holders, redacted
from bpfis.fitting.tensorizer import Tensorizer
from bpfis.inference.addons.profiles import Profiles
from bpfis.inference.errors import FitError
from bpfis.inference.nesting import nested, under
from bpfis.inference.posterior import Convergence, Draws, Posterior, Variational
from bpfis.isolation import out_of_memory
from bpfis.model.slabs import OwnEmbedding
from bpfis.model.sparse.design import Design, Observations
from bpfis.model.sparse.matrix import Sparse
from bpfis.ranking.ease import Ease
from bpfis.ranking.history import History, HistorySettings
from bpfis.settings import Settings
from bpfis.storage import version1, version2, version3

VERSION = 4
SCALES = ("levels", "shares", "sittings")
FEATURES = ("gated", "merged", "constant")
OPTIONAL = ("usual", "reluctance")
Arrays = dict[str, np.ndarray]


def for_serving(fit: Fit) -> Fit:
    """Of its rows, it keeps who had which item and when.

    A context that only one user had loses its name, since `forget` could not tell whose it was.
    """
    fit = redacted(
        fit, (holders(fit) <= 1) & (fit.encoding.features["side"] == "context").to_numpy()
    )
    fit = replace(fit, encoding=replace(fit.encoding, spare=None))
    rows, design = fit.posterior.rows, fit.posterior.design
    if rows.choice is not None and rows.response is not None:
        rows = rows.take(rows.response.nonzero()[:, 0])
    bare = replace(Observations.of(design, rows.user, rows.item), time=rows.time)
    return replace(fit, posterior=replace(fit.posterior.untallied(), rows=bare), whole=False)


def save(fit: Fit, path: archive.Path) -> None:
    posterior, tensorizer, rows = fit.posterior, fit.tensorizer, fit.posterior.rows
    states = {f"member{number}": state for number, state in enumerate(posterior.states())}
    if not _finite(posterior):
        raise FitError("the model holds values that are not finite, so it was not saved")
    columns = {"user": rows.user, "item": rows.item, "response": rows.response}
    columns |= {"time": rows.time, "weight": rows.weight, "choice": rows.choice}
    columns["label"] = rows.label
    columns |= nested(gated=_matrix(rows.gated), side=_matrix(rows.side))
    tensors = nested(rows=columns, keys=posterior.keys, **states) | {
        "owner": posterior.design.owner,
        "elsewhere": tensorizer.elsewhere,
    }
    priors = posterior.model.priors
    tensors |= nested(rated_sets={str(order): keys for order, keys in priors.sets.items()})
    tensors |= nested(kept_sets={str(order): keys for order, keys in tensorizer.kept_sets.items()})
    if isinstance(posterior, Draws):
        tensors |= nested(averages=posterior.averages)
    tensors |= nested(tallies=posterior.tallies)
    if tensorizer.profiles:
        tensors |= nested(profiles=vars(tensorizer.profiles))
    if history := fit.history:
        tensors |= nested(ease={"items": history.ease.items} | _matrix(history.ease.weights))
        if torch.equal(weights := history.ease.weights.weights, weights.half().float()):
            tensors["ease/values"] = weights.half()
        names = ("share", "rise", "returns", "context", "crowd")
        tensors |= nested(history={name: getattr(history, name) for name in names})

    encoding, arrays = fit.encoding.state()
    arrays = nested(encoding=arrays, curves={c: fit.curves[c].to_numpy() for c in fit.curves})
    arrays |= {name: t.cpu().contiguous().numpy() for name, t in tensors.items() if t is not None}
    meta = {
        "asked": fit.asked.as_json(),
        "settings": fit.settings.as_json(),
        "own": _own(fit.interaction, fit.settings.likelihood, fit.settings.slab),
        "encoding": encoding,
        "units": {"centre": tensorizer.centre, "spread": tensorizer.spread},
        "gated_ids": tensorizer.ids if isinstance(tensorizer, PaperTensorizer) else None,
        "crossed": tensorizer.crossed,
        **{name: getattr(tensorizer, name) for name in SCALES},
        "members": len(states),
        "holds_scales": priors.holds_scales,
        "designed": not posterior.system.slab.sparse,
        "personal": fit.settings.personal,
        "whole": fit.whole,
        "history": asdict(history.tuned) if history else None,
        "curves": fit.curves.attrs,
        "verdict": posterior.verdict and posterior.verdict._asdict(),
        "updates": fit.updates,
        "stamp": fit.stamp,
    }
    arrays |= {name: getattr(tensorizer, name) for name in FEATURES}
    arrays |= {name: x for name in OPTIONAL if (x := getattr(tensorizer, name)) is not None}
    archive.write(path, "model", VERSION, meta, arrays, fit.stamp)


def _own(interaction: Any = None, likelihood: Any = None, slab: Any = None) -> dict[str, str]:
    """How a file knows the user's own parts, whose code it does not hold."""
    parts = {"likelihood": likelihood, "slab": slab}
    own = {name: repr(part) for name, part in parts.items() if not isinstance(part, str | None)}
    return own if interaction is None else own | {"interaction": type(interaction).__qualname__}


def load(path: archive.Path, device: str, **parts: Any) -> Fit:
    """`parts` are the user's own interaction, likelihood and slab, where it needs them."""
    place = readied(choose_device(device))
    meta, arrays = archive.read(path, "model", VERSION)
    try:
        if meta["version"] == 1:
            meta, arrays = version1.upgraded(meta, arrays)
        if meta["version"] <= 2:
            meta, arrays = version2.upgraded(meta, arrays)
        if meta["version"] <= 3:
            meta, arrays = version3.upgraded(meta, arrays)
        given = _own(**parts)
        for name, wanted in meta["own"].items():
            # A module is checked by its parameters instead, which come from the file.
            if name not in given or (given[name] != wanted and name != "interaction"):
                runs = "module" if name == "interaction" else name
                raise DataError(
                    f"{path}: this model runs the {runs} {wanted}; "
                    f"pass one to bpfis.load as {name}="
                )
        fit = _rebuilt(meta, arrays, place, **{name: parts[name] for name in meta["own"]})
        _check(fit.posterior)
        return replace(fit, asked=replace(fit.asked, device=device))
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, DataError) or out_of_memory(error):
            raise
        cause = " ".join(str(error).split())
        raise DataError(f"{path}: its parts do not fit together ({cause})") from error


def _rebuilt(
    meta: dict[str, Any], arrays: Arrays, device: torch.device, interaction: Any = None, **own: Any
) -> Fit:
    def tensors(prefix: str) -> dict[str, Tensor]:
        return {n: torch.from_numpy(array).to(device) for n, array in under(prefix, arrays).items()}

    def matrix(name: str, width: int) -> Sparse:
        parts = tensors(name)
        values = parts["values"].float() if "values" in parts else None
        return Sparse(parts["starts"], parts["columns"], values, width)

    asked, settings = (Settings(**meta[name] | own) for name in ("asked", "settings"))
    if "slab" in own and not meta.get("personal"):  # as in every file before format version 4
        settings = replace(settings, slab=OwnEmbedding(own["slab"]))
    encoding = Encoding.from_state(meta["encoding"], under("encoding", arrays))
    ids = meta["gated_ids"] and tuple(meta["gated_ids"])
    scales: dict[str, Any] = {name: tuple(meta.get(name, ())) for name in SCALES}
    profiles = Profiles(**tensors("profiles")) if under("profiles", arrays) else None
    scales |= meta["units"] | {name: arrays[name] for name in FEATURES}
    scales |= {name: arrays.get(name) for name in OPTIONAL}
    scales["crossed"] = meta.get("crossed", 0)
    scales["kept_sets"] = {int(order): keys for order, keys in tensors("kept_sets").items()}
    scales["profiles"] = profiles
    tensorizer = PaperTensorizer(ids=ids, **scales) if ids else Tensorizer(**scales)
    if encoding.shard:
        tensorizer = replace(tensorizer, elsewhere=torch.from_numpy(arrays["elsewhere"]).to(device))
    design, columns = tensorizer.design(encoding, device), tensors("rows")
    context = matrix("rows/gated", design.features), matrix("rows/side", len(design.side_field))
    rows = Observations(columns["user"], columns["item"], *context, columns.get("response"))
    rows = replace(rows, time=columns.get("time"), weight=columns.get("weight"))
    rows = replace(rows, choice=columns.get("choice"), label=columns.get("label"))
    _check_rows(design, rows)
    design = tensorizer.with_rows(design, rows)
    owner = torch.from_numpy(arrays["owner"]).to(device) if "owner" in arrays else None
    design = assembly.with_groups(settings, encoding, design, rows, owner)
    sets = {int(order): keys for order, keys in tensors("rated_sets").items()}
    stored = {"sets": sets, "holds_scales": meta["holds_scales"]}
    stored["designed"] = meta.get("designed", False)
    guide = assembly.empty_guide(settings, encoding, tensorizer, design, interaction, **stored)
    guide.keys, states = tensors("keys"), [tensors(f"member{n}") for n in range(meta["members"])]
    posterior: Posterior
    if settings.refine:
        for name in {name for state in states for name in guide.hyper.keys() - state.keys()}:
            raise KeyError(name)
        posterior = Draws.of(guide.model, guide.keys, rows, settings.seed, states, settings.chains)
        posterior = replace(posterior, averages=tensors("averages"))
    else:
        guide.restore(states[0])
        posterior = Variational.of(guide, rows, settings.seed)
    verdict = meta["verdict"] and Convergence(**meta["verdict"])
    posterior = replace(posterior, tallies=tensors("tallies"), verdict=verdict)
    history = None
    if meta["history"] is not None:
        items = tensors("ease")["items"]
        ease = Ease(items, matrix("ease", len(items)))
        history = History(ease, HistorySettings(**meta["history"]), **tensors("history"))
    curves = pd.DataFrame(under("curves", arrays))
    curves.attrs = meta["curves"]
    parts = encoding, tensorizer, posterior, history, curves
    records = {"whole": meta.get("whole", True), "updates": meta["updates"], "stamp": meta["stamp"]}
    return Fit(asked, settings, interaction, *parts, **records)


def _check_rows(design: Design, rows: Observations) -> None:
    for codes, count in ((rows.user, design.users), (rows.item, design.items)):
        if len(codes) != len(rows.side) or bool(((codes < 0) | (codes >= count)).any()):
            raise ValueError("its rows do not match its users and items")
    for column in (rows.response, rows.time, rows.weight, rows.choice, rows.label):
        if column is not None and (len(column) != len(rows) or not column.isfinite().all()):
            raise ValueError("a column of its rows is damaged")


def _check(posterior: Posterior) -> None:
    """Refuse now what would otherwise surface later, as an index error or a NaN."""
    sites = posterior.system.sites
    for state in posterior.states():
        for name, table in state.items():
            if site := sites.get(name.removeprefix("table/").removesuffix("/spread")):
                row = (2,) * name.startswith("table/") + (site.width,) if site.width else ()
                if table.shape != (len(posterior.keys[site.space]), *row):
                    raise ValueError(f"the table {site.name} has the wrong shape")
    for name, table in posterior.averages.items() if isinstance(posterior, Draws) else ():
        if name in sites and len(table) != len(posterior.keys[sites[name].space]):
            raise ValueError(f"the means of {name} have the wrong shape")
    if not _finite(posterior):
        raise ValueError("it holds values that are not finite")


def _finite(posterior: Posterior) -> bool:
    draws = isinstance(posterior, Draws) and (posterior.hyper, posterior.tables, posterior.averages)
    return all(
        bool(x.isfinite().all()) for part in draws or posterior.states() for x in part.values()
    )


def _matrix(matrix: Sparse) -> dict[str, Tensor | None]:
    return {part: getattr(matrix, part) for part in ("starts", "columns", "values")}

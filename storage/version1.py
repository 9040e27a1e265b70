"""A saved model of format version 1, rewritten as one of version 2."""

import re
from typing import Any

import numpy as np
from scipy.special import expit

FEEDBACK = {"normal": "ratings", "bernoulli": "clicks", "softmax": "choices"}
RENAMED = {
    r"^keys/term2$": "keys/pair_cell",
    r"^keys/term3$": "keys/triple_cell",
    r"^(keys/.*)": r"\1s",
    r"^(member\d+)/(loc|scale)/(.*)": r"\1/\3/\2",
    r"/gate_rate$": "/gate/rate",
    r"/coin_rate/(\d)$": r"/coin\1/rate",
    r"^history/(weights/)?": "ease/",
}


def upgraded(
    meta: dict[str, Any], old: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    arrays = {}
    for name, array in old.items():
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith("/gate/rate"):
            array = np.ascontiguousarray(array.T)
        elif name.startswith("member") and name.endswith(("/offset", "/log_noise", "/group_share")):
            array = array[None]
        arrays[name] = array
    if meta["settings"]["refine"]:
        arrays = _as_draws(arrays, len(old["gated"]))
    if "member0/pair_guide/mu" in arrays:
        arrays["member0/pair_guide/version1"] = np.ones((), np.float32)
    layout, module = meta["layout"], meta["interaction"]
    for settings in (meta["asked"], meta["settings"]):
        # Any value was taken for these, and was true or false as Python has it.
        settings |= {n: bool(settings[n]) for n in ("population", "user_noise", "share_selections")}
        settings["history"] = settings["history"] and True
        settings["chains"] = 1 if settings["refine"] else 2
    meta["settings"] |= {"who_rated": False, "sittings": False}
    if not meta["asked"]["refine"]:
        meta["asked"]["sweeps"] = None
    if (strength := meta["history_strength"]) is not None:
        arrays |= {f"history/{name}": np.zeros(1, np.float32) for name in ("share", "rise")}
    tuned = {"strength": strength, "penalty": 200.0, "penalty_per_user": 0.0}
    encoding = {"time": None, "timed": False, "rules": {}, "shard": None} | meta["encoding"]
    encoding |= {name: {"item": [], "user": []} for name in ("merged", "pivots")}
    return meta | {
        "encoding": encoding | {"feedback": FEEDBACK[meta["settings"]["likelihood"]]},
        "own": {"interaction": module} if module else {},
        "units": {name: layout[name] for name in ("centre", "spread")},
        "gated_ids": layout["ids"],
        "history": None if strength is None else tuned,
    }, arrays


def _as_draws(arrays: dict[str, np.ndarray], features: int) -> dict[str, np.ndarray]:
    """Each Gibbs draw was stored as a guide, with next to no spread but for users folded in."""
    draws = {name: array for name, array in arrays.items() if "/table/" not in name}
    for name in arrays.keys() - draws.keys():
        (member, site), table = name.split("/table/"), arrays[name]
        if table.ndim == 3:
            draws[f"{member}/{site}"] = table[:, 0].copy()
            if site.startswith("user"):
                draws[f"{member}/{site}/spread"] = np.exp(table[:, 1]) * (table[:, 1] > -30)
            continue
        space = {"gate": "cells", "coin2": "pair_cells", "coin3": "triple_cells"}[site]
        keys, rate = arrays[f"keys/{space}"], arrays[f"{member}/{site}/rate"]
        rate = rate[keys % len(rate)]
        if site == "gate":
            membership = arrays[f"{member}/membership"]
            rate = (rate * (membership[keys // features] if len(membership) else 1)).sum(1)
        rate = rate.clip(1e-7, 1 - 1e-7)
        draws[f"{member}/{site}"] = expit(table + np.log(rate / (1 - rate))).astype(np.float32)
    return draws

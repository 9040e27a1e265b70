"""Some users' posterior in ArviZ's container: `InferenceData` in 0.23, a `DataTree` in 1.x."""

import os
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from bpfis.analysis.tables.labels import Labels
from bpfis.data.atomic import replacing
from bpfis.data.errors import DataError
from bpfis.inference.columns import TOLERATED
from bpfis.inference.nesting import under
from bpfis.inference.posterior import Posterior
from bpfis.inference.traces import MAX_PAIRS, PRIOR_WIDTH, Tracer, source_of

MAX_NUMBERS = 100_000_000  # four bytes each
MAX_CHAINS, MIN_DRAWS = 32, 4
SHARED_DRAWS = 30  # the most in one chain
# The most R-hat and the least effective sample size, of up to so many cells of each variable.
R_HAT, SIZE, JUDGED = 1.1, 20, 200

OWN = {
    "selected": ("user", "feature"),
    "effect": ("user", "feature"),
    "pair_selected": ("user", "pair"),
    "pair_effect": ("user", "pair"),
    "user_bias": ("user",),
    "user_log_likelihood": ("user",),
    "noise": ("user",),
}
SHARED = {
    "population": ("feature",),
    "pair_population": ("pair",),
    "rate": ("feature",),
    "group_rate": ("feature", "group"),
    "coin_rate": ("pair",),
    "pair_rate": ("pair",),
    "noise_factor": ("feature",),
    "scale": ("feature",),
    "pair_scale": (),
}
DIMS: dict[str, tuple[str, ...]] = OWN | SHARED
IN_UNITS = ["effect", "pair_effect", "user_bias", "noise"]
IN_UNITS += ["population", "pair_population", "scale", "pair_scale"]
IN_PRIOR = (*OWN, "rate", "pair_rate")
CONDITIONED = (
    "Each chain goes through its own draws of the shared weights, with several sweeps of the "
    "users' variables on each, so shared variables repeat. After SVI alone those draws are the "
    "guide's. They were fitted on all rows, these included, so LOO is optimistic about new data."
)
JOINT = (
    "These are sweeps of the fit's own chains, in which everything moves. They saw all rows, these "
    "included."
)
STRUCTURED = (
    "These are draws from the structured variational guide, given the shared weights. Each chain "
    "fitted it to these users afresh, so R-hat shows whether they reach one answer, and not "
    "whether it is the posterior."
)
UNCONDITIONED = (
    "The Gibbs sampler does not cover this model, so these are independent draws from the "
    "variational guide, as one chain. R-hat and effective sample sizes say nothing about them."
)
ORIGINS = {"logs": JOINT, "gibbs": CONDITIONED, "steps": STRUCTURED, "guide": UNCONDITIONED}


def inference_data(
    posterior: Posterior,
    labels: Labels,
    users: Tensor,
    chains: int,
    draws: int,
    logged: bool = False,
) -> Any:
    """`users` are sorted codes. The prior is of rates and own variables, given the weights.

    With `logged`, the chains are those of the fit, if it logged them.
    """
    for name, value, low in (("chains", chains, 1), ("draws", draws, MIN_DRAWS)):
        if not isinstance(value, Integral) or value < low:
            raise ValueError(f"{name} is {value!r}; it must be a whole number, {low} or more")
    if chains > MAX_CHAINS:
        raise ValueError(f"chains is {chains}; it must be {MAX_CHAINS} or fewer")
    source = source_of(posterior, logged)
    most = _shared_draws(posterior, users, 1 if source == "guide" else chains, draws)
    with torch.no_grad():
        tracer = Tracer(posterior, users)
        sampled = tracer.from_posterior(source, chains, draws, most)
        prior = tracer.from_prior(draws)
    groups = _groups(tracer, labels, sampled, prior)
    attrs = {
        "inference_library": "bpfis",
        "sampler": "gibbs" if source in ("logs", "gibbs") else "guide",
        "conditioned_on": ORIGINS[source],
        "likelihood": type(tracer.likelihood).__name__.lower(),
    }
    if exported := tracer.likelihood.exported:
        attrs["choices"] = exported[1]
    for group in groups.values():
        group.attrs |= attrs | ({"sample_dims": ["chain", "draw"]} if "draw" in group.dims else {})
    # Shared variables repeat in new chains, and there the fit's own verdict stands for them.
    judged = [OWN, SHARED] if source == "logs" else [OWN]
    complaints = [disagreement(groups["posterior"], names) for names in judged]
    for complaint in filter(None, [UNCONDITIONED] if source == "guide" else complaints):
        warnings.warn(complaint, stacklevel=3)
    return container(groups, attrs)


def write_netcdf(data: Any, path: str | os.PathLike[str]) -> None:
    """Write atomically a file that `arviz.from_netcdf` opens in either version."""
    with replacing(path) as scratch:
        data.to_netcdf(str(scratch), engine="h5netcdf")


def disagreement(posterior: xr.Dataset, names: Iterable[str] = OWN) -> str | None:
    """A complaint in plain words, if many values of some variables have not converged."""
    if posterior.sizes["chain"] < 2:
        return None
    failed, total = [], 0
    for name in (name for name in names if name in posterior):
        traces = posterior[name].expand_dims("one", -1)  # since a scale has no dimension of its own
        traces = traces.stack(cell=traces.dims[2:])
        traces = traces.isel(cell=np.flatnonzero(traces.std(("chain", "draw")) > 0))
        traces = traces.isel(cell=slice(None, None, -(-traces.sizes["cell"] // JUDGED) or 1))
        if not traces.size:
            continue
        data = xr.Dataset({"x": (traces.dims, traces.to_numpy().astype(float))})
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a stuck chain
            r_hat, size = (judge(data)["x"].to_numpy() for judge in (arviz().rhat, arviz().ess))
        bad = traces.isel(cell=(r_hat > R_HAT) | (size < SIZE))
        means, total = bad.mean("draw"), total + traces.sizes["cell"]
        gaps = (means.max("chain") - means.min("chain")) / bad.std(("chain", "draw"))
        failed += [(float(gap), name, means.isel(cell=n)) for n, gap in enumerate(gaps)]
    if len(failed) <= TOLERATED * total:
        return None
    _, name, worst = max(failed, key=lambda one: one[0])
    where = ", ".join(f"{dim} {worst[dim].item()}" for dim in posterior[name].dims[2:]) or "all"
    kind, advice = "users' own", f"ask for `draws={4 * posterior.sizes['draw']}`, or "
    if name in SHARED:  # only a fit's own chains move those
        kind, advice = "shared", ""
    return (
        f"The exported chains disagree on {len(failed)} of {total} {kind} quantities, so do not "
        f"rely on those. The worst is {name} for {where}: one chain's mean is "
        f"{float(worst.min()):.2f} and another's {float(worst.max()):.2f}. For longer chains, "
        f"{advice}fit with a larger `sweeps=`."
    )


def _shared_draws(posterior: Posterior, users: Tensor, chains: int, draws: int) -> int:
    """How many each chain has room for. An export that is too large is refused."""
    rows = int(posterior.rows.index_of(users)[0].sum())
    if not rows:
        raise DataError("these users have no rows, so there is no posterior to sample")
    each = 2 * rows + len(users) * 2 * (posterior.design.features + MAX_PAIRS)
    scored = rows
    if alternatives := posterior.system.likelihood.alternatives(posterior.rows):
        scored += alternatives * len(
            posterior.rows.queries[posterior.rows.index_of(users)[1]].unique()
        )
    # What is kept, the prior's chain included; or, with few draws, what one sweep holds.
    sweep = scored * max(chains, PRIOR_WIDTH) * (posterior.system.k + 1)
    numbers = max((chains + 1) * draws * each, sweep)
    if numbers > MAX_NUMBERS:
        raise DataError(
            f"{len(users):,} users with {rows:,} rows make {numbers:,} numbers, more than the "
            f"{MAX_NUMBERS:,} that one export holds; ask for fewer users, chains or draws"
        )
    # They are swept side by side, and after SVI each needs a warm-up.
    room = MAX_NUMBERS // (2 * scored * chains * (posterior.system.k + 1))
    return max(min(room, SHARED_DRAWS if posterior.sampled else SHARED_DRAWS // 3), 1)


def _groups(
    tracer: Tracer, labels: Labels, sampled: dict[str, np.ndarray], prior: dict[str, np.ndarray]
) -> dict[str, xr.Dataset]:
    features, likelihood = labels.features, tracer.likelihood
    observed = likelihood.exported[0] if likelihood.exported else likelihood.observed
    first, second = tracer.pairs.cpu().numpy()
    coords = {
        "user": _ids(labels.users, tracer.users),
        "feature": features.astype(str),
        "pair": (features[first] + " × " + features[second]).astype(str),
        "group": np.arange(1, tracer.priors.groups + 1),
        "row": np.arange(len(tracer.points)),
    }

    def dataset(arrays: dict[str, np.ndarray]) -> xr.Dataset:
        variables = {}
        for name, array in arrays.items():
            dims = DIMS.get(name, ("row",))
            shape = (*array.shape[:2], *(len(coords[dim]) for dim in dims))
            variables[name] = (("chain", "draw", *dims), array.reshape(shape))
        return labelled(xr.Dataset(variables))

    def labelled(data: xr.Dataset) -> xr.Dataset:
        return data.assign_coords(
            {dim: coords.get(str(dim), np.arange(size)) for dim, size in data.sizes.items()}
        )

    def response(values: np.ndarray) -> np.ndarray:
        if not likelihood.standardised:
            return values
        # ArviZ draws integers as bars, and floats as a smooth density.
        whole = labels.levels and all(level.is_integer() for level in labels.levels)
        return labels.responses(values).astype(int if whole else float)

    def own(trace: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        scaled = {n: trace[n].astype(float) * labels.spread for n in IN_UNITS if n in trace}
        return {name: scaled.get(name, trace[name]) for name in DIMS if name in trace}

    rows = tracer.rows.take(tracer.points)
    ids = {"row_user": _ids(labels.users, rows.user), "row_item": _ids(labels.items, rows.item)}
    groups = {
        "posterior": dataset(own(sampled)),
        "prior": dataset({name: x for name, x in own(prior).items() if name in IN_PRIOR}),
        "constant_data": labelled(xr.Dataset({name: ("row", ids[name]) for name in ids})),
    }
    if rates := under("acceptance", sampled):
        stats = {f"{n}_acceptance": (("chain", "draw"), rate[..., 0]) for n, rate in rates.items()}
        groups["sample_stats"] = labelled(xr.Dataset(stats))
    if tracer.observed is None:
        return groups
    seen = response(tracer.observed.cpu().numpy())
    groups["observed_data"] = labelled(xr.Dataset({observed: ("row", seen)}))
    groups["posterior_predictive"] = dataset({observed: response(sampled["predicted"])})
    groups["prior_predictive"] = dataset({observed: response(prior["predicted"])})
    density = dataset(
        {observed: sampled["density"] - np.float32(likelihood.log_unit(labels.spread))}
    )
    # One number that depends on all of a user's variables is the best check of their mixing.
    of_user = (rows.user[:, None] == tracer.users).float().cpu().numpy()
    totals = dataset({"user_log_likelihood": density[observed].to_numpy() @ of_user})
    return groups | {"posterior": groups["posterior"].assign(totals), "log_likelihood": density}


def _ids(ids: pd.Index, codes: Tensor) -> np.ndarray:
    """NetCDF holds integers and text, but not a mixture."""
    chosen = ids[codes.cpu().numpy()]
    if pd.api.types.is_integer_dtype(chosen):
        return np.array(chosen.tolist())
    return np.array([str(one) for one in chosen], dtype=str)


def arviz() -> Any:
    with warnings.catch_warnings():
        # ArviZ 0.23 announces its successor on import.
        warnings.simplefilter("ignore", FutureWarning)
        import arviz
    return arviz


def container(groups: dict[str, xr.Dataset], attrs: dict[str, str]) -> Any:
    if arviz().__version__.startswith("0."):
        return arviz().InferenceData(attrs=attrs, **groups)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})

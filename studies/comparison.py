"""Fitting several priors to one split, and saying which predicts better."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.optimize import brentq

from bpfis.analysis import metrics
from bpfis.data.encoding import Rows
from bpfis.data.errors import DataError
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_job
from bpfis.fitting.training import Job
from bpfis.inference import pair_rates, summary
from bpfis.inference.user_rows import user_chunks
from bpfis.model.heredity import Heredity
from bpfis.model.slabs import Slab
from bpfis.serving import groups
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.reporting import sample_of_users
from bpfis.serving.selections import inclusion
from bpfis.settings import PI1, SWAPPED, Settings
from bpfis.studies import heredity
from bpfis.studies.accuracy import accuracy
from bpfis.studies.material import Material

# A difference is clear when it exceeds this many standard errors, and this much log density a
# row. Two fits of one model differ by very little, but by it in nearly every row.
CLEAR, NEGLIGIBLE = 2.0, 0.001
Heredities = str | Heredity | Sequence[str | Heredity]
Slabs = str | Slab | Sequence[str | Slab]
BY_PARENTS = ("on_with_none", "on_with_one", "on_with_both")


@dataclass(frozen=True, eq=False)
class Comparison:
    table: pd.DataFrame  # a row for each prior
    best: str | None  # None when there is no clear difference
    verdict: str
    models: dict[str, Any]  # by prior: its Recommender, or inside the package its Fit

    def in_words(self) -> pd.DataFrame:
        """A few columns that need no key, for the report. `models` are fits."""
        table = self.table
        behind = (
            "the best" if gap == 0 else f"{-gap:.4f} ± {error:.4f} behind"
            for gap, error in zip(table["difference"], table["standard_error"], strict=True)
        )
        columns = {
            "Prior": table["prior"],
            "What it assumes": [_assumed(fit.settings, name) for name, fit in self.models.items()],
            "Held-out log density": list(behind),
            "A user's features and pairs that are on": [
                f"{row.features_on:.1f} and {row.pairs_on:.2f}" for row in table.itertuples()
            ],
        }
        return pd.DataFrame(columns)

    def __str__(self) -> str:
        shown = self.table.loc[:, ~self.table.columns.str.startswith(BY_PARENTS)]
        lines = [shown.to_string(index=False, float_format="{:.4g}".format, na_rep="-")]
        lines.append(
            "Pairs with several rows that are on, when none, one and both of their features are:"
        )
        for _, row in self.table.iterrows():
            shares = ((row[name], row[f"{name}_low"], row[f"{name}_high"]) for name in BY_PARENTS)
            said = (
                "-" if np.isnan(x[0]) else "{:.1%} ({:.1%} to {:.1%})".format(*x) for x in shares
            )
            lines.append(f"  {row['prior']}: {'; '.join(said)}")
        return "\n".join([*lines, f"Priors: {self.verdict}"])


def _assumed(prior: Settings, name: str) -> str:
    """The heredity, and any other prior that its `name` sets."""
    rates = (a / (a + b) for a, b in (prior.rate_prior, prior.pair_rate_prior))
    said = (
        f"A typical feature matters to {next(rates):.0%} of users.",
        f"A typical pair matters to {next(rates):.0%} of those to whom it can.",
        f"A taste is about {prior.floor:g} standard deviations, or more.",
        f"One for a pair is about {prior.pair_floor:g}, or more.",
    )
    parts = {part.partition("=")[0] for part in name.split(", ")}
    return " ".join([prior.rule.in_words(), *compress(said, (x in parts for x in SWAPPED))])


def several(keywords: dict[str, Any]) -> dict[str, list[Any]]:
    """Takes out of `keywords` the settings of which a study can have several, each as a list."""
    found = {}
    for name in (name for name in ("slab", "heredity", *SWAPPED) if name in keywords):
        given = keywords.pop(name)
        depth = 1 if name.endswith("_prior") else 0  # of one value
        many = np.ndim(np.array(given, object)) > depth or (np.ndim(given) and not len(given))
        found[name] = list(given) if many else [given]
    return found


def priors_of(
    asked: Settings, lists: dict[str, list[Any]], match_density: bool
) -> dict[str, Settings]:
    """Every combination of `lists`, named by what differs. One that is given twice counts once."""
    if not all(lists.values()):
        raise ValueError(
            f"{' and '.join(f'`{name}=`' for name in lists)} each need one prior or more"
        )
    every = (
        replace(asked, **dict(zip(lists, one, strict=True))) for one in product(*lists.values())
    )
    priors = list({(one.rule, *_parts(one).values()): one for one in every}.values())
    if match_density and len(priors) == 1:
        example = "`heredity=['strong', 'weak']`"
        raise ValueError(f"`match_density=True` needs several priors, as in {example}")
    parts = pd.DataFrame(map(_parts, priors))
    varied = parts.columns[parts.nunique() > 1].tolist() or ["heredity"]
    names = parts[varied].agg(", ".join, axis=1).tolist()
    if len(set(names)) < len(names):
        raise ValueError(f"two different priors have one name, among {'; '.join(names)}")
    return dict(zip(names, _matched(priors) if match_density else priors, strict=True))


def _parts(prior: Settings) -> dict[str, str]:
    """The words for each thing in which priors can differ."""
    numbers = {name: ",".join(f"{x:g}" for x in np.ravel(getattr(prior, name))) for name in SWAPPED}
    named = {name: f"{name}={text}" for name, text in numbers.items()}
    return {"slab": str(prior.slab), "heredity": prior.rule.name} | named


def compare_fits(priors: dict[str, Settings], material: Material, job: Job) -> Comparison:
    """Only the first prior's chains are logged."""
    fits: dict[str, Fit] = {}
    for name, prior in priors.items():
        fits[name] = fit_job(prior, replace(job, traced=0) if fits else job)
    # Validation rows train no weight, and with them a verdict has twice the rows.
    twice = kind_of(fits[name]).judges_on_validation
    found = judge(fits, material.held_out if twice else material.test)
    details = [accuracy(fit, material) | _selected(fit) | _by_parents(fit) for fit in fits.values()]
    return replace(found, table=found.table.join(pd.DataFrame(details)))


def judge(models: dict[str, Fit], test: Rows) -> Comparison:
    """Each model's mean log density, and its paired difference from the best, clustered by user.

    Among heredities that those leave level, the one that the training rows point to is the best.
    """
    densities = pd.DataFrame(
        {n: kind_of(fit).log_densities(fit.observations(test)) for n, fit in models.items()}
    )
    user = test.user if test.choice is None else test.user[np.diff(test.choice, prepend=-1) != 0]
    scored = np.isfinite(densities).all(axis=1).to_numpy()
    if not scored.any():
        raise DataError("test: none of its rows can be scored")
    densities, user = densities[scored], user[scored]
    leader = densities.mean().idxmax()
    table = pd.DataFrame(
        [
            (name, density.mean(), *metrics.paired_difference(density, densities[leader], user))
            for name, density in densities.items()
        ],
        columns=["prior", "log_density", "difference", "standard_error"],
    )
    clear = -table["difference"] > (CLEAR * table["standard_error"]).clip(lower=NEGLIGIBLE)
    close = table.loc[~clear & (table["prior"] != leader), "prior"]
    rule, found = None, ""
    rules = [fit.settings.rule for fit in models.values()]
    if len(set(rules)) == len(rules) > 1:  # only the heredity differs
        rule, found = heredity.learned(models[leader], rules)
    borne_out = [n for n in table.loc[~clear, "prior"] if models[n].settings.rule == rule]
    if close.empty:
        verdict = f"{leader} predicts held-out rows best, by over {CLEAR:g} standard errors"
        return Comparison(table, leader, verdict + found, models)
    if borne_out:
        level = " and ".join([leader, *close])
        verdict = f"{borne_out[0]} fits best, though held-out rows cannot tell {level} apart"
        return Comparison(table, borne_out[0], verdict + found, models)
    verdict = f"no clear difference: {leader} leads, but {' and '.join(close)} could be as good"
    return Comparison(table, None, verdict + found, models)


def _matched(priors: list[Settings]) -> list[Settings]:
    pi1, pi2 = priors[0].pi1 or PI1, priors[0].pi2
    if isinstance(pi1, Mapping) or priors[0].learn_rates:
        raise ValueError("match_density needs one fixed pi1")

    def density(rule: Heredity, pi1: float, pi2: float) -> float:
        return float(rule.select([torch.tensor(pi1, dtype=torch.float64)] * 2, pi2))

    target, matched = density(priors[0].rule, pi1, pi2), []
    for prior in priors:
        rule = prior.rule
        # Without heredity, pi1 has no say in how many pairs are on.
        name = "pi2" if rule.none == rule.some == rule.all else "pi1"

        def excess(rate: float, rule: Heredity = rule, name: str = name) -> float:
            return density(rule, **{"pi1": pi1, "pi2": pi2} | {name: rate}) - target

        if excess(1e-6) * excess(1 - 1e-6) > 0:
            raise ValueError(f"no {name} gives the prior {rule.name} a density of {target:.3g}")
        rate: Any = {name: round(brentq(excess, 1e-6, 1 - 1e-6), 6)}
        matched.append(replace(prior, **{"pi1": pi1} | rate))
    return matched


def _selected(fit: Fit) -> dict[str, float]:
    """For a typical user, how many of the features and pairs in their rows are on; and pi2."""
    posterior, users, rates = fit.posterior, sample_of_users(fit, chunks=3), groups.rates(fit)
    found = {"pi1": np.mean(rates["rate"]), "pi2": rates.attrs.get("pi2", fit.settings.pi2)}
    for name, order in (("features_on", 1), ("pairs_on", 2)):
        table = inclusion(fit, users, order)
        found[name] = table.loc[table["rows"] > 0, "probability"].sum() / len(users)
    quantiles, model = [np.nan] * 3, posterior.model
    if "pi2" in rates.attrs and (model.sums_out or model.samples_users) and found["pairs_on"]:
        first = torch.arange(int(user_chunks(posterior, 4 * summary.CHUNK)[1]), device=fit.device)
        with torch.no_grad():
            below = pair_rates.coin_rate(posterior, first).cpu().numpy().cumsum()
        quantiles = pair_rates.RATE_GRID.numpy()[np.searchsorted(below, [0.5, 0.05, 0.95])].tolist()
    return found | dict(zip(("pi2_median", "pi2_low", "pi2_high"), quantiles, strict=True))


def _by_parents(fit: Fit) -> dict[str, float]:
    """The median and a 90% interval of each share of `on_by_parents`."""
    posterior, shares = fit.posterior, torch.full((3, 1), torch.nan)
    if posterior.system.selects and posterior.system.orders and posterior.model.users_apart:
        with torch.no_grad():
            shares = pair_rates.on_by_parents(posterior).cpu()
    found = shares.nanquantile(torch.tensor([0.5, 0.05, 0.95]), 1).T.flatten().tolist()
    names = (f"{name}{end}" for name in BY_PARENTS for end in ("", "_low", "_high"))
    return dict(zip(names, found, strict=True))

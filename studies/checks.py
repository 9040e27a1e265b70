"""A study's discoveries, the checks that they are put to, and its conclusion in plain words."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpfis.analysis.tables.choose import FEW_ROWS, evidence
from bpfis.analysis.tables.population import name_of
from bpfis.analysis.tables.selections import FDR, NAMES, discoveries
from bpfis.fitting.fit import Fit
from bpfis.fitting.tables import fit_job, job_for
from bpfis.model.sparse.batch import SETS
from bpfis.serving.kinds.table import kind_of
from bpfis.serving.selections import inclusion
from bpfis.studies.material import Material, shuffled
from bpfis.studies.replication import replicated, share_agreeing

# A control that makes this share of the real fit's discoveries leaves those in doubt.
MOST_IN_CONTROL = 0.25
MOST_UNSETTLED = 0.25  # and so does this share of selections that have not converged
SHOWN = ["probability", "effect", "rows", "matters", "converged"]


@dataclass(frozen=True, eq=False)
class Checks:
    discoveries: pd.DataFrame
    figures: dict[str, Any]  # as JSON holds them
    supported: bool  # whether the data bear personal claims out
    conclusion: list[str]  # the first sentence says which

    def agreement(self, table: pd.DataFrame) -> np.ndarray:
        """For each selection: 1 if held-out rows bear a discovery out, −1 if they contradict it."""
        judged = self.discoveries.dropna(subset="agrees")
        keys = pd.MultiIndex.from_frame(judged[["user", "feature"]])
        signs = np.append(2 * judged["agrees"].to_numpy(int) - 1, 0)
        if not len(judged) or table.empty:
            return np.zeros(len(table), int)
        return signs[keys.get_indexer(pd.MultiIndex.from_arrays([table["user"], name_of(table)]))]

    @property
    def doubts_pairs(self) -> bool:
        """Whether its pairs, taken together, do no better than chance."""
        pairs = self.figures["replication"].get("pairs", {})
        return bool(pairs.get("judged")) and pairs["share"] <= pairs["chance"]


def checked(
    fits: Mapping[str, Fit], material: Material, users: pd.Index, control: bool, progress: bool
) -> Checks:
    """The discoveries of the first of `fits` among `users`. The others are under other priors."""
    fit, *others = fits.values()
    claims = _claims(fit, users)
    coded = claims.assign(user=fit.encoding.user_codes(claims["user"]))
    claims = claims.join(replicated(fit, material.data.rows, material.held_out, coded))
    figures: dict[str, Any] = {"users": len(users), "all_users": len(fit.encoding.users)}
    figures["discoveries"] = _counts(fit, claims)
    figures["replication"] = share_agreeing(claims) | {
        SETS[order]: share_agreeing(claims[claims["order"] == order]) for order in _orders(fit)
    }
    if control and _selects(fit):
        data = shuffled(material.data, fit.settings.seed)
        with warnings.catch_warnings(action="ignore"):  # they would be taken for the real fit's
            wrong = fit_job(fit.asked, job_for(fit.asked, data, fit.interaction, progress))
            figures["control"] = _counts(fit, _claims(wrong, users))
    if others:
        made = [set(_keys(_claims(other, users))) for other in others]
        claims["under_every_prior"] = [all(key in x for x in made) for key in _keys(claims)]
        holding = _counts(fit, claims[claims["under_every_prior"].astype(bool)])
        figures["sensitivity"] = {"priors": list(fits), "hold": holding}

    figures["not_converged"] = fit.selections().failed
    doubt = _doubt(fit, users, figures)
    first = f"This run supports no personal claims: {doubt}."
    if not doubt:
        first = f"This run supports personal claims: held-out rows {_borne_out(figures)}."
        first += f" But {_disagreement(fit)}." * bool(fit.selections().complaint())
    table = claims.drop(columns=["members", "chance"]).astype({"agrees": "boolean"})
    return Checks(table, figures, not doubt, [first, *_sentences(claims, figures)])


def _selects(fit: Fit) -> bool:
    return bool(fit.posterior.system.selects and fit.posterior.design.features)


def _orders(fit: Fit) -> tuple[int, ...]:
    return (1, *fit.posterior.system.orders) if _selects(fit) else ()


def _claims(fit: Fit, users: pd.Index) -> pd.DataFrame:
    """Discoveries of every order, surest first, with the codes of their `members`."""
    parts, features = [], pd.Index(fit.labels.features)
    for order in _orders(fit):
        found = discoveries(inclusion(fit, users, order), FDR)
        codes = (features.get_indexer(found[name]).tolist() for name in NAMES[order])
        named = {"user": found["user"], "feature": name_of(found), "order": order}
        members = pd.Series(list(zip(*codes, strict=True)), dtype=object)
        parts.append(pd.DataFrame(named).join(found.filter(SHOWN)).assign(members=members))
    if not parts:
        return pd.DataFrame(columns=["user", "feature", "order", *SHOWN, "members"])
    return pd.concat(parts).sort_values(
        "matters", ascending=False, kind="stable", ignore_index=True
    )


def _keys(claims: pd.DataFrame) -> list[tuple[Any, ...]]:
    return list(zip(claims["user"], claims["feature"], claims["effect"] > 0, strict=True))


def _counts(fit: Fit, claims: pd.DataFrame) -> dict[str, int]:
    return {SETS[order]: int((claims["order"] == order).sum()) for order in _orders(fit)}


def _doubt(fit: Fit, users: pd.Index, figures: dict[str, Any]) -> str:
    """Why the data do not support personal claims, if they do not."""
    found, agreed = sum(figures["discoveries"].values()), figures["replication"]
    if not fit.posterior.system.selects:
        return f"the model {fit.settings.model} selects nothing for each user"
    if not fit.posterior.design.features:
        if not (fit.encoding.features["side"] != "user").any():
            return "the items have no features; give a table of them with `item_features=`"
        least = fit.settings.min_support
        return f"no feature is in {least} rows and out of as many, as `min_support=` asks"
    if not found:
        cells = inclusion(fit, users)
        seen = cells.loc[evidence(cells) >= FEW_ROWS, "user"].nunique()
        some = f"only {seen:,}" if seen else "none"
        few = f"{some} of {len(users):,} users have {FEW_ROWS} rows of any one feature"
        return kind_of(fit).nothing_found(f", and {few}" if 2 * seen < len(users) else "")
    if (false := sum(figures.get("control", {}).values())) >= MOST_IN_CONTROL * found:
        return f"it makes {_many(found)}, but {false:,} from features of the wrong items"
    if figures["not_converged"] >= MOST_UNSETTLED:
        return _disagreement(fit)
    if not agreed["judged"]:
        return f"no held-out rows can judge its {_many(found)}"
    if not _beats_chance(agreed):
        return f"held-out rows do not show its {_many(found)} to be better than chance"
    return ""


def _disagreement(fit: Fit) -> str:
    selections = fit.selections()
    return f"{selections.who.lower()} disagree on {selections.failed:.0%} of selections"


def _beats_chance(agreed: dict[str, Any]) -> bool:
    return bool(agreed["judged"] and agreed["low"] > agreed["chance"])


def _borne_out(figures: dict[str, Any]) -> str:
    """Many sound discoveries of features must not vouch for a few of pairs."""
    made = [kind for kind, count in figures["discoveries"].items() if count]
    sound = [kind for kind in made if _beats_chance(figures["replication"][kind])]
    if len(sound) == len(made):
        return "bear its discoveries out"
    if not sound:
        return "bear its discoveries out as a whole, though no one kind of them alone"
    said = f"bear out its discoveries of {' and '.join(sound)}"
    for kind in (kind for kind in made if kind not in sound):
        part = figures["replication"][kind]
        if part["judged"] and part["share"] <= part["chance"]:
            said += f", but not those of {kind}"
        else:
            said += (
                f", and are too few to {'settle' if part['judged'] else 'judge'} those of {kind}"
            )
    return said


def _sentences(claims: pd.DataFrame, figures: dict[str, Any]) -> list[str]:
    lines, agreed = [], figures["replication"]
    if len(claims):
        whose = f"{claims['user'].nunique():,} of {figures['users']:,} users"
        if figures["users"] < figures["all_users"]:
            whose += f", a sample of all {figures['all_users']:,}"
        rough = int((~claims["converged"]).sum()) if "converged" in claims else 0
        lines.append(
            f"Discoveries: {_by_kind(figures['discoveries'])}, in {whose}. Each is a taste so "
            f"likely that the model expects at most {FDR:.0%} of them to be false."
            + f" Of them, {rough:,} have not converged."
            * bool(rough)
        )
        lines.append(f"Replication: {_replication(agreed)}")
    if "control" in figures:
        made = _many(sum(figures["control"].values()))
        lines.append(f"Control: with features dealt to the wrong items, the same fit makes {made}.")
    if "sensitivity" in figures and len(claims):
        priors, hold = figures["sensitivity"].values()
        lines.append(
            f"Sensitivity: {sum(hold.values()):,} of the {len(claims):,} under the prior "
            f"{priors[0]} are discoveries under {' and '.join(priors[1:])} too: {_by_kind(hold)}."
        )
    return lines


def _replication(agreed: dict[str, Any]) -> str:
    if not agreed["judged"]:
        return "no discovery has held-out rows that could judge it."
    shares = "{share:.0%} (95% interval {low:.0%} to {high:.0%}), where chance gives {chance:.0%}"
    told = "held-out rows agree in sign with {agree:,} of the {judged:,} that they can judge"
    sets = [
        f" Of {kind} alone, {part['agree']:,} of {part['judged']:,} agree."
        for kind in ("pairs", "triples")
        if (part := agreed.get(kind)) and 0 < part["judged"] < agreed["judged"]
    ]
    return f"{told}: {shares}.".format(**agreed) + "".join(sets)


def _by_kind(counts: dict[str, int]) -> str:
    *first, last = (f"{count:,} of {kind}" for kind, count in counts.items())
    return f"{', '.join(first)} and {last}" if first else last


def _many(count: int) -> str:
    return f"{count:,} discover{'y' if count == 1 else 'ies'}"

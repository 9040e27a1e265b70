"""Users' selections as tables. Each user's are worked out when they are first asked for."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.tables.labels import Labels
from bpfis.analysis.tables.part_worths import PartWorths
from bpfis.analysis.tables.totals import Totals
from bpfis.data.errors import DataError
from bpfis.inference import summary
from bpfis.inference.columns import INTERVAL_Z, TOLERATED
from bpfis.inference.posterior import Posterior
from bpfis.model.heredity import STRONG
from bpfis.model.sparse.batch import CELLS, make_batch
from bpfis.model.sparse.design import Observations, set_members
from bpfis.model.sparse.matrix import Sparse, take
from bpfis.model.terms.scoring import SELECTIONS, USED

MAX_CELLS = 50_000_000
NAMES = {1: ["feature"], 2: ["feature_a", "feature_b"], 3: ["feature_a", "feature_b", "feature_c"]}
TOTALS = [f"{name}{end}" for name in ("population", "total") for end in ("", "_lower", "_upper")]
COLUMNS = ["probability", "coin", "effect", "rows", "expected", "matters"]
COLUMNS += ["lower", "upper", "sign", *TOTALS, "mcse", "converged"]
IN_UNITS = ["effect", "lower", "upper", *TOTALS]
FDR = 0.1  # at which studies and reports make discoveries
MOST_DOUBT = 1.5  # of one discovery, in multiples of the false-discovery rate


@dataclass(eq=False)
class Selections:
    posterior: Posterior
    labels: Labels
    source: str  # "gibbs", or "guide"
    sweeps: int | None
    epsilon: float  # in the response's units
    _summaries: dict[int, summary.Summary] = field(default_factory=dict)  # by user

    @cached_property
    def _maker(self) -> summary.Summaries:
        epsilon = self.epsilon / self.labels.spread
        return summary.Summaries(self.posterior, self.source == "guide", self.sweeps, epsilon)

    @property
    def judged(self) -> bool:
        """Whether its tables have Monte Carlo errors."""
        return self._maker.method is not summary.by_guide

    @property
    def sampled(self) -> bool:
        """Whether its probabilities come from Gibbs chains."""
        return self.judged and (self.posterior.sampled or not self.posterior.model.sums_out)

    @property
    def who(self) -> str:
        return "The sampler's chains" if self.sampled else "The guide's steps"

    def carried(self, posterior: Posterior, labels: Labels, moved: Tensor) -> "Selections":
        """For a posterior that differs only in some users."""
        summaries = dict(self._summaries)
        for user in moved.tolist():
            summaries.pop(user, None)
        return replace(self, posterior=posterior, labels=labels, _summaries=summaries)

    @cached_property
    def totals(self) -> Totals | PartWorths | None:
        """The paper's preset has no ungated term that could take up a feature's effect."""
        posterior = self.posterior
        if posterior.design.attributes:
            return PartWorths(posterior)
        has_terms = posterior.design.features and "items" in posterior.system.spaces
        return Totals(posterior) if has_terms else None

    def _of(self, users: Tensor) -> list[tuple[Tensor, summary.Summary]]:
        """Summaries, each with those of `users` for whom it answers."""
        asked, answers = users.unique().tolist(), dict[summary.Summary, list[int]]()
        if fresh := [user for user in asked if user not in self._summaries]:
            for found in self._maker.of(users.new_tensor(fresh)):
                for user in found.users.tolist():
                    self._summaries.setdefault(user, found)
            if complaint := self.complaint():
                warnings.warn(complaint, stacklevel=4)
        for user in asked:
            answers.setdefault(self._summaries[user], []).append(user)
        return [(users.new_tensor(theirs), found) for found, theirs in answers.items()]

    @property
    def failed(self) -> float:
        """Of the cells sampled so far that have enough rows, the share that have not converged."""
        parts = set(self._summaries.copy().values())  # another thread may be adding to them
        counts = [part.failures for part in parts if self.judged]
        return sum(failed for failed, _ in counts) / max(sum(cells for _, cells in counts), 1)

    def complaint(self) -> str | None:
        if self.failed <= TOLERATED:
            return None
        advice = f"ask for `inclusion` with `sweeps={4 * (self.sweeps or summary.SWEEPS[1])}`"
        if self.posterior.sampled:
            advice = "fit with a larger `sweeps=`"
        return (
            f"{self.who} disagree on {self.failed:.0%} of selections, which are false in "
            f"the column converged and starred in pictures. For a longer run, {advice}."
        )

    def columns(self, users: Tensor, order: int) -> dict[str, Tensor]:
        """The summaries' rows for `users`, sorted by key."""
        size = max(self.posterior.design.features, 1)
        parts = []
        for theirs, part in self._of(users):
            parts.append(table := part.tables[order])
            if len(theirs) < len(part.users):
                wanted = torch.isin(table["key"] // size**order, theirs).nonzero()[:, 0]
                parts[-1] = {name: take(column, wanted) for name, column in table.items()}
        place = torch.cat([part["key"] for part in parts]).argsort()
        return {name: take(torch.cat([part[name] for part in parts]), place) for name in parts[0]}

    def table(self, users: Tensor, order: int, features: Tensor | None = None) -> pd.DataFrame:
        """Every feature; or the sets in each user's rows; or every set among `features`."""
        size = max(self.posterior.design.features, 1)
        each = size if features is None else len(features) ** order
        if len(users) * each > MAX_CELLS:
            raise DataError(
                f"{len(users):,} users by {each:,} features is more than the {MAX_CELLS:,} cells "
                "that one table holds; ask for fewer users at a time"
            )
        columns = self.columns(users, order)
        if order == 1 and self.totals:
            sets = {n: self.columns(users, n) for n in self.posterior.system.orders}
            columns |= self.totals.columns(users.unique(), sets | {1: columns})
        if order == 1 and (crossed := self.posterior.design.crossed):  # it counts only in its pairs
            alone = columns["key"] % size >= size - crossed
            columns |= {
                n: columns[n].masked_fill(alone, 0) for n in ("matters", *IN_UNITS) if n in columns
            }
        if features is not None and order > 1:
            columns = self._among(columns, users, features, order)
        elif features is not None or order > 1:
            if features is not None:
                wanted = torch.isin(columns["key"] % size, features)
            else:
                wanted = columns["rows"] + columns.get("expected", 0) >= 0.5
            columns = {name: column[wanted] for name, column in columns.items()}
        keys = columns.pop("key")
        frame = pd.DataFrame({"user": self.labels.users[(keys // size**order).cpu().numpy()]})
        for name, member in zip(NAMES[order], set_members(keys, size, order), strict=True):
            frame[name] = self.labels.features[member.cpu().numpy()]
        for name in (name for name in COLUMNS if name in columns):
            column = columns[name].cpu().numpy()
            frame[name] = column if name in ("rows", "converged") else column.astype(float)
        frame[frame.columns.intersection(IN_UNITS)] *= self.labels.spread
        frame.attrs = {"source": "gibbs" if self.sampled else "guide", "epsilon": self.epsilon}
        if attributes := self.posterior.design.attributes:
            # A gate covers a whole column, so it is on for a level that is worth nothing too.
            frame["matters"] *= frame["sign"]
            always_on = self.labels.features[attributes.none : attributes.none + 1].tolist()
            frame.attrs |= {"in_own_units": True, "always_on": always_on}
        if (order == 1 or attributes) and self.labels.units is not None:
            frame["unit"] = self.labels.units[set_members(keys, size, order).cpu().numpy()].prod(0)
            frame[per_unit(frame)] = frame[per_unit(frame)].div(frame["unit"], axis=0)
        return frame

    def _among(
        self, found: dict[str, Tensor], users: Tensor, features: Tensor, order: int
    ) -> dict[str, Tensor]:
        """Every set among `features`. One that no row holds follows its parents and the prior."""
        posterior, size = self.posterior, self.posterior.design.features
        users, features = users.unique(), features.unique()
        if attributes := posterior.design.attributes:  # "none" is in no pair
            features = features[features != attributes.none]
        # One row for each user, holding all these features, has a cell for every set among them.
        row = torch.arange(len(users), device=users.device).repeat_interleave(len(features))
        holding = Sparse.from_entries(row, features.repeat(len(users)), None, (len(users), size))
        bare = Sparse.empty(posterior.design.users, size, users.device)
        design = replace(posterior.design, owner=None, user_gated=bare)
        rows = replace(Observations.of(design, users, torch.full_like(users, -1)), gated=holding)
        batch = make_batch(design, rows, range(order, order + 1))
        keys, rule = batch.keys[CELLS[order]], posterior.system.heredity
        draws = posterior.draws(summary.owned_keys(posterior.design, batch.keys), list(range(16)))
        first = self.columns(users, 1)
        place = torch.searchsorted(first["key"], batch.keys["cells"])
        first = {name: x[place] for name, x in first.items()}
        gates = first["probability"]
        coin = posterior.model.priors.rate(SELECTIONS[order], keys, draws).mean(1).expand(len(keys))
        on = (rule or STRONG).select(list(gates[batch.parents(order)]), coin)
        if order in posterior.system.used_orders:
            on = on * posterior.model.priors.rate(USED[order], keys, draws).mean(1)
        columns = {name: found[name].new_zeros(len(keys)) for name in found} | {"key": keys}
        coins = coin if rule and rule.has_coin else None
        scope, epsilon = posterior.system.scope(batch, draws), self.epsilon / self.labels.spread
        columns |= summary.drawn_columns(posterior.system, scope, order, on, coins, epsilon)
        if "converged" in first:
            columns["mcse"] = first["mcse"][batch.parents(order)].amax(0) * on
            columns["converged"] = first["converged"][batch.parents(order)].all(0)
        held = torch.isin(found["key"], keys)
        place = torch.searchsorted(keys, found["key"][held])
        return {name: columns[name].index_copy(0, place, found[name][held]) for name in columns}

    def with_whole_effects(self, table: pd.DataFrame, order: int) -> pd.DataFrame:
        """A table of sets, whose `population` is what the scores say, and not one term of them."""
        if not self.totals or table.empty:
            return table
        features = pd.Index(self.labels.features)
        members = np.column_stack([features.get_indexer(table[name]) for name in NAMES[order]])
        members, place = np.unique(members, axis=0, return_inverse=True)
        mean, error = (x[place.ravel()] * self.labels.spread for x in self.totals.of_sets(members))
        if isinstance(self.totals, Totals) and self.totals.by_guide:
            sd = (table["upper"] - table["effect"]) / INTERVAL_Z
            own = (table["probability"] * (table["effect"] ** 2 + sd**2)).groupby(place.ravel())
            error = np.sqrt(error**2 + (own.transform("mean") / own.transform("size")).to_numpy())
        ends = {"population_lower": -INTERVAL_Z * error, "population_upper": INTERVAL_Z * error}
        ends = {"population": 0, **ends}
        return table.assign(**{n: (mean + x) / table.get("unit", 1) for n, x in ends.items()})

    def membership(self, users: Tensor) -> np.ndarray:
        """(users, groups), for sorted users."""
        found = self._of(users)
        parts = [
            part.membership[torch.isin(part.users, theirs)]
            for theirs, part in found
            if part.membership is not None
        ]
        place = torch.cat([theirs for theirs, _ in found]).argsort()
        return torch.cat(parts)[place].double().cpu().numpy()


def per_unit(table: pd.DataFrame) -> list[str]:
    """The columns in which a number's figures are for one of its own units, not for a step."""
    return [
        name for name in (IN_UNITS if table.attrs.get("in_own_units") else TOTALS) if name in table
    ]


def discoveries(table: pd.DataFrame, fdr: float) -> pd.DataFrame:
    """The largest set of rows whose expected share of false claims is at most `fdr`.

    Rows are taken in order of `matters`; those with no evidence are never claimed. Nor is a row
    whose own chance of being false is over 1.5 `fdr`: sure rows would otherwise buy room for
    doubtful ones, which are those that a wrong slab misjudges. The column `fdr` is the rate at
    which each row would first be included.
    """
    if not 0 < fdr < 1:
        raise ValueError(f"fdr is {fdr!r}; it must be above 0 and below 1")
    evidence = table["rows"] + table.get("expected", 0)
    if always_on := table.attrs.get("always_on"):  # the option of none, which nobody can ignore
        evidence = evidence.mask(table.filter(["feature"]).isin(always_on).any(axis=1), 0)
    ranked = table[evidence >= 0.5].sort_values("matters", ascending=False, kind="stable")
    rate = (1 - ranked["matters"]).cumsum() / np.arange(1, len(ranked) + 1)
    rate = np.maximum(rate, (1 - ranked["matters"]) / MOST_DOUBT)
    return ranked.assign(fdr=rate)[rate <= fdr].reset_index(drop=True)

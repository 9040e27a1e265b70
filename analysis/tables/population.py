"""To whom each feature, pair or triple matters: to everyone, to some users, or to nobody."""

from functools import reduce

import numpy as np
import pandas as pd
from scipy import special

from bpfis.analysis.tables.choose import FEW_ROWS, evidence
from bpfis.analysis.tables.selections import FDR, NAMES, discoveries, per_unit
from bpfis.inference.columns import INTERVAL_Z

# "Nobody" needs this many users with `FEW_ROWS` of evidence, or half of all users; and "everyone"
# as many with any.
ENOUGH_USERS = 10
IGNORES = 0.25  # a respondent is said to ignore an attribute below this probability of attending
SHARED = ["population", "population_lower", "population_upper"]


def name_of(table: pd.DataFrame) -> pd.Series:
    """Of each row of a table of features, pairs or triples, as an explanation spells it."""
    names = (table[key].astype(str) for key in table if key in ("feature", *NAMES[3]))
    return reduce(lambda a, b: a + " × " + b, names).rename("feature")


def by_steps(table: pd.DataFrame) -> pd.DataFrame:
    """With a number's effects all for one typical step of it, so that features compare."""
    return table.assign(**table[per_unit(table)].mul(table.get("unit", 1), axis=0))


def discovered(table: pd.DataFrame) -> np.ndarray:
    """A mask of the rows that are discoveries."""
    places = np.arange(len(table))
    return np.isin(places, discoveries(table.assign(place=places), FDR)["place"])


def matters_to(table: pd.DataFrame, epsilon: float) -> pd.DataFrame:
    """A row for each feature or set in a table of selections; the most telling first.

    Of the `users` with enough evidence on it, or a discovery, their own effect more likely than
    not matters to `above` in one direction and to `below` in the other.

    | `matters_to` | When |
    |---|---|
    | everyone | `population` is `epsilon` or more, and not 0 at a false-discovery rate of `FDR` |
    | some | It has a discovery, or 1 − `FDR` surely matters to one of `above` and `below` |
    | both | Each of those holds |
    | nobody | With enough users, `population` is under `epsilon`, and it likely matters to none |
    | unclear | Otherwise |
    """
    from scipy.stats import false_discovery_control  # slow to import

    table, rows, sure = by_steps(table), evidence(table), discovered(table)
    known, likely, up = (rows >= FEW_ROWS) | sure, table["matters"] > 0.5, table["effect"] >= 0
    counts = {"users": known, "above": known & likely & up, "below": known & likely & ~up}
    counts |= {"sure": sure, "likely": likely & (rows > 0)}
    counts["doubt"] = np.log1p(-table["matters"].where(known & likely, 0).clip(upper=1 - 1e-9))
    name = name_of(table)
    found = pd.DataFrame(counts, table.index).groupby(name, sort=False).sum()
    found = table.reindex(columns=SHARED).groupby(name, sort=False).mean().join(found)

    size = found["population"].abs()
    error = (found["population_upper"] - found["population"]) / INTERVAL_Z
    # With no interval it is taken as sure, and with no estimate it lowers the bar for no other.
    p_value = (2 * special.ndtr(-size / error)).fillna(0).where(size.notna(), 1).to_numpy()
    shared = (size >= epsilon) & (false_discovery_control(p_value) <= FDR if len(found) else False)
    # "Everyone" cannot rest on a few people's rows.
    seen = pd.DataFrame({"rows": rows, "users": rows > 0}, table.index).groupby(name).sum()
    least = min(ENOUGH_USERS, table["user"].nunique() / 2)
    shared &= ((seen["users"] >= least) & (seen["rows"] >= 2 * FEW_ROWS))[found.index]
    personal = (found.pop("doubt") <= np.log(FDR)) | (found.pop("sure") > 0)
    enough = found["users"] >= least
    cases = {"both": shared & personal, "everyone": shared, "some": personal}
    cases["nobody"] = enough & (size < epsilon) & (found.pop("likely") == 0)
    found.insert(0, "matters_to", np.select(list(cases.values()), list(cases), "unclear"))
    differing = (found["above"] + found["below"]) / (found["users"] + ENOUGH_USERS)
    worth = size * shared / epsilon + 10 * differing * personal
    if table.attrs.get("in_own_units") and "unit" in table:
        found[SHARED] = found[SHARED].div(table["unit"].groupby(name).first()[found.index], axis=0)
    return found.iloc[np.lexsort((-found["users"], -worth))].reset_index()

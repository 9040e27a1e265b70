"""Whether rows that the fit never saw agree with its discoveries. The judge shares no weight."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from bpfis.analysis.evaluation.slopes import Case
from bpfis.analysis.tables.totals import to_scipy
from bpfis.data.encoding import Rows
from bpfis.fitting.fit import Fit
from bpfis.serving.kinds.table import kind_of

Z = 1.96


def replicated(fit: Fit, train: Rows, held: Rows, claims: pd.DataFrame) -> pd.DataFrame:
    """For each claim: its `held_out_rows`, whether they agree in sign, and the `chance` of that.

    `claims` has the codes of a `user`, of the `members` of a feature, pair or triple, and an
    `effect`. The sign in the user's held-out rows is that of their slope in the claim, beside its
    smaller subsets. `agrees` and `chance` are NaN where those rows cannot show one.
    """
    found, random = np.full((len(claims), 3), np.nan), np.random.default_rng(fit.settings.seed)
    found[:, 0] = 0
    if len(claims):
        case = Case(fit.encoding, partial(_gated, fit), train, held, claims, random)
        signs = np.sign(claims["effect"].to_numpy())
        for place, rows, slope, by_chance in kind_of(fit).slopes(case):
            found[place] = rows, signs[place] * slope > 0, (signs[place] * by_chance > 0).mean()
    table = pd.DataFrame(found, claims.index, ["held_out_rows", "agrees", "chance"])
    return table.astype({"held_out_rows": int})


def share_agreeing(judged: pd.DataFrame) -> dict[str, float]:
    """Its count, share and chance; and Wilson's 95% interval, widened for users with several."""
    judged = judged[judged["agrees"].notna()]
    count, agree = len(judged), int(judged["agrees"].sum())
    if not count:
        return {"judged": 0, "agree": 0}
    share = agree / count
    by_user = (judged["agrees"] - share).groupby(judged["user"].to_numpy(), sort=False).sum()
    size = count / max((by_user**2).sum() / max(agree * (1 - share), 1e-12), 1)
    centre = share + Z**2 / (2 * size)
    half = Z * np.sqrt((share * (1 - share) + Z**2 / 4 / size) / size)
    low, high = (float((centre + x) / (1 + Z**2 / size)) for x in (-half, half))
    figures = {"share": share, "low": low, "high": high, "chance": float(judged["chance"].mean())}
    return {"judged": count, "agree": agree} | figures


def _gated(fit: Fit, rows: Rows) -> sparse.csr_array:
    return to_scipy(fit.posterior.design.gated(fit.observations(rows)))

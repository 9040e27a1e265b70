"""What a choice study is run for: part-worths, importances, willingness to pay and shares.

Each is computed draw by draw. With no `users` it is the population's.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bpfis.analysis.tables.part_worths import PartWorths, interval
from bpfis.data.columns import folded, is_price, match_column
from bpfis.data.errors import DataError, refuse
from bpfis.data.tables.frames import Table, prepared
from bpfis.fitting.attributes import RARE
from bpfis.fitting.fit import Fit
from bpfis.serving.kinds.offers import chances_in_sets
from bpfis.serving.kinds.table import kind_of

STRAY = 0.01  # of a number's distances from its median, the share that are left out of its range


def part_worths(fit: Fit, users: Any, price: str | None, level: float) -> pd.DataFrame:
    worths, codes = _asked(fit, "part_worths", users, level)
    draws = worths.population[None] if codes is None else worths.of(codes)
    if fit.labels.units is not None:
        draws = draws / draws.new_tensor(fit.labels.units)[:, None]
    columns = {"attended": _attended(fit, worths, codes)} | _summary("part_worth", draws, level)
    if price is not None:
        (place,) = fit.feature_codes(price).tolist()
        if not fit.encoding.features["numeric"].iloc[fit.tensorizer.gated[place]]:
            raise DataError(f"{price!r} is not a number; fit with `kinds={{{price!r}: 'numeric'}}`")
        # To someone who is not put off by the price, anything that they want is worth any sum.
        paid = (draws / (0 - draws[:, place, None]).clamp_min(0).abs()).nan_to_num(
            0, torch.inf, -torch.inf
        )
        paid[:, place] = torch.nan
        ends = dict(zip(("wtp_lower", "wtp_upper"), interval(paid, level), strict=True))
        columns |= {"wtp": paid.sort(-1).values[..., (paid.shape[-1] - 1) // 2]} | ends
    names = {"attribute": _attributes(fit), "feature": fit.labels.features}
    table = _table(fit, codes, names, columns)
    table.attrs["price"] = price
    return table


def has_attributes(fit: Fit) -> bool:
    studied = kind_of(fit).worths() is not None
    return studied and len(fit.tensorizer.gated) > fit.encoding.rules.declinable


def usual_price(fit: Fit) -> str | None:
    """The number that is called a price, or else the only one with a like name or a currency."""
    gated = set(fit.labels.features)
    numbers = [x for x in fit.encoding.fields if x.kind == "numeric" and x.column in gated]
    found = [x.column for x in numbers if x.notation.free or is_price(x.column)]
    found = [name for name in found if folded(name) == "price"] or found
    return found[0] if len(found) == 1 else None


def importance(fit: Fit, users: Any, level: float) -> pd.DataFrame:
    """An attribute's range of worth over what was offered, as a share of all such ranges."""
    worths, codes = _asked(fit, "importance", users, level)
    attributes, names = worths.attributes, _attributes(fit)
    draws = worths.of_panel if codes is None else worths.of(codes)
    leaders = attributes.leader.unique()
    leaders, ranges = leaders[leaders != attributes.none], []
    for leader in leaders.tolist():
        offered = _offered(fit, attributes.leader == leader)
        worth = (offered @ one for one in draws[:, attributes.leader == leader])
        ranges.append(torch.stack([x.amax(0) - x.amin(0) for x in worth]))
    shares = torch.nn.functional.normalize(torch.stack(ranges, 1), 1, 1)
    if codes is None:  # of those who attend to anything
        shares = torch.nn.functional.normalize(worths.averaged(shares), 1, 0)[None]
    columns = {"attended": _attended(fit, worths, codes)[:, leaders]} | _summary(
        "importance", shares, level
    )
    return _table(fit, codes, {"attribute": names[leaders.cpu().numpy()]}, columns)


def shares(fit: Fit, market: Table, users: Any, level: float) -> pd.DataFrame:
    """Of the rows of `market`, were they offered together."""
    worths, codes = _asked(fit, "shares", users, level)
    codes, roles = worths.panel if codes is None else codes, fit.encoding.roles
    frame = prepared(market, "market")
    if not len(frame):
        raise DataError("market: the table has no rows")
    given = [match_column(frame, [roles[role]]) for role in ("user", "set", "response")]
    frame = frame.drop(columns=[column for column in given if column is not None])
    anyone = {roles["user"]: fit.encoding.users[0], roles["set"]: 1}
    encoded = fit.encoding.pairs(frame.assign(**anyone))
    assert encoded.line is not None
    if fit.encoding.has_items:
        strange = np.isin(np.arange(len(frame)), encoded.line[encoded.item < 0])
        refuse(
            frame, fit.encoding.column(frame, "item"), strange, "is {}, an item that is not known"
        )
    one, each = fit.observations(encoded), torch.arange(len(codes), device=fit.device)
    rows = one.take(torch.arange(len(one), device=fit.device).repeat(len(codes)))
    whose = each.repeat_interleave(len(one))
    chances = torch.cat(list(chances_in_sets(fit, replace(rows, user=codes[whose], choice=whose))))
    chances = chances.float().view(len(codes), len(one), -1)
    mean = (
        worths.averaged(chances)
        if users is None
        else torch.tensordot(worths.weights(codes), chances, 1)
    )
    found = _summary("share", mean, level)
    table = pd.DataFrame(
        {name: x.double().cpu().numpy() for name, x in found.items()}, encoded.line
    )
    shown = market if isinstance(market, pd.DataFrame) else frame
    listed = table.reindex(range(len(shown)), fill_value=0.0).set_axis(shown.index)
    listed = pd.concat([shown.drop(columns=list(found), errors="ignore"), listed], axis=1)
    return pd.concat([listed, table.loc[[-1]].set_axis(["none"])]) if -1 in table.index else listed


def _asked(fit: Fit, call: str, users: Any, level: float) -> tuple[PartWorths, Tensor | None]:
    if (worths := kind_of(fit).worths()) is None:
        raise ValueError(f"{call} is for a model that was fitted with `choice_set=`")
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}; it must be above 0 and below 1")
    fit.require_whole(call)
    if call != "shares" and not has_attributes(fit):
        raise DataError(
            f"{call} needs attributes, and this log has only items; use scores or shares"
        )
    return worths, None if users is None else fit.known(users)


def _attributes(fit: Fit) -> np.ndarray:
    return fit.encoding.features["field"].to_numpy(object)[fit.tensorizer.gated]


def _offered(fit: Fit, column: Tensor) -> Tensor:
    """(kinds, features): the values of one column, but for stray ones. Of a number, just its ends.

    Unless there is an option of none, a number counts only from the least in its set.
    """

    def compute() -> Tensor:
        design, rows = fit.posterior.design, fit.posterior.rows
        assert design.attributes is not None
        gated = design.gated(rows)
        x = gated.dense[~design.attributes.declines(gated)][:, column]
        if x.shape[1] > 1:
            kinds, counts = x.unique(dim=0, return_counts=True)
            return kinds[counts >= RARE * counts.float().mean()]
        values = pd.Series(x[:, 0].cpu().numpy())
        if design.attributes.none < 0:
            values -= values.groupby(rows.sets.columns.cpu().numpy()).transform("min")
        values -= values.median()
        ends = (
            values[values < 0].quantile(STRAY, "higher"),
            values[values > 0].quantile(1 - STRAY, "lower"),
        )
        return x.new_tensor(ends).nan_to_num()[:, None]

    return fit.once(("offered", int(column.int().argmax())), compute)


def _attended(fit: Fit, worths: PartWorths, codes: Tensor | None) -> Tensor:
    """(users or 1, features): each one's probability; or its mean, the share who attend."""
    users = worths.panel if codes is None else codes
    found = torch.ones(len(users), fit.posterior.design.features, device=fit.device)
    if fit.posterior.system.selects:
        found = fit.selections().columns(users, 1)["probability"].view_as(found)
    return worths.weights(users)[None] @ found if codes is None else found


def _summary(name: str, draws: Tensor, level: float) -> dict[str, Tensor]:
    return dict(
        zip((name, "lower", "upper"), (draws.mean(-1), *interval(draws, level)), strict=True)
    )


def _table(
    fit: Fit, codes: Tensor | None, names: dict[str, np.ndarray], columns: dict[str, Tensor]
) -> pd.DataFrame:
    """columns: (users or 1, names) each."""
    frame = pd.DataFrame(
        {n: np.tile(x, 1 if codes is None else len(codes)) for n, x in names.items()}
    )
    if codes is not None:
        ids = fit.encoding.users[codes.cpu().numpy()]
        frame.insert(0, "user", ids.repeat(len(frame) // len(codes)))
    return frame.assign(**{n: x.flatten().double().cpu().numpy() for n, x in columns.items()})

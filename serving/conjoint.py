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
from bpfis.data.columns import match_column
from bpfis.data.errors import DataError
from bpfis.data.tables.frames import Table, prepared
from bpfis.fitting.fit import Fit
from bpfis.serving import offers


def part_worths(fit: Fit, users: Any, price: str | None, level: float) -> pd.DataFrame:
    worths, codes = _asked(fit, "part_worths", users, level)
    draws = worths.population[None] if codes is None else worths.of(codes)
    if fit.labels.units is not None:
        draws = draws / draws.new_tensor(fit.labels.units)[:, None]
    columns = {"attended": _attended(fit, codes)} | _summary("part_worth", draws, level)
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
    return _table(
        fit, codes, {"attribute": _attributes(fit), "feature": fit.labels.features}, columns
    )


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
    columns = {"attended": _attended(fit, codes)[:, leaders]} | _summary(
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
    one, each = fit.observations(encoded), torch.arange(len(codes), device=fit.device)
    rows = one.take(torch.arange(len(one), device=fit.device).repeat(len(codes)))
    whose = each.repeat_interleave(len(one))
    chances = torch.cat(list(offers.chances(fit, replace(rows, user=codes[whose], choice=whose))))
    chances = chances.float().view(len(codes), len(one), -1)
    found = _summary("share", worths.averaged(chances) if users is None else chances.mean(0), level)
    assert encoded.line is not None
    table = pd.DataFrame(
        {name: x.double().cpu().numpy() for name, x in found.items()}, encoded.line
    )
    shown = market if isinstance(market, pd.DataFrame) else frame
    listed = table.loc[range(len(shown))].set_axis(shown.index)
    listed = pd.concat([shown.drop(columns=list(found), errors="ignore"), listed], axis=1)
    return pd.concat([listed, table.loc[[-1]].set_axis(["none"])]) if -1 in table.index else listed


def _asked(fit: Fit, call: str, users: Any, level: float) -> tuple[PartWorths, Tensor | None]:
    if not fit.likelihood.in_sets:
        raise ValueError(f"{call} is for a model that was fitted with `choice_set=`")
    if not 0 < level < 1:
        raise ValueError(f"level is {level!r}; it must be above 0 and below 1")
    fit.require_whole(call)
    worths = fit.selections().totals
    assert isinstance(worths, PartWorths)
    return worths, None if users is None else fit.known(users)


def _attributes(fit: Fit) -> np.ndarray:
    return fit.encoding.features["field"].to_numpy(object)[fit.tensorizer.gated]


def _offered(fit: Fit, column: Tensor) -> Tensor:
    """(kinds, features): the distinct values of one column. Of a number, just its ends."""

    def compute() -> Tensor:
        design = fit.posterior.design
        assert design.attributes is not None
        gated = design.gated(fit.posterior.rows)
        x = gated.dense[~design.attributes.declines(gated)][:, column]
        return torch.stack([x.amin(0), x.amax(0)]) if x.shape[1] == 1 else x.unique(dim=0)

    return fit.once(("offered", int(column.int().argmax())), compute)


def _attended(fit: Fit, codes: Tensor | None) -> Tensor:
    """(users or 1, features): each one's probability; or its mean, the share who attend."""
    worths = fit.selections().totals
    assert isinstance(worths, PartWorths)
    users = worths.panel if codes is None else codes
    found = torch.ones(len(users), fit.posterior.design.features, device=fit.device)
    if fit.posterior.system.selects:
        found = fit.selections().columns(users, 1)["probability"].view_as(found)
    return found.mean(0, keepdim=True) if codes is None else found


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

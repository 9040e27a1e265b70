"""Heatmaps of the population: users × features, and groups × features."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import leaves_list, linkage

from bpfis.analysis.plots import sheet as ink
from bpfis.analysis.plots.sheet import Heatmap, Sheet, shorten, slanted, width_of
from bpfis.analysis.tables.choose import Tastes, as_matrix, choose_features, choose_users, resolve
from bpfis.data.errors import DataError

USERS, FEATURES = 40, 25
CELL = (0.25, 0.185)
# The evidence bar is logarithmic, and fills its cell at this many rows.
FULL_BAR = 1000
MAX_MEMBERS = 1000


def inclusion_heatmap(
    inclusion: pd.DataFrame,
    users: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
) -> Figure:
    """Users × features: probabilities with a bar for evidence, and beside them signed effects.

    Users and features that are given keep their order. The rest are chosen for their evidence
    and ordered so that similar ones are neighbours.
    """
    down = None if users is None else resolve(users, inclusion["user"], "user")
    across = None if features is None else resolve(features, inclusion["feature"], "feature")
    across = choose_features(inclusion, FEATURES, down) if across is None else across
    down = choose_users(inclusion, USERS, across) if down is None else down
    if not down or not across:
        raise DataError("the heatmap needs at least one user and one feature")
    tastes = Tastes.of(inclusion, down, across)
    profile = tastes.probability * np.sign(tastes.leaning) * tastes.support
    if users is None:
        down = [down[i] for i in _neighbours(profile)]
    if features is None:
        across = [across[i] for i in _neighbours(profile.T)]
    table = ink.with_steps(inclusion).reindex(columns=ink.CELL_COLUMNS)
    cells = Heatmap(*(as_matrix(inclusion, table[c], user=down, feature=across) for c in table))

    names, labels = [shorten(user, 18) for user in down], [shorten(name) for name in across]
    below, overhang = slanted(labels, CELL[0])
    left = ink.MARGIN + max(width_of(names) + 0.28, overhang)
    right, height = left + CELL[0] * len(across), CELL[1] * len(down)
    bar = min(max(height, 0.8), 2.4)
    bottom = ink.MARGIN + max(height + below, bar + 0.1)
    second = right + ink.BAR_WIDTH + 0.1
    end = second + right - left
    sheet = Sheet(max(end + ink.BAR_WIDTH, 5.8), bottom + ink.KEY_HEIGHT + ink.MARGIN)
    ax = sheet.heatmap((left, ink.MARGIN), CELL, cells.shown, names, labels, thin=cells.thin)
    dark = cells.darkness(cells.probability**2)
    ax.set_ylabel("User", fontsize=ink.FONT, color=ink.MUTED)
    sheet.colour_bar(
        right, ink.MARGIN, bar, "Probability of being selected" if bar > 1.7 else "P(selected)"
    )
    i, j = np.nonzero(~np.isnan(cells.shown))
    colours, ends = [ink.ink_on(p) for p in dark[i, j]], _bar(cells.evidence[i, j])
    ax.hlines(i + 0.3, j - 0.4, j - 0.4 + ends, colours, linewidth=0.9, alpha=0.7, label="evidence")
    limit = ink.effect_limit([cells], inclusion)
    effects = sheet.heatmap(
        (second, ink.MARGIN), CELL, cells.weighted, (), labels, limit, cells.thin
    )
    ink.star(ax, cells, dark)
    ink.star(effects, cells, cells.darkness(abs(cells.weighted) / limit))
    sheet.colour_bar(
        end, ink.MARGIN, bar, "Own effect × probability" if bar > 1.7 else "Effect", limit
    )

    key = sheet.key(bottom)
    key.say("Rows, chosen or expected" if "expected" in inclusion else "Rows that have it")
    for rows in (10, 100, FULL_BAR):
        length = _bar(rows) * CELL[0]
        x = key.room(length)
        key.ax.hlines(key.y, x - length / 2, x + length / 2, ink.INK, linewidth=0.9, alpha=0.7)
        key.say(f"{rows:,}", 0.12)
    key.no_evidence()
    key.little_evidence([cells])
    key.stars([cells])
    return sheet.figure


def group_heatmaps(rates: pd.DataFrame, membership: pd.DataFrame) -> Figure:
    """Each group's inclusion rates, above the users' probabilities of belonging to it.

    Of more than 25 features, those whose rates differ most between the groups are shown.
    """
    if rates.empty or membership.empty:
        raise DataError("there are no groups to draw")
    sizes = rates.groupby("group", sort=False, observed=True)["users"].first()
    groups, features = sizes.index.tolist(), rates["feature"].unique().tolist()
    rate = as_matrix(rates, rates["rate"], group=groups, feature=features)
    # Weighted by size, because an empty group's rates are only the prior's.
    weights = sizes.to_numpy(float) + 1e-9
    spread = weights @ (rate - np.average(rate, 0, weights)) ** 2
    kept = np.argsort(-spread, kind="stable")[:FEATURES]
    kept = kept[np.argsort(rate[:, kept].argmax(0), kind="stable")]

    users = membership["user"].unique().tolist()
    member = np.nan_to_num(
        as_matrix(membership, membership["probability"], group=groups, user=users)
    )
    order = np.lexsort((-member.max(0), member.argmax(0)))
    order = order[np.linspace(0, len(order) - 1, min(len(order), MAX_MEMBERS)).astype(int)]

    names = [shorten(f"Group {group}") for group in groups]
    likeliest = np.bincount(member.argmax(0), minlength=len(groups))
    sized = [f"{x} (likeliest for {_users(n)})" for x, n in zip(names, likeliest, strict=True)]
    labels = [shorten(features[i]) for i in kept]
    cell = (max(0.26, 4.4 / len(kept)), 0.26)
    below, overhang = slanted(labels, cell[0])
    left = ink.MARGIN + max(width_of(sized) + 0.05, overhang)
    width, height = cell[0] * len(kept), cell[1] * len(groups)
    top = ink.MARGIN + 0.22
    second = top + height + below + 0.34
    sheet = Sheet(left + width + ink.BAR_WIDTH, second + height + 0.28 + ink.MARGIN)

    title = "How often a group has a taste, for or against"
    if len(kept) < len(features):
        title += f" (the {len(kept)} of {len(features)} that differ most)"
    sheet.text(left, top - 0.14, title, fontsize=9, weight="bold")
    ax = sheet.heatmap((left, top), cell, rate[:, kept], sized, labels)
    for (i, j), value in np.ndenumerate(rate[:, kept]):
        text = f"{value:.2f}".lstrip("0").replace("1.00", "1")
        ax.text(j, i, text, fontsize=6.5, color=ink.ink_on(value**2), ha="center", va="center")

    sheet.text(left, second - 0.14, "Who belongs to each group", fontsize=9, weight="bold")
    ax = sheet.axes(left, second, width, height, "membership")
    ax.imshow(member[:, order], ink.BLUES, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.set_yticks(range(len(names)), names, **ink.LITERAL)
    ax.set_xticks([])
    ax.grid(False)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, pad=3, labelsize=ink.FONT, labelcolor=ink.INK)
    count = f"{len(order):,} of {len(users):,}" if len(order) < len(users) else f"{len(users):,}"
    ax.set_xlabel(f"{count} users, by likeliest group", fontsize=ink.FONT, color=ink.MUTED)
    sheet.colour_bar(left + width, top, min(second + height - top, 2.4), "Probability")
    return sheet.figure


def _users(count: int) -> str:
    return "1 user" if count == 1 else f"{count:,} users"


def _neighbours(points: np.ndarray) -> list[int]:
    if len(points) < 3:
        return list(range(len(points)))
    return leaves_list(linkage(points, "ward", optimal_ordering=True)).tolist()


def _bar(rows: Any) -> Any:
    """The evidence bar's length, in cells."""
    return 0.8 * np.log1p(np.minimum(rows, FULL_BAR)) / np.log1p(FULL_BAR)

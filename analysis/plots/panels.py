"""Users side by side, each a heatmap of features and their pairs."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from bpfis.analysis.plots import sheet as ink
from bpfis.analysis.plots.sheet import Heatmap, Key, Sheet, fitted, shorten, slanted, width_of
from bpfis.analysis.tables.choose import as_matrix, resolve
from bpfis.data.errors import DataError

MAX_USERS, MAX_FEATURES = 6, 12
CUTOFFS = (1, 5, 10)
CELL, GAP, TITLE = 0.32, 0.16, 0.24
LINE, TICK, FILM = 0.19, 0.22, 2.3
MIN_WIDTH = 5.6
# A prior's name, its tables of features and of pairs, and the users to draw from them.
Line = tuple[str, pd.DataFrame, pd.DataFrame, list[Any]]
# Green stands out from both scales.
DIAGONAL: dict[str, Any] = {"fill": False, "edgecolor": "#009e73", "linewidth": 1.2}


def case_study(
    inclusion: pd.DataFrame,
    pairs: pd.DataFrame,
    users: Iterable[Any],
    features: Iterable[Any],
    items: pd.DataFrame | None = None,
) -> Figure:
    """For each user, features × features: probabilities above effects. Features are the diagonal.

    `items` (title, features, user, rank) adds a table of which features each item has, and
    whether it reaches each user's top 1, 5 and 10. `items.attrs["among"]` says among what.
    """
    users, features = _checked(inclusion, users, features)
    columns = len(users) if len(users) <= 3 else -(-len(users) // 2)
    lines = [("", inclusion, pairs, users[i : i + columns]) for i in range(0, len(users), columns)]
    table = None if items is None or items.empty else _ItemTable(items, users, features)
    return _draw(lines, features, table)


def prior_comparison(
    fits: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]],
    users: Iterable[Any],
    features: Iterable[Any],
) -> Figure:
    """The case study's heatmaps, a row for each prior's (inclusion, pairs), on one scale."""
    if not fits:
        raise DataError("there are no fits to compare")
    for inclusion, _ in fits.values():
        users, features = _checked(inclusion, users, features)
    lines = [(prior, *tables, list(users)) for prior, tables in fits.items()]
    return _draw(lines, list(features))


def _draw(lines: list[Line], features: list[Any], table: "_ItemTable | None" = None) -> Figure:
    """Each line has, for each of its users, probabilities above effects."""
    cells = [[_user_cells(*line[1:3], user, features) for user in line[3]] for line in lines]
    limit = ink.effect_limit((one for line in cells for one in line), lines[0][1])
    labels, side = [shorten(feature) for feature in features], CELL * len(features)
    below, overhang = slanted(labels, CELL)
    left = ink.MARGIN + 0.26 * bool(lines[0][0]) + max(width_of(labels) + 0.05, overhang)
    right = left + len(lines[0][3]) * (side + GAP) - GAP
    step = TITLE + 2 * side + GAP + below + LINE
    bottom = ink.MARGIN + len(lines) * step
    width = max(right + ink.BAR_WIDTH, MIN_WIDTH, table.width if table else 0)
    top_of_table = bottom + 2 * ink.KEY_HEIGHT
    sheet = Sheet(width, top_of_table + (table.height(width) if table else 0) + ink.MARGIN)
    shift = (width - right - ink.BAR_WIDTH) / 2
    for number, (name, _, pairs, users) in enumerate(lines):
        top = ink.MARGIN + TITLE + number * step
        if name:
            style = {"rotation": 90, "ha": "center", "fontsize": 9, "weight": "bold"}
            text = fitted(name, 2 * side, 9, "bold")
            sheet.text(shift + ink.MARGIN + 0.06, top + side + GAP / 2, text, **style)
        for column, (user, one) in enumerate(zip(users, cells[number], strict=True)):
            corner, down = (shift + left + column * (side + GAP), top), () if column else labels
            _title(_panel(sheet, corner, one, down, labels, limit), user, side)
        said = _of_pairs(pairs, users, features)
        said = f"Under {shorten(name)}: {said}" if name and said else said
        sheet.text(width / 2, top + step - TITLE - LINE / 2, said, ha="center")
        large = side > 1.7
        sheet.colour_bar(
            shift + right, top, side, "Probability of being selected" if large else "P(selected)"
        )
        sheet.colour_bar(
            shift + right,
            top + side + GAP,
            side,
            "Own effect × probability" if large else "Effect",
            limit,
        )
    key = sheet.key(bottom, 2)
    _key(key, "expected" in lines[0][1])
    key.little_evidence(one for line in cells for one in line)
    key.stars(one for line in cells for one in line)
    if table:
        table.draw(sheet, top_of_table)
    return sheet.figure


def _of_pairs(pairs: pd.DataFrame, users: list[Any], features: list[Any]) -> str:
    """A pair matters if it is more likely than not to be on, with more than a negligible effect."""
    shown = pairs["user"].isin(users) & pairs[["feature_a", "feature_b"]].isin(features).all(axis=1)
    if "matters" not in pairs or len(features) < 2 or (pairs.loc[shown, "matters"] > 0.5).any():
        return ""
    return "No pair of these features matters to any of these users."


def _checked(
    inclusion: pd.DataFrame, users: Iterable[Any], features: Iterable[Any]
) -> tuple[list[Any], list[Any]]:
    users = resolve(users, inclusion["user"], "user")
    features = resolve(features, inclusion["feature"], "feature")
    if not 1 <= len(users) <= MAX_USERS:
        raise DataError(f"the figure takes 1 to {MAX_USERS} users, not {len(users)}")
    if not 1 <= len(features) <= MAX_FEATURES:
        raise DataError(f"the figure takes 1 to {MAX_FEATURES} features, not {len(features)}")
    return users, features


def _user_cells(
    inclusion: pd.DataFrame, pairs: pd.DataFrame, user: Any, features: list[Any]
) -> Heatmap:
    own, paired = (ink.with_steps(x[x["user"] == user]) for x in (inclusion, pairs))

    def square(column: str) -> np.ndarray:
        values = paired.get(column, np.full(len(paired), np.nan))
        half = as_matrix(paired, values, feature_a=features, feature_b=features)
        matrix = np.fmax(half, half.T)
        if column in own:
            np.fill_diagonal(matrix, as_matrix(own, own[column], user=[user], feature=features))
        return matrix

    return Heatmap(*map(square, ink.CELL_COLUMNS))


def _panel(
    sheet: Sheet,
    corner: tuple[float, float],
    cells: Heatmap,
    down: Sequence[str],
    across: Sequence[str],
    limit: float,
) -> Axes:
    shown, effects = cells.shown, cells.weighted
    upper = sheet.heatmap(corner, (CELL, CELL), shown, down, thin=cells.thin)
    beneath = (corner[0], corner[1] + CELL * len(shown) + GAP)
    lower = sheet.heatmap(beneath, (CELL, CELL), effects, down, across, limit, cells.thin)
    dark, dark_effects = cells.darkness(shown**2), cells.darkness(abs(effects) / limit)
    for i, j in np.argwhere(~np.isnan(shown)):
        style: dict[str, Any] = {"color": ink.ink_on(dark[i, j]), "ha": "center", "va": "center"}
        style["alpha"] = 0.55 if cells.thin[i, j] else 1
        rows = _count(cells.rows[i, j])
        if not np.isnan(cells.expected[i, j]):
            rows += f"/{_count(cells.expected[i, j])}"
        upper.text(j, i - 0.14, f"{shown[i, j]:.0%}", fontsize=6.5, **style)
        upper.text(j, i + 0.23, rows, fontsize=5.2 if len(rows) < 7 else 4.4, **style)
        style["color"] = ink.ink_on(dark_effects[i, j])
        lower.text(j, i, _signed(effects[i, j], cells.step[i, j]), fontsize=6.5, **style)
    ink.star(upper, cells, dark)
    ink.star(lower, cells, dark_effects)
    for i, ax in product(range(len(shown)), (upper, lower)):
        ax.add_patch(Rectangle((i - 0.5, i - 0.5), 1, 1, zorder=3, clip_on=False, **DIAGONAL))
    return upper


def _signed(effect: float, step: float) -> str:
    """Four characters at most for everyday sizes: +.32, −1.4, +27. A small slope is −3e-6."""
    if round(effect, 2) == 0:
        return ".00"
    size = abs(effect) / np.nan_to_num(step, nan=1)
    digits = f"{size:.2f}"[1:] if size < 0.995 else f"{size:.1f}" if size < 9.95 else _count(size)
    if step > 3 and size < 0.095:
        digits = f"{size:.3f}"[1:] if size > 0.002 else f"{size:.0e}".replace("e-0", "e-")
    return ("+" if effect > 0 else "−") + digits


def _count(value: float) -> str:
    if value < 999.5:
        return f"{value:.0f}"
    return f"{value / 1e3:.{int(value < 9950)}f}k" if value < 999_500 else f"{value / 1e6:.0f}M"


def _user_name(user: Any, width: float, size: float) -> str:
    """Where room is short, the word "User" goes before any of the id does."""
    name = f"User {user}"
    return name if fitted(name, width, size, "bold") == name else fitted(user, width, size, "bold")


def _title(ax: Axes, user: Any, width: float) -> None:
    title = _user_name(user, width + GAP / 2, 9)
    ax.set_title(title, fontsize=9, weight="bold", color=ink.INK, pad=5, **ink.LITERAL)


def _key(key: Key, implicit: bool) -> None:
    key.say("41/60" if implicit else "41", 0.06, ink.INK)
    key.say("rows chosen / expected on average" if implicit else "the user's rows that have it")
    key.say("+.32", 0.06, ink.INK)
    key.say("the user's own effect × its probability")
    key.new_line()
    key.ax.add_patch(key.box(**DIAGONAL))
    key.say("a feature; the rest are pairs")
    key.no_evidence()


class _ItemTable:
    """Items down the side; across, a tick for each feature and three for each user."""

    def __init__(self, items: pd.DataFrame, users: list[Any], features: list[Any]) -> None:
        self.users, self.features = users, features
        self.labels = [shorten(feature) for feature in features]
        first = items.drop_duplicates("title")
        self.titles, self.has = first["title"].tolist(), first["features"].tolist()
        self.ranks = as_matrix(items, items["rank"], title=self.titles, user=users)
        among = str(items.attrs.get("among", "")).removeprefix("among ").rstrip(".")
        self.note = f"Ranked among {among}." if among else ""
        if np.isnan(self.ranks).any():
            self.note = f"{self.note} Blank: not one of that user's candidates.".strip()
        self.head = max(width_of(self.labels) + 0.2, 0.6)
        self.ticks = len(features) + len(users) * (len(CUTOFFS) + 1)
        self.width = 2 * ink.MARGIN + FILM + self.ticks * TICK

    def _notes(self, width: float) -> list[str]:
        return textwrap.wrap(self.note, int(width * 15), max_lines=3, placeholder="…")

    def height(self, width: float) -> float:
        return self.head + LINE * (len(self.titles) + len(self._notes(width))) + 0.1

    def draw(self, sheet: Sheet, top: float) -> None:
        width, height = sheet.width - 2 * ink.MARGIN, self.height(sheet.width)
        ax = sheet.axes(ink.MARGIN, top, width, height, "items")
        ax.set(xlim=(0, width), ylim=(height, 0))
        ax.set_axis_off()

        def write(x: float, y: float, text: str, **style: Any) -> None:
            base = {"fontsize": ink.FONT, "color": ink.INK, "va": "center", "ha": "center"}
            ax.text(x, y, text, **{**base, **ink.LITERAL, **style})

        film = max(FILM, min(width - self.ticks * TICK, 3.0))
        step = (width - film) / self.ticks
        ys = self.head + LINE * (np.arange(len(self.titles)) + 0.5)
        end = self.head + LINE * len(ys)
        for y, title in zip(ys, self.titles, strict=True):
            write(0.04, y, fitted(title, film - 0.1), ha="left")
        for y in ys[1::2]:
            ax.axhspan(y - LINE / 2, y + LINE / 2, color="#f1f3f6", linewidth=0)
        ax.hlines([self.head, end], 0, width, ink.INK, linewidth=0.7)

        def column(place: float, ticked: Iterable[bool | None]) -> float:
            x = film + (place + 0.5) * step
            for y, tick in zip(ys, ticked, strict=True):
                if tick is not None:
                    write(x, y, "✓" if tick else "·", color=ink.INK if tick else ink.MUTED)
            return x

        for j, (feature, label) in enumerate(zip(self.features, self.labels, strict=True)):
            x = column(j, [feature in has for has in self.has])
            write(x, self.head - 0.05, label, rotation=90, va="bottom")
        for i, user in enumerate(self.users):
            start = len(self.features) + i * (len(CUTOFFS) + 1) + 1
            xs = [
                column(start + j, [None if np.isnan(r) else r <= n for r in self.ranks[:, i]])
                for j, n in enumerate(CUTOFFS)
            ]
            for x, n in zip(xs, CUTOFFS, strict=True):
                write(x, self.head - 0.1, str(n))
            name = _user_name(user, 3.3 * step, ink.FONT)
            write(xs[1], self.head - 0.43, name, weight="bold")
            write(xs[1], self.head - 0.27, "in the top", color=ink.MUTED, fontsize=ink.FONT - 1)
            ax.vlines(xs[0] - step, self.head, end, ink.RULE, linewidth=0.6)
        for i, note in enumerate(self._notes(sheet.width)):
            write(0.04, end + 0.14 + i * LINE, note, ha="left", color=ink.MUTED, fontsize=7)

"""A figure laid out in inches, and the marks that the heatmaps share.

Cells hold text, so they must keep their size whatever the labels are. Layout engines shrink the
axes to fit the labels; here the labels are measured and the figure grows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path

from bpfis.analysis.tables.choose import FEW_ROWS

INK = "#1d2430"
MUTED = "#5b6472"
RULE = "#c9ced6"
FONT = 8.0
DPI = 200
MARGIN = 0.12
KEY_HEIGHT = 0.24
BAR_WIDTH = 0.84
# Lightness alone carries the value, so the scale survives colour blindness and grey print.
# It darkens as the probability's square, so that an even chance does not look like a finding.
BLUES = ListedColormap(colormaps["Blues"](0.04 + 0.96 * np.linspace(0, 1, 256) ** 2), "probability")
# Orange to purple, through white: a dislike and a like differ for colour-blind readers too.
SIGNED = colormaps["PuOr"]
VEIL: dict[str, Any] = {"facecolor": "#ececec", "alpha": 0.7, "linewidth": 0}
# Without these, matplotlib reads a tag such as "$x_1$" as mathematics.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def shorten(label: Any, limit: int = 24) -> str:
    """One line of at most `limit` characters. The end stays: years and suffixes are there."""
    text = " ".join(str(label).split())
    if len(text) <= limit:
        return text
    tail = min(7, limit // 3)
    return f"{text[: limit - tail - 1].rstrip()}…{text[-tail:]}"


def width_of(texts: Iterable[str], size: float = FONT, weight: str = "normal") -> float:
    """Inches that the widest of `texts` takes, with room for hinting."""
    font = FontProperties(size=size, weight=weight)
    measure = text_to_path.get_text_width_height_descent
    return max((measure(text, font, False)[0] for text in texts), default=0.0) / 72 * 1.04


def fitted(label: Any, inches: float, size: float = FONT, weight: str = "normal") -> str:
    """`label`, shortened until it is no wider than `inches`."""
    limit = 80
    while width_of([text := shorten(label, limit)], size, weight) > inches and limit > 5:
        limit = min(limit, len(text)) - 1
    return text


def slanted(labels: Sequence[str], cell: float) -> tuple[float, float]:
    """Inches that column labels at 45° need: beyond the cells' edge, and left of the cells."""
    reach = [0.71 * width_of([label]) for label in labels]
    return max(reach) + 0.16, max(r + 0.08 - (i + 0.5) * cell for i, r in enumerate(reach))


def ink_on(darkness: float) -> str:
    return "white" if darkness > 0.62 else INK


CELL_COLUMNS = ["probability", "effect", "rows", "expected", "converged", "step"]


def with_steps(table: pd.DataFrame) -> pd.DataFrame:
    """Colours are for a typical step of a number, so that features compare."""
    return table.assign(
        step=table.get("unit", np.nan) if table.attrs.get("in_own_units") else np.nan
    )


@dataclass(frozen=True)
class Heatmap:
    """What a heatmap shows: matrices of one shape, NaN where the table has no such cell."""

    probability: np.ndarray
    effect: np.ndarray
    rows: np.ndarray
    expected: np.ndarray
    converged: np.ndarray
    step: np.ndarray  # of a number whose `effect` is for one of its own units; or else NaN

    @property
    def evidence(self) -> np.ndarray:
        return np.nan_to_num(np.fmax(self.rows, np.round(self.expected)))

    @property
    def shown(self) -> np.ndarray:
        """Without evidence a probability only repeats the prior, so it gets no colour."""
        return np.where(self.evidence > 0, self.probability, np.nan)

    @property
    def thin(self) -> np.ndarray:
        """Whether each has some evidence, but little."""
        return (self.evidence > 0) & (self.evidence < FEW_ROWS)

    def darkness(self, values: np.ndarray) -> np.ndarray:
        """How dark values from 0 to 1 look, once those with little evidence are veiled."""
        return np.where(self.thin, (1 - VEIL["alpha"]) * values, values)

    @property
    def starred(self) -> np.ndarray:
        """(cells, 2): the places of those on which the chains disagree."""
        return np.argwhere((self.converged == 0) & (self.evidence > 0))

    @property
    def weighted(self) -> np.ndarray:
        """What the user's own effect is expected to add: the effect, times its being on."""
        return self.shown * self.effect * np.nan_to_num(self.step, nan=1)


class Sheet:
    """A figure whose parts are placed in inches from its top left corner."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self.figure = Figure((width, height), dpi=DPI, facecolor="white")
        self.figure.set_layout_engine("none")

    def axes(self, left: float, top: float, width: float, height: float, label: str) -> Axes:
        bottom = 1 - (top + height) / self.height
        box = (left / self.width, bottom, width / self.width, height / self.height)
        return self.figure.add_axes(box, label=label)

    def text(self, left: float, top: float, text: str, **style: Any) -> None:
        style = {"fontsize": FONT, "color": INK, "va": "center", **LITERAL, **style}
        self.figure.text(left / self.width, 1 - top / self.height, text, **style)

    def heatmap(
        self,
        corner: tuple[float, float],
        cell: tuple[float, float],
        values: np.ndarray,
        down: Sequence[str] = (),
        across: Sequence[str] = (),
        limit: float | None = None,
        thin: np.ndarray | None = None,
    ) -> Axes:
        """Probabilities, or effects from −limit to +limit. It is hatched where they are NaN.

        Cells that are `thin` are veiled, so that a dark one always rests on plenty of rows.
        """
        rows, columns = values.shape
        ax = self.axes(
            *corner, columns * cell[0], rows * cell[1], "effects" if limit else "heatmap"
        )
        ax.imshow(values, *_scale(limit), aspect="auto", interpolation="nearest")
        hatch(ax, _boxes(np.isnan(values)))
        if thin is not None:
            veil(ax, _boxes(thin & ~np.isnan(values)))
        ax.hlines(np.arange(rows + 1) - 0.5, -0.5, columns - 0.5, "white", linewidth=0.8)
        ax.vlines(np.arange(columns + 1) - 0.5, -0.5, rows - 0.5, "white", linewidth=0.8)
        ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
        ax.grid(False)
        ax.spines[:].set_visible(False)
        ax.tick_params(length=0, pad=3, labelsize=FONT, labelcolor=INK)
        ax.set_yticks(range(len(down)), down, **LITERAL)
        slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(range(len(across)), across, **slant, **LITERAL)
        return ax

    def colour_bar(
        self, left: float, top: float, height: float, label: str, limit: float | None = None
    ) -> None:
        ax = self.axes(left + 0.14, top, 0.11, height, "colour bar")
        scale = ScalarMappable(*_scale(limit)[::-1])
        ticks = [-limit, 0, limit] if limit else [0, 0.5, 1]
        bar = self.figure.colorbar(scale, cax=ax, ticks=ticks, format="%g")
        bar.set_label(label, fontsize=FONT, color=INK)
        ax.spines[:].set_visible(False)
        ax.tick_params(length=2, pad=2, labelsize=FONT - 1, colors=MUTED)

    def key(self, top: float, lines: int = 1) -> "Key":
        height = lines * KEY_HEIGHT
        ax = self.axes(0, top, self.width, height, "key")
        ax.set(xlim=(0, self.width), ylim=(height, 0))
        ax.set_axis_off()
        return Key(ax)


class Key:
    """Samples and their meanings, written left to right. Its axes are in inches."""

    def __init__(self, ax: Axes) -> None:
        self.ax = ax
        self.x, self.y = MARGIN, KEY_HEIGHT / 2

    def new_line(self) -> None:
        self.x, self.y = MARGIN, self.y + KEY_HEIGHT

    def room(self, width: float) -> float:
        """Reserve `width` inches for a sample, and return their middle."""
        self.x += width + 0.05
        return self.x - 0.05 - width / 2

    def say(self, text: str, gap: float = 0.18, colour: str = MUTED) -> None:
        self.ax.text(self.x, self.y, text, fontsize=FONT - 1, color=colour, va="center", **LITERAL)
        self.x += width_of([text], FONT - 1) + gap

    def box(self, side: float = 0.16, **style: Any) -> Rectangle:
        return Rectangle((self.room(side) - side / 2, self.y - side / 2), side, side, **style)

    def no_evidence(self, text: str = "no evidence") -> None:
        hatch(self.ax, [self.box()])
        self.say(text)

    def little_evidence(self, cells: Iterable[Heatmap]) -> None:
        if any(one.thin.any() for one in cells):
            box = self.box()
            self.ax.add_patch(
                Rectangle(box.get_xy(), 0.16, 0.16, facecolor=BLUES(0.8), linewidth=0)
            )
            veil(self.ax, [box])
            self.say(f"under {FEW_ROWS} rows")

    def stars(self, cells: Iterable[Heatmap]) -> None:
        if any(len(one.starred) for one in cells):
            self.say("*", 0.04, INK)
            self.say("not converged")


def star(ax: Axes, cells: Heatmap, darkness: np.ndarray) -> None:
    for i, j in cells.starred:
        ax.text(
            j + 0.46, i - 0.46, "*", fontsize=7, color=ink_on(darkness[i, j]), ha="right", va="top"
        )


def _scale(limit: float | None) -> tuple[Colormap, Normalize]:
    return (SIGNED, Normalize(-limit, limit)) if limit else (BLUES, Normalize(0, 1))


def effect_limit(cells: Iterable[Heatmap], table: pd.DataFrame) -> float:
    """The end of the effects' scale: never so near 0 that a negligible effect would fill it."""
    largest = max(np.nanmax(np.abs(one.weighted), initial=0) for one in cells)
    return float(f"{max(largest, 3 * table.attrs.get('epsilon', 0)):.2g}") or 1.0


def _boxes(marked: np.ndarray) -> list[Rectangle]:
    return [Rectangle((j - 0.5, i - 0.5), 1, 1) for i, j in np.argwhere(marked)]


def veil(ax: Axes, boxes: list[Rectangle]) -> None:
    ax.add_collection(PatchCollection(boxes, label="little evidence", **VEIL))


def hatch(ax: Axes, boxes: list[Rectangle]) -> None:
    style: dict[str, Any] = {"facecolor": "white", "edgecolor": RULE, "linewidth": 0}
    ax.add_collection(PatchCollection(boxes, hatch="/////", label="no evidence", **style))

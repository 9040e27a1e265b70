"""The population's part-worths, beside how many attend to each attribute and how much it counts."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bpfis.analysis.plots.curves import COLOURS
from bpfis.analysis.plots.sheet import DPI, FONT, INK, LITERAL, RULE, shorten
from bpfis.data.errors import DataError

MOST_ROWS = 40


def part_worth_chart(part_worths: pd.DataFrame, importance: pd.DataFrame) -> Figure:
    """From the two tables of the population, or of one user. The most important come first."""
    if part_worths["feature"].duplicated().any():
        raise DataError("part_worth_chart draws the population or one user, and this has several")
    ranked = importance.sort_values("importance", ascending=False)
    table = ranked[["attribute"]].merge(part_worths)
    table = pd.concat([table, part_worths[~part_worths["attribute"].isin(ranked["attribute"])]])
    table = table.head(MOST_ROWS).assign(y=lambda x: np.arange(len(x)))
    middle = table.groupby("attribute")["y"].mean()
    ranked = ranked.assign(y=ranked["attribute"].map(middle)).dropna(subset="y")

    figure = Figure((7.2, 0.9 + 0.22 * len(table)), DPI, layout="constrained")
    worth, attended, counts = axes = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    for ax, rows, name in ((worth, table, "part_worth"), (counts, ranked, "importance")):
        ax.hlines(rows["y"], rows["lower"], rows["upper"], color=COLOURS[0], linewidth=1.5)
        ax.plot(rows[name], rows["y"], "o", color=COLOURS[0], markersize=3.5)
    for y, value in zip(table["y"], table["part_worth"], strict=True):  # a slope can be tiny
        where = {"xycoords": worth.get_yaxis_transform(), "ha": "right", "va": "center"}
        worth.annotate(
            f"{value:+#.3g}".replace("-", "−"), (0.99, y), fontsize=FONT, color=INK, **where
        )
    low, high = worth.get_xlim()
    worth.set_xlim(low, high + 0.3 * (high - low))
    worth.axvline(0, color=INK, linewidth=0.6)
    bars = attended.barh(ranked["y"], ranked["attended"], 0.6, color=COLOURS[5])
    attended.bar_label(bars, fmt="{:.0%}", padding=2, fontsize=FONT, color=INK)
    attended.set(xlim=(0, 1.22), xticks=(0, 0.5, 1))
    counts.set_xlim(left=0)
    names = (
        a if a == f else f if str(f).startswith(f"{a}=") else f"{a}: {f}"
        for a, f in zip(table["attribute"], table["feature"], strict=True)
    )
    worth.set_yticks(table["y"], [shorten(name, 32) for name in names], **LITERAL)
    worth.set_ylim(len(table) - 0.5, -0.5)
    titles = "Part-worth: log-odds, for one unit of a number", "Attended to", "Importance"
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, fontsize=FONT + 0.5, color=INK)
        ax.tick_params(labelsize=FONT, colors=INK, left=False)
        ax.spines[["top", "right", "left"]].set_visible(False)
        for edge in table.groupby("attribute")["y"].max():
            ax.axhline(edge + 0.5, color=RULE, linewidth=0.5)
    for ax in (attended, counts):
        ax.xaxis.set_major_formatter("{x:.0%}")
    return figure

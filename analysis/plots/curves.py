"""Line charts: training, calibration, and accuracy against embedding size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator
from numpy.typing import ArrayLike

from bpfis.analysis.plots.sheet import DPI, FONT, INK, LITERAL, MUTED, shorten, width_of
from bpfis.data.errors import DataError

# Okabe and Ito's palette. Dashes and markers repeat what the colour says.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", "-.", ":")
MARKERS = "os^DvPX<>"
BINS = 10


def training_curves(history: pd.DataFrame | Mapping[str, pd.DataFrame]) -> Figure:
    """The ELBO, the validation metric and any falling temperature by epoch, for one fit or several.

    After Gibbs chains, a last panel has the metric of the mean of their draws so far.
    """
    fits = {"": history} if isinstance(history, pd.DataFrame) else dict(history)
    if not fits:
        raise DataError("there is no training history to draw")
    metrics = list(dict.fromkeys(fit.attrs.get("metric", "score") for fit in fits.values()))
    titles = {
        "elbo": "ELBO per row",
        "validation": f"Validation {' / '.join(metrics)}",
        "temperature": "Temperature",
    }
    columns = [c for c in titles if c == "elbo" or any(f[c].notna().any() for f in fits.values())]
    if all(fit["temperature"].nunique() == 1 < len(fit) for fit in fits.values()):
        columns.remove("temperature")  # the structured guide's is fixed
    chains = {
        i: fit.attrs["chains"] for i, fit in enumerate(fits.values()) if "chains" in fit.attrs
    }
    figure = _figure(max(2.5 * (len(columns) + bool(chains)), 3.4), 2.4)
    axes = figure.subplots(1, len(columns) + bool(chains), squeeze=False)[0]
    ring: dict[str, Any] = {"marker": "o", "markersize": 6, "fillstyle": "none", "linestyle": ""}
    restored = False
    for ax, column in zip(axes, columns, strict=False):
        for i, fit in enumerate(fits.values()):
            known = fit[fit[column].notna()]
            style = _style(i) | {"marker": "." if len(known) == 1 else ""}
            ax.plot(known["epoch"], known[column], **style)
            best = known[known["epoch"] == fit.attrs.get("best_epoch")]
            if len(best) and column == "validation":
                ax.plot(best["epoch"], best[column], color=style["color"], **ring)
                restored = True
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        _dress(ax, "Epoch", title=titles[column])
    for i, curve in chains.items():
        axes[-1].plot(curve["sweep"], curve["validation"], **_style(i) | {"marker": ""})
    if chains:
        _dress(axes[-1], "Sweep", title=f"Then Gibbs chains: {' / '.join(metrics)}")
    named = [] if isinstance(history, pd.DataFrame) else list(fits)
    entries = [(label, _style(i) | {"marker": ""}) for i, label in enumerate(named)]
    _legend(figure, entries + [("epoch kept", ring | {"color": INK})] * restored)
    return figure


def reliability_diagram(curves: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> Figure:
    """How often cells were truly on against the probability given, for each (probability, truth).

    The legend gives the expected calibration error (ECE) over ten equal bins: the gap between a
    bin's mean probability and its share of true cells, averaged over the cells.
    """
    figure = _figure(3.8, 4.3)
    ax, counts_ax = figure.subplots(2, 1, sharex=True, height_ratios=(4, 1))
    ax.plot([0, 1], [0, 1], color=MUTED, linewidth=0.7, linestyle=(0, (2, 3)))
    entries = []
    for i, (label, arrays) in enumerate(curves.items()):
        probability, truth = (np.asarray(array, float).ravel() for array in arrays)
        if len(probability) != len(truth) or not len(truth):
            raise DataError(f"{label}: {len(probability)} probabilities for {len(truth)} truths")
        if not np.all((probability >= 0) & (probability <= 1)):
            raise DataError(f"{label}: probabilities must lie between 0 and 1")
        bins = np.minimum((probability * BINS).astype(int), BINS - 1)
        counts = np.bincount(bins, minlength=BINS)
        used = counts > 0
        said, seen = (np.bincount(bins, v, BINS)[used] / counts[used] for v in (probability, truth))
        ax.plot(said, seen, clip_on=False, **_style(i))
        style = _style(i) | {"marker": ""}
        edges = np.linspace(0, 1, BINS + 1)
        share = counts / counts.sum()
        counts_ax.plot(edges, np.append(share, share[-1]), drawstyle="steps-post", **style)
        error = np.abs(said - seen) @ share[used]
        entries.append((f"{shorten(label, 32)} (ECE {error:.3f})", _style(i)))
    ax.set(xlim=(0, 1), ylim=(0, 1))
    counts_ax.set_ylim(bottom=0)
    _dress(ax, "", "Share truly selected")
    _dress(counts_ax, "Probability of being selected", "Share of cells")
    figure.align_ylabels()
    _legend(figure, entries)
    return figure


def embedding_sizes(results: pd.DataFrame, metric: str) -> Figure:
    """`metric` against `k`, a panel for each data set: the mean over seeds ± one deviation."""
    if metric not in results or results.empty:
        raise DataError(f"the results have no values of {metric!r}")
    datasets, systems = results["dataset"].unique(), results["system"].unique()
    columns = min(len(datasets), 3)
    lines = -(-len(datasets) // columns)
    figure = _figure(max(2.6 * columns, 3.6), 2.5 * lines)
    for place, dataset in enumerate(datasets):
        ax = figure.add_subplot(lines, columns, place + 1)
        rows = results[results["dataset"] == dataset]
        for i, system in enumerate(systems):
            own = rows[rows["system"] == system]
            by_size = own.groupby("k")[metric]
            mean, spread = by_size.mean(), by_size.std().fillna(0)
            style = _style(i)
            if len(mean):
                ax.plot(mean.index, mean, **style)
                band: dict[str, Any] = {"color": style["color"], "alpha": 0.15, "linewidth": 0}
                ax.fill_between(mean.index, mean - spread, mean + spread, **band)
            elif len(own):
                # A system with no embeddings is a level to beat at every size.
                ax.axhline(own[metric].mean(), **style).set_marker("")
        sizes = np.sort(rows["k"].dropna().unique())
        if len(sizes) and sizes[0] > 0:
            ax.set_xscale("log", base=2)
        ax.set_xticks(sizes, [f"{k:g}" for k in sizes])
        ax.xaxis.set_minor_locator(NullLocator())
        _dress(ax, "Embedding size", "" if place % columns else metric, shorten(dataset, 28))
    sized = set(results.loc[results["k"].notna(), "system"])
    entries = [
        (s, _style(i) | ({} if s in sized else {"marker": ""})) for i, s in enumerate(systems)
    ]
    if results["seed"].nunique() > 1:
        entries.append(("± 1 s.d. over seeds", {"color": MUTED, "alpha": 0.2, "linewidth": 6}))
    _legend(figure, entries)
    return figure


def _figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=DPI, layout="constrained", facecolor="white")


def _style(i: int) -> dict[str, Any]:
    return {
        "color": COLOURS[i % len(COLOURS)],
        "linestyle": DASHES[i % len(DASHES)],
        "marker": MARKERS[i % len(MARKERS)],
        "markersize": 3.5,
        "linewidth": 1.3,
    }


def _dress(ax: Axes, x: str, y: str = "", title: str = "") -> None:
    ax.set_xlabel(x, fontsize=FONT, color=INK, **LITERAL)
    ax.set_ylabel(y, fontsize=FONT, color=INK, **LITERAL)
    ax.set_title(title, fontsize=9, weight="bold", color=INK, **LITERAL)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color(MUTED)
    ax.tick_params(labelsize=FONT - 1, length=2.5, colors=MUTED)
    ax.grid(axis="y", color="#e8ebef", linewidth=0.6)
    ax.set_axisbelow(True)


def _legend(figure: Figure, entries: Sequence[tuple[Any, dict[str, Any]]]) -> None:
    """A legend under the panels; the figure grows to hold it."""
    if not entries:
        return
    labels = [shorten(label, 44) for label, _ in entries]
    across = max(1, int(figure.get_figwidth() / (width_of(labels) + 0.6)))
    lines = -(-len(labels) // across)
    figure.set_figheight(figure.get_figheight() + 0.18 * lines + 0.1)
    # The labels go in afterwards, because a legend drops those that start with an underscore.
    legend = figure.legend(
        [Line2D([], [], **style) for _, style in entries],
        ["label"] * len(labels),
        loc="outside lower center",
        ncols=-(-len(labels) // lines),
        fontsize=FONT,
        frameon=False,
        handlelength=2.6,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, color=INK, **LITERAL)

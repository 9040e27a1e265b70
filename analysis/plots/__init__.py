"""The figures. Each takes tables and returns a matplotlib Figure, neither shown nor saved."""

from bpfis.analysis.plots.curves import embedding_sizes, reliability_diagram, training_curves
from bpfis.analysis.plots.heatmaps import group_heatmaps, inclusion_heatmap
from bpfis.analysis.plots.panels import case_study, prior_comparison

__all__ = [
    "case_study",
    "embedding_sizes",
    "group_heatmaps",
    "inclusion_heatmap",
    "prior_comparison",
    "reliability_diagram",
    "training_curves",
]

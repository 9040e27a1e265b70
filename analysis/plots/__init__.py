"""The figures. Each takes tables and returns a matplotlib Figure, neither shown nor saved."""

from bpfis.analysis.plots.curves import embedding_sizes, reliability_diagram, training_curves
from bpfis.analysis.plots.heatmaps import group_heatmaps, inclusion_heatmap
from bpfis.analysis.plots.panels import case_study, prior_comparison
from bpfis.analysis.plots.part_worths import part_worth_chart

__all__ = [
    "case_study",
    "embedding_sizes",
    "group_heatmaps",
    "inclusion_heatmap",
    "part_worth_chart",
    "prior_comparison",
    "reliability_diagram",
    "training_curves",
]

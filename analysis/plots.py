"""The figures. Each takes tables and returns a matplotlib Figure, neither shown nor saved."""

from bpfis.analysis.case_study import case_study, prior_comparison
from bpfis.analysis.curves import embedding_sizes, reliability_diagram, training_curves
from bpfis.analysis.heatmaps import group_heatmaps, inclusion_heatmap

__all__ = [
    "case_study",
    "embedding_sizes",
    "group_heatmaps",
    "inclusion_heatmap",
    "prior_comparison",
    "reliability_diagram",
    "training_curves",
]

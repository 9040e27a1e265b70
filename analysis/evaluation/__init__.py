"""Judging systems on held-out rows."""

from bpfis.analysis.evaluation.comparison import as_table, ranking_metrics, summarize
from bpfis.analysis.evaluation.ranking import rank_held_out
from bpfis.analysis.evaluation.systems import evaluate

__all__ = [
    "as_table",
    "evaluate",
    "rank_held_out",
    "ranking_metrics",
    "summarize",
]

"""Judging systems on held-out rows."""

from bpfis.analysis.evaluation.comparison import as_table, ranking_metrics, summarize
from bpfis.analysis.evaluation.ranking import Scorer, rank_held_out
from bpfis.analysis.evaluation.systems import System, evaluate

__all__ = [
    "Scorer",
    "System",
    "as_table",
    "evaluate",
    "rank_held_out",
    "ranking_metrics",
    "summarize",
]

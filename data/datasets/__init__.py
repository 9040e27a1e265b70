"""The public data sets."""

from bpfis.data.datasets.catalogue import NAMES, Dataset, load

__all__ = ["NAMES", "Dataset", "load"]

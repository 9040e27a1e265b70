"""Bayesian personalized feature interaction selection.

The names below, and the modules that docs/reference.md lists, are the public interface. They
load on first use, because importing torch takes longer than `bpfis --help` should.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bpfis.analysis.evaluation import evaluate
    from bpfis.data.errors import DataError
    from bpfis.inference.errors import FitError
    from bpfis.model.heredity import Heredity
    from bpfis.model.likelihoods.likelihood import Likelihood
    from bpfis.model.slabs import Slab
    from bpfis.model.terms.networks import Interaction
    from bpfis.planted import plant
    from bpfis.recommender import Recommender, load, shards
    from bpfis.serving.drawn import from_draws
    from bpfis.studies import compare, run

__all__ = [
    "DataError",
    "FitError",
    "Heredity",
    "Interaction",
    "Likelihood",
    "Recommender",
    "Slab",
    "compare",
    "evaluate",
    "from_draws",
    "load",
    "plant",
    "run",
    "shards",
]

_HOMES = {
    "DataError": "data.errors",
    "FitError": "inference.errors",
    "Heredity": "model.heredity",
    "Interaction": "model.terms.networks",
    "Likelihood": "model.likelihoods.likelihood",
    "Slab": "model.slabs",
    "Recommender": "recommender",
    "compare": "studies",
    "evaluate": "analysis.evaluation",
    "from_draws": "serving.drawn",
    "load": "recommender",
    "plant": "planted",
    "run": "studies",
    "shards": "recommender",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bpfis' has no attribute {name!r}")
    return getattr(import_module(f"bpfis.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

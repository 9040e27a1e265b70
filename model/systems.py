"""The systems of the study. `names.py` gives each its name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from bpfis.model import slabs
from bpfis.model.terms import features, ids
from bpfis.model.terms.networks import Attentional, Interaction, Neural
from bpfis.model.terms.term import Term


@dataclass(frozen=True)
class Recipe:
    """A system before its sizes, its likelihood and its heredity are known.

    Its terms are `terms(k)` and those of its slab.
    """

    terms: Callable[[int], list[Term]]
    selections: Literal["personal", "common"] | None = None
    slab: slabs.Slab | None = None  # None: the one that was asked for
    network: Callable[[int], Interaction] | None = None
    embeddings: bool = True
    pairs: bool = True


def _biases(k: int) -> list[Term]:
    return [ids.user_bias(k), ids.item_bias(k)]


def _ids(k: int) -> list[Term]:
    return [*_biases(k), *[ids.user_item(k)] * bool(k)]


FM = Recipe(_ids)
NFM = replace(FM, network=Neural)
AFM = replace(FM, network=Attentional)
SFM = replace(FM, slab=slabs.GroupLasso())
LAPLACE_FM = replace(FM, slab=slabs.Laplace())
PFM = Recipe(
    lambda k: [*_ids(k), features.own_weights(1), features.own_weights(2)], slab=slabs.Slab()
)
POLY2 = Recipe(
    lambda k: [*_biases(k), features.own_weights(1)], slab=slabs.Independent(), embeddings=False
)
LINEAR = Recipe(_biases, embeddings=False, pairs=False)

BP_FM = Recipe(lambda k: [*_ids(k), features.population()], "personal")
BP_NFM = replace(BP_FM, network=Neural)
FIS = replace(BP_FM, selections="common")
# The paper's own: ids are gated features like any other, and only its guide has embeddings.
PAPER = Recipe(lambda k: [ids.user_bias(k)], "personal", slabs.Independent(), embeddings=False)

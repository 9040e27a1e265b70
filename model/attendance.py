"""The slab of choice studies, under which a gate that is off means "ignores it"."""

from bpfis.model.slabs import Slab
from bpfis.model.terms import features, ids
from bpfis.model.terms.term import Lookup, Term


class Attendance(Slab):
    """The gate covers the whole of a user's weight: `s (w_f + p_u · v_f + a_uf)`.

    Those who attend therefore have Normal weights around `w`, whose covariance is `V Vᵀ` plus a
    diagonal. A pair's weight is `s (w_fg + a_ufg)`.
    """

    centred = (
        *("user", "item", "side", "feature", "pair_weight"),
        *("personal_weight", "personal_pair_weight"),
    )
    fixed = ("user", "feature", "pair_weight")

    def terms(self, k: int, order: int) -> list[Term]:
        terms = [features.feature_weights(k), features.personal_weights(1, 0.5, 0.01)]
        if k:
            vectors = Lookup("features", terms[0].left[0].site, embedding=True, gated=True)
            terms.append(Term("feature × user", (vectors,), ids.user(k)[:1]))
        pairs = [features.set_weights(2), features.personal_weights(2, 0.1, 0.25)]
        return terms + pairs * (order > 1)

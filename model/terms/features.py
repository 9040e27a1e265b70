"""What a row's gated features give, alone and in sets. `s` is the user's selection of the set."""

from bpfis.model.sparse.batch import CELLS, SETS
from bpfis.model.terms import ids
from bpfis.model.terms.term import Lookup, Site, Term

PREFIX = {1: "", 2: "pair_", 3: "triple_"}


def _feature(k: int) -> Site:
    return Site("feature", "features", k=k, scales=(0.3, 0.2))


def population(order: int = 1) -> Term:
    """Σ_f x_f c_f: what a feature or a set is to everyone, so that it does not pass for taste."""
    site = Site(f"{PREFIX[order]}population", SETS[order], scales=(0.1 if order == 1 else 0.03, 0))
    return Term("population", (Lookup(SETS[order], site),))


def feature_weights(k: int) -> Term:
    """Σ_f x_f s_f w_f"""
    return Term("feature weights", (Lookup("features", _feature(k), gated=True),))


def feature_ids(k: int) -> Term:
    """Σ_f x_f s_f v_f · (p_u + q_i)"""
    embeddings = Lookup("features", _feature(k), embedding=True, gated=True)
    return Term("feature × ids", (embeddings,), ids.user(k) + ids.item(k))


def embedding_products(k: int, order: int) -> Term:
    """Σ_f<g x_f x_g s_fg v_f · v_g. Triples are alike, with embeddings of their own."""
    site = _feature(k) if order == 2 else Site("triple", "features", False, k, (0.2, 0.2))
    return Term(SETS[order], (Lookup(SETS[order], site, embedding=True, gated=True),))


def set_weights(order: int) -> Term:
    """Σ_f<g x_f x_g s_fg w_fg: a weight for each pair, or each triple."""
    site = Site(f"{PREFIX[order]}weight", SETS[order])
    return Term(SETS[order], (Lookup(SETS[order], site, gated=True),))


def own_weights(order: int) -> Term:
    """Σ_f x_f s_f a_uf: a weight for each user and feature, pair or triple."""
    site = Site(f"own_{PREFIX[order]}weight", CELLS[order])
    return Term(f"own {SETS[order]}", (Lookup(SETS[order], site, gated=True),))


def personal_weights(order: int, start: float, floor: float) -> Term:
    """`own_weights`, with a floor on their scale, so that being on means a marked taste.

    Without it, "nearly everyone is on, by a hair" fits as well as "a few are on, by a lot".
    """
    site = Site(f"personal_{PREFIX[order]}weight", CELLS[order], scales=(start, 0), floor=floor)
    return Term(f"personal {SETS[order]}", (Lookup(SETS[order], site, gated=True),))


def personal_means(k: int) -> Term:
    """Σ_f x_f s_f p_u · v_f: the mean of a user's own weight, which like users share."""
    embeddings = Lookup("features", Site("feature", "features", False, k), True, gated=True)
    return Term("feature × user", (embeddings,), ids.user(k)[:1])

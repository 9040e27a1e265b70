"""What a row's user and item give. Ids and side features are never gated.

    b_u + b_i + p_u · q_i

A side feature's bias and embedding are added to those of its user or item.
"""

from bpfis.model.terms.term import Lookup, Site, Sum, Term


def user(k: int, embedding: bool = True) -> Sum:
    """p_u, or else b_u."""
    own = Site("user", "users", k=k, scales=(0.4, 0.4))
    return Lookup("users", own, embedding), Lookup("user_sides", _side(k), embedding)


def item(k: int, embedding: bool = True) -> Sum:
    """q_i, or else b_i."""
    own = Site("item", "items", k=k, scales=(0.35, 0.14))
    return Lookup("items", own, embedding), Lookup("item_sides", _side(k), embedding)


def _side(k: int) -> Site:
    return Site("side", "sides", k=k, scales=(0.1, 0.05))


def user_bias(k: int) -> Term:
    return Term("user", user(k, embedding=False))


def item_bias(k: int) -> Term:
    return Term("item", item(k, embedding=False))


def user_item(k: int) -> Term:
    return Term("user × item", item(k), user(k))


def sitting_bias() -> Term:
    """A user's bias in the day, and in each shorter window, that holds the row."""
    return Term("sitting", (Lookup("sittings", Site("sitting", "sittings", scales=(0.15, 0))),))

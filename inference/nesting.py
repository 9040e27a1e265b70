"""Dictionaries of tensors, kept flat under names such as `guide/table/user`."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def nested(**parts: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": x for prefix, part in parts.items() for name, x in part.items()}


def under(prefix: str, flat: Mapping[str, T]) -> dict[str, T]:
    return {n.removeprefix(f"{prefix}/"): x for n, x in flat.items() if n.startswith(f"{prefix}/")}

"""A flag for each setting, from its declaration."""

import argparse
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from bpfis.settings import Settings, alternatives

NAMES = tuple(part.name for part in fields(Settings))


def add_settings(
    command: argparse.ArgumentParser, names: Iterable[str] = NAMES, **special: dict[str, Any]
) -> None:
    """`special` overrides how some of them are parsed."""
    groups: dict[str, Any] = {}
    for part in (part for part in fields(Settings) if part.name in names):
        title, text = part.metadata["group"], part.metadata["help"]
        if title not in groups:
            groups[title] = command.add_argument_group(title)
        text += "" if part.default is None else f" (default: {part.default})"
        how = {"help": text, **_parsing(part.name), **special.get(part.name, {})}
        groups[title].add_argument(f"--{part.name.replace('_', '-')}", **how)


def _parsing(name: str) -> dict[str, Any]:
    """By the setting's first type. Any words that it also takes pass through."""
    first, *others = alternatives(name)
    if get_origin(first) is Literal:
        return {"choices": get_args(first), "type": type(get_args(first)[0])}
    kind = getattr(first, "__origin__", str)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is tuple:
        return {"type": two_numbers, "metavar": "A,B"}
    words = [word for hint in others if get_origin(hint) is Literal for word in get_args(hint)]

    def parse(text: str) -> Any:
        return text if text in words else kind(text)

    parse.__name__ = kind.__name__  # argparse's error names the type by it
    return {"type": parse}


def two_numbers(text: str) -> tuple[float, float]:
    first, second = map(float, text.split(","))
    return first, second


def chosen_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags."""
    given = {name: getattr(options, name, None) for name in NAMES}
    return {name: value for name, value in given.items() if value is not None}

"""Cells that hold several values: lists of categories, and vectors of numbers."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.values import LISTS, NO_VALUE, Notation, key_of, sample

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED = re.compile(rf"\[(?:[-\d.,\s]*|(?:{_QUOTED}|[, \n])*)\]")  # by Python, NumPy or JSON
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|c\(.*\)|\((['\"].*)?\)", re.DOTALL)
_MEMBER = re.compile(rf"\s*({_QUOTED}|[^,]+)")
_COMMA = re.compile(r"(?<!\d),|,(?!\d)")
_DIGITS_AND_COMMAS = re.compile(r"[\d, ]*")
_BETWEEN_NUMBERS = str.maketrans("[]{}(),;|", " " * 9)


def members(cell: object, separator: str, notation: Notation) -> list[str]:
    """The distinct categories in one cell."""
    if isinstance(cell, LISTS):
        parts = [member for member in cell if type(member) is str or pd.isna(member) is not True]
    elif _is_list(text := key_of(cell), notation):
        parts = _unbracketed(text)
    elif separator == "," and notation.keep_digits:
        parts = _COMMA.split(text)
    else:
        parts = text.split(separator) if separator else [text]
    return [value for value in dict.fromkeys(map(key_of, parts)) if value]


def _is_list(text: str, notation: Notation) -> bool:
    return bool(_PRINTED.fullmatch(text) or (notation.brackets and _BRACKETED.fullmatch(text)))


def _unbracketed(text: str) -> list[str]:
    inner = text.removeprefix("c")[1:-1]
    if re.fullmatch(r"[-\d.,\s]*", inner):
        return inner.replace(",", " ").split()
    parts = [part for part in _MEMBER.findall(inner) if part != "NULL"]
    for at, part in enumerate(parts):
        if part[0] in "'\"":
            with suppress(SyntaxError, ValueError):
                parts[at] = ast.literal_eval(part)
    return parts


def list_style(cells: Sequence[Any], kind: str | None) -> tuple[str, Notation]:
    """How a column's distinct cells write lists: the separator, and the rest of the notation.

    `kind` is "categorical", "multi-valued" or RecBole's "token_seq" where that is known.
    """
    if kind == "categorical":
        return "", Notation()
    texts = [cell for cell in cells if isinstance(cell, str)]
    notation = Notation(
        brackets=2 * sum(bool(_BRACKETED.fullmatch(text)) for text in texts) > len(texts),
        keep_digits=not all(map(_DIGITS_AND_COMMAS.fullmatch, texts)),
    )
    texts = [text for text in texts if not _is_list(text, notation)]
    for mark in "|;,":
        if not any(mark in text for text in texts):
            continue
        split = [members(text, mark, notation) for text in texts]
        if mark == "|" or (max(map(len, split)) > 1 and (kind or _are_lists(split))):
            return mark, notation
    words = [text.split() for text in texts[:: len(texts) // 1000 + 1]]
    spaced = kind == "token_seq" or _are_words_of_lists(words, forced=kind is not None)
    return " " if spaced else "|", notation


def _are_lists(split: list[list[str]]) -> bool:
    """Commas also occur in names and in prose. A list's members recur, or vary in number."""
    parts = [member for cell in split for member in cell]
    sizes = np.array(list(map(len, split)))
    short = sum(len(part.split()) for part in parts) <= 3 * len(parts)
    uneven = sizes.min() <= 1 and (sizes > 2).mean() >= 0.05
    return len(set(parts)) <= len(split) or (short and bool(uneven))


def _are_words_of_lists(split: list[list[str]], forced: bool) -> bool:
    """Most spaces are within names. A list's words are few, and stand first as well as later."""
    first = {word for cell in split if len(cell) > 1 for word in cell[:1]}
    later = {word for cell in split for word in cell[1:]}
    words = {word for cell in split for word in cell}
    if forced:
        return bool(later) and (len(words) <= len(split) or bool(first & later))
    recur = len(words) < min(len(split), 300) and 3 * len(first & later) >= len(words)
    return recur and all(any(map(str.isalnum, word)) for word in words)


def as_vector(cell: Any) -> np.ndarray | None:
    """The numbers in a cell, or None if it holds anything else."""
    if isinstance(cell, str):
        cell = [] if cell.lower() in NO_VALUE else cell.translate(_BETWEEN_NUMBERS).split()
    with suppress(TypeError, ValueError):
        return vector if (vector := np.array(cell, float)).ndim == 1 else None
    return None


def vector_size(column: pd.Series) -> int:
    """The length of the column's vectors, or 0 if it holds none.

    Vectors are all of one length, and have fractions or repeats, which a list of codes does not.
    """
    vectors = [as_vector(cell) for cell in sample(column).tolist()]
    full = [vector for vector in vectors if vector is not None and len(vector)]
    if any(vector is None for vector in vectors) or len({len(vector) for vector in full}) != 1:
        return 0
    measured = sum((v > np.floor(v)).any() or len(set(v)) < len(v) for v in full)
    return len(full[0]) if len(full[0]) > 1 and 2 * measured > len(full) else 0

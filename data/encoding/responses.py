"""What a response is. Where it could be two things, an error names the way to say which."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bpfis.data.cells.values import NO_VALUE, distinct, key_of
from bpfis.data.encoding.feedback import CLICKS, IMPLICIT, RATINGS, Feedback
from bpfis.data.errors import DataError, refuse, source_of

_DEGREES = {"strongly ": 2, "very ": 2, "": 1, "somewhat ": 0.5, "slightly ": 0.5}
_SIDES = (("disagree", "agree"), ("dissatisfied", "satisfied"), ("unlikely", "likely"))
_LIKES = (
    "dislike like,disliked liked,down up,downvote upvote,thumbs_down thumbs_up,negative positive"
)
SCALES: tuple[dict[str, float], ...] = (
    {"neutral": 3, "undecided": 3}
    | {f"neither {high} nor {low}": 3 for low, high in _SIDES}
    | {
        degree + word: 3 + sign * step
        for degree, step in _DEGREES.items()
        for words in _SIDES
        for sign, word in zip((-1, 1), words, strict=True)
    },
    {"neutral": 0}
    | {
        word.replace("_", " "): sign
        for words in _LIKES.split(",")
        for sign, word in zip((-1, 1), words.split(), strict=True)
    },
    {"poor": 1, "fair": 2, "good": 3, "very good": 4, "excellent": 5},
)


def _words(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, values = distinct(cells)
    return codes, [key_of(x).lower().replace("_", " ").replace("-", " ") for x in values[:100]]


def scale_of(cells: pd.Series, share: float = 0.5) -> dict[str, float] | None:
    """The numbers for a column of opinions in words, if over `share` of its words are of one."""
    words = {*_words(cells)[1]} - NO_VALUE
    return next((x for x in SCALES if len(words & x.keys()) > max(share * len(words), 1)), None)


def in_numbers(cells: pd.Series, scale: dict[str, float]) -> pd.Series:
    codes, words = _words(cells)
    known = np.array([*(scale.get(word) for word in words), None], object)
    found = pd.Series(known[codes.clip(max=len(words))], cells.index)
    return found.where(found.notna(), cells.astype(object))


def feedback_of(frame: pd.DataFrame, column: Any, values: np.ndarray) -> Feedback:
    if values.min() < values.max():
        return CLICKS if ((values == 0) | (values == 1)).all() else RATINGS
    if values[0] != 1 and len(values) > 1:
        raise DataError(
            f"{source_of(frame)}: every {column} is {values[0]:g}; to take each row as a choice, "
            "pass `likelihood='softmax'`, and as a rating, `likelihood='normal'`"
        )
    return IMPLICIT if values[0] == 1 else RATINGS


def check_tail(frame: pd.DataFrame, column: Any, values: np.ndarray) -> None:
    """Plays, hours and quantities have a long tail, on which a Normal would spend itself."""
    if values.min() < 0 or len(np.unique(values[:20_000])) < 15:
        return
    middle, high = np.quantile(values[values > 0], [0.5, 0.9])
    if values.max() > 30 * middle and high > 3 * middle:
        raise DataError(
            f"{source_of(frame)}: {column} runs up to {values.max():g} with a median of "
            f"{middle:g}, like an amount; for plays or hours, pass `weight={str(column)!r}`, and "
            "if it is a rating, `likelihood='normal'` and `unrated=[]`"
        )


def check_scale(
    frame: pd.DataFrame, column: Any, values: np.ndarray, unrated: Sequence[float]
) -> None:
    """A code for "no answer", or a slip such as 45 for 4.5, lies apart from the ratings."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 4 or len(values) < 20:
        return
    gaps, under = np.diff(levels), counts.cumsum()[:-1] / len(values)
    # A gap parts a value from the rest when it is half their range; for a fraction, three times.
    wide, need = gaps >= 3 * np.median(gaps), np.where(levels % 1, 3, 0.5)
    below = (
        wide & (under < 0.75) & (levels[:-1] < 0) & (gaps > need[:-1] * (levels[-1] - levels[1:]))
    )
    bottom = levels[1:-2][below[:-2]].max(initial=levels[0])
    above = wide & (under > 0.25) & (gaps > need[1:] * (levels[:-1] - min(bottom, 1)))
    top = levels[2:-1][(above & (levels[:-1] > bottom))[2:]].min(initial=np.inf)
    # Few people give the very lowest rating, so a heap at 0 or −1 is a code too. Counts also heap
    # at 0, but then fall away; ratings gather in the upper part of their scale.
    heap = counts[0] > max(2 * counts[1], 0.05 * len(values), 4) and levels[1] >= 0
    heap &= np.average(levels[1:], weights=counts[1:]) > 0.45 * levels[-1] >= 1
    if (heap and levels[0] in (0, -1)) or (levels[0] == -1 and levels[1] > 0 and levels[-1] >= 3):
        bottom = levels[1]
    off = (levels < bottom) | (levels > top)
    if off.any() and not off.all():
        codes = ", ".join(f"{x:g}" for x in [*unrated, *levels[off][:8]])
        cause = f"is {{}}, apart from the others, from {levels[~off][0]:g} to {levels[~off][-1]:g}"
        advice = (
            f"; to leave such rows out, pass `unrated=[{codes}]`, and to keep all, `unrated=[]`"
        )
        refuse(frame, column, (values < bottom) | (values > top), cause, advice)

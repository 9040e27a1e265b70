"""The default users and features are those with evidence and with differences."""

import pandas as pd
import pytest

from bpfis.analysis.tables.choose import choose_features, choose_users
from bpfis.data.errors import DataError


def table(cells: dict) -> pd.DataFrame:
    """From {user: {feature: (probability, rows)}}."""
    rows = [(u, f, p, 0.3, n, p) for u, own in cells.items() for f, (p, n) in own.items()]
    return pd.DataFrame(
        rows, columns=["user", "feature", "probability", "effect", "rows", "matters"]
    )


def test_features_need_both_evidence_and_differences():
    inclusion = table(
        {
            1: {"unseen": (1, 0), "common": (0.9, 90), "rare": (1, 1), "divides": (0.9, 50)},
            2: {"unseen": (0, 0), "common": (0.9, 90), "rare": (0, 1), "divides": (0.1, 50)},
        }
    )
    chosen = choose_features(inclusion)
    assert (chosen[0], chosen[-1]) == ("divides", "unseen")


def test_features_are_chosen_for_the_given_users():
    inclusion = table(
        {
            1: {"a": (0.9, 50), "b": (0.9, 50)},
            2: {"a": (0.1, 50), "b": (0.9, 50)},
            3: {"a": (0.9, 50), "b": (0.1, 50)},
        }
    )
    assert choose_features(inclusion, 1, users=[1, 2]) == ["a"]
    assert choose_features(inclusion, 1, users=["1", "3"]) == ["b"]


def test_features_that_occur_together_are_preferred():
    inclusion = table(
        {
            1: {"1990s": (1, 50), "1980s": (0.95, 50), "Drama": (0.8, 50)},
            2: {"1990s": (0, 50), "1980s": (0.05, 50), "Drama": (0.2, 50)},
        }
    )
    pairs = pd.DataFrame({"user": [1, 2], "feature_a": "Drama", "feature_b": "1990s", "rows": 20})
    assert choose_features(inclusion, 2) == ["1990s", "1980s"]
    assert choose_features(inclusion, 2, pairs=pairs) == ["1990s", "Drama"]


def test_a_pair_that_matters_is_shown_unless_it_rests_on_few_rows():
    own = {"a": (0.9, 50), "b": (0.1, 50), "c": (0.1, 50), "d": (0.1, 50)}
    inclusion = table(
        {1: own, 2: own | {"a": (0.1, 50), "b": (0.9, 50)}, 3: own | {"a": (0.6, 50)}}
    )
    pairs = pd.DataFrame(
        {"user": [3], "feature_a": "c", "feature_b": "d", "rows": 20, "matters": 0.9}
    )
    assert choose_users(inclusion, 2, pairs=pairs) == [3, 2]
    assert choose_features(inclusion, 3, [3, 2], pairs=pairs)[:2] == ["c", "d"]
    assert choose_users(inclusion, 2, pairs=pairs.assign(rows=3)) == [1, 2]


def test_choices_not_made_are_evidence():
    inclusion = table({1: {"a": (0.6, 3), "horror": (1, 0)}, 2: {"a": (0.4, 3), "horror": (0, 0)}})
    assert choose_features(inclusion, 1) == ["a"]
    assert choose_features(inclusion.assign(expected=[3, 30] * 2), 1) == ["horror"]


@pytest.mark.parametrize("dtype", [object, "category"])
def test_users_differ_and_have_evidence(dtype):
    inclusion = table(
        {
            "thin": {"a": (0, 1), "b": (0, 1), "c": (0, 1)},
            "ann": {"a": (0.9, 80), "b": (0.1, 80), "c": (0.1, 80)},
            "twin": {"a": (0.85, 70), "b": (0.1, 70), "c": (0.1, 70)},
            "bob": {"a": (0.1, 60), "b": (0.9, 60), "c": (0.1, 60)},
            "cat": {"a": (0.1, 60), "b": (0.1, 60), "c": (0.9, 60)},
        }
    ).astype({"user": dtype, "feature": dtype})
    assert set(choose_users(inclusion)) == {"ann", "bob", "cat"}
    assert set(choose_users(inclusion, 2, features=["c"])) == {"ann", "cat"}
    assert choose_users(inclusion, 1) == ["ann"]


def test_tiny_tables_give_what_there_is():
    alike = table({1: {"a": (0.5, 0)}, 2: {"a": (0.5, 0)}, 3: {"a": (0.5, 0)}})
    assert choose_users(alike, 5) == [1, 2, 3]
    assert choose_users(alike[:1]) == [1]
    assert choose_features(alike) == ["a"]
    assert choose_users(alike[:0]) == choose_features(alike[:0]) == []


def test_unknown_names_are_refused():
    with pytest.raises(DataError, match="unknown user '9'"):
        choose_features(table({1: {"a": (0.5, 0)}}), users=[9])

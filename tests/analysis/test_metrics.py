import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from bpfis.analysis import metrics

SCORES = st.sampled_from([-math.inf, 0.0, 1.0, 2.0, math.inf, math.nan])


def test_worked_examples():
    assert metrics.rmse([1, 5], [4, 1]) == approx(math.sqrt(12.5))
    assert math.isnan(metrics.rmse([1, math.nan], [1, 1]))
    ranks = [1, 3, 10, 11, math.nan]
    assert metrics.reciprocal_ranks(ranks, 10) == approx([1, 1 / 3, 1 / 10, 0, 0])
    assert metrics.ndcg(ranks, 10) == approx((1 + 1 / 2 + 1 / math.log2(11)) / 5)


def test_ndcg_with_several_items_for_a_user():
    assert metrics.ndcg(range(1, 31), 10, ["a"] * 30) == approx(1)
    by_user = metrics.ndcg_by_user([3, 7, 1], 10, ["b", "a", "b"])
    assert by_user == approx([1.5 / (1 + 1 / math.log2(3)), 1 / 3])


@given(SCORES, st.lists(SCORES))
def test_a_rank_counts_every_rival_that_is_not_beaten(score, rivals):
    assert metrics.pessimistic_ranks([score], rivals) == 1 + sum(not score > r for r in rivals)


@given(st.lists(SCORES, min_size=1), st.lists(SCORES, min_size=1))
def test_auc_counts_pairs(good, bad):
    wins = [(a > b) + (a == b) / 2 for a in good for b in bad]
    assert metrics.auc(good + bad, [1] * len(good) + [0] * len(bad)) == approx(np.mean(wins))


def test_auc_of_one_class_is_undefined():
    assert math.isnan(metrics.auc([1, 2], [1, 1]))


def test_calibration_error():
    assert metrics.expected_calibration_error([0.25] * 4, [1, 0, 0, 0]) == 0
    error = metrics.expected_calibration_error([[0.0, 0.4], [0.6, 1.0]], [[0, 1], [0, 1]], bins=2)
    assert error == approx(0.5 * 0.3 + 0.5 * 0.3)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("abc")), min_size=1, max_size=15))
def test_adjusted_rand_index_agrees_with_its_pair_counting_form(cases):
    kinds = [(p[0] == q[0], p[1] == q[1]) for p, q in itertools.combinations(cases, 2)]
    a, b, c, d = map(kinds.count, itertools.product([True, False], repeat=2))
    scale = (a + b) * (b + d) + (a + c) * (c + d)
    expected = 2 * (a * d - b * c) / scale if scale else 1
    assert metrics.adjusted_rand_index(*zip(*cases, strict=True)) == approx(expected)


@pytest.mark.parametrize("copies", [1, 5])
def test_copies_of_a_row_add_no_evidence_to_the_paired_t_test(copies):
    a, b = np.random.default_rng(0).normal(size=(2, 20))
    repeated = [np.repeat(values, copies) for values in (a, b, np.arange(20))]
    assert metrics.paired_difference(*repeated) == approx((np.mean(a - b), stats.sem(a - b)))
    assert metrics.paired_p_value(*repeated) == approx(stats.ttest_rel(a, b).pvalue)


def test_paired_tests_at_the_edges():
    assert metrics.paired_p_value([1, 2], [1, 2], [0, 1]) == 1
    assert math.isnan(metrics.paired_p_value([1, 2], [0, 0], [0, 0]))
    marks = [metrics.significance_mark(p) for p in (0.001, 0.03, 0.05, math.nan)]
    assert marks == ["**", "*", "", ""]


def test_t_interval():
    assert metrics.t_interval([1, 2, 3]) == approx((2, 4.3027 / math.sqrt(3)), abs=1e-4)
    assert metrics.t_interval([7]) == approx((7, math.nan), nan_ok=True)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: metrics.rmse([[1], [2]], [1, 2]), r"shapes differ: \(2, 1\) and \(2,\)"),
        (lambda: metrics.ndcg([], 10), "no values"),
        (lambda: metrics.expected_calibration_error([1.2], [1]), "between 0 and 1"),
        (lambda: metrics.expected_calibration_error([1], [1], bins=0), "bins must be 1 or more"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()

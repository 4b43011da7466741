"""The significance tests that `caabench check` uses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from caabench.analysis.statistics import (
    adjust_p_values_holm,
    compute_mcnemar_p_value,
    estimate_required_images,
)


@given(st.integers(0, 60), st.integers(1, 60))
def test_mcnemar_equals_the_binomial_test(lost, gained):
    expected = stats.binomtest(lost, lost + gained, alternative="greater").pvalue
    assert compute_mcnemar_p_value(lost, gained) == pytest.approx(expected)


def test_holm_adjustment_and_p_value_without_changes():
    assert adjust_p_values_holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert compute_mcnemar_p_value(0, 0) == 1


def test_required_images_reach_significance_with_gains():
    lost = estimate_required_images(6, 3, 60, 0.05) // 10
    larger, smaller = (count // 2 * 2 for count in (lost + 1, lost - 1))
    p_values = [stats.binomtest(n, n * 3 // 2, alternative="greater").pvalue for n in (larger, smaller)]
    assert p_values[0] <= 0.05 < p_values[1]

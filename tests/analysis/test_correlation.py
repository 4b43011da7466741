"""Rank correlation, its p-value and its interval."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from caabench.analysis.correlation import compute_correlation


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=3, max_size=14))
def test_correlation_matches_reference_or_is_undefined_with_reason(pairs):
    first, second = map(list, zip(*pairs, strict=True))
    correlation = compute_correlation("a", "b", first, second)
    if len(set(first)) == 1 or len(set(second)) == 1:
        assert correlation.spearman is None
        assert "same figure" in correlation.reason
    else:
        assert correlation.spearman == pytest.approx(
            stats.pearsonr(stats.rankdata(first), stats.rankdata(second))[0]
        )
        x_signs, y_signs = (np.sign(np.subtract.outer(column, column)) for column in (first, second))
        tau_b = (x_signs * y_signs).sum() / (np.count_nonzero(x_signs) * np.count_nonzero(y_signs)) ** 0.5
        assert correlation.kendall == pytest.approx(tau_b)
        if len(pairs) > 8:
            assert correlation.p_value == pytest.approx(stats.spearmanr(first, second).pvalue, abs=1e-9)
        assert -1 <= correlation.spearman_low <= correlation.spearman <= correlation.spearman_high <= 1
        assert correlation.significant == (correlation.p_value < 0.05)


@pytest.mark.parametrize("model_count", [3, 4, 5, 6, 9, 12])
def test_interval_excludes_zero_exactly_when_p_is_significant(model_count):
    generator = np.random.default_rng(0)
    for noise in np.linspace(0, 2, 40):
        first = generator.normal(size=model_count)
        second = generator.choice([-1, 1]) * first + noise * generator.normal(size=model_count)
        correlation = compute_correlation("a", "b", first.round(1).tolist(), second.round(1).tolist())
        assert (correlation.spearman_low > 0 or correlation.spearman_high < 0) == (correlation.p_value < 0.05)
        assert correlation.spearman_low < correlation.spearman_high


def test_small_samples_are_never_significant():
    assert compute_correlation("a", "b", [1, 2, 3], [4, 5, 6]).p_value == pytest.approx(2 / 6)
    assert "3 models" in compute_correlation("a", "b", [1, 2], [4, 5]).reason

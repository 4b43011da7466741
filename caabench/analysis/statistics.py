"""Confidence intervals, hypothesis tests and ROC curves."""

from bisect import bisect_left
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import scipy  # loads its subpackages, which are slow to import, on first use
from numpy.typing import ArrayLike, NDArray


def compute_wilson_interval(proportion: float, sample_size: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of `proportion`.

    `scipy.stats.binomtest` needs an integer success count, which a mean over seeds does not have.
    """
    weight = NormalDist().inv_cdf(0.975) ** 2 / sample_size
    center = (proportion + weight / 2) / (1 + weight)
    half_width = (weight * (proportion * (1 - proportion) + weight / 4)) ** 0.5 / (1 + weight)
    return min(max(center - half_width, 0.0), proportion), max(min(center + half_width, 1.0), proportion)


def compute_mean_interval(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the 95% Student interval of the mean of `values`, which lie in [0, 1].

    Constant values estimate no variance. They get the Wilson interval, which assumes the largest one.
    """
    mean, count = float(values.mean()), len(values)
    if np.ptp(values) == 0:
        return compute_wilson_interval(mean, count)
    half_width = float(scipy.special.stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5)
    return max(mean - half_width, 0.0), min(mean + half_width, 1.0)


def run_paired_t_test(first: Sequence[float], second: Sequence[float]) -> tuple[float, float] | None:
    """Return t and the two-sided p-value, or None if the differences are constant and t is undefined."""
    if np.ptp(np.subtract(first, second)) < 1e-12:
        return None
    result = scipy.stats.ttest_rel(first, second)
    return float(result.statistic), float(result.pvalue)


def compute_mcnemar_p_value(lost: int, gained: int) -> float:
    """Return the exact one-sided McNemar p-value: P(X <= gained) for X ~ Binomial(lost + gained, 1/2)."""
    return float(scipy.special.bdtr(gained, lost + gained, 0.5))


def estimate_required_images(lost: int, gained: int, image_count: int, alpha: float) -> int:
    """Return the image count at which McNemar's p-value is at most `alpha`.

    `lost` and `gained` are scaled in proportion to `image_count`. Requires `lost` > `gained`.
    """

    def is_significant(scaled_lost: int) -> bool:
        # The binomial tail of McNemar's test, extended to a fractional number of gains.
        return bool(scipy.special.betainc(scaled_lost, scaled_lost * gained / lost + 1, 0.5) <= alpha)

    required_lost = bisect_left(range(2**50), True, lo=lost + 1, key=is_significant)
    return -(-required_lost * image_count // lost)


def adjust_p_values_holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm-adjusted p-values, in input order, which control the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return [min(float(p), 1.0) for p in adjusted[order.argsort()]]


def compute_roc_curve(
    clean_scores: ArrayLike, adversarial_scores: ArrayLike
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the fractions of clean and of adversarial scores at or above each threshold, highest first."""
    thresholds = np.unique(np.concatenate([clean_scores, adversarial_scores, np.full(1, np.inf)]))[::-1]
    false_positive_rates, true_positive_rates = (
        1 - np.searchsorted(np.sort(s), thresholds) / np.size(s) for s in (clean_scores, adversarial_scores)
    )
    return false_positive_rates, true_positive_rates


def compute_auc(clean_scores: ArrayLike, adversarial_scores: ArrayLike) -> float:
    """Return the area under the ROC curve, with adversarial as the positive class."""
    false_positive_rates, true_positive_rates = compute_roc_curve(clean_scores, adversarial_scores)
    return float(np.diff(false_positive_rates) @ (true_positive_rates[1:] + true_positive_rates[:-1]) / 2)

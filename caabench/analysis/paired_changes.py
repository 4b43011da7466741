"""Paired, one-sided tests for a drop between the per-image results of a baseline and of a run."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from caabench.analysis.statistics import compute_mcnemar_p_value, estimate_required_images

ImageResults = NDArray[np.bool_] | NDArray[np.float32]
"""Shape (images,): whether each image is correct, or its area. The mean is the accuracy or the area."""


@dataclass(frozen=True)
class AccuracyChange:
    """Tests a drop in accuracy with McNemar's exact test."""

    drops: NDArray[np.float64]
    """Shape (images,): the baseline's result minus the run's."""

    @property
    def lost(self) -> int:
        return int((self.drops > 0).sum())

    @property
    def gained(self) -> int:
        return int((self.drops < 0).sum())

    def compute_p_value(self) -> float:
        return compute_mcnemar_p_value(self.lost, self.gained)

    def estimate_required_images(self, alpha: float) -> int:
        """Return the image count at which a positive mean drop would have a p-value of at most `alpha`."""
        return estimate_required_images(self.lost, self.gained, len(self.drops), alpha)


class AreaChange(AccuracyChange):
    """Tests a drop in area with the paired t-test."""

    def compute_p_value(self) -> float:
        return self._compute_p_value_at(len(self.drops))

    def estimate_required_images(self, alpha: float) -> int:
        return bisect_left(
            range(2**50), True, lo=len(self.drops), key=lambda count: self._compute_p_value_at(count) <= alpha
        )

    def _compute_p_value_at(self, image_count: int) -> float:
        """Return the p-value for `image_count` images with the mean and variance of `drops`."""
        # The t-test overstates the evidence of few changed images, which all drop by chance at this rate.
        minimum = math.pow(0.5, (self.lost + self.gained) * image_count / len(self.drops))
        if np.ptp(self.drops) == 0:
            return minimum if self.lost else 1.0
        t = self.drops.mean() / self.drops.std(ddof=1) * image_count**0.5
        return max(float(scipy.special.stdtr(image_count - 1, -t)), minimum)


def compare_results(before: ImageResults, after: ImageResults) -> AccuracyChange:
    """Pair the results of the same images, with the test for their type."""
    drops = before.astype(float) - after.astype(float)
    return AccuracyChange(drops) if before.dtype == bool else AreaChange(drops)

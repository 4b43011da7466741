"""The rule that decides, for each image alone, whether `strong` goes on searching."""

import numpy as np

from caabench.attacks.strong.best_candidates import BestCandidates
from caabench.runtime.arrays import BoolArray

_RECENT_GAIN_WEIGHT = 10
_RECENT_PASS_FRACTION = 2 / 3


class StoppingRule:
    """Continues an image while the gain that can still be expected reaches the decision boundary.

    After n passes that gain is about `budget / n` times the image's scale. The scale is a weighted sum of the
    range of margins seen, and of the gain in the last two thirds of the passes. The second term extends the
    search on models where it converges slowly.
    """

    def __init__(self, tracker: BestCandidates, range_weight: float) -> None:
        self._tracker, self._range_weight = tracker, range_weight
        self._pass_counts = np.zeros((1, len(tracker.pass_counts)), np.int64)
        self._objectives = np.full(self._pass_counts.shape, np.nan, np.float32)

    def record_progress(self) -> None:
        self._pass_counts = np.vstack([self._pass_counts, self._tracker.pass_counts])
        self._objectives = np.vstack([self._objectives, self._tracker.best_objectives])

    def find_promising(self, budget: float) -> BoolArray:
        """Return the mask of rows to continue. It includes those whose margin has never changed."""
        passes, best = self._tracker.pass_counts, self._tracker.best_objectives
        earlier_index = (self._pass_counts <= (1 - _RECENT_PASS_FRACTION) * passes).sum(0) - 1
        with np.errstate(invalid="ignore"):  # a row that has not been queried has infinite bounds
            recent_gain = np.nan_to_num(
                best - self._objectives[earlier_index, np.arange(len(best))], posinf=0
            )
            scale = self._range_weight * (
                best - self._tracker.min_margins
            ) + _RECENT_GAIN_WEIGHT * recent_gain.clip(0)
            return np.asarray(~((-best * passes > budget * scale) & (scale > 0)))

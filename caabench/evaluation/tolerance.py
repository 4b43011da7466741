"""Tolerances for the difference between stored and recomputed outputs of an unchanged network."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from caabench.evaluation.output_probe import decode_sketches
from caabench.storage.run_index import OutputProbe

ROUNDING_MARGIN = 1e-4
"""The rounding error allowed between devices, relative to the largest absolute output."""
_OUTLIER_MARGIN = 1e-2  # fraction of the output range; allows a value to round to another quantization level
_MAX_OUTLIER_FRACTION = 0.25
_SAFETY_FACTOR = 4
_UNANIMOUS_VOTE_MARGIN = 0.97


@dataclass(frozen=True)
class Tolerance:
    """Absolute bounds on a deviation."""

    measured: float
    """The bound derived from the network's measured numerical error, without the fixed margins."""
    typical: float
    """The bound that at most `_MAX_OUTLIER_FRACTION` of the deviations, or a single one, may exceed."""
    maximum: float
    """The bound that no deviation may exceed."""

    def is_exceeded(self, deviations: ArrayLike) -> bool:
        values = np.asarray(deviations)
        outlier_count = (values > self.typical).sum()
        has_many_outliers = outlier_count > max(_MAX_OUTLIER_FRACTION * values.size, 1)
        return bool(has_many_outliers or not (values <= self.maximum).all())


def compute_output_tolerance(
    stored: OutputProbe | None, current: OutputProbe, *, is_same_backend: bool
) -> Tolerance:
    stored = stored or current
    # Use the smaller input_error: a quantizer raises it, so the larger would hide an added or removed one.
    error = max(min(stored.input_error, current.input_error), stored.batch_error, current.batch_error)
    if not is_same_backend:
        error = max(error, min(stored.sampling_error, current.sampling_error))
    sketches = decode_sketches(stored)
    typical = max(ROUNDING_MARGIN * float(np.abs(sketches).max()), _SAFETY_FACTOR * error)
    output_range = float(np.ptp(sketches, axis=(0, 1)).max())
    return Tolerance(_SAFETY_FACTOR * error, typical, max(_OUTLIER_MARGIN * output_range, 2 * typical))


def compute_vote_tolerance(current: OutputProbe, *, is_same_backend: bool) -> Tolerance:
    """Return the tolerance for the vote margins of a randomised model.

    If the random samples are not reproducible (a different backend, or a model that ignores the seed),
    the tolerance is `_UNANIMOUS_VOTE_MARGIN`, so only a nearly unanimous vote can count as a mismatch.
    """
    is_reproducible = _SAFETY_FACTOR * current.input_error <= current.sampling_error
    margin = ROUNDING_MARGIN if is_same_backend and is_reproducible else _UNANIMOUS_VOTE_MARGIN
    return Tolerance(margin, margin, margin)

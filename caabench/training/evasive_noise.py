"""A filter-aware attack on a linear classifier, which stands in for `strong` during filter training."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from caabench.training.random_fields import normalize_mean_magnitude

# Larger steps, or momentum, add high-frequency noise of their own, which the filter would learn instead.
_INITIAL_STEP_SIZE, _FINAL_STEP_SIZE = 0.04, 0.015  # mean absolute changes, as fractions of epsilon
_MAX_RELATIVE_STEP = 2.5
_NEWTON_ITERATIONS, _INITIAL_NEWTON_ITERATIONS = 2, 3


def generate_evasive_noise(
    compute_score_gradients: Callable[[Tensor], Tensor],
    fields: Tensor,
    noise: Tensor,
    bounds: tuple[Tensor, Tensor],
    gain_fractions: Tensor,
    steps: int,
) -> Tensor:
    """Minimize the filter's score over the noise that still raises a linear classifier's margin.

    Args:
        compute_score_gradients: Maps noise to the gradient of the filter's score.
        fields: The gradients of the margins, (N, C, H, W).
        noise: The starting point.
        bounds: The lowest and highest noise values, within [-1, 1], of the shape of `fields`.
        gain_fractions: The fraction of its largest possible increase that each margin keeps, (N, 1, 1, 1).
        steps: The number of gradient steps.
    """
    low, high = bounds
    min_gains = gain_fractions * _sum_values(fields * high.where(fields > 0, low))

    def project_to_min_gain(noise: Tensor, iterations: int) -> Tensor:
        """Move along `fields` until the clamped noise reaches `min_gains`, by Newton's method."""
        for _ in range(iterations):
            deficits = (min_gains - _sum_values(fields * noise.clamp(low, high))).clamp_min(0)
            is_free = torch.where(fields > 0, noise < high, noise > low)
            noise = noise + fields * deficits / _sum_values(fields.square() * is_free).clamp_min(1e-6)
        return noise.clamp(low, high)

    noise = project_to_min_gain(noise, _INITIAL_NEWTON_ITERATIONS)
    for step_size in np.geomspace(_INITIAL_STEP_SIZE, _FINAL_STEP_SIZE, steps).tolist():
        update = normalize_mean_magnitude(compute_score_gradients(noise)).clamp(
            -_MAX_RELATIVE_STEP, _MAX_RELATIVE_STEP
        )
        noise = project_to_min_gain(noise - step_size * update, _NEWTON_ITERATIONS)
    return noise


def _sum_values(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)

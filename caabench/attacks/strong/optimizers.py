"""Update rules for the noise, against the classifier alone or against classifier and filter."""

import numpy as np
import torch
from torch import Tensor

from caabench.engine.query_engine import QueryResult
from caabench.runtime.arrays import BoolArray, FloatArray
from caabench.runtime.tensors import take_rows, to_device
from caabench.threats.chains import Chains
from caabench.threats.norms import Norm


class SteepestOptimizer:
    """Steepest ascent in the noise's norm, with momentum. For L-infinity these are sign steps."""

    initial_step_size, final_step_size = 1.3, 0.15  # as fractions of epsilon
    momentum = 0.4

    def __init__(self, chains: Chains, norm: Norm) -> None:
        self._norm = norm
        self._velocity = torch.zeros(len(chains)) if chains.noise is None else torch.zeros_like(chains.noise)

    def get_gradients(self, result: QueryResult) -> tuple[FloatArray, Tensor | None]:
        return result.value_gradients, result.noise_gradients

    def step(self, gradients: Tensor, decay_factor: float) -> tuple[Tensor, float]:
        """Return the direction and step size. `decay_factor` falls from 1 to 0 during the ascent."""
        scale = gradients.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)
        self._velocity.mul_(self.momentum).addcdiv_(gradients, scale)
        step_size = self.final_step_size + (self.initial_step_size - self.final_step_size) * decay_factor
        return self._normalize_velocity(self._velocity), step_size

    def keep_rows(self, is_active: BoolArray) -> None:
        self._velocity = take_rows(self._velocity, is_active)

    def _normalize_velocity(self, velocity: Tensor) -> Tensor:
        return self._norm.get_steepest_direction(velocity)


class FilterAwareOptimizer(SteepestOptimizer):
    """Maximizes the margin subject to the filter's threshold, with an adaptive Lagrange multiplier.

    Sign steps would perturb every pixel equally, which filters detect most easily, so these steps preserve
    the gradient's relative magnitudes.
    """

    initial_step_size, final_step_size = 0.2, 0.01
    momentum = 0.8
    _INITIAL_WEIGHT, _WEIGHT_FACTOR, _WEIGHT_RANGE = 0.3, 1.2, (0.003, 30)

    def __init__(self, chains: Chains, norm: Norm) -> None:
        super().__init__(chains, norm)
        self._weights = np.full(len(chains), self._INITIAL_WEIGHT, np.float32)

    def get_gradients(self, result: QueryResult) -> tuple[FloatArray, Tensor | None]:
        assert result.filter is not None
        change = np.where(result.filter.margins < 0, 1 / self._WEIGHT_FACTOR, self._WEIGHT_FACTOR)
        self._weights = (self._weights * change).clip(*self._WEIGHT_RANGE).astype(np.float32)
        # Scaled by the ratio of the gradient norms, so that neither network's output scale matters.
        multipliers = (
            self._weights
            * _compute_gradient_norms(result)
            / np.maximum(_compute_gradient_norms(result.filter), 1e-20)
        )
        value_gradients = result.value_gradients - multipliers[:, None] * result.filter.value_gradients
        if result.noise_gradients is None or result.filter.noise_gradients is None:
            return value_gradients, None
        factors = to_device(multipliers, result.noise_gradients).view(-1, 1, 1, 1)
        return value_gradients, result.noise_gradients - factors * result.filter.noise_gradients

    def keep_rows(self, is_active: BoolArray) -> None:
        super().keep_rows(is_active)
        self._weights = self._weights[is_active]

    def _normalize_velocity(self, velocity: Tensor) -> Tensor:
        magnitudes = velocity.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)
        return self._norm.convert_from_cube((velocity / magnitudes).clamp_(-3, 3))


def _compute_gradient_norms(result: QueryResult) -> FloatArray:
    gradients = (
        torch.from_numpy(result.value_gradients) if result.noise_gradients is None else result.noise_gradients
    )
    return np.asarray(gradients.flatten(1).norm(dim=1).cpu())

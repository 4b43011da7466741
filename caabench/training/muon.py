"""Muon (Jordan et al., 2024): momentum whose update is orthogonalized for each weight matrix.

`torch.optim.Muon` takes no convolution kernels, and always orthogonalizes in bfloat16, which is 20 times
slower than float32 on a CPU that emulates it.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_MOMENTUM = 0.9
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)


class RelativeMuon(Optimizer):
    """The learning rate is the norm of a step, as a fraction of the weight's initial norm.

    A layer followed by batch norm has an arbitrary weight scale, so no absolute learning rate would suit
    every checkpoint. Such `scale_invariant_weights` also keep their norm, whose growth would only reduce the
    effective learning rate.
    """

    def __init__(
        self, weights: list[nn.Parameter], learning_rate: float, scale_invariant_weights: list[nn.Parameter]
    ) -> None:
        super().__init__(weights, {"lr": learning_rate})
        self._initial_norms = {weight: float(weight.detach().norm()) for weight in weights}
        self._scale_invariant_weights = set(scale_invariant_weights)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight, initial_norm in self._initial_norms.items():
            if weight.grad is None:
                continue
            gradient, state = weight.grad.flatten(1), self.state[weight]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(gradient)
            momentum = state["momentum_buffer"].lerp_(gradient, 1 - _MOMENTUM)
            update = orthogonalize_matrix(gradient.lerp(momentum, _MOMENTUM))  # Nesterov momentum
            # Not `initial_norm`: the batch norm statistics of a resumed checkpoint fit its present norm.
            kept_norm = weight.norm() if weight in self._scale_invariant_weights else None
            weight.sub_(
                update.reshape_as(weight), alpha=group["lr"] * initial_norm / math.sqrt(min(update.shape))
            )
            if kept_norm is not None:
                weight.mul_(kept_norm / weight.norm())


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with the same singular vectors, and singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix

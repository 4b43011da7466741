"""The module that an attack with its own loop calls in place of the classifier."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from caabench.engine.attack_state import AttackState
from caabench.runtime.arrays import IntArray


class CountingModel(nn.Module):
    """Returns the logits of `network`, and counts the forward and backward passes."""

    def __init__(self, network: Callable[[Tensor], Tensor], passes_per_image: int = 1) -> None:
        super().__init__()
        self._network, self._passes_per_image = network, passes_per_image
        self.forward_passes = self.backward_passes = 0

    def forward(self, images: Tensor) -> Tensor:
        self.forward_passes += len(images) * self._passes_per_image
        images = images.view_as(images)  # a new autograd node, so hooks do not accumulate on the input
        logits = self._compute_logits(images)
        if not (images.requires_grad and torch.is_grad_enabled()):
            return logits
        images.register_hook(self._count_backward)
        # The zero term keeps the output differentiable in `images` even if the model is not.
        return logits + 0 * images[:, :1, 0, 0]

    def record_passes(self, state: AttackState, rows: IntArray) -> None:
        """Divide the totals evenly among `rows`, since the attack does not attribute passes to images."""
        for totals, passes in (
            (state.forward_passes, self.forward_passes),
            (state.backward_passes, self.backward_passes),
        ):
            totals[rows] += passes // len(rows) + (np.arange(len(rows)) < passes % len(rows))

    def _compute_logits(self, images: Tensor) -> Tensor:
        return self._network(images)

    def _count_backward(self, gradient: Tensor) -> Tensor:
        self.backward_passes += len(gradient) * self._passes_per_image
        return gradient.contiguous()

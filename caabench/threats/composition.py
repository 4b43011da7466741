"""Applies a batch of chains, each in its own order, and backpropagates through it without autograd."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from caabench.runtime.arrays import FloatArray, IntArray
from caabench.runtime.tensors import to_device
from caabench.threats.components import Component
from caabench.threats.fused_operations import Backward

NO_STEP = -1


class Composition:
    """The images that result from a batch of chains. It never reads from the device.

    At each position the rows are sorted by component, so that every operation runs once, on a contiguous
    slice. A position therefore costs one copy of the batch, besides the operations themselves.
    """

    def __init__(
        self,
        components: Sequence[Component],
        images: Tensor,
        order: IntArray,
        values: FloatArray,
        noise: Tensor | None,
        rows: IntArray | None = None,
        *,
        exact: bool = False,
        is_differentiable: bool = False,
    ) -> None:
        """`ThreatModel.compose` describes the arguments. In `order`, NO_STEP may only end a row."""
        self._components, self._noise, self._row_count = components, noise, len(order)
        order = order.T[: max(int((order != NO_STEP).any(0).sum()), 1)]
        # Each of these arrays has shape (positions, rows).
        self._sorted_rows = order.argsort(1, kind="stable")
        self._ranks = self._sorted_rows.argsort(1)
        self._steps = np.take_along_axis(order, self._sorted_rows, 1)
        source_ranks = np.vstack([np.arange(self._row_count) if rows is None else rows, self._ranks[:-1]])
        gather_indices = np.take_along_axis(source_ranks, self._sorted_rows, 1)
        # One transfer for all index arrays, and one for all scalars.
        *gathers, final_ranks = to_device(np.vstack([gather_indices, self._ranks[-1:]]), images)
        scalars = to_device(values[self._sorted_rows, self._steps], images)
        self._noise_rows = None if noise is None else to_device(self._sorted_rows, images)
        self._backwards: list[list[tuple[int, slice, Backward | None]]] = []
        for position, gather in enumerate(gathers):
            inputs = images.index_select(0, gather)
            images = torch.empty_like(inputs) if is_differentiable else inputs
            self._backwards.append([])
            for index, group in _find_groups(self._steps[position]):
                if index == NO_STEP:
                    if is_differentiable:
                        images[group] = inputs[group]
                        self._backwards[-1].append((index, group, None))
                    continue
                component, parameter = components[index], scalars[position, group]
                if component.is_per_pixel:
                    assert noise is not None and self._noise_rows is not None
                    parameter = noise.index_select(0, self._noise_rows[position, group])
                if exact:
                    images[group] = component.apply(inputs[group], parameter)
                    continue
                backward = component.apply_fused(inputs[group], parameter, images[group])
                if is_differentiable:
                    self._backwards[-1].append((index, group, backward))
        self.images = images.index_select(0, final_ranks)

    def backpropagate(self, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the gradients of the chains' `values` and `noise`, given that of `images`."""
        noise_gradients = None if self._noise is None else torch.zeros_like(self._noise)
        scalar_gradients = gradient.new_zeros(self._steps.shape)
        target_ranks = np.vstack([self._ranks[1:], np.arange(self._row_count)])
        gathers = to_device(np.take_along_axis(target_ranks, self._sorted_rows, 1), gradient)
        for position in reversed(range(len(self._steps))):
            output_gradient = gradient.index_select(0, gathers[position])
            gradient = torch.empty_like(output_gradient)
            for index, group, backward in self._backwards[position]:
                if backward is None:
                    gradient[group] = output_gradient[group]
                    continue
                result = backward(output_gradient[group], gradient[group] if position else None)
                if self._components[index].is_per_pixel:
                    assert noise_gradients is not None and self._noise_rows is not None
                    noise_gradients.index_copy_(0, self._noise_rows[position, group], result)
                else:
                    scalar_gradients[position, group] = result
        # NO_STEP selects the extra last column.
        value_gradients = gradient.new_zeros(self._row_count, len(self._components) + 1)
        value_gradients[tuple(to_device(np.stack([self._sorted_rows, self._steps]), gradient))] = (
            scalar_gradients
        )
        return (
            value_gradients[:, :-1].nan_to_num(0, 0, 0),
            None if noise_gradients is None else noise_gradients.nan_to_num_(0, 0, 0),
        )


def _find_groups(sorted_steps: IntArray) -> list[tuple[int, slice]]:
    """Return each component index that occurs in `sorted_steps`, with its slice."""
    ends = np.bincount(sorted_steps - NO_STEP).cumsum().tolist()
    return [
        (index, slice(start, end))
        for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False), NO_STEP)
        if end > start
    ]

"""Fits a linear map to a model's preprocessing (all before its first learned layers) by finite differences.

It needs no gradient, so it covers NumPy, PIL and lookup tables. It is fitted at a larger scale than an
attack's noise, so it also removes the oscillations of soft quantization. Each output may depend on a small
window anywhere in the image, which covers crops, flips, resizing, blurs and colour conversions.
"""

from contextlib import suppress
from dataclasses import dataclass

import scipy  # loads scipy.linalg on first use
import torch
from torch import Tensor

from caabench.engine.float32_model import Float32Model
from caabench.engine.surrogates.shadow_graph import ShadowGraph
from caabench.runtime.devices import force_float32, fork_random_state

_WINDOW = 5  # side length, in pixels, of the input window that each output may depend on
_AMPLITUDE = 1 / 8  # the finite-difference step of the fit
_COARSE_BIN_COUNT = 16
_MIN_PROBES_PER_GROUP = 3
_MIN_STANDARD_ERRORS = 3.5  # weights within this many standard errors of zero are set to zero
_MAX_OUTPUT_COUNT = 2**21
_LARGE_STEP, _SMALL_STEP, _MAX_NONLINEARITY = 4 / 255, 0.1 / 255, 0.2
_MAX_GROUP_COUNT = 256


@dataclass(frozen=True)
class LinearMap:
    """A sparse map from flattened images to the input of one of the first learned layers."""

    matrix: Tensor
    group_count: int

    def apply(self, images: Tensor, like: Tensor) -> Tensor:
        return merge_images(torch.sparse.mm(self.matrix, images.flatten(1).T).T, self.group_count, like)


class _StopForwardPass(BaseException):
    """Aborts a forward pass once the inputs of all first learned layers are recorded."""


class Preprocessing:
    def __init__(self, model: Float32Model, sample: Tensor) -> None:
        self._model, self._sample = model, sample
        self._layer_count: int | None = None
        first = self._record_inputs(sample[[0, 0]])
        self._layer_count = len(first)
        second = self._record_inputs(torch.stack([sample[0], 1 - sample[0]]))
        self._group_counts = list(map(find_group_count, first, second))
        self._output_counts = [tensor.numel() // 2 for tensor in first]
        self.can_fit = 0 < sum(self._output_counts) <= _MAX_OUTPUT_COUNT

    def is_nonlinear(self, images: Tensor) -> bool:
        """Return whether the finite differences at `_SMALL_STEP` and `_LARGE_STEP` disagree."""
        signs = (
            torch.rand(images.shape, generator=torch.Generator().manual_seed(0)).sub(0.5).sign().to(images)
        )
        large_step_slopes, small_step_slopes = (
            self._estimate_derivatives(images, signs, step) for step in (_LARGE_STEP, _SMALL_STEP)
        )
        return (
            not (large_step_slopes - small_step_slopes).norm() < _MAX_NONLINEARITY * large_step_slopes.norm()
        )

    def fit_linear_maps(self) -> list[LinearMap]:
        channels, height, width = self._sample.shape[1:]
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centre_rows, centre_columns = self._locate_sources(rows), self._locate_sources(columns)
        # Pixels `_WINDOW` apart form one group, since only one of them lies in each output's window.
        weights = self._fit_weights(rows % _WINDOW * _WINDOW + columns % _WINDOW)
        channel, phase, output = weights.nonzero().T

        def find_in_window(residue: Tensor, centre: Tensor, size: int) -> Tensor:
            start = (centre - _WINDOW // 2).clamp(0, max(size - _WINDOW, 0))
            return start + (residue - start) % _WINDOW

        row = find_in_window(phase // _WINDOW, centre_rows[output], height)
        column = find_in_window(phase % _WINDOW, centre_columns[output], width)
        pixel_indices, values = (channel * height + row) * width + column, weights[channel, phase, output]
        maps, start = [], 0
        for output_count, group_count in zip(self._output_counts, self._group_counts, strict=True):
            is_in_layer = (output >= start) & (output < start + output_count)
            indices, shape = (
                torch.stack([output[is_in_layer] - start, pixel_indices[is_in_layer]]),
                (output_count, channels * height * width),
            )
            matrix = torch.sparse_coo_tensor(
                indices, values[is_in_layer], shape, check_invariants=True
            ).coalesce()
            maps.append(LinearMap(matrix, group_count))
            start += output_count
        return maps

    def _locate_sources(self, coordinates: Tensor) -> Tensor:
        """Return the input row or column with the largest weight for each output.

        One fit finds its coarse bin, and a second finds its coordinate modulo three bin sizes.
        """
        bin_size = -(-(int(coordinates.max()) + 1) // _COARSE_BIN_COUNT)
        period = 3 * bin_size
        bins = self._fit_weights(coordinates // bin_size).square().sum(0).argmax(0)
        phases = self._fit_weights(coordinates % period).square().sum(0).argmax(0)
        start = (bins - 1) * bin_size
        return start + (phases - start) % period

    def _fit_weights(self, pixel_groups: Tensor) -> Tensor:
        """Return the response to each channel of each pixel group, as (channels, groups, outputs)."""
        sample, group_count = self._sample, int(pixel_groups.max()) + 1
        unknown_count = sample.shape[1] * group_count
        probe_count = 1 << (_MIN_PROBES_PER_GROUP * unknown_count).bit_length()
        # Hadamard columns are orthogonal, so least squares reduces to one matrix product.
        # Choosing the columns and their signs at random avoids regular patterns in the probes.
        generator = torch.Generator().manual_seed(0)
        design = torch.from_numpy(scipy.linalg.hadamard(probe_count))
        design = design[:, torch.randperm(probe_count, generator=generator)[:unknown_count]]
        design = (design * (2 * torch.randint(2, (unknown_count,), generator=generator) - 1)).to(sample)
        weights = sample.new_zeros(unknown_count, sum(self._output_counts))
        mean_squares = torch.zeros_like(weights[0])
        for indices in torch.arange(probe_count).split(self._model.batch_size):
            signs = design[indices].unflatten(1, (-1, group_count))[:, :, pixel_groups]
            derivatives = self._estimate_derivatives(sample[indices % len(sample)], signs, _AMPLITUDE)
            weights.addmm_(design[indices].T, derivatives, alpha=1 / probe_count)
            mean_squares += derivatives.square().sum(0) / probe_count
        residual_variance = (mean_squares - weights.square().sum(0)).clamp_min(1e-4 * mean_squares)
        standard_errors = (residual_variance / (probe_count - unknown_count)).sqrt()
        is_significant = weights.abs() > _MIN_STANDARD_ERRORS * standard_errors
        return weights.where(is_significant, 0).view(sample.shape[1], group_count, -1)

    def _estimate_derivatives(self, images: Tensor, signs: Tensor, step: float) -> Tensor:
        """Return central differences along `signs`, as (images, outputs)."""
        centres = images.clamp(max(step, _LARGE_STEP), 1 - max(step, _LARGE_STEP))

        def compute_outputs(probes: Tensor) -> Tensor:
            recorded = zip(self._record_inputs(probes), self._group_counts, strict=True)
            return torch.cat([split_by_image(tensor, len(probes), count) for tensor, count in recorded], 1)

        return (compute_outputs(centres + step * signs) - compute_outputs(centres - step * signs)) / (
            2 * step
        )

    def _record_inputs(self, images: Tensor) -> list[Tensor]:
        inputs = []

        def record(tensor: Tensor) -> None:
            inputs.append(tensor.float().clone())
            if len(inputs) == self._layer_count:
                raise _StopForwardPass

        with fork_random_state(0, images.device), force_float32(images.device), suppress(_StopForwardPass):
            ShadowGraph({}, self._model.column_count, record).run(self._model.module, images)
        return inputs


def find_group_count(tensor: Tensor, other: Tensor) -> int:
    """Return how many copies of the batch were concatenated. Interleaved copies count as one group.

    A model may replicate its batch, as in test-time augmentation.
    Both tensors come from a batch of two images, and only the second image differs between them.
    """
    difference = (tensor - other).detach().abs().nan_to_num(0, 0, 0)
    counts = [count for count in range(1, _MAX_GROUP_COUNT + 1) if tensor.numel() % (2 * count) == 0]
    return min(counts, key=lambda count: float(split_by_image(difference, 2, count)[0].mean()))


def split_by_image(tensor: Tensor, image_count: int, group_count: int) -> Tensor:
    """Reshape `tensor` to (image_count, values)."""
    return tensor.reshape(group_count, image_count, -1).transpose(0, 1).flatten(1)


def merge_images(rows: Tensor, group_count: int, like: Tensor) -> Tensor:
    """Invert `split_by_image`."""
    return torch.unflatten(rows, 1, (group_count, -1)).transpose(0, 1).reshape(like.shape)

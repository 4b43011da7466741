"""Closed-form equivalents of kornia's operations, with hand-written gradients, for use in searches.

Each function writes its result to `out` and returns its vector-Jacobian product. `out` may be `images` itself
if that product is never called. Compared with autograd through kornia, this avoids the HSV round trip, a
matrix inversion and most temporary tensors.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

Backward = Callable[[Tensor, Tensor | None], Tensor]
"""Takes the output gradient and a tensor to receive the image gradient. Returns the parameter gradient."""

_CHROMA_EPSILON = 1e-12  # avoids division by zero for grey pixels, whose chroma is zero
# As with `clamp`, a value exactly at a bound keeps its gradient.
_CLIP_BOUNDS = -torch.finfo(torch.float32).tiny, 1 + torch.finfo(torch.float32).eps
_IMAGE_DIMENSIONS = (1, 2, 3)
aten = torch.ops.aten


class _ChannelRange:
    """The minimum, maximum and chroma of each pixel, with shape (N, 1, H, W)."""

    def __init__(self, images: Tensor) -> None:
        self.red, self.green, self.blue = images.split_with_sizes((1, 1, 1), 1)
        self._smaller, self._larger = self.red.minimum(self.green), self.red.maximum(self.green)
        self.minimum, self.maximum = self._smaller.minimum(self.blue), self._larger.maximum(self.blue)
        self.chroma = (self.maximum - self.minimum).add_(_CHROMA_EPSILON)

    def backpropagate(self, minimum_gradient: Tensor, maximum_gradient: Tensor, out: Tensor) -> None:
        """Add both gradients to their channels of `out`. Ties are resolved as if red > green > blue."""
        red, green, blue = out.split_with_sizes((1, 1, 1), 1)
        blue_maximum = _keep_where_positive(maximum_gradient, self.blue - self._larger)
        other_minimum = _keep_where_positive(minimum_gradient, self.blue - self._smaller)
        other_maximum = maximum_gradient - blue_maximum
        exchanged = _keep_where_positive(other_maximum - other_minimum, self.green - self.red)
        red.add_(other_maximum).sub_(exchanged)
        green.add_(other_minimum).add_(exchanged)
        blue.add_(blue_maximum).add_(minimum_gradient).sub_(other_minimum)


def shift_hue(images: Tensor, radians: Tensor, out: Tensor) -> Backward:
    """Shift the hue. Each channel is a trapezoidal function of hue, from the pixel's minimum to maximum."""
    pixels = _ChannelRange(images)
    chroma, side = pixels.chroma, pixels.green - pixels.blue
    # The hue in sixths of a turn, from -3 to 3.
    hue = (pixels.green + pixels.blue).sub_(pixels.red).sub_(pixels.minimum).add_(chroma).div_(chroma)
    hue.copysign_(side)
    turns = torch.add((radians / math.tau + 2).view(-1, 1, 1, 1), hue, alpha=1 / 6).frac_()
    centers, slopes, intercepts, hue_signs = _get_hue_constants(images.device)

    def compute_levels(distances: Tensor) -> Tensor:
        return distances.mul_(slopes).add_(intercepts)

    compute_levels(torch.sub(turns, centers, out=out).abs_()).clamp_(0, 1)
    torch.addcmul(pixels.minimum, out, chroma, out=out)

    def backward(gradient: Tensor, image_gradient: Tensor | None) -> Tensor:
        offsets = turns - centers
        levels = compute_levels(offsets.abs())
        # The gradient for the product of chroma and hue, which is linear in the channels.
        arc_gradient = _sum_channels(
            aten.hardtanh_backward.default(gradient, levels, 0, 1).mul_(offsets.mul_(slopes).sign_())
        )
        if image_gradient is not None:
            chroma_gradient = _sum_channels(levels.clamp_(0, 1).mul_(gradient)).addcmul_(
                hue, arc_gradient, value=-1
            )
            signed_gradient = torch.ones_like(side).copysign_(side).mul_(arc_gradient)
            torch.mul(signed_gradient, hue_signs, out=image_gradient)
            maximum_gradient = chroma_gradient.add_(signed_gradient)
            minimum_gradient = _sum_channels(gradient).sub_(maximum_gradient).sub_(signed_gradient)
            pixels.backpropagate(minimum_gradient, maximum_gradient, image_gradient)
        return arc_gradient.mul_(chroma).sum(_IMAGE_DIMENSIONS).mul_(6 / math.tau)

    return backward


def scale_saturation(images: Tensor, factors: Tensor, out: Tensor) -> Backward:
    """Scale each channel's distance from the pixel's maximum, until the minimum reaches zero."""
    pixels, factors = _ChannelRange(images), factors.view(-1, 1, 1, 1)
    max_factors = (pixels.minimum / pixels.chroma).add_(1)
    clamped_factors = max_factors.minimum(factors)
    torch.addcmul(pixels.maximum, torch.sub(images, pixels.maximum, out=out), clamped_factors, out=out)

    def backward(gradient: Tensor, image_gradient: Tensor | None) -> Tensor:
        factor_gradient = _sum_channels((images - pixels.maximum).mul_(gradient))
        limit_gradient = _keep_where_positive(factor_gradient, factors - max_factors)
        parameter_gradient = factor_gradient.sub_(limit_gradient).sum(_IMAGE_DIMENSIONS)
        if image_gradient is not None:
            torch.mul(gradient, clamped_factors, out=image_gradient)
            minimum_gradient = limit_gradient.div_(pixels.chroma) * clamped_factors
            maximum_gradient = _sum_channels(gradient).add_(limit_gradient).mul_(1 - clamped_factors)
            pixels.backpropagate(minimum_gradient, maximum_gradient, image_gradient)
        return parameter_gradient

    return backward


def rotate(images: Tensor, degrees: Tensor, out: Tensor) -> Backward:
    height, width = images.shape[2:]
    radians = degrees.deg2rad().view(-1, 1)
    cosines, sines = radians.cos(), radians.sin()
    cosine_basis, sine_basis = _get_grid_basis(height, width, images.device)
    grid = (cosines * cosine_basis).addcmul_(sines, sine_basis).view(-1, height, width, 2)
    out.copy_(F.grid_sample(images, grid, align_corners=False))

    def backward(gradient: Tensor, image_gradient: Tensor | None) -> Tensor:
        sampled_gradient, grid_gradient = aten.grid_sampler_2d_backward.default(
            gradient, images, grid, 0, 0, False, (image_gradient is not None, True)
        )
        if image_gradient is not None:
            image_gradient.copy_(sampled_gradient)
        tangents = (cosines * sine_basis).addcmul_(sines, cosine_basis, value=-1)
        return tangents.mul_(grid_gradient.flatten(1)).sum(1).deg2rad_()

    return backward


def add_brightness(images: Tensor, offsets: Tensor, out: Tensor) -> Backward:
    offsets = offsets.view(-1, 1, 1, 1)
    torch.add(images, offsets, out=out).clamp_(0, 1)
    return lambda gradient, image_gradient: _backpropagate_clip(
        gradient, images + offsets, image_gradient
    ).sum(_IMAGE_DIMENSIONS)


def scale_contrast(images: Tensor, factors: Tensor, out: Tensor) -> Backward:
    factors = factors.view(-1, 1, 1, 1)
    torch.mul(images, factors, out=out).clamp_(0, 1)

    def backward(gradient: Tensor, image_gradient: Tensor | None) -> Tensor:
        unclipped_gradient = _backpropagate_clip(gradient, images * factors, None)
        if image_gradient is not None:
            torch.mul(unclipped_gradient, factors, out=image_gradient)
        return unclipped_gradient.mul_(images).sum(_IMAGE_DIMENSIONS)

    return backward


def add_noise(images: Tensor, noise: Tensor, out: Tensor, *, is_straight_through: bool = True) -> Backward:
    """A straight-through gradient lets clipped noise return to the valid range, but wastes an L2 budget."""
    torch.add(images, noise, out=out).clamp_(0, 1)

    def backward(gradient: Tensor, image_gradient: Tensor | None) -> Tensor:
        if image_gradient is not None:
            _backpropagate_clip(gradient, images + noise, image_gradient)
        return gradient if is_straight_through else _backpropagate_clip(gradient, images + noise, None)

    return backward


def _backpropagate_clip(gradient: Tensor, unclipped: Tensor, out: Tensor | None) -> Tensor:
    """Return the gradient for `unclipped`, in `out` if it is given and else in `unclipped` itself."""
    out = unclipped if out is None else out
    aten.hardtanh_backward.grad_input(gradient, unclipped, *_CLIP_BOUNDS, grad_input=out)
    return out


def _keep_where_positive(values: Tensor, conditions: Tensor) -> Tensor:
    # On a CPU, relu's backward kernel is several times faster than a comparison followed by `where`.
    kept: Tensor = aten.threshold_backward.default(values, conditions, 0)
    return kept


def _sum_channels(images: Tensor) -> Tensor:
    return images.sum(1, keepdim=True)


@lru_cache(maxsize=8)
def _get_hue_constants(device: torch.device) -> tuple[Tensor, ...]:
    """Return each channel's trapezoid (center in turns, slope, intercept), and its sign in the hue."""
    rows = [[1 / 2, 1 / 3, 2 / 3], [6, -6, -6], [-1, 2, 2], [-1, 1, 1]]
    return torch.tensor(rows, dtype=torch.float32, device=device).view(4, 3, 1, 1).unbind()


@lru_cache(maxsize=8)
def _get_grid_basis(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, columns = (
        2 * torch.arange(size, dtype=torch.float32, device=device) - (size - 1) for size in (height, width)
    )
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return (
        torch.stack([x / width, y / height], 2).flatten(),
        torch.stack([-y / width, x / height], 2).flatten(),
    )

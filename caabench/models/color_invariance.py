"""A fixed input layer that removes the effect of hue, saturation, brightness and contrast changes."""

import math

import torch
from torch import Tensor, nn

from caabench.runtime.tensors import match_memory_format

BUFFER_NAME = "min_color_divisors"
"""The key by which a state dict shows that its network was trained behind the layer."""
_BORDER_DIVISOR = 8  # statistics exclude an eighth on each side, which a rotation may fill with black
_OUTPUT_MEAN, _VALUE_GAIN, _CHROMA_GAIN = 0.55, 0.22, 0.15  # about the statistics of photographs


class ColorInvariant(nn.Module):
    """Maps (N, C, H, W) images in [0, 1], with 1 or 3 channels, to images in a canonical color.

    The output has the same shape and a similar scale, so a network that was trained on RGB can be fine-tuned
    on it. It may exceed [0, 1]. Apply any normalization after this layer.
    """

    min_color_divisors: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Lower bounds of the two divisors, which limit the amplification of noise in a flat or gray image.
        self.register_buffer(BUFFER_NAME, torch.tensor([0.03, 0.05]))

    def forward(self, images: Tensor) -> Tensor:
        # With channels-last, every operation on a channel would be strided.
        return match_memory_format(self._canonicalize_colors(images.contiguous()), images)

    def _canonicalize_colors(self, images: Tensor) -> Tensor:
        # In HSV terms: hue changes neither value nor chroma, saturation scales the chroma, brightness shifts
        # the value, and contrast scales both.
        value = images.amax(1, keepdim=True)
        centered = value - _compute_center_mean(value)
        red = _OUTPUT_MEAN + centered * (
            _VALUE_GAIN * _compute_inverse_rms(centered, self.min_color_divisors[0])
        )
        if images.shape[1] == 1:
            return red
        chroma = value - images.amin(1, keepdim=True)
        gain = _CHROMA_GAIN * _compute_inverse_rms(chroma, self.min_color_divisors[1])
        # A hue shift rotates all chroma vectors alike, so it preserves their projections on their mean.
        vectors = _compute_chroma_vectors(images, value, chroma)
        mean_vector = _compute_center_mean(vectors)
        direction = (
            mean_vector
            * (mean_vector.square().sum(1, keepdim=True) + self.min_color_divisors[1] ** 2).rsqrt()
        )
        projection = (vectors * direction).sum(1, keepdim=True)
        blue = red - gain * chroma
        return torch.cat([red, blue + gain / 2 * projection, blue], 1)


def contains_color_invariant(network: nn.Module) -> bool:
    return any(isinstance(module, ColorInvariant) for module in network.modules())


def _compute_chroma_vectors(images: Tensor, value: Tensor, chroma: Tensor) -> Tensor:
    """Return (N, 2, H, W) vectors whose length is the chroma, and whose angle is the HSV hue."""
    red, green, blue = images.split(1, 1)
    scaled_hue = torch.where(
        red == value,
        green - blue,
        torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = scaled_hue / chroma.clamp_min(1e-6) * (math.pi / 3)
    return chroma * torch.cat([hue.cos(), hue.sin()], 1)


def _compute_center_mean(planes: Tensor) -> Tensor:
    height, width = planes.shape[2], planes.shape[3]
    top, left = height // _BORDER_DIVISOR, width // _BORDER_DIVISOR
    return planes[:, :, top : height - top, left : width - left].mean((2, 3), keepdim=True)


def _compute_inverse_rms(planes: Tensor, min_divisor: Tensor) -> Tensor:
    return (_compute_center_mean(planes.square()) + min_divisor**2).rsqrt()

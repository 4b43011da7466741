"""Fixed high-pass residuals, in which a perturbation is large relative to a natural image's content."""

import torch
import torch.nn.functional as F
from torch import Tensor

RESIDUAL_COUNT = 3
# Natural images have far less fine detail in chroma than in luma.
_GAINS, _CHROMA_GAIN = (2.0, 6.0, 3.0), 6.0


def compute_residuals(images: Tensor, channel_count: int) -> Tensor:
    """Return residuals of order 2, 4 and 8 of luma and chroma, (N, 3 × `channel_count`, H, W).

    There is no convolution, so that autocast keeps float32: bfloat16 would round away the perturbation.
    """
    if channel_count == 3:
        red, green, blue = images[:, :1], images[:, 1:2], images[:, 2:]
        chroma = [_CHROMA_GAIN * (red - blue) / 2, _CHROMA_GAIN * (green - (red + blue) / 2)]
        images = torch.cat([(red + green + blue) / 3, *chroma], 1)
    vertical = _differentiate(images, 2)
    mixed = _differentiate(vertical, 3)
    residuals = (vertical + _differentiate(images, 3), mixed, _differentiate(_differentiate(mixed, 2), 3))
    scaled = torch.cat([gain * residual for gain, residual in zip(_GAINS, residuals, strict=True)], 1)
    # Compress the heavy tails that edges cause. Unlike clipping, this leaves a gradient everywhere.
    return scaled * (1 + scaled.abs()).rsqrt()


def _differentiate(images: Tensor, dimension: int) -> Tensor:
    """Return the second difference along `dimension`, which is 0 at both borders."""
    padding = (1, 1) if dimension == 3 else (0, 0, 1, 1)
    return F.pad(images.diff(2, dimension), padding).narrow(dimension, 0, images.size(dimension))

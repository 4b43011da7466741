"""Random crops and flips, drawn independently for each image."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caabench.runtime.arrays import BoolArray

AUGMENTATIONS = ("crop", "flip")


def crop_randomly(
    images: Tensor, random: np.random.Generator, margin_fraction: float, padding_mode: str
) -> Tensor:
    """Pad `images` (N, C, H, W) by `margin_fraction` of min(H, W), and crop a random H×W window."""
    height, width = images.shape[2:]
    margin = int(margin_fraction * min(height, width))
    padded = F.pad(images, (margin,) * 4, mode=padding_mode)
    offsets = random.integers(0, 2 * margin + 1, (len(images), 2))
    return torch.stack(
        [image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, offsets, strict=True)]
    )


def flip_horizontally(images: Tensor, is_flipped: BoolArray) -> Tensor:
    """Flip the `images` (N, C, H, W) that the mask `is_flipped` (N,) selects."""
    return torch.stack(
        [
            image.flip(2) if should_flip else image
            for image, should_flip in zip(images, is_flipped, strict=True)
        ]
    )

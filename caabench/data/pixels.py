"""Conversions between PIL images, integer and float arrays, and one and three channels."""

import numpy as np
from PIL import Image

from caabench.runtime.arrays import FloatArray

SourceImage = Image.Image | np.ndarray
"""A PIL image in mode RGB, or F with values in [0, 255], or a (1 or 3, H, W) array for `to_unit_range`."""


def to_unit_range(images: np.ndarray) -> FloatArray:
    """Convert integers in [0, 255] or floats in [0, 1] to float32 in [0, 1]."""
    # Use NumPy: a torch operation in the prefetch thread would start a second OpenMP thread pool,
    # which halves the throughput of the main one.
    floats = np.array(images, np.float32, order="C")
    if images.dtype.kind == "f":
        return floats.clip(0, 1, out=floats)
    floats /= 255
    return floats


def convert_channels(images: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert (N, 1 or 3, H, W) images to `channel_count` channels."""
    if images.shape[1] <= channel_count:
        return np.broadcast_to(images, (len(images), channel_count, *images.shape[2:]))
    red, green, blue = np.split(images.astype(np.float32), 3, axis=1)
    luma: np.ndarray = green + 0.299 * (red - green) + 0.114 * (blue - green)  # exact if they are equal
    return luma if images.dtype.kind == "f" else luma.round().astype(np.uint8)


def to_pil_image(image: SourceImage, channel_count: int) -> Image.Image:
    """Return `image` in mode RGB. Mode F is kept if `channel_count` is 1."""
    if isinstance(image, np.ndarray):
        levels = (255 * to_unit_range(convert_channels(image[None], 3)[0])).round().astype(np.uint8)
        return Image.fromarray(levels.transpose(1, 2, 0))
    if image.mode == "F" and channel_count == 3:
        return Image.fromarray(np.asarray(image).round().astype(np.uint8)).convert("RGB")
    return image


def to_pixel_array(image: SourceImage, channel_count: int) -> np.ndarray:
    """Return `image` as a (`channel_count`, H, W) array for `to_unit_range`."""
    if isinstance(image, np.ndarray):
        return convert_channels(image[None], channel_count)[0, ...]
    image = to_pil_image(image, channel_count)
    if image.mode == "F":
        return np.asarray(np.asarray(image)[None] / np.float32(255))
    levels = np.asarray(image.convert("RGB" if channel_count == 3 else "L"))
    return levels.transpose(2, 0, 1) if channel_count == 3 else levels[None]

"""Converts the items of a torch dataset or loader to pixels and labels, and validates them."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from caabench.data.arrays import PIXEL_TOLERANCE, to_array
from caabench.data.columns import IMAGE_COLUMNS, LABEL_COLUMNS, select_column
from caabench.data.image_files import convert_image_mode
from caabench.errors import InputError

PROBE_SIZE = 64
"""The number of items that are read twice to detect random augmentation."""
_RANDOM_TRANSFORM = re.compile(
    r"\b(Rand[A-Z]\w+|Random\w+|\w+Jitter|\w*Augment(?:Wide)?|AugMix|Gaussian(?:Blur|Noise)|ElasticTransform)\("
)
_NORMALIZE_TRANSFORM = re.compile(r"Normalize\(mean=(.+?), std=(\[.+?\]|\(.+?\)\)|.+?[\])])")


def is_image(value: object) -> bool:
    """Return whether `value` is an image or a batch of images."""
    if isinstance(value, list | tuple):
        return bool(value) and is_image(value[0])
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def split_item(item: Any, source: str) -> tuple[Any, Any]:
    """Return the image and the label of an item, or the images and the labels of a batch."""
    item = vars(item) if is_dataclass(item) else item
    if isinstance(item, Mapping):
        keys, description = list(item), f"each item of {source}"
        image_key = (
            "pixel_values"  # the output of a Hugging Face transform, which may keep its input
            if "pixel_values" in keys
            else select_column(keys, IMAGE_COLUMNS, description, [key for key in keys if is_image(item[key])])
        )
        return item[image_key], item[select_column(keys, LABEL_COLUMNS, description)]
    if isinstance(item, tuple | list) and len(item) >= 2:
        index = max(range(len(item)), key=lambda i: _count_axes(item[i]))
        if is_image(item[index]):
            return item[index], item[index + 1 if index + 1 < len(item) else index - 1]
    raise InputError(
        f"each item of {source} must be (image, label) or a dictionary with those keys, where the image is a "
        f"tensor, an array or a PIL image, but one is {_describe_type(item)}"
    )


def _count_axes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + _count_axes(value[0]) if value else 0
    return 3 if isinstance(value, Image.Image) else getattr(value, "ndim", 0)


def _describe_type(item: object) -> str:
    if isinstance(item, tuple | list):
        return f"({', '.join(type(entry).__name__ for entry in item[:5])})"
    return f"a {type(item).__name__}"


def to_label(label: Any) -> Any:
    """Return `label` as a Python number or string, or as a list if it is one-hot."""
    return label if isinstance(label, str) else to_array(label, "labels").squeeze().tolist()


def to_pixels(image: Any, description: str) -> np.ndarray:
    """Return one image as a (1 or 3, H, W) array of float32, or of integers. The range is not validated."""
    if isinstance(image, Image.Image):
        image = convert_image_mode(image, description)
        image = np.asarray(image) / np.float32(255) if image.mode == "F" else np.asarray(image)
    elif isinstance(image, list) and len(image) == 1 and is_image(image):
        return to_pixels(image[0], description)
    pixels = to_array(image, "images")
    shape = pixels.shape
    if pixels.ndim == 4 and len(pixels) == 1:  # an image processor's batch axis
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif pixels.ndim == 3 and len(pixels) not in (1, 3):
        pixels = pixels.transpose(2, 0, 1)
    if pixels.ndim != 3 or len(pixels) not in (1, 3) or not pixels.size or pixels.dtype.kind not in "iuf":
        raise InputError(
            f"{description} must be uint8 or floats of shape (C, H, W), (H, W, C) or (H, W), with 1 or 3 "
            f"channels, but is {pixels.dtype} of shape {shape}"
        )
    # Copy, since a dataset may reuse its buffer.
    return np.array(pixels, np.float32 if pixels.dtype.kind == "f" else None, order="C")


def compute_item_digest(pixels: np.ndarray, label: object) -> bytes:
    """Hash an item at 8 bits per value, which hides most of the rounding differences between machines."""
    levels = np.rint(np.fmax(np.fmin(pixels, 1), 0) * 255) if pixels.dtype.kind == "f" else pixels
    digest = hashlib.sha256(f"{pixels.shape}{label}".encode())
    digest.update(levels.astype(np.uint8).data)
    return digest.digest()[:16]


def describe_transforms(dataset: object) -> str:
    """Return the `repr` of the transforms of `dataset` and of the datasets that it wraps."""
    attributes = getattr(dataset, "__dict__", {})
    inner_datasets = attributes.get("datasets", [attributes["dataset"]] if "dataset" in attributes else [])
    descriptions = [repr(value) for value in attributes.values() if callable(value)]
    return " ".join([*descriptions, *map(describe_transforms, inner_datasets)])


def validate_pixel_range(images: Sequence[np.ndarray], source: str, transforms: str = "") -> None:
    """Reject images that are not floats in [0, 1] or integers in [0, 255]."""
    for is_float in (True, False):
        if not (subset := [pixels for pixels in images if (pixels.dtype.kind == "f") == is_float]):
            continue
        low, high = np.min([pixels.min() for pixels in subset]), np.max([pixels.max() for pixels in subset])
        if np.isnan(low):
            raise InputError(f"{source} holds NaN")
        finding = f"{source} has values that range from {low:.4g} to {high:.4g}"
        if not is_float and (low < 0 or high > 255 or (high == 1 and len(subset) > 1)):
            raise InputError(f"{finding}, but integer images must use the range 0 to 255")
        if is_float and (low < -PIXEL_TOLERANCE or high > 1 + PIXEL_TOLERANCE):
            advice = _get_range_advice(low, high, transforms)
            raise InputError(f"{finding}, but float images must lie in 0 to 1. {advice}")


def _get_range_advice(low: float, high: float, transforms: str) -> str:
    option = "--normalize M,M,M/S,S,S with its mean and std"
    if match := _NORMALIZE_TRANSFORM.search(transforms):
        statistics = (re.findall(r"(?<![\w:])-?\d*\.?\d+(?:e-?\d+)?", group) for group in match.groups())
        option = "--normalize " + "/".join(",".join(f"{float(n):g}" for n in group) for group in statistics)
    elif low >= 0 and high > 16:
        return "Divide them by 255"
    elif low > -0.2 and high < 1.2:
        return "If a bicubic resize overshoots, clamp them; if they are normalized, use --normalize instead"
    return (
        "The images are already normalized, and perturbations must come before that. Remove the "
        f"normalization from the data's transform, and give {option} (in Python, `normalize=`)"
    )


def raise_random_augmentation(finding: str, transforms: str) -> NoReturn:
    names = ", ".join(dict.fromkeys(_RANDOM_TRANSFORM.findall(transforms)))
    raise InputError(
        f"{finding}, so the data has random augmentation{f' ({names})' * bool(names)}, and no result could "
        "be verified. Use a deterministic transform, as for a test set. `train-gat` has its own --augment"
    )

"""Images held in memory: tensors, NumPy arrays and .npz files."""

import hashlib
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from caabench.data.columns import to_class_indices
from caabench.data.dataset import Dataset, Decoder, validate_image_size
from caabench.data.pixels import convert_channels
from caabench.errors import InputError, wrap_input_errors
from caabench.registry.benchmarks import TEST_SETS_BY_FINGERPRINT, TRAINING_SETS_BY_FINGERPRINT
from caabench.runtime.arrays import IntArray

MAX_NPZ_BYTES = 16 * 2**30
PIXEL_TOLERANCE = 1e-5  # rounding error allowed outside [0, 1]


class ArrayDataset(Dataset):
    def __init__(self, images: object, labels: object, name: str = "the given data") -> None:
        indices = to_class_indices(to_array(labels, "labels"))
        self._images = _to_nchw(to_array(images, "images"), len(indices))
        if len(indices) != len(self._images):
            raise InputError(f"{name} has {len(self._images):,} images but {len(indices):,} labels")
        digest = hashlib.sha256(indices.astype("<i8").tobytes() + str(self._images.shape).encode())
        for start in range(0, len(indices), 256):
            digest.update(np.ascontiguousarray(self._images[start : start + 256]).data)
        super().__init__(name, indices, digest.hexdigest())
        self.benchmark = TEST_SETS_BY_FINGERPRINT.get(self.fingerprint)
        self.training_benchmark = TRAINING_SETS_BY_FINGERPRINT.get(self.fingerprint)
        _validate_pixel_range(self._images)

    def get_image_sizes(self, ids: IntArray) -> list[tuple[int, int]]:
        return [self._images.shape[2:]] * len(ids)

    def read_images(self, ids: IntArray) -> Iterator[Decoder]:
        return (partial(self._images.__getitem__, image_id) for image_id in ids)

    def _read_pixels(self, ids: IntArray) -> np.ndarray:
        if self.resize:
            return super()._read_pixels(ids)
        return convert_channels(self._images[ids], self.channel_count)


def read_npz(path: Path) -> ArrayDataset:
    with wrap_input_errors(f"{path} cannot be read as an .npz file"):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        if byte_count > MAX_NPZ_BYTES:
            raise InputError(
                f"{path} unpacks to {byte_count / 2**30:.1f} GiB; the limit is {MAX_NPZ_BYTES // 2**30} GiB. "
                "Use a directory or a parquet file, which are streamed from disk"
            )
        with np.load(path) as arrays:
            if not {"images", "labels"} <= set(arrays):
                raise InputError(f"{path} must hold `images` and `labels`, but holds {list(arrays)}")
            images, labels = arrays["images"], arrays["labels"]
    return ArrayDataset(images, labels, path.name)


def to_array(values: object, argument_name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    with wrap_input_errors(f"the {argument_name} do not form one array"):
        return np.asarray(values)


def _to_nchw(images: np.ndarray, label_count: int) -> np.ndarray:
    shape = images.shape
    if images.dtype.kind not in "iuf":
        raise InputError(f"images must be uint8 or floats, not {images.dtype}")
    if images.ndim == 3 and shape[2] != 3 and (shape[0] != 3 or label_count == 3):  # not one RGB image
        images = images[:, None]
    elif images.ndim == 4 and shape[1] != 3 and shape[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise InputError(
            f"images must have shape (N, 3, H, W) or (N, H, W, 3), or one channel, but have shape {shape}"
        )
    validate_image_size(images.shape[2], images.shape[3], "each image")
    return images


def _validate_pixel_range(images: np.ndarray) -> None:
    low, high = float(images.min()), float(images.max())
    if np.isnan(low):
        raise InputError(f"image {int(np.isnan(images).any((1, 2, 3)).argmax())} holds NaN")
    range_description = f"range from {low:.4g} to {high:.4g}"
    if images.dtype.kind != "f":
        if low < 0 or high > 255 or high == 1:
            raise InputError(f"integer images must use the range 0 to 255, but these {range_description}")
    elif low < -PIXEL_TOLERANCE or high > 1 + PIXEL_TOLERANCE:
        normalization_advice = "If they are normalised, pass the raw images and use --normalize"
        advice = "Divide them by 255" if low >= 0 and high > 16 else normalization_advice
        raise InputError(f"float images must lie in 0 to 1, but these {range_description}. {advice}")

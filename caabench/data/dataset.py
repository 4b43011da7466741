"""The Dataset base class, which loads labels eagerly and pixels on demand."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from caabench.data.class_names import (
    are_known_names,
    find_name_indices,
    get_benchmark_class_names,
    get_output_names,
    map_class_names,
    translate_wordnet_ids,
)
from caabench.data.pixels import SourceImage, to_pil_image, to_pixel_array, to_unit_range
from caabench.data.sample_order import compute_representative_order
from caabench.errors import InputError
from caabench.runtime.arrays import IntArray

MAX_IMAGE_SIZE = 2048
"""The maximum height and width, in pixels, of an image after resizing."""
_MAX_DECODER_THREADS = 8
_GRAYSCALE_SAMPLE_SIZE = 16
# The checks of a model read the first images several times, before the attack reads them again.
_MAX_CACHED_IMAGES, _MAX_CACHED_BYTES = 2048, 2**27

Decoder = Callable[[], SourceImage]


@dataclass(frozen=True)
class Resize:
    """A model's transform to `image_size` × `image_size` pixels, applied before any perturbation."""

    image_size: int
    transform: Callable[[Image], Image]

    @classmethod
    def with_center_crop(
        cls, shorter_side: int, side: int, interpolation: str = "bilinear", *, squash: bool = False
    ) -> "Resize":
        from torchvision import transforms

        scale = transforms.Resize(
            [shorter_side] * (2 if squash else 1), transforms.InterpolationMode(interpolation)
        )
        return cls(side, transforms.Compose([scale, transforms.CenterCrop(side)]))


class Dataset(ABC):
    """Labelled images. The id of an image is its index in the source."""

    _class_noun = "class names"

    def __init__(self, name: str, labels: IntArray, fingerprint: str) -> None:
        if not len(labels):
            raise InputError(f"{name} holds no images")
        self.name, self.labels, self.fingerprint = name, labels, fingerprint
        self.benchmark: str | None = None
        self.source: dict[str, str | None] = {}
        """The options needed to reload the dataset."""
        self.resize: Resize | None = None
        self.channel_count = 3
        """The channels that `load` returns: 3, or 1 for luma (ITU-R 601, as torchvision's `Grayscale`)."""
        self.class_names: list[str] | None = None
        """The name of each value of `labels`, if the source has them."""
        self.model_class_names: list[str] | None = None
        """The names of the model's outputs. If they include all `class_names`, labels are matched by name."""
        self._has_stated_labels = True
        self.training_benchmark: str | None = None
        """The benchmark whose augmentations preserve these labels, if different from `benchmark`."""
        self.numbered_names: list[str] = []
        """The names of the class directories if all are numbers, else empty."""
        self.class_order: str | None = None
        """How `numbered_names` map to labels. None until it is stated or selected."""
        self.applies_exif = True
        self._expected_size: tuple[int, ...] | None = None
        self._cache: dict[int, np.ndarray] = {}
        self._cache_settings: object = None

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read_images(self, ids: IntArray) -> Iterator[Decoder]:
        """Yield a function per id that decodes the image. It may be called from another thread."""

    def describe_image(self, image_id: int) -> str:
        return f"image {image_id} of {self.name}"

    def get_image_sizes(self, ids: IntArray) -> list[tuple[int, int]]:
        """Return the (height, width) of each image before resizing."""
        return _map_in_threads(lambda decode: to_pixel_array(decode(), 1).shape[1:], self.read_images(ids))

    def set_class_names(self, sorted_names: list[str] | None, stated_names: list[str] | None = None) -> None:
        """Name the labels. The source has only `sorted_names`, or has numbers that index `stated_names`."""
        self._has_stated_labels = sorted_names is None
        names = sorted_names or stated_names
        self.class_names = names if names and self.labels.max() < len(names) else None

    @property
    def class_count(self) -> int:
        """The number of output classes for a network trained from scratch on this dataset."""
        return len(self.class_names or ()) or int(self.labels.max()) + 1

    def get_labels(self, class_count: int) -> IntArray:
        """Return the labels as output indices of a model with `class_count` classes."""
        if not (names := self.class_names):
            return self.labels
        model_names = self.model_class_names or []
        mapping = find_name_indices(names, model_names) if len(model_names) == class_count else None
        is_known_subset = len(names) != class_count and are_known_names(names, class_count)
        if mapping is None and self._has_stated_labels and not is_known_subset:
            return self.labels
        return np.array(
            mapping or map_class_names(names, class_count, self.name, self._class_noun), np.int64
        )[self.labels]

    def get_class_names(self, class_count: int) -> list[str] | None:
        """Return a name per output index of a model with `class_count` classes, or None if unknown."""
        names = self.class_names or get_benchmark_class_names(self.benchmark or self.training_benchmark)
        if names and self._has_stated_labels and len(names) == class_count:
            return translate_wordnet_ids(names)
        return get_output_names(names, class_count) if names else None

    @cached_property
    def is_grayscale(self) -> bool:
        """Whether the first source images have one channel or three equal ones."""
        decoders = self.read_images(self.select(0, _GRAYSCALE_SAMPLE_SIZE))
        return all((pixels == pixels[0]).all() for pixels in (to_pixel_array(read(), 3) for read in decoders))

    def select(self, offset: int = 0, limit: int | None = None) -> IntArray:
        """Return up to `limit` ids from index `offset` of the order from `compute_representative_order`."""
        if offset >= len(self):
            raise InputError(f"offset {offset:,} is past the {len(self):,} images of {self.name}")
        return self._sample_order[offset:][:limit].copy()

    @cached_property
    def _sample_order(self) -> IntArray:
        return compute_representative_order(self.labels)

    def load(self, ids: IntArray) -> Tensor:
        """Return the images as a float32 (N, `channel_count`, H, W) tensor in [0, 1]."""
        return torch.from_numpy(to_unit_range(self._read_pixels(ids)))

    def stream(self, chunks: Sequence[IntArray]) -> Iterator[Tensor]:
        """Yield the images of each chunk, prefetching the next chunk in a background thread."""
        with ThreadPoolExecutor(1) as executor:
            next_chunk = executor.submit(self.load, chunks[0])
            for ids in chunks[1:]:
                images, next_chunk = next_chunk.result(), executor.submit(self.load, ids)
                yield images
            yield next_chunk.result()

    def _read_pixels(self, ids: IntArray) -> np.ndarray:
        """Return the images as an (N, C, H, W) array of integers in [0, 255] or floats in [0, 1]."""
        if self._cache_settings != (settings := (self.resize, self.channel_count, self.applies_exif)):
            self._cache, self._cache_settings, self._expected_size = {}, settings, None
        new_ids = np.array([i for i in dict.fromkeys(ids.tolist()) if i not in self._cache], np.int64)
        decoded = _map_in_threads(self._decode_and_resize, new_ids.tolist(), self.read_images(new_ids))
        new_images = dict(zip(new_ids.tolist(), decoded, strict=True))
        for image_id, pixels in new_images.items():
            if len(self._cache) < min(_MAX_CACHED_IMAGES, _MAX_CACHED_BYTES // pixels.nbytes):
                self._cache[image_id] = pixels
        arrays = [new_images[i] if i in new_images else self._cache[i] for i in ids.tolist()]
        has_mixed_types = len({pixels.dtype for pixels in arrays}) > 1
        return np.stack([to_unit_range(pixels) for pixels in arrays] if has_mixed_types else arrays)

    def _decode_and_resize(self, image_id: int, decode: Decoder) -> np.ndarray:
        image = self.resize.transform(to_pil_image(decode(), self.channel_count)) if self.resize else decode()
        pixels = to_pixel_array(image, self.channel_count)
        _, height, width = pixels.shape
        validate_image_size(height, width, self.describe_image(image_id))
        self._expected_size = self._expected_size or (width, height)
        if (width, height) != self._expected_size:
            raise InputError(
                f"{self.describe_image(image_id)} is {width}×{height}, but others are "
                f"{self._expected_size[0]}×{self._expected_size[1]}. "
                "Give --image-size to resize and crop all images to one size"
            )
        return pixels


def _map_in_threads(function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_DECODER_THREADS)) as executor:
        return list(executor.map(function, *arguments))


def validate_image_size(height: int, width: int, image_description: str) -> None:
    if not 1 <= min(height, width) <= max(height, width) <= MAX_IMAGE_SIZE:
        raise InputError(
            f"{image_description} is {width}×{height}; height and width must be 1 to {MAX_IMAGE_SIZE} pixels"
        )

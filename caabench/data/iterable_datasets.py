"""Reads iterable datasets, which have no random access, through a temporary file."""

import hashlib
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from PIL.Image import Image

from caabench.data.columns import encode_labels
from caabench.data.dataset import Dataset, Decoder
from caabench.data.items import (
    PROBE_SIZE,
    compute_item_digest,
    raise_random_augmentation,
    split_item,
    to_label,
    to_pixels,
    validate_pixel_range,
)
from caabench.data.map_datasets import Collate, convert_item
from caabench.data.spool import Spool
from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.arrays import IntArray

MAX_STREAM_BYTES, MAX_STREAM_IMAGES = 16 * 2**30, 2_000_000
_MAX_MEAN_REPETITIONS = 8


class IterableDataset(Dataset):
    """The items or batches of `items`, in their order or, if that varies, in the order of their digests."""

    def __init__(
        self,
        name: str,
        items: Iterable[Any],
        collate: Collate | None,
        transforms: str,
        class_names: list[str] | None,
    ) -> None:
        self.name, self._spool = name, Spool()
        self._entries: list[tuple[int, int, tuple[int, ...], type]] = []
        read_items = partial(_iterate_items, items, collate, name)
        values, digests, unique_digests = [], [], set()
        for pixels, label in _validate_ranges(read_items(), name, transforms):
            self._store_image(pixels)
            values.append(label)
            digests.append(compute_item_digest(pixels, label))
            unique_digests.add(digests[-1])
            if len(digests) > _MAX_MEAN_REPETITIONS * len(unique_digests) + 1000 and not isinstance(
                items, Sized
            ):
                raise InputError(f"{name} repeats its images, and may never end. Give one pass over the data")
        # A second pass, which is empty for a generator, shows augmentation and shuffling.
        repeated_digests = [compute_item_digest(*item) for item in islice(read_items(), PROBE_SIZE)]
        if not unique_digests.issuperset(repeated_digests):
            raise_random_augmentation(f"{name} gives other images each time it is iterated", transforms)
        if repeated_digests != digests[: len(repeated_digests)]:
            order = sorted(range(len(digests)), key=digests.__getitem__)
            self._entries, values = [self._entries[i] for i in order], [values[i] for i in order]
            digests.sort()
        labels, sorted_names = encode_labels(values, name)
        super().__init__(name, labels, hashlib.sha256(b"".join(digests)).hexdigest())
        self.set_class_names(sorted_names, class_names)

    def read_images(self, ids: IntArray) -> Iterator[Decoder]:
        return (partial(self._read_image, *self._entries[image_id]) for image_id in ids.tolist())

    def _read_image(self, offset: int, size: int, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        return np.frombuffer(self._spool.read(offset, size), dtype).reshape(shape)

    def _store_image(self, pixels: np.ndarray) -> None:
        is_float = pixels.dtype.kind == "f"
        levels = (np.rint(pixels * 255) if is_float else pixels).astype(np.uint8)
        stored = pixels if is_float and (levels / np.float32(255) != pixels).any() else levels
        self._entries.append((*self._spool.append(stored.tobytes()), stored.shape, stored.dtype.type))
        if self._spool.byte_count > MAX_STREAM_BYTES or len(self._entries) > MAX_STREAM_IMAGES:
            raise InputError(
                f"{self.name} exceeds the limit of {MAX_STREAM_IMAGES:,} images and "
                f"{MAX_STREAM_BYTES // 2**30} GiB for an iterable dataset. Give a part, or a map-style one"
            )


def _iterate_items(
    items: Iterable[Any], collate: Collate | None, name: str
) -> Iterator[tuple[np.ndarray, Any]]:
    description, has_batches = f"an image of {name}", None
    with wrap_input_errors(f"{name} cannot be iterated"):
        for item in items:
            if collate:
                yield convert_item(item, collate, name, description)
                continue
            images, labels = split_item(item, name)
            has_batches = _is_batch(images, labels) if has_batches is None else has_batches
            for image, label in zip(images, labels, strict=True) if has_batches else [(images, labels)]:
                yield to_pixels(image, description), to_label(label)


def _is_batch(images: Any, labels: Any) -> bool:
    if isinstance(images, Image) or np.shape(labels)[:1] != (len(images),):
        return False
    # A (3, H, W) image with a one-hot label of 3 classes has the shapes of a batch of 3 grayscale images.
    return isinstance(images, list | tuple) or images.ndim == 4 or (images.ndim == 3 and len(images) != 3)


def _validate_ranges(
    items: Iterator[tuple[np.ndarray, Any]], name: str, transforms: str
) -> Iterator[tuple[np.ndarray, Any]]:
    first_items = list(islice(items, PROBE_SIZE // 4))
    validate_pixel_range([pixels for pixels, _ in first_items], name, transforms)
    for index, (pixels, label) in enumerate(chain(first_items, items)):
        validate_pixel_range([pixels], f"image {index} of {name}", transforms)
        yield pixels, label

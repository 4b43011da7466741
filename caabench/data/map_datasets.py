"""Reads map-style torch datasets by index, on demand."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from caabench.data.arrays import to_array
from caabench.data.columns import encode_labels
from caabench.data.dataset import Dataset, Decoder
from caabench.data.items import (
    PROBE_SIZE,
    compute_item_digest,
    describe_transforms,
    raise_random_augmentation,
    split_item,
    to_label,
    to_pixels,
    validate_pixel_range,
)
from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.arrays import IntArray

Collate = Callable[[list[Any]], Any]
_LABEL_ATTRIBUTES = ("targets", "labels", "_labels")
_CONTENT_ATTRIBUTES = (
    "samples",
    "data",
    "images",
    "paths",
    "image_paths",
    "files",
    "_image_files",
    "_images",
)


@dataclass(frozen=True)
class ItemIndex:
    """What a dataset declares about its items, which is available without decoding them."""

    labels: Sequence[Any]
    digest: bytes


class MapDataset(Dataset):
    """The items `indices` of `dataset`, each passed through `collate` as a batch of one.

    Every item is read once to find its label, unless `item_index` has the labels and a sample confirms them.
    """

    def __init__(
        self,
        name: str,
        dataset: Any,
        indices: IntArray,
        collate: Collate | None,
        item_index: ItemIndex | None,
        class_names: list[str] | None,
    ) -> None:
        self.name, self._dataset, self._indices, self._collate = name, dataset, indices, collate
        self._transforms = describe_transforms(dataset)
        # A user's dataset may share a file handle between items.
        self._read_lock = nullcontext() if _is_thread_safe(dataset) and collate is None else Lock()
        self._checksums = np.zeros(len(indices), np.uint64)
        probe_ids = np.unique(
            np.linspace(0, len(indices) - 1, min(PROBE_SIZE, len(indices))).astype(np.int64)
        )
        probe_labels = self._probe_items(probe_ids)
        values = item_index and [item_index.labels[index] for index in indices.tolist()]
        if values and probe_labels != [values[image_id] for image_id in probe_ids]:
            values, class_names = None, None  # a transform maps the labels
        digest = hashlib.sha256(indices.astype("<i8").tobytes())
        if item_index and values:
            digest.update(item_index.digest)
        else:
            values = [self._read_item(image_id)[1] for image_id in range(len(indices))]
        self._item_labels = values
        labels, sorted_names = encode_labels(values, name)
        digest.update(labels.astype("<i8").tobytes() + self._checksums.astype("<u8").tobytes())
        super().__init__(name, labels, digest.hexdigest())
        self.set_class_names(sorted_names, class_names)

    def read_images(self, ids: IntArray) -> Iterator[Decoder]:
        return (partial(self._read_image, image_id) for image_id in ids.tolist())

    def _probe_items(self, ids: IntArray) -> list[Any]:
        """Read the items twice to detect random augmentation, and return their labels."""
        extrema = []
        for image_id in ids.tolist():
            pixels = self._fetch_item(image_id)[0]
            extrema.append(np.array([pixels.min(), pixels.max()]))
        validate_pixel_range(extrema, self.name, self._transforms)
        labels = [self._read_item(image_id)[1] for image_id in ids.tolist()]
        for image_id in np.resize(ids, PROBE_SIZE - len(ids)).tolist():  # few items need more repetitions
            self._read_item(image_id)
        return labels

    def _read_image(self, image_id: int) -> np.ndarray:
        pixels, label = self._read_item(image_id)
        if label != self._item_labels[image_id]:
            raise InputError(
                f"{self.describe_image(image_id)} has the label {label}, but the dataset's label list has "
                f"{self._item_labels[image_id]}. Update or remove that list"
            )
        return pixels

    def _read_item(self, image_id: int) -> tuple[np.ndarray, Any]:
        pixels, label = self._fetch_item(image_id)
        validate_pixel_range([pixels], self.describe_image(image_id), self._transforms)
        return pixels, label

    def _fetch_item(self, image_id: int) -> tuple[np.ndarray, Any]:
        """Return the pixels and the label, and raise InputError if an earlier read gave others."""
        description = self.describe_image(image_id)
        with self._read_lock, wrap_input_errors(f"{description} cannot be read"):
            item = self._dataset[int(self._indices[image_id])]
            pixels, label = convert_item(item, self._collate, self.name, description)
        checksum = int.from_bytes(compute_item_digest(pixels, label)[:8])
        if int(self._checksums[image_id]) not in (0, checksum):
            raise_random_augmentation(f"{description} differs each time it is read", self._transforms)
        self._checksums[image_id] = checksum
        return pixels, label


def convert_item(item: Any, collate: Collate | None, source: str, description: str) -> tuple[np.ndarray, Any]:
    image, label = split_item(collate([item]) if collate else item, source)
    return to_pixels(image[0] if collate else image, description), to_label(label)


def read_item_index(dataset: Any) -> ItemIndex | None:
    """Return the labels that `dataset` lists, if it also lists the files or the array of its images."""
    if type(dataset) is Subset:
        inner = read_item_index(dataset.dataset)
        indices = np.asarray(dataset.indices, "<i8")
        return inner and ItemIndex(
            [inner.labels[i] for i in indices.tolist()], inner.digest + indices.tobytes()
        )
    if type(dataset) is ConcatDataset:
        parts = [part for part in map(read_item_index, dataset.datasets) if part]
        labels = [label for part in parts for label in part.labels]
        return ItemIndex(labels, b"".join(p.digest for p in parts)) if len(labels) == len(dataset) else None
    labels, contents = (_find_sequence(dataset, names) for names in (_LABEL_ATTRIBUTES, _CONTENT_ATTRIBUTES))
    if labels is None or contents is None or not (digest := _compute_content_digest(contents)):
        return None
    return ItemIndex(labels if isinstance(labels, list | tuple) else labels.tolist(), digest)


def _find_sequence(dataset: Any, attribute_names: Sequence[str]) -> Any:
    values = (getattr(dataset, "__dict__", {}).get(name) for name in attribute_names)
    sequences = (value for value in values if isinstance(value, list | tuple | np.ndarray | Tensor))
    return next((value for value in sequences if len(value) == len(dataset)), None)


def _compute_content_digest(contents: Any) -> bytes | None:
    """Hash an array of pixels, or the names and sizes of a list of files. Return None for anything else."""
    digest = hashlib.sha256()
    for entry in contents:
        entry = entry[0] if isinstance(entry, tuple) else entry
        if isinstance(entry, np.ndarray | Tensor) and entry.ndim >= 2:
            digest.update(to_array(entry, "images").tobytes())
        elif isinstance(entry, str | os.PathLike) and (path := Path(entry)).is_file():
            digest.update(os.fsencode(f"{path.name}\0{path.stat().st_size}\0"))
        else:
            return None
    return digest.digest()


def _is_thread_safe(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_thread_safe(dataset.dataset)
    return type(dataset).__module__ in ("torchvision.datasets.folder", "torchvision.datasets.imagenet")

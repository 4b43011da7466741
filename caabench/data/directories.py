"""Datasets of image files, such as one directory per class, streamed from disk."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from caabench.data.class_names import (
    NUMERIC,
    are_cifar10_names,
    are_numbered,
    are_wordnet_ids,
    count_numbered_classes,
    map_numbered_names,
    read_tiny_imagenet_ids,
)
from caabench.data.dataset import Dataset, Decoder
from caabench.data.image_files import decode_image
from caabench.errors import InputError, wrap_input_errors
from caabench.registry.benchmarks import BENCHMARKS
from caabench.runtime.arrays import IntArray

# Includes formats that Pillow cannot read, so that such a file raises an error instead of being skipped.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".pbm", ".pnm", ".jp2", ".tga", ".avif", ".heic", ".heif", ".jxl", ".dng", ".dcm"),
)
_IGNORED_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir")
_ILSVRC_FILE_NAME = re.compile(r"(ILSVRC2012_(val|test)_\d{8}|\bn\d{8}_\d+)[^/]*$", re.IGNORECASE)


class FileDataset(Dataset):
    def __init__(
        self, name: str, root: Path, files: Sequence[str], labels: IntArray, names: list[str] | None
    ) -> None:
        """Take `files` relative to `root`, and their `labels`, which index the sorted `names` if given."""
        self._root, self._files = root, files
        digest = hashlib.sha256()
        with wrap_input_errors(f"an image of {name} is missing"):
            for file, label in zip(files, labels.tolist(), strict=True):
                class_name = names[label] if names else label
                digest.update(os.fsencode(f"{file}\0{class_name}\0{(root / file).stat().st_size}\0"))
        super().__init__(name, labels, digest.hexdigest())
        self.set_class_names(names)
        # Published ImageNet accuracies come from torchvision's loader, which ignores EXIF orientation.
        self.applies_exif = not all(map(_ILSVRC_FILE_NAME.search, files))

    def read_images(self, ids: IntArray) -> Iterator[Decoder]:
        return (
            partial(decode_image, self._root / self._files[i], self.describe_image(i), self.applies_exif)
            for i in ids
        )

    def describe_image(self, image_id: int) -> str:
        return str(self._root / self._files[image_id])


class DirectoryDataset(FileDataset):
    _class_noun = "class directories"

    def __init__(
        self, name: str, root: Path, files: Sequence[str], file_classes: Sequence[str], names: list[str]
    ) -> None:
        """Take `files` relative to `root`, the class of each file, and the sorted `names` of all classes."""
        class_indices = {class_name: index for index, class_name in enumerate(names)}
        labels = np.array([class_indices[class_name] for class_name in file_classes], np.int64)
        super().__init__(name, root, files, labels, names)
        if are_numbered(names):
            self.numbered_names, self.class_names = names, None

    @property
    def class_count(self) -> int:
        """The class count implied by the directory names, including those of empty directories."""
        if self.numbered_names:
            return count_numbered_classes(self.numbered_names, self.class_order or NUMERIC)
        return super().class_count

    def get_labels(self, class_count: int) -> IntArray:
        if not self.numbered_names:
            return super().get_labels(class_count)
        mapping = map_numbered_names(self.numbered_names, self.class_order or NUMERIC, class_count)
        if mapping is None:
            raise InputError(
                f"--class-order {self.class_order} does not map directories "
                f"{min(self.numbered_names, key=int)} to {max(self.numbered_names, key=int)} "
                f"of {self.name} to the model's {class_count} classes"
            )
        return np.array(mapping, np.int64)[self.labels]


def list_class_files(root: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of the class directories, and their image files relative to `root`."""
    with wrap_input_errors(f"{root} cannot be listed"):
        names = sorted(
            entry.name for entry in root.iterdir() if entry.is_dir() and not _is_ignored(entry.name)
        )
        return names, [file for name in names for file in _list_image_files(root, name)]


def read_class_directories(root: Path, listing: tuple[list[str], list[str]] | None = None) -> FileDataset:
    names, files = listing or list_class_files(root)
    if not files:
        raise InputError(f"{root} has no class directories with images; expected CLASS/IMAGE files")
    if {"train", "val", "test"} & set(names) and all(file.count("/") > 1 for file in files):
        raise InputError(f"{root} holds the splits {', '.join(names)}. Give the directory of one split")
    if unlabelled_files := [
        entry.name for entry in root.iterdir() if entry.is_file() and is_image_name(entry.name)
    ]:
        raise InputError(f"{root / min(unlabelled_files)} has no label; move it into a class directory")
    dataset = DirectoryDataset(root.name, root, files, [file.partition("/")[0] for file in files], names)
    set_benchmark_from_names(dataset)
    return dataset


def set_benchmark_from_names(dataset: Dataset) -> None:
    if not (names := dataset.class_names):
        return
    if are_wordnet_ids(names):
        has_tiny_images = set(dataset.get_image_sizes(dataset.select(0, 4))) == {
            (BENCHMARKS["tiny-imagenet"].image_size,) * 2
        }
        dataset.benchmark = (
            "tiny-imagenet" if has_tiny_images and set(names) <= set(read_tiny_imagenet_ids()) else "imagenet"
        )
    elif are_cifar10_names(names):
        dataset.training_benchmark = "cifar10"


def _list_image_files(root: Path, class_name: str) -> list[str]:
    def raise_error(error: OSError) -> None:
        raise error

    files, visited = [], {root.resolve(), *(root / class_name).resolve().parents}
    for directory, subdirectories, names in os.walk(root / class_name, onerror=raise_error, followlinks=True):
        if (real_path := Path(directory).resolve()) in visited:  # symlink cycle or duplicate
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not _is_ignored(name))
        prefix = Path(directory).relative_to(root).as_posix()
        files += [f"{prefix}/{name}" for name in names if is_image_name(name)]
    return sorted(files)


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name in _IGNORED_DIRECTORIES


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES) and not _is_ignored(name)

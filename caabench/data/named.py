"""Downloads and loads the standard datasets, in torchvision's directory layout."""

import gzip
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from caabench.data.arrays import ArrayDataset
from caabench.data.class_names import read_imagenet_subset, read_tiny_imagenet_ids
from caabench.data.dataset import Dataset
from caabench.data.demo import generate_demo_dataset
from caabench.data.directories import DirectoryDataset, read_class_directories
from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.downloads import count_download_time, download_file, validate_md5

TINY_IMAGENET = ("https://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de")


def load_named_dataset(name: str, root: Path, split: str) -> Dataset:
    """Load the `train` or `test` split. For ImageNet and Tiny ImageNet, `test` is the validation set."""
    if name == "demo":
        return generate_demo_dataset(split)
    loaders = {
        "mnist": _load_mnist,
        "svhn": _load_svhn,
        "imagenet": _load_imagenet,
        "tiny-imagenet": _load_tiny_imagenet,
    }
    dataset = loaders.get(name, partial(_load_cifar, name))(root, split)
    dataset.name = name if split == "test" else f"{name} ({split})"
    return dataset


def _load_cifar(name: str, root: Path, split: str) -> Dataset:
    from torchvision.datasets import CIFAR10, CIFAR100

    dataset_class = CIFAR10 if name == "cifar10" else CIFAR100
    directory = _download_and_extract(
        dataset_class.url, dataset_class.tgz_md5, root / dataset_class.filename, dataset_class.base_folder
    )
    # torchvision checks every file's MD5 before it unpickles it.
    with wrap_input_errors(f"{directory} is damaged or incomplete; delete it to fetch it again"):
        source = dataset_class(root, train=split == "train")
    dataset = ArrayDataset(source.data, source.targets)
    dataset.class_names = source.classes
    return dataset


def _load_mnist(root: Path, split: str) -> Dataset:
    from torchvision.datasets import MNIST

    prefix, directory = "train" if split == "train" else "t10k", root / "MNIST" / "raw"
    arrays = []
    for file_name, md5 in MNIST.resources:
        if file_name.startswith(prefix):
            _download_verified(MNIST.mirrors[0] + file_name, md5, directory / file_name)
            arrays.append(np.frombuffer(gzip.decompress((directory / file_name).read_bytes()), np.uint8))
    images, labels = arrays  # the IDX headers have 16 and 8 bytes
    return ArrayDataset(images[16:].reshape(-1, 28, 28), labels[8:])


def _load_svhn(root: Path, split: str) -> Dataset:
    from torchvision.datasets import SVHN

    url, filename, md5 = SVHN.split_list[split]
    _download_verified(url, md5, root / filename)
    source = SVHN(root, split)
    return ArrayDataset(source.data, source.labels)


def _load_tiny_imagenet(root: Path, split: str) -> Dataset:
    directory = root
    if not (root / "wnids.txt").exists():
        directory = _download_and_extract(*TINY_IMAGENET, root / "tiny-imagenet-200.zip", "tiny-imagenet-200")
    if split == "train":
        return read_class_directories(directory / "train")
    images, annotations = directory / "val" / "images", directory / "val" / "val_annotations.txt"
    if not images.is_dir() or any(entry.is_dir() for entry in images.iterdir()):  # class subdirectories
        return read_class_directories(images if images.is_dir() else directory / "val")
    with wrap_input_errors(f"{annotations} is damaged"):
        files, classes = zip(
            *(line.split()[:2] for line in annotations.read_text().splitlines()), strict=True
        )
        return DirectoryDataset("tiny-imagenet", images, files, classes, read_tiny_imagenet_ids())


def _load_imagenet(root: Path, split: str) -> Dataset:
    split_name = "train" if split == "train" else "val"
    directory = next((f for f in (root / split_name, root / "imagenet" / split_name) if f.is_dir()), root)
    if next(directory.glob("n????????"), None) is None or (directory == root and split == "train"):
        raise InputError(
            "ImageNet is missing, and cannot be downloaded. Get ILSVRC2012 from https://image-net.org, sort "
            f"it into {root / split_name}/<WordNet id>/, or give its location as --data-dir. "
            "`--model demo` works offline."
        )
    if split == "train":
        return read_class_directories(directory)
    files = read_imagenet_subset()
    if missing := [file for file in files if not (directory / file).exists()]:
        raise InputError(
            f"{directory} lacks {len(missing):,} of RobustBench's {len(files):,} images, "
            f"such as {missing[0]}. To evaluate the available images, use --data {directory}"
        )
    classes = [file.partition("/")[0] for file in files]
    return DirectoryDataset("imagenet", directory, files, classes, sorted(set(classes)))


def _download_verified(url: str, md5: str, path: Path) -> None:
    download_file(url, path, partial(validate_md5, expected=md5))
    validate_md5(path, md5)


def _download_and_extract(url: str, md5: str, archive: Path, name: str) -> Path:
    """Return the archive's directory `name`, downloading and atomically extracting it if it is missing."""
    from torchvision.datasets.utils import extract_archive

    directory = archive.with_name(name)
    if not directory.is_dir():
        _download_verified(url, md5, archive)
        with count_download_time(), FileLock(archive.with_name(f".{name}.lock")):
            if not directory.exists():  # another process may have finished while this one waited for the lock
                with tempfile.TemporaryDirectory(
                    prefix=".unpacking-", dir=archive.parent
                ) as temporary_directory:
                    extract_archive(archive, temporary_directory)
                    Path(temporary_directory, name).rename(directory)
    return directory

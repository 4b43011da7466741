"""Resolves Python objects to a Dataset: pairs of arrays, torch datasets and loaders, and other iterables."""

import sys
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from caabench.data.arrays import ArrayDataset
from caabench.data.dataset import Dataset
from caabench.data.huggingface import (
    HuggingFaceDataset,
    get_feature_class_names,
    has_untransformed_images,
    read_transformed_index,
)
from caabench.data.items import describe_transforms, is_image
from caabench.data.iterable_datasets import IterableDataset
from caabench.data.map_datasets import Collate, MapDataset, read_item_index
from caabench.data.splits import select_split
from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.arrays import IntArray


def is_data_object(data: object) -> bool:
    """Return whether `data` can hold both images and labels."""
    if isinstance(data, Mapping):
        return _is_huggingface(data, "DatasetDict", "IterableDatasetDict")
    return not (isinstance(data, str | bytes | type) or hasattr(data, "ndim")) and (
        isinstance(data, Iterable) or _is_map_style(data)
    )


def read_object(data: Any, name: str, split: str) -> Dataset:
    if isinstance(data, Mapping):
        selected = select_split(data, split, name, "Give one of its splits")
        return read_object(data[selected], f"{name} ({selected})", split)
    if isinstance(data, tuple | list):
        if len(data) == 2 and not _is_item(data[1]):
            return ArrayDataset(data[0], data[1], name)
        return IterableDataset(name, data, None, "", None)
    if isinstance(data, torch_data.DataLoader):
        return _read_loader(data, name)
    return _read_dataset(data, name)


def _read_loader(loader: torch_data.DataLoader[Any], name: str) -> Dataset:
    """Read the loader's dataset directly, so that shuffling, batching and `drop_last` have no effect."""
    dataset = loader.dataset
    needs_workers = (
        loader.num_workers > 0 and loader.worker_init_fn is not None and not _can_read_item(dataset)
    )
    # Without a batch sampler the items may be batches; a subclass may transform the batches.
    if (
        needs_workers
        or loader.batch_sampler is None
        or type(loader).__iter__ is not torch_data.DataLoader.__iter__
    ):
        return IterableDataset(name, loader, None, describe_transforms(dataset), _get_class_names(dataset))
    collate = None if loader.collate_fn is torch_data.default_collate else loader.collate_fn
    return _read_dataset(
        dataset, name, collate, _get_indices(loader, name) if _is_map_style(dataset) else None
    )


def _read_dataset(
    dataset: Any, name: str, collate: Collate | None = None, indices: IntArray | None = None
) -> Dataset:
    class_names = _get_class_names(dataset)
    if not _is_map_style(dataset):
        return IterableDataset(name, dataset, collate, describe_transforms(dataset), class_names)
    is_huggingface = _is_huggingface(dataset, "Dataset")
    if is_huggingface and collate is None and has_untransformed_images(dataset):
        return HuggingFaceDataset(name, dataset if indices is None else dataset.select(indices))
    item_index = read_transformed_index(dataset, name) if is_huggingface else read_item_index(dataset)
    all_indices = np.arange(len(dataset)) if indices is None else indices
    mapped = MapDataset(name, dataset, all_indices, collate, item_index, class_names)
    if type(dataset) is torch_data.TensorDataset and collate is None and indices is None:
        images, labels = dataset.tensors[0], mapped.labels
        # Equal to the pair of tensors, so that a run can be verified with either.
        return ArrayDataset(images, labels, name) if images.ndim == 4 else mapped
    return mapped


def _get_indices(loader: torch_data.DataLoader[Any], name: str) -> IntArray | None:
    """Return the sorted indices that the loader samples, or None if those are all of its dataset."""
    dataset: Any = loader.dataset
    is_standard = type(loader.batch_sampler) is torch_data.BatchSampler
    sampler: Any = getattr(loader.batch_sampler, "sampler", None) if is_standard else loader.batch_sampler
    if isinstance(sampler, torch_data.DistributedSampler) or (
        type(sampler) is torch_data.RandomSampler and not sampler.replacement and len(sampler) == len(dataset)
    ):
        return None
    with wrap_input_errors(f"the sampler of {name} cannot be iterated"):
        first, second = (
            np.unique([int(index) for entry in sampler for index in ([entry] if is_standard else entry)])
            for _ in range(2)
        )
    if getattr(sampler, "replacement", False) or not np.array_equal(first, second):
        raise InputError(
            f"the {type(sampler).__name__} of {name} draws other images in each epoch. "
            "Give the loader's dataset, or a Subset of it"
        )
    return None if np.array_equal(first, np.arange(len(dataset))) else first.astype(np.int64)


def _get_class_names(dataset: Any) -> list[str] | None:
    if _is_huggingface(dataset, "Dataset", "IterableDataset"):
        return get_feature_class_names(dataset)
    if type(dataset) is torch_data.Subset:
        return _get_class_names(dataset.dataset)
    if type(dataset) is torch_data.ConcatDataset:
        first, *others = map(_get_class_names, dataset.datasets)
        return first if all(names == first for names in others) else None
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    return [str(name[0] if isinstance(name, tuple) else name) for name in classes]  # ImageNet has synonyms


def _is_item(value: object) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, tuple | list) and is_image(value))


def _is_map_style(dataset: object) -> bool:
    return (
        isinstance(dataset, Sized)
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, torch_data.IterableDataset)
    )


def _can_read_item(dataset: Any) -> bool:
    """Return False if `dataset` depends on the state that a `worker_init_fn` sets up."""
    try:
        _ = dataset[0] if _is_map_style(dataset) else next(iter(dataset))
    except Exception:
        return False
    return True


def _is_huggingface(data: object, *class_names: str) -> bool:
    module = sys.modules.get("datasets")  # whoever has such an object has imported the package
    # The user's project may have its own module of that name.
    return hasattr(module, "DatasetDict") and isinstance(data, tuple(getattr(module, n) for n in class_names))

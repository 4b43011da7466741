"""Resolves the `data` argument (a Python object, a name, a path or a factory) to a Dataset."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.utils import data as torch_data

from caabench.data.arrays import read_npz
from caabench.data.class_names import NUMERIC
from caabench.data.dataset import Dataset
from caabench.data.directories import list_class_files, read_class_directories
from caabench.data.label_tables import read_label_table
from caabench.data.named import load_named_dataset
from caabench.data.parquet import ParquetDataset
from caabench.data.python_objects import is_data_object, read_object
from caabench.data.splits import PARQUET_SUFFIXES, find_split_shards, has_numbered_shards, match_shards
from caabench.errors import InputError
from caabench.registry.benchmarks import BENCHMARKS
from caabench.runtime.files import PathLike, get_absolute_path, get_cache_directory, resolve_builtin_name
from caabench.runtime.user_code import call_factory, is_factory_spec, make_spec_absolute, mark_code_trusted

DataInput = tuple[Any, Any] | torch_data.Dataset[Any] | Iterable[Any] | PathLike
_OBJECT_FORMS = "(images, labels), a torch Dataset or DataLoader, or a Hugging Face Dataset"


def load_data(
    data: DataInput,
    data_dir: PathLike | None = None,
    split: str = "test",
    class_order: str | None = None,
    exif: str | None = None,
) -> Dataset:
    """Load a dataset. `class_order` and `exif` override the label mapping and EXIF handling."""
    dataset = _read_input(data, data_dir, split)
    if class_order not in (None, NUMERIC) and not dataset.numbered_names:
        raise InputError(
            f"--class-order {class_order} needs numbered class directories; {dataset.name} has none"
        )
    dataset.class_order = class_order
    if exif is not None:
        dataset.applies_exif = exif == "apply"
    if dataset.source and (exif or not dataset.applies_exif):
        dataset.source["exif"] = exif or "ignore"
    return dataset


def _read_input(data: DataInput, data_dir: PathLike | None, split: str) -> Dataset:
    if not isinstance(data, str | os.PathLike):
        if not is_data_object(data):
            raise InputError(f"data must be a name, a path, {_OBJECT_FORMS}, not {type(data).__name__}")
        return read_object(data, "the given data", split)
    directory = None if data_dir is None else get_absolute_path(data_dir)
    if is_factory_spec(os.fspath(data)):
        source = make_spec_absolute(os.fspath(data))
        dataset = _read_factory(source, split)
    elif name := resolve_builtin_name(data, BENCHMARKS, "data set"):
        source, dataset = name, load_named_dataset(name, get_cache_directory("data", data_dir), split)
        dataset.benchmark = name
        dataset.applies_exif = name != "imagenet"
    else:
        source, dataset = str(get_absolute_path(data)), _read_path(get_absolute_path(data), directory, split)
    dataset.source = {"data": source, "data_dir": str(directory) if directory else None}
    return dataset


def _read_factory(spec: str, split: str) -> Dataset:
    data = call_factory(spec, is_data_object)
    if not is_data_object(data):
        raise InputError(f"{spec} must return {_OBJECT_FORMS}, but returned {type(data).__name__}")
    mark_code_trusted(spec)
    return read_object(data, Path(spec).name, split)


def _read_path(path: Path, image_directory: Path | None, split: str) -> Dataset:
    if path.is_dir():
        return _read_directory(path.resolve() if path.name == ".." else path, split)
    if not path.exists():
        if shards := match_shards(path):
            return ParquetDataset(path.name, shards)
        raise InputError(f"there is no file or directory {path}")
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return read_npz(path)
    if suffix in PARQUET_SUFFIXES:
        return ParquetDataset(path.name, [path])
    if suffix in (".csv", ".tsv", ".txt"):
        return read_label_table(path, image_directory)
    if suffix == ".py":
        raise InputError(f"name the function of {path} that returns the data, as in {path.name}:get_dataset")
    raise InputError(f"{path} is not a directory, an .npz file, a .csv file or a .parquet file")


def _read_directory(directory: Path, split: str) -> Dataset:
    names, files = ([], []) if has_numbered_shards(directory) else list_class_files(directory)
    if not files:
        name, shards = find_split_shards(directory, split)
        if shards:
            return ParquetDataset(name, shards)
    return read_class_directories(directory, (names, files))

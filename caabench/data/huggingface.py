"""Reads a Hugging Face `datasets.Dataset` whose images are encoded files."""

import hashlib
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from caabench.data.columns import encode_labels
from caabench.data.dataset import Dataset, Decoder
from caabench.data.image_files import decode_image
from caabench.data.map_datasets import ItemIndex
from caabench.data.parquet import select_feature_columns
from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.arrays import IntArray

_READ_BATCH_ROWS = 64


class HuggingFaceDataset(Dataset):
    def __init__(self, name: str, dataset: Any) -> None:
        self._column, label_column = select_feature_columns(
            dataset.column_names, _get_features(dataset), name
        )
        self._rows = dataset.with_format("arrow", columns=[self._column])
        index = _read_index(dataset, self._column, label_column, name)
        labels, sorted_names = encode_labels(index.labels, name)
        super().__init__(
            name, labels, hashlib.sha256(index.digest + labels.astype("<i8").tobytes()).hexdigest()
        )
        self.set_class_names(sorted_names, get_feature_class_names(dataset))

    def read_images(self, ids: IntArray) -> Iterator[Decoder]:
        for image_id in ids.tolist():
            cell = self._rows[image_id][self._column][0].as_py()
            file = io.BytesIO(cell["bytes"]) if cell["bytes"] else Path(cell["path"])
            yield partial(decode_image, file, self.describe_image(image_id), self.applies_exif)


def has_untransformed_images(dataset: Any) -> bool:
    """Return whether the items of `dataset` are the stored files, with no transform or mode conversion."""
    features = [feature for feature in _get_features(dataset).values() if feature.get("_type") == "Image"]
    return (
        dataset.format["type"] != "custom"
        and "pixel_values" not in dataset.column_names
        and bool(features)
        and all(feature.get("mode") in (None, "RGB") for feature in features)
    )


def get_feature_class_names(dataset: Any) -> list[str] | None:
    """Return the names of the label column of a map-style or streaming dataset, if it is a ClassLabel."""
    columns = _find_columns(dataset)
    return columns and _get_features(dataset).get(columns[1], {}).get("names")


def read_transformed_index(dataset: Any, name: str) -> ItemIndex | None:
    """Return the stored labels of a dataset that has a transform, if its images are encoded files."""
    columns = _find_columns(dataset)
    if columns and _get_features(dataset).get(columns[0], {}).get("_type") == "Image":
        return _read_index(dataset, *columns, name)
    return None


def _find_columns(dataset: Any) -> tuple[str, str] | None:
    try:
        return select_feature_columns(list(dataset.features or ()), _get_features(dataset), "")
    except InputError:  # a transform may still produce them
        return None


def _get_features(dataset: Any) -> dict[str, Any]:
    features = dataset.features.to_dict() if dataset.features else {}
    return {name: feature for name, feature in features.items() if isinstance(feature, dict)}


def _read_index(dataset: Any, image_column: str, label_column: str, name: str) -> ItemIndex:
    labels: list[Any] = []
    digest = hashlib.sha256()
    for table in dataset.with_format("arrow", columns=[image_column, label_column]).iter(_READ_BATCH_ROWS):
        for index, cell in enumerate(table[image_column].to_pylist(), len(labels)):
            if cell is None:
                raise InputError(f"row {index} of {name} has no image")
            with wrap_input_errors(f"image {index} of {name} is missing"):
                digest.update(cell["bytes"] or f"{Path(cell['path']).stat().st_size}\0".encode())
        labels += table[label_column].to_pylist()
    return ItemIndex(labels, digest.digest())

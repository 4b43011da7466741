"""Finds the image and label columns of a table or a dictionary, and converts labels to class indices."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.arrays import IntArray

# Each inner tuple is a group of equivalent names. An earlier group takes precedence over a later one.
IMAGE_COLUMNS = (
    ("image", "img", "images"),
    ("imgs", "x", "input", "inputs", "data", "jpg", "png", "webp"),
)
LABEL_COLUMNS = (
    ("label", "labels", "fine_label"),
    ("target", "targets", "y", "cls", "class_id", "class_index", "class_idx", "label_id", "category_id"),
    ("class", "class_name", "label_name", "category"),
)


def find_columns(columns: Iterable[Any], name_groups: Sequence[Sequence[str]]) -> list[Any]:
    """Return the columns that match the first group with a match, ignoring case and separators."""
    keys = [(column, _get_column_key(column)) for column in columns]
    for names in name_groups:
        accepted_keys = set(map(_get_column_key, names))
        if matches := [column for column, key in keys if key in accepted_keys]:
            return matches
    return []


def select_column(
    columns: Sequence[Any],
    name_groups: Sequence[Sequence[str]],
    source: str,
    typed_columns: Sequence[str] = (),
) -> Any:
    """Return the only column with an accepted name or, if there is none, the only one of `typed_columns`."""
    matches = find_columns(columns, name_groups[:1]) or typed_columns or find_columns(columns, name_groups)
    if len(matches) != 1:
        raise InputError(f"{source} needs one column named {' or '.join(name_groups[0])}, but has {columns}")
    return matches[0]


def _get_column_key(column: object) -> str:
    return re.sub(r"[\s_-]", "", str(column)).lower()


def encode_labels(values: Sequence[Any] | np.ndarray, source: str) -> tuple[IntArray, list[str] | None]:
    """Return class indices and, if `values` are class names, the sorted names that they index."""
    if len(values) and all(isinstance(value, str) for value in values):
        if all(value.isdecimal() for value in values):
            return to_class_indices(np.array(values, np.float64)), None
        names = sorted(set(values))
        indices = {name: index for index, name in enumerate(names)}
        return np.array([indices[value] for value in values], np.int64), names
    if (missing := next((index for index, value in enumerate(values) if value is None), None)) is not None:
        raise InputError(f"image {missing} of {source} has no label")
    with wrap_input_errors(f"the labels of {source} do not form one array"):
        return to_class_indices(np.array(list(values))), None


def to_class_indices(labels: np.ndarray) -> IntArray:
    """Convert labels of shape (N,) or (N, 1), or one-hot rows, to int64 class indices."""
    if labels.dtype.kind not in "biuf":
        raise InputError(f"labels must be class numbers, not {labels.dtype} such as {labels.flat[0]!r}")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(
            f"labels must have shape (N,) or (N, 1), or be one-hot, but have shape {labels.shape}"
        )
    is_valid = np.isfinite(labels) & (labels >= 0) & (labels == np.floor(labels)) & (labels < 2**31)
    if not is_valid.all():
        image_index = int(is_valid.argmin())
        raise InputError(
            f"image {image_index} has the label {labels[image_index]}; labels are whole numbers from 0"
        )
    return labels.astype(np.int64)
